//! The sender maps the receive buffer, and copies into it.

use super::exposure::{Exposing, MappedBuffer, check_gpus, check_mapping_is_allowed, on_decline_or_other};
use super::layouts::take_told_layout;
use super::mover::{Cx, Mover, Progress};
use super::resources::Held;
use super::staging::done_if_all_moved;
use crate::link::Received;
use crate::protocol::{Frame, Violation, Window};

#[derive(Default)]
pub(crate) struct Push {
    target: MappedBuffer,
    acceptance: Exposing,
}

impl Mover for Push {
    fn start_recv(&mut self, cx: &mut Cx) -> Progress {
        cx.connection.introduce(cx.resources, cx.transfer.buffer.gpu());
        self.acceptance.start(cx)
    }

    fn on_accept(&mut self, cx: &mut Cx, windows: &[Window]) -> Result<Progress, Violation> {
        check_mapping_is_allowed(cx)?;
        let layout = take_told_layout(cx.transfer)?;
        // A bounced send maps nothing, and declines once it is ready.
        if cx.transfer.buffer.is_bounced() {
            return Ok(Progress::Wait);
        }
        if let Err(reason) = check_gpus(cx) {
            return Ok(Progress::Retry(reason));
        }
        Ok(self.target.find(cx, windows, layout.as_ref())?.map_or_else(Progress::Retry, |()| Progress::Wait))
    }

    fn start_send(&mut self, cx: &mut Cx) -> Progress {
        let progress = self.target.start(cx);
        report_if_done(cx, progress)
    }

    fn step(&mut self, cx: &mut Cx) -> Progress {
        if let Some(progress) = self.acceptance.step(cx) {
            return progress;
        }
        let progress = self.target.step(cx);
        report_if_done(cx, progress)
    }

    fn on_frame(&mut self, cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
        let Frame::Pushed { .. } = frame else { return on_decline_or_other(cx, frame, payload) };
        cx.transfer.in_flight.end_exposure();
        Ok(Progress::Done)
    }

    fn on_copy(&mut self, cx: &mut Cx, held: Held) -> Progress {
        cx.staging().release(held);
        report_if_done(cx, done_if_all_moved(cx.transfer))
    }
}

/// Tells the receiver that the bytes are in its buffer, once the last copy has not only been issued but has ended.
fn report_if_done(cx: &mut Cx, progress: Progress) -> Progress {
    match progress {
        Progress::Done if cx.transfer.in_flight.is_copying() => Progress::Wait,
        Progress::Done => {
            cx.connection.send(Frame::Pushed { id: cx.message() });
            Progress::Done
        }
        other => other,
    }
}
