//! Messages over the first rail: the registered cells that they leave from and arrive in.

use zerocopy::IntoBytes;

use super::Nic;
use super::credits::{CELLS, Class, Credits};
use super::rail::Rail;
use super::sequence::Sequence;
use super::wire::{Header, Kind};
use crate::error::{Error, ErrorKind, Result};
use crate::link::INLINE_LIMIT;
use crate::os::{Mapping, Span};
use crate::protocol::{MAX_HEADER_LEN, Violation};
use crate::verbs::{Access, MemoryRegion, Segment};

const CELL_LEN: usize = (size_of::<Header>() + MAX_HEADER_LEN + INLINE_LIMIT).next_multiple_of(64);

/// A message in its cell, which stays as it is until [`MessageRing::free`].
pub(super) struct Message {
    pub kind: Kind,
    pub frame: Span,
    pub body: Span,
    pub cell: Cell,
}

/// A receive cell that is not posted.
#[must_use]
pub(super) struct Cell {
    index: usize,
    kind: Kind,
}

/// Every method that takes a rail must be given the one that carries the frames.
pub(super) struct MessageRing {
    /// `None` only if the cells could not be moved to another NIC.
    region: Option<MemoryRegion>,
    key: u32,
    /// The receive cells, then the send cells.
    memory: Mapping,
    /// Of the message in each send cell.
    lens: [usize; CELLS],
    /// Which receive cells a [`Cell`] names.
    is_held: [bool; CELLS],
    pub credits: Credits,
    pub sequence: Sequence,
}

impl MessageRing {
    pub fn new(nic: &Nic) -> Result<Self> {
        let mut ring = Self {
            region: None,
            key: 0,
            memory: Mapping::private(2 * CELLS * CELL_LEN).map_err(Error::system("map memory for RDMA"))?,
            lens: [0; CELLS],
            is_held: [false; CELLS],
            credits: Credits::default(),
            sequence: Sequence::starting_at(0),
        };
        ring.register(nic).map(|()| ring)
    }

    fn register(&mut self, nic: &Nic) -> Result<()> {
        // First, since each registration counts against the locked-memory limit.
        self.region = None;
        let span = self.memory.span();
        // SAFETY: no remote access is granted.
        let region = unsafe { MemoryRegion::register(&nic.domain, span, Access::LOCAL_WRITE) }
            .map_err(|error| Error::new(ErrorKind::NoPath, error))?;
        self.key = self.region.insert(region).segment(span).key;
        Ok(())
    }

    /// To be called once for a rail, before the peer may send over it.
    pub fn start(&self, rail: &mut Rail) {
        (0..CELLS).filter(|index| !self.is_held[*index]).for_each(|index| self.post_receive(rail, index));
    }

    /// Takes up a new rail, the old one being fenced. There is no room until the peer has had us [`resume`](Self::resume).
    pub fn move_to(&mut self, nic: &Nic, rail: &mut Rail) -> Result<()> {
        let arrived = self.sequence.pause();
        self.register(nic)?;
        self.start(rail);
        rail.ask_to_resume(arrived);
        Ok(())
    }

    pub fn resume(&mut self, rail: &mut Rail, arrived: u32) -> Result<()> {
        let missing = self.sequence.resume(arrived, self.credits.unreturned())?;
        missing.for_each(|number| self.post_send(rail, number, true));
        Ok(())
    }

    pub fn has_room(&self, class: Class) -> bool {
        self.sequence.has_room() && self.credits.can_send(class)
    }

    /// There must be room.
    pub fn send(&mut self, rail: &mut Rail, kind: Kind, frame: &[u8], body: &[u8]) {
        assert!(self.has_room(kind.class()));
        let header = Header { kind, frame_len: frame.len() as u8, returns: self.credits.spend(kind.class()) };
        let (number, signalled) = self.sequence.post(kind.class() == Class::Note);
        let (index, mut len) = (number as usize % CELLS, 0);
        for part in [header.as_bytes(), frame, body] {
            // SAFETY: the cell is ours, and the send that last used it has completed.
            unsafe { self.cell(CELLS + index).part(len, part.len()).copy_from(Span::of(part)) };
            len += part.len();
        }
        self.lens[index] = len;
        self.post_send(rail, number, signalled);
    }

    /// Returns credit if that is due, and asks after the end of a burst that no completion will report.
    pub fn send_status(&mut self, rail: &mut Rail) {
        if (self.credits.is_return_due() || self.sequence.has_silent_tail()) && self.has_room(Class::Note) {
            self.send(rail, Kind::Status, &[], &[]);
        }
    }

    pub fn on_arrival(&mut self, index: usize, len: usize) -> Result<Message, Violation> {
        self.is_held[index] = true;
        self.sequence.on_arrival();
        // SAFETY: the NIC has finished with the cell.
        let (Header { kind, returns, .. }, frame, body) =
            Header::parse(unsafe { self.cell(index).part(0, len).bytes() })?;
        self.credits.on_arrival(kind.class(), returns)?;
        Ok(Message { kind, frame: Span::of(frame), body: Span::of(body), cell: Cell { index, kind } })
    }

    /// Frames must be freed in the order of their arrival, for that is how the peer tells which pieces have been read.
    pub fn free(&mut self, rail: &mut Rail, Cell { index, kind }: Cell) {
        self.credits.free(kind.class(), kind.is_piece());
        self.is_held[index] = false;
        self.post_receive(rail, index);
    }

    pub fn is_idle(&self) -> bool {
        self.sequence.is_delivered() && !self.credits.is_return_due()
    }

    fn post_send(&self, rail: &mut Rail, number: u64, signalled: bool) {
        let index = number as usize % CELLS;
        // SAFETY: `has_room` keeps the cell from reuse until the send has completed, and the region goes before it.
        unsafe { rail.send(number, self.segment(self.cell(CELLS + index).part(0, self.lens[index])), signalled) }
    }

    fn post_receive(&self, rail: &mut Rail, index: usize) {
        // SAFETY: no `Cell` names it, so nothing reads it, and the region goes before the memory.
        unsafe { rail.receive(index, self.segment(self.cell(index))) }
    }

    fn cell(&self, index: usize) -> Span {
        self.memory.span().part(index * CELL_LEN, CELL_LEN)
    }

    fn segment(&self, span: Span) -> Segment {
        Segment { address: span.address as u64, len: span.len as u32, key: self.key }
    }
}
