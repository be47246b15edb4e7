//! The persistent kernel, which takes copies from a ring of commands in pinned memory. That costs a third of a launch.
//!
//! It runs while a thread waits for a device message, and while copies follow each other closely. `cudaFree`, a device
//! synchronise and a kernel that needs the whole GPU all wait for it, so it exits by itself: once its *lease* has
//! lapsed, which a copy or a waiting thread's heartbeat renews, and at the end of its lifetime.
//!
//! No copy depends on it. One that it leaves behind goes back to the caller, and one that a copy engine could do is
//! given only to a kernel that is running. So a GPU that has no room for it holds up no message that needs none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crate::cuda::{CudaError, CudaResult, Gpu, Kernels, PersistentLaunch, Stream};
use crate::log;
use crate::os::{Mapping, Span};
use crate::route::LaunchHeuristic;

/// The lifetime of a kernel that lingers and of one that waits for a message, in units of `GDRT_RESIDENT_TIME`.
const LINGERING_LIFETIME: u32 = 25;
const WAITING_LIFETIME: u32 = 6;
/// A thread counts as waiting after this long, since a program may only be testing its requests between other work.
const WAIT_FOR_LAUNCH: Duration = Duration::from_micros(2);
/// A gate takes a second launch, which would delay a message that is about to come.
const WAIT_FOR_GATE: Duration = Duration::from_micros(25);
/// One block does a copy of this length in the time that the host takes to post the next.
const NEGLIGIBLE_LEN: usize = 8 << 10;
/// A context that has failed answers nothing, so the driver is asked after this many polls in vain.
const POLLS_PER_HEALTH_CHECK: u32 = 4096;

// The words of `Commands` in `kernels.cu`. Those that the GPU writes have cache lines of their own.
const WORDS_PER_SLOT: usize = 4;
const HEARTBEAT: usize = WORDS_PER_SLOT * PersistentLaunch::SLOTS;
const PATIENCE: usize = HEARTBEAT + 1;
const DONE: usize = HEARTBEAT + 16;
const STARTED: usize = DONE + 16;
const RUNNING: usize = STARTED + 1;
const EXITED: usize = STARTED + 2;
pub(super) const COMMANDS_LEN: usize = 8 * (STARTED + 16);

/// Where a copy goes, seen from this GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopyKind {
    WithinGpu,
    FromPeerGpu,
    ToPeerGpu,
    FromHost,
    ToHost,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Job {
    pub target: Span,
    pub source: Span,
    pub kind: CopyKind,
}

/// What has become of a copy.
pub(super) enum Polled<A> {
    Over(A, CudaResult<()>),
    /// The kernel has exited without it.
    LeftBehind(A, Job),
}

/// A launch that has not been seen to exit.
struct Launched {
    blocks: usize,
    /// When it should have started, until it has been judged.
    due: Option<Duration>,
    is_late: bool,
}

pub(super) struct PersistentKernel<A> {
    stream: Stream,
    gpu: Arc<Gpu>,
    kernels: Kernels,
    memory: Arc<Mapping>,
    offset: usize,
    /// The arguments of the last launch.
    arguments: PersistentLaunch,
    launched: Option<Launched>,
    /// The ticket of the last command.
    ticket: u64,
    /// The copies with the last tickets.
    pending: VecDeque<(Job, A)>,
    pending_len: usize,
    /// The last ticket that is known to be done.
    done: u64,
    failure: Option<CudaError>,
    polls: u32,
    /// The last copy, if the kernel could have done it. The next is expected to be like it.
    last_job: Option<Job>,
    linger: Duration,
    heuristic: LaunchHeuristic,
    epoch: Instant,
}

impl<A> PersistentKernel<A> {
    /// The [`COMMANDS_LEN`] bytes at `offset` must be zero, and stay pinned while it lives.
    pub fn new(
        gpu: &Arc<Gpu>,
        kernels: Kernels,
        memory: Arc<Mapping>,
        offset: usize,
        linger: Duration,
    ) -> CudaResult<Self> {
        let commands = gpu.device_address(memory.span().address + offset)?;
        Ok(Self {
            stream: Stream::new(gpu)?,
            gpu: Arc::clone(gpu),
            kernels,
            memory,
            offset,
            arguments: PersistentLaunch { commands, broadcast: 0, number: 0, first_ticket: 0, lifetime_ns: 0 },
            launched: None,
            ticket: 0,
            pending: VecDeque::new(),
            pending_len: 0,
            done: 0,
            failure: None,
            polls: 0,
            last_job: None,
            linger,
            heuristic: LaunchHeuristic::new(linger),
            epoch: Instant::now(),
        })
    }

    /// Lets it have many blocks. The 256 bytes at `broadcast` must be zeroed device memory, and its own while it lives.
    pub fn enable_blocks(&mut self, broadcast: usize) {
        self.arguments.broadcast = broadcast;
    }

    /// Takes a copy, or gives `token` back if that is better done otherwise. `posted_len` is the length of the device
    /// receives that still wait for their messages.
    ///
    /// # Safety
    /// Both spans must stay mapped for this GPU's kernels until `token` comes back from `poll`. Host memory is pinned.
    #[inline]
    pub unsafe fn copy(&mut self, job: Job, posted_len: usize, token: A) -> Result<(), A> {
        let (len, is_within_gpu) = (job.source.len, job.kind == CopyKind::WithinGpu);
        if len > if is_within_gpu { PersistentLaunch::LIMIT } else { PersistentLaunch::BLOCK_SHARE } {
            self.note_other_copy(job.kind);
            return Err(token);
        }
        let now = self.epoch.elapsed();
        self.last_job = Some(job);
        self.heuristic.note_copy(now, posted_len == 0);
        self.look_at_launch(now);
        if self.launched.is_none() {
            if !self.pending.is_empty() || !self.heuristic.lingers(now) || !self.heuristic.may_launch(now) {
                return Err(token);
            }
            let blocks = self.blocks_for(job, len + posted_len);
            // The command comes first, since many blocks do not wait for one.
            let token = if is_within_gpu { self.post(job, token, now) } else { Err(token) };
            self.launch(blocks, false, now);
            return token;
        }
        let is_running = || self.word(RUNNING).load(Acquire) == self.arguments.number;
        if self.has_room_for(len) && (is_within_gpu || is_running()) { self.post(job, token, now) } else { Err(token) }
    }

    /// Notes a copy that the kernel could not have done. If that was for a receive, it is of no use to wait for the next.
    pub fn note_other_copy(&mut self, kind: CopyKind) {
        if kind != CopyKind::ToHost {
            self.last_job = None;
        }
    }

    /// Has the kernel wait with a thread that has just looked in vain for device messages of `posted_len` bytes in all.
    pub fn keep_waiting(&mut self, posted_len: usize, other_copies_run: bool) {
        let Some(last_job) = self.last_job else { return };
        let now = self.epoch.elapsed();
        let waited = self.heuristic.note_poll(now);
        self.look_at_launch(now);
        if let Some(launched) = &self.launched {
            // Streams may share a hardware queue, in which a gate would hold up the other copies.
            if !launched.is_late && (launched.blocks == 1 || !other_copies_run) {
                self.renew_lease(now);
            }
        } else if self.pending.is_empty() && self.heuristic.may_launch(now) {
            let blocks = self.blocks_for(last_job, posted_len);
            if waited >= if blocks == 1 { WAIT_FOR_LAUNCH } else { WAIT_FOR_GATE } && (blocks == 1 || !other_copies_run)
            {
                self.launch(blocks, blocks > 1, now);
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn tokens(&self) -> impl Iterator<Item = &A> {
        self.pending.iter().map(|(_, token)| token)
    }

    /// The ticket of its copy, if it has just one.
    pub fn only_ticket(&self) -> Option<u64> {
        (self.pending.len() == 1).then_some(self.ticket)
    }

    /// Whether the kernel has nothing more to do for that copy.
    pub fn has_passed(&self, ticket: u64) -> bool {
        ticket < self.oldest_ticket() || ticket <= self.word(DONE).load(Acquire)
    }

    /// The oldest copy, if the kernel is done with it.
    #[inline]
    pub fn poll(&mut self) -> Option<Polled<A>> {
        if self.pending.is_empty() || (self.oldest_ticket() > self.done && !self.look_for_oldest()) {
            return None;
        }
        let is_done = self.oldest_ticket() <= self.done;
        let (job, token) = self.pending.pop_front()?;
        self.pending_len -= job.source.len;
        Some(match self.failure {
            _ if is_done => Polled::Over(token, Ok(())),
            Some(error) => Polled::Over(token, Err(error)),
            None => Polled::LeftBehind(token, job),
        })
    }

    /// Tells whether the oldest copy is done, or never will be.
    fn look_for_oldest(&mut self) -> bool {
        // Looked at first: whatever the kernel did before it exited then shows below.
        self.look_at_launch(self.epoch.elapsed());
        self.done = self.word(DONE).load(Acquire);
        self.polls = self.polls.wrapping_add(1);
        // After an error, wait: the buffers may be released only once the kernel cannot run.
        if self.polls.is_multiple_of(POLLS_PER_HEALTH_CHECK)
            && self.stream.is_idle().is_err()
            && let Err(error) = self.stream.synchronize()
        {
            (self.failure, self.launched) = (Some(error), None);
        }
        self.oldest_ticket() <= self.done || self.launched.is_none()
    }

    fn oldest_ticket(&self) -> u64 {
        self.ticket + 1 - self.pending.len() as u64
    }

    fn has_room_for(&self, len: usize) -> bool {
        let Some(Launched { blocks, is_late: false, .. }) = self.launched else { return false };
        let is_quick = len <= NEGLIGIBLE_LEN || self.pending_len + len <= 2 * blocks * PersistentLaunch::BLOCK_SHARE;
        is_quick && self.pending.len() < PersistentLaunch::SLOTS
    }

    /// How many blocks it takes for copies like `job` of `len` bytes in all.
    fn blocks_for(&self, job: Job, len: usize) -> usize {
        if job.kind != CopyKind::WithinGpu || self.arguments.broadcast == 0 {
            return 1;
        }
        // So long a buffer is likely to be for shorter messages, or one of many that come one by one.
        PersistentLaunch::blocks_for(if len > PersistentLaunch::LIMIT { job.source.len } else { len })
    }

    fn post(&mut self, job: Job, token: A, now: Duration) -> Result<(), A> {
        let (target, source) = (job.target.address, job.source.address);
        let (to, from, flag) = match job.kind {
            CopyKind::WithinGpu | CopyKind::FromPeerGpu => (Ok(target), Ok(source), 0),
            CopyKind::ToPeerGpu => (Ok(target), Ok(source), PersistentLaunch::OFF_GPU),
            CopyKind::FromHost => (Ok(target), self.gpu.device_address(source), 0),
            CopyKind::ToHost => (self.gpu.device_address(target), Ok(source), PersistentLaunch::OFF_GPU),
        };
        let (Ok(to), Ok(from)) = (to, from) else { return Err(token) };
        self.ticket += 1;
        // The GPU reads each half in one piece, and takes it once its second word shows the ticket.
        let slot = self.ticket as usize % PersistentLaunch::SLOTS * WORDS_PER_SLOT;
        self.word(slot).store(to as u64, Relaxed);
        self.word(slot + 1).store(self.ticket << 32 | flag | job.source.len as u64, Release);
        self.word(slot + 2).store(from as u64, Relaxed);
        self.word(slot + 3).store(self.ticket, Release);
        self.set_patience(now);
        self.pending.push_back((job, token));
        self.pending_len += job.source.len;
        self.polls = 0;
        Ok(())
    }

    fn set_patience(&self, now: Duration) {
        let nanoseconds = self.heuristic.patience(now).as_nanos() as u64;
        // A store would take the cache line from the GPU's reads.
        if self.word(PATIENCE).load(Relaxed) != nanoseconds {
            self.word(PATIENCE).store(nanoseconds, Relaxed);
        }
    }

    fn renew_lease(&self, now: Duration) {
        self.set_patience(now);
        let beat = now.as_micros() as u64 / 2;
        if self.word(HEARTBEAT).load(Relaxed) != beat {
            self.word(HEARTBEAT).store(beat, Relaxed);
        }
    }

    /// Launches it for the pending copies and later ones. After a failure, those are left behind.
    #[inline(never)]
    fn launch(&mut self, blocks: usize, is_gated: bool, now: Duration) {
        let lifetime = self.linger * if self.heuristic.lingers(now) { LINGERING_LIFETIME } else { WAITING_LIFETIME };
        self.arguments.number += 1;
        self.arguments.first_ticket = self.oldest_ticket();
        self.arguments.lifetime_ns = lifetime.as_nanos() as u64;
        self.renew_lease(now);
        // SAFETY: the commands and the broadcast area are as `new` and `enable_blocks` ask, and each copy as `copy` does.
        match unsafe { self.stream.launch_persistent(&self.kernels, self.arguments, blocks, is_gated) } {
            Ok(()) => {
                let due = self.epoch.elapsed() + self.heuristic.allowance_to_start();
                (self.launched, self.failure) = (Some(Launched { blocks, due: Some(due), is_late: false }), None);
            }
            Err(error) => {
                log::debug!(%error, "cannot launch the persistent kernel");
                self.heuristic.note_late_start(now);
            }
        }
    }

    /// Notes whether the last launch has started in time, and whether it has exited.
    #[inline]
    fn look_at_launch(&mut self, now: Duration) {
        let [has_started, has_exited] =
            [STARTED, EXITED].map(|it| self.word(it).load(Acquire) == self.arguments.number);
        let Some(launched) = &mut self.launched else { return };
        match launched.due.take_if(|due| has_started || now > *due) {
            Some(_) if !has_started => {
                launched.is_late = true;
                self.heuristic.note_late_start(now);
            }
            // If nobody was looking, it may have started at any time.
            Some(due) if now <= due => self.heuristic.note_timely_start(),
            _ => {}
        }
        if has_exited {
            self.launched = None;
        }
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.memory.word(self.offset + 8 * index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::test_rig::Rig;
    use crate::protocol::BOUNDARIES;

    #[test]
    fn tickets_cross_every_boundary_on_a_gpu() {
        let Some(mut rig) = Rig::new() else { return };
        let mut persistent = rig.device.new_persistent(rig.kernels, Duration::from_millis(5)).unwrap();
        persistent.enable_blocks(rig.zeroed.address() as usize);
        for (boundary, blocks) in BOUNDARIES.into_iter().zip([1, 3, 8]) {
            persistent.ticket = boundary - 3;
            let copies = rig.copies_around(boundary);
            for (ticket, copy) in &copies {
                let [target, source] = [copy.to, copy.from].map(|address| Span { address, len: copy.len });
                persistent.post(Job { target, source, kind: CopyKind::WithinGpu }, *ticket, Duration::ZERO).unwrap();
            }
            persistent.launch(blocks, blocks == 8, persistent.epoch.elapsed());
            for (ticket, _) in copies {
                let polled = std::iter::repeat_with(|| persistent.poll()).flatten().next().unwrap();
                assert!(matches!(polled, Polled::Over(reported, Ok(())) if reported == ticket));
            }
            persistent.stream.synchronize().unwrap();
            rig.check(boundary);
        }
    }
}
