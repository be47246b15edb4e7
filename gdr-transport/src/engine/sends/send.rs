//! One send: its state machine, and the mover that it drives.
//!
//! A *short* send has to complete without its receive. It is announced all the same if its buffer is not ready, or if a
//! direct path is quicker for a receive that is posted. If the receiver has none, or says nothing, the bytes follow the
//! envelope as those of an eager message would have.

use std::time::Duration;

use crate::engine::accesses::send_source_layout;
use crate::engine::env::Env;
use crate::engine::peer::{MessagePort, Peer};
use crate::error::{Error, ErrorKind, Result};
use crate::link::INLINE_LIMIT;
use crate::path::{self, AnyMover, Cx, Held, Progress, TransferState, WithoutReceive};
use crate::protocol::{
    AccessId, Ending, Envelope, Exposed, Frame, MAX_OPEN_MESSAGES, Port, Role, SendState, Short, Urgency, Violation,
};

/// What a caller can say about a send.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Params {
    pub tag: u64,
    pub word: u64,
    pub synchronous: bool,
    pub confirmed: bool,
    pub timeout: Option<Duration>,
    /// Whether the caller waits in the call, and so has no request to cancel.
    pub is_blocking: bool,
    pub purpose: Purpose,
}

impl Params {
    /// The message of a get or a put is always announced, and succeeds only once its bytes have arrived.
    pub(in crate::engine) fn for_access(purpose: Purpose) -> Self {
        Self { synchronous: true, confirmed: true, purpose, ..Self::default() }
    }
}

/// Whom a send is for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Whichever receive matches it.
    #[default]
    Message,
    /// A peer's get.
    Reply(AccessId),
    /// A peer's region. It leaves from the queue of accesses, and has its id from then on.
    Put(Option<AccessId>),
}

pub(super) struct Send {
    pub state: SendState<Error>,
    pub transfer: TransferState,
    pub mover: AnyMover,
    /// Whether it stands in its table's list of sends to poll.
    pub is_polled: bool,
    /// Whether it succeeds only with the receiver's `Closed`. It is always announced, since an eager message gets none.
    pub is_confirmed: bool,
    /// Whether a time-out or the caller may end it before its match.
    pub is_cancellable: bool,
    pub purpose: Purpose,
}

impl Send {
    /// Whether it has done its part, and waits only to be [confirmed](Self::is_confirmed).
    #[inline]
    pub fn awaits_confirmation(&self) -> bool {
        self.is_confirmed
            && matches!(&self.state, SendState::Draining(it) if it.outcome.is_ok() && it.unreported.is_some())
    }

    /// Passes an event to the state machine.
    #[inline(always)]
    pub fn machine<T>(&mut self, env: &mut Env, event: impl FnOnce(&mut SendState<Error>, &mut MessagePort) -> T) -> T {
        event(
            &mut self.state,
            &mut env.port(self.transfer.envelope.peer, Role::Send, Some(&mut self.transfer.in_flight)),
        )
    }

    /// Passes an event to the mover, and what comes of it to the state machine.
    #[inline]
    pub fn mover(&mut self, env: &mut Env, event: impl FnOnce(&mut AnyMover, &mut Cx) -> Progress) {
        let progress = event(&mut self.mover, &mut env.cx(&mut self.transfer));
        self.apply(env, progress);
    }

    #[inline]
    pub fn apply(&mut self, env: &mut Env, progress: Progress) {
        match progress {
            Progress::Wait | Progress::More | Progress::NoRoom => {}
            Progress::Done => self.state.decide(Ok(())),
            Progress::Failed(error) => self.state.decide(Err(error)),
            Progress::Retry(reason) => {
                self.mover.stop(&mut env.cx(&mut self.transfer));
                self.machine(env, |state, port| state.decline(reason, port));
            }
        }
    }

    /// Makes a new send ready to be queued: as an eager message, or else as an envelope. Returns true if it is short.
    #[inline(always)]
    pub fn load(&mut self, env: &mut Env, is_synchronous: bool) -> bool {
        let Envelope { peer, len, .. } = self.transfer.envelope;
        let cx = &mut env.cx(&mut self.transfer);
        // A buffer that is not ready is announced, so that later messages need not wait for its kernel.
        if !is_synchronous
            && !self.is_confirmed
            && cx.transfer.buffer.is_ready()
            && let Some(route) = cx.connection.eager_route(cx.resources, &cx.transfer.buffer)
            && self.mover.reserve_eager(cx)
        {
            self.mover(env, |mover, cx| mover.load_eager(cx, route));
            return true;
        }
        let is_within_limit = !is_synchronous && len <= cx.resources.model.eager_limit;
        let is_short = is_within_limit && cx.connection.credit.covers(len);
        if is_within_limit && !is_short {
            self.await_credit(env);
        }
        let Peer { outbox, is_silent, name, .. } = &mut env.peers[peer];
        let short = match (is_short, is_silent) {
            (false, _) => Short::No,
            (true, false) => Short::Yes,
            (true, true) => Short::Overdue,
        };
        self.transfer.message = outbox.open(self.transfer.id);
        match self.transfer.message {
            Some(id) => self.state = SendState::Queued { id, short },
            None => {
                let text =
                    format!("{MAX_OPEN_MESSAGES} sends to {name} are waiting for their receives, which is the limit");
                self.state.decide(Err(name.error(ErrorKind::Limit, text)));
            }
        }
        is_short
    }

    #[cold]
    fn await_credit(&mut self, env: &mut Env) {
        let waiting = &mut env.peers[self.transfer.envelope.peer].queue.without_credit;
        if waiting.len() > 2 * env.requests.unfinished() {
            waiting.retain(|id| env.requests.get_mut(*id).is_some_and(|request| !request.is_done()));
        }
        waiting.push_back(self.transfer.id);
    }

    /// Whether a queued send is loaded, and the link takes it now.
    #[inline(always)]
    pub fn can_leave(&self, peer: &mut Peer) -> bool {
        let TransferState { buffer, in_flight, envelope: Envelope { len, .. }, .. } = &self.transfer;
        let goes_inline = matches!(self.state, SendState::Eager) && buffer.can_go_inline() && *len <= INLINE_LIMIT;
        !in_flight.is_copying() && peer.takes_send(if goes_inline { *len } else { 0 }, *len)
    }

    /// Puts a queued send on the link.
    #[inline(always)]
    pub fn leave(&mut self, env: &mut Env) {
        let SendState::Queued { id, short } = self.state else { return self.send_whole(env) };
        let Envelope { peer, tag, word, len } = self.transfer.envelope;
        let urgency = match short {
            Short::No => Urgency::None,
            _ if env.peers[peer].queue.burst > 1 => Urgency::InBurst,
            _ => Urgency::Alone,
        };
        let cx = &mut env.cx(&mut self.transfer);
        let (gpu, bounced) = (cx.transfer.buffer.gpu(), cx.transfer.buffer.is_on_unnamed_gpu());
        let exportable = cx.connection.is_exportable(cx.resources, &cx.transfer.buffer);
        cx.connection.introduce(cx.resources, gpu);
        let exposed = if cx.connection.capabilities.is_local {
            let peer_knows_layout = match (self.purpose, &cx.transfer.buffer.layout) {
                (Purpose::Reply(_), _) => true,
                (Purpose::Put(_), Some(layout)) => exportable && send_source_layout(cx.connection, layout),
                _ => false,
            };
            path::expose_with_envelope(cx, exportable, peer_knows_layout)
        } else if short == Short::No && !self.is_cancellable && len > cx.resources.model.eager_limit {
            self.mover.expose_by_key(cx)
        } else {
            Exposed::No
        };
        let frame = Frame::Announce { id, tag, word, len, gpu, exportable, bounced, urgency, exposed };
        if let Purpose::Reply(id) = self.purpose {
            cx.connection.send(Frame::Reply { id });
        }
        match &cx.transfer.buffer.layout {
            None => cx.connection.send(frame),
            Some(layout) => cx.connection.send_with(frame, &path::announce_layout(cx.connection, layout, exposed)),
        }
        self.state.on_announced();
    }

    /// Puts a loaded `Eager` or `Body` frame on the link.
    fn send_whole(&mut self, env: &mut Env) {
        self.mover(env, AnyMover::step);
        env.peers.wake_later(self.transfer.envelope.peer);
    }

    #[inline(always)]
    pub fn on_frame(&mut self, env: &mut Env, frame: Frame, payload: &[u8]) -> Result<(), Violation> {
        match frame {
            Frame::Closed { ending, .. } => {
                // A sender that has moved nothing itself reports the way that the receiver took, unless that was by
                // chunks, for which each side has a route of its own.
                if let (Ending::Delivered { route }, 0) = (ending, self.transfer.cursor.moved())
                    && !route.plan.uses_chunk_frames()
                {
                    self.transfer.route = route;
                }
                if self.awaits_confirmation() && !matches!(ending, Ending::Delivered { .. }) {
                    self.machine(env, |state, port| state.decide(Err(port.error(ending))));
                }
                self.machine(env, |state, port| state.on_closed(ending, port))?;
            }
            Frame::RecvLayout { .. } => path::on_layout_part(&mut self.transfer, payload)?,
            Frame::Matched { .. } => self.machine(env, |state, port| state.on_matched(port)),
            Frame::Unmatched { .. } => self.machine(env, |state, port| state.on_unmatched(port)),
            _ => {
                let acceptance = frame.acceptance().expect("a sender gets no other frames");
                // A receiver that exposes its buffer by address goes on reading ours.
                if self.machine(env, |state, port| state.on_accept(acceptance.address.is_some(), port))? {
                    let progress = self.mover.accept(&mut env.cx(&mut self.transfer), acceptance, payload)?;
                    self.apply(env, progress);
                }
            }
        }
        Ok(())
    }

    pub fn on_copy(&mut self, env: &mut Env, held: Held, result: Result<()>) {
        self.transfer.in_flight.end_copy();
        if result.is_err() {
            self.state.decide(result);
        }
        if matches!(self.state, SendState::Eager | SendState::Following { .. } | SendState::Moving { .. }) {
            self.mover(env, |mover, cx| mover.on_copy(cx, held));
        } else {
            env.staging(&mut self.transfer).release(held);
        }
    }

    /// Goes on as far as the buffer and the link allow. Returns false if it has to be polled.
    #[inline(always)]
    pub fn advance(&mut self, env: &mut Env) -> bool {
        let wants_to_follow = self.state.wants_to_follow();
        if wants_to_follow || matches!(self.state, SendState::Accepted { .. }) {
            match self.transfer.poll_ready_to_send() {
                Ok(false) => return false,
                Err(error) => self.state.decide(Err(error)),
                Ok(true) if wants_to_follow => return self.follow(env),
                Ok(true) => {
                    self.state.start();
                    self.mover(env, AnyMover::serve);
                }
            }
        }
        if matches!(self.state, SendState::Following { .. }) && !self.transfer.in_flight.is_copying() {
            self.send_whole(env);
        }
        true
    }

    /// Goes on without the receive. Returns false while the link has no slot.
    #[cold]
    fn follow(&mut self, env: &mut Env) -> bool {
        let cx = &mut env.cx(&mut self.transfer);
        let (len, id) = (cx.transfer.envelope.len, cx.transfer.message.expect("the send was announced"));
        match cx.connection.without_receive(cx.resources, &cx.transfer.buffer) {
            WithoutReceive::Fail(error) => {
                if self.machine(env, |state, port| state.follow(port)) {
                    self.state.decide(Err(error));
                }
            }
            WithoutReceive::Follow(route) if cx.connection.credit.covers(len) => {
                if !self.mover.reserve_eager(cx) {
                    return false;
                }
                if self.machine(env, |state, port| state.follow(port)) {
                    self.mover(env, |mover, cx| mover.load_eager(cx, route));
                    return self.advance(env);
                }
                self.mover.stop(&mut env.cx(&mut self.transfer));
            }
            WithoutReceive::Keep if cx.connection.credit.try_spend(len) => {
                cx.connection.send(Frame::Keep { id, len });
                self.state.wait_for_receiver();
            }
            WithoutReceive::Wait => self.state.wait_for_receiver(),
            WithoutReceive::Follow(_) | WithoutReceive::Keep => {
                self.state.wait_for_receiver();
                self.await_credit(env);
            }
        }
        true
    }

    /// Has a put that is ending wait for the owner's last word, unless it never began. Only that tells when its bytes
    /// are in place, or that no more will be written.
    #[cold]
    pub fn await_owner(&self, env: &mut Env, access: AccessId, error: Option<&Error>) {
        let has_begun = !error.is_some_and(|it| matches!(it.kind(), ErrorKind::Timeout | ErrorKind::Cancelled));
        if let Some(peer) = env.peers.get_mut(self.transfer.envelope.peer)
            && let Ok(asked) = peer.outgoing_accesses.get_mut(access)
            && asked.request == self.transfer.id
            && has_begun
        {
            asked.is_awaited = true;
            env.requests[asked.request].pings += 1;
        }
    }

    /// Whether its buffer can still be exchanged for a bounce buffer.
    pub fn has_not_begun(&self) -> bool {
        use SendState::{Draining, Eager, Following, Moving};
        !matches!(self.state, Eager | Moving { .. } | Following { .. } | Draining(_))
            && !self.transfer.in_flight.is_copying()
    }
}
