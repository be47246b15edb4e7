//! What the library keeps for a CUDA context, when setting that up fails and when the context is reset.

use gdr_transport::ErrorKind;
use gpu_kit::sys::CUresult;
use gpu_kit::{Gpu, StandIn};

use crate::harness::Rank;
use crate::kit::*;

pub fn landing_memory_goes_with_its_cuda_context(rank: &Rank) {
    let pair = Pair::new(rank);
    let mut threads_at_first = None;
    for _ in 0..3 {
        let gpu = Gpu::new(0).unwrap();
        let (block, stream) = (Block::on(&gpu, pair.context(), Mem::Device, SMALL), gpu.stream());
        let (options, buffer) = (pair.peer.options(), block.whole());
        let call = if rank.leads() {
            options.enqueue_send(on(&stream), buffer)
        } else {
            options.enqueue_recv(on(&stream), buffer)
        };
        call.wait().0.unwrap();
        // The landing memory of a CUDA context and its thread have one owner, and only the thread can be counted.
        // A new thread takes its name only once it runs.
        eventually("the launch thread has run", || threads_named("gdrt-launch") > 0);
        let at_first = *threads_at_first.get_or_insert_with(library_threads);
        eventually("the last CUDA context's thread ends", || library_threads() <= at_first);
        drop((block, stream));
        // SAFETY: the block and the stream are gone, and this is the only handle.
        unsafe { gpu.reset() };
    }
}

/// The process must not have loaded the library's kernels yet.
pub fn a_failed_load_leaves_no_module_behind(rank: &Rank) {
    let (pair, stand_in) = (Pair::new(rank), StandIn::get().unwrap());
    let (block, stream) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    let before = stand_in.calls("cuModuleLoadData");
    for _ in 0..3 {
        stand_in.fail_nth("cuModuleGetFunction", 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        fails_with(ErrorKind::Cuda, pair.peer.options().enqueue_send(on(&stream), block.whole()).wait().0);
    }
    fails_with(ErrorKind::Timeout, pair.peer.timeout(MOMENT).enqueue_recv(on(&stream), block.whole()).wait().0);
    assert_eq!(stand_in.calls("cuModuleLoadData") - stand_in.calls("cuModuleUnload"), before + 3, "one of each module");
}
