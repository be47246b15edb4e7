//! The halo exchange of a grid, against a plain loop over its points.

use std::time::Duration;

use cudarc::driver::CudaContext;
use fastrand::Rng;
use gdr_transport::{Endpoint, ErrorKind, Halo, RawBuffer, World};
use gpu_kit::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use gpu_kit::{Graph, StandIn, pattern};

use crate::harness::{RIG, Rank, Scenario, process};
use crate::kit::*;

const ELEMENT: usize = size_of::<f64>();

pub fn scenarios() -> Vec<Scenario> {
    let under_mps = |scenario: Scenario| scenario.labelled("mps").stand_in().env("CUDA_STAND_IN_MPS", "on");
    vec![
        Scenario::new(any_grid_gets_its_neighbours_faces).labelled("one_rank").gpu().ranks(1),
        Scenario::new(any_grid_gets_its_neighbours_faces).labelled("three_ranks").gpu().ranks(3).on_one_host(),
        under_mps(Scenario::new(any_grid_gets_its_neighbours_faces)),
        Scenario::new(an_exchange_is_two_launches).gpu(),
        under_mps(Scenario::new(an_exchange_is_two_launches)),
        Scenario::new(a_rank_may_be_a_whole_exchange_ahead).gpu().ranks(1),
        Scenario::new(a_slice_is_ordered_with_cudarcs_calls).gpu().ranks(1),
        Scenario::new(a_bad_grid_is_refused).gpu(),
        Scenario::new(ranks_that_disagree_on_their_grid_are_told),
        Scenario::new(neighbours_may_differ_across_their_faces).gpu(),
        Scenario::new(a_refused_launch_fails_both_sides).stand_in(),
        under_mps(Scenario::new(a_refused_launch_fails_both_sides)),
        Scenario::new(a_death_at_any_point_fails_the_exchange).gpu().victims(2),
    ]
}

/// A rank's part of the whole.
#[derive(Debug)]
struct Grid {
    shape: Vec<usize>,
    widths: Vec<usize>,
}

impl Grid {
    fn cube(inner: usize) -> Self {
        Self { shape: vec![inner + 2; 3], widths: vec![1; 3] }
    }

    fn len(&self) -> usize {
        ELEMENT * self.shape.iter().product::<usize>()
    }

    fn open(&self, block: &Block, neighbours: &[[Option<Endpoint>; 2]]) -> gdr_transport::Result<Halo<RawBuffer>> {
        Halo::open::<f64>(block.whole(), &self.shape, &self.widths, neighbours)
    }

    /// What a grid with the pattern of `seed` holds after an exchange. `beyond` gives the seed at an axis's upper end, or
    /// else its lower, if that has a neighbour.
    fn expected(&self, seed: u64, beyond: impl Fn(usize, bool) -> Option<u64>) -> Vec<u8> {
        let (mut bytes, axes) = (pattern::bytes(seed, self.len()), 0..self.shape.len());
        let stride = |axis: usize| ELEMENT * self.shape[axis + 1..].iter().product::<usize>();
        let halo_at = |offset: usize, axis: usize| {
            let (at, width) = (offset / stride(axis) % self.shape[axis], self.widths[axis]);
            (at < width || at >= self.shape[axis] - width).then_some((axis, at >= width))
        };
        for face @ (axis, is_upper) in axes.clone().flat_map(|axis| [(axis, false), (axis, true)]) {
            let Some(theirs) = beyond(axis, is_upper).map(|seed| pattern::bytes(seed, self.len())) else { continue };
            let shift = (self.shape[axis] - 2 * self.widths[axis]) * stride(axis);
            for offset in (0..self.len()).step_by(ELEMENT) {
                if axes.clone().filter_map(|axis| halo_at(offset, axis)).eq([face]) {
                    let source = if is_upper { offset - shift } else { offset + shift };
                    bytes[offset..][..ELEMENT].copy_from_slice(&theirs[source..][..ELEMENT]);
                }
            }
        }
        bytes
    }
}

/// One peer beyond all six faces.
fn all_around(peer: &Endpoint) -> Vec<[Option<Endpoint>; 2]> {
    vec![[Some(peer.clone()), Some(peer.clone())]; 3]
}

fn join(rank: &Rank) -> World {
    let all_gather = |ours: &[u8], all: &mut [u8]| {
        all.copy_from_slice(&rank.gather(ours.to_vec()).concat());
        Ok(())
    };
    World::with_all_gather(&context_with(&[]), rank.index, rank.count(), all_gather).unwrap()
}

fn ranks_that_disagree_on_their_grid_are_told(rank: &Rank) {
    let (world, leads) = (join(rank), rank.leads());
    for (ranks, periodic) in [([2, 1], [leads, true]), (if leads { [2, 1] } else { [1, 2] }, [true; 2])] {
        assert_mentions(fails_with(ErrorKind::InvalidArgument, world.neighbours(ranks, periodic)), &["disagree"]);
    }
    assert!(world.neighbours([2], [true]).unwrap()[0].iter().all(Option::is_some));
    rank.meet();
}

/// Five axes have more faces than share a launch.
fn any_grid_gets_its_neighbours_faces(rank: &Rank) {
    let (world, stream, mut random) = (join(rank), rank.gpu().stream(), Rng::with_seed(RIG.seed));
    for round in 0..RIG.scaled(5, 1) {
        let (axes, widths, slack) =
            [(3, 1..3, 0..6), (2, 1..3, 0..6), (1, 1..3, 0..6), (4, 0..3, 1..6), (5, 1..2, 1..2)][round].clone();
        let widths: Vec<_> = (0..axes).map(|_| random.usize(widths.clone())).collect();
        let grid = Grid { shape: widths.iter().map(|width| 3 * width + random.usize(slack.clone())).collect(), widths };
        let (divided, periodic) =
            (random.usize(..axes), (0..axes).map(|_| matches!(axes, 3 | 5) || random.bool()).collect::<Vec<_>>());
        let ranks: Vec<_> = (0..axes).map(|axis| if axis == divided { rank.count() } else { 1 }).collect();
        let block = Block::new(rank, world.context(), Mem::Device, grid.len());
        let halo = grid.open(&block, &world.neighbours(&ranks, &periodic).unwrap()).unwrap();
        let graph = Graph::capture(&stream, || halo.start(on(&stream)).unwrap()).unwrap();
        for step in 0..3 {
            let seed = |of_rank: usize| (10 * step + of_rank) as u64;
            block.fill(seed(rank.index), 0..block.len());
            match step {
                0 => halo.exchange(on(&stream)).unwrap(),
                1 => halo.start(on(&stream)).map(|()| stream.synchronize()).unwrap(),
                _ => (graph.launch(&stream, 1), stream.synchronize()).0,
            }
            let beyond = |axis: usize, is_upper: bool| {
                let (at, count) = (if axis == divided { rank.index } else { 0 }, ranks[axis]);
                let (is_at_end, next) = if is_upper { (at + 1 == count, at + 1) } else { (at == 0, at + count - 1) };
                (periodic[axis] || !is_at_end).then(|| seed(if axis == divided { next % count } else { rank.index }))
            };
            assert!(
                block.read() == grid.expected(seed(rank.index), beyond),
                "{grid:?} on {ranks:?}, {periodic:?}, step {step}"
            );
        }
        halo.check().unwrap();
        rank.barrier();
    }
}

/// The rows of the second grid are contiguous.
fn an_exchange_is_two_launches(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let launches = || StandIn::get().map(|it| it.calls("cuLaunchKernel"));
    for grid in [Grid::cube(RIG.scaled(40, 10)), Grid { shape: vec![5, 900], widths: vec![1, 2] }] {
        let (block, axes) = (pair.alloc(Mem::Pool, grid.len()), grid.shape.len());
        let halo = grid.open(&block, &all_around(&pair.peer)[..axes]).unwrap();
        block.fill(rank.index as u64, 0..block.len());
        let before = launches();
        (0..5).for_each(|_| halo.start(on(&stream)).unwrap());
        halo.exchange(on(&stream)).unwrap();
        assert_eq!(launches(), before.map(|before| before + 2 * 6));
        assert!(block.read() == grid.expected(rank.index as u64, |_, _| Some(1 - rank.index as u64)));
        let faces = halo.faces().unwrap();
        assert!(faces.len() == 2 * axes && faces.iter().all(|face| face.peer() == pair.peer.id()));
        rank.meet();
    }
}

/// Under MPS, the first block of a send that has to wait for long is left to copy it alone.
fn a_rank_may_be_a_whole_exchange_ahead(rank: &Rank) {
    let (world, [ahead, behind]) = (join(rank), [(); 2].map(|()| rank.gpu().stream()));
    let (itself, face) = (world.endpoint(0).unwrap(), Picked::subarray(8, &[5000, 2], &[0, 1], &[5000, 1]));
    let blocks = [(); 4].map(|()| Block::new(rank, world.context(), Mem::Device, face.end()));
    let open = |at: usize| match (face.on(&itself).tag(at as u64 / 2), blocks[at].whole()) {
        (options, buffer) if at.is_multiple_of(2) => options.send_channel(buffer),
        (options, buffer) => options.recv_channel(buffer),
    };
    let [late_out, late_in, own_out, own_in] = [0, 1, 2, 3].map(open);
    [&late_out, &late_in, &own_out, &own_in].iter().for_each(|channel| _ = channel.matched().unwrap());
    let start = || gdr_transport::Channel::start_all([&late_out, &own_out, &own_in], on(&ahead)).unwrap();
    blocks[1].clear(0..face.end());
    behind.delay(Duration::ZERO);
    start();
    ahead.synchronize();
    blocks[0].fill(2, 0..face.end());
    behind.delay(Duration::from_millis(20));
    (0..2).for_each(|_| late_in.start(on(&behind)).unwrap());
    start();
    [ahead, behind].iter().for_each(|stream| stream.synchronize());
    face.check(&blocks[1], 0, &face.message(2));
    assert_eq!([late_out, late_in, own_in].map(|channel| channel.check().unwrap()), [2; 3]);
}

fn a_slice_is_ordered_with_cudarcs_calls(rank: &Rank) {
    let (world, gpu, grid) = (join(rank), CudaContext::new(0).unwrap(), Grid::cube(6));
    let (own, busy) = (gpu.new_stream().unwrap(), rank.gpu().stream());
    let (slice, neighbours) =
        (own.alloc_zeros::<u8>(grid.len()).unwrap(), world.neighbours([1; 3], [true; 3]).unwrap());
    let mut halo = Halo::open::<f64>(slice, &grid.shape, &grid.widths, &neighbours).unwrap();
    own.memcpy_htod(&pattern::bytes(1, grid.len()), &mut halo.grid_mut()).unwrap();
    busy.delay(Duration::from_millis(50));
    halo.start(on(&busy)).unwrap();
    assert!(own.clone_dtoh(halo.grid()).unwrap() == grid.expected(1, |_, _| Some(1)));
}

fn a_bad_grid_is_refused(rank: &Rank) {
    let (pair, grid, stream) = (Pair::new(rank), Grid::cube(4), rank.gpu().stream());
    let [host, device] = [Mem::Pageable, Mem::Device].map(|mem| pair.alloc(mem, grid.len()));
    let (around, stranger) = (all_around(&pair.peer), join(rank));
    let mixed = [around[0].clone(), around[1].clone(), [None, stranger.endpoint(0).ok()]];
    let unequal = Grid { shape: vec![6, 6, 6], widths: vec![1, 1, 1 + rank.index] };
    let turned = Grid { shape: vec![6, 4 + 2 * rank.index, 6 - 2 * rank.index], widths: vec![1, 0, 0] };
    let refusals = [
        (Halo::open::<f64>(device.whole(), [4; 3], [1; 3], &around), "the shape includes the halo"),
        (Halo::open::<f32>(device.whole(), [6; 3], [1; 3], &around), "elements of 4 bytes"),
        (Halo::open::<f64>(device.whole(), [6; 3], [1, 3, 1], &around), "axis 1 has 6 layers"),
        (grid.open(&device, &around[..2]), "3, 3 and 2 axes"),
        (grid.open(&device, &mixed), "different contexts"),
        (grid.open(&host, &around), "host memory"),
        (unequal.open(&device, &around), "lower end of axis 0"),
        (turned.open(&pair.alloc(Mem::Device, turned.len()), &around), "another shape"),
    ];
    for (result, cause) in refusals {
        assert_mentions(fails_with(ErrorKind::InvalidArgument, result), &[cause]);
    }
    assert_mentions(fails_with(ErrorKind::InvalidArgument, stranger.neighbours([2, 2], [true; 2])), &["[2, 2]"]);
    fails_with(ErrorKind::InvalidArgument, stranger.neighbours([2], [true; 2]));
    let halo = grid.open(&device, &around).unwrap();
    Graph::capture(&stream, || _ = fails_with(ErrorKind::InvalidArgument, halo.exchange(on(&stream)))).unwrap();
    halo.exchange(on(&stream)).unwrap();
    rank.meet();
}

/// Rank 0 has three rows between its halos, and rank 1 has five.
fn neighbours_may_differ_across_their_faces(rank: &Rank) {
    const ROW: usize = 4 * ELEMENT;
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let grid_of = |index: usize| Grid { shape: vec![7 + 2 * index, 4], widths: vec![2, 0] };
    let (grid, other) = (grid_of(rank.index), 1 - rank.index);
    let block = pair.alloc(Mem::Device, grid.len());
    block.fill(rank.index as u64, 0..block.len());
    let halo = grid.open(&block, &all_around(&pair.peer)[..2]).unwrap();
    halo.exchange(on(&stream)).unwrap();
    let [ours, theirs] = [rank.index, other].map(|index| pattern::bytes(index as u64, grid_of(index).len()));
    let [ours, theirs] = [&ours, &theirs].map(|grid| &grid[2 * ROW..grid.len() - 2 * ROW]);
    assert!(block.read() == [&theirs[theirs.len() - 2 * ROW..], ours, &theirs[..2 * ROW]].concat());
    rank.meet();
}

/// The driver refuses rank 0 the launch of its sends, and then that of its receives, which the first is waiting for.
fn a_refused_launch_fails_both_sides(rank: &Rank) {
    let (pair, grid, stream) = (Pair::new(rank), Grid::cube(4), rank.gpu().stream());
    for nth in [1, 2] {
        let block = pair.alloc(Mem::Device, grid.len());
        let halo = grid.open(&block, &all_around(&pair.peer)).unwrap();
        halo.exchange(on(&stream)).unwrap();
        rank.meet();
        if rank.leads() {
            StandIn::get().unwrap().fail_nth("cuLaunchKernel", nth, CUDA_ERROR_OUT_OF_MEMORY);
            fails_with(ErrorKind::Cuda, halo.start(on(&stream)));
            stream.synchronize();
            fails_with(ErrorKind::Cuda, halo.check());
        } else {
            // The faces of the second round may have left before the refusal.
            fails_with(ErrorKind::Closed, halo.exchange(on(&stream)).and_then(|()| halo.exchange(on(&stream))));
        }
        rank.meet();
    }
    pair.assert_alive();
}

/// Rank 0 survives. The first victim dies while the exchange opens, and the second at some point of its steps.
fn a_death_at_any_point_fails_the_exchange(rank: &Rank) {
    let (grid, mut random) = (Grid::cube(10), Rng::with_seed(RIG.seed));
    for victim in 2..rank.count() {
        let delay = RIG.allow(Duration::from_micros(random.u64(10..20_000)));
        if ![0, victim].contains(&rank.index) {
            continue;
        }
        let (context, stream) = (context_with(&[]), rank.gpu().stream());
        let block = Block::new(rank, &context, Mem::Device, grid.len());
        block.fill(rank.index as u64, 0..block.len());
        let peer = connect_with(rank, victim - rank.index, &context);
        let die_if = |is_due| (rank.index == victim && is_due).then(|| process::die_at(process::now() + delay));
        die_if(victim == 2);
        let outcome = grid.open(&block, &all_around(&peer)).and_then(|halo| -> gdr_transport::Result<()> {
            // Across a network, only the second tells the victim that its first faces have arrived.
            halo.exchange(on(&stream))?;
            halo.exchange(on(&stream))?;
            die_if(victim == 3);
            loop {
                halo.exchange(on(&stream))?;
            }
        });
        assert!(rank.leads(), "the victim has seen {outcome:?}");
        let cause = if victim == 2 { "axis" } else { "a halo's face on axis" };
        assert_mentions(fails_with(ErrorKind::PeerLost, outcome), &[cause]);
        let found = block.read();
        assert!(victim == 2 || found == grid.expected(0, |_, _| Some(3)), "a face was left half done");
    }
}
