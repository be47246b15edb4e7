//! A long job: messages of every size and kind, and new connections, with no growth in what the process holds.

use std::ops::Range;

use fastrand::Rng;
use gdr_transport::{Context, Endpoint, ErrorKind, Memory, RawBuffer, Request};

use crate::harness::{Footprint, RIG, Rank, Scenario, process};
use crate::kit::*;

const MESSAGES_PER_CONNECTION: usize = 50_000;
const ARENA: usize = 4 * MIB;
const SAMPLES: usize = 10;
/// Small, so that it often runs out, and so that the storage that the library keeps for reuse hides no leak.
const CREDIT: Settings = &[("GDRT_EAGER_CREDIT", "256 KiB")];
/// Queues reach their greatest length only by chance.
const HEAP_SLACK: usize = 512 * KIB;
const RESIDENT_SLACK: usize = 8 * MIB;
const NEVER_MATCHED: u64 = u64::MAX;

pub fn scenarios() -> Vec<Scenario> {
    let short = Job { messages: 15_000, lap: 250 };
    // On a busy machine each lap waits for the scheduler several times.
    let long = Job { messages: 10_000_000, lap: 2000 };
    vec![
        Scenario::variant(memory_stays_flat, "host", (short, Mem::LibraryHost)).at_full_scale().many_rounds(),
        Scenario::variant(memory_stays_flat, "device", (short, Mem::Device)).gpu().at_full_scale().many_rounds(),
        Scenario::variant(memory_stays_flat, "ten_million", (long, Mem::Device)).gpu().on_request(),
    ]
}

#[derive(Clone, Copy)]
struct Job {
    messages: usize,
    /// How many are under way at once.
    lap: usize,
}

/// Both ranks draw the same.
struct Message {
    number: u64,
    sender: usize,
    len: usize,
    offset: usize,
    /// Whether each rank's buffer is of the rarer kind.
    is_rare: [bool; 2],
    is_synchronous: bool,
    is_awaited: bool,
    style: u8,
}

fn memory_stays_flat(rank: &Rank, (Job { messages, lap }, rare): (Job, Mem)) {
    let context = context_with(CREDIT);
    let arenas = [Mem::Pageable, rare].map(|mem| Block::new(rank, &context, mem, ARENA));
    arenas.iter().for_each(|arena| arena.clear(0..ARENA));
    // Else a network's staging pool is pinned whenever a rare message first needs it, which may be in the second half.
    let first_peer = connect_by_port(rank, &context);
    first_peer.warm_up(if rare.is_host() { Memory::Host } else { Memory::Device(0) }).unwrap();
    rank.meet();
    drop(first_peer);
    let (laps_per_sample, laps_per_connection) = (messages / lap / SAMPLES, MESSAGES_PER_CONNECTION / lap);
    let (mut random, mut numbers, mut samples) = (Rng::with_seed(RIG.seed), 0.., Vec::with_capacity(SAMPLES));
    for _ in 0..SAMPLES {
        for first in (0..laps_per_sample).step_by(laps_per_connection) {
            let peer = connect_by_port(rank, &context);
            for _ in first..laps_per_sample.min(first + laps_per_connection) {
                run_lap(rank, &peer, &arenas, &draw_lap(&mut random, numbers.by_ref().take(lap)));
            }
            rank.meet();
        }
        let (footprint, descriptors) = (Footprint::now(), process::open_descriptors());
        println!(
            "{} messages, {:.1?} of CPU: {footprint}, {descriptors} descriptors",
            numbers.start,
            process::cpu_time()
        );
        samples.push((footprint, descriptors));
    }

    let early = &samples[..SAMPLES / 2];
    let most = |of: fn(&(Footprint, usize)) -> usize| early.iter().map(of).max().unwrap();
    let (heap, resident, descriptors) = (most(|it| it.0.heap), most(|it| it.0.resident), most(|it| it.1));
    // The last handshake's thread may still be on its way out.
    eventually("the process holds no more than in its first half", || {
        let now = Footprint::now();
        now.heap <= heap + HEAP_SLACK
            && now.resident <= resident + RESIDENT_SLACK
            && process::open_descriptors() <= descriptors
    });
}

fn draw_lap(random: &mut Rng, numbers: impl Iterator<Item = u64>) -> Vec<Message> {
    let mut end = 0;
    let draw = |number| {
        let longest = match random.u32(..1000) {
            0..50 => 0,
            50..850 => 128,
            850..990 => 2 * KIB,
            990..999 => 40 * KIB,
            _ => 600 * KIB,
        };
        let (offset, len) = (end, random.usize(..=longest).min(ARENA - end));
        end += len;
        let rarity = if len > 2 * KIB { 16 } else { 1000 };
        let is_rare = [(); 2].map(|()| random.u32(..rarity) == 0);
        let is_rare = if random.bool() { is_rare } else { [is_rare[0]; 2] };
        let (is_synchronous, is_awaited, style) = (random.u8(..16) == 0, random.bool(), random.u8(..4));
        Message { number, sender: random.usize(..2), len, offset, is_rare, is_synchronous, is_awaited, style }
    };
    numbers.map(draw).collect()
}

impl Message {
    fn place(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    fn start_receive(&self, peer: &Endpoint, context: &Context, buffer: RawBuffer) -> Request<RawBuffer> {
        let tag = self.number << 1;
        match self.style {
            0 => context.any_source().tag(tag).recv_owned(buffer),
            1 => peer.tag(tag | 1).mask(!1).recv_owned(buffer),
            2 if !self.is_awaited => peer.tag(tag).claim().unwrap().recv_owned(buffer),
            _ => peer.tag(tag).recv_owned(buffer),
        }
    }
}

fn run_lap(rank: &Rank, peer: &Endpoint, arenas: &[Block; 2], lap: &[Message]) {
    let context = peer.context();
    let arena = |message: &Message| &arenas[usize::from(message.is_rare[rank.index])];
    let incoming = |is_awaited| lap.iter().filter(move |it| it.sender != rank.index && it.is_awaited == is_awaited);
    let receive = |message: &Message| message.start_receive(peer, context, arena(message).part(message.place()));
    let send = |message: &Message| {
        arena(message).fill(message.number, message.place());
        let options = peer.tag(message.number << 1).word(message.number);
        let options = if message.is_synchronous { options.synchronous() } else { options };
        options.send_owned(arena(message).part(message.place()))
    };

    let in_vain = peer.tag(NEVER_MATCHED).synchronous().send_owned([0u8]);
    in_vain.cancel();
    let mut receives: Vec<_> = incoming(true).map(receive).collect();
    let sends: Vec<_> = lap.iter().filter(|it| it.sender == rank.index).map(send).collect();
    receives.extend(incoming(false).map(receive));
    drop(peer.tag(NEVER_MATCHED - 1).recv_owned([0u8]));

    let queue = context.completion_queue().unwrap();
    sends.iter().for_each(|send| queue.watch(send, 0).unwrap());
    for (message, receive) in incoming(true).chain(incoming(false)).zip(receives) {
        let transfer = receive.wait().0.unwrap();
        assert_eq!((transfer.word(), transfer.len()), (message.number, message.len));
        arena(message).check(message.number, message.place());
    }
    sends.iter().for_each(|_| _ = queue.wait(None).unwrap());
    sends.into_iter().for_each(|send| _ = send.wait().0.unwrap());
    fails_with(ErrorKind::Cancelled, in_vain.wait().0);
}
