//! Tables on their way to the kernels that read them: through pinned memory into device memory, in stream order.

use std::sync::Arc;

use parking_lot::Mutex;

use super::scratch::{Scratch, ScratchPool};
use crate::cuda::{Gpu, Move, Pinnable};
use crate::error::{Error, Result};
use crate::os::{Mapping, Ranges, Span};

/// The least that is pinned at once, which holds the indices of 250,000 blocks.
const ARENA_LEN: usize = 1 << 20;

struct Arena {
    pinned: Pinnable,
    gpu: Arc<Gpu>,
    on_gpu: usize,
    free: Mutex<Ranges>,
}

/// Its memory is kept for reuse, since freeing or unpinning waits for the program's kernels.
#[derive(Default)]
pub(crate) struct UploadPool {
    pinned: Mutex<Vec<Arc<Arena>>>,
    on_device: ScratchPool,
}

/// It must be kept until the stream has passed its copy, and all kernels that read the table.
pub(crate) struct Upload {
    arena: Arc<Arena>,
    offset: usize,
    on_device: Scratch,
}

impl UploadPool {
    /// Prepares the upload of `parts`, one after another. They must not all be empty.
    pub fn take(&self, gpu: &Arc<Gpu>, parts: &[&[u8]]) -> Result<Upload> {
        let len = parts.iter().map(|part| part.len()).sum();
        let on_device = self.on_device.take(gpu, len)?;
        let (arena, offset) = self.take_pinned(gpu, len)?;
        parts.iter().fold(offset, |at, part| {
            // SAFETY: the range is mapped, and nobody else has it.
            unsafe { arena.pinned.span().part(at, part.len()).copy_from(Span::of(part)) };
            at + part.len()
        });
        Ok(Upload { arena, offset, on_device })
    }

    fn take_pinned(&self, gpu: &Arc<Gpu>, len: usize) -> Result<(Arc<Arena>, usize)> {
        let mut arenas = self.pinned.lock();
        let within = |arena: &Arc<Arena>| Some((Arc::clone(arena), arena.free.lock().take(len)?));
        if let Some(found) = arenas.iter().filter(|it| it.gpu.context_id() == gpu.context_id()).find_map(within) {
            return Ok(found);
        }
        let arena_len = len.next_power_of_two().max(ARENA_LEN);
        let mapping = Mapping::private(arena_len).map_err(Error::system("allocate memory for a layout's list"))?;
        let mut pinned = Pinnable::new(Arc::new(mapping), 0, arena_len);
        let (on_gpu, free) = (pinned.map(gpu)?, Mutex::new(Ranges::new(arena_len)));
        let arena = Arc::new(Arena { pinned, gpu: Arc::clone(gpu), on_gpu, free });
        // A reset of a CUDA context leaves its arenas behind.
        arenas.retain(|arena| arena.gpu.is_alive());
        arenas.push(Arc::clone(&arena));
        Ok(within(&arena).expect("a new arena has room"))
    }
}

impl Upload {
    /// Where kernels find the table.
    pub fn address(&self) -> usize {
        self.on_device.span().address
    }

    /// What [`Queue::upload`](crate::cuda::Queue::upload) has to do ahead of them.
    pub fn copy(&self) -> Move {
        Move { to: self.address(), from: self.arena.on_gpu + self.offset, len: self.on_device.span().len }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.arena.free.lock().give_back(self.offset, self.on_device.span().len);
    }
}
