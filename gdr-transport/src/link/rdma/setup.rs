//! Connecting a link over an authenticated socket.
//!
//! Both sides take the same steps, and after each tell the other how it went. So they always agree on the outcome, and
//! the socket is in step for whatever comes next.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::channel::Channel;
use super::control::Control;
use super::credits::CELLS;
use super::nics::MAX_NICS;
use super::rail::{Event, Opening, PROOF_TIME, Rail, broken, path_config};
use super::rails::{Pair, Rails};
use super::staging::Staging;
use super::wire::Kind;
use super::{Nic, Nics, Rdma};
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::os::Socket;
use crate::protocol::Violation;
use crate::verbs::PathConfig;
use crate::verbs::{self, CompletionChannel};

/// No further pair of NICs is tried after this.
const SEARCH_TIME: Duration = Duration::from_secs(5);
const MAX_COMPLAINT_LEN: usize = 512;

/// How many NICs a side has, and which it would like to carry the frames.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    nics: u8,
    preferred: u8,
}

/// What all the `rdma` links of a context share.
pub(crate) struct RdmaLinks {
    settings: Arc<Settings>,
    nics: Arc<Nics>,
    /// Made for the first link.
    staging: Mutex<Option<Arc<Staging>>>,
}

/// A first rail that has carried a message each way.
struct Proven {
    rail: Rail,
    channel: Channel,
    wake_ups: Arc<CompletionChannel>,
}

/// Evaluates to the value of a step that went well on both sides, and otherwise returns.
macro_rules! agreed {
    ($socket:expr, $outcome:expr) => {
        match agree($socket, $outcome)? {
            Ok(value) => value,
            Err(error) => return Ok(Err(error)),
        }
    };
}

impl RdmaLinks {
    fn path(&self) -> PathConfig {
        let Settings { peer_timeout, rdma_traffic_class, rdma_service_level, .. } = *self.settings;
        PathConfig {
            traffic_class: rdma_traffic_class as u8,
            service_level: rdma_service_level as u8,
            ..path_config(peer_timeout)
        }
    }

    pub fn new(settings: Arc<Settings>, nics: Arc<Nics>) -> Self {
        Self { settings, nics, staging: Mutex::new(None) }
    }

    /// Both sides call this; `near` is the NIC to prefer for frames. The outer error means that the socket broke. The
    /// inner one says why RDMA cannot be used: the peer then gets one too, and the socket can be put to other use.
    pub fn establish(&self, socket: &Socket, is_caller: bool, near: Option<usize>) -> io::Result<Result<Rdma>> {
        let nics = agreed!(socket, self.nics.get());
        let control = Control::new(socket).map_err(Error::system("keep a control socket"));
        let (control, staging) = agreed!(socket, control.and_then(|control| Ok((control, self.staging(nics)?))));

        let preferred = near.filter(|near| *near < nics.len()).unwrap_or(0);
        let ours = Hello { nics: nics.len() as u8, preferred: preferred as u8 };
        let theirs = swap(socket, &ours)?;
        if usize::from(theirs.nics) > MAX_NICS || theirs.preferred >= theirs.nics {
            return Err(io::Error::new(io::ErrorKind::InvalidData, Violation("it names a NIC that it cannot have")));
        }

        let (began, mut first_error) = (Instant::now(), None);
        for pair in candidates(ours, theirs, is_caller) {
            match self.connect(socket, &nics[pair.ours])? {
                Ok(Proven { rail, channel, wake_ups }) => {
                    let path = self.path();
                    let rails = Rails::new(rail, pair, theirs.nics.into(), Arc::clone(&self.nics), path);
                    return Ok(Ok(Rdma::new(rails, channel, wake_ups, control, staging)));
                }
                Err(error) => first_error.get_or_insert(error),
            };
            let has_time = began.elapsed() < SEARCH_TIME;
            if swap(socket, &u8::from(has_time))? == 0 || !has_time {
                break;
            }
        }
        Ok(Err(first_error.expect("there is always a candidate")))
    }

    fn staging(&self, nics: &[Nic]) -> Result<Arc<Staging>> {
        let mut staging = self.staging.lock();
        Ok(Arc::clone(match &mut *staging {
            Some(staging) => staging,
            none => none.insert(Arc::new(Staging::new(nics, self.settings.staging_size.0)?)),
        }))
    }

    fn connect(&self, socket: &Socket, nic: &Nic) -> io::Result<Result<Proven>> {
        let opened = Channel::new(nic).and_then(|channel| {
            let wake_ups = CompletionChannel::new(nic.domain.device()).map_err(unusable)?;
            Ok((channel, Opening::new(nic, CELLS as u32, Some(&wake_ups)).map_err(unusable)?, wake_ups))
        });
        let (channel, opening, wake_ups) = agreed!(socket, opened);

        let peer = swap(socket, &opening.address())?;
        let rail = opening.connect(&peer, &self.path()).map_err(unusable);
        let rail = agreed!(socket, rail.and_then(|rail| channel.start(&rail).map(|()| rail)));

        // Leaves most of the socket's time for another pair, or another link.
        let patience = PROOF_TIME.min(socket.deadline.saturating_duration_since(Instant::now()) / 3);
        let proof = prove(Proven { rail, channel, wake_ups }, Instant::now() + patience);
        agree(socket, proof.map_err(|error| Error::new(ErrorKind::NoPath, error)))
    }
}

/// The same on both sides: what each prefers, then like with like, beginning at the caller's choice.
fn candidates(ours: Hello, theirs: Hello, is_caller: bool) -> impl Iterator<Item = Pair> {
    let first = Pair { ours: ours.preferred.into(), theirs: theirs.preferred.into() };
    let start = if is_caller { first.ours } else { first.theirs };
    let (ours, theirs) = (usize::from(ours.nics), usize::from(theirs.nics));
    let alike = (start..start + ours.max(theirs)).map(move |nic| Pair { ours: nic % ours, theirs: nic % theirs });
    [first].into_iter().chain(alike.filter(move |pair| *pair != first))
}

/// Connecting exchanges no packet, so only a message each way shows that the two GIDs reach each other.
fn prove(mut link: Proven, deadline: Instant) -> Result<Proven> {
    let Proven { rail, channel, wake_ups } = &mut link;
    channel.send(rail, Kind::Status, &[], &[])?;
    let (mut events, mut has_heard) = (Vec::new(), false);
    loop {
        rail.arm()?;
        rail.poll(&mut events)?;
        for event in events.drain(..) {
            match event {
                Event::Sent(number) => channel.on_sent(number),
                Event::Arrived { cell, len } => {
                    let message = channel.on_arrival(cell, len)?;
                    if message.kind != Kind::Status {
                        return Err(Violation("it began before the link was up").into());
                    }
                    channel.free(rail, message.cell)?;
                    has_heard = true;
                }
            }
        }
        if has_heard && channel.is_delivered() {
            return Ok(link);
        }
        let left = deadline.checked_duration_since(Instant::now()).ok_or_else(|| rail.silence())?;
        // However the wait ends, the next round looks again.
        _ = poll(&mut [PollFd::new(wake_ups, PollFlags::IN)], Timespec::try_from(left).ok().as_ref());
        wake_ups.drain().map_err(broken)?;
    }
}

fn unusable(error: verbs::Error) -> Error {
    Error::new(ErrorKind::NoPath, error)
}

fn swap<T: FromBytes + IntoBytes + Immutable>(socket: &Socket, ours: &T) -> io::Result<T> {
    socket.write(ours)?;
    socket.read()
}

/// Tells the peer how a step went, as a complaint that is empty if it went well. Our own error comes before the peer's.
fn agree<T>(socket: &Socket, outcome: Result<T>) -> io::Result<Result<T>> {
    let mut ours = [0; MAX_COMPLAINT_LEN];
    if let Err(error) = &outcome {
        ours.iter_mut().zip(error.to_string().bytes()).for_each(|(place, byte)| *place = byte);
    }
    let theirs = swap(socket, &ours)?;
    let complaint = String::from_utf8_lossy(theirs.split(|byte| *byte == 0).next().unwrap_or_default());
    if outcome.is_err() || complaint.is_empty() {
        return Ok(outcome);
    }
    let complaint = complaint.replace(char::is_control, " ");
    Ok(Err(Error::new(ErrorKind::NoPath, format_args!("the peer cannot use RDMA, and says: {complaint}"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_try_the_same_pairs_and_every_nic() {
        let (caller, answerer) = (Hello { nics: 3, preferred: 1 }, Hello { nics: 2, preferred: 0 });
        let called: Vec<_> = candidates(caller, answerer, true).map(|pair| (pair.ours, pair.theirs)).collect();
        let answered: Vec<_> = candidates(answerer, caller, false).map(|pair| (pair.theirs, pair.ours)).collect();
        assert_eq!(called, [(1, 0), (1, 1), (2, 0), (0, 1)]);
        assert_eq!(called, answered);
    }
}
