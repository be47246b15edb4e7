//! Messages over the first rail: the registered cells that they leave from and arrive in.

use zerocopy::IntoBytes;

use super::Nic;
use super::credits::{CELLS, Class, Credits};
use super::rail::Rail;
use super::wire::{Header, Kind};
use crate::error::{Error, ErrorKind, Result};
use crate::link::INLINE_LIMIT;
use crate::os::{Mapping, Span};
use crate::protocol::{MAX_HEADER_LEN, Violation};
use crate::verbs::{Access, MemoryRegion, Segment};

const CELL_LEN: usize = (size_of::<Header>() + MAX_HEADER_LEN + INLINE_LIMIT).next_multiple_of(64);
/// In a burst of frames, one in this many asks for a completion.
const SIGNAL_INTERVAL: u64 = 8;

/// A message in its cell, which stays as it is until [`Channel::free`].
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

/// Every method that takes a rail must be given the same one.
pub(super) struct Channel {
    region: MemoryRegion,
    /// The receive cells, then the send cells.
    memory: Mapping,
    credits: Credits,
    /// Totals of sends: all, up to the last signalled one, and up to the last completion.
    posted: u64,
    signalled: u64,
    completed: u64,
}

impl Channel {
    pub fn new(nic: &Nic) -> Result<Self> {
        let memory = Mapping::private(2 * CELLS * CELL_LEN).map_err(Error::system("map memory for RDMA"))?;
        let Span { address, len } = memory.span();
        // SAFETY: no remote access is granted.
        let region = unsafe { MemoryRegion::register(&nic.domain, address as u64, len, Access::LOCAL_WRITE) }
            .map_err(|error| Error::new(ErrorKind::NoPath, error))?;
        Ok(Self { region, memory, credits: Credits::default(), posted: 0, signalled: 0, completed: 0 })
    }

    /// To be called once, before the peer may send.
    pub fn start(&self, rail: &Rail) -> Result<()> {
        (0..CELLS).try_for_each(|index| self.post_receive(rail, index))
    }

    pub fn has_room(&self, class: Class) -> bool {
        self.posted - self.completed < CELLS as u64 && self.credits.can_send(class)
    }

    /// There must be room.
    pub fn send(&mut self, rail: &Rail, kind: Kind, frame: &[u8], body: &[u8]) -> Result<()> {
        assert!(self.has_room(kind.class()));
        let header = Header { kind, frame_len: frame.len() as u8, returns: self.credits.spend(kind.class()) };
        let cell = self.cell(CELLS + self.posted as usize % CELLS);
        let mut len = 0;
        for part in [header.as_bytes(), frame, body] {
            // SAFETY: the cell is ours, and the send that last used it has completed.
            unsafe { cell.part(len, part.len()).copy_from(Span::of(part)) };
            len += part.len();
        }
        self.posted += 1;
        // A message on its own is signalled, since learning of its fate would otherwise take another.
        let signalled = kind.class() == Class::Note
            || self.signalled == self.completed
            || self.posted - self.signalled >= SIGNAL_INTERVAL;
        if signalled {
            self.signalled = self.posted;
        }
        // SAFETY: `has_room` keeps the cell from reuse until the send has completed, and the region goes before it.
        unsafe { rail.send(self.posted, self.segment(cell.part(0, len)), signalled) }
    }

    /// Returns credit if that is due, and asks after the end of a burst that no completion will report.
    pub fn send_status(&mut self, rail: &Rail) -> Result<()> {
        let has_silent_tail = self.completed == self.signalled && self.signalled < self.posted;
        if (self.credits.is_return_due() || has_silent_tail) && self.has_room(Class::Note) {
            self.send(rail, Kind::Status, &[], &[])?;
        }
        Ok(())
    }

    pub fn on_sent(&mut self, number: u64) {
        self.completed = number;
    }

    pub fn on_arrival(&mut self, index: usize, len: usize) -> Result<Message, Violation> {
        // SAFETY: the NIC has finished with the cell.
        let (Header { kind, returns, .. }, frame, body) =
            Header::parse(unsafe { self.cell(index).part(0, len).bytes() })?;
        self.credits.on_arrival(kind.class(), returns)?;
        Ok(Message { kind, frame: Span::of(frame), body: Span::of(body), cell: Cell { index, kind } })
    }

    /// Frames must be freed in the order of their arrival, for that is how the peer tells which pieces have been read.
    pub fn free(&mut self, rail: &Rail, Cell { index, kind }: Cell) -> Result<()> {
        self.credits.free(kind.class(), kind == Kind::Piece);
        self.post_receive(rail, index)
    }

    pub fn frames_returned(&self) -> u64 {
        self.credits.frames_returned()
    }

    /// Whether all that was sent has reached the peer's NIC.
    pub fn is_delivered(&self) -> bool {
        self.completed == self.posted
    }

    pub fn is_idle(&self) -> bool {
        self.is_delivered() && !self.credits.is_return_due()
    }

    fn post_receive(&self, rail: &Rail, index: usize) -> Result<()> {
        // SAFETY: no `Cell` names it, so nothing reads it, and the region goes before the memory.
        unsafe { rail.receive(index, self.segment(self.cell(index))) }
    }

    fn cell(&self, index: usize) -> Span {
        self.memory.span().part(index * CELL_LEN, CELL_LEN)
    }

    fn segment(&self, span: Span) -> Segment {
        self.region.segment(span.address as u64, span.len as u32)
    }
}
