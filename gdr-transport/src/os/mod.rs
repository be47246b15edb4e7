//! Memory and process primitives of Linux that several layers need.

mod cma;
mod floats;
mod fork;
mod host_memory;
mod limits;
mod mapping;
mod monitor;
mod ranges;
mod routes;
mod signal;
mod socket;
mod span;
mod thread;
mod waiting;

// The `shm` link takes it from here, so that the model checker can put its own in its place.
pub(crate) use std::sync::atomic::fence;

pub(crate) use cma::{Directions, IdentityPage, ProcessMemory};
pub(crate) use floats::in_default_float_mode;
pub(crate) use fork::{ForkWatch, NotInherited};
pub(crate) use host_memory::is_surely_host;
pub(crate) use limits::{check_descriptors, check_file_size, check_memory};
pub(crate) use mapping::Mapping;
pub(crate) use monitor::Monitor;
pub(crate) use ranges::Ranges;
pub(crate) use routes::Interface;
pub(crate) use signal::Signal;
pub(crate) use socket::{Socket, connect_locally};
pub(crate) use span::Span;
pub use thread::write_log;
pub(crate) use thread::{is_library_thread, spawn, with_signals_blocked};
pub(crate) use waiting::{poll_until, takes_turns_on_core, yield_core};

pub(crate) use crate::error::memory_remedies;

pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Up to 256 bytes come in one piece.
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    Ok(bytes)
}
