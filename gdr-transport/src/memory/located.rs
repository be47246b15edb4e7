//! From a buffer as the caller gave it to where it is and when it may be touched.

use std::sync::{Arc, Weak};

use super::cursor::Cursor;
use super::members::{Members, query_list};
use crate::cuda::{CudaError, CudaResult, Dependency, DevicePointer, RawStream};
use crate::error::{Error, ErrorKind, Result};
use crate::gdr::RegisteredMemory;
use crate::gpu::Gpus;
use crate::gpu::bounce::{Bounce, Dependencies};
use crate::layout::{Layout, View};
use crate::os::Span;
use crate::protocol::{GpuId, Role};

/// A buffer as the API passes it down.
#[derive(Debug, Clone, Copy)]
pub struct BufferRef<'a> {
    /// With a layout, its extent.
    pub(crate) span: Span,
    /// It has more than one piece.
    pub(crate) layout: Option<&'a Layout>,
    /// If it is a list of buffers.
    pub(crate) members: Option<&'a Members>,
    pub(crate) known_host: bool,
    /// The buffer's own stream, and the one that the caller named.
    pub(crate) streams: [Option<RawStream>; 2],
}

impl<'a> BufferRef<'a> {
    pub(crate) fn host(address: usize, len: usize) -> Self {
        Self { known_host: true, ..Self::unknown(address, len) }
    }

    pub(crate) fn unknown(address: usize, len: usize) -> Self {
        Self { span: Span { address, len }, layout: None, members: None, known_host: false, streams: [None; 2] }
    }

    /// Its span, if it is known to be contiguous host memory that waits for nothing.
    #[inline]
    pub(crate) fn plain_host(&self) -> Option<Span> {
        (self.span.len == 0 || (self.known_host && !self.has_stream() && self.layout.is_none())).then_some(self.span)
    }

    #[inline]
    pub(crate) fn has_stream(&self) -> bool {
        !matches!(self.streams, [None, None])
    }

    pub(crate) fn all_streams(&self) -> impl Iterator<Item = RawStream> + use<'a> {
        self.streams.into_iter().flatten().chain(self.members.map_or(&[][..], Members::other_streams).iter().copied())
    }

    /// The span of each member, or else its own, for a buffer that has not been picked.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> + use<'a> {
        let members = self.members.map_or(&[][..], Members::spans).iter().copied();
        members.chain(self.members.is_none().then_some(self.span))
    }

    /// The bytes that `layout` picks of a buffer that has none yet, or those of a list. Every transfer's buffer has to
    /// pass through here.
    #[inline(always)]
    pub(crate) fn picked_by(mut self, layout: Option<&'a Layout>, role: Role) -> Result<Self> {
        self.pick(layout, role).map(|()| self)
    }

    /// As [`picked_by`](Self::picked_by), without the move, which a short message would feel.
    #[inline(always)]
    pub(crate) fn pick(&mut self, layout: Option<&'a Layout>, role: Role) -> Result<()> {
        if layout.is_none() && self.members.is_none() { Ok(()) } else { self.pick_pieces(layout, role) }
    }

    #[cold]
    fn pick_pieces(&mut self, layout: Option<&'a Layout>, role: Role) -> Result<()> {
        self.known_host &= self.members.is_some() || !layout.is_some_and(Layout::is_list);
        (self.span, self.layout) = pick(self.span, self.members, layout, role)?;
        Ok(())
    }

    /// Asks the driver where it is, as [`query`] does.
    #[inline(always)]
    pub(crate) fn query(&self) -> Result<Option<DevicePointer>> {
        if self.layout.is_some_and(Layout::is_list) { query_list(&self.view()) } else { query(self.span) }
    }

    pub(crate) fn view(&self) -> View {
        View::new(self.span, self.layout)
    }

    pub(crate) fn without_streams(self) -> Self {
        Self { streams: [None; 2], members: None, ..self }
    }
}

/// Checks a layout against its buffer. Returns its extent, and itself unless that is all one piece.
fn pick<'a>(
    buffer: Span,
    members: Option<&'a Members>,
    layout: Option<&'a Layout>,
    role: Role,
) -> Result<(Span, Option<&'a Layout>)> {
    let refuse = |text| Err(Error::new(ErrorKind::InvalidArgument, text));
    let layout = match (members, layout) {
        (Some(members), None) => members.layout()?,
        (None, Some(layout)) => layout,
        _ => return refuse("a list of buffers takes no layout; list the parts of the buffers"),
    };
    let extent = match layout.is_list() {
        true if buffer.len > 0 => {
            return refuse("a layout of separate buffers takes the place of the call's own, which must be empty");
        }
        true => Span { address: layout.extent().start, len: layout.extent().len() },
        false if layout.is_empty() => Span { len: 0, ..buffer },
        false => check_address(buffer).and_then(|()| layout.extent_in(buffer))?,
    };
    if role == Role::Recv {
        layout.check_for_receive()?;
    }
    Ok((extent, (layout.pieces().count() > 1).then_some(layout)))
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(u64)]
pub(crate) enum Location {
    #[default]
    Host,
    Device {
        gpu: GpuId,
        /// Whether another process can map it.
        exportable: bool,
        /// CUDA's id of the allocation, or chunk, that it begins in.
        buffer_id: u64,
        /// Its whole allocation, if that is [fully mapped](DevicePointer::is_fully_mapped).
        allocation: Option<Span>,
    },
    /// The caller's buffer is on a GPU, and the span is that of a bounce buffer in host memory.
    Bounced,
    /// On a GPU that only network cards may touch, in [`Located::registered`].
    Registered,
}

#[derive(Debug, Default)]
pub(crate) struct Located {
    /// With a layout, its extent.
    pub span: Span,
    pub layout: Option<Layout>,
    pub location: Location,
    /// Nothing may touch the buffer until all of these events have fired.
    pub dependencies: Dependencies,
    /// Takes the place of the dependencies, and for a device buffer, of the buffer too.
    pub bounce: Option<Box<Bounce>>,
    pub registered: Option<Arc<RegisteredMemory>>,
    /// Nothing may touch the buffer until all of these have been dropped, since it holds an earlier receive's message.
    #[expect(clippy::box_collection, reason = "every transfer has room for it, and few use it")]
    pub gates: Option<Box<Vec<Weak<()>>>>,
}

impl From<Span> for Located {
    /// Host memory that waits for nothing.
    fn from(span: Span) -> Self {
        Self { span, ..Self::default() }
    }
}

impl Located {
    /// A buffer, taken for host memory that waits for nothing.
    #[inline(always)]
    pub fn on_host(buffer: &BufferRef) -> Self {
        Self { span: buffer.span, layout: buffer.layout.cloned(), ..Self::default() }
    }

    /// Finds a buffer, and what it waits for on its streams. It does not order it after synchronous calls.
    ///
    /// `in_use` is a buffer that the application cannot have freed. If the new one lies in the same allocation, the
    /// driver need not be asked, which is a fifth of what a message in a burst costs.
    #[inline(always)]
    pub fn find<A>(buffer: BufferRef, gpus: &mut Gpus<A>, in_use: Option<&Self>) -> Result<Self> {
        let BufferRef { span, known_host, streams, .. } = buffer;
        let mut located = Self::on_host(&buffer);
        if span.len == 0 {
            return Ok(located);
        }
        if let Some(in_use) = in_use.filter(|it| it.has_in_its_allocation(span, streams[0], gpus)) {
            located.location = in_use.location;
        } else if !known_host && let Some(pointer) = buffer.query()? {
            located.location = Location::Device {
                gpu: gpus.of(&pointer, streams[0])?,
                exportable: pointer.sharing.is_some(),
                buffer_id: pointer.buffer_id,
                allocation: pointer.is_fully_mapped.then_some(pointer.range),
            };
        }
        if buffer.has_stream() {
            let gpu = located.gpu().map(|gpu| &*gpus[gpu].gpu);
            located.dependencies = dependencies(buffer.all_streams(), |it| Dependency::after(it, gpu))?;
        }
        Ok(located)
    }

    #[inline]
    fn has_in_its_allocation<A>(&self, span: Span, stream: Option<RawStream>, gpus: &Gpus<A>) -> bool {
        let Location::Device { gpu, allocation: Some(allocation), .. } = self.location else { return false };
        let offset = span.address.checked_sub(allocation.address);
        // Pool memory belongs to no context, and goes with that of its stream.
        let context = stream.and_then(|stream| stream.context);
        offset.is_some_and(|offset| allocation.get(offset, span.len).is_some())
            && context.is_none_or(|context| context == gpus[gpu].gpu.place().1)
    }

    pub fn bounced(bounce: Bounce) -> Self {
        Self { span: bounce.bytes(), location: Location::Bounced, bounce: Some(Box::new(bounce)), ..Self::default() }
    }

    /// The first `len` bytes of `memory`.
    pub fn in_registered(memory: &Arc<RegisteredMemory>, len: usize) -> Self {
        let (span, registered) = (memory.span().part(0, len), Some(Arc::clone(memory)));
        Self { span, location: Location::Registered, registered, ..Self::default() }
    }

    /// How many bytes it holds of a message.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.as_ref().map_or(self.span.len, Layout::len)
    }

    pub fn view(&self) -> View {
        View::new(self.span, self.layout.as_ref())
    }

    /// A cursor at the start of its first `len` bytes.
    #[inline(always)]
    pub fn cursor(&self, len: usize) -> Cursor {
        Cursor::new(if self.layout.is_some() { Span { address: 0, len } } else { self.span }, len)
    }

    /// Whether it is a list of separate buffers, whose span covers other memory too.
    #[inline]
    pub fn is_list(&self) -> bool {
        self.layout.as_ref().is_some_and(Layout::is_list)
    }

    /// Whether the caller's buffer has a layout, even if it is bounced.
    #[inline]
    pub fn came_with_layout(&self) -> bool {
        self.layout.is_some() || self.bounce.as_ref().is_some_and(|bounce| bounce.has_layout())
    }

    /// Its span, if it is contiguous host memory that waits for nothing.
    #[inline]
    pub fn plain_host(&self) -> Option<Span> {
        let is_plain = self.bounce.is_none() && self.registered.is_none() && self.layout.is_none();
        (!self.needs_driver() && is_plain && self.gates.is_none()).then_some(self.span)
    }

    /// Whether a link can take its bytes as they are, for a frame's inline payload.
    #[inline]
    pub fn can_go_inline(&self) -> bool {
        self.gpu().is_none() && self.layout.is_none()
    }

    /// The GPU that the span is on.
    #[inline]
    pub fn gpu(&self) -> Option<GpuId> {
        if let Location::Device { gpu, .. } = self.location { Some(gpu) } else { None }
    }

    pub fn is_bounced(&self) -> bool {
        matches!(self.location, Location::Bounced)
    }

    /// Whether the span is host memory, which a CPU may touch.
    #[inline]
    pub fn is_in_host_memory(&self) -> bool {
        matches!(self.location, Location::Host | Location::Bounced)
    }

    /// Whether the caller's buffer is on a GPU that the peer is not told of, and so cannot map.
    #[inline]
    pub fn is_on_unnamed_gpu(&self) -> bool {
        matches!(self.location, Location::Bounced | Location::Registered)
    }

    /// Whether the caller's buffer is on a GPU, even if it is bounced.
    pub fn is_on_device(&self) -> bool {
        !matches!(self.location, Location::Host)
    }

    /// The id of its allocation, if that is from `cudaMalloc`: no other memory is both exportable and fully mapped.
    pub fn legacy_buffer_id(&self) -> Option<u64> {
        if let Location::Device { buffer_id, exportable: true, allocation: Some(_), .. } = self.location {
            Some(buffer_id)
        } else {
            None
        }
    }

    /// Whether a kernel can be trusted with it unchecked.
    pub fn is_fully_mapped(&self) -> bool {
        matches!(self.location, Location::Device { allocation: Some(_), .. })
    }

    pub fn needs_driver(&self) -> bool {
        self.gpu().is_some() || !self.dependencies.is_empty()
    }

    /// Whether it may be touched now, as far as is known without asking the driver.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.dependencies.is_empty()
            && self.gates.is_none()
            && self.bounce.as_ref().is_none_or(|it| matches!(it.readiness(), Some(Ok(()))))
    }

    /// Asks the driver whether it may be touched now. An error means that it never may.
    #[inline]
    pub fn poll_ready(&mut self) -> Result<bool> {
        let failed =
            |error| Error::new(ErrorKind::Cuda, format_args!("the work on the buffer's stream failed: {error}"));
        if let Some(gates) = &self.gates {
            if gates.iter().any(|gate| gate.strong_count() > 0) {
                return Ok(false);
            }
            self.gates = None;
        }
        while let Some(dependency) = self.dependencies.last() {
            if !dependency.is_open().map_err(failed)? {
                return Ok(false);
            }
            self.dependencies.pop();
        }
        let Some(bounce) = &self.bounce else { return Ok(true) };
        bounce.readiness().map_or(Ok(false), |readiness| readiness.map(|()| true))
    }
}

/// The events behind the work on `streams`, as `record` makes them.
pub(super) fn dependencies(
    streams: impl Iterator<Item = RawStream>,
    record: impl Fn(RawStream) -> CudaResult<Option<Dependency>>,
) -> Result<Dependencies> {
    streams.filter_map(|stream| record(stream).map_err(cannot_order).transpose()).collect()
}

pub(super) fn cannot_order(error: CudaError) -> Error {
    Error::new(ErrorKind::Cuda, format_args!("cannot order after the stream: {error}"))
}

#[cold]
fn invalid(Span { address, len }: Span, problem: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, format_args!("the buffer of {len} bytes at {address:#x} {problem}"))
}

#[inline]
pub(super) fn check_address(span @ Span { address, len }: Span) -> Result<()> {
    if address == 0 || len > isize::MAX as usize || address.checked_add(len).is_none() {
        return Err(invalid(span, &"is null, or longer than the address space"));
    }
    Ok(())
}

/// Asks the driver where a buffer is, and checks its bounds. `None` is host memory.
#[inline]
pub(crate) fn query(span: Span) -> Result<Option<DevicePointer>> {
    check_address(span)?;
    match DevicePointer::query(span.address) {
        Ok(Some(pointer)) if span.end() > pointer.range.end() => Err(invalid(
            span,
            &format_args!("runs {} bytes past its device allocation", span.end() - pointer.range.end()),
        )),
        Err(CudaError::Unmapped) => Err(invalid(span, &"is in reserved device addresses with no memory mapped")),
        other => Ok(other?),
    }
}
