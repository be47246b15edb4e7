//! Telling a buffer's layout to the peer that is to copy to or from it.

use std::mem;

use super::connection::Connection;
use super::mover::Cx;
use super::transfer::TransferState;
use crate::layout::{self, Layout, MAX_ENCODED_LEN};
use crate::link::INLINE_LIMIT;
use crate::protocol::{Exposed, Frame, Role, Violation};

/// The longest layout that travels with its envelope. Any strided one does. It waits with an unmatched message.
const WITH_ENVELOPE_LIMIT: usize = 256;
/// In place of a layout that does not travel with its envelope.
const TOLD_LATER: &[u8] = &[0];

pub(super) fn fits_envelope(layout: &Layout) -> bool {
    !layout.is_list() && layout::encoded_len(layout) <= WITH_ENVELOPE_LIMIT
}

/// The payload of the announcement of a buffer with `layout`.
pub(crate) fn announce_layout(connection: &Connection, layout: &Layout, exposed: Exposed) -> Vec<u8> {
    match exposed {
        // Across a network each side chooses for its own buffer.
        _ if !connection.capabilities.is_local => Vec::new(),
        Exposed::No => TOLD_LATER.into(),
        // That of a get has come from the peer, and that of a put has gone ahead.
        _ if !fits_envelope(layout) => TOLD_LATER.into(),
        _ => layout::encode(layout),
    }
}

/// The layout in an announcement's payload, which is not empty. For a get or a put, it may be `known`.
#[cold]
pub(crate) fn announced_layout(
    payload: &[u8],
    exposed: Exposed,
    known: Option<Layout>,
) -> Result<Option<Layout>, Violation> {
    match exposed {
        Exposed::InExport { .. } if payload == TOLD_LATER && known.is_some() => Ok(known),
        Exposed::No if payload == TOLD_LATER => Ok(None),
        Exposed::InExport { .. } if payload.len() <= WITH_ENVELOPE_LIMIT => layout::decode(payload).map(Some),
        _ => Err(Violation("a layout came with an envelope that cannot have one")),
    }
}

/// Our buffer's layout on its way to the peer, ahead of the frame that exposes the buffer.
pub(super) struct Telling {
    encoded: Vec<u8>,
    sent: usize,
}

impl Telling {
    pub fn new(layout: &Layout) -> Self {
        Self { encoded: layout::encode(layout), sent: 0 }
    }

    /// Sends as much as the link has room for, and tells whether that was all.
    pub fn step(&mut self, cx: &mut Cx) -> bool {
        let id = cx.message();
        let frame = if cx.transfer.role == Role::Send { Frame::SendLayout { id } } else { Frame::RecvLayout { id } };
        for part in self.encoded[self.sent..].chunks(INLINE_LIMIT) {
            if !cx.connection.transport.has_room(part.len()) {
                return false;
            }
            cx.connection.send_with(frame, part);
            self.sent += part.len();
        }
        true
    }
}

/// Takes the next part of the peer's layout.
pub(crate) fn on_layout_part(transfer: &mut TransferState, part: &[u8]) -> Result<(), Violation> {
    let encoded = &mut transfer.layouts.get_or_insert_default().incoming;
    if encoded.len() + part.len() > MAX_ENCODED_LEN || encoded.try_reserve(part.len()).is_err() {
        return Err(Violation("a layout is over the limit, or there is no memory for it"));
    }
    encoded.extend_from_slice(part);
    Ok(())
}

/// The layout whose parts have come since the last call, if any have.
pub(super) fn take_told_layout(transfer: &mut TransferState) -> Result<Option<Layout>, Violation> {
    let encoded = transfer.layouts.as_mut().map(|it| mem::take(&mut it.incoming)).filter(|it| !it.is_empty());
    encoded.map(|encoded| layout::decode(&encoded)).transpose()
}
