//! Each call that the library makes to the CUDA driver fails in turn.

use std::collections::BTreeSet;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use cudarc::driver::result;
use gdr_transport::{Context, Endpoint, ErrorKind, Link, Memory};
use gpu_kit::{Gpu, StandIn, Sweep};

use crate::harness::{Feature, RIG, Rank, Scenario};
use crate::kit::*;

const DRIVER_TABLE: &str = include_str!("../../../../../gdr-transport/src/cuda/driver.rs");
const FOR_GPUDIRECT: &[&str] =
    &["cuPointerSetAttribute", "cuMemGetHandleForAddressRange", "cuFlushGPUDirectRDMAWrites"];
/// `layouts` has the refusal of this call, which takes two GPUs in one process.
const FOR_TWO_GPUS: &str = "cuCtxEnablePeerAccess";
const FOR_IPC: &[&str] = &[
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2",
    "cuIpcCloseMemHandle",
    "cuMemRetainAllocationHandle",
    "cuMemRelease",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuMemAddressReserve",
    "cuMemAddressFree",
    "cuMemMap",
    "cuMemUnmap",
    "cuMemSetAccess",
];
/// Something stays behind if one of these fails, since a clean-up cannot do without it.
const FOR_CLEANING_UP: &[&str] = &[
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuMemFree_v2",
    "cuMemHostUnregister",
    "cuStreamDestroy_v2",
    "cuEventDestroy_v2",
    "cuIpcCloseMemHandle",
    "cuMemRelease",
    "cuMemUnmap",
];

const HANG: Duration = Duration::from_secs(30);
/// A message of three chunks, and an eager one.
const IN_CHUNKS: [usize; 2] = [9_001, SMALL];
/// A step of several launches, and a step of one.
const IN_STEPS: [usize; 2] = [70_001, SMALL];
/// Lets every path be chosen at these lengths, and leaves staging to fall back on.
const FREE_SWITCH: Settings = &[("GDRT_GPU_SWITCH_TIME", "0")];
const PROBING: Settings = &[("GDRT_GPU_PROBE", "on"), ("GDRT_PATHS", "cuda-ipc,staged,host")];
const NO_CACHE: Settings = &[("GDRT_GPU_SWITCH_TIME", "0"), ("GDRT_IPC_CACHE", "0")];

pub fn scenarios() -> Vec<Scenario> {
    let whole = workloads().map(|workload| {
        Scenario::variant(every_driver_call_fails_in_turn, workload.traffic.way.name, workload).on_request()
    });
    let thinned = Scenario::new(every_entry_of_the_driver_table_fails)
        .over(&[Link::Shm, Link::Rdma])
        .at_full_scale()
        .many_rounds();
    whole.chain([thinned]).collect()
}

/// A context's whole life, around one flow from rank 0 to rank 1.
#[derive(Clone, Copy)]
struct Workload {
    traffic: Traffic,
    /// Also makes the calls that move no message.
    has_chores: bool,
}

fn workloads() -> impl Iterator<Item = Workload> {
    let between = |name, source, target| Traffic::ordinary(Way::new(name, FREE_SWITCH, source, target));
    let more = [
        between("vmm", Mem::Vmm, Mem::Vmm),
        between("private_vmm_to_library", Mem::PrivateVmm, Mem::LibraryDevice),
        between("managed", Mem::Managed, Mem::Managed),
        between("pinned_to_pool", Mem::Pinned, Mem::Pool),
        between("library_to_library_host", Mem::LibraryDevice, Mem::LibraryHost),
        Traffic::ordinary(Way::new("uncached", NO_CACHE, Mem::Device, Mem::Device)),
        Traffic::by(Calls::AfterABusyStream, "after_a_busy_stream"),
    ];
    let plain = Traffic::every().filter(|it| it.needs_gpu()).chain(more);
    let chores = Traffic::ordinary(Way::new("chores", PROBING, Mem::Device, Mem::Device));
    plain.map(|traffic| Workload { traffic, has_chores: false }).chain([Workload { traffic: chores, has_chores: true }])
}

fn driver_table() -> impl Iterator<Item = &'static str> {
    static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let names = DRIVER_TABLE.lines().filter_map(|line| Some(line.split_once(" fn ")?.1.split_once('(')?.0));
        names.filter(|name| name.starts_with("cu")).collect()
    });
    NAMES.iter().copied()
}

#[derive(Clone, Copy)]
struct Fault {
    rank: usize,
    function: &'static str,
    /// 0 for none.
    nth: u64,
    /// Whether every later call fails too, and the library's queued work is dropped, as when a kernel has crashed.
    lasts: bool,
}

/// The two ranks, and what has failed on either so far.
struct Sweeper<'a> {
    rank: &'a Rank,
    failed: BTreeSet<&'static str>,
    rounds: usize,
}

fn every_driver_call_fails_in_turn(rank: &Rank, workload: Workload) {
    let mut sweeper = Sweeper { rank, failed: BTreeSet::new(), rounds: 0 };
    for faulty in [0, 1] {
        for (function, calls) in sweeper.calls_of(workload, faulty) {
            for lasts in [false, true] {
                // How often the library polls varies, so this ends with the count, or with a call that never comes.
                (1..=calls).all(|nth| sweeper.strike(workload, Fault { rank: faulty, function, nth, lasts }));
            }
        }
    }
    assert!(sweeper.rounds > 0, "the workload makes no driver call");
    if rank.leads() {
        println!("{} calls were failed, of {} functions", sweeper.rounds, sweeper.failed.len());
    }
}

/// One seeded call of each function, in both manners.
fn every_entry_of_the_driver_table_fails(rank: &Rank) {
    let is_reachable = |function: &&str| match RIG.link {
        _ if *function == FOR_TWO_GPUS => false,
        Link::Shm => !FOR_GPUDIRECT.contains(function),
        Link::Rdma if RIG.has(Feature::Gdr) => !FOR_IPC.contains(function),
        _ => !FOR_GPUDIRECT.contains(function) && !FOR_IPC.contains(function),
    };
    let mut random = fastrand::Rng::with_seed(RIG.seed);
    let mut sweeper = Sweeper { rank, failed: BTreeSet::new(), rounds: 0 };
    let mut sides: Vec<_> = workloads().flat_map(|workload| [(workload, 0), (workload, 1)]).collect();
    random.shuffle(&mut sides);
    let mut unstruck: BTreeSet<_> = driver_table().filter(is_reachable).collect();
    assert!(unstruck.len() > 40, "the driver's table was not found");

    // Some calls depend on timing, and may take another pass.
    for (turn, (workload, faulty)) in sides.iter().cycle().take(20 * sides.len()).enumerate() {
        let mut calls = sweeper.calls_of(*workload, *faulty);
        calls.retain(|(function, _)| unstruck.contains(function));
        for (function, calls) in calls {
            let nth = if turn < sides.len() { random.u64(1..=calls) } else { 1 };
            let fault = Fault { rank: *faulty, function, nth, lasts: false };
            if sweeper.strike(*workload, fault) & sweeper.strike(*workload, Fault { lasts: true, ..fault }) {
                unstruck.remove(function);
            }
        }
        if turn + 1 >= sides.len() && unstruck.is_subset(&sweeper.failed) {
            return;
        }
    }
    panic!("no workload reaches {:?}", &unstruck - &sweeper.failed);
}

impl Sweeper<'_> {
    /// The functions that `faulty` calls when nothing fails, and how often.
    fn calls_of(&self, workload: Workload, faulty: usize) -> Vec<(&'static str, u64)> {
        self.run(workload, Fault { rank: faulty, function: "cuInit", nth: 0, lasts: false }, Sweep::calls)
    }

    /// False if the call never came.
    fn strike(&mut self, workload: Workload, fault: Fault) -> bool {
        let failed = self.run(workload, fault, Sweep::failures);
        self.rounds += usize::from(!failed.is_empty());
        self.failed.extend(failed.iter().map(|(function, _)| function));
        !failed.is_empty()
    }

    /// With a thread and a CUDA context of its own, since a failed call may leave either in any state. Gives the
    /// functions for which `count` is above 0 on the faulty rank.
    fn run(&self, workload: Workload, fault: Fault, count: fn(&Sweep, &str) -> u64) -> Vec<(&'static str, u64)> {
        let (rank, sweep) = (self.rank, Sweep::get().unwrap());
        let round = || {
            let gpu = Gpu::new(0).unwrap();
            let before = Holdings::now(Some(&gpu)).alone();
            if workload.has_chores {
                // SAFETY: the context is retained until the thread ends.
                unsafe { result::ctx::set_current(gpu.context()) }.unwrap();
            }
            sweep.aim(fault.function, if rank.index == fault.rank { fault.nth } else { 0 }, fault.lasts);
            live_through(rank, &gpu, workload, fault);
            eventually("the library's threads end", || library_threads() == 0);
            let counts: Vec<_> = driver_table().map(|function| count(&sweep, function)).collect();
            gpu.synchronize();
            sweep.aim(fault.function, 0, false);
            assert_eq!(StandIn::get().unwrap().dangling_registrations(), 0, "pinned memory was unmapped");
            if rank.index != fault.rank || !(fault.lasts || FOR_CLEANING_UP.contains(&fault.function)) {
                before.assert_regained(Some(&gpu));
            }
            // SAFETY: nothing of the context is left in use.
            unsafe { gpu.reset() };
            let counts = rank.gather(counts).swap_remove(fault.rank);
            driver_table().zip(counts).filter(|(_, count)| *count > 0).collect()
        };
        let (name, (sender, outcome)) = (workload.traffic.way.name, mpsc::channel());
        rank.case(format_args!("{name}: {fault}"), || {
            thread::scope(|scope| {
                scope.spawn(|| sender.send(round()));
                outcome.recv_timeout(RIG.allow(HANG)).expect("the round to end")
            })
        })
    }
}

fn live_through(rank: &Rank, gpu: &Gpu, Workload { traffic, has_chores }: Workload, fault: Fault) {
    let brief = [("GDRT_EAGER_LIMIT", "4 KiB"), ("GDRT_SPIN_TIME", "50 us")];
    let in_chunks = matches!(traffic.calls, Calls::Ordinary | Calls::AfterABusyStream);
    let (lengths, chunks) = if in_chunks { (IN_CHUNKS, TINY_CHUNKS) } else { (IN_STEPS, &[][..]) };
    let context = context_with(&[traffic.way.settings, chunks, &brief].concat());
    let peer = connect_pair(rank, &context);
    let mut flow = Sweep::spare(|| Flow::new(Some(gpu), &context, traffic, rank.leads(), &lengths));
    let is_faulty = rank.index == fault.rank;
    if has_chores {
        do_chores(&context, &peer, &flow.block, is_faulty && fault.nth > 0);
        rank.meet();
    }

    flow.open(&peer);
    flow.start(&peer);
    if !is_faulty {
        flow.cancel(&rank.hear::<Vec<bool>>(fault.rank));
    }
    let outcome = flow.finish(drop);
    if is_faulty {
        rank.tell(1 - fault.rank, outcome.results.iter().map(Result::is_err).collect::<Vec<_>>());
    }
    flow.check(&outcome);
    assert!(flow.is_complete(&outcome) || fault.nth > 0, "with no fault: {:?}", outcome.results);
    for error in outcome.errors() {
        let is_expected = match error.kind() {
            ErrorKind::Cuda => is_faulty,
            ErrorKind::PeerFailed | ErrorKind::Cancelled => !is_faulty,
            ErrorKind::Closed => traffic.uses_a_channel() && !is_faulty,
            // Where staging is forbidden, a failure to set a faster path up leaves none.
            ErrorKind::NoPath => [IPC_ONLY, GDR_ONLY].contains(&traffic.way.settings),
            _ => false,
        };
        assert!(is_expected, "the fault was reported as {error:?}");
    }

    if !traffic.uses_a_channel() {
        let mut heard = [0u8];
        peer.tag(9).sendrecv(&[7u8], &mut heard).expect("the connection outlives the fault");
        assert_eq!(heard, [7]);
    }
    if has_chores {
        assert!(context.release(&flow.block.whole()).is_ok() || is_faulty);
    }
    rank.meet();
    context.close().unwrap();
}

fn do_chores(context: &Context, peer: &Endpoint, block: &Block, may_fail: bool) {
    let results = [
        context.alloc(Memory::Device(0), SMALL).map(drop),
        context.alloc(Memory::Host, SMALL).map(drop),
        peer.warm_up(Memory::Device(0)),
        // SAFETY: device memory asks for no promise.
        unsafe { context.register(block.whole()) },
        context.diagnose().map(drop),
    ];
    for error in results.into_iter().filter_map(Result::err) {
        assert!(may_fail && error.kind() == ErrorKind::Cuda, "{error:?}");
    }
    assert!(peer.explain(&block.whole()).path().is_some() || may_fail);
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, function, nth, lasts } = self;
        match (nth, lasts) {
            (0, _) => f.write_str("nothing fails"),
            (_, false) => write!(f, "call {nth} of {function} fails on rank {rank}"),
            (_, true) => write!(f, "every call from call {nth} of {function} on fails on rank {rank}"),
        }
    }
}
