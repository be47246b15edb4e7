//! Disagreements, deaths, time-outs and aborts end a collective with an error on every rank.

use std::pin::pin;
use std::time::Duration;
use std::{task, thread};

use gdr_transport::{DataType, ErrorKind, Op, Path, Result, World};

use super::{SHM_AND_TCP, join};
use crate::harness::{Rank, Scenario, process};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(a_disagreement_is_an_error_everywhere_and_harms_nothing).ranks(4).over(SHM_AND_TCP),
        Scenario::variant(a_death_is_an_error_everywhere, "before_the_first", (None, Mem::Pageable))
            .over(SHM_AND_TCP)
            .ranks(3)
            .victims(1),
        Scenario::variant(a_death_is_an_error_everywhere, "short", (Some(8), Mem::Pageable))
            .over(SHM_AND_TCP)
            .ranks(3)
            .victims(1),
        Scenario::variant(a_death_is_an_error_everywhere, "long", (Some(MIB), Mem::Pageable)).ranks(3).victims(1),
        Scenario::variant(a_death_is_an_error_everywhere, "device", (Some(MIB), Mem::Device))
            .over(SHM_AND_TCP)
            .ranks(3)
            .victims(1)
            .gpu(),
        Scenario::new(a_time_out_or_an_abort_ends_it_everywhere_and_spares_other_worlds).ranks(4).over(SHM_AND_TCP),
        Scenario::new(an_abort_amid_transfers_is_named_by_every_rank).ranks(5).over(SHM_AND_TCP),
        Scenario::new(a_time_out_behind_another_threads_call_ends_it_everywhere),
        Scenario::new(a_failure_between_two_steps_reaches_every_rank).ranks(5).stand_in().over(SHM_AND_TCP),
        Scenario::new(a_gpus_failure_at_the_start_is_no_bad_argument).stand_in().shm_only(),
    ]
}

/// A call that one rank makes differently, and words of the others' error.
type Disagreement = (fn(&World, bool, &mut [f32]) -> Result<()>, &'static str);

const DISAGREEMENTS: &[Disagreement] = &[
    (|world, is_odd, it| if is_odd { world.barrier() } else { world.all_reduce(it, Op::Sum) }, "called barrier"),
    (|world, is_odd, it| world.all_reduce(&mut it[usize::from(is_odd)..], Op::Sum), "bytes of f32, but"),
    (|world, is_odd, it| world.all_reduce(if is_odd { &mut it[..1] } else { it }, Op::Sum), "on 4 bytes"),
    (|world, is_odd, it| world.all_reduce(it, if is_odd { Op::Max } else { Op::Sum }), "(max)"),
    (
        |world, is_odd, it| {
            if is_odd { world.all_reduce(&mut vec![0u32; it.len()], Op::Sum) } else { world.all_reduce(it, Op::Sum) }
        },
        "of u32",
    ),
    (|world, is_odd, it| world.broadcast(it, usize::from(is_odd)), "from rank 1"),
    (
        |world, is_odd, it| if is_odd { world.broadcast(it, 0) } else { world.collective().all_gather_in_place(it) },
        "called all-gather",
    ),
    (|world, is_odd, it| if is_odd { world.split(0, 0).map(drop) } else { world.broadcast(it, 0) }, "called split"),
    (
        |world, is_odd, it| world.collective().all_to_all_uneven(&[0f32; 4], &[1; 4], it, &counts(world, is_odd)),
        "another count",
    ),
];

/// A call whose arguments cannot be used, and words of its own error.
type Refusal = (fn(&World, &mut [f32]) -> Result<()>, &'static str);

const REFUSALS: &[Refusal] = &[
    (|world, it| world.broadcast(it, 4), "no rank 4"),
    (|world, it| world.all_gather(&[0f32; 3], it), "needs an output of 48"),
    (|world, it| world.collective().reduce_scatter_in_place(&mut it[1..], Op::Sum), "4 equal parts"),
    (|world, it| world.collective().data_type(DataType::I32).all_reduce(it, Op::Sum), "both i32 and f32"),
    (|world, it| world.all_reduce(&mut raw(it), Op::Sum), "name it with data_type"),
    (|world, it| world.all_to_all(&raw(&it[..4]), &mut raw(&it[1..5])), "overlap"),
    (|world, it| world.collective().all_to_all_uneven(&[0f32; 3], &[1; 4], it, &[1; 4]), "come to 16 bytes"),
];

fn counts(world: &World, is_odd: bool) -> Vec<usize> {
    (0..4).map(|from| if is_odd && from == (world.rank() + 1) % 4 { 2 } else { 1 }).collect()
}

fn raw(values: &[f32]) -> gdr_transport::RawBuffer {
    // SAFETY: the calls that get it are refused, and touch nothing.
    unsafe { gdr_transport::RawBuffer::new(values.as_ptr().cast(), size_of_val(values)) }
}

fn a_disagreement_is_an_error_everywhere_and_harms_nothing(rank: &Rank) {
    let world = join(rank, &[]);
    for (odd, count) in [(2, 8), (0, 20_000), (3, 20_000)] {
        let (is_odd, mut values) = (rank.index == odd, vec![1f32; count]);
        for (call, words) in DISAGREEMENTS {
            assert_mentions(fails_with(ErrorKind::InvalidArgument, call(&world, is_odd, &mut values)), &[words]);
        }
        for (call, words) in REFUSALS {
            let outcome = if is_odd { call(&world, &mut values) } else { world.all_reduce(&mut values, Op::Sum) };
            let theirs = format!("arguments of rank {odd}");
            assert_mentions(fails_with(ErrorKind::InvalidArgument, outcome), &[if is_odd { words } else { &theirs }]);
        }
        world.all_reduce(&mut values, Op::Sum).unwrap();
        assert!(values == vec![4.0; count]);
    }
}

/// The victim is no neighbour of ranks 1 and 2 in the tree. With a length, it dies in a run of calls.
fn a_death_is_an_error_everywhere(rank: &Rank, (len, mem): (Option<usize>, Mem)) {
    let world = join(rank, &[]);
    let block = Block::new(rank, world.context(), mem, len.unwrap_or(8));
    let call = || world.collective().data_type(DataType::F64).all_reduce(&mut block.whole(), Op::Max);
    len.iter().for_each(|_| call().unwrap());
    rank.barrier();
    if rank.index == 3 {
        process::die_at(process::now() + Duration::from_millis(10));
        while len.is_some() && call().is_ok() {}
        process::wait_to_be_killed();
    }
    let error = std::iter::repeat_with(call).find_map(Result::err).unwrap();
    assert_mentions(fails_with::<()>(ErrorKind::PeerLost, Err(error)), &["rank 3 has died"]);
    fails_with(ErrorKind::PeerLost, world.barrier());
}

fn a_time_out_or_an_abort_ends_it_everywhere_and_spares_other_worlds(rank: &Rank) {
    let world = join(rank, &[]);
    let [timed, aborted, idle] = [(); 3].map(|()| world.split(0, 0).unwrap());
    aborted.all_reduce(&mut 1u8, Op::Sum).unwrap();
    // Rank 3 is late, and only rank 2 has a time-out.
    let call = timed.collective().timeout(if rank.index == 2 { MOMENT } else { Duration::MAX });
    let wait_for_the_others = || (rank.index == 3).then(|| rank.barrier());
    let let_the_late_one_go = || (rank.index != 3).then(|| rank.barrier());
    wait_for_the_others();
    let error = fails_with(ErrorKind::Timeout, call.all_reduce(&mut 1u8, Op::Sum));
    assert_mentions(error, &[if rank.index == 2 { "waiting for rank" } else { "rank 2 has timed out" }]);
    let_the_late_one_go();

    wait_for_the_others();
    let outcome = thread::scope(|scope| {
        let waiter = scope.spawn(|| aborted.all_reduce(&mut 1u8, Op::Sum));
        if rank.index == 2 {
            thread::sleep(MOMENT);
            aborted.abort();
        }
        waiter.join().unwrap()
    });
    let_the_late_one_go();
    if rank.index == 1 {
        idle.abort();
    }
    for (culprit, outcome) in [(2, outcome), (1, idle.barrier())] {
        if rank.index == culprit {
            fails_with(ErrorKind::Cancelled, outcome);
        } else {
            assert_mentions(fails_with(ErrorKind::PeerFailed, outcome), &[&format!("rank {culprit} has aborted")]);
        }
    }
    let mut count = 1u8;
    world.all_reduce(&mut count, Op::Sum).unwrap();
    assert_eq!(count, 4);
}

/// Ranks that are not the culprit's neighbours see its connections close before the news reaches them.
fn an_abort_amid_transfers_is_named_by_every_rank(rank: &Rank) {
    let world = join(rank, &[]);
    let mut parts = vec![0u8; 20 * MIB];
    for _ in 0..2 {
        let world = world.split(0, 0).unwrap();
        let mut call = || world.collective().all_to_all_in_place(&mut parts);
        call().unwrap();
        rank.barrier();
        let error = thread::scope(|scope| {
            if rank.index == 4 {
                let received = || world.counters().received(Path::Host).bytes();
                let before = received();
                let world = &world;
                scope.spawn(move || {
                    eventually("the first chunk", || received() > before + 64 * KIB as u64);
                    world.abort();
                });
            }
            std::iter::repeat_with(call).find_map(Result::err).unwrap()
        });
        assert_mentions(error, &[if rank.index == 4 { "has been aborted" } else { "rank 4 has aborted" }]);
    }
}

/// If the world went on, the other rank would take this one's next call for the one that has timed out.
fn a_time_out_behind_another_threads_call_ends_it_everywhere(rank: &Rank) {
    let world = join(rank, &[]);
    if rank.leads() {
        let mut barrier = pin!(world.barrier_async());
        assert!(barrier.as_mut().poll(&mut task::Context::from_waker(task::Waker::noop())).is_pending());
        let error = fails_with(ErrorKind::Timeout, world.collective().timeout(MOMENT).all_reduce(&mut 1u8, Op::Sum));
        assert_mentions(error, &["another thread"]);
    }
    rank.barrier();
    assert_mentions(fails_with(ErrorKind::Timeout, world.barrier()), &["time"]);
}

fn a_gpus_failure_at_the_start_is_no_bad_argument(rank: &Rank) {
    let world = join(rank, &[]);
    let block = Block::new(rank, world.context(), Mem::Device, 8);
    if rank.leads() {
        let error = gpu_kit::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        gpu_kit::StandIn::get().unwrap().fail_always("cuStreamCreateWithPriority", error);
    }
    let kind = if rank.leads() { ErrorKind::Cuda } else { ErrorKind::PeerFailed };
    fails_with(kind, world.broadcast(&mut block.whole(), 0));
    fails_with(kind, world.barrier());
}

/// The rank that fails lives on, while the others wait for its part.
fn a_failure_between_two_steps_reaches_every_rank(rank: &Rank) {
    let world = join(rank, &[]);
    let block = Block::new(rank, world.context(), if rank.leads() { Mem::Pageable } else { Mem::Device }, 400 * KIB);
    let call = || world.collective().data_type(DataType::F64).all_reduce(&mut block.whole(), Op::Max);
    call().unwrap();
    if rank.index == 4 {
        gpu_kit::StandIn::get().unwrap().fail_always("cuStreamSynchronize", gpu_kit::sys::CUresult::CUDA_ERROR_UNKNOWN);
        fails_with(ErrorKind::Cuda, call());
    } else {
        assert_mentions(fails_with(ErrorKind::PeerFailed, call()), &["rank 4 has failed"]);
    }
    rank.barrier();
}
