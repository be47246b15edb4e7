//! One receive that has its message: its state machine, and the mover that it drives.

use slotmap::SlotMap;

use super::kept::Kept;
use super::spares::{EagerBytes, Spares};
use crate::engine::env::Env;
use crate::engine::peer::MessagePort;
use crate::engine::requests::KeptId;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Capabilities, Received};
use crate::os::Span;
use crate::path::{self, AnyMover, Cx, Held, Progress, TransferState};
use crate::protocol::{Filter, Frame, RecvState, Role, Ticket, Violation};
use crate::route::{Path, Reason, Route};

/// What a receive takes, and its place in the order of posting.
pub(super) type Posting = (Filter, Ticket);

/// Something that happens to a receiver's state machine.
pub(super) trait Event<T>: FnOnce(&mut RecvState<Error>, &mut MessagePort) -> T {}
impl<T, F: FnOnce(&mut RecvState<Error>, &mut MessagePort) -> T> Event<T> for F {}

/// Where the bytes are.
pub(super) enum Source {
    Peer,
    /// An eager message that waits for its buffer, or for pinned memory to pass through.
    Eager(EagerBytes),
    Kept(KeptId),
}

/// What a receive needs of its table after an event.
pub(super) enum Next {
    Nothing,
    Poll,
    /// The kept message that it had matched was withdrawn after all.
    Rematch(KeptId),
}

pub(super) struct Recv {
    pub state: RecvState<Error>,
    pub transfer: TransferState,
    pub mover: AnyMover,
    pub source: Source,
    /// For when its match is undone. A claimed message has none.
    pub posting: Option<Posting>,
    /// The time-out or cancellation that came after its match, for the same case.
    pub interruption: Option<Error>,
    /// The kept message that its bytes are for, if it is an orphan.
    pub fills: Option<KeptId>,
    /// Whether it stands in its table's list of receives to poll.
    pub is_polled: bool,
}

impl Recv {
    #[inline(always)]
    pub fn new(state: RecvState<Error>, transfer: TransferState, source: Source, posting: Option<Posting>) -> Self {
        let mover = AnyMover::None;
        Self { state, transfer, mover, source, posting, interruption: None, fills: None, is_polled: false }
    }

    /// Passes an event to the state machine of an open message.
    #[inline(always)]
    pub fn machine<T>(&mut self, env: &mut Env, event: impl Event<T>) -> T {
        event(
            &mut self.state,
            &mut env.port(self.transfer.envelope.peer, Role::Recv, Some(&mut self.transfer.in_flight)),
        )
    }

    /// Passes an event to the mover, and what comes of it to the state machine.
    #[inline(always)]
    pub fn mover(&mut self, env: &mut Env, event: impl FnOnce(&mut AnyMover, &mut Cx) -> Progress) {
        let progress = event(&mut self.mover, &mut env.cx(&mut self.transfer));
        self.apply(env, progress);
    }

    #[inline(always)]
    fn apply(&mut self, env: &mut Env, progress: Progress) {
        match progress {
            Progress::Done => self.state.decide(Ok(())),
            Progress::Failed(error) => {
                // A dying process's memory cannot be mapped either. If the peer is lost before it answers a ping,
                // that loss is reported in place of this error.
                if matches!(error.reason(), Some(Reason::GpuUnreachable | Reason::ImportFailed)) {
                    env.ping(self.transfer.id, self.transfer.envelope.peer, None);
                }
                self.state.decide(Err(error));
            }
            _ => {}
        }
    }

    /// Acts on a `Confirm`, or on a frame with which the sender serves the route.
    pub fn on_frame(&mut self, env: &mut Env, frame: Frame, payload: Received) -> Result<(), Violation> {
        if matches!(frame, Frame::Chunk { .. }) {
            let settled = if matches!(payload, Received::Unread) { usize::MAX } else { payload.span().len };
            self.transfer.unread = self.transfer.unread.saturating_sub(settled);
        }
        let cx = &mut env.cx(&mut self.transfer);
        match (frame, &self.state) {
            (Frame::Confirm { .. }, _) => self.state.on_confirm(),
            (_, RecvState::Moving { .. }) => {
                let progress = self.mover.on_frame(cx, frame, payload)?;
                self.apply(env, progress);
            }
            _ => path::discard(cx.connection, frame, payload),
        }
        Ok(())
    }

    /// Forgets an announced message, none of whose bytes has come.
    pub fn leave_message(&mut self, env: &mut Env) {
        let cx = &mut env.cx(&mut self.transfer);
        self.mover.stop(cx);
        cx.transfer.leave(cx.connection);
        cx.transfer.message = None;
        cx.transfer.unread = 0;
        self.state = RecvState::Local;
    }

    /// Takes a whole message, which its sender has sent by `route`.
    pub fn take_eager(&mut self, env: &mut Env, spares: &mut Spares, route: Route, payload: Received) {
        let (mut staging, bytes) = (env.staging(&mut self.transfer), payload.span());
        staging.transfer.route = route.into_buffer(staging.transfer.buffer.is_on_device() && bytes.len > 0);
        let TransferState { cursor, route, ref buffer, .. } = *staging.transfer;
        let (progress, unreleased) = if cursor.is_done() {
            (Progress::Done, Some(payload))
        } else if !staging.paths().contains(route.path) {
            (staging.forbid(), Some(payload))
        } else if buffer.is_ready() {
            (staging.copy_in(payload), None)
        } else {
            (Progress::NoRoom, Some(payload))
        };
        if matches!(progress, Progress::NoRoom) {
            // SAFETY: the payload has not been released, or is inline.
            self.source = Source::Eager(spares.copy_of(unsafe { bytes.part(0, cursor.len()).bytes() }));
        }
        if let Some((connection, payload)) = staging.connection.zip(unreleased) {
            connection.release(payload);
        }
        self.apply(env, progress);
    }

    #[inline]
    pub fn on_copy(&mut self, env: &mut Env, held: Held, result: Result<()>) {
        self.transfer.in_flight.end_copy();
        if result.is_err() {
            self.state.decide(result);
        }
        env.staging(&mut self.transfer).release(held);
    }

    /// Goes on as far as the buffer allows.
    #[inline(always)]
    pub fn advance(&mut self, env: &mut Env, spares: &mut Spares, kept: &SlotMap<KeptId, Kept>) -> Next {
        if self.transfer.is_step_in_flight() {
            let Some(outcome) = self.transfer.poll_step() else { return Next::Poll };
            self.state.decide(outcome);
        }
        if !matches!(self.state, RecvState::Waiting { .. } | RecvState::Local) {
            return Next::Nothing;
        }
        match self.transfer.buffer.poll_ready() {
            Ok(false) => return Next::Poll,
            Err(error) => self.state.decide(Err(error)),
            Ok(true) => match self.state.start() {
                Some(exposed) => self.mover(env, |mover, cx| mover.receive(cx, exposed)),
                None => return self.copy_local_bytes(env, spares, kept),
            },
        }
        Next::Nothing
    }

    fn copy_local_bytes(&mut self, env: &mut Env, spares: &mut Spares, kept: &SlotMap<KeptId, Kept>) -> Next {
        let progress = match &mut self.source {
            Source::Peer => unreachable!("its bytes are in this process"),
            Source::Eager(bytes) => {
                let progress = env.staging(&mut self.transfer).copy_in(Received::Inline(Span::of(bytes)));
                if !matches!(progress, Progress::NoRoom) {
                    spares.recycle(std::mem::take(bytes));
                }
                progress
            }
            &mut Source::Kept(id) => match &kept[id].result {
                Some(Err(error)) if error.kind() == ErrorKind::Cancelled => return Next::Rematch(id),
                Some(Err(error)) => {
                    self.state.decide(Err(error.clone()));
                    return Next::Nothing;
                }
                Some(Ok(())) if !self.transfer.in_flight.is_copying() => self.copy_kept(env, &kept[id]),
                _ => Progress::Wait,
            },
        };
        self.apply(env, progress);
        if matches!(self.state, RecvState::Local) { Next::Poll } else { Next::Nothing }
    }

    /// Copies the next part of a kept message that has arrived.
    fn copy_kept(&mut self, env: &mut Env, kept: &Kept) -> Progress {
        let mut staging = env.staging(&mut self.transfer);
        let transfer = &mut *staging.transfer;
        transfer.route = kept.report.route;
        transfer.copier = kept.report.copier;
        transfer.cursor.truncate(kept.bytes.len());
        // A message that was kept on the GPU because staging is forbidden must not reach host memory by this detour.
        let is_download =
            Capabilities::of(transfer.link).is_local && kept.gpu.is_some() && !transfer.buffer.is_on_device();
        if transfer.cursor.is_done() {
            Progress::Done
        } else if is_download && !staging.paths().contains(Path::Staged) {
            staging.forbid()
        } else {
            staging.copy_within_process(
                &kept.bytes,
                kept.gpu,
                kept.memory.as_ref().expect("its bytes have their memory"),
            )
        }
    }

    /// Whether it has to end before its peer's link can go.
    pub fn needs_link(&self) -> bool {
        matches!(self.source, Source::Peer)
    }

    /// Whether it will call the driver, or waits for a call's work.
    pub fn needs_driver(&self) -> bool {
        self.transfer.buffer.needs_driver() || self.transfer.in_flight.is_copying()
    }

    /// Whether its buffer can still be exchanged for a bounce buffer.
    pub fn has_not_begun(&self) -> bool {
        let is_untouched = self.transfer.cursor.moved() == 0 && self.transfer.in_flight.is_free();
        is_untouched && !self.mover.needs_buffer_in_place() && !matches!(self.state, RecvState::Draining(_))
    }
}
