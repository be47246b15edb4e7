//! An ordinary receive's attempt to copy its message straight from the sender's bounce buffer on a GPU.
//!
//! The launch thread issues the copy, and may be blocked in the driver for any time. The message is then staged instead.
//! The copy may still run, and read other bytes, so the step that brings the staged message is ordered behind it.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::launch::Launch;
use super::{Dependencies, cannot_copy};
use crate::cuda::Queue;
use crate::error::Result;

pub(super) struct EarlyCopy {
    pub launch: Launch,
    /// What the buffer waits for, which in the end includes this copy. Only the launch thread uses them.
    dependencies: Mutex<Result<Dependencies>>,
}

impl EarlyCopy {
    /// # Safety
    /// The launch's buffer must stay valid until it has an outcome.
    pub unsafe fn start(launch: Launch, dependencies: Dependencies) -> Arc<Self> {
        let copy = Arc::new(Self { launch, dependencies: Mutex::new(Ok(dependencies)) });
        let issued = Arc::clone(&copy);
        // SAFETY: passed on to the caller.
        copy.launch.cuda.run_later(move || unsafe { issued.issue() });
        copy
    }

    /// # Safety
    /// As for [`start`](Self::start).
    unsafe fn issue(&self) {
        let (launch, mut slot) = (&self.launch, self.dependencies.lock());
        let enqueue = |queue: &Queue| {
            let Ok(dependencies) = &mut *slot else { return };
            // SAFETY: passed on to the caller. The outcome has any error.
            _ = unsafe { launch.on(queue, dependencies, None) };
            match queue.dependency() {
                Ok(done) => dependencies.push(done),
                Err(error) => *slot = Err(cannot_copy(error)),
            }
        };
        let issued = launch.cuda.buffer_for_ordinary(0).and_then(|control| {
            launch.set_control(control);
            launch.cuda.streams.with_idle_stream(enqueue).map_err(cannot_copy)
        });
        if let Err(error) = issued {
            launch.refuse(error);
        }
    }

    /// What a later step has to wait for. It is for the launch thread.
    pub fn take_dependencies(&self) -> Result<Dependencies> {
        mem::replace(&mut *self.dependencies.lock(), Ok(Dependencies::new()))
    }
}
