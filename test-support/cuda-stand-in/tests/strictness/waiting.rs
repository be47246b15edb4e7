use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use gpu_kit::sys::{self, CUstreamWaitValue_flags as Until};
use gpu_kit::{Buffer, Gpu, Graph, Kind, Stream};

use crate::rig::passes;

/// Long enough for something that should not happen to show itself.
pub const MOMENT: Duration = Duration::from_millis(50);

/// A word of pinned memory, at first 0, that streams wait for.
pub struct Flag(Gpu, Buffer);

impl Flag {
    pub fn new(gpu: &Gpu) -> Self {
        let flag = Self(gpu.clone(), gpu.alloc(Kind::Pinned, 8).unwrap());
        flag.set(0);
        flag
    }

    pub fn set(&self, value: u64) {
        unsafe { AtomicU64::from_ptr(self.1.ptr().cast()) }.store(value, Ordering::Release);
    }

    pub fn hold(&self, stream: &Stream, value: u64) {
        self.hold_until(stream, Until::CU_STREAM_WAIT_VALUE_EQ, value);
    }

    fn hold_until(&self, stream: &Stream, until: Until, value: u64) {
        let wait = || unsafe { sys::cuStreamWaitValue64_v2(stream.raw(), self.1.address(), value, until as u32) };
        self.0.with_current(wait).result().unwrap();
    }
}

#[test]
fn a_stream_waits_until_its_condition_holds() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, flag) = (gpu.stream(), Flag::new(&gpu));
        for (until, not_yet, enough) in [
            (Until::CU_STREAM_WAIT_VALUE_GEQ, u64::MAX, 7),
            (Until::CU_STREAM_WAIT_VALUE_EQ, 7, 6),
            (Until::CU_STREAM_WAIT_VALUE_AND, 9, 2),
        ] {
            flag.set(not_yet);
            flag.hold_until(&stream, until, 6);
            sleep(MOMENT);
            assert!(!stream.is_idle(), "{until:?}");
            flag.set(enough);
            stream.synchronize();
        }
    });
}

#[test]
fn freeing_and_loading_behind_a_waiting_stream_block_every_other_thread() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, other, flag) = (gpu.stream(), gpu.stream(), Flag::new(&gpu));
        let free = || unsafe {
            gpu.with_current(|| sys::cuMemFree_v2(cudarc::driver::result::malloc_sync(1).unwrap())).result().unwrap();
        };
        let calls: [&(dyn Fn() + Sync); 2] = [&free, &|| other.launch_for_the_first_time()];
        for (round, call) in (1..).zip(calls) {
            flag.hold(&stream, round);
            thread::scope(|scope| {
                let caller = scope.spawn(call);
                // A query gets through until the caller has got going.
                let is_blocked = |_| {
                    let query = scope.spawn(|| other.is_idle());
                    sleep(MOMENT);
                    !query.is_finished()
                };
                let blocked = (0..200).any(is_blocked) && !caller.is_finished();
                flag.set(round);
                assert!(blocked, "call {round}");
            });
        }
    });
}

#[test]
fn a_full_stream_blocks_its_caller() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, flag) = (gpu.stream(), Flag::new(&gpu));
        (0..1024).for_each(|_| flag.hold(&stream, 1));
        thread::scope(|scope| {
            let caller = scope.spawn(|| flag.hold(&stream, 1));
            sleep(MOMENT);
            let returned = caller.is_finished();
            flag.set(1);
            assert!(!returned);
        });
    });
}

#[test]
fn synchronising_behind_a_waiting_stream_blocks_nobody() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, flag, buffer) = (gpu.stream(), Flag::new(&gpu), gpu.alloc(Kind::Device, 1).unwrap());
        flag.hold(&stream, 1);
        thread::scope(|scope| {
            let caller = scope.spawn(|| gpu.synchronize());
            sleep(MOMENT);
            buffer.write_now(0, &[7]);
            let seen = (buffer.read_now(..), caller.is_finished());
            flag.set(1);
            assert_eq!(seen, (vec![7], false));
        });
    });
}

#[test]
fn under_a_sanitizer_finding_a_kernel_finished_waits_for_every_stream() {
    passes(&[("SANITIZER", "on")], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, flag) = (gpu.stream(), Flag::new(&gpu));
        let calls: [fn(&Stream); 2] = [|it| assert!(it.is_idle()), Stream::synchronize];
        for (round, call) in (1..).zip(calls) {
            let other = gpu.stream();
            other.delay(Duration::ZERO);
            flag.hold(&stream, round);
            other.wait_by_event();
            thread::scope(|scope| {
                let caller = scope.spawn(|| call(&other));
                sleep(MOMENT);
                let returned = caller.is_finished();
                flag.set(round);
                assert!(!returned, "call {round}");
            });
            // Only the first such call waits.
            flag.hold(&stream, !round);
            call(&other);
            flag.set(!round);
            stream.synchronize();
        }
    });
}

#[test]
fn under_a_sanitizer_only_the_first_launch_is_a_barrier_for_every_stream() {
    passes(&[("SANITIZER", "on")], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, launching, later, flag) = (gpu.stream(), gpu.stream(), gpu.stream(), Flag::new(&gpu));
        // Loads the kernel without launching it.
        Graph::capture(&launching, || launching.delay(Duration::ZERO)).unwrap();
        for (round, is_held_up) in [(1, true), (2, false)] {
            flag.hold(&stream, round);
            launching.delay(Duration::ZERO);
            thread::scope(|scope| {
                let waiters = [&launching, &later].map(|other| scope.spawn(|| other.wait_by_event()));
                let are_as_expected = |_| {
                    sleep(MOMENT);
                    waiters.iter().all(|waiter| waiter.is_finished() != is_held_up)
                };
                let were_as_expected = (0..200).any(are_as_expected);
                flag.set(round);
                assert!(were_as_expected, "launch {round}");
            });
            gpu.synchronize();
        }
    });
}
