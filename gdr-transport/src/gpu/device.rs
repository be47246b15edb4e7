//! One GPU, and the copies on it. Staging keeps off the compute engine, unless this process has that to itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bounce::DeviceBounce;
use super::copy_stream::CopyStream;
use super::persistent::{COMMANDS_LEN, CopyKind, Job, PersistentKernel, Polled};
use super::ring::DeviceRing;
use super::shared::Timing;
use super::trial::TrialBuffer;
use crate::config::MAX_EAGER_LIMIT;
use crate::cuda::{CudaResult, Gpu, Kernels, Move, Pinnable, Stream};
use crate::error::{Error, Result};
use crate::os::{Mapping, Ranges, Span};

// The layout of a device's own pinned memory.
const FLAG_STRIDE: usize = 128;
const TRIAL: usize = 4 * FLAG_STRIDE;
const COMMANDS: usize = EAGER - COMMANDS_LEN;
const EAGER: usize = 4096;
const PINNED_LEN: usize = 4 * MAX_EAGER_LIMIT;

/// The driver was seen to switch from the compute engine to a copy engine at 24 KiB.
const ONE_ROW_MINIMUM: usize = 32 << 10;
/// A longer copy gains nothing from sharing a launch.
const BATCH_LIMIT: usize = 8 << 20;
/// How often transfers look for an idle moment in which to load the kernels, and how far apart. For some microseconds a look
/// would make another thread's capture or device synchronise fail, so there are few.
const LOAD_ATTEMPTS: u32 = 3;
const LOAD_INTERVAL: Duration = Duration::from_millis(100);

/// A GPU that the application has used. `A` is the token that [`poll`](Self::poll) returns when a copy has ended.
///
/// There is a stream for each kind of copy, so that the two directions overlap, and so that staging never queues behind
/// a device-to-device copy that is waiting for the compute engine.
pub(crate) struct Device<A> {
    pub gpu: Arc<Gpu>,
    // The streams come first, because dropping one waits for its copies.
    pub(super) to_host: CopyStream<A>,
    pub(super) from_host: CopyStream<A>,
    pub(super) on_device: CopyStream<A>,
    pub(super) persistent: Option<PersistentKernel<A>>,
    pub(super) timing: Timing,
    pub(super) trial: Option<TrialBuffer>,
    pub ring: Option<DeviceRing>,
    /// The length of the receives into this GPU that wait for their messages, counting no more than a GiB of each.
    posted_len: usize,
    kernels: Option<Kernels>,
    next_load: Instant,
    load_attempts: u32,
    free_pinned: Ranges,
    pinned: Pinnable,
}

impl<A> Device<A> {
    pub fn new(gpu: Arc<Gpu>) -> Result<Self> {
        let mapping = Arc::new(Mapping::private(PINNED_LEN).map_err(Error::system("allocate staging memory"))?);
        let mut pinned = Pinnable::new(Arc::clone(&mapping), 0, PINNED_LEN);
        pinned.pin(&gpu)?;
        let stream = |number: usize| CopyStream::new(&gpu, Arc::clone(&mapping), number * FLAG_STRIDE);
        Ok(Self {
            to_host: stream(0)?,
            from_host: stream(1)?,
            on_device: stream(2)?,
            persistent: None,
            timing: Timing::new(),
            trial: None,
            ring: None,
            posted_len: 0,
            kernels: None,
            next_load: Instant::now(),
            load_attempts: 0,
            free_pinned: Ranges::new(PINNED_LEN - EAGER),
            pinned,
            gpu,
        })
    }

    pub fn is_busy(&self) -> bool {
        self.has_busy_stream() || self.persistent.as_ref().is_some_and(PersistentKernel::is_busy)
    }

    fn has_busy_stream(&self) -> bool {
        self.to_host.is_busy() || self.from_host.is_busy() || self.on_device.is_busy()
    }

    /// What [`poll`](Self::poll) has yet to return.
    pub fn tokens(&self) -> impl Iterator<Item = &A> {
        let streams = [&self.to_host, &self.from_host, &self.on_device].into_iter().flat_map(CopyStream::tokens);
        streams.chain(self.persistent.iter().flat_map(PersistentKernel::tokens))
    }

    /// A copy that is over, and how it went.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(A, CudaResult<()>)> {
        while let Some(polled) = self.persistent.as_mut().and_then(PersistentKernel::poll) {
            match polled {
                Polled::Over(token, result) => return Some((token, result)),
                // SAFETY: by the promise made to `offer_to_persistent`.
                Polled::LeftBehind(token, job) => unsafe { self.copy_on_stream(job, token) },
            }
        }
        self.to_host.poll().or_else(|| self.from_host.poll()).or_else(|| self.on_device.poll())
    }

    /// # Safety
    /// As for [`offer_to_persistent`](Self::offer_to_persistent).
    #[cold]
    unsafe fn copy_on_stream(&mut self, Job { target, source, kind }: Job, token: A) {
        // SAFETY: passed on to the caller.
        unsafe {
            match kind {
                CopyKind::WithinGpu => self.copy_within_gpu(target, source, true, token),
                CopyKind::FromPeerGpu | CopyKind::ToPeerGpu => self.copy_on_device(target, source, false, token),
                CopyKind::FromHost => self.stage_in(target, source, false, token),
                CopyKind::ToHost => self.stage_out(target, source, false, token),
            }
        }
    }

    #[inline]
    pub(super) fn kernels(&mut self) -> Option<Kernels> {
        if self.kernels.is_none() {
            self.kernels = Kernels::if_loaded(&self.gpu);
        }
        self.kernels
    }

    /// Whether the caller should now try to [load the kernels](Kernels::load_if_idle).
    #[inline]
    pub fn is_load_due(&mut self) -> bool {
        if self.kernels().is_some() || self.load_attempts == LOAD_ATTEMPTS || Instant::now() < self.next_load {
            return false;
        }
        self.load_attempts += 1;
        self.next_load = Instant::now() + LOAD_INTERVAL;
        true
    }

    pub fn note_posted(&mut self, len: usize) {
        self.posted_len += len.min(1 << 30);
    }

    pub fn note_unposted(&mut self, len: usize) {
        self.posted_len -= len.min(1 << 30);
    }

    /// Has the persistent kernel wait for the posted receives' messages, along with a thread that has found none.
    #[inline]
    pub fn keep_kernel_waiting(&mut self) {
        if self.posted_len > 0 {
            let other_copies_run = self.has_busy_stream();
            self.persistent.iter_mut().for_each(|it| it.keep_waiting(self.posted_len, other_copies_run));
        }
    }

    pub(super) fn probe_stream(&self) -> CudaResult<CopyStream<()>> {
        CopyStream::new(&self.gpu, Arc::clone(self.pinned.mapping()), 3 * FLAG_STRIDE)
    }

    pub(super) fn eager_area(&self) -> Span {
        self.pinned.span().part(EAGER, PINNED_LEN - EAGER)
    }

    pub(super) fn trial_area(&self) -> Span {
        self.pinned.span().part(TRIAL, COMMANDS - TRIAL)
    }

    /// With `more_follows`, the next chunk must not wait for the report of this one.
    ///
    /// # Safety
    /// `source` must be on this GPU and `staging` pinned, and both must stay so until `token` comes back from `poll`.
    pub unsafe fn stage_out(&mut self, staging: Span, source: Span, more_follows: bool, token: A) {
        // SAFETY: passed on to the caller.
        self.to_host.track(unsafe { self.to_host.stream.copy(staging, source) }, token);
        if more_follows { self.to_host.flag_in_passing() } else { self.to_host.flag_unless_in_burst(staging.len) }
    }

    /// With `more_follows`, its end is not worth the stall of a report of its own.
    ///
    /// # Safety
    /// As for [`stage_out`](Self::stage_out), with `target` on this GPU.
    pub unsafe fn stage_in(&mut self, target: Span, staging: Span, more_follows: bool, token: A) {
        // SAFETY: passed on to the caller.
        self.from_host.track(unsafe { copy_to_device(&self.from_host.stream, target, staging) }, token);
        if more_follows { self.from_host.put_off_flag() } else { self.from_host.flag_unless_in_burst(staging.len) }
    }

    /// Has the persistent kernel do a copy, or gives `token` back. `linger` is `None` if the copy does not suit it.
    ///
    /// # Safety
    /// Both spans must stay mapped until `token` comes back from `poll`. With `linger`, this GPU's kernels must have
    /// access to every byte.
    #[inline]
    pub unsafe fn offer_to_persistent(&mut self, job: Job, linger: Option<Duration>, token: A) -> Result<(), A> {
        let Some(linger) = linger else {
            self.persistent.iter_mut().for_each(|it| it.note_other_copy(job.kind));
            return Err(token);
        };
        if self.persistent.is_none() {
            self.persistent = self.kernels().and_then(|kernels| self.new_persistent(kernels, linger).ok());
        }
        let other_copies_run = self.on_device.is_busy();
        let Some(persistent) = &mut self.persistent else { return Err(token) };
        if let Some(trial) = &self.trial {
            persistent.enable_blocks(trial.broadcast_area());
        }
        // SAFETY: passed on to the caller.
        unsafe { persistent.copy(job, self.posted_len, other_copies_run, token) }
    }

    pub(super) fn new_persistent(&self, kernels: Kernels, linger: Duration) -> CudaResult<PersistentKernel<A>> {
        PersistentKernel::new(&self.gpu, kernels, Arc::clone(self.pinned.mapping()), COMMANDS, linger)
    }

    /// Puts the bytes of an eager message into pinned memory of our own. `None` while there is no room.
    pub fn pin_copy_of(&mut self, bytes: &[u8]) -> Option<Span> {
        let offset = self.free_pinned.take(bytes.len())?;
        let span = self.eager_area().part(offset, bytes.len());
        // SAFETY: the part is mapped, and nobody else has it.
        unsafe { span.copy_from(Span::of(bytes)) };
        Some(span)
    }

    pub fn free_pinned(&mut self, span: Span) {
        self.free_pinned.give_back(span.address - self.eager_area().address, span.len);
    }

    /// Whether a device copy has been launched or gathered, and is not over.
    pub fn copies_on_device(&self) -> bool {
        self.on_device.is_busy()
    }

    /// With `urgent` its end is reported by itself, rather than together with the copies that follow at once.
    ///
    /// # Safety
    /// Both spans must stay mapped until `token` comes back from `poll`. One of them may be in host memory.
    pub unsafe fn copy_on_device(&mut self, target: Span, source: Span, urgent: bool, token: A) {
        self.on_device.launch();
        // SAFETY: passed on to the caller.
        self.on_device.track(unsafe { self.on_device.stream.copy(target, source) }, token);
        if urgent {
            self.on_device.flag();
        }
    }

    /// Copies `source` into `bounce`.
    ///
    /// # Safety
    /// As for [`copy_on_device`](Self::copy_on_device).
    pub unsafe fn fill_bounce(&mut self, bounce: &DeviceBounce, source: Span, token: A) {
        self.on_device.launch();
        let (stream, (address, mark)) = (&self.on_device.stream, bounce.mark());
        // SAFETY: passed on to the caller. The mark is in the buffer's arena.
        let issued = unsafe { stream.write_value(address, mark).and_then(|()| stream.copy(bounce.span(), source)) };
        self.on_device.track(issued, token);
        self.on_device.flag();
    }

    /// Marks the arena of `bounce`, ahead of a copy that fills it otherwise. A peer that finds no mark has the message
    /// staged.
    pub fn mark_bounce(&mut self, bounce: &DeviceBounce) {
        let (address, mark) = bounce.mark();
        // SAFETY: the arena lasts as long as its pool, and its free waits for all streams.
        _ = unsafe { self.on_device.stream.write_value(address, mark) };
    }

    /// By a kernel if possible, which reports its own end and can do many copies at once. Within one GPU the driver's
    /// copy runs on the compute engine too, so this takes nothing more from the application. With `more_follows`, it
    /// waits until the next poll for others to share its launch.
    ///
    /// # Safety
    /// As for [`copy_on_device`](Self::copy_on_device), and every byte must be mapped in this GPU's own memory.
    #[inline]
    pub unsafe fn copy_within_gpu(&mut self, target: Span, source: Span, more_follows: bool, token: A) {
        if !self.on_device.has_batches()
            && let Some((kernels, trial)) = self.kernels().zip(self.trial.as_ref())
        {
            self.on_device.enable_batches(kernels, trial.arrivals_area());
        }
        if !self.on_device.has_batches() || source.len > BATCH_LIMIT {
            // SAFETY: passed on to the caller.
            return unsafe { self.copy_on_device(target, source, false, token) };
        }
        let is_alone = !more_follows && !self.on_device.is_busy();
        // SAFETY: passed on to the caller; `copy_on_device` launches what was gathered first.
        unsafe { self.on_device.gather(Move { to: target.address, from: source.address, len: source.len }, token) };
        if is_alone {
            self.on_device.launch();
        }
    }
}

/// Two rows, because the driver runs a small one-row copy on the compute engine, where it waits 140 µs for a switch
/// from another process, or out that process's time slice. A single byte has no second row, and does wait.
///
/// # Safety
/// As for [`Stream::copy`].
pub(crate) unsafe fn copy_to_device(stream: &Stream, target: Span, source: Span) -> CudaResult<()> {
    let len = source.len;
    // SAFETY: passed on to the caller; every part lies within the two spans.
    unsafe {
        if !(2..ONE_ROW_MINIMUM).contains(&len) {
            return stream.copy(target, source);
        }
        stream.copy_as_two_rows(target.part(0, len & !1), source.part(0, len & !1))?;
        if len % 2 == 1 {
            stream.copy_as_two_rows(target.part(len - 2, 2), source.part(len - 2, 2))?;
        }
        Ok(())
    }
}
