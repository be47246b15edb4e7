//! Collectives.

mod failures;
mod model;
mod results;

use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaContext, result, sys};
use gdr_transport::{DataType, ErrorKind, Link, Op, Stream, World};

use crate::harness::{Rank, Scenario};
use crate::kit::*;

const HOST: &[Mem] = &[Mem::Pageable, Mem::LibraryHost];
/// Ranks whose inputs are all on one GPU divide the work differently, so now and then one is not.
const DEVICE: &[Mem] = &[Mem::Device, Mem::Device, Mem::Device, Mem::Device, Mem::Pool, Mem::Pool, Mem::Pinned];
/// For scenarios with too many ranks for an emulated host.
const SHM_AND_TCP: &[Link] = &[Link::Shm, Link::Tcp];

pub fn scenarios() -> Vec<Scenario> {
    let own = [
        Scenario::new(a_collective_waits_for_its_stream_but_not_past_its_time_out).gpu(),
        Scenario::new(a_capturing_stream_is_refused_and_the_world_goes_on).gpu().shm_only(),
        Scenario::new(a_collective_comes_after_a_synchronous_fill).gpu().shm_only(),
        Scenario::new(worlds_work_side_by_side_on_their_own_threads).ranks(4).over(SHM_AND_TCP),
        Scenario::new(the_first_one_gets_past_a_stream_that_waits_for_a_message).gpu().shm_only(),
        Scenario::new(the_first_one_gets_past_a_stream_that_waits_for_a_message)
            .labelled("sanitized")
            .env("CUDA_STAND_IN_SANITIZER", "on")
            .stand_in()
            .shm_only(),
    ];
    [results::scenarios(), failures::scenarios(), own.into()].into_iter().flatten().collect()
}

fn join(rank: &Rank, settings: Settings) -> World {
    let all_gather = |ours: &[u8], all: &mut [u8]| {
        all.copy_from_slice(&rank.gather(ours.to_vec()).concat());
        Ok(())
    };
    World::with_all_gather(&context_with(settings), rank.index, rank.count(), all_gather).unwrap()
}

fn a_collective_waits_for_its_stream_but_not_past_its_time_out(rank: &Rank) {
    let (world, stream) = (join(rank, &[]), rank.gpu().stream());
    // SAFETY: the stream outlives the calls.
    let call = world.collective().stream(unsafe { Stream::from_raw(stream.raw().cast()) }).data_type(DataType::U8);
    for len in [8, 100 * KIB] {
        let block = Block::new(rank, world.context(), Mem::Device, len);
        block.clear(0..len);
        stream.fill_after(MOMENT, block.buffer(), .., 3 + rank.index as u8);
        call.all_reduce(&mut block.whole(), Op::Sum).unwrap();
        assert!(block.buffer().read_now(..) == vec![7; len]);
    }

    let own_stream = CudaContext::new(0).unwrap().default_stream();
    let mut slice = own_stream.clone_htod(&vec![1.5f32; 20_000]).unwrap();
    world.all_reduce(&mut slice, Op::Product).unwrap();
    assert!(own_stream.clone_dtoh(&slice).unwrap() == vec![2.25; 20_000]);

    stream.delay(Duration::from_millis(500));
    assert_mentions(fails_with(ErrorKind::Timeout, call.timeout(MOMENT).all_reduce(&mut [0u8], Op::Sum)), &["time"]);
    assert!(!stream.is_idle());
}

fn a_capturing_stream_is_refused_and_the_world_goes_on(rank: &Rank) {
    let (world, stream) = (join(rank, &[]), rank.gpu().stream());
    let block = Block::new(rank, world.context(), Mem::Device, 8);
    let call = world.collective().stream(on(&stream)).data_type(DataType::U8);
    call.all_reduce(&mut block.whole(), Op::Sum).unwrap();
    let refuse = || fails_with(ErrorKind::InvalidArgument, call.all_reduce(&mut block.whole(), Op::Sum));
    _ = gpu_kit::Graph::capture(&stream, || assert_mentions(refuse(), &["being captured"]));
    let mut count = [1u32];
    world.all_reduce(&mut count, Op::Sum).unwrap();
    assert_eq!(count, [2]);
}

/// The program has replaced its context's flags, so the fill returns before it has run.
fn a_collective_comes_after_a_synchronous_fill(rank: &Rank) {
    let (world, stream) = (join(rank, &[]), rank.gpu().default_stream());
    let block = Block::new(rank, world.context(), Mem::Pool, 8);
    for byte in [1, 2] {
        // SAFETY: it only concerns the current context's flags.
        rank.gpu().with_current(|| unsafe { sys::cuCtxSetFlags(0) }).result().unwrap();
        stream.delay(MOMENT);
        // SAFETY: the block is that long.
        rank.gpu().with_current(|| unsafe { result::memset_d8_sync(block.address(), byte, 8) }).unwrap();
        world.collective().data_type(DataType::U8).all_reduce(&mut block.whole(), Op::Sum).unwrap();
        assert_eq!(block.read(), [2 * byte; 8]);
    }
}

fn worlds_work_side_by_side_on_their_own_threads(rank: &Rank) {
    let (world, index) = (join(rank, &[]), rank.index as u64);
    let [row, column] = [index / 2, index % 2].map(|color| world.split(color, 0).unwrap());
    let (to, mut from) = (row.endpoint(1 - row.rank()).unwrap(), 0u64);
    to.sendrecv(&index, &mut from).unwrap();
    assert_eq!(from, index ^ 1);
    let sums = [(world, 6), (row, index + (index ^ 1)), (column, index + (index ^ 2))];
    let threads = sums.map(|(world, sum)| {
        thread::spawn(move || {
            for count in [1, 10_000].repeat(5) {
                let mut values = vec![index; count];
                world.all_reduce(&mut values, Op::Sum).unwrap();
                assert!(values == vec![sum; count]);
            }
        })
    });
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

/// Loading a kernel or freeing memory would wait for that stream, whose message is sent only afterwards.
fn the_first_one_gets_past_a_stream_that_waits_for_a_message(rank: &Rank) {
    let (world, stream) = (join(rank, &[]), rank.gpu().stream());
    let [inbox, values] = [8, 3 * MIB].map(|len| Block::new(rank, world.context(), Mem::Device, len));
    values.overwrite_now(1, 0..3 * MIB);
    let peer = world.endpoint(1 - rank.index).unwrap();
    // SAFETY: the stream outlives the receive.
    let waiting = peer.options().enqueue_recv(unsafe { Stream::from_raw(stream.raw().cast()) }, inbox.whole());
    for len in [8, 100 * KIB, 3 * MIB] {
        world.collective().data_type(DataType::U64).all_reduce(&mut values.part(0..len), Op::Sum).unwrap();
    }
    peer.send(&[0u8; 8]).unwrap();
    waiting.wait().0.unwrap();
    assert_eq!([0, 8, 100 * KIB].map(|at| values.buffer().read(at..at + 1)[0]), [8, 4, 2]);
}
