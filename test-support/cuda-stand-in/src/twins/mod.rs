//! The native twin of each known kernel. One thread does the work of the whole grid.

mod application;
mod layouts;
mod library;
mod mailbox;
mod reduce;

use crate::abi::In;
use crate::copy::is_out_of_reach;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::memory::{Access, Span};

/// A graph runs it many times.
type Work = Box<dyn Fn() + Send + Sync>;
/// Reads a launch's parameters and returns what the kernel will do.
pub type Twin = fn(&Driver, &Launch) -> Result<Work>;

pub struct Launch {
    pub parameters: In<In<u64>>,
    /// The width and the height of the grid.
    pub columns: usize,
    pub rows: usize,
}

pub fn named(name: &str) -> Option<Twin> {
    application::TWINS
        .iter()
        .chain(library::TWINS)
        .chain(layouts::TWINS)
        .chain(reduce::TWINS)
        .find(|(known, _)| *known == name)
        .map(|(_, twin)| *twin)
}

impl Launch {
    /// Parameters of one word each.
    fn words<const N: usize>(&self) -> Result<[u64; N]> {
        let mut words = [0; N];
        for (word, parameter) in words.iter_mut().zip(self.parameters.slice(N)?) {
            *word = *parameter.get()?;
        }
        Ok(words)
    }

    /// The words of a lone parameter that is a struct.
    fn structure<const N: usize>(&self) -> Result<[u64; N]> {
        self.parameters.get()?.slice(N)?.try_into().map_err(|_| Error::INVALID_VALUE)
    }
}

fn operand(driver: &Driver, address: u64, len: u64, access: Access) -> Result<Span> {
    let span = driver.span(address, len as usize, access).ok();
    let is_reached = |span: &Span| span.region().is_some() && matches!(is_out_of_reach(driver, span), Ok(false));
    span.filter(|span| len == 0 || is_reached(span)).ok_or(Error::ILLEGAL_ADDRESS)
}
