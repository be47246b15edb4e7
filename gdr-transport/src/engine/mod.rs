//! Progress: drives the protocol's state machines over links and paths.
//!
//! All of a context's state is one [`Worker`](worker::Worker) behind one lock, and nothing in it waits for a peer.
//! Whoever holds the lock makes progress: a thread that waits for a request, or else the background thread.

// The calls of the API, which take the lock and wait.
mod allocations;
mod background;
mod calls;
mod connections;
mod exit;
mod lock;
mod poller;
mod region_calls;

// The worker, and the parts that own its state.
mod accesses;
mod by_request;
mod cancelling;
mod closed_batch;
mod closing;
mod completions;
mod env;
mod names;
mod patience;
mod peer;
mod peers;
mod poll_set;
mod receives;
mod regions;
mod requests;
mod sends;
mod subscriptions;
mod worker;

pub(crate) use allocations::Allocation;
pub(crate) use background::ProgressThread;
pub(crate) use calls::{Engine, Started};
pub(crate) use cancelling::Remains;
pub(crate) use completions::Completions;
pub(crate) use env::trace;
pub(crate) use exit::{LOCK_PATIENCE, Undelivered, deliver_at_exit};
pub(crate) use names::{PeerName, ProcessName};
pub(crate) use patience::{Wait, timed_out};
pub(crate) use peer::{Attachment, PeerSettings};
pub(crate) use peers::context_closed;
pub(crate) use region_calls::{expose, start_access};
pub(crate) use requests::RequestId;
pub(crate) use sends::Params;
pub use subscriptions::PeerEvent;
