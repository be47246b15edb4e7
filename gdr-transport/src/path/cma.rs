//! Cross-memory attach (`process_vm_readv`), which moves ordinary host memory between two processes in one pass.
//!
//! The kernel copies for either side, at about half the speed of `memcpy`, so both work at once. The message is cut
//! into steps, which a shared counter deals out: the receiver reads from the front, and the sender writes from the
//! back. A sender that is busy elsewhere takes none, and is not waited for. If the kernel refuses a step, as it does
//! for some drivers' memory, the message starts again in chunks.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::exposure::can_expose_address;
use super::mover::{Cx, Mover, Progress};
use crate::link::{Direction, Received};
use crate::log;
use crate::os::Span;
use crate::protocol::{Exposed, Frame, Role, Violation, Window};
use crate::route::Reason;

#[derive(Default)]
pub(crate) struct Cma {
    /// How many bytes the sender has written, from the back.
    written: usize,
}

impl Mover for Cma {
    fn start_recv(&mut self, cx: &mut Cx) -> Progress {
        let (id, Span { address, len }) = (cx.message(), cx.transfer.cursor.span());
        let Some(local) = cx.connection.transport.local() else { return Progress::Retry(Reason::NotShm) };
        let steps = len.div_ceil(step_len(len));
        local.steps_left(Direction::Incoming, id).store(steps as u64, Release);
        if steps > 1 && local.sees_exit() && !cx.resources.settings.pull_only {
            cx.transfer.in_flight.expose();
            cx.connection.send(Frame::Help { id, len, address });
        }
        Progress::More
    }

    fn on_accept(&mut self, cx: &mut Cx, _: &[Window]) -> Result<Progress, Violation> {
        // Both buffers must be exposed by their addresses. An `Accept` frame would have ended our exposure.
        if cx.transfer.in_flight.is_exposed() && can_expose_address(cx.connection, &cx.transfer.buffer) {
            Ok(Progress::Wait)
        } else if cx.transfer.remote_exposure == Exposed::No {
            Err(Violation::BAD_ACCEPTANCE)
        } else {
            Err(Violation("help was asked with a message that cannot be copied from both ends"))
        }
    }

    fn start_send(&mut self, _: &mut Cx) -> Progress {
        Progress::More
    }

    fn step(&mut self, cx: &mut Cx) -> Progress {
        let (len, step) = (cx.transfer.cursor.len(), step_len(cx.transfer.cursor.len()));
        if cx.transfer.role == Role::Send {
            let end = len - self.written;
            let start = (end - 1) / step * step;
            if copy_step(cx, start, end - start) {
                self.written = len - start;
                if start > 0 {
                    return Progress::More;
                }
            }
            cx.connection.send(Frame::Helped { id: cx.message(), len: self.written });
            return Progress::Wait;
        }
        if !copy_step(cx, cx.transfer.cursor.moved(), step.min(cx.transfer.cursor.left())) {
            // If the sender is helping, its `Helped` will tell whether anything is missing.
            return if cx.transfer.in_flight.is_exposed() {
                Progress::Wait
            } else {
                Progress::Retry(Reason::NotExportable)
            };
        }
        cx.transfer.cursor.take(step);
        if !cx.transfer.cursor.is_done() {
            return Progress::More;
        }
        // We took every step, so the sender has written nothing and never will.
        cx.transfer.in_flight.end_exposure();
        Progress::Done
    }

    fn on_frame(&mut self, cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
        let Frame::Helped { len: written, .. } = frame else { return cx.on_other_frame(frame, payload) };
        cx.transfer.in_flight.end_exposure();
        Ok(if written == cx.transfer.cursor.left() { Progress::Done } else { Progress::Retry(Reason::NotExportable) })
    }
}

/// How much of a message of `len` bytes a side takes at a time. The steps are even in number, so that two sides finish
/// together, and few, since each is a system call.
fn step_len(len: usize) -> usize {
    const SHORTEST: usize = 16 << 10;
    const LONGEST: usize = 512 << 10;
    if len <= 2 * SHORTEST { len } else { len.div_ceil(2 * len.div_ceil(2 * LONGEST)).next_multiple_of(4096) }
}

/// Takes a step from the shared counter, and copies that part. Returns false if none is left, or the kernel refuses.
fn copy_step(cx: &mut Cx, offset: usize, len: usize) -> bool {
    let (id, peer, is_send) = (cx.message(), cx.connection.id.serial(), cx.transfer.role == Role::Send);
    let (Some(local), Exposed::ByAddress { address }) = (cx.connection.transport.local(), cx.transfer.remote_exposure)
    else {
        return false;
    };
    let Some(memory) = local.memory() else { return false };
    let steps_left = local.steps_left(if is_send { Direction::Outgoing } else { Direction::Incoming }, id);
    if steps_left.try_update(AcqRel, Acquire, |left| left.checked_sub(1)).is_err() {
        return false;
    }
    let (ours, theirs) = (cx.transfer.cursor.span().part(offset, len), address.wrapping_add(offset));
    // SAFETY: our buffer is valid host memory, the step is ours alone, and the peer keeps its buffer until our word.
    let Err(error) = (unsafe { if is_send { memory.write(theirs, ours) } else { memory.read(ours, theirs) } }) else {
        return true;
    };
    steps_left.store(0, Release);
    log::debug!(peer, %error, "cannot copy straight between the two buffers");
    false
}
