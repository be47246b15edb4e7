//! A message that waits for a receive in a buffer of this process: that of a receive that was dropped after its match,
//! or the library's own, for a short message that may not be staged.
//!
//! While the driver is guarded, every kept message that has arrived is in host memory. A stream that waits for one then
//! depends on no further driver call.

use crate::engine::requests::Outcome;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::scratch::Scratch;
use crate::layout::View;
use crate::memory::KeepAlive;
use crate::os::Span;
use crate::protocol::{GpuId, Ticket, UnexpectedKey};
use crate::report::Transfer;

pub(super) struct Kept {
    pub report: Transfer,
    pub arrival: Ticket,
    /// `None` while the bytes are on their way. The next receive is told of an error in place of the message.
    pub result: Option<Result<()>>,
    /// As much of the message as fits its buffer.
    pub bytes: View,
    pub gpu: Option<GpuId>,
    pub memory: Option<KeepAlive>,
    /// Its place among the waiting messages, unless a receive or a claim has taken it from there.
    pub place: Option<UnexpectedKey>,
    /// Whether it waits at its sender's request, and on its sender's credit.
    pub is_paid: bool,
    /// Whether the last receive that took it was dropped in the middle of its copy.
    pub was_cut_off: bool,
}

impl Kept {
    /// A message that is on its way into `buffer`.
    pub fn new(
        report: Transfer,
        arrival: Ticket,
        buffer: &View,
        gpu: Option<GpuId>,
        memory: Option<KeepAlive>,
    ) -> Self {
        let bytes = buffer.up_to(report.len());
        Self { report, arrival, result: None, bytes, gpu, memory, place: None, is_paid: false, was_cut_off: false }
    }

    /// Notes how the receive into its buffer has ended. `bounced` is where the bytes are, if they have not reached that.
    pub fn arrive(&mut self, outcome: &Outcome, bounced: Option<Span>) {
        self.report = outcome.report.unwrap_or(self.report);
        let error = outcome.error.clone().filter(|error| error.kind() != ErrorKind::Truncated);
        self.result = Some(error.map_or(Ok(()), Err));
        if let Some(bounced) = bounced.filter(|_| self.has_bytes()) {
            let source = bounced.part(0, self.bytes.len());
            // SAFETY: both are host memory, and the request still has its bounce buffer.
            self.move_to(Scratch::on_host(source.len).inspect(|copy| unsafe { copy.span().copy_from(source) }));
        }
    }

    pub fn has_bytes(&self) -> bool {
        matches!(self.result, Some(Ok(())))
    }

    /// Puts a copy in host memory in the place of its buffer.
    pub fn move_to(&mut self, copy: Result<Scratch>) {
        match copy {
            Ok(copy) => {
                self.bytes = copy.span().into();
                self.gpu = None;
                self.memory = Some(KeepAlive::new(Box::new(copy)));
            }
            Err(error) => self.result = Some(Err(error)),
        }
    }

    pub fn is_gone(&self) -> bool {
        matches!(&self.result, Some(Err(error)) if leaves_no_message(error))
    }
}

/// Whether a receive that has failed in this way has no message to tell of: that was withdrawn, or went with its peer.
pub(super) fn leaves_no_message(error: &Error) -> bool {
    use ErrorKind::{Cancelled, Closed, PeerLost, Protocol, Timeout};
    matches!(error.kind(), Cancelled | Timeout | Closed | PeerLost | Protocol)
}
