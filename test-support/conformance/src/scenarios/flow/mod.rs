//! Many messages at once: credits, limits and crowded pipelines.

mod descriptors;
mod floods;
mod limits;
mod rlimits;
mod stalls;
mod threads;

use gdr_transport::{ErrorKind, Method};
use gpu_kit::pattern;

use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(spent_credits_never_block_an_awaited_message),
        Scenario::new(unmatched_sends_have_a_limit_that_clears).at_full_scale(),
        Scenario::new(a_two_way_flood_arrives_in_order),
    ];
    all.extend(on_every_way(concurrent_messages_share_two_tiny_slots));
    all.extend(on_every_way(unmatched_messages_hold_no_slot_that_a_later_one_needs));
    let topics = [
        descriptors::scenarios,
        floods::scenarios,
        limits::scenarios,
        rlimits::scenarios,
        stalls::scenarios,
        threads::scenarios,
    ];
    all.extend(topics.into_iter().flat_map(|topic| topic()));
    all
}

fn spent_credits_never_block_an_awaited_message(rank: &Rank) {
    const FIT_THE_CREDIT: usize = 128 * KIB / (KIB + 256);
    let count: u64 = RIG.scaled(2000, 200);
    let pair = Pair::with(rank, &[("GDRT_EAGER_CREDIT", "128 KiB")]);
    // The second round shows that the credit came back.
    for _ in 0..2 {
        if rank.leads() {
            let send = |seed| pair.peer.tag(1).send_owned(pattern::bytes(seed, KIB));
            let sends: Vec<_> = (0..count).map(send).collect();
            pair.peer.tag(2).send(&pattern::bytes(count, KIB)).unwrap();
            let methods = sends.into_iter().map(|send| finish(send).unwrap().method());
            let eager = methods.filter(|method| *method == Method::Eager).count();
            assert!(eager >= FIT_THE_CREDIT, "{eager} messages were eager");
        } else {
            let mut inbox = vec![0u8; KIB];
            for (tag, seed) in [(2, count)].into_iter().chain((0..count).map(|seed| (1, seed))) {
                pair.peer.tag(tag).recv(&mut inbox).unwrap();
                assert!(inbox == pattern::bytes(seed, KIB), "message {seed}");
            }
        }
        // Sent after any credit, so its arrival shows that the credit has arrived too.
        pair.peer.tag(3).synchronous().sendrecv(&[0u8; 0], &mut [0u8; 0]).unwrap();
    }
}

fn unmatched_sends_have_a_limit_that_clears(rank: &Rank) {
    const LIMIT: u32 = 131_072;
    let pair = Pair::new(rank);
    if rank.leads() {
        let options = pair.peer.options().synchronous();
        let sends: Vec<_> = (0..LIMIT).map(|number| options.send_owned([number])).collect();
        let error = fails_with(ErrorKind::Limit, finish(options.send_owned([LIMIT])));
        assert_mentions(error, &["131072"]);
        rank.meet();
        sends.into_iter().for_each(|send| _ = send.wait().0.unwrap());
    } else {
        rank.meet();
        // Many at a time, since each takes a round trip.
        for first in (0..LIMIT).step_by(1024) {
            let receives: Vec<_> = (0..1024).map(|_| pair.peer.options().recv_owned([0u32])).collect();
            for (number, (result, inbox)) in (first..).zip(receives.into_iter().map(|receive| receive.wait())) {
                assert_eq!((result.unwrap().len(), inbox), (4, [number]));
            }
        }
    }
    pair.assert_alive();
    assert_eq!(pair.peer.mask(0).try_probe().unwrap(), None);
}

fn a_two_way_flood_arrives_in_order(rank: &Rank) {
    // More than a 16-bit counter holds, in lengths that wrap a ring at ever different places.
    let count: u64 = RIG.scaled(70_000, 1500);
    let pair = Pair::new(rank);
    let contents = |number: u64| pattern::bytes(number, (number * 37 % 701) as usize);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..count).for_each(|number| _ = pair.peer.send(&contents(number)).unwrap()));
        let mut inbox = [0u8; 701];
        for number in 0..count {
            let len = pair.peer.recv(&mut inbox).unwrap().len();
            assert!(inbox[..len] == contents(number), "message {number}");
        }
    });
}

fn concurrent_messages_share_two_tiny_slots(rank: &Rank, way: Way) {
    const SLOT: usize = 128 * KIB;
    let pair = way.pair_with(rank, TINY_CHUNKS);
    let (outgoing, incoming) = (pair.alloc(way.source, 16 * SLOT), pair.alloc(way.target, 16 * SLOT));
    let place = |message: usize| message * SLOT + 1..message * SLOT + 40_000 + RIG.scaled(4099, 99) * message;
    let seed = |rank: usize, message: usize| (16 * rank + message) as u64;
    incoming.clear(0..16 * SLOT);
    (0..16).for_each(|message| outgoing.fill(seed(rank.index, message), place(message)));

    let send = |message: usize| pair.peer.tag(message as u64).send_owned(outgoing.part(place(message)));
    let receive = |message: usize| pair.peer.tag(message as u64).recv_owned(incoming.part(place(message)));
    let requests: Vec<_> = (0..16).map(send).chain((0..16).map(|turn| receive(turn * 7 % 16))).collect();
    requests.into_iter().for_each(|request| _ = finish(request).unwrap());

    for message in 0..16 {
        incoming.check(seed(1 - rank.index, message), place(message));
        incoming.check_untouched(place(message).end..(message + 1) * SLOT);
    }
}

fn unmatched_messages_hold_no_slot_that_a_later_one_needs(rank: &Rank, way: Way) {
    const SLOT: usize = 48 * KIB;
    let count: usize = RIG.scaled(64, 18);
    let pair = way.pair_with(rank, TINY_CHUNKS);
    let block = way.block(&pair, count * SLOT);
    let place = |message: usize| message * SLOT..message * SLOT + [SMALL, 4 * KIB, SLOT][message % 3];
    if rank.leads() {
        (0..count).for_each(|message| block.fill(message as u64, place(message)));
        let send = |message: usize| pair.peer.tag(message as u64).send_owned(block.part(place(message)));
        let sends: Vec<_> = (0..count).map(send).collect();
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    } else {
        for message in (0..count).rev() {
            finish(pair.peer.tag(message as u64).recv_owned(block.part(place(message)))).unwrap();
            block.check(message as u64, place(message));
        }
    }
}
