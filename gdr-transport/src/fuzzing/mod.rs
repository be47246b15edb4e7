//! The fuzz targets. `scripts/soak fuzz` runs them under libFuzzer, and the unit tests on seeded mutations.
//!
//! Each parser's checks are in a `fuzzing` module beside it. An ordinary build has none of this.

pub(crate) mod frames;
mod heap;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

pub use heap::WatchedHeap;

use crate::os::Socket;
use crate::{bootstrap, layout, link, topology};

/// What any parser may hold at once, and what more for each byte of its input.
const HEAP_ALLOWANCE: (usize, usize) = (64 << 10, 128);
/// The longest line of a launcher, with every byte escaped.
const MAX_ERROR_LEN: usize = 8 << 10;

/// Some parsers, of which an input's first byte picks one.
#[derive(Debug)]
pub struct Target {
    /// As `scripts/soak fuzz` spells it.
    pub name: &'static str,
    parsers: &'static [Parser],
}

#[derive(Debug)]
pub(crate) struct Parser {
    /// Panics if a property does not hold, and tells whether the input was taken.
    pub check: fn(&[u8]) -> bool,
    /// Inputs that are.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub const TARGETS: &[Target] = &[
    Target { name: "frame", parsers: &[frames::HEADER, link::tcp::fuzzing::STREAM, link::shm::fuzzing::RING] },
    Target { name: "rdma", parsers: &[link::rdma::fuzzing::MESSAGE] },
    Target { name: "layout", parsers: &[layout::fuzzing::LAYOUT] },
    Target { name: "handshake", parsers: bootstrap::fuzzing::HANDSHAKE },
    Target { name: "address", parsers: bootstrap::fuzzing::ADDRESS },
    Target { name: "topology", parsers: &[topology::fuzzing::FILE, topology::fuzzing::BUS_ID] },
    Target { name: "launcher", parsers: bootstrap::launchers::fuzzing::LAUNCHER },
];

impl Target {
    /// Valid inputs to start from.
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let numbered = (0..).zip(self.parsers);
        numbered.flat_map(|(at, it)| (it.seeds)().into_iter().map(move |seed| [vec![at], seed].concat())).collect()
    }

    /// Panics if a property does not hold, and tells whether the input was taken. The heap must be [`WatchedHeap`].
    pub fn check(&self, input: &[u8]) -> bool {
        let Some((&choice, input)) = input.split_first() else { return false };
        let (is_taken, peak) = heap::peak_of(|| (self.parsers[usize::from(choice) % self.parsers.len()].check)(input));
        assert!(peak <= HEAP_ALLOWANCE.0 + HEAP_ALLOWANCE.1 * input.len(), "{peak} bytes for {} of input", input.len());
        is_taken
    }
}

/// Checks that an error is one line of bounded length, which a terminal shows as it is.
pub(crate) fn assert_plain(error: impl Display) {
    let text = error.to_string();
    let turns_text = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    assert!(!text.contains(char::is_control) && !text.contains(turns_text), "{text:?}");
    assert!((1..=MAX_ERROR_LEN).contains(&text.len()), "an error of {} bytes", text.len());
}

pub(crate) fn connected() -> (Socket, Socket) {
    let (deadline, (near, far)) = (Instant::now() + Duration::from_secs(60), UnixStream::pair().expect("two sockets"));
    (Socket::new(near, deadline), Socket::new(far, deadline))
}

/// A socket whose other end, which is also returned, has said `input` and no more.
pub(crate) fn hearing(input: &[u8]) -> (Socket, Socket) {
    let (near, far) = connected();
    far.write(input).expect("room in the socket");
    rustix::net::shutdown(&far, rustix::net::Shutdown::Write).expect("a connected socket");
    (near, far)
}
