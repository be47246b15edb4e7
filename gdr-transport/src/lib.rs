//! CUDA-aware point-to-point messaging.
//!
//! [`Endpoint::send`] picks CUDA IPC, GPUDirect RDMA or a pipeline through pinned host memory from the pointer, the
//! size and the topology. Every [`Transfer`] reports the path it took, and [`Endpoint::explain`] says why not another.
//!
//! ```
//! # fn main() -> gdr_transport::Result<()> {
//! let context = gdr_transport::Context::new()?;
//! let peer = context.connect_to(&context.address()?)?; // a context may talk to itself
//!
//! let mut inbox = [0u32; 4];
//! let got = peer.tag(7).sendrecv(&[1u32, 2, 3], &mut inbox)?;
//! println!("{} bytes by {}", got.len(), got.path());
//! assert_eq!(inbox, [1, 2, 3, 0]);
//! # Ok(())
//! # }
//! ```
//!
//! | to | use |
//! |---|---|
//! | block until done | [`Options::send`], [`Options::recv`], [`Options::sendrecv`] |
//! | send a face of a grid, or scattered pages | [`Layout`], [`BufferList`] |
//! | overlap, with borrowed buffers | [`Context::scope`] |
//! | overlap or `await`, with owned buffers | [`Options::send_owned`], [`Options::recv_owned`] |
//! | leave it to a CUDA stream or graph | [`Channel`], [`Options::enqueue_send`], [`Options::enqueue_recv`] |
//! | let peers read or write memory on their own | [`Context::expose`], [`Endpoint::attach`] |
//! | exchange the faces of a grid | [`Halo`] |
//! | wait for any of many | [`CompletionQueue`] |
//! | look before receiving | [`Options::probe`], [`Options::claim`] |
//! | serve peers that come and go | [`Listener::accept_async`], [`Context::peer_events`], [`Options::ignore_losses`] |
//! | talk to the ranks of a job | [`World`] |
//! | reduce, gather or broadcast among them | [`World::all_reduce`], [`Collective`] |
//!
//! The default feature `cudarc-0-19` lets cudarc 0.19's slices, views and streams be passed directly. It adds
//! `Context::alloc_zeros`, for slices that a peer can map, and `SharedSlice`, for owned ranges of a slice. Without it, device
//! memory comes as a [`Buffer`] or a [`RawBuffer`].

#![warn(missing_docs, missing_debug_implementations)]

mod buffer;
mod channel;
mod collective;
mod config;
mod context;
mod diagnosis;
mod endpoint;
mod enqueued;
mod error;
mod offload;
mod options;
mod peer_events;
mod queue;
mod region;
mod report;
mod request;
mod scope;
mod world;

mod bootstrap;
mod cipher;
mod cuda;
mod engine;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod gdr;
mod gpu;
mod layout;
mod link;
mod log;
mod mapping;
mod memory;
mod os;
mod path;
mod protocol;
mod route;
mod topology;
mod verbs;

pub use bootstrap::Address;
#[cfg(feature = "cudarc-0-19")]
pub use buffer::SharedSlice;
pub use buffer::{Buffer, BufferList, Memory, RawBuffer, RecvBuffer, SendBuffer, Stream};
pub use channel::{Channel, Halo};
pub use collective::{Collective, DataType, Numbers, Op};
pub use config::Setting;
#[doc(hidden)]
pub use config::log_level;
pub use context::{Context, ContextBuilder};
pub use diagnosis::{Check, Component, Diagnosis};
pub use endpoint::{Endpoint, Listener};
pub use engine::PeerEvent;
pub use enqueued::Enqueued;
pub use error::{Error, ErrorKind, Result};
pub use layout::Layout;
pub use options::{Message, Options};
#[doc(hidden)]
pub use os::write_log;
pub use peer_events::PeerEvents;
pub use protocol::{Envelope, PeerId};
pub use queue::CompletionQueue;
pub use region::{Access, Region, Remote, RemoteOptions};
pub use report::{Counters, Explanation, Traffic, Transfer};
pub use request::Request;
pub use route::{Copier, Link, Method, Path, Reason};
pub use scope::{Pending, Scope};
pub use world::World;
