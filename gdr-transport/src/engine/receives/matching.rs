//! The receives of a context, and where they meet their messages.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use super::blocked::Blocked;
use super::kept::Kept;
use super::probes::Probes;
use super::put_backs::PutBacks;
use super::recv::{Next, Posting, Recv, Source};
use super::spares::{EagerBytes, Spares};
use crate::engine::by_request::ByRequest;
use crate::engine::env::Env;
use crate::engine::peer::{GAVE_UP, MessagePort, Open, Peer, Place};
use crate::engine::peers::context_closed;
use crate::engine::requests::{KeptId, RequestId, Stage};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::link::Received;
use crate::memory::Located;
use crate::os::Span;
use crate::path::{RemoteBuffer, TransferState, announced_layout};
use crate::protocol::{Envelope, Fate, Filter, Frame, Matcher, MessageId, PeerId, PostedKey, RecvState, Role, Ticket};
use crate::report::Transfer;
use crate::route::{Allowed, Link, Path, Route};

/// A receive that waits for its message.
#[derive(Debug, Clone, Copy)]
pub(super) struct Posted {
    pub id: RequestId,
    /// Its buffer, if that is host memory that waits for nothing. Any other is among [`Receives::buffers`].
    pub host: Option<Span>,
}

/// A receive that is about to get its message.
pub(super) struct Receive {
    pub id: RequestId,
    pub buffer: Located,
    pub posting: Option<Posting>,
}

#[derive(Debug)]
pub(super) struct Announced {
    pub state: RecvState<Error>,
    pub source: RemoteBuffer,
    /// The layout of what is exposed with the envelope.
    pub layout: Option<Layout>,
}

impl Announced {
    /// Checks an `Announce` frame. The sender's layout may be `known` if the message is for a get or a put.
    #[inline(always)]
    pub fn read(
        env: &mut Env,
        from: PeerId,
        frame: &Frame,
        payload: Received,
        known: Option<Layout>,
    ) -> Result<(Envelope, Self)> {
        let &Frame::Announce { id, tag, word, len, gpu, exportable, bounced, exposed, .. } = frame else {
            unreachable!()
        };
        let peer = &mut env.peers[from];
        peer.connection.note_gpu(gpu)?;
        peer.inbox.admit(id)?;
        let source = RemoteBuffer::new(gpu, exportable, bounced);
        let mut message = Self { state: RecvState::announced(id, exposed), source, layout: None };
        if payload.span().len > 0 {
            message.source.has_layout = true;
            message.layout = announced_layout(&payload.into_control()?, exposed, known)?;
        }
        Ok((Envelope { peer: from, tag, word, len }, message))
    }

    pub fn id(&self) -> MessageId {
        self.state.id().expect("a message with no buffer is open")
    }
}

/// A message that has no buffer yet.
#[derive(Debug)]
pub(super) enum Arrival {
    /// Copied off the link, so that it holds up nothing, and outlives its sender.
    Eager {
        bytes: EagerBytes,
        route: Route,
        link: Link,
    },
    Announced(Announced),
    Kept(KeptId),
    /// The empty message that a get or a put has left. It takes no credit.
    Notification {
        link: Link,
    },
}

/// A message that has left the waiting ones, or never waited.
pub(super) struct Message {
    pub envelope: Envelope,
    /// Its place in the order of arrival.
    pub ticket: Ticket,
    pub arrival: Arrival,
}

#[derive(Default)]
pub(in crate::engine) struct Receives {
    pub(super) matcher: Matcher<Posted, Arrival>,
    pub blocked: Blocked,
    pub probes: Probes,
    /// The buffers of posted receives, unless they are plain host memory.
    pub(super) buffers: ByRequest<Located>,
    pub(super) claimed: FxHashMap<RequestId, Message>,
    pub(super) matched: ByRequest<Recv>,
    pub(super) kept: SlotMap<KeptId, Kept>,
    pub put_backs: PutBacks,
    pub(super) spares: Spares,
    /// Receives that wait for their buffers' streams, for pinned memory, or for a kept message.
    pub(super) polled: Vec<RequestId>,
    /// Short messages that have found no receive, each with the time at which to say so. There is a queue for each
    /// patience, so that both are in order.
    pub(super) unmatched: [VecDeque<(Instant, Open)>; 2],
    /// Deaths of peers that no receive from any source has reported yet.
    losses: VecDeque<Error>,
}

impl Receives {
    pub fn new(eager_credit: usize) -> Self {
        Self { spares: Spares::new(eager_credit), ..Self::default() }
    }

    /// Starts a receive into host memory that waits for nothing.
    #[inline(always)]
    pub fn post_host(&mut self, env: &mut Env, filter: Filter, target: Span) -> Result<RequestId> {
        if self.matcher.messages() > 0 || !self.put_backs.all.is_empty() {
            return self.post(env, filter, target.into());
        }
        self.post_blocked(env);
        self.check_worth_waiting(env, filter)?;
        Ok(self.post_new(env, filter, Some(target)))
    }

    #[inline(always)]
    pub fn post(&mut self, env: &mut Env, filter: Filter, mut buffer: Located) -> Result<RequestId> {
        self.put_backs.hold_back(&mut buffer);
        self.post_blocked(env);
        match self.take_waiting(env, filter) {
            Ok(Some(message)) => {
                let id = env.requests.insert(Some(Role::Recv), |_| Stage::Moving);
                let posting = Some((filter, self.matcher.skip_posting()));
                self.deliver(env, Receive { id, buffer, posting }, message);
                Ok(id)
            }
            Ok(None) => {
                let id = self.post_new(env, filter, buffer.plain_host());
                if buffer.plain_host().is_none() {
                    self.keep_buffer(env, id, buffer);
                }
                Ok(id)
            }
            Err(error) => env.refuse(Role::Recv, buffer, error),
        }
    }

    #[inline(always)]
    fn post_new(&mut self, env: &mut Env, filter: Filter, host: Option<Span>) -> RequestId {
        env.requests.insert(Some(Role::Recv), |id| Stage::Posted(self.matcher.post(filter, Posted { id, host })))
    }

    /// Makes this the [`Blocked`] receive. Returns false if another is, or if its message has come already.
    #[inline(always)]
    pub fn block(&mut self, env: &mut Env, filter: Filter, target: Span) -> Result<bool> {
        if !matches!(self.blocked, Blocked::Nobody) || self.matcher.find_message(filter).is_some() {
            return Ok(false);
        }
        self.check_worth_waiting(env, filter)?;
        self.blocked = Blocked::Waiting { filter, target };
        Ok(true)
    }

    /// Posts the blocked receive, if one is waiting.
    #[inline]
    pub fn post_blocked(&mut self, env: &mut Env) {
        if let Blocked::Waiting { filter, target } = self.blocked {
            self.blocked = Blocked::Posted(self.post_new(env, filter, Some(target)));
            env.requests.has_news = true;
        }
    }

    /// Describes the first message that `filter` takes. It is an error if there is none and none can come.
    pub fn probe(&mut self, env: &mut Env, filter: Filter) -> Result<Option<Envelope>> {
        match self.matcher.find_message(filter) {
            Some(key) => Ok(Some(self.matcher.envelope(key))),
            None => self.check_worth_waiting(env, filter).map(|()| None),
        }
    }

    pub fn claim(&mut self, env: &mut Env, filter: Filter) -> Result<Option<(RequestId, Envelope)>> {
        self.check_room_for_request(env)?;
        let Some(message) = self.take_waiting(env, filter)? else { return Ok(None) };
        let (id, envelope) = (env.requests.insert(Some(Role::Recv), |_| Stage::Claimed), message.envelope);
        if let Arrival::Announced(announced) = &message.arrival {
            announced.state.report_match(&mut env.port(envelope.peer, Role::Recv, None));
            env.peers[envelope.peer].inbox.place(announced.id(), Place::Claimed(id));
        }
        self.claimed.insert(id, message);
        Ok(Some((id, envelope)))
    }

    pub fn receive_claimed(&mut self, env: &mut Env, id: RequestId, mut buffer: Located) {
        self.put_backs.hold_back(&mut buffer);
        let message = self.claimed.remove(&id).expect("the message was claimed");
        self.deliver(env, Receive { id, buffer, posting: None }, message);
    }

    /// Takes the first waiting message that `filter` takes. It is an error if there is none and none can come.
    #[inline(always)]
    fn take_waiting(&mut self, env: &mut Env, filter: Filter) -> Result<Option<Message>> {
        while let Some(key) = self.matcher.find_message(filter) {
            let ticket = self.matcher.arrival_of(key);
            let (envelope, mut arrival) = self.matcher.take_message(key);
            let is_paid = match &mut arrival {
                Arrival::Announced(it) => match it.state.on_match(&mut env.port(envelope.peer, Role::Recv, None)) {
                    Fate::Stays => false,
                    Fate::Withdrawn => continue,
                },
                Arrival::Eager { .. } => true,
                Arrival::Notification { .. } => false,
                Arrival::Kept(id) => {
                    self.kept[*id].place = None;
                    mem::take(&mut self.kept[*id].is_paid)
                }
            };
            if let Some(peer) = env.peers.get_mut(envelope.peer) {
                note_match(peer, &envelope, ticket, is_paid);
            }
            return Ok(Some(Message { envelope, ticket, arrival }));
        }
        self.check_worth_waiting(env, filter).map(|()| None)
    }

    /// Checks that a message can still come. The peer that it may come from is watched closely from now on.
    #[inline(always)]
    fn check_worth_waiting(&mut self, env: &mut Env, filter: Filter) -> Result<()> {
        match filter.peer {
            Some(peer) => {
                env.peers.live(peer)?.connection.transport.expect_frames();
                env.peers.poll_set.activate(peer);
                Ok(())
            }
            None if env.peers.is_closed => Err(context_closed()),
            None if filter.ignores_losses => Ok(()),
            None => self.losses.pop_front().map_or(Ok(()), Err),
        }
    }

    /// Keeps the buffer of a posted receive.
    #[inline(always)]
    pub(super) fn keep_buffer(&mut self, env: &mut Env, id: RequestId, buffer: Located) {
        if let Some(gpu) = buffer.gpu() {
            env.resources.gpus[gpu].note_posted(buffer.len());
        }
        self.buffers.insert(id, || buffer);
    }

    /// Takes a posted receive out of matching.
    #[inline(always)]
    pub(super) fn unpost(&mut self, env: &mut Env, key: PostedKey) -> Receive {
        let posting = Some(self.matcher.posting(key));
        let Posted { id, host } = self.matcher.take_receive(key);
        let buffer = match host {
            Some(span) => span.into(),
            None => self.take_buffer(env, id),
        };
        Receive { id, buffer, posting }
    }

    #[inline(always)]
    pub(super) fn take_buffer(&mut self, env: &mut Env, id: RequestId) -> Located {
        let buffer = self.buffers.take(id).expect("it has a buffer");
        if let Some(gpu) = buffer.gpu() {
            env.resources.gpus[gpu].note_unposted(buffer.len());
        }
        buffer
    }

    /// Gives a receive its message.
    pub(super) fn deliver(&mut self, env: &mut Env, Receive { id, buffer, posting }: Receive, message: Message) {
        let Message { envelope, ticket, arrival } = message;
        let request = &mut env.requests[id];
        request.on_match(ticket);
        let transfer = |link, buffer| TransferState::new(id, Role::Recv, envelope, link, buffer);
        match arrival {
            Arrival::Eager { bytes, route, link } => {
                let paths =
                    env.peers.get_mut(envelope.peer).map_or(env.resources.settings.paths, |it| it.connection.paths);
                let (report, source) = (Transfer { envelope, route, link, copier: None }, Span::of(&bytes));
                // SAFETY: a receive's buffer is valid until it has finished.
                match buffer.plain_host().and_then(|target| unsafe { copy_eager(target, source, report, paths) }) {
                    Some(report) => env.finish(id, report.into()),
                    None => self.receive_eager(env, transfer(link, buffer), route, Received::Inline(source)),
                }
                return self.spares.recycle(bytes);
            }
            Arrival::Notification { link } => {
                let nothing = Received::Inline(Span::of(&[]));
                return self.receive_eager(env, transfer(link, buffer), Route::EAGER_HOST, nothing);
            }
            Arrival::Announced(announced) => {
                return self.attach(env, Receive { id, buffer, posting }, envelope, announced);
            }
            Arrival::Kept(kept) => {
                request.delivery.kept = Some(kept);
                let transfer = transfer(self.kept[kept].report.link, buffer);
                self.matched.insert(id, || Recv::new(RecvState::Local, transfer, Source::Kept(kept), posting));
            }
        }
        self.settle(env, id);
    }

    /// Gives an announced message the buffer of the receive that has matched it.
    #[inline(always)]
    pub(super) fn attach(&mut self, env: &mut Env, receive: Receive, envelope: Envelope, announced: Announced) {
        let Receive { id, buffer, posting } = receive;
        // The peer may have gone since a matched probe took the message.
        let peer = match env.peers.live(envelope.peer) {
            Ok(peer) => peer,
            Err(error) => return env.fail(id, buffer, error),
        };
        let (message, is_ready) = (announced.id(), buffer.is_ready());
        peer.inbox.place(message, Place::Matched(id));
        let recv = self.matched.insert(
            id,
            #[inline(always)]
            || {
                let transfer = TransferState::new(id, Role::Recv, envelope, peer.connection.link, buffer);
                Recv::new(announced.state, transfer, Source::Peer, posting)
            },
        );
        recv.transfer.message = Some(message);
        recv.transfer.remote = announced.source;
        if let Some(layout) = announced.layout {
            recv.transfer.note_announced(layout);
        }
        let (len, in_flight) = (recv.transfer.cursor.len(), Some(&mut recv.transfer.in_flight));
        recv.state.attach(
            len,
            is_ready,
            &mut MessagePort { peer, resources: &env.resources, role: Role::Recv, in_flight },
        );
        self.settle(env, id);
    }

    /// Receives a whole message that takes more than a `memcpy`.
    pub(super) fn receive_eager(&mut self, env: &mut Env, transfer: TransferState, route: Route, payload: Received) {
        let id = transfer.id;
        self.matched.insert(id, || Recv::new(RecvState::Local, transfer, Source::Peer, None));
        self.matched[id].take_eager(env, &mut self.spares, route, payload);
        self.settle(env, id);
    }

    /// Takes a receive as far as it can go after an event, and ends it if its buffer is free.
    #[inline]
    pub(super) fn settle(&mut self, env: &mut Env, id: RequestId) {
        let recv = &mut self.matched[id];
        match recv.advance(env, &mut self.spares, &self.kept) {
            Next::Poll if !mem::replace(&mut recv.is_polled, true) => self.polled.push(id),
            Next::Rematch(kept) => {
                env.requests[id].delivery.kept = None;
                self.discard_kept(env, kept);
                return self.undo_match(env, id);
            }
            _ => {}
        }
        if let RecvState::Draining(verdict) = &recv.state
            && recv.transfer.in_flight.is_free()
            && recv.transfer.unread == 0
        {
            let outcome = env.end_message(&mut recv.transfer, &mut recv.mover, verdict);
            let (buffer, delivery) = (&mut recv.transfer.buffer, &mut env.requests[id].delivery);
            delivery.gpu = buffer.gpu();
            delivery.is_bounced = buffer.is_bounced();
            let (bounced, bounce, fills) =
                (buffer.is_bounced().then_some(buffer.span), buffer.bounce.take(), recv.fills);
            self.matched.remove(id);
            if let Some(kept) = fills {
                self.on_kept_arrived(env, kept, &outcome, bounced);
            }
            env.conclude(id, outcome, bounce);
        }
    }

    /// Passes an event to a matched receive, if that has not ended.
    #[inline]
    pub(super) fn update(&mut self, env: &mut Env, id: RequestId, event: impl FnOnce(&mut Recv, &mut Env)) {
        if let Some(recv) = self.matched.get_mut(id) {
            event(recv, env);
            self.settle(env, id);
        }
    }

    /// Has a receive whose message was withdrawn after all wait for another, in its old place. It fails instead if it
    /// would then get its peer's messages out of order.
    pub(super) fn undo_match(&mut self, env: &mut Env, id: RequestId) {
        let (recv, request) = (&mut self.matched[id], &env.requests[id]);
        let from = recv.transfer.envelope.peer;
        let history = env.peers.get_mut(from).map(|peer| &peer.history);
        let keeps_order =
            |(filter, _): &Posting| history.is_some_and(|it| !it.has_later(request.delivery.arrival, *filter));
        let interruption = if env.requests.is_orphan(id) { Some(Error::cancelled()) } else { recv.interruption.take() };
        let Some(posting @ (filter, ticket)) = recv.posting.filter(|it| interruption.is_none() && keeps_order(it))
        else {
            let name = env.peers.name(from);
            let gave_up = || name.error(ErrorKind::PeerFailed, format_args!("{name} {GAVE_UP}"));
            recv.state.decide(Err(interruption.unwrap_or_else(gave_up)));
            return self.settle(env, id);
        };
        let buffer = self.matched.take(id).expect("it has matched").transfer.buffer;
        match self.take_waiting(env, filter) {
            Ok(Some(message)) => self.deliver(env, Receive { id, buffer, posting: Some(posting) }, message),
            Ok(None) => {
                env.requests[id].stage = Stage::Posted(self.matcher.repost(ticket, filter, Posted { id, host: None }));
                self.keep_buffer(env, id, buffer);
            }
            Err(error) => env.fail(id, buffer, error),
        }
    }

    /// Ends a receive with `error`, unless it has matched. A claimed message is discarded.
    pub fn cancel(&mut self, env: &mut Env, id: RequestId, error: Error) {
        match env.requests[id].stage {
            Stage::Posted(key) => {
                let buffer = self.unpost(env, key).buffer;
                env.fail(id, buffer, error);
            }
            Stage::Getting(_) => {
                let buffer = self.take_buffer(env, id);
                env.fail(id, buffer, error);
            }
            Stage::Claimed => {
                self.receive_claimed(env, id, Located::default());
                // A message that is discarded need not be confirmed.
                self.update(env, id, |recv, _| recv.state.on_confirm());
            }
            // A message that is being put back may take as long as its peer is stopped.
            _ if self.awaits_put_back(env, id) => self.give_back(env, id, error),
            _ => self.update(env, id, |recv, _| _ = recv.interruption.get_or_insert(error)),
        }
    }

    /// Fails the posted receives that name `from`, or with `None`, that name nobody.
    pub fn fail_posted(&mut self, env: &mut Env, from: Option<PeerId>, error: &Error) {
        self.fail_posted_if(env, from, error, |_| true);
    }

    /// As [`fail_posted`](Self::fail_posted), for those whose filters are `chosen`. Returns true if there were any.
    fn fail_posted_if(
        &mut self,
        env: &mut Env,
        from: Option<PeerId>,
        error: &Error,
        chosen: fn(Filter) -> bool,
    ) -> bool {
        self.post_blocked(env);
        let mut posted: Vec<RequestId> = self.matcher.receives_from(from).map(|posted| posted.id).collect();
        posted.retain(|id| matches!(env.requests[*id].stage, Stage::Posted(key) if chosen(self.filter_of(key))));
        posted.iter().for_each(|id| self.cancel(env, *id, error.clone()));
        self.probes.wake_all_from(&mut env.requests, from);
        env.requests.has_news = true;
        !posted.is_empty()
    }

    /// Fails the receives from any source that are waiting, or else the next one that would have to wait. Those that
    /// ignore losses do not count.
    pub fn report_loss(&mut self, env: &mut Env, error: Error) {
        if !self.fail_posted_if(env, None, &error, |filter| !filter.ignores_losses) {
            if self.losses.len() == env.resources.settings.max_peers {
                self.losses.pop_front();
            }
            self.losses.push_back(error);
        }
    }

    /// Forgets the waiting messages of a peer that has ended: the announced ones, whose bytes can no longer come. If we
    /// have closed it, it forgets all of them, and its loss.
    pub fn forget_messages(&mut self, env: &mut Env, from: PeerId, is_closed_here: bool) {
        let messages = self.matcher.messages_from(from);
        let doomed = messages.filter(|(_, arrival)| is_closed_here || matches!(arrival, Arrival::Announced(_)));
        for key in doomed.map(|(key, _)| key).collect::<Vec<_>>() {
            match *self.matcher.message_mut(key) {
                Arrival::Kept(kept) => self.discard_kept(env, kept),
                _ => drop(self.matcher.take_message(key)),
            }
        }
        if is_closed_here {
            self.losses.retain(|loss| loss.peer() != Some(from));
            self.forget_if_unreachable(env, from);
        }
    }

    pub fn has_messages_from(&mut self, peer: PeerId) -> bool {
        self.matcher.messages_from(peer).next().is_some()
    }

    pub fn forget_if_unreachable(&mut self, env: &mut Env, peer: PeerId) {
        env.peers.forget_if_unreachable(peer, || self.has_messages_from(peer));
    }

    /// Checks for room for another request. A kept message counts as one.
    #[inline]
    pub fn check_room_for_request(&self, env: &mut Env) -> Result<()> {
        env.requests.check_room(self.kept.len(), env.resources.settings.max_requests)
    }

    /// What a posted receive waits for.
    pub fn filter_of(&self, key: PostedKey) -> Filter {
        self.matcher.posting(key).0
    }

    /// The buffer of a receive that has not ended, unless it is posted in plain host memory.
    #[inline]
    pub fn buffer(&self, id: RequestId) -> Option<&Located> {
        self.buffers.get(id).or_else(|| Some(&self.matched.get(id)?.transfer.buffer))
    }

    /// The transfer of a receive that has to end before its peer's link can go.
    pub fn transfer_on_link(&self, id: RequestId) -> Option<&TransferState> {
        self.matched.get(id).filter(|recv| recv.needs_link()).map(|recv| &recv.transfer)
    }
}

/// Notes that a message of `peer` has its receive. One that `is_paid` gives its credit back.
#[inline]
pub(super) fn note_match(peer: &mut Peer, envelope: &Envelope, arrival: Ticket, is_paid: bool) {
    if !peer.connection.capabilities.is_local {
        peer.history.note(arrival, envelope.tag);
    }
    if is_paid {
        peer.return_credit(envelope.len);
    }
}

/// Copies an eager message into host memory, and returns the receiver's report. `None` if it would end in an error.
///
/// # Safety
/// `target` must be host memory that is ready, and `bytes` readable.
#[inline]
pub(super) unsafe fn copy_eager(target: Span, bytes: Span, sent: Transfer, paths: Allowed<Path>) -> Option<Transfer> {
    let target = target.get(0, bytes.len).filter(|_| paths.contains(sent.path()))?;
    // SAFETY: passed on to the caller.
    unsafe { target.copy_from(bytes) };
    Some(Transfer { route: sent.route.into_buffer(false), ..sent })
}
