//! Words that a stream writes or waits for.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::abi::Handle;
use crate::driver::{self, Driver};
use crate::error::{Error, Result, ensure};
use crate::memory::{Access, Kind, Span};
use crate::sweep::is_cut_off;

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

fn word(driver: &Driver, address: u64, access: Access) -> Result<Span> {
    let span = driver.span(address, size_of::<u64>(), access)?;
    let allowed = span.region().is_some_and(|region| !matches!(region.kind, Kind::Managed(_)));
    ensure(allowed && address.is_multiple_of(8), Error::INVALID_VALUE).map(|()| span)
}

pub fn write(stream: Handle, address: u64, value: u64, _flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let word = word(&driver, address, Access::Write)?;
    driver.enqueue_or_capture(stream, move || word.word64().store(value, Ordering::Release)).map(drop)
}

pub fn wait(stream: Handle, address: u64, value: u64, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let word = word(&driver, address, Access::Read)?;
    let is_met: fn(u64, u64) -> bool = match flags {
        0 => |found, value| found.wrapping_sub(value).cast_signed() >= 0,
        1 => |found, value| found == value,
        2 => |found, value| found & value != 0,
        _ => return Err(Error::NOT_SUPPORTED),
    };
    driver
        .compute_or_capture(stream, move || _ = poll(|| is_met(word.word64().load(Ordering::Acquire), value)))
        .map(drop)
}

/// Sleeps for a share of the time waited so far. Spinning or yielding would starve whoever is to store the word.
/// False if a fault has ended the work instead.
pub fn poll(mut is_met: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_met() && !is_cut_off() {
        sleep((start.elapsed() / 4).clamp(SHORTEST_NAP, LONGEST_NAP));
    }
    !is_cut_off()
}
