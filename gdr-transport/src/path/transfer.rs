//! What every way of moving bytes knows of one side of one message.

use std::mem;

use smallvec::SmallVec;

use super::connection::Connection;
use super::resources::{CopyToken, Held, Resources, TransferId};
use crate::error::{Error, Result};
use crate::gpu::Gpus;
use crate::gpu::packing::Tables;
use crate::layout::{Layout, View};
use crate::mapping::ExportRef;
use crate::memory::{CudaContexts, Cursor, InFlight, Located};
use crate::os::Span;
use crate::protocol::{Envelope, Exposed, GpuId, MessageId, Role};
use crate::report::Transfer;
use crate::route::{Copier, Failures, Link, Path, Plan, Reason, Route};

/// The peer's buffer, as far as it is known here.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RemoteBuffer {
    /// Which GPU it is on, unless it is bounced or that is not known yet.
    pub gpu: Option<GpuId>,
    pub on_device: bool,
    pub exportable: bool,
    pub bounced: bool,
    /// It is known only to a receiver, and only on one host.
    pub has_layout: bool,
}

impl RemoteBuffer {
    #[inline(always)]
    pub fn new(gpu: Option<GpuId>, exportable: bool, bounced: bool) -> Self {
        Self { gpu, on_device: gpu.is_some() || bounced, exportable, bounced, has_layout: false }
    }
}

/// How a transfer stands after a call.
#[derive(Debug)]
#[must_use]
#[repr(u64)]
pub(crate) enum Progress {
    /// It goes on when a frame comes or a copy ends.
    Wait,
    /// It wants a step, in turn with the peer's other transfers.
    More,
    /// It wants a step as soon as there is room.
    NoRoom,
    /// This side has done its part. A receive says so once its last copy is on a stream, so that a sender who then
    /// leaves cannot fail it.
    Done,
    /// This way cannot carry the message, and the receiver has to choose another.
    Retry(Reason),
    Failed(Error),
}

/// What a transfer has only if a buffer has a layout.
#[derive(Default)]
pub(super) struct LayoutState {
    /// The layout of what the peer has exposed with its envelope.
    pub announced: Option<Layout>,
    /// As much as has come of the layout of what it is about to expose.
    pub incoming: Vec<u8>,
    pub tables: Tables,
    /// Whether our GPU's kernels have access to our buffer, once a copy has asked.
    pub kernels_reach_buffer: Option<bool>,
}

pub(crate) struct TransferState {
    pub id: TransferId,
    pub role: Role,
    pub envelope: Envelope,
    pub buffer: Located,
    /// The bytes to move, which are fewer than the message's if the receive buffer is shorter.
    pub cursor: Cursor,
    pub in_flight: InFlight,
    pub link: Link,
    pub route: Route,
    pub copier: Option<Copier>,
    /// The message's id, if it was announced.
    pub message: Option<MessageId>,
    pub remote: RemoteBuffer,
    /// What the peer has exposed of its buffer, with the envelope or with its acceptance.
    pub(super) remote_exposure: Exposed,
    /// How many bytes the link has yet to read by keys that came with the envelope. The message stays open for them
    /// even if the receive has failed, since its end gives the sender its buffer back.
    pub unread: usize,
    pub(super) failures: Failures,
    pub(super) export_refs: SmallVec<[ExportRef; 1]>,
    /// What this transfer adds to its connection's `backlog`.
    pub(super) backlog: usize,
    /// Whether it stands in its connection's `turns`.
    pub(super) has_turn: bool,
    /// Whether a bounced message has to pass through host memory, since the engine is to keep it.
    pub wants_host_copy: bool,
    /// Whether the step of its bounce counts as a copy in flight.
    is_step_in_flight: bool,
    pub(super) layouts: Option<Box<LayoutState>>,
}

impl TransferState {
    #[inline(always)]
    pub fn new(id: TransferId, role: Role, envelope: Envelope, link: Link, buffer: Located) -> Self {
        Self {
            id,
            role,
            envelope,
            cursor: buffer.cursor(envelope.len.min(buffer.len())),
            buffer,
            in_flight: InFlight::default(),
            link,
            route: Route::EAGER_HOST,
            copier: None,
            message: None,
            remote: RemoteBuffer::default(),
            remote_exposure: Exposed::No,
            unread: 0,
            failures: Failures::default(),
            export_refs: SmallVec::new(),
            backlog: 0,
            has_turn: false,
            wants_host_copy: false,
            is_step_in_flight: false,
            layouts: None,
        }
    }

    pub fn report(&self) -> Transfer {
        Transfer { envelope: self.envelope, route: self.route, link: self.link, copier: self.copier }
    }

    /// Counts a copy of the next `len` bytes. Returns those, and the token to put on the stream with the copy.
    #[inline(always)]
    pub(super) fn begin_copy(&mut self, len: usize, held: Held) -> (Span, CopyToken) {
        debug_assert!(self.buffer.layout.is_none());
        self.in_flight.begin_copy();
        (self.cursor.take(len), CopyToken { transfer: self.id, held })
    }

    /// Counts the step of its bounce as a copy of all its bytes, since that reads the peer's memory.
    pub(super) fn begin_step(&mut self) {
        self.cursor.take(self.cursor.len());
        self.in_flight.begin_copy();
        self.is_step_in_flight = true;
    }

    #[inline]
    pub fn is_step_in_flight(&self) -> bool {
        self.is_step_in_flight
    }

    /// `Some` when the step that is [in flight](Self::is_step_in_flight) has ended.
    pub fn poll_step(&mut self) -> Option<Result<()>> {
        let outcome = self.buffer.bounce.as_ref()?.outcome()?;
        self.in_flight.end_copy();
        self.is_step_in_flight = false;
        Some(outcome)
    }

    /// Asks whether the send buffer is ready for the accepted route. An error means that it never will be.
    #[inline]
    pub fn poll_ready_to_send(&mut self) -> Result<bool> {
        match &self.buffer.bounce {
            // The bytes need not have reached the host.
            Some(bounce) if self.route.plan == Plan::DeviceBounce => Ok(bounce.outcome().transpose()?.is_some()),
            _ => self.buffer.poll_ready(),
        }
    }

    /// As [`begin_copy`](Self::begin_copy), for a buffer that may have a layout.
    pub(super) fn begin_view_copy(&mut self, len: usize, held: Held) -> (View, CopyToken) {
        self.in_flight.begin_copy();
        (self.take_view(len), CopyToken { transfer: self.id, held })
    }

    /// Moves past the next bytes, at most `limit` of them, and returns them.
    pub(super) fn take_view(&mut self, limit: usize) -> View {
        self.buffer.view().part(self.cursor.moved(), self.cursor.take(limit).len)
    }

    /// The addresses that a peer needs for the bytes to move.
    #[inline]
    pub(super) fn extent(&self) -> Span {
        if self.buffer.layout.is_some() { self.buffer.span } else { self.cursor.span() }
    }

    /// At the receiver: notes the layout that came with the envelope.
    #[cold]
    pub fn note_announced(&mut self, layout: Layout) {
        self.layouts.get_or_insert_default().announced = Some(layout);
    }

    /// Puts a bounce buffer in the place of a buffer that needs the driver, and that no byte has moved to or from.
    pub fn bounce(&mut self, contexts: &CudaContexts, gpus: &Gpus<CopyToken>) -> Result<()> {
        // SAFETY: a request keeps its buffer until it has finished.
        unsafe { contexts.bounce(&mut self.buffer, self.role, gpus) }?;
        self.cursor = self.buffer.cursor(self.cursor.len());
        Ok(())
    }

    /// Lets a bounced buffer's step run, with the message if that was delivered.
    #[inline]
    pub fn end_bounce(&mut self, is_delivered: bool, resources: &mut Resources) {
        let delivered = is_delivered.then_some(self.cursor.len());
        let Some(bounce) = &mut self.buffer.bounce else { return };
        bounce.end(delivered);
        if self.buffer.is_bounced() && self.route.path == Path::Staged {
            self.route.reason = Some(Reason::StreamOrdered);
            resources.counters.staged_bytes += delivered.unwrap_or(0) as u64;
        }
    }

    /// Gives back its share of the connection. Returns true if that has had the peer unmap something.
    #[inline]
    pub fn leave(&mut self, connection: &mut Connection) -> bool {
        connection.backlog -= mem::take(&mut self.backlog);
        let mut has_evicted = false;
        while let Some(export_ref) = self.export_refs.pop() {
            if !connection.is_shut() {
                has_evicted |= connection.exports.give_back(&mut *connection.transport, export_ref);
            }
        }
        has_evicted
    }
}
