//! A listener's port, and the peers that wait there to be accepted.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::Host;
use super::acceptor::Acceptor;
use crate::engine::Attachment;
use crate::error::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Lobby {
    inner: Mutex<Inner>,
    changed: Condvar,
}

#[derive(Default)]
struct Inner {
    waiting: VecDeque<Attachment>,
    acceptor: Option<Acceptor>,
    closed: bool,
}

impl Lobby {
    pub fn open(&self, acceptor: Acceptor) {
        self.inner.lock().acceptor = Some(acceptor);
    }

    pub fn waiting(&self) -> usize {
        self.inner.lock().waiting.len()
    }

    /// False if it has closed.
    pub fn admit(&self, attachment: Attachment) -> bool {
        let mut inner = self.inner.lock();
        if !inner.closed {
            inner.waiting.push_back(attachment);
            self.changed.notify_one();
        }
        !inner.closed
    }

    /// Returns the peers that were never accepted.
    pub fn close(&self) -> VecDeque<Attachment> {
        let Inner { waiting, .. } = mem::replace(&mut *self.inner.lock(), Inner { closed: true, ..Inner::default() });
        self.changed.notify_all();
        waiting
    }
}

pub(crate) struct Door {
    pub(super) host: Arc<Host>,
    pub(super) number: u64,
    pub(super) lobby: Arc<Lobby>,
    pub(super) address: SocketAddr,
}

impl Door {
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    pub fn accept(&self, timeout: Option<Duration>) -> Result<Attachment> {
        let mut inner = self.lobby.inner.lock();
        let must_wait = |inner: &mut Inner| inner.waiting.is_empty() && !inner.closed;
        match timeout {
            Some(timeout) => drop(self.lobby.changed.wait_while_for(&mut inner, must_wait, timeout)),
            None => self.lobby.changed.wait_while(&mut inner, must_wait),
        }
        inner.waiting.pop_front().ok_or_else(|| match inner.closed {
            true => Error::new(ErrorKind::Closed, "the context has been closed"),
            false => Error::new(ErrorKind::Timeout, format_args!("no peer connected to {} in time", self.address)),
        })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if self.host.engine.check_process().is_err() {
            return mem::forget(Arc::clone(&self.lobby));
        }
        self.host.lobbies.lock().remove(&self.number);
        self.lobby.close().into_iter().for_each(|attachment| self.host.engine.detach(attachment.peer));
    }
}
