//! What the library tells about its choices: for one transfer, for a buffer, and in total.

use std::fmt;

use crate::protocol::{Envelope, PeerId};
use crate::route::{Copier, Link, Method, Path, Reason, Route};

/// The report of a finished send or receive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer {
    pub(crate) envelope: Envelope,
    pub(crate) route: Route,
    pub(crate) link: Link,
    pub(crate) copier: Option<Copier>,
}

impl Transfer {
    /// The message's length in bytes.
    pub fn len(&self) -> usize {
        self.envelope.len()
    }

    /// Whether the message had no bytes.
    pub fn is_empty(&self) -> bool {
        self.envelope.is_empty()
    }

    /// The message's tag.
    pub fn tag(&self) -> u64 {
        self.envelope.tag()
    }

    /// The message's user word.
    pub fn word(&self) -> u64 {
        self.envelope.word()
    }

    /// The other side.
    pub fn peer(&self) -> PeerId {
        self.envelope.peer()
    }

    /// The path that the bytes took.
    ///
    /// An eager send from host memory ends before the receive buffer is known, so it reports [`Path::Host`] even if
    /// the receiver goes on to stage the bytes to a GPU.
    pub fn path(&self) -> Path {
        self.route.path
    }

    /// The link to the peer.
    pub fn link(&self) -> Link {
        self.link
    }

    /// How the path moved the bytes.
    pub fn method(&self) -> Method {
        self.route.plan.method()
    }

    /// What copied between this side's GPU and host memory, if this side staged.
    pub fn copier(&self) -> Option<Copier> {
        self.copier
    }

    /// Why a more direct way for these two buffers was passed over, if one was.
    pub fn reason(&self) -> Option<Reason> {
        self.route.reason
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes by {} ({}", self.len(), self.path(), self.method())?;
        self.copier.map_or(Ok(()), |copier| write!(f, ", {copier}"))?;
        write!(f, ") over {}", self.link)?;
        self.reason().map_or(Ok(()), |reason| write!(f, ", because {reason}"))
    }
}

/// Which path a buffer would take to a peer, and why not the others. Print it.
#[derive(Debug, Clone)]
pub struct Explanation {
    /// The buffer, and what was assumed of the peer's.
    pub(crate) subject: String,
    pub(crate) link: Link,
    pub(crate) route: Option<Route>,
    pub(crate) passed_over: Vec<(Path, Reason)>,
    pub(crate) copier: Option<Copier>,
    /// What the driver or the system said when something was tried and failed.
    pub(crate) details: Vec<String>,
}

impl Explanation {
    /// The path that would be taken, or `None` if the transfer would fail for lack of one.
    pub fn path(&self) -> Option<Path> {
        self.route.map(|route| route.path)
    }

    /// How that path would move the bytes.
    pub fn method(&self) -> Option<Method> {
        self.route.map(|route| route.plan.method())
    }

    /// The link to the peer.
    pub fn link(&self) -> Link {
        self.link
    }

    /// Why a more direct way would be passed over, as [`Transfer::reason`] would say.
    pub fn reason(&self) -> Option<Reason> {
        self.route?.reason
    }

    /// What would copy between this side's GPU and host memory, if this side would stage.
    pub fn copier(&self) -> Option<Copier> {
        self.copier
    }

    /// Why `path` would not be taken, or `None` if it would.
    pub fn why_not(&self, path: Path) -> Option<Reason> {
        self.passed_over.iter().find(|(other, _)| *other == path).map(|(_, reason)| *reason)
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |f: &mut fmt::Formatter<'_>, label: &dyn fmt::Display, reason: Reason| {
            write!(f, "\n  not {label}: {reason}")?;
            reason.remedy().map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
        };
        write!(f, "{}, over {}: ", self.subject, self.link)?;
        match self.route {
            Some(route) => {
                let copier = self.copier.map(|copier| format!(", {copier}")).unwrap_or_default();
                write!(f, "{} ({}{copier})", route.path, route.plan.method())?;
            }
            None => f.write_str("no path")?,
        }
        let own_reason = self.route.and_then(|route| route.reason);
        if let Some(reason) = own_reason.filter(|own| self.passed_over.iter().all(|(_, other)| other != own)) {
            line(f, &"in one copy", reason)?;
        }
        for (path, reason) in &self.passed_over {
            line(f, path, *reason)?;
        }
        self.details.iter().try_for_each(|detail| write!(f, "\n  {detail}"))
    }
}

/// A number of messages and their total length.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    messages: u64,
    bytes: u64,
}

impl Traffic {
    /// The number of messages.
    pub fn messages(&self) -> u64 {
        self.messages
    }

    /// Their total length.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn add(&mut self, len: usize) {
        self.add_many(1, len as u64);
    }

    pub(crate) fn add_many(&mut self, messages: u64, bytes: u64) {
        self.messages = self.messages.wrapping_add(messages);
        self.bytes = self.bytes.wrapping_add(bytes);
    }
}

/// A snapshot of what a context has done since it was made. Each step of a channel, also in a graph, is a send or a
/// receive.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counters {
    pub(crate) sent: [Traffic; Path::ALL.len()],
    pub(crate) received: [Traffic; Path::ALL.len()],
    pub(crate) copied: [Traffic; Copier::ALL.len()],
    pub(crate) with_layout: Traffic,
    pub(crate) served: Traffic,
    pub(crate) staged_bytes: u64,
    pub(crate) fallbacks: u64,
    pub(crate) mappings_opened: u64,
    pub(crate) mappings_closed: u64,
}

impl Counters {
    /// Sends that succeeded by `path`.
    pub fn sent(&self, path: Path) -> Traffic {
        self.sent[path as usize]
    }

    /// Receives that succeeded by `path`.
    pub fn received(&self, path: Path) -> Traffic {
        self.received[path as usize]
    }

    /// Sends and receives that succeeded with `copier` staging on this side.
    pub fn copied_by(&self, copier: Copier) -> Traffic {
        self.copied[copier as usize]
    }

    /// Sends and receives that succeeded with a [`Layout`](crate::Layout) of several pieces on this side.
    pub fn with_layout(&self) -> Traffic {
        self.with_layout
    }

    /// Gets and puts of peers that succeeded in this context's regions. On both sides, the bytes of each also count as a
    /// send or a receive.
    pub fn served(&self) -> Traffic {
        self.served
    }

    /// Bytes that this context copied between a GPU and a staging buffer in host memory.
    pub fn staged_bytes(&self) -> u64 {
        self.staged_bytes
    }

    /// Transfers that took a slower way because a faster one failed.
    pub fn fallbacks(&self) -> u64 {
        self.fallbacks
    }

    /// Allocations of peers that this context has mapped.
    pub fn mappings_opened(&self) -> u64 {
        self.mappings_opened
    }

    /// How many of those it has unmapped again.
    pub fn mappings_closed(&self) -> u64 {
        self.mappings_closed
    }

    /// Adds the messages of a context's channels, which use no copier and none of the counted mappings.
    pub(crate) fn add_channels(&mut self, channels: &Self) {
        let ours = self.sent.iter_mut().chain(&mut self.received);
        for (ours, theirs) in ours.zip(channels.sent.iter().chain(&channels.received)) {
            ours.add_many(theirs.messages, theirs.bytes);
        }
        self.with_layout.add_many(channels.with_layout.messages, channels.with_layout.bytes);
        self.staged_bytes = self.staged_bytes.wrapping_add(channels.staged_bytes);
        self.fallbacks = self.fallbacks.wrapping_add(channels.fallbacks);
    }
}
