//! Loading the kernels, which waits for all work in the CUDA context and blocks every other thread's calls meanwhile.
//!
//! A kernel of the program's may be long, or be waiting for a message. So a set-up call loads them whatever is running,
//! and a transfer only if the context is idle.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_uint};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Kernels;
use crate::cuda::deferral::unless_a_stream_waits;
use crate::cuda::dependency::create_event;
use crate::cuda::driver::*;
use crate::cuda::{Capture, Gpu, Stream, sanitizer};
use crate::log;

const PTX: [&str; 3] = [
    concat!(include_str!("kernels.ptx"), "\0"),
    concat!(include_str!("layouts.ptx"), "\0"),
    concat!(include_str!("reduce.ptx"), "\0"),
];
/// An event in an idle context fires well within this.
const IDLE_PATIENCE: Duration = Duration::from_micros(200);

static LOADED: Mutex<BTreeMap<u64, Kernels>> = Mutex::new(BTreeMap::new());
/// The modules of each CUDA context, by their place in `PTX`. One is kept for the next attempt if a kernel cannot be loaded from it, since
/// unloading it would wait for every stream.
static MODULES: Mutex<BTreeMap<(u64, usize), Handle>> = Mutex::new(BTreeMap::new());

impl Kernels {
    /// Loads the kernels, once for each CUDA context. That may wait for its streams, so none may be waiting for us.
    pub fn of(gpu: &Gpu) -> CudaResult<Self> {
        let mut loaded = LOADED.lock();
        if let Some(kernels) = loaded.get(&gpu.context_id()) {
            return Ok(*kernels);
        }
        let _current = gpu.enter()?;
        let (module, layouts) = (module_of(gpu, 0)?, module_of(gpu, 1)?);
        // SAFETY: the module is loaded. Asking for a function loads it, even where loading is lazy.
        let function_of = |module, name: &CStr| output(|it| unsafe { cuModuleGetFunction(it, module, name.as_ptr()) });
        let function = |name| function_of(module, name);
        let kernels = Self {
            step: function(c"gdrt_step")?,
            claim: function(c"gdrt_claim")?,
            copy_batch: function(c"gdrt_copy_batch")?,
            gate: function(c"gdrt_gate")?,
            persistent: function(c"gdrt_persistent")?,
            copy_layout: function_of(layouts, c"gdrt_copy_layout")?,
            reduce: function_of(module_of(gpu, 2)?, c"gdrt_reduce")?,
            step_layouts: function_of(layouts, c"gdrt_step_layouts")?,
        };
        sanitizer::take_first_launch(module);
        loaded.insert(gpu.context_id(), kernels);
        Ok(kernels)
    }

    /// The kernels, if they are loaded. It never calls the driver, nor waits for a thread that does.
    pub fn if_loaded(gpu: &Gpu) -> Option<Self> {
        LOADED.try_lock()?.get(&gpu.context_id()).copied()
    }

    /// Loads the kernels in a set-up call. A failure only costs speed.
    pub fn preload(gpu: &Gpu) {
        unless_a_stream_waits(|| {
            if let Err(error) = Self::of(gpu) {
                log::warn!(%error, "cannot load the kernels; short device copies will take a call each");
            }
        });
    }

    /// Loads the kernels if that would wait for nothing. It is for a thread of the program, with no lock held.
    pub fn load_if_idle(gpu: &Arc<Gpu>) {
        unless_a_stream_waits(|| {
            if let Err(error) = is_idle(gpu).and_then(|is_idle| if is_idle { Self::of(gpu).map(drop) } else { Ok(()) })
            {
                log::debug!(%error, "cannot load the kernels in a transfer");
            }
        });
    }
}

/// Loads a module into `gpu`'s context, which must be current, unless it is there.
fn module_of(gpu: &Gpu, number: usize) -> CudaResult<Handle> {
    let mut modules = MODULES.lock();
    if let Some(module) = modules.get(&(gpu.context_id(), number)) {
        return Ok(*module);
    }
    // SAFETY: the text ends with a NUL.
    let module = output(|module| unsafe { cuModuleLoadData(module, PTX[number].as_ptr()) })?;
    modules.insert((gpu.context_id(), number), module);
    Ok(module)
}

/// Whether all streams of the context are known to be idle. Asking takes CUDA 12.5, and would spoil a capture.
fn is_idle(gpu: &Arc<Gpu>) -> CudaResult<bool> {
    if has_program_captured(gpu)? {
        return Ok(false);
    }
    let (_current, event) = (gpu.enter()?, create_event()?);
    // SAFETY: the event is ours.
    let _destroy = scopeguard::guard((), |()| _ = unsafe { cuEventDestroy_v2(event) });
    // SAFETY: the context is alive, and the event is of it.
    unsafe { cuCtxRecordEvent(gpu.context, event) }?;
    let began = Instant::now();
    loop {
        let is_last_look = began.elapsed() > IDLE_PATIENCE;
        // SAFETY: the event is ours.
        let has_fired = finished(unsafe { cuEventQuery(event) })?;
        if has_fired || is_last_look {
            return Ok(has_fired);
        }
        thread::yield_now();
    }
}

/// Whether the program may ever have begun to capture a graph. No call tells whether any stream is capturing now, but
/// the driver was seen to number a process's captures from 1. So the id of an empty one tells whether all were ours.
fn has_program_captured(gpu: &Arc<Gpu>) -> CudaResult<bool> {
    const RELAXED: c_uint = 2;
    /// How many captures this has made, or `None` once there has been another.
    static OURS: Mutex<Option<u64>> = Mutex::new(Some(0));
    let mut ours = OURS.lock();
    let Some(count) = *ours else { return Ok(true) };
    let (stream, _current) = (Stream::new(gpu)?, gpu.enter()?);
    // SAFETY: the stream is ours, and so is the graph.
    let id = unsafe {
        cuStreamBeginCapture_v2(stream.stream, RELAXED)?;
        *ours = Some(count + 1);
        let capture = Capture::of(stream.stream);
        output(|graph| cuStreamEndCapture(stream.stream, graph)).and_then(|graph| cuGraphDestroy(graph))?;
        capture?.map(|capture| capture.id)
    };
    if id != *ours {
        *ours = None;
    }
    Ok(ours.is_none())
}
