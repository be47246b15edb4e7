//! Waking an event loop from the library's threads, without the GIL.

use std::mem;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::waiting::lock;

/// A descriptor that is readable while any keys have been woken. `_asyncio.py` has one for each event loop.
#[pyclass(frozen, module = "gdr_transport._native")]
pub struct Notifier(Arc<Shared>);

struct Shared {
    descriptor: OwnedFd,
    woken: Mutex<Vec<usize>>,
}

impl Notifier {
    pub fn waker(&self, key: usize) -> Waker {
        Arc::new(KeyWaker { shared: Arc::clone(&self.0), key }).into()
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { descriptor, woken: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.descriptor.as_raw_fd()
    }

    fn take_woken(&self) -> Vec<usize> {
        _ = rustix::io::read(&self.0.descriptor, &mut [0; 8]);
        mem::take(&mut lock(&self.0.woken))
    }
}

struct KeyWaker {
    shared: Arc<Shared>,
    key: usize,
}

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = lock(&self.shared.woken);
        woken.push(self.key);
        if woken.len() == 1 {
            _ = rustix::io::write(&self.shared.descriptor, &1u64.to_ne_bytes());
        }
    }
}
