//! Keeps two contexts that connect by address to one connection, even if each calls the other at once.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::address::ContextId;
use crate::engine::{Attachment, Engine};
use crate::protocol::PeerId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Entry {
    Calling,
    Answering,
    Connected(PeerId),
}

#[derive(Default)]
pub(super) struct Directory {
    entries: Mutex<HashMap<ContextId, Entry>>,
    changed: Condvar,
}

pub(super) enum Turn {
    Connected(Attachment),
    /// The caller must end it with [`Directory::end`].
    Call,
    TimedOut,
}

impl Directory {
    /// Waits while a connection to `other` is being made, by another thread or by `other`.
    pub fn turn_to_call(&self, engine: &Engine, other: ContextId, deadline: Instant) -> Turn {
        let mut entries = self.entries.lock();
        let is_under_way =
            |entries: &mut HashMap<_, _>| matches!(entries.get(&other), Some(Entry::Calling | Entry::Answering));
        if self.changed.wait_while_until(&mut entries, is_under_way, deadline).timed_out() {
            return Turn::TimedOut;
        }
        if let Some(Entry::Connected(peer)) = entries.get(&other)
            && engine.is_of_use(*peer)
            && let Ok(attachment) = engine.attach(*peer)
        {
            return Turn::Connected(attachment);
        }
        entries.insert(other, Entry::Calling);
        Turn::Call
    }

    /// Whether to take a call from `other`. Of two calls that cross, the one from the lower id stands.
    pub fn begin_answering(&self, engine: &Engine, own: ContextId, other: ContextId) -> bool {
        let mut entries = self.entries.lock();
        let takes_it = match entries.get(&other) {
            None => true,
            Some(Entry::Calling) => other < own,
            Some(Entry::Answering) => false,
            Some(Entry::Connected(peer)) => !engine.is_connected(*peer),
        };
        if takes_it {
            entries.insert(other, Entry::Answering);
        }
        takes_it
    }

    /// Ends what was begun as `attempt`. False if that failed and a crossing call has taken its place.
    pub fn end(&self, other: ContextId, attempt: Entry, peer: Option<PeerId>) -> bool {
        let mut entries = self.entries.lock();
        let is_current = entries.get(&other) == Some(&attempt);
        match peer {
            Some(peer) => drop(entries.insert(other, Entry::Connected(peer))),
            None if is_current => drop(entries.remove(&other)),
            None => {}
        }
        self.changed.notify_all();
        is_current || peer.is_some()
    }
}
