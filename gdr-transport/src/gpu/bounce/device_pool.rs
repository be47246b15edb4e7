//! Device memory for the bounce buffers of long sends, which a receiver on this host maps and reads.
//!
//! An arena is kept for as long as the pool, since peers keep it mapped.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::cuda::{DeviceMemory, Gpu, IpcHandle, export_legacy};
use crate::error::{Error, Result};
use crate::log;
use crate::os::{self, Ranges, Span};
use crate::route::CostModel;

/// The least that is allocated at once. Each arena costs a peer a mapping, so messages share them.
const ARENA_LEN: usize = 16 << 20;

pub(crate) struct DevicePool {
    arenas: Mutex<Vec<Arc<Arena>>>,
    /// A GPU that has this much in arenas gets no more. The last may take it past that, since none is ever freed.
    limit: usize,
    has_readers: AtomicBool,
}

/// Its first word gets its `mark`, by which a peer proves that its mapping works.
struct Arena {
    gpu: Arc<Gpu>,
    memory: DeviceMemory,
    handle: IpcHandle,
    mark: u64,
    /// How much follows the page of the mark.
    quota: usize,
    free: Mutex<Ranges>,
}

/// A part of an arena. Dropping it makes no CUDA call.
pub(crate) struct DeviceBounce {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

/// What a peer needs to find a [`DeviceBounce`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Whereabouts {
    pub handle: IpcHandle,
    pub mark: u64,
    pub offset: usize,
}

impl DevicePool {
    pub fn new(limit: usize) -> Self {
        Self { arenas: Mutex::default(), limit, has_readers: false.into() }
    }

    /// Notes a peer that could read such buffers. Until then the pool gives none.
    pub fn note_reader(&self) {
        self.has_readers.store(true, Relaxed);
    }

    /// A buffer for `len` bytes, if that is worth one and there is room. It may call the driver.
    pub fn take(&self, gpu: &Arc<Gpu>, len: usize) -> Option<DeviceBounce> {
        if len < CostModel::DEVICE_BOUNCE_MIN || !self.has_readers.load(Relaxed) {
            return None;
        }
        let mut arenas = self.arenas.lock().clone();
        arenas.retain(|arena| arena.gpu.context_id() == gpu.context_id());
        if let Some(bounce) = arenas.iter().find_map(|arena| DeviceBounce::within(arena, len)) {
            return Some(bounce);
        }
        if len > self.limit || arenas.iter().map(|arena| arena.quota).sum::<usize>() >= self.limit {
            return None;
        }
        let quota = len.max(ARENA_LEN).checked_next_power_of_two()?.min(self.limit);
        // The lock is not held meanwhile, since the engine takes it and the driver may block.
        let arena = match Arena::new(gpu, quota) {
            Ok(arena) => arena,
            Err(error) => {
                log::debug!(%error, "cannot allocate a bounce buffer on the GPU");
                return None;
            }
        };
        let bounce = DeviceBounce::within(&arena, len);
        self.arenas.lock().push(arena);
        bounce
    }
}

impl Arena {
    fn new(gpu: &Arc<Gpu>, quota: usize) -> Result<Arc<Self>> {
        let mark = u64::from_le_bytes(os::random().map_err(Error::system("get random bytes"))?);
        let len = quota.next_multiple_of(Ranges::GRANULE);
        let memory = DeviceMemory::new(gpu, Ranges::GRANULE + len)?;
        let (handle, free) = (export_legacy(gpu, memory.span().address)?, Mutex::new(Ranges::new(len)));
        Ok(Arc::new(Self { gpu: Arc::clone(gpu), memory, handle, mark, quota, free }))
    }
}

impl DeviceBounce {
    fn within(arena: &Arc<Arena>, len: usize) -> Option<Self> {
        let offset = arena.free.lock().take(len)?;
        Some(Self { arena: Arc::clone(arena), offset, len })
    }

    pub fn span(&self) -> Span {
        self.arena.memory.span().part(self.whereabouts().offset, self.len)
    }

    /// The address and the value of the arena's mark. Whoever fills the buffer writes that first, on the same stream.
    pub fn mark(&self) -> (usize, u64) {
        (self.arena.memory.span().address, self.arena.mark)
    }

    pub fn whereabouts(&self) -> Whereabouts {
        Whereabouts { handle: self.arena.handle, mark: self.arena.mark, offset: Ranges::GRANULE + self.offset }
    }
}

impl Drop for DeviceBounce {
    fn drop(&mut self) {
        self.arena.free.lock().give_back(self.offset, self.len);
    }
}
