//! A network that is cut with no sign to either end fails whatever waits on it, within `GDRT_PEER_TIMEOUT`.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use gdr_transport::{Endpoint, ErrorKind, Link, Result};

use super::links::{HOSTS, connect_at, part_hosts};
use crate::harness::{Feature, RIG, Rank, Scenario};
use crate::kit::*;

#[derive(Clone, Copy)]
enum Network {
    /// Between two namespaces.
    Wire,
    /// These Soft-RoCE fabrics, the first of which also carries the control sockets.
    Fabrics(&'static [u8]),
}

pub fn scenarios() -> Vec<Scenario> {
    let over = |label, network, seconds| {
        let scenario = Scenario::variant(everything_that_waits_fails_in_time, label, (network, seconds));
        scenario.needs(Feature::Namespaces).gpu().on_one_host()
    };
    let in_guest = |it: Scenario| it.needs(Feature::SoftRoce).over(&[Link::Rdma]);
    vec![
        over("wire", Network::Wire, 2).over(&[Link::Tcp]),
        in_guest(over("one_card", Network::Fabrics(&[3]), 2)),
        in_guest(over("two_cards", Network::Fabrics(&[4, 5]), 12)).on_request(),
    ]
}

impl Network {
    /// Gives this rank's interface and RDMA devices, and rank 0's address.
    fn lay(self, rank: &Rank) -> (String, String, String) {
        let Self::Fabrics(numbers) = self else {
            part_hosts(rank);
            return ("wire".into(), String::new(), HOSTS[0].into());
        };
        let fabrics: Vec<_> = numbers.iter().map(|number| Fabric::shared(rank, *number)).collect();
        let devices: Vec<_> = fabrics.iter().map(|fabric| fabric.device(rank.index)).collect();
        (fabrics[0].interface(rank.index), devices.join(","), fabrics[0].address(0))
    }

    fn cut(self, rank: &Rank) {
        match self {
            // Each end then drops what arrives, which the other cannot tell from a broken wire.
            Self::Wire => shell("ip address flush dev wire; ip route add 203.0.113.0/24 dev wire"),
            Self::Fabrics(numbers) if rank.leads() => numbers.iter().for_each(|it| Fabric::existing(*it).cut()),
            Self::Fabrics(_) => {}
        }
    }
}

/// Each kind of wait has a connection of its own, so that none is ended by another's traffic.
fn everything_that_waits_fails_in_time(rank: &Rank, (network, seconds): (Network, u64)) {
    let (interface, devices, host) = network.lay(rank);
    let context = context_with(&[
        ("GDRT_INTERFACES", &interface),
        ("GDRT_RDMA_DEVICES", &devices),
        ("GDRT_PEER_TIMEOUT", &format!("{seconds} s")),
        ("GDRT_CLOSE_TIMEOUT", "1 h"),
    ]);
    let [idle, unmatched, busy, closing, late, ordered] = [(); 6].map(|()| connect_at(rank, &context, &host));
    let (payload, stream) = (Payload::new(rank, &context, 1, SMALL), rank.gpu().stream());
    let mut end = End::new(By::Channel, &ordered, &payload, rank.leads());
    end.step(&stream);
    payload.assert_steps(1);
    if !rank.leads() {
        end.step(&stream);
    }
    let receive = idle.options().recv_owned(vec![0u8]);
    let [send, last_send] = [&unmatched, &closing].map(|peer| peer.options().send_owned(vec![0u8; large()]));
    [&unmatched, &closing].iter().for_each(|peer| _ = peer.options().probe().unwrap());
    let block = Block::new(rank, &context, Mem::LibraryHost, large());
    let pass = || if rank.leads() { busy.send(&block.whole()) } else { busy.recv(&mut block.whole()) };
    pass().unwrap();

    let cut_at = OnceLock::new();
    let in_time = |what: &str, peer: &Endpoint, outcome: Result<()>| {
        let waited = Instant::now().saturating_duration_since(*cut_at.wait());
        println!("{what} failed after {waited:.1?}");
        assert_eq!(fails_with(ErrorKind::PeerLost, outcome).peer(), Some(peer.id()), "{what}");
        // The kernel's timers are coarse.
        assert!(waited < Duration::from_secs(seconds) + RIG.allow(Duration::from_secs(2)), "{what}");
    };
    rank.meet();
    thread::scope(|scope| {
        scope.spawn(|| in_time("a receive with no traffic", &idle, receive.wait().0.map(drop)));
        scope.spawn(|| in_time("a send that had no match", &unmatched, send.wait().0.map(drop)));
        scope.spawn(|| in_time("a transfer", &busy, std::iter::repeat_with(pass).try_for_each(|it| it.map(drop))));
        scope.spawn(|| {
            in_time("a close", &closing, closing.close());
            in_time("the send that a close waited for", &closing, last_send.wait().0.map(drop));
        });
        network.cut(rank);
        rank.meet();
        cut_at.set(Instant::now()).unwrap();
        // A connection that has already been found dead refuses the send.
        scope.spawn(|| in_time("a close after a short send", &late, late.send(&[0u8]).and_then(|_| late.close())));
        if !rank.leads() {
            stream.synchronize();
            in_time("a stream's step", &ordered, end.outcome().map(drop));
        }
    });
    rank.meet();
}
