//! Things that wait in the order of their coming, any of which can leave in constant time.

use std::ops::{Index, IndexMut};

use slab::Slab;
use smart_default::SmartDefault;

use super::buckets::count_step;

/// Says who came first. Tickets start at 1, so 0 comes before all.
pub(crate) type Ticket = u64;

#[derive(Debug, SmartDefault)]
pub(super) struct Fifo<T> {
    places: Slab<Place<T>>,
    #[default(NOBODY)]
    first: usize,
    #[default(NOBODY)]
    last: usize,
    issued: Ticket,
}

#[derive(Debug)]
struct Place<T> {
    ticket: Ticket,
    previous: usize,
    next: usize,
    value: T,
}

/// No slab has this index.
const NOBODY: usize = usize::MAX;

impl<T> Fifo<T> {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn first(&self) -> Option<(usize, &T)> {
        self.places.get(self.first).map(|place| (self.first, &place.value))
    }

    pub fn ticket(&self, index: usize) -> Ticket {
        self.places[index].ticket
    }

    pub fn last_ticket(&self) -> Ticket {
        self.issued
    }

    #[inline]
    pub fn push(&mut self, value: T) -> usize {
        self.issued += 1;
        let index = self.places.insert(Place { ticket: self.issued, previous: self.last, next: NOBODY, value });
        *self.places.get_mut(self.last).map_or(&mut self.first, |last| &mut last.next) = index;
        self.last = index;
        index
    }

    /// A ticket for one that need not wait, in case it has to come back.
    #[inline]
    pub fn skip(&mut self) -> Ticket {
        self.issued += 1;
        self.issued
    }

    /// Puts one back in the place that its ticket gives it.
    pub fn insert(&mut self, ticket: Ticket, value: T) -> usize {
        let (previous, next) = self.gap_for(ticket);
        let index = self.places.insert(Place { ticket, previous, next, value });
        *self.places.get_mut(previous).map_or(&mut self.first, |place| &mut place.next) = index;
        *self.places.get_mut(next).map_or(&mut self.last, |place| &mut place.previous) = index;
        index
    }

    /// The two between which `ticket` belongs. It looks from both ends, since a run comes back in order or in reverse.
    fn gap_for(&self, ticket: Ticket) -> (usize, usize) {
        let (mut front, mut back) = (self.first, self.last);
        while let (Some(from_front), Some(from_back)) = (self.places.get(front), self.places.get(back)) {
            if from_front.ticket > ticket {
                return (from_front.previous, front);
            }
            if from_back.ticket < ticket {
                return (back, from_back.next);
            }
            count_step();
            (front, back) = (from_front.next, from_back.previous);
        }
        (NOBODY, NOBODY)
    }

    #[inline]
    pub fn remove(&mut self, index: usize) -> (Ticket, T) {
        let Place { ticket, previous, next, value } = self.places.remove(index);
        *self.places.get_mut(previous).map_or(&mut self.first, |place| &mut place.next) = next;
        *self.places.get_mut(next).map_or(&mut self.last, |place| &mut place.previous) = previous;
        (ticket, value)
    }

    /// Those who came after `ticket`, oldest first, at a cost that grows only with their number.
    pub fn since(&self, ticket: Ticket) -> impl Iterator<Item = (usize, &T)> {
        let at = |index| self.places.get(index).map(|place| (index, place));
        let backwards = std::iter::successors(at(self.last), move |(_, place)| at(place.previous));
        let oldest = backwards.take_while(|(_, place)| place.ticket > ticket).last();
        std::iter::successors(oldest, move |(_, place)| at(place.next)).map(|(index, place)| (index, &place.value))
    }
}

impl<T> Index<usize> for Fifo<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.places[index].value
    }
}

impl<T> IndexMut<usize> for Fifo<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.places[index].value
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::BOUNDARIES;

    #[test]
    fn tickets_keep_their_order_across_a_boundary() {
        for boundary in BOUNDARIES {
            let mut fifo = Fifo { issued: boundary - 3, ..Fifo::default() };
            let places = ['a', 'b', 'c', 'd'].map(|value| fifo.push(value));
            assert!(places.is_sorted_by(|a, b| fifo.ticket(*a) < fifo.ticket(*b)));
            assert!(fifo.since(fifo.ticket(places[0])).map(|(_, value)| *value).eq(['b', 'c', 'd']));
        }
    }
}
