//! Channels whose ends have layouts.

use fastrand::Rng;
use gdr_transport::{Channel, ErrorKind, RawBuffer};
use gpu_kit::{Graph, StandIn, pattern};

use super::Case;
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(any_layouts_match_on_a_stream_and_in_a_graph).gpu(),
        Scenario::new(six_faces_of_a_grid_share_their_launches).stand_in(),
        Scenario::new(six_faces_of_a_grid_share_their_launches)
            .labelled("mps")
            .stand_in()
            .env("CUDA_STAND_IN_MPS", "on"),
        Scenario::new(a_released_step_leaves_its_buffer_alone).gpu(),
        Scenario::new(unequal_layouts_and_enqueued_calls_are_refused).gpu(),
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

fn six_faces_of_a_grid_share_their_launches(rank: &Rank) {
    let (pair, stream, n) = (Pair::new(rank), rank.gpu().stream(), 12);
    let layer = |face: usize, [lower, upper]: [usize; 2]| {
        let (mut start, mut size) = ([1; 3], [n - 2; 3]);
        (start[face / 2], size[face / 2]) = ([lower, upper][face % 2], 1);
        Picked::subarray(8, &[n; 3], &start, &size)
    };
    let (edge, halo) = (|face| layer(face, [1, n - 2]), |face| layer(face, [n - 1, 0]));
    let grid = pair.alloc(Mem::Device, 8 * n * n * n);
    grid.fill(rank.index as u64, 0..grid.len());
    let open = |face: usize| {
        let receiving = halo(face).on(&pair.peer).tag(face as u64).recv_channel(grid.whole());
        [receiving, edge(face).on(&pair.peer).tag(face as u64).send_channel(grid.whole())]
    };
    let channels: Vec<_> = (0..6).flat_map(open).collect();
    channels.iter().for_each(|channel| _ = channel.matched().unwrap());

    let launches = || StandIn::get().unwrap().calls("cuLaunchKernel");
    let before = launches();
    Channel::start_all(&channels, on(&stream)).unwrap();
    assert_eq!(launches() - before, 6);
    stream.synchronize();
    let all = |layer: &dyn Fn(usize) -> Picked| Picked {
        offsets: (0..6).flat_map(|face| layer(face).offsets).collect(),
        ..Picked::whole(0)
    };
    let before = pattern::bytes(rank.index as u64, grid.len());
    all(&halo).check_over(before, &grid, 0, &all(&edge).message(1 - rank.index as u64));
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

fn unequal_layouts_and_enqueued_calls_are_refused(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let case = Case { target: Case::face_to_blocks(9).target, ..Case::face_to_blocks(8) };
    let block = case.block(&pair, Way::PULL);
    assert_mentions(fails_with(ErrorKind::InvalidArgument, open(&pair, &case, &block).matched()), &["512", "648"]);

    let (options, buffer) = (case.ours(&pair).on(&pair.peer), case.buffer(&pair, &block));
    for enqueued in [options.enqueue_send(on(&stream), buffer), options.enqueue_recv(on(&stream), buffer)] {
        assert_mentions(
            fails_with(ErrorKind::InvalidArgument, finish(enqueued.into_request())),
            &["layout", "channel"],
        );
    }
}
