//! The handshake: versions, then proofs of the secret, and only then anything else.
//!
//! ```text
//! caller                           answerer
//!   Challenge: version, nonce -->
//!                             <--  Challenge
//!   Proof                     -->
//!                             <--  Verdict, with its own proof if the caller's held
//!   Hello                     -->
//!                             <--  Hello, with the admission
//! ```
//!
//! Every record has a fixed length. The answerer proves second, so that an impostor gets nothing to guess against.
//! Only the first ten bytes, the [`Preamble`], are the same in every version.

#[cfg(any(test, fuzzing))]
pub(super) mod fuzzing;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use super::address::ContextId;
use super::secret::{Secret, Source};
use crate::cipher::Cipher;
use crate::config::Settings;
use crate::engine::{PeerSettings, ProcessName};
use crate::error::{Error, ErrorKind, is_out_of_descriptors};
use crate::os::{Socket, random};
use crate::route::{Allowed, Link};

const MAGIC: [u8; 8] = *b"gdrtrans";
/// Peers must agree on this. What can be added compatibly gets a feature bit instead.
const WIRE_VERSION: u16 = 2;
const PREAMBLE: Preamble = Preamble { magic: MAGIC, version: U16::new(WIRE_VERSION) };
const STRANGER: &str = "what is at the other end is not gdr-transport";
/// How often a caller that has yet to be accepted asks whether its call is still wanted.
pub(super) const WAITING_STEP: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// Trying again may work.
    #[error(transparent)]
    Io(io::Error),
    #[error(transparent)]
    Fatal(#[from] Error),
    /// One side lacks the resources for the link, and both know why.
    #[error(transparent)]
    Shortage(Error),
}

impl From<io::Error> for Failure {
    /// A lack of descriptors is no reason to try again, nor to settle for another link.
    fn from(error: io::Error) -> Self {
        if is_out_of_descriptors(&error) {
            Self::Fatal(Error::system("set the connection up")(error))
        } else {
            Self::Io(error)
        }
    }
}

/// A caller that knows the secret and is of this job.
#[derive(Debug)]
pub(super) struct Proven {
    /// Whether the secret was an address's token.
    pub by_address: bool,
    pub cipher: Cipher,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Preamble {
    magic: [u8; 8],
    version: U16,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Challenge {
    preamble: Preamble,
    /// From the caller: whether its secret is an address's token.
    by_address: u8,
    nonce: [u8; 32],
}

/// Separate proofs of the secret and of the job, so that a wrong job can be told from a wrong secret.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Proof {
    secret: [u8; 32],
    job: [u8; 32],
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Verdict {
    source: u8,
    /// Zeros if the caller's secret is wrong.
    proof: Proof,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Hello {
    /// Feature bits. None is defined yet, and unknown ones are ignored.
    features: U64,
    pub context: ContextId,
    /// The listener that the connection is for; 0 for one by address.
    pub listener_id: U64,
    /// Whether the answerer admits the caller: one of the constants below.
    pub admission: u8,
    paths: u8,
    links: u8,
    eager_credit: U64,
    peer_timeout_millis: U64,
    process: ProcessName,
}

impl Hello {
    pub const ADMITTED: u8 = 0;
    /// The answerer is calling the caller, and its call is the one that counts.
    pub const CROSSED: u8 = 1;
    pub const FULL: u8 = 2;
    pub const CLOSED: u8 = 3;

    pub fn new(settings: &Settings, context: ContextId, listener_id: u64) -> Self {
        Self {
            context,
            listener_id: listener_id.into(),
            paths: settings.paths.bits(),
            links: settings.links.bits(),
            eager_credit: (settings.eager_credit.0 as u64).into(),
            peer_timeout_millis: (settings.peer_timeout.as_millis() as u64).into(),
            process: ProcessName::own(),
            ..Self::new_zeroed()
        }
    }

    pub fn peer_settings(&self, cipher: Cipher) -> PeerSettings {
        PeerSettings {
            paths: Allowed::from_bits(self.paths),
            eager_credit: self.eager_credit.get().min(1 << 32) as usize,
            not_rdma: None,
            cipher,
            process: self.process,
        }
    }

    /// The sender's `GDRT_PEER_TIMEOUT`, raised to the least that the setting allows.
    pub fn peer_timeout(&self) -> Duration {
        Duration::from_millis(self.peer_timeout_millis.get()).max(Duration::from_secs(1))
    }

    pub fn links(&self) -> Allowed<Link> {
        Allowed::from_bits(self.links)
    }
}

impl Challenge {
    fn new(by_address: bool) -> io::Result<Self> {
        Ok(Self { preamble: PREAMBLE, by_address: by_address.into(), nonce: random()? })
    }
}

impl Preamble {
    /// Stops at the first wrong byte, since another program may say less than a preamble.
    fn read(socket: &Socket) -> io::Result<Self> {
        let mut preamble = Self::new_zeroed();
        for (at, expected) in MAGIC.into_iter().enumerate() {
            preamble.magic[at] = socket.read()?;
            if preamble.magic[at] != expected {
                return Ok(preamble);
            }
        }
        preamble.version = socket.read()?;
        Ok(preamble)
    }

    fn check(&self) -> Result<(), Error> {
        let problem = match self.version.get() {
            _ if self.magic != MAGIC => STRANGER.into(),
            WIRE_VERSION => return Ok(()),
            other => {
                format!("the peer speaks wire version {other} and this side {WIRE_VERSION}; use one release on both")
            }
        };
        Err(Error::new(ErrorKind::Protocol, problem))
    }
}

/// What a proof covers. It has both challenges, so that no proof can be replayed.
struct Transcript<'a> {
    challenges: [Challenge; 2],
    secret: &'a Secret,
    job: &'a str,
}

impl Transcript<'_> {
    /// The proof that the side in `role` gives. It covers the role, so that neither side's proof can be reflected.
    fn proof(&self, role: &[u8; 6]) -> Proof {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret.key);
        let secret = hasher.update(role).update(self.challenges.as_bytes()).finalize().into();
        Proof { secret, job: hasher.update(b"job").update(self.job.as_bytes()).finalize().into() }
    }

    /// The connection's cipher. Its key is made as a proof is, for a role that nobody ever proves.
    fn cipher(&self, ours: &[u8; 6], theirs: &[u8; 6]) -> Cipher {
        Cipher::new(&self.proof(b"hidden").secret, ours, theirs)
    }

    /// Whether `proof` shows knowledge of the secret. `blake3::Hash` compares in constant time.
    fn knows_secret(&self, role: &[u8; 6], proof: &Proof) -> bool {
        blake3::Hash::from(self.proof(role).secret) == proof.secret
    }

    fn check(&self, role: &[u8; 6], proof: &Proof, their_source: Option<u8>) -> Result<(), Error> {
        let problem = if !self.knows_secret(role, proof) {
            self.secret.source.describe_mismatch(their_source)
        } else if blake3::Hash::from(self.proof(role).job) != proof.job {
            format!("the peer belongs to another job: GDRT_JOB is {:?} here", self.job)
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Authentication, problem))
    }
}

const CALLER: &[u8; 6] = b"caller";
const ANSWERER: &[u8; 6] = b"answer";

/// What a caller says first. It draws the answerer's challenge, and holds no nonce, so it may go to several addresses.
pub(super) fn opening() -> &'static [u8] {
    PREAMBLE.as_bytes()
}

/// The caller's side of the handshake, after its [`opening`]. It stops waiting to be accepted once `is_wanted` says no.
pub(super) fn call(
    socket: &Socket,
    secret: &Secret,
    job: &str,
    is_wanted: impl Fn() -> bool,
) -> Result<Cipher, Failure> {
    let ours = Challenge::new(matches!(secret.source, Source::Address))?;
    socket.write(&ours.as_bytes()[size_of::<Preamble>()..])?;
    while !socket.is_readable_within(WAITING_STEP)? {
        if !is_wanted() {
            return Err(io::Error::other("the call is no longer needed").into());
        }
    }
    let preamble = Preamble::read(socket)?;
    preamble.check()?;
    let theirs = Challenge { preamble, by_address: socket.read()?, nonce: socket.read()? };
    // An echo passes for an answerer so far, and would leave this side waiting for the last byte of a verdict.
    if theirs.nonce == ours.nonce {
        return Err(Error::new(ErrorKind::Protocol, STRANGER).into());
    }
    let transcript = Transcript { challenges: [ours, theirs], secret, job };
    socket.write(&transcript.proof(CALLER))?;
    let verdict: Verdict = socket.read()?;
    transcript.check(ANSWERER, &verdict.proof, Some(verdict.source))?;
    Ok(transcript.cipher(CALLER, ANSWERER))
}

/// The answerer's side, up to its verdict. It never waits, so that one thread can hear many callers.
pub(super) struct Answering {
    ours: Challenge,
    theirs: Credentials,
    /// How many bytes of `theirs` have come.
    heard: usize,
}

/// All that is read from a caller before it has proved the secret.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Credentials {
    challenge: Challenge,
    proof: Proof,
}

impl Answering {
    pub fn new() -> io::Result<Self> {
        Ok(Self { ours: Challenge::new(false)?, theirs: Credentials::new_zeroed(), heard: 0 })
    }

    /// Whether the caller has been sent our challenge, and owes its proof.
    pub fn has_challenged(&self) -> bool {
        self.heard >= size_of::<Preamble>()
    }

    /// Acts on what has come. `None` if that is not all yet. `secret_for` is told whether the caller has our address.
    pub fn advance(
        &mut self,
        socket: &Socket,
        secret_for: impl FnOnce(bool) -> Option<Secret>,
        job: &str,
    ) -> Result<Option<Proven>, Failure> {
        if !self.has_challenged() {
            if !self.hear(socket, size_of::<Preamble>())? {
                return Ok(None);
            }
            let preamble = self.theirs.challenge.preamble;
            // Also to a caller of another version, so that it can say which we speak.
            let said = if preamble.magic == MAGIC { say(socket, self.ours.as_bytes()) } else { Ok(()) };
            preamble.check()?;
            said?;
        }
        if !self.hear(socket, size_of::<Credentials>())? {
            return Ok(None);
        }
        let Credentials { challenge, proof } = &self.theirs;
        let by_address = challenge.by_address != 0;
        let unoffered = "the peer came by a way that this context does not offer";
        let secret = secret_for(by_address).ok_or_else(|| Error::new(ErrorKind::Authentication, unoffered))?;
        let transcript = Transcript { challenges: [*challenge, self.ours], secret: &secret, job };
        let ours =
            if transcript.knows_secret(CALLER, proof) { transcript.proof(ANSWERER) } else { Proof::new_zeroed() };
        let said = say(socket, Verdict { source: secret.source.code(), proof: ours }.as_bytes());
        transcript.check(CALLER, proof, None)?;
        said?;
        Ok(Some(Proven { by_address, cipher: transcript.cipher(ANSWERER, CALLER) }))
    }

    /// Whether the first `len` bytes have come. It takes no descriptor that is passed with them.
    fn hear(&mut self, socket: &Socket, len: usize) -> io::Result<bool> {
        match recv(socket, &mut self.theirs.as_mut_bytes()[self.heard..len], RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok((read, _)) => self.heard += read,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(self.heard == len)
    }
}

/// Writes without waiting. A new connection always has room for the little that an unproven caller is told.
fn say(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    if socket.try_write(bytes, &[])? == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}
