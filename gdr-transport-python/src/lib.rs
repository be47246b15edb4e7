//! `gdr_transport._native`, on which the classes in `python/gdr_transport` are built.
//!
//! Two rules keep it from deadlocking with the interpreter. No thread of the library takes the GIL: they leave
//! chores for a Python thread. And no thread takes the GIL while it holds a lock.

mod array;
mod asyncio;
mod channel;
mod chores;
mod collective;
mod context;
mod error;
mod log;
mod operation;
mod party;
mod process;
mod region;
mod report;
mod request;
mod running;
mod shared_arrays;
mod waiting;
mod world;

use std::ffi::OsString;
use std::process::ExitCode;

use pyo3::prelude::*;

/// Runs the `gdrt` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
    let status = py.detach(|| gdr_transport_cli::run(arguments, Some(launcher)));
    // An `ExitCode` can be compared, but not read.
    (0..=u8::MAX).find(|number| ExitCode::from(*number) == status).unwrap_or(1)
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::{
        array::Blocks,
        asyncio::Notifier,
        channel::{Channel, start_channels},
        chores::{do_chores, wait_for_chores},
        collective::{abort, barrier, collective, collective_counters, refuse, split},
        context::{Context, Listener, PeerEvents},
        log::{level_in_environment, start_log},
        operation::Operation,
        party::{Message, Party},
        process::close_all,
        region::Remote,
        report::{Envelope, Explanation, PeerId, Transfer},
        request::Request,
        run_command,
        world::World,
    };
}
