//! What must hold for any bytes in a receive cell.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::wire::{Header, Key, Kind, Piece, UnreachableNote, nics_of};
use crate::config::MAX_STAGING_SIZE;
use crate::fuzzing::Parser;
use crate::link::Direct;
use crate::protocol::{Frame, MessageId, Violation};

/// How many NICs the sender has.
const NICS: usize = 2;

pub(crate) const MESSAGE: Parser = Parser { check: |input| check(input).is_ok(), seeds };

fn seeds() -> Vec<Vec<u8>> {
    let (chunk, key) = (Frame::Chunk { id: MessageId::from_bits(1) }.encode(), Key { nic: 1, key: 7.into() });
    let message = |kind, frame: &[u8], words: &[u64], keys: &[Key]| {
        let header = Header { kind, frame_len: frame.len() as u8, returns: [0; _] };
        let words: Vec<_> = words.iter().copied().map(U64::new).collect();
        [header.as_bytes(), frame, words.as_bytes(), keys.as_bytes()].concat()
    };
    vec![
        message(Kind::Piece, &chunk, &[4096, 100], &[key]),
        message(Kind::List, &chunk, &[0, 1, 4096, 20], &[key]),
        message(Kind::List, &chunk, &[100, 3, 9000, 10, 4096, 20, 4100, 1], &[key; NICS]),
        message(Kind::Unreachable, &[], &[1, 4096], &[]),
    ]
}

fn check(input: &[u8]) -> Result<(), Violation> {
    let (Header { kind, .. }, frame, body) = Header::parse(input)?;
    let piece = match kind {
        Kind::Piece => Piece::decode(&Frame::decode(frame)?, body, NICS)?,
        Kind::List => Piece::decode_list(&Frame::decode(frame)?, body, NICS)?,
        Kind::Unreachable => return UnreachableNote::decode(body).map(drop),
        _ => return Ok(()),
    };
    let len = piece.span.len;
    assert!((1..=MAX_STAGING_SIZE).contains(&len) && (1..1 << NICS).contains(&nics_of(&piece.keys)));
    // A piece is read in parts if its slots are short, and again after the loss of a rail.
    for read in [0, len / 3, len - 1] {
        let rest = piece.narrowed_to(piece.span.part(read, len - read));
        let runs: Vec<_> = rest.view_of(rest.span).runs().collect();
        assert!(runs.len() <= Direct::MAX_RUNS && runs.iter().all(|run| run.address < run.end()));
        assert_eq!(runs.iter().map(|run| run.len).sum::<usize>(), len - read);
    }
    Ok(())
}
