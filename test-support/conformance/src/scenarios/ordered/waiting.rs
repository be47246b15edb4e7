//! What a process may do while one of its streams waits for a message.

use std::sync::Barrier;
use std::thread::{self, sleep};
use std::time::Duration;

use cudarc::driver::result;
use gdr_transport::{ErrorKind, Layout, Path, Reason};
use gpu_kit::{Gpu, Graph, StandIn, Stream};

use crate::harness::Rank;
use crate::kit::*;

const ORDINARY: u64 = 9;

/// The default settings, with memory that would be pulled, pushed and passed through a ring on one host.
const KINDS: [(Mem, Mem); 3] = [(Mem::Device, Mem::Device), (Mem::Pool, Mem::Device), (Mem::Pool, Mem::Pool)];

/// A call that waits for every stream. All but the last also stop the driver calls of other threads.
#[derive(Clone, Copy, Debug)]
pub enum Stall {
    FirstLaunch,
    Free,
    Synchronize,
}

impl Stall {
    const ALL: [Self; 3] = [Self::FirstLaunch, Self::Free, Self::Synchronize];

    pub fn call(self, gpu: &Gpu, stream: &Stream) {
        match self {
            Self::FirstLaunch => stream.launch_for_the_first_time(),
            Self::Free => {
                // SAFETY: nothing uses the memory.
                gpu.with_current(|| unsafe { result::malloc_sync(MIB).and_then(|it| result::free_sync(it)) }).unwrap();
            }
            Self::Synchronize => gpu.synchronize(),
        }
    }

    pub fn each(rank: &Rank, body: impl Fn(Self)) {
        Self::ALL.into_iter().for_each(|stall| rank.case(format_args!("{stall:?}"), || body(stall)));
    }
}

pub fn all(rank: &Rank, by: By) {
    rank.part_with(calls_that_wait_for_the_gpu_return_once_the_peer_sends, by);
    rank.part_with(both_sides_may_send_receive_and_stall, by);
    rank.part_with(the_reply_may_depend_on_an_earlier_ordinary_transfer, by);
    rank.part_with(the_reply_may_depend_on_a_later_ordinary_send, by);
    rank.part_with(a_transfer_that_is_half_done_survives_a_wait, by);
    rank.part_with(ordinary_transfers_start_and_finish_while_a_stream_waits, by);
    rank.part_with(a_send_may_follow_a_kernel_that_has_finished, by);
    rank.part_with(a_send_cannot_follow_a_stream_that_is_being_captured, by);
    rank.part_with(another_context_may_end_while_a_stream_waits, by);
}

/// Rank 1 queues a receive step and runs `meanwhile`. Rank 0 sends only once its own `meanwhile` has returned.
fn while_rank_1_waits<T, R>(
    pair: &Pair,
    by: By,
    before: impl FnOnce() -> T,
    meanwhile: impl FnOnce(&Stream, T) -> R,
) -> R {
    let rank = pair.rank;
    let (payload, stream) = (Payload::new(rank, pair.context(), 1, 70_001), rank.gpu().stream());
    let mut end = End::new(by, &pair.peer, &payload, rank.leads());
    let prepared = before();
    let result = if rank.leads() {
        rank.meet();
        sleep(MOMENT / 2);
        let result = meanwhile(&stream, prepared);
        end.step(&stream);
        result
    } else {
        end.step(&stream);
        assert!(!stream.is_idle());
        rank.meet();
        meanwhile(&stream, prepared)
    };
    end.assert_steps(1);
    result
}

fn calls_that_wait_for_the_gpu_return_once_the_peer_sends(rank: &Rank, by: By) {
    let pair = Pair::new(rank);
    Stall::each(rank, |stall| {
        let meanwhile = |stream: &Stream, ()| {
            if !rank.leads() {
                stall.call(rank.gpu(), stream);
            }
        };
        while_rank_1_waits(&pair, by, || (), meanwhile);
    });
}

fn both_sides_may_send_receive_and_stall(rank: &Rank, by: By) {
    const STEPS: u64 = 5;
    let pair = Pair::new(rank);
    Stall::each(rank, |stall| {
        let (payloads, stream) = (Exchange::payloads(rank, pair.context(), large() / 4), rank.gpu().stream());
        let mut exchange = Exchange::new(rank, by, &pair.peer, &payloads);
        // The bytes are still to move when the stall begins.
        stream.delay(MOMENT / 2);
        (0..STEPS).for_each(|_| exchange.step(&stream));
        stall.call(rank.gpu(), &stream);
        exchange.assert_steps(STEPS);
    });
}

fn the_reply_may_depend_on_an_earlier_ordinary_transfer(rank: &Rank, by: By) {
    let pair = Pair::new(rank);
    for (seed, (sender, (source, target))) in
        (0..).zip([0, 1].into_iter().flat_map(|it| KINDS.map(|kinds| (it, kinds))))
    {
        let sends = rank.index == sender;
        let block = pair.alloc(if sends { source } else { target }, large());
        block.fill(if sends { seed } else { !seed }, 0..large());
        let options = pair.peer.tag(ORDINARY).synchronous();
        let post = || if sends { options.send_owned(block.whole()) } else { options.recv_owned(block.whole()) };
        let meanwhile = |stream: &Stream, early: Option<_>| {
            if !rank.leads() {
                Stall::Free.call(rank.gpu(), stream);
            }
            finish(early.unwrap_or_else(post)).unwrap();
        };
        rank.case(format_args!("rank {sender} sends {source:?} to {target:?}"), || {
            while_rank_1_waits(&pair, by, || (!rank.leads()).then(post), meanwhile);
            block.check(seed, 0..large());
        });
    }
}

fn the_reply_may_depend_on_a_later_ordinary_send(rank: &Rank, by: By) {
    let pair = Pair::new(rank);
    let (block, options) = (pair.alloc(Mem::Pool, large()), pair.peer.tag(ORDINARY));
    block.fill(rank.index as u64, 0..large());
    let meanwhile = |stream: &Stream, ()| {
        if rank.leads() {
            options.recv(&mut block.whole()).unwrap();
        } else {
            let send = options.send_owned(block.whole());
            Stall::Free.call(rank.gpu(), stream);
            finish(send).unwrap();
        }
    };
    while_rank_1_waits(&pair, by, || (), meanwhile);
    block.check(1, 0..large());
}

fn a_transfer_that_is_half_done_survives_a_wait(rank: &Rank, by: By) {
    let pair = Pair::with(rank, &[STAGED_ONLY, TINY_CHUNKS].concat());
    let block = pair.alloc(Mem::Device, large());
    for sender in [0, 1] {
        block.fill((rank.index == sender).into(), 0..large());
        let start = || {
            let options = pair.peer.tag(ORDINARY).synchronous();
            let request = if rank.index == sender {
                options.send_owned(block.whole())
            } else {
                options.recv_owned(block.whole())
            };
            rank.meet();
            request.is_finished();
            request
        };
        let meanwhile = |stream: &Stream, request| {
            if !rank.leads() {
                Stall::Free.call(rank.gpu(), stream);
            }
            finish(request).unwrap();
        };
        rank.case(format_args!("rank {sender} sends"), || {
            while_rank_1_waits(&pair, by, start, meanwhile);
            block.check(1, 0..large());
        });
    }
}

fn ordinary_transfers_start_and_finish_while_a_stream_waits(rank: &Rank, by: By) {
    let pair = Pair::new(rank);
    let [outgoing, incoming] = [(); 2].map(|()| pair.alloc(Mem::Device, large()));
    outgoing.fill(rank.index as u64, 0..large());
    let meanwhile = |stream: &Stream, ()| {
        for part in [0..SMALL, SMALL..large()] {
            let got = pair.peer.tag(ORDINARY).sendrecv(&outgoing.part(part.clone()), &mut incoming.part(part)).unwrap();
            if !rank.leads() {
                assert!(!stream.is_idle());
                assert_eq!(got.reason(), Some(Reason::StreamOrdered));
                // A long message takes a bounce buffer on the GPU if the receiver's copy comes in time.
                assert!(got.path() == Path::Staged || (got.path() == Path::CudaIpc && got.len() >= 512 * KIB), "{got}");
            }
        }
        rank.meet();
    };
    while_rank_1_waits(&pair, by, || (), meanwhile);
    incoming.check(1 - rank.index as u64, 0..large());
    rank.case("afterwards", || pair.pass(&outgoing, 0, large()));
}

/// It needs more hardware queues than an MPS client has by default.
pub fn transfers_pass_a_blocked_one_and_pile_up_no_streams(rank: &Rank, by: By) {
    const ROUNDS: usize = 40;
    let pair = Pair::new(rank);
    let [blocked, passing] = [SMALL, ROUNDS * SMALL].map(|len| pair.alloc(Mem::Device, len));
    blocked.fill(rank.index as u64, 0..SMALL);
    passing.fill(rank.index as u64, 0..passing.len());
    let parts = || (0..ROUNDS).map(|round| passing.part(round * SMALL..(round + 1) * SMALL));
    let streams = || StandIn::get().map(|stand_in| stand_in.streams());
    let options = pair.peer.tag(ORDINARY);
    let meanwhile = |stream: &Stream, ()| {
        let behind_the_wait = (!rank.leads()).then(|| options.stream(on(stream)).send_owned(blocked.whole()));
        if let Some(send) = &behind_the_wait {
            let before = streams();
            parts().for_each(|mut part| _ = options.recv(&mut part).unwrap());
            assert!(!send.is_finished());
            assert!(streams() <= before.map(|count| count + ROUNDS / 2), "{:?} streams, from {before:?}", streams());
        } else {
            parts().for_each(|part| _ = options.send(&part).unwrap());
        }
        rank.meet();
        behind_the_wait
    };
    match while_rank_1_waits(&pair, by, || (), meanwhile) {
        Some(send) => finish(send).unwrap(),
        None => options.recv(&mut blocked.whole()).unwrap(),
    };
    blocked.check(1, 0..SMALL);
    passing.check(0, 0..passing.len());
}

/// What keeps the GPU busy during a transfer.
#[derive(Clone, Copy, Debug)]
enum Beside {
    OwnCopy,
    Kernel,
    KernelThatItFollows,
    KernelAndAfterIdleStream,
}

impl Beside {
    const ALL: [Self; 4] = [Self::OwnCopy, Self::Kernel, Self::KernelThatItFollows, Self::KernelAndAfterIdleStream];
}

/// With the two hardware queues of an MPS client, the wait takes one and a kernel the other. The driver may then put the
/// library's copy behind the wait, and so it may if two of those copies overlap.
pub fn transfers_pass_a_wait_that_shares_their_hardware_queue(rank: &Rank, by: By) {
    let pair = Pair::new(rank);
    let [outgoing, incoming] = [(); 2].map(|()| pair.alloc(Mem::Device, large()));
    let [computing, idle] = [(); 2].map(|()| rank.gpu().stream());
    // Loads the kernel.
    idle.delay(Duration::ZERO);
    let every_other_page = Layout::strided::<u8>(0, [large() / (8 * KIB), 4 * KIB], [8 * KIB, 1]).unwrap();
    let messages = [(SMALL, None), (large(), None), (large(), Some(&every_other_page))];
    let cases = messages.into_iter().flat_map(|message| Beside::ALL.map(|beside| (message, beside)));
    for (seed, ((len, layout), beside)) in (0..).step_by(2).zip(cases) {
        let (ours, theirs) = (seed + rank.index as u64, seed + 1 - rank.index as u64);
        outgoing.fill(ours, 0..len);
        incoming.fill(!theirs, 0..len);
        let options = layout.map_or(pair.peer.tag(ORDINARY), |layout| pair.peer.tag(ORDINARY).layout(layout));
        let options = match beside {
            Beside::KernelThatItFollows => options.stream(on(&computing)),
            Beside::KernelAndAfterIdleStream => options.stream(on(&idle)),
            Beside::Kernel | Beside::OwnCopy => options,
        };
        let meanwhile = |sends: bool, stream: &Stream| {
            // Under MPS a short step waits in its kernel, and blocks its queue only once another follows it.
            stream.delay(Duration::ZERO);
            if let Beside::OwnCopy = beside {
                options.sendrecv(&outgoing.part(0..len), &mut incoming.part(0..len)).unwrap();
            } else {
                computing.delay(MOMENT / 4);
                if sends {
                    options.send(&outgoing.part(0..len)).unwrap();
                } else {
                    options.recv(&mut incoming.part(0..len)).unwrap();
                }
            }
            rank.meet();
        };
        let has_layout = layout.is_some();
        rank.case(format_args!("{len} bytes, layout: {has_layout}, beside {beside:?}"), || {
            for sender in [0, 1] {
                // Work that is left over could put the test's own kernel behind the wait.
                let drain = || rank.gpu().synchronize();
                while_rank_1_waits(&pair, by, drain, |stream, ()| meanwhile(rank.index == sender, stream));
            }
            for page in (0..len).step_by(4 * KIB) {
                let is_left_out = has_layout && (page % (8 * KIB) != 0 || page + 8 * KIB > len);
                incoming.check_from(if is_left_out { !theirs } else { theirs }, page, page..len.min(page + 4 * KIB));
            }
        });
    }
}

/// With two hardware queues, a copy whose launches alternate with another's can have its later ones put behind the wait.
pub fn threads_send_side_by_side_while_a_stream_waits(rank: &Rank, by: By) {
    const ROUNDS: usize = 20;
    const LEN: usize = 300 * KIB;
    let pair = Pair::new(rank);
    let blocks = [(); 2].map(|()| pair.alloc(Mem::Device, LEN));
    blocks.iter().for_each(|block| block.fill(rank.index as u64, 0..LEN));
    let (options, together, leads) = (pair.peer.tag(ORDINARY), Barrier::new(2), rank.leads());
    let meanwhile = |_: &Stream, ()| {
        thread::scope(|scope| {
            for mut buffer in blocks.iter().map(Block::whole) {
                let together = &together;
                scope.spawn(move || {
                    for _ in 0..ROUNDS {
                        together.wait();
                        if leads { options.recv(&mut buffer) } else { options.send(&buffer) }.unwrap();
                    }
                });
            }
        });
        rank.meet();
    };
    while_rank_1_waits(&pair, by, || (), meanwhile);
    blocks.iter().for_each(|block| block.check(1, 0..LEN));
}

fn a_send_may_follow_a_kernel_that_has_finished(rank: &Rank, by: By) {
    const FILLED: u8 = 7;
    let pair = Pair::new(rank);
    let (block, filler) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    // Loads the kernel.
    filler.delay(Duration::ZERO);
    let meanwhile = |_: &Stream, ()| {
        if rank.leads() {
            pair.peer.tag(ORDINARY).recv(&mut block.whole()).unwrap();
        } else {
            filler.fill_after(Duration::ZERO, block.buffer(), .., FILLED);
            filler.wait_by_event();
            pair.peer.tag(ORDINARY).stream(on(&filler)).send(&block.whole()).unwrap();
        }
    };
    while_rank_1_waits(&pair, by, || (), meanwhile);
    block.buffer().verify_byte(FILLED, ..).unwrap();
}

fn a_send_cannot_follow_a_stream_that_is_being_captured(rank: &Rank, by: By) {
    let pair = Pair::new(rank);
    let (block, captured) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    let meanwhile = |_: &Stream, ()| {
        let send = || pair.peer.tag(ORDINARY).stream(on(&captured)).send(&block.whole());
        _ = Graph::capture(&captured, || {
            assert_mentions(fails_with(ErrorKind::Cuda, send()), &["CAPTURE_UNSUPPORTED"])
        });
        rank.meet();
    };
    while_rank_1_waits(&pair, by, || (), meanwhile);
}

fn another_context_may_end_while_a_stream_waits(rank: &Rank, by: By) {
    let (pair, other) = (Pair::new(rank), Pair::new(rank));
    let (block, second_stream) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    block.fill(rank.index as u64, 0..SMALL);
    let meanwhile = |stream: &Stream, ()| {
        let options = other.peer.tag(ORDINARY);
        if rank.leads() {
            options.send(&block.whole()).unwrap();
            rank.meet();
        } else {
            // So that the other context too relays its transfer, on a stream that ends with it.
            let never_sent = other.peer.tag(ORDINARY + 1).enqueue_recv(on(&second_stream), block.part(0..0));
            let never_sent = never_sent.into_request();
            assert_eq!(options.recv(&mut block.whole()).unwrap().reason(), Some(Reason::StreamOrdered));
            drop(never_sent);
            drop(other);
            assert!(!stream.is_idle());
            rank.meet();
        }
    };
    while_rank_1_waits(&pair, by, || (), meanwhile);
    block.check(0, 0..SMALL);
}
