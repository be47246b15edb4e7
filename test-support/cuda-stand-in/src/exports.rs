//! Every driver function that the library exports, and what implements it.

use std::ffi::c_char;

use crate::abi::{AccessDescription, AllocationProperties, Copy2d, Handle, In, IpcHandle, Location, Out};
use crate::memory::{allocate, ipc, pin, pointer, vmm};
use crate::user_object::{self, Destructor};
use crate::{capture, context, control, copy, device, driver, error, event, graph, kernel, stream, value};

macro_rules! exports {
    ($($name:ident($($argument:ident: $type:ty),*) => $body:path;)*) => {
        pub const NAMES: &[&str] = &[$(stringify!($name)),*];

        #[allow(non_camel_case_types, clippy::enum_variant_names)]
        enum Index {
            $($name),*
        }

        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $type),*) -> u32 {
                control::dispatch(Index::$name as usize, || $body($($argument),*))
            }
        )*
    };
}

pub fn index_of(function: &In<c_char>) -> Option<usize> {
    let function = function.text().ok()?;
    NAMES.iter().position(|name| *name == function)
}

exports! {
    cuInit(flags: u32) => driver::init;
    cuDriverGetVersion(out: Out<i32>) => driver::version;
    cuGetErrorName(code: u32, out: Out<*const c_char>) => error::name;
    cuGetErrorString(code: u32, out: Out<*const c_char>) => error::text;

    cuDeviceGet(out: Out<i32>, ordinal: i32) => device::get;
    cuDeviceGetCount(out: Out<i32>) => device::count;
    cuDeviceGetName(out: Out<c_char>, capacity: i32, device: i32) => device::name;
    cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) => device::uuid;
    cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) => device::uuid;
    cuDeviceGetAttribute(out: Out<i32>, attribute: u32, device: i32) => device::attribute;
    cuDeviceGetPCIBusId(out: Out<c_char>, capacity: i32, device: i32) => device::pci_bus_id;
    cuDeviceTotalMem_v2(out: Out<usize>, device: i32) => device::total_memory;
    cuDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) => device::can_access_peer;

    cuDevicePrimaryCtxRetain(out: Out<Handle>, device: i32) => context::retain_primary;
    cuDevicePrimaryCtxRelease_v2(device: i32) => context::release_primary;
    cuDevicePrimaryCtxReset_v2(device: i32) => context::reset_primary;
    cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) => context::primary_state;
    cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: i32) => context::create;
    cuCtxCreate_v3(out: Out<Handle>, affinities: usize, count: i32, flags: u32, device: i32) => context::create_v3;
    cuCtxCreate_v4(out: Out<Handle>, parameters: usize, flags: u32, device: i32) => context::create_v4;
    cuCtxDestroy_v2(context: Handle) => context::destroy;
    cuCtxGetCurrent(out: Out<Handle>) => context::get_current;
    cuCtxSetCurrent(context: Handle) => context::set_current;
    cuCtxPushCurrent_v2(context: Handle) => context::push;
    cuCtxPopCurrent_v2(out: Out<Handle>) => context::pop;
    cuCtxGetDevice(out: Out<i32>) => context::device;
    cuCtxEnablePeerAccess(peer: Handle, flags: u32) => context::enable_peer_access;
    cuCtxGetFlags(out: Out<u32>) => context::flags;
    cuCtxSetFlags(flags: u32) => context::set_flags;
    cuCtxGetId(context: Handle, out: Out<u64>) => context::id;
    cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) => context::priority_range;
    cuCtxSynchronize() => context::synchronize;
    cuCtxRecordEvent(context: Handle, event: Handle) => event::record_context;

    cuPointerGetAttribute(out: Out<()>, attribute: u32, address: u64) => pointer::attribute;
    cuPointerGetAttributes(count: u32, attributes: In<u32>, outs: In<Out<()>>, address: u64) => pointer::attributes;
    cuPointerSetAttribute(value: In<u32>, attribute: u32, address: u64) => pointer::set_attribute;
    cuMemGetAddressRange_v2(base: Out<u64>, len: Out<usize>, address: u64) => pointer::address_range;
    cuMemHostGetDevicePointer_v2(out: Out<u64>, address: u64, flags: u32) => pointer::device_pointer;

    cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) => allocate::info;
    cuMemAlloc_v2(out: Out<u64>, len: usize) => allocate::device;
    cuMemAllocManaged(out: Out<u64>, len: usize, flags: u32) => allocate::managed;
    cuMemFree_v2(address: u64) => allocate::free;
    cuMemAllocAsync(out: Out<u64>, len: usize, stream: Handle) => allocate::pooled;
    cuMemFreeAsync(address: u64, stream: Handle) => allocate::free_async;
    cuMemAllocHost_v2(out: Out<u64>, len: usize) => allocate::pinned;
    cuMemHostAlloc(out: Out<u64>, len: usize, flags: u32) => allocate::pinned_with_flags;
    cuMemFreeHost(address: u64) => allocate::free_pinned;
    cuMemHostRegister_v2(address: u64, len: usize, flags: u32) => allocate::register;
    cuMemHostUnregister(address: u64) => allocate::unregister;

    cuIpcGetMemHandle(out: Out<IpcHandle>, address: u64) => ipc::export;
    cuIpcOpenMemHandle_v2(out: Out<u64>, handle: IpcHandle, flags: u32) => ipc::open;
    cuIpcCloseMemHandle(address: u64) => ipc::close;

    cuMemGetAllocationGranularity(out: Out<usize>, properties: In<AllocationProperties>, option: u32)
        => vmm::granularity;
    cuMemCreate(out: Out<Handle>, len: usize, properties: In<AllocationProperties>, flags: u64) => vmm::create;
    cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) => vmm::retain;
    cuMemRelease(handle: Handle) => vmm::release;
    cuMemExportToShareableHandle(out: Out<i32>, handle: Handle, handle_type: u32, flags: u64) => vmm::export;
    cuMemImportFromShareableHandle(out: Out<Handle>, descriptor: usize, handle_type: u32) => vmm::import;
    cuMemAddressReserve(out: Out<u64>, len: usize, alignment: usize, hint: u64, flags: u64) => vmm::reserve;
    cuMemAddressFree(address: u64, len: usize) => vmm::unreserve;
    cuMemMap(address: u64, len: usize, offset: usize, handle: Handle, flags: u64) => vmm::map;
    cuMemUnmap(address: u64, len: usize) => vmm::unmap;
    cuMemGetAccess(out: Out<u64>, location: In<Location>, address: u64) => vmm::get_access;
    cuMemSetAccess(address: u64, len: usize, grants: In<AccessDescription>, count: usize) => vmm::set_access;

    cuMemGetHandleForAddressRange(out: Out<i32>, address: u64, len: usize, kind: u32, flags: u64) => pin::export_dma_buf;
    cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) => pin::flush;
    // What the kernel's half of a driver offers to other drivers.
    standInPin(out: Out<Handle>, address: u64, len: usize) => pin::by_address;
    standInPinDmaBuf(out: Out<Handle>, address: Out<u64>, descriptor: i32, offset: u64, len: usize) => pin::by_dma_buf;
    standInReach(out: Out<u64>, pin: Handle, address: u64, len: usize) => pin::reach;
    standInUnpin(pin: Handle) => pin::unpin;

    cuMemcpy(target: u64, source: u64, len: usize) => copy::any;
    cuMemcpyAsync(target: u64, source: u64, len: usize, stream: Handle) => copy::any_async;
    cuMemcpyHtoD_v2(target: u64, source: u64, len: usize) => copy::to_device;
    cuMemcpyHtoDAsync_v2(target: u64, source: u64, len: usize, stream: Handle) => copy::to_device_async;
    cuMemcpyDtoH_v2(target: u64, source: u64, len: usize) => copy::to_host;
    cuMemcpyDtoHAsync_v2(target: u64, source: u64, len: usize, stream: Handle) => copy::to_host_async;
    cuMemcpyDtoD_v2(target: u64, source: u64, len: usize) => copy::on_device;
    cuMemcpyDtoDAsync_v2(target: u64, source: u64, len: usize, stream: Handle) => copy::on_device_async;
    cuMemcpyPeerAsync(target: u64, to: Handle, source: u64, from: Handle, len: usize, stream: Handle)
        => copy::peer_async;
    cuMemcpy2DAsync_v2(rows: In<Copy2d>, stream: Handle) => copy::rows_async;
    cuMemsetD8_v2(address: u64, byte: u8, len: usize) => copy::fill;
    cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: Handle) => copy::fill_async;

    cuStreamCreate(out: Out<Handle>, flags: u32) => stream::create;
    cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) => stream::create_with_priority;
    cuStreamDestroy_v2(stream: Handle) => stream::destroy;
    cuStreamQuery(stream: Handle) => stream::query;
    cuStreamSynchronize(stream: Handle) => stream::synchronize;
    cuStreamGetId(stream: Handle, out: Out<u64>) => stream::id;
    cuStreamGetCtx(stream: Handle, out: Out<Handle>) => stream::context;
    cuStreamWriteValue64_v2(stream: Handle, address: u64, value: u64, flags: u32) => value::write;
    cuStreamWaitValue64_v2(stream: Handle, address: u64, value: u64, flags: u32) => value::wait;
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) => event::make_stream_wait;

    cuStreamBeginCapture_v2(stream: Handle, mode: u32) => capture::begin;
    cuStreamEndCapture(stream: Handle, out: Out<Handle>) => capture::end;
    cuStreamIsCapturing(stream: Handle, out: Out<u32>) => capture::status;
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, dependencies: Out<usize>, count: Out<usize>
    ) => capture::info;
    cuThreadExchangeStreamCaptureMode(mode: Out<u32>) => capture::exchange_mode;

    cuGraphDestroy(graph: Handle) => graph::destroy;
    cuGraphAddEventRecordNode(out: Out<Handle>, graph: Handle, dependencies: In<Handle>, count: usize, event: Handle)
        => graph::add_record;
    cuGraphAddDependencies(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) => graph::add_edges;
    cuGraphRemoveDependencies(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) => graph::remove_edges;
    cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) => graph::instantiate;
    cuGraphExecDestroy(executable: Handle) => graph::destroy_executable;
    cuGraphUpload(executable: Handle, stream: Handle) => graph::upload;
    cuGraphLaunch(executable: Handle, stream: Handle) => graph::launch;

    cuUserObjectCreate(out: Out<Handle>, argument: usize, destructor: Option<Destructor>, count: u32, flags: u32)
        => user_object::create;
    cuUserObjectRelease(object: Handle, count: u32) => user_object::release;
    cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32) => user_object::give_to_graph;

    cuEventCreate(out: Out<Handle>, flags: u32) => event::create;
    cuEventDestroy_v2(event: Handle) => event::destroy;
    cuEventRecord(event: Handle, stream: Handle) => event::record;
    cuEventQuery(event: Handle) => event::query;
    cuEventSynchronize(event: Handle) => event::synchronize;
    cuEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) => event::elapsed_ms;
    cuEventElapsedTime_v2(out: Out<f32>, start: Handle, end: Handle) => event::elapsed_ms;

    cuModuleLoadData(out: Out<Handle>, ptx: In<c_char>) => kernel::load;
    cuModuleUnload(module: Handle) => kernel::unload;
    cuModuleGetFunction(out: Out<Handle>, module: Handle, name: In<c_char>) => kernel::function;
    cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, parameters: In<In<u64>>, extra: usize
    ) => kernel::launch;
}
