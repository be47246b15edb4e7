//! The Rust API: every public item with its signature, and every trait that a public type has.

use anyhow::{Context as _, Result};

use crate::record::Promises;

/// Programs cannot name these on stable Rust.
const UNSTABLE_TRAITS: [&str; 3] = ["::Freeze for ", "::UnsafeUnpin for ", "::StructuralPartialEq for "];

pub fn promises(rustdoc_json: &str) -> Result<Promises> {
    let api = public_api::Builder::from_rustdoc_json(rustdoc_json).omit_blanket_impls(true).build();
    let api = api.context("cannot read rustdoc's JSON; a newer Rust may need a newer public-api crate")?;
    Ok(api.items().map(ToString::to_string).filter(|line| is_promise(line)).collect())
}

/// That a type lacks a trait, as in `impl !Sync`, is no promise.
fn is_promise(line: &str) -> bool {
    !line.contains(" !core::") && !UNSTABLE_TRAITS.iter().any(|name| line.contains(name))
}
