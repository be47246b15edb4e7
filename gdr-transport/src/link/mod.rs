//! How frames move between two contexts: one module a link, each behind [`Transport`].

mod pool;
pub(crate) mod rdma;
pub(crate) mod shm;
pub(crate) mod tcp;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use smallvec::SmallVec;

use crate::cuda::{CudaResult, Gpu};
use crate::error::Error;
use crate::layout::View;
use crate::os::{ProcessMemory, Span};
use crate::protocol::{Bid, Frame, MessageId, RemoteKeys, Violation};
use crate::route::Link;

/// The longest payload that [`Payload::Inline`] may have.
pub(crate) const INLINE_LIMIT: usize = 8 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Outgoing,
    Incoming,
}

/// What the engine and the paths have to know of a link, in place of which link it is.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Capabilities {
    /// The peer is on this host, and [`Transport::local`] is `Some`.
    pub is_local: bool,
    /// Each send costs a system call, which a run of them can share.
    pub gathers_sends: bool,
    /// The link reaches only registered memory, and with that it can reach a GPU's.
    pub needs_registration: bool,
    /// The link may learn what its peer has received only from that peer's next frame.
    pub confirms_by_frames: bool,
}

impl Capabilities {
    pub fn of(link: Link) -> Self {
        let none = Self { is_local: false, gathers_sends: false, needs_registration: false, confirms_by_frames: false };
        match link {
            Link::Shm => Self { is_local: true, ..none },
            Link::Tcp => Self { gathers_sends: true, ..none },
            Link::Rdma => Self { needs_registration: true, confirms_by_frames: true, ..none },
        }
    }
}

/// A part of a link's staging memory, which a GPU can copy to or from once [`Transport::pin`] has been called.
///
/// It is mapped for as long as its link lives, and must be handed back to that link exactly once.
#[derive(Debug)]
#[must_use]
pub(crate) struct Slot(Span);

impl Slot {
    pub fn span(&self) -> Span {
        self.0
    }
}

pub(crate) enum Payload<'a> {
    /// Copied before `send` returns.
    Inline(&'a [u8]),
    /// From [`Transport::reserve`], and now filled.
    Slot(Slot),
}

pub(crate) enum Received {
    /// Readable until the next call of [`Transport::receive`].
    Inline(Span),
    /// Readable until [`Transport::release`].
    Slot(Slot),
    /// A chunk that is already in the buffer given to [`NetworkTransport::expect`], at this place.
    Placed(Span),
    /// No bytes: the link can no longer reach that buffer and has let go of it. The rest of its message comes in slots.
    Unplaced,
    /// No bytes: the link cannot reach the source of [`NetworkTransport::read_by_key`], and has let go of the target.
    Unread,
}

/// A part of a caller's buffer that a link reads or writes itself.
#[derive(Clone)]
pub(crate) struct Direct {
    /// With `scattered`, it has positions in the message in place of addresses.
    pub span: Span,
    /// What covers its bytes, on an `rdma` link.
    pub registration: Option<Arc<rdma::Registration>>,
    /// The whole buffer, if that has a layout. Only an `rdma` link takes one. Boxed, since every send has room for it.
    pub scattered: Option<Arc<View>>,
}

impl Direct {
    /// The most contiguous runs in a piece that is sent.
    pub const MAX_RUNS: usize = 256;

    pub fn new(span: Span, registration: Option<Arc<rdma::Registration>>) -> Self {
        Self { span, registration, scattered: None }
    }

    /// Where its bytes lie.
    pub fn view(&self) -> View {
        self.scattered.as_ref().map_or(self.span.into(), |whole| whole.part(self.span.address, self.span.len))
    }
}

/// When the background thread should wake for a descriptor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Watch {
    /// It signals only what was asked for by [`Transport::arm`], or the peer's end.
    Always,
    /// It signals every frame, which must not wake anyone while a thread is polling.
    WhenArmed,
}

impl Received {
    /// Copies the payload of a frame that carries no message bytes, so that a peer who shares the memory cannot change
    /// it between a check and its use.
    #[inline]
    pub fn into_control(self) -> Result<SmallVec<[u8; 64]>, Violation> {
        let Self::Inline(span) = self else { return Err(Violation::STRAY_BYTES) };
        // SAFETY: it is readable until the next frame is asked for.
        Ok(if span.len == 0 { SmallVec::new() } else { SmallVec::from_slice(unsafe { span.bytes() }) })
    }

    pub fn span(&self) -> Span {
        match self {
            Self::Inline(span) | Self::Slot(Slot(span)) | Self::Placed(span) => *span,
            Self::Unplaced | Self::Unread => Span::of(&[]),
        }
    }
}

/// One end of a reliable, ordered connection. No method blocks.
pub(crate) trait Transport: Send {
    fn link(&self) -> Link;

    /// Whether a frame with this much inline payload would leave now, rather than wait in a queue.
    fn has_room(&mut self, inline_len: usize) -> bool;
    /// A failure shows in [`receive`](Self::receive).
    fn send(&mut self, frame: &Frame, payload: Payload<'_>);
    /// Sends a frame with a copy of `payload` if it would leave now, and tells whether it did.
    fn send_if_room(&mut self, frame: &Frame, payload: &[u8]) -> bool {
        let has_room = payload.len() <= INLINE_LIMIT && self.has_room(payload.len());
        if has_room {
            self.send(frame, Payload::Inline(payload));
        }
        has_room
    }
    /// Sends a frame that the peer may not hear of until [`wake_peer`](Self::wake_peer). A burst of them is cheaper.
    fn send_unsignalled(&mut self, frame: &Frame, payload: &[u8]) {
        self.send(frame, Payload::Inline(payload));
    }
    fn wake_peer(&mut self) {}
    /// Moves queued work on, and tells whether none is left. While some is, the link is polled rather than armed.
    fn flush(&mut self) -> bool;
    /// The next frame. An error means that there will be no more, and comes only after all that did arrive.
    fn receive(&mut self) -> Result<Option<(Frame, Received)>, Error>;
    /// A hint for a link that looks less often while it is quiet.
    fn expect_frames(&mut self) {}

    /// The longest slot that [`reserve`](Self::reserve) is sure to give sooner or later.
    fn max_slot(&self) -> usize;
    /// `None` while there is no room.
    fn reserve(&mut self, len: usize) -> Option<Slot>;
    /// As `reserve`, for a chunk: the slot may be shorter than `len`.
    fn reserve_up_to(&mut self, len: usize) -> Option<Slot> {
        self.reserve(len)
    }
    /// Gives back a reserved slot that will not be sent.
    fn unreserve(&mut self, slot: Slot);
    fn release(&mut self, slot: Slot);
    /// Pins the slots that the link has given out so far in this direction.
    fn pin(&mut self, direction: Direction, gpu: &Arc<Gpu>) -> CudaResult<()>;
    /// Takes the page faults of the staging memory now.
    fn populate(&mut self);

    /// Descriptors that become readable when there is news for an armed link, or the peer is gone.
    fn descriptors(&self) -> Vec<(BorrowedFd<'_>, Watch)>;
    /// To be called when one of them has.
    fn on_readable(&mut self);
    /// Asks for such a signal at the next frame. False if there is no point in sleeping.
    fn arm(&mut self) -> bool;

    /// Tells the peer that no more frames will be sent or read.
    fn shut(&mut self);
    /// After `shut`, tells the peer that we no longer touch any memory of its.
    fn quiesce(&mut self);
    /// Whether the peer can no longer touch memory that we exposed: it has said so, its process has ended, or, after
    /// `shut`, the link has fenced it off and has itself let go of every [`Direct`].
    fn peer_has_quiesced(&mut self) -> bool;
    /// After `shut`, moves the last frames on, and tells whether dropping the link would lose none of them, or the peer
    /// is lost. An orderly close polls this before it drops the link. It waits for a stopped peer, but no silent host.
    fn has_drained(&mut self) -> bool;
    /// Whether the bytes of every message that was sent are known to be safe with the peer's host.
    fn has_delivered(&self) -> bool {
        true
    }

    /// `Some` if the peer is on this host.
    fn local(&mut self) -> Option<&mut dyn LocalTransport> {
        None
    }

    /// `Some` if the link can move chunks to and from a caller's buffer by itself.
    fn network(&mut self) -> Option<&mut dyn NetworkTransport> {
        None
    }
}

/// Chunks without staging. Each side chooses for its own buffer: what is sent directly may arrive as any number of
/// [`Frame::Chunk`]s in slots, and what is sent in slots may be placed. A chunk never arrives as [`Received::Inline`].
pub(crate) trait NetworkTransport {
    /// The longest piece that [`send_direct`](Self::send_direct) takes now; 0 while enough is in flight.
    fn direct_room(&mut self) -> usize;

    /// Sends `piece`, of up to [`Direct::MAX_RUNS`] runs, as the next chunk of `message`, in order with all other frames.
    ///
    /// # Safety
    /// It must stay valid until [`take_returned`](Self::take_returned) has counted it, or the peer has quiesced.
    unsafe fn send_direct(&mut self, message: MessageId, piece: Direct);

    /// How many more pieces, in the order of their sending, the link has finished with.
    fn take_returned(&mut self) -> usize;

    /// Messages whose pieces the peer cannot reach, each with the first byte that it lacks, counted as in
    /// [`Direct::span`]. Those pieces are returned unread, never sooner than this tells, and the rest has to be sent in slots.
    fn take_unreachable(&mut self) -> Vec<(MessageId, usize)> {
        Vec::new()
    }

    /// Gives the keys by which the peer can read `source` unasked, if the link can do that. Until the matching call of
    /// [`end_exposure_by_key`](Self::end_exposure_by_key), `shut` fences the peer off.
    fn expose_by_key(&mut self, _source: &Direct) -> Option<RemoteKeys> {
        None
    }

    fn end_exposure_by_key(&mut self) {}

    /// Reads the peer's memory, and delivers that as the chunks of `message`. Returns false if the link cannot.
    fn read_by_key(&mut self, _message: MessageId, _source: Span, _keys: RemoteKeys) -> bool {
        false
    }

    /// The NICs, a bit for each, of every buffer of ours that failed rails have left beyond reach.
    fn unreachable_nics(&self) -> u64 {
        0
    }

    /// Whether one of these NICs, a bit for each, has a subnet or a route in common with any of the peer's.
    fn has_way_from(&self, _nics: u64) -> bool {
        true
    }

    /// The NIC to register a host buffer with, if that is for one message only.
    fn nic_for_host_buffer(&self, _direction: Direction, _peer_is_on_device: bool) -> usize {
        0
    }

    /// Has the chunks of `message` placed one after another in `target`. One that would run past it ends the link.
    ///
    /// # Safety
    /// It must stay valid until `receive` has returned its last byte, [`Received::Unplaced`], [`Received::Unread`] or a
    /// frame that [ends the message's chunks](Frame::ends_chunks), or the peer has quiesced.
    unsafe fn expect(&mut self, message: MessageId, target: Direct);

    /// When an armed link has to be looked at again, though no descriptor signals.
    fn next_timer(&self) -> Option<Instant> {
        None
    }

    /// What the link is doing without, in words.
    fn fallback_causes(&self) -> Vec<String> {
        Vec::new()
    }
}

/// What only a link within one host can do.
pub(crate) trait LocalTransport {
    fn is_same_process(&self) -> bool;
    /// Whether the end of the peer's process can be told apart from the closing of its socket.
    fn sees_exit(&self) -> bool;
    /// Whether a frame is waiting to be received.
    fn has_frame(&self) -> bool;
    /// Passes a descriptor, which arrives no later than the next frame.
    fn send_descriptor(&mut self, descriptor: BorrowedFd<'_>) -> io::Result<()>;
    fn take_descriptor(&mut self) -> io::Result<OwnedFd>;
    /// Settles the race between a receiver that matches a message and a sender that takes it back, and returns the
    /// bid that came first. A send can so end while its peer is stopped.
    fn bid(&mut self, direction: Direction, id: MessageId, bid: Bid) -> Bid;
    /// The peer's ordinary memory, if a trial has shown that the kernel lets each process copy to and from the other's.
    fn memory(&self) -> Option<&ProcessMemory>;
    /// A word that both sides share while the message is open, to deal out the steps of its copy.
    fn steps_left(&self, direction: Direction, id: MessageId) -> &AtomicU64;
}
