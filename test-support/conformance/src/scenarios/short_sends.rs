//! Sends within `GDRT_EAGER_LIMIT` complete without their receives, whatever their memory and path.

use std::thread;
use std::time::Duration;

use gdr_transport::{ErrorKind, Link, Path, Request};
use gpu_kit::pattern;

use crate::harness::process::{self, Process};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

const LIMIT: usize = 32 * KIB;
const DEVICE_KINDS: &[Mem] = &[Mem::Device, Mem::Pool, Mem::Vmm, Mem::Managed, Mem::LibraryDevice];
/// Has a shared GPU choose `cuda-ipc` at every size, as MPS and a GPU each do.
const PREFER_IPC: Settings = &[("GDRT_GPU_SWITCH_TIME", "0")];

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(both_ranks_may_send_first).gpu(),
        Scenario::new(both_ranks_may_send_first)
            .labelled("a_gpu_each")
            .stand_in()
            .env_each("CUDA_STAND_IN_GPUS", &["0", "1"]),
        on_device_ways(whatever_paths_are_allowed),
        Scenario::new(also_behind_a_kernel).gpu(),
        Scenario::new(also_once_claimed).gpu(),
        Scenario::new(also_in_stream_order).gpu(),
        Scenario::new(also_to_a_stopped_peer).gpu().stops_a_rank().on_one_host(),
        Scenario::new(however_many_a_stopped_peer_is_sent).stops_a_rank().on_one_host(),
        Scenario::new(a_large_credit_does_not_overrun_the_link)
            .stops_a_rank()
            .on_one_host()
            .over(&[Link::Tcp])
            .at_full_scale(),
        Scenario::new(only_the_first_waits_for_a_stopped_peer).gpu().stops_a_rank().shm_only(),
        Scenario::new(one_that_no_path_can_carry_fails_without_its_receive).gpu(),
        Scenario::new(a_confirmed_one_waits_for_the_peers_answer).stops_a_rank().on_one_host(),
        Scenario::new(a_confirmed_one_fails_if_the_peer_dies_first).ranks(1).victims(1).on_one_host(),
        Scenario::new(the_credit_bounds_them_and_comes_back).gpu(),
        Scenario::new(every_round_may_spend_the_whole_credit),
        Scenario::new(one_that_lacked_credit_leaves_when_that_returns),
        Scenario::new(a_posted_receive_keeps_the_direct_path).gpu().shm_only(),
    ]
}

const SIXTEEN_MESSAGES: Settings = &[("GDRT_EAGER_CREDIT", "20 KiB")];

fn every_round_may_spend_the_whole_credit(rank: &Rank) {
    let pair = Pair::with(rank, SIXTEEN_MESSAGES);
    // The short rounds leave credit that is too little to be worth returning.
    for count in [16, 3, 16, 2, 16, 16] {
        (0..count).for_each(|index| _ = finish(pair.peer.options().send_owned(vec![index; KIB])).unwrap());
        for index in 0..count {
            let mut got = [0u8; KIB];
            pair.peer.recv(&mut got).unwrap();
            assert_eq!(got, [index; KIB]);
        }
    }
}

fn one_that_lacked_credit_leaves_when_that_returns(rank: &Rank) {
    let pair = Pair::with(rank, SIXTEEN_MESSAGES);
    let mut got = [0u8; KIB];
    if rank.leads() {
        let sends: Vec<_> = (0..30u8).map(|index| pair.peer.options().send_owned(vec![index; KIB])).collect();
        assert!(!sends[29].is_finished());
        rank.meet();
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
        return rank.meet();
    }
    for index in 0..30 {
        // All sends finish while the credit covers those that are left.
        if index == 0 || index == 15 {
            rank.meet();
        }
        pair.peer.recv(&mut got).unwrap();
        assert_eq!(got, [index; KIB]);
    }
}

/// Both ranks finish all their sends before either receives, and then receive the last one first.
fn send_all_and_then_receive(pair: &Pair, mem: Mem, lengths: &[usize]) {
    let (rank, block) = (pair.rank, pair.alloc(mem, LIMIT));
    // A message that may not be staged has nowhere to wait until its receiver has started CUDA.
    rank.meet();
    for (tag, len) in (0..).zip(lengths) {
        block.fill(2 * tag + rank.index as u64, 0..*len);
        finish(pair.peer.tag(tag).send_owned(block.part(0..*len))).unwrap();
    }
    rank.meet();
    for (tag, len) in lengths.iter().enumerate().rev() {
        block.clear(0..LIMIT);
        assert_eq!(pair.peer.tag(tag as u64).recv(&mut block.whole()).unwrap().len(), *len);
        block.check((2 * tag + 1 - rank.index) as u64, 0..*len);
        block.check_untouched(*len..LIMIT);
    }
    rank.meet();
}

fn both_ranks_may_send_first(rank: &Rank) {
    let pair = Pair::with(rank, PREFER_IPC);
    for mem in RIG.scaled(DEVICE_KINDS, &DEVICE_KINDS[..1]) {
        rank.case(format!("{mem:?}"), || send_all_and_then_receive(&pair, *mem, &[1, 8, 9 * KIB, LIMIT]));
    }
}

fn whatever_paths_are_allowed(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    send_all_and_then_receive(&pair, if rank.leads() { way.source } else { way.target }, &[8, 9 * KIB, LIMIT]);
    if matches!(way.settings, IPC_ONLY | GDR_ONLY) {
        assert_eq!(pair.context().counters().staged_bytes(), 0);
    }
}

fn also_behind_a_kernel(rank: &Rank) {
    for way in Way::available(&[Way::new("pinned", &[], Mem::Pinned, Mem::Pinned), Way::STAGED, Way::PULL, Way::GDR]) {
        let (pair, stream) = (way.pair(rank), rank.gpu().stream());
        let block = way.block(&pair, LIMIT);
        stream.fill_after(Duration::from_millis(20), block.buffer(), .., rank.index as u8);
        rank.case(way.name, || finish(pair.peer.stream(on(&stream)).send_owned(block.whole())).unwrap());
        pair.peer.recv(&mut block.whole()).unwrap();
        block.buffer().verify_byte(1 - rank.index as u8, ..).unwrap();
    }
}

/// The kernel has the message announced, and claimed before its bytes are ready.
fn also_once_claimed(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let block = pair.alloc(Mem::Device, SMALL);
    rank.meet();
    if rank.leads() {
        stream.fill_after(2 * MOMENT, block.buffer(), .., 7);
        finish(pair.peer.stream(on(&stream)).send_owned(block.whole())).unwrap();
        return rank.meet();
    }
    let message = pair.peer.options().claim().unwrap();
    rank.meet();
    message.recv(&mut block.whole()).unwrap();
    block.buffer().verify_byte(7, ..).unwrap();
}

fn also_in_stream_order(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let block = pair.alloc(Mem::Device, LIMIT);
    for len in [0, SMALL, LIMIT] {
        block.fill(rank.index as u64, 0..len);
        finish(pair.peer.options().enqueue_send(on(&stream), block.part(0..len)).into_request()).unwrap();
        assert_eq!(pair.peer.recv(&mut block.whole()).unwrap().len(), len);
        block.check(1 - rank.index as u64, 0..len);
    }
}

/// The peer has the buffer mapped and its receive posted, so it must be kept from reading what is there later.
fn also_to_a_stopped_peer(rank: &Rank) {
    let pair = Pair::with(rank, &[PREFER_IPC, IMPATIENT].concat());
    let (block, other) = (pair.alloc(Mem::Device, LIMIT), rank.swap(Process::this()));
    pair.deliver(&block, 0, LIMIT);
    pair.deliver(&block, 0, 2 * SMALL);
    let halves = [0..LIMIT / 2, LIMIT / 2..LIMIT];
    if rank.leads() {
        rank.meet();
        other.stop();
        for (seed, half) in (1..).zip(halves) {
            block.fill(seed, half.clone());
            finish(pair.peer.options().send_owned(block.part(half))).unwrap();
        }
        block.clear(0..LIMIT);
        other.resume();
    } else {
        let posted = pair.peer.options().recv_owned(block.part(halves[0].clone()));
        rank.meet();
        finish(posted).unwrap();
        pair.peer.recv(&mut block.part(halves[1].clone())).unwrap();
        (1..).zip(halves).for_each(|(seed, half)| block.check(seed, half));
    }
}

/// They are within the credit, and far more than a link's ring holds.
fn however_many_a_stopped_peer_is_sent(rank: &Rank) {
    const COUNT: u64 = 2000;
    let (pair, other) = (Pair::with(rank, IMPATIENT), rank.swap(Process::this()));
    if rank.leads() {
        other.stop();
        (0..COUNT).for_each(|number| _ = finish(pair.peer.options().send_owned([number; 125])).unwrap());
        other.resume();
    }
    rank.meet();
    if !rank.leads() {
        for number in 0..COUNT {
            let mut inbox = [0u64; 125];
            pair.peer.recv(&mut inbox).unwrap();
            assert_eq!(inbox, [number; 125]);
        }
    }
    rank.meet();
}

fn a_large_credit_does_not_overrun_the_link(rank: &Rank) {
    const COUNT: usize = 100 * MIB / (8 * KIB);
    let pair = Pair::with(rank, &[IMPATIENT, &[("GDRT_EAGER_CREDIT", "128 MiB")]].concat());
    let other = rank.swap(Process::this());
    if rank.leads() {
        other.stop();
        let sends: Vec<_> = (0..COUNT).map(|number| pair.peer.options().send_owned([number; KIB])).collect();
        eventually("the sends go on without the peer", || sends[COUNT / 4].is_finished());
        thread::sleep(4 * MOMENT);
        other.resume();
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    } else {
        for number in 0..COUNT {
            let mut inbox = [0usize; KIB];
            pair.peer.recv(&mut inbox).unwrap();
            assert_eq!(inbox, [number; KIB]);
        }
    }
    rank.meet();
}

fn only_the_first_waits_for_a_stopped_peer(rank: &Rank) {
    // A 600th of this, which the first send waits for twice, is longer than the second send's time-out.
    let pair = Pair::with(rank, &[PREFER_IPC, &[("GDRT_PEER_TIMEOUT", "240 s")]].concat());
    let (block, other) = (pair.alloc(Mem::Device, LIMIT), rank.swap(Process::this()));
    pair.deliver(&block, 0, LIMIT);
    rank.meet();
    if rank.leads() {
        other.stop();
        block.fill(1, 0..LIMIT);
        pair.peer.send(&block.whole()).unwrap();
        block.fill(2, 0..LIMIT);
        let second = pair.peer.timeout(4 * MOMENT).send(&block.whole());
        other.resume();
        second.unwrap();
    }
    rank.meet();
    for seed in (1..=2).filter(|_| !rank.leads()) {
        pair.peer.recv(&mut block.whole()).unwrap();
        block.check(seed, 0..LIMIT);
    }
    rank.meet();
}

fn one_that_no_path_can_carry_fails_without_its_receive(rank: &Rank) {
    let pair = Pair::with(rank, &[("GDRT_PATHS", "host")]);
    let block = pair.alloc(Mem::Device, SMALL);
    fails_with(ErrorKind::NoPath, finish(pair.peer.options().send_owned(block.whole())));
    rank.meet();
    fails_with(ErrorKind::NoPath, pair.peer.recv(&mut block.whole()));
    pair.assert_alive();
}

fn the_credit_bounds_them_and_comes_back(rank: &Rank) {
    const WITHIN_CREDIT: usize = 3;
    for settings in [PREFER_IPC].into_iter().chain(Way::available(&[Way::PULL, Way::GDR]).map(|way| way.settings)) {
        let pair = Pair::with(rank, &[settings, &[("GDRT_EAGER_CREDIT", "100 KiB")]].concat());
        let block = pair.alloc(Mem::Device, LIMIT);
        for seed in 0..3 {
            block.fill(seed + 7 * rank.index as u64, 0..LIMIT);
            if rank.leads() {
                let sends: Vec<_> =
                    (0..=WITHIN_CREDIT).map(|_| pair.peer.options().send_owned(block.whole())).collect();
                let finished = || sends.iter().filter(|send| Request::is_finished(send)).count();
                eventually("the credit is spent", || finished() >= WITHIN_CREDIT);
                thread::sleep(2 * MOMENT);
                assert_eq!(finished(), WITHIN_CREDIT);
                rank.meet();
                sends.into_iter().for_each(|send| _ = finish(send).unwrap());
                pair.peer.recv(&mut [0u8; 0]).unwrap();
            } else {
                rank.meet();
                (0..=WITHIN_CREDIT).for_each(|_| _ = pair.peer.recv(&mut block.whole()).unwrap());
                block.check(seed, 0..LIMIT);
                pair.peer.send(&[0u8; 0]).unwrap();
            }
        }
    }
}

fn a_posted_receive_keeps_the_direct_path(rank: &Rank) {
    let pair = Pair::with(rank, PREFER_IPC);
    let block = pair.alloc(Mem::Device, SMALL);
    assert_eq!(pair.deliver(&block, 0, SMALL).path(), Path::CudaIpc);
    let late = if rank.leads() {
        let sent = pair.peer.send(&block.whole());
        rank.meet();
        sent
    } else {
        rank.meet();
        pair.peer.recv(&mut block.whole())
    };
    let late = late.unwrap();
    assert_eq!((late.path(), late.reason().map(|it| it.name())), (Path::Staged, Some("no-receive")));
}

/// The answer needs a peer that runs, and no receive.
fn a_confirmed_one_waits_for_the_peers_answer(rank: &Rank) {
    let (pair, other) = (Pair::with(rank, IMPATIENT), rank.swap(Process::this()));
    let messages = [0, SMALL, LIMIT].map(|len| pattern::bytes(len as u64, len));
    if rank.leads() {
        other.stop();
        let sends = messages.clone().map(|message| pair.peer.options().confirmed().send_owned(message));
        thread::sleep(4 * MOMENT);
        let has_any_finished = sends.iter().any(Request::is_finished);
        other.resume();
        assert!(!has_any_finished, "a stopped peer has confirmed a message");
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
        return rank.meet();
    }
    rank.meet();
    for message in messages {
        let mut inbox = vec![0u8; message.len()];
        pair.peer.recv(&mut inbox).unwrap();
        assert!(inbox == message);
    }
}

fn a_confirmed_one_fails_if_the_peer_dies_first(rank: &Rank) {
    let peer = connect_pair(rank, &context_with(IMPATIENT));
    if !rank.leads() {
        rank.tell(0, Process::this());
        process::wait_to_be_killed();
    }
    let victim: Process = rank.hear(1);
    victim.stop();
    let send = peer.options().confirmed().send_owned([7u8; SMALL]);
    // Its bytes leave once the peer has been silent for a while.
    thread::sleep(4 * MOMENT);
    victim.kill();
    fails_with(ErrorKind::PeerLost, finish(send));
}
