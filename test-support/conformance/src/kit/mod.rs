//! What scenarios are written with.

mod block;
mod checks;
mod connect;
mod expected;
mod flow;
mod holdings;
mod machine;
mod ordered;
mod pair;
mod picked;
pub mod verbs;
mod way;

pub use block::{Block, Mem, UNTOUCHED};
pub use checks::{assert_mentions, eventually, fails_with, finish, within};
pub use connect::{Settings, connect_all, connect_by_port, connect_pair, connect_with, context_with, try_context_with};
pub use expected::Facts;
pub use flow::{Calls, Flow, Traffic};
pub use holdings::{Holdings, library_threads, threads_named};
pub use machine::{Fabric, cut, shell, unshare};
pub use ordered::{By, End, Exchange, Payload, on, while_both_wait};
pub use pair::{MARGIN, Pair};
pub use picked::Picked;
pub use way::{
    GDR_ONLY, IMPATIENT, IPC_ONLY, NO_CROSS_MEMORY, STAGED_ONLY, TINY_CHUNKS, Way, on_device_ways, on_every_way,
};

use std::time::Duration;

use crate::harness::RIG;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// A length that is sent eagerly from host memory.
pub const SMALL: usize = 101;

/// A length that waits for its receive and takes several chunks.
pub fn large() -> usize {
    RIG.scaled(3 * MIB + 1, 320 * KIB + 1)
}

/// Long enough for something that should not happen to show itself.
pub const MOMENT: Duration = Duration::from_millis(50);
