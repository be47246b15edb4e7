//! The address of a PCI function.

use std::path::Path;
use std::str::FromStr;

/// Written `0000:3b:00.0`. Parsing also takes upper case, and a domain that is absent or has up to eight digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug, derive_more::Display)]
#[debug("{self}")]
#[display("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")]
pub(crate) struct BusId {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl BusId {
    /// The function whose directory in sysfs this is.
    pub(crate) fn from_sysfs_path(path: &Path) -> Option<Self> {
        path.file_name()?.to_str()?.parse().ok()
    }

    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        // Vendors number their imaginary switches beyond the five bits that a real device number has.
        Some(Self { domain: hex(domain)?, bus: hex(bus)?, device: hex(device)?, function: hex(function)? })
    }
}

/// Digits only, where `from_str_radix` would also take a sign.
pub(super) fn hex<T: TryFrom<u32>>(digits: &str) -> Option<T> {
    let value = u32::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))?;
    value.try_into().ok()
}

/// As much of someone else's text as an error message should quote.
pub(super) fn excerpt(text: &str) -> String {
    text.chars().take(40).collect()
}

impl FromStr for BusId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let remedy = "write domain:bus:device.function in hexadecimal, as in 0000:3b:00.0";
        Self::parse(text.trim()).ok_or_else(|| format!("{:?} is not a PCI bus id; {remedy}", excerpt(text)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spellings_of_sysfs_nvidia_smi_and_lspci_agree() {
        for text in ["0000:3b:00.1", "00000000:3B:00.1", "3b:00.1", " 0:3b:0.1\n"] {
            assert_eq!(text.parse::<BusId>().unwrap().to_string(), "0000:3b:00.1");
        }
        assert_eq!("10000:e1:00.0".parse::<BusId>().unwrap().to_string(), "10000:e1:00.0");
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "3b", "0000:3b:00", "0000:100:00.0", "0:0:3b:00.0", "+0:3b:00.0", "0000:3g:00.0", ":3b:00.0"] {
            assert!(text.parse::<BusId>().unwrap_err().starts_with(&format!("{text:?} is not a PCI bus id")));
        }
    }
}
