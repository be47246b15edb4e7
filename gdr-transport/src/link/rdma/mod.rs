//! The `rdma` link: reliable-connected queue pairs on InfiniBand or RoCE.
//!
//! Frames travel as sends into a ring of receive cells, paid for with credits. A longer payload, and every chunk, stays
//! where it is and travels as a *piece*: its address and keys. The receiver reads it, and returning the frame's credit
//! tells the sender so. No peer may write to our memory. A piece may also come within a message's announcement, and is
//! then read once the message has its receive.
//!
//! A *rail* is a queue pair between one of our NICs and one of the peer's. `pairing` chooses the two. The first
//! rail carries the frames; others are connected when a piece first needs them.
//!
//! With several NICs, a *spare* stands by to take the frames over, and reads that were on a lost rail are repeated on
//! another. A caller's buffer that no rail reaches is *unreachable*: the link hands it back, and the rest of its message
//! goes through staging memory, which every NIC reaches.
//!
//! | | registered memory | descriptors | queue pairs |
//! |---|---|---|---|
//! | a peer | 520 KiB of cells, and up to 1 MiB of reserves | the control socket, and a completion channel each for the first rail and the spare | those two, and 1 a direction for each other rail |
//! | a context | 8 × `GDRT_STAGING_SIZE`, with every NIC | those of the open devices | none |

mod connector;
mod control_socket;
mod credits;
mod discovery;
mod failover;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod incoming;
mod lanes;
mod loopback;
mod message_ring;
mod nics;
mod outgoing;
mod pairing;
mod rail;
mod rails;
mod sequence;
mod setup;
mod staging;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

pub(crate) use discovery::kernel_devices;
pub(crate) use loopback::{Loopback, LoopbackError};
pub(crate) use nics::{Nic, Nics, Registration, fast_nics};
pub(crate) use setup::RdmaLinks;
pub(crate) use transport::Rdma;
