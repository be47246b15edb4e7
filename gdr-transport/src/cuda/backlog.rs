//! The list of frees that have been [deferred](super::deferral), and the bound on it. It makes no CUDA call.

use std::any::Any;
use std::time::{Duration, Instant};

/// How many bytes may be deferred before a call of the program's frees them.
const BOUND: usize = 16 << 20;
/// The fewest bytes that an item counts as, since it may hold a descriptor or a mapping.
const LEAST_WEIGHT: usize = 1 << 20;
const FIRST_PAUSE: Duration = Duration::from_secs(1);

/// Something that has been given back, and is still to be freed.
pub(super) struct PendingFree {
    pub len: usize,
    pub kind: Kind,
    pub item: Box<dyn Free>,
}

/// A block of memory, or the call that frees something.
pub(super) trait Free: Any + Send {
    fn free(self: Box<Self>);
}

impl<F: FnOnce() + Send + 'static> Free for F {
    fn free(self: Box<Self>) {
        self();
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Device memory that a new buffer or channel can take over.
    SpareDevice,
    /// Pinned memory that a new bounce buffer or channel can take over.
    SparePinned,
    Other,
}

pub(super) struct Backlog {
    items: Vec<PendingFree>,
    weight: usize,
    /// The part of `weight` that is spare device memory.
    device_weight: usize,
    /// An allocation or a mapping has failed, perhaps for want of the memory in the backlog.
    blocks_allocation: bool,
    stall: Option<Stall>,
}

/// A call has found a step waiting, and nothing has been freed since.
struct Stall {
    /// No call waits for steps again before this. The pause doubles each time, so a step that never passes costs little.
    next_wait: Instant,
    pause: Duration,
    /// The weight of the items that have been added since the stall and can be neither reused nor freed.
    growth: usize,
}

fn weight(item: &PendingFree) -> usize {
    item.len.max(LEAST_WEIGHT)
}

impl Backlog {
    pub const fn new() -> Self {
        Self { items: Vec::new(), weight: 0, device_weight: 0, blocks_allocation: false, stall: None }
    }

    pub fn push(&mut self, item: PendingFree) {
        let weight = weight(&item);
        self.weight += weight;
        match (item.kind, &mut self.stall) {
            (Kind::SpareDevice, _) => self.device_weight += weight,
            (Kind::Other, Some(stall)) => stall.growth += weight,
            _ => {}
        }
        self.items.push(item);
    }

    /// Takes out everything, to be freed.
    pub fn take_all(&mut self) -> Vec<PendingFree> {
        std::mem::replace(self, Self::new()).items
    }

    /// Takes out the shortest usable spare of `len` to twice as many bytes. If there is none, it gives the length to
    /// allocate instead. That is a power of two if a spare just below it was too short, or else a run of ever longer
    /// requests would leave a spare each.
    pub fn take_spare<T: Free>(&mut self, len: usize, is_usable: impl Fn(&T) -> bool) -> Result<Box<T>, usize> {
        let spares = || {
            let items = self.items.iter().enumerate();
            let usable = items.filter(|(_, it)| (&*it.item as &dyn Any).downcast_ref().is_some_and(&is_usable));
            usable.map(|(index, spare)| (spare.len, index))
        };
        let Some((_, index)) = spares().filter(|(spare, _)| (len..=len.saturating_mul(2)).contains(spare)).min() else {
            let rounded = len.checked_next_power_of_two().unwrap_or(len);
            return Err(if spares().any(|(spare, _)| spare > rounded / 2 && spare < len) { rounded } else { len });
        };
        let spare = self.items.remove(index);
        self.weight -= weight(&spare);
        if spare.kind == Kind::SpareDevice {
            self.device_weight -= weight(&spare);
        }
        Ok((spare.item as Box<dyn Any>).downcast().expect("it was chosen by its type"))
    }

    /// Notes that an allocation or a mapping has failed, and tells whether there is anything to free for it.
    pub fn note_failure(&mut self) -> bool {
        self.blocks_allocation = !self.items.is_empty();
        self.blocks_allocation
    }

    /// Notes that a step is waiting, so that nothing can be freed.
    pub fn note_stall(&mut self, has_waited: bool) {
        let now = Instant::now();
        let stall = self.stall.get_or_insert(Stall { next_wait: now, pause: FIRST_PAUSE, growth: 0 });
        if has_waited {
            stall.next_wait = now + stall.pause;
            stall.pause *= 2;
        }
        self.blocks_allocation = false;
    }

    /// Whether a call that allocates should try to free the backlog. After a stall each does: a free beats a reuse.
    pub fn is_due(&self) -> bool {
        self.is_past_bound() || self.is_stalled()
    }

    /// Whether a transfer or a new connection should try to free it. They add no spare device memory, so none counts.
    pub fn is_due_for_transfers(&self) -> bool {
        self.weight - self.device_weight > BOUND || self.blocks_allocation
    }

    /// Whether the call should also wait for steps to pass.
    pub fn is_worth_a_wait(&self) -> bool {
        self.is_past_bound() && self.stall.as_ref().is_none_or(|stall| stall.next_wait <= Instant::now())
    }

    pub fn is_stalled(&self) -> bool {
        self.stall.is_some()
    }

    /// Whether the library must stop making what cannot be reused.
    pub fn is_full(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| stall.growth > BOUND)
    }

    pub fn is_past_bound(&self) -> bool {
        self.weight > BOUND || self.blocks_allocation
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Block(usize);

    impl Free for Block {
        fn free(self: Box<Self>) {}
    }

    #[test]
    fn spares_stay_within_eight_times_what_is_in_use() {
        const LONGEST: usize = 1_000 * LEAST_WEIGHT;
        let orders: [fn(usize) -> usize; 3] = [|round| round, |round| 1_001 - round, |round| round * 389 % 1_000 + 1];
        for (order, at_once) in orders.into_iter().flat_map(|order| [(order, 1), (order, 3)]) {
            let (mut backlog, mut in_use) = (Backlog::new(), std::collections::VecDeque::new());
            for len in (1..=1_000).map(|round| order(round) * LEAST_WEIGHT) {
                let block = backlog.take_spare(len, |_| true).unwrap_or_else(|len| Box::new(Block(len)));
                assert!((len..=2 * len).contains(&block.0));
                in_use.push_back(block);
                if in_use.len() == at_once {
                    let item = in_use.pop_front().unwrap();
                    backlog.push(PendingFree { len: item.0, kind: Kind::SpareDevice, item });
                }
                assert!(backlog.weight <= 8 * at_once * LONGEST, "{} bytes are spare", backlog.weight);
            }
        }
    }
}
