//! Pinned memory for bounce buffers. A pool grows on demand, up to `GDRT_LANDING_LIMIT`.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::cuda::{Gpu, Pinnable};
use crate::error::Result;
use crate::gpu::mailbox::{Control, Side};
use crate::os::{Ranges, Span};

/// The ticket of the only step that a bounce buffer's mailbox has.
const THE_STEP: u64 = 1;
/// The least that is pinned at once. Pinning takes a driver call, so short messages share an arena.
const ARENA_LEN: usize = 4 << 20;

struct Arena {
    /// What counts against the limit. The arena is a page longer, so that a message of just that length fits.
    quota: usize,
    len: usize,
    on_gpu: usize,
    free: Mutex<Ranges>,
    pinned: Pinnable,
}

pub(super) struct BouncePool {
    arenas: Mutex<Vec<Arc<Arena>>>,
    pub limit: usize,
}

/// A mailbox's control and bytes. Dropping it makes no CUDA call.
pub(super) struct BounceBuffer {
    pub control: Control,
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
    pub reuse: Reuse,
    /// What else its step uses.
    pub kept: Vec<Kept>,
}

/// Something that has to last for as long as a step may run.
pub(super) type Kept = Arc<dyn Send + Sync>;

/// When a bounce buffer's memory may serve another. If that has not come by its drop, it never does.
pub(super) enum Reuse {
    /// No stream has been given anything that refers to it.
    AtOnce,
    OncePassed(Side),
    /// The driver has refused a part of its step, and the stream has to get past the rest.
    OnceAborted(Side),
    Never,
}

impl BouncePool {
    pub fn new(limit: usize) -> Self {
        Self { arenas: Mutex::default(), limit }
    }

    /// A buffer for `len` bytes, or `None` if it would take the pool past its limit.
    pub fn take(&self, gpu: &Arc<Gpu>, len: usize) -> Result<Option<BounceBuffer>> {
        if len > self.limit {
            return Ok(None);
        }
        let mut arenas = self.arenas.lock();
        if let Some(bounce) = arenas.iter().find_map(|arena| BounceBuffer::within(arena, len)) {
            return Ok(Some(bounce));
        }
        let spare = |arenas: &[Arc<Arena>]| self.limit - arenas.iter().map(|arena| arena.quota).sum::<usize>();
        if len.max(1) > spare(&arenas) {
            arenas.retain(|arena| Arc::strong_count(arena) > 1);
        }
        if len.max(1) > spare(&arenas) {
            return Ok(None);
        }
        let arena = Arena::new(gpu, len.max(ARENA_LEN).min(spare(&arenas)))?;
        arenas.push(Arc::clone(&arena));
        Ok(BounceBuffer::within(&arena, len))
    }

    /// How much of the limit is taken by arenas that are in use.
    pub fn in_use(&self) -> usize {
        self.arenas.lock().iter().filter(|arena| Arc::strong_count(arena) > 1).map(|arena| arena.quota).sum()
    }
}

impl Arena {
    fn new(gpu: &Arc<Gpu>, quota: usize) -> Result<Arc<Self>> {
        let len = (quota + Control::LEN).next_multiple_of(Ranges::GRANULE);
        let mut pinned = Pinnable::new_or_spare(gpu, len)?;
        let on_gpu = pinned.map(gpu)?;
        Ok(Arc::new(Self { quota, len, on_gpu, free: Mutex::new(Ranges::new(len)), pinned }))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // A buffer that was dropped before it was reusable is still taken, and a kernel may yet touch it.
        if self.free.get_mut().take(self.len).is_some() {
            self.pinned.allow_reuse();
        }
    }
}

impl BounceBuffer {
    /// A buffer outside any pool, whose memory is freed or reused once it is dropped.
    pub fn unpooled(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        Ok(Self::within(&Arena::new(gpu, len)?, len).expect("a new arena has room"))
    }

    /// A buffer in `arena`, with an empty mailbox, if the arena has room.
    fn within(arena: &Arc<Arena>, len: usize) -> Option<Self> {
        let offset = arena.free.lock().take(Control::LEN + len)?;
        let control = Control::at(Arc::clone(arena.pinned.mapping()), offset);
        control.reset(len);
        Some(Self { control, arena: Arc::clone(arena), offset, len, reuse: Reuse::AtOnce, kept: Vec::new() })
    }

    pub fn has_passed(&self, side: Side) -> bool {
        self.control.has_passed(side, THE_STEP)
    }

    pub fn bytes(&self) -> Span {
        self.arena.pinned.span().part(self.offset + Control::LEN, self.len)
    }

    pub fn is_reusable(&self) -> bool {
        match self.reuse {
            Reuse::AtOnce => true,
            Reuse::OncePassed(side) => self.has_passed(side),
            Reuse::OnceAborted(side) => self.control.is_aborted(side),
            Reuse::Never => false,
        }
    }

    /// The GPU's address of the control, which the bytes follow.
    pub fn on_gpu(&self) -> usize {
        self.arena.on_gpu + self.offset
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        if self.is_reusable() {
            self.arena.free.lock().give_back(self.offset, Control::LEN + self.len);
        } else {
            // A kernel may yet touch these too.
            std::mem::forget(std::mem::take(&mut self.kept));
        }
    }
}
