//! What the library keeps for each GPU: copy streams, kernels, bounce buffers and mailboxes.

pub(crate) mod bounce;
mod copy_stream;
mod device;
mod gpus;
mod guard;
pub(crate) mod layout_steps;
pub(crate) mod mailbox;
mod mailbox_memory;
pub(crate) mod packing;
mod persistent;
mod ring;
pub(crate) mod scratch;
mod shared;
#[cfg(test)]
mod test_rig;
mod trial;
pub(crate) mod upload;

pub(crate) use device::{Device, copy_to_device};
pub(crate) use gpus::{Gpus, MAX_GPUS};
pub(crate) use guard::{AwaitedStep, DriverGuard};
pub(crate) use mailbox_memory::MailboxMemory;
pub(crate) use persistent::{CopyKind, Job};
pub(crate) use ring::{DeviceRing, RingPlace};
pub(crate) use shared::Ownership;
pub(crate) use trial::TrialOffer;
