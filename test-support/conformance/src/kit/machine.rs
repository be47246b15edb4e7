//! Changes that a scenario makes to its own namespaces, or to a guest that is thrown away afterwards.

use std::fs;
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::eventually;
use crate::harness::Rank;

/// Runs a shell script, which stops at its first failure.
#[track_caller]
pub fn shell(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "{script}: {status}");
}

/// Gives this thread, and the threads and programs that it goes on to start, namespaces of their own.
pub fn unshare(namespaces: UnshareFlags) {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(namespaces) }.unwrap();
}

/// Has an interface lose all that it sends, with no sign to either end.
pub fn cut(interface: &str) {
    shell(&format!("tc qdisc add dev {interface} root pfifo limit 0"));
}

/// Two Soft-RoCE devices on a veth pair, which no other scenario uses.
pub struct Fabric(u8);

impl Fabric {
    /// Each scenario has its own `number`, below 64.
    pub fn new(number: u8) -> Self {
        let fabric = Self(number);
        shell(&format!("ip link add {} type veth peer {}", fabric.interface(0), fabric.interface(1)));
        for end in 0..2 {
            let (interface, address, device) = (fabric.interface(end), fabric.address(end), fabric.device(end));
            shell(&format!(
                "ip address add {address}/30 dev {interface}
                 ip link set {interface} mtu 9000 up
                 rdma link add {device} type rxe netdev {interface}"
            ));
        }
        let is_active = |end| fabric.read(end, "state").contains("ACTIVE");
        eventually("both ports are active", || is_active(0) && is_active(1));
        fabric
    }

    /// Rank 0 makes it.
    pub fn shared(rank: &Rank, number: u8) -> Self {
        let fabric = if rank.leads() { Self::new(number) } else { Self::existing(number) };
        rank.meet();
        fabric
    }

    /// The one that another rank has made.
    pub fn existing(number: u8) -> Self {
        Self(number)
    }

    /// Has it lose all packets with no sign to either end, TCP's too, which would otherwise be delivered locally.
    pub fn cut(&self) {
        // A full queue would tell the sender, and TCP would not count its probes.
        let qdiscs = [0, 1].map(|end| format!("qdisc add dev {} root netem loss 100%", self.interface(end)));
        let routes = [0, 1].map(|end| format!("route delete local {} table local", self.address(end)));
        shell(&format!("echo '{}' | tc -batch -; echo '{}' | ip -batch -", qdiscs.join("\n"), routes.join("\n")));
    }

    pub fn device(&self, end: usize) -> String {
        format!("own{}_{end}", self.0)
    }

    pub fn interface(&self, end: usize) -> String {
        format!("wire{}_{end}", self.0)
    }

    pub fn address(&self, end: usize) -> String {
        format!("198.51.100.{}", 4 * usize::from(self.0) + 1 + end)
    }

    pub fn packets_sent(&self, end: usize) -> usize {
        self.read(end, "hw_counters/sent_pkts").trim().parse().unwrap()
    }

    /// The index of the GID that holds this IPv4 address.
    pub fn gid_index(&self, end: usize, address: &str) -> Option<usize> {
        let wanted = address.parse::<std::net::Ipv4Addr>().unwrap().to_ipv6_mapped();
        (0..8).find(|index| self.read(end, &format!("gids/{index}")).trim().parse() == Ok(wanted))
    }

    fn read(&self, end: usize, file: &str) -> String {
        fs::read_to_string(format!("/sys/class/infiniband/{}/ports/1/{file}", self.device(end))).unwrap_or_default()
    }
}
