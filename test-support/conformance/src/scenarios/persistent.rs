//! The persistent kernel: it waits along with a receive, holds nothing up for long, and is loaded with no set-up call.

use std::thread;
use std::time::{Duration, Instant};

use gdr_transport::{Copier, ErrorKind, Memory, Path, Transfer};
use gpu_kit::{Graph, StandIn, Stream, sys};

use crate::harness::{RIG, Rank, Scenario, mps_enabled};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let under_mps = |scenario: Scenario| scenario.gpu().shm_only().env("CUDA_STAND_IN_MPS", "on");
    vec![
        under_mps(Scenario::new(a_late_message_finds_the_kernel_waiting)),
        under_mps(Scenario::new(a_waiting_kernel_lets_the_device_synchronise)),
        under_mps(Scenario::new(memory_with_no_access_fails_only_its_message)),
        under_mps(Scenario::new(a_transfer_loads_no_kernels_beside_a_long_one)),
        under_mps(Scenario::new(a_transfer_spoils_no_capture)),
        Scenario::new(the_kernel_copies_between_two_gpus)
            .stand_in()
            .shm_only()
            .env_each("CUDA_STAND_IN_GPUS", &["0", "1"]),
    ]
}

/// Long enough that a loaded machine does not let the kernel's lease lapse.
const PATIENT: Settings = &[("GDRT_RESIDENT_TIME", "20 ms"), ("GDRT_SPIN_TIME", "10 s")];
/// No kernel that merely lingers after a copy is left after this.
const GAP: Duration = Duration::from_millis(30);

/// A checked message that comes [`GAP`] after its receive.
fn late_message(pair: &Pair, block: &Block, seed: u64, len: usize) -> Transfer {
    let part = 1..1 + len;
    if pair.rank.leads() {
        block.fill(seed, part.clone())
    } else {
        block.clear(0..block.len())
    }
    pair.rank.meet();
    if pair.rank.leads() {
        thread::sleep(GAP);
        return pair.peer.options().synchronous().send(&block.part(part)).unwrap();
    }
    let transfer = pair.peer.recv(&mut block.part(part.clone())).unwrap();
    block.check(seed, part.clone());
    block.check_untouched(part.end..block.len());
    transfer
}

/// No `warm_up`, and the `Context` is older than the CUDA context. So a transfer has to load the kernels.
fn a_late_message_finds_the_kernel_waiting(rank: &Rank) {
    let pair = Pair::with(rank, PATIENT);
    for mem in [Mem::Pool, Mem::PrivateVmm] {
        let block = pair.alloc(mem, 8 * KIB);
        let by_kernel =
            |seed| rank.gather(late_message(&pair, &block, seed, 4099).copier() == Some(Copier::GpuKernel))[1];
        // Without MPS the kernel would keep the sender off the GPU.
        assert_eq!((0..if mps_enabled() { 100 } else { 5 }).any(by_kernel), mps_enabled(), "{mem:?}");
    }
    if let Some(stand_in) = StandIn::get() {
        let block = pair.alloc(Mem::Device, SMALL);
        late_message(&pair, &block, 0, 7);
        let launches_for_a_wait = || {
            let before = stand_in.calls("cuLaunchKernel");
            thread::sleep(GAP);
            fails_with(ErrorKind::Timeout, pair.peer.tag(5).timeout(GAP).recv(&mut block.whole()));
            stand_in.calls("cuLaunchKernel") > before
        };
        if !rank.leads() {
            eventually("the kernel waits along with a receive", launches_for_a_wait);
        }
    }
    // The longer ones have many blocks, behind a gate.
    let block = pair.alloc(Mem::Device, MIB);
    for (seed, len) in (0..).zip([7, 7, 300_001, 300_001, 300_001, 1, 40_000]) {
        late_message(&pair, &block, seed, len);
    }
}

fn a_waiting_kernel_lets_the_device_synchronise(rank: &Rank) {
    let pair = Pair::with(rank, &[("GDRT_RESIDENT_TIME", "100 ms"), ("GDRT_SPIN_TIME", "1000 s")]);
    let (block, gpu) = (pair.alloc(Mem::Device, MIB), rank.gpu());
    pair.peer.warm_up(Memory::Device(0)).unwrap();
    for len in [SMALL, MIB] {
        pair.deliver(&block, 0, len);
        // The message comes only after the receiver's other thread has synchronised.
        if rank.leads() {
            block.fill(9, 0..len);
            rank.meet();
            pair.peer.send(&block.part(0..len)).unwrap();
            continue;
        }
        let request = pair.peer.options().recv_owned(block.part(0..len));
        thread::scope(|scope| {
            let waiting = scope.spawn(|| finish(request).unwrap());
            thread::sleep(GAP);
            gpu.synchronize();
            rank.meet();
            waiting.join().unwrap();
        });
        block.check(9, 0..len);
    }
}

/// A kernel that touched it would end the CUDA context.
fn memory_with_no_access_fails_only_its_message(rank: &Rank) {
    let pair = Pair::with(rank, PATIENT);
    let (closed, open) = (pair.alloc(Mem::PrivateVmm, SMALL), pair.alloc(Mem::PrivateVmm, SMALL));
    pair.peer.warm_up(Memory::Device(0)).unwrap();
    (0..10).for_each(|_| _ = pair.deliver(&open, 0, SMALL));
    if rank.leads() {
        rank.meet();
        thread::sleep(GAP);
        pair.peer.send(&[7u8; SMALL]).unwrap();
    } else {
        let location = sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
        let none = sys::CUmemAccessDesc { location, flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE };
        // SAFETY: the chunk is mapped, and nothing uses it.
        let close = || unsafe { sys::cuMemSetAccess(closed.address(), closed.buffer().chunk_len().unwrap(), &none, 1) };
        rank.gpu().with_current(close).result().unwrap();
        rank.meet();
        let error = pair.peer.recv(&mut closed.whole()).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Cuda | ErrorKind::InvalidArgument), "{error:?}");
    }
    pair.deliver(&open, 0, SMALL);
}

/// Loading would wait for that kernel.
fn a_transfer_loads_no_kernels_beside_a_long_one(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, [stream, idle]) = (pair.alloc(Mem::Pool, SMALL), [(); 2].map(|()| rank.gpu().stream()));
    stream.delay(RIG.allow(Duration::from_secs(3)));
    rank.meet();
    let began = Instant::now();
    while rank.gather(began.elapsed() < Duration::from_millis(250))[0] {
        transfer_on(&pair, &idle, &block);
    }
    assert!(!stream.is_idle(), "the messages waited for the kernel");
}

/// Asking whether the CUDA context is idle would.
fn a_transfer_spoils_no_capture(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, [stream, idle]) = (pair.alloc(Mem::Pool, SMALL), [(); 2].map(|()| rank.gpu().stream()));
    Graph::capture(&stream, || transfer_on(&pair, &idle, &block)).unwrap();
}

/// With no stream, the first transfer would synchronise the CUDA context to set its flag.
fn transfer_on(pair: &Pair, stream: &Stream, block: &Block) {
    let options = pair.peer.stream(on(stream));
    if pair.rank.leads() { options.send(&block.whole()) } else { options.recv(&mut block.whole()) }.unwrap();
}

fn the_kernel_copies_between_two_gpus(rank: &Rank) {
    let pair = Pair::with(rank, PATIENT);
    let driver_copies = || StandIn::get().unwrap().calls("cuMemcpyAsync");
    let block = pair.alloc(Mem::Device, MIB);
    pair.peer.warm_up(Memory::Device(0)).unwrap();
    let is_by_kernel = |seed, len| {
        let before = driver_copies();
        assert_eq!(late_message(&pair, &block, seed, len).path(), Path::CudaIpc);
        rank.gather(driver_copies() - before) == [0, 0]
    };
    assert!((0..100).any(|seed| is_by_kernel(seed, 32 * KIB)));
    assert!(!(0..3).any(|seed| is_by_kernel(seed, 32 * KIB + 1)), "a long copy is the copy engine's");
}
