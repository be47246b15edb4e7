//! A peer's region, and the chain of options that ends in a get or a put.

use std::fmt;
use std::time::Duration;

use super::key::Key;
use super::{invalid, out_of_bounds};
use crate::buffer::{RecvBuffer, SendBuffer, Stream};
use crate::endpoint::Endpoint;
use crate::engine::{self, RequestId};
use crate::error::Result;
use crate::layout::Layout;
use crate::memory::BufferRef;
use crate::protocol::{Access, Role};
use crate::report::{Explanation, Transfer};
use crate::request::{Owner, Request};
use crate::scope::{Pending, Scope};

/// A peer's [`Region`](crate::Region), to get from and put into. See [`Endpoint::attach`].
///
/// It keeps its endpoint open, and holds nothing at the peer.
#[derive(Clone)]
pub struct Remote {
    endpoint: Endpoint,
    key: Key,
}

impl Endpoint {
    /// The region of this peer's that has `key`. It asks the peer nothing, so a stale key shows at the first get or put.
    pub fn attach(&self, key: &[u8]) -> Result<Remote> {
        Ok(Remote { endpoint: self.clone(), key: Key::parse(key)? })
    }
}

impl Remote {
    /// The region's length in bytes.
    pub fn len(&self) -> usize {
        self.key.len()
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `buffer` with the region's first bytes. See [`RemoteOptions::get`].
    pub fn get<B: RecvBuffer + ?Sized>(&self, buffer: &mut B) -> Result<Transfer> {
        self.options().get(buffer)
    }

    /// Writes `buffer` over the region's first bytes. See [`RemoteOptions::put`].
    pub fn put<B: SendBuffer + ?Sized>(&self, buffer: &B) -> Result<Transfer> {
        self.options().put(buffer)
    }

    /// Starts a chain of options with the defaults: from the region's first byte on, no notification, no time-out.
    pub fn options(&self) -> RemoteOptions<'_> {
        RemoteOptions {
            remote: self,
            offset: 0,
            layout: None,
            local_layout: None,
            tag: None,
            word: 0,
            timeout: None,
            stream: None,
        }
    }

    /// Starts a chain of options with [`RemoteOptions::at`].
    pub fn at(&self, offset: usize) -> RemoteOptions<'_> {
        self.options().at(offset)
    }

    /// Starts a chain of options with [`RemoteOptions::layout`].
    pub fn layout<'a>(&'a self, layout: &'a Layout) -> RemoteOptions<'a> {
        self.options().layout(layout)
    }

    /// Starts a chain of options with [`RemoteOptions::notify`].
    pub fn notify(&self, tag: u64) -> RemoteOptions<'_> {
        self.options().notify(tag)
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("of", &self.endpoint).field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Options for one get or put: `remote.layout(&their_pages).local_layout(&our_pages).notify(7).get(&mut cache)`.
///
/// Gets and puts that run at the same time may take effect in any order. A wrong, stale or read-only key, and bytes
/// outside the region, fail with [`InvalidArgument`](crate::ErrorKind::InvalidArgument) before any byte moves.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct RemoteOptions<'a> {
    remote: &'a Remote,
    offset: usize,
    layout: Option<&'a Layout>,
    local_layout: Option<&'a Layout>,
    tag: Option<u64>,
    word: u64,
    timeout: Option<Duration>,
    stream: Option<Stream<'a>>,
}

impl<'a> RemoteOptions<'a> {
    /// Begins `offset` bytes into the region. The offsets of a [`layout`](Self::layout) count from there.
    pub fn at(mut self, offset: usize) -> Self {
        self.offset = offset;
        self
    }

    /// Takes the bytes of the region that `layout` picks. The local buffer must have as many, or its own layout must pick
    /// as many.
    pub fn layout(mut self, layout: &'a Layout) -> Self {
        self.layout = Some(layout);
        self
    }

    /// Takes the bytes of the local buffer that `layout` picks.
    pub fn local_layout(mut self, layout: &'a Layout) -> Self {
        self.local_layout = Some(layout);
        self
    }

    /// Has the owner receive an empty message with `tag` once the bytes have been read, or are in place.
    ///
    /// A get or put that has succeeded has delivered that message. One that was refused, or ended before it began, has not.
    pub fn notify(mut self, tag: u64) -> Self {
        self.tag = Some(tag);
        self
    }

    /// The notification's [word](crate::Transfer::word).
    pub fn word(mut self, word: u64) -> Self {
        self.word = word;
        self
    }

    /// Gives up if the owner has not begun to serve it within `timeout`. One that has begun runs to its end.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Leaves the local buffer alone until the work now queued on `stream` has finished, as
    /// [`Options::stream`](crate::Options::stream) does.
    pub fn stream(mut self, stream: impl Into<Stream<'a>>) -> Self {
        self.stream = Some(stream.into());
        self
    }

    /// Reads the region into `buffer`. On return the bytes are visible to the CPU and to every stream.
    pub fn get<B: RecvBuffer + ?Sized>(self, buffer: &mut B) -> Result<Transfer> {
        // SAFETY: `buffer` stays borrowed until the operation has ended.
        let op = buffer.describe_mut(|it| unsafe { self.post(it, Role::Recv) })?;
        self.remote.endpoint.context().engine().wait(op)
    }

    /// Writes `buffer` into the region. On return the bytes are in place, for the owner and for later gets.
    ///
    /// If it fails midway, some of the bytes may have been written. None is written after its return, unless the
    /// connection has ended.
    pub fn put<B: SendBuffer + ?Sized>(self, buffer: &B) -> Result<Transfer> {
        // SAFETY: as for `get`.
        let op = buffer.describe(|it| unsafe { self.post(it, Role::Send) })?;
        self.remote.endpoint.context().engine().wait(op)
    }

    /// Starts a get into an owned buffer, which the request gives back.
    pub fn get_owned<B: RecvBuffer + 'static>(self, buffer: B) -> Request<B> {
        // SAFETY: the request keeps the buffer in place until the operation has ended.
        Request::start(self.owner(), buffer, |it| it.describe_mut(|it| unsafe { self.post(it, Role::Recv) }).into())
    }

    /// Starts a put from an owned buffer, which the request gives back.
    pub fn put_owned<B: SendBuffer + 'static>(self, buffer: B) -> Request<B> {
        // SAFETY: as for `get_owned`.
        Request::start(self.owner(), buffer, |it| it.describe(|it| unsafe { self.post(it, Role::Send) }).into())
    }

    /// Starts a get into a borrowed buffer. See [`Context::scope`](crate::Context::scope).
    pub fn start_get<'scope, B: RecvBuffer + ?Sized>(
        self,
        scope: &'scope Scope<'scope, '_>,
        buffer: &'scope mut B,
    ) -> Pending<'scope> {
        // SAFETY: the scope waits for the operation before the borrow ends.
        scope.adopt(|| self.owner(), buffer.describe_mut(|it| unsafe { self.post(it, Role::Recv) }).into())
    }

    /// Starts a put from a borrowed buffer. See [`Context::scope`](crate::Context::scope).
    pub fn start_put<'scope, B: SendBuffer + ?Sized>(
        self,
        scope: &'scope Scope<'scope, '_>,
        buffer: &'scope B,
    ) -> Pending<'scope> {
        // SAFETY: as for `start_get`.
        scope.adopt(|| self.owner(), buffer.describe(|it| unsafe { self.post(it, Role::Send) }).into())
    }

    /// Which path `buffer` would take to or from a region in memory of the same kind, as [`Endpoint::explain`] tells it.
    pub fn explain<B: SendBuffer + ?Sized>(self, buffer: &B) -> Explanation {
        self.remote.endpoint.explain_with(buffer, self.local_layout)
    }

    fn owner(&self) -> Owner {
        Owner::Endpoint(self.remote.endpoint.clone())
    }

    /// Starts a put if the local buffer's role is to send, and else a get.
    ///
    /// # Safety
    /// The buffer's bytes must stay in place, as those of a send or a receive must, until the operation has ended.
    unsafe fn post(&self, buffer: BufferRef, role: Role) -> Result<RequestId> {
        let buffer = buffer.after(self.stream).picked_by(self.local_layout, role)?;
        let (access, layout) = self.check(buffer.view().len(), role == Role::Send)?;
        let endpoint = &self.remote.endpoint;
        // SAFETY: passed on to the caller.
        unsafe {
            engine::start_access(endpoint.context().engine(), endpoint.id(), (access, layout), buffer, self.timeout)
        }
    }

    /// What to ask the owner for, with the layout unless that is all one piece.
    fn check(&self, len: usize, is_put: bool) -> Result<(Access, Option<&'a Layout>)> {
        let key = &self.remote.key;
        if is_put && !key.is_writable() {
            return Err(invalid(format_args!("cannot put into a region that is exposed for reading only")));
        }
        if let Some(layout) = self.layout {
            if layout.is_list() {
                return Err(invalid(format_args!("a layout of separate buffers cannot describe a region")));
            }
            if layout.len() != len {
                let text =
                    format_args!("the region's layout picks {} bytes, and the local side has {len}", layout.len());
                return Err(invalid(text));
            }
            if is_put {
                layout.check_for_receive()?;
            }
        }
        let extent = self.layout.map_or(0..len, Layout::extent);
        let start = self.offset.saturating_add(extent.start);
        if start.saturating_add(extent.len()) > key.len() {
            let error = out_of_bounds(start, extent.len(), key.len());
            return Err(match self.layout.and_then(Layout::last_block) {
                Some(index) => error.within(format_args!("cannot reach block {index}")),
                None => error,
            });
        }
        let layout = self.layout.filter(|layout| layout.pieces().count() > 1);
        let offset = if layout.is_some() { self.offset } else { start };
        let (notifies, tag) = (self.tag.is_some(), self.tag.unwrap_or(0));
        Ok((Access { secret: key.secret, is_put, offset, len, notifies, tag, word: self.word }, layout))
    }
}
