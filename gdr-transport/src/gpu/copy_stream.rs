//! A stream of copies whose completions are polled in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use crate::cuda::{Batch, CudaResult, Dependency, Gpu, Kernels, Move, Queue, Stream};
use crate::os::Mapping;

/// A stream that has failed writes no flag, so the driver is asked this often while nothing finishes.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(1);

const SHORT_COPY: usize = 256 << 10;
const COPIES_PER_FLAG: u64 = 8;
/// An idle stream waits for no more copies than this, nor after one that is longer than that.
const FIRST_BATCH: usize = 32;
const WORTH_A_LAUNCH: usize = 64 << 10;
/// How long a report may be left out in the hope of a later copy's.
const REPORT_PATIENCE: Duration = Duration::from_micros(200);

struct PendingCopy<A> {
    result: CudaResult<()>,
    token: A,
}

struct Gathered {
    batch: Batch,
    kernels: Kernels,
}

/// The GPU counts finished copies into a word of pinned memory. Reading that is quicker than asking about an event,
/// and takes no lock in the driver.
pub(super) struct CopyStream<A> {
    pub stream: Stream,
    flags: Arc<Mapping>,
    flag_offset: usize,
    flag_on_device: usize,
    /// The copies with the last tickets, up to `issued`.
    pending: VecDeque<PendingCopy<A>>,
    /// The ticket of the last copy.
    pub issued: u64,
    /// The last ticket that the stream has been told to report.
    flagged: u64,
    /// The tickets that an event reports, in place of the word.
    milestones: VecDeque<(u64, Dependency)>,
    /// The last ticket that is known to be over.
    drained: u64,
    /// Until then, polling does not ask for a report.
    patient_until: Option<Instant>,
    polls: u32,
    /// The last copies, which are counted in `issued` but not launched yet.
    batch: Option<Box<Gathered>>,
    next_check: Option<Instant>,
}

impl<A> CopyStream<A> {
    /// The word at `flag_offset` must be zero, and stay pinned for as long as the stream lives.
    pub fn new(gpu: &Arc<Gpu>, flags: Arc<Mapping>, flag_offset: usize) -> CudaResult<Self> {
        let stream = Stream::new(gpu)?;
        let flag_on_device = gpu.device_address(flags.span().address + flag_offset)?;
        Ok(Self {
            stream,
            flags,
            flag_offset,
            flag_on_device,
            pending: VecDeque::new(),
            issued: 0,
            flagged: 0,
            milestones: VecDeque::new(),
            drained: 0,
            patient_until: None,
            polls: 0,
            batch: None,
            next_check: None,
        })
    }

    /// Notes work that was just put on the stream. An error too is reported only once the stream has drained, since
    /// a part of the work may have started.
    #[inline(always)]
    pub fn track(&mut self, result: CudaResult<()>, token: A) {
        (self.issued, self.patient_until) = (self.issued + 1, None);
        self.pending.push_back(PendingCopy { result, token });
    }

    /// Has `enqueue` put a copy on the stream, whose end is reported by itself. It gets the word to report to and its
    /// ticket, and tells whether its own kernel does that.
    pub fn issue(&mut self, enqueue: impl FnOnce(&Queue, usize, u64) -> CudaResult<bool>, token: A) {
        self.launch();
        let reports = self.stream.with_queue(|queue| enqueue(queue, self.flag_on_device, self.issued + 1));
        self.track(reports.map(drop), token);
        if reports == Ok(true) { self.flagged = self.issued } else { self.flag() }
    }

    /// Lets [`gather`](Self::gather) be used. `arrivals` is a zeroed word of device memory that outlives the stream.
    pub fn enable_batches(&mut self, kernels: Kernels, arrivals: usize) {
        self.batch = Some(Box::new(Gathered { batch: Batch::new(arrivals, self.flag_on_device), kernels }));
    }

    pub fn has_batches(&self) -> bool {
        self.batch.is_some()
    }

    /// Copies share a launch, at the next poll. An idle stream gets its work sooner, so that the GPU does the first part
    /// of a burst while the rest is gathered, and the rest while the first is finished.
    ///
    /// # Safety
    /// As for [`Stream::copy_batch`]. Nothing else may be put on the stream before [`launch`](Self::launch).
    #[inline(always)]
    pub unsafe fn gather(&mut self, copy: Move, token: A) {
        self.track(Ok(()), token);
        let batch = &mut self.batch.as_mut().expect("batches are enabled").batch;
        let (is_full, is_idle) = (batch.push(copy), batch.len() == self.pending.len());
        if is_full || (is_idle && (batch.len() == FIRST_BATCH || copy.len > WORTH_A_LAUNCH)) {
            self.launch();
        }
    }

    pub fn launch(&mut self) {
        let Some(Gathered { batch, kernels }) = self.batch.as_deref_mut().filter(|it| it.batch.len() > 0) else {
            return;
        };
        let count = batch.len();
        // SAFETY: by the promise made to `gather`; the flag is as in `flag`.
        match unsafe { self.stream.copy_batch(kernels, batch, self.issued) } {
            Ok(()) => self.flagged = self.issued,
            Err(error) => self.pending.iter_mut().rev().take(count).for_each(|copy| copy.result = Err(error)),
        }
    }

    /// Has the stream report the last copy, unless that is one of a burst of short ones. A report stalls the stream for
    /// as long as such a copy takes, so they share one.
    pub fn flag_unless_in_burst(&mut self, len: usize) {
        if len > SHORT_COPY || self.pending.len() == 1 || self.issued - self.flagged >= COPIES_PER_FLAG {
            self.flag();
        }
    }

    /// For a copy that another follows at once. An event is seen a little later than the word, but does not stall the stream.
    pub fn flag_in_passing(&mut self) {
        let Ok(dependency) = self.stream.dependency() else { return self.flag() };
        self.milestones.push_back((self.issued, dependency));
        self.flagged = self.issued;
    }

    /// For a copy that nobody waits for, and that another will soon follow.
    pub fn put_off_flag(&mut self) {
        self.patient_until = Some(Instant::now() + REPORT_PATIENCE);
    }

    /// Has the stream report when it gets here. Otherwise the next poll does, for all copies since the last.
    pub fn flag(&mut self) {
        // SAFETY: the word is ours, and pinned for as long as the stream exists.
        if unsafe { self.stream.write_value(self.flag_on_device, self.issued) }.is_ok() {
            self.flagged = self.issued;
        }
    }

    /// Has the stream report when it gets here, for a stream that is not polled. Returns the ticket.
    pub fn mark(&mut self) -> CudaResult<u64> {
        self.issued += 1;
        // SAFETY: as in `flag`.
        unsafe { self.stream.write_value(self.flag_on_device, self.issued) }.map(|()| self.issued)
    }

    pub fn has_passed(&self, ticket: u64) -> bool {
        ticket <= self.passed()
    }

    fn passed(&self) -> u64 {
        self.drained.max(self.flags.word(self.flag_offset).load(Acquire))
    }

    pub fn unfinished(&self) -> usize {
        self.pending.len()
    }

    pub fn tokens(&self) -> impl Iterator<Item = &A> {
        self.pending.iter().map(|copy| &copy.token)
    }

    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The oldest copy, if it is over.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(A, CudaResult<()>)> {
        let ticket = self.issued - self.pending.len().checked_sub(1)? as u64;
        if ticket > self.drained && !self.look_for(ticket) {
            return None;
        }
        self.pending.pop_front().map(|copy| (copy.token, copy.result))
    }

    /// Sees to it that the stream will report `ticket`, and tells whether it has.
    #[inline(never)]
    fn look_for(&mut self, ticket: u64) -> bool {
        self.launch();
        self.patient_until.take_if(|until| *until <= Instant::now());
        let is_patient = self.patient_until.is_some();
        if self.flagged < self.issued && !is_patient {
            self.flag();
        }
        if let Some((reached, _)) = self.milestones.pop_front_if(|(_, dependency)| dependency.is_open() == Ok(true)) {
            self.drained = self.drained.max(reached);
        }
        if !self.has_passed(ticket) {
            if (ticket > self.flagged && !is_patient) || self.health_check_is_due() {
                self.ask_driver();
            }
            return false;
        }
        (self.drained, self.next_check) = (self.passed(), None);
        while self.milestones.pop_front_if(|(reached, _)| *reached <= self.drained).is_some() {}
        true
    }

    fn health_check_is_due(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(32) {
            return false;
        }
        let now = Instant::now();
        let is_due = *self.next_check.get_or_insert(now + HEALTH_CHECK_INTERVAL) <= now;
        self.next_check = self.next_check.filter(|_| !is_due);
        is_due
    }

    fn ask_driver(&mut self) {
        // After an error, wait: buffers may be released only once nothing runs.
        match self.stream.is_idle().or_else(|_| self.stream.synchronize().map(|()| true)) {
            Ok(false) => return,
            Ok(true) => {}
            Err(error) => self.pending.iter_mut().for_each(|copy| copy.result = Err(error)),
        }
        self.drained = self.issued;
        self.milestones.clear();
    }
}

#[cfg(test)]
mod tests {
    use crate::gpu::test_rig::Rig;
    use crate::os::Span;
    use crate::protocol::BOUNDARIES;

    #[test]
    fn tickets_cross_every_boundary_on_a_gpu() {
        for is_batched in [false, true] {
            let Some(mut rig) = Rig::new() else { return };
            rig.device.on_device.enable_batches(rig.kernels, rig.zeroed.address() as usize);
            for boundary in BOUNDARIES {
                let (copies, stream) = (rig.copies_around(boundary), &mut rig.device.on_device);
                (stream.issued, stream.flagged, stream.drained) = (boundary - 3, boundary - 3, boundary - 3);
                for (ticket, copy) in copies {
                    assert!(!stream.has_passed(ticket));
                    let span = |address| Span { address, len: copy.len };
                    // SAFETY: the rig's buffers outlive the copy.
                    unsafe {
                        if is_batched {
                            stream.gather(copy, ticket);
                        } else {
                            stream.track(stream.stream.copy(span(copy.to), span(copy.from)), ticket);
                        }
                    }
                    let (reported, result) = std::iter::repeat_with(|| stream.poll()).flatten().next().unwrap();
                    assert!(reported == ticket && result.is_ok());
                }
                rig.check(boundary);
                // The GPU's own count, since asking the driver would cover up for a wrong one.
                let stream = &rig.device.on_device;
                assert_eq!(stream.flags.word(stream.flag_offset).load(super::Acquire), boundary + 1);
            }
        }
    }
}
