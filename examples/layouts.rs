//! Times scattered pages and a strided face, each beside a contiguous message of its length:
//! `cargo run --release --example layouts -- [ROUNDS [PAGES]]`.
//!
//! It uses GPU 0 if there is one, and host memory if not. A time is half the median round trip, and includes making the
//! layouts of pages from new indices. All of both buffers is checked after the last round.

use std::error::Error;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, iter};

use cudarc::driver::{CudaContext, CudaStream, sys};
use gdr_transport::{Context, Endpoint, Layout, Memory, RecvBuffer, SendBuffer, Transfer};

const WARM_UP_ROUNDS: usize = 3;
const GRID: usize = 128;
const WORD: usize = size_of::<u64>();

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let (context, arguments) = (Context::new()?, env::args().skip(1).collect::<Vec<_>>());
    let number = |at: usize, default: usize| arguments.get(at).map_or(Ok(default), |text| text.parse());
    let (rounds, pages) = (number(0, 100)?.max(1), number(1, 4096)?.max(1));
    if let Some(address) = arguments.get(2) {
        return run(&context.connect(address)?, 1, rounds, pages);
    }
    let listener = context.listen("127.0.0.1:0")?;
    let arguments = [rounds.to_string(), pages.to_string(), listener.local_addr().to_string()];
    let mut second = Command::new(env::current_exe()?).args(arguments).spawn()?;
    run(&listener.accept_timeout(Duration::from_secs(60))?, 0, rounds, pages)?;
    Ok(second.wait()?.success().then_some(()).ok_or("the second process failed")?)
}

/// What a message takes of a buffer that consists of equal pieces.
#[derive(Clone, Copy)]
enum Shape {
    /// A random half of the pieces.
    Pages { len: usize, count: usize },
    /// The least contiguous face of a grid of doubles.
    Face,
    /// One of two halves.
    Contiguous { len: usize },
}

impl Shape {
    /// The length of a piece, and how many of them the buffer has.
    fn pieces(self) -> (usize, usize) {
        match self {
            Self::Pages { len, count } => (len, 2 * count),
            Self::Face => (WORD, GRID.pow(3)),
            Self::Contiguous { len } => (len, 2),
        }
    }

    /// The pieces that one side picks for one message.
    fn pick(self, random: &mut impl FnMut(usize) -> usize) -> Vec<u32> {
        let picked: Vec<usize> = match self {
            Self::Pages { count, .. } => {
                let mut all: Vec<usize> = (0..2 * count).collect();
                (0..count).for_each(|at| all.swap(at, at + random(2 * count - at)));
                all[..count].into()
            }
            Self::Face => (random(GRID)..GRID.pow(3)).step_by(GRID).collect(),
            Self::Contiguous { .. } => vec![random(2)],
        };
        picked.into_iter().map(|index| index as u32).collect()
    }

    /// A layout of one piece makes an ordinary contiguous message.
    fn layout(self, picked: &[u32]) -> gdr_transport::Result<Layout> {
        match self {
            Self::Pages { len, .. } | Self::Contiguous { len } => Layout::blocks(len, picked),
            Self::Face => Layout::subarray::<f64>([GRID; 3], [0, 0, picked[0] as usize], [GRID, GRID, 1]),
        }
    }
}

fn run(peer: &Endpoint, rank: usize, rounds: usize, count: usize) -> Result {
    // SAFETY: loading the driver has no preconditions. cudarc would panic without it.
    let gpu = unsafe { sys::is_culib_present() }.then(|| CudaContext::new(0).ok()).flatten();
    peer.warm_up(if gpu.is_some() { Memory::Device(0) } else { Memory::Host })?;
    let stream = gpu.map(|gpu| gpu.default_stream());
    let cases = [
        (format!("{count} pages of 32 KiB"), Shape::Pages { len: 32 << 10, count }),
        (format!("{count} pages of 4 KiB"), Shape::Pages { len: 4 << 10, count }),
        (format!("a face of {GRID}^3 doubles"), Shape::Face),
    ];
    if rank == 0 {
        println!("{} memory", if stream.is_some() { "device" } else { "host" });
    }
    for (name, shape) in cases {
        let (time, report) = measure(peer, rank, stream.as_ref(), shape, rounds)?;
        let (contiguous, _) = measure(peer, rank, stream.as_ref(), Shape::Contiguous { len: report.len() }, rounds)?;
        if rank == 0 {
            println!(
                "{name:24} {time:9.1} us, contiguous {contiguous:9.1} us, ratio {:5.2}: {report}",
                time / contiguous
            );
        }
    }
    Ok(())
}

/// Returns the time of one message in microseconds, and the report of the last that was received.
fn measure(
    peer: &Endpoint,
    rank: usize,
    stream: Option<&Arc<CudaStream>>,
    shape: Shape,
    rounds: usize,
) -> Result<(f64, Transfer)> {
    let mut state = 1u64;
    let mut random = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    // The ranks send in turn. Each message has the pieces of rank 0 and those of rank 1.
    let message = || [(); 2].map(|()| shape.pick(&mut random));
    let messages: Vec<_> = iter::repeat_with(message).take(2 * (WARM_UP_ROUNDS + rounds)).collect();

    // Each word tells which piece it began in.
    let (len, count) = shape.pieces();
    let mut origins = [0, 1].map(|rank| (rank * count..(rank + 1) * count).collect::<Vec<_>>());
    let words = |origins: &[usize]| -> Vec<u64> {
        origins.iter().flat_map(|origin| (origin * len / WORD) as u64..((origin + 1) * len / WORD) as u64).collect()
    };
    let mut buffer = words(&origins[rank]);
    let outcome = if let Some(stream) = stream {
        let mut on_device = peer.context().alloc_zeros::<u64>(stream, buffer.len())?;
        stream.memcpy_htod(&buffer, &mut on_device)?;
        stream.synchronize()?;
        let outcome = ping_pong(peer, rank, shape, &messages, &mut on_device)?;
        buffer = stream.clone_dtoh(&on_device)?;
        outcome
    } else {
        ping_pong(peer, rank, shape, &messages, &mut buffer)?
    };
    for (picked, from) in messages.iter().zip([0, 1].into_iter().cycle()) {
        for (source, target) in picked[from].iter().zip(&picked[1 - from]) {
            origins[1 - from][*target as usize] = origins[from][*source as usize];
        }
    }
    if buffer == words(&origins[rank]) { Ok(outcome) } else { Err("wrong data".into()) }
}

fn ping_pong<B>(
    peer: &Endpoint,
    rank: usize,
    shape: Shape,
    messages: &[[Vec<u32>; 2]],
    buffer: &mut B,
) -> Result<(f64, Transfer)>
where
    B: SendBuffer + RecvBuffer,
{
    let (mut times, mut report) = (Vec::new(), None);
    for round in messages.chunks(2) {
        let began = Instant::now();
        for (sender, picked) in round.iter().enumerate() {
            let layout = shape.layout(&picked[rank])?;
            if sender == rank {
                peer.layout(&layout).send(buffer)?;
            } else {
                report = Some(peer.layout(&layout).recv(buffer)?);
            }
        }
        times.push(began.elapsed());
    }
    let times = &mut times[WARM_UP_ROUNDS..];
    times.sort();
    Ok((times[times.len() / 2].as_secs_f64() * 1e6 / 2.0, report.ok_or("nothing was received")?))
}
