//! Gets and puts, on top of the sends and receives that carry them. [`protocol`](crate::protocol) has their frames.

pub(super) mod asking;
mod serving;

pub(super) use serving::{Exposed, Regions};
