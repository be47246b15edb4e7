//! A sender that never stops and a receiver that never receives, against the bounds in `docs/guarantees.md`.

use gdr_transport::{Endpoint, ErrorKind, Memory};

use crate::harness::{Footprint, RIG, Rank, Scenario};
use crate::kit::*;

const CREDIT: usize = 4 * MIB;
const MAX_UNMATCHED: usize = 131_072;
const BYTES_PER_WAITING_MESSAGE: usize = 512;
const BYTES_PER_REQUEST: usize = 1280;
/// Asking a request whether it has finished costs a system call over `tcp`.
const SENDS_PER_LOOK: usize = 128;

#[derive(Clone, Copy)]
struct Flood {
    /// Sent in turn.
    lengths: &'static [usize],
    mem: Mem,
    /// A limit on requests, which the sender then meets long before the one on unmatched sends.
    cut_short_at: Option<&'static str>,
}

pub fn scenarios() -> Vec<Scenario> {
    let flood = |label, lengths, mem: Mem, cut_short_at| {
        let scenario = Scenario::variant(a_flood_is_held_back, label, Flood { lengths, mem, cut_short_at });
        if mem.is_host() { scenario } else { scenario.gpu() }
    };
    // Storage is rounded up to a power of two, so one byte more is the worst.
    let (mixed, short) = (&[0, 8, 4 * KIB + 1, 16 * KIB + 1, MIB], Some(RIG.scaled("16400", "1040")));
    vec![
        flood("mixed", mixed, Mem::Pageable, short),
        flood("mixed_device", mixed, Mem::Device, short).at_full_scale(),
        flood("empty", &[0], Mem::Pageable, None).on_request(),
        flood("tiny", &[8], Mem::Pageable, None).on_request(),
        flood("eager", &[16 * KIB + 1], Mem::Pageable, None).on_request(),
        flood("long", &[MIB], Mem::Pageable, None).on_request(),
        flood("short_device", &[4 * KIB + 1], Mem::Device, None).on_request(),
        flood("long_device", &[MIB], Mem::Device, None).on_request(),
    ]
}

fn a_flood_is_held_back(rank: &Rank, Flood { lengths, mem, cut_short_at }: Flood) {
    let context = context_with(cut_short_at.map(|limit| ("GDRT_MAX_REQUESTS", limit)).as_slice());
    let (peer, block) = (connect_by_port(rank, &context), Block::new(rank, &context, mem, MIB));
    // Staging memory has a bound of its own, so its pages are touched beforehand.
    let memory = if mem.is_host() { Memory::Host } else { Memory::Device(0) };
    peer.warm_up(memory).unwrap();
    block.fill(rank.index as u64, 0..MIB);
    let mut sends = Vec::with_capacity(MAX_UNMATCHED + CREDIT / 256 + SENDS_PER_LOOK);
    let before = Footprint::now();
    rank.meet();

    if rank.leads() {
        let mut refusal = None;
        while refusal.is_none() {
            assert!(sends.len() < sends.capacity(), "nothing holds the sender back");
            let (number, len) = (sends.len(), lengths[sends.len() % lengths.len()]);
            sends.push(Some(peer.tag(number as u64).send_owned(block.part(0..len))));
            let looked_at = sends[number].take_if(|send| number % SENDS_PER_LOOK == 0 && send.is_finished());
            refusal = looked_at.and_then(|send| send.wait().0.err());
        }
        assert_mentions(fails_with(ErrorKind::Limit, refusal.map_or(Ok(()), Err)), &[cut_short_at.unwrap_or("131072")]);
        let last = sends.iter().rposition(|send| send.as_ref().is_some_and(|send| !send.is_finished())).unwrap();
        rank.swap(last);
        rank.meet();
        check_growth("sender", before, sends.len() * BYTES_PER_REQUEST);
        rank.meet();
        // The peer's close ends them all at once.
        sends.into_iter().flatten().for_each(|send| _ = send.wait());
    } else {
        let last = rank.swap(0usize);
        peer.tag(last as u64).probe().unwrap();
        check_growth("receiver", before, 2 * (CREDIT + CREDIT / 4) + (last + 1) * BYTES_PER_WAITING_MESSAGE);
        println!("{} messages wait", last + 1);
        rank.meet();
        rank.meet();
        for (number, len) in (0..).zip(lengths) {
            block.clear(0..MIB);
            let transfer = peer.mask(0).recv(&mut block.whole()).unwrap();
            assert_eq!((transfer.tag(), transfer.len()), (number, *len));
            block.check(0, 0..*len);
        }
    }
    drop(peer);
    greet(rank, &connect_by_port(rank, &context));
}

fn check_growth(side: &str, before: Footprint, bound: usize) {
    let growth = before.growth();
    println!("the {side} grew by {growth}; the bound is {} KiB", bound / KIB);
    // The allocator keeps what queues leave behind as they double, and the kernel may round up to huge pages.
    assert!(growth.heap <= bound && growth.resident <= bound + 8 * MIB);
}

fn greet(rank: &Rank, peer: &Endpoint) {
    let mut theirs = [0];
    peer.sendrecv(&[rank.index], &mut theirs).unwrap();
    assert_eq!(theirs, [1 - rank.index]);
    rank.meet();
}
