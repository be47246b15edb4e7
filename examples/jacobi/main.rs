//! Solves Laplace's equation on the GPUs of a job: `gdrt run -n 4 target/debug/examples/jacobi [SIDE [STEPS [MODE]]]`.
//!
//! Each rank has a strip of the grid's rows, and swaps edge rows with its neighbours at every step, from device memory
//! to device memory. It runs five laps of STEPS steps, and reports the median lap. Then rank 0 solves the whole grid
//! alone, and the answers must agree to the bit. Further triples of arguments are further problems.
//!
//! MODE is `plain` (sends and receives), `stream` (channels, so that the host waits once a lap) or `graph` (a lap of
//! those, captured once and replayed).

mod modes;
mod strip;

use std::env;
use std::error::Error;
use std::ops::Range;
use std::time::{Duration, Instant};

use gdr_transport::{Context, Transfer, World};
use modes::{Channels, Neighbour, Plain};
use strip::{Gpu, Strip};

const USAGE: &str = "usage: jacobi [SIDE [STEPS [plain|stream|graph]]]...";
const LAPS: usize = 5;
const ANSWER: u64 = 0;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let world = World::join(&Context::new()?)?;
    let arguments: Vec<String> = env::args().skip(1).collect();
    let triples = arguments.chunks(3).chain(arguments.is_empty().then_some(&[][..]));
    let problems = triples.map(|triple| Problem::parse(triple, world.size())).collect::<Result<Vec<_>>>()?;
    let gpu = Gpu::for_local_rank(world.local_rank())?;
    problems.iter().try_for_each(|problem| solve(&world, &gpu, problem))
}

#[derive(Debug, Clone, Copy)]
enum Mode {
    Plain,
    Stream,
    Graph,
}

struct Problem {
    side: usize,
    steps: usize,
    mode: Mode,
}

impl Problem {
    fn parse(triple: &[String], ranks: usize) -> Result<Self> {
        let word = |position: usize, default| triple.get(position).map_or(default, String::as_str);
        let number = |text: &str| text.parse::<usize>().map_err(|_| format!("{text:?} is not a number; {USAGE}"));
        let (side, steps) = (number(word(0, "1024"))?, number(word(1, "40"))?);
        if !(ranks.max(3)..=32768).contains(&side) || !(2..=10_000).contains(&steps) || steps % 2 == 1 {
            return Err("SIDE must be from 3 to 32768, with a row a rank, and STEPS even and from 2 to 10000".into());
        }
        let mode = match word(2, "plain") {
            "plain" => Mode::Plain,
            "stream" => Mode::Stream,
            "graph" => Mode::Graph,
            other => return Err(format!("there is no mode {other:?}; {USAGE}").into()),
        };
        Ok(Self { side, steps, mode })
    }

    fn rows_of(&self, rank: usize, ranks: usize) -> Range<usize> {
        rank * self.side / ranks..(rank + 1) * self.side / ranks
    }
}

fn solve(world: &World, gpu: &Gpu, problem: &Problem) -> Result {
    let Problem { side, steps, mode } = *problem;
    let mut strip = Strip::new(world.context(), gpu, problem.rows_of(world.rank(), world.size()), side)?;
    let neighbours = Neighbour::all(world, &strip)?;
    let (lap, halo) = match mode {
        Mode::Plain => {
            let mut plain = Plain::new(&strip, &neighbours)?;
            median_lap(world, || plain.run(&mut strip, steps))?
        }
        Mode::Stream => {
            let channels = Channels::open(&strip, &neighbours)?;
            median_lap(world, || channels.enqueue(&mut strip, steps).and_then(|()| channels.finish()))?
        }
        Mode::Graph => {
            let channels = Channels::open(&strip, &neighbours)?;
            let graph = channels.capture(&mut strip, steps)?;
            median_lap(world, || graph.launch().map_err(Into::into).and_then(|()| channels.finish()))?
        }
    };
    if world.rank() == 0 {
        let (ranks, mode) = (world.size(), format!("{mode:?}").to_lowercase());
        let (micros, halo) = (lap.as_secs_f64() * 1e6 / steps as f64, halo.map_or("none".into(), |it| it.to_string()));
        println!(
            "{side} x {side} on {ranks} ranks, {LAPS} laps of {steps} steps, {mode}: {micros:.2} us a step; halo: {halo}"
        );
        check(world, &strip, problem)?;
    } else {
        world.endpoint(0)?.tag(ANSWER).send(&strip.download()?)?;
    }
    Ok(world.barrier()?)
}

/// The time of all ranks for the median lap, and how a halo came in the last.
fn median_lap(
    world: &World,
    mut lap: impl FnMut() -> Result<Option<Transfer>>,
) -> Result<(Duration, Option<Transfer>)> {
    let (mut times, mut halo) = ([Duration::ZERO; LAPS], None);
    for time in &mut times {
        world.barrier()?;
        let start = Instant::now();
        halo = lap()?;
        world.barrier()?;
        *time = start.elapsed();
    }
    times.sort();
    Ok((times[LAPS / 2], halo))
}

/// Gathers the strips, and compares them with a run on the whole grid.
fn check(world: &World, own: &Strip<'_>, problem: &Problem) -> Result {
    let side = problem.side;
    let mut answer = own.download()?;
    answer.resize(side * side, 0.0);
    for (rank, rows) in (1..world.size()).map(|rank| (rank, problem.rows_of(rank, world.size()))) {
        world.endpoint(rank)?.tag(ANSWER).recv(&mut answer[rows.start * side..rows.end * side])?;
    }
    let mut whole = Strip::new(world.context(), own.gpu, 0..side, side)?;
    (0..LAPS * problem.steps).try_for_each(|step| whole.compute(step))?;
    let expected = whole.download()?;
    if let Some(at) = answer.iter().zip(&expected).position(|(ours, expected)| ours != expected) {
        return Err(format!("row {}, column {} is {}, not {}", at / side, at % side, answer[at], expected[at]).into());
    }
    if expected[1] == strip::initial_value(side + 1) {
        return Err("the kernel changed nothing".into());
    }
    println!("all {} values match the one-rank run", answer.len());
    Ok(())
}
