//! What the two ends of a link send each other over the first rail.

use smallvec::SmallVec;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned, transmute};

use super::credits::{Class, Returns};
use crate::config::{MAX_EAGER_LIMIT, MAX_STAGING_SIZE};
use crate::layout::{Layout, View};
use crate::link::Direct;
use crate::os::Span;
use crate::protocol::{Frame, MessageId, RemoteKeys, Violation};
use crate::verbs::{MemoryRegion, QueuePairAddress};

const MALFORMED_PIECE: Violation = Violation("a malformed description of memory to read");

/// What follows a [`Header`] and its frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(u8)]
pub(super) enum Kind {
    /// The frame's payload.
    Inline = 0,
    /// An encoded [`Piece`].
    Piece = 1,
    /// Nothing: the header's counters are the news.
    Status = 2,
    /// A [`RailNote`] from the side that wants to read.
    RailWanted = 3,
    /// A [`RailNote`] in answer.
    RailOffered = 4,
    /// The [`RailNote`] that cannot be served.
    RailRefused = 5,
    /// An [`UnreachableNote`], which comes no later than the credit of its piece.
    Unreachable = 6,
    /// The sender's new [`Home`](super::pairing::Home).
    Home = 7,
    /// A [`Piece`] that is [encoded as a list](Piece::encode_list).
    List = 8,
}

impl Kind {
    pub fn class(self) -> Class {
        if self == Self::Inline || self.is_piece() { Class::Frame } else { Class::Note }
    }

    pub fn is_piece(self) -> bool {
        matches!(self, Self::Piece | Self::List)
    }
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    pub kind: Kind,
    /// Zero in a note.
    pub frame_len: u8,
    pub returns: Returns,
}

impl Header {
    /// Splits a message into its header, its encoded frame and its body.
    pub fn parse(message: &[u8]) -> Result<(Self, &[u8], &[u8]), Violation> {
        let malformed = Violation("a malformed RDMA message");
        let (header, rest) = Self::try_read_from_prefix(message).map_err(|_| malformed)?;
        let (frame, body) = rest.split_at_checked(header.frame_len.into()).ok_or(malformed)?;
        Ok((header, frame, body))
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct RailNote {
    /// The NICs of the side that reads and of the side that is read from.
    pub reader: u8,
    pub owner: u8,
    pub address: QueuePairAddress,
}

/// No rail reaches a piece, so it stays unread from `address` on.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct UnreachableNote {
    message: U64,
    address: U64,
}

impl UnreachableNote {
    pub fn new(message: MessageId, address: usize) -> Self {
        Self { message: message.bits().into(), address: (address as u64).into() }
    }

    pub fn decode(body: &[u8]) -> Result<(MessageId, usize), Violation> {
        let malformed = Violation("a malformed note about an unread piece");
        let Self { message, address } = Self::read_from_bytes(body).map_err(|_| malformed)?;
        Ok((MessageId::from_bits(message.get()), address.get() as usize))
    }
}

/// Lets a piece be read through one of its sender's NICs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Key {
    pub nic: u8,
    pub key: U32,
}

impl Key {
    fn new((nic, region): (usize, &MemoryRegion), span: Span) -> Self {
        Self { nic: nic as u8, key: region.remote(span).key.into() }
    }
}

pub(super) type Keys = SmallVec<[Key; 8]>;

/// The NICs that these keys are for, a bit for each.
pub(super) fn nics_of(keys: &[Key]) -> u64 {
    keys.iter().fold(0, |nics, key| nics | 1 << key.nic)
}

/// Bytes in the sender's memory, for the receiver to read.
#[derive(Debug, Clone)]
pub(super) struct Piece {
    /// With a `list`, it has positions in the message in place of addresses.
    pub span: Span,
    /// The position of the first byte that its frame has listed, and where all those lie.
    list: Option<(usize, View)>,
    /// Never empty.
    pub keys: Keys,
    /// Whether it came with an announcement and not in a frame of its own, so that its sender keeps no track of it.
    pub is_announced: bool,
}

/// The keys of `span` as an announcement carries them, if there are at most two. A single one stands twice.
pub(super) fn announced_keys(span: Span, regions: &[(usize, &MemoryRegion)]) -> Option<RemoteKeys> {
    match *regions {
        [only] => Some(transmute!([Key::new(only, span); 2])),
        [first, second] => Some(transmute!([Key::new(first, span), Key::new(second, span)])),
        _ => None,
    }
}

impl Piece {
    pub fn encode(span: Span, regions: &[(usize, &MemoryRegion)]) -> SmallVec<[u8; 64]> {
        let mut body = SmallVec::from_slice([span.address as u64, span.len as u64].map(U64::new).as_bytes());
        for &region in regions {
            body.extend_from_slice(Key::new(region, span).as_bytes());
        }
        body
    }

    /// The position of the first byte and the number of runs, the address and the length of each run, and the keys.
    pub fn encode_list(position: usize, view: &View, regions: &[(usize, &MemoryRegion)]) -> SmallVec<[u8; 64]> {
        let runs: Vec<_> = view.runs().map(|run| [run.address, run.len].map(|field| U64::new(field as u64))).collect();
        let mut body = SmallVec::from_slice([position as u64, runs.len() as u64].map(U64::new).as_bytes());
        body.extend_from_slice(runs.as_bytes());
        for &region in regions {
            body.extend_from_slice(Key::new(region, view.extent()).as_bytes());
        }
        body
    }

    /// As [`decode`](Self::decode), for a list.
    pub fn decode_list(frame: &Frame, body: &[u8], nics: usize) -> Result<Self, Violation> {
        let parse = || {
            let (head, rest) = <[U64; 2]>::read_from_prefix(body).ok()?;
            let [position, count] = head.map(|field| field.get() as usize);
            let (runs, keys) = <[[U64; 2]]>::ref_from_prefix_with_elems(rest, count).ok()?;
            let range =
                |[address, len]: &[U64; 2]| address.get() as usize..address.get().saturating_add(len.get()) as usize;
            let layout = Layout::of_list(runs.iter().map(range)).ok().filter(|_| count <= Direct::MAX_RUNS)?;
            let extent = Span { address: layout.extent().start, len: layout.extent().len() };
            let (span, list) =
                (Span { address: position, len: layout.len() }, Some((position, View::new(extent, Some(&layout)))));
            Some(Self { span, list, keys: <[Key]>::ref_from_bytes(keys).ok()?.into(), is_announced: false })
        };
        parse().filter(|_| matches!(frame, Frame::Chunk { .. })).ok_or(MALFORMED_PIECE)?.checked(MAX_STAGING_SIZE, nics)
    }

    /// Where `part` of its span lies.
    pub fn view_of(&self, part: Span) -> View {
        self.list.as_ref().map_or(part.into(), |(first, view)| view.part(part.address - first, part.len))
    }

    pub fn narrowed_to(&self, span: Span) -> Self {
        Self { span, ..self.clone() }
    }

    /// `nics` is how many the sender has.
    pub fn decode(frame: &Frame, body: &[u8], nics: usize) -> Result<Self, Violation> {
        let limit = match frame {
            Frame::Eager { .. } | Frame::Body { .. } => MAX_EAGER_LIMIT,
            Frame::Chunk { .. } => MAX_STAGING_SIZE,
            _ => return Err(Violation("a control frame came with message bytes")),
        };
        let (place, keys) = <[U64; 2]>::read_from_prefix(body).map_err(|_| MALFORMED_PIECE)?;
        let [address, len] = place.map(|field| field.get() as usize);
        let keys = <[Key]>::ref_from_bytes(keys).map_err(|_| MALFORMED_PIECE)?;
        Self { span: Span { address, len }, list: None, keys: keys.into(), is_announced: false }.checked(limit, nics)
    }

    /// Reverses [`announced_keys`].
    pub fn announced(span: Span, keys: RemoteKeys, nics: usize) -> Result<Self, Violation> {
        let keys: [Key; 2] = transmute!(keys);
        let mut keys = Keys::from_slice(&keys);
        keys.dedup();
        Self { span, list: None, keys, is_announced: true }.checked(MAX_STAGING_SIZE, nics)
    }

    fn checked(self, limit: usize, nics: usize) -> Result<Self, Violation> {
        let is_sound = (1..=limit).contains(&self.span.len)
            && self.span.address.checked_add(self.span.len).is_some()
            && (1..=nics).contains(&self.keys.len())
            && self.keys.iter().all(|key| usize::from(key.nic) < nics);
        if is_sound { Ok(self) } else { Err(MALFORMED_PIECE) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EAGER: Frame = Frame::Eager { tag: 0, word: 0, on_device: false, staged: None };

    fn body(address: u64, len: usize, nics: &[u8]) -> Vec<u8> {
        let keys: Vec<_> = nics.iter().map(|&nic| Key { nic, key: 7.into() }).collect();
        [[address, len as u64].map(U64::new).as_bytes(), keys.as_bytes()].concat()
    }

    #[test]
    fn a_piece_is_checked_in_every_field() {
        let good = body(4096, MAX_EAGER_LIMIT, &[1, 0]);
        assert_eq!(Piece::decode(&EAGER, &good, 2).unwrap().span, Span { address: 4096, len: MAX_EAGER_LIMIT });
        assert!(Piece::decode(&Frame::Goodbye, &good, 2).is_err());
        for bad in [
            body(4096, 0, &[0]),
            body(4096, MAX_EAGER_LIMIT + 1, &[0]),
            body(u64::MAX, 2, &[0]),
            body(4096, 1, &[]),
            body(4096, 1, &[2]),
            body(4096, 1, &[0, 1, 0]),
            good[..good.len() - 1].to_vec(),
            good[..15].to_vec(),
        ] {
            assert!(Piece::decode(&EAGER, &bad, 2).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_list_is_checked_in_every_field() {
        let chunk = Frame::Chunk { id: MessageId::from_bits(1) };
        let list = |position: u64, count: usize, runs: &[[u64; 2]], nic: u8| {
            let words: Vec<_> =
                [position, count as u64].iter().chain(runs.as_flattened()).map(|it| U64::new(*it)).collect();
            [words.as_bytes(), Key { nic, key: 7.into() }.as_bytes()].concat()
        };
        let good = list(100, 2, &[[9000, 10], [4096, 20]], 1);
        let piece = Piece::decode_list(&chunk, &good, 2).unwrap();
        let runs: Vec<_> = piece.view_of(piece.span.part(4, 8)).runs().map(|run| (run.address, run.len)).collect();
        assert_eq!((piece.span, &runs[..]), (Span { address: 100, len: 30 }, &[(9004, 6), (4096, 2)][..]));
        assert!(Piece::decode_list(&EAGER, &good, 2).is_err());
        for bad in [
            list(0, 0, &[], 0),
            list(0, 1, &[[4096, 0]], 0),
            list(0, 2, &[[4096, 1]], 0),
            list(0, usize::MAX, &[[4096, 1]], 0),
            list(0, 1, &[[4096, 1]], 2),
            list(0, 1, &[[u64::MAX, 2]], 0),
            list(u64::MAX, 1, &[[4096, 2]], 0),
            list(0, 2, &[[4096, MAX_STAGING_SIZE as u64], [0, 1]], 0),
            list(0, Direct::MAX_RUNS + 1, &[[4096, 1]; Direct::MAX_RUNS + 1], 0),
            good[..good.len() - 1].to_vec(),
        ] {
            assert!(Piece::decode_list(&chunk, &bad, 2).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn an_announced_piece_is_checked_too() {
        let piece = |address, len, nics: [u8; 2]| {
            Piece::announced(Span { address, len }, transmute!(nics.map(|nic| Key { nic, key: 7.into() })), 2)
        };
        assert_eq!([[1, 1], [1, 0]].map(|nics| piece(4096, 1, nics).unwrap().keys.len()), [1, 2]);
        for bad in [piece(4096, MAX_STAGING_SIZE + 1, [0, 0]), piece(usize::MAX, 2, [0, 0]), piece(4096, 1, [0, 2])] {
            assert_eq!(bad.unwrap_err(), MALFORMED_PIECE);
        }
    }

    #[test]
    fn a_message_must_be_of_a_known_kind_and_hold_its_frame() {
        let (header, frame, body) = Header::parse(&[0, 1, 5, 6, 18, 9]).unwrap();
        assert_eq!((header.kind, header.returns, frame, body), (Kind::Inline, [5, 6], &[18][..], &[9][..]));
        for bad in [&[0, 0, 0][..], &[9, 0, 0, 0], &[0, 2, 0, 0, 18]] {
            assert!(Header::parse(bad).is_err(), "{bad:?}");
        }
    }
}
