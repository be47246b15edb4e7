//! The one error type.

use std::sync::Arc;
use std::{fmt, io};

use rustix::process::{Resource, getrlimit};

use crate::protocol::{Envelope, PeerId, Violation};
use crate::report::Transfer;
use crate::route::Reason;

/// The result of any call of this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code to act on. An [`Error`]'s text names the cause and the remedy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A buffer, address or other argument cannot be used.
    InvalidArgument,
    /// A setting has a value that cannot be used.
    Config,
    /// The time-out passed before a match or a connection. No message was consumed or delivered.
    Timeout,
    /// The request was cancelled before a match. No message was consumed or delivered.
    Cancelled,
    /// The message was longer than the receive buffer, which holds its first bytes. See [`Error::envelope`].
    Truncated,
    /// No allowed path or link can do the job. See [`Error::reason`].
    NoPath,
    /// A documented limit was reached.
    Limit,
    /// Either side closed the endpoint or its context.
    Closed,
    /// The peer died, or went away without closing.
    PeerLost,
    /// The peer could not do its half of this transfer. The endpoint lives on.
    PeerFailed,
    /// The peer has another secret or belongs to another job.
    Authentication,
    /// The peer speaks another wire version, or broke the protocol.
    Protocol,
    /// The CUDA driver is missing or reported an error.
    Cuda,
    /// The operating system reported an error.
    System,
    /// The context was inherited through `fork`.
    Forked,
}

/// An error, with its cause and, where there is one, the remedy.
#[derive(Clone, derive_more::Debug, thiserror::Error)]
// `main` prints a returned error with `Debug`, so that should read as a sentence too.
#[debug("{:?}: {}", _0.kind, _0.text)]
#[error("{}", .0.text)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    text: String,
    peer: Option<PeerId>,
    envelope: Option<Envelope>,
    transfer: Option<Transfer>,
    reason: Option<Reason>,
}

impl Error {
    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer that the error is about, if any: which one died, for a receive from any source.
    pub fn peer(&self) -> Option<PeerId> {
        self.0.peer
    }

    /// For [`ErrorKind::Truncated`], the message that did not fit, with its whole length. For a `sendrecv` whose
    /// send failed, the message that it had received, if any.
    pub fn envelope(&self) -> Option<Envelope> {
        self.0.envelope
    }

    /// For [`ErrorKind::Truncated`], how the bytes that did fit came. Its length is the whole message's.
    pub fn transfer(&self) -> Option<Transfer> {
        self.0.transfer
    }

    /// For a transfer's [`ErrorKind::NoPath`], why the last candidate was ruled out.
    pub fn reason(&self) -> Option<Reason> {
        self.0.reason
    }

    pub(crate) fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        let text = text.to_string();
        Self(Arc::new(Details { kind, text, peer: None, envelope: None, transfer: None, reason: None }))
    }

    /// For `map_err`: "cannot `action`: what the system said".
    pub(crate) fn system<E: Into<io::Error>>(action: impl fmt::Display) -> impl FnOnce(E) -> Self {
        move |error| Self::new(ErrorKind::System, format_args!("cannot {action}: {}", with_remedy(&error.into())))
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the request was cancelled before it matched")
    }

    #[cold]
    pub(crate) fn copy_failed(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Cuda, format_args!("cannot copy the message: {cause}"))
    }

    pub(crate) fn truncated(transfer: Transfer, capacity: usize) -> Self {
        let envelope = transfer.envelope;
        let text = format!(
            "a message of {} bytes with tag {} does not fit the receive buffer of {capacity} bytes; \
             pass a larger buffer, or probe for the length first",
            envelope.len(),
            envelope.tag()
        );
        let error = Self::new(ErrorKind::Truncated, text).about(envelope.peer()).with_envelope(Some(envelope));
        error.edit(|it| it.transfer = Some(transfer))
    }

    pub(crate) fn no_path(reason: Reason, text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::NoPath, text).edit(|it| it.reason = Some(reason))
    }

    /// Whether a resource limit is the cause. Only the text can tell, since that is all that a peer passes on.
    pub(crate) fn names_a_ulimit(&self) -> bool {
        self.0.text.contains("with \"ulimit")
    }

    pub(crate) fn with_envelope(self, envelope: Option<Envelope>) -> Self {
        self.edit(|it| it.envelope = envelope)
    }

    pub(crate) fn about(self, peer: PeerId) -> Self {
        self.edit(|it| it.peer = Some(peer))
    }

    /// Puts what was being done ahead of the text.
    pub(crate) fn within(self, action: impl fmt::Display) -> Self {
        self.edit(|it| it.text = format!("{action}: {}", it.text))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}

/// What the system said, and what to do about it if that is known.
pub(crate) fn with_remedy(error: &io::Error) -> String {
    let remedy = match error.raw_os_error() {
        // Descriptors on their way to another process count against the same limit.
        Some(libc::EMFILE | libc::ETOOMANYREFS) => Some("raise the limit with \"ulimit -n\"".into()),
        Some(libc::ENFILE) => Some("raise the system's limit, fs.file-max".into()),
        Some(libc::EFBIG) => Some(name_limit(Resource::Fsize)),
        Some(libc::ENOMEM) => memory_remedies(),
        _ => None,
    };
    remedy.map_or_else(|| error.to_string(), |remedy| format!("{error}; {remedy}"))
}

/// The limits on the process's memory and what to do about them, if it has any.
pub(crate) fn memory_remedies() -> Option<String> {
    let is_limited = |resource: &Resource| getrlimit(*resource).current.is_some();
    let mut remedies: Vec<_> = [Resource::As, Resource::Data].into_iter().filter(is_limited).map(name_limit).collect();
    if is_limited(&Resource::As) && std::env::var_os("MALLOC_ARENA_MAX").is_none_or(|it| it != "1") {
        remedies.push("set MALLOC_ARENA_MAX=1, since glibc reserves 64 MiB of address space for each thread".into());
    }
    (!remedies.is_empty()).then(|| remedies.join("; or "))
}

/// One of the process's limits in bytes, with its value and its remedy.
pub(crate) fn name_limit(resource: Resource) -> String {
    let (name, option) = match resource {
        Resource::As => ("address-space", 'v'),
        Resource::Data => ("data", 'd'),
        Resource::Memlock => ("locked-memory", 'l'),
        Resource::Fsize => ("file-size", 'f'),
        _ => unreachable!("no other limit is in bytes and of concern"),
    };
    let value = getrlimit(resource).current.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
    format!("the {name} limit is {value}; raise it with \"ulimit -{option}\"")
}

/// Someone else's text, fit to be quoted: what would break a line or steer a terminal becomes a question mark.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_ascii_graphic() || c.escape_debug().len() == 1 { c } else { '?' }).collect()
}

impl From<Violation> for Error {
    fn from(violation: Violation) -> Self {
        Self::new(ErrorKind::Protocol, violation)
    }
}
