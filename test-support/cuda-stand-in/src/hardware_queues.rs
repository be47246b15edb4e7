//! The few queues of a GPU that a process's streams share.
//!
//! As on the driver, a busy stream keeps its queue, and an idle one takes an idle queue. If there is none, it takes the
//! one that has had no new work for longest, which is usually that of a waiting stream.

use crate::config::CONFIG;
use crate::queue::Marker;

/// The least recently used comes first.
#[derive(Default)]
pub struct HardwareQueues(Vec<HardwareQueue>);

#[derive(Default)]
struct HardwareQueue {
    /// The unfinished work in order, each with its stream's id.
    work: Vec<(u64, Marker)>,
}

impl HardwareQueues {
    /// Gives the next work of `stream`, which ends at `end`, a queue. Returns the work ahead of it there.
    pub fn assign(&mut self, stream: u64, end: Marker) -> Option<Marker> {
        if CONFIG.hardware_queues == 0 {
            return None;
        }
        let queues = &mut self.0;
        queues.resize_with(CONFIG.hardware_queues, HardwareQueue::default);
        queues.iter_mut().for_each(|queue| queue.work.retain(|(_, end)| !end.is_reached()));
        let own = queues.iter().position(|queue| queue.work.iter().any(|(owner, _)| *owner == stream));
        let idle = queues.iter().position(|queue| queue.work.is_empty());
        let mut queue = queues.remove(own.or(idle).unwrap_or(0));
        let ahead = queue.work.last().map(|(_, end)| end.clone());
        queue.work.push((stream, end));
        queues.push(queue);
        ahead
    }
}
