//! The handshake: versions, then proofs of the secret, and only then anything else.
//!
//! ```text
//! caller                          answerer
//!   Opening: version, nonce  -->
//!                            <--  Opening
//!   Proof                    -->
//!                            <--  Verdict, with its own proof if the caller's held
//!   Hello                    -->
//!                            <--  Hello, with the admission
//! ```
//!
//! Every record has a fixed length. The answerer proves second, so that a stranger gets nothing to guess against.

use std::io;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use super::address::ContextId;
use super::secret::{Secret, Source};
use crate::config::Settings;
use crate::engine::PeerTerms;
use crate::error::{Error, ErrorKind};
use crate::os::{Socket, random};
use crate::route::{Allowed, Link};

const MAGIC: [u8; 8] = *b"gdrtrans";
/// Peers must agree on this. What can be added compatibly gets a feature bit instead.
const WIRE_VERSION: u16 = 1;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// Trying again may work.
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Fatal(#[from] Error),
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Opening {
    magic: [u8; 8],
    version: U16,
    /// From the caller: whether its secret is an address's token.
    by_address: u8,
    nonce: [u8; 32],
}

/// Two, so that a wrong job can be told from a wrong secret.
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

#[derive(Clone, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Hello {
    /// None is defined yet. Unknown ones are ignored.
    features: U64,
    pub context: ContextId,
    /// The listener that the connection is for; 0 for one by address.
    pub door: U64,
    /// From the answerer.
    pub admission: u8,
    paths: u8,
    links: u8,
    eager_credit: U64,
    reserved: [u8; 64],
}

impl Hello {
    pub const ADMITTED: u8 = 0;
    /// The answerer is calling the caller, and its call is the one that counts.
    pub const CROSSED: u8 = 1;
    pub const FULL: u8 = 2;
    pub const CLOSED: u8 = 3;

    pub fn new(settings: &Settings, context: ContextId, door: u64) -> Self {
        Self {
            context,
            door: door.into(),
            paths: settings.paths.bits(),
            links: settings.links.bits(),
            eager_credit: (settings.eager_credit.0 as u64).into(),
            ..Self::new_zeroed()
        }
    }

    pub fn terms(&self) -> PeerTerms {
        PeerTerms {
            paths: Allowed::from_bits(self.paths),
            eager_credit: self.eager_credit.get().min(1 << 32) as usize,
            not_rdma: None,
        }
    }

    pub fn links(&self) -> Allowed<Link> {
        Allowed::from_bits(self.links)
    }
}

impl Opening {
    fn new(by_address: bool) -> io::Result<Self> {
        Ok(Self { magic: MAGIC, version: WIRE_VERSION.into(), by_address: by_address.into(), nonce: random()? })
    }

    fn check(&self) -> Result<(), Error> {
        let problem = match self.version.get() {
            _ if self.magic != MAGIC => "what is at the other end is not gdr-transport".into(),
            WIRE_VERSION => return Ok(()),
            other => {
                format!("the peer speaks wire version {other} and this side {WIRE_VERSION}; use one release on both")
            }
        };
        Err(Error::new(ErrorKind::Protocol, problem))
    }
}

/// Both openings, so that no proof can be replayed.
struct Transcript<'a> {
    openings: [Opening; 2],
    secret: &'a Secret,
    job: &'a str,
}

impl Transcript<'_> {
    /// The role is in it so that neither side's proof can be reflected.
    fn proof(&self, role: &[u8; 6]) -> Proof {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret.key);
        let secret = hasher.update(role).update(self.openings.as_bytes()).finalize().into();
        Proof { secret, job: hasher.update(b"job").update(self.job.as_bytes()).finalize().into() }
    }

    /// `blake3::Hash` compares in constant time.
    fn knows_secret(&self, role: &[u8; 6], proof: &Proof) -> bool {
        blake3::Hash::from(self.proof(role).secret) == proof.secret
    }

    fn check(&self, role: &[u8; 6], proof: &Proof, their_source: Option<u8>) -> Result<(), Error> {
        let problem = if !self.knows_secret(role, proof) {
            let theirs = their_source.map(|code| format!(", and the peer's from {}", Source::describe_code(code)));
            let (ours, theirs) = (self.secret.source.describe(), theirs.unwrap_or_default());
            format!("the peer has another secret: ours came from {ours}{theirs}; give both the same GDRT_SECRET")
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

pub(super) fn call(socket: &Socket, secret: &Secret, job: &str) -> Result<(), Failure> {
    let ours = Opening::new(matches!(secret.source, Source::Address))?;
    socket.write(&ours)?;
    let theirs: Opening = socket.read()?;
    theirs.check()?;
    let transcript = Transcript { openings: [ours, theirs], secret, job };
    socket.write(&transcript.proof(CALLER))?;
    let verdict: Verdict = socket.read()?;
    Ok(transcript.check(ANSWERER, &verdict.proof, Some(verdict.source))?)
}

/// `secret_for` is told whether the caller has our address, and so is whoever calls this.
pub(super) fn answer(
    socket: &Socket,
    secret_for: impl FnOnce(bool) -> Option<Secret>,
    job: &str,
) -> Result<bool, Failure> {
    let theirs: Opening = socket.read()?;
    let ours = Opening::new(false)?;
    if theirs.magic == MAGIC {
        // Also to a caller of another version, so that it can say which we speak.
        socket.write(&ours)?;
    }
    theirs.check()?;
    let by_address = theirs.by_address != 0;
    let unoffered = || Error::new(ErrorKind::Authentication, "the peer came by a way that this context does not offer");
    let secret = secret_for(by_address).ok_or_else(unoffered)?;
    let transcript = Transcript { openings: [theirs, ours], secret: &secret, job };
    let proof: Proof = socket.read()?;
    let ours = if transcript.knows_secret(CALLER, &proof) { transcript.proof(ANSWERER) } else { Proof::new_zeroed() };
    socket.write(&Verdict { source: secret.source.code(), proof: ours })?;
    transcript.check(CALLER, &proof, None)?;
    Ok(by_address)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::{Duration, Instant};

    use super::*;

    fn answered<T: Send>(caller: impl FnOnce(&Socket) -> T) -> (T, Result<bool, Failure>) {
        let deadline = Instant::now() + Duration::from_secs(30);
        let (near, far) =
            UnixStream::pair().map(|(a, b)| (Socket::new(a, deadline), Socket::new(b, deadline))).unwrap();
        let answerer = std::thread::spawn(move || answer(&far, |_| Some(secret("open")), "job"));
        (caller(&near), answerer.join().unwrap())
    }

    fn secret(text: &str) -> Secret {
        Secret::new(text.as_bytes(), Source::Variable)
    }

    #[test]
    fn both_sides_learn_what_differs() {
        assert!(matches!(answered(|socket| call(socket, &secret("open"), "job")), (Ok(()), Ok(false))));
        for (text, job, expected) in [("shut", "job", "another secret"), ("open", "", "another job")] {
            let (caller, answerer) = answered(|socket| call(socket, &secret(text), job));
            assert!(caller.unwrap_err().to_string().contains(expected));
            assert!(answerer.unwrap_err().to_string().contains(expected));
        }
    }

    #[test]
    fn a_proof_for_another_nonce_gets_nothing_back() {
        let (verdict, answerer) = answered(|socket| {
            let openings = [Opening::new(false).unwrap(), Opening::new(false).unwrap()];
            socket.write(&openings[0]).unwrap();
            socket.read::<Opening>().unwrap();
            socket.write(&Transcript { openings, secret: &secret("open"), job: "job" }.proof(CALLER)).unwrap();
            socket.read::<Verdict>().unwrap()
        });
        assert!(answerer.is_err());
        assert_eq!(verdict.proof.as_bytes(), [0; 64]);
    }

    #[test]
    fn another_version_is_named() {
        let (theirs, answerer) = answered(|socket| {
            socket.write(&Opening { version: 9.into(), ..Opening::new(false).unwrap() }).unwrap();
            socket.read::<Opening>().unwrap()
        });
        assert_eq!(theirs.version.get(), WIRE_VERSION);
        assert!(answerer.unwrap_err().to_string().contains("wire version 9"));
    }
}
