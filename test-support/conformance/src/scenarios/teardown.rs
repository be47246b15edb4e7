//! The end of a process, or of its CUDA context, with the library still open.

use std::sync::Mutex;

use gdr_transport::{Context, Endpoint, ErrorKind};
use gpu_kit::Gpu;

use crate::harness::{Rank, Scenario};
use crate::kit::*;

const ON_GPU: Way = Way::new("device", &[("GDRT_GPU_SWITCH_TIME", "0")], Mem::Device, Mem::Pool);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::variant(a_process_may_exit_without_closing, "host", Way::HOST_PULL),
        Scenario::variant(a_process_may_exit_without_closing, "device", ON_GPU).gpu(),
        Scenario::variant(a_context_may_close_from_an_exit_handler, "host", Way::HOST_PULL),
        Scenario::variant(a_context_may_close_from_an_exit_handler, "device", ON_GPU).gpu(),
        Scenario::new(a_context_outlives_a_reset_of_the_gpu).gpu(),
    ]
}

/// Leaves mappings, pinned memory and streams open on both sides, and gives up the pair's closing barrier.
fn used_endpoint(rank: &Rank, way: Way) -> Endpoint {
    let pair = way.pair(rank);
    let (block, host) = (way.block(&pair, large()), pair.alloc(Mem::Pageable, large()));
    pair.pass(&block, 0, large());
    pair.pass_from(1, if rank.leads() { &block } else { &host }, 0, large());
    std::mem::forget(block);
    pair.peer.clone()
}

fn a_process_may_exit_without_closing(rank: &Rank, way: Way) {
    let peer = used_endpoint(rank, way);
    let waiting = peer.options().recv_owned([0u8]);
    if !rank.leads() {
        fails_with(ErrorKind::PeerLost, finish(waiting));
    }
    std::process::exit(0);
}

fn a_context_may_close_from_an_exit_handler(rank: &Rank, way: Way) {
    static CONTEXT: Mutex<Option<Context>> = Mutex::new(None);
    extern "C" fn close() {
        CONTEXT.lock().unwrap().take().map_or(Ok(()), |context| context.close()).unwrap();
    }
    // Registered before the driver's own handlers, so it runs after them.
    // SAFETY: `close` is a plain function that lives as long as the process.
    assert_eq!(unsafe { libc::atexit(close) }, 0);
    let peer = used_endpoint(rank, way);
    *CONTEXT.lock().unwrap() = Some(peer.context().clone());
    if !rank.leads() {
        fails_with(ErrorKind::Closed, finish(peer.options().recv_owned([0u8])));
    }
}

fn a_context_outlives_a_reset_of_the_gpu(rank: &Rank) {
    let pairs: Vec<_> =
        Way::available(&[Way::STAGED, Way::PULL, Way::RING, Way::GDR]).map(|way| (way, way.pair(rank))).collect();
    // Both reset, then each alone. The pairs close after the last reset.
    for resetting in [[true, true], [true, false], [false, true], [true, true]] {
        let gpu = Gpu::new(0).unwrap();
        for (way, pair) in &pairs {
            let block = Block::on(&gpu, pair.context(), way.source, large());
            rank.case(format_args!("{} before reset {resetting:?}", way.name), || {
                pair.pass(&block, 0, SMALL);
                pair.pass(&block, 0, large());
            });
        }
        rank.meet();
        if resetting[rank.index] {
            // SAFETY: the blocks are gone, and this is the only handle.
            unsafe { gpu.reset() };
        }
        rank.meet();
    }
}
