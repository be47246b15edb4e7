//! Receives: matching, one [`Recv`](recv::Recv) for each that needs more than a `memcpy`, and the kept messages.

mod addressed;
mod blocked;
mod frames;
mod keeping;
mod kept;
mod matching;
mod probes;
mod put_backs;
mod recv;
mod spares;

pub(super) use addressed::{Addressed, await_reply, fail_matched, notify, reject_claimed, waiting_messages};
pub(super) use blocked::Blocked;
pub(super) use matching::Receives;
