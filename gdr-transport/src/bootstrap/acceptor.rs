//! Accepts connections on one socket, and runs each handshake in a short-lived thread.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};

use crate::os::{Signal, Socket};

/// Past this many unproven callers the oldest is hung up on, so silent ones cannot keep a true peer out.
const MAX_STRANGERS: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The callers that have yet to prove the secret, oldest first, each with a way to hang up on it.
type Strangers = Arc<Mutex<BTreeMap<u64, OwnedFd>>>;

/// Counts a caller as unproven until it is dropped.
pub(super) struct Stranger(Strangers, u64);

impl Drop for Stranger {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

/// Stops listening when dropped.
pub(super) struct Acceptor {
    stop: Arc<Signal>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    pub fn start(listener: OwnedFd, answer: impl Fn(Socket, Stranger) + Send + Sync + 'static) -> io::Result<Self> {
        // The largest backlog that the system allows, since a whole job may call at once.
        rustix::net::listen(&listener, i32::MAX)?;
        rustix::io::ioctl_fionbio(&listener, true)?;
        let stop = Arc::new(Signal::new()?);
        let thread = thread::Builder::new().name("gdrt-accept".into()).spawn({
            let stop = Arc::clone(&stop);
            move || run(&listener, &stop, &Arc::new(answer))
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.stop.raise();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run(listener: &OwnedFd, stop: &Signal, answer: &Arc<impl Fn(Socket, Stranger) + Send + Sync + 'static>) {
    let strangers = Strangers::default();
    for number in 0.. {
        let mut watched = [PollFd::new(stop, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
            break;
        }
        let started = match accept_with(listener, SocketFlags::CLOEXEC) {
            Ok(connection) => start_handshake(connection, number, &strangers, Arc::clone(answer)),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(()),
            Err(error) => Err(error.into()),
        };
        if let Err(error) = started {
            tracing::warn!(%error, "cannot accept a connection");
            hang_up_on_oldest(&strangers);
            thread::sleep(Duration::from_millis(10));
        }
    }
    // A forked child may hold a copy of the socket, so closing ours would not free the port.
    _ = shutdown(listener, Shutdown::Both);
    while hang_up_on_oldest(&strangers) {}
}

fn start_handshake(
    connection: OwnedFd,
    number: u64,
    strangers: &Strangers,
    answer: Arc<impl Fn(Socket, Stranger) + Send + Sync + 'static>,
) -> io::Result<()> {
    if strangers.lock().len() >= MAX_STRANGERS {
        hang_up_on_oldest(strangers);
    }
    strangers.lock().insert(number, connection.as_fd().try_clone_to_owned()?);
    let stranger = Stranger(Arc::clone(strangers), number);
    let socket = Socket::new(connection, Instant::now() + HANDSHAKE_TIMEOUT);
    thread::Builder::new().name("gdrt-handshake".into()).spawn(move || answer(socket, stranger)).map(drop)
}

fn hang_up_on_oldest(strangers: &Strangers) -> bool {
    strangers.lock().pop_first().map(|(_, connection)| shutdown(connection, Shutdown::Both)).is_some()
}
