//! Receives that run into the same array.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::request::State;
use crate::waiting::lock;

/// The requests of a context's receives, by their array's address. The lock is only taken with the GIL held.
///
/// In `request = peer.irecv(array)`, the new receive starts before the old request is dropped, and it would overwrite a
/// message that the old one has taken.
#[derive(Default)]
pub struct SharedArrays(Mutex<HashMap<usize, SmallVec<[Weak<State>; 1]>>>);

impl SharedArrays {
    pub fn add(&self, address: usize, request: &Arc<State>) {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, requests| requests.iter().any(|it| it.strong_count() > 0));
            let room = all.len();
            all.reserve(room);
        }
        all.entry(address).or_default().push(Arc::downgrade(request));
    }

    /// Gives up the receives into the array at `address` that the program has cancelled or stopped waiting for, which
    /// saves their messages. Returns true if others are still running there.
    pub fn make_way(&self, py: Python<'_>, address: usize) -> PyResult<bool> {
        let earlier = Some(lock(&self.0)).filter(|all| !all.is_empty()).and_then(|mut all| all.remove(&address));
        let Some(earlier) = earlier else { return Ok(false) };
        let mut running: Vec<_> = earlier.iter().filter_map(Weak::upgrade).filter(|it| !it.is_over()).collect();
        if running.is_empty() {
            return Ok(false);
        }
        let noticed = py.import(intern!(py, "gdr_transport._asyncio")).and_then(|it| it.call_method0("notice_cancels"));
        running.extract_if(.., |it| it.is_left()).for_each(|it| it.give_up(py));
        running.iter().for_each(|it| it.note_shared_array(py, address));
        lock(&self.0).entry(address).or_default().extend(running.iter().map(Arc::downgrade));
        noticed.map(|_| !running.is_empty())
    }
}
