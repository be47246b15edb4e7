//! Frames that have arrived: their pieces are read ahead, and they are delivered in order.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::channel::{Cell, Message};
use super::lanes::Tickets;
use super::rails::Rails;
use super::staging::{Regions, Staging};
use super::wire::{Keys, Kind, Piece};
use crate::error::Result;
use crate::link::pool::Share;
use crate::link::{Direct, Direction, INLINE_LIMIT, Received, Slot};
use crate::os::Span;
use crate::protocol::{Frame, MessageId, Violation};

enum Body {
    Inline(Span),
    /// With the number of its bytes that are being read or have been.
    Piece(Piece, usize),
}

struct Arrival {
    frame: Frame,
    body: Body,
    cell: Cell,
}

enum Place {
    Inline(Span),
    Slot(Slot, Read),
    Placed(Direct, Read),
}

/// Where the bytes come from, in case they have to be read again.
struct Read {
    address: usize,
    keys: Keys,
    tickets: Tickets,
}

/// What one call of `receive` will return.
struct Delivery {
    frame: Frame,
    place: Place,
    /// With the last delivery that an arrival is cut into.
    cell: Option<Cell>,
}

/// Credits bound the arrivals, and the link's share of the pool what they are cut into.
#[derive(Default)]
pub(super) struct Incoming {
    deliveries: VecDeque<Delivery>,
    /// These come after all the deliveries.
    arrivals: VecDeque<Arrival>,
    /// What is left of each target.
    expected: FxHashMap<MessageId, Direct>,
}

impl Incoming {
    pub fn expect(&mut self, message: MessageId, target: Direct) {
        self.expected.insert(message, target);
    }

    pub fn admit(&mut self, Message { kind, frame, body, cell }: Message, peer_nics: usize) -> Result<(), Violation> {
        // SAFETY: we hold the cell.
        let (frame, bytes) = unsafe { (Frame::decode(frame.bytes())?, body.bytes()) };
        let body = match kind {
            Kind::Piece => Body::Piece(Piece::decode(&frame, bytes, peer_nics)?, 0),
            _ if matches!(frame, Frame::Chunk { .. }) => return Err(Violation("a chunk came inline")),
            _ if body.len > INLINE_LIMIT => return Err(Violation("an inline payload is over the limit")),
            _ => Body::Inline(body),
        };
        self.arrivals.push_back(Arrival { frame, body, cell });
        Ok(())
    }

    /// Starts to read the pieces that have arrived, for as long as there are rails and room.
    pub fn read_ahead(&mut self, rails: &mut Rails, staging: &Staging, share: &mut Share) -> Result<()> {
        if rails.has_lost_reads && !self.read_again(rails, staging)? {
            return Ok(());
        }
        while self.pass_inline_frames()
            && let Some(Arrival { frame, body: Body::Piece(piece, started), .. }) = self.arrivals.front_mut()
        {
            let (frame, rest) = (*frame, piece.span.part(*started, piece.span.len - *started));
            let chunk_of = if let Frame::Chunk { id } = frame { Some(id) } else { None };
            let mut read = Read { address: rest.address, keys: piece.keys.clone(), tickets: Tickets::default() };
            let (place, len) =
                if let Some((id, target)) = chunk_of.and_then(|id| Some((id, self.expected.get_mut(&id)?))) {
                    let span = target.span.get(0, rest.len).ok_or(Violation("a chunk runs past its message"))?;
                    let part = Direct { span, ..target.clone() };
                    let Some(lanes) = rails.choose(&regions(target), &piece.keys, piece.span.len)? else { break };
                    // SAFETY: `expect`'s caller keeps it valid until its delivery or the fence, and `part` registered.
                    unsafe { rails.read(&lanes, span, rest.address, &mut read.tickets) };
                    drop(lanes);
                    target.span = target.span.part(span.len, target.span.len - span.len);
                    if target.span.len == 0 {
                        self.expected.remove(&id);
                    }
                    (Place::Placed(part, read), span.len)
                } else {
                    let len = if chunk_of.is_some() { rest.len.min(share.max_slot()) } else { rest.len };
                    let regions = staging.regions(rails.home());
                    let Some(lanes) = rails.choose(&regions, &piece.keys, piece.span.len)? else { break };
                    let Some(slot) = share.take(Direction::Incoming, len) else { break };
                    // SAFETY: the slot is ours until its delivery, and the link drops its rails before its share.
                    unsafe { rails.read(&lanes, slot.span(), rest.address, &mut read.tickets) };
                    (Place::Slot(slot, read), len)
                };
            *started += len;
            let cell = self.arrivals.pop_front_if(|_| len == rest.len).map(|arrival| arrival.cell);
            self.deliveries.push_back(Delivery { frame, place, cell });
        }
        Ok(())
    }

    /// Repeats the reads that lost a stripe, whose sender still keeps the bytes. False while one waits for a rail.
    #[cold]
    fn read_again(&mut self, rails: &mut Rails, staging: &Staging) -> Result<bool> {
        for Delivery { place, .. } in &mut self.deliveries {
            let (span, regions, read) = match place {
                Place::Inline(_) => continue,
                Place::Slot(slot, read) => (slot.span(), staging.regions(rails.home()), read),
                Place::Placed(direct, read) => (direct.span, regions(direct), read),
            };
            if rails.has_lost(&read.tickets) {
                let Some(lanes) = rails.choose(&regions, &read.keys, span.len)? else { return Ok(false) };
                rails.forget_lost(&mut read.tickets);
                // SAFETY: as for its first read.
                unsafe { rails.read(&lanes, span, read.address, &mut read.tickets) };
            }
        }
        rails.has_lost_reads = false;
        Ok(true)
    }

    /// False while an `Abort` is undelivered: its target is then given up, so nothing behind it may be read ahead.
    fn pass_inline_frames(&mut self) -> bool {
        while !matches!(self.deliveries.back(), Some(Delivery { frame: Frame::Abort { .. }, .. })) {
            let inline = self.arrivals.pop_front_if(|arrival| matches!(arrival.body, Body::Inline(_)));
            let Some(Arrival { frame, body: Body::Inline(span), cell }) = inline else { return true };
            self.deliveries.push_back(Delivery { frame, place: Place::Inline(span), cell: Some(cell) });
        }
        false
    }

    pub fn is_ready(&mut self, rails: &Rails) -> bool {
        self.pass_inline_frames();
        self.deliveries.front().is_some_and(|next| match &next.place {
            Place::Inline(_) => true,
            Place::Slot(_, read) | Place::Placed(_, read) => rails.has_read(&read.tickets),
        })
    }

    /// The next frame, and the cell to free once its payload is no longer needed.
    pub fn deliver(&mut self, rails: &Rails) -> Option<(Frame, Received, Option<Cell>)> {
        let Delivery { frame, place, cell } = self.is_ready(rails).then(|| self.deliveries.pop_front())??;
        if let Frame::Abort { id, .. } = frame {
            self.expected.remove(&id);
        }
        let received = match place {
            Place::Inline(span) => Received::Inline(span),
            Place::Slot(slot, _) => Received::Slot(slot),
            Place::Placed(direct, _) => Received::Placed(direct.span),
        };
        Some((frame, received, cell))
    }

    pub fn has_pieces(&self) -> bool {
        self.deliveries.iter().any(|delivery| !matches!(delivery.place, Place::Inline(_)))
            || self.arrivals.iter().any(|arrival| matches!(arrival.body, Body::Piece(..)))
    }

    /// Whether a NIC may be writing a caller's buffer here or reading one at the peer, or has yet to.
    pub fn has_chunks(&self) -> bool {
        let frames = self.deliveries.iter().map(|it| it.frame).chain(self.arrivals.iter().map(|it| it.frame));
        frames.into_iter().any(|frame| matches!(frame, Frame::Chunk { .. }))
    }

    /// Forgets everything, and gives the cells in order. Slots may still be read into, so they stay with the share.
    pub fn discard(&mut self) -> impl Iterator<Item = Cell> + use<> {
        let Self { deliveries, arrivals, .. } = std::mem::take(self);
        deliveries.into_iter().filter_map(|it| it.cell).chain(arrivals.into_iter().map(|it| it.cell))
    }
}

pub(super) fn regions(direct: &Direct) -> Regions<'_> {
    let registration = direct.registration.as_ref().filter(|it| !it.0.is_empty());
    let registration = registration.expect("memory for an rdma link is registered");
    registration.0.iter().map(|(nic, region)| (*nic, region)).collect()
}
