//! Two processes: latency beside idle peers, the CPU time of idle contexts, and latency on one core.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use gdr_transport::{Endpoint, Link};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Partner, compare, context, cpu_time, print_comparison};

const IDLE_PEERS: usize = 63;

pub fn report(partner: &mut Partner) -> Result<()> {
    for link in [Link::Shm, Link::Tcp] {
        let (alone, crowded) = (context(link)?, context(link)?);
        let (their_alone, their_crowded) = (partner.swap_address(&alone)?, partner.swap_address(&crowded)?);
        let peers = [alone.connect_to(&their_alone)?, crowded.connect_to(&their_crowded)?];
        let _idle: Vec<Endpoint> =
            (0..IDLE_PEERS).map(|_| Ok(context(link)?.connect_to(&their_crowded)?)).collect::<Result<_>>()?;
        partner.meet()?;

        let leads = partner.leads();
        let latency =
            on_core(usize::from(leads), || compare(&peers, |peer| round_trip(peer, leads)))?.map(|time| time / 2);
        let idle_share = idle_share_of_a_core();
        let on_one_core = on_core(0, || {
            let (start, rounds) = (Instant::now(), 1000);
            (0..rounds).try_for_each(|_| round_trip(&peers[0], leads)).map(|()| start.elapsed() / rounds / 2)
        })?;
        if leads {
            print_comparison(&format!("{link} latency, with 0 and {IDLE_PEERS} idle peers"), latency);
            println!(
                "{:<56} {:>8.3} %",
                format!("{link} idle, {} contexts, of one core", IDLE_PEERS + 2),
                idle_share * 100.0
            );
            println!(
                "{:<56} {:>8.3} us",
                format!("{link} mean latency, both on one core"),
                on_one_core.as_secs_f64() * 1e6
            );
        }
        partner.meet()?;
    }
    Ok(())
}

fn round_trip(peer: &Endpoint, leads: bool) -> Result<()> {
    let mut message = [0u8; 8];
    if leads {
        peer.send(&message)?;
    }
    peer.recv(&mut message)?;
    if !leads {
        peer.send(&message)?;
    }
    Ok(())
}

/// Of the whole process, from the moment that the traffic stops.
fn idle_share_of_a_core() -> f64 {
    const PERIOD: Duration = Duration::from_millis(500);
    let before = cpu_time();
    std::thread::sleep(PERIOD);
    (cpu_time() - before).div_duration_f64(PERIOD)
}

/// Keeps this thread on the `nth` of the CPUs that it may use.
fn on_core<T>(nth: usize, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (allowed, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).nth(nth).context("it takes two CPUs")?);
    sched_setaffinity(None, &one)?;
    let outcome = body();
    sched_setaffinity(None, &allowed)?;
    outcome
}
