//! The `gdr` path.
