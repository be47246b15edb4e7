//! A driver that fails: the outcome is the right bytes or an error.

mod sweep;

use gdr_transport::{ErrorKind, Memory, Method, Path, Reason};
use gpu_kit::sys::CUresult;
use gpu_kit::{Kind, StandIn};

use super::routing::assert_no_path;
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

const FREE_SWITCH: Settings = &[("GDRT_GPU_SWITCH_TIME", "0")];
const IMPORTS: &[&str] = &["cuIpcOpenMemHandle_v2", "cuMemImportFromShareableHandle"];
const EXPORTS: &[&str] = &["cuIpcGetMemHandle", "cuMemExportToShareableHandle"];

pub fn scenarios() -> Vec<Scenario> {
    let sharing = |label, functions, reason| {
        Scenario::variant(a_failure_to_share_falls_back_for_that_message, label, (functions, reason))
            .shm_only()
            .env("CUDA_STAND_IN_MPS", "off")
    };
    let all = [
        on_device_ways(a_failed_copy_is_never_a_success).many_rounds(),
        on_device_ways(failed_set_up_is_never_a_success_and_is_tried_again),
        Scenario::new(a_failed_launch_fails_only_its_message).shm_only().env("CUDA_STAND_IN_MPS", "on"),
        sharing("import", IMPORTS, Reason::ImportFailed),
        sharing("export", EXPORTS, Reason::ExportFailed),
        Scenario::new(a_failed_trial_sticks_for_that_pair_of_gpus).shm_only(),
        Scenario::new(a_full_gpu_still_receives).env("CUDA_STAND_IN_MEMORY_MIB", "256"),
    ];
    all.into_iter().chain(sweep::scenarios()).map(Scenario::stand_in).collect()
}

fn while_failing<T>(functions: &[&str], body: impl FnOnce() -> T) -> T {
    let stand_in = StandIn::get().unwrap();
    functions.iter().for_each(|function| stand_in.fail_always(function, CUresult::CUDA_ERROR_OUT_OF_MEMORY));
    let value = body();
    functions.iter().for_each(|function| stand_in.stop_failing(function));
    value
}

/// Sends the whole block while the `nth` next call of `function` fails on rank `faulty`. True if either side failed.
fn send_with_fault(pair: &Pair, block: &Block, len: usize, faulty: usize, function: &str, nth: u64) -> bool {
    let (rank, stand_in) = (pair.rank, StandIn::get().unwrap());
    if rank.leads() {
        block.fill(nth, 0..len);
    } else {
        block.clear(0..len);
    }
    if rank.index == faulty {
        stand_in.fail_nth(function, nth, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    }
    rank.meet();

    // A request that fails before it is announced leaves the other side's waiting, so that one is then cancelled.
    let (options, part) = (pair.peer.tag(1).synchronous(), block.part(0..len));
    let request = if rank.leads() { options.send_owned(part) } else { options.recv_owned(part) };
    if rank.index != faulty && rank.hear::<bool>(faulty) {
        request.cancel();
    }
    let result = finish(request);
    if rank.index == faulty {
        rank.tell(1 - faulty, result.is_err());
    }
    let (failed, peer_failed) = (result.is_err(), rank.swap(result.is_err()));
    stand_in.stop_failing(function);

    match result.map_err(|error| error.kind()) {
        Ok(_) => block.check(nth, 0..len),
        Err(ErrorKind::Cuda) => assert_eq!(rank.index, faulty),
        Err(ErrorKind::PeerFailed | ErrorKind::Cancelled) => assert!(rank.index != faulty && peer_failed),
        // With staging forbidden, a failure to set up IPC leaves nothing.
        Err(ErrorKind::NoPath) => {}
        Err(kind) => panic!("a failed driver call was reported as {kind:?}"),
    }
    failed || peer_failed
}

fn a_failed_copy_is_never_a_success(rank: &Rank, way: Way) {
    const LONG: usize = 40_001;
    // Without gdr and the other copiers, which make none of the calls that fail here.
    if way.settings == GDR_ONLY {
        return;
    }
    let copies_only = [("GDRT_COPIERS", "copy-engine"), ("GDRT_GDR_MIN_SIZE", "1048576")];
    let pair = way.pair_with(rank, &[TINY_CHUNKS, &copies_only].concat());
    let block = way.block(&pair, LONG);
    pair.pass(&block, 0, LONG);
    let mut failures = 0;
    for function in
        ["cuMemcpyAsync", "cuMemcpy2DAsync_v2", "cuEventRecord", "cuStreamWriteValue64_v2", "cuLaunchKernel"]
    {
        let every = [(SMALL, 1), (LONG, 5), (SMALL, 2), (LONG, 1), (LONG, 2), (LONG, 10)];
        for (len, nth) in every.into_iter().take(RIG.scaled(every.len(), 2)) {
            for faulty in [0, 1] {
                rank.case(format_args!("{len} bytes; call {nth} of {function} fails on rank {faulty}"), || {
                    failures += usize::from(send_with_fault(&pair, &block, len, faulty, function, nth));
                    pair.deliver(&block, 0, len);
                });
            }
        }
    }
    assert!(failures > 0, "no fault reached a transfer, so nothing was shown");
}

/// A batch that cannot be launched fails its message. The persistent kernel leaves its copy to a batch.
fn a_failed_launch_fails_only_its_message(rank: &Rank) {
    for (linger, has_persistent_kernel) in [("0", false), ("100 ms", true)] {
        let pair = Way::PULL.pair_with(rank, &[("GDRT_RESIDENT_TIME", linger)]);
        let block = Way::PULL.block(&pair, SMALL);
        pair.peer.warm_up(Memory::Device(0)).unwrap();
        rank.meet();
        let failed = (0..12).filter(|_| send_with_fault(&pair, &block, SMALL, 1, "cuLaunchKernel", 1)).count();
        assert_eq!(failed < 12, has_persistent_kernel, "{failed} failed");
        (0..40).for_each(|_| _ = pair.deliver(&block, 0, SMALL));
    }
}

fn failed_set_up_is_never_a_success_and_is_tried_again(rank: &Rank, way: Way) {
    let len = RIG.scaled(400_000, 40_000);
    for function in ["cuMemHostRegister_v2", "cuStreamCreateWithPriority", "cuEventCreate"] {
        for faulty in [0, 1] {
            rank.case(format_args!("{function} fails on rank {faulty}"), || {
                // Staging stays allowed, since a trial that failed is not repeated.
                let is_strict = [IPC_ONLY, GDR_ONLY].contains(&way.settings);
                let pair = Pair::with(rank, if is_strict { FREE_SWITCH } else { way.settings });
                let block = way.block(&pair, len);
                send_with_fault(&pair, &block, len, faulty, function, 1);
                pair.deliver(&block, 0, len);
            });
        }
    }
}

fn a_failure_to_share_falls_back_for_that_message(rank: &Rank, (functions, reason): (&[&str], Reason)) {
    for (source, target) in [(Mem::Device, Mem::Device), (Mem::Vmm, Mem::Pool), (Mem::Pool, Mem::Device)] {
        rank.case(format_args!("{source:?} to {target:?}"), || {
            let pair = Pair::with(rank, FREE_SWITCH);
            let known = pair.alloc_ends(source, target, large());
            pair.pass(&known, 0, large());
            // Both sides' trials are over, so the fault hits the message alone.
            pair.peer.warm_up(Memory::Device(0)).unwrap();
            rank.meet();

            let fresh = pair.alloc_ends(source, target, large());
            let transfer = while_failing(functions, || {
                rank.meet();
                pair.deliver(&fresh, 0, large())
            });
            assert_ne!(transfer.method(), Method::Direct);
            assert_eq!(transfer.reason(), Some(reason), "{transfer}");
            assert_eq!(pair.context().counters().fallbacks(), 1);
            pair.pass(&known, 0, large());
            pair.pass(&pair.alloc_ends(source, target, large()), 0, large());
        });
    }
}

fn a_failed_trial_sticks_for_that_pair_of_gpus(rank: &Rank) {
    let (pair, strict) = (Pair::with(rank, FREE_SWITCH), Pair::with(rank, IPC_ONLY));
    let block = pair.alloc(Mem::Device, large());
    let first = while_failing(IMPORTS, || {
        rank.meet();
        assert_no_path(&strict, &block, large());
        pair.deliver(&block, 0, large())
    });
    for transfer in [first, pair.deliver(&block, 0, large())] {
        assert_eq!((transfer.path(), transfer.reason()), (Path::Staged, Some(Reason::GpuUnreachable)));
    }
    if !rank.leads() {
        assert_mentions(pair.peer.explain(&block.whole()), &["gpu-unreachable: ", "OUT_OF_MEMORY"]);
    }
}

fn a_full_gpu_still_receives(rank: &Rank) {
    let pair = Pair::with(rank, FREE_SWITCH);
    let blocks = [Mem::Pool, Mem::Device].map(|mem| pair.alloc(mem, large()));
    rank.meet();
    let ballast: Vec<_> = std::iter::from_fn(|| rank.gpu().alloc(Kind::Device, 2 * MIB).ok()).collect();
    rank.meet();
    assert!(rank.gpu().free_memory() < 2 * MIB);
    for block in &blocks {
        pair.deliver(block, 0, SMALL);
        let transfer = pair.deliver(block, 0, large());
        assert!(transfer.method() == Method::Direct || transfer.reason().is_some(), "{transfer} gives no reason");
    }
    rank.meet();
    drop(ballast);
}
