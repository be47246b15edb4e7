//! Makes doctests of the Rust code in the README and the manual. `tests/manual.rs` checks that no page is missing.

#![cfg(doctest)]

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/collectives.md")]
mod collectives {}

#[doc = include_str!("../docs/getting-started.md")]
mod getting_started {}

#[doc = include_str!("../docs/jobs.md")]
mod jobs {}

#[doc = include_str!("../docs/layouts.md")]
mod layouts {}

#[doc = include_str!("../docs/regions.md")]
mod regions {}

#[doc = include_str!("../docs/services.md")]
mod services {}

#[doc = include_str!("../docs/slow.md")]
mod slow {}

#[doc = include_str!("../docs/streams.md")]
mod streams {}
