//! A port's global identifiers, and which of them to use.

use std::net::{IpAddr, Ipv6Addr};

use gdr_rdma_core_sys as sys;
use zerocopy::TryFromBytes;

use super::device::Device;
use super::error::{Error, Result, status};
use super::port::{LinkLayer, Port};
use crate::os::Interface;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, strum::Display)]
#[repr(u8)]
pub(crate) enum GidKind {
    InfiniBand = 0,
    #[strum(to_string = "RoCE v1")]
    RoceV1 = 1,
    #[strum(to_string = "RoCE v2")]
    RoceV2 = 2,
}

/// An occupied slot of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{} ({kind}, index {index})", address.to_canonical())]
pub(crate) struct Gid {
    pub(crate) index: u8,
    pub(crate) kind: GidKind,
    /// An IPv4 address is in its mapped form; `to_canonical` recovers it.
    pub(crate) address: Ipv6Addr,
}

impl Gid {
    /// Drivers mark an empty slot with zeros, alone or after the default subnet prefix.
    fn is_empty(&self) -> bool {
        matches!(self.address.segments(), [0 | 0xfe80, 0, 0, 0, 0, 0, 0, 0])
    }

    /// Private ranges count as routable: they are what clusters use.
    fn is_routable(&self) -> bool {
        match self.address.to_canonical() {
            IpAddr::V4(address) => !address.is_link_local() && !address.is_loopback(),
            IpAddr::V6(address) => !address.is_unicast_link_local() && !address.is_loopback(),
        }
    }
}

/// The entry at index `wanted`, if given. Otherwise the best: routable before link-local, then an address of one of
/// `interfaces`, then RoCE v2 before v1, then IPv4 before IPv6, then the lowest index.
///
/// A device that containers share lists the GIDs of all their network namespaces, and `interfaces` tells ours.
pub(crate) fn choose_gid(table: &[Gid], wanted: Option<u32>, interfaces: &[Interface]) -> Result<Gid> {
    let rank = |gid: &&Gid| {
        let address = gid.address.to_canonical();
        let is_ours = interfaces.iter().any(|interface| interface.address == address);
        (!gid.is_routable(), !is_ours, gid.kind == GidKind::RoceV1, address.is_ipv6(), gid.index)
    };
    let Some(best) = table.iter().min_by_key(rank) else {
        return Err(Error::new("the port has no GID".into())
            .with_remedy("give its network interface an IP address, in this network namespace"));
    };
    let Some(wanted) = wanted else { return Ok(*best) };
    table.iter().copied().find(|gid| u32::from(gid.index) == wanted).ok_or_else(|| {
        let entries: Vec<_> = table.iter().map(Gid::to_string).collect();
        Error::new(format!("the port has no GID at index {wanted}, only {}", entries.join(", ")))
            .with_remedy("name one of those indices, or none to have it chosen")
    })
}

impl Device {
    /// The occupied slots among the first 256, which are all that an address vector can name.
    ///
    /// A slot that cannot be read is left out.
    pub(crate) fn gids(&self, port: &Port) -> Vec<Gid> {
        let indices = (0..=u8::MAX).take(port.gid_slots as usize);
        indices.filter_map(|index| self.gid(port, index)).filter(|gid| !gid.is_empty()).collect()
    }

    fn gid(&self, port: &Port, index: u8) -> Option<Gid> {
        let Some(query) = self.library._ibv_query_gid_ex else { return self.gid_through_sysfs(port, index) };
        let mut raw = sys::ibv_gid_entry::default();
        let size = size_of_val(&raw);
        // SAFETY: the context is open and `raw` has the size that is passed.
        status(unsafe { query(self.context.as_ptr(), port.number.into(), index.into(), &mut raw, 0, size) }).ok()?;
        let kind = match raw.gid_type {
            sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            _ => GidKind::InfiniBand,
        };
        Some(Gid { index, kind, address: raw.gid.raw.into() })
    }

    /// For releases of rdma-core that have no verb to tell a GID's kind.
    pub(super) fn gid_through_sysfs(&self, port: &Port, index: u8) -> Option<Gid> {
        let mut raw = sys::ibv_gid::default();
        // SAFETY: the context is open and `raw` is a valid place for the result.
        status(unsafe { (self.library.ibv_query_gid)(self.context.as_ptr(), port.number, index.into(), &mut raw) })
            .ok()?;
        let kind_file = self.class_path.join(format!("ports/{}/gid_attrs/types/{index}", port.number));
        let kind = match port.link_layer {
            LinkLayer::InfiniBand => GidKind::InfiniBand,
            _ if std::fs::read_to_string(kind_file).is_ok_and(|kind| kind.contains("v2")) => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        Some(Gid { index, kind, address: raw.raw.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    fn gid(index: u8, kind: GidKind, address: &str) -> Gid {
        Gid { index, kind, address: address.parse().unwrap() }
    }

    /// Each address as a v1 entry followed by a v2 entry, as the kernel lists them.
    fn pairs(addresses: &[(u8, &str)]) -> Vec<Gid> {
        addresses.iter().flat_map(|&(at, address)| [gid(at, RoceV1, address), gid(at + 1, RoceV2, address)]).collect()
    }

    fn chosen(table: &[Gid]) -> u8 {
        choose_gid(table, None, &[]).unwrap().index
    }

    #[test]
    fn a_private_ipv4_v2_entry_beats_link_local_and_ipv6() {
        for private in ["::ffff:10.1.2.3", "::ffff:172.16.0.9", "::ffff:192.168.0.9"] {
            assert_eq!(chosen(&pairs(&[(0, "fe80::1"), (2, "2001:db8::1"), (4, private)])), 5);
        }
    }

    #[test]
    fn an_address_of_this_namespace_beats_the_hosts_and_another_pods() {
        let table = pairs(&[(0, "fe80::1"), (2, "::ffff:10.0.0.1"), (4, "::ffff:10.0.0.7"), (6, "fd00::8")]);
        for (own, index) in [("10.0.0.7", 5), ("fd00::8", 7), ("192.0.2.1", 3)] {
            let interface = Interface { address: own.parse().unwrap(), prefix_len: 24, index: 2 };
            assert_eq!(choose_gid(&table, None, &[interface]).unwrap().index, index);
        }
    }

    #[test]
    fn holes_do_not_shift_the_index() {
        let table = pairs(&[(4, "fe80::1"), (10, "::ffff:10.0.0.1")]);
        assert_eq!(chosen(&table), 11);
        assert_eq!(choose_gid(&table, Some(4), &[]).unwrap(), table[0]);
    }

    #[test]
    fn an_ipv6_only_port_uses_its_routable_address() {
        assert_eq!(chosen(&pairs(&[(0, "fe80::1"), (2, "fd00::1")])), 3);
    }

    #[test]
    fn link_local_addresses_come_last() {
        assert_eq!(chosen(&pairs(&[(0, "::ffff:169.254.0.1"), (2, "2001:db8::1")])), 3);
        assert_eq!(chosen(&[gid(0, RoceV2, "fe80::1"), gid(1, RoceV1, "::ffff:10.0.0.1")]), 1);
        assert_eq!(chosen(&pairs(&[(0, "fe80::1")])), 1);
    }

    #[test]
    fn infiniband_uses_its_first_entry() {
        assert_eq!(chosen(&[gid(0, InfiniBand, "fe80::9"), gid(1, InfiniBand, "fe80::2")]), 0);
    }

    #[test]
    fn a_bad_override_lists_the_table() {
        for wanted in [0, 256 + 2] {
            let error = choose_gid(&pairs(&[(2, "::ffff:10.0.0.1")]), Some(wanted), &[]).unwrap_err();
            let table = "10.0.0.1 (RoCE v1, index 2), 10.0.0.1 (RoCE v2, index 3)";
            assert_eq!(error.cause, format!("the port has no GID at index {wanted}, only {table}"));
        }
    }

    #[test]
    fn an_empty_table_is_an_error() {
        assert_eq!(choose_gid(&[], None, &[]).unwrap_err().cause, "the port has no GID");
    }

    #[test]
    fn both_marks_of_an_empty_slot_are_recognised() {
        assert_eq!(["::", "fe80::", "fe80::1"].map(|address| gid(0, RoceV1, address).is_empty()), [true, true, false]);
    }
}
