//! Checks that the stand-in is as strict as it claims. Each test runs in processes of its own.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the tests are raw driver calls, many of them wrong on purpose")]

mod graphs;
mod one_process;
mod rig;
mod two_processes;
mod waiting;
