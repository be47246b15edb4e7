//! What a rank's threads did and saw, and the rules that it must keep.
//!
//! Times are ticks of one counter in the process. Two calls have an order only if one was over before the other began.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// The connection of a context to itself. The others have the same number at both ranks.
pub const ITSELF: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Outcome {
    Sent,
    Withdrawn,
    Received,
    Truncated,
    /// Claimed, and dropped.
    Discarded,
    Probed,
    /// It timed out, or a call that does not wait found nothing.
    Missed,
    Cancelled,
}

pub const OUTCOMES: [Outcome; 8] = {
    use Outcome::*;
    [Sent, Withdrawn, Received, Truncated, Discarded, Probed, Missed, Cancelled]
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// Its word, and the seed of its bytes.
    pub id: u64,
    pub connection: usize,
    pub tag: u64,
    pub len: usize,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Filter {
    pub connection: Option<usize>,
    pub tag: u64,
    pub mask: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub began: u64,
    /// By then it had its place in the order. For a blocking call, that is known only at its end.
    pub posted: u64,
    /// Until then it was neither cancelled nor out of time.
    pub steady: u64,
    pub ended: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Send {
    pub message: Message,
    pub times: Times,
    pub outcome: Outcome,
}

/// A receive, a claim or a probe.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Look {
    pub filter: Filter,
    pub found: Option<Message>,
    pub times: Times,
    pub outcome: Outcome,
}

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    pub sends: Vec<Send>,
    /// The sender's rank has no use for them.
    #[serde(skip)]
    pub looks: Vec<Look>,
}

impl Filter {
    fn takes(&self, message: &Message) -> bool {
        self.connection.is_none_or(|it| it == message.connection) && (self.tag ^ message.tag) & self.mask == 0
    }
}

impl Look {
    fn taken(&self) -> Option<Message> {
        self.found.filter(|_| self.outcome != Outcome::Probed)
    }
}

impl History {
    pub fn and(mut self, other: Self) -> Self {
        self.sends.extend(other.sends);
        self.looks.extend(other.looks);
        self
    }

    pub fn len(&self) -> usize {
        self.sends.len() + self.looks.len()
    }

    pub fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.sends.iter().map(|it| it.outcome).chain(self.looks.iter().map(|it| it.outcome))
    }

    /// Checks the messages that were sent to this rank.
    pub fn check(&self, theirs: &Self) {
        let own = self.sends.iter().filter(|it| it.message.connection == ITSELF);
        let incoming = own.chain(theirs.sends.iter().filter(|it| it.message.connection != ITSELF));
        let sends: HashMap<u64, &Send> = incoming.map(|send| (send.message.id, send)).collect();
        let takers = self.check_each_is_taken_once(&sends);
        let delivered: Vec<(&Send, &Look)> = takers.iter().map(|(id, taker)| (sends[id], *taker)).collect();
        for look in &self.looks {
            let Some(found) = look.found else { continue };
            let send = sends.get(&found.id).unwrap_or_else(|| panic!("{look:?} found what was never sent"));
            assert!(found == send.message && look.filter.takes(&found), "{look:?} found {send:?}");
            check_no_message_is_overtaken(look, send, &delivered);
            match takers.get(&found.id) {
                Some(taker) if look.outcome == Outcome::Probed => self.check_it_stays_until_taken(look, taker),
                Some(taker) => self.check_no_receive_is_overtaken(taker, &found),
                None => {}
            }
        }
    }

    fn check_each_is_taken_once(&self, sends: &HashMap<u64, &Send>) -> HashMap<u64, &Look> {
        let mut takers = HashMap::new();
        for (message, look) in self.looks.iter().filter_map(|look| Some((look.taken()?, look))) {
            assert!(sends.contains_key(&message.id), "{look:?} took what was never sent");
            let other = takers.insert(message.id, look);
            assert!(other.is_none(), "{look:?} and {other:?} took the same message");
        }
        for (id, send) in sends {
            let taker = takers.get(id);
            assert!(taker.is_some() == (send.outcome == Outcome::Sent), "{send:?} was taken by {taker:?}");
        }
        takers
    }

    /// An earlier receive that stood all along, and got nothing, must not have suited the message.
    fn check_no_receive_is_overtaken(&self, taker: &Look, message: &Message) {
        let stood = |it: &&Look| it.times.posted < taker.times.began && taker.times.ended < it.times.steady;
        let passed = self.looks.iter().filter(stood).find(|it| it.found.is_none() && it.filter.takes(message));
        assert!(passed.is_none(), "{taker:?} overtook {passed:?}");
    }

    /// Between a probe that saw a message and the receive that took it, no call may miss it.
    fn check_it_stays_until_taken(&self, probe: &Look, taker: &Look) {
        assert!(probe.times.began < taker.times.ended, "{probe:?} saw what {taker:?} had taken");
        let is_between = |it: &&Look| probe.times.ended < it.times.began && it.times.posted < taker.times.began;
        let has_missed = |it: &&Look| it.found.is_none() && taker.found.is_some_and(|found| it.filter.takes(&found));
        let blind = self.looks.iter().filter(is_between).find(has_missed);
        assert!(blind.is_none(), "{blind:?} missed what {probe:?} saw and {taker:?} took");
    }
}

/// An earlier message on the same connection that suits `look` must have gone to a call that did not come after it.
fn check_no_message_is_overtaken(look: &Look, send: &Send, delivered: &[(&Send, &Look)]) {
    let is_passed_over = |(earlier, taker): &&(&Send, &Look)| {
        earlier.message.connection == send.message.connection
            && earlier.times.posted < send.times.began
            && look.times.posted < taker.times.began
            && look.filter.takes(&earlier.message)
    };
    let passed = delivered.iter().find(is_passed_over);
    assert!(passed.is_none(), "{look:?} found {send:?} ahead of {passed:?}");
}
