//! Where a job's root, or a launcher, waits for the ranks.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener};
use std::{io, iter};

use super::cannot_join;
use crate::bootstrap::binding;
use crate::bootstrap::dialer::{Dialer, Retries};
use crate::bootstrap::handshake::Failure;
use crate::bootstrap::host_port::{HostPort, shortened};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Socket, connect_locally};

/// The kernel's limit on the name of a Unix socket.
const MAX_NAME_LEN: usize = 107;

#[derive(Debug, Clone, PartialEq, derive_more::Display)]
pub(super) enum ServerAddress {
    #[display("{at}")]
    Network {
        at: HostPort,
        /// Where the server is if its port was taken, in order. Only a port that nobody chose has these.
        spare_ports: Vec<u16>,
    },
    /// A name in the abstract namespace of Unix sockets: a job on one host needs no free port.
    #[display("@{}", _0.escape_debug())]
    Local(String),
}

impl From<HostPort> for ServerAddress {
    fn from(at: HostPort) -> Self {
        Self::Network { at, spare_ports: Vec::new() }
    }
}

impl ServerAddress {
    pub fn parse(variable: &str, text: &str) -> Result<Self> {
        let server = match text.trim().strip_prefix('@') {
            Some(name) => (1..=MAX_NAME_LEN).contains(&name.len()).then(|| Self::Local(name.into())),
            None => HostPort::parse(text).filter(|at| at.port != 0).map(Self::from),
        };
        server.ok_or_else(|| {
            let text = shortened(text);
            let expected = "host:port, or @name for a job on one host";
            cannot_join(ErrorKind::Config, format_args!("{variable} is {text:?}; expected {expected}"))
        })
    }

    pub fn local_to(job: &str) -> Self {
        Self::Local(format!("gdr-transport-job-{}", &blake3::hash(job.as_bytes()).to_hex()[..32]))
    }

    /// The Unix socket that can stand in for this address, if the server is on this host.
    pub fn on_this_host(&self) -> io::Result<Option<Self>> {
        match self {
            Self::Local(_) => Ok(Some(self.clone())),
            Self::Network { at, .. } => Ok(at.is_here()?.then(|| Self::local_to(&format!("port {}", at.port)))),
        }
    }

    /// Whether the address is this host's, as far as can be told.
    pub fn may_be_here(&self) -> bool {
        !matches!(self.on_this_host(), Ok(None))
    }

    /// Whether someone else may answer at one of its ports, with the server at another.
    pub fn has_spare_ports(&self) -> bool {
        matches!(self, Self::Network { spare_ports, .. } if !spare_ports.is_empty())
    }

    pub fn listen(&self, retries: &Retries) -> io::Result<OwnedFd> {
        match self {
            Self::Local(name) => Ok(UnixListener::bind_addr(&unix::SocketAddr::from_abstract_name(name)?)?.into()),
            Self::Network { at, spare_ports } => {
                let (mut at, mut spare_ports) = (at.clone(), spare_ports.iter());
                loop {
                    match (binding::for_root(&at, retries), spare_ports.next()) {
                        (Err(error), Some(spare)) if error.kind() == io::ErrorKind::AddrInUse => at.port = *spare,
                        (listener, _) => return Ok(listener?.into()),
                    }
                }
            }
        }
    }

    /// Runs `call` on a connection to the server. It resolves the name each time, since a container's may appear only
    /// once it is running. Over TCP the dialer has said its opening.
    pub fn call<T>(
        &self,
        dialer: &mut Dialer,
        mut call: impl FnMut(Socket) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        match self {
            Self::Local(name) => call(Socket::new(connect_locally(name, dialer.deadline)?, dialer.deadline)),
            Self::Network { at, spare_ports } => {
                let mut addresses: Vec<SocketAddr> = Vec::new();
                let resolved = at.resolve()?;
                for port in iter::once(at.port).chain(spare_ports.iter().copied()) {
                    for mut address in resolved.iter().copied() {
                        address.set_port(port);
                        addresses.push(address);
                    }
                }
                // Whoever hangs up may be someone else who has that port, so the spare ports get their turn.
                let call_or_pass_over = |socket| match call(socket) {
                    Err(Failure::Io(error)) if self.has_spare_ports() && error.kind() != io::ErrorKind::TimedOut => {
                        Err(Error::new(ErrorKind::Protocol, error).into())
                    }
                    other => other,
                };
                dialer.round(&addresses, || true, call_or_pass_over)
            }
        }
    }
}
