//! Exposing our memory to a peer on this host, and copying to or from the memory that it has exposed.

use std::iter;

use smallvec::{SmallVec, smallvec};
use zerocopy::IntoBytes;

use super::connection::Connection;
use super::device_copy::copy_with_peer;
use super::layouts::{Telling, fits_envelope};
use super::mover::{Cx, Progress};
use super::packing::copy_view_with_peer;
use super::resources::Held;
use super::staging::done_if_all_moved;
use crate::cuda::DevicePointer;
use crate::layout::{Layout, View};
use crate::link::Received;
use crate::mapping::host::COPY_STEP;
use crate::mapping::{MappedRange, Shareable};
use crate::memory::{Located, Location};
use crate::os::Span;
use crate::protocol::{ExportId, Exposed, Frame, GpuId, MAX_WINDOWS, Role, Violation, Window};
use crate::route::{FallbackCause, Path, Reason};

type Windows = SmallVec<[Window; 1]>;

/// A list is told to the peer piece by piece. With more pieces than this, that must cost less than the device ring's
/// second copy, so they have to average [`LONG_PIECE`].
const FEW_PIECES: usize = 1 << 14;
const LONG_PIECE: usize = 8 << 10;

/// Exposes a send buffer with its envelope, which saves a round trip, if that costs no export.
#[inline(always)]
pub(crate) fn expose_with_envelope(cx: &mut Cx, is_exportable: bool, peer_knows_layout: bool) -> Exposed {
    let buffer = &cx.transfer.buffer;
    if buffer.span.len == 0
        || !buffer.is_ready()
        || !(buffer.layout.as_ref().is_none_or(fits_envelope) || peer_knows_layout)
    {
        return Exposed::No;
    }
    if is_exportable || (cx.connection.is_same_process && buffer.gpu().is_some()) {
        let window = expose_if_mapped(cx, cx.connection.gpus.recent);
        return window
            .map_or(Exposed::No, |it| Exposed::InExport { export: it.export.get(), offset: it.offset.get() as usize });
    }
    if !can_expose_address(cx.connection, buffer) {
        return Exposed::No;
    }
    cx.transfer.in_flight.expose();
    Exposed::ByAddress { address: cx.transfer.buffer.span.address }
}

/// Whether the peer could read `buffer` through the kernel.
pub(super) fn can_expose_address(connection: &mut Connection, buffer: &Located) -> bool {
    buffer.plain_host().is_some() && connection.transport.local().is_some_and(|local| local.memory().is_some())
}

/// Exposes the bytes that will move, and gives the layout that picks them of the windows. From now on only the peer's
/// word, or its end, frees the buffer.
fn expose(cx: &mut Cx) -> Result<(Windows, Option<Layout>), Reason> {
    let exposed = if cx.transfer.buffer.is_list() {
        export_list(cx).map(|(windows, layout)| (windows, Some(layout)))
    } else if let Some(window) = expose_if_mapped(cx, cx.transfer.remote.gpu) {
        return Ok((smallvec![window], cx.transfer.buffer.layout.clone()));
    } else {
        export(cx, cx.transfer.extent()).map(|windows| (windows, cx.transfer.buffer.layout.clone()))
    };
    exposed.inspect(|_| cx.transfer.in_flight.expose()).map_err(|cause| cx.connection.note(cause))
}

/// A list has a window for each allocation that its members lie in, however many share that.
fn export_list(cx: &mut Cx) -> Result<(Windows, Layout), FallbackCause> {
    let (list, too_many) = (cx.transfer.buffer.view(), || FallbackCause::of(Reason::TooManyChunks)(""));
    let pieces = list.layout().map_or(1, |it| it.pieces().count());
    if pieces > FEW_PIECES.max(list.len() / LONG_PIECE) {
        return Err(too_many());
    }
    let mut buffers: Vec<Span> = list.buffers().collect();
    buffers.sort_unstable_by_key(|span| span.address);
    let (mut blocks, mut hulls, mut block_end) = (Vec::new(), Vec::<Span>::new(), 0);
    for buffer in buffers {
        let mut address = buffer.address.max(hulls.last().map_or(0, |hull| hull.end()));
        while address < buffer.end() {
            if address >= block_end {
                if hulls.len() == MAX_WINDOWS {
                    return Err(too_many());
                }
                block_end = if cx.connection.is_same_process {
                    // The driver refuses a copy across two allocations.
                    DevicePointer::query(address).ok().flatten().map_or(usize::MAX, |it| it.range.end())
                } else {
                    blocks.extend(shareable(cx, Span { address, len: 1 })?);
                    blocks[hulls.len()].span().end()
                };
                hulls.push(Span { address, len: 0 });
            }
            let hull = hulls.last_mut().expect("the block has one");
            address = buffer.end().min(block_end);
            hull.len = address - hull.address;
        }
    }
    let layout = list.within(&hulls).ok_or_else(too_many)?;
    if cx.connection.is_same_process {
        return Ok((hulls.iter().map(|it| Window::new(Window::SAME_PROCESS, it.address, it.len)).collect(), layout));
    }
    Ok((export_blocks(cx, &blocks, hulls)?, layout))
}

/// The frame that exposes our buffer, while its layout is going ahead of it.
#[derive(Default)]
pub(super) struct Exposing(Option<Box<(Telling, Windows)>>);

impl Exposing {
    /// Exposes the buffer, by an `Offer` or an `Accept`. A long layout takes [steps](Self::step).
    pub fn start(&mut self, cx: &mut Cx) -> Progress {
        match expose(cx) {
            Err(reason) => Progress::Retry(reason),
            Ok((windows, None)) => send_windows(cx, &windows),
            Ok((windows, Some(layout))) => {
                self.0 = Some(Box::new((Telling::new(&layout), windows)));
                Progress::More
            }
        }
    }

    /// `None` if there is nothing to send.
    #[inline]
    pub fn step(&mut self, cx: &mut Cx) -> Option<Progress> {
        self.0.as_ref()?;
        self.tell(cx)
    }

    #[cold]
    fn tell(&mut self, cx: &mut Cx) -> Option<Progress> {
        if !self.0.as_mut()?.0.step(cx) {
            return Some(Progress::NoRoom);
        }
        Some(send_windows(cx, &self.0.take()?.1))
    }
}

fn send_windows(cx: &mut Cx, windows: &[Window]) -> Progress {
    if cx.transfer.role == Role::Recv {
        return cx.send_accept(windows);
    }
    cx.connection.send_with(Frame::Offer { id: cx.message() }, windows.as_bytes());
    Progress::Wait
}

/// Exposes the buffer if the peer can reach it already, in one piece.
#[inline(always)]
fn expose_if_mapped(cx: &mut Cx, their_gpu: Option<GpuId>) -> Option<Window> {
    let (span, exports) = (cx.transfer.extent(), &mut cx.connection.exports);
    let window = if cx.connection.is_same_process {
        Window::new(Window::SAME_PROCESS, span.address, span.len)
    } else {
        let (window, export_ref) = match cx.transfer.buffer.location {
            Location::Device { buffer_id, .. } => exports.export_again(buffer_id, Some(their_gpu?), span),
            _ => exports.export_again(cx.resources.shared_host.containing(span)?.id, None, span),
        }?;
        cx.transfer.export_refs.push(export_ref);
        window
    };
    cx.transfer.in_flight.expose();
    Some(window)
}

/// Has the peer map the allocations under `span`, which is memory of the same kind as the transfer's buffer.
pub(super) fn export(cx: &mut Cx, span: Span) -> Result<Windows, FallbackCause> {
    let blocks = shareable(cx, span)?;
    export_blocks(cx, &blocks, iter::repeat(span))
}

fn shareable(Cx { transfer, resources, .. }: &Cx, span: Span) -> Result<SmallVec<[Shareable; 1]>, FallbackCause> {
    if let Some(gpu) = transfer.buffer.gpu() {
        return Shareable::on_device(&resources.gpus[gpu].gpu, span);
    }
    let block = resources.shared_host.containing(span).ok_or_else(|| FallbackCause::of(Reason::NotExportable)(""))?;
    Ok(smallvec![Shareable::Host(block.clone())])
}

/// Has the peer map each block, and exposes its part of the span that goes with it.
fn export_blocks(
    Cx { transfer, connection: Connection { exports, transport, .. }, resources }: &mut Cx,
    blocks: &[Shareable],
    spans: impl IntoIterator<Item = Span>,
) -> Result<Windows, FallbackCause> {
    let their_gpu = transfer.remote.gpu;
    if their_gpu.is_some() && !blocks.iter().all(|block| exports.has(block, their_gpu)) {
        // A peer cannot open an allocation while it still maps a freed one at the same addresses.
        exports.revoke_freed(&mut **transport);
        resources.schedule_sweep();
    }
    let mut windows = Windows::new();
    for (block, span) in blocks.iter().zip(spans) {
        let (window, export_ref) = exports.export_range(&mut **transport, block, their_gpu, span)?;
        transfer.export_refs.push(export_ref);
        windows.push(window);
    }
    Ok(windows)
}

/// Checks that the receiver may ask for a route on which one side maps the other's memory.
pub(super) fn check_mapping_is_allowed(cx: &Cx) -> Result<(), Violation> {
    let (on_device, remote) = (cx.transfer.buffer.is_on_device(), cx.transfer.remote);
    // Under another path's name, the peer could have memory shared that `GDRT_PATHS` keeps private.
    let is_named_rightly = cx.transfer.route.path == if on_device { Path::CudaIpc } else { Path::Host };
    let is_possible = cx.connection.capabilities.is_local && on_device == remote.on_device && !remote.bounced;
    if is_named_rightly && is_possible { Ok(()) } else { Err(Violation::BAD_ACCEPTANCE) }
}

/// Checks that IPC works between the transfer's two GPUs, if it has two.
#[inline]
pub(super) fn check_gpus(cx: &mut Cx) -> Result<(), Reason> {
    cx.connection.check_ipc(cx.resources, cx.transfer.buffer.gpu().zip(cx.transfer.remote.gpu))
}

/// At the receiver: acts on a frame that is not the current way's own, where the sender may decline that way.
pub(super) fn on_decline_or_other(cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
    let (Frame::Decline { reason, .. }, 0) = (frame, cx.transfer.cursor.moved()) else {
        return cx.on_other_frame(frame, payload);
    };
    cx.transfer.in_flight.end_exposure();
    cx.transfer.remote.bounced |= reason == Reason::StreamOrdered;
    cx.connection.learn(cx.transfer.buffer.gpu(), cx.transfer.remote.gpu, Some(reason))?;
    Ok(Progress::Retry(reason))
}

/// What is left to copy of the peer's buffer.
#[derive(Default)]
pub(crate) struct MappedBuffer {
    /// The last comes first.
    parts: SmallVec<[MappedRange; 1]>,
    /// All the bytes in those parts, if either buffer has a layout.
    view: Option<Box<View>>,
}

impl MappedBuffer {
    /// Looks up the buffer that the peer has exposed, and tells why not if that cannot be copied with our buffer.
    #[inline]
    pub fn find(
        &mut self,
        cx: &Cx,
        windows: &[Window],
        layout: Option<&Layout>,
    ) -> Result<Result<(), Reason>, Violation> {
        let (len, needed) =
            (windows.iter().try_fold(0u64, |sum, it| sum.checked_add(it.len.get())), cx.transfer.cursor.len());
        if len != Some(layout.map_or(needed, |it| it.extent().len()) as u64)
            || layout.is_some_and(|it| it.len() < needed)
        {
            return Err(Violation("an exposed buffer has the wrong length"));
        }
        *self = Self::default();
        for window in windows.iter().rev() {
            match cx.connection.imports.range(*window, cx.transfer.buffer.gpu(), cx.connection.is_same_process)? {
                Some(part) => self.parts.push(part),
                None => return Ok(Err(Reason::ImportFailed)),
            }
        }
        if layout.is_some() || cx.transfer.buffer.layout.is_some() {
            let spans: SmallVec<[Span; 1]> = self.parts.iter().rev().map(|part| part.span).collect();
            let Some(view) = View::across(&spans, layout) else { return Ok(Err(Reason::TooManyChunks)) };
            self.view = Some(Box::new(view.up_to(needed)));
        }
        Ok(Ok(()))
    }

    /// As [`find`](Self::find) and then [`start`](Self::start), for a buffer that came with its envelope. `None` if it
    /// is not mapped.
    #[inline(always)]
    pub fn start_from(&mut self, cx: &mut Cx, export: ExportId, offset: usize) -> Option<Progress> {
        if cx.transfer.remote.has_layout || cx.transfer.buffer.layout.is_some() {
            return self.start_from_layout(cx, export, offset);
        }
        let (gpu, window) = (cx.transfer.buffer.gpu(), Window::new(export, offset, cx.transfer.cursor.len()));
        let part = cx.connection.imports.range(window, gpu, cx.connection.is_same_process).ok()??;
        let Some(gpu) = gpu else {
            self.parts.push(part);
            return Some(Progress::More);
        };
        copy_with_peer(cx, gpu, part.span, Held::Mapping(part));
        Some(Progress::Done)
    }

    #[inline(never)]
    fn start_from_layout(&mut self, cx: &mut Cx, export: ExportId, offset: usize) -> Option<Progress> {
        let layout = cx.transfer.layouts.as_ref().and_then(|it| it.announced.as_ref());
        let len = layout.map_or(cx.transfer.cursor.len(), |it| it.extent().len());
        self.find(cx, &[Window::new(export, offset, len)], layout).ok()?.ok()?;
        Some(self.start(cx))
    }

    /// Issues all copies to or from a device buffer. A host buffer is copied in [steps](Self::step).
    #[inline]
    pub fn start(&mut self, cx: &mut Cx) -> Progress {
        let Some(gpu) = cx.transfer.buffer.gpu() else { return Progress::More };
        if let Some(view) = self.view.take() {
            copy_view_with_peer(
                cx.transfer,
                (cx.connection, cx.resources),
                gpu,
                *view,
                Held::Mappings(self.parts.drain(..).collect()),
            );
        }
        while let Some(part) = self.parts.pop() {
            copy_with_peer(cx, gpu, part.span, Held::Mapping(part));
        }
        done_if_all_moved(cx.transfer)
    }

    pub fn step(&mut self, cx: &mut Cx) -> Progress {
        let is_send = cx.transfer.role == Role::Send;
        if let Some(view) = &self.view {
            let (moved, ours) = (cx.transfer.cursor.moved(), cx.transfer.take_view(COPY_STEP));
            let theirs = view.part(moved, ours.len());
            // SAFETY: both are valid host memory, and the peer keeps its buffer until it hears that we are done.
            unsafe { if is_send { theirs.copy_from(&ours) } else { ours.copy_from(&theirs) } };
        } else {
            let Some(part) = self.parts.last_mut() else { return Progress::Wait };
            let ours = cx.transfer.cursor.take(part.span.len.min(COPY_STEP));
            let theirs = part.span.part(0, ours.len);
            // SAFETY: as above.
            unsafe { if is_send { theirs.copy_from(ours) } else { ours.copy_from(theirs) } };
            part.span = part.span.part(ours.len, part.span.len - ours.len);
            self.parts.retain(|part| part.span.len > 0);
        }
        if cx.transfer.cursor.is_done() { Progress::Done } else { Progress::More }
    }
}
