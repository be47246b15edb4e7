//! A failure that leaves the ranks out of step for good, and the notice by which they tell each other of it.

use strum::FromRepr;

use crate::cuda::CudaError;
use crate::error::{Error, ErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub(super) enum Cause {
    Left,
    Died,
    TimedOut,
    Aborted,
    Failed,
}

#[derive(Debug, Clone)]
pub(super) struct Fault {
    /// The rank that it is owed to, unless that is this one.
    rank: Option<usize>,
    cause: Cause,
    pub error: Error,
}

impl Fault {
    pub fn of(rank: usize, cause: Cause) -> Self {
        let (kind, text) = match cause {
            Cause::Left => (ErrorKind::PeerLost, "has left the job"),
            Cause::Died => (ErrorKind::PeerLost, "has died or cannot be reached"),
            Cause::TimedOut => (ErrorKind::Timeout, "has timed out"),
            Cause::Aborted => (ErrorKind::PeerFailed, "has aborted"),
            Cause::Failed => (ErrorKind::PeerFailed, "has failed; its own error says why"),
        };
        Self { rank: Some(rank), cause, error: Error::new(kind, format_args!("rank {rank} {text}")) }
    }

    /// The failure of a transfer with `rank`, or of a call to it.
    pub fn with(rank: usize, error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Closed => Self::of(rank, Cause::Left),
            ErrorKind::PeerLost => Self::of(rank, Cause::Died),
            ErrorKind::Truncated => Self::violation(rank),
            kind => Error::new(kind, format_args!("with rank {rank}: {error}")).into(),
        }
    }

    pub fn violation(rank: usize) -> Self {
        Error::new(ErrorKind::Protocol, format_args!("rank {rank} has sent what no rank of this job would")).into()
    }

    pub fn timed_out(awaited: impl std::fmt::Display) -> Self {
        let error = Error::new(ErrorKind::Timeout, format_args!("the time-out passed while waiting for {awaited}"));
        Self { rank: None, cause: Cause::TimedOut, error }
    }

    pub fn aborted() -> Self {
        Self {
            rank: None,
            cause: Cause::Aborted,
            error: Error::new(ErrorKind::Cancelled, "the world has been aborted"),
        }
    }

    /// The word that tells another rank of it.
    pub fn notice(&self, own_rank: usize) -> u64 {
        (self.rank.unwrap_or(own_rank) as u64) << 8 | self.cause as u64
    }

    pub fn from_notice(word: u64, sender: usize, size: usize) -> Self {
        match (word as usize >> 8, Cause::from_repr(word as u8)) {
            (rank, Some(cause)) if rank < size => Self::of(rank, cause),
            _ => Self::violation(sender),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { rank: None, cause: Cause::Failed, error }
    }
}

impl From<CudaError> for Fault {
    fn from(error: CudaError) -> Self {
        Error::from(error).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_must_name_a_rank_of_the_job_and_a_cause() {
        let heard = |word| Fault::from_notice(word, 1, 3).error.to_string();
        assert_eq!(heard(Fault::aborted().notice(2)), "rank 2 has aborted");
        for word in [Fault::aborted().notice(3), 0xff, u64::MAX] {
            assert_eq!(heard(word), "rank 1 has sent what no rank of this job would");
        }
    }
}
