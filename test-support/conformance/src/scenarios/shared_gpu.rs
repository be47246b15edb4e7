//! Two processes on one GPU: who copies, and by which kernel.

use gdr_transport::{Copier, Memory, Path};

use crate::harness::{Rank, Scenario, mps_enabled};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(a_window_of_messages_on_a_shared_gpu_turns_to_ipc).gpu().shm_only(),
        Scenario::new(an_idle_shared_gpu_is_kept_by_one_process).gpu().shm_only(),
        Scenario::new(late_probes_keep_a_shared_gpu_staging).gpu().shm_only(),
        Scenario::new(a_burst_of_short_copies_arrives_exact).gpu().shm_only(),
        Scenario::new(a_resident_kernel_copies_exact_and_leaves).gpu().shm_only(),
        Scenario::new(the_holder_stages_pool_memory_by_its_kernel).gpu().shm_only(),
    ]
}

/// With so slow a switch, every copy counts as quick however loaded the machine is.
const ALWAYS_IDLE: Settings = &[("GDRT_GPU_PROBE", "on"), ("GDRT_GPU_SWITCH_TIME", "1 s")];

/// One message each way, checked. Whether both took `cuda-ipc`, on both ranks.
fn both_ways_by_ipc(pair: &Pair, block: &Block) -> bool {
    let paths = [0, 1].map(|sender| pair.deliver_from(sender, block, 3, SMALL).path());
    let by_ipc = paths == [Path::CudaIpc; 2];
    pair.rank.swap(by_ipc) && by_ipc
}

fn an_idle_shared_gpu_is_kept_by_one_process(rank: &Rank) {
    let pair = Pair::with(rank, ALWAYS_IDLE);
    let block = pair.alloc(Mem::Device, MIB);
    assert!((0..10_000).any(|_| both_ways_by_ipc(&pair, &block)), "the GPU never proved idle");
    assert!((0..20).all(|_| both_ways_by_ipc(&pair, &block)));
    // Only a process that copies maps the other's memory.
    let opened = pair.context().counters().mappings_opened();
    assert_eq!(
        [opened, rank.swap(opened)].iter().filter(|opened| **opened > 0).count(),
        if mps_enabled() { 2 } else { 1 }
    );

    // A burst hands the GPU to its receiver, whichever had it.
    for sender in [0, 1, 0] {
        pass_burst(&pair, &block, sender, 100);
        assert!(both_ways_by_ipc(&pair, &block));
    }
}

fn late_probes_keep_a_shared_gpu_staging(rank: &Rank) {
    // No copy ends within half a microsecond, and at this rate a microsecond stages a megabyte.
    let pair =
        Pair::with(rank, &[("GDRT_GPU_PROBE", "on"), ("GDRT_GPU_SWITCH_TIME", "1 us"), ("GDRT_STAGING_RATE", "1024G")]);
    let block = pair.alloc(Mem::Device, MIB);
    assert!((0..100).all(|_| both_ways_by_ipc(&pair, &block) == mps_enabled()));
}

fn a_burst_of_short_copies_arrives_exact(rank: &Rank) {
    for way in [Way::PULL, Way::PUSH] {
        let pair = way.pair(rank);
        let block = way.block(&pair, MIB);
        pair.peer.warm_up(Memory::Device(0)).unwrap();
        rank.case(way.name, || pass_burst(&pair, &block, 0, 150));
    }
}

fn a_resident_kernel_copies_exact_and_leaves(rank: &Rank) {
    // The first stays throughout. The others keep leaving, some just as the next copy is handed over.
    for linger in ["100 ms", "1 ms", "40 us"] {
        let pair = Pair::with(rank, &[ALWAYS_IDLE, &[("GDRT_RESIDENT_TIME", linger)]].concat());
        let block = pair.alloc(Mem::Device, MIB);
        pair.peer.warm_up(Memory::Device(0)).unwrap();
        assert!((0..10_000).any(|_| both_ways_by_ipc(&pair, &block)), "the GPU never proved idle");
        for len in [1, 4099, 300_001, 7, 40_000] {
            relay_race(&pair, &block, len, Path::CudaIpc);
        }
        // Freeing waits for every kernel.
        drop(block);
    }
}

fn the_holder_stages_pool_memory_by_its_kernel(rank: &Rank) {
    for copiers in ["copy-engine,gpu-kernel", "copy-engine"] {
        let settings = [("GDRT_RESIDENT_TIME", "100 ms"), ("GDRT_COPIERS", copiers)];
        let pair = Pair::with(rank, &[ALWAYS_IDLE, &settings].concat());
        let (block, plain) = (pair.alloc(Mem::Pool, 128 * KIB), pair.alloc(Mem::Device, MIB));
        pair.peer.warm_up(Memory::Device(0)).unwrap();
        assert!((0..10_000).any(|_| both_ways_by_ipc(&pair, &plain)), "the GPU never proved idle");
        for len in [1, 4099, 32 * KIB, 32 * KIB + 1] {
            let before = pair.context().counters().copied_by(Copier::GpuKernel).messages();
            relay_race(&pair, &block, len, Path::Staged);
            let copied = pair.context().counters().copied_by(Copier::GpuKernel).messages() - before;
            let mut copied = [copied, rank.swap(copied)];
            copied.sort();
            // More than half, so in both directions.
            let holders = if copiers.contains("gpu-kernel") && len <= 32 * KIB { 51..101 } else { 0..1 };
            let others = if mps_enabled() { holders.clone() } else { 0..1 };
            let is_expected = others.contains(&copied[0]) && holders.contains(&copied[1]);
            assert!(is_expected, "{copied:?} of {len} bytes with {copiers}");
        }
    }
}

/// The bytes move on by one place with each of 100 messages, so any copy left out spoils the last.
fn relay_race(pair: &Pair, block: &Block, len: usize, path: Path) {
    let (rank, stride) = (pair.rank, (block.len() / 3 - 2) | 3);
    let place = |hop: usize| hop % 3 * stride + hop..hop % 3 * stride + hop + len;
    block.clear(0..block.len());
    if rank.leads() {
        block.fill(len as u64, place(0));
    }
    // A short send would otherwise be staged whenever its receive is late.
    let sending = if path == Path::CudaIpc { pair.peer.options().synchronous() } else { pair.peer.options() };
    for hop in 0..100 {
        let moved = if hop % 2 == rank.index {
            sending.send(&block.part(place(hop / 2)))
        } else {
            pair.peer.recv(&mut block.part(place(hop.div_ceil(2))))
        };
        assert_eq!(moved.unwrap().path(), path);
    }
    block.check(len as u64, place(50 - rank.index));
    rank.meet();
}

/// Messages of every alignment and of mixed lengths, each a few bytes off between the two sides, all received at once.
fn pass_burst(pair: &Pair, block: &Block, sender: usize, count: usize) {
    let is_sender = pair.rank.index == sender;
    let place = |index: usize| {
        let start = index * 4000 + index % 17 + if is_sender { index % 5 * 4 + index % 3 / 2 } else { 0 };
        start..start + if index == count - 1 { 300_001 } else { 1 + index * 997 % 3900 }
    };
    if is_sender {
        (0..count).for_each(|index| block.fill(index as u64, place(index)))
    } else {
        block.clear(0..block.len())
    }
    let options = |index: usize| pair.peer.tag(index as u64);
    let requests: Vec<_> = if is_sender {
        (0..count).map(|index| options(index).synchronous().send_owned(block.part(place(index)))).collect()
    } else {
        options(count - 1).probe().unwrap();
        (0..count).map(|index| options(index).recv_owned(block.part(place(index)))).collect()
    };
    requests.into_iter().for_each(|request| assert_eq!(finish(request).unwrap().path(), Path::CudaIpc));
    for index in (0..count).filter(|_| !is_sender) {
        block.check(index as u64, place(index));
        block.check_untouched(place(index).end..place(index).end + 8);
    }
}

fn a_window_of_messages_on_a_shared_gpu_turns_to_ipc(rank: &Rank) {
    const COUNT: usize = 32;
    let pair = Pair::new(rank);
    let block = pair.alloc(Mem::Device, COUNT * MIB);
    let alone = pair.pass(&block, 0, MIB).path();
    assert_eq!(alone, if mps_enabled() { Path::CudaIpc } else { Path::Staged });

    let slots = (0..COUNT).map(|index| block.part(index * MIB..(index + 1) * MIB));
    let requests: Vec<_> = if rank.leads() {
        block.fill(1, 0..COUNT * MIB);
        (0..).zip(slots).map(|(tag, slot)| pair.peer.tag(tag).send_owned(slot)).collect()
    } else {
        pair.peer.tag(COUNT as u64 - 1).probe().unwrap();
        (0..).zip(slots).map(|(tag, slot)| pair.peer.tag(tag).recv_owned(slot)).collect()
    };
    let paths: Vec<Path> = requests.into_iter().map(|request| finish(request).unwrap().path()).collect();
    assert!(paths.contains(&Path::CudaIpc), "{paths:?}");
    block.check(1, 0..COUNT * MIB);
    assert_eq!(pair.pass(&block, 0, MIB).path(), alone);
}
