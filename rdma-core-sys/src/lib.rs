//! The part of libibverbs that gdr-transport uses, opened at run time.
//!
//! It serves that crate alone, and may change in any version.
//!
//! Nothing is linked and no header is needed to build. [`Library::get`] opens `libibverbs.so.1` and resolves each
//! function at the symbol version whose ABI is declared here. The data-path verbs are inline in the C header and have
//! no symbol, so [`ibv_post_send`] and its kin call through the context's table, as the header does.
//!
//! Names follow `<infiniband/verbs.h>`, whose manual pages are the reference. To compare every size, offset and
//! constant with the installed header, run `cargo test -p gdr-rdma-core-sys --features abi-check`.

#![allow(non_camel_case_types)]

mod constants;
mod inline;
mod library;
mod types;

pub use constants::*;
pub use inline::*;
pub use library::*;
pub use types::*;
