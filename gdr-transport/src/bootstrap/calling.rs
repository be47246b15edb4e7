//! The side that calls.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::address::{Address, ContextId};
use super::directory::{Entry, Turn};
use super::handshake::{self, Failure, Hello};
use super::secret::{Secret, Source};
use super::{Host, Way, local_name};
use crate::engine::Attachment;
use crate::error::{Error, ErrorKind, Result};
use crate::link::shm::Shm;
use crate::os::Socket;
use crate::route::Link;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

impl Host {
    pub(super) fn connect(&self, host_port: &str) -> Result<Attachment> {
        let secret = self.load_shared_secret()?;
        let unusable = |error| {
            Error::new(
                ErrorKind::InvalidArgument,
                format_args!("cannot connect to {host_port:?} (expected host:port): {error}"),
            )
        };
        let addresses: Vec<_> = host_port.trim().to_socket_addrs().map_err(unusable)?.collect();
        self.keep_trying(&format!("{host_port:?}"), |deadline| {
            let mut failure = Failure::Io(io::ErrorKind::AddrNotAvailable.into());
            for address in &addresses {
                // A share of the time each, so that an address that swallows packets does not use it all.
                let patience = deadline.saturating_duration_since(Instant::now()) / addresses.len() as u32;
                match TcpStream::connect_timeout(address, patience.max(FIRST_PAUSE)) {
                    Ok(stream) => return self.call_door(stream, secret, deadline),
                    Err(error) => failure = error.into(),
                }
            }
            Err(failure)
        })
    }

    pub(super) fn connect_to(&self, address: &Address) -> Result<Attachment> {
        let other = address.0.context;
        self.keep_trying("the address", |deadline| match self.directory.turn_to_call(&self.engine, other, deadline) {
            Turn::Connected(attachment) => Ok(attachment),
            Turn::TimedOut => Err(io::Error::from(io::ErrorKind::TimedOut).into()),
            Turn::Call => {
                let called = if other == self.id { self.call_self() } else { self.call_address(address, deadline) };
                let stands = self.directory.end(other, Entry::Calling, called.as_ref().ok().map(|it| it.peer));
                if stands { called } else { Err(crossed()) }
            }
        })
    }

    fn keep_trying(&self, whom: &str, attempt: impl Fn(Instant) -> Result<Attachment, Failure>) -> Result<Attachment> {
        let timeout = self.engine.settings().connect_timeout;
        let (deadline, mut pause) = (Instant::now() + timeout, FIRST_PAUSE);
        loop {
            self.engine.check_open()?;
            match attempt(deadline) {
                Ok(attachment) => return Ok(attachment),
                Err(Failure::Fatal(error)) => {
                    return Err(Error::new(error.kind(), format_args!("cannot connect to {whom}: {error}")));
                }
                Err(Failure::Io(error)) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(Error::system(format_args!("connect to {whom}"))(error));
                }
                Err(Failure::Io(error)) if Instant::now() + pause >= deadline => {
                    let text = format!("cannot connect to {whom} within {timeout:?} (GDRT_CONNECT_TIMEOUT): {error}");
                    return Err(Error::new(ErrorKind::Timeout, text));
                }
                Err(Failure::Io(_)) => std::thread::sleep(pause),
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// The port only says who is there. If that context can be reached on this host, the call is made again that way.
    fn call_door(&self, stream: TcpStream, secret: &Secret, deadline: Instant) -> Result<Attachment, Failure> {
        stream.set_nodelay(true)?;
        let socket = Socket::new(stream, deadline);
        let theirs = self.greet(&socket, secret, 0)?;
        if self.both_allow(&theirs, Link::Shm)
            && let Ok(local) = call_locally(theirs.context, deadline)
        {
            let theirs = self.greet(&local, secret, theirs.door.get())?;
            return self.join(local, Way::Local, &theirs, false);
        }
        self.join(socket, Way::Network, &theirs, false)
    }

    fn call_address(&self, address: &Address, deadline: Instant) -> Result<Attachment, Failure> {
        let socket = call_locally(address.0.context, deadline).map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => {
                Error::new(ErrorKind::PeerLost, "its context is closed, or not on this host and network namespace")
                    .into()
            }
            _ => Failure::Io(error),
        })?;
        let theirs = self.greet(&socket, &Secret::new(&address.0.token, Source::Address), 0)?;
        self.join(socket, Way::Local, &theirs, true)
    }

    /// Needs no link to be allowed, since nothing leaves the context.
    fn call_self(&self) -> Result<Attachment, Failure> {
        let settings = self.engine.settings();
        let carrier = Box::new(Shm::looped(settings.staging_size.0)?);
        Ok(self.engine.add_peer(carrier, Hello::new(settings, self.id, 0).terms(), true)?)
    }

    fn greet(&self, socket: &Socket, secret: &Secret, door: u64) -> Result<Hello, Failure> {
        self.engine.check_room_for_peer()?;
        let settings = self.engine.settings();
        handshake::call(socket, secret, &settings.job)?;
        socket.write(&Hello::new(settings, self.id, door))?;
        let theirs: Hello = socket.read()?;
        match theirs.admission {
            Hello::ADMITTED => Ok(theirs),
            Hello::CROSSED => Err(crossed()),
            Hello::FULL => {
                Err(Error::new(ErrorKind::Limit, "it has as many peers as its GDRT_MAX_PEERS allows").into())
            }
            _ => Err(Error::new(ErrorKind::Closed, "it has stopped accepting").into()),
        }
    }

    fn join(&self, socket: Socket, way: Way, theirs: &Hello, kept: bool) -> Result<Attachment, Failure> {
        Ok(self.engine.add_peer(self.establish(socket, way, theirs)?, theirs.terms(), kept)?)
    }
}

fn call_locally(context: ContextId, deadline: Instant) -> io::Result<Socket> {
    Ok(Socket::new(UnixStream::connect_addr(&local_name(context)?)?, deadline))
}

fn crossed() -> Failure {
    io::Error::other("the peer's own call to this context did not complete").into()
}
