//! Streams for work that must not queue behind any other.
//!
//! They are needed just while a stream waits. Under compute-sanitizer, destroying or querying one that has run a kernel
//! then blocks as a free does. So they are used again, and the borrower says when one is idle.

use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::*;
use super::{Gpu, Queue, stream};

pub(crate) struct SpareStreams {
    gpu: Arc<Gpu>,
    made: Mutex<Vec<Handle>>,
    idle: Arc<Mutex<Vec<Handle>>>,
}

/// To be kept until the work on its stream has run. Dropping it makes no CUDA call.
pub(crate) struct Loan {
    stream: Handle,
    idle: Arc<Mutex<Vec<Handle>>>,
}

impl SpareStreams {
    pub fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu), made: Mutex::default(), idle: Arc::default() }
    }

    /// Gives `enqueue` an idle stream. If that fails, nobody can tell when the stream is idle, so it is not lent again.
    pub fn lend(&self, enqueue: impl FnOnce(&Queue) -> CudaResult<()>) -> CudaResult<Loan> {
        let current = self.gpu.enter()?;
        let spare = self.idle.lock().pop();
        let stream = spare.map_or_else(|| stream::create().inspect(|&new| self.made.lock().push(new)), Ok)?;
        // SAFETY: it was made in this context, and is destroyed only with `self`.
        enqueue(&unsafe { Queue::apart(stream, current) })?;
        Ok(Loan { stream, idle: Arc::clone(&self.idle) })
    }
}

impl Drop for SpareStreams {
    fn drop(&mut self) {
        for &stream in &*self.made.get_mut() {
            // SAFETY: we own the stream, a loan never uses it, and its work goes on without it.
            self.gpu.clean_up_in_peace(move || unsafe { cuStreamDestroy_v2(stream) });
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.idle.lock().push(self.stream);
    }
}
