//! Diffusion on a periodic 3-D grid: `gdrt run -n 4 target/debug/examples/stencil [SIDE [STEPS]]`.
//!
//! Each rank has a box of SIDE³ values on its GPU, and exchanges its six faces by a `Halo` at every step. It runs STEPS
//! steps with blocking exchanges, as many on a stream, and as many in a graph. An all-reduce gives the residual, which
//! is the greatest change in the last step. Then each rank works out the whole grid alone on its CPU, and its box and the
//! residual must agree to the bit.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;
use std::{array, env};

use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg, sys};
use gdr_transport::{Context, Halo, Op, World};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;
type Point = [usize; 3];

fn main() -> Result {
    let number = |at, default| env::args().nth(at).map_or(Ok(default), |text| text.parse::<usize>());
    let (side, steps) = (number(1, 64)?, number(2, 20)?);
    if !(1..=512).contains(&side) || !(2..=10_000).contains(&steps) || steps % 2 == 1 {
        return Err("SIDE must be from 1 to 512, and STEPS even and from 2 to 10000".into());
    }
    let world = World::join(&Context::new()?)?;
    let ranks = arrange(world.size());
    let place = points(ranks).nth(world.rank()).ok_or("the rank has no place")?;
    let whole = ranks.map(|count| count * side);
    // Where each value of the box and its halo lies in the whole grid.
    let in_whole = |at: Point| index(whole, array::from_fn(|axis| place[axis] * side + at[axis] + whole[axis] - 1));
    let initial: Vec<f64> = (0..whole.iter().product()).map(initial_value).collect();
    let values: Vec<f64> = points([side + 2; 3]).map(|at| initial[in_whole(at)]).collect();
    let mut grid = Grid::new(&world, ranks, side, &values)?;
    run(&world, &mut grid, steps)?;

    let (before, found) =
        (grid.stream.clone_dtoh(grid.arrays[0].grid())?, grid.stream.clone_dtoh(grid.arrays[1].grid())?);
    grid.stream.synchronize()?;
    let own = points([side; 3]).map(|at| index([side + 2; 3], at.map(|it| it + 1)));
    let mut residual = greatest_change(&before, &found, own);
    world.all_reduce(&mut residual, Op::Max)?;

    let expected_before = (1..3 * steps).fold(initial, |values, _| step_alone(whole, &values));
    let expected = step_alone(whole, &expected_before);
    if residual != greatest_change(&expected_before, &expected, 0..expected.len()) {
        return Err(format!("the residual {residual:e} of rank {} is wrong", world.rank()).into());
    }
    if let Some((at, _)) = points([side + 2; 3]).zip(found).find(|(at, value)| {
        let is_edge_or_corner = at.iter().filter(|it| !(1..=side).contains(*it)).count() > 1;
        !is_edge_or_corner && *value != expected[in_whole(*at)]
    }) {
        return Err(format!("the value at {at:?} of rank {} is wrong", world.rank()).into());
    }
    world.barrier()?;
    if world.rank() == 0 {
        println!("the residual of {residual:.3e} and all {} values match the one-rank run", expected.len());
    }
    Ok(())
}

fn run(world: &World, grid: &mut Grid, steps: usize) -> Result {
    let stream = Arc::clone(&grid.stream);
    let time = |mode: &str, grid: &mut Grid, lap: &dyn Fn(&mut Grid) -> Result| -> Result {
        world.barrier()?;
        let start = Instant::now();
        lap(grid)?;
        stream.synchronize()?;
        // A dead peer releases the stream too, so only this tells that every face came.
        grid.arrays.iter().try_for_each(Halo::check)?;
        let micros = start.elapsed().as_secs_f64() * 1e6 / steps as f64;
        if world.rank() == 0 {
            let face = grid.arrays[0].faces()?.pop().ok_or("the grid has no faces")?;
            println!("{} ranks, {mode}: {micros:.2} us a step; halo: {face}", world.size());
        }
        Ok(())
    };
    time("plain", grid, &|grid| (0..steps).try_for_each(|step| Ok(grid.compute(step)?.exchange(&stream)?)))?;

    let enqueue =
        |grid: &mut Grid| (0..steps).try_for_each(|step| -> Result { Ok(grid.compute(step)?.start(&stream)?) });
    time("stream", grid, &enqueue)?;

    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let (enqueued, graph) = (enqueue(grid), stream.end_capture(sys::CUgraphInstantiate_flags(0)));
    enqueued?;
    let graph = graph?.ok_or("the capture gave no graph")?;
    time("graph", grid, &|_| Ok(graph.launch()?))
}

/// A rank's box with its halo, and the kernel that advances it.
struct Grid {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    side: u64,
    /// Even steps write the first from the second, and odd steps the reverse.
    arrays: [Halo<CudaSlice<f64>>; 2],
}

impl Grid {
    fn new(world: &World, ranks: Point, side: usize, values: &[f64]) -> Result<Self> {
        // SAFETY: loading the driver has no preconditions. cudarc would panic without it.
        let count = unsafe { sys::is_culib_present() }.then(|| CudaContext::device_count().ok()).flatten();
        let gpu =
            CudaContext::new(world.local_rank() % count.filter(|it| *it > 0).ok_or("stencil needs a GPU")? as usize)?;
        // SAFETY: the program has one stream, which orders all its work.
        unsafe { gpu.disable_event_tracking() };
        let kernel = gpu.load_module(include_str!("../kernels/stencil.ptx").into())?.load_function("stencil_step")?;
        let stream = gpu.new_stream()?;
        let neighbours = world.neighbours(ranks, [true; 3])?;
        let upload =
            || -> Result<_> { Ok(Halo::open::<f64>(stream.clone_htod(values)?, [side + 2; 3], [1; 3], &neighbours)?) };
        Ok(Self { arrays: [upload()?, upload()?], stream, kernel, side: side as u64 })
    }

    /// Enqueues the kernel of one step, and returns the array that it writes.
    fn compute(&mut self, step: usize) -> Result<&Halo<CudaSlice<f64>>> {
        let [next, current] = self.arrays.get_disjoint_mut([step % 2, 1 - step % 2])?;
        let (mut next, current, side) = (next.grid_mut(), current.grid(), self.side);
        let config = LaunchConfig::for_num_elems(side.pow(3) as u32);
        let mut launch = self.stream.launch_builder(&self.kernel);
        // SAFETY: the arguments are the kernel's, and both arrays have `side + 2` values in each dimension.
        unsafe { launch.arg(&mut next).arg(current).arg(&side).arg(&side).arg(&side).launch(config) }?;
        Ok(&self.arrays[step % 2])
    }
}

fn greatest_change(before: &[f64], after: &[f64], places: impl Iterator<Item = usize>) -> f64 {
    places.map(|at| (after[at] - before[at]).abs()).fold(0.0, f64::max)
}

/// How many ranks lie along each axis. The last axis, whose faces are the least contiguous, is divided first.
fn arrange(mut count: usize) -> Point {
    let mut ranks = [1; 3];
    for axis in (0..3).rev().cycle() {
        let Some(factor) = (2..=count).find(|factor| count.is_multiple_of(*factor)) else { break };
        (ranks[axis], count) = (ranks[axis] * factor, count / factor);
    }
    ranks
}

/// All points of an array, in row-major order.
fn points([nx, ny, nz]: Point) -> impl Iterator<Item = Point> {
    (0..nx * ny * nz).map(move |at| [at / nz / ny, at / nz % ny, at % nz])
}

/// The place of a point in a periodic array.
fn index(shape: Point, at: Point) -> usize {
    (0..3).fold(0, |index, axis| index * shape[axis] + at[axis] % shape[axis])
}

/// Rough everywhere, so that a halo which is late or lost changes the answer.
fn initial_value(at: usize) -> f64 {
    ((at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f64 / f64::from(1 << 24)
}

/// One step of the whole grid, with the kernel's sums in the kernel's order.
fn step_alone(shape: Point, values: &[f64]) -> Vec<f64> {
    let next = |at: Point| {
        let neighbours = (0..3).flat_map(|axis| [(axis, shape[axis] - 1), (axis, 1)]).map(|(axis, step)| {
            let mut neighbour = at;
            neighbour[axis] += step;
            values[index(shape, neighbour)]
        });
        neighbours.fold(2.0 * values[index(shape, at)], |sum, value| sum + value) / 8.0
    };
    points(shape).map(next).collect()
}
