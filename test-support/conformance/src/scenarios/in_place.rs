//! A `sendrecv` whose two buffers overlap.

use std::time::Duration;

use gdr_transport::ErrorKind;
use gpu_kit::{Gpu, StandIn};

use crate::harness::{RIG, Rank, Scenario, process};
use crate::kit::*;

/// It is too long to share a block of scratch memory with other messages.
const LONG: usize = 9 * MIB;
const LONG_KERNEL: Duration = Duration::from_secs(2);

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(a_partial_overlap_is_refused),
        Scenario::new(the_stream_is_waited_for).gpu(),
        Scenario::new(a_busy_stream_costs_no_more_than_the_time_out).gpu(),
        Scenario::new(long_copies_reuse_their_memory)
            .longest_message(2 * LONG)
            .env("CUDA_DEVICE_MAX_CONNECTIONS", "32")
            .stand_in(),
        Scenario::new(a_long_copy_waits_for_no_other_kernel).longest_message(LONG).stand_in(),
        Scenario::new(scratch_memory_goes_with_its_cuda_context).stand_in(),
    ];
    all.extend(on_every_way(one_buffer_may_go_both_ways));
    all
}

fn one_buffer_may_go_both_ways(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let block = way.block(&pair, large());
    let (ours, theirs) = (rank.index as u64, 1 - rank.index as u64);
    for len in [SMALL, 40 * KIB, large()] {
        block.fill(len as u64 + ours, 0..len);
        rank.meet();
        // The late rank finds the message waiting, so its receive starts before its send.
        if rank.leads() {
            pair.peer.options().probe().unwrap();
        }
        assert_eq!(pair.peer.sendrecv(&block.part(0..len), &mut block.whole()).unwrap().len(), len);
        block.check(len as u64 + theirs, 0..len);
    }
}

fn the_stream_is_waited_for(rank: &Rank) {
    let pair = Pair::new(rank);
    let stream = rank.gpu().stream();
    for mem in [Mem::Pinned, Mem::Device] {
        let block = pair.alloc(mem, large());
        block.clear(0..large());
        stream.fill_after(Duration::from_millis(50), block.buffer(), .., rank.index as u8);
        pair.peer.stream(on(&stream)).sendrecv(&block.whole(), &mut block.whole()).unwrap();
        block.buffer().verify_byte(1 - rank.index as u8, ..).unwrap();
    }
}

fn a_partial_overlap_is_refused(rank: &Rank) {
    let pair = Pair::new(rank);
    let block = pair.alloc(Mem::Pageable, 300);
    for (outgoing, incoming) in [(0..200, 199..300), (1..100, 0..300)] {
        let refused = pair.peer.sendrecv(&block.part(outgoing), &mut block.part(incoming));
        assert_mentions(fails_with(ErrorKind::InvalidArgument, refused), &["overlap"]);
    }
    block.fill(rank.index as u64, 0..150);
    pair.peer.sendrecv(&block.part(0..150), &mut block.part(150..300)).unwrap();
    block.check(1 - rank.index as u64, 150..300);
}

fn a_busy_stream_costs_no_more_than_the_time_out(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    stream.delay(RIG.allow(LONG_KERNEL));
    let (options, before) = (pair.peer.stream(on(&stream)).timeout(LONG_KERNEL / 4), process::cpu_time());
    fails_with(ErrorKind::Timeout, options.sendrecv(&block.whole(), &mut block.whole()));
    assert!(!stream.is_idle(), "the call waited for the kernel");
    assert!(process::cpu_time() - before < RIG.allow(LONG_KERNEL / 10), "the call spun");
}

/// Nothing can be freed beside a waiting step.
fn long_copies_reuse_their_memory(rank: &Rank) {
    let (pair, stand_in) = (Pair::new(rank), StandIn::get().unwrap());
    let block = pair.alloc(Mem::Device, 2 * LONG);
    let added = while_both_wait(&pair, By::Channel, || {
        let before = stand_in.allocations();
        for len in (LONG..=2 * LONG).step_by(MIB) {
            pair.peer.tag(9).sendrecv(&block.part(0..len), &mut block.part(0..len)).unwrap();
        }
        stand_in.allocations() - before
    });
    // Two copies, and two arenas of bounce buffers.
    assert!(added <= 4, "{added} more allocations");
}

fn a_long_copy_waits_for_no_other_kernel(rank: &Rank) {
    let pair = Pair::with(rank, STAGED_ONLY);
    let (block, stream) = (pair.alloc(Mem::Device, LONG), rank.gpu().stream());
    for delay in [Duration::ZERO, RIG.allow(LONG_KERNEL)] {
        rank.meet();
        stream.delay(delay);
        pair.peer.sendrecv(&block.whole(), &mut block.whole()).unwrap();
    }
    assert!(!stream.is_idle(), "the call waited for the kernel");
}

/// The memory itself ends with the reset. What can be counted is its block's reference to the primary context.
fn scratch_memory_goes_with_its_cuda_context(rank: &Rank) {
    let (pair, stand_in) = (Pair::with(rank, STAGED_ONLY), StandIn::get().unwrap());
    let references = || stand_in.calls("cuDevicePrimaryCtxRetain") - stand_in.calls("cuDevicePrimaryCtxRelease_v2");
    let added_by_a_round = |incoming: usize| {
        let (before, gpu) = (references(), Gpu::new(0).unwrap());
        let block = Block::on(&gpu, pair.context(), Mem::Device, 2 * SMALL);
        pair.peer.sendrecv(&block.part(0..SMALL), &mut block.part(incoming..incoming + SMALL)).unwrap();
        rank.meet();
        drop(block);
        // SAFETY: the block is gone, and this is the only handle.
        unsafe { gpu.reset() };
        references() - before
    };
    let [_, apart, in_place] = [0, SMALL, 0].map(added_by_a_round);
    assert_eq!(in_place, apart);
}
