//! What is to be measured. A listener is sent these values, so each is valid by construction.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// The two sides. The source plans the run, starts every round trip, sends the windows and keeps the time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rank {
    Source,
    Destination,
}

impl Rank {
    pub fn other(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    #[value(name = "D", aliases = ["device", "gpu"])]
    Device,
    #[value(name = "H", aliases = ["host", "cpu"])]
    Host,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum DeviceAllocator {
    #[default]
    #[value(name = "cuMemAlloc", alias = "cudaMalloc")]
    CuMemAlloc,
    Pool,
    Vmm,
    Managed,
    Library,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum HostAllocator {
    #[default]
    Pageable,
    Pinned,
    Library,
}

/// What the user asked of one side.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wish {
    /// `None` leaves it to that side: the GPU if it has one.
    pub place: Option<Place>,
    pub device_allocator: DeviceAllocator,
    pub host_allocator: HostAllocator,
    /// `None` gives each side a GPU of its own, if there are two.
    pub ordinal: Option<u16>,
    pub rank: Rank,
}

/// Where one side's buffers come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Allocator {
    Device(DeviceAllocator),
    Host(HostAllocator),
}

impl Allocator {
    pub fn place(self) -> Place {
        match self {
            Self::Device(_) => Place::Device,
            Self::Host(_) => Place::Host,
        }
    }
}

impl fmt::Display for Allocator {
    /// As the command line spells it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = match self {
            Self::Device(allocator) => allocator.to_possible_value(),
            Self::Host(allocator) => allocator.to_possible_value(),
        };
        f.pad(value.expect("no variant is skipped").get_name())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
pub enum Figure {
    /// The first round trip on new buffers, which every run measures
    First,
    /// Blocking round trips
    Latency,
    /// The same, 0.1 to 2 ms apart
    Spaced,
    /// Round trips that far apart, by non-blocking calls
    SpacedNonblocking,
    /// Blocking round trips while both sides compute
    Busy,
    /// The same while idle and computing phases alternate every 20 ms
    Alternating,
    /// A window of non-blocking sends
    Window,
    /// A window each way at once
    BothWays,
    /// A plain copy of a window within the GPU
    Copy,
    /// A kernel and then a message, with the host waiting for each
    Step,
    /// The same through channels on a stream
    StepStream,
    /// The same through channels in a graph
    StepGraph,
    /// The same through enqueued calls
    StepEnqueued,
    /// Round trips by enqueued calls, with no kernel
    Enqueued,
    /// Blocking round trips while a stream of each side waits for another message
    BesideStep,
}

/// What is done at every size.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Method {
    pub figures: BTreeSet<Figure>,
    pub repeats: Repeats,
    pub warms_up: bool,
    /// For the timed rounds of one figure. Only the source reads it.
    #[serde(skip)]
    pub time: Duration,
}

impl Method {
    pub fn has(&self, figure: Figure) -> bool {
        self.figures.contains(&figure)
    }

    /// How many messages of this size a buffer must hold.
    pub fn slots(&self, size: Size) -> usize {
        let has_windows = self.has(Figure::Window) || self.has(Figure::BothWays) || self.has(Figure::Copy);
        if has_windows { size.window() } else { 1 }
    }
}

/// How many times the figures of a size are taken.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "u8")]
pub struct Repeats(u8);

impl Repeats {
    const EXPECTED: &str = "expected 1 to 100 repeats";

    pub fn count(self) -> usize {
        self.0.into()
    }
}

impl TryFrom<u8> for Repeats {
    type Error = &'static str;

    fn try_from(count: u8) -> Result<Self, Self::Error> {
        (1..=100).contains(&count).then_some(Self(count)).ok_or(Self::EXPECTED)
    }
}

impl FromStr for Repeats {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::try_from(text.parse::<u8>().map_err(|_| Self::EXPECTED)?)
    }
}

/// The length of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Size(usize);

impl Size {
    const MAX_GIB: u64 = 8;
    const MAX_WINDOW: usize = 64;
    const WINDOW_BYTES: usize = 1 << 30;

    pub fn bytes(self) -> usize {
        self.0
    }

    /// How many messages of this size are in flight at once when bandwidth is measured.
    pub fn window(self) -> usize {
        (Self::WINDOW_BYTES / self.0.max(1)).clamp(1, Self::MAX_WINDOW)
    }
}

impl TryFrom<u64> for Size {
    type Error = String;

    fn try_from(bytes: u64) -> Result<Self, String> {
        let allowed = usize::try_from(bytes).ok().filter(|_| bytes <= Self::MAX_GIB << 30);
        allowed.map(Self).ok_or_else(|| format!("the largest size is {} GiB", Self::MAX_GIB))
    }
}

impl FromStr for Size {
    type Err = String;

    /// Reads sizes as the library's settings do: every unit is a power of 1024.
    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected a size such as 512, 64k, 64 KiB or 1.5M";
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) =
            text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()));
        let shift = match unit.trim_start() {
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(EXPECTED.into()),
        };
        let number: f64 = number.parse().map_err(|_| EXPECTED)?;
        if shift == 0 && number.fract() != 0.0 {
            return Err("expected a whole number of bytes".into());
        }
        Self::try_from((number * (1u64 << shift) as f64).round() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let cases = [("0", 0), ("8", 8), ("8B", 8), (" 64k ", 65536), ("64 KiB", 65536), ("1.5M", 3 << 19)];
        for (text, bytes) in cases.into_iter().chain([("8GB", 8 << 30)]) {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in
            ["", "k", "-1", "1.5", "1e3", "4 kk", "1.2.3M", "nan", "4µ", "8.1G", "1T", "99999999999999999999999"]
        {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_from_a_peer_has_the_same_limit() {
        assert_eq!(serde_json::from_str::<Size>(&serde_json::to_string(&Size(8)).unwrap()).unwrap(), Size(8));
        let error = serde_json::from_str::<Size>("8589934593").unwrap_err();
        assert!(error.to_string().contains("8 GiB"), "{error}");
    }

    #[test]
    fn a_window_is_64_messages_or_one_gibibyte() {
        let windows = [0, 8, 16 << 20, 32 << 20, 256 << 20, 5 << 30].map(|bytes| Size(bytes).window());
        assert_eq!(windows, [64, 64, 64, 32, 4, 1]);
    }
}
