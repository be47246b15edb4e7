//! Matching of receives with messages, at a cost that does not grow with how many are waiting.
//!
//! Filters of one *shape* (the same mask, and a named peer or not) match by equality, so each shape is a hash lookup.
//! An arriving message looks up every shape that is posted and takes the oldest hit. Waiting messages are indexed
//! under each shape that receives have lately used.
//!
//! Most traffic comes in order, so the oldest in line is tried first, and an index is brought up to date only when that
//! fails. Even then the newest few are left out and searched, since they tend to leave soon, and a write to a large
//! table misses the cache.

use super::buckets::Buckets;
use super::line::{Line, Ticket};
use super::{Envelope, PeerId};

/// Past this many, the index of the shape that was used longest ago is dropped, to be rebuilt on demand.
const MAX_INDEXED_SHAPES: usize = 16;

const MAX_UNINDEXED: usize = 4;

/// Which messages a receive or a probe takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Filter {
    pub peer: Option<PeerId>,
    pub tag: u64,
    pub mask: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Shape {
    names_peer: bool,
    mask: u64,
}

impl Filter {
    #[inline]
    pub fn takes(self, envelope: &Envelope) -> bool {
        (self.tag ^ envelope.tag) & self.mask == 0 && self.peer.is_none_or(|peer| peer == envelope.peer)
    }

    fn shape(self) -> Shape {
        Shape { names_peer: self.peer.is_some(), mask: self.mask }
    }

    fn key(self) -> Self {
        Self { tag: self.tag & self.mask, ..self }
    }
}

impl Shape {
    /// The key of the filters of this shape that match `envelope`.
    fn key(self, envelope: &Envelope) -> Filter {
        Filter { peer: self.names_peer.then_some(envelope.peer), tag: envelope.tag, mask: self.mask }.key()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PostedKey(usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct UnexpectedKey(usize);

/// Receives `R` that wait for messages, and messages `M` that wait for receives.
#[derive(Debug)]
pub(crate) struct Matcher<R, M> {
    posted: Line<(Filter, R)>,
    posted_index: Index,
    /// How many receives of each shape are in that index.
    posted_shapes: Vec<(Shape, usize)>,
    unexpected: Line<(Envelope, M)>,
    /// The most recently used comes last.
    unexpected_indexes: Vec<(Shape, Index)>,
}

/// The front part of a line, by key.
#[derive(Debug)]
struct Index {
    buckets: Buckets<Filter>,
    up_to: Ticket,
}

impl Index {
    fn new() -> Self {
        Self { buckets: Buckets::new(), up_to: 0 }
    }

    fn catch_up<T>(&mut self, line: &Line<T>, mut key: impl FnMut(&T) -> Filter) {
        if line.since(self.up_to).nth(MAX_UNINDEXED).is_some() {
            line.since(self.up_to).for_each(|(index, newcomer)| self.buckets.push(key(newcomer), index));
            self.up_to = line.last_ticket();
        }
    }
}

impl<R, M> Matcher<R, M> {
    pub fn new() -> Self {
        Self {
            posted: Line::new(),
            posted_index: Index::new(),
            posted_shapes: Vec::new(),
            unexpected: Line::new(),
            unexpected_indexes: Vec::new(),
        }
    }

    /// The oldest posted receive that takes `envelope`.
    #[inline]
    pub fn find_receive(&mut self, envelope: &Envelope) -> Option<PostedKey> {
        let (oldest, (filter, _)) = self.posted.first()?;
        if filter.takes(envelope) { Some(oldest) } else { self.look_up_receive(envelope) }.map(PostedKey)
    }

    #[inline]
    pub fn post(&mut self, filter: Filter, receive: R) -> PostedKey {
        PostedKey(self.posted.push((filter, receive)))
    }

    #[inline]
    pub fn take_receive(&mut self, PostedKey(index): PostedKey) -> R {
        let (ticket, (filter, receive)) = self.posted.remove(index);
        if ticket <= self.posted_index.up_to {
            self.unindex_receive(filter, index);
        }
        receive
    }

    pub fn receives(&self) -> usize {
        self.posted.len()
    }

    pub fn has_messages(&self) -> bool {
        self.unexpected.len() > 0
    }

    /// The posted receives that name `peer`, or with `None`, that name nobody.
    pub fn receives_from(&self, peer: Option<PeerId>) -> impl Iterator<Item = &R> {
        self.posted.iter().filter(move |(_, (filter, _))| filter.peer == peer).map(|(_, (_, receive))| receive)
    }

    /// The oldest waiting message that `filter` takes.
    #[inline]
    pub fn find_message(&mut self, filter: Filter) -> Option<UnexpectedKey> {
        let (oldest, (envelope, _)) = self.unexpected.first()?;
        if filter.takes(envelope) { Some(oldest) } else { self.look_up_message(filter) }.map(UnexpectedKey)
    }

    pub fn keep(&mut self, envelope: Envelope, message: M) -> UnexpectedKey {
        UnexpectedKey(self.unexpected.push((envelope, message)))
    }

    pub fn envelope(&self, key: UnexpectedKey) -> Envelope {
        self.unexpected[key.0].0
    }

    pub fn take_message(&mut self, UnexpectedKey(place): UnexpectedKey) -> (Envelope, M) {
        let (ticket, (envelope, message)) = self.unexpected.remove(place);
        for (shape, index) in self.unexpected_indexes.iter_mut().filter(|(_, index)| ticket <= index.up_to) {
            index.buckets.remove(shape.key(&envelope), place);
        }
        (envelope, message)
    }

    pub fn messages_from(&self, peer: PeerId) -> impl Iterator<Item = (UnexpectedKey, &M)> {
        let theirs = self.unexpected.iter().filter(move |(_, (envelope, _))| envelope.peer == peer);
        theirs.map(|(index, (_, message))| (UnexpectedKey(index), message))
    }

    fn look_up_receive(&mut self, envelope: &Envelope) -> Option<usize> {
        self.posted_index.catch_up(&self.posted, |(filter, _)| {
            match self.posted_shapes.iter_mut().find(|(shape, _)| *shape == filter.shape()) {
                Some((_, count)) => *count += 1,
                None => self.posted_shapes.push((filter.shape(), 1)),
            }
            filter.key()
        });
        let hits =
            self.posted_shapes.iter().filter_map(|(shape, _)| self.posted_index.buckets.first(&shape.key(envelope)));
        let newest = || self.posted.since(self.posted_index.up_to).find(|(_, (filter, _))| filter.takes(envelope));
        hits.min_by_key(|index| self.posted.ticket(*index)).or_else(|| newest().map(|(index, _)| index))
    }

    fn unindex_receive(&mut self, filter: Filter, index: usize) {
        self.posted_index.buckets.remove(filter.key(), index);
        self.posted_shapes.retain_mut(|(shape, count)| {
            *count -= usize::from(*shape == filter.shape());
            *count > 0
        });
    }

    fn look_up_message(&mut self, filter: Filter) -> Option<usize> {
        let (indexes, shape) = (&mut self.unexpected_indexes, filter.shape());
        if let Some(position) = indexes.iter().rposition(|(indexed, _)| *indexed == shape) {
            indexes[position..].rotate_left(1);
        } else {
            if indexes.len() == MAX_INDEXED_SHAPES {
                indexes.remove(0);
            }
            indexes.push((shape, Index::new()));
        }
        let (_, index) = indexes.last_mut().expect("just placed");
        index.catch_up(&self.unexpected, |(envelope, _)| shape.key(envelope));
        let newest = || self.unexpected.since(index.up_to).find(|(_, (envelope, _))| filter.takes(envelope));
        index.buckets.first(&filter.key()).or_else(|| newest().map(|(place, _)| place))
    }
}
