//! The `rdma` link.

mod loopback;
mod nics;

pub(crate) use loopback::{Loopback, LoopbackError};
pub(crate) use nics::{Nic, Nics, Registration};
