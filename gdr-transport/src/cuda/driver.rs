//! The CUDA driver's entry points, found at run time.
//!
//! These are not cudarc's bindings, which panic on a missing library or symbol, turn unknown status codes into
//! invalid enum values, and differ with the CUDA version that the application chose. A test holds the two together.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::Library;

use crate::error::{Error, ErrorKind};
use crate::os;

/// A context, stream, event or other object of the driver's.
pub(super) type Handle = usize;
type DevicePointer = usize;
pub(crate) type IpcHandle = [u8; 64];

const OUT_OF_MEMORY: c_int = 2;
const OPERATING_SYSTEM: c_int = 304;
pub(super) const INVALID_VALUE: c_int = 1;
pub(super) const NOT_READY: c_int = 600;
pub(super) const STREAM_CAPTURE_UNSUPPORTED: c_int = 900;
pub(super) const STREAM_CAPTURE_IMPLICIT: c_int = 906;
pub(super) const CAPTURED_EVENT: c_int = 907;

/// The default streams, which like the null stream mean something only within a context.
pub(super) const LEGACY_STREAM: Handle = 1;
pub(super) const PER_THREAD_STREAM: Handle = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct IpcHandleByValue(pub IpcHandle);

/// One half of a `CUDA_MEMCPY2D`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Copy2dSide {
    pub x: usize,
    pub y: usize,
    pub memory_type: c_uint,
    pub host: usize,
    pub device: DevicePointer,
    pub array: usize,
    pub pitch: usize,
}

#[repr(C)]
pub(super) struct Copy2d {
    pub source: Copy2dSide,
    pub target: Copy2dSide,
    pub width: usize,
    pub height: usize,
}

#[repr(C)]
pub(super) struct AccessDescription {
    pub location_type: c_uint,
    pub ordinal: c_int,
    pub flags: c_uint,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CudaError {
    #[error("the CUDA driver cannot be loaded: {0}")]
    NoDriver(&'static str),
    #[error("the CUDA driver has no {0}; install one for CUDA 12 or later")]
    NoSymbol(&'static str),
    #[error("{0} failed with {status}", status = describe(*.1))]
    Call(&'static str, c_int),
    /// An address that is reserved for device memory and has none behind it.
    #[error("no device memory is mapped at the address")]
    Unmapped,
}

pub(crate) type CudaResult<T> = Result<T, CudaError>;

/// A call is `#[safe]` if it takes only numbers and references, and neither frees memory nor copies any.
macro_rules! entry_points {
    ($($(#[$safe:ident])? fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        impl Table {
            fn find(library: &Library) -> Self {
                // SAFETY: each signature is the one in cuda.h.
                Self { $($name: unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol),)* }
            }
        }

        $(entry_points! {
            [$($safe)?] fn $name($($argument: $type),*) -> CudaResult<()> {
                let function = table()?.$name.ok_or(CudaError::NoSymbol(stringify!($name)))?;
                // SAFETY: the call has no preconditions, or they are passed on to the caller.
                match unsafe { function($($argument),*) } {
                    0 => Ok(()),
                    code => Err(CudaError::Call(stringify!($name), code)),
                }
            }
        })*
    };
    ([safe] $($function:tt)*) => {
        #[allow(non_snake_case)]
        pub(super) $($function)*
    };
    ([] $($function:tt)*) => {
        /// # Safety
        /// As the driver's documentation says for this call.
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub(super) unsafe $($function)*
    };
}

entry_points! {
    #[safe] fn cuInit(flags: c_uint);
    fn cuGetErrorName(code: c_int, name: &mut *const c_char);
    #[safe] fn cuDeviceGetCount(count: &mut c_int);
    #[safe] fn cuDeviceGet(device: &mut c_int, ordinal: c_int);
    #[safe] fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: c_int);
    fn cuDeviceGetName(name: *mut u8, capacity: c_int, device: c_int);
    fn cuDeviceGetPCIBusId(id: *mut u8, capacity: c_int, device: c_int);
    #[safe] fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_uint, device: c_int);
    #[safe] fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    fn cuDevicePrimaryCtxRelease_v2(device: c_int);
    #[safe] fn cuDevicePrimaryCtxGetState(device: c_int, flags: &mut c_uint, active: &mut c_int);
    #[safe] fn cuCtxGetCurrent(context: &mut Handle);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: &mut Handle);
    #[safe] fn cuThreadExchangeStreamCaptureMode(mode: &mut c_uint);
    #[safe] fn cuCtxGetDevice(device: &mut c_int);
    #[safe] fn cuCtxGetFlags(flags: &mut c_uint);
    #[safe] fn cuCtxSetFlags(flags: c_uint);
    fn cuCtxGetId(context: Handle, id: &mut u64);
    fn cuCtxRecordEvent(context: Handle, event: Handle);
    fn cuCtxEnablePeerAccess(peer: Handle, flags: c_uint);
    #[safe] fn cuCtxGetStreamPriorityRange(least: &mut c_int, greatest: &mut c_int);
    fn cuPointerSetAttribute(value: &c_uint, name: c_uint, of: DevicePointer);
    fn cuPointerGetAttributes(count: c_uint, names: *const c_uint, values: *const *mut c_void, of: DevicePointer);
    fn cuMemGetHandleForAddressRange(descriptor: &mut c_int, of: DevicePointer, len: usize, kind: c_uint, flags: u64);
    #[safe] fn cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint);
    #[safe] fn cuMemGetAddressRange_v2(base: &mut DevicePointer, len: &mut usize, of: DevicePointer);
    #[safe] fn cuMemAlloc_v2(address: &mut DevicePointer, len: usize);
    fn cuMemFree_v2(address: DevicePointer);
    fn cuMemHostRegister_v2(address: usize, len: usize, flags: c_uint);
    fn cuMemHostUnregister(address: usize);
    #[safe] fn cuMemHostGetDevicePointer_v2(device: &mut DevicePointer, host: usize, flags: c_uint);
    fn cuMemcpyAsync(target: DevicePointer, source: DevicePointer, len: usize, stream: Handle);
    fn cuMemcpy2DAsync_v2(copy: &Copy2d, stream: Handle);
    #[safe] fn cuStreamCreateWithPriority(stream: &mut Handle, flags: c_uint, priority: c_int);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamQuery(stream: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamGetId(stream: Handle, id: &mut u64);
    fn cuStreamGetCtx(stream: Handle, context: &mut Handle);
    fn cuStreamWriteValue64_v2(stream: Handle, address: DevicePointer, value: u64, flags: c_uint);
    fn cuStreamWaitValue64_v2(stream: Handle, address: DevicePointer, value: u64, flags: c_uint);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    fn cuStreamBeginCapture_v2(stream: Handle, mode: c_uint);
    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    fn cuStreamGetCaptureInfo_v2(
        stream: Handle, status: &mut c_uint, id: &mut u64, graph: &mut Handle, nodes: Option<&mut *const Handle>,
        node_count: Option<&mut usize>
    );
    fn cuGraphDestroy(graph: Handle);
    fn cuGraphAddEventRecordNode(node: &mut Handle, graph: Handle, after: *const Handle, count: usize, event: Handle);
    fn cuGraphAddDependencies(graph: Handle, from: &Handle, to: &Handle, count: usize);
    fn cuGraphRemoveDependencies(graph: Handle, from: &Handle, to: &Handle, count: usize);
    fn cuUserObjectCreate(
        object: &mut Handle, value: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), count: c_uint, flags: c_uint
    );
    fn cuUserObjectRelease(object: Handle, count: c_uint);
    fn cuGraphRetainUserObject(graph: Handle, object: Handle, count: c_uint, flags: c_uint);
    fn cuModuleLoadData(module: &mut Handle, image: *const u8);
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    fn cuLaunchKernel(
        function: Handle, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared_len: c_uint, stream: Handle, arguments: *const *const c_void, extra: usize
    );
    #[safe] fn cuEventCreate(event: &mut Handle, flags: c_uint);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuEventQuery(event: Handle);
    fn cuEventDestroy_v2(event: Handle);
    #[safe] fn cuIpcGetMemHandle(handle: &mut IpcHandle, base: DevicePointer);
    fn cuIpcOpenMemHandle_v2(address: &mut DevicePointer, handle: IpcHandleByValue, flags: c_uint);
    fn cuIpcCloseMemHandle(address: DevicePointer);
    fn cuMemRetainAllocationHandle(handle: &mut u64, address: DevicePointer);
    fn cuMemRelease(handle: u64);
    fn cuMemExportToShareableHandle(descriptor: &mut c_int, handle: u64, kind: c_uint, flags: u64);
    fn cuMemImportFromShareableHandle(handle: &mut u64, descriptor: usize, kind: c_uint);
    fn cuMemAddressReserve(address: &mut DevicePointer, len: usize, alignment: usize, hint: DevicePointer, flags: u64);
    fn cuMemAddressFree(address: DevicePointer, len: usize);
    fn cuMemMap(address: DevicePointer, len: usize, offset: usize, handle: u64, flags: u64);
    fn cuMemUnmap(address: DevicePointer, len: usize);
    #[safe] fn cuMemGetAccess(flags: &mut u64, location: &[c_int; 2], address: DevicePointer);
    fn cuMemSetAccess(address: DevicePointer, len: usize, access: &AccessDescription, count: usize);
}

static TABLE: OnceLock<Table> = OnceLock::new();

#[inline]
fn table() -> CudaResult<&'static Table> {
    TABLE.get().map_or_else(load, Ok)
}

/// Loads the driver. A failure stands only until the process loads another library, since that may be the driver, by a
/// path of the program's own or at a better moment. Its device memory must not then be taken for host memory.
#[cold]
fn load() -> CudaResult<&'static Table> {
    static CAUSE: OnceLock<String> = OnceLock::new();
    static LOADS_AT_FAILURE: AtomicU64 = AtomicU64::new(0);
    let loads = libraries_ever_loaded();
    if let Some(cause) = CAUSE.get().filter(|_| LOADS_AT_FAILURE.load(Ordering::Relaxed) == loads) {
        return Err(CudaError::NoDriver(cause));
    }
    // SAFETY: loading the driver runs only its own constructors. It is never unloaded.
    match unsafe { Library::new("libcuda.so.1") } {
        Ok(library) => Ok(TABLE.get_or_init(|| Table::find(&std::mem::ManuallyDrop::new(library)))),
        Err(error) => {
            LOADS_AT_FAILURE.store(loads, Ordering::Relaxed);
            let cause = CAUSE.get_or_init(|| std::error::Error::source(&error).unwrap_or(&error).to_string());
            Err(CudaError::NoDriver(cause))
        }
    }
}

/// The dynamic loader's count, which takes no system call to read.
fn libraries_ever_loaded() -> u64 {
    unsafe extern "C" fn read_first(library: *mut libc::dl_phdr_info, _: usize, count: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the pointer to `count` that it was given.
        unsafe { *count.cast() = (*library).dlpi_adds };
        1
    }
    let mut count = 0u64;
    // SAFETY: the callback writes only `count`.
    unsafe { libc::dl_iterate_phdr(Some(read_first), (&raw mut count).cast()) };
    count
}

/// Whether the application has loaded the driver.
pub(super) fn is_in_process() -> bool {
    use libloading::os::unix::{Library, RTLD_LAZY};
    // SAFETY: it loads nothing.
    unsafe { Library::open(Some("libcuda.so.1"), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

/// Runs a call that has one output, and returns that.
pub(super) fn output<T: Default>(call: impl FnOnce(&mut T) -> CudaResult<()>) -> CudaResult<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// For the query of a stream or an event: whether its work has finished.
pub(super) fn finished(query: CudaResult<()>) -> CudaResult<bool> {
    match query {
        Err(CudaError::Call(_, NOT_READY)) => Ok(false),
        other => other.map(|()| true),
    }
}

impl CudaError {
    pub fn is_out_of_memory(self) -> bool {
        matches!(self, Self::Call(_, OUT_OF_MEMORY))
    }

    /// Whether the call was refused because a stream is being captured.
    pub fn is_from_capture(self) -> bool {
        matches!(self, Self::Call(_, STREAM_CAPTURE_UNSUPPORTED | STREAM_CAPTURE_IMPLICIT))
    }
}

/// A status code's name and number, and the remedy if it has one.
fn describe(code: c_int) -> String {
    let mut name = std::ptr::null();
    // SAFETY: on success the driver points `name` at a static C string.
    let name = unsafe { cuGetErrorName(code, &mut name).map(|()| CStr::from_ptr(name)) };
    let status = format!("{} ({code})", name.unwrap_or(c"an unknown error").to_string_lossy());
    match (code, os::memory_remedies()) {
        // The driver reserves a great deal of address space, and calls a failure to do so a lack of memory.
        (OUT_OF_MEMORY, Some(remedies)) => format!("{status}; if the GPU has memory left, {remedies}"),
        // The driver does not say which system call failed, or why.
        (OPERATING_SYSTEM, _) => format!("{status}; if descriptors ran out, raise the limit with \"ulimit -n\""),
        _ => status,
    }
}

impl From<CudaError> for Error {
    fn from(error: CudaError) -> Self {
        Self::new(ErrorKind::Cuda, error)
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys;

    use super::*;

    #[test]
    fn layouts_agree_with_cudarc() {
        assert_eq!(size_of::<Copy2d>(), size_of::<sys::CUDA_MEMCPY2D>());
        assert_eq!(offset_of!(Copy2d, source.memory_type), offset_of!(sys::CUDA_MEMCPY2D, srcMemoryType));
        assert_eq!(offset_of!(Copy2d, source.host), offset_of!(sys::CUDA_MEMCPY2D, srcHost));
        assert_eq!(offset_of!(Copy2d, target.device), offset_of!(sys::CUDA_MEMCPY2D, dstDevice));
        assert_eq!(offset_of!(Copy2d, target.pitch), offset_of!(sys::CUDA_MEMCPY2D, dstPitch));
        assert_eq!(offset_of!(Copy2d, height), offset_of!(sys::CUDA_MEMCPY2D, Height));
        assert_eq!(size_of::<AccessDescription>(), size_of::<sys::CUmemAccessDesc>());
        assert_eq!(offset_of!(AccessDescription, flags), offset_of!(sys::CUmemAccessDesc, flags));
        assert_eq!(size_of::<IpcHandleByValue>(), size_of::<sys::CUipcMemHandle>());
        assert_eq!(NOT_READY, sys::CUresult::CUDA_ERROR_NOT_READY as c_int);
    }
}
