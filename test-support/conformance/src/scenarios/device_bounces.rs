//! Long messages of one-shot calls, and of ordinary ones beside a waiting step, which keep off the host if they can.

use std::thread::sleep;
use std::time::Duration;

use gdr_transport::{ErrorKind, Method, Path, Reason, Transfer};
use gpu_kit::Stream;

use super::ordered::waiting::Stall;
use crate::harness::{Rank, Scenario};
use crate::kit::*;

/// The receiver waits longer for its copy the longer the message is, which a loaded machine needs.
const LONG: usize = 8 * MIB + 3;

pub fn scenarios() -> Vec<Scenario> {
    let on_two_gpus = |scenario: Scenario| scenario.stand_in().env_each("CUDA_STAND_IN_GPUS", &["0", "1"]);
    let unusable = |label| on_two_gpus(Scenario::new(a_gpu_that_cannot_be_read_has_them_staged).labelled(label));
    let all = [
        Scenario::new(long_messages_stay_on_the_gpu).gpu(),
        on_two_gpus(Scenario::new(long_messages_stay_on_the_gpu).labelled("two_gpus")),
        Scenario::new(when_the_receiver_cannot_copy_at_once).env("CUDA_DEVICE_MAX_CONNECTIONS", "8").gpu(),
        unusable("no_peer_access").env("CUDA_STAND_IN_PEER_ACCESS", "off"),
        unusable("copies_dropped").env("CUDA_STAND_IN_PEER_COPIES", "drop"),
    ];
    all.into_iter().map(Scenario::shm_only).collect()
}

#[derive(Clone, Copy)]
enum Call<'a> {
    Enqueued(&'a Stream),
    Ordinary,
    BesideAStep,
}

/// A checked message from rank 0.
fn pass(pair: &Pair, block: &Block, call: Call, seed: u64) -> Transfer {
    let leads = pair.rank.leads();
    // The receive buffer is longer than the message, and lies elsewhere in its page.
    let (message, buffer) = if leads { (5..5 + LONG, 5..5 + LONG) } else { (16..16 + LONG, 16..block.len()) };
    if leads {
        block.fill(seed, message.clone())
    } else {
        block.clear(0..block.len())
    }
    pair.rank.meet();
    let (options, buffer) = (pair.peer.tag(9), block.part(buffer));
    let transfer = || {
        let request = match (leads, call) {
            (true, Call::Enqueued(stream)) => options.enqueue_send(on(stream), buffer).into_request(),
            (false, Call::Enqueued(stream)) => options.enqueue_recv(on(stream), buffer).into_request(),
            (true, _) => options.send_owned(buffer),
            (false, _) => options.recv_owned(buffer),
        };
        finish(request).unwrap()
    };
    let transfer = if let Call::BesideAStep = call { while_both_wait(pair, By::Channel, transfer) } else { transfer() };
    block.check(seed, message.clone());
    if !leads {
        block.check_untouched(0..message.start);
        block.check_untouched(message.end..block.len());
    }
    transfer
}

fn long_messages_stay_on_the_gpu(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Pool, LONG + MARGIN), rank.gpu().stream());
    let check = |call: Call| {
        let expected = (Path::CudaIpc, Method::DeviceRing, Some(Reason::StreamOrdered));
        let routes =
            (0..100).map(|seed| pass(&pair, &block, call, seed)).map(|it| (it.path(), it.method(), it.reason()));
        assert_eq!(routes.filter(|route| rank.gather(*route == expected) == [true; 2]).take(3).count(), 3);
    };
    for enqueues in [[true, true], [true, false], [false, true]] {
        rank.case(format_args!("enqueued: {enqueues:?}"), || {
            check(if enqueues[rank.index] { Call::Enqueued(&stream) } else { Call::Ordinary })
        });
    }
    rank.case("beside a step", || check(Call::BesideAStep));
}

fn a_gpu_that_cannot_be_read_has_them_staged(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, LONG + MARGIN), rank.gpu().stream());
    for seed in 0..6 {
        let transfer =
            pass(&pair, &block, if rank.leads() || seed < 3 { Call::Enqueued(&stream) } else { Call::Ordinary }, seed);
        assert_eq!((transfer.path(), transfer.reason()), (Path::Staged, Some(Reason::StreamOrdered)));
    }
}

fn when_the_receiver_cannot_copy_at_once(rank: &Rank) {
    rank.part(a_send_does_not_wait_for_the_receivers_stream);
    rank.part(a_late_copy_does_not_overwrite_the_message);
    rank.part(a_send_does_not_wait_for_the_receivers_driver);
    rank.part(a_long_message_is_truncated);
    rank.part(a_finished_send_leaves_room_for_the_next);
}

/// The receive takes little of each message, so that it is over while the copy to the host is still running.
fn a_finished_send_leaves_room_for_the_next(rank: &Rank) {
    let pair = Pair::with(rank, &[("GDRT_LANDING_LIMIT", "12 MiB")]);
    let (block, stream) = (pair.alloc(Mem::Device, LONG), rank.gpu().stream());
    for _ in 0..50 {
        if rank.leads() {
            pair.peer.options().enqueue_send(on(&stream), block.whole()).wait().0.unwrap();
        } else {
            fails_with(
                ErrorKind::Truncated,
                pair.peer.options().enqueue_recv(on(&stream), block.part(0..MIB)).wait().0,
            );
        }
    }
}

/// A connection whose receiver has mapped the sender's bounce buffers, and two buffers.
fn warm_pair(rank: &Rank) -> (Pair<'_>, [Block; 2], Stream) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let blocks = [(); 2].map(|()| pair.alloc(Mem::Device, LONG + MARGIN));
    assert!((0..100).any(|seed| pass(&pair, &blocks[0], Call::Enqueued(&stream), seed).path() == Path::CudaIpc));
    for (seed, block) in (0..).zip(&blocks) {
        if rank.leads() { block.fill(seed, 0..LONG) } else { block.clear(0..LONG) }
    }
    (pair, blocks, stream)
}

/// Sends the blocks, each under its index and only when the one before has gone.
fn send_in_turn(pair: &Pair, blocks: &[Block], stream: &Stream) {
    for (tag, block) in (0..).zip(blocks) {
        pair.peer.tag(tag).enqueue_send(on(stream), block.part(0..LONG)).wait().0.unwrap();
    }
}

fn a_send_does_not_wait_for_the_receivers_stream(rank: &Rank) {
    let (pair, blocks, stream) = warm_pair(rank);
    if rank.leads() {
        rank.meet();
        return send_in_turn(&pair, &blocks, &stream);
    }
    let receives = [1, 0].map(|tag| pair.peer.tag(tag).enqueue_recv(on(&stream), blocks[tag as usize].whole()));
    rank.meet();
    let [_, first_sent] = receives.map(|receive| receive.wait().0.unwrap());
    assert_eq!(first_sent.path(), Path::Staged);
    (0..).zip(&blocks).for_each(|(seed, block)| block.check(seed, 0..LONG));
}

/// The copy of the first message waits for a kernel, while the second takes its place at the sender. The first receive
/// is dropped too, at moments around the one at which it gives its copy up.
fn a_late_copy_does_not_overwrite_the_message(rank: &Rank) {
    for dropped_after in [None, Some(MOMENT / 50), Some(MOMENT)] {
        let (pair, blocks, stream) = warm_pair(rank);
        let recv = |tag: usize| pair.peer.tag(tag as u64).recv_owned(blocks[tag].whole());
        // A kernel's first launch would wait for the step.
        stream.delay(Duration::ZERO);
        while_both_wait(&pair, By::Channel, || {
            if rank.leads() {
                rank.meet();
                return send_in_turn(&pair, &blocks, &stream);
            }
            stream.delay(2 * MOMENT);
            let (mut first, second) = (pair.peer.tag(0).stream(on(&stream)).recv_owned(blocks[0].whole()), recv(1));
            rank.meet();
            if let Some(time) = dropped_after {
                sleep(time);
                drop(first);
                first = recv(0);
            }
            [first, second].into_iter().for_each(|receive| _ = finish(receive).unwrap());
        });
        (0..).zip(&blocks).for_each(|(seed, block)| block.check(seed, 0..LONG));
    }
}

/// The receiver's driver is blocked until the second message has come.
fn a_send_does_not_wait_for_the_receivers_driver(rank: &Rank) {
    Stall::each(rank, |stall| {
        let (pair, blocks, stream) = warm_pair(rank);
        if rank.leads() {
            rank.meet();
            sleep(MOMENT);
            return send_in_turn(&pair, &blocks, &stream);
        }
        let second = pair.peer.tag(1).enqueue_recv(on(&stream), blocks[1].whole());
        let first = pair.peer.tag(0).recv_owned(blocks[0].whole());
        rank.meet();
        stall.call(rank.gpu(), &stream);
        [first, second.into_request()].into_iter().for_each(|receive| _ = finish(receive).unwrap());
        (0..).zip(&blocks).for_each(|(seed, block)| block.check(seed, 0..LONG));
    });
}

fn a_long_message_is_truncated(rank: &Rank) {
    let (pair, blocks, stream) = warm_pair(rank);
    if rank.leads() {
        return send_in_turn(&pair, &blocks[..1], &stream);
    }
    let receive = pair.peer.tag(0).enqueue_recv(on(&stream), blocks[0].part(0..LONG / 2));
    fails_with(ErrorKind::Truncated, receive.wait().0);
    blocks[0].check(0, 0..LONG / 2);
    blocks[0].check_untouched(LONG / 2..LONG);
}
