//! The `tcp` link.
