//! A connected link, as the engine sees it.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::control_socket::ControlSocket;
use super::credits::Class;
use super::failover::Spare;
use super::incoming::{Delivery, Incoming, regions};
use super::message_ring::{Cell, MessageRing};
use super::outgoing::{Exposed, Outgoing};
use super::pairing::{Home, Sender};
use super::rail::Event;
use super::rails::Rails;
use super::staging::Staging;
use super::wire::{Kind, Piece, UnreachableNote, announced_keys};
use crate::cuda::{CudaResult, Gpu};
use crate::error::{Error, ErrorKind, Result};
use crate::link::pool::Share;
use crate::link::{Direct, Direction, INLINE_LIMIT, NetworkTransport, Payload, Received, Slot, Transport, Watch};
use crate::os::Span;
use crate::protocol::{Frame, MessageId, RemoteKeys, Violation};
use crate::route::Link;
use crate::verbs::CompletionChannel;

const MAX_DIRECT_LEN: usize = 16 << 20;
/// How many bytes of callers' buffers may be exposed: enough that the peer reads one piece while it hears of the next.
const DIRECT_WINDOW: usize = 3 * MAX_DIRECT_LEN;
/// How often a close that waits for the peer's word looks whether the first rail still works.
const CLOSING_PROBE_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Rdma {
    /// First, so that the NICs have stopped before any memory goes.
    pub(super) rails: Rails,
    pub(super) spare: Option<Spare>,
    pub(super) ring: MessageRing,
    incoming: Incoming,
    outgoing: Outgoing,
    /// How many buffers the peer may read by the keys in their announcements.
    exposed_by_key: usize,
    share: Share,
    staging: Arc<Staging>,
    /// The channels of the first rail and of the spare, whose descriptors stay open for as long as the link.
    watched: Vec<Arc<CompletionChannel>>,
    pub(super) control: ControlSocket,
    /// Empty between calls; kept for its allocation.
    events: Vec<Event>,
    /// The cell of the frame that was delivered last, if its payload is inline.
    held: Option<Cell>,
    /// Counts of frames: up to the last with a message's bytes, and those that the peer's NIC is known to have.
    messages_end: u64,
    pub(super) frames_acknowledged: u64,
    last_closing_probe: Option<Instant>,
    said_goodbye: bool,
    is_shut: bool,
    /// Why the rails are fenced, if they are.
    ended: Option<Error>,
}

impl Rdma {
    pub(super) fn new(
        mut rails: Rails,
        spare: Option<Spare>,
        ring: MessageRing,
        control: ControlSocket,
        staging: Arc<Staging>,
    ) -> Self {
        Self {
            watched: spare.iter().map(|it| it.rail.wake_ups()).chain([rails.first().wake_ups()]).cloned().collect(),
            rails,
            spare,
            ring,
            incoming: Incoming::default(),
            outgoing: Outgoing::default(),
            exposed_by_key: 0,
            share: Share::new(Arc::clone(&staging.pool)),
            staging,
            control,
            events: Vec::new(),
            held: None,
            messages_end: 0,
            frames_acknowledged: 0,
            last_closing_probe: None,
            said_goodbye: false,
            is_shut: false,
            ended: None,
        }
    }

    /// Runs a step unless the link has ended, and ends it if the step fails.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if self.ended.is_none()
            && let Err(error) = step(self)
        {
            self.end(error);
        }
    }

    fn end(&mut self, error: Error) {
        self.spare = None;
        // What has arrived is still to be delivered.
        _ = self.collect();
        self.rails.fence();
        self.incoming.forget_announced();
        self.outgoing.abandon(&mut self.share);
        self.control.hang_up(self.said_goodbye);
        self.ended = Some(error);
    }

    /// Takes in what the NICs have done, and tells whether the first rail had any news.
    fn collect(&mut self) -> Result<bool> {
        let mut events = mem::take(&mut self.events);
        let polled = self.rails.first().poll(&mut events);
        let handled = events.drain(..).try_for_each(|event| self.on_event(event));
        self.events = events;
        self.outgoing.take_back(self.ring.credits.frames_returned(), &mut self.share);
        if self.ring.sequence.is_delivered() && self.outgoing.is_empty() {
            self.frames_acknowledged = self.outgoing.frames;
        }
        // The rest of the batch is lost, so nothing that comes after it may be taken in.
        handled.inspect_err(|_| self.rails.first().fence())?;
        let has_news = polled.or_else(|cause| self.change_rail(cause).map(|()| true))?;
        self.rails.poll_others();
        Ok(has_news)
    }

    fn on_event(&mut self, event: Event) -> Result<()> {
        let message = match event {
            Event::Sent(number) => {
                self.ring.sequence.on_sent(number);
                return Ok(());
            }
            Event::Resume { arrived } => return self.ring.resume(self.rails.first(), arrived),
            Event::Arrived { cell, len } => self.ring.on_arrival(cell, len)?,
        };
        match message.kind {
            Kind::Inline | Kind::Piece | Kind::List if !self.is_shut => {
                return Ok(self.incoming.admit(message, self.rails.peer_nics())?);
            }
            // Its credit would tell the sender that the chunk had been read.
            Kind::Piece | Kind::List
                // SAFETY: we hold the cell.
                if matches!(Frame::decode(unsafe { message.frame.bytes() })?, Frame::Chunk { .. }) =>
            {
                return Err(shut());
            }
            // A peer that is closing too needs its credit back to finish.
            Kind::Inline | Kind::Piece | Kind::List => self.ring.credits.hurry(),
            Kind::Status => {}
            Kind::Unreachable => {
                // SAFETY: we hold the cell.
                let (id, address) = UnreachableNote::decode(unsafe { message.body.bytes() })?;
                self.rails.unreachable_nics |= self.outgoing.mark_unreachable(id, address)?;
            }
            Kind::Home => {
                // SAFETY: we hold the cell.
                let home = Home::read_from_bytes(unsafe { message.body.bytes() }).ok();
                let home = home.filter(|home| home.is_among(self.rails.peer_nics()));
                self.rails.pairing.theirs.home = home.ok_or(Violation("it names a NIC that it does not have"))?;
            }
            // SAFETY: we hold the cell.
            kind => self.rails.on_note(kind, unsafe { message.body.bytes() })?,
        }
        self.free(message.cell);
        Ok(())
    }

    fn free(&mut self, cell: Cell) {
        self.ring.free(self.rails.first(), cell);
    }

    /// Takes up the context's nearest NICs and tells the peer, if it has begun to use a GPU since the link was made.
    #[inline]
    fn follow_home(&mut self) {
        let home = self.rails.nics.home();
        if home != self.rails.pairing.ours.home && self.is_open() && self.ring.has_room(Class::Note) {
            self.rails.pairing.ours.home = home;
            self.ring.send(self.rails.first(), Kind::Home, &[], home.as_bytes());
        }
    }

    /// Gives the NICs what can be done now.
    fn issue(&mut self) -> Result<()> {
        self.follow_home();
        self.incoming.read_ahead(&mut self.rails, &self.staging, &mut self.share)?;
        while let Some((kind, note)) = self.rails.notes.pop_front_if(|_| self.ring.has_room(Class::Note)) {
            self.ring.send(self.rails.first(), kind, &[], note.as_bytes());
        }
        // Cells are freed in order, so not while an earlier one is held.
        while self.held.is_none()
            && self.ring.has_room(Class::Note)
            && let Some((note, cell)) = self.incoming.skip(&self.rails)?
        {
            self.ring.send(self.rails.first(), Kind::Unreachable, &[], note.as_bytes());
            if let Some(cell) = cell {
                self.free(cell);
            }
        }
        self.outgoing.send_backlog(&mut self.ring, self.rails.first());
        // Before the reads, behind which it might have to wait.
        self.ring.send_status(self.rails.first());
        self.rails.post_reads();
        if self.control.take_probe() {
            self.rails.first().probe();
        }
        Ok(())
    }

    fn advance(&mut self) {
        self.attempt(|link| link.collect().and_then(|_| link.issue()));
    }

    fn is_idle(&self) -> bool {
        self.ring.is_idle() && self.outgoing.is_empty() && !self.rails.is_busy() && !self.incoming.has_pieces()
    }

    fn push(&mut self, kind: Kind, frame: &Frame, body: &[u8]) {
        self.follow_home();
        self.attempt(|link| link.outgoing.send(&mut link.ring, link.rails.first(), kind, frame, body));
    }

    fn is_open(&self) -> bool {
        self.ended.is_none() && !self.is_shut
    }
}

fn shut() -> Error {
    Error::new(ErrorKind::Closed, "the link has been shut")
}

impl Transport for Rdma {
    fn link(&self) -> Link {
        Link::Rdma
    }

    fn has_room(&mut self, _inline_len: usize) -> bool {
        if !self.outgoing.has_room(&self.ring) {
            self.advance();
        }
        self.is_open() && self.outgoing.has_room(&self.ring)
    }

    fn send(&mut self, frame: &Frame, payload: Payload<'_>) {
        self.said_goodbye |= matches!(frame, Frame::Goodbye);
        if frame.has_message_bytes() {
            self.messages_end = self.outgoing.frames + 1;
        }
        match payload {
            Payload::Inline(bytes) if self.is_open() => self.push(Kind::Inline, frame, bytes),
            Payload::Inline(_) => {}
            Payload::Slot(slot) if !self.is_open() => self.unreserve(slot),
            // Even a short chunk is read, since its target may be memory that only the NIC can write.
            Payload::Slot(slot) if slot.span().len <= INLINE_LIMIT && !matches!(frame, Frame::Chunk { .. }) => {
                // SAFETY: the slot is filled, and ours.
                self.push(Kind::Inline, frame, unsafe { slot.span().bytes() });
                self.unreserve(slot);
            }
            Payload::Slot(slot) => {
                let piece = Piece::encode(slot.span(), &self.staging.regions_of(&slot, &self.share));
                self.outgoing.expose(Exposed::Slot(slot));
                self.push(Kind::Piece, frame, &piece);
            }
        }
    }

    fn flush(&mut self) -> bool {
        if !self.is_idle() {
            self.advance();
            self.rails.watch_first();
        }
        self.ended.is_some() || self.is_idle()
    }

    fn receive(&mut self) -> Result<Option<(Frame, Received)>> {
        if let Some(cell) = self.held.take() {
            self.free(cell);
        }
        if !self.incoming.is_ready(&self.rails) {
            self.advance();
        }
        let Some(Delivery { frame, received, cell, .. }) = self.incoming.deliver(&self.rails) else {
            return match &self.ended {
                None => Ok(None),
                Some(_) if mem::take(&mut self.control.has_heard_goodbye) => {
                    Ok(Some((Frame::Goodbye, Received::Inline(Default::default()))))
                }
                Some(error) => Err(error.clone()),
            };
        };
        if matches!(frame, Frame::Goodbye) {
            // All that came before it has been taken in, which the peer must learn even if its rail fails now.
            self.control.hang_up(true);
        }
        match cell {
            Some(cell) if !matches!(received, Received::Inline(_)) => self.free(cell),
            cell => self.held = cell,
        }
        Ok(Some((frame, received)))
    }

    fn max_slot(&self) -> usize {
        self.share.max_slot()
    }

    fn reserve(&mut self, len: usize) -> Option<Slot> {
        self.share.take(Direction::Outgoing, len).or_else(|| {
            self.advance();
            self.share.take(Direction::Outgoing, len)
        })
    }

    fn reserve_up_to(&mut self, len: usize) -> Option<Slot> {
        self.share.take_up_to(Direction::Outgoing, len).or_else(|| {
            self.advance();
            self.share.take_up_to(Direction::Outgoing, len)
        })
    }

    fn unreserve(&mut self, slot: Slot) {
        self.share.give_back(Direction::Outgoing, slot);
    }

    fn release(&mut self, slot: Slot) {
        self.share.give_back(Direction::Incoming, slot);
    }

    fn pin(&mut self, direction: Direction, gpu: &Arc<Gpu>) -> CudaResult<()> {
        self.share.pin(direction, gpu)
    }

    /// Does nothing: registering the pool has faulted its pages in.
    fn populate(&mut self) {}

    fn descriptors(&self) -> Vec<(BorrowedFd<'_>, Watch)> {
        let wake_ups = self.watched.iter().map(|it| it.as_fd());
        wake_ups.chain([self.control.socket.as_fd()]).map(|descriptor| (descriptor, Watch::Always)).collect()
    }

    fn on_readable(&mut self) {
        self.attempt(|link| {
            if let Err(error) = link.rails.first().wake_ups().drain() {
                link.rails.first().fail(error);
            }
            link.control.check().and_then(|()| link.watch_spare())
        });
    }

    fn arm(&mut self) -> bool {
        let mut has_news = true;
        self.attempt(|link| {
            link.rails.first().arm();
            has_news = link.collect()?;
            link.issue()
        });
        // A rail that has just refused a request raises no event.
        has_news |= self.rails.first().is_failing();
        !has_news && self.is_open() && self.outgoing.directs_returned == 0 && !self.incoming.is_ready(&self.rails)
    }

    fn shut(&mut self) {
        self.attempt(|link| link.collect().map(drop));
        let is_exposed = self.outgoing.direct_len > 0 || self.exposed_by_key > 0;
        if self.ended.is_none() && (is_exposed || self.incoming.has_chunks()) {
            self.end(shut());
        }
        self.is_shut = true;
        for cell in self.held.take().into_iter().chain(self.incoming.discard()) {
            self.free(cell);
        }
        // A peer that closes may be waiting to hear that its last frames were taken in.
        self.ring.credits.hurry();
        self.attempt(Self::issue);
    }

    /// The peer does not wait for this: it can fence us off.
    fn quiesce(&mut self) {}

    fn peer_has_quiesced(&mut self) -> bool {
        self.is_shut
    }

    fn has_drained(&mut self) -> bool {
        self.advance();
        self.rails.watch_first();
        self.attempt(|link| link.control.check());
        // Not earlier, or the end of the socket could overtake the last frames.
        if self.ended.is_none() && self.outgoing.is_empty() && self.ring.sequence.is_delivered() {
            if self.has_delivered() {
                self.end(shut());
            } else if self.last_closing_probe.is_none_or(|last| last.elapsed() >= CLOSING_PROBE_INTERVAL) {
                self.last_closing_probe = Some(Instant::now());
                self.rails.first().probe();
            }
        }
        self.ended.is_some()
    }

    /// A NIC may acknowledge frames and fail before it reports them. While a spare could make up for that, only the
    /// peer's own word counts. One that has said goodbye lacks nothing that it wants.
    fn has_delivered(&self) -> bool {
        let acknowledged = if self.spare.is_some() { 0 } else { self.frames_acknowledged };
        self.ring.credits.frames_returned().max(acknowledged) >= self.messages_end || self.control.has_heard_goodbye
    }

    fn network(&mut self) -> Option<&mut dyn NetworkTransport> {
        Some(self)
    }
}

impl NetworkTransport for Rdma {
    fn direct_room(&mut self) -> usize {
        if self.has_room(0) && self.outgoing.direct_len < DIRECT_WINDOW { MAX_DIRECT_LEN } else { 0 }
    }

    unsafe fn send_direct(&mut self, message: MessageId, piece: Direct) {
        if self.is_open() {
            let (kind, body) = match piece.scattered {
                None => (Kind::Piece, Piece::encode(piece.span, &regions(&piece))),
                Some(_) => (Kind::List, Piece::encode_list(piece.span.address, &piece.view(), &regions(&piece))),
            };
            self.outgoing.expose(Exposed::Direct(message, piece));
            self.push(kind, &Frame::Chunk { id: message }, &body);
        }
    }

    fn take_returned(&mut self) -> usize {
        mem::take(&mut self.outgoing.directs_returned)
    }

    fn take_unreachable(&mut self) -> Vec<(MessageId, usize)> {
        mem::take(&mut self.outgoing.unreachable)
    }

    fn expose_by_key(&mut self, source: &Direct) -> Option<RemoteKeys> {
        if !self.is_open() || source.span.len > MAX_DIRECT_LEN {
            return None;
        }
        let keys = announced_keys(source.span, &regions(source))?;
        self.exposed_by_key += 1;
        Some(keys)
    }

    fn end_exposure_by_key(&mut self) {
        self.exposed_by_key -= 1;
    }

    fn read_by_key(&mut self, message: MessageId, source: Span, keys: RemoteKeys) -> bool {
        if self.is_open() {
            self.attempt(|link| {
                link.incoming.admit_announced(message, Piece::announced(source, keys, link.rails.peer_nics())?);
                link.issue()
            });
        }
        true
    }

    fn unreachable_nics(&self) -> u64 {
        self.rails.unreachable_nics
    }

    fn has_way_from(&self, nics: u64) -> bool {
        !self.rails.pairing.has_no_way(nics, self.rails.pairing.theirs.all())
    }

    fn nic_for_host_buffer(&self, direction: Direction, peer_is_on_device: bool) -> usize {
        let sender = if direction == Direction::Outgoing { Sender::We } else { Sender::Peer };
        self.rails.nic_for_host_buffer(sender, peer_is_on_device)
    }

    unsafe fn expect(&mut self, message: MessageId, target: Direct) {
        if self.is_open() {
            self.incoming.expected.insert(message, target);
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        self.control.next_probe()
    }

    fn fallback_causes(&self) -> Vec<String> {
        self.rails
            .fallback_causes
            .iter()
            .cloned()
            .chain(self.control.fallback_cause())
            .chain(self.rails.detour())
            .collect()
    }
}
