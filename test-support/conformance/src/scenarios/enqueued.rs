//! One-shot sends and receives in stream order. A scenario has several parts, since starting a GPU process is slow.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::Duration;

use gdr_transport::{ErrorKind, Memory, Path, Reason};
use gpu_kit::sys::CUresult;
use gpu_kit::{Graph, StandIn, pattern};

use super::ordered::waiting::Stall;
use super::ordered::{delivery, refusals, releasing, resets, tracking, traffic, waiting};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(delivering).gpu(),
        Scenario::new(matching_and_failing).gpu(),
        Scenario::new(while_a_stream_waits).gpu(),
        Scenario::new(while_a_stream_waits).labelled("sanitized").env("CUDA_STAND_IN_SANITIZER", "on").stand_in(),
        Scenario::new(with_two_hardware_queues).env("CUDA_DEVICE_MAX_CONNECTIONS", "2").gpu(),
        Scenario::new(beside_a_blocked_transfer).env("CUDA_DEVICE_MAX_CONNECTIONS", "8").gpu(),
        Scenario::new(beside_a_blocked_transfer).labelled("sanitized").env("CUDA_STAND_IN_SANITIZER", "on").stand_in(),
        Scenario::new(beside_ordinary_traffic).env("CUDA_DEVICE_MAX_CONNECTIONS", "32").gpu(),
        Scenario::new(a_death_releases_a_waiting_stream).ranks(1).victims(2).gpu(),
        Scenario::new(nothing_is_left_behind).stand_in(),
        Scenario::new(a_call_that_cannot_be_launched_posts_nothing).stand_in(),
        Scenario::new(when_a_later_launch_is_refused).stand_in(),
        Scenario::new(resets::landing_memory_goes_with_its_cuda_context).gpu(),
        Scenario::new(resets::a_failed_load_leaves_no_module_behind).stand_in(),
        Scenario::new(under_mps).env("CUDA_STAND_IN_MPS", "on").stand_in().shm_only(),
    ]
}

/// There a short receive waits in its kernel.
fn under_mps(rank: &Rank) {
    rank.part_with(delivery::any_length_arrives_at_any_offset, By::OneShot);
    rank.part_with(releasing::closing_releases_a_waiting_stream, By::OneShot);
}

fn delivering(rank: &Rank) {
    rank.part(a_long_run_of_steps_is_queued_at_once);
    rank.part(enqueued_and_ordinary_calls_match_each_other);
    rank.part(tracking::a_read_follows_a_one_shot_receive);
    rank.part_with(delivery::any_length_arrives_at_any_offset, By::OneShot);
    rank.part_with(delivery::every_kind_of_memory_sends_and_receives, By::OneShot);
    rank.part_with(delivery::transfers_leave_a_capture_on_another_thread_alone, By::OneShot);
    if rank.leads() {
        rank.part_with(delivery::a_process_is_its_own_peer, By::OneShot);
    }
}

fn matching_and_failing(rank: &Rank) {
    rank.part(receives_match_in_posting_order_from_any_source);
    rank.part(a_long_message_is_truncated);
    rank.part(a_time_out_or_a_cancel_releases_the_stream);
    rank.part(a_dropped_receive_releases_the_stream);
    rank.part(receives_may_be_dropped_in_reverse_order);
    rank.part(landing_buffers_stay_within_their_limit);
    rank.part(a_capturing_stream_is_refused);
    rank.part(host_memory_is_refused);
    rank.part(forbidding_the_staged_path_fails_both_ends);
    rank.part_with(releasing::closing_releases_a_waiting_stream, By::OneShot);
}

fn beside_a_blocked_transfer(rank: &Rank) {
    waiting::transfers_pass_a_blocked_one_and_pile_up_no_streams(rank, By::OneShot);
}

fn beside_ordinary_traffic(rank: &Rank) {
    rank.part_with(traffic::a_step_starts_beside_steady_traffic, By::OneShot);
    rank.part_with(traffic::transfers_may_be_longer_than_the_landing_limit, By::OneShot);
    rank.part_with(traffic::long_transfers_reuse_their_pinned_memory, By::OneShot);
}

fn when_a_later_launch_is_refused(rank: &Rank) {
    rank.part(refusals::a_one_shot_call_keeps_its_buffer);
    rank.part(refusals::a_relayed_transfer_keeps_its_buffer);
}

fn while_a_stream_waits(rank: &Rank) {
    waiting::all(rank, By::OneShot);
    rank.part(both_sides_may_send_as_usual_enqueue_and_stall);
    rank.part(another_thread_may_free_while_a_receive_is_enqueued);
}

fn with_two_hardware_queues(rank: &Rank) {
    rank.part_with(waiting::threads_send_side_by_side_while_a_stream_waits, By::OneShot);
    rank.part_with(waiting::transfers_pass_a_wait_that_shares_their_hardware_queue, By::OneShot);
}

fn a_death_releases_a_waiting_stream(rank: &Rank) {
    releasing::a_death_releases_a_waiting_stream(rank, By::OneShot);
}

fn nothing_is_left_behind(rank: &Rank) {
    delivery::nothing_is_left_behind(rank, By::OneShot);
}

/// More than a stream holds, so the later calls block until the earlier steps have run.
fn a_long_run_of_steps_is_queued_at_once(rank: &Rank) {
    let (pair, steps) = (Pair::new(rank), RIG.scaled(2000, 50));
    let (payloads, stream) = (Exchange::payloads(rank, pair.context(), 4 * KIB), rank.gpu().stream());
    let mut exchange = Exchange::new(rank, By::OneShot, &pair.peer, &payloads);
    (0..steps).for_each(|_| exchange.step(&stream));
    exchange.assert_steps(steps);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Enqueued,
    Ordinary(Mem),
}

fn enqueued_and_ordinary_calls_match_each_other(rank: &Rank) {
    let pair = Pair::new(rank);
    let stream = rank.gpu().stream();
    let (enqueued, device, host) = (Call::Enqueued, Call::Ordinary(Mem::Device), Call::Ordinary(Mem::Pageable));
    let pairings =
        [[enqueued; 2], [enqueued, device], [device, enqueued], [device; 2], [enqueued, host], [host, enqueued]];
    let mut seed = 0;
    for calls in pairings {
        let call = calls[rank.index];
        let block = pair.alloc(if let Call::Ordinary(mem) = call { mem } else { Mem::Device }, large() + MARGIN);
        for (len, first) in [(0, 1), (SMALL, 0), (SMALL, 1), (large(), 0), (large(), 1)] {
            seed += 1;
            let options = pair.peer.tag(seed).word(!seed);
            let post = || match (rank.leads(), call) {
                (true, Call::Enqueued) => options.enqueue_send(on(&stream), block.part(0..len)).into_request(),
                (true, Call::Ordinary(_)) => options.send_owned(block.part(0..len)),
                (false, Call::Enqueued) => options.enqueue_recv(on(&stream), block.whole()).into_request(),
                (false, Call::Ordinary(_)) => options.recv_owned(block.whole()),
            };
            rank.case(format_args!("{calls:?}, {len} bytes, rank {first} first"), || {
                block.clear(0..len + MARGIN);
                if rank.leads() {
                    block.fill(seed, 0..len);
                }
                let early = (rank.index == first).then(post);
                rank.meet();
                let done = finish(early.unwrap_or_else(post)).unwrap();
                assert_eq!((done.len(), done.tag(), done.word(), done.peer()), (len, seed, !seed, pair.peer.id()));
                if call == Call::Enqueued && len > 0 {
                    let may_stay_on_gpu = len > SMALL && !calls.contains(&host);
                    assert!(done.path() == Path::Staged || may_stay_on_gpu, "{done}");
                    assert_eq!(done.reason(), Some(Reason::StreamOrdered));
                }
                block.check(seed, 0..len);
                block.check_untouched(len..len + MARGIN);
            });
        }
    }
}

fn both_sides_may_send_as_usual_enqueue_and_stall(rank: &Rank) {
    let pair = Pair::new(rank);
    let stream = rank.gpu().stream();
    let [outgoing, incoming] = [(); 2].map(|()| pair.alloc(Mem::Device, large()));
    outgoing.fill(rank.index as u64, 0..large());
    Stall::each(rank, |stall| {
        for len in [SMALL, large()] {
            incoming.clear(0..len);
            let send = pair.peer.options().send_owned(outgoing.part(0..len));
            let receive = pair.peer.options().enqueue_recv(on(&stream), incoming.whole());
            stall.call(rank.gpu(), &stream);
            incoming.check(1 - rank.index as u64, 0..len);
            [send, receive.into_request()].into_iter().for_each(|it| assert_eq!(finish(it).unwrap().len(), len));
        }
    });
}

fn receives_match_in_posting_order_from_any_source(rank: &Rank) {
    let pair = Pair::new(rank);
    let (blocks, stream) = ([(); 4].map(|()| pair.alloc(Mem::Device, SMALL)), rank.gpu().stream());
    let requests = if rank.leads() {
        (0..).zip(&blocks).for_each(|(seed, block)| block.fill(seed, 0..SMALL));
        rank.meet();
        // The ordinary sends are ready long before the enqueued ones.
        stream.delay(MOMENT);
        [
            pair.peer.tag(0x10).enqueue_send(on(&stream), blocks[0].whole()).into_request(),
            pair.peer.tag(0x11).send_owned(blocks[1].whole()),
            pair.peer.tag(0x12).enqueue_send(on(&stream), blocks[2].whole()).into_request(),
            pair.peer.tag(0x13).send_owned(blocks[3].whole()),
        ]
    } else {
        let (anyone, peer) = (pair.context().any_source().tag(0x10).mask(!0xf), pair.peer.mask(0));
        let receives = [
            anyone.enqueue_recv(on(&stream), blocks[0].whole()).into_request(),
            peer.enqueue_recv(on(&stream), blocks[1].whole()).into_request(),
            peer.recv_owned(blocks[2].whole()),
            anyone.enqueue_recv(on(&stream), blocks[3].whole()).into_request(),
        ];
        rank.meet();
        receives
    };
    for (seed, request) in (0..).zip(requests) {
        let done = finish(request).unwrap();
        assert_eq!((done.tag(), done.peer()), (0x10 + seed, pair.peer.id()));
    }
    (0..).zip(&blocks).for_each(|(seed, block)| block.check(seed, 0..SMALL));
}

fn a_long_message_is_truncated(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, large()), rank.gpu().stream());
    for (len, capacity) in [(SMALL, SMALL - 1), (SMALL, 0), (large(), 70_001)] {
        if rank.leads() {
            block.fill(1, 0..len);
            pair.peer.options().enqueue_send(on(&stream), block.part(0..len)).wait().0.unwrap();
        } else {
            block.clear(0..large());
            let (outcome, _) = pair.peer.options().enqueue_recv(on(&stream), block.part(0..capacity)).wait();
            assert_eq!(fails_with(ErrorKind::Truncated, outcome).envelope().unwrap().len(), len);
            block.check(1, 0..capacity);
            block.check_untouched(capacity..large());
        }
    }
}

fn a_time_out_or_a_cancel_releases_the_stream(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, large()), rank.gpu().stream());
    block.clear(0..large());
    // The tags differ, so nothing matches.
    let options = pair.peer.tag(rank.index as u64).synchronous();
    for kind in [ErrorKind::Timeout, ErrorKind::Cancelled] {
        let options = if kind == ErrorKind::Timeout { options.timeout(MOMENT) } else { options };
        let call = if rank.leads() {
            options.enqueue_send(on(&stream), block.whole())
        } else {
            options.enqueue_recv(on(&stream), block.whole())
        };
        if kind == ErrorKind::Cancelled {
            call.cancel();
        }
        // Nothing but the library's own thread is there to notice the time-out.
        Stall::Free.call(rank.gpu(), &stream);
        stream.synchronize();
        fails_with(kind, call.wait().0);
        block.check_untouched(0..large());
    }
    pair.pass(&block, 0, large());
    assert_eq!(pair.peer.mask(0).try_probe().unwrap(), None);
}

fn a_dropped_receive_releases_the_stream(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    block.clear(0..SMALL);
    let receive = pair.peer.mask(0).enqueue_recv(on(&stream), block.whole());
    sleep(MOMENT);
    assert!(!stream.is_idle() && !receive.is_finished());
    drop(receive);
    block.check_untouched(0..SMALL);
    pair.pass(&block, 0, SMALL);
}

fn landing_buffers_stay_within_their_limit(rank: &Rank) {
    const LEN: usize = 600 * KIB;
    let pair = Pair::with(rank, &[("GDRT_LANDING_LIMIT", "1 MiB")]);
    let (block, stream) = (pair.alloc(Mem::Device, 2 * LEN), rank.gpu().stream());
    let options = pair.peer.options();
    let refused = |outcome| assert_mentions(fails_with(ErrorKind::Limit, outcome), &["GDRT_LANDING_LIMIT"]);
    refused(options.enqueue_send(on(&stream), block.whole()).wait().0);
    refused(options.enqueue_recv(on(&stream), block.whole()).wait().0);
    // Each round needs the room of the one before.
    for seed in 0..3 {
        if rank.leads() {
            block.fill(seed, 0..LEN);
            rank.meet();
            options.enqueue_send(on(&stream), block.part(0..LEN)).wait().0.unwrap();
        } else {
            let within_limit = options.enqueue_recv(on(&stream), block.part(0..LEN));
            refused(options.enqueue_recv(on(&stream), block.part(LEN..2 * LEN)).wait().0);
            rank.meet();
            within_limit.wait().0.unwrap();
            block.check(seed, 0..LEN);
        }
    }
    // Were a send to take the room of the receive, neither rank's send would ever end.
    let send = options.enqueue_send(on(&stream), block.part(0..LEN));
    options.enqueue_recv(on(&stream), block.part(LEN..2 * LEN)).wait().0.unwrap();
    send.wait().0.unwrap();
}

fn a_capturing_stream_is_refused(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    let graph = Graph::capture(&stream, || {
        let options = pair.peer.mask(0);
        for call in [options.enqueue_send(on(&stream), block.whole()), options.enqueue_recv(on(&stream), block.whole())]
        {
            assert_mentions(fails_with(ErrorKind::InvalidArgument, call.wait().0), &["channel"]);
        }
    });
    graph.expect("a refusal to leave the capture valid").launch(&stream, 1);
    pair.pass(&block, 0, SMALL);
    assert_eq!(pair.peer.mask(0).try_probe().unwrap(), None);
}

fn host_memory_is_refused(rank: &Rank) {
    let pair = Pair::new(rank);
    let stream = rank.gpu().stream();
    for mem in [Mem::Pageable, Mem::Pinned, Mem::LibraryHost] {
        let (block, options) = (pair.alloc(mem, SMALL), pair.peer.mask(0));
        for call in [options.enqueue_send(on(&stream), block.whole()), options.enqueue_recv(on(&stream), block.whole())]
        {
            assert_eq!(call.start_error().map(|error| error.kind()), Some(ErrorKind::InvalidArgument), "{mem:?}");
        }
    }
    stream.synchronize();
    pair.assert_alive();
}

fn a_call_that_cannot_be_launched_posts_nothing(rank: &Rank) {
    let (pair, stand_in) = (Pair::new(rank), StandIn::get().unwrap());
    let (block, stream) = (pair.alloc(Mem::Device, large()), rank.gpu().stream());
    block.clear(0..large());
    // Loading the kernels takes a launch of its own.
    pair.peer.warm_up(Memory::Device(0)).unwrap();
    // A long message takes two launches.
    for nth in [1, 2] {
        stand_in.fail_nth("cuLaunchKernel", nth, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        let options = pair.peer.mask(0);
        let call = if rank.leads() {
            options.enqueue_send(on(&stream), block.whole())
        } else {
            options.enqueue_recv(on(&stream), block.whole())
        };
        fails_with(ErrorKind::Cuda, call.wait().0);
        eventually("the stream is released", || stream.is_idle());
        block.check_untouched(0..large());
    }
    rank.meet();
    pair.pass(&block, 0, large());
    assert_eq!(pair.peer.mask(0).try_probe().unwrap(), None);
}

fn forbidding_the_staged_path_fails_both_ends(rank: &Rank) {
    let pair = Pair::with(rank, IPC_ONLY);
    let (payload, stream) = (Payload::new(rank, pair.context(), 1, SMALL), rank.gpu().stream());
    let mut end = End::new(By::OneShot, &pair.peer, &payload, rank.leads());
    end.step(&stream);
    assert_mentions(fails_with(ErrorKind::NoPath, end.outcome()), &["GDRT_PATHS"]);
    if !rank.leads() {
        payload.assert_untouched();
    }
}

fn receives_may_be_dropped_in_reverse_order(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, large()), rank.gpu().stream());
    block.clear(0..large());
    let [first, second] = [(); 2].map(|()| pair.peer.tag(1).enqueue_recv(on(&stream), block.whole()));
    drop(second);
    // It must not be given the bounce buffer that the stream has yet to pass.
    let third = pair.peer.tag(2).enqueue_recv(on(&stream), block.part(0..SMALL));
    drop(first);
    rank.meet();
    pair.peer.tag(2).send(&pattern::bytes(1, SMALL)).unwrap();
    third.wait().0.unwrap();
    block.check(1, 0..SMALL);
    block.check_untouched(SMALL..large());
}

/// The free may begin between any two driver calls of the receive.
fn another_thread_may_free_while_a_receive_is_enqueued(rank: &Rank) {
    let (pair, rounds) = (Pair::new(rank), RIG.scaled(200, 10));
    if rank.leads() {
        return (0..rounds).for_each(|_| _ = pair.peer.options().synchronous().send(&[0u8]).unwrap());
    }
    let (block, gpu, is_over) = (pair.alloc(Mem::Device, SMALL), rank.gpu(), AtomicBool::new(false));
    let (stream, other) = (gpu.stream(), gpu.stream());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                Stall::Free.call(gpu, &other);
                sleep(Duration::from_micros(20));
            }
        });
        let receive = |_| pair.peer.options().enqueue_recv(on(&stream), block.whole()).wait().0.map(drop);
        let outcome = (0..rounds).try_for_each(receive);
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
}
