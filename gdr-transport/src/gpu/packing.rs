//! Copies on a GPU of which one side or both have a layout: by one kernel where that can run, else by the driver.

use std::sync::Arc;

use smallvec::SmallVec;

use super::trial::TrialBuffer;
use super::upload::{Upload, UploadPool};
use super::{CopyKind, Device};
use crate::cuda::{CudaResult, Gpu, Kernels, LayoutCopy, Move, Queue, copy_piecewise};
use crate::layout::{Layout, View};
use crate::os::Span;

/// Enough blocks to fill any GPU.
const MOST_BLOCKS: usize = 4096;
/// Enough blocks to fill PCIe. More would only keep the program's kernels waiting.
const MOST_BLOCKS_TO_HOST: usize = 128;
/// Well within what a batch has room for.
const UPLOADS_PER_LAUNCH: usize = 32;

/// The tables of a transfer's layouts, in device memory. They must be kept until its copies have ended.
#[derive(Default)]
pub(crate) struct Tables(Vec<Table>);

struct Table {
    layout: Layout,
    /// Only the stream that has uploaded a table is sure to see it.
    stream: usize,
    upload: Upload,
}

/// The launches of one copy: one, unless a side is a list whose members have layouts.
struct Launches(SmallVec<[LayoutCopy; 1]>);

impl Launches {
    /// As [`LayoutCopy::report`]. Returns false if there is no launch.
    fn report(&mut self, arrivals: usize, flag: usize, ticket: u64) -> bool {
        self.0.last_mut().map(|last| last.report(arrivals, flag, ticket)).is_some()
    }

    /// # Safety
    /// As for [`LayoutCopy::launch`]. After an error, earlier launches may be running.
    unsafe fn launch(&self, kernels: &Kernels, queue: &Queue, most_blocks: usize) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        self.0.iter().try_for_each(|copy| unsafe { copy.launch(kernels, queue, most_blocks) })
    }
}

impl Tables {
    /// The arguments for a copy on `queue`. It puts the upload of each table there, if this is its first use.
    /// `None` if there is no memory for one.
    ///
    /// # Safety
    /// The queue and the kernels must be of `gpu`, and this be kept until the stream has passed the uploads.
    unsafe fn prepare(
        &mut self,
        (gpu, kernels, queue): (&Arc<Gpu>, &Kernels, &Queue),
        pool: &UploadPool,
        target: &View,
        source: &View,
    ) -> Option<CudaResult<Launches>> {
        let mut new = SmallVec::<[Table; 2]>::new();
        let mut address_for = |view: &View| {
            let Some(layout) = view.layout().filter(|it| !it.pieces().table().is_empty()) else { return Some(0) };
            let is_uploaded = |it: &&Table| it.layout.is_same(layout) && it.stream == queue.handle();
            if let Some(table) = self.0.iter().chain(&new).find(is_uploaded) {
                return Some(table.upload.address());
            }
            let upload = pool.take(gpu, &[layout.pieces().table()]).ok()?;
            new.push(Table { layout: layout.clone(), stream: queue.handle(), upload });
            new.last().map(|table| table.upload.address())
        };
        let (mut launches, mut position) = (SmallVec::new(), 0);
        for member in target.by_member() {
            let mut within = 0;
            for from in source.part(position, member.len()).by_member() {
                let to = member.part(within, from.len());
                launches.push(LayoutCopy::new((&to, address_for(&to)?), (&from, address_for(&from)?)));
                within += from.len();
            }
            position += within;
        }
        while !new.is_empty() {
            let next = new.len().saturating_sub(UPLOADS_PER_LAUNCH);
            let copies: SmallVec<[Move; 2]> = new[next..].iter().map(|table| table.upload.copy()).collect();
            // SAFETY: passed on to the caller. A call that fails has queued nothing.
            if let Err(error) = unsafe { queue.upload(kernels, &copies) } {
                return Some(Err(error));
            }
            self.0.extend(new.drain(next..));
        }
        Some(Ok(Launches(launches)))
    }
}

/// A copy with a layout on one side or both. A side in host memory has none, unless the driver is to copy.
pub(crate) struct Packing<'a> {
    pub target: View,
    pub source: View,
    pub kind: CopyKind,
    /// What the kernel needs, if it has access to both sides.
    pub for_kernel: Option<(&'a mut Tables, &'a UploadPool)>,
}

impl Packing<'_> {
    /// Puts the copy on the device's stream for its kind. Returns false if the driver does it, piece by piece.
    ///
    /// # Safety
    /// Both views must stay mapped, and the tables be kept, until `token` comes back from the device.
    pub unsafe fn start<A>(mut self, device: &mut Device<A>, token: A) -> bool {
        device.persistent.iter_mut().for_each(|it| it.note_other_copy(self.kind));
        let kernels = device.kernels();
        let arrivals = device.trial.as_ref().map(TrialBuffer::arrivals_area);
        let (stream, most_blocks) = match self.kind {
            CopyKind::ToHost => (&mut device.to_host, MOST_BLOCKS_TO_HOST),
            CopyKind::FromHost => (&mut device.from_host, MOST_BLOCKS_TO_HOST),
            _ => (&mut device.on_device, MOST_BLOCKS),
        };
        // The kernel's own report comes sooner than the stream's, and is enough for bytes that stay on this GPU.
        let arrivals = arrivals.filter(|_| self.kind == CopyKind::WithinGpu);
        let mut is_by_kernel = false;
        let issue = |queue: &Queue, flag, ticket| -> CudaResult<bool> {
            // SAFETY: passed on to the caller. Only this stream's kernels count in `arrivals`.
            unsafe {
                let Some((kernels, copy)) = kernels.and_then(|it| Some((it, self.prepare(&device.gpu, &it, queue)?)))
                else {
                    return copy_piecewise(queue, &self.target, &self.source).map(|()| false);
                };
                is_by_kernel = true;
                let mut copy = copy?;
                let reports = arrivals.is_some_and(|arrivals| copy.report(arrivals, flag, ticket));
                copy.launch(&kernels, queue, most_blocks).map(|()| reports)
            }
        };
        stream.issue(issue, token);
        is_by_kernel
    }

    /// `None` if the kernel cannot do the copy, as when the GPU has no room for a table.
    ///
    /// # Safety
    /// As for [`Tables::prepare`].
    unsafe fn prepare(&mut self, gpu: &Arc<Gpu>, kernels: &Kernels, queue: &Queue) -> Option<CudaResult<Launches>> {
        let (tables, pool) = self.for_kernel.as_mut()?;
        let as_mapped = |view: &View, is_pinned: bool| match is_pinned {
            true => Some(Span { address: gpu.device_address(view.base()).ok()?, len: view.len() }.into()),
            false => Some(view.clone()),
        };
        let target = as_mapped(&self.target, self.kind == CopyKind::ToHost)?;
        let source = as_mapped(&self.source, self.kind == CopyKind::FromHost)?;
        // SAFETY: passed on to the caller.
        unsafe { tables.prepare((gpu, kernels, queue), pool, &target, &source) }
    }
}
