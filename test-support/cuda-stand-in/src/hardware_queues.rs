//! The few queues of a GPU that a process's streams share.
//!
//! As on the driver, a stream takes an idle queue, and keeps it while it is busy. If none is idle, it takes the one that
//! has had no new work for longest. The driver was seen to move even a busy stream then, once another had been given work
//! in between. Here that one moves to the worst place: behind the oldest work, which is usually a wait.

use std::time::{Duration, Instant};

use crate::config::CONFIG;
use crate::queue::Marker;

/// The unfinished work of each, in order. The least recently used comes first.
#[derive(Default)]
pub struct HardwareQueues(Vec<Vec<Work>>);

struct Work {
    stream: u64,
    since: Instant,
    end: Marker,
}

impl HardwareQueues {
    /// Gives the next work of `stream`, which ends at `end`, a queue. Returns the work ahead of it there.
    pub fn assign(&mut self, stream: u64, end: Marker) -> Option<Marker> {
        if CONFIG.hardware_queues == 0 {
            return None;
        }
        let queues = &mut self.0;
        queues.resize_with(CONFIG.hardware_queues, Vec::new);
        queues.iter_mut().for_each(|queue| queue.retain(|work| !work.end.is_reached()));
        let own = queues.iter().rposition(|queue| queue.iter().any(|work| work.stream == stream));
        let idle = queues.iter().position(Vec::is_empty);
        let was_last = queues.last().and_then(|queue| queue.last()).is_some_and(|work| work.stream == stream);
        let chosen = match own {
            Some(_) if idle.is_none() && !was_last => (0..queues.len()).min_by_key(|at| queues[*at][0].since),
            _ => own.or(idle),
        };
        let mut queue = queues.remove(chosen.unwrap_or(0));
        let ahead = queue.last().map(|work| work.end.clone());
        queue.push(Work { stream, since: Instant::now(), end });
        queues.push(queue);
        ahead
    }
}

/// A launch takes the driver long enough for those of two threads to alternate, which few cores would hide.
pub fn let_other_threads_launch() {
    if CONFIG.hardware_queues != 0 {
        std::thread::sleep(Duration::from_micros(10));
    }
}
