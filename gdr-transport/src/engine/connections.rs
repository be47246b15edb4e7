//! The engine's side of connections: adding and closing peers, setting up ahead of need, and delivery at exit.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::calls::{Engine, deadline};
use super::exit::{LOCK_PATIENCE, Undelivered};
use super::names::PeerName;
use super::patience::{Wait, lost_unconfirmed, timed_out};
use super::peer::{Attachment, Peer, PeerSettings};
use super::peers::{Ranks, context_closed};
use super::subscriptions::PeerEvent;
use super::worker::Worker;
use crate::cipher::Cipher;
use crate::config::Size;
use crate::cuda::{Kernels, free_backlog, is_backlog_due_for_transfers, set_flag_ahead};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::link::Transport;
use crate::log::{self, log_error};
use crate::memory::{BufferRef, Located, Location};
use crate::os::Mapping;
use crate::path;
use crate::protocol::{ExportId, Frame, GpuId, PeerId, Role};
use crate::report::Explanation;
use crate::route::{Path, Reason};

const EXPLAIN_PATIENCE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Engine {
    /// Checks the process before a new connection, and frees what earlier ones have left to be freed.
    pub fn prepare_to_connect(&self) -> Result<()> {
        self.check_process()?;
        if is_backlog_due_for_transfers() {
            free_backlog();
        }
        Ok(())
    }

    /// Adds a peer with one attachment. One that `stays_connected` stays connected with none.
    pub fn add_peer(
        &self,
        transport: Box<dyn Transport>,
        context: [u8; 16],
        theirs: PeerSettings,
        stays_connected: bool,
    ) -> Result<Attachment> {
        let mut worker = self.lock()?;
        check_room_for_peer(&mut worker)?;
        let env = &mut worker.env;
        let connection = &env.peers.add(transport, context, theirs, stays_connected, &env.resources).connection;
        let (peer, link) = (connection.id, connection.link);
        if let Err(error) = self.worker.poller.watch(peer, &connection.transport.descriptors()) {
            env.peers.remove(peer);
            env.peers.records.remove(&peer);
            return Err(Error::system("watch the connection")(error));
        }
        log::debug!(peer = peer.serial(), %link, "connected");
        worker.hand_over();
        Ok(Attachment { peer, link })
    }

    /// Tells the subscriptions of a peer that the program can now know of, and of its end if that has come already.
    pub fn publish_peer(&self, peer: PeerId) {
        if let Ok(Worker { env, subscriptions, .. }) = self.lock().as_deref_mut()
            && let Ok(record) = env.peers.record(peer)
        {
            record.is_published = true;
            subscriptions.publish(&PeerEvent::Connected(peer), &mut env.requests);
            if let Some(error) = &record.ended {
                subscriptions.publish(&PeerEvent::of_end(peer, error), &mut env.requests);
            }
        }
    }

    /// Starts to queue peer events. The key must be passed to [`unsubscribe`](Self::unsubscribe), once.
    pub fn subscribe(&self) -> Result<usize> {
        let Worker { env, subscriptions, .. } = &mut *self.lock()?;
        let connected = env.peers.records.iter().filter(|(_, record)| record.is_published && record.ended.is_none());
        Ok(subscriptions.add(connected.map(|(id, _)| *id)))
    }

    pub fn unsubscribe(&self, key: usize) {
        // Its waker is dropped after the lock, since that may run anything.
        let _subscription = self.lock().map(|mut worker| worker.subscriptions.all.remove(key));
    }

    pub fn wait_for_peer_event(&self, key: usize, timeout: Option<Duration>) -> Result<Option<PeerEvent>> {
        self.lock_and_progress()?.wait_until(deadline(timeout), |worker| worker.next_peer_event(key)).transpose()
    }

    pub fn poll_peer_event(&self, key: usize, waker: &Waker) -> Poll<Result<PeerEvent>> {
        // Cloning or dropping a waker may run anything, so neither happens under the lock.
        let mut waker = Some(waker.clone());
        let mut worker = self.lock()?;
        if let Some(event) = worker.next_peer_event(key) {
            return Poll::Ready(event);
        }
        mem::swap(&mut worker.subscriptions.all[key].waker, &mut waker);
        worker.hand_over();
        Poll::Pending
    }

    pub fn set_ranks(&self, ranks: &Arc<Ranks>) -> Result<()> {
        self.lock().map(|mut worker| worker.env.peers.set_ranks(ranks))
    }

    /// Marks the context as the library's own, whose losses are the application's context's to log.
    pub fn hide(&self) -> Result<()> {
        self.lock().map(|mut worker| worker.env.is_hidden = true)
    }

    pub fn is_hidden(&self) -> bool {
        self.lock().is_ok_and(|worker| worker.env.is_hidden)
    }

    pub fn report_to_any_source(&self, error: Error) {
        if let Ok(Worker { env, receives, .. }) = self.lock().as_deref_mut() {
            receives.report_loss(env, error);
        }
    }

    pub fn check_open(&self) -> Result<()> {
        if self.lock()?.env.peers.is_closed { Err(context_closed()) } else { Ok(()) }
    }

    pub fn check_room_for_peer(&self) -> Result<()> {
        check_room_for_peer(&mut *self.lock()?)
    }

    pub fn check_connected(&self, peer: PeerId) -> Result<()> {
        self.lock()?.env.peers.live(peer).map(drop)
    }

    pub fn name(&self, peer: PeerId) -> Result<PeerName> {
        Ok(self.lock()?.env.peers.name(peer))
    }

    pub fn is_connected(&self, peer: PeerId) -> bool {
        self.check_connected(peer).is_ok()
    }

    /// Whether the peer is connected, or has left messages that can still be received.
    pub fn is_of_use(&self, peer: PeerId) -> bool {
        self.lock()
            .is_ok_and(|mut worker| worker.env.peers.live(peer).is_ok() || worker.receives.has_messages_from(peer))
    }

    /// Whether a handle, a message or a connection may still lead to the peer.
    pub fn remembers(&self, peer: PeerId) -> bool {
        self.lock().is_ok_and(|worker| worker.env.peers.records.contains_key(&peer))
    }

    pub fn attach(&self, peer: PeerId) -> Result<Attachment> {
        let mut worker = self.lock()?;
        let record = worker.env.peers.record(peer)?;
        record.attachments += 1;
        Ok(Attachment { peer, link: record.link })
    }

    pub fn detach(&self, peer: PeerId) {
        let Ok(mut worker) = self.lock() else { return };
        let Worker { env, receives, subscriptions, .. } = &mut *worker;
        let Ok(record) = env.peers.record(peer) else { return };
        record.attachments -= 1;
        // A service drops a peer when it hears of its end, which may be before it has received the last messages.
        let keeps_messages = record.ended.is_some()
            && record.is_published
            && !subscriptions.all.is_empty()
            && receives.has_messages_from(peer);
        if record.attachments > 0 || record.stays_connected || keeps_messages {
            return receives.forget_if_unreachable(env, peer);
        }
        worker.begin_close(peer, false);
        worker.hand_over();
    }

    pub fn close(&self, peer: PeerId) -> Result<()> {
        self.close_peers(&[peer])
    }

    pub fn leave_messages(&self) -> Result<()> {
        self.lock().map(|mut worker| worker.leaves_messages = true)
    }

    /// Begins to close every peer, without waiting.
    pub fn begin_close_all(&self) {
        let Ok(mut worker) = self.lock() else { return };
        worker.close_context().into_iter().for_each(|id| worker.begin_close(id, false));
        worker.hand_over();
    }

    pub fn close_all(&self) -> Result<()> {
        let peers = self.lock()?.close_context();
        let closed = self.close_peers(&peers);
        let Worker { env, receives, .. } = &mut *self.lock()?;
        receives.fail_posted(env, None, &context_closed());
        receives.discard_all_kept(env);
        closed
    }

    fn close_peers(&self, peers: &[PeerId]) -> Result<()> {
        let mut worker = self.lock()?;
        peers.iter().for_each(|id| worker.begin_close(*id, true));
        let have_closed = |worker: &mut Worker| peers.iter().all(|id| worker.has_closed(*id)).then_some(());
        // Nothing else wakes this thread when the bound passes.
        let bound = self.settings.close_timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        if worker.wait_until(bound, have_closed).is_none() {
            self.lock()?.wait_for(have_closed);
        }
        let is_ours = |error: &mut Error| error.peer().is_some_and(|peer| peers.contains(&peer));
        let undelivered: Vec<Error> = self.lock()?.undelivered.extract_if(.., is_ours).collect();
        undelivered.into_iter().next().map_or(Ok(()), Err)
    }

    /// Waits until what was sent to `peer` has reached its host. An error calls it `name`.
    pub fn wait_for_delivery(&self, peer: PeerId, name: PeerName, wait: &mut Wait) -> Result<()> {
        let mut has_asked = false;
        loop {
            let mut worker = self.lock_and_progress()?;
            let Ok(has_delivered) = worker.env.peers.live(peer).map(|it| it.connection.transport.has_delivered())
            else {
                let lacks_messages = worker.env.peers.record(peer).is_ok_and(|record| record.lacks_messages);
                return if lacks_messages { Err(lost_unconfirmed(name)) } else { Ok(()) };
            };
            if has_delivered {
                return Ok(());
            }
            if !mem::replace(&mut has_asked, true) {
                worker.ask_for_confirmation(peer);
            }
            drop(worker);
            if wait.is_past(self.settings.close_timeout) {
                return Err(timed_out(name));
            }
            wait.remark("a close", name);
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn wait_for_every_peer(&self) {
        let mut wait = Wait::new();
        while self.check_process().is_ok() {
            let Some(mut worker) = self.worker.lock_by(Instant::now() + LOCK_PATIENCE) else {
                return log_error("messages may not have arrived: the process exited in the middle of a call");
            };
            if !mem::replace(&mut worker.is_exiting, true) {
                worker.undelivered_peers().into_iter().for_each(|peer| worker.ask_for_confirmation(peer));
            }
            worker.env.peers.refresh_links();
            worker.progress();
            worker.undelivered.drain(..).for_each(log_error);
            let waiting: Vec<_> = worker.undelivered_peers().into_iter().map(|id| worker.env.peers.name(id)).collect();
            if waiting.is_empty() || wait.is_past(self.settings.close_timeout) {
                worker.env.peers.ids().into_iter().for_each(|peer| worker.log_unfinished_sends(peer));
                return waiting.into_iter().for_each(|peer| log_error(timed_out(peer)));
            }
            drop(worker);
            wait.remark("the exit", waiting[0]);
            thread::sleep(POLL_INTERVAL);
        }
    }

    pub fn prepare_cuda_context(&self) {
        path::prepare_cuda_context(&self.settings);
    }

    pub fn warm_up(&self, peer: PeerId, ordinal: Option<usize>) -> Result<()> {
        let mut worker = self.lock()?;
        let gpus = &mut worker.env.resources.gpus;
        let gpu = ordinal.filter(|_| !gpus.guards.is_guarded()).map(|ordinal| gpus.open(ordinal, None)).transpose()?;
        let opened = gpu.map(|gpu| Arc::clone(&gpus[gpu].gpu));
        drop(worker);
        if let Some(opened) = opened {
            set_flag_ahead(&opened);
            Kernels::preload(&opened);
        }
        self.set_up_with(peer, gpu, self.settings.connect_timeout)
    }

    /// Has both sides do what a first message to or from `gpu` would have to, in a round trip.
    fn set_up_with(&self, peer: PeerId, gpu: Option<GpuId>, patience: Duration) -> Result<()> {
        let mut worker = self.lock()?;
        let env = &mut worker.env;
        let gpu = gpu.filter(|_| !env.resources.gpus.guards.is_guarded());
        env.peers.live(peer)?.connection.prepare(&mut env.resources, gpu)?;
        let ping = env.ping_all(&[peer], Some(gpu));
        env.requests.set_timeout(ping, Some(patience));
        worker.wait_for(|worker| worker.take_result(ping))?;
        // A peer's end answers a ping too.
        self.check_connected(peer)
    }

    pub fn explain(
        &self,
        Attachment { peer, link }: Attachment,
        buffer: BufferRef,
        layout: Option<&Layout>,
    ) -> Explanation {
        buffer.picked_by(layout, Role::Send).and_then(|it| self.try_explain(peer, it)).unwrap_or_else(|error| {
            Explanation {
                subject: Size(buffer.span.len).to_string(),
                link,
                route: None,
                passed_over: Path::ALL.iter().map(|path| (*path, Reason::Unusable)).collect(),
                copier: None,
                details: vec![error.to_string()],
            }
        })
    }

    fn try_explain(&self, peer: PeerId, buffer: BufferRef) -> Result<Explanation> {
        let (mut worker, mut located) = (self.lock()?, Located::on_host(&buffer));
        if worker.env.resources.bounces_new_transfers() {
            drop(worker);
            if buffer.span.len > 0 && !buffer.known_host && buffer.query()?.is_some() {
                located.location = Location::Bounced;
            }
        } else {
            located = worker.locate(buffer.without_streams())?;
            drop(worker);
        }
        if located.gpu().is_some() {
            // What is known without the peer's answer is still worth telling.
            _ = self.set_up_with(peer, located.gpu(), EXPLAIN_PATIENCE);
        }
        let env = &mut self.lock()?.env;
        if located.gpu().is_some() && env.resources.bounces_new_transfers() {
            located.location = Location::Bounced;
        }
        let Peer { connection, not_rdma, .. } = env.peers.live(peer)?;
        let mut explanation = path::explain(connection, &mut env.resources, &located);
        explanation.details.splice(..0, not_rdma.iter().map(|cause| format!("not rdma: {cause}")));
        Ok(explanation)
    }

    /// Tells the peer how to reach our proxy, once, and returns the same of its proxy if it has told us.
    pub fn introduce_proxies(&self, with: PeerId, ours: &[u8]) -> Result<Option<Vec<u8>>> {
        let peers = &mut self.lock_and_progress()?.env.peers;
        if !mem::replace(&mut peers.live(with)?.knows_our_proxy, true) {
            let sealed = peers.record(with)?.cipher.seal(ours);
            peers[with].connection.send_with(Frame::Proxy, &sealed);
        }
        Ok(peers[with].proxy_address.clone())
    }

    pub fn cipher(&self, peer: PeerId) -> Result<Arc<Cipher>> {
        self.lock()?.env.peers.record(peer).map(|record| Arc::clone(&record.cipher))
    }

    /// Shares host memory, which the peer can [take](Self::take_shared) once a later message has arrived.
    pub fn share(&self, with: PeerId, memory: BorrowedFd<'_>, len: usize) -> Result<ExportId> {
        let mut worker = self.lock()?;
        let connection = &mut worker.env.peers.live(with)?.connection;
        let shared = connection.exports.give_away(&mut *connection.transport, memory, len);
        shared.map_err(Error::system("share memory with the peer"))
    }

    pub fn take_shared(&self, from: PeerId, export: ExportId) -> Result<Mapping> {
        let mut worker = self.lock()?;
        let connection = &mut worker.env.peers.live(from)?.connection;
        connection.imports.take_host(export).ok_or_else(|| {
            let cause = connection.last_fallback.as_ref().map_or("it did not arrive", |cause| &cause.detail);
            Error::new(ErrorKind::System, format_args!("cannot map the peer's memory: {cause}"))
        })
    }
}

impl Undelivered for Engine {
    fn may_hold_any(&self) -> bool {
        let has_any = |worker: &mut Worker| {
            !worker.undelivered.is_empty()
                || !worker.undelivered_peers().is_empty()
                || worker.env.peers.ids().into_iter().any(|peer| worker.unfinished_sends(peer) > 0)
        };
        self.check_process().is_ok() && self.worker.peek(has_any).unwrap_or(true)
    }

    fn deliver(&self) {
        self.wait_for_every_peer();
        // An exit handler of the program's may yet use the context.
        if let Some(mut worker) = self.check_process().ok().and_then(|()| self.worker.lock_by(Instant::now())) {
            worker.is_exiting = false;
        }
    }
}

fn check_room_for_peer(Worker { env, receives, .. }: &mut Worker) -> Result<()> {
    env.peers.check_room(env.resources.settings.max_peers, |peer| receives.has_messages_from(peer))
}
