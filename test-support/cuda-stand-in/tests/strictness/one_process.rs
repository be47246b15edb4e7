use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cudarc::driver::CudaContext;
use gpu_kit::sys::{self, CUpointer_attribute::*, CUresult::*};
use gpu_kit::{Buffer, DriverError, Gpu, Kind, StandIn};

use crate::rig::{MIB, dies, passes};

const SLOW: Duration = Duration::from_millis(500);

fn attribute(mut attribute: sys::CUpointer_attribute, address: u64) -> u64 {
    let mut value = 0u64;
    unsafe { sys::cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut value).cast(), address) }.result().unwrap();
    value
}

#[test]
fn every_kind_of_memory_copies_to_every_other() {
    passes(&[], || {
        let (gpu, len) = (Gpu::new(0).unwrap(), 5 * MIB + 3);
        let stream = gpu.stream();
        let buffers = || Kind::ALL.map(|kind| gpu.alloc(kind, len + 9).unwrap());
        let (sources, targets) = (buffers(), buffers());
        for (seed, (source, target)) in (0..).zip(sources.iter().flat_map(|s| targets.iter().map(move |t| (s, t)))) {
            source.fill(seed, 1..1 + len);
            let copy = || unsafe { sys::cuMemcpyAsync(target.address() + 9, source.address() + 1, len, stream.raw()) };
            assert_eq!(gpu.with_current(copy), CUDA_SUCCESS);
            stream.synchronize();
            assert_eq!(target.verify(seed, 9..), Ok(()), "{} to {}", source.kind(), target.kind());
            target.write(len, &[!target.read(len..=len)[0]]);
            assert_eq!(target.verify(seed, 9..).unwrap_err().offset, len);
        }
        assert_eq!(gpu_kit::current_context(), None);
    });
}

#[test]
fn a_copy_of_a_huge_allocation_carries_its_untouched_parts_too() {
    passes(&[], || {
        let (gpu, len) = (Gpu::new(0).unwrap(), 256 * MIB);
        let [source, target] = [(); 2].map(|()| gpu.alloc(Kind::Device, len + 1).unwrap());
        let (written, overwritten) = (MIB + 4095..2 * MIB + 1, 9 * MIB - 1..10 * MIB);
        source.fill(1, written.clone());
        target.fill(2, overwritten.clone());
        let copy = || unsafe { sys::cuMemcpy(target.address() + 1, source.address(), len) };
        assert_eq!(gpu.with_current(copy), CUDA_SUCCESS);
        assert_eq!(target.verify(1, written.start + 1..=written.end), Ok(()));
        assert_eq!(target.verify_byte(0, overwritten), Ok(()));
    });
}

#[test]
fn cudarc_runs_on_it() {
    passes(&[], || {
        let context = CudaContext::new(0).unwrap();
        for stream in [context.default_stream(), context.new_stream().unwrap(), context.per_thread_stream()] {
            let source = stream.clone_htod(&vec![1u32, 2, 3]).unwrap();
            let mut target = stream.alloc_zeros::<u32>(4).unwrap();
            stream.memcpy_dtod(&source, &mut target).unwrap();
            assert_eq!(stream.clone_dtoh(&target).unwrap(), [1, 2, 3, 0]);

            let mut pinned = unsafe { context.alloc_pinned::<u32>(4) }.unwrap();
            stream.memcpy_dtoh(&target, &mut pinned).unwrap();
            let mut managed = unsafe { context.alloc_unified::<u32>(4, true) }.unwrap();
            stream.memcpy_dtod(&target, &mut managed).unwrap();
            stream.synchronize().unwrap();
            assert_eq!(pinned.as_slice().unwrap(), [1, 2, 3, 0]);
            assert_eq!(managed.as_slice().unwrap(), [1, 2, 3, 0]);
        }
        context.synchronize().unwrap();
        context.check_err().unwrap();
    });
}

#[test]
fn the_cpu_cannot_touch_device_memory() {
    dies(libc::SIGSEGV, "", || {
        let buffer = Gpu::new(0).unwrap().alloc(Kind::Device, 8).unwrap();
        unsafe { buffer.ptr().read_volatile() };
    });
}

#[test]
fn unmapping_host_memory_under_a_copy_aborts() {
    dies(libc::SIGABRT, "was unmapped", || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, target) = (gpu.stream(), gpu.alloc(Kind::Device, 64 * MIB).unwrap());
        let source = Buffer::pageable(target.len());
        stream.delay(SLOW);
        gpu.with_current(|| unsafe {
            sys::cuMemcpyAsync(target.address(), source.address(), source.len(), stream.raw())
        });
        drop(source);
        stream.synchronize();
    });
}

#[test]
fn work_is_ordered_only_within_a_stream_and_freeing_waits_for_it() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let [first, second] = [(); 2].map(|()| gpu.alloc(Kind::Device, 2).unwrap());
        let stream = gpu.stream();
        first.fill_byte(1, ..);
        stream.fill_after(SLOW, &first, .., 7);
        stream.copy_after(Duration::ZERO, &first, &second);
        assert_eq!((first.read_now(..), stream.is_idle()), (vec![1, 1], false));

        gpu.with_current(|| unsafe { sys::cuMemFree_v2(cudarc::driver::result::malloc_sync(1).unwrap()) });
        assert_eq!(second.read_now(..), [7, 7]);
    });
}

#[test]
fn addresses_recur_with_new_buffer_ids() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let identity = |address| (address, attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address));
        for kind in [Kind::Device, Kind::Pool] {
            let [old, new] = [(); 2].map(|()| identity(gpu.alloc(kind, MIB).unwrap().address()));
            assert!(old.0 == new.0 && old.1 != new.1, "{kind}: {old:?}, {new:?}");
        }
        let vmm = gpu.alloc(Kind::Vmm { chunks: 2, exportable: false }, 4 * MIB).unwrap();
        let chunks = || [0, 2 * MIB as u64].map(|offset| identity(vmm.address() + offset));
        let before = chunks();
        vmm.replace_chunk(1);
        assert!(before[0] == chunks()[0] && before[1] != chunks()[1]);
    });
}

#[test]
fn bad_calls_are_refused() {
    passes(&[("GPUS", "0,1"), ("MEMORY_MIB", "8")], || {
        let [gpu, other] = [0, 1].map(|ordinal| Gpu::new(ordinal).unwrap());
        let [a, b] = [(); 2].map(|()| gpu.alloc(Kind::Device, 512).unwrap());
        let stream = gpu.stream();
        let copy = |len| unsafe { sys::cuMemcpyAsync(a.address(), b.address(), len, stream.raw()) };
        assert_eq!(copy(512), CUDA_ERROR_INVALID_CONTEXT);
        assert_eq!(other.with_current(|| copy(512)), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(gpu.with_current(|| [copy(512), copy(513)]), [CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]);
        assert_eq!(gpu.alloc(Kind::Device, 8 * MIB).unwrap_err(), DriverError(CUDA_ERROR_OUT_OF_MEMORY));
        assert!(other.alloc(Kind::Device, 8 * MIB).is_ok());
    });
}

#[test]
fn two_row_copies_follow_their_pitches() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let target = gpu.alloc(Kind::Device, 5).unwrap();
        target.fill_byte(b'.', ..);
        let copy = |pitch| sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: b"abcd".as_ptr().cast(),
            srcDevice: 0,
            srcArray: null_mut(),
            srcPitch: 2,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: target.address(),
            dstArray: null_mut(),
            dstPitch: pitch,
            WidthInBytes: 2,
            Height: 2,
        };
        let results =
            [1, 3, 4].map(|pitch| gpu.with_current(|| unsafe { sys::cuMemcpy2DAsync_v2(&copy(pitch), null_mut()) }));
        assert_eq!(results, [CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]);
        assert_eq!(target.read(..), b"ab.cd");
    });
}

#[test]
fn a_stream_writes_values_only_to_registered_host_memory() {
    passes(&[], || {
        let (gpu, stand_in, flag) = (Gpu::new(0).unwrap(), StandIn::get().unwrap(), AtomicU64::new(0));
        gpu.with_current(|| unsafe {
            let write = || sys::cuStreamWriteValue64_v2(null_mut(), flag.as_ptr() as u64, 9, 0);
            let register = || sys::cuMemHostRegister_v2(flag.as_ptr().cast(), 8, 0);
            assert_eq!(write(), CUDA_ERROR_INVALID_VALUE);
            assert_eq!([register(), register()], [CUDA_SUCCESS, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED]);
            assert_eq!((write(), stand_in.registrations()), (CUDA_SUCCESS, 1));
            assert_eq!(sys::cuMemHostUnregister(flag.as_ptr().cast()), CUDA_SUCCESS);
        });
        assert_eq!((flag.load(Ordering::Acquire), stand_in.registrations()), (9, 0));
    });
}

#[test]
fn a_reset_ends_what_the_context_owned() {
    passes(&[], || {
        assert!(!gpu_kit::primary_context_active(0));
        let (gpu, stand_in) = (Gpu::new(0).unwrap(), StandIn::get().unwrap());
        let id = |gpu: &Gpu| {
            let mut id = 0;
            unsafe { sys::cuCtxGetId(gpu.context(), &mut id) }.result().map(|()| id)
        };
        let (old_id, free) = (id(&gpu).unwrap(), gpu.free_memory());
        std::mem::forget((gpu.stream(), gpu.alloc(Kind::Device, MIB)));
        assert_eq!(stand_in.streams(), 1);
        unsafe { gpu.reset() };
        assert!(!gpu_kit::primary_context_active(0));

        let gpu = Gpu::new(0).unwrap();
        assert_ne!(id(&gpu).unwrap(), old_id);
        assert_eq!((stand_in.streams(), gpu.free_memory()), (0, free));
    });
}

#[test]
fn faults_hit_the_chosen_calls() {
    passes(&[], || {
        let (gpu, stand_in) = (Gpu::new(0).unwrap(), StandIn::get().unwrap());
        let outcomes = || [(); 3].map(|()| gpu.alloc(Kind::Device, 1).is_ok());
        stand_in.fail_nth("cuMemAlloc_v2", 2, CUDA_ERROR_UNKNOWN);
        assert_eq!(outcomes(), [true, false, true]);
        stand_in.fail_always("cuMemAlloc_v2", CUDA_ERROR_UNKNOWN);
        assert_eq!(outcomes(), [false; 3]);
        stand_in.stop_failing("cuMemAlloc_v2");
        assert_eq!((outcomes(), stand_in.calls("cuMemAlloc_v2")), ([true; 3], 9));
    });
}

#[test]
fn a_process_may_see_no_gpu() {
    passes(&[("GPUS", "none")], || {
        assert!(StandIn::get().is_some());
        assert_eq!(gpu_kit::device_count(), 0);
    });
}

#[test]
fn copies_between_gpus_can_be_dropped() {
    passes(&[("GPUS", "3,1"), ("PEER_COPIES", "drop")], || {
        let gpus = [0, 1].map(|ordinal| Gpu::new(ordinal).unwrap());
        assert_ne!(gpus[0].uuid(), gpus[1].uuid());
        let [source, near, far] = [0, 0, 1].map(|ordinal| gpus[ordinal].alloc(Kind::Device, 64).unwrap());
        source.fill(1, ..);
        for target in [&near, &far] {
            let copy = || unsafe { sys::cuMemcpy(target.address(), source.address(), 64) };
            assert_eq!(gpus[0].with_current(copy), CUDA_SUCCESS);
        }
        assert!(near.verify(1, ..).is_ok() && far.verify(1, ..).is_err());
    });
}

#[test]
fn plain_memory_that_is_freed_on_a_stream_stays_until_that_is_synchronised() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, other, all) = (gpu.stream(), gpu.stream(), gpu.free_memory());
        let free = |address| gpu.with_current(|| unsafe { sys::cuMemFreeAsync(address, stream.raw()) });
        let waits: [&dyn Fn(); 2] = [&|| stream.synchronize(), &|| gpu.synchronize()];
        for wait in waits {
            let address = gpu.with_current(|| unsafe { cudarc::driver::result::malloc_sync(2 * MIB) }).unwrap();
            let state = || (attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address), gpu.free_memory());
            let allocated = state();
            gpu_kit::Graph::capture(&stream, || assert_eq!(free(address), CUDA_ERROR_INVALID_VALUE)).unwrap();
            assert_eq!([free(address), free(address)], [CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]);
            stream.wait_by_event();
            other.synchronize();
            assert!(stream.is_idle() && state() == allocated);
            wait();
            assert_eq!(state(), (0, all));
        }
    });
}
