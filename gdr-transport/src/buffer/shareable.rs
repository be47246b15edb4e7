//! cudarc slices in memory that a peer can map.
//!
//! cudarc frees a slice with `cuMemFreeAsync`, and the driver gives `cuMemAlloc` memory back only when that stream is next
//! synchronised. Nothing tells the library of the drop, so it counts what it allocates on each stream, and synchronises
//! the stream when that has come to much.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr, ValidAsZeroBits};
use parking_lot::Mutex;

use super::cudarc::{failed, keep_current_context, queue_outside_capture};
use crate::config::Size;
use crate::cuda::{DeviceMemory, Gpu, Queue, StreamId, synchronize_unless_stalled};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};

/// How many bytes may be allocated on a stream before it is synchronised.
const BOUND: usize = 256 << 20;
/// How long a call past the bound waits for its stream while a step is outstanding.
const PATIENCE: Duration = Duration::from_millis(50);
/// How long a call that lacks memory waits for each stream while a step is outstanding, and then for peers to unmap.
const PATIENCE_WITHOUT_MEMORY: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The streams that slices have been allocated on. No driver call is made under this lock.
static STREAMS: Mutex<Vec<Account>> = Mutex::new(Vec::new());

struct Account {
    id: StreamId,
    stream: Source,
    /// The bytes allocated since the library last synchronised the stream.
    allocated: usize,
    /// The value of `allocated` at which it next tries. A stall doubles it, so a step that never passes costs little.
    limit: usize,
}

/// A way back to a stream that keeps neither it nor its CUDA context alive.
#[derive(Clone)]
enum Source {
    /// cudarc makes a new value each time it is asked for the default stream.
    DefaultOf(Weak<CudaContext>),
    Other(Weak<CudaStream>),
}

impl Source {
    fn of(stream: &Arc<CudaStream>) -> Self {
        if stream.cu_stream().is_null() {
            Self::DefaultOf(Arc::downgrade(stream.context()))
        } else {
            Self::Other(Arc::downgrade(stream))
        }
    }

    fn is_alive(&self) -> bool {
        match self {
            Self::DefaultOf(context) => context.strong_count() > 0,
            Self::Other(stream) => stream.strong_count() > 0,
        }
    }

    fn upgrade(&self) -> Option<Arc<CudaStream>> {
        match self {
            Self::DefaultOf(context) => context.upgrade().map(|context| context.default_stream()),
            Self::Other(stream) => stream.upgrade(),
        }
    }
}

pub(crate) fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
    engine: &Engine,
    stream: &Arc<CudaStream>,
    len: usize,
) -> Result<CudaSlice<T>> {
    engine.check_process()?;
    let size = size_of::<T>();
    let Some(bytes) = len.checked_mul(size).filter(|bytes| isize::try_from(*bytes).is_ok()) else {
        let text = format_args!("cannot allocate {len} elements of {size} bytes: that is more than the address space");
        return Err(Error::new(ErrorKind::InvalidArgument, text));
    };
    let (gpu, queue) = queue_outside_capture(stream, "allocate")?;
    let id = queue.id()?;
    if with_account(id, stream, |account| account.allocated >= account.limit) {
        reclaim(&queue, stream, PATIENCE)?;
    }
    let memory = allocate(engine, &gpu, bytes)?;
    with_account(id, stream, |account| account.allocated += memory.span().len);

    // cudarc reports an earlier failure of its own in its next call, and the upgrade would panic on that.
    stream.context().bind_to_thread().map_err(failed("allocate"))?;
    // SAFETY: the memory is long enough and has no other owner, and it is zeroed before anything can read it.
    let mut slice = unsafe { stream.upgrade_device_ptr(memory.leak() as u64, len) };
    stream.memset_zeros(&mut slice).map_err(failed("zero the new slice"))?;
    Ok(slice)
}

fn allocate(engine: &Engine, gpu: &Arc<Gpu>, bytes: usize) -> Result<DeviceMemory> {
    let mut deadline = None;
    loop {
        let error = match engine.alloc_on(gpu, bytes) {
            Ok(memory) => return Ok(memory),
            Err(error) => error,
        };
        let remedy = match deadline {
            _ if !error.is_out_of_memory() => "",
            None => {
                reclaim_everywhere();
                deadline = Some(Instant::now() + PATIENCE_WITHOUT_MEMORY);
                continue;
            }
            // A peer that has mapped a freed slice keeps its memory until the next check of the exports.
            Some(deadline) if Instant::now() < deadline => {
                thread::sleep(RETRY_INTERVAL);
                continue;
            }
            Some(_) => "; if slices were dropped on a stream that waits or is gone, synchronise the CUDA context",
        };
        let text = format_args!("cannot allocate {} on GPU {}: {error}{remedy}", Size(bytes), gpu.ordinal);
        return Err(Error::new(ErrorKind::Cuda, text));
    }
}

/// Has the driver give back the slices that were dropped on `stream`, unless a step holds that up. `queue` is on it.
fn reclaim(queue: &Queue, stream: &Arc<CudaStream>, patience: Duration) -> Result<()> {
    let is_synchronized = synchronize_unless_stalled(queue, patience)?;
    with_account(queue.id()?, stream, |account| {
        if is_synchronized {
            account.allocated = 0;
        }
        account.limit = account.allocated.saturating_mul(2).max(BOUND);
    });
    Ok(())
}

fn reclaim_everywhere() {
    let sources: Vec<_> = STREAMS.lock().iter().map(|account| account.stream.clone()).collect();
    for stream in sources.iter().filter_map(Source::upgrade) {
        let _restore = keep_current_context(&stream);
        // A stream that is capturing or has failed gives nothing back, which the allocation then reports.
        if let Ok((_gpu, queue)) = queue_outside_capture(&stream, "allocate") {
            _ = reclaim(&queue, &stream, PATIENCE_WITHOUT_MEMORY);
        }
        // This may be the last reference, and cudarc's drop makes the stream's context current.
        drop(stream);
    }
}

fn with_account<R>(id: StreamId, stream: &Arc<CudaStream>, change: impl FnOnce(&mut Account) -> R) -> R {
    let mut accounts = STREAMS.lock();
    let index = accounts.iter().position(|account| account.id == id).unwrap_or_else(|| {
        accounts.retain(|account| account.stream.is_alive());
        accounts.push(Account { id, stream: Source::of(stream), allocated: 0, limit: BOUND });
        accounts.len() - 1
    });
    accounts[index].stream = Source::of(stream);
    change(&mut accounts[index])
}
