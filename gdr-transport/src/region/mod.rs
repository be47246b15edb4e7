//! Regions: memory that peers get from and put into, with no call of its owner's.

mod key;
mod remote;

use std::fmt;

#[cfg(feature = "cudarc-0-19")]
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};
use zerocopy::IntoBytes;

pub use remote::{Remote, RemoteOptions};

use crate::buffer::{RecvBuffer, SendBuffer, Stream};
use crate::context::{Context, ContextRef};
use crate::engine;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{BufferRef, copy_when_ready};
use crate::os::Span;
use crate::protocol::Role;
use crate::request::{Owner, Request};
use key::Key;

/// What peers may do with a [`Region`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    /// They may get from it.
    Read,
    /// They may put into it too.
    ReadWrite,
}

/// A buffer that any peer with its [key](Self::key) can get from, or put into too. See [`Context::expose`].
///
/// ```
/// # fn main() -> gdr_transport::Result<()> {
/// # let context = gdr_transport::Context::new()?;
/// # let peer = context.connect_to(&context.address()?)?;
/// let region = context.expose(vec![10u32, 11, 12, 13], gdr_transport::Access::Read)?;
///
/// // At a peer that has been given the key:
/// let mut got = [0u32; 2];
/// peer.attach(region.key())?.at(4).get(&mut got)?;
/// assert_eq!(got, [11, 12]);
/// # Ok(())
/// # }
/// ```
///
/// A get or a put does not wait for the owner's kernels. So tell a peer of new contents only once they are there, for
/// instance by a message that is [ordered after the stream](crate::Options::stream) that writes them.
///
/// Dropping it closes it without waiting, and the library keeps the buffer for as long as that is in use. It cannot keep
/// a [`RawBuffer`](crate::RawBuffer)'s memory, so that drop waits as [`close`](Self::close) does.
#[must_use = "dropping a region closes it"]
pub struct Region<B> {
    /// It finishes once it has been cancelled and no peer can touch the buffer.
    request: Request<B>,
    key: Key,
    span: Span,
    /// Whether the buffer has a stream of its own, as only cudarc's have.
    has_stream: bool,
}

impl Context {
    /// Makes `buffer` a [`Region`], which owns it until it is closed. A [`RawBuffer`](crate::RawBuffer) must stay
    /// allocated that long, and its owner may use any bytes that no get or put is using.
    ///
    /// It waits for the work that is queued on a cudarc buffer's stream. It also loads the library's kernels, for which the
    /// driver may wait for running ones.
    pub fn expose<B: RecvBuffer + 'static>(&self, buffer: B, access: Access) -> Result<Region<B>> {
        self.expose_after(buffer, access, None)
    }

    /// As [`expose`](Self::expose), after the work that is queued on `stream` too. It is for the Python package.
    #[doc(hidden)]
    pub fn expose_after<B: RecvBuffer + 'static>(
        &self,
        buffer: B,
        access: Access,
        stream: Option<Stream<'_>>,
    ) -> Result<Region<B>> {
        let mut exposed = None;
        let request = Request::start(Owner::Context(ContextRef::new(self.clone())), buffer, |buffer| {
            let started = buffer.describe_mut(|buffer| {
                if buffer.members.is_some() {
                    return Err(invalid(format_args!("a region is one buffer; expose each buffer of the list")));
                }
                let key = Key::new(buffer.span.len, access == Access::ReadWrite)?;
                exposed = Some((key, buffer.span, buffer.has_stream()));
                // SAFETY: the request keeps the buffer in place until it has finished.
                unsafe { engine::expose(self.engine(), buffer.after(stream), key.secret, key.is_writable()) }
            });
            started.into()
        });
        if let Some(error) = request.start_error() {
            return Err(error.clone());
        }
        let (key, span, has_stream) = exposed.expect("it has started");
        Ok(Region { request, key, span, has_stream })
    }
}

impl<B> Region<B> {
    /// The 32 bytes that a peer passes to [`Endpoint::attach`](crate::Endpoint::attach). Hand them over by any means.
    ///
    /// They cannot be guessed, and they let any connected peer use the region, so don't log them.
    pub fn key(&self) -> &[u8] {
        self.key.as_bytes()
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.span.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    /// Fills `target` with the region's bytes from `offset` on, after the work that is queued on a cudarc buffer. Bytes
    /// that a put is writing may be old or new.
    pub fn read<T: RecvBuffer + ?Sized>(&self, offset: usize, target: &mut T) -> Result<()>
    where
        B: SendBuffer,
    {
        let mut copy = |whole: BufferRef| {
            target.describe_mut(|target| {
                let target = target.picked_by(None, Role::Recv)?;
                // SAFETY: the region owns its buffer, and `target` stays borrowed during the call.
                unsafe { copy_when_ready(target, part(whole, offset, target.view().len())?) }
            })
        };
        // SAFETY: a buffer with a stream is a `Sync` handle to device memory, to which no reference points.
        if self.has_stream { unsafe { self.request.buffer() }.describe(copy) } else { copy(self.whole()) }
    }

    /// Copies `source` into the region at `offset`, after the work that is queued on a cudarc buffer. A get of those
    /// bytes meanwhile may see old ones or new.
    pub fn write<S: SendBuffer + ?Sized>(&mut self, offset: usize, source: &S) -> Result<()>
    where
        B: RecvBuffer,
    {
        let copy = |whole: BufferRef| {
            source.describe(|source| {
                let source = source.picked_by(None, Role::Send)?;
                // SAFETY: as for `read`. The buffer was given as one that may be written.
                unsafe { copy_when_ready(part(whole, offset, source.view().len())?, source) }
            })
        };
        // SAFETY: as for `read`, and describing the buffer does not move its memory.
        if self.has_stream { unsafe { self.request.buffer_mut() }.describe_mut(copy) } else { copy(self.whole()) }
    }

    /// Refuses new gets and puts, waits for those whose bytes are moving, and gives the buffer back.
    ///
    /// From its return on, no peer reads or writes the buffer. A peer that is stopped in the middle of a get or a put
    /// holds it up until that peer goes on or dies.
    pub fn close(self) -> B {
        self.request.cancel();
        self.request.wait().1
    }

    /// [`close`](Self::close) without blocking the executor. Dropping the future is like dropping the region.
    pub async fn close_async(self) -> B {
        self.request.cancel();
        self.request.await.1
    }

    /// What finishes once it has been cancelled and no peer can touch the buffer. It is for the Python package.
    #[doc(hidden)]
    pub fn into_request(self) -> Request<B> {
        self.request
    }

    /// Its bytes, with no reference to host memory that a put may be writing.
    fn whole(&self) -> BufferRef<'static> {
        BufferRef::unknown(self.span.address, self.span.len)
    }
}

#[cfg(feature = "cudarc-0-19")]
impl<T> Region<CudaSlice<T>> {
    /// Its elements, for kernels and cudarc's calls that read them.
    pub fn view(&self) -> CudaView<'_, T> {
        // SAFETY: gets and puts touch only device memory, to which no reference points.
        unsafe { self.request.buffer() }.as_view()
    }

    /// Its elements, for kernels and cudarc's calls that write them.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        // SAFETY: as for `view`, and a view cannot free or replace the memory.
        unsafe { self.request.buffer_mut() }.as_view_mut()
    }
}

impl<B> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).field("is_writable", &self.key.is_writable()).finish()
    }
}

fn part(whole: BufferRef<'_>, offset: usize, len: usize) -> Result<BufferRef<'_>> {
    let span = whole.span.get(offset, len).ok_or_else(|| out_of_bounds(offset, len, whole.span.len))?;
    Ok(BufferRef { span, ..whole })
}

fn invalid(text: fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidArgument, text)
}

fn out_of_bounds(offset: usize, len: usize, region_len: usize) -> Error {
    invalid(format_args!("{len} bytes at offset {offset} run past the region, which has {region_len}"))
}
