//! The receiver maps the send buffer, and copies out of it.

use super::exposure::{Exposing, MappedBuffer, check_gpus, check_mapping_is_allowed, on_decline_or_other};
use super::layouts::{on_layout_part, take_told_layout};
use super::mover::{Cx, Mover, Progress};
use crate::link::Received;
use crate::protocol::{Exposed, Frame, Violation, Window};

#[derive(Default)]
pub(crate) struct Pull {
    source: MappedBuffer,
    awaits_offer: bool,
    offer: Exposing,
}

impl Mover for Pull {
    #[inline]
    fn start_recv(&mut self, cx: &mut Cx) -> Progress {
        if let Err(reason) = check_gpus(cx) {
            return Progress::Retry(reason);
        }
        // What came with the envelope may be mapped for another of our GPUs, or not at all.
        if let Exposed::InExport { export, offset } = cx.transfer.remote_exposure
            && let Some(progress) = self.source.start_from(cx, export, offset)
        {
            return progress;
        }
        (self.source, self.awaits_offer) = (MappedBuffer::default(), true);
        cx.send_accept(&[])
    }

    fn on_accept(&mut self, cx: &mut Cx, _: &[Window]) -> Result<Progress, Violation> {
        check_mapping_is_allowed(cx).map(|()| Progress::Wait)
    }

    /// Exposes the buffer. The send ends with the receiver's `Closed`.
    fn start_send(&mut self, cx: &mut Cx) -> Progress {
        self.offer.start(cx)
    }

    fn step(&mut self, cx: &mut Cx) -> Progress {
        self.offer.step(cx).unwrap_or_else(|| self.source.step(cx))
    }

    fn on_frame(&mut self, cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
        if self.awaits_offer && matches!(frame, Frame::SendLayout { .. }) {
            return on_layout_part(cx.transfer, &payload.into_control()?).map(|()| Progress::Wait);
        }
        if !(self.awaits_offer && matches!(frame, Frame::Offer { .. })) {
            return on_decline_or_other(cx, frame, payload);
        }
        self.awaits_offer = false;
        let (windows, layout) = (payload.into_control()?, take_told_layout(cx.transfer)?);
        let found = self.source.find(cx, Window::parse_list(&windows)?, layout.as_ref())?;
        Ok(found.map_or_else(Progress::Retry, |()| self.source.start(cx)))
    }
}
