//! Times gets and puts of scattered pages on GPU 0: `cargo run --release --example pages -- [ROUNDS [PAGES...]]`.
//!
//! The owner is a second process that makes no call. A time is the median of whole gets or puts with a notification, and
//! includes making both layouts from new indices. Both caches are checked after the last round.

use std::env;
use std::error::Error;
use std::io::{Read, stdin};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use gdr_transport::{Access, Context, Layout, Memory, Remote};

const WARM_UP_ROUNDS: usize = 3;
const PAGE_LENGTHS: [usize; 2] = [32 << 10, 4 << 10];
/// A cache is filled and checked in parts of so many pages, since it may be of many gigabytes.
const PAGES_AT_ONCE: usize = 256;
const WORD: usize = size_of::<u32>();

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let (stream, context) = (CudaContext::new(0)?.default_stream(), Context::new()?);
    let arguments: Vec<String> = env::args().skip(1).collect();
    if let [role, address, len] = &arguments[..]
        && role == "--owner"
    {
        let cache = context.expose(context.alloc_zeros::<u8>(&stream, len.parse()?)?, Access::ReadWrite)?;
        let peer = context.connect(address)?;
        peer.send(cache.key())?;
        return Ok(stdin().read(&mut [0]).map(drop)?);
    }
    let numbers = arguments.iter().map(|text| text.parse()).collect::<std::result::Result<Vec<usize>, _>>()?;
    let (rounds, counts) = (numbers.first().map_or(100, |it| *it.max(&1)), numbers.get(1..).unwrap_or_default());
    let counts = if counts.is_empty() { &[1, 4096] } else { counts };
    let cases = PAGE_LENGTHS.into_iter().flat_map(|page| counts.iter().map(move |count| (page, *count)));
    let cases: Vec<_> = cases.filter(|(_, count)| *count > 0).collect();
    let len =
        cases.iter().map(|(page, count)| 2 * page * count).max().ok_or("the number of pages must be at least 1")?;

    let listener = context.listen("127.0.0.1:0")?;
    let arguments = ["--owner".into(), listener.local_addr().to_string(), len.to_string()];
    let mut owner = Command::new(env::current_exe()?).args(arguments).stdin(Stdio::piped()).spawn()?;
    let (peer, mut key) = (listener.accept_timeout(Duration::from_secs(60))?, [0u8; 32]);
    peer.recv(&mut key)?;
    peer.warm_up(Memory::Device(0))?;
    for (page, count) in cases {
        for is_put in [false, true] {
            let mut cache = context.alloc_zeros::<u32>(&stream, 2 * count * page / WORD)?;
            measure(&peer.attach(&key)?, &stream, &mut cache, (page, count, is_put), rounds)?;
        }
    }
    Ok(owner.wait()?.success().then_some(()).ok_or("the owner failed")?)
}

/// Each round moves a random half of the source's pages to a random half of the target's.
fn measure(
    remote: &Remote,
    stream: &Arc<CudaStream>,
    cache: &mut CudaSlice<u32>,
    (page, count, is_put): (usize, usize, bool),
    rounds: usize,
) -> Result {
    // Every word of a page holds the number of the page that it began as. The owner's come first.
    let mut origins = [0, 1].map(|side| Vec::from_iter((0..2 * count).map(|at| (side * 2 * count + at) as u32)));
    fill(stream, cache, page, &origins[0])?;
    remote.put(cache)?;
    fill(stream, cache, page, &origins[1])?;

    let mut state = 1u64;
    let mut pick = || {
        let mut all = Vec::from_iter(0..2 * count as u32);
        for at in 0..count {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            all.swap(at, at + (state >> 33) as usize % (2 * count - at));
        }
        all[..count].to_vec()
    };
    let picks: Vec<[Vec<u32>; 2]> = (0..WARM_UP_ROUNDS + rounds).map(|_| [pick(), pick()]).collect();
    let (mut times, mut report) = (Vec::new(), None);
    for [theirs, ours] in &picks {
        let began = Instant::now();
        let (theirs, ours) = (Layout::blocks(page, theirs)?, Layout::blocks(page, ours)?);
        let options = remote.layout(&theirs).local_layout(&ours).notify(7);
        report = Some(if is_put { options.put(cache) } else { options.get(cache) }?);
        times.push(began.elapsed());
    }

    let (from, to) = (usize::from(is_put), usize::from(!is_put));
    for (source, target) in picks.iter().flat_map(|picked| picked[from].iter().zip(&picked[to])) {
        origins[to][*target as usize] = origins[from][*source as usize];
    }
    check(stream, cache, page, &origins[1])?;
    remote.get(cache)?;
    check(stream, cache, page, &origins[0])?;
    let times = &mut times[WARM_UP_ROUNDS..];
    times.sort();
    let (name, time) = (if is_put { "put" } else { "get" }, times[times.len() / 2].as_secs_f64() * 1e6);
    println!("{name} {count:6} pages of {:2} KiB {time:9.1} us: {}", page >> 10, report.ok_or("there was no round")?);
    Ok(())
}

fn fill(stream: &Arc<CudaStream>, cache: &mut CudaSlice<u32>, page: usize, origins: &[u32]) -> Result {
    let mut words = Vec::new();
    for (at, origins) in (0..).step_by(PAGES_AT_ONCE * page / WORD).zip(origins.chunks(PAGES_AT_ONCE)) {
        words.clear();
        origins.iter().for_each(|origin| words.resize(words.len() + page / WORD, *origin));
        stream.memcpy_htod(&words, &mut cache.slice_mut(at..at + words.len()))?;
        stream.synchronize()?;
    }
    Ok(())
}

fn check(stream: &Arc<CudaStream>, cache: &CudaSlice<u32>, page: usize, origins: &[u32]) -> Result {
    let mut words = Vec::new();
    for (at, origins) in (0..).step_by(PAGES_AT_ONCE * page / WORD).zip(origins.chunks(PAGES_AT_ONCE)) {
        words.resize(origins.len() * page / WORD, 0);
        stream.memcpy_dtoh(&cache.slice(at..at + words.len()), &mut words)?;
        stream.synchronize()?;
        // All words of a page are equal if it equals itself shifted by one.
        let is_right = |(words, origin): (&[u32], &u32)| words[0] == *origin && words[1..] == words[..words.len() - 1];
        if !words.chunks(page / WORD).zip(origins).all(is_right) {
            return Err("wrong data".into());
        }
    }
    Ok(())
}
