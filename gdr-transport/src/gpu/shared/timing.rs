//! Times device copies and probes, for [`Contention`].

use std::time::{Duration, Instant};

use super::contention::Contention;
use crate::cuda::CudaResult;
use crate::gpu::Device;
use crate::gpu::copy_stream::CopyStream;
use crate::gpu::persistent::PersistentKernel;

/// In bytes a microsecond: less than any GPU's memory gives.
const SLOWEST_COPY_RATE: usize = 100_000;

pub(in crate::gpu) struct Timing {
    pub(super) contention: Contention,
    epoch: Instant,
    running: Option<Measurement>,
    /// Never polled, so that a probe needs no CUDA call once it is issued.
    probes: Option<CopyStream<()>>,
}

#[derive(Clone, Copy)]
enum Timed {
    Launched { ticket: u64 },
    Persistent { ticket: u64 },
    Probe { ticket: u64 },
}

struct Measurement {
    copy: Timed,
    began: Duration,
    allowance: Duration,
    /// When it was last seen unfinished.
    lasted: Duration,
}

impl Timing {
    pub fn new() -> Self {
        Self { contention: Contention::default(), epoch: Instant::now(), running: None, probes: None }
    }

    fn start(&mut self, copy: Timed, allowance: Duration) {
        self.running = Some(Measurement { copy, began: self.epoch.elapsed(), allowance, lasted: Duration::ZERO });
    }
}

impl<A> Device<A> {
    pub fn is_uncontended(&self) -> bool {
        self.timing.contention.is_uncontended()
    }

    /// Times the device copy that was just issued, unless it is behind others. It is late if it takes half a `switch`.
    pub(super) fn time_last_copy(&mut self, len: usize, switch: Duration) {
        let persistent = self.persistent.as_ref().filter(|it| it.is_busy());
        let timed = match (self.on_device.unfinished(), persistent.map(PersistentKernel::only_ticket)) {
            (1, None) => Timed::Launched { ticket: self.on_device.issued },
            (0, Some(Some(ticket))) => Timed::Persistent { ticket },
            _ => return,
        };
        if self.timing.running.is_none() {
            let allowance = switch / 2 + Duration::from_micros((len / SLOWEST_COPY_RATE) as u64);
            self.timing.start(timed, allowance);
        }
    }

    /// Issues a probe if one is due.
    pub(super) fn probe(&mut self, switch: Duration) -> CudaResult<()> {
        let is_due = self.timing.running.is_none() && self.timing.contention.wants_probe(self.timing.epoch.elapsed());
        let Some((target, source)) = self.trial.as_ref().filter(|_| is_due).map(|trial| trial.probe_places()) else {
            return Ok(());
        };
        if self.timing.probes.is_none() {
            self.timing.probes = Some(self.probe_stream()?);
        }
        let stream = self.timing.probes.as_mut().expect("just made");
        // SAFETY: the trial buffer is dropped after the stream, which waits for its copies.
        unsafe { stream.stream.copy(target, source) }?;
        let ticket = stream.mark()?;
        self.timing.start(Timed::Probe { ticket }, switch / 2);
        Ok(())
    }

    /// Looks at the copy that is being timed. True if that changed [`is_uncontended`](Self::is_uncontended).
    pub fn check_timing(&mut self) -> bool {
        let Timing { contention, epoch, running, probes } = &mut self.timing;
        let Some(timed) = running else { return false };
        let (now, was_uncontended) = (epoch.elapsed(), contention.is_uncontended());
        let has_passed = match timed.copy {
            Timed::Launched { ticket } => self.on_device.has_passed(ticket),
            Timed::Persistent { ticket } => self.persistent.as_ref().is_none_or(|it| it.has_passed(ticket)),
            Timed::Probe { ticket } => probes.as_ref().is_none_or(|stream| stream.has_passed(ticket)),
        };
        if !has_passed {
            timed.lasted = now - timed.began;
            return false;
        }
        // If nobody was looking, it may have ended at any time, and tells nothing.
        if timed.lasted > timed.allowance {
            contention.note_late(now, timed.lasted - timed.allowance);
        } else if now - timed.began <= timed.allowance {
            contention.note_quick(now);
        }
        *running = None;
        contention.is_uncontended() != was_uncontended
    }
}
