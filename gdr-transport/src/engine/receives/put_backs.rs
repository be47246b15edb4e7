//! Dropped receives whose buffers the library cannot keep, while their messages are being copied out.
//!
//! Python cannot wait for that in a drop, so the program may start another receive into the same array meanwhile.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::engine::requests::{KeptId, RequestId, Requests, Stage};
use crate::layout::{View, are_apart};
use crate::memory::Located;

pub(super) struct PutBack {
    pub id: RequestId,
    pub buffer: View,
    /// The place of its message, if it has one.
    pub kept: Option<KeptId>,
    pub is_overwritten: bool,
    /// Later receives into the buffer wait until this has been dropped.
    pub gate: Arc<()>,
}

/// A receive that runs into the same buffer as another.
struct Sharer {
    address: usize,
    is_overwritten: bool,
}

#[derive(Default)]
pub(in crate::engine) struct PutBacks {
    pub(super) all: Vec<PutBack>,
    sharers: FxHashMap<RequestId, Sharer>,
}

impl PutBacks {
    /// Has a new receive leave `buffer` alone until the messages in it have been copied out.
    #[inline]
    pub fn hold_back(&self, buffer: &mut Located) {
        if !self.all.is_empty() && buffer.span.len > 0 {
            self.add_gates(buffer);
        }
    }

    #[cold]
    fn add_gates(&self, buffer: &mut Located) {
        // A bounced buffer no longer tells where the caller's is.
        let view = (!buffer.is_bounced()).then(|| buffer.view());
        let earlier = self.all.iter().filter(|it| view.as_ref().is_none_or(|view| !are_apart(view, &it.buffer)));
        let gates: Vec<_> = earlier.map(|it| Arc::downgrade(&it.gate)).collect();
        buffer.gates = (!gates.is_empty()).then(|| Box::new(gates));
    }

    /// Notes that the receive `id` runs into the same buffer as the others that were noted with `address`.
    pub fn note_sharer(&mut self, id: RequestId, address: usize) {
        self.sharers.entry(id).or_insert(Sharer { address, is_overwritten: false });
    }

    #[inline]
    pub fn has_sharers(&self) -> bool {
        !self.sharers.is_empty()
    }

    /// Forgets a receive that has been taken or dropped. Returns whether another may have overwritten its message, and
    /// the others that have no message yet.
    #[cold]
    pub fn remove_sharer(&mut self, requests: &Requests, id: RequestId, has_message: bool) -> (bool, Vec<RequestId>) {
        let Some(Sharer { address, mut is_overwritten }) = self.sharers.remove(&id) else { return Default::default() };
        let mut posted = Vec::new();
        for (other, sharer) in self.sharers.iter_mut().filter(|(_, it)| it.address == address) {
            match &requests[*other].stage {
                Stage::Posted(_) => posted.push(*other),
                Stage::Done(outcome) if outcome.report.is_none() => {}
                _ => (is_overwritten, sharer.is_overwritten) = (true, sharer.is_overwritten || has_message),
            }
        }
        (is_overwritten, posted)
    }
}
