//! What exists only so that programs do not hang under NVIDIA's compute-sanitizer.
//!
//! Under that tool, four more calls wait for all of a context's streams, as a [free](super::deferral) does. None of
//! them may be made while a stream waits for a message.
//!
//! | call | what avoids it |
//! |---|---|
//! | a context's first launch | [`take_first_launch`] |
//! | a query of a stream that finds a kernel finished | [`Dependency::after_even_if_idle`], [`StreamPool`] |
//! | a synchronisation of a stream that finds a kernel finished | [`synchronize_by_event`](super::Stream::synchronize_by_event) |
//! | destroying a stream that has run a kernel | [`StreamPool`] |

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::*;
use super::{Capture, Current, Dependency, Gpu, Queue, RawStream, dependency, stream};

/// Launches an empty kernel of `module`, which must be loaded in the current context, before any stream waits.
pub(super) fn take_first_launch(module: Handle) {
    // SAFETY: the module is loaded. The kernel takes no argument and touches no memory, and it outlives its stream.
    let launch = || unsafe {
        let kernel = output(|kernel| cuModuleGetFunction(kernel, module, c"gdrt_nothing".as_ptr()))?;
        let stream = stream::create()?;
        cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, std::ptr::null(), 0).and(cuStreamDestroy_v2(stream))
    };
    if let Err(error) = launch() {
        crate::log::warn!(%error, "cannot launch an empty kernel; under compute-sanitizer, transfers may hang");
    }
}

impl Dependency {
    /// As [`after`](Self::after), for use while a stream waits: it records an event without querying `stream` first.
    pub fn after_even_if_idle(stream: RawStream, gpu: Option<&Gpu>) -> CudaResult<Option<Self>> {
        let context = stream.context(gpu)?;
        let _current = Current::enter(context)?;
        // SAFETY: the stream is valid, and of that context.
        unsafe {
            match Capture::of(stream.stream)? {
                // The graph would swallow the event, whereas a query is refused.
                Some(_) => Self::after(stream, gpu),
                None => Self::record(stream.stream, context).map(Some),
            }
        }
    }
}

/// Reusable streams for work that must not queue behind any other. It keeps up to about twice as many as were ever busy
/// at once.
pub(crate) struct StreamPool {
    gpu: Arc<Gpu>,
    pool: Mutex<Pool<PooledStream>>,
}

#[derive(Clone, Copy, Default)]
struct PooledStream {
    stream: Handle,
    /// An event behind the stream's last work, which tells when it is idle.
    event: Handle,
}

#[derive(Default)]
struct Pool<T> {
    idle: Vec<T>,
    /// The streams that may still be busy, oldest first.
    used: VecDeque<T>,
    busy_at_last_look: usize,
}

impl StreamPool {
    pub fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu), pool: Mutex::default() }
    }

    /// Gives `enqueue` an idle stream, which gets no other work until this has run.
    ///
    /// Callers take turns. If two alternated their launches, the driver could move one's stream half-way, to a hardware
    /// queue that a waiting stream has blocked.
    pub fn with_idle_stream(&self, enqueue: impl FnOnce(&Queue)) -> CudaResult<()> {
        let (current, mut pool) = (self.gpu.enter()?, self.pool.lock());
        // SAFETY: the pool's events are ours.
        let pooled = pool.take(|pooled| unsafe { cuEventQuery(pooled.event) }.is_ok());
        let pooled = pooled.map_or_else(|| self.create(), Ok)?;
        // SAFETY: both were made in this context, and are ours alone until they are back in the pool.
        unsafe {
            let queue = Queue::new(pooled.stream, current);
            enqueue(&queue);
            match cuEventRecord(pooled.event, pooled.stream) {
                Ok(()) => pool.used.push_back(pooled),
                Err(_) => self.destroy(pooled),
            }
        }
        Ok(())
    }

    fn create(&self) -> CudaResult<PooledStream> {
        let event = dependency::create_event()?;
        // SAFETY: nothing else knows the event.
        let stream = stream::create().inspect_err(|_| _ = unsafe { cuEventDestroy_v2(event) })?;
        Ok(PooledStream { stream, event })
    }

    /// # Safety
    /// It must not be used again.
    unsafe fn destroy(&self, PooledStream { stream, event }: PooledStream) {
        // SAFETY: passed on to the caller. Its work goes on without it.
        self.gpu.defer_clean_up(0, move || unsafe { cuEventDestroy_v2(event).and(cuStreamDestroy_v2(stream)) });
    }
}

impl Drop for StreamPool {
    fn drop(&mut self) {
        let Pool { idle, used, .. } = std::mem::take(self.pool.get_mut());
        // SAFETY: they have left the pool.
        idle.into_iter().chain(used).for_each(|pooled| unsafe { self.destroy(pooled) });
    }
}

impl<T: Copy> Pool<T> {
    fn take(&mut self, mut is_idle: impl FnMut(T) -> bool) -> Option<T> {
        if let Some(stream) = self.idle.pop().or_else(|| self.used.pop_front_if(|oldest| is_idle(*oldest))) {
            return Some(stream);
        }
        // Asking all only once their number has doubled keeps a long run of blocked transfers from costing its square.
        if self.used.len() >= 2 * self.busy_at_last_look {
            let (idle, busy): (Vec<T>, Vec<T>) = self.used.iter().partition(|stream| is_idle(**stream));
            *self = Self { idle, busy_at_last_look: busy.len(), used: busy.into() };
        }
        self.idle.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_streams_are_passed_over_at_a_bounded_cost_in_streams_and_queries() {
        const ROUNDS: usize = 5_000;
        for stuck in [0, 1, 2, 3, 100, 1_025] {
            let (mut pool, mut made, mut queries) = (Pool::default(), 0, 0);
            for _ in 0..ROUNDS {
                let pooled = pool.take(|stream| {
                    queries += 1;
                    stream >= stuck
                });
                assert!(pooled.is_none_or(|stream| stream >= stuck && !pool.used.contains(&stream)));
                pool.used.push_back(pooled.unwrap_or(made));
                made += usize::from(pooled.is_none());
            }
            assert!(made <= 2 * stuck + 1, "{made} streams with {stuck} stuck");
            assert!(queries <= 3 * ROUNDS, "{queries} queries with {stuck} stuck");
        }
    }

    #[test]
    fn a_burst_that_has_run_serves_the_next() {
        let mut pool = Pool::default();
        for stream in 0..5 {
            assert_eq!(pool.take(|_| false), None);
            pool.used.push_back(stream);
        }
        assert_eq!([(); 5].map(|()| pool.take(|_| true)), [0, 1, 2, 3, 4].map(Some));
    }
}
