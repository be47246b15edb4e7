//! The halo exchange of a grid.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use gdr_transport::{Halo, RawBuffer, Stream};

use crate::arguments::{buffer, const_array, output, required};
use crate::boundary::{Failure, Result, call, call_or};
use crate::context::{Home, gdrt_context};
use crate::endpoint::gdrt_endpoint;
use crate::status::gdrt_status;

/// The exchange of a device grid's faces with the neighbouring ranks, straight from and into the grid, in two launches.
///
/// The grid is a row-major array whose outermost layers are its halo. Each exchange fills those with the neighbours'
/// adjoining layers. Edges and corners of the halo are left alone, and so is a side with no neighbour.
pub struct gdrt_halo {
    home: Arc<Home>,
    halo: Halo<RawBuffer>,
}

/// Sets a halo exchange up, and waits until all neighbours have too. Ranks with several open them in the same order.
///
/// `grid` has `len` bytes, in elements of `element` bytes. For each of the `dimensions`, `shape` has its length with the
/// halo, and `widths` how many layers at each end are halo. `neighbours` has two for each, as `gdrt_world_neighbours`
/// gives them. One rank may be several neighbours, or its own. The grid must stay allocated as a channel's buffer must.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_halo_open(
    context: Option<&gdrt_context>,
    grid: *mut c_void,
    len: usize,
    element: usize,
    dimensions: usize,
    shape: *const usize,
    widths: *const usize,
    neighbours: *const *mut gdrt_endpoint,
    out: Option<&mut MaybeUninit<*mut gdrt_halo>>,
) -> gdrt_status {
    call(|| {
        let (out, home) = (output(out, "out", ptr::null_mut())?, &required(context, "context")?.home);
        // SAFETY: the C contract.
        let (grid, shape, widths, neighbours) = unsafe {
            let neighbours = const_array(neighbours.cast::<[Option<&gdrt_endpoint>; 2]>(), dimensions, "neighbours")?;
            let list = |first, name| const_array(first, dimensions, name);
            (buffer(grid, len)?, list(shape, "shape")?, list(widths, "widths")?, neighbours)
        };
        let peer = |endpoint: &gdrt_endpoint| match Arc::ptr_eq(&endpoint.home, home) {
            true => endpoint.peer().cloned(),
            false => Err(Failure::invalid("a neighbour is an endpoint of another context")),
        };
        let both = |[lower, upper]: &[Option<_>; 2]| Ok([lower.map(peer).transpose()?, upper.map(peer).transpose()?]);
        let neighbours = neighbours.iter().map(both).collect::<Result<Vec<_>>>()?;
        let halo = Halo::open_of(element, grid, shape, widths, &neighbours)?;
        *out = home.adopt(gdrt_halo { home: Arc::clone(home), halo });
        Ok(())
    })
}

/// Exchanges all faces after the work that is on `stream`, a `cudaStream_t` or `CUstream`, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_halo_exchange(halo: Option<&gdrt_halo>, stream: *mut c_void) -> gdrt_status {
    // SAFETY: the C contract.
    call(|| Ok(required(halo, "halo")?.halo.exchange(unsafe { Stream::from_raw(stream) })?))
}

/// Enqueues one exchange on `stream`, which may be capturing a graph. Later work there sees the new halo.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_halo_start(halo: Option<&gdrt_halo>, stream: *mut c_void) -> gdrt_status {
    // SAFETY: the C contract.
    call(|| Ok(required(halo, "halo")?.halo.start(unsafe { Stream::from_raw(stream) })?))
}

/// Fails if an exchange has gone without a face, because a neighbour has died or closed. The stream goes on in that
/// case, so call this after synchronising and before trusting the results.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_halo_check(halo: Option<&gdrt_halo>) -> gdrt_status {
    call(|| Ok(required(halo, "halo")?.halo.check()?))
}

/// Frees the halo exchange. Queued exchanges and graphs keep its channels open, and go on using the grid. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_halo_destroy(halo: *mut gdrt_halo) {
    call_or((), || {
        // SAFETY: the C contract.
        if let Some(home) = unsafe { halo.as_ref() }.map(|it| Arc::clone(&it.home)) {
            home.disown(halo);
        }
        Ok(())
    });
}
