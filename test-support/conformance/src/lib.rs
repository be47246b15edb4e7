//! The conformance suite: what gdr-transport promises, checked through its public API between real processes.
//!
//! ```text
//! cargo run -p conformance                          # on this machine's GPU, or without one
//! scripts/with-stand-in cargo run -p conformance    # on the stand-in driver
//! conformance matching:: --skip device              # filters and --list work as in `cargo test`
//! conformance --ignored --nocapture                 # the long scenarios, with what their ranks print
//! ```
//!
//! The binary needs no other file. For each scenario it starts itself once per rank, with a private `HOME`. A scenario
//! that this machine cannot run is reported as ignored, with the reason.
//!
//! | variable | default | meaning |
//! |---|---|---|
//! | `TEST_REQUIRE` | | `gpu`, `stand-in` or both, with a comma: fail the scenarios that lack it. |
//! | `TEST_LINK` | `shm` | The link under test. |
//! | `TEST_HAS` | | What works here, with commas: `gdr`, `gdrcopy`; and what ranks may create: `namespaces`, `softroce` devices. |
//! | `TEST_ONLY` | | `gpu`: leave out the scenarios that use no GPU. |
//! | `TEST_SCALE` | `full` | `brief`: shorter messages, fewer rounds, and a seeded share of the ways, for an emulated machine. |
//! | `TEST_SEED` | `0` | Seeds the scenarios that make random choices. |
//! | `TEST_MAX_BYTES` | | Leave out the scenarios and cases with longer messages. At least 4194304. |
//! | `TEST_SLOWDOWN` | `1` | Multiplies every time limit, for an emulated machine. |
//! | `TEST_PREFIXES` | | Commands to start ranks under, dealt out in turn: `ip netns exec a, ip netns exec b`. |
//! | `TEST_HOSTS` | | Addresses that ranks listen at, dealt out in turn. If empty, every listener stays on loopback. |
//! | `TEST_ACROSS` | | `RANK@ADDRESS:PORT`: start only rank 0 or 1, and meet the other machine's run at rank 0's address. Give both the same filter and `--test-threads 1`. |
//!
//! Ranks inherit `GDRT_*` variables, but the scenarios assume the default limits and cost model.

mod harness;
mod kit;
mod scenarios;

/// Runs the suite, or one rank of a scenario.
pub fn main() -> std::process::ExitCode {
    harness::main(scenarios::all())
}
