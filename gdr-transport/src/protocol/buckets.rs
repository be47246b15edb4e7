//! First-in, first-out lists of slab indices under hashed keys, with removal from the middle in constant time.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Each list is a circle, so that its first index is all the map has to hold.
#[derive(Debug)]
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
    pub fn new() -> Self {
        Self { firsts: FxHashMap::default(), neighbours: Vec::new() }
    }

    pub fn first(&self, key: &K) -> Option<usize> {
        self.firsts.get(key).copied()
    }

    /// Oldest first.
    pub fn list(&self, key: &K) -> impl Iterator<Item = usize> + use<'_, K> {
        let first = self.first(key);
        std::iter::successors(first, move |index| Some(self.neighbours[*index].next).filter(|it| Some(*it) != first))
    }

    pub fn push(&mut self, key: K, index: usize) {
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
