//! Measures the costs that must not grow, in a few seconds and on host memory. With arguments, see [`scale`].

mod matching;
mod partner;
mod peers;
mod scale;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use gdr_transport::{Context, Link};
use partner::Partner;
use rustix::time::{ClockId, clock_gettime};

fn main() -> Result<()> {
    let (mut partner, arguments) = Partner::start_or_join()?;
    match &arguments[..] {
        [] => {
            if partner.leads() {
                matching::report()?;
            }
            peers::report(&mut partner)?;
        }
        [link, peers, messages] => scale::report(&mut partner, link, peers, messages)?,
        _ => bail!(scale::USAGE),
    }
    partner.finish()
}

/// Of all this process's threads.
fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

fn context(link: Link) -> Result<Context> {
    Ok(Context::builder().links([link]).set("GDRT_INTERFACES", "lo").build()?)
}

/// The median time of `step` in each of two cases, which take turns so that both meet the same disturbances.
fn compare<T>(cases: &[T; 2], mut step: impl FnMut(&T) -> Result<()>) -> Result<[Duration; 2]> {
    const TURNS: usize = 20;
    const LAPS: usize = 100;
    const STEPS_PER_LAP: u32 = 8;
    let mut laps = [Vec::new(), Vec::new()];
    for turn in 0..2 * TURNS {
        for _ in 0..LAPS {
            let start = Instant::now();
            (0..STEPS_PER_LAP).try_for_each(|_| step(&cases[turn % 2]))?;
            laps[turn % 2].push(start.elapsed() / STEPS_PER_LAP);
        }
    }
    Ok(laps.map(|mut laps| *laps.select_nth_unstable(TURNS * LAPS / 2).1))
}

fn print_comparison(what: &str, [few, many]: [Duration; 2]) {
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    let growth = (many.div_duration_f64(few) - 1.0) * 100.0;
    println!("{what:<56} {:>8.3} us {:>8.3} us {growth:>+6.0}%", micros(few), micros(many));
}
