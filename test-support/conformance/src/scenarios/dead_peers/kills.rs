//! Peers that are killed at seeded points, from their connect to their close.

use std::fmt;
use std::time::Duration;

use gdr_transport::{Address, Context, Endpoint, Error, ErrorKind, Link, Memory, Path, Result};
use gpu_kit::{Gpu, StandIn};
use serde::{Deserialize, Serialize};

use crate::harness::process::{self, Process};
use crate::harness::{Feature, RIG, Rank, Scenario};
use crate::kit::*;

const DETECTION_LIMIT: Duration = Duration::from_secs(2);
const MESSAGES: usize = 6;
const NEVER_SENT: u64 = 1 << 50;
const LENGTHS: [usize; 5] = [SMALL, 8_001, 70_001, 1_100_001, 1_100_001];

pub fn scenarios() -> Vec<Scenario> {
    let killing = |label, on_gpu| {
        Scenario::variant(a_death_at_any_point_fails_calls_in_time_and_leaves_nothing, label, on_gpu)
            .victims(traffic(on_gpu).count())
            .at_full_scale()
            .many_rounds()
    };
    let half_way = |label, receives| {
        let scenario = Scenario::variant(a_death_half_way_through_a_gdr_transfer_fails_it, label, receives);
        scenario.victims(1).at_full_scale().needs(Feature::SoftRoce).needs(Feature::Gdr).over(&[Link::Rdma]).stand_in()
    };
    vec![killing("host", false), killing("device", true).gpu(), half_way("sender", true), half_way("receiver", false)]
}

fn traffic(on_gpu: bool) -> impl Iterator<Item = Traffic> {
    Traffic::every().filter(move |it| it.needs_gpu() == on_gpu)
}

/// The victim dies a little after it has come to one of these.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Point {
    Listen,
    Connect,
    Start,
    WaitFor(usize),
    Close,
}

/// One round's choices. Every rank draws the same.
#[derive(Debug)]
struct Plan {
    point: Point,
    delay: Duration,
    victim_sends: bool,
    victim_connects: bool,
    victim_closes: bool,
    /// A child of the victim's lives on, with all that it inherited.
    victim_forks: bool,
    tiny_chunks: bool,
    lengths: [usize; MESSAGES],
}

/// What a victim says as it sets the timer that kills it.
#[derive(Serialize, Deserialize)]
struct LastWords {
    process: Process,
    child: Option<Process>,
    dies_at: Duration,
}

struct Round<'a> {
    rank: &'a Rank,
    number: usize,
    traffic: Traffic,
    plan: Plan,
}

/// Rank 0 survives a round with each further rank. Rank 1 is its other peer throughout.
fn a_death_at_any_point_fails_calls_in_time_and_leaves_nothing(rank: &Rank, on_gpu: bool) {
    let mut random = fastrand::Rng::with_seed(RIG.seed * 2 + u64::from(on_gpu));
    for (number, traffic) in traffic(on_gpu).enumerate() {
        let round = Round { rank, number, traffic, plan: Plan::draw(&mut random, on_gpu) };
        rank.case(&round, || match rank.index {
            0 => round.survive(),
            1 => round.stand_by(),
            victim if victim == round.victim() => round.die(),
            _ => {}
        });
    }
}

impl Plan {
    fn draw(random: &mut fastrand::Rng, on_gpu: bool) -> Self {
        let message = Point::WaitFor(random.usize(..MESSAGES / 2));
        Self {
            point: [Point::Connect, Point::Start, message, message, Point::Close][random.usize(..5)],
            // From 10 µs to 3 ms, with each order of magnitude as likely as the next.
            delay: RIG.allow(Duration::from_micros(10).mul_f64(300f64.powf(random.f64()))),
            victim_sends: random.bool(),
            victim_connects: random.bool(),
            victim_closes: random.bool(),
            // A real driver does not support a child that lives on.
            victim_forks: random.bool() && (!on_gpu || StandIn::get().is_some()),
            tiny_chunks: random.bool(),
            lengths: [(); _].map(|()| LENGTHS[random.usize(..LENGTHS.len())]),
        }
    }
}

impl Round<'_> {
    fn victim(&self) -> usize {
        2 + self.number
    }

    fn gpu(&self) -> Option<&Gpu> {
        self.traffic.needs_gpu().then(|| self.rank.gpu())
    }

    fn settings(&self) -> Vec<(&str, &str)> {
        [self.traffic.way.settings, if self.plan.tiny_chunks { TINY_CHUNKS } else { &[] }].concat()
    }

    fn flow(&self, context: &Context, sends: bool) -> Flow {
        let longest = if self.plan.tiny_chunks { 70_001 } else { usize::MAX };
        Flow::new(self.gpu(), context, self.traffic, sends, &self.plan.lengths.map(|len| len.min(longest)))
    }

    fn survive(&self) {
        let (rank, gpu) = (self.rank, self.gpu());
        // A real driver keeps descriptors and mappings of its own from their first use on.
        let before_the_context = (gpu.is_none() || StandIn::get().is_some()).then(|| Holdings::now(gpu).alone());
        let pair = Pair::with(rank, &self.settings());
        let context = pair.context();

        // These set up what the context keeps for all peers. A relayed flow needs the GPU's part only after a death.
        if self.traffic.calls == Calls::Relayed {
            pair.peer.warm_up(Memory::Device(0)).unwrap();
        }
        let rehearsal = self.meet(1, context, &mut || rank.hear::<()>(1)).map(|(peer, flow)| self.talk(&peer, flow));
        assert_eq!(rehearsal.unwrap().0.iter().map(Error::kind).collect::<Vec<_>>(), [ErrorKind::Closed]);
        rank.hear::<()>(1);
        // Relays keep their streams for reuse, and how many are busy at once depends on timing.
        let spares = if self.traffic.calls == Calls::Relayed { 2 * MESSAGES } else { 0 };
        let before_the_victim = Holdings::now(gpu).with_spare_streams(spares);

        rank.tell(self.victim(), ());
        let mut last_words = None::<LastWords>;
        let mut wait_for_death = || last_words.get_or_insert_with(|| rank.hear(self.victim())).process.wait_for_exit();
        let (errors, ended_at) = match self.meet(self.victim(), context, &mut wait_for_death) {
            Ok((peer, flow)) => self.talk(&peer, flow),
            Err(error) => (vec![error], process::now()),
        };
        wait_for_death();
        let LastWords { child, dies_at, .. } = last_words.unwrap();
        self.judge(&errors, ended_at.saturating_sub(dies_at));
        child.into_iter().for_each(Process::kill);
        before_the_victim.assert_regained(gpu);

        self.carry_on(pair);
        before_the_context.iter().for_each(|holdings| holdings.assert_regained(gpu));
    }

    fn judge(&self, errors: &[Error], detection: Duration) {
        for error in errors {
            let is_expected = match error.kind() {
                ErrorKind::PeerLost | ErrorKind::Closed => true,
                // Nobody came to be accepted.
                ErrorKind::Timeout => self.plan.point == Point::Connect && self.plan.victim_connects,
                _ => false,
            };
            assert!(is_expected, "the death was reported as {error:?}");
        }
        assert!(detection < RIG.allow(DETECTION_LIMIT), "calls ended {detection:?} after the death: {errors:?}");
        let (name, point, failed) = (self.traffic.way.name, self.plan.point, errors.len());
        println!(
            "round {}: {name} at {point:?}, {failed} calls failed within {} us",
            self.number,
            detection.as_micros()
        );
    }

    fn stand_by(&self) {
        let pair = Pair::with(self.rank, &self.settings());
        self.play_the_victim(|point| {
            if point == Point::Start && self.plan.victim_connects {
                self.rank.tell(0, ());
            }
        });
        self.rank.tell(0, ());
        self.carry_on(pair);
    }

    fn carry_on(&self, pair: Pair) {
        self.rank.meet();
        let block = self.traffic.way.block(&pair, 70_001);
        pair.deliver(&block, 0, 70_001);
    }

    fn die(&self) -> ! {
        self.rank.hear::<()>(0);
        // Not during a handshake: a socket that has only just been accepted is inherited.
        let fork_point = if self.plan.point == Point::Connect { Point::Listen } else { self.plan.point };
        let mut child = None;
        self.play_the_victim(|point| {
            if point == fork_point && self.plan.victim_forks {
                child = Some(process::fork().unwrap_or_else(|| outlive_the_parent()));
            }
            if point == self.plan.point {
                let dies_at = process::now() + self.plan.delay;
                self.rank.tell(0, LastWords { process: Process::this(), child, dies_at });
                process::die_at(dies_at);
            }
        });
        process::wait_to_be_killed()
    }

    fn play_the_victim(&self, mut reach: impl FnMut(Point)) {
        let (rank, context) = (self.rank, context_with(&self.settings()));
        let mut flow = self.flow(&context, self.plan.victim_sends);
        let address = context.address().unwrap();
        reach(Point::Listen);
        let peer = if self.plan.victim_connects {
            let port: String = rank.hear(0);
            reach(Point::Connect);
            context.connect(&port).unwrap()
        } else {
            rank.tell(0, address.to_hex());
            reach(Point::Connect);
            let caller = context.any_source().tag(NEVER_SENT + 1).recv(&mut [0u8; 0]).unwrap().peer();
            context.endpoint(caller).unwrap()
        };
        reach(Point::Start);
        flow.open(&peer);
        flow.start(&peer);
        let outcome = flow.finish(|message| reach(Point::WaitFor(message)));
        reach(Point::Close);
        if !self.plan.victim_closes {
            fails_with(ErrorKind::Closed, peer.tag(NEVER_SENT).recv(&mut [0u8]));
        }
        context.close().unwrap();
        assert!(flow.is_complete(&outcome), "{:?}", outcome.results);
        flow.check(&outcome);
    }

    /// Connects the survivor to rank `other`. `wait_for_caller` returns once that has connected, or never will.
    fn meet(&self, other: usize, context: &Context, wait_for_caller: &mut dyn FnMut()) -> Result<(Endpoint, Flow)> {
        let (rank, flow) = (self.rank, self.flow(context, !self.plan.victim_sends));
        if !self.plan.victim_connects {
            let peer = context.connect_to(&Address::from_hex(&rank.hear::<String>(other)).unwrap())?;
            peer.tag(NEVER_SENT + 1).send(&[0u8; 0])?;
            return Ok((peer, flow));
        }
        let listener = context.listen(&rank.any_port()).unwrap();
        rank.tell(other, listener.local_addr());
        let may_never_come = other != 1 && self.plan.point == Point::Connect;
        if may_never_come || other == 1 {
            wait_for_caller();
        }
        let peer = if may_never_come { listener.accept_timeout(Duration::ZERO) } else { listener.accept() }?;
        Ok((peer, flow))
    }

    /// The survivor's part. Gives the errors, and when its last call returned.
    fn talk(&self, peer: &Endpoint, mut flow: Flow) -> (Vec<Error>, Duration) {
        let never_sent = peer.tag(NEVER_SENT).recv_owned([0u8]);
        flow.open(peer);
        flow.start(peer);
        let outcome = flow.finish(drop);
        let closed_first = if self.plan.victim_closes { Ok(()) } else { peer.close() };
        let unanswered = never_sent.wait().0.unwrap_err();
        let closed = closed_first.and(peer.close());
        let ended_at = process::now();
        flow.check(&outcome);
        assert!(flow.is_complete(&outcome) || outcome.errors().next().is_some(), "steps are missing, with no error");
        (outcome.errors().cloned().chain([unanswered]).chain(closed.err()).collect(), ended_at)
    }
}

/// Rank 0 survives, and its buffer is the one that the card reaches. The victim stages, so the message takes many reads,
/// and the death comes before one that has to wait for the first to end.
fn a_death_half_way_through_a_gdr_transfer_fails_it(rank: &Rank, survivor_receives: bool) {
    const VICTIM: usize = 2;
    const LEN: usize = 2 * MIB;
    if rank.index == 1 {
        return;
    }
    let context = context_with(&[("GDRT_STAGING_SIZE", "256k"), ("GDRT_CHUNK_SIZE", "64k")]);
    let (other, receives) = (VICTIM - rank.index, rank.leads() == survivor_receives);
    let peer = connect_with(rank, other, &context);
    let block = Block::new(rank, &context, if rank.leads() { Mem::Device } else { Mem::Pool }, LEN);
    let pass = |len| if receives { peer.recv(&mut block.whole()) } else { peer.send(&block.part(0..len)) };
    block.fill(1, 0..LEN);
    assert_eq!(pass(64 * KIB).unwrap().path() == Path::Gdr, rank.leads());

    rank.tell(other, Process::this());
    let victim = Some(rank.hear::<Process>(other)).filter(|_| rank.leads()).unwrap_or_else(Process::this);
    if receives {
        block.clear(0..LEN);
        verbs::before_read(8, move || victim.kill());
    }
    fails_with(ErrorKind::PeerLost, pass(LEN));
    if receives {
        block.check(1, 0..KIB);
        block.check_untouched(LEN - KIB..LEN);
    }
    block.clear(0..LEN);
    victim.wait_for_exit();
    context.release(&block.whole()).unwrap();
    context.close().unwrap();
    block.check_untouched(0..LEN);
}

fn outlive_the_parent() -> ! {
    process::wait_for_launcher();
    process::exit_child()
}

impl fmt::Display for Round<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TEST_SEED={}, round {}: {}, {:?}", RIG.seed, self.number, self.traffic.way.name, self.plan)
    }
}
