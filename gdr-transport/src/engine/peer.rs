//! What the engine keeps for a peer that is connected.

use std::collections::VecDeque;
use std::time::Instant;

use super::accesses::{Addressee, Incoming, Outgoing};
use super::names::{PeerName, ProcessName};
use super::patience::Wait;
use super::requests::RequestId;
use crate::cipher::Cipher;
use crate::error::{Error, ErrorKind};
use crate::link::{Direction, INLINE_LIMIT};
use crate::memory::InFlight;
use crate::os::NotInherited;
use crate::path::{self, Connection, Resources};
use crate::protocol::{
    Bid, COST_PER_MESSAGE, CreditOwed, Ending, Frame, GpuId, Inbox, MatchHistory, MessageId, Outbox, PeerId, Port,
    Role, UnexpectedKey,
};
use crate::route::{Allowed, Link, Path};

/// Up to this many sends in a row leave at once, since their thread may go on to compute.
const LONG_BURST: usize = 8;
const MOST_GATHERED: usize = 16;
/// The most that a link is given to hold for a silent peer. Each link takes far more for a peer's misbehaviour.
const MAX_OVERRUN: usize = 32 << 20;

/// The peer's settings that matter to us, from the handshake.
#[derive(Debug)]
pub(crate) struct PeerSettings {
    pub paths: Allowed<Path>,
    pub eager_credit: usize,
    /// For a `tcp` link, why it is not `rdma`.
    pub not_rdma: Option<Error>,
    pub cipher: Cipher,
    pub process: ProcessName,
}

/// One counted reference to a peer, to be ended with `Engine::detach`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attachment {
    pub peer: PeerId,
    pub link: Link,
}

/// An announced message, by its peer and its id.
pub(super) type Open = (PeerId, MessageId);

/// Where an announced message is at its receiver.
#[derive(Debug, Clone, Copy)]
pub(super) enum Place {
    Unexpected(UnexpectedKey),
    Claimed(RequestId),
    Matched(RequestId),
}

/// A close that this side has begun. The peer takes no new sends.
pub(super) struct Closing {
    pub wait: Wait,
    /// Whether a call will return the outcome. If none will, a failure is logged.
    pub has_caller: bool,
    /// When we said goodbye, if the link is to stay until the peer has read our last frames or unmapped what we shared.
    pub lingering_since: Option<Instant>,
}

/// The sends to one peer that have not left, in the order that matching must see.
#[derive(Default)]
pub(super) struct SendQueue {
    pub sends: VecDeque<RequestId>,
    /// The newest of them that has to complete whatever the peer is doing.
    pub last_short: Option<RequestId>,
    /// Short sends that have been announced for lack of credit, oldest first. Some may have ended.
    pub without_credit: VecDeque<RequestId>,
    /// Whether none has left since the last check for silence.
    pub is_stalled: bool,
    /// What the link has been given since it last had room, in the units of credit.
    overrun: usize,
    /// How many sends have been started since the last round of progress.
    pub burst: usize,
}

pub(super) struct Peer {
    /// Closes the link's descriptors in a forked child.
    _not_inherited: NotInherited,
    pub connection: Connection,
    /// The id of its context.
    pub context: [u8; 16],
    pub name: PeerName,
    pub not_rdma: Option<Error>,
    pub queue: SendQueue,
    pub outbox: Outbox<RequestId>,
    pub inbox: Inbox<Place>,
    pub owed: CreditOwed,
    pub outgoing_accesses: Outgoing,
    pub incoming_accesses: Incoming,
    pub addressee: Option<Addressee>,
    /// Kept only over a network.
    pub history: MatchHistory,
    /// In the order of their answers, each with the GPU of ours that it is about.
    pub pings: VecDeque<(RequestId, Option<GpuId>)>,
    /// A short send has waited for it in vain, and no frame has come since. Later ones do not wait.
    pub is_silent: bool,
    /// It has ended, and our own copies to and from it have drained.
    pub is_quiesced_here: bool,
    pub proxy_address: Option<Vec<u8>>,
    pub knows_our_proxy: bool,
    pub closing: Option<Closing>,
    /// Whether it has said `Leaving`, and whether we have.
    pub is_leaving: bool,
    pub knows_we_leave: bool,
}

impl Peer {
    pub fn new(connection: Connection, context: [u8; 16], not_rdma: Option<Error>, our_credit: usize) -> Self {
        Self {
            _not_inherited: NotInherited::new(connection.transport.descriptors().into_iter().map(|(it, _)| it)),
            name: connection.id.into(),
            connection,
            context,
            not_rdma,
            queue: SendQueue::default(),
            outbox: Outbox::new(),
            inbox: Inbox::new(),
            owed: CreditOwed::new(our_credit),
            outgoing_accesses: Outgoing::default(),
            incoming_accesses: Incoming::default(),
            addressee: None,
            history: MatchHistory::default(),
            pings: VecDeque::new(),
            is_silent: false,
            is_quiesced_here: false,
            proxy_address: None,
            knows_our_proxy: false,
            closing: None,
            is_leaving: false,
            knows_we_leave: false,
        }
    }

    pub fn id(&self) -> PeerId {
        self.connection.id
    }

    /// Whether frames no longer pass. The link stays only until neither side touches the other's memory.
    pub fn has_ended(&self) -> bool {
        self.connection.is_shut()
    }

    /// Whether the next send is to wait for others, or for the next round of progress, to share a system call.
    #[inline]
    pub fn gathers_sends(&self) -> bool {
        let SendQueue { sends, burst, .. } = &self.queue;
        self.connection.capabilities.gathers_sends && *burst >= LONG_BURST && sends.len() < MOST_GATHERED
    }

    /// Whether a send of `len` bytes, `inline_len` of them in its frame, leaves now. If a short send is waiting behind
    /// a silent peer, it leaves even though the link has to hold it.
    #[inline]
    pub fn takes_send(&mut self, inline_len: usize, len: usize) -> bool {
        let queue = &mut self.queue;
        if self.connection.transport.has_room(inline_len) {
            queue.overrun = 0;
            return true;
        }
        let overruns = self.is_silent && queue.last_short.is_some() && queue.overrun < MAX_OVERRUN;
        if overruns {
            queue.overrun += len.min(INLINE_LIMIT) + COST_PER_MESSAGE;
        }
        overruns
    }

    /// Moves the link's queued work on, and tells whether nothing at all is left to send.
    #[inline]
    pub fn is_flushed(&mut self) -> bool {
        let Connection { transport, turns, pieces, .. } = &mut self.connection;
        let has_queued = !self.queue.sends.is_empty() || !self.outgoing_accesses.queue.is_empty();
        transport.flush() && !has_queued && turns.is_empty() && pieces.is_empty()
    }

    /// Returns the credit of a message of `len` bytes that no longer waits.
    #[inline]
    pub fn return_credit(&mut self, len: usize) {
        if let Some(bytes) = self.owed.matched(len) {
            self.connection.send(Frame::Credit { bytes });
        }
    }

    /// Every request that a queue or table here names, some of them twice and some long gone.
    pub fn requests(&self) -> impl Iterator<Item = RequestId> {
        let receives =
            self.inbox.places().filter_map(|place| if let Place::Matched(id) = place { Some(id) } else { None });
        let waiting = self.queue.sends.iter().chain(&self.connection.pieces).copied();
        let accesses = self.outgoing_accesses.queue.iter().map(|it| it.request);
        waiting.chain(accesses).chain(self.outbox.sends()).chain(receives)
    }
}

/// What the state machine of one message acts on.
pub(super) struct MessagePort<'a> {
    pub peer: &'a mut Peer,
    pub resources: &'a Resources,
    pub role: Role,
    /// `None` for a message that has no buffer yet.
    pub in_flight: Option<&'a mut InFlight>,
}

impl Port<Error> for MessagePort<'_> {
    fn send(&mut self, frame: Frame) {
        self.peer.connection.send(frame);
    }

    fn takes_bids(&self) -> bool {
        self.peer.connection.capabilities.is_local
    }

    #[inline]
    fn bid(&mut self, id: MessageId, bid: Bid) -> Bid {
        let direction = if self.role == Role::Send { Direction::Outgoing } else { Direction::Incoming };
        self.peer.connection.transport.local().expect("the link takes bids").bid(direction, id, bid)
    }

    fn close(&mut self, id: MessageId) {
        match self.role {
            Role::Send => _ = self.peer.outbox.close(id),
            Role::Recv => self.peer.inbox.close(id),
        }
    }

    fn end_exposure(&mut self) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.end_exposure();
        }
    }

    #[cold]
    fn error(&mut self, ending: Ending) -> Error {
        let Peer { connection, name, .. } = &*self.peer;
        let what = match (ending, self.role) {
            (Ending::NoPath { reason }, _) => return path::no_path(Some(connection), self.resources, name.id, reason),
            (_, Role::Send) => "could not receive the message",
            (Ending::Withdrawn, Role::Recv) => GAVE_UP,
            (_, Role::Recv) => "could not send the rest of the message",
        };
        name.error(ErrorKind::PeerFailed, format_args!("{name} {what}"))
    }
}

/// What a sender has done, if its receiver cannot undo the match.
pub(super) const GAVE_UP: &str = "cancelled the message before it had heard that this receive matched";
