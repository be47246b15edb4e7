//! libgdrtransport: the C interface of `gdr-transport`, on its public Rust API.
//!
//! The comments on public items become `include/gdrtransport.h`, so they speak to C programmers.
//!
//! # Safety
//! Every function has one contract: a pointer is NULL or valid for what its type and the header say, and a handle
//! has not been destroyed. Arguments are references where Rust can say that, and `Option` wherever C can pass NULL.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod status;
mod version;

mod context;
mod endpoint;
mod listener;
mod world;

mod collective;

mod layout;
mod options;
mod transfer;

mod blocking;
mod probe;
mod queue;
mod request;

mod region;

mod channel;
mod enqueued;
mod halo;

pub mod log;
mod memory;
pub mod names;
mod report;

mod arguments;
mod boundary;
mod growable;
mod slots;
mod table;
#[cfg(test)]
mod wait_any_tests;
mod wait_set;
mod waiting;
