//! A long send's second copy, from its bounce buffer on the GPU to the one in host memory.
//!
//! A receiver that cannot read the first needs the second, and by then the driver may be blocked. So the copy is always
//! launched, beside the application's stream, and is stopped when the message has gone.

use std::sync::Arc;

use parking_lot::Mutex;

use super::launch::Launch;
use super::{DeviceBounce, cannot_copy};
use crate::cuda::{Gpu, Queue, SideStream, StreamId};

/// Each may come to wait behind a step, and a few dozen waiting streams block all others.
const MAX_STREAMS: usize = 4;

pub(super) struct Standby {
    pub on_device: Arc<DeviceBounce>,
    pub launch: Launch,
    /// `None` for an ordinary send, both of whose copies go on a stream of their own.
    pub stream: Option<Arc<SideStream>>,
}

impl Standby {
    /// Launches it behind the work on `queue`, which fills the bounce buffer on the GPU. The outcome has any error.
    pub fn launch_behind(&self, queue: &Queue) {
        // SAFETY: the launch keeps both of its buffers, and they and the queues are of one CUDA context.
        let launch_on = |queue: &Queue, dependencies| _ = unsafe { self.launch.on(queue, dependencies, None) };
        let Some(stream) = &self.stream else { return launch_on(queue, &[]) };
        match queue.dependency().and_then(|filled| Ok(([filled], stream.queue()?))) {
            Ok((filled, queue)) => launch_on(&queue, &filled),
            Err(error) => self.launch.refuse(cannot_copy(error)),
        }
    }
}

/// A stream for each of the application's that has such copies outstanding. If two shared one, a message from a stream
/// that is waiting would hold up those from the other.
#[derive(Default)]
pub(super) struct StandbyStreams(Mutex<Vec<(StreamId, Arc<SideStream>)>>);

impl StandbyStreams {
    /// The stream beside that of `queue`. It serves no other for as long as the result is kept.
    pub fn beside(&self, gpu: &Arc<Gpu>, queue: &Queue) -> Option<Arc<SideStream>> {
        let (id, mut all) = (queue.id().ok()?, self.0.lock());
        let own = all.iter().position(|(served, _)| *served == id);
        if let Some(index) = own.or_else(|| all.iter().position(|(_, stream)| Arc::strong_count(stream) == 1)) {
            all[index].0 = id;
            return Some(Arc::clone(&all[index].1));
        }
        if all.len() == MAX_STREAMS {
            return None;
        }
        let stream = Arc::new(SideStream::new(gpu).ok()?);
        all.push((id, Arc::clone(&stream)));
        Some(stream)
    }
}
