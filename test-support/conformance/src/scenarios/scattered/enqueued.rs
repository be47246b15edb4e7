//! Layouts in the one-shot calls of a stream.

use std::time::Duration;

use fastrand::Rng;
use gdr_transport::{Enqueued, ErrorKind, Path, RawBuffer};
use gpu_kit::Stream;

use super::Case;
use super::random::random_case;
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(any_layouts_match).gpu(),
        Scenario::new(any_layouts_match).labelled("mps").stand_in().env("CUDA_STAND_IN_MPS", "on"),
        Scenario::new(steps_keep_the_order_of_their_stream).gpu(),
        Scenario::new(a_cancelled_receive_leaves_its_buffer_alone).gpu(),
        Scenario::new(a_long_message_stays_on_the_gpu).gpu().shm_only(),
    ]
}

fn enqueue(pair: &Pair, case: &Case, block: &Block, stream: &Stream) -> Enqueued<RawBuffer> {
    let (options, buffer) = (case.ours(pair).on(&pair.peer), case.buffer(pair, block));
    if pair.rank.leads() { options.enqueue_send(on(stream), buffer) } else { options.enqueue_recv(on(stream), buffer) }
}

/// Some messages are shorter than their receives, by a part of a piece, and some are longer.
fn any_layouts_match(rank: &Rank) {
    let (pair, stream, mut random) = (Pair::new(rank), rank.gpu().stream(), Rng::with_seed(RIG.seed));
    let short = Case { source: Picked::whole(1001), ..Case::face_to_blocks(16) };
    let cases = [short].into_iter().chain((0..RIG.scaled(16, 4)).map(|_| random_case(&mut random, 150 * KIB)));
    for case in cases {
        let block = case.block(&pair, Way::PULL);
        let result = enqueue(&pair, &case, &block, &stream).wait().0;
        rank.case(format_args!("{} to {}", case.source.description, case.target.description), || {
            if !rank.leads() && case.target.len() < case.source.len() {
                fails_with(ErrorKind::Truncated, result);
            } else {
                assert_eq!(result.unwrap().len(), case.source.len());
            }
            case.check(&pair, &block);
        });
    }
}

fn steps_keep_the_order_of_their_stream(rank: &Rank) {
    let (pair, case, stream) = (Pair::new(rank), Case::face_to_blocks(40), rank.gpu().stream());
    let [block, copy] = [(); 2].map(|()| case.block(&pair, Way::PULL));
    // A kernel's first launch would wait for the stream.
    stream.copy_after(Duration::ZERO, block.buffer(), copy.buffer());
    stream.fill_after(Duration::from_millis(if rank.leads() { 30 } else { 10 }), block.buffer(), .., rank.index as u8);
    let request = enqueue(&pair, &case, &block, &stream);
    stream.copy_after(Duration::ZERO, block.buffer(), copy.buffer());
    stream.fill_after(Duration::ZERO, block.buffer(), .., 7);
    request.wait().0.unwrap();
    stream.synchronize();
    if !rank.leads() {
        case.target.check_over(vec![1; copy.len()], &copy, MARGIN, &vec![0; case.source.len()]);
    }
    assert_eq!(pair.context().counters().with_layout().messages(), 1);
}

fn a_cancelled_receive_leaves_its_buffer_alone(rank: &Rank) {
    let (pair, case, stream) = (Pair::new(rank), Case::face_to_blocks(40), rank.gpu().stream());
    let block = case.block(&pair, Way::PULL);
    if !rank.leads() {
        let request = enqueue(&pair, &case, &block, &stream);
        request.cancel();
        fails_with(ErrorKind::Cancelled, request.wait().0);
        stream.synchronize();
        block.check_untouched(0..block.len());
    }
    rank.meet();
    enqueue(&pair, &case, &block, &stream).wait().0.unwrap();
    case.check(&pair, &block);
}

fn a_long_message_stays_on_the_gpu(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let source = Picked::subarray(1024, &[1024, 2], &[0, 1], &[1024, 1]);
    let mut case = Case { source, target: Picked::shuffled_blocks(&mut Rng::with_seed(2), 4096, 256), seed: 0 };
    let block = case.block(&pair, Way::PULL);
    // The first message is staged, and so is one whose receiver is slow to begin.
    let stays_on_gpu = |seed| {
        case.seed = seed;
        case.prepare(&pair, &block, MARGIN);
        let receive = (!rank.leads()).then(|| enqueue(&pair, &case, &block, &stream));
        rank.meet();
        let transfer = receive.unwrap_or_else(|| enqueue(&pair, &case, &block, &stream)).wait().0.unwrap();
        case.check(&pair, &block);
        rank.gather(transfer.path() == Path::CudaIpc) == [true; 2]
    };
    // Under a tool that slows kernels down, it always is.
    assert!((0..50).any(stays_on_gpu) || RIG.allow(MOMENT) > MOMENT);
}
