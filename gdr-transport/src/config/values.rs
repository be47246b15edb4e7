//! Values of settings, read as people type them and shown as the docs write them.

use std::time::Duration;

use crate::route::{Allowed, Named};
use crate::topology::Distance;

/// A type that a setting can have. The error says what was expected.
pub(super) trait Value: Sized {
    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

pub(super) fn tidy(text: &str) -> String {
    text.trim().trim_matches(['"', '\'']).trim().to_lowercase()
}

/// A number, which may have a fraction, times the unit that follows it.
fn quantity(text: &str, unit_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = tidy(text).replace('_', "");
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit_of(unit.trim())?;
    match number.parse::<u64>() {
        Ok(whole) => whole.checked_mul(unit),
        Err(_) => Some(number.parse::<f64>().ok()? * unit as f64).filter(|it| *it < 1e19).map(|it| it.round() as u64),
    }
}

fn in_largest_unit(amount: u64, units: &[(&str, u64)]) -> String {
    let unit = units.iter().find(|(_, size)| amount != 0 && amount.is_multiple_of(*size));
    unit.map_or_else(|| amount.to_string(), |(name, size)| format!("{} {name}", amount / size))
}

/// A number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Size(pub usize);

impl Value for Size {
    fn parse(text: &str) -> Result<Self, String> {
        let unit_of = |unit: &str| {
            let unit = unit.trim_end_matches("/s");
            let prefix = ["bytes", "byte", "ib", "b", "i"].iter().find_map(|it| unit.strip_suffix(it)).unwrap_or(unit);
            ["", "k", "m", "g", "t"].iter().position(|it| *it == prefix).map(|power| 1 << (10 * power))
        };
        let bytes = quantity(text, unit_of).and_then(|bytes| usize::try_from(bytes).ok());
        bytes.map(Self).ok_or_else(|| "a size, such as 4096, 64k or 1.5 MiB".into())
    }

    fn show(&self) -> String {
        in_largest_unit(self.0 as u64, &[("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)])
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let shown = self.show();
        write!(f, "{shown}{}", if shown.ends_with('B') { "" } else { " bytes" })
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let unit_of = |unit: &str| match unit {
            "ns" => Some(1),
            "us" | "µs" | "μs" | "usec" => Some(1_000),
            "ms" | "msec" => Some(1_000_000),
            "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000_000),
            "m" | "min" | "mins" | "minute" | "minutes" => Some(60_000_000_000),
            "h" | "hour" | "hours" => Some(3_600_000_000_000),
            _ => None,
        };
        quantity(text, unit_of).map(Self::from_nanos).ok_or_else(|| "a time, such as 30s, 500 ms or 140us".into())
    }

    fn show(&self) -> String {
        let units = [("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000), ("ns", 1)];
        in_largest_unit(self.as_nanos() as u64, &units)
    }
}

impl Value for Option<Duration> {
    fn parse(text: &str) -> Result<Self, String> {
        if tidy(text) == "none" {
            return Ok(None);
        }
        let limit = Duration::parse(text).and_then(|limit| super::within(limit, Duration::ZERO..=super::DAY));
        limit.map(Some).map_err(|expected| format!("none, or {expected}"))
    }

    fn show(&self) -> String {
        self.as_ref().map_or("none".into(), Duration::show)
    }
}

impl Value for usize {
    fn parse(text: &str) -> Result<Self, String> {
        tidy(text).replace('_', "").parse().map_err(|_| "a whole number".into())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match &*tidy(text) {
            "on" | "yes" | "y" | "true" | "1" | "enable" | "enabled" => Ok(true),
            "off" | "no" | "n" | "false" | "0" | "disable" | "disabled" => Ok(false),
            _ => Err("on or off".into()),
        }
    }

    fn show(&self) -> String {
        if *self { "on" } else { "off" }.into()
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn show(&self) -> String {
        self.clone()
    }
}

/// Text that is never shown.
#[derive(Clone)]
pub(crate) struct Hidden(pub String);

impl Value for Hidden {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self(text.into()))
    }

    fn show(&self) -> String {
        if self.0.is_empty() { "" } else { "(hidden)" }.into()
    }
}

/// Names of devices, whose case matters. None means no restriction.
#[derive(Debug, Clone)]
pub(crate) struct Names(pub Vec<String>);

impl Value for Names {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self(text.split([',', ';', ' ', '\t', '"', '\'']).filter(|name| !name.is_empty()).map(Into::into).collect()))
    }

    fn show(&self) -> String {
        self.0.join(",")
    }
}

impl Value for Option<u8> {
    fn parse(text: &str) -> Result<Self, String> {
        match &*tidy(text) {
            "auto" | "-1" => Ok(None),
            number => number.parse().map(Some).map_err(|_| "auto, or a number up to 255".into()),
        }
    }

    fn show(&self) -> String {
        self.map_or("auto".into(), |number| number.to_string())
    }
}

/// An InfiniBand partition key, or none to have it chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct PartitionKey(pub Option<u16>);

impl Value for PartitionKey {
    fn parse(text: &str) -> Result<Self, String> {
        let text = tidy(text);
        if text == "auto" {
            return Ok(Self(None));
        }
        // A bare 12 could be meant as decimal, as hexadecimal, or as an index into the port's table.
        let key = text.strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits, 16).ok());
        key.map(|key| Self(Some(key))).ok_or_else(|| "auto, or a key in hexadecimal, such as 0x8012".into())
    }

    fn show(&self) -> String {
        self.0.map_or("auto".into(), |key| format!("{key:#x}"))
    }
}

impl Value for Option<usize> {
    fn parse(text: &str) -> Result<Self, String> {
        (!text.is_empty()).then(|| usize::parse(text)).transpose()
    }

    fn show(&self) -> String {
        self.as_ref().map(usize::show).unwrap_or_default()
    }
}

/// How the ranks of a job are to find each other.
#[derive(Debug, Clone, Copy, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum LauncherChoice {
    Auto,
    Pmix,
    #[strum(to_string = "pmi-1", serialize = "pmi1", serialize = "pmi")]
    Pmi,
    Torchrun,
    Root,
    None,
}

impl Value for LauncherChoice {
    fn parse(text: &str) -> Result<Self, String> {
        tidy(text).parse().map_err(|_| "one of auto, pmix, pmi-1, torchrun, root and none".into())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for Distance {
    fn parse(text: &str) -> Result<Self, String> {
        let known = tidy(text).parse().ok().filter(|distance| *distance != Self::Unknown);
        known.ok_or_else(|| "one of PIX, PXB, PHB, NODE and SYS".into())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl<T: Named + std::fmt::Display> Value for Allowed<T> {
    fn parse(text: &str) -> Result<Self, String> {
        let expected = || format!("one or more of {}, separated by commas", Self::all());
        let squeezed = |name: &str| name.replace(['-', '_'], "");
        let text = tidy(text);
        let names: Vec<_> = text.split([',', ';', ' ', '\t']).filter(|name| !name.is_empty()).collect();
        let find = |name: &&str| T::EVERY.iter().copied().find(|it| squeezed(&it.to_string()) == squeezed(name));
        match names[..] {
            [] => Err(expected()),
            ["all"] => Ok(Self::all()),
            _ => names.iter().map(find).collect::<Option<_>>().ok_or_else(expected),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::route::Path;

    #[test]
    fn sizes_are_read_as_typed() {
        for text in ["65536", "64k", "64K", " 64 KiB ", "64kb", "'64Ki'", "65_536 bytes", "0.0625M", "65536B"] {
            assert_eq!(Size::parse(text), Ok(Size(65536)), "{text}");
        }
        for text in ["k", "-1", "64q", "1,5M", "1..2", "99999999999T", "1e3", "6 4"] {
            assert!(Size::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_switches_and_lists_are_read_as_typed() {
        for text in ["1.5", "1.5s", "1500 MS", "1500000µs", "0.025 min"] {
            assert_eq!(Duration::parse(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert_eq!([" ON", "Yes", "0", "False"].map(bool::parse), [Ok(true), Ok(true), Ok(false), Ok(false)]);
        let expected: Allowed<Path> = [Path::CudaIpc, Path::Host].into_iter().collect();
        for text in ["cuda-ipc,host", "HOST, CUDA_IPC,", "\"host cudaipc\""] {
            assert_eq!(Allowed::parse(text), Ok(expected), "{text}");
        }
        assert!(Allowed::<Path>::parse("ipc").is_err() && Allowed::<Path>::parse(",").is_err());
    }

    #[test]
    fn a_partition_key_is_hexadecimal_and_says_so() {
        let keys = ["Auto", "0X8012", "12", "0x18012"].map(|text| PartitionKey::parse(text).ok().map(|key| key.0));
        assert_eq!(keys, [Some(None), Some(Some(0x8012)), None, None]);
    }

    #[test]
    fn launchers_and_distances_are_read_as_typed() {
        let launchers = ["PMI", "pmi1", " pmi-1", "Torchrun"].map(|text| LauncherChoice::parse(text).unwrap().show());
        assert_eq!(launchers, ["pmi-1", "pmi-1", "pmi-1", "torchrun"]);
        assert_eq!(Distance::parse(" Phb "), Ok(Distance::Phb));
        assert!(Distance::parse("unknown").is_err());
    }
}
