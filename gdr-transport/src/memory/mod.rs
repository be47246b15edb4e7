//! A caller's buffer: where it is, when it may be touched, how far a transfer has got, and when it is free again.

mod bouncing;
mod copies;
mod cursor;
mod in_flight;
mod keep_alive;
mod located;
mod members;

pub(crate) use bouncing::{CudaContexts, Placed};
pub(crate) use copies::{copy_if_in_place, copy_to_host, copy_when_ready, prepare_region};
pub(crate) use cursor::Cursor;
pub(crate) use in_flight::InFlight;
pub(crate) use keep_alive::KeepAlive;
pub use located::BufferRef;
pub(crate) use located::{Located, Location, query};
pub(crate) use members::Members;
