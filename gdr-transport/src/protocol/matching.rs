//! Matching of receives with messages, at a cost that does not grow with how many are waiting.
//!
//! Filters of one *shape* (the same mask, and a named peer or not) match by equality, so each shape is a hash lookup.
//! An arriving message looks up every shape that is posted and takes the oldest hit. Waiting messages are indexed
//! under each shape that receives have lately used.

use slab::Slab;

use super::buckets::Buckets;
use super::{Envelope, PeerId};

/// Past this many, the index of the shape that was used longest ago is dropped, to be rebuilt on demand.
const MAX_INDEXED_SHAPES: usize = 16;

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

#[derive(Debug)]
struct Waiting<K, V> {
    order: u64,
    key: K,
    value: V,
}

/// Receives `R` that wait for messages, and messages `M` that wait for receives.
#[derive(Debug)]
pub(crate) struct Matcher<R, M> {
    order: u64,
    posted: Slab<Waiting<Filter, R>>,
    posted_by_key: Buckets<Filter>,
    posted_shapes: Vec<(Shape, usize)>,
    unexpected: Slab<Waiting<Envelope, M>>,
    /// The most recently used comes last.
    indexes: Vec<(Shape, Buckets<Filter>)>,
}

impl<R, M> Matcher<R, M> {
    pub fn new() -> Self {
        Self {
            order: 0,
            posted: Slab::new(),
            posted_by_key: Buckets::new(),
            posted_shapes: Vec::new(),
            unexpected: Slab::new(),
            indexes: Vec::new(),
        }
    }

    /// The oldest posted receive that takes `envelope`.
    pub fn find_receive(&self, envelope: &Envelope) -> Option<PostedKey> {
        let hits = self.posted_shapes.iter().filter_map(|(shape, _)| self.posted_by_key.first(&shape.key(envelope)));
        hits.min_by_key(|index| self.posted[*index].order).map(PostedKey)
    }

    pub fn post(&mut self, filter: Filter, receive: R) -> PostedKey {
        self.order += 1;
        let index = self.posted.insert(Waiting { order: self.order, key: filter.key(), value: receive });
        self.posted_by_key.push(filter.key(), index);
        match self.posted_shapes.iter_mut().find(|(shape, _)| *shape == filter.shape()) {
            Some((_, count)) => *count += 1,
            None => self.posted_shapes.push((filter.shape(), 1)),
        }
        PostedKey(index)
    }

    pub fn take_receive(&mut self, PostedKey(index): PostedKey) -> R {
        let Waiting { key, value, .. } = self.posted.remove(index);
        self.posted_by_key.remove(key, index);
        self.posted_shapes.retain_mut(|(shape, count)| {
            *count -= usize::from(*shape == key.shape());
            *count > 0
        });
        value
    }

    pub fn receives(&self) -> usize {
        self.posted.len()
    }

    /// The posted receives that name `peer`, or with `None`, that name nobody.
    pub fn receives_from(&self, peer: Option<PeerId>) -> impl Iterator<Item = &R> {
        self.posted.iter().filter(move |(_, it)| it.key.peer == peer).map(|(_, it)| &it.value)
    }

    /// The oldest waiting message that `filter` takes.
    pub fn find_message(&mut self, filter: Filter) -> Option<UnexpectedKey> {
        if self.unexpected.is_empty() {
            return None;
        }
        self.index_for(filter.shape()).first(&filter.key()).map(UnexpectedKey)
    }

    pub fn keep(&mut self, envelope: Envelope, message: M) -> UnexpectedKey {
        self.order += 1;
        let index = self.unexpected.insert(Waiting { order: self.order, key: envelope, value: message });
        self.indexes.iter_mut().for_each(|(shape, buckets)| buckets.push(shape.key(&envelope), index));
        UnexpectedKey(index)
    }

    pub fn envelope(&self, key: UnexpectedKey) -> Envelope {
        self.unexpected[key.0].key
    }

    pub fn take_message(&mut self, UnexpectedKey(index): UnexpectedKey) -> (Envelope, M) {
        let Waiting { key: envelope, value, .. } = self.unexpected.remove(index);
        self.indexes.iter_mut().for_each(|(shape, buckets)| buckets.remove(shape.key(&envelope), index));
        (envelope, value)
    }

    pub fn messages_from(&self, peer: PeerId) -> impl Iterator<Item = (UnexpectedKey, &M)> {
        let theirs = self.unexpected.iter().filter(move |(_, it)| it.key.peer == peer);
        theirs.map(|(index, it)| (UnexpectedKey(index), &it.value))
    }

    fn index_for(&mut self, shape: Shape) -> &Buckets<Filter> {
        if let Some(position) = self.indexes.iter().rposition(|(indexed, _)| *indexed == shape) {
            self.indexes[position..].rotate_left(1);
        } else {
            if self.indexes.len() == MAX_INDEXED_SHAPES {
                self.indexes.remove(0);
            }
            let mut waiting: Vec<_> = self.unexpected.iter().collect();
            waiting.sort_unstable_by_key(|(_, it)| it.order);
            let mut buckets = Buckets::new();
            waiting.into_iter().for_each(|(index, it)| buckets.push(shape.key(&it.key), index));
            self.indexes.push((shape, buckets));
        }
        &self.indexes.last().expect("just placed").1
    }
}
