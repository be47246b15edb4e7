//! The engine's side of sends, receives, probes and requests: take the lock, call the worker, wait if need be.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use scopeguard::ScopeGuard;

use super::cancelling::{Dropped, Remains};
use super::completions::Completions;
use super::lock::{Locked, WorkerLock};
use super::receives::Blocked;
use super::requests::{RequestId, Stage};
use super::sends::{Params, send_at_once};
use super::worker::Worker;
use crate::config::Settings;
use crate::cuda::{
    Kernels, after_synchronous_calls, free_backlog, free_beside_idle_graphs, free_dropped_slices, has_dropped_slices,
    is_backlog_due_beside_graphs, is_backlog_due_for_transfers,
};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::scratch::ScratchPool;
use crate::layout::View;
use crate::link::rdma::Nics;
use crate::memory::{BufferRef, CudaContexts, Located, copy_to_host, query};
use crate::os::{Span, takes_turns_on_core};
use crate::path::Resources;
use crate::protocol::{Envelope, Filter, PeerId, Role};
use crate::report::{Counters, Transfer};

/// One context's worker, and what its calls use outside the lock.
pub(crate) struct Engine {
    pub(super) worker: WorkerLock,
    pub(super) settings: Arc<Settings>,
    pub(super) nics: Arc<Nics>,
    pub(super) cuda_contexts: CudaContexts,
    pub(super) scratch: Arc<ScratchPool>,
}

/// What a non-blocking call has come to.
#[derive(Debug)]
pub(crate) enum Started {
    /// The id must be passed to [`Engine::wait`], [`Engine::abandon`] or [`Engine::disown`], once.
    Running(RequestId),
    /// It has finished at once, or could not start. The engine keeps nothing of it.
    Over(Result<Transfer>),
}

impl Started {
    #[inline]
    pub fn running(&self) -> Option<RequestId> {
        if let Self::Running(id) = *self { Some(id) } else { None }
    }
}

impl From<Result<RequestId>> for Started {
    #[inline]
    fn from(started: Result<RequestId>) -> Self {
        started.map_or_else(|error| Self::Over(Err(error)), Self::Running)
    }
}

impl Engine {
    pub fn new(settings: Settings) -> Result<Self> {
        let settings = Arc::new(settings);
        let worker = Worker::new(Resources::new(Arc::clone(&settings))?);
        Ok(Self {
            nics: Arc::clone(&worker.env.resources.nics),
            scratch: Arc::clone(&worker.env.resources.scratch),
            cuda_contexts: CudaContexts::new(settings.landing_limit.0, Arc::clone(&worker.env.resources.device_pool)),
            worker: WorkerLock::new(worker)?,
            settings,
        })
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.worker.check_process()
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.worker.lock()
    }

    pub(super) fn lock_and_progress(&self) -> Result<Locked<'_>> {
        let mut worker = self.lock()?;
        worker.drive();
        Ok(worker)
    }

    /// Takes the lock, and passes a buffer to `on_host` if it is host memory that waits for nothing, else to `otherwise`.
    ///
    /// # Safety
    /// As for [`lock_and_locate`](Self::lock_and_locate).
    #[inline(always)]
    unsafe fn with_buffer<T>(
        &self,
        (buffer, role): (&BufferRef, Role),
        on_host: impl FnOnce(Locked<'_>, Span) -> Result<T>,
        otherwise: impl FnOnce(Locked<'_>, Located) -> Result<T>,
    ) -> Result<T> {
        let (worker, span) = match buffer.plain_host() {
            Some(span) => (self.lock()?, span),
            // SAFETY: passed on to the caller.
            None => match unsafe { self.lock_and_locate(*buffer, role) }? {
                (worker, located) if let Some(span) = located.plain_host() => (worker, span),
                (worker, located) => return otherwise(worker, located),
            },
        };
        on_host(worker, span)
    }

    /// Takes the lock, and finds where a buffer is and what it waits for.
    ///
    /// # Safety
    /// The buffer must stay valid until its request has finished, and the result must be posted or refused.
    #[inline(always)]
    pub(super) unsafe fn lock_and_locate(&self, buffer: BufferRef, role: Role) -> Result<(Locked<'_>, Located)> {
        if !buffer.known_host
            && (is_backlog_due_for_transfers() || has_dropped_slices() || is_backlog_due_beside_graphs())
        {
            self.free_dropped_before(buffer.span);
        }
        let mut worker = self.lock()?;
        if let Some(span) = buffer.plain_host() {
            return Ok((worker, span.into()));
        }
        if worker.env.resources.bounces_new_transfers() {
            drop(worker);
        } else {
            let mut located = worker.locate(buffer)?;
            let (Some(id), gpus) = (located.gpu(), &mut worker.env.resources.gpus) else {
                return Ok((worker, located));
            };
            let needs_order =
                !buffer.has_stream() && !gpus.is_synchronized(id, located.legacy_buffer_id(), buffer.span.address);
            let is_load_due = located.is_ready()
                && gpus[id].is_load_due()
                && (self.settings.uses_kernels() || buffer.layout.is_some());
            if !needs_order && !is_load_due {
                return Ok((worker, located));
            }
            let gpu = Arc::clone(&gpus[id].gpu);
            drop(worker);
            if needs_order {
                after_synchronous_calls(&gpu, |dependency| located.dependencies.push(dependency))?;
            }
            if is_load_due {
                Kernels::load_if_idle(&gpu);
            }
            let mut worker = self.lock()?;
            // Another thread may have guarded the driver meanwhile.
            if !worker.env.resources.bounces_new_transfers() {
                return Ok((worker, located));
            }
        }
        // SAFETY: passed on to the caller.
        let located = unsafe { self.cuda_contexts.locate(buffer, role) }?;
        Ok((self.lock()?, located))
    }

    /// Frees what has been deferred or dropped, if `buffer` is device memory. A host transfer must not wait for the driver.
    #[cold]
    fn free_dropped_before(&self, buffer: Span) {
        if self.check_process().is_err() || buffer.len == 0 || !matches!(query(buffer), Ok(Some(_))) {
            return;
        }
        if is_backlog_due_for_transfers() {
            free_backlog();
        }
        if has_dropped_slices() || is_backlog_due_beside_graphs() {
            free_dropped_slices();
            free_beside_idle_graphs();
        }
    }

    /// # Safety
    /// The buffer must stay valid and unchanged until the request has finished.
    pub unsafe fn send(&self, to: PeerId, buffer: &BufferRef, params: &Params) -> Started {
        let post = |mut worker: Locked<'_>, buffer| {
            let Worker { env, sends, receives, .. } = &mut *worker;
            if let Some(peer) = env.peers.get_mut(to) {
                peer.queue.burst += 1;
            }
            match receives.check_room_for_request(env) {
                Ok(()) => sends.post(env, to, buffer, params).map(Started::Running),
                Err(error) => env.refuse(Role::Send, buffer, error).map(Started::Running),
            }
        };
        let on_host = |mut worker: Locked<'_>, source: Span| {
            let Worker { env, receives, .. } = &mut *worker;
            receives.check_room_for_request(env)?;
            // SAFETY: passed on to the caller.
            match unsafe { send_at_once(env, to, source, params, true) } {
                Some(transfer) => Ok(Started::Over(Ok(transfer))),
                None => post(worker, source.into()),
            }
        };
        // SAFETY: passed on to the caller.
        unsafe { self.with_buffer((buffer, Role::Send), on_host, post) }
            .unwrap_or_else(|error| Started::Over(Err(error)))
    }

    /// # Safety
    /// The buffer must be valid, and stay unchanged, during the call.
    pub unsafe fn send_and_wait(&self, to: PeerId, buffer: &BufferRef, params: &Params) -> Result<Transfer> {
        let post = |mut worker: Locked<'_>, buffer| {
            let Worker { env, sends, .. } = &mut *worker;
            let id = sends.post(env, to, buffer, &Params { is_blocking: true, ..*params })?;
            wait(worker, id)
        };
        let on_host = |mut worker: Locked<'_>, source: Span| {
            // SAFETY: passed on to the caller.
            unsafe { send_at_once(&mut worker.env, to, source, params, false) }
                .map_or_else(|| post(worker, source.into()), Ok)
        };
        // SAFETY: passed on to the caller.
        unsafe { self.with_buffer((buffer, Role::Send), on_host, post) }
    }

    /// # Safety
    /// The buffer must stay valid and otherwise unused until the request has finished.
    pub unsafe fn recv(&self, filter: Filter, buffer: &BufferRef, timeout: Option<Duration>) -> Result<RequestId> {
        let post = |mut worker: Locked<'_>, buffer| {
            let Worker { env, receives, .. } = &mut *worker;
            match receives.check_room_for_request(env) {
                Ok(()) => receives.post(env, filter, buffer).inspect(|id| env.requests.set_timeout(*id, timeout)),
                Err(error) => env.refuse(Role::Recv, buffer, error),
            }
        };
        let on_host = |mut worker: Locked<'_>, target| {
            let Worker { env, receives, .. } = &mut *worker;
            receives.check_room_for_request(env)?;
            receives.post_host(env, filter, target).inspect(|id| env.requests.set_timeout(*id, timeout))
        };
        // SAFETY: passed on to the caller.
        unsafe { self.with_buffer((buffer, Role::Recv), on_host, post) }
    }

    /// # Safety
    /// The buffer must be valid, and otherwise unused, during the call.
    pub unsafe fn recv_and_wait(
        &self,
        filter: Filter,
        buffer: &BufferRef,
        timeout: Option<Duration>,
    ) -> Result<Transfer> {
        let deadline = deadline(timeout);
        let post = |mut worker: Locked<'_>, buffer| {
            let Worker { env, receives, .. } = &mut *worker;
            let id = receives.post(env, filter, buffer)?;
            env.requests.set_deadline(id, deadline);
            wait(worker, id)
        };
        let on_host = |mut worker: Locked<'_>, target: Span| {
            let Worker { env, receives, .. } = &mut *worker;
            if receives.block(env, filter, target)? {
                self.wait_blocked(worker, filter, deadline)
            } else {
                post(worker, target.into())
            }
        };
        // SAFETY: passed on to the caller.
        unsafe { self.with_buffer((buffer, Role::Recv), on_host, post) }
    }

    /// Waits for the [blocked](Blocked) receive.
    #[inline(always)]
    fn wait_blocked(&self, mut worker: Locked<'_>, filter: Filter, deadline: Option<Instant>) -> Result<Transfer> {
        // The round is for the other peers, which a run of prompt answers would otherwise starve.
        if !worker.drive()
            && !takes_turns_on_core()
            && let Some(transfer) = worker.await_answer(filter.peer)
        {
            return Ok(transfer);
        }
        let became = worker.wait_until(deadline, |worker| worker.receives.blocked.collect()).unwrap_or_else(|| {
            let Worker { env, receives, .. } = &mut *self.worker.lock_when_free();
            receives.post_blocked(env);
            std::mem::take(&mut receives.blocked)
        });
        match became {
            Blocked::Served(transfer) => Ok(transfer),
            Blocked::Posted(id) => {
                let mut worker = self.worker.lock_when_free();
                worker.env.requests.set_deadline(id, deadline);
                wait(worker, id)
            }
            Blocked::Nobody | Blocked::Waiting { .. } => unreachable!("only this thread ends its wait"),
        }
    }

    /// # Safety
    /// As for [`recv`](Self::recv).
    pub unsafe fn recv_claimed(&self, id: RequestId, buffer: BufferRef) -> Result<()> {
        // SAFETY: passed on to the caller.
        let (mut worker, buffer) = unsafe { self.lock_and_locate(buffer, Role::Recv) }?;
        let Worker { env, receives, .. } = &mut *worker;
        receives.receive_claimed(env, id, buffer);
        Ok(())
    }

    pub fn probe(&self, filter: Filter, timeout: Option<Duration>) -> Result<Envelope> {
        self.wait_for_message(filter, timeout, |worker| worker.receives.probe(&mut worker.env, filter))
    }

    pub fn claim(&self, filter: Filter, timeout: Option<Duration>) -> Result<(RequestId, Envelope)> {
        self.wait_for_message(filter, timeout, |worker| worker.receives.claim(&mut worker.env, filter))
    }

    pub async fn probe_async(&self, filter: Filter, timeout: Option<Duration>) -> Result<Envelope> {
        self.await_message(filter, timeout, |worker| worker.receives.probe(&mut worker.env, filter)).await
    }

    pub async fn claim_async(&self, filter: Filter, timeout: Option<Duration>) -> Result<(RequestId, Envelope)> {
        self.await_message(filter, timeout, |worker| worker.receives.claim(&mut worker.env, filter)).await
    }

    pub fn try_probe(&self, filter: Filter) -> Result<Option<Envelope>> {
        let Worker { env, receives, .. } = &mut *self.lock_and_progress()?;
        receives.probe(env, filter)
    }

    pub fn try_claim(&self, filter: Filter) -> Result<Option<(RequestId, Envelope)>> {
        let Worker { env, receives, .. } = &mut *self.lock_and_progress()?;
        receives.claim(env, filter)
    }

    fn wait_for_message<T>(
        &self,
        filter: Filter,
        timeout: Option<Duration>,
        look: impl Fn(&mut Worker) -> Result<Option<T>>,
    ) -> Result<T> {
        let found = self.lock()?.wait_until(deadline(timeout), |worker| look(worker).transpose());
        found.unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, self.lock()?.nothing_matched(filter))))
    }

    async fn await_message<T>(
        &self,
        filter: Filter,
        timeout: Option<Duration>,
        look: impl Fn(&mut Worker) -> Result<Option<T>>,
    ) -> Result<T> {
        let deadline = deadline(timeout);
        loop {
            let id = {
                let mut worker = self.lock_and_progress()?;
                if let Some(found) = look(&mut worker)? {
                    return Ok(found);
                }
                let Worker { env, receives, .. } = &mut *worker;
                receives.check_room_for_request(env)?;
                let id = receives.probes.post(&mut env.requests, filter);
                env.requests.set_deadline(id, deadline);
                id
            };
            let probe = scopeguard::guard(id, |id| _ = self.end_probe(id));
            poll_fn(|task| if self.test(id, Some(task.waker())) { Poll::Ready(()) } else { Poll::Pending }).await;
            self.end_probe(ScopeGuard::into_inner(probe))?;
        }
    }

    /// Removes an async probe, and returns its error if it has one.
    fn end_probe(&self, id: RequestId) -> Result<()> {
        let mut worker = self.lock()?;
        let waker = worker.env.requests.waiters(id).and_then(|waiters| waiters.waker.take());
        worker.cancel(id, Error::cancelled());
        let result = worker.take_result(id).expect("a cancel finishes a probe");
        // Dropping a waker may run anything.
        drop((worker, waker));
        result.map(drop)
    }

    /// Waits for a request to finish, and tells whether it has by then. It takes no result.
    pub fn wait_at_most(&self, id: RequestId, timeout: Duration) -> bool {
        let Ok(worker) = self.lock_and_progress() else { return true };
        worker.wait_until(deadline(Some(timeout)), |worker| worker.env.requests[id].is_done().then_some(())).is_some()
    }

    #[inline]
    pub fn wait(&self, id: RequestId) -> Result<Transfer> {
        let mut worker = self.lock()?;
        take_transfer(&mut worker, id).unwrap_or_else(|| wait(worker, id))
    }

    /// As [`wait`](Self::wait), and tells how many other results are there to be taken.
    #[inline]
    pub fn wait_and_count(&self, id: RequestId) -> (Result<Transfer>, usize) {
        let take = |worker: &mut Worker| Some((take_transfer(worker, id)?, worker.env.requests.finished()));
        self.lock().map_or_else(|error| (Err(error), 0), |worker| worker.wait_for(take))
    }

    pub fn results(&self) -> Result<Results<'_>> {
        self.lock().map(Results)
    }

    /// Waits until all have finished, or one has failed, which is then returned. It takes no result.
    pub fn wait_for_all(&self, ids: impl Iterator<Item = RequestId> + Clone) -> Result<Option<RequestId>> {
        let (mut unfinished, mut failures_seen) = (ids.clone().peekable(), None);
        Ok(self.lock()?.wait_for(|worker| {
            let requests = &worker.env.requests;
            let has_failed = |id: &RequestId| matches!(&requests[*id].stage, Stage::Done(it) if it.error.is_some());
            let may_have_failed = failures_seen.replace(requests.failures()) != Some(requests.failures());
            if may_have_failed && let Some(failed) = ids.clone().find(has_failed) {
                return Some(Some(failed));
            }
            while unfinished.next_if(|id| requests[*id].is_done()).is_some() {}
            unfinished.peek().is_none().then_some(None)
        }))
    }

    /// Waits until all have succeeded. False as soon as one has failed, a probe by one of `alarms` would end, the context
    /// closes or `deadline` comes. It takes no result.
    pub fn all_succeed_before(
        &self,
        ids: impl Iterator<Item = RequestId> + Clone,
        alarms: &[Filter],
        deadline: Option<Instant>,
    ) -> bool {
        let Ok(worker) = self.lock() else { return false };
        let (mut unfinished, mut failures_seen) = (ids.clone().peekable(), None);
        let verdict = worker.wait_until(deadline, |Worker { env, receives, .. }| {
            let has_failed = |id: RequestId| matches!(&env.requests[id].stage, Stage::Done(it) if it.error.is_some());
            if failures_seen.replace(env.requests.failures()) != Some(env.requests.failures())
                && ids.clone().any(has_failed)
            {
                return Some(false);
            }
            while unfinished.next_if(|id| env.requests[*id].is_done()).is_some() {}
            if unfinished.peek().is_none() {
                return Some(true);
            }
            (env.peers.is_closed || alarms.iter().any(|it| !matches!(receives.probe(env, *it), Ok(None))))
                .then_some(false)
        });
        verdict == Some(true)
    }

    /// Tells whether a request has finished, after a round of progress if it had not. If not, `waker` is woken when it has.
    pub fn test(&self, id: RequestId, waker: Option<&Waker>) -> bool {
        // Cloning or dropping a waker may run anything, so neither happens under the lock.
        let mut waker = waker.cloned();
        let Ok(mut worker) = self.lock() else { return true };
        if worker.env.requests[id].is_done() {
            return true;
        }
        worker.drive();
        if let Some(patience) = worker.receives.patience_for_kept(id) {
            worker.wait_until(Some(Instant::now() + patience), |it| it.env.requests[id].is_done().then_some(()));
            worker = self.worker.lock_when_free();
        }
        let is_done = worker.env.requests[id].is_done();
        if waker.is_some()
            && let Some(waiters) = worker.env.requests.waiters(id)
        {
            std::mem::swap(&mut waiters.waker, &mut waker);
            worker.hand_over();
        }
        is_done
    }

    pub fn cancel(&self, id: RequestId) {
        if let Ok(mut worker) = self.lock()
            && !worker.env.requests[id].is_done()
        {
            worker.cancel(id, Error::cancelled());
        }
    }

    pub fn abandon(&self, id: RequestId) {
        self.cancel(id);
        _ = self.wait(id);
    }

    /// Cancels a request whose result nobody will take, without waiting for it. See [`Worker::disown`].
    ///
    /// # Safety
    /// `target` must be valid during the call, and for as long as what `remains` gives lives.
    pub unsafe fn disown(&self, id: RequestId, target: Option<&View>, remains: impl FnOnce() -> Remains) {
        let Ok(mut worker) = self.lock() else { return };
        let waker = worker.env.requests.waiters(id).and_then(|waiters| waiters.waker.take());
        let dropped = worker.disown(id, target, remains);
        if matches!(dropped, Dropped::Orphaned) {
            worker.hand_over();
        }
        // Dropping a waker may run anything.
        drop((worker, waker));
        if let (Dropped::NeedsCopy, Some(target)) = (dropped, target) {
            // SAFETY: passed on to the caller.
            unsafe { self.disown_with_copy(id, target) };
        }
    }

    /// As [`disown`](Self::disown), but it waits until the receive has finished, and keeps a copy of the message in
    /// host memory.
    ///
    /// # Safety
    /// `target` must be the receive's buffer, and valid during the call.
    pub unsafe fn disown_with_copy(&self, id: RequestId, target: &View) {
        let Ok(mut worker) = self.lock() else { return };
        let Worker { env, receives, .. } = &mut *worker;
        receives.begin_put_back(env, id, target);
        let message =
            worker.wait_for(|it| it.env.requests[id].is_done().then(|| it.receives.message_to_keep(&it.env, id)));
        // SAFETY: passed on to the caller.
        let copy = message.map(|report| unsafe { copy_to_host(&target.up_to(report.len())) });
        let mut worker = self.worker.lock_when_free();
        let Worker { env, receives, .. } = &mut *worker;
        receives.end_put_back(env, id, copy);
        worker.take_result(id);
        if message.is_some() {
            worker.hand_over();
        }
    }

    /// Does the part of [`disown_with_copy`](Self::disown_with_copy) that does not wait. That must follow.
    pub fn begin_put_back(&self, id: RequestId, target: &View) {
        if let Ok(Worker { env, receives, .. }) = self.lock().as_deref_mut() {
            receives.begin_put_back(env, id, target);
        }
    }

    pub fn note_shared_buffer(&self, id: RequestId, address: usize) {
        if let Ok(mut worker) = self.lock() {
            worker.receives.put_backs.note_sharer(id, address);
        }
    }

    pub fn watch(&self, id: RequestId, queue: &Arc<Completions>, user_context: u64) -> Result<()> {
        match self.lock()?.env.requests.waiters(id) {
            Some(waiters) => queue.reserve(user_context).map(|entry| waiters.queue_entry = Some(entry)),
            None => queue.push(user_context),
        }
    }

    pub fn poll_queue(&self, queue: &Completions) -> Result<Option<u64>> {
        let mut worker = self.lock_and_progress()?;
        let next = queue.pop();
        if next.is_none() && queue.is_polled() {
            worker.hand_over();
        }
        Ok(next)
    }

    pub fn wait_queue(&self, queue: &Completions, timeout: Option<Duration>) -> Result<Option<u64>> {
        let deadline = deadline(timeout);
        // It sleeps on the queue, not on the engine, since values also come from `watch` and from other contexts.
        Ok(self.lock()?.spin_until(deadline, |_| queue.pop()).or_else(|| queue.wait(deadline)))
    }

    pub fn progress(&self) -> Result<bool> {
        Ok(self.lock()?.drive())
    }

    pub fn counters(&self) -> Counters {
        self.lock().map(|worker| worker.env.resources.counters.clone()).unwrap_or_default()
    }
}

/// The engine, locked for taking many results.
pub(crate) struct Results<'a>(Locked<'a>);

impl Results<'_> {
    /// As [`Engine::wait`], if the request has finished.
    #[inline]
    pub fn take(&mut self, id: RequestId) -> Option<Result<Transfer>> {
        take_transfer(&mut self.0, id)
    }
}

#[inline(always)]
fn take_transfer(worker: &mut Worker, id: RequestId) -> Option<Result<Transfer>> {
    Some(worker.take_result(id)?.map(|report| report.expect("a send or a receive that succeeds has a report")))
}

#[inline(never)]
fn wait(worker: Locked<'_>, id: RequestId) -> Result<Transfer> {
    worker.wait_for(|worker| take_transfer(worker, id))
}

pub(super) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}
