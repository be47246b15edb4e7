//! The native twin of each known kernel. A twin ignores the launch's geometry.

mod application;

use crate::abi::In;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::memory::{Access, Span};

/// A graph runs it many times.
type Work = Box<dyn Fn() + Send + Sync>;
pub type Parameters = In<In<u64>>;
/// Reads a launch's parameters and returns what the kernel will do.
pub type Twin = fn(&Driver, &Parameters) -> Result<Work>;

pub fn named(name: &str) -> Option<Twin> {
    application::TWINS.iter().find(|(known, _)| *known == name).map(|(_, twin)| *twin)
}

fn words<const N: usize>(parameters: &Parameters) -> Result<[u64; N]> {
    let mut words = [0; N];
    for (word, parameter) in words.iter_mut().zip(parameters.slice(N)?) {
        *word = *parameter.get()?;
    }
    Ok(words)
}

fn operand(driver: &Driver, address: u64, len: u64, access: Access) -> Result<Span> {
    let span = driver.span(address, len as usize, access).ok();
    span.filter(|span| len == 0 || span.region().is_some()).ok_or(Error::ILLEGAL_ADDRESS)
}
