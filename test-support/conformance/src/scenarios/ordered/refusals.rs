//! The driver refuses a launch while an earlier one may be at the buffer.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use gdr_transport::{ErrorKind, Memory};
use gpu_kit::StandIn;
use gpu_kit::sys::CUresult;

use crate::harness::Rank;
use crate::kit::*;

const REFUSED: CUresult = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
/// The calls that can tell when a stream has got past a launch. Each case refuses some of them as well.
const ALSO_REFUSED: [&[&str]; 3] = [
    &[],
    &["cuEventRecord", "cuEventQuery", "cuStreamSynchronize"],
    &["cuEventRecord", "cuEventQuery", "cuStreamSynchronize", "cuStreamWriteValue64_v2", "cuStreamQuery"],
];
/// How long a kernel keeps the accepted launches from running.
const BUSY_FOR: Duration = MOMENT.saturating_mul(2);

fn in_each_case(rank: &Rank, body: impl Fn(&[&str])) {
    for others in ALSO_REFUSED {
        rank.case(format_args!("{others:?} are refused too"), || body(others));
    }
}

/// Runs `body` with the `nth` next launch refused, and for a while all calls of `others`.
fn with_refusal(nth: u64, others: &[&str], body: impl FnOnce()) {
    let stand_in = StandIn::get().unwrap();
    stand_in.fail_nth("cuLaunchKernel", nth, REFUSED);
    others.iter().for_each(|function| stand_in.fail_always(function, REFUSED));
    thread::scope(|scope| {
        scope.spawn(|| {
            sleep(MOMENT);
            others.iter().for_each(|function| stand_in.stop_failing(function));
        });
        body();
    });
    stand_in.stop_failing("cuLaunchKernel");
}

#[track_caller]
fn assert_kept_since(began: Instant) {
    assert!(began.elapsed() >= BUSY_FOR, "the buffer was let go with a launch of its step still queued");
}

pub fn a_one_shot_call_keeps_its_buffer(rank: &Rank) {
    // Each case needs the bounce buffer of the one before.
    let pair = Pair::with(rank, &[("GDRT_LANDING_LIMIT", "4 MiB")]);
    let (block, stream) = (pair.alloc(Mem::Device, large()), rank.gpu().stream());
    // Loading the kernels takes a launch of its own.
    pair.peer.warm_up(Memory::Device(0)).unwrap();
    in_each_case(rank, |others| {
        let (options, began) = (pair.peer.tag(rank.index as u64), Instant::now());
        stream.delay(BUSY_FOR);
        with_refusal(2, others, || {
            let call = if rank.leads() {
                options.enqueue_send(on(&stream), block.whole())
            } else {
                options.enqueue_recv(on(&stream), block.whole())
            };
            fails_with(ErrorKind::Cuda, call.wait().0);
            // A receive that has no message will not touch its buffer.
            if rank.leads() {
                assert_kept_since(began);
            }
        });
        stream.synchronize();
    });
}

pub fn a_relayed_transfer_keeps_its_buffer(rank: &Rank) {
    let pair = Pair::new(rank);
    let block = pair.alloc(Mem::Device, large());
    let [busy, waiting] = [(); 2].map(|()| rank.gpu().stream());
    busy.delay(Duration::ZERO);
    in_each_case(rank, |others| {
        if rank.leads() {
            rank.meet();
            pair.peer.send(&vec![1u8; large()]).unwrap();
            return rank.meet();
        }
        let never_sent = pair.peer.tag(1).enqueue_recv(on(&waiting), block.part(0..0));
        let began = Instant::now();
        busy.delay(BUSY_FOR);
        let receive = pair.peer.stream(on(&busy)).recv_owned(block.whole());
        // The first launch is the step's claim.
        with_refusal(3, others, || {
            rank.meet();
            fails_with(ErrorKind::Cuda, finish(receive));
            assert_kept_since(began);
        });
        drop(never_sent);
        rank.meet();
    });
}

pub fn a_channel_keeps_its_buffer(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, large()), rank.gpu().stream());
    // While this waits, closing a channel frees nothing, which would wait for the GPU and so hide an early return.
    let waiting = rank.gpu().stream();
    stream.delay(Duration::ZERO);
    let _never_sent = pair.peer.tag(2).enqueue_recv(on(&waiting), block.part(0..0));
    // A long step takes three launches. The fourth is the first of a second step, behind one that is whole.
    for nth in [3, 4] {
        in_each_case(rank, |others| {
            if !rank.leads() {
                let channel = pair.peer.tag(1).recv_channel(block.whole());
                channel.matched().unwrap();
                return rank.meet();
            }
            let channel = pair.peer.tag(1).send_channel(block.whole());
            channel.matched().unwrap();
            let began = Instant::now();
            stream.delay(BUSY_FOR);
            with_refusal(nth, others, || {
                fails_with(ErrorKind::Cuda, (0..2).try_for_each(|_| channel.start(on(&stream))));
                fails_with(ErrorKind::Cuda, channel.check());
                let mut kept = Some(channel);
                eventually("the buffer comes back", || {
                    kept = kept.take().and_then(|channel| channel.into_buffer().err());
                    kept.is_none()
                });
                assert_kept_since(began);
            });
            rank.meet();
        });
    }
}
