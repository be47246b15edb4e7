use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::mpsc::{self, Sender};
use std::thread;

use cudarc::driver::{CudaContext, result};
use gpu_kit::sys::{self, CUresult::*, CUstreamCaptureMode::*};
use gpu_kit::{DriverError, Gpu, Graph, Kind, Series};

use crate::rig::passes;
use crate::waiting::{Flag, MOMENT};

#[test]
fn each_replay_moves_a_series_on() {
    passes(&[], || {
        let (gpu, len) = (Gpu::new(0).unwrap(), 101);
        let [source, target] = [(); 2].map(|()| gpu.alloc(Kind::Device, len).unwrap());
        let (stream, written, checked) = (gpu.stream(), Series::new(&gpu, 5), Series::new(&gpu, 5));
        let graph = Graph::capture(&stream, || unsafe {
            written.fill(&stream, source.address(), len);
            gpu.with_current(|| sys::cuMemcpyAsync(target.address(), source.address(), len, stream.raw()));
            checked.check(&stream, target.address(), len);
        });
        assert_eq!(written.position(), Ok(5));
        graph.unwrap().launch(&stream, 3);
        assert_eq!((checked.position(), target.verify(7, ..)), (Ok(8), Ok(())));
        unsafe { checked.check(&stream, target.address(), len) };
        assert_eq!(checked.position(), Err(8));
    });
}

#[test]
fn an_event_node_is_not_ready_from_the_launch_until_its_dependencies_have_run() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, ahead, behind) = (gpu.stream(), Flag::new(&gpu), Flag::new(&gpu));
        let event = gpu.with_current(|| result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)).unwrap();
        let graph = Graph::capture(&stream, || {
            ahead.hold(&stream, 1);
            gpu.with_current(|| unsafe {
                let symbol = sys::culib().get::<CaptureInfo>(b"cuStreamGetCaptureInfo_v2").unwrap();
                let (mut graph, mut nodes, mut count) = (null_mut(), std::ptr::null(), 0);
                symbol(stream.raw(), &mut 0, &mut 0, &mut graph, &mut nodes, &mut count).result().unwrap();
                sys::cuGraphAddEventRecordNode(&mut null_mut(), graph, nodes, count, event).result().unwrap();
            });
            behind.hold(&stream, 1);
        });
        let query = || unsafe { sys::cuEventQuery(event) };
        assert_eq!(query(), CUDA_SUCCESS);
        graph.unwrap().launch(&stream, 1);
        let after_the_launch = query();
        ahead.set(1);
        gpu.with_current(|| unsafe { result::event::synchronize(event) }).unwrap();
        let is_idle = stream.is_idle();
        // First, since a failure would wait for ever to drop a stream that is held.
        behind.set(1);
        assert_eq!((after_the_launch, is_idle), (CUDA_ERROR_NOT_READY, false));
    });
}

/// cudarc has this version of the call only when it is built for CUDA 12.
type CaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    &mut u32,
    &mut u64,
    &mut sys::CUgraph,
    &mut *const sys::CUgraphNode,
    &mut usize,
) -> sys::CUresult;

#[test]
fn cudarc_captures_and_replays() {
    passes(&[], || {
        let context = CudaContext::new(0).unwrap();
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        let mut data = stream.clone_htod(&[1u32; 4]).unwrap();
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        stream.memset_zeros(&mut data).unwrap();
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
        graph.upload().unwrap();
        assert_eq!(stream.clone_dtoh(&data).unwrap(), [1; 4]);
        graph.launch().unwrap();
        assert_eq!(stream.clone_dtoh(&data).unwrap(), [0; 4]);
    });
}

#[test]
fn a_query_breaks_the_captures_whose_mode_forbids_it() {
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (capturing, other) = (gpu.stream(), gpu.stream());
        let (global, local, relaxed) =
            (CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_RELAXED);
        for case @ (capture_mode, mut thread_mode, same_thread, queried, allowed) in [
            (relaxed, relaxed, true, &capturing, false),
            (relaxed, global, true, &other, true),
            (local, global, true, &other, false),
            (local, global, false, &other, true),
            (global, global, false, &other, false),
            (global, local, false, &other, true),
            (global, relaxed, true, &other, true),
        ] {
            let mut query = || unsafe {
                sys::cuThreadExchangeStreamCaptureMode(&mut thread_mode).result().unwrap();
                let outcome = gpu.with_current(|| sys::cuStreamQuery(queried.raw()));
                sys::cuThreadExchangeStreamCaptureMode(&mut thread_mode).result().unwrap();
                outcome
            };
            let outcomes = gpu.with_current(|| unsafe {
                result::stream::begin_capture(capturing.raw(), capture_mode).unwrap();
                let query = if same_thread { query() } else { thread::scope(|it| it.spawn(query).join().unwrap()) };
                (query, result::stream::end_capture(capturing.raw()).err())
            });
            let refused =
                (CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, Some(DriverError(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)));
            assert_eq!(outcomes, if allowed { (CUDA_SUCCESS, None) } else { refused }, "{case:?}");
        }
    });
}

#[test]
fn a_user_object_outlives_its_launches_and_its_destructor_cannot_call_the_driver() {
    unsafe extern "C" fn report(sender: *mut c_void) {
        let sender = unsafe { Box::from_raw(sender.cast::<Sender<sys::CUresult>>()) };
        sender.send(unsafe { sys::cuDeviceGetCount(&mut 0) }).unwrap();
    }
    passes(&[], || {
        let gpu = Gpu::new(0).unwrap();
        let (stream, flag, (sender, destroyed)) = (gpu.stream(), Flag::new(&gpu), mpsc::channel::<sys::CUresult>());
        let attach = || unsafe {
            let (mut object, mut graph, mut status) = std::mem::zeroed();
            sys::cuStreamGetCaptureInfo_v2(stream.raw(), &mut status, &mut 0, &mut graph, null_mut(), null_mut())
                .result()?;
            sys::cuUserObjectCreate(&mut object, Box::into_raw(Box::new(sender)).cast(), Some(report), 1, 1)
                .result()?;
            flag.hold(&stream, 1);
            sys::cuGraphRetainUserObject(graph, object, 1, 1).result()
        };
        Graph::capture(&stream, || gpu.with_current(attach).unwrap()).unwrap().launch(&stream, 1);
        let early = destroyed.recv_timeout(MOMENT).ok();
        flag.set(1);
        assert_eq!((early, destroyed.recv()), (None, Ok(CUDA_ERROR_NOT_PERMITTED)));
    });
}
