//! Sends: one [`Send`](send::Send) for each that could not leave at once, and the table of them.

mod send;
mod table;

pub(crate) use send::Params;
pub(super) use send::Purpose;
pub(super) use table::{Sends, send_at_once};
