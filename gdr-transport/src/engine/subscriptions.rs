//! Peers that have come and gone, queued for each part of the program that has asked to hear of them.

use std::collections::VecDeque;
use std::mem;
use std::task::Waker;

use slab::Slab;

use super::requests::Requests;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::PeerId;

/// What has happened to a peer. See [`Context::peer_events`](crate::Context::peer_events).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum PeerEvent {
    /// It has connected, whichever side called. A caller of a listener counts once it has been accepted.
    Connected(PeerId),
    /// Either side has closed the connection.
    Closed(PeerId),
    /// It has died, or can no longer be reached. The error says which.
    Lost(PeerId, Error),
}

impl PeerEvent {
    pub(super) fn of_end(peer: PeerId, error: &Error) -> Self {
        if error.kind() == ErrorKind::Closed { Self::Closed(peer) } else { Self::Lost(peer, error.clone()) }
    }
}

pub(super) struct Subscriptions {
    pub all: Slab<Subscription>,
    /// The most events that one subscription holds.
    limit: usize,
}

#[derive(Default)]
pub(super) struct Subscription {
    events: VecDeque<PeerEvent>,
    /// How many of the oldest have been discarded for lack of room, since that was last reported.
    discarded: usize,
    pub waker: Option<Waker>,
}

impl Subscriptions {
    pub fn new(max_peers: usize) -> Self {
        Self { all: Slab::new(), limit: 2 * max_peers }
    }

    /// Adds a subscription that begins with the peers that are `connected`.
    pub fn add(&mut self, connected: impl Iterator<Item = PeerId>) -> usize {
        self.all.insert(Subscription { events: connected.map(PeerEvent::Connected).collect(), ..Default::default() })
    }

    pub fn publish(&mut self, event: &PeerEvent, requests: &mut Requests) {
        for (_, subscription) in &mut self.all {
            if subscription.events.len() >= self.limit {
                subscription.events.pop_front();
                subscription.discarded += 1;
            }
            subscription.events.push_back(event.clone());
        }
        self.wake_all(requests);
    }

    pub fn wake_all(&mut self, requests: &mut Requests) {
        requests.wakers.extend(self.all.iter_mut().filter_map(|(_, subscription)| subscription.waker.take()));
        requests.has_news = true;
    }
}

impl Subscription {
    pub fn next(&mut self) -> Option<Result<PeerEvent>> {
        let discarded = mem::take(&mut self.discarded);
        if discarded == 0 {
            return self.events.pop_front().map(Ok);
        }
        let text =
            format!("{discarded} peer events were discarded, since twice GDRT_MAX_PEERS were waiting to be taken");
        Some(Err(Error::new(ErrorKind::Limit, text)))
    }
}
