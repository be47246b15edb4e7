//! Matching of receives with messages, at a cost that does not grow with how many are waiting.
//!
//! Filters of one *shape* (the same mask, and a named peer or not) match by equality, so each shape is a hash lookup.
//! An arriving message looks up every shape that is posted and takes the oldest hit. Waiting messages are indexed
//! under each shape that receives have lately used.
//!
//! The number of shapes is bounded on both sides. Past the bound, the most alike share an index on what they have in
//! common, and a lookup searches its bucket.
//!
//! Most traffic comes in order, so the oldest in line is tried first, and an index is brought up to date only when that
//! fails. Even then the newest few are left out and searched, since they tend to leave soon, and a write to a large
//! table misses the cache.

use smart_default::SmartDefault;

use super::buckets::Buckets;
use super::fifo::{Fifo, Ticket};
use super::shape::Shape;
use super::{Envelope, PeerId};

/// The most indexes of waiting messages. Each takes memory for every message.
const MAX_MESSAGE_INDEXES: usize = 16;

/// The most shapes under which posted receives are indexed. Each costs an arriving message a lookup.
const MAX_POSTED_SHAPES: usize = 64;

/// About how many entries of a bucket can be passed over in the time that it takes to index one.
const INDEXING_COST: usize = 4;

const MAX_UNINDEXED: usize = 4;

/// Which messages a receive or a probe takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Filter {
    pub peer: Option<PeerId>,
    pub tag: u64,
    pub mask: u64,
    /// With no `peer`: whether it goes on waiting when a peer is lost. Matching does not look at this.
    pub ignores_losses: bool,
}

impl Filter {
    #[inline]
    pub fn new(peer: Option<PeerId>, tag: u64, mask: u64) -> Self {
        Self { peer, tag, mask, ignores_losses: false }
    }

    fn all_from(peer: Option<PeerId>) -> Self {
        Self::new(peer, 0, 0)
    }

    #[inline]
    pub fn takes(self, envelope: &Envelope) -> bool {
        (self.tag ^ envelope.tag) & self.mask == 0 && self.peer.is_none_or(|peer| peer == envelope.peer)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PostedKey(usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct UnexpectedKey(usize);

/// Receives `R` that wait for messages, and messages `M` that wait for receives.
#[derive(Debug, SmartDefault)]
pub(crate) struct Matcher<R, M> {
    posted: Fifo<(Filter, R)>,
    posted_index: PostedIndex,
    /// By the peer alone, for when one leaves.
    posted_by_peer: Index,
    unexpected: Fifo<(Envelope, M)>,
    unexpected_indexes: MessageIndexes,
}

/// The front part of a line, by key.
#[derive(Debug, Default)]
struct Index {
    buckets: Buckets<Filter>,
    up_to: Ticket,
}

impl Index {
    fn catch_up<T>(&mut self, fifo: &Fifo<T>, mut key: impl FnMut(&T) -> Filter) {
        if fifo.since(self.up_to).nth(MAX_UNINDEXED).is_some() {
            fifo.since(self.up_to).for_each(|(index, newcomer)| self.buckets.push(key(newcomer), index));
            self.up_to = fifo.last_ticket();
        }
    }

    /// The places of all in `fifo` that have `wanted` as their key, oldest first.
    fn all<'a, T>(
        &'a mut self,
        fifo: &'a Fifo<T>,
        key: impl Fn(&T) -> Filter,
        wanted: Filter,
    ) -> impl Iterator<Item = usize> {
        self.catch_up(fifo, &key);
        let newest = fifo.since(self.up_to).filter(move |(_, newcomer)| key(newcomer) == wanted);
        self.buckets.list(&wanted).chain(newest.map(|(place, _)| place))
    }
}

/// The indexes of waiting messages, each of which has them all.
#[derive(Debug, Default)]
struct MessageIndexes {
    by_shape: Vec<(Shape, Index)>,
    /// How many indexes have been started since all were last dropped.
    built: usize,
    /// How many entries of shared buckets have been searched in vain since then.
    passed_over: usize,
}

impl MessageIndexes {
    /// The position of the index that serves `wanted`, when there are `waiting` messages.
    #[inline]
    fn serving(&mut self, wanted: Shape, waiting: usize) -> usize {
        let own = self.by_shape.iter().position(|(shape, _)| *shape == wanted);
        own.unwrap_or_else(|| self.add_or_share(wanted, waiting))
    }

    fn add_or_share(&mut self, wanted: Shape, waiting: usize) -> usize {
        // Shapes that are no longer used may be what spoils the sharing. A fresh start costs less than has been lost.
        if self.passed_over > self.built * waiting * INDEXING_COST {
            *self = Self::default();
        }
        if self.by_shape.len() < MAX_MESSAGE_INDEXES {
            self.built += 1;
            self.by_shape.push((wanted, Index::default()));
            return self.by_shape.len() - 1;
        }
        let nearest = wanted.nearest(self.by_shape.iter().map(|(shape, _)| *shape));
        let common = wanted.common(self.by_shape[nearest].0);
        if common != self.by_shape[nearest].0 {
            self.built += 1;
            self.by_shape[nearest] = (common, Index::default());
        }
        nearest
    }
}

/// The front part of the posted receives, each under one shape: its own, or one that compares less.
#[derive(Debug, Default)]
struct PostedIndex {
    buckets: Buckets<Filter>,
    up_to: Ticket,
    /// The shapes that have members.
    shapes: Vec<Shape>,
    members: Buckets<Shape>,
    /// The shape that each receive is under, by its place.
    shape_at: Vec<Shape>,
}

impl PostedIndex {
    fn catch_up<R>(&mut self, fifo: &Fifo<(Filter, R)>) {
        if fifo.since(self.up_to).nth(MAX_UNINDEXED).is_some() {
            for (place, (filter, _)) in fifo.since(self.up_to) {
                let shape = self.serving(Shape::of(*filter), fifo);
                self.insert(shape, *filter, place);
            }
            self.up_to = fifo.last_ticket();
        }
    }

    /// The shape for a new receive of the shape `wanted`.
    fn serving<R>(&mut self, wanted: Shape, fifo: &Fifo<(Filter, R)>) -> Shape {
        if self.shapes.contains(&wanted) {
            return wanted;
        }
        if self.shapes.len() < MAX_POSTED_SHAPES {
            self.shapes.push(wanted);
            return wanted;
        }
        let nearest = self.shapes[wanted.nearest(self.shapes.iter().copied())];
        let common = wanted.common(nearest);
        if common != nearest {
            // The common shape has no members yet, or it would have been the nearest. So its buckets stay in order.
            self.shapes.push(common);
            while let Some(place) = self.members.first(&nearest) {
                self.remove(fifo[place].0, place);
                self.insert(common, fifo[place].0, place);
            }
        }
        common
    }

    fn insert(&mut self, shape: Shape, filter: Filter, place: usize) {
        if self.shape_at.len() <= place {
            self.shape_at.resize(place + 1, Shape::default());
        }
        self.shape_at[place] = shape;
        self.buckets.push(shape.widen(filter), place);
        self.members.push(shape, place);
    }

    fn remove(&mut self, filter: Filter, place: usize) {
        let shape = self.shape_at[place];
        self.buckets.remove(shape.widen(filter), place);
        self.members.remove(shape, place);
        if self.members.first(&shape).is_none() {
            self.shapes.retain(|other| *other != shape);
        }
    }
}

impl<R, M> Matcher<R, M> {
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
    pub fn receive(&self, key: PostedKey) -> &R {
        &self.posted[key.0].1
    }

    pub fn receive_mut(&mut self, key: PostedKey) -> &mut R {
        &mut self.posted[key.0].1
    }

    /// What a posted receive takes, and its place in the order of posting.
    #[inline]
    pub fn posting(&self, key: PostedKey) -> (Filter, Ticket) {
        (self.posted[key.0].0, self.posted.ticket(key.0))
    }

    /// The place in the order of posting of a receive that has its message without being posted.
    #[inline]
    pub fn skip_posting(&mut self) -> Ticket {
        self.posted.skip()
    }

    /// Posts a receive again, in its old place. That is rare, so the indexes are simply started afresh.
    pub fn repost(&mut self, ticket: Ticket, filter: Filter, receive: R) -> PostedKey {
        (self.posted_index, self.posted_by_peer) = Default::default();
        PostedKey(self.posted.insert(ticket, (filter, receive)))
    }

    #[inline]
    pub fn take_receive(&mut self, PostedKey(index): PostedKey) -> R {
        let (ticket, (filter, receive)) = self.posted.remove(index);
        if ticket <= self.posted_index.up_to {
            self.posted_index.remove(filter, index);
        }
        if ticket <= self.posted_by_peer.up_to {
            self.unindex_by_peer(filter, index);
        }
        receive
    }

    pub fn receives(&self) -> usize {
        self.posted.len()
    }

    pub fn messages(&self) -> usize {
        self.unexpected.len()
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

    pub fn add_message(&mut self, envelope: Envelope, message: M) -> UnexpectedKey {
        UnexpectedKey(self.unexpected.push((envelope, message)))
    }

    /// The place in the order of arrival of a message that has its receive without waiting.
    #[inline]
    pub fn skip_arrival(&mut self) -> Ticket {
        self.unexpected.skip()
    }

    pub fn arrival_of(&self, key: UnexpectedKey) -> Ticket {
        self.unexpected.ticket(key.0)
    }

    /// Has a message that was matched wait again, in its old place.
    pub fn restore(&mut self, arrival: Ticket, envelope: Envelope, message: M) -> UnexpectedKey {
        let place = self.unexpected.insert(arrival, (envelope, message));
        for (shape, index) in self.unexpected_indexes.by_shape.iter_mut().filter(|(_, index)| arrival <= index.up_to) {
            index.buckets.insert(shape.key(&envelope), place, |other| self.unexpected.ticket(*other) > arrival);
        }
        UnexpectedKey(place)
    }

    pub fn message_mut(&mut self, key: UnexpectedKey) -> &mut M {
        &mut self.unexpected[key.0].1
    }

    pub fn envelope(&self, key: UnexpectedKey) -> Envelope {
        self.unexpected[key.0].0
    }

    pub fn take_message(&mut self, UnexpectedKey(place): UnexpectedKey) -> (Envelope, M) {
        let (ticket, (envelope, message)) = self.unexpected.remove(place);
        for (shape, index) in self.unexpected_indexes.by_shape.iter_mut().filter(|(_, index)| ticket <= index.up_to) {
            index.buckets.remove(shape.key(&envelope), place);
        }
        (envelope, message)
    }

    pub fn messages_from(&mut self, peer: PeerId) -> impl Iterator<Item = (UnexpectedKey, &M)> {
        let wanted = Filter::all_from(Some(peer));
        let serving = self.unexpected_indexes.serving(Shape::of(wanted), self.unexpected.len());
        let (shape, index) = &mut self.unexpected_indexes.by_shape[serving];
        let (shape, fifo) = (*shape, &self.unexpected);
        let bucket = index.all(fifo, move |(envelope, _)| shape.key(envelope), shape.widen(wanted));
        bucket.filter(move |place| fifo[*place].0.peer == peer).map(|place| (UnexpectedKey(place), &fifo[place].1))
    }

    fn look_up_receive(&mut self, envelope: &Envelope) -> Option<usize> {
        self.posted_index.catch_up(&self.posted);
        let (index, fifo) = (&self.posted_index, &self.posted);
        let takes = |place: &usize| fifo[*place].0.takes(envelope);
        let hits = index.shapes.iter().filter_map(|shape| index.buckets.list(&shape.key(envelope)).find(takes));
        let newest = || fifo.since(index.up_to).map(|(place, _)| place).find(takes);
        hits.min_by_key(|place| fifo.ticket(*place)).or_else(newest)
    }

    #[cold]
    fn unindex_by_peer(&mut self, filter: Filter, index: usize) {
        self.posted_by_peer.buckets.remove(Filter::all_from(filter.peer), index);
    }

    fn look_up_message(&mut self, filter: Filter) -> Option<usize> {
        let (indexes, fifo) = (&mut self.unexpected_indexes, &self.unexpected);
        let serving = indexes.serving(Shape::of(filter), fifo.len());
        let (shape, index) = &mut indexes.by_shape[serving];
        index.catch_up(fifo, |(envelope, _)| shape.key(envelope));
        for place in index.buckets.list(&shape.widen(filter)) {
            if filter.takes(&fifo[place].0) {
                return Some(place);
            }
            indexes.passed_over += 1;
        }
        fifo.since(index.up_to).find(|(_, (envelope, _))| filter.takes(envelope)).map(|(place, _)| place)
    }
}
