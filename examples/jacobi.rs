//! Solves Laplace's equation on the GPUs of a job: `gdrt run -n 4 target/debug/examples/jacobi [SIDE [STEPS]]`.
//!
//! Each rank has a strip of the grid's rows, and swaps edge rows with its neighbours at every step, from device memory
//! to device memory. At the end rank 0 solves the whole grid alone, and the answers must agree to the bit.

use std::env;
use std::error::Error;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg, sys};
use gdr_transport::{Context, Endpoint, Memory, Transfer, World};

const HALO: u64 = 1;
const ANSWER: u64 = 2;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let world = World::join(&Context::new()?)?;
    let (side, steps) = (argument(1, "SIDE", 1024)?, argument(2, "STEPS", 200)?);
    if !(world.size().max(3)..=32768).contains(&side) || steps == 0 {
        return Err("SIDE must be from 3 to 32768 and at least the number of ranks, and STEPS at least 1".into());
    }
    let gpu = Gpu::for_local_rank(world.local_rank())?;
    let rows_of = |rank: usize| rank * side / world.size()..(rank + 1) * side / world.size();
    let mut strip = Strip::new(&gpu, rows_of(world.rank()), side)?;

    let neighbour = |rank: Option<usize>| rank.filter(|rank| *rank < world.size()).map(|rank| world.endpoint(rank));
    let above = neighbour(world.rank().checked_sub(1)).transpose()?;
    let below = neighbour(Some(world.rank() + 1)).transpose()?;
    for peer in above.iter().chain(&below) {
        peer.warm_up(Memory::Device(gpu.stream.context().ordinal()))?;
    }

    world.barrier()?;
    let (start, mut halo) = (Instant::now(), None);
    for _ in 0..steps {
        strip.step(&gpu)?;
        halo = strip.exchange(world.context(), above.as_ref(), below.as_ref())?;
    }
    gpu.stream.synchronize()?;
    let each = start.elapsed().div_f64(steps as f64);

    if world.rank() == 0 {
        let halo = halo.map_or("none".into(), |transfer| transfer.to_string());
        println!("{side} x {side} on {} ranks, {steps} steps: {each:.1?} a step; halo: {halo}", world.size());
        let mut answer = strip.download(&gpu)?;
        answer.resize(side * side, 0.0);
        for (rank, rows) in (1..world.size()).map(|rank| (rank, rows_of(rank))) {
            world.endpoint(rank)?.tag(ANSWER).recv(&mut answer[rows.start * side..rows.end * side])?;
        }
        check(&gpu, &answer, side, steps)?;
    } else {
        world.endpoint(0)?.tag(ANSWER).send(&strip.download(&gpu)?)?;
    }
    Ok(world.barrier()?)
}

fn argument(position: usize, name: &str, default: usize) -> Result<usize> {
    let Some(text) = env::args().nth(position) else { return Ok(default) };
    Ok(text.parse().map_err(|_| format!("{name} is {text:?}; usage: jacobi [SIDE [STEPS]]"))?)
}

fn check(gpu: &Gpu, answer: &[f64], side: usize, steps: usize) -> Result {
    let mut whole = Strip::new(gpu, 0..side, side)?;
    let initial = whole.download(gpu)?;
    (0..steps).try_for_each(|_| whole.step(gpu))?;
    let expected = whole.download(gpu)?;
    if let Some(at) = answer.iter().zip(&expected).position(|(ours, expected)| ours != expected) {
        return Err(format!("row {}, column {} is {}, not {}", at / side, at % side, answer[at], expected[at]).into());
    }
    if expected == initial {
        return Err("the kernel changed nothing".into());
    }
    println!("all {} values match the one-rank run", answer.len());
    Ok(())
}

struct Gpu {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Gpu {
    /// Ranks share GPUs when their host has too few.
    fn for_local_rank(local_rank: usize) -> Result<Self> {
        // SAFETY: loading the driver has no preconditions. cudarc would panic without it.
        let count = unsafe { sys::is_culib_present() }.then(|| CudaContext::device_count().ok()).flatten();
        let count = count.filter(|count| *count > 0).ok_or("jacobi needs a GPU; ring does not")?;
        let context = CudaContext::new(local_rank % count as usize)?;
        let kernel = context.load_module(include_str!("kernels/jacobi.ptx").into())?.load_function("jacobi_step")?;
        Ok(Self { stream: context.default_stream(), kernel })
    }
}

/// Some rows of the grid, with a halo row above and below. Where there is no neighbour, the halo is the boundary.
struct Strip {
    rows: usize,
    columns: usize,
    current: CudaSlice<f64>,
    next: CudaSlice<f64>,
}

impl Strip {
    fn new(gpu: &Gpu, rows: Range<usize>, columns: usize) -> Result<Self> {
        // Rough everywhere, so that a halo which is late or lost changes the answer.
        let value = |at: usize| ((at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f64 / f64::from(1 << 24);
        let initial: Vec<f64> = (rows.start * columns..(rows.end + 2) * columns).map(value).collect();
        let (current, next) = (gpu.stream.clone_htod(&initial)?, gpu.stream.clone_htod(&initial)?);
        Ok(Self { rows: rows.len(), columns, current, next })
    }

    fn step(&mut self, gpu: &Gpu) -> Result {
        let (rows, columns) = (self.rows as u64, self.columns as u64);
        let mut launch = gpu.stream.launch_builder(&gpu.kernel);
        launch.arg(&mut self.next).arg(&self.current).arg(&rows).arg(&columns);
        // SAFETY: the arguments are the kernel's, and both arrays have `rows + 2` rows.
        unsafe { launch.launch(LaunchConfig::for_num_elems((rows * columns) as u32)) }?;
        std::mem::swap(&mut self.current, &mut self.next);
        Ok(())
    }

    /// Needs no synchronisation: the library orders each transfer after the kernel on the buffer's stream.
    fn exchange(
        &mut self,
        context: &Context,
        above: Option<&Endpoint>,
        below: Option<&Endpoint>,
    ) -> Result<Option<Transfer>> {
        let (len, columns) = (self.rows * self.columns, self.columns);
        let (mut upper_halo, mut rest) = self.current.split_at_mut(columns);
        let (own, mut lower_halo) = rest.split_at_mut(len);
        let (top, bottom) = (own.slice(..columns), own.slice(len - columns..));
        let sides = [(above, &top, &mut upper_halo), (below, &bottom, &mut lower_halo)];
        Ok(context.scope(|scope| {
            let mut arrival = None;
            for (peer, edge, halo) in sides {
                if let Some(peer) = peer {
                    arrival = Some(peer.tag(HALO).start_recv(scope, halo));
                    peer.tag(HALO).start_send(scope, edge);
                }
            }
            arrival.map(|pending| pending.wait()).transpose()
        })?)
    }

    fn download(&self, gpu: &Gpu) -> Result<Vec<f64>> {
        Ok(gpu.stream.clone_dtoh(&self.current.slice(self.columns..(self.rows + 1) * self.columns))?)
    }
}
