//! Notices an endpoint that is polled for long with nothing finishing.

use std::time::{Duration, Instant};

pub const PATIENCE: Duration = Duration::from_secs(10);
/// Reading the clock at each poll would add to every message's latency.
const POLLS_PER_CLOCK_READING: u64 = 1024;

/// The polls since an operation last began or finished.
#[derive(Default)]
pub struct Stall {
    polls: u64,
    since: Option<Instant>,
}

impl Stall {
    /// Counts a poll that found nothing. True once for each [`PATIENCE`] of them.
    #[inline]
    pub fn has_lasted(&mut self, clock: impl FnOnce() -> Instant) -> bool {
        self.polls += 1;
        if !self.polls.is_multiple_of(POLLS_PER_CLOCK_READING) {
            return false;
        }
        let now = clock();
        let has_lasted = now - *self.since.get_or_insert(now) >= PATIENCE;
        self.since = self.since.filter(|_| !has_lasted);
        has_lasted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_tells_once_when_the_time_is_up() {
        let (mut stall, start) = (Stall::default(), Instant::now());
        let mut tellings =
            |after| (0..4 * POLLS_PER_CLOCK_READING).filter(|_| stall.has_lasted(|| start + after)).count();
        assert_eq!([Duration::ZERO, PATIENCE / 2, PATIENCE].map(&mut tellings), [0, 0, 1]);
    }
}
