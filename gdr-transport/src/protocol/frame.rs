//! The frames that peers exchange, over any link.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::wire::{Field, Header, MAX_HEADER_LEN, wire_enum};
use super::{Access, AccessId, MessageId, Refusal, Role, Violation};
use crate::route::{Plan, Reason, Route};

/// A context's own number for a GPU that it has used, introduced by [`Frame::Gpu`].
pub(crate) type GpuId = u16;
/// An owner's number for an allocation that it has shared, introduced by [`Frame::Export`]. Never reused.
pub(crate) type ExportId = u64;

/// A buffer's remote keys, which only the link can read.
pub(crate) type RemoteKeys = [u8; 10];

/// The most windows that one buffer may consist of.
pub(crate) const MAX_WINDOWS: usize = 256;

/// A part of a shared allocation. An exposed buffer is a list of these, carried as a frame's payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Window {
    pub export: U64,
    pub offset: U64,
    pub len: U64,
}

impl Window {
    /// In place of an export, between contexts of one process: the offset is the address itself.
    pub const SAME_PROCESS: ExportId = 0;

    pub fn new(export: ExportId, offset: usize, len: usize) -> Self {
        Self { export: export.into(), offset: (offset as u64).into(), len: (len as u64).into() }
    }

    pub fn parse_list(payload: &[u8]) -> Result<&[Self], Violation> {
        let list = <[Self]>::ref_from_bytes(payload).ok().filter(|list| list.len() <= MAX_WINDOWS);
        list.ok_or(Violation("a malformed list of windows"))
    }
}

wire_enum! {
    /// What an export's handle is.
    HandleKind {
        /// A `CUipcMemHandle`, as the payload.
        0 CudaLegacy,
        /// A descriptor of CUDA virtual memory, passed beside the link.
        1 CudaDescriptor,
        /// A descriptor of host memory, passed beside the link.
        2 HostDescriptor,
    }
}

wire_enum! {
    /// Whether a send buffer is ready and exposed with its envelope, which saves a round trip.
    Exposed {
        0 No,
        /// Ordinary host memory, if the receiver can read there.
        1 ByAddress { address: usize },
        /// Memory that is already shared, in one [`Window`] as long as the message.
        2 InExport { export: ExportId, offset: usize },
        /// Device memory that a network card can read.
        3 ByKey { address: usize, keys: RemoteKeys },
    }
}

wire_enum! {
    /// Whether an announced message may be sent without its receive, so that its sender wants to hear `Unmatched`.
    Urgency {
        0 None,
        /// It is one of a run of non-blocking sends, whose receives may be on their way as a run too.
        1 InBurst,
        2 Alone,
    }
}

wire_enum! {
    /// How an announced message ended.
    Ending {
        0 Delivered { route: Route },
        1 Withdrawn,
        2 NoPath { reason: Reason },
        3 Failed,
    }
}

wire_enum! {
    /// A frame's header. "S" goes from a message's sender to its receiver, "R" back.
    Frame {
        /// S. A whole message, with its bytes as payload. `staged` says why, if they were on a GPU.
        0 Eager { tag: u64, word: u64, on_device: bool, staged: Option<Reason> },
        /// R. Returns the credit of eager messages that have been matched.
        1 Credit { bytes: usize },
        /// S. An envelope. A buffer that is `bounced` is on a GPU, names none, and cannot be mapped. On one
        /// host a buffer with a layout has a payload, which is that layout if the buffer is `exposed`.
        2 Announce {
            id: MessageId, tag: u64, word: u64, len: usize, gpu: Option<GpuId>, exportable: bool, bounced: bool,
            urgency: Urgency, exposed: Exposed
        },
        /// S. Takes an announced message back, unless it has been matched.
        3 Withdraw { id: MessageId },
        /// R. Asks for the first `len` bytes by `route`; again with another if that fails. To push, it exposes windows.
        4 Accept { id: MessageId, len: usize, route: Route, gpu: Option<GpuId>, bounced: bool },
        /// S. The accepted route cannot be served; nothing exposed for it is in use.
        5 Decline { id: MessageId, reason: Reason },
        /// S. Exposes the send buffer, as windows, to be pulled.
        6 Offer { id: MessageId },
        /// S. The next bytes, as payload.
        7 Chunk { id: MessageId },
        /// S. The next bytes, in the device ring that is shared as `export`.
        8 RingChunk { id: MessageId, export: ExportId, offset: usize, len: usize },
        /// R. That part of the ring has been copied out.
        9 RingFree { export: ExportId, offset: usize },
        /// S. The bytes are in the exposed receive buffer, which is no longer in use.
        10 Pushed { id: MessageId },
        /// S. The send has failed, or was given up with its `Withdraw` unanswered; nothing exposed for it is in use.
        11 Abort { id: MessageId, ending: Ending },
        /// R. Ends an announced message; nothing exposed for it is in use. The payload lists more messages that have
        /// ended in the same way.
        12 Closed { id: MessageId, ending: Ending },
        /// Introduces a GPU. The payload, if any, is the legacy handle of a buffer for the IPC trial.
        13 Gpu { gpu: GpuId, uuid: [u8; 16], mps: bool, trial_seed: u64, trial_slot: u32 },
        /// Shares an allocation, to be mapped for the recipient's `gpu`.
        14 Export { export: ExportId, kind: HandleKind, len: usize, gpu: Option<GpuId> },
        /// Unmap it.
        15 Revoke { export: ExportId },
        /// Asks for a `Pong` once all earlier frames have been acted on, and with `warm`, set-up for `gpu` is done.
        16 Ping { warm: bool, gpu: Option<GpuId> },
        /// `gpu` is the one that was warmed, and `ipc` the reason against IPC with the pinging side's.
        17 Pong { gpu: Option<GpuId>, ipc: Option<Reason> },
        /// The last frame of an orderly close.
        18 Goodbye,
        /// That export could not be mapped.
        19 Unmappable { export: ExportId },
        /// S. Across a network, tells a receiver with a host buffer which way the bytes leave the GPU.
        20 Serving { id: MessageId, route: Route },
        /// R. Over a network: the message has its receive, and can no longer be withdrawn.
        21 Matched { id: MessageId },
        /// The payload is the address of the context that serves this side's channels.
        22 Proxy,
        /// The sender owns the shared `gpu`, unless the other side has named a higher priority.
        23 Owning { priority: u64, gpu: GpuId, is_uncontended: bool },
        /// R. Exposes the receive buffer by its address, so that the sender writes its share of the first `len` bytes.
        24 Help { id: MessageId, len: usize, address: usize },
        /// S. The last `len` of those bytes have been written, and the receive buffer is no longer in use.
        25 Helped { id: MessageId, len: usize },
        /// R. A short message has found no receive. What was exposed with its envelope will not be used.
        26 Unmatched { id: MessageId },
        /// S. The whole of an announced message as payload, unasked, and paid for as an `Eager` one.
        27 Body { id: MessageId, on_device: bool, staged: Option<Reason> },
        /// S. Pays for a short message that may not be staged, so that the receiver takes it into memory of its own.
        28 Keep { id: MessageId, len: usize },
        /// S. Answers `Matched`. A receive that takes no bytes cannot otherwise know that the message still stands.
        29 Confirm { id: MessageId },
        /// S. Exposes a copy of the message in device memory. The payload is the legacy handle of its allocation, whose
        /// first word is `mark`.
        30 OfferBounce { id: MessageId, mark: u64, offset: usize },
        /// S. The next part of the layout of the buffer that an `Offer` is about to expose, as payload.
        31 SendLayout { id: MessageId },
        /// R. The same for an `Accept`.
        32 RecvLayout { id: MessageId },
        /// A part of a layout, as payload: in the region before an `Access`, and in the put's own buffer after it.
        33 AccessLayout { offset: usize },
        /// Asks for a get. For a put, the next `Announce` is its message.
        34 Access { id: AccessId, access: Access, layout_len: usize },
        /// The next frame announces the message of that get.
        35 Reply { id: AccessId },
        /// The owner is done with that access, and has delivered its notification unless it refuses.
        36 Served { id: AccessId, refusal: Option<Refusal> },
        /// The sender waits to exit until its announced messages have been received, and starts no more receives.
        37 Leaving,
    }
}

/// A receiver's choice of route, from whichever frame brought it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Acceptance {
    pub len: usize,
    pub route: Route,
    pub gpu: Option<GpuId>,
    pub bounced: bool,
    /// Where the receive buffer is, if it is exposed by its address.
    pub address: Option<usize>,
}

impl Frame {
    pub fn acceptance(&self) -> Option<Acceptance> {
        match *self {
            Self::Accept { len, route, gpu, bounced, .. } => {
                Some(Acceptance { len, route, gpu, bounced, address: None })
            }
            Self::Help { len, address, .. } => {
                let route = Route { plan: Plan::Cma, ..Route::EAGER_HOST };
                Some(Acceptance { len, route, gpu: None, bounced: false, address: Some(address) })
            }
            _ => None,
        }
    }

    /// The announced message that this frame is about, and which of its ends it is for.
    #[inline]
    pub fn message(&self) -> Option<(Role, MessageId)> {
        use Frame::*;
        match *self {
            Accept { id, .. } | Help { id, .. } | Matched { id } | Unmatched { id } | Closed { id, .. } => {
                Some((Role::Send, id))
            }
            RecvLayout { id } => Some((Role::Send, id)),
            SendLayout { id } => Some((Role::Recv, id)),
            Announce { id, .. } | Withdraw { id } | Abort { id, .. } | Confirm { id } => Some((Role::Recv, id)),
            Body { id, .. } | Keep { id, .. } | Decline { id, .. } | Serving { id, .. } => Some((Role::Recv, id)),
            OfferBounce { id, .. } => Some((Role::Recv, id)),
            Offer { id } | Chunk { id } | RingChunk { id, .. } | Pushed { id } | Helped { id, .. } => {
                Some((Role::Recv, id))
            }
            Eager { .. } | Credit { .. } | Gpu { .. } | Owning { .. } | Ping { .. } | Pong { .. } | Proxy => None,
            AccessLayout { .. } | Access { .. } | Reply { .. } | Served { .. } => None,
            Export { .. } | Unmappable { .. } | Revoke { .. } | RingFree { .. } | Goodbye | Leaving => None,
        }
    }

    #[inline]
    pub fn has_message_bytes(&self) -> bool {
        matches!(self, Self::Eager { .. } | Self::Body { .. } | Self::Chunk { .. })
    }

    /// The message of which no chunk comes after this frame.
    pub fn ends_chunks(&self) -> Option<MessageId> {
        if let Self::Abort { id, .. } | Self::Body { id, .. } = *self { Some(id) } else { None }
    }

    pub fn encode(&self) -> Header {
        let mut bytes = [0; MAX_HEADER_LEN];
        Header { len: self.encode_into(&mut bytes), bytes }
    }

    /// Returns the length.
    #[inline(always)]
    pub fn encode_into(&self, bytes: &mut [u8; MAX_HEADER_LEN]) -> usize {
        let mut room = &mut bytes[..];
        self.put(&mut room);
        MAX_HEADER_LEN - room.len()
    }

    /// Bytes past the known fields are ignored, so that a later version can add some.
    #[inline(never)]
    pub fn decode(mut header: &[u8]) -> Result<Self, Violation> {
        Self::take(&mut header)
    }

    /// As [`decode`](Self::decode), but only for an eager message from host memory, whose fields so stay in registers.
    #[inline(always)]
    pub fn decode_host_eager(header: &[u8]) -> Option<Self> {
        let [0, fields @ .., 0, 0] = header else { return None };
        let [tag, word] = <[U64; 2]>::read_from_bytes(fields).ok()?.map(U64::get);
        Some(Self::Eager { tag, word, on_device: false, staged: None })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::Outbox;
    use crate::protocol::simulation::seeded;

    proptest! {
        #![proptest_config(seeded(4096))]

        #[test]
        fn any_bytes_are_refused_or_survive_a_round_trip(
            kind in 0u8..38,
            fields in prop::collection::vec(prop_oneof![4 => 0u8..3, 1 => any::<u8>()], 0..63),
        ) {
            if let Ok(frame) = Frame::decode(&[&[kind], &fields[..]].concat()) {
                let header = frame.encode();
                prop_assert_eq!(Frame::decode(&header), Ok(frame));
                prop_assert!(Frame::decode(&header[..header.len() - 1]).is_err());
            }
        }
    }

    #[test]
    fn an_announcement_shares_a_cache_line_with_the_word_before_it() {
        let (id, exposed) = (Outbox::new().open(()).unwrap(), Exposed::InExport { export: 1, offset: 0 });
        let frame = Frame::Announce {
            id,
            tag: 0,
            word: 0,
            len: 8,
            gpu: Some(0),
            exportable: true,
            bounced: false,
            urgency: Urgency::Alone,
            exposed,
        };
        assert!(frame.encode().len() <= 64 - 8);
    }

    #[test]
    fn only_an_eager_message_from_host_memory_takes_the_short_way() {
        let eager = |on_device, staged| Frame::Eager { tag: 1 << 63 | 2, word: 3, on_device, staged };
        assert_eq!(Frame::decode_host_eager(&eager(false, None).encode()), Some(eager(false, None)));
        for other in [eager(true, None), eager(false, Some(Reason::Slower)), Frame::RingFree { export: 0, offset: 0 }] {
            assert_eq!(Frame::decode_host_eager(&other.encode()), None);
        }
    }

    #[test]
    fn the_layout_is_little_endian_and_unpadded() {
        let header = Frame::Eager { tag: 0x0102, word: 3, on_device: true, staged: Some(Reason::Slower) }.encode();
        assert_eq!(*header, [0, 2, 1, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1]);
    }
}
