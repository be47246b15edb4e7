//! Relays between a scenario's own ranks, and what the scenarios have to know of an address's layout.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::{fmt, thread};

use gdr_transport::Address;
use serde::{Deserialize, Serialize};

/// How every address begins.
pub const ADDRESS_MAGIC: &[u8] = b"gdrA";
const CONTEXT: std::ops::Range<usize> = 4..20;
pub const TOKEN_AT: usize = 20;
const PORT_AT: usize = 53;

/// A connection of either kind. Only calls that are the same for both are made on it.
pub type Stream = UnixStream;

/// Where one of the scenario's ranks listens. It prints as `GDRT_ROOT` and `connect` take it.
#[derive(Clone, Serialize, Deserialize)]
pub enum Place {
    /// On loopback.
    Port(u16),
    /// In the abstract namespace.
    Name(String),
}

impl Place {
    pub fn new_name() -> Self {
        Self::Name(format!("conformance-{:x}", fastrand::u128(..) ^ u128::from(std::process::id())))
    }

    pub fn port_behind(address: &[u8]) -> Self {
        Self::Port(u16::from_le_bytes([address[PORT_AT], address[PORT_AT + 1]]))
    }

    pub fn socket_behind(address: &Address) -> Self {
        Self::Name(format!("gdr-transport-{}", &address.to_hex()[2 * CONTEXT.start..2 * CONTEXT.end]))
    }

    pub fn dial(&self) -> io::Result<Stream> {
        match self {
            Self::Port(port) => TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).map(|it| OwnedFd::from(it).into()),
            Self::Name(name) => UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?),
        }
    }

    /// A new place of the same kind, which leads here. `up` carries each caller's bytes, and `down` the answers.
    pub fn relay(&self, up: impl Carry, down: impl Carry) -> Self {
        let (listener, place): (OwnedFd, _) = match (self, Self::new_name()) {
            (Self::Name(_), Self::Name(name)) => (
                UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap().into(),
                Self::Name(name),
            ),
            _ => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
                let port = listener.local_addr().unwrap().port();
                (listener.into(), Self::Port(port))
            }
        };
        let target = self.clone();
        thread::spawn(move || {
            loop {
                let caller = Stream::from(rustix::net::accept(&listener).unwrap());
                let Ok(answerer) = target.dial() else { continue };
                start_carrying(up.clone(), &caller, &answerer);
                start_carrying(down.clone(), &answerer, &caller);
            }
        });
        place
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "127.0.0.1:{port}"),
            Self::Name(name) => write!(f, "@{name}"),
        }
    }
}

/// Takes bytes from the first stream to the second, until either ends.
pub trait Carry: Fn(&Stream, &Stream) -> io::Result<()> + Clone + Send + 'static {}
impl<F: Fn(&Stream, &Stream) -> io::Result<()> + Clone + Send + 'static> Carry for F {}

fn start_carrying(carry: impl Carry, from: &Stream, to: &Stream) {
    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    _ = rustix::net::sockopt::set_tcp_nodelay(&to, true);
    thread::spawn(move || {
        _ = carry(&from, &to);
        _ = to.shutdown(Shutdown::Write);
    });
}

pub fn faithfully(from: &Stream, to: &Stream) -> io::Result<()> {
    in_pieces::<16384>(from, to, |_| {})
}

pub fn in_pieces<const N: usize>(mut from: &Stream, mut to: &Stream, see: impl Fn(&[u8])) -> io::Result<()> {
    let mut piece = [0; N];
    while let len @ 1.. = from.read(&mut piece)? {
        see(&piece[..len]);
        to.write_all(&piece[..len])?;
    }
    Ok(())
}

/// All that has passed the taps made from it.
#[derive(Clone, Default)]
pub struct Recording(Arc<Mutex<Vec<u8>>>);

impl Recording {
    pub fn tap(&self) -> impl Carry {
        let bytes = Arc::clone(&self.0);
        move |from: &Stream, to: &Stream| in_pieces::<16384>(from, to, |piece| bytes.lock().unwrap().extend(piece))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.lock().unwrap().clone()
    }
}

/// Has callers of the address go through a relay, if they call by TCP.
pub fn divert(address: &mut [u8], up: impl Carry, down: impl Carry) {
    let Place::Port(port) = Place::port_behind(address).relay(up, down) else { unreachable!("it is of the same kind") };
    address[PORT_AT..][..2].copy_from_slice(&port.to_le_bytes());
    reseal(address);
}

/// Puts the checksum of an altered address right.
pub fn reseal(address: &mut [u8]) {
    let (fields, checksum) = address.split_last_chunk_mut::<4>().unwrap();
    checksum.copy_from_slice(&blake3::hash(fields).as_bytes()[..4]);
}
