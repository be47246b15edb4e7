//! The values of a completion queue.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};
use crate::os::Signal;

#[derive(Debug)]
pub(crate) struct Completions {
    inner: Mutex<Inner>,
    filled: Condvar,
    signal: Signal,
}

#[derive(Debug, Default)]
struct Inner {
    values: VecDeque<u64>,
    /// Until someone asks for the descriptor, it costs no system call.
    is_polled: bool,
}

impl Completions {
    pub fn new() -> Result<Self> {
        let signal = Signal::new().map_err(Error::system("create a completion queue"))?;
        Ok(Self { inner: Mutex::default(), filled: Condvar::new(), signal })
    }

    pub fn push(&self, value: u64) {
        let mut inner = self.inner.lock();
        if inner.is_polled && inner.values.is_empty() {
            self.signal.raise();
        }
        inner.values.push_back(value);
        self.filled.notify_one();
    }

    pub fn pop(&self) -> Option<u64> {
        self.take_first(&mut self.inner.lock())
    }

    pub fn wait(&self, deadline: Option<Instant>) -> Option<u64> {
        let mut inner = self.inner.lock();
        let is_empty = |inner: &mut Inner| inner.values.is_empty();
        match deadline {
            Some(deadline) => drop(self.filled.wait_while_until(&mut inner, is_empty, deadline)),
            None => self.filled.wait_while(&mut inner, is_empty),
        }
        self.take_first(&mut inner)
    }

    pub fn is_polled(&self) -> bool {
        self.inner.lock().is_polled
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        let mut inner = self.inner.lock();
        if !std::mem::replace(&mut inner.is_polled, true) && !inner.values.is_empty() {
            self.signal.raise();
        }
        self.signal.as_fd()
    }

    fn take_first(&self, inner: &mut Inner) -> Option<u64> {
        let value = inner.values.pop_front()?;
        if inner.is_polled && inner.values.is_empty() {
            self.signal.clear();
        }
        Some(value)
    }
}
