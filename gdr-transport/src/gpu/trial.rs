//! Proves that IPC between two GPUs works by moving bytes and comparing them. The driver may map memory, and report
//! copies as done, where PCIe drops them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::cuda::{CudaResult, DeviceMemory, Imported, IpcHandle, Stream, export_legacy};
use crate::gpu::{Device, copy_to_device};
use crate::os::Span;
use crate::route::{FallbackCause, Reason};

pub(super) const PATTERN_LEN: usize = 256;
// A trial buffer is a row of places: the pattern, two of zeros for the kernels to count in, two for its owner's
// trials and probes to copy into, and one for each peer to copy into.
const PATTERN: usize = 0;
const ARRIVALS: usize = 1;
const BROADCAST: usize = 2;
const OWN_PLACE: usize = 3;
const PROBE_PLACE: usize = 4;
const FIRST_PEER_PLACE: usize = 5;
const PLACES: usize = 8192;

/// This process's trial buffers by seed, since a process cannot open its own handles.
static OWN_BUFFERS: Mutex<Vec<(u64, Weak<DeviceMemory>)>> = Mutex::new(Vec::new());

pub(super) struct TrialBuffer {
    memory: Arc<DeviceMemory>,
    handle: IpcHandle,
    seed: u64,
    offers: u32,
}

/// What a peer needs to run the trial against one of our GPUs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TrialOffer {
    pub handle: IpcHandle,
    pub seed: u64,
    pub slot: u32,
}

pub(super) fn pattern(seed: u64) -> [u8; PATTERN_LEN] {
    let mut bytes = [0; PATTERN_LEN];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

fn place(buffer: Span, number: usize) -> Span {
    buffer.part(number * PATTERN_LEN, PATTERN_LEN)
}

/// Writes `bytes` to the start of `device`, through `host`.
///
/// # Safety
/// `host` must be pinned memory that nothing else uses, and `device` be mapped on the stream's GPU.
pub(super) unsafe fn write(stream: &Stream, host: Span, device: Span, bytes: &[u8]) -> CudaResult<()> {
    let (host, device) = (host.part(0, bytes.len()), device.part(0, bytes.len()));
    // SAFETY: passed on to the caller, and the copy is waited for.
    unsafe {
        host.copy_from(Span::of(bytes));
        copy_to_device(stream, device, host).and(stream.synchronize())
    }
}

/// Whether `device` starts with the pattern of `seed`, as read through `host`.
///
/// # Safety
/// As for [`write()`].
pub(super) unsafe fn has_pattern(stream: &Stream, host: Span, device: Span, seed: u64) -> CudaResult<bool> {
    let host = place(host, 0);
    // SAFETY: passed on to the caller, and the copy is waited for.
    unsafe {
        host.copy_from(Span::of(&[0; PATTERN_LEN]));
        stream.copy(host, place(device, 0)).and(stream.synchronize())?;
        Ok(host.bytes() == pattern(seed))
    }
}

impl TrialBuffer {
    /// The batch kernel's zeroed memory.
    pub(super) fn arrivals_area(&self) -> usize {
        place(self.memory.span(), ARRIVALS).address
    }

    /// The persistent kernel's.
    pub(super) fn broadcast_area(&self) -> usize {
        place(self.memory.span(), BROADCAST).address
    }

    /// A probe's target and source.
    pub(super) fn probe_places(&self) -> (Span, Span) {
        (place(self.memory.span(), PROBE_PLACE), place(self.memory.span(), PATTERN))
    }
}

impl<A> Device<A> {
    pub fn offer_trial(&mut self) -> Result<TrialOffer, FallbackCause> {
        let trial = self.trial_buffer()?;
        trial.offers = trial.offers.wrapping_add(1);
        Ok(TrialOffer { handle: trial.handle, seed: trial.seed, slot: trial.offers })
    }

    /// Blocks for some hundred microseconds, but uses only copy engines, so never waits for a kernel to give way.
    /// The mapping is returned because closing it would wait for all of them.
    pub fn run_trial(
        &mut self,
        offer: &TrialOffer,
        same_gpu: bool,
        same_process: bool,
    ) -> Result<Option<Imported>, FallbackCause> {
        let unreachable = FallbackCause::of(Reason::GpuUnreachable);
        let own = OWN_BUFFERS.lock().iter().find(|(seed, _)| *seed == offer.seed).and_then(|(_, own)| own.upgrade());
        let mapping =
            (!same_process).then(|| Imported::legacy(&self.gpu, offer.handle)).transpose().map_err(&unreachable)?;
        let theirs = mapping.as_ref().map(Imported::span).or(own.as_deref().map(DeviceMemory::span));
        let unusable = || FallbackCause::of(Reason::GpuUnreachable)("the peer's trial buffer is gone or too short");
        let theirs = theirs.and_then(|theirs| theirs.get(0, PLACES * PATTERN_LEN)).ok_or_else(unusable)?;

        // Between processes, opening the handle has enabled it.
        if let Some(own) = own.as_ref().filter(|_| same_process && !same_gpu) {
            own.enable_peer_access(&self.gpu).map_err(&unreachable)?;
        }

        let mut arrived = true;
        if same_gpu {
            arrived &= self.read_back(place(theirs, PATTERN), offer.seed).map_err(&unreachable)?;
        } else {
            let (mine, seed) = self.trial_buffer().map(|trial| (trial.memory.span(), trial.seed))?;
            let their_place = FIRST_PEER_PLACE + offer.slot as usize % (PLACES - FIRST_PEER_PLACE);
            let read = (place(mine, OWN_PLACE), place(theirs, PATTERN), offer.seed);
            let write = (place(theirs, their_place), place(mine, PATTERN), seed);
            for (target, source, seed) in [read, write] {
                // SAFETY: both trial buffers stay mapped until `read_back` has waited for the stream.
                unsafe { self.to_host.stream.copy(target, source) }.map_err(&unreachable)?;
                arrived &= self.read_back(target, seed).map_err(&unreachable)?;
            }
        }
        if arrived { Ok(mapping) } else { Err(FallbackCause::of(Reason::TrialCorrupt)("the trial's bytes differ")) }
    }

    fn trial_buffer(&mut self) -> Result<&mut TrialBuffer, FallbackCause> {
        if self.trial.is_none() {
            let seed = u64::from_le_bytes(crate::os::random().map_err(FallbackCause::of(Reason::ExportFailed))?);
            self.trial = Some(self.make_trial_buffer(seed).map_err(FallbackCause::of(Reason::ExportFailed))?);
        }
        Ok(self.trial.as_mut().expect("just made"))
    }

    fn make_trial_buffer(&self, seed: u64) -> CudaResult<TrialBuffer> {
        let memory = Arc::new(DeviceMemory::new(&self.gpu, PLACES * PATTERN_LEN)?);
        let first_places = [pattern(seed), [0; _], [0; _]].concat();
        // SAFETY: the trial area is pinned, and used only by trials.
        unsafe { write(&self.from_host.stream, self.trial_area(), memory.span(), &first_places) }?;
        let handle = export_legacy(&self.gpu, memory.span().address)?;
        let mut own = OWN_BUFFERS.lock();
        own.retain(|(_, buffer)| buffer.strong_count() > 0);
        own.push((seed, Arc::downgrade(&memory)));
        Ok(TrialBuffer { handle, memory, seed, offers: 0 })
    }

    fn read_back(&self, source: Span, seed: u64) -> CudaResult<bool> {
        // SAFETY: as in `make_trial_buffer`.
        unsafe { has_pattern(&self.to_host.stream, place(self.trial_area(), 1), source, seed) }
    }
}
