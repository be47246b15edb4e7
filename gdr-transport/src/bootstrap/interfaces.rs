//! The IP addresses at which a context that has given out its address can be called.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};

use crate::error::{Error, ErrorKind, Result};

/// A listener on a free port, and the addresses to publish for it, best first. `named` restricts the interfaces.
pub(super) fn listen(named: &[String]) -> Result<(TcpListener, Vec<IpAddr>)> {
    let mut interfaces = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    // A link-local IPv6 address means nothing without the caller's own interface number.
    interfaces.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    if let Some(missing) = named.iter().find(|name| interfaces.iter().all(|it| it.name != **name)) {
        let mut present: Vec<_> = interfaces.iter().map(|interface| &*interface.name).collect();
        present.sort_unstable();
        present.dedup();
        let text = format!("GDRT_INTERFACES names {missing:?}, but only these have an address: {}", present.join(", "));
        return Err(Error::new(ErrorKind::Config, text));
    }
    interfaces.retain(|it| if named.is_empty() { !it.is_loopback() } else { named.contains(&it.name) });
    // Every host with containers has the same bridge addresses, which lead a caller back to itself.
    let is_bridge = |name: &str| ["docker", "virbr", "br-", "cni"].iter().any(|prefix| name.starts_with(prefix));
    interfaces
        .sort_by_key(|it| (named.iter().position(|name| *name == it.name), is_bridge(&it.name), it.ip().is_ipv6()));
    let mut addresses: Vec<_> = interfaces.iter().map(|interface| interface.ip()).collect();

    let listener = if named.len() == 1 {
        addresses.truncate(1);
        TcpListener::bind((addresses[0], 0))
    } else {
        listen_everywhere()
    };
    Ok((listener.map_err(Error::system("listen on a TCP port"))?, addresses))
}

fn listen_everywhere() -> std::io::Result<TcpListener> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};
    let both_families = || {
        let socket = socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_ipv6_v6only(&socket, false)?;
        bind(&socket, &std::net::SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0))).map(|()| TcpListener::from(socket))
    };
    both_families().or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)))
}
