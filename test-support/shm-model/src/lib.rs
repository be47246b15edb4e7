//! The `shm` link under loom, which runs a few steps of two threads in every order that the memory model allows.
//!
//! `link/mod.rs`, `link/shm/mod.rs` and `link/shm/ring.rs` are symbolic links to the library's files. What they stand on
//! is replaced: shared memory by [`memory`], whose every access loom sees, and the socket by a counter.

mod atomics;
#[allow(unused)]
mod link;
mod memory;
pub mod models;
#[allow(unused)]
#[path = "../../../gdr-transport/src/protocol/mod.rs"]
mod protocol;
#[allow(unused)]
#[path = "../../../gdr-transport/src/route/mod.rs"]
mod route;
#[allow(unused)]
mod surroundings;

pub use atomics::{Site, orderings_used, weaken};
use surroundings::{cuda, error, layout, os};
