//! The `rdma` link.

mod nics;

pub(crate) use nics::{Nic, Nics, Registration};
