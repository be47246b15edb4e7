//! Safe owners of libibverbs objects.
//!
//! Each object keeps its parents alive, so they may be dropped in any order, and all are `Send + Sync`. What stays
//! `unsafe` is handing memory to the NIC: registering it and posting requests on it.

mod address;
mod completion_channel;
mod completion_queue;
mod device;
mod error;
mod gid;
mod handle;
mod memory_region;
mod port;
mod protection_domain;
mod queue_pair;
mod request;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use address::QueuePairAddress;
pub(crate) use completion_channel::CompletionChannel;
pub(crate) use completion_queue::{Completion, CompletionFailure, CompletionQueue};
pub(crate) use device::{Device, ListedDevice, devices};
pub(crate) use error::{Error, ErrorKind};
pub(crate) use gid::{Gid, choose_gid};
pub(crate) use memory_region::{Access, MemoryRegion};
pub(crate) use port::Port;
pub(crate) use protection_domain::ProtectionDomain;
pub(crate) use queue_pair::{PathConfig, QueuePair, QueuePairConfig, Unconnected};
pub(crate) use request::{RemoteSegment, Segment, SendOptions};
