//! A peer that has proved the secret, and then sends wrong frames. Rank 1 lies, on a new connection in each round.
//!
//! Rank 0 may fail any transfer with it, or believe it. It must not crash, must not write outside its buffers, must
//! end every request once the liar has left, and must go on serving an honest connection.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use gdr_transport::{Access, Context, Endpoint, Error, ErrorKind, Layout, Link, RawBuffer, Region, Request};

use super::forger::{ACCESS_SCRIPTS, EARLY_CLOSE, Forger, Plot, Record, SCRIPTS};
use super::relay::{Place, Stream, faithfully};
use super::segments::{self, Segments};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let few = on_every_way(wrong_frames_harm_only_their_own_connection).map(Scenario::many_rounds);
    let of_accesses = on_every_way(wrong_gets_and_puts_harm_only_their_own_connection).map(Scenario::many_rounds);
    let many = on_every_way(many_wrong_frames).map(Scenario::on_request);
    // It is shared by descriptors, and in several windows.
    let vmm = Way::new("ipc_vmm", IPC_ONLY, Mem::Vmm, Mem::Vmm);
    let with_vmm = [
        Scenario::variant(wrong_frames_harm_only_their_own_connection, "vmm", vmm).many_rounds(),
        Scenario::variant(many_wrong_frames, "vmm", vmm).on_request(),
    ];
    let on_both_links = few.into_iter().chain(of_accesses).chain(many).map(|it| it.over(&[Link::Shm, Link::Tcp]));
    let early_close = Scenario::new(a_put_that_has_not_left_ends_with_its_connection).over(&[Link::Tcp]);
    on_both_links.chain(with_vmm.map(|it| it.gpu().shm_only())).chain([early_close]).collect()
}

/// One message each way of each length. Its tag is its place here. The last is never received, and is withdrawn.
const LENGTHS: &[usize] = &[100_000, 40_000, 70_000, 9_000, SMALL, 50_000];
/// The message that does not fit its buffer, by this much.
const TRUNCATED: (usize, usize) = (2, 1_000);
const UNUSED_TAG: u64 = 0x6e65_7665_7221;
/// Room for a message with its guards.
const STRIDE: usize = 100_000 + 2 * MARGIN;
/// What the caller says on a `tcp` link before its first frame.
const HANDSHAKE_LEN: u64 = 217;
/// A lie may leave both sides waiting. How soon the liar leaves then changes only how far the round gets.
const PATIENCE: Duration = Duration::from_millis(5);

fn wrong_frames_harm_only_their_own_connection(rank: &Rank, way: Way) {
    play(rank, way, Moved::ByMessages, SCRIPTS.map(Plot::Scripted).into_iter().chain(seeded(6)));
}

fn wrong_gets_and_puts_harm_only_their_own_connection(rank: &Rank, way: Way) {
    play(rank, way, Moved::ByAccesses, ACCESS_SCRIPTS.map(Plot::Scripted).into_iter().chain(seeded(4)));
}

/// The put waits behind a full window of gets.
fn a_put_that_has_not_left_ends_with_its_connection(rank: &Rank) {
    let context = context_with(&[("GDRT_CLOSE_TIMEOUT", "0 s")]);
    let listener = rank.leads().then(|| context.listen(&rank.any_port()).unwrap());
    let door = Place::Port(rank.swap(listener.as_ref().map_or(0, |it| it.local_addr().port())));
    let Some(listener) = listener else {
        let liar = Liar::new(door);
        *liar.forger.lock().unwrap() = Forger::new(Plot::Scripted(EARLY_CLOSE), LENGTHS);
        let peer = context.connect(&liar.door.to_string()).unwrap();
        rank.meet();
        peer.send(&0u8).unwrap();
        return rank.meet();
    };
    let stale = context.expose(0u8, Access::ReadWrite).unwrap().key().to_vec();
    let remote = listener.accept().unwrap().attach(&stale).unwrap();
    let mut requests: Vec<_> = (0..1025).map(|_| remote.options().get_owned(0u8)).collect();
    requests.push(remote.options().put_owned(0u8));
    rank.meet();
    requests.into_iter().for_each(|it| assert_mentions(finish(it).unwrap_err(), &[EARLY_CLOSE.complaint]));
    rank.meet();
}

fn many_wrong_frames(rank: &Rank, way: Way) {
    let caught: usize = [Moved::ByMessages, Moved::ByAccesses].map(|by| play(rank, way, by, seeded(250))).iter().sum();
    if rank.leads() {
        println!("{}: {caught} of 500 connections ended in a protocol error", way.name);
        assert!(caught > 0, "no lie was noticed, so perhaps none was told");
    }
}

fn seeded(rounds: u64) -> impl Iterator<Item = Plot> {
    (0..rounds).map(move |round| Plot::Seeded(RIG.seed.wrapping_mul(rounds).wrapping_add(round)))
}

/// How the bytes get from each rank's source to the other's target.
#[derive(Clone, Copy, PartialEq)]
enum Moved {
    ByMessages,
    ByAccesses,
}

/// Returns how many of the connections rank 0 ended with a protocol error.
fn play(rank: &Rank, way: Way, by: Moved, plots: impl Iterator<Item = Plot>) -> usize {
    let staging = if rank.leads() { "64 KiB" } else { "192 KiB" };
    let small = [("GDRT_STAGING_SIZE", staging), ("GDRT_CHUNK_SIZE", "32 KiB"), ("GDRT_DEVICE_RING_SIZE", "64 KiB")];
    let pair = way.pair_with(rank, &[&small[..], &[("GDRT_CLOSE_TIMEOUT", "0 s")]].concat());
    let [source, target] = [way.source, way.target].map(|mem| pair.alloc(mem, LENGTHS.len() * STRIDE));
    let (buffers, honest) = (Buffers::new(&pair, by, source, target), way.block(&pair, LENGTHS[0]));

    let mut caught = 0;
    let listener = rank.leads().then(|| pair.context().listen(&rank.any_port()).unwrap());
    let door = Place::Port(rank.swap(listener.as_ref().map_or(0, |it| it.local_addr().port())));
    let liar = (!rank.leads()).then(|| Liar::new(door));
    for plot in [Plot::Honest].into_iter().chain(plots) {
        rank.case(plot, || {
            buffers.clear();
            if let Some(listener) = &listener {
                let ending = endure(rank, &listener.accept().unwrap(), &buffers, plot);
                caught += usize::from(ending.kind() == ErrorKind::Protocol);
            }
            liar.iter().for_each(|liar| liar.lie(&pair, &buffers, plot));
            // A liar may have asked for bytes to be put anywhere in what it has shared.
            if rank.leads() || !matches!(plot, Plot::Seeded(_)) {
                buffers.check(matches!(plot, Plot::Honest));
            }
            pair.deliver(&honest, 0, LENGTHS[0]);
        });
    }
    caught
}

/// Returns why the connection ended.
fn endure(rank: &Rank, peer: &Endpoint, buffers: &Buffers, plot: Plot) -> Error {
    rank.meet();
    let requests = buffers.post(peer);
    let polling_until = |what, condition: &dyn Fn() -> bool| {
        eventually(what, || {
            while peer.context().progress().unwrap() {}
            condition()
        })
    };
    polling_until("every request ends", &|| requests.iter().all(Request::is_finished));
    if !matches!(plot, Plot::Seeded(_)) {
        // The liar's gets and puts may still have to be served, and a frame in a forged ring wakes nobody.
        let has_met = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                eventually("the liar's requests end", || {
                    while peer.context().progress().unwrap() {}
                    has_met.load(Acquire)
                });
            });
            rank.meet();
            has_met.store(true, Release);
        });
    }
    let ending = || peer.tag(UNUSED_TAG).try_probe().err();
    polling_until("the connection ends", &|| ending().is_some());

    let delivered = requests.into_iter().filter_map(|request| request.wait().0.ok()).count();
    match (plot, rank.swap(false)) {
        (Plot::Scripted(script), true) => assert_mentions(ending().unwrap(), &[script.complaint]),
        (Plot::Honest | Plot::Scripted(_), _) if buffers.regions.is_some() => assert_eq!(delivered, LENGTHS.len() - 1),
        // All but the message that was withdrawn, its receive, and the one that was cut short.
        (Plot::Honest | Plot::Scripted(_), _) => assert_eq!(delivered, 2 * LENGTHS.len() - 3),
        (Plot::Seeded(_), _) => {}
    }
    ending().unwrap()
}

struct Liar {
    door: Place,
    forger: Arc<Mutex<Forger>>,
    /// Counts up while frames pass.
    activity: Arc<AtomicU64>,
}

impl Liar {
    fn new(door: Place) -> Self {
        let (forger, activity) =
            (Arc::new(Mutex::new(Forger::new(Plot::Honest, LENGTHS))), Arc::<AtomicU64>::default());
        let forge = {
            let (forger, activity) = (Arc::clone(&forger), Arc::clone(&activity));
            move |from: &Stream, to: &Stream| forge_stream(from, to, &forger, &activity)
        };
        Self { door: if RIG.link == Link::Tcp { door.relay(forge, faithfully) } else { door }, forger, activity }
    }

    fn lie(&self, pair: &Pair, buffers: &Buffers, plot: Plot) {
        *self.forger.lock().unwrap() = Forger::new(plot, LENGTHS);
        let before = segments::mapped();
        let peer = pair.context().connect(&self.door.to_string()).unwrap();
        let (segments, has_left) = ((RIG.link == Link::Shm).then(|| Segments::seize(&before)), AtomicBool::new(false));
        pair.rank.meet();
        thread::scope(|scope| {
            if let Some(segments) = segments {
                scope.spawn(|| self.forge_ring(peer.context(), segments, &has_left));
            }
            let may_stall = matches!(plot, Plot::Seeded(_));
            let requests = buffers.post(&peer);
            let mut last = (0, Instant::now());
            eventually("the exchange ends or stalls", || {
                while pair.context().progress().unwrap() {}
                let activity = self.activity.load(Acquire);
                last = if activity == last.0 { last } else { (activity, Instant::now()) };
                requests.iter().all(Request::is_finished) || (may_stall && last.1.elapsed() > PATIENCE)
            });
            if !may_stall {
                pair.rank.meet();
            }
            _ = peer.close();
            has_left.store(true, Release);
        });
        let has_lied = self.forger.lock().unwrap().has_lied;
        pair.rank.swap(has_lied);
    }

    /// It also drives progress, since the other side cannot see that this one sleeps.
    fn forge_ring(&self, context: &Context, mut segments: Segments, has_left: &AtomicBool) {
        loop {
            context.progress().unwrap();
            let is_last = has_left.load(Acquire);
            self.activity.fetch_add(segments.pump(&mut self.forger.lock().unwrap()).into(), Release);
            if is_last {
                return;
            }
            thread::sleep(Duration::from_micros(200));
        }
    }
}

fn forge_stream(mut from: &Stream, mut to: &Stream, forger: &Mutex<Forger>, activity: &AtomicU64) -> io::Result<()> {
    for _ in 0..HANDSHAKE_LEN {
        let mut byte = [0];
        from.read_exact(&mut byte).and_then(|()| to.write_all(&byte))?;
    }
    loop {
        let mut prefix = [0; 5];
        from.read_exact(&mut prefix)?;
        let [payload_len @ .., header_len] = prefix;
        let (mut header, mut payload) = (vec![0; header_len.into()], vec![0; u32::from_le_bytes(payload_len) as usize]);
        from.read_exact(&mut header).and_then(|()| from.read_exact(&mut payload))?;
        let lies = forger.lock().unwrap().forge(Record { header, payload, ..Record::default() });
        for lie in lies {
            to.write_all(
                &[&lie.len().to_le_bytes()[..], &[lie.header.len() as u8], &lie.header, &lie.payload].concat(),
            )?;
        }
        activity.fetch_add(1, Release);
    }
}

/// For each room of the target, one region: the source's bytes for the first two, which are got, and else the room.
struct Regions {
    _ours: Vec<Region<RawBuffer>>,
    their_keys: Vec<Vec<u8>>,
}

const GETS: usize = 2;

struct Buffers {
    /// Dropped before their memory. That waits for every get and put that was served.
    regions: Option<Regions>,
    source: Block,
    target: Block,
}

impl Buffers {
    fn new(pair: &Pair, by: Moved, source: Block, target: Block) -> Self {
        source.fill(0, 0..source.len());
        let expose = |(tag, room): (usize, Range<usize>)| match tag {
            ..GETS => pair.context().expose(source.part(tag * STRIDE..tag * STRIDE + room.len()), Access::Read),
            _ => pair.context().expose(target.part(room), Access::ReadWrite),
        };
        let regions = (by == Moved::ByAccesses).then(|| {
            let ours: Vec<_> = Self::rooms().enumerate().map(|it| expose(it).unwrap()).collect();
            Regions { their_keys: pair.rank.swap(ours.iter().map(|it| it.key().to_vec()).collect()), _ours: ours }
        });
        Self { regions, source, target }
    }

    /// The part of the target that each receive is given.
    fn rooms() -> impl Iterator<Item = Range<usize>> {
        let room = |tag| LENGTHS[tag] - if tag == TRUNCATED.0 { TRUNCATED.1 } else { 0 };
        (0..LENGTHS.len() - 1).map(move |tag| tag * STRIDE + MARGIN..tag * STRIDE + MARGIN + room(tag))
    }

    fn clear(&self) {
        self.target.clear(0..self.target.len());
    }

    fn post(&self, peer: &Endpoint) -> Vec<Request<RawBuffer>> {
        if let Some(Regions { their_keys, .. }) = &self.regions {
            return Self::rooms()
                .enumerate()
                .map(|(tag, room)| self.access(peer, &their_keys[tag], tag, room))
                .collect();
        }
        let send = |(tag, len)| peer.tag(tag as u64).send_owned(self.source.part(tag * STRIDE..tag * STRIDE + len));
        let mut requests: Vec<_> = LENGTHS.iter().enumerate().map(send).collect();
        requests.last().unwrap().cancel();
        requests.extend((0..).zip(Self::rooms()).map(|(tag, room)| peer.tag(tag).recv_owned(self.target.part(room))));
        requests
    }

    /// Every other one has layouts and notifies.
    fn access(&self, peer: &Endpoint, key: &[u8], tag: usize, room: Range<usize>) -> Request<RawBuffer> {
        let (remote, halves) = (peer.attach(key).unwrap(), Layout::blocks(room.len() / 2, &[1, 0]).unwrap());
        let options =
            if tag % 2 == 1 { remote.layout(&halves).local_layout(&halves).notify(7) } else { remote.options() };
        match tag {
            ..GETS => options.get_owned(self.target.part(room)),
            _ => options.put_owned(self.source.part(tag * STRIDE..tag * STRIDE + room.len())),
        }
    }

    fn check(&self, was_honest: bool) {
        let mut guard_start = 0;
        for (tag, room) in Self::rooms().enumerate() {
            self.target.check_untouched(guard_start..room.start);
            guard_start = room.end;
            if was_honest {
                self.target.check_from(0, tag * STRIDE, room);
            }
        }
        self.target.check_untouched(guard_start..self.target.len());
        self.source.check(0, 0..self.source.len());
    }
}
