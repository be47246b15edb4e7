//! Frames that have arrived: their pieces are read ahead, and they are delivered in order.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::lanes::{Choice, Tickets};
use super::message_ring::{Cell, Message};
use super::rails::Rails;
use super::staging::{Regions, Staging};
use super::wire::{Keys, Kind, Piece, UnreachableNote, nics_of};
use crate::error::{Error, ErrorKind, Result};
use crate::link::pool::Share;
use crate::link::{Direct, Direction, INLINE_LIMIT, Received};
use crate::os::Span;
use crate::protocol::{Frame, MessageId, Violation};

enum Body {
    Inline(Span),
    /// With the number of its bytes that are being read or have been.
    Piece(Piece, usize),
}

impl Body {
    fn is_announced(&self) -> bool {
        matches!(self, Self::Piece(piece, _) if piece.is_announced)
    }
}

struct Arrival {
    frame: Frame,
    body: Body,
    /// `None` for an announced piece, and for a part of a piece that is to be read again, unless it is the last.
    cell: Option<Cell>,
}

/// A read that has been started, with what it takes to repeat it.
struct Read {
    source: Piece,
    /// The target, if it is a caller's buffer.
    target: Option<Direct>,
    tickets: Tickets,
}

/// What one call of `receive` will return.
pub(super) struct Delivery {
    pub frame: Frame,
    pub received: Received,
    read: Option<Read>,
    /// To be freed once the payload is no longer needed. It comes with the last delivery that an arrival is cut into.
    pub cell: Option<Cell>,
}

/// Credits bound the arrivals, and the link's share of the pool what they are cut into.
#[derive(Default)]
pub(super) struct Incoming {
    deliveries: VecDeque<Delivery>,
    /// These come after all the deliveries.
    arrivals: VecDeque<Arrival>,
    /// What is left of each target.
    pub expected: FxHashMap<MessageId, Direct>,
    /// The peer's NICs that none of ours reaches, a bit for each. It never shrinks, so no piece of a message is read
    /// after an earlier one was not.
    unreachable: u64,
}

impl Incoming {
    pub fn admit(&mut self, Message { kind, frame, body, cell }: Message, peer_nics: usize) -> Result<(), Violation> {
        // SAFETY: we hold the cell.
        let (frame, bytes) = unsafe { (Frame::decode(frame.bytes())?, body.bytes()) };
        let body = match kind {
            Kind::Piece => Body::Piece(Piece::decode(&frame, bytes, peer_nics)?, 0),
            Kind::List => Body::Piece(Piece::decode_list(&frame, bytes, peer_nics)?, 0),
            _ if matches!(frame, Frame::Chunk { .. }) => return Err(Violation("a chunk came inline")),
            _ if body.len > INLINE_LIMIT => return Err(Violation("an inline payload is over the limit")),
            _ => Body::Inline(body),
        };
        self.arrivals.push_back(Arrival { frame, body, cell: Some(cell) });
        Ok(())
    }

    /// Has a piece that came with the announcement of `id` read as if it had just arrived.
    pub fn admit_announced(&mut self, id: MessageId, piece: Piece) {
        self.arrivals.push_back(Arrival { frame: Frame::Chunk { id }, body: Body::Piece(piece, 0), cell: None });
    }

    /// Starts to read the pieces that have arrived, for as long as there are rails and room.
    pub fn read_ahead(&mut self, rails: &mut Rails, staging: &Staging, share: &mut Share) -> Result<()> {
        if rails.has_lost_reads && !self.rewind(rails, share) {
            return Ok(());
        }
        while self.pass_inline_frames()
            && let Some(Arrival { frame, body: Body::Piece(piece, started), .. }) = self.arrivals.front_mut()
            && !is_among(&piece.keys, self.unreachable, rails)
        {
            let (frame, rest) = (*frame, piece.span.part(*started, piece.span.len - *started));
            let chunk_of = if let Frame::Chunk { id } = frame { Some(id) } else { None };
            let (received, target, tickets) =
                if let Some((id, target)) = chunk_of.and_then(|id| Some((id, self.expected.get_mut(&id)?))) {
                    let span = target.span.get(0, rest.len).ok_or(Violation("a chunk runs past its message"))?;
                    let part = Direct { span, ..target.clone() };
                    let tickets = match rails.choose(&regions(&part), &piece.keys, piece.span.len) {
                        // SAFETY: `expect`'s caller keeps it valid until its delivery or the fence, and `part` registered.
                        Choice::Lanes(lanes) => unsafe { rails.read(&lanes, &part.view(), &piece.view_of(rest)) },
                        Choice::Connecting => break,
                        Choice::Unreachable => return self.give_up_an_end(rails, staging),
                    };
                    target.span = target.span.part(span.len, target.span.len - span.len);
                    if target.span.len == 0 {
                        self.expected.remove(&id);
                    }
                    (Received::Placed(span), Some(part), tickets)
                } else {
                    let slot = match chunk_of {
                        Some(_) => share.take_up_to(Direction::Incoming, rest.len.min(share.max_slot())),
                        None => share.take(Direction::Incoming, rest.len),
                    };
                    let Some(slot) = slot else { break };
                    let choice = rails.choose(&staging.regions_of(&slot, share), &piece.keys, piece.span.len);
                    let Choice::Lanes(lanes) = &choice else {
                        let is_unreachable = matches!(choice, Choice::Unreachable);
                        drop(choice);
                        share.give_back(Direction::Incoming, slot);
                        return if is_unreachable { self.give_up_an_end(rails, staging) } else { Ok(()) };
                    };
                    let source = piece.view_of(rest.part(0, slot.span().len));
                    // SAFETY: the slot is ours until its delivery, and the link drops its rails before its share.
                    let tickets = unsafe { rails.read(lanes, &slot.span().into(), &source) };
                    (Received::Slot(slot), None, tickets)
                };
            let len = received.span().len;
            let source = piece.narrowed_to(rest.part(0, len));
            *started += len;
            let cell = self.arrivals.pop_front_if(|_| len == rest.len).and_then(|arrival| arrival.cell);
            self.deliveries.push_back(Delivery { frame, received, read: Some(Read { source, target, tickets }), cell });
        }
        Ok(())
    }

    /// Takes back the first read that lost a stripe and all behind it, whose sender still keeps the bytes. False while
    /// some of them are still under way.
    #[cold]
    fn rewind(&mut self, rails: &mut Rails, share: &mut Share) -> bool {
        let is_lost = |it: &Delivery| it.read.as_ref().is_some_and(|read| rails.has_lost(&read.tickets));
        let first = self.deliveries.iter().position(is_lost).unwrap_or(self.deliveries.len());
        let is_over = |it: &Delivery| it.read.as_ref().is_none_or(|read| rails.is_over(&read.tickets));
        if !self.deliveries.range(first..).all(is_over) {
            return false;
        }
        for Delivery { frame, received, read, cell } in self.deliveries.drain(first..).rev() {
            let body = match (received, read, frame) {
                (Received::Inline(span), ..) => Body::Inline(span),
                (Received::Slot(slot), Some(read), _) => {
                    share.give_back(Direction::Incoming, slot);
                    Body::Piece(read.source, 0)
                }
                (Received::Placed(span), Some(Read { source, target: Some(target), .. }), Frame::Chunk { id }) => {
                    let rest = self.expected.entry(id).or_insert(target);
                    rest.span = span.hull(rest.span);
                    Body::Piece(source, 0)
                }
                _ => unreachable!("only chunks are placed, and nothing is ahead of a target that is given up"),
            };
            self.arrivals.push_front(Arrival { frame, body, cell });
        }
        rails.has_lost_reads = false;
        true
    }

    /// Gives up the next piece or its target, which no rail joins. It is the target if staging memory would do.
    #[cold]
    fn give_up_an_end(&mut self, rails: &mut Rails, staging: &Staging) -> Result<()> {
        let Some(Arrival { frame, body: Body::Piece(piece, _), .. }) = self.arrivals.front() else { return Ok(()) };
        match (rails.choose(&staging.regions(), &piece.keys, piece.span.len), *frame) {
            // Earlier reads may yet be lost, and are still writing to the target.
            _ if !self.deliveries.is_empty() => {}
            (Choice::Connecting, _) => {}
            (Choice::Lanes(_), frame @ Frame::Chunk { id }) => {
                let nics = self.expected.remove(&id).and_then(|it| it.registration).map_or(0, |it| it.nics());
                // NICs that merely have no way to this source may still reach the next.
                if rails.pairing.has_failure(nics, nics_of(&piece.keys)) {
                    rails.unreachable_nics |= nics;
                }
                self.deliveries.push_back(Delivery { frame, received: Received::Unplaced, read: None, cell: None });
            }
            (_, Frame::Chunk { .. }) if piece.keys.len() < rails.peer_nics() => {
                self.unreachable |= nics_of(&piece.keys);
            }
            _ => return Err(no_pair(rails)),
        }
        Ok(())
    }

    /// Passes over the next piece if it is unreachable, and gives the note to send before its cell is freed. An
    /// announced piece needs none, since its message is asked for anew.
    #[inline]
    pub fn skip(&mut self, rails: &Rails) -> Result<Option<(UnreachableNote, Option<Cell>)>> {
        if self.unreachable == 0 || !self.deliveries.is_empty() {
            return Ok(None);
        }
        let is_unreachable = |it: &mut Arrival| match &it.body {
            Body::Piece(piece, _) => is_among(&piece.keys, self.unreachable, rails),
            Body::Inline(_) => false,
        };
        match self.arrivals.pop_front_if(is_unreachable) {
            Some(Arrival { frame: frame @ Frame::Chunk { id }, body, .. }) if body.is_announced() => {
                self.arrivals.retain(|part| part.frame != frame || !part.body.is_announced());
                self.expected.remove(&id);
                self.deliveries.push_back(Delivery { frame, received: Received::Unread, read: None, cell: None });
                Ok(None)
            }
            Some(Arrival { frame: Frame::Chunk { id }, body: Body::Piece(piece, started), cell }) => {
                Ok(Some((UnreachableNote::new(id, piece.span.address + started), cell)))
            }
            Some(_) => Err(no_pair(rails)),
            None => Ok(None),
        }
    }

    /// False while a frame that gives up a target is undelivered, since nothing behind it may be read ahead.
    fn pass_inline_frames(&mut self) -> bool {
        while self.deliveries.back().is_none_or(|last| last.frame.ends_chunks().is_none()) {
            let inline = self.arrivals.pop_front_if(|arrival| matches!(arrival.body, Body::Inline(_)));
            let Some(Arrival { frame, body: Body::Inline(span), cell }) = inline else { return true };
            self.deliveries.push_back(Delivery { frame, received: Received::Inline(span), read: None, cell });
        }
        false
    }

    pub fn is_ready(&mut self, rails: &Rails) -> bool {
        self.pass_inline_frames();
        let Some(next) = self.deliveries.front() else { return false };
        next.read.as_ref().is_none_or(|read| rails.has_read(&read.tickets))
    }

    pub fn deliver(&mut self, rails: &Rails) -> Option<Delivery> {
        let delivery = self.is_ready(rails).then(|| self.deliveries.pop_front())??;
        if let Some(id) = delivery.frame.ends_chunks() {
            self.expected.remove(&id);
        }
        Some(delivery)
    }

    pub fn has_pieces(&self) -> bool {
        self.deliveries.iter().any(|delivery| !matches!(delivery.received, Received::Inline(_)))
            || self.arrivals.iter().any(|arrival| matches!(arrival.body, Body::Piece(..)))
    }

    /// Whether a NIC may be writing a caller's buffer here or reading one at the peer, or has yet to.
    pub fn has_chunks(&self) -> bool {
        let mut frames = self.deliveries.iter().map(|it| it.frame).chain(self.arrivals.iter().map(|it| it.frame));
        frames.any(|frame| matches!(frame, Frame::Chunk { .. }))
    }

    /// Forgets the announced pieces, once the rails are fenced. Their sender cannot tell that they hold back its later
    /// frames, and takes those to have arrived.
    pub fn forget_announced(&mut self) {
        self.deliveries.retain(|it| it.read.as_ref().is_none_or(|read| !read.source.is_announced));
        self.arrivals.retain(|it| !it.body.is_announced());
    }

    /// Forgets everything, and gives the cells in order. Slots may still be read into, so they stay with the share.
    pub fn discard(&mut self) -> impl Iterator<Item = Cell> + use<> {
        let Self { deliveries, arrivals, .. } = std::mem::take(self);
        deliveries.into_iter().filter_map(|it| it.cell).chain(arrivals.into_iter().filter_map(|it| it.cell))
    }
}

/// Whether a piece can be read only through these of the peer's NICs. One that has them all never counts.
#[inline]
fn is_among(keys: &Keys, nics: u64, rails: &Rails) -> bool {
    keys.len() < rails.peer_nics() && nics_of(keys) & !nics == 0
}

fn no_pair(rails: &Rails) -> Error {
    let cause = rails.fallback_causes.first().map_or("", String::as_str);
    Error::new(ErrorKind::PeerLost, format_args!("no pair of NICs joins the two buffers; {cause}"))
}

pub(super) fn regions(direct: &Direct) -> Regions<'_> {
    let registration = direct.registration.as_ref().filter(|it| !it.0.is_empty());
    let registration = registration.expect("memory for an rdma link is registered");
    registration.0.iter().map(|(nic, region)| (*nic, region)).collect()
}
