//! The whole message in one frame, paid for with credit: an `Eager`, or a `Body` if it was announced.
//!
//! The sender chooses this way, so the receiver has no mover for it, and only [copies](super::Staging::copy_in) the payload.

use super::mover::{Cx, Mover, Progress};
use super::resources::Held;
use crate::link::{INLINE_LIMIT, Payload, Slot};
use crate::protocol::{Envelope, Frame, Violation, Window};
use crate::route::Path;

#[derive(Default)]
pub(crate) struct Eager {
    /// Where the bytes go, unless they go inline or a copy holds it.
    slot: Option<Slot>,
    /// Whether credit has been spent on a message that has not left.
    is_paid: bool,
}

impl Eager {
    #[inline]
    pub fn reserve(cx: &mut Cx) -> Option<Self> {
        let (len, connection) = (cx.transfer.cursor.len(), &mut *cx.connection);
        if !connection.credit.covers(len) {
            return None;
        }
        let goes_inline = cx.transfer.buffer.can_go_inline() && len <= INLINE_LIMIT;
        let slot = if goes_inline { None } else { Some(connection.transport.reserve(len)?) };
        Some(Self { slot, is_paid: connection.credit.try_spend(len) })
    }
}

impl Mover for Eager {
    fn start_recv(&mut self, _: &mut Cx) -> Progress {
        unreachable!("a matched message never gets this route")
    }

    fn on_accept(&mut self, _: &mut Cx, _: &[Window]) -> Result<Progress, Violation> {
        Err(Violation::BAD_ACCEPTANCE)
    }

    fn start_send(&mut self, cx: &mut Cx) -> Progress {
        match self.slot.take().map(|slot| cx.staging().copy_out(slot)) {
            Some(Ok(filled)) => self.slot = filled,
            Some(Err(error)) => return Progress::Failed(error),
            None => {}
        }
        Progress::Wait
    }

    fn on_copy(&mut self, cx: &mut Cx, held: Held) -> Progress {
        match held {
            Held::OutgoingSlot(slot) => self.slot = Some(slot),
            other => cx.staging().release(other),
        }
        Progress::Wait
    }

    /// Puts the message on the link. The caller wakes the peer.
    fn step(&mut self, cx: &mut Cx) -> Progress {
        let (Envelope { tag, word, .. }, route) = (cx.transfer.envelope, cx.transfer.route);
        let (on_device, staged) = (route.path == Path::Staged, route.reason);
        let frame = match cx.transfer.message {
            Some(id) => Frame::Body { id, on_device, staged },
            None => Frame::Eager { tag, word, on_device, staged },
        };
        match self.slot.take() {
            Some(slot) => cx.connection.transport.send(&frame, Payload::Slot(slot)),
            // SAFETY: the buffer is valid and ready, and only contiguous host memory goes inline.
            None => cx.connection.send_unsignalled(frame, unsafe { cx.transfer.cursor.span().bytes() }),
        }
        self.is_paid = false;
        Progress::Done
    }

    fn stop(&mut self, cx: &mut Cx) {
        if self.is_paid {
            cx.connection.credit.refund(cx.transfer.envelope.len);
        }
        if let Some(slot) = self.slot.take() {
            cx.connection.transport.unreserve(slot);
        }
    }
}
