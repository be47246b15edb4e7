//! When the persistent kernel is worth its place on the GPU. Times are since any fixed moment.

use std::mem;
use std::time::Duration;

/// A run of fewer exchanges has held up the application for more than it saved.
const EXCHANGES_TO_REPAY: u32 = 8;
/// How many close exchanges it takes for the kernel to linger. It doubles with each run that did not repay.
const RUNS: [u32; 2] = [4, 4096];
/// The shortest and the longest pause after a late start.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(128)];

#[derive(Debug, Clone, Copy)]
pub(crate) struct LaunchHeuristic {
    linger: Duration,
    last_copy: Duration,
    /// How many exchanges have ended since the last gap between copies.
    run: u32,
    run_needed: u32,
    first_poll: Duration,
    last_poll: Duration,
    pause: Duration,
    paused_until: Duration,
}

impl LaunchHeuristic {
    pub fn new(linger: Duration) -> Self {
        let [last_copy, first_poll, last_poll, pause, paused_until] = [Duration::ZERO; _];
        Self { linger, last_copy, run: 0, run_needed: RUNS[0], first_poll, last_poll, pause, paused_until }
    }

    /// Notes a copy that the kernel could do. It `ends_exchange` if no device receive is still posted.
    pub fn note_copy(&mut self, now: Duration, ends_exchange: bool) {
        if now - mem::replace(&mut self.last_copy, now) < self.linger {
            self.run = self.run.saturating_add(ends_exchange.into());
        } else if let Some(served) = mem::take(&mut self.run).checked_sub(self.run_needed) {
            self.run_needed = if served < EXCHANGES_TO_REPAY { (2 * self.run_needed).min(RUNS[1]) } else { RUNS[0] };
        }
    }

    /// Whether copies follow each other so closely that the kernel should wait for the next, though no thread does.
    pub fn lingers(&self, now: Duration) -> bool {
        self.run >= self.run_needed && now - self.last_copy < self.linger
    }

    /// How long the kernel waits after a copy or a heartbeat.
    pub fn patience(&self, now: Duration) -> Duration {
        if self.lingers(now) { self.linger } else { self.linger / 4 }
    }

    /// Notes that a thread has looked for a device message in vain. Returns for how long that has gone on, with no gap
    /// in which the kernel would have left.
    pub fn note_poll(&mut self, now: Duration) -> Duration {
        if now - mem::replace(&mut self.last_poll, now) > self.linger / 4 {
            self.first_poll = now;
        }
        now - self.first_poll
    }

    pub fn may_launch(&self, now: Duration) -> bool {
        now >= self.paused_until
    }

    /// A kernel that is later than this has waited for other work, which it would in turn hold up.
    pub fn allowance_to_start(&self) -> Duration {
        2 * self.linger
    }

    pub fn note_timely_start(&mut self) {
        self.pause -= self.pause / 16;
    }

    pub fn note_late_start(&mut self, now: Duration) {
        self.pause = (4 * self.pause).clamp(PAUSES[0], PAUSES[1]);
        self.paused_until = now + self.pause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINGER: Duration = Duration::from_micros(40);

    /// Runs of close exchanges of `copies` each, with a gap after each run. After how many of each the kernel lingered.
    fn lingered<const N: usize>(copies: u32, runs: [u32; N]) -> [usize; N] {
        let (mut heuristic, mut now) = (LaunchHeuristic::new(LINGER), Duration::ZERO);
        runs.map(|exchanges| {
            now += LINGER;
            let exchange = |_: &u32| {
                for left in (0..copies).rev() {
                    now += LINGER / 2;
                    heuristic.note_copy(now, left == 0);
                }
                heuristic.lingers(now)
            };
            (0..exchanges).filter(exchange).count()
        })
    }

    #[test]
    fn the_kernel_lingers_from_the_fifth_close_message() {
        assert_eq!(lingered(1, [1, 4, 4, 100, 100]), [0, 0, 0, 96, 96]);
    }

    #[test]
    fn the_messages_of_one_exchange_are_no_run() {
        assert_eq!(lingered(26, [1, 1, 1, 5]), [0, 0, 0, 2]);
    }

    #[test]
    fn short_runs_soon_get_none_and_a_long_one_still_does() {
        assert_eq!(lingered(1, [10, 10, 10, 10, 100, 10]), [6, 2, 0, 0, 84, 6]);
    }

    #[test]
    fn an_endless_run_still_counts_as_one() {
        let mut heuristic = LaunchHeuristic { run: u32::MAX - 1, ..LaunchHeuristic::new(LINGER) };
        (0..3).for_each(|_| heuristic.note_copy(Duration::ZERO, true));
        assert_eq!([Duration::ZERO, LINGER].map(|now| heuristic.patience(now)), [LINGER, LINGER / 4]);
    }

    #[test]
    fn a_look_now_and_then_is_no_wait() {
        let mut heuristic = LaunchHeuristic::new(LINGER);
        let waited = [100, 200, 205, 210, 300].map(|now| heuristic.note_poll(Duration::from_micros(now)).as_micros());
        assert_eq!(waited, [0, 0, 5, 10, 0]);
    }

    #[test]
    fn late_starts_lengthen_the_pause_though_timely_ones_come_between() {
        let mut heuristic = LaunchHeuristic::new(LINGER);
        let mut pause_after = |timely_starts| {
            (0..timely_starts).for_each(|_| heuristic.note_timely_start());
            heuristic.note_late_start(Duration::ZERO);
            (0..).find(|millis| heuristic.may_launch(Duration::from_millis(*millis))).unwrap()
        };
        assert_eq!([1, 1, 1, 1, 1, 1, 200].map(&mut pause_after), [1, 4, 15, 53, 128, 128, 1]);
    }
}
