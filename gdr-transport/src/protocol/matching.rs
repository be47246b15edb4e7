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
    fn all_from(peer: Option<PeerId>) -> Self {
        Self { peer, tag: 0, mask: 0 }
    }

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
    /// By the peer alone, for when one leaves.
    posted_by_peer: Index,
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

    /// The places of all in `line` that have `wanted` as their key, oldest first.
    fn all<'a, T>(
        &'a mut self,
        line: &'a Line<T>,
        key: impl Fn(&T) -> Filter,
        wanted: Filter,
    ) -> impl Iterator<Item = usize> {
        self.catch_up(line, &key);
        let newest = line.since(self.up_to).filter(move |(_, newcomer)| key(newcomer) == wanted);
        self.buckets.list(&wanted).chain(newest.map(|(place, _)| place))
    }
}

impl<R, M> Matcher<R, M> {
    pub fn new() -> Self {
        Self {
            posted: Line::new(),
            posted_index: Index::new(),
            posted_shapes: Vec::new(),
            posted_by_peer: Index::new(),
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
        if ticket <= self.posted_by_peer.up_to {
            self.unindex_by_peer(filter, index);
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
    pub fn receives_from(&mut self, peer: Option<PeerId>) -> impl Iterator<Item = &R> {
        let key = |(filter, _): &(Filter, R)| Filter::all_from(filter.peer);
        self.posted_by_peer.all(&self.posted, key, Filter::all_from(peer)).map(|place| &self.posted[place].1)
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

    pub fn messages_from(&mut self, peer: PeerId) -> impl Iterator<Item = (UnexpectedKey, &M)> {
        let wanted = Filter::all_from(Some(peer));
        let index = index_for(&mut self.unexpected_indexes, wanted.shape());
        let theirs = index.all(&self.unexpected, |(envelope, _)| Filter::all_from(Some(envelope.peer)), wanted);
        theirs.map(|place| (UnexpectedKey(place), &self.unexpected[place].1))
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

    #[cold]
    fn unindex_by_peer(&mut self, filter: Filter, index: usize) {
        self.posted_by_peer.buckets.remove(Filter::all_from(filter.peer), index);
    }

    fn look_up_message(&mut self, filter: Filter) -> Option<usize> {
        let shape = filter.shape();
        let index = index_for(&mut self.unexpected_indexes, shape);
        index.catch_up(&self.unexpected, |(envelope, _)| shape.key(envelope));
        let newest = || self.unexpected.since(index.up_to).find(|(_, (envelope, _))| filter.takes(envelope));
        index.buckets.first(&filter.key()).or_else(|| newest().map(|(place, _)| place))
    }
}

/// The index of this shape, which becomes the most recently used.
#[inline]
fn index_for(indexes: &mut Vec<(Shape, Index)>, shape: Shape) -> &mut Index {
    if let Some(position) = indexes.iter().rposition(|(indexed, _)| *indexed == shape) {
        indexes[position..].rotate_left(1);
    } else {
        if indexes.len() == MAX_INDEXED_SHAPES {
            indexes.remove(0);
        }
        indexes.push((shape, Index::new()));
    }
    &mut indexes.last_mut().expect("just placed").1
}
