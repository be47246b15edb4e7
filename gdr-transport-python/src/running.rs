//! A send or receive in progress together with its array, and what becomes of one that nobody waits for.

use std::sync::{Arc, Once, mpsc};
use std::task::Waker;
use std::time::Duration;

use gdr_transport::{ErrorKind, RawBuffer, Request, Result, Transfer};
use pyo3::prelude::*;

use crate::array::Hold;
use crate::chores::{Orphan, Progress};
use crate::error::{OrRaise, exception};
use crate::process::{OpenContext, Process, in_background};
use crate::waiting::SLICE;

/// How long giving up waits for a transfer that has matched, before leaving it to end in the background.
const PATIENCE: Duration = Duration::from_millis(50);

/// The request comes first, so that it has ended by the time the array is let go.
pub struct Running<B = RawBuffer> {
    pub request: Request<B>,
    pub keeps: Keeps,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A put too.
    Send,
    Receive,
    Get,
    Region {
        is_writable: bool,
    },
}

/// What must outlive a request. It is dropped with the GIL held.
pub struct Keeps {
    pub role: Role,
    pub array: Hold,
    /// As in [`Bytes`](crate::array::Bytes).
    pub address: Option<usize>,
    /// Whether it is a receive into an array that an earlier one is still running into.
    pub shares_array: bool,
    pub context: Arc<OpenContext>,
}

impl Keeps {
    /// Tells the library of a request that has just started what it cannot know.
    fn started<B>(&self, request: Request<B>) -> Request<B> {
        self.address.filter(|_| self.shares_array).inspect(|address| request.note_shared_buffer(*address));
        request
    }
}

impl<B: Send + 'static> Running<B> {
    /// Fails if the request could not start, since the peer then knows nothing of it.
    pub fn new(py: Python<'_>, request: Request<B>, keeps: Keeps) -> PyResult<Self> {
        match request.start_error() {
            Some(error) => Err(exception(py, error)),
            None if keeps.shares_array => Ok(py.detach(|| Self { request: keeps.started(request), keeps })),
            None => Ok(Self { request, keeps }),
        }
    }

    /// Starts a request and waits for it. One that ends within a slice releases the GIL only once.
    pub fn run(py: Python<'_>, keeps: Keeps, start: impl FnOnce() -> Request<B> + Send) -> PyResult<Transfer> {
        let (is_finished, request) = py.detach(|| {
            let request = keeps.started(start());
            (request.finishes_within(SLICE), request)
        });
        Self { request, keeps }.wait_unless(py, is_finished)?.or_raise(py)
    }

    /// The outer error is a signal handler's, after which the request has been given up.
    pub fn wait(self, py: Python<'_>) -> PyResult<Result<Transfer>> {
        self.wait_unless(py, false)
    }

    fn wait_unless(self, py: Python<'_>, mut is_finished: bool) -> PyResult<Result<Transfer>> {
        loop {
            // Python would run the handlers on return anyway, and their error would then lose the message.
            if let Err(interruption) = py.check_signals() {
                self.give_up(py);
                return Err(interruption);
            }
            if is_finished {
                return Ok(self.finish().0);
            }
            is_finished = py.detach(|| self.request.finishes_within(SLICE));
        }
    }

    pub fn finish(self) -> (Result<Transfer>, Keeps) {
        (self.request.wait().0, self.keeps)
    }

    /// Cancels it. A send that has matched goes on, and a receive that has matched leaves its message for the next.
    pub fn give_up(mut self, py: Python<'_>) {
        self.keeps.array.prolong(py);
        let finished = py.detach(|| {
            self.request.cancel();
            match self.keeps.role {
                Role::Receive => self.put_back(),
                _ if self.request.finishes_within(PATIENCE) => Some(self.finish().1),
                _ => {
                    self.let_run();
                    None
                }
            }
        });
        drop(finished);
    }

    /// The program has dropped its request. A send or a get goes on, but a receive would take a message that nobody knows of.
    pub fn collect(self, py: Python<'_>, was_attended: bool) {
        static WARNING: Once = Once::new();
        if self.keeps.context.is_inherited() {
            return;
        }
        match self.keeps.role {
            Role::Region { .. } => self.give_up(py),
            Role::Send | Role::Get if py.detach(|| self.request.is_finished()) => log_failure(self.finish().0),
            Role::Send | Role::Get => self.let_run(),
            Role::Receive => {
                if !was_attended && !Process::get().is_exiting() {
                    WARNING.call_once(|| {
                        tracing::warn!(
                            "the request of an irecv was dropped, which cancels it; keep it, and wait for it"
                        );
                    });
                }
                self.give_up(py);
            }
        }
    }

    fn let_run(self) {
        Process::get().chores.adopt(Box::new(OrphanedRequest { request: Some(self.request), _keeps: self.keeps }));
    }

    /// Returns what has to be dropped with the GIL, unless the receive takes long to end.
    fn put_back(mut self) -> Option<Keeps> {
        let is_finished = self.request.is_finished();
        // SAFETY: the array is held until the request has been dropped, which is all that follows.
        unsafe { self.request.put_back() };
        if is_finished {
            drop(self.request);
            return Some(self.keeps);
        }
        let (sender, receiver) = mpsc::channel::<()>();
        in_background((self, sender), |(Self { request, keeps }, _sender)| {
            drop(request);
            Process::get().chores.discard(Box::new(keeps));
        });
        _ = receiver.recv_timeout(PATIENCE);
        None
    }
}

struct OrphanedRequest<B> {
    request: Option<Request<B>>,
    _keeps: Keeps,
}

impl<B: Send> Orphan for OrphanedRequest<B> {
    fn poll(&mut self, waker: &Waker) -> Progress {
        let Some(request) = self.request.take_if(|it| it.poll_finished(waker)) else { return Progress::WillWake };
        log_failure(request.wait().0);
        Progress::Finished
    }
}

fn log_failure(result: Result<Transfer>) {
    if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
        tracing::error!("a transfer that nobody waited for has failed: {error}");
    }
}
