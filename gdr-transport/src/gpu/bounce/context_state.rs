//! What stream-ordered work needs of one CUDA context, and the thread that makes its late driver calls.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::DevicePool;
use super::own_streams::{LOOK_INTERVAL, Watchlist};
use super::pool::{BounceBuffer, BouncePool};
use crate::config::Size;
use crate::cuda::{CudaError, Gpu, Kernels, Pinnable, Queue, Stream, StreamPool};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::mailbox::{Control, Side, Stepper};
use crate::gpu::upload::UploadPool;
use crate::os::{self, Mapping, Ranges};

/// How often the context's health is checked while a step is awaited. One that has failed runs no more steps.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// The buffers whose steps were still queued when their context ended. The end of a later one frees them.
static OUTLIVING: Mutex<Vec<BounceBuffer>> = Mutex::new(Vec::new());

type Task = Box<dyn FnOnce() + Send>;

pub(crate) struct ContextState {
    pub gpu: Arc<Gpu>,
    pub kernels: Kernels,
    /// The pools are apart, so that ordinary transfers never make an enqueued call fail, nor a send the receive that
    /// the peer's send waits for. These are indexed by [`Side`].
    enqueued_pools: [BouncePool; 2],
    ordinary_pool: BouncePool,
    /// For controls with no bytes, which would break up the room of the others.
    control_pool: BouncePool,
    pub(super) device_pool: Arc<DevicePool>,
    /// The buffers of bounces that have ended, until they are reusable. No driver call is made under this lock.
    retiring: Mutex<Vec<BounceBuffer>>,
    pub(super) streams: StreamPool,
    pub(super) watchlist: Arc<Watchlist>,
    pub(super) uploads: UploadPool,
    /// A page of pinned memory, for trials.
    pub scratch: Mutex<Pinnable>,
    health: Arc<Health>,
    idle_stream: Arc<Stream>,
    tasks: Sender<Task>,
    /// After `tasks`, whose drop ends it.
    _thread: LaunchThread,
}

/// Dropping it waits for its last driver calls, which must not overlap an exit or a reset that follows.
struct LaunchThread(Option<JoinHandle<()>>);

impl Drop for LaunchThread {
    fn drop(&mut self) {
        // A task on that thread may be the last owner of the `ContextState`.
        _ = self.0.take().filter(|thread| thread.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}

#[derive(Default)]
struct Health {
    failure: OnceLock<CudaError>,
    is_watched: AtomicBool,
}

/// While one exists, the context's health is checked. Nothing that it does calls the driver.
pub(crate) struct HealthWatch(Arc<Health>);

impl ContextState {
    pub fn new(gpu: Arc<Gpu>, pool_limit: usize, device_pool: Arc<DevicePool>) -> Result<Self> {
        let (kernels, idle_stream) = (Kernels::of(&gpu)?, Arc::new(Stream::new(&gpu)?));
        let page = Mapping::private(Ranges::GRANULE).map_err(Error::system("allocate memory"))?;
        let mut scratch = Pinnable::new(Arc::new(page), 0, Ranges::GRANULE);
        scratch.pin(&gpu)?;
        let (health, watchlist, (tasks, inbox)) = (Arc::<Health>::default(), Arc::<Watchlist>::default(), channel());
        let serve = {
            let (health, watchlist, idle_stream) =
                (Arc::clone(&health), Arc::clone(&watchlist), Arc::clone(&idle_stream));
            move || serve(&inbox, &health, &watchlist, &idle_stream)
        };
        let thread = os::spawn("gdrt-launch", serve).map_err(Error::system("start a thread"))?;
        Ok(Self {
            streams: StreamPool::new(&gpu),
            watchlist,
            uploads: UploadPool::default(),
            gpu,
            kernels,
            enqueued_pools: [(); 2].map(|()| BouncePool::new(pool_limit)),
            ordinary_pool: BouncePool::new(pool_limit),
            control_pool: BouncePool::new(usize::MAX),
            device_pool,
            retiring: Mutex::default(),
            scratch: Mutex::new(scratch),
            health,
            idle_stream,
            tasks,
            _thread: LaunchThread(Some(thread)),
        })
    }

    pub(super) fn buffer_for_enqueued(&self, side: Side, len: usize) -> Result<BounceBuffer> {
        let pool = &self.enqueued_pools[side as usize];
        self.take(pool, len)?.ok_or_else(|| {
            let text = format!(
                "no room for an enqueued transfer's bounce buffer of {}: those in use take {} of GDRT_LANDING_LIMIT, \
                 which is {}; raise the limit, let earlier transfers finish, or use a channel or an ordinary call",
                Size(len),
                Size(pool.in_use()),
                Size(pool.limit)
            );
            Error::new(ErrorKind::Limit, text)
        })
    }

    pub(super) fn buffer_for_ordinary(&self, len: usize) -> Result<BounceBuffer> {
        self.pooled_buffer_for_ordinary(len)?.map_or_else(|| BounceBuffer::unpooled(&self.gpu, len), Ok)
    }

    pub(super) fn pooled_buffer_for_ordinary(&self, len: usize) -> Result<Option<BounceBuffer>> {
        self.take(&self.ordinary_pool, len)
    }

    pub(super) fn control(&self) -> Result<BounceBuffer> {
        Ok(self.take(&self.control_pool, 0)?.expect("the pool has no limit"))
    }

    fn take(&self, pool: &BouncePool, len: usize) -> Result<Option<BounceBuffer>> {
        self.retiring.lock().retain(|bounce| !bounce.is_reusable());
        pool.take(&self.gpu, len)
    }

    /// Takes the buffer of a bounce that has ended, and whose step may still be queued. It makes no CUDA call.
    pub(super) fn keep_until_reusable(&self, bounce: BounceBuffer) {
        if !bounce.is_reusable() {
            self.retiring.lock().push(bounce);
        }
    }

    /// Ends a step that the driver has refused a part of. The step counts as passed only once the stream has got past
    /// the launches that were accepted. While the driver refuses every way to learn that, this keeps asking.
    ///
    /// # Safety
    /// The queue must be the step's, and `control` its mailbox, which must stay pinned until the step has passed.
    pub unsafe fn abort_step(&self, queue: &Queue, stepper: &Stepper, control: &Control) {
        control.release();
        // SAFETY: passed on to the caller.
        while unsafe { stepper.enqueue_abort(queue) }.is_err() {
            if queue.is_idle() == Ok(true) || self.health.check(&self.idle_stream) {
                return control.mark_aborted(stepper.side);
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }

    pub fn watch(&self) -> HealthWatch {
        let watch = HealthWatch(Arc::clone(&self.health));
        if !self.health.is_watched.swap(true, SeqCst) {
            self.run_later(|| ());
        }
        watch
    }

    pub fn failure(&self) -> Option<CudaError> {
        self.health.failure.get().copied()
    }

    /// Waits for the launch thread's tasks, so that none of them is left as the last owner of this.
    pub fn finish_tasks(&self) {
        let (done, awaited) = channel::<()>();
        self.run_later(|| drop(done));
        _ = awaited.recv();
    }

    /// Runs `task` on the launch thread, for a caller that must not call the driver itself.
    pub(super) fn run_later(&self, task: impl FnOnce() + Send + 'static) {
        self.tasks.send(Box::new(task)).expect("the launch thread lives as long as this");
    }
}

impl Drop for ContextState {
    fn drop(&mut self) {
        let mut buffers = std::mem::take(&mut *OUTLIVING.lock());
        buffers.append(self.retiring.get_mut());
        buffers.retain(|bounce| !bounce.is_reusable());
        OUTLIVING.lock().append(&mut buffers);
    }
}

impl Health {
    /// Asks the driver whether the context has failed, and so runs no more kernels.
    fn check(&self, idle_stream: &Stream) -> bool {
        // Steps are given up for good, so ask twice: a failed context fails every call. A lack of memory passes.
        if let Err(error) = idle_stream.is_idle().or_else(|_| idle_stream.is_idle())
            && !error.is_out_of_memory()
        {
            _ = self.failure.set(error);
        }
        self.failure.get().is_some()
    }
}

impl HealthWatch {
    pub fn failure(&self) -> Option<CudaError> {
        self.0.failure.get().copied()
    }
}

/// The launch thread: it runs tasks, looks after steps that have not begun, and checks the context's health while that is
/// watched.
fn serve(inbox: &Receiver<Task>, health: &Arc<Health>, watchlist: &Watchlist, idle_stream: &Stream) {
    let (mut looked, mut checked) = (Instant::now(), Instant::now());
    loop {
        let patience = if watchlist.is_active() {
            LOOK_INTERVAL
        } else if health.is_watched.load(SeqCst) {
            HEALTH_CHECK_INTERVAL
        } else {
            Duration::MAX
        };
        match inbox.recv_timeout(patience) {
            Ok(task) => {
                task();
                checked = Instant::now();
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        if looked.elapsed() >= LOOK_INTERVAL {
            watchlist.look();
            looked = Instant::now();
        }
        if checked.elapsed() >= HEALTH_CHECK_INTERVAL {
            // Cleared first, so that a watch that begins now either is counted or wakes us.
            health.is_watched.store(false, SeqCst);
            // This thread and the `ContextState` have one reference each, and watches the rest.
            if Arc::strong_count(health) > 2 {
                health.is_watched.store(true, SeqCst);
                health.check(idle_stream);
            }
            checked = Instant::now();
        }
    }
}
