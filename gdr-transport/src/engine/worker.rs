//! The parts that the lock guards, one round of progress over them, and the dispatch of frames.

use std::ops::ControlFlow;
use std::time::Instant;
use std::{iter, mem};

use super::accesses::Addressee;
use super::env::Env;
use super::peer::Peer;
use super::receives::{Addressed, Blocked, Receives};
use super::regions::{Regions, asking};
use super::requests::RequestId;
use super::sends::Sends;
use super::subscriptions::Subscriptions;
use crate::error::{Error, Result};
use crate::gpu::Device;
use crate::link::Received;
use crate::log;
use crate::memory::{BufferRef, Located};
use crate::path::{AnyMover, CopyToken, Resources};
use crate::protocol::{Envelope, Frame, GpuId, MessageId, PeerId, Role, Violation};
use crate::report::Transfer;
use crate::route::{Reason, Route};

/// How many frames a round takes from one peer before it turns to the others.
const FRAMES_PER_ROUND: usize = 64;
/// How many requests must be unfinished for a round to look for another frame after one that finished a request.
const BATCH: usize = 3;
const POLLS_FOR_ANSWER: usize = 512;

pub(super) struct Worker {
    pub env: Env,
    pub sends: Sends,
    pub receives: Receives,
    pub regions: Regions,
    pub subscriptions: Subscriptions,
    /// Why messages may not have reached a peer, until the call that closes it has returned that.
    pub undelivered: Vec<Error>,
    pub is_exiting: bool,
    /// Whether a close asks peers to keep the messages that have no receive, where it would give them up.
    pub leaves_messages: bool,
}

impl Worker {
    pub fn new(resources: Resources) -> Self {
        Self {
            sends: Sends::default(),
            receives: Receives::new(resources.settings.eager_credit.0),
            regions: Regions::default(),
            subscriptions: Subscriptions::new(resources.settings.max_peers),
            env: Env::new(resources),
            undelivered: Vec::new(),
            is_exiting: false,
            leaves_messages: false,
        }
    }

    /// Finds a buffer, and what it waits for on its streams.
    #[inline(always)]
    pub fn locate(&mut self, buffer: BufferRef) -> Result<Located> {
        let newest = self.env.requests.newest();
        let in_use = self.sends.transfer(newest).map(|it| &it.buffer).or_else(|| self.receives.buffer(newest));
        Located::find(buffer, &mut self.env.resources.gpus, in_use)
    }

    /// Does what can be done now, and tells whether there was anything.
    pub fn progress(&mut self) -> bool {
        let mut worked = false;
        for gpu in self.env.resources.gpus.ids() {
            worked |= self.finish_copies(gpu);
        }
        // Backwards, since a peer that departs is replaced by the last.
        for position in (0..self.env.peers.poll_set.active().len()).rev() {
            worked |= self.serve(self.env.peers.poll_set.active()[position]);
        }
        for _ in 0..self.env.peers.poll_set.turns_due(Instant::now) {
            worked |= self.env.peers.poll_set.next_idle().is_some_and(|peer| self.serve(peer));
        }
        if self.sends.needs_polling() {
            worked |= self.sends.poll(&mut self.env);
        }
        if self.receives.needs_polling() {
            worked |= self.receives.poll(&mut self.env);
        }
        if self.env.is_bouncing() {
            worked |= self.env.poll_bounces();
        }
        while let Some(id) = self.env.requests.next_expired() {
            self.expire(id);
            worked = true;
        }
        if self.env.requests.has_finished_orphans() {
            self.remove_finished_orphans();
            worked = true;
        }
        worked
    }

    /// Acts on the copies that have ended on a GPU. Returns true if there were any.
    #[inline(never)]
    fn finish_copies(&mut self, gpu: GpuId) -> bool {
        let Env { resources, peers, .. } = &mut self.env;
        if resources.gpus[gpu].check_timing() {
            let is_uncontended = resources.gpus[gpu].is_uncontended();
            log::debug!(gpu, is_uncontended, "the load on a shared GPU has changed");
            peers.iter_mut().for_each(|peer| peer.connection.report_ownership(resources, gpu));
        }
        while let Some((CopyToken { transfer: id, held }, result)) = self.env.resources.gpus[gpu].poll() {
            self.env.closed.is_gathering = true;
            let result = result.map_err(Error::copy_failed);
            if self.env.requests[id].role == Some(Role::Send) {
                self.sends.on_copy(&mut self.env, id, held, result);
            } else {
                self.receives.on_copy(&mut self.env, id, held, result);
            }
        }
        self.env.closed.flush(&mut self.env.peers);
        mem::take(&mut self.env.closed.is_gathering)
    }

    /// Takes one peer's frames, and sends it what is waiting.
    fn serve(&mut self, id: PeerId) -> bool {
        if self.env.peers[id].has_ended() {
            self.env.peers.poll_set.activate(id);
            return self.wind_down(id);
        }
        let mut worked = self.receive_frames(id);
        let peer = &mut self.env.peers[id];
        peer.queue.burst = 0;
        let is_closing = peer.closing.is_some();
        let has_more = !peer.has_ended() && !peer.is_flushed();
        if has_more {
            worked |= self.sends.take_back_pieces(&mut self.env, id);
            worked |= self.sends.send_queued(&mut self.env, id);
            worked |= asking::send_queued(&mut self.env, &mut self.sends, id);
            worked |= self.take_turn(id);
        }
        if is_closing {
            worked |= self.advance_close(id);
        }
        if worked || has_more || is_closing {
            self.env.peers.poll_set.activate(id);
        }
        worked
    }

    /// Polls only the link of the peer that a blocked receive names, for a microsecond or two, if nothing else is under
    /// way. A prompt answer then reaches its thread without a round of progress, and its report is returned.
    #[inline]
    pub fn await_answer(&mut self, from: Option<PeerId>) -> Option<Transfer> {
        let from = from.filter(|_| self.env.requests.unfinished() == 0)?;
        let peer = self.env.peers.live(from).ok().filter(|peer| peer.connection.capabilities.is_local)?;
        let link = &mut peer.connection.transport;
        let arrival = (0..POLLS_FOR_ANSWER).find_map(|_| link.receive().transpose())?;
        // This gets the link ready for our own answer, while the frame is being acted on.
        link.flush();
        if let Ok((Frame::Eager { tag, word, on_device: false, .. }, Received::Inline(bytes))) = arrival {
            let envelope = Envelope { peer: from, tag, word, len: bytes.len };
            if let Some(report) = self.receives.take_answer(&mut self.env, envelope, bytes) {
                self.env.peers.note_frame_from(from);
                return Some(report);
            }
        }
        _ = self.on_rare_arrival(from, arrival);
        None
    }

    #[inline(never)]
    fn on_rare_arrival(&mut self, from: PeerId, arrival: Result<(Frame, Received)>) -> ControlFlow<()> {
        self.on_arrival(from, arrival)
    }

    /// Lets the next of a peer's long transfers take a step. Returns false if there is none, or it found no room.
    fn take_turn(&mut self, peer: PeerId) -> bool {
        let Some(id) = self.env.peers[peer].connection.turns.pop_front() else { return false };
        self.receives.take_turn(&mut self.env, id);
        self.sends.drive(&mut self.env, id, AnyMover::step)
    }

    #[inline(always)]
    fn receive_frames(&mut self, from: PeerId) -> bool {
        let unfinished_before = self.env.requests.unfinished();
        for count in 0..FRAMES_PER_ROUND {
            let link = &mut self.env.peers[from].connection.transport;
            let flow = match link.receive() {
                Ok(None) => return count > 0,
                // The commonest frame is read field by field, since moving it whole stalls the processor.
                Ok(Some((Frame::Eager { tag, word, on_device: false, staged: None }, Received::Inline(bytes)))) => {
                    let frame = Frame::Eager { tag, word, on_device: false, staged: None };
                    self.on_arrival(from, Ok((frame, Received::Inline(bytes))))
                }
                Ok(Some(arrival)) => self.on_arrival(from, Ok(arrival)),
                Err(error) => self.on_rare_arrival(from, Err(error)),
            };
            if flow.is_break() {
                break;
            }
            // Someone may be waiting for a request that has finished, and looking for another frame costs a cache miss.
            let unfinished = self.env.requests.unfinished();
            if unfinished < unfinished_before.min(BATCH) || matches!(self.receives.blocked, Blocked::Served(_)) {
                break;
            }
        }
        true
    }

    /// Acts on a frame, or on the link's failure. It breaks off if the peer has ended.
    #[inline(always)]
    fn on_arrival(&mut self, from: PeerId, arrival: Result<(Frame, Received)>) -> ControlFlow<()> {
        self.env.peers.note_frame_from(from);
        let dispatched = match arrival {
            Ok((frame, payload)) => self.dispatch(from, frame, payload),
            Err(error) => Err(error),
        };
        dispatched.unwrap_or_else(|error| {
            self.lose_peer(from, &error);
            ControlFlow::Break(())
        })
    }

    /// Hands a frame to the part that acts on it. It breaks off after the peer's last frame.
    #[inline(always)]
    fn dispatch(&mut self, from: PeerId, frame: Frame, payload: Received) -> Result<ControlFlow<()>> {
        match frame {
            Frame::Eager { tag, word, on_device, staged } => {
                let envelope = Envelope { peer: from, tag, word, len: payload.span().len };
                self.receives.on_eager(&mut self.env, envelope, Route::eager(on_device, staged), payload)?;
            }
            Frame::Announce { .. } if matches!(payload, Received::Inline(_)) => {
                if self.env.peers[from].addressee.is_some() {
                    self.on_addressed(from, &frame, payload)?;
                } else {
                    self.receives.on_announce(&mut self.env, from, &frame, payload)?;
                }
            }
            Frame::Goodbye => {
                self.on_goodbye(from);
                return Ok(ControlFlow::Break(()));
            }
            _ => self.dispatch_other(from, frame, payload)?,
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Acts on the announcement of a get's or a put's message.
    #[inline(never)]
    fn on_addressed(&mut self, from: PeerId, frame: &Frame, payload: Received) -> Result<()> {
        let Self { env, sends, receives, regions, .. } = self;
        let peer = &mut env.peers[from];
        let (known_layout, len) = match peer.addressee.as_ref().expect("it is addressed") {
            Addressee::Get(id) => (peer.outgoing_accesses.get_mut(*id)?.layout.clone(), None),
            Addressee::Put(admitted) => (peer.incoming_accesses.take_source_layout(), Some(admitted.access.len)),
        };
        let message = Addressed::read(env, from, frame, payload, known_layout)?;
        if len.is_some_and(|len| len != message.envelope.len) {
            return Err(Violation("the message of a put has the wrong length").into());
        }
        match env.peers[from].addressee.take().expect("it is addressed") {
            Addressee::Get(id) => asking::on_reply(env, receives, id, message)?,
            Addressee::Put(admitted) => regions.on_access((env, sends, receives), from, *admitted, Some(message)),
        }
        Ok(())
    }

    #[inline(never)]
    fn dispatch_other(&mut self, from: PeerId, frame: Frame, payload: Received) -> Result<()> {
        let Self { env, sends, receives, regions, .. } = self;
        if !frame.has_message_bytes() && !matches!(payload, Received::Inline(_)) {
            return Err(Violation::STRAY_BYTES.into());
        }
        match (frame.message(), frame) {
            (Some((_, first)), Frame::Closed { ending, .. }) => {
                for id in iter::once(first).chain(MessageId::parse_list(&payload.into_control()?)?) {
                    sends.on_frame(env, (from, id), Frame::Closed { id, ending }, &[])?;
                }
            }
            (Some((Role::Send, id)), _) => sends.on_frame(env, (from, id), frame, &payload.into_control()?)?,
            (Some((Role::Recv, id)), _) => receives.on_frame(env, (from, id), frame, payload)?,
            (None, Frame::Ping { warm, gpu }) => on_ping(env, from, warm, gpu)?,
            (None, Frame::Pong { gpu, ipc }) => on_pong(env, from, gpu, ipc)?,
            (None, Frame::Credit { bytes }) => {
                payload.into_control()?;
                env.peers[from].connection.credit.refill(bytes)?;
                sends.on_credit(env, from);
            }
            (None, Frame::Leaving) => receives.on_leaving(env, from),
            (None, Frame::Proxy) => on_proxy(env, from, &payload.into_control()?)?,
            (None, Frame::Access { .. } | Frame::Reply { .. }) if env.peers[from].addressee.is_some() => {
                return Err(Violation("the message of a get or put is missing").into());
            }
            (None, Frame::AccessLayout { offset }) => {
                env.peers[from].incoming_accesses.on_layout_part(offset, &payload.into_control()?)?;
            }
            (None, Frame::Access { id, access, layout_len }) => {
                let admitted = env.peers[from].incoming_accesses.admit(id, access, layout_len)?;
                if access.is_put {
                    env.peers[from].addressee = Some(Addressee::Put(Box::new(admitted)));
                } else {
                    regions.on_access((env, sends, receives), from, admitted, None);
                }
            }
            (None, Frame::Reply { id }) => env.peers[from].addressee = Some(Addressee::Get(id)),
            (None, Frame::Served { id, refusal }) => asking::on_served((env, sends, receives), from, id, refusal)?,
            (None, _) => env.peers[from].connection.on_frame(&mut env.resources, frame, &payload.into_control()?)?,
        }
        // A notification has to come before the peer's next message, and before its goodbye.
        if self.regions.is_serving() {
            self.remove_finished_orphans();
        }
        Ok(())
    }

    /// Whether something is under way that no descriptor will announce the end of.
    pub fn needs_polling(&mut self) -> bool {
        self.sends.needs_polling()
            || self.receives.needs_polling()
            || self.env.is_bouncing()
            || self.env.requests.has_finished_orphans()
            || self.env.resources.gpus.iter().any(Device::is_busy)
            || self.env.peers.iter_mut().any(|peer| peer.has_ended() || peer.closing.is_some() || !peer.is_flushed())
    }

    /// The earliest time at which something has to be looked at, though no descriptor signals.
    pub fn next_timer(&mut self) -> Option<Instant> {
        let own = [self.env.requests.next_deadline(), self.env.resources.next_sweep, self.sends.next_silence_check()];
        let of_links = self.env.peers.iter_mut().filter_map(|peer| peer.connection.transport.network()?.next_timer());
        own.into_iter().flatten().chain(of_links).min()
    }

    /// Does the work of the timers that are too slow for a round of progress to look at.
    pub fn run_slow_timers(&mut self, now: Instant) {
        let Env { resources, peers, .. } = &mut self.env;
        if resources.next_sweep.take_if(|sweep| *sweep <= now).is_some() {
            // Peers unmap, and network cards let go of, what the application has freed.
            let revoke = |peer: &mut Peer| peer.connection.exports.revoke_freed(&mut *peer.connection.transport);
            let needs_another = resources.gpus.guards.is_guarded()
                || peers
                    .iter_mut()
                    .filter(|peer| !peer.has_ended())
                    .map(revoke)
                    .fold(resources.gdr.sweep(), |a, b| a | b);
            if needs_another {
                resources.schedule_sweep();
            }
        }
        if self.sends.next_silence_check().is_some_and(|check| check <= now) {
            // The answers may be here already.
            self.progress();
            self.sends.check_for_silence(&mut self.env);
        }
    }

    /// Removes a request that is done. Returns its result, which has no report if the request only pinged.
    #[inline(always)]
    pub fn take_result(&mut self, id: RequestId) -> Option<Result<Option<Transfer>>> {
        let (outcome, kept) = self.env.requests.take(id)?;
        if let Some(kept) = kept {
            self.receives.discard_kept(&mut self.env, kept);
        }
        if self.receives.put_backs.has_sharers() {
            self.receives.put_backs.remove_sharer(&self.env.requests, id, outcome.report.is_some());
        }
        Some(outcome.error.map_or(Ok(outcome.report), Err))
    }

    pub fn remove_finished_orphans(&mut self) {
        while let Some(id) = self.env.requests.next_finished_orphan() {
            let error = self.take_result(id).and_then(Result::err);
            self.regions.on_finished(&mut self.env, &mut self.receives, id, error);
            self.env.requests.has_news = true;
        }
    }
}

fn on_ping(env: &mut Env, from: PeerId, warm: bool, theirs: Option<GpuId>) -> Result<(), Violation> {
    let (connection, resources) = (&mut env.peers[from].connection, &mut env.resources);
    connection.note_gpu(theirs)?;
    let gpu = if warm { resources.gpus.in_use() } else { None };
    if warm && let Err(error) = connection.prepare(resources, gpu) {
        log::warn!(peer = from.serial(), %error, "cannot warm up");
    }
    let ipc = connection.try_ipc(resources, gpu.zip(theirs));
    connection.send(Frame::Pong { gpu, ipc });
    Ok(())
}

fn on_pong(env: &mut Env, from: PeerId, theirs: Option<GpuId>, ipc: Option<Reason>) -> Result<(), Violation> {
    let Peer { connection, pings, .. } = &mut env.peers[from];
    let &(id, ours) = pings.front().ok_or(Violation("an answer came to no ping"))?;
    connection.learn(ours, theirs, ipc)?;
    pings.pop_front();
    connection.try_ipc(&mut env.resources, ours.zip(theirs));
    env.on_ping_answered(id);
    Ok(())
}

fn on_proxy(env: &mut Env, from: PeerId, sealed: &[u8]) -> Result<(), Violation> {
    let address = env.peers.record(from).ok().and_then(|record| record.cipher.open(sealed));
    match env.peers[from].proxy_address.replace(address.ok_or(Violation("a proxy's address was altered"))?) {
        None => Ok(()),
        Some(_) => Err(Violation("a proxy was introduced twice")),
    }
}
