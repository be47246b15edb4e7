//! The `tcp` link: frames on one non-blocking connection, with large payloads written from and read into their
//! buffers or slots with no copy in between.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod reader;
mod writer;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use reader::Reader;
use rustix::net::{Shutdown, getpeername, shutdown};
use writer::{Part, Writer};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::pool::{Pool, Share};
use super::{Carrier, Direct, Direction, Network, Payload, Received, Slot, Watch};
use crate::config::{MAX_EAGER_LIMIT, Settings};
use crate::cuda::{CudaResult, Gpu};
use crate::error::Error;
use crate::os::Socket;
use crate::protocol::{Frame, MessageId};
use crate::route::Link;

/// The socket is the slowest stage by far, so short chunks cost nothing, start it sooner and stay in cache.
const MAX_SLOT: usize = 512 << 10;
/// Other frames wait behind a piece, so it should not be long.
const MAX_DIRECT_PIECE: usize = 4 << 20;

/// What comes before each frame's header and payload.
#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Prefix {
    payload_len: U32,
    header_len: u8,
}

/// What a context's `tcp` links share.
#[derive(Default)]
pub(crate) struct TcpLinks {
    pool: Mutex<Option<Arc<Pool>>>,
    /// Has a reference for each link, to count them.
    census: Arc<()>,
}

impl TcpLinks {
    pub fn open(&self, socket: Socket, settings: &Settings) -> io::Result<Tcp> {
        let pool = match &mut *self.pool.lock() {
            Some(pool) => Arc::clone(pool),
            none => Arc::clone(none.insert(Pool::new(settings.staging_size.0.max(MAX_EAGER_LIMIT))?)),
        };
        let reader = Reader::new(Arc::clone(&self.census));
        Ok(Tcp { socket, slots: Share::new(pool), writer: Writer::default(), reader, has_hung_up: false })
    }
}

pub(crate) struct Tcp {
    socket: Socket,
    slots: Share,
    writer: Writer,
    reader: Reader,
    has_hung_up: bool,
}

impl Carrier for Tcp {
    fn link(&self) -> Link {
        Link::Tcp
    }

    fn has_room(&mut self, _: usize) -> bool {
        self.writer.has_room()
    }

    fn send(&mut self, frame: &Frame, payload: Payload<'_>) {
        self.reader.expect_frames();
        match payload {
            Payload::Inline(bytes) => self.writer.send_inline(&self.socket, &mut self.slots, frame, bytes),
            Payload::Slot(slot) => self.writer.send_part(&self.socket, &mut self.slots, frame, Part::Slot(slot)),
        }
    }

    fn send_quietly(&mut self, frame: &Frame, payload: &[u8]) {
        self.reader.expect_frames();
        self.writer.enqueue_inline(frame, payload);
    }

    fn wake_peer(&mut self) {
        self.writer.flush(&self.socket, &mut self.slots);
    }

    fn flush(&mut self) -> bool {
        self.writer.flush(&self.socket, &mut self.slots) && !self.reader.lacks_slot()
    }

    fn receive(&mut self) -> Result<Option<(Frame, Received)>, Error> {
        self.writer.check_backlog()?;
        self.reader.receive(&self.socket, &mut self.slots)
    }

    fn expect_frames(&mut self) {
        self.reader.expect_frames();
    }

    fn max_slot(&self) -> usize {
        self.slots.max_slot().min(MAX_SLOT)
    }

    fn reserve(&mut self, len: usize) -> Option<Slot> {
        self.slots.take(Direction::Outgoing, len)
    }

    fn unreserve(&mut self, slot: Slot) {
        self.slots.give_back(Direction::Outgoing, slot);
    }

    fn release(&mut self, slot: Slot) {
        self.slots.give_back(Direction::Incoming, slot);
    }

    fn pin(&mut self, direction: Direction, gpu: &Arc<Gpu>) -> CudaResult<()> {
        self.slots.pin(direction, gpu)
    }

    fn populate(&mut self) {
        self.slots.populate();
    }

    fn descriptors(&self) -> Vec<(BorrowedFd<'_>, Watch)> {
        vec![(self.socket.as_fd(), Watch::WhenArmed)]
    }

    fn on_readable(&mut self) {
        self.reader.on_readable();
    }

    fn arm(&mut self) -> bool {
        self.reader.is_drained()
    }

    fn shut(&mut self) {
        self.writer.let_go_of_buffers();
    }

    fn go_quiet(&mut self) {}

    /// Only our own calls touch the buffers, and after `shut` none does.
    fn peer_is_quiet(&mut self) -> bool {
        true
    }

    /// Closing a socket with unread bytes resets it, and the peer may then lose our last frames. So we end our
    /// direction, and read until the peer has ended its own.
    fn has_drained(&mut self) -> bool {
        if self.writer.flush(&self.socket, &mut self.slots) && !std::mem::replace(&mut self.has_hung_up, true) {
            _ = shutdown(&self.socket, Shutdown::Write);
        }
        // A peer that closes too may end its direction before our bytes reach it. A dead connection has no peer name.
        self.reader.discard_to_end(&self.socket) && (self.has_delivered() || getpeername(&self.socket).is_err())
    }

    fn has_delivered(&self) -> bool {
        self.writer.has_delivered(&self.socket)
    }

    fn network(&mut self) -> Option<&mut dyn Network> {
        Some(self)
    }
}

impl Network for Tcp {
    fn direct_room(&mut self) -> usize {
        if self.writer.flush(&self.socket, &mut self.slots) { MAX_DIRECT_PIECE } else { 0 }
    }

    unsafe fn send_direct(&mut self, id: MessageId, piece: Direct) {
        self.writer.send_part(&self.socket, &mut self.slots, &Frame::Chunk { id }, Part::Direct(piece.span));
    }

    fn take_returned(&mut self) -> usize {
        self.writer.take_returned()
    }

    unsafe fn expect(&mut self, message: MessageId, target: Direct) {
        self.reader.expect(message, target.span);
    }
}

/// A forked child may hold a copy of the socket, so closing ours would not tell the peer.
impl Drop for Tcp {
    fn drop(&mut self) {
        _ = shutdown(&self.socket, Shutdown::Both);
    }
}
