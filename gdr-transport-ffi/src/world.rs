//! Jobs of many ranks.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{io, ptr};

use gdr_transport::World;

use crate::arguments::{array, const_array, output, required};
use crate::boundary::{Failure, Result, call, call_or, one_line};
use crate::context::{Home, gdrt_context};
use crate::endpoint::gdrt_endpoint;
use crate::status::gdrt_status;

/// The ranks of a job, with an endpoint for each.
pub struct gdrt_world {
    pub(crate) home: Arc<Home>,
    pub(crate) world: World,
    launcher: CString,
}

/// Gathers `len` bytes at `mine` from every rank into `all`, in rank order, as `MPI_Allgather` does. Returns 0 on
/// success.
pub type gdrt_all_gather =
    Option<unsafe extern "C" fn(user: *mut c_void, mine: *const c_void, all: *mut c_void, len: usize) -> c_int>;

pub(crate) fn adopt(home: &Arc<Home>, world: World) -> *mut gdrt_world {
    let launcher = one_line(world.launcher());
    home.adopt(gdrt_world { home: Arc::clone(home), world, launcher })
}

pub(crate) fn from_int(value: c_int, name: &str) -> Result<usize> {
    usize::try_from(value).map_err(|_| Failure::invalid(format_args!("the argument \"{name}\" is negative: {value}")))
}

fn to_int(value: usize) -> c_int {
    c_int::try_from(value).expect("a world's size is bounded far below this")
}

/// Joins the job that a launcher started: by PMIx, by PMI-1 or through a root address. Every rank must call it.
///
/// A process that no launcher started is rank 0 of 1.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_join(
    context: Option<&gdrt_context>,
    out: Option<&mut MaybeUninit<*mut gdrt_world>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null_mut())?;
        let home = &required(context, "context")?.home;
        *out = adopt(home, World::join(&home.context)?);
        Ok(())
    })
}

/// Makes a world through the caller's own all-gather, which is called once, on this thread, with `user`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_create(
    context: Option<&gdrt_context>,
    rank: c_int,
    size: c_int,
    all_gather: gdrt_all_gather,
    user: *mut c_void,
    out: Option<&mut MaybeUninit<*mut gdrt_world>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null_mut())?;
        let (home, all_gather) = (&required(context, "context")?.home, required(all_gather, "all_gather")?);
        let gather = |mine: &[u8], all: &mut [u8]| {
            // SAFETY: `all` has room for every rank's bytes.
            match unsafe { all_gather(user, mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len()) } {
                0 => Ok(()),
                code => Err(io::Error::other(format!("the callback returned {code}"))),
            }
        };
        let (rank, size) = (from_int(rank, "rank")?, from_int(size, "size")?);
        *out = adopt(home, World::with_all_gather(&home.context, rank, size, gather)?);
        Ok(())
    })
}

/// This process's rank, or -1 if `world` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_rank(world: Option<&gdrt_world>) -> c_int {
    call_or(-1, || Ok(to_int(required(world, "world")?.world.rank())))
}

/// The number of ranks, or -1 if `world` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_size(world: Option<&gdrt_world>) -> c_int {
    call_or(-1, || Ok(to_int(required(world, "world")?.world.size())))
}

/// This process's place among the ranks on its host, for choosing a GPU, or -1 if `world` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_local_rank(world: Option<&gdrt_world>) -> c_int {
    call_or(-1, || Ok(to_int(required(world, "world")?.world.local_rank())))
}

/// How the ranks found each other, or NULL if `world` is. The text lives as long as the world.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_launcher(world: Option<&gdrt_world>) -> *const c_char {
    call_or(ptr::null(), || Ok(required(world, "world")?.launcher.as_ptr()))
}

/// Gives the endpoint for a rank, which may be this one, connecting on first use. The context owns it.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_endpoint(
    world: Option<&gdrt_world>,
    rank: c_int,
    out: Option<&mut MaybeUninit<*mut gdrt_endpoint>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null_mut())?;
        let gdrt_world { home, world, .. } = required(world, "world")?;
        *out = home.handle_for(world.endpoint(from_int(rank, "rank")?)?);
        Ok(())
    })
}

/// Gives this rank's neighbours in a Cartesian grid of all ranks, for `gdrt_halo_open`. `ranks` has how many lie along
/// each of the `dimensions`, of which the last runs fastest, as in MPI. An axis wraps around if its `periodic` is not 0.
/// Every rank calls it, and it fails on all unless they give the same arguments.
///
/// `out` gets two for each axis: the endpoints beyond its lower and its upper end, or NULL. The context owns them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_neighbours(
    world: Option<&gdrt_world>,
    dimensions: usize,
    ranks: *const c_int,
    periodic: *const c_int,
    out: *mut *mut gdrt_endpoint,
) -> gdrt_status {
    call(|| {
        // SAFETY: the C contract.
        let (out, ranks, periodic) = unsafe {
            let out = array(out.cast::<[MaybeUninit<*mut gdrt_endpoint>; 2]>(), dimensions, "out")?.as_flattened_mut();
            (out, const_array(ranks, dimensions, "ranks")?, const_array(periodic, dimensions, "periodic")?)
        };
        out.fill(MaybeUninit::new(ptr::null_mut()));
        let gdrt_world { home, world, .. } = required(world, "world")?;
        let ranks = ranks.iter().map(|count| from_int(*count, "ranks")).collect::<Result<Vec<_>>>()?;
        let neighbours = world.neighbours(ranks, periodic.iter().map(|it| *it != 0).collect::<Vec<_>>())?;
        for (place, endpoint) in out.iter_mut().zip(neighbours.into_iter().flatten()) {
            place.write(endpoint.map_or(ptr::null_mut(), |endpoint| home.handle_for(endpoint)));
        }
        Ok(())
    })
}

/// The rank of a peer, such as a transfer's, or -1 if it is not of this world or an argument is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_rank_of(world: Option<&gdrt_world>, endpoint: Option<&gdrt_endpoint>) -> c_int {
    call_or(-1, || {
        let (world, endpoint) = (required(world, "world")?, required(endpoint, "endpoint")?);
        let id = endpoint.id().filter(|_| Arc::ptr_eq(&world.home, &endpoint.home));
        let rank = id.and_then(|id| world.world.rank_of(id));
        rank.map(to_int).ok_or_else(|| Failure::invalid("the endpoint is not a rank of this world"))
    })
}

/// Waits until every rank has called it, however long that takes. It fails if a rank has left or died instead.
///
/// It does not wait for transfers. Closing the context ends it, and counts as leaving.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_world_barrier(world: Option<&gdrt_world>) -> gdrt_status {
    call(|| Ok(required(world, "world")?.world.barrier()?))
}

/// Frees the world. The endpoints that it gave stay open. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_destroy(world: *mut gdrt_world) {
    call_or((), || {
        // SAFETY: the C contract.
        if let Some(home) = unsafe { world.as_ref() }.map(|it| Arc::clone(&it.home)) {
            home.disown(world);
        }
        Ok(())
    });
}
