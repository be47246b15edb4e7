//! The halo exchange of one grid, as a channel out of and into each of its faces.

use std::fmt;
use std::sync::Arc;

use super::Channel;
use crate::buffer::{RecvBuffer, Stream};
use crate::cuda::Gpu;
use crate::endpoint::Endpoint;
use crate::engine::Params;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::bounce::cannot_copy;
use crate::gpu::mailbox::Side;
use crate::layout::Layout;
use crate::memory::{BufferRef, Placed};
use crate::protocol::Role;
use crate::report::Transfer;

/// The tag of the channel out of the first face. It is far from any that a program would choose.
const FIRST_TAG: u64 = 0xa10f_ace5_9d27_c400;
/// A large odd number. The digest of a shape goes to the peer, so no hasher will do that may vary between builds.
const DIGEST_BASE: u64 = 0x9e37_79b9_7f4a_7c15;

/// The exchange of a device grid's faces with the neighbouring ranks, straight from and into the grid.
///
/// The grid is a row-major array whose outermost layers are its *halo*. Each exchange fills those with the neighbours'
/// adjoining layers. Up to eight faces take two launches. Edges and corners of the halo are left alone, and so is a side with no neighbour.
///
/// ```no_run
/// # #[cfg(feature = "cudarc-0-19")]
/// # fn run(world: &gdr_transport::World, stream: &std::sync::Arc<cudarc::driver::CudaStream>)
/// # -> Result<(), Box<dyn std::error::Error>> {
/// let neighbours = world.neighbours([2, 2, 1], [true; 3])?; // ranks along each axis, and whether it is periodic
/// let grid = stream.alloc_zeros::<f64>(130 * 130 * 130)?;
/// let halo = gdr_transport::Halo::open::<f64>(grid, [130; 3], [1; 3], &neighbours)?;
/// for _ in 0..1000 {
///     // Launch a kernel on `halo.grid_mut()`, and then:
///     halo.start(stream)?;
/// }
/// stream.synchronize()?;
/// halo.check()?;
/// # Ok(())
/// # }
/// ```
///
/// It is made of [`Channel`]s, and is ordered, closed and kept alive as they are.
#[must_use = "dropping a halo exchange closes it"]
pub struct Halo<B> {
    /// For each face, the one out and then the one in.
    channels: Vec<Channel<Arc<B>>>,
    grid: Arc<B>,
    gpu: Arc<Gpu>,
}

/// One direction of a face.
struct FaceEnd<'a> {
    peer: &'a Endpoint,
    side: Side,
    tag: u64,
    layout: Layout,
    /// Two faces of one length but of different shapes would mix up their rows.
    shape_digest: u64,
    axis: usize,
    is_upper: bool,
}

impl<B: RecvBuffer + Send + Sync + 'static> Halo<B> {
    /// Sets the exchange up, and waits until all neighbours have too. Ranks with several open them in the same order.
    ///
    /// `grid` holds elements of `T`. For each axis, `shape` has its length with the halo, `widths` how many layers at
    /// each end are halo, and `neighbours` the ranks beyond its lower and its upper end, as
    /// [`World::neighbours`](crate::World::neighbours) gives them. One rank may be several neighbours, or its own.
    pub fn open<T>(
        grid: B,
        shape: impl AsRef<[usize]>,
        widths: impl AsRef<[usize]>,
        neighbours: &[[Option<Endpoint>; 2]],
    ) -> Result<Self> {
        Self::open_of(size_of::<T>(), grid, shape.as_ref(), widths.as_ref(), neighbours)
    }

    /// As [`open`](Self::open), for elements of `element` bytes. It is for the C library.
    #[doc(hidden)]
    pub fn open_of(
        element: usize,
        mut grid: B,
        shape: &[usize],
        widths: &[usize],
        neighbours: &[[Option<Endpoint>; 2]],
    ) -> Result<Self> {
        let ends = face_ends(element, shape, widths, neighbours)?;
        // The faces share their launches, so one channel orders them all with cudarc's calls.
        let mut tracking = grid.tracking();
        let (gpu, placed) = grid.describe_mut(|it| -> Result<_> {
            Ok((gpu_of(it, element, shape)?, ends.iter().map(|end| end.place(it)).collect::<Result<Vec<_>>>()?))
        })?;
        let grid = Arc::new(grid);
        let open = |(end, placed): (&FaceEnd, Placed)| {
            let params = Params { tag: end.tag, ..Params::default() };
            Channel::open(end.peer, end.side, params, end.shape_digest, Arc::clone(&grid), tracking.take(), Ok(placed))
        };
        let channels: Vec<_> = ends.iter().zip(placed).map(open).collect();
        // All are waited for after a failure too, since a neighbour would wait for ever for an end that was withdrawn.
        let matched =
            ends.iter().zip(&channels).map(|(end, it)| it.matched().map(drop).map_err(|error| end.name_in(error)));
        matched.fold(Ok(()), Result::and).map(|()| Self { channels, grid, gpu })
    }
}

impl<B> Halo<B> {
    /// Exchanges all faces after the work that is on `stream`, and waits for that.
    pub fn exchange<'a>(&self, stream: impl Into<Stream<'a>>) -> Result<()> {
        let stream = stream.into();
        let queue = Placed::queue(&self.gpu, stream.raw)?;
        if queue.capture()?.is_some() {
            return Err(invalid(format_args!("the stream is being captured and cannot be waited for; use start")));
        }
        self.start(stream)?;
        queue.synchronize().map_err(cannot_copy)?;
        self.check()
    }

    /// Puts one exchange on `stream`, which may be capturing a graph, and returns. Later work there sees the new halo.
    pub fn start<'a>(&self, stream: impl Into<Stream<'a>>) -> Result<()> {
        Channel::start_all(&self.channels, stream)
    }

    /// Fails if an exchange has gone without a face, because a neighbour has died or closed. The stream goes on in that
    /// case, so call this once it has been waited for, and before trusting the results.
    pub fn check(&self) -> Result<()> {
        self.channels.iter().try_for_each(|channel| channel.core()?.steps().map(drop))
    }

    /// How each face comes in, by axis and with the lower first. Sides with no neighbour are left out.
    pub fn faces(&self) -> Result<Vec<Transfer>> {
        self.channels.iter().skip(1).step_by(2).map(Channel::matched).collect()
    }

    /// The grid, to pass to kernels. They may touch it wherever the stream orders them against the exchanges.
    pub fn grid(&self) -> &B {
        &self.grid
    }
}

#[cfg(feature = "cudarc-0-19")]
impl<T> Halo<cudarc::driver::CudaSlice<T>> {
    /// The grid, for kernels and cudarc's calls that write it. It is a view, so that the memory cannot be replaced.
    pub fn grid_mut(&mut self) -> cudarc::driver::CudaViewMut<'_, T> {
        // SAFETY: the slice stays as it is, and the channels only keep it alive.
        unsafe { &mut *Arc::as_ptr(&self.grid).cast_mut() }.as_view_mut()
    }
}

impl<B> fmt::Debug for Halo<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Halo").field(&self.channels).finish()
    }
}

impl FaceEnd<'_> {
    fn place(&self, grid: BufferRef) -> Result<Placed> {
        let role = if self.side == Side::Sending { Role::Send } else { Role::Recv };
        let placed = self.peer.context().engine().place(grid.picked_by(Some(&self.layout), role)?, None)?;
        // A face of one piece keeps its layout, so that it shares the launches of the others.
        Ok(Placed { layout: Some(self.layout.clone()), ..placed })
    }

    fn name_in(&self, error: Error) -> Error {
        let (axis, end) = (self.axis, if self.is_upper { "upper" } else { "lower" });
        error.within(format_args!("cannot open the halo exchange at the {end} end of axis {axis}"))
    }
}

/// The axis of the face that has `tag`, if that is a halo's.
pub(super) fn axis_of(tag: u64) -> Option<u8> {
    u8::try_from(tag.wrapping_sub(FIRST_TAG) / 2).ok()
}

fn face_ends<'a>(
    element: usize,
    shape: &[usize],
    widths: &[usize],
    neighbours: &'a [[Option<Endpoint>; 2]],
) -> Result<Vec<FaceEnd<'a>>> {
    if widths.len() != shape.len() || neighbours.len() != shape.len() {
        let (shape, widths, neighbours) = (shape.len(), widths.len(), neighbours.len());
        return Err(invalid(format_args!(
            "its shape, widths and neighbours have {shape}, {widths} and {neighbours} axes"
        )));
    }
    if let Some(axis) = (0..shape.len()).find(|axis| shape[*axis] / 3 < widths[*axis]) {
        let (len, width) = (shape[axis], widths[axis]);
        return Err(invalid(format_args!(
            "axis {axis} has {len} layers, and needs {width} of halo at each end and as many between them"
        )));
    }
    let inner: Vec<usize> = shape.iter().zip(widths).map(|(len, width)| len - 2 * width).collect();
    let mut ends = Vec::<FaceEnd>::new();
    for (axis, is_upper) in (0..shape.len()).flat_map(|axis| [(axis, false), (axis, true)]) {
        let width = widths[axis];
        let Some(peer) = neighbours[axis][usize::from(is_upper)].as_ref().filter(|_| width > 0) else { continue };
        if ends.first().is_some_and(|first| !std::ptr::eq(first.peer.context().engine(), peer.context().engine())) {
            return Err(invalid(format_args!("its neighbours are endpoints of different contexts")));
        }
        let (mut start, mut size) = (widths.to_vec(), inner.clone());
        size[axis] = width;
        let shape_digest = size.iter().fold(0, |digest: u64, len| digest.wrapping_mul(DIGEST_BASE) ^ *len as u64);
        let mut add = |side, tag, first_layer| {
            start[axis] = first_layer;
            let layout = Layout::subarray_of(element, shape, &start, &size);
            layout.map(|layout| ends.push(FaceEnd { peer, side, tag, layout, shape_digest, axis, is_upper }))
        };
        let (edge, halo) = if is_upper { (inner[axis], inner[axis] + width) } else { (width, 0) };
        // What leaves by one face comes in by the neighbour's opposite one, which keeps apart two faces to one rank.
        let tag = FIRST_TAG + 2 * axis as u64 + u64::from(is_upper);
        add(Side::Sending, tag, edge)?;
        add(Side::Receiving, tag ^ 1, halo)?;
    }
    Ok(ends)
}

/// Checks that the grid is device memory of just the length that its shape says.
fn gpu_of(grid: BufferRef, element: usize, shape: &[usize]) -> Result<Arc<Gpu>> {
    let len = shape.iter().try_fold(element, |len, count| len.checked_mul(*count));
    if len != Some(grid.span.len) || grid.span.len == 0 {
        return Err(invalid(format_args!(
            "the grid has {} bytes, and is no array of {shape:?} elements of {element} bytes; the shape includes the halo",
            grid.span.len
        )));
    }
    let Some(pointer) = (!grid.known_host).then(|| grid.query()).transpose()?.flatten() else {
        return Err(invalid(format_args!(
            "the grid is in host memory; send and receive its faces with layouts instead"
        )));
    };
    Gpu::open(pointer.ordinal, pointer.context.or(grid.streams[0].and_then(|stream| stream.context)))
        .map_err(Error::from)
}

fn invalid(problem: fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidArgument, format_args!("cannot exchange the halo: {problem}"))
}
