//! Channels whose ends have layouts.

use fastrand::Rng;
use gdr_transport::{Channel, ErrorKind, RawBuffer};
use gpu_kit::Graph;

use super::Case;
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(any_layouts_match_on_a_stream_and_in_a_graph).gpu(),
        Scenario::new(any_layouts_match_on_a_stream_and_in_a_graph)
            .labelled("mps")
            .stand_in()
            .env("CUDA_STAND_IN_MPS", "on"),
        Scenario::new(many_channels_start_together).gpu(),
        Scenario::new(a_released_step_leaves_its_buffer_alone).gpu(),
        Scenario::new(unequal_layouts_are_refused).gpu(),
    ]
}

fn open(pair: &Pair, case: &Case, block: &Block) -> Channel<RawBuffer> {
    let (options, buffer) = (case.ours(pair).on(&pair.peer), case.buffer(pair, block));
    if pair.rank.leads() { options.send_channel(buffer) } else { options.recv_channel(buffer) }
}

fn any_layouts_match_on_a_stream_and_in_a_graph(rank: &Rank) {
    let (stream, mut random) = (rank.gpu().stream(), Rng::with_seed(RIG.seed));
    for pair in [&[], STAGED_ONLY].map(|settings| Pair::with(rank, settings)) {
        for round in 0..RIG.scaled(8, 2) {
            let (len, unit) = (random.usize(1..200 * KIB), 1 << random.usize(..5));
            let one = Picked::random(&mut random, len, unit);
            let other = Picked::shuffled_blocks(&mut random, unit, one.len() / unit);
            let other = if other.len() == one.len() && random.bool() { other } else { Picked::whole(one.len()) };
            let case = Case { source: one, target: other, seed: 0 };
            let mut case = if round % 2 == 0 { case } else { case.reversed() };
            let block = case.block(&pair, Way::PULL);
            let (before, channel) = (pair.context().counters().with_layout().bytes(), open(&pair, &case, &block));
            channel.matched().unwrap();
            let graph = Graph::capture(&stream, || channel.start(on(&stream)).unwrap()).unwrap();
            for step in 0..3 {
                case.seed = random.u64(..);
                case.prepare(&pair, &block, MARGIN);
                if step == 0 {
                    channel.start(on(&stream)).unwrap()
                } else {
                    graph.launch(&stream, 1)
                }
                stream.synchronize();
                rank.case(format_args!("{} to {}", case.source.description, case.target.description), || {
                    case.check(&pair, &block)
                });
            }
            assert_eq!(channel.check().unwrap(), 3);
            let (counted, ours) = (pair.context().counters().with_layout().bytes() - before, case.ours(&pair));
            assert_eq!(counted as usize, if ours.is_scattered() { 3 * ours.len() } else { 0 });
            rank.meet();
        }
    }
}

/// They are more than share a launch, and one in five has no layout.
fn many_channels_start_together(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let case = |at: usize| match Case::face_to_blocks(20 + at) {
        case if at % 5 == 4 => Case { target: Picked::whole(case.source.len()), ..case },
        case => case,
    };
    let cases: Vec<_> = (0..11).map(case).collect();
    let blocks: Vec<_> = cases.iter().map(|case| case.block(&pair, Way::PULL)).collect();
    let open = |(case, block)| Some(open(&pair, case, block)).filter(|it| it.matched().is_ok()).unwrap();
    let channels: Vec<_> = cases.iter().zip(&blocks).map(open).collect();
    (0..3).for_each(|_| Channel::start_all(&channels, on(&stream)).unwrap());
    stream.synchronize();
    cases.iter().zip(&blocks).for_each(|(case, block)| case.check(&pair, block));
    assert!(channels.iter().all(|channel| channel.check().unwrap() == 3));
    rank.meet();
}

fn a_released_step_leaves_its_buffer_alone(rank: &Rank) {
    let (pair, case, stream) = (Pair::new(rank), Case::face_to_blocks(40), rank.gpu().stream());
    let block = case.block(&pair, Way::PULL);
    let channel = open(&pair, &case, &block);
    channel.matched().unwrap();
    if rank.leads() {
        rank.meet();
        return drop(channel);
    }
    channel.start(on(&stream)).unwrap();
    rank.meet();
    stream.synchronize();
    fails_with(ErrorKind::Closed, channel.check());
    block.check_untouched(0..block.len());
}

fn unequal_layouts_are_refused(rank: &Rank) {
    let pair = Pair::new(rank);
    let case = Case { target: Case::face_to_blocks(9).target, ..Case::face_to_blocks(8) };
    let block = case.block(&pair, Way::PULL);
    assert_mentions(fails_with(ErrorKind::InvalidArgument, open(&pair, &case, &block).matched()), &["512", "648"]);
}
