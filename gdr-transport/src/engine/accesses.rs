//! What the engine keeps of the gets and puts between this context and one peer.

use std::collections::VecDeque;
use std::mem;

use slab::Slab;

use super::requests::RequestId;
use crate::layout::{self, Layout};
use crate::link::INLINE_LIMIT;
use crate::path::Connection;
use crate::protocol::{Access, AccessId, AccessWindow, Frame, Violation};

/// Half of what a link holds at once.
const SOURCE_LAYOUT_LIMIT: usize = 32 << 10;

/// A get or a put of ours whose request has not left.
pub(super) struct Queued {
    pub request: RequestId,
    pub access: Access,
    layout: Option<Layout>,
    /// Empty until it is first in the queue, since any number of requests may share one long layout.
    encoded_layout: Vec<u8>,
    sent: usize,
}

/// A get or a put of ours that the owner has yet to answer with `Served`.
pub(super) struct Asked {
    pub request: RequestId,
    /// The layout in the region, which the reply to a get need not repeat.
    pub layout: Option<Layout>,
    pub access: Access,
    /// Whether the request counts the answer among its pings, and so waits for it.
    pub is_awaited: bool,
    layout_len: usize,
}

/// Our accesses to the peer's regions. They have a queue of their own, so that no send waits behind one.
#[derive(Default)]
pub(super) struct Outgoing {
    /// Some may have been cancelled.
    pub queue: VecDeque<Queued>,
    pub asked: Slab<Asked>,
    window: AccessWindow,
}

impl Outgoing {
    pub fn push(&mut self, request: RequestId, access: Access, layout: Option<&Layout>) {
        self.queue.push_back(Queued { request, access, layout: layout.cloned(), encoded_layout: Vec::new(), sent: 0 });
    }

    /// Sends as much of the first request as the window and the link allow. Returns its id once all of it has left.
    pub fn send_first(&mut self, connection: &mut Connection) -> Option<AccessId> {
        let Queued { layout, encoded_layout, sent, .. } = self.queue.front_mut()?;
        if let Some(layout) = layout.as_ref().filter(|_| encoded_layout.is_empty()) {
            *encoded_layout = layout::encode(layout);
        }
        let layout_len = encoded_layout.len();
        if !self.window.has_room(layout_len) {
            return None;
        }
        if !(send_parts(connection, encoded_layout, sent) && connection.transport.has_room(0)) {
            return None;
        }
        let Queued { request, access, layout, .. } = self.queue.pop_front()?;
        let asked = Asked { request, layout, access, is_awaited: false, layout_len };
        let id = AccessId::try_from(self.asked.insert(asked)).expect("the window is smaller");
        self.window.add(layout_len);
        connection.send(Frame::Access { id, access, layout_len });
        Some(id)
    }

    pub fn get_mut(&mut self, id: AccessId) -> Result<&mut Asked, Violation> {
        self.asked.get_mut(id.into()).ok_or(Violation("an answer came to no get or put"))
    }

    pub fn on_served(&mut self, id: AccessId) -> Result<Asked, Violation> {
        self.get_mut(id)?;
        let asked = self.asked.remove(id.into());
        self.window.remove(asked.layout_len);
        Ok(asked)
    }
}

/// Sends the layout of a put's own buffer between its request and its announcement, so that the owner need not ask for it.
/// Returns false if it is too long for that, or the link has no room.
pub(super) fn send_source_layout(connection: &mut Connection, layout: &Layout) -> bool {
    !layout.is_list()
        && layout::encoded_len(layout) <= SOURCE_LAYOUT_LIMIT
        && send_parts(connection, &layout::encode(layout), &mut 0)
}

/// Sends a layout from `sent` on, as far as the link has room. Returns true if that was all.
fn send_parts(connection: &mut Connection, encoded: &[u8], sent: &mut usize) -> bool {
    for part in encoded[*sent..].chunks(INLINE_LIMIT) {
        if !connection.transport.has_room(part.len()) {
            return false;
        }
        connection.send_with(Frame::AccessLayout { offset: *sent }, part);
        *sent += part.len();
    }
    true
}

/// A get or a put of the peer's, from its request to our `Served`.
pub(super) struct Admitted {
    pub id: AccessId,
    pub access: Access,
    pub layout: Option<Layout>,
    layout_len: usize,
}

/// The peer's accesses to our regions.
#[derive(Default)]
pub(super) struct Incoming {
    /// As much as has come of the next layout.
    encoded_layout: Vec<u8>,
    window: AccessWindow,
}

impl Incoming {
    /// A part at offset 0 replaces what has come of a request that was cancelled.
    pub fn on_layout_part(&mut self, offset: usize, part: &[u8]) -> Result<(), Violation> {
        let encoded = &mut self.encoded_layout;
        encoded.truncate(offset);
        let fits = encoded.len() + part.len() <= layout::MAX_ENCODED_LEN && encoded.try_reserve(part.len()).is_ok();
        if encoded.len() != offset || !fits {
            return Err(Violation("the layout of a get or put has a gap, is over the limit, or finds no memory"));
        }
        encoded.extend_from_slice(part);
        Ok(())
    }

    pub fn admit(&mut self, id: AccessId, access: Access, layout_len: usize) -> Result<Admitted, Violation> {
        let encoded = mem::take(&mut self.encoded_layout);
        let layout = (layout_len > 0).then(|| layout::decode(&encoded)).transpose()?;
        let is_whole = layout.as_ref().is_none_or(|it| encoded.len() == layout_len && it.len() == access.len);
        if !is_whole || !self.window.has_room(layout_len) {
            return Err(Violation("a get or put does not fit its layout, or is over the limit"));
        }
        self.window.add(layout_len);
        Ok(Admitted { id, access, layout, layout_len })
    }

    /// What [`send_source_layout`] has sent. It may have been cut short, and its buffer is then not exposed.
    pub fn take_source_layout(&mut self) -> Option<Layout> {
        let encoded = mem::take(&mut self.encoded_layout);
        (encoded.len() <= SOURCE_LAYOUT_LIMIT).then(|| layout::decode(&encoded).ok()).flatten()
    }

    pub fn on_served(&mut self, admitted: &Admitted) {
        self.window.remove(admitted.layout_len);
    }

    pub fn is_idle(&self) -> bool {
        self.window.is_empty()
    }
}

/// Whom the peer's next `Announce` is for, if not for matching.
pub(super) enum Addressee {
    Get(AccessId),
    Put(Box<Admitted>),
}
