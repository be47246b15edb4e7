//! Diffusion on a periodic 3-D grid: `gdrt run -n 4 target/debug/examples/stencil [SIDE [STEPS]]`.
//!
//! Each rank has a box of SIDE³ values on its GPU, and exchanges its six faces by layouts at every step. It runs STEPS
//! steps by ordinary calls, as many by channels on a stream, and as many in a graph. Then each rank works out the whole
//! grid alone on its CPU, and its box must agree to the bit.

mod halo;

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;
use std::{array, env};

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, sys};
use gdr_transport::{Channel, Context, Memory, SharedSlice, Transfer, World};
use halo::Face;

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
    let mut grid = Grid::new(&world, side, &points([side + 2; 3]).map(|at| initial[in_whole(at)]).collect::<Vec<_>>())?;

    let mut faces = Vec::new();
    for (axis, upper) in (0..3).flat_map(|axis| [(axis, false), (axis, true)]) {
        let mut beyond = place;
        beyond[axis] += if upper { 1 } else { ranks[axis] - 1 };
        let peer = world.endpoint(index(ranks, beyond))?;
        peer.warm_up(Memory::Device(grid.stream.context().ordinal()))?;
        faces.push(Face::new(peer, [side; 3], axis, upper)?);
    }
    run(&world, &mut grid, &faces, steps)?;

    let expected = (0..3 * steps).fold(initial, |values, _| step_alone(whole, &values));
    let found = grid.stream.clone_dtoh(&grid.arrays[1].view())?;
    grid.stream.synchronize()?;
    if let Some((at, _)) = points([side + 2; 3]).zip(found).find(|(at, value)| {
        let is_edge_or_corner = at.iter().filter(|it| !(1..=side).contains(*it)).count() > 1;
        !is_edge_or_corner && *value != expected[in_whole(*at)]
    }) {
        return Err(format!("the value at {at:?} of rank {} is wrong", world.rank()).into());
    }
    world.barrier()?;
    if world.rank() == 0 {
        println!("all {} values match the one-rank run", expected.len());
    }
    Ok(())
}

fn run(world: &World, grid: &mut Grid, faces: &[Face], steps: usize) -> Result {
    let stream = Arc::clone(&grid.stream);
    let time = |mode: &str, lap: &mut dyn FnMut() -> Result<Option<Transfer>>| -> Result {
        world.barrier()?;
        let start = Instant::now();
        let halo = lap()?.ok_or("no halo came")?;
        let micros = start.elapsed().as_secs_f64() * 1e6 / steps as f64;
        if world.rank() == 0 {
            println!("{} ranks, {mode}: {micros:.2} us a step; halo: {halo}", world.size());
        }
        Ok(())
    };
    time("plain", &mut || {
        (0..steps).try_fold(None, |_, step| {
            grid.compute(step)?;
            Ok(halo::exchange(faces, &grid.arrays[step % 2])?)
        })
    })?;

    // A channel has one buffer, so even and odd steps have their own.
    let channels = [halo::channels(faces, &grid.arrays[0])?, halo::channels(faces, &grid.arrays[1])?];
    let mut enqueue = || -> Result {
        for step in 0..steps {
            grid.compute(step)?;
            Channel::start_all(&channels[step % 2], &stream)?;
        }
        Ok(())
    };
    // A dead peer releases the stream too, so only the channels can tell that every halo came.
    let finish = || -> Result<Option<Transfer>> {
        stream.synchronize()?;
        channels.iter().flatten().try_for_each(|channel| channel.check().map(drop))?;
        Ok(channels[1].last().map(Channel::matched).transpose()?)
    };
    time("stream", &mut || enqueue().and_then(|()| finish()))?;

    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let (enqueued, graph) = (enqueue(), stream.end_capture(sys::CUgraphInstantiate_flags(0)));
    enqueued?;
    let graph = graph?.ok_or("the capture gave no graph")?;
    time("graph", &mut || graph.launch().map_err(Into::into).and_then(|()| finish()))
}

/// A rank's box with its halo, and the kernel that advances it.
struct Grid {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    side: u64,
    /// Even steps write the first from the second, and odd steps the reverse.
    arrays: [SharedSlice<f64>; 2],
}

impl Grid {
    fn new(world: &World, side: usize, values: &[f64]) -> Result<Self> {
        // SAFETY: loading the driver has no preconditions. cudarc would panic without it.
        let count = unsafe { sys::is_culib_present() }.then(|| CudaContext::device_count().ok()).flatten();
        let gpu =
            CudaContext::new(world.local_rank() % count.filter(|it| *it > 0).ok_or("stencil needs a GPU")? as usize)?;
        // SAFETY: the program has one stream, which orders all its work.
        unsafe { gpu.disable_event_tracking() };
        let kernel = gpu.load_module(include_str!("../kernels/stencil.ptx").into())?.load_function("stencil_step")?;
        let stream = gpu.new_stream()?;
        let upload = || -> Result<SharedSlice<f64>> {
            let mut array = world.context().alloc_zeros(&stream, values.len())?;
            stream.memcpy_htod(values, &mut array)?;
            stream.synchronize()?;
            Ok(SharedSlice::new(array))
        };
        Ok(Self { arrays: [upload()?, upload()?], stream, kernel, side: side as u64 })
    }

    /// Enqueues the kernel of one step.
    fn compute(&mut self, step: usize) -> Result {
        let [next, current] = self.arrays.get_disjoint_mut([step % 2, 1 - step % 2])?;
        let (mut next, current, side) = (next.view_mut(), current.view(), self.side);
        let config = LaunchConfig::for_num_elems(side.pow(3) as u32);
        let mut launch = self.stream.launch_builder(&self.kernel);
        // SAFETY: the arguments are the kernel's, and both arrays have `side + 2` values in each dimension.
        unsafe { launch.arg(&mut next).arg(&current).arg(&side).arg(&side).arg(&side).launch(config) }?;
        Ok(())
    }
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
