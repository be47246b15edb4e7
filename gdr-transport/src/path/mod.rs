//! The ways to move a message's bytes: one module for each [`Plan`](crate::route::Plan), behind one trait.
//!
//! A way sees a cursor, one peer's connection and the context's GPUs and cards. It knows nothing of matching or of
//! requests, and tells its caller how things stand by the [`Progress`] that it returns.

mod any;
mod connection;
mod device_copy;
mod explain;
mod exposure;
mod kernel_use;
mod layouts;
mod mover;
mod packing;
mod peer_gpus;
mod resources;
mod route_cache;
mod routing;
mod set_up;
mod staging;
mod transfer;

mod cma;
mod device_bounce;
mod eager;
mod pipeline;
mod pull;
mod push;
mod ring;
mod zero_copy;

pub(crate) use any::AnyMover;
pub(crate) use connection::{Connection, no_path};
pub(crate) use explain::explain;
pub(crate) use exposure::expose_with_envelope;
pub(crate) use layouts::{announce_layout, announced_layout, on_layout_part};
pub(crate) use mover::{Cx, discard};
pub(crate) use resources::{CopyToken, Held, Resources, TransferId};
pub(crate) use routing::WithoutReceive;
pub(crate) use set_up::prepare_cuda_context;
pub(crate) use staging::Staging;
pub(crate) use transfer::{Progress, RemoteBuffer, TransferState};
