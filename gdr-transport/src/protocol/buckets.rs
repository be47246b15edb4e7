//! First-in, first-out lists of slab indices under hashed keys, with removal from the middle in constant time.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use smart_default::SmartDefault;

/// Each list is a circle, so that its first index is all the map has to hold.
#[derive(Debug, SmartDefault)]
pub(super) struct Buckets<K> {
    firsts: FxHashMap<K, usize>,
    neighbours: Vec<Neighbours>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Neighbours {
    previous: usize,
    next: usize,
}

impl<K: Hash + Eq> Buckets<K> {
    pub fn first(&self, key: &K) -> Option<usize> {
        count_step();
        self.firsts.get(key).copied()
    }

    /// Oldest first.
    pub fn list(&self, key: &K) -> impl Iterator<Item = usize> + use<'_, K> {
        let first = self.first(key);
        let mut last: Option<usize> = None;
        // Unlike `successors`, this reads no link ahead, which would cost a lookup that stops at the first a cache miss.
        let next = move || {
            last = match last {
                None => first,
                Some(last) => {
                    count_step();
                    Some(self.neighbours[last].next).filter(|next| Some(*next) != first)
                }
            };
            last
        };
        std::iter::from_fn(next).fuse()
    }

    pub fn push(&mut self, key: K, index: usize) {
        count_step();
        if self.neighbours.len() <= index {
            self.neighbours.resize(index + 1, Neighbours::default());
        }
        // Most lookups find nothing, which in a table that is under half full rarely takes a look at an entry.
        self.firsts.reserve(self.firsts.len());
        let first = *self.firsts.entry(key).or_insert(index);
        let last = if first == index { index } else { self.neighbours[first].previous };
        self.neighbours[index] = Neighbours { previous: last, next: first };
        self.neighbours[last].next = index;
        self.neighbours[first].previous = index;
    }

    /// Puts `index` ahead of the first in its list that `is_later`.
    pub fn insert(&mut self, key: K, index: usize, is_later: impl Fn(&usize) -> bool)
    where
        K: Copy,
    {
        let Some(next) = self.first_later(&key, is_later) else { return self.push(key, index) };
        if self.neighbours.len() <= index {
            self.neighbours.resize(index + 1, Neighbours::default());
        }
        let previous = self.neighbours[next].previous;
        self.neighbours[index] = Neighbours { previous, next };
        self.neighbours[previous].next = index;
        self.neighbours[next].previous = index;
        if self.first(&key) == Some(next) {
            self.firsts.insert(key, index);
        }
    }

    /// It looks from both ends, since a run comes back in order or in reverse.
    fn first_later(&self, key: &K, is_later: impl Fn(&usize) -> bool) -> Option<usize> {
        let mut front = self.first(key)?;
        let mut back = Some(self.neighbours[front].previous).filter(&is_later)?;
        while !is_later(&front) {
            count_step();
            let before_back = self.neighbours[back].previous;
            if !is_later(&before_back) {
                return Some(back);
            }
            (front, back) = (self.neighbours[front].next, before_back);
        }
        Some(front)
    }

    pub fn remove(&mut self, key: K, index: usize) {
        let Neighbours { previous, next } = self.neighbours[index];
        self.neighbours[previous].next = next;
        self.neighbours[next].previous = previous;
        match self.firsts.entry(key) {
            Entry::Occupied(first) if next == index => drop(first.remove()),
            Entry::Occupied(mut first) if *first.get() == index => drop(first.insert(next)),
            _ => {}
        }
    }
}

#[cfg(test)]
thread_local! {
    /// The lookups, insertions and list steps of this thread, by which tests measure work without a clock.
    pub(super) static STEPS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

#[inline(always)]
pub(super) fn count_step() {
    #[cfg(test)]
    STEPS.set(STEPS.get() + 1);
}
