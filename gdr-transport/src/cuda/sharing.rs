//! Device memory shared between processes, by legacy handle or by descriptor.

use std::collections::BTreeMap;
use std::mem;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Gpu;
use super::backlog::Backlog;
use super::deferral::with_backlog;
use super::driver::*;
use super::pointer::HANDLE_TYPE_DESCRIPTOR;
use crate::os::Span;

/// The legacy IPC handle of the allocation that starts at `base`.
pub(crate) fn export_legacy(gpu: &Gpu, base: usize) -> CudaResult<IpcHandle> {
    let _current = gpu.enter()?;
    let mut handle = [0; 64];
    cuIpcGetMemHandle(&mut handle, base).map(|()| handle)
}

/// A descriptor for the chunk of virtual memory at `address`. Close it soon, since it keeps the chunk allocated.
pub(crate) fn export_descriptor(gpu: &Gpu, address: usize) -> CudaResult<OwnedFd> {
    let _current = gpu.enter()?;
    // SAFETY: the driver validates the address; the handle is released once, and the descriptor is new.
    unsafe {
        let handle = output(|handle| cuMemRetainAllocationHandle(handle, address))?;
        let descriptor = output(|it| cuMemExportToShareableHandle(it, handle, HANDLE_TYPE_DESCRIPTOR, 0));
        _ = cuMemRelease(handle);
        descriptor.map(|descriptor| OwnedFd::from_raw_fd(descriptor))
    }
}

/// The legacy handles that are open in this process, each under the id of its CUDA context.
///
/// The driver counts the opens of a handle, but compute-sanitizer does not, and after the first close it ends any kernel
/// that uses the memory. So all endpoints share one open, which is made and closed under this lock.
static OPEN_HANDLES: Mutex<BTreeMap<(u64, IpcHandle), Weak<OpenHandle>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
struct OpenHandle {
    address: usize,
}

impl OpenHandle {
    /// `gpu`'s context must be current.
    fn open(gpu: &Gpu, handle: IpcHandle) -> CudaResult<Arc<Self>> {
        const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
        let (mut handles, key) = (OPEN_HANDLES.lock(), (gpu.context_id(), handle));
        if let Some(open) = handles.get(&key).and_then(Weak::upgrade) {
            return Ok(open);
        }
        // SAFETY: the driver validates the handle.
        let address =
            output(|it| unsafe { cuIpcOpenMemHandle_v2(it, IpcHandleByValue(handle), LAZY_ENABLE_PEER_ACCESS) })?;
        let open = Arc::new(Self { address });
        handles.retain(|_, other| other.strong_count() > 0);
        handles.insert(key, Arc::downgrade(&open));
        Ok(open)
    }

    /// Closes the handle if this is its last user.
    ///
    /// # Safety
    /// Its context must be current, and this user's copies must have ended.
    unsafe fn release(self: Arc<Self>) -> CudaResult<()> {
        let _handles = OPEN_HANDLES.lock();
        match Arc::into_inner(self) {
            // SAFETY: the caller's copies have ended, and each earlier user promised the same.
            Some(last) => unsafe { cuIpcCloseMemHandle(last.address) },
            None => Ok(()),
        }
    }
}

/// Another process's device memory, mapped into ours.
#[derive(Debug)]
pub(crate) struct Imported {
    span: Span,
    undo: Undo,
    gpu: Arc<Gpu>,
}

#[derive(Debug)]
enum Undo {
    Release(Arc<OpenHandle>),
    Unreserve,
    UnmapAndUnreserve,
}

impl Imported {
    /// Opens a legacy IPC handle. The length comes from the driver, not from the peer.
    pub fn legacy(gpu: &Arc<Gpu>, handle: IpcHandle) -> CudaResult<Self> {
        let _current = gpu.enter()?;
        // The driver refuses while a freed allocation at the same addresses of the peer is still mapped.
        let open = OpenHandle::open(gpu, handle).inspect_err(|_| _ = with_backlog(Backlog::note_failure))?;
        let address = open.address;
        let mut imported = Self { span: Span { address, len: 0 }, undo: Undo::Release(open), gpu: Arc::clone(gpu) };
        let mut range = Span::default();
        cuMemGetAddressRange_v2(&mut range.address, &mut range.len, address)?;
        imported.span.len = range.end() - address;
        Ok(imported)
    }

    pub fn descriptor(gpu: &Arc<Gpu>, descriptor: BorrowedFd<'_>, len: usize) -> CudaResult<Self> {
        const LOCATION_DEVICE: u32 = 1;
        const READ_WRITE: u32 = 3;
        let _current = gpu.enter()?;
        // SAFETY: the driver validates the descriptor and the length, and `undo` follows each step that succeeded.
        unsafe {
            let address = output(|address| cuMemAddressReserve(address, len, 0, 0, 0))?;
            let mut imported = Self { span: Span { address, len }, undo: Undo::Unreserve, gpu: Arc::clone(gpu) };
            let descriptor = descriptor.as_raw_fd() as usize;
            let handle = output(|handle| cuMemImportFromShareableHandle(handle, descriptor, HANDLE_TYPE_DESCRIPTOR))?;
            let mapped = cuMemMap(address, len, 0, handle, 0);
            _ = cuMemRelease(handle);
            mapped?;
            imported.undo = Undo::UnmapAndUnreserve;
            let access =
                AccessDescription { location_type: LOCATION_DEVICE, ordinal: gpu.ordinal as i32, flags: READ_WRITE };
            cuMemSetAccess(address, len, &access, 1)?;
            Ok(imported)
        }
    }

    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        let (Span { address, len }, undo) = (self.span, mem::replace(&mut self.undo, Undo::Unreserve));
        // SAFETY: undoes what the constructor did; whoever copies through the mapping holds it until the copy ends.
        self.gpu.defer_clean_up(len, move || unsafe {
            match undo {
                Undo::Release(open) => open.release(),
                Undo::Unreserve => cuMemAddressFree(address, len),
                Undo::UnmapAndUnreserve => cuMemUnmap(address, len).and_then(|()| cuMemAddressFree(address, len)),
            }
        });
    }
}
