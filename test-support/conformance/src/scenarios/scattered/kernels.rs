//! What copies a layout on a GPU: one kernel, or the driver where no kernel can, also beside a stream that waits.

use std::time::Duration;

use gdr_transport::{Copier, ErrorKind, Method, Path, Reason};
use gpu_kit::StandIn;
use gpu_kit::sys::CUresult::{CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, CUDA_ERROR_OUT_OF_MEMORY};

use super::{Case, pair_for};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(a_message_on_one_host_is_one_copying_kernel).stand_in().shm_only(),
        on_device_ways(explain_agrees_with_the_report),
        on_device_ways(the_driver_copies_while_the_kernels_cannot_be_loaded).stand_in(),
        on_device_ways(a_refused_launch_fails_only_its_message).stand_in(),
        Scenario::new(long_bounced_messages_stay_on_the_gpu).gpu().shm_only().env("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
        Scenario::new(a_busy_gpu_holds_up_no_first_message).gpu(),
        Scenario::new(layouts_move_beside_a_waiting_stream).gpu().env("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
        Scenario::new(a_refused_call_beside_a_waiting_stream_is_an_error)
            .stand_in()
            .env("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    ]
}

fn a_message_on_one_host_is_one_copying_kernel(rank: &Rank) {
    let pair = pair_for(rank, Way::new("", &[], Mem::Device, Mem::Device), &[("GDRT_GPU_PROBE", "off")]);
    let calls = || ["cuLaunchKernel", "cuMemcpyAsync"].map(|function| StandIn::get().unwrap().calls(function));
    for (way, copier) in [(Way::PULL, 1), (Way::PUSH, 0)] {
        for case in [Case::face_to_blocks(8), Case::face_to_blocks(128), Case::face_to_blocks(128).reversed()] {
            let block = case.block(&pair, way);
            case.transfer(&pair, &block);
            let before = calls();
            let transfer = case.transfer(&pair, &block);
            // The first launch uploads the indices.
            assert_eq!(calls(), [before[0] + if rank.index == copier { 2 } else { 0 }, before[1]]);
            assert_eq!((transfer.path(), transfer.method(), transfer.reason()), (Path::CudaIpc, Method::Direct, None));
            case.check(&pair, &block);
        }
    }
}

fn explain_agrees_with_the_report(rank: &Rank, way: Way) {
    let way = Way { source: way.target, ..way };
    let (pair, case) = (pair_for(rank, way, &[]), Case::face_to_blocks(128));
    let block = case.block(&pair, way);
    let explanation = case.ours(&pair).on(&pair.peer).explain(&case.buffer(&pair, &block));
    assert_mentions(&explanation, &["128 KiB in", if rank.leads() { "16384 pieces" } else { "128 pieces" }]);
    let transfer = case.transfer(&pair, &block);
    assert_eq!(
        (explanation.path(), explanation.method(), explanation.reason(), explanation.copier()),
        (Some(transfer.path()), Some(transfer.method()), transfer.reason(), transfer.copier())
    );
    assert_eq!(transfer.copier(), (transfer.path() == Path::Staged).then_some(Copier::GpuKernel));
}

fn the_driver_copies_while_the_kernels_cannot_be_loaded(rank: &Rank, way: Way) {
    let stand_in = StandIn::get().unwrap();
    stand_in.fail_always("cuModuleLoadData", CUDA_ERROR_OUT_OF_MEMORY);
    let pair = pair_for(rank, way, &[]);
    for case in [Case::face_to_blocks(5), Case::face_to_blocks(128), Case::face_to_blocks(128).reversed()] {
        let before = stand_in.calls("cuMemcpy2DAsync_v2") + stand_in.calls("cuMemcpyAsync");
        let reasons = rank.gather(case.pass(&pair, way).reason() == Some(Reason::NoKernel));
        assert!(reasons.contains(&true), "neither side has reported it");
        // A face takes a call for each row at most, and none for each element.
        assert!(stand_in.calls("cuMemcpy2DAsync_v2") + stand_in.calls("cuMemcpyAsync") - before < 300);
    }
}

fn a_refused_launch_fails_only_its_message(rank: &Rank, way: Way) {
    let (pair, case, stand_in) = (pair_for(rank, way, &[]), Case::face_to_blocks(128), StandIn::get().unwrap());
    let block = case.block(&pair, way);
    let (options, mut buffer) = (case.ours(&pair).on(&pair.peer), case.buffer(&pair, &block));
    stand_in.fail_always("cuLaunchKernel", CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    let result = if rank.leads() { options.send(&buffer) } else { options.recv(&mut buffer) };
    stand_in.stop_failing("cuLaunchKernel");
    assert!(rank.leads() || result.is_err());
    case.pass(&pair, way);
}

/// The GPU is first used after the pair has connected, so nothing has loaded the kernels.
fn a_busy_gpu_holds_up_no_first_message(rank: &Rank) {
    let (pair, case) = (Pair::new(rank), Case::face_to_blocks(128));
    let (block, stream) = (case.block(&pair, Way::PULL), rank.gpu().stream());
    let idle = rank.gpu().stream();
    stream.delay(RIG.allow(Duration::from_secs(2)));
    let (options, mut buffer) = (case.ours(&pair).on(&pair.peer).stream(on(&idle)), case.buffer(&pair, &block));
    if rank.leads() { options.send(&buffer) } else { options.recv(&mut buffer) }.unwrap();
    assert!(!stream.is_idle(), "the transfer waited for the kernel");
    case.check(&pair, &block);
}

/// Some requests are there before the stream begins to wait, and the others start while it does.
fn layouts_move_beside_a_waiting_stream(rank: &Rank) {
    let pair = Pair::new(rank);
    let longer = Case { target: Picked::subarray(4, &[900, 3], &[0, 1], &[900, 1]), ..Case::face_to_blocks(9) };
    let cases = [Case::face_to_blocks(128), Case::face_to_blocks(9).reversed(), Case::face_to_blocks(100), longer];
    for by in [By::Channel, By::OneShot] {
        let blocks = cases.each_ref().map(|case| case.block(&pair, Way::PULL));
        let start = |at: usize| {
            let (options, buffer) = (cases[at].ours(&pair).on(&pair.peer), cases[at].buffer(&pair, &blocks[at]));
            let options = options.tag(10 + at as u64);
            if rank.leads() { options.synchronous().send_owned(buffer) } else { options.recv_owned(buffer) }
        };
        let early = start(rank.index);
        while_both_wait(&pair, by, || {
            for request in [early, start(1 - rank.index), start(2), start(3)] {
                assert_eq!(finish(request).unwrap().reason(), Some(Reason::StreamOrdered));
            }
            let options = cases[0].ours(&pair).on(&pair.peer).tag(20 + rank.index as u64).timeout(MOMENT);
            let mut buffer = cases[0].buffer(&pair, &blocks[0]);
            fails_with(
                ErrorKind::Timeout,
                if rank.leads() { options.send(&buffer) } else { options.recv(&mut buffer) },
            );
        });
        cases.iter().zip(&blocks).for_each(|(case, block)| case.check(&pair, block));
    }
}

/// A rank bounces its buffer while a stream of its own waits for a message that never comes.
fn long_bounced_messages_stay_on_the_gpu(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let source = Picked::subarray(1024, &[2048, 2], &[0, 1], &[2048, 1]);
    let mut case =
        Case { source, target: Picked::shuffled_blocks(&mut fastrand::Rng::with_seed(2), 4096, 512), seed: 0 };
    let block = case.block(&pair, Way::PULL);
    for bounces in [[true, false], [false, true], [true, true]] {
        // A receiver that is slow to begin has the message staged.
        let stays_on_gpu = |seed| {
            case.seed = seed;
            case.prepare(&pair, &block, MARGIN);
            let obstacle = bounces[rank.index].then(|| pair.peer.tag(1).enqueue_recv(on(&stream), block.part(0..0)));
            rank.meet();
            let transfer = case.transfer(&pair, &block);
            drop(obstacle);
            case.check(&pair, &block);
            rank.gather((transfer.path(), transfer.reason()) == (Path::CudaIpc, Some(Reason::StreamOrdered)))
                == [true; 2]
        };
        // Under a tool that slows kernels down, it always is.
        assert!((0..50).any(stays_on_gpu) || RIG.allow(MOMENT) > MOMENT, "{bounces:?}");
    }
}

fn a_refused_call_beside_a_waiting_stream_is_an_error(rank: &Rank) {
    let (pair, stand_in) = (Pair::new(rank), StandIn::get().unwrap());
    let case = Case { source: Case::face_to_blocks(40).target, ..Case::face_to_blocks(40) };
    let faults = [("cuLaunchKernel", 1), ("cuLaunchKernel", 2)];
    let block = case.block(&pair, Way::PULL);
    let (options, mut buffer) = (case.ours(&pair).on(&pair.peer), case.buffer(&pair, &block));
    while_both_wait(&pair, By::Channel, || {
        // A step takes a launch for its upload, and one for its copy.
        for (faulty, (function, nth)) in faults.iter().map(|it| (0, it)).chain(faults.iter().map(|it| (1, it))) {
            if rank.index == faulty {
                stand_in.fail_nth(function, *nth, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
            }
            let result = if rank.leads() { options.send(&buffer) } else { options.recv(&mut buffer) };
            assert!(rank.index < faulty || result.is_err(), "{function} {nth} at rank {faulty}");
            rank.meet();
        }
        case.transfer(&pair, &block);
    });
    case.check(&pair, &block);
}
