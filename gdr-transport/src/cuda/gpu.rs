//! A GPU, as seen through one CUDA context.

use std::ffi::{CStr, c_int, c_uint};
use std::marker::PhantomData;
use std::sync::Arc;

use super::backlog::{Kind, PendingFree};
use super::deferral::free_or_defer;
use super::driver::*;
use crate::os;

const CAPTURE_MODE_RELAXED: c_uint = 2;
const ATTRIBUTE_MPS_ENABLED: c_uint = 133;
const CONTEXT_IS_DESTROYED: c_int = 709;
/// The errors that mean a context is gone: destroyed, invalid value, driver not started or shut down, invalid context.
const NO_SUCH_CONTEXT: [c_int; 5] = [CONTEXT_IS_DESTROYED, INVALID_VALUE, 3, 4, 201];

/// Keeps a context current on this thread, and then puts back what was there.
///
/// It also relaxes the thread's capture mode. Otherwise, while any thread captures a graph in global mode, our queries
/// and allocations would fail and spoil that capture.
pub(crate) struct Current {
    pushed: bool,
    capture_mode: Option<c_uint>,
    _this_thread: PhantomData<*const ()>,
}

impl Current {
    pub fn enter(context: usize) -> CudaResult<Self> {
        let pushed = current_context()? != context;
        if pushed {
            // SAFETY: callers pass a context that the driver or cudarc gave them.
            unsafe { cuCtxPushCurrent_v2(context) }?;
        }
        let mut mode = CAPTURE_MODE_RELAXED;
        let capture_mode = cuThreadExchangeStreamCaptureMode(&mut mode).ok().map(|()| mode);
        Ok(Self { pushed, capture_mode, _this_thread: PhantomData })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            _ = cuThreadExchangeStreamCaptureMode(mode);
        }
        if self.pushed {
            // SAFETY: undoes our own push.
            _ = unsafe { cuCtxPopCurrent_v2(&mut 0) };
        }
    }
}

/// Initializes the driver, which starts a thread the first time.
fn start_driver() -> CudaResult<()> {
    os::with_signals_blocked(|| cuInit(0))
}

pub(super) fn is_context_alive(context: Handle, id: u64) -> bool {
    // SAFETY: the driver validates the handle.
    match output(|now| unsafe { cuCtxGetId(context, now) }) {
        Ok(now) => now == id,
        // A context that has only failed still holds what we made.
        Err(CudaError::Call(_, code)) => !NO_SUCH_CONTEXT.contains(&code),
        Err(_) => false,
    }
}

/// The calling thread's current context, or 0 if it has none.
pub(super) fn current_context() -> CudaResult<Handle> {
    output(cuCtxGetCurrent)
}

fn device(ordinal: usize) -> CudaResult<c_int> {
    output(|device| cuDeviceGet(device, ordinal.try_into().unwrap_or(c_int::MAX)))
}

/// Holds a reference to a device's primary context.
#[derive(Debug)]
struct Primary {
    device: c_int,
    context: Handle,
}

impl Primary {
    fn is_active(device: c_int) -> CudaResult<bool> {
        output(|active| cuDevicePrimaryCtxGetState(device, &mut 0, active)).map(|active| active != 0)
    }

    fn retain(device: c_int) -> CudaResult<Self> {
        let retain = || output(|context| cuDevicePrimaryCtxRetain(context, device));
        // The driver starts threads when it makes a context.
        Ok(Self { device, context: os::with_signals_blocked(retain)? })
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: undoes our own retain.
        _ = unsafe { cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

#[derive(Debug)]
pub(crate) struct Gpu {
    pub ordinal: usize,
    /// Names the GPU alike in every process, unlike the ordinal.
    pub uuid: [u8; 16],
    pub mps: bool,
    pub(super) context: Handle,
    /// Tells this context from a later one, which after a reset may get the same handle.
    context_id: u64,
    _primary: Option<Primary>,
}

impl Gpu {
    /// Opens a GPU in `context`. The default is the calling thread's if that is on this GPU, else the primary context.
    pub fn open(ordinal: usize, context: Option<usize>) -> CudaResult<Arc<Self>> {
        start_driver()?;
        let device = device(ordinal)?;
        let current_if_here = || {
            let here = output(cuCtxGetDevice) == Ok(device);
            current_context().ok().filter(|_| here)
        };
        let (context, primary) = match context.or_else(current_if_here) {
            Some(context) if !Primary::is_active(device)? => (context, None),
            Some(context) => (context, Some(Primary::retain(device)?).filter(|it| it.context == context)),
            None => Primary::retain(device).map(|primary| (primary.context, Some(primary)))?,
        };
        super::cleanup::finish_before_exit();
        // Drivers before CUDA 12.3 don't know the attribute.
        let mps = output(|value| cuDeviceGetAttribute(value, ATTRIBUTE_MPS_ENABLED, device));
        Ok(Arc::new(Self {
            ordinal,
            uuid: output(|uuid| cuDeviceGetUuid_v2(uuid, device))?,
            mps: mps.is_ok_and(|enabled| enabled != 0),
            context,
            // SAFETY: the driver has named the context.
            context_id: output(|id| unsafe { cuCtxGetId(context, id) })?,
            _primary: primary,
        }))
    }

    /// The first GPU whose primary context the application has started. It starts neither the driver nor a context.
    pub fn ordinal_in_use() -> Option<usize> {
        let count = output(cuDeviceGetCount).ok()?;
        (0..count as usize).position(|ordinal| device(ordinal).and_then(Primary::is_active) == Ok(true))
    }

    /// Whether this is the context to use for memory on `ordinal` that belongs to `context`, or to none.
    pub fn serves(&self, ordinal: usize, context: Option<usize>) -> bool {
        self.ordinal == ordinal && context.is_none_or(|context| context == self.context) && self.is_alive()
    }

    /// False once the context has been reset or destroyed, and with it everything that we made in it.
    pub fn is_alive(&self) -> bool {
        is_context_alive(self.context, self.context_id)
    }

    /// The ordinal and the context that are current on this thread.
    pub fn current() -> CudaResult<(usize, Handle)> {
        // The driver numbers its devices by their ordinals.
        Ok((output(cuCtxGetDevice)? as usize, current_context()?))
    }

    /// The context that the application has made current on this thread. It neither loads nor starts the driver.
    pub fn of_this_thread() -> Option<Arc<Self>> {
        let (ordinal, context) = is_in_process().then(Self::current)?.ok()?;
        Self::open(ordinal, Some(context)).ok()
    }

    /// How many GPUs this process sees. It starts the driver, but no context.
    pub fn count() -> CudaResult<usize> {
        start_driver()?;
        output(cuDeviceGetCount).map(|count| count as usize)
    }

    pub fn name(&self) -> CudaResult<String> {
        self.text(cuDeviceGetName)
    }

    pub fn pci_bus_id(&self) -> CudaResult<String> {
        self.text(cuDeviceGetPCIBusId)
    }

    /// Whether the GPU reports GPUDirect RDMA. That is only a hint: a trial decides.
    pub fn claims_gpu_direct(&self) -> bool {
        const GPU_DIRECT_RDMA_SUPPORTED: c_uint = 116;
        self.attribute(GPU_DIRECT_RDMA_SUPPORTED) != 0
    }

    /// Whether the GPU reports dma-buf support. That is only a hint: a trial decides.
    pub fn claims_dma_buf(&self) -> bool {
        const DMA_BUF_SUPPORTED: c_uint = 124;
        self.attribute(DMA_BUF_SUPPORTED) != 0
    }

    /// Whether the GPU is joined to its CPU by a coherent link, such as Grace's C2C, and not by PCIe alone.
    pub fn is_coherent_with_cpu(&self) -> bool {
        const PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES: c_uint = 100;
        self.attribute(PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0
    }

    /// A device attribute, or 0 if the driver does not know it.
    pub(super) fn attribute(&self, name: c_uint) -> c_int {
        output(|value| cuDeviceGetAttribute(value, name, device(self.ordinal)?)).unwrap_or(0)
    }

    fn text(&self, query: unsafe fn(*mut u8, c_int, c_int) -> CudaResult<()>) -> CudaResult<String> {
        let mut text = [0; 256];
        // SAFETY: the driver writes no more than the capacity given.
        unsafe { query(text.as_mut_ptr(), text.len() as c_int, device(self.ordinal)?) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Its ordinal and its context.
    pub fn place(&self) -> (usize, Handle) {
        (self.ordinal, self.context)
    }

    pub fn context_id(&self) -> u64 {
        self.context_id
    }

    /// The address by which this GPU reaches pinned host memory.
    pub fn device_address(&self, host: usize) -> CudaResult<usize> {
        let _current = self.enter()?;
        output(|address| cuMemHostGetDevicePointer_v2(address, host, 0))
    }

    pub fn enter(&self) -> CudaResult<Current> {
        if self.is_alive() {
            Current::enter(self.context)
        } else {
            Err(CudaError::Call("cuCtxGetId", CONTEXT_IS_DESTROYED))
        }
    }

    /// Runs a clean-up call, unless the context has already taken the object with it. False if the object remains.
    pub(super) fn clean_up(&self, call: impl FnOnce() -> CudaResult<()>) -> bool {
        match self.enter().and_then(|_current| call()) {
            Err(error) if self.is_alive() => {
                crate::log::debug!(%error, "CUDA clean-up failed");
                false
            }
            _ => true,
        }
    }

    /// As `clean_up`, for a call that waits for the context's streams. It is deferred while one of them waits for us.
    /// `len` is how many bytes it frees.
    pub(super) fn defer_clean_up(self: &Arc<Self>, len: usize, call: impl FnOnce() -> CudaResult<()> + Send + 'static) {
        let gpu = Arc::clone(self);
        let item = Box::new(move || _ = gpu.clean_up(call));
        free_or_defer(PendingFree { len, kind: Kind::Other, item });
    }
}
