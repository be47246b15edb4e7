//! The library's kernels, shipped as PTX. The structs mirror those of `kernels.cu`.

mod layouts;
mod loading;
mod reduce;

use std::ffi::c_void;

pub(crate) use layouts::{LayoutCopy, LayoutStep};
pub(crate) use reduce::Reduction;

use super::driver::*;
use super::{Queue, Stream};

const THREADS: u32 = 256;
/// What a block moves with one round of loads.
const BYTES_PER_BLOCK: usize = 16 << 10;
/// The most blocks of a launch, enough to fill any GPU. More would only queue at the counter of finished blocks.
const MAX_BLOCKS: usize = 4096;

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Move {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

/// Copies within one GPU that share a launch.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Batch {
    arrivals: usize,
    flag: usize,
    ticket: u64,
    copies: [Move; Batch::CAPACITY],
    // The kernel's argument ends here.
    count: usize,
}

impl Batch {
    const CAPACITY: usize = 64;

    /// `arrivals` is a zeroed word of device memory for the kernel's own use, and `flag` the word that it reports to.
    pub fn new(arrivals: usize, flag: usize) -> Self {
        Self { arrivals, flag, ticket: 0, copies: [Move::default(); _], count: 0 }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// Adds a copy, and tells whether the batch is now full.
    pub fn push(&mut self, copy: Move) -> bool {
        self.copies[self.count] = copy;
        self.count += 1;
        self.count == Self::CAPACITY
    }
}

/// The arguments of one launch of the persistent kernel.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub(crate) struct PersistentLaunch {
    pub commands: usize,
    pub broadcast: usize,
    pub number: u64,
    pub first_ticket: u64,
    pub lifetime_ns: u64,
}

impl PersistentLaunch {
    pub const SLOTS: usize = 64;
    /// A flag beside the length in a command: the copy's target is not on this GPU, which takes a costlier fence.
    pub const OFF_GPU: u64 = 1 << 31;
    /// A block's share of the copies.
    pub const BLOCK_SHARE: usize = 2 * BYTES_PER_BLOCK;
    /// The longest copy that it takes. A launch hardly adds to a longer one.
    pub const LIMIT: usize = 8 << 20;

    /// How many blocks share `len` bytes, which must fit a byte. One block does two shares sooner than it wakes another.
    pub fn blocks_for(len: usize) -> usize {
        if len <= 2 * Self::BLOCK_SHARE { 1 } else { len.div_ceil(Self::BLOCK_SHARE).min(128) }
    }
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Step {
    pub control: usize,
    pub message: Move,
    pub flags: u32,
}

impl Step {
    pub const SENDING: u32 = 1;
    pub const SPIN: u32 = 16;
    pub const ONE_GPU: u32 = 32;
    /// The mailbox's only step, for which its state is final.
    pub const ONLY: u32 = 64;
    pub const TICKET: u32 = 128;
    pub const REDIRECTABLE: u32 = 256;
    pub const STOPPABLE: u32 = 512;
    /// It begins late, and has few blocks, which leave the GPU to other kernels while they wait for PCIe.
    pub const STANDBY: u32 = 1024;
    /// The longest message that one block moves. Up to here, that is quicker than two more launches.
    pub const ONE_BLOCK_LIMIT: usize = 4 * BYTES_PER_BLOCK;
    /// The most steps in one launch. Their blocks fit the smallest share of a GPU, so none waits for another to end.
    pub const MOST_TOGETHER: usize = 8;
}

/// The argument of `gdrt_claim`. The first three are addresses of words.
#[repr(C)]
pub(crate) struct Claim {
    pub state: usize,
    pub may_claim: usize,
    pub winner: usize,
    pub attempt: u64,
    /// How many nanoseconds it waits for `may_claim`.
    pub patience: u64,
    pub insists: u64,
}

// The phases of a step.
const ADMIT: u32 = 2;
const MOVE: u32 = 4;
const PUBLISH: u32 = 8;
/// Reads the control on behalf of the next launch's blocks.
const LOOK: u32 = 2048;
const HAS_LOOKED: u32 = 4096;

#[repr(C)]
struct StepBatch {
    rows: [Step; Step::MOST_TOGETHER],
    phases: u32,
}

/// The kernels as loaded into one CUDA context. They go with it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Kernels {
    step: Handle,
    claim: Handle,
    copy_batch: Handle,
    gate: Handle,
    persistent: Handle,
    copy_layout: Handle,
    reduce: Handle,
    step_layouts: Handle,
}

impl Stream {
    /// Issues and empties `batch`. Once its copies have ended, its flag gets `ticket`.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy) and [`write_value`](Self::write_value). Every byte must be mapped in this GPU's own
    /// memory, `kernels` be of its context, and the batch's `arrivals` be this stream's alone.
    pub unsafe fn copy_batch(&self, kernels: &Kernels, batch: &mut Batch, ticket: u64) -> CudaResult<()> {
        batch.ticket = ticket;
        let rows = std::mem::take(&mut batch.count);
        let longest = batch.copies[..rows].iter().map(|copy| copy.len).max().unwrap_or(0);
        let columns = longest.div_ceil(BYTES_PER_BLOCK).min(MAX_BLOCKS / rows);
        let _current = self.gpu.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { launch(kernels.copy_batch, [columns, rows], self.stream, batch) }
    }

    /// Launches the persistent kernel. With `is_gated`, one warp waits ahead of it for its first command.
    ///
    /// # Safety
    /// What `arguments` points at must last until the stream is idle, and each command's bytes be mapped for this GPU.
    pub unsafe fn launch_persistent(
        &self,
        kernels: &Kernels,
        arguments: PersistentLaunch,
        blocks: usize,
        is_gated: bool,
    ) -> CudaResult<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: passed on to the caller.
        unsafe {
            if is_gated {
                launch(kernels.gate, [1, 1], self.stream, &arguments)?;
            }
            launch(kernels.persistent, [blocks, 1], self.stream, &arguments)
        }
    }
}

impl Queue {
    /// Copies short tables from pinned memory. A later kernel starts sooner behind this than behind the driver's copy.
    ///
    /// # Safety
    /// `kernels` must be of this context, and both ends of each copy stay mapped there until the stream has done it.
    pub unsafe fn upload(&self, kernels: &Kernels, copies: &[Move]) -> CudaResult<()> {
        /// What a block moves with one load of each thread, which is one trip over PCIe.
        const BLOCK_SHARE: usize = 4 << 10;
        let Some(longest) = copies.iter().map(|copy| copy.len).max() else { return Ok(()) };
        let mut batch = Batch::new(0, 0);
        batch.copies[..copies.len()].copy_from_slice(copies);
        let grid = [longest.div_ceil(BLOCK_SHARE).min(128), copies.len()];
        // SAFETY: passed on to the caller.
        unsafe { launch(kernels.copy_batch, grid, self.stream, &batch) }.map(|()| self.has_launched.set(true))
    }

    /// # Safety
    /// `kernels` must be of this context, and the claim's words stay mapped there until the kernel has run.
    pub unsafe fn claim(&self, kernels: &Kernels, claim: &Claim) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        unsafe { launch(kernels.claim, [1, 1], self.stream, claim) }
    }

    /// Launches `steps` together.
    ///
    /// # Safety
    /// `kernels` must be of this context, and all that the steps point at must stay mapped there until they have run.
    pub unsafe fn steps(&self, kernels: &Kernels, steps: &[Step]) -> CudaResult<()> {
        let mut rows = [Step::default(); _];
        rows[..steps.len()].copy_from_slice(steps);
        let longest = steps.iter().map(|step| step.message.len).max().unwrap_or(0);
        let most = if steps.iter().all(|step| step.flags & Step::STANDBY != 0) { 16 } else { MAX_BLOCKS / 8 };
        let blocks = longest.div_ceil(Step::ONE_BLOCK_LIMIT).min(most);
        let is_only = steps.iter().all(|step| step.flags & Step::ONLY != 0);
        let launches: &[(u32, usize)] = match blocks {
            0 | 1 => &[(ADMIT | MOVE | PUBLISH, 1)],
            // Only the last launch may report, since the control is then put to other use.
            2..=4 if is_only => &[(MOVE, blocks), (ADMIT | PUBLISH, 1)],
            _ if is_only => &[(LOOK, 1), (HAS_LOOKED | MOVE, blocks), (HAS_LOOKED | ADMIT | PUBLISH, 1)],
            // The state may change at any time, and all blocks must act on the same.
            _ => &[(ADMIT | LOOK, 1), (HAS_LOOKED | MOVE, blocks), (HAS_LOOKED | PUBLISH, 1)],
        };
        for &(phases, blocks) in launches {
            // SAFETY: passed on to the caller.
            unsafe { launch(kernels.step, [blocks, steps.len()], self.stream, &StepBatch { rows, phases }) }?;
            self.has_launched.set(true);
        }
        Ok(())
    }
}

/// # Safety
/// `argument` must be what the kernel takes.
unsafe fn launch<T>(function: Handle, [x, y]: [usize; 2], stream: Handle, argument: &T) -> CudaResult<()> {
    let arguments = [std::ptr::from_ref(argument).cast::<c_void>()];
    // SAFETY: passed on to the caller. The driver copies the argument.
    unsafe { cuLaunchKernel(function, x as u32, y as u32, 1, THREADS, 1, 1, 0, stream, arguments.as_ptr(), 0) }
}
