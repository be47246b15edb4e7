use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use cudarc::driver::result;
use gpu_kit::sys::{self, CUresult::*};
use gpu_kit::{DriverError, Gpu, Kind, StandIn, pattern};

use crate::rig::{MIB, Settings, again, passes, role};

const LEN: usize = 4 * MIB;

fn export(address: u64) -> Result<sys::CUipcMemHandle, DriverError> {
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    unsafe { sys::cuIpcGetMemHandle(&mut handle, address) }.result().map(|()| handle)
}

fn open(handle: sys::CUipcMemHandle) -> Result<u64, DriverError> {
    let mut address = 0;
    unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, 1) }.result().map(|()| address)
}

fn close(address: u64) {
    assert_eq!(unsafe { sys::cuIpcCloseMemHandle(address) }, CUDA_SUCCESS);
}

fn holds(seed: u8, address: u64) -> bool {
    let mut bytes = vec![0u8; LEN];
    unsafe { result::memcpy_dtoh_sync(&mut bytes, address) }.unwrap();
    bytes == pattern::bytes(seed.into(), LEN)
}

/// A process on GPU 0 that, for each seed it is sent, frees its buffer, fills a new one and answers with the handle.
struct Exporter(Child, UnixStream);

impl Exporter {
    fn start() -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        Self(
            again("exporter", &[("GPUS", "0")]).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap(),
            ours,
        )
    }

    fn serve() {
        let mut socket = UnixStream::from(rustix::io::dup(std::io::stdin()).unwrap());
        let gpu = Gpu::new(0).unwrap();
        let (mut buffer, mut seed) = (None, [0]);
        while socket.read_exact(&mut seed).is_ok() {
            drop(buffer.take());
            let buffer = buffer.insert(gpu.alloc(Kind::Device, LEN).unwrap());
            buffer.fill(seed[0].into(), ..);
            let handle = gpu.with_current(|| export(buffer.address())).unwrap();
            socket.write_all(&handle.reserved.map(|byte| byte.to_ne_bytes()[0])).unwrap();
        }
    }

    fn replace_buffer(&mut self, seed: u8) -> sys::CUipcMemHandle {
        let mut bytes = [0; 64];
        self.1.write_all(&[seed]).and_then(|()| self.1.read_exact(&mut bytes)).unwrap();
        sys::CUipcMemHandle { reserved: bytes.map(|byte| byte as _) }
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn with_exporter(settings: Settings, body: impl FnOnce(&Gpu, Exporter)) {
    if role().as_deref() == Some("exporter") {
        return Exporter::serve();
    }
    passes(settings, || {
        let gpu = Gpu::new(0).unwrap();
        gpu.with_current(|| body(&gpu, Exporter::start()));
    });
}

#[test]
fn a_mapping_keeps_freed_memory_and_blocks_its_successor() {
    with_exporter(&[], |gpu, mut exporter| {
        let (stand_in, total) = (StandIn::get().unwrap(), gpu.free_memory());
        let old = exporter.replace_buffer(1);
        let stale = open(old).unwrap();
        assert_eq!((open(old), stand_in.ipc_imports(), total - gpu.free_memory()), (Ok(stale), 2, LEN));

        let new = exporter.replace_buffer(2);
        close(stale);
        assert!(holds(1, stale));
        assert_eq!((open(new), total - gpu.free_memory()), (Err(DriverError(CUDA_ERROR_ALREADY_MAPPED)), 2 * LEN));
        close(stale);
        assert_eq!((open(old), total - gpu.free_memory()), (Err(DriverError(CUDA_ERROR_INVALID_VALUE)), LEN));

        let fresh = open(new).unwrap();
        drop(exporter);
        assert!(holds(2, fresh));
        close(fresh);
        assert_eq!((stand_in.ipc_imports(), gpu.free_memory()), (0, total));
    });
}

#[test]
fn a_hidden_gpu_can_be_opened() {
    with_exporter(&[("GPUS", "1")], |_, mut exporter| assert!(holds(1, open(exporter.replace_buffer(1)).unwrap())));
}

#[test]
fn an_isolated_gpu_cannot_be_opened() {
    with_exporter(&[("GPUS", "1"), ("HIDDEN_GPUS", "isolated")], |_, mut exporter| {
        assert_eq!(open(exporter.replace_buffer(1)), Err(DriverError(CUDA_ERROR_INVALID_DEVICE)));
    });
}

#[test]
fn another_gpu_cannot_be_opened_without_peer_access() {
    with_exporter(&[("GPUS", "1,0"), ("PEER_ACCESS", "off")], |_, mut exporter| {
        assert_eq!(open(exporter.replace_buffer(1)), Err(DriverError(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)));
    });
}

#[test]
fn only_plain_device_memory_exports_and_not_to_its_own_process() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        for kind in Kind::ALL {
            let buffer = gpu.alloc(kind, LEN).unwrap();
            let expected = if kind == Kind::Device { CUDA_ERROR_INVALID_CONTEXT } else { CUDA_ERROR_INVALID_VALUE };
            assert_eq!(gpu.with_current(|| export(buffer.address()).and_then(open)), Err(DriverError(expected)));
        }
    });
}

#[test]
fn a_vmm_chunk_travels_as_a_descriptor() {
    passes(&[], || unsafe {
        let (gpu, stand_in) = (Gpu::new(0).unwrap(), StandIn::get().unwrap());
        let by_descriptor = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let export_and_free = |exportable| {
            let buffer = gpu.alloc(Kind::Vmm { chunks: 1, exportable }, LEN).unwrap();
            buffer.fill(5, ..);
            let (mut handle, mut descriptor) = (0, -1i32);
            sys::cuMemRetainAllocationHandle(&mut handle, buffer.ptr().add(9).cast()).result()?;
            let exported = sys::cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, by_descriptor, 0);
            sys::cuMemRelease(handle).result().and(exported.result()).map(|()| descriptor)
        };
        assert_eq!(export_and_free(false), Err(DriverError(CUDA_ERROR_INVALID_VALUE)));

        let (descriptor, mut handle, mut address) = (export_and_free(true).unwrap(), 0, 0);
        sys::cuMemImportFromShareableHandle(&mut handle, descriptor as _, by_descriptor).result().unwrap();
        sys::cuMemAddressReserve(&mut address, LEN, 0, 0, 0).result().unwrap();
        sys::cuMemMap(address, LEN, 0, handle, 0).result().unwrap();
        sys::cuMemRelease(handle).result().unwrap();
        assert!(gpu.with_current(|| result::memcpy_dtoh_sync(&mut [0u8], address)).is_err(), "no access yet");
        let access = sys::CUmemAccessDesc {
            location: sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 },
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        sys::cuMemSetAccess(address, LEN, &access, 1).result().unwrap();
        assert!(gpu.with_current(|| holds(5, address)));
        assert_eq!(stand_in.vmm_imports(), 1);
        sys::cuMemUnmap(address, LEN).result().unwrap();
        assert_eq!(stand_in.vmm_imports(), 0);
    });
}
