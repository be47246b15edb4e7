//! The matcher and the credits under traffic from two senders, checked against a plain model of the matching rules.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use proptest::prelude::*;

use super::simulation::seeded;
use super::*;
use crate::route::Route;

const CREDIT: usize = 4096;
const SENDERS: u32 = 2;

#[derive(Debug, Clone)]
enum Step {
    Send { from: u32, tag: u64, len: usize, synchronous: bool },
    Withdraw { from: u32, nth: usize },
    Post(Filter),
    Cancel { nth: usize },
    Forward { from: u32 },
    Back { to: u32 },
}

fn peer(index: u32) -> PeerId {
    PeerId::new(u64::from(index) + 1, index as usize)
}

fn step() -> impl Strategy<Value = Step> {
    // 32 shapes, so that they have to share indexes.
    let filter = (prop::option::of(0..SENDERS), 0..16u64, 0..16u64)
        .prop_map(|(from, tag, mask)| Step::Post(Filter::new(from.map(peer), tag, mask)));
    let send = (0..SENDERS, 0..16u64, 0..1500usize, prop::bool::weighted(0.2))
        .prop_map(|(from, tag, len, synchronous)| Step::Send { from, tag, len, synchronous });
    prop_oneof![
        6 => send,
        4 => filter,
        6 => (0..SENDERS).prop_map(|from| Step::Forward { from }),
        3 => (0..SENDERS).prop_map(|to| Step::Back { to }),
        1 => (0..SENDERS, 0..8usize).prop_map(|(from, nth)| Step::Withdraw { from, nth }),
        1 => (0..8usize).prop_map(|nth| Step::Cancel { nth }),
    ]
}

/// The rules, by linear search. Receives and messages are numbered in order; a message's number is its word.
#[derive(Default)]
struct Model {
    posted: Vec<(u64, Filter)>,
    unexpected: Vec<Envelope>,
    matches: BTreeMap<u64, u64>,
}

fn accepts(filter: &Filter, envelope: &Envelope) -> bool {
    filter.peer.is_none_or(|peer| peer == envelope.peer) && (filter.tag ^ envelope.tag) & filter.mask == 0
}

impl Model {
    fn post(&mut self, receive: u64, filter: Filter) {
        match self.unexpected.iter().position(|envelope| accepts(&filter, envelope)) {
            Some(at) => drop(self.matches.insert(receive, self.unexpected.remove(at).word)),
            None => self.posted.push((receive, filter)),
        }
    }

    fn arrive(&mut self, envelope: Envelope) {
        match self.posted.iter().position(|(_, filter)| accepts(filter, &envelope)) {
            Some(at) => drop(self.matches.insert(self.posted.remove(at).0, envelope.word)),
            None => self.unexpected.push(envelope),
        }
    }
}

struct Connection {
    credit: SendCredit,
    outbox: Outbox<u64>,
    open: Vec<MessageId>,
    /// Headers, with the length of their payload.
    forward: VecDeque<(Vec<u8>, usize)>,
    back: VecDeque<Vec<u8>>,
    owed: CreditOwed,
    inbox: Inbox<UnexpectedKey>,
}

struct World {
    connections: Vec<Connection>,
    matcher: Matcher<u64, Option<MessageId>>,
    posted: BTreeMap<u64, PostedKey>,
    matches: BTreeMap<u64, u64>,
    model: Model,
    sent: BTreeSet<u64>,
    withdrawn: BTreeSet<u64>,
    next: u64,
}

impl World {
    fn new() -> Self {
        let connection = |_| Connection {
            credit: SendCredit::new(CREDIT),
            outbox: Outbox::new(),
            open: Vec::new(),
            forward: VecDeque::new(),
            back: VecDeque::new(),
            owed: CreditOwed::new(CREDIT),
            inbox: Inbox::new(),
        };
        Self {
            connections: (0..SENDERS).map(connection).collect(),
            matcher: Matcher::default(),
            posted: BTreeMap::new(),
            matches: BTreeMap::new(),
            model: Model::default(),
            sent: BTreeSet::new(),
            withdrawn: BTreeSet::new(),
            next: 0,
        }
    }

    fn run(&mut self, step: Step) {
        self.next += 1;
        match step {
            Step::Send { from, tag, len, synchronous } => self.send(from, tag, len, synchronous),
            Step::Withdraw { from, nth } => {
                let connection = &mut self.connections[from as usize];
                if let Some(&id) = connection.open.get(nth) {
                    connection.forward.push_back((Frame::Withdraw { id }.encode().to_vec(), 0));
                }
            }
            Step::Post(filter) => {
                self.model.post(self.next, filter);
                match self.matcher.find_message(filter) {
                    Some(key) => {
                        let (envelope, id) = self.matcher.take_message(key);
                        self.matched(self.next, envelope, id);
                    }
                    None => drop(self.posted.insert(self.next, self.matcher.post(filter, self.next))),
                }
            }
            Step::Cancel { nth } if nth < self.model.posted.len() => {
                let (receive, _) = self.model.posted.remove(nth);
                assert_eq!(self.matcher.take_receive(self.posted.remove(&receive).unwrap()), receive);
            }
            Step::Cancel { .. } => {}
            Step::Forward { from } => self.forward(from),
            Step::Back { to } => self.back(to),
        }
        assert_eq!(self.matches, self.model.matches);
        // Only now and then, so that the indexes by peer fall behind in between.
        if self.next.is_multiple_of(16) {
            self.check_lists_of(peer(0));
        }
    }

    fn check_lists_of(&mut self, from: PeerId) {
        for named in [Some(from), None] {
            let expected = self.model.posted.iter().filter(|(_, filter)| filter.peer == named);
            assert!(self.matcher.receives_from(named).eq(expected.map(|(receive, _)| receive)));
        }
        let keys: Vec<_> = self.matcher.messages_from(from).map(|(key, _)| key).collect();
        let expected = self.model.unexpected.iter().filter(|envelope| envelope.peer == from);
        assert!(keys.into_iter().map(|key| self.matcher.envelope(key)).eq(expected.copied()));
    }

    fn send(&mut self, from: u32, tag: u64, len: usize, synchronous: bool) {
        let (connection, word) = (&mut self.connections[from as usize], self.next);
        let frame = if !synchronous && connection.credit.try_spend(len) {
            Frame::Eager { tag, word, on_device: false, staged: None }
        } else {
            let id = connection.outbox.open(word).unwrap();
            connection.open.push(id);
            Frame::Announce {
                id,
                tag,
                word,
                len,
                gpu: None,
                exportable: false,
                bounced: false,
                urgency: super::Urgency::None,
                exposed: Exposed::No,
            }
        };
        connection.forward.push_back((frame.encode().to_vec(), len));
        self.sent.insert(word);
    }

    fn forward(&mut self, from: u32) {
        let connection = &mut self.connections[from as usize];
        let Some((header, len)) = connection.forward.pop_front() else { return };
        let (tag, word, id) = match Frame::decode(&header).unwrap() {
            Frame::Eager { tag, word, .. } => connection.owed.admit(len).map(|()| (tag, word, None)).unwrap(),
            Frame::Announce { id, tag, word, .. } => {
                connection.inbox.admit(id).map(|()| (tag, word, Some(id))).unwrap()
            }
            Frame::Withdraw { id } => {
                if let Some(key) = connection.inbox.get(id) {
                    let (envelope, _) = self.matcher.take_message(key);
                    self.model.unexpected.retain(|other| *other != envelope);
                    connection.close(id, Ending::Withdrawn);
                }
                return;
            }
            other => panic!("{other:?} from a sender"),
        };
        let envelope = Envelope { peer: peer(from), tag, word, len };
        self.model.arrive(envelope);
        if let Some(key) = self.matcher.find_receive(&envelope) {
            let receive = self.matcher.take_receive(key);
            self.matched(receive, envelope, id);
        } else {
            let key = self.matcher.add_message(envelope, id);
            id.into_iter().for_each(|id| connection.inbox.place(id, key));
            let eager = self.matcher.messages_from(peer(from)).filter(|(_, id)| id.is_none());
            let keys: Vec<_> = eager.map(|(key, _)| key).collect();
            assert!(keys.into_iter().map(|key| self.matcher.envelope(key).len).sum::<usize>() <= CREDIT);
        }
    }

    fn matched(&mut self, receive: u64, envelope: Envelope, id: Option<MessageId>) {
        self.matches.insert(receive, envelope.word);
        let connection = &mut self.connections[envelope.peer.index()];
        if let Some(id) = id {
            connection.close(id, Ending::Delivered { route: Route::EAGER_HOST });
        } else if let Some(bytes) = connection.owed.matched(envelope.len) {
            connection.back.push_back(Frame::Credit { bytes }.encode().to_vec());
        }
    }

    fn back(&mut self, to: u32) {
        let connection = &mut self.connections[to as usize];
        match connection.back.pop_front().map(|header| Frame::decode(&header).unwrap()) {
            Some(Frame::Credit { bytes }) => connection.credit.refill(bytes).unwrap(),
            Some(Frame::Closed { id, ending }) => {
                let word = connection.outbox.close(id).unwrap();
                connection.open.retain(|open| *open != id);
                self.withdrawn.extend((ending == Ending::Withdrawn).then_some(word));
            }
            other => assert_eq!(other, None),
        }
    }
}

impl Connection {
    fn close(&mut self, id: MessageId, ending: Ending) {
        self.inbox.close(id);
        self.back.push_back(Frame::Closed { id, ending }.encode().to_vec());
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn matches_agree_with_the_model_and_no_credit_leaks(steps in prop::collection::vec(step(), 0..300)) {
        let mut world = World::new();
        let rounds = steps.len();
        steps.into_iter().for_each(|step| world.run(step));
        for from in 0..SENDERS {
            (0..rounds).for_each(|_| world.run(Step::Forward { from }));
        }
        (0..rounds).for_each(|_| world.run(Step::Post(Filter::new(None, 0, 0))));
        for to in 0..SENDERS {
            (0..rounds).for_each(|_| world.run(Step::Back { to }));
        }

        let mut ended: Vec<u64> = world.matches.values().chain(&world.withdrawn).copied().collect();
        ended.sort_unstable();
        prop_assert_eq!(ended, Vec::from_iter(world.sent));
        for connection in &mut world.connections {
            prop_assert!(connection.open.is_empty());
            prop_assert!(connection.credit.try_spend(CREDIT / 2), "credit leaked");
        }
    }
}
