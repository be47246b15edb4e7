//! The arenas of one peer's [device pool](super::device_pool) that we have mapped.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::{ContextState, Whereabouts};
use crate::cuda::{CudaResult, Gpu, Imported, Stream};
use crate::log;
use crate::os::Span;

/// How many are kept for one peer. A message in any other is staged.
const MAX_ARENAS: usize = 64;

#[derive(Default)]
pub(crate) struct PeerArenas(Vec<Arc<PeerArena>>);

pub(crate) struct PeerArena {
    mark: u64,
    /// The CUDA context that it is mapped for.
    context: u64,
    /// It is set once the attempt to map it is over, with the time of that.
    imported: OnceLock<(Option<Imported>, Instant)>,
}

/// For which CUDA context an arena is mapped, and by which thread.
pub(crate) enum Mapper<'a> {
    ThisThread(&'a Arc<Gpu>),
    LaunchThread(&'a ContextState),
}

impl PeerArenas {
    /// The arena of `bounce`. The first call for it begins to map it.
    pub fn get(&mut self, bounce: Whereabouts, mapper: Mapper) -> Option<Arc<PeerArena>> {
        let (Mapper::ThisThread(gpu) | Mapper::LaunchThread(ContextState { gpu, .. })) = mapper;
        let (mark, context) = (bounce.mark, gpu.context_id());
        if let Some(known) = self.0.iter().find(|arena| (arena.mark, arena.context) == (mark, context)) {
            return Some(Arc::clone(known));
        }
        if self.0.len() == MAX_ARENAS {
            return None;
        }
        let arena = Arc::new(PeerArena { mark, context, imported: OnceLock::new() });
        self.0.push(Arc::clone(&arena));
        let task = {
            let (arena, gpu) = (Arc::clone(&arena), Arc::clone(gpu));
            move || {
                let imported = map(&gpu, bounce).unwrap_or_else(|error| {
                    log::debug!(%error, "cannot map a peer's bounce buffer");
                    None
                });
                _ = arena.imported.set((imported, Instant::now()));
            }
        };
        match mapper {
            Mapper::ThisThread(_) => task(),
            Mapper::LaunchThread(cuda) => cuda.run_later(task),
        }
        Some(arena)
    }
}

impl PeerArena {
    /// `None` while it is being mapped, and then its memory if that has worked.
    pub fn mapping(&self) -> Option<Option<Span>> {
        self.imported.get().map(|(imported, _)| imported.as_ref().map(Imported::span))
    }

    pub(super) fn was_mapped_before(&self, time: Instant) -> bool {
        self.imported.get().is_some_and(|(_, mapped)| *mapped < time)
    }
}

/// Maps the arena of `bounce`. `None` if its mark cannot be read there.
fn map(gpu: &Arc<Gpu>, bounce: Whereabouts) -> CudaResult<Option<Imported>> {
    let imported = Imported::legacy(gpu, bounce.handle)?;
    let mut found = [0; 8];
    let Some(first_word) = imported.span().get(0, found.len()) else { return Ok(None) };
    let target = Span { address: found.as_mut_ptr().expose_provenance(), len: found.len() };
    let stream = Stream::new(gpu)?;
    // SAFETY: both are valid until the stream has been synchronised.
    unsafe { stream.copy(target, first_word) }.and(stream.synchronize())?;
    Ok((u64::from_le_bytes(found) == bounce.mark).then_some(imported))
}
