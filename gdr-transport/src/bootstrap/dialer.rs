//! Finds which of a peer's TCP addresses leads to it.
//!
//! Many of a host's addresses lead nowhere, so they are tried side by side, the better ones with a head start. An
//! address wins by answering, since a proxy may take connections for a host that it cannot reach.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use smart_default::SmartDefault;

use super::handshake::{Failure, WAITING_STEP};
use crate::error::{Error, ErrorKind, is_out_of_descriptors};
use crate::os::Socket;

/// The most addresses that are tried for one peer.
const MAX_ADDRESSES: usize = 64;
/// The most addresses that an error lists.
const MAX_LISTED: usize = 12;
/// The first address's head start. Each later one gets half as much, so all have started after twice this time.
const HEAD_START: Duration = Duration::from_millis(50);
/// The head start of an address that has connected. A busy peer would otherwise be called at all of its addresses.
const TIME_TO_ANSWER: Duration = Duration::from_millis(250);
/// How long an address has to connect at first. TCP repeats a lost SYN after a second.
const TIME_TO_CONNECT: Duration = Duration::from_millis(1200);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The pauses between tries at something that may work later.
pub(super) struct Retries {
    began: Instant,
    pub deadline: Instant,
}

impl Retries {
    pub fn new(timeout: Duration) -> Self {
        let began = Instant::now();
        Self { began, deadline: began + timeout }
    }

    /// Pauses, or returns false if there is no time for another try. Pauses grow, since a whole job may be waiting.
    pub fn pause(&self) -> bool {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left < SHORTEST_PAUSE {
            return false;
        }
        thread::sleep((self.began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(left / 2));
        true
    }
}

struct Attempt {
    address: SocketAddr,
    socket: Socket,
    /// When it must have connected. `None` once it has: a stopped peer may take until the deadline to answer.
    connect_by: Option<Instant>,
}

#[derive(SmartDefault)]
pub(super) struct Dialer {
    /// What is said on each connection to draw an answer. If it is empty, connecting is enough.
    opening: &'static [u8],
    #[default(Instant::now())]
    began: Instant,
    #[default(Instant::now())]
    pub deadline: Instant,
    untried: VecDeque<SocketAddr>,
    /// Oldest first. They carry over from one round to the next.
    attempts: Vec<Attempt>,
    #[default(Instant::now())]
    next_start: Instant,
    head_start: Duration,
    /// Whether any address has ever taken a connection.
    has_connected: bool,
    /// Each address of the round, and why it last failed.
    failures: Vec<(SocketAddr, Option<io::Error>)>,
}

impl Dialer {
    pub fn new(opening: &'static [u8], deadline: Instant) -> Self {
        Self { opening, deadline, ..Self::default() }
    }

    /// Tries each address once, and runs `call` on the first that answers and does not turn out to be someone else.
    ///
    /// The error lists what was tried. It is `ConnectionRefused` if nobody listens at any address that has a route,
    /// and otherwise `HostUnreachable` if none has ever taken a connection.
    pub fn round<T>(
        &mut self,
        addresses: &[SocketAddr],
        is_wanted: impl Fn() -> bool,
        mut call: impl FnMut(Socket) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.begin_round(&addresses[..addresses.len().min(MAX_ADDRESSES)]);
        let mut stranger = None;
        while let Some(Attempt { address, socket, .. }) = self.next_answer(&is_wanted)? {
            match call(socket) {
                Err(Failure::Fatal(error))
                    if matches!(error.kind(), ErrorKind::Authentication | ErrorKind::Protocol) =>
                {
                    self.note(address, io::Error::other("the handshake failed"));
                    stranger.get_or_insert(error);
                }
                Err(Failure::Io(error)) => return Err(io::Error::other(format!("at {address}: {error}")).into()),
                other => return other,
            }
        }
        match stranger {
            Some(error) if self.failures.len() == 1 => Err(error.into()),
            Some(error) => Err(Error::new(error.kind(), format_args!("{error}; {}", self.summary())).into()),
            None => Err(self.summary().into()),
        }
    }

    fn begin_round(&mut self, addresses: &[SocketAddr]) {
        self.attempts.retain(|attempt| addresses.contains(&attempt.address));
        let mut earlier = mem::take(&mut self.failures);
        self.untried.clear();
        for &address in addresses {
            if self.failures.iter().any(|(listed, _)| *listed == address) {
                continue;
            }
            // An earlier cause is kept, since the deadline may cut this round short.
            let cause = earlier.iter_mut().find(|(listed, _)| *listed == address).and_then(|(_, cause)| cause.take());
            self.failures.push((address, cause));
            if self.attempts.iter().all(|attempt| attempt.address != address) {
                self.untried.push_back(address);
            }
        }
        (self.next_start, self.head_start) = (Instant::now(), HEAD_START);
    }

    /// The next attempt that is answered. `None` once all have failed, or it is time to try again those that have.
    fn next_answer(&mut self, is_wanted: impl Fn() -> bool) -> io::Result<Option<Attempt>> {
        let ends = Instant::now() + TIME_TO_CONNECT;
        loop {
            if self.attempts.is_empty() || Instant::now() >= self.next_start {
                self.start_next()?;
            }
            if self.attempts.is_empty() && self.untried.is_empty() {
                return Ok(None);
            }
            if let Some(answered) = self.wait()? {
                // The others are closed, since the link may need their descriptors.
                self.attempts.drain(..).rev().for_each(|attempt| self.untried.push_front(attempt.address));
                return Ok(Some(answered));
            }
            if !is_wanted() {
                self.attempts.clear();
                return Err(io::Error::other("the call is no longer needed"));
            }
            if Instant::now() >= self.deadline || (self.untried.is_empty() && Instant::now() >= ends) {
                return Ok(None);
            }
        }
    }

    /// Starts on the next address that has a route.
    fn start_next(&mut self) -> io::Result<()> {
        while let Some(address) = self.untried.pop_front() {
            match Socket::start_connecting(address, self.deadline) {
                Ok(socket) => {
                    // The time to connect grows, so that a very slow route works in the end.
                    let connect_by = Some(Instant::now() + TIME_TO_CONNECT.max(self.began.elapsed() / 2));
                    self.attempts.push(Attempt { address, socket, connect_by });
                    self.next_start = Instant::now() + self.head_start;
                    self.head_start /= 2;
                    break;
                }
                Err(error) if is_out_of_descriptors(&error) && self.attempts.is_empty() => return Err(error),
                Err(error) if is_out_of_descriptors(&error) => {
                    self.untried.push_front(address);
                    self.next_start = Instant::now() + WAITING_STEP;
                    break;
                }
                Err(error) => self.note(address, error),
            }
        }
        Ok(())
    }

    /// Waits a little for the attempts, and takes out the best that has been answered.
    fn wait(&mut self) -> io::Result<Option<Attempt>> {
        let until = if self.untried.is_empty() { self.deadline } else { self.deadline.min(self.next_start) };
        let patience = until.saturating_duration_since(Instant::now()).min(WAITING_STEP);
        let awaited = |it: &Attempt| if it.connect_by.is_some() { PollFlags::OUT } else { PollFlags::IN };
        let mut watched: Vec<_> = self.attempts.iter().map(|it| PollFd::new(&it.socket, awaited(it))).collect();
        let polled_at = Instant::now();
        match poll(&mut watched, Timespec::try_from(patience).ok().as_ref()) {
            Err(Errno::INTR) => return Ok(None),
            polled => polled?,
        };
        let are_ready: Vec<_> = watched.iter().map(|it| !it.revents().is_empty()).collect();
        let mut answered = None;
        for (mut attempt, is_ready) in mem::take(&mut self.attempts).into_iter().zip(are_ready) {
            let is_late = attempt.connect_by.is_some_and(|time| time <= polled_at);
            let outcome = if is_ready && answered.is_none() {
                self.advance(&mut attempt)
            } else if is_late {
                Err(io::Error::new(io::ErrorKind::TimedOut, "no answer"))
            } else {
                Ok(false)
            };
            match outcome {
                Ok(true) => answered = Some(attempt),
                Ok(false) => self.attempts.push(attempt),
                Err(error) => {
                    self.note(attempt.address, error);
                    self.next_start = polled_at;
                }
            }
        }
        Ok(answered)
    }

    /// Takes a ready attempt one step on. True if it has been answered.
    fn advance(&mut self, attempt: &mut Attempt) -> io::Result<bool> {
        if attempt.connect_by.take().is_none() {
            return attempt.socket.has_bytes();
        }
        attempt.socket.finish_connecting()?;
        self.has_connected = true;
        attempt.socket.write(self.opening)?;
        self.note(attempt.address, io::Error::new(io::ErrorKind::TimedOut, "connected, but no answer"));
        self.next_start = Instant::now() + TIME_TO_ANSWER;
        Ok(self.opening.is_empty())
    }

    /// Records why `address` has not led to the peer so far.
    fn note(&mut self, address: SocketAddr, cause: io::Error) {
        if let Some((_, last)) = self.failures.iter_mut().find(|(listed, _)| *listed == address) {
            *last = Some(cause);
        }
    }

    fn summary(&self) -> io::Error {
        if self.failures.is_empty() {
            return io::Error::other("no interface here has a link-local address to call from");
        }
        let describe = |(address, cause): &(SocketAddr, Option<io::Error>)| match cause {
            Some(cause) if cause.raw_os_error().is_some() => format!("{address} ({})", cause.kind()),
            Some(cause) => format!("{address} ({cause})"),
            None => format!("{address} (no answer)"),
        };
        let listed: Vec<_> = self.failures.iter().take(MAX_LISTED).map(describe).collect();
        let mut text = format!("tried {}", listed.join(", "));
        if self.failures.len() > MAX_LISTED {
            text += &format!(" and {} more", self.failures.len() - MAX_LISTED);
        }
        let errors: Vec<_> = self.failures.iter().map(|(_, it)| it.as_ref().and_then(Errno::from_io_error)).collect();
        let is_final = |error: &Option<Errno>| {
            matches!(*error, Some(Errno::CONNREFUSED | Errno::NETUNREACH | Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
        };
        if errors.contains(&Some(Errno::CONNREFUSED)) && errors.iter().all(is_final) {
            io::Error::new(io::ErrorKind::ConnectionRefused, text)
        } else if self.has_connected {
            io::Error::other(text)
        } else {
            io::Error::new(io::ErrorKind::HostUnreachable, text)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_address_that_drops_calls_does_not_put_off_the_next_try_at_another() {
        // With its backlog full, a listener drops calls as a firewall does.
        let dropping = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&dropping, 0).unwrap();
        let filler = TcpStream::connect(dropping.local_addr().unwrap()).unwrap();
        poll(&mut [PollFd::new(&dropping, PollFlags::IN)], None).unwrap();
        let addresses = [dropping.local_addr().unwrap(), filler.local_addr().unwrap()];

        let mut dialer = Dialer::new(b"", Instant::now() + Duration::from_secs(20));
        dialer.began -= Duration::from_secs(60);
        let tried = dialer.round(&addresses, || true, |_| Ok(())).unwrap_err().to_string();
        assert_eq!(tried, format!("tried {} (no answer), {} (connection refused)", addresses[0], addresses[1]));
        assert!(Instant::now() < dialer.deadline, "there is no time left for another round");
        assert_eq!(dialer.attempts.len(), 1, "a slow route keeps its time to connect");
    }
}
