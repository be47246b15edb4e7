//! The address by which a context can be reached.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{cmp, fmt, iter};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::{Error, ErrorKind, Result};

/// Names a context. It is random, since neither a pid nor a host name is unique.
pub(crate) type ContextId = [u8; 16];

const MAGIC: [u8; 4] = *b"gdrA";
const CHECKSUM_LEN: usize = 4;
/// The most hosts that are read from an address. No more fit unless some are repeated.
pub(super) const MAX_HOSTS: usize = 49;

/// The first byte of an entry that holds an IPv4 address.
const WHOLE_IPV4: u8 = 4;
/// The first byte of an entry that holds an IPv6 address.
const WHOLE_IPV6: u8 = 16;
/// The first byte of an entry that holds 16 bits, which say where an IPv6 address differs from the one before it, and
/// then the bytes that differ. The addresses of one machine have most in common.
const CHANGED_IPV6: u8 = 1;

#[derive(Clone, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Fields {
    magic: [u8; 4],
    pub context: ContextId,
    pub token: [u8; 32],
    pub links: u8,
    /// 0 if the context takes no calls by TCP.
    port: U16,
    /// An entry for each IP address, best first. The rest is zero.
    hosts: [u8; 196],
    /// Not 0 if `hosts` had no room for some.
    is_partial: u8,
    checksum: [u8; CHECKSUM_LEN],
}

impl Fields {
    pub fn sealed(&self) -> Self {
        let digest = blake3::hash(&self.as_bytes()[..Address::LEN - CHECKSUM_LEN]);
        Self { checksum: *digest.as_bytes().first_chunk().expect("a digest is longer"), ..*self }
    }
}

/// What a peer needs to connect to a context, from [`Context::address`](crate::Context::address).
///
/// It is opaque, has a fixed length, and holds a secret: pass it as you would a password. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("Address {{ context: {:?}, .. }}", hex(&_0.context[..4]))]
pub struct Address(pub(super) Fields);

impl Address {
    /// The length of [`as_bytes`](Self::as_bytes).
    pub const LEN: usize = size_of::<Fields>();

    /// It keeps as many of `hosts` as fit: 39 of IPv4, or from 11 to about 45 of IPv6, by how alike they are.
    pub(super) fn new(context: ContextId, token: [u8; 32], links: u8, port: u16, hosts: &[IpAddr]) -> Self {
        let mut fields = Fields { magic: MAGIC, context, token, links, port: port.into(), ..Fields::new_zeroed() };
        let (mut room, mut previous) = (&mut fields.hosts[..], [0; 16]);
        for host in hosts {
            let entry = entry_for(host, &previous);
            let Some(place) = room.split_off_mut(..entry.len()) else {
                fields.is_partial = 1;
                continue;
            };
            place.copy_from_slice(&entry);
            if let IpAddr::V6(host) = host {
                previous = host.octets();
            }
        }
        Self(fields.sealed())
    }

    /// The same address, with `best` as the first hosts to try.
    pub(crate) fn preferring(&self, best: impl IntoIterator<Item = IpAddr>) -> Self {
        let Fields { context, token, links, port, is_partial, .. } = self.0;
        let mut seen = HashSet::new();
        let hosts: Vec<_> = best.into_iter().chain(self.hosts()).filter(|host| seen.insert(*host)).collect();
        let Self(mut fields) = Self::new(context, token, links, port.get(), &hosts);
        fields.is_partial |= is_partial;
        Self(fields.sealed())
    }

    /// Whether the context takes calls at IP addresses for which there was no room.
    pub(crate) fn is_partial(&self) -> bool {
        self.0.is_partial != 0
    }

    /// Best first.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = IpAddr> {
        let (mut rest, mut v6) = (&self.0.hosts[..], [0; 16]);
        let hosts = iter::from_fn(move || {
            let mask = match *rest.split_off_first()? {
                WHOLE_IPV4 => return <[u8; 4]>::try_from(rest.split_off(..4)?).ok().map(IpAddr::from),
                WHOLE_IPV6 => u16::MAX,
                CHANGED_IPV6 => u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?),
                _ => return None,
            };
            for at in (0..v6.len()).filter(|at| mask >> at & 1 != 0) {
                v6[at] = *rest.split_off_first()?;
            }
            Some(v6.into())
        });
        hosts.take(MAX_HOSTS)
    }

    pub(crate) fn context_id(&self) -> ContextId {
        self.0.context
    }

    /// Where to call by TCP, best first. Only a context that is known to be `local` is tried on loopback.
    pub(super) fn sockets(&self, local: bool) -> Vec<SocketAddr> {
        let hosts = local.then_some(Ipv4Addr::LOCALHOST.into()).into_iter().chain(self.hosts());
        let port = self.0.port.get();
        hosts.filter(|host| port != 0 && !host.is_unspecified()).map(|host| SocketAddr::new(host, port)).collect()
    }

    /// The address as bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wrong_length = |_| invalid(format_args!("it has {} bytes, not {}", bytes.len(), Self::LEN));
        let fields = Fields::read_from_bytes(bytes).map_err(wrong_length)?;
        if fields.magic != MAGIC || fields != fields.sealed() {
            return Err(invalid("its bytes are damaged, or are something else"));
        }
        Ok(Self(fields))
    }

    /// The address as one word of text.
    pub fn to_hex(&self) -> String {
        hex(self.as_bytes())
    }

    /// Reads what [`to_hex`](Self::to_hex) gave, in either case and with space around it.
    pub fn from_hex(text: &str) -> Result<Self> {
        let digits = text.trim().chars().take(2 * Self::LEN + 2).map(|digit| digit.to_digit(16));
        let digits: Vec<u32> = digits.collect::<Option<_>>().ok_or_else(|| invalid("it is not hexadecimal"))?;
        if digits.len() != 2 * Self::LEN {
            return Err(invalid(format_args!("it has {} digits, not {}", text.trim().len(), 2 * Self::LEN)));
        }
        Self::from_bytes(&digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect::<Vec<_>>())
    }
}

/// How `host` is written after the IPv6 address `previous`.
fn entry_for(host: &IpAddr, previous: &[u8; 16]) -> Vec<u8> {
    let octets = match host {
        IpAddr::V4(host) => return [&[WHOLE_IPV4], &host.octets()[..]].concat(),
        IpAddr::V6(host) => host.octets(),
    };
    let changed = || (0..octets.len()).filter(|at| octets[*at] != previous[*at]);
    let mask: u16 = changed().map(|at| 1 << at).sum();
    let changes = iter::once(CHANGED_IPV6).chain(mask.to_le_bytes()).chain(changed().map(|at| octets[at])).collect();
    cmp::min_by_key([&[WHOLE_IPV6], &octets[..]].concat(), changes, Vec::len)
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn invalid(why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, format_args!("not an address of gdr-transport: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_keeps_the_best_hosts_that_fit() {
        let hosts: Vec<IpAddr> = (1..=60).map(|n| Ipv4Addr::new(10, 0, n, 1).into()).collect();
        let address = Address::new([1; 16], [2; 32], 7, 80, &hosts);
        assert!(address.hosts().eq(hosts[..39].iter().copied()));
        let best = "2001:db8::1".parse().unwrap();
        assert!(address.preferring(Some(best)).hosts().eq([best].into_iter().chain(hosts[..37].iter().copied())));
        assert!(address.preferring(Some(hosts[1])).hosts().take(3).eq([hosts[1], hosts[0], hosts[2]]));
        assert_eq!(address.preferring(None), address);
        assert!(address.is_partial() && !Address::new([1; 16], [2; 32], 7, 80, &hosts[..39]).is_partial());
    }

    #[test]
    fn an_address_keeps_dozens_of_ipv6_hosts_that_are_alike_and_eleven_of_any() {
        let alike = (1..=40).map(|n| IpAddr::from([0xfd30, n, 0, 0, 0, 0, 0, 1]));
        let others = ["192.0.2.1", "2001:db8::1"].map(|host| host.parse().unwrap());
        for hosts in [alike.chain(others).collect::<Vec<_>>(), (1..=11).map(|n| [n; 16].into()).collect()] {
            let address = Address::new([1; 16], [2; 32], 7, 80, &hosts);
            assert_eq!(address.hosts().collect::<Vec<_>>(), hosts);
        }
    }

    #[test]
    fn an_address_survives_text_and_shows_damage_but_not_its_token() {
        let address =
            Address::new([1; 16], [0xab; 32], 7, 80, &["192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap()]);
        assert_eq!(format!("{:?}", address.sockets(true)), "[127.0.0.1:80, 192.0.2.1:80, [2001:db8::1]:80]");
        assert_eq!(Address::from_hex(&format!(" {}\r\n", address.to_hex().to_uppercase())).unwrap(), address);
        assert!(!format!("{address:?}").contains("ab"));
        for at in 0..Address::LEN {
            let mut damaged = address.as_bytes().to_vec();
            damaged[at] ^= 1;
            assert!(Address::from_bytes(&damaged).is_err());
        }
        assert!(Address::from_hex("é").is_err() && Address::from_hex(&address.to_hex()[1..]).is_err());
    }
}
