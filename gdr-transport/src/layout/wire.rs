//! A layout as a peer on this host is told it: little-endian words, the first of which is its kind.
//!
//! | kind | then |
//! |---|---|
//! | strided | the offset, the length of a piece, and a count and a signed stride for each dimension |
//! | blocks | the length of a block, and the indices, of 32 bits each |
//! | ranges | for each, its offset in the buffer and where it ends in the message |

use zerocopy::FromBytes;
use zerocopy::little_endian::{U32, U64};

use super::pieces::Strided;
use super::{Dimension, Layout, MAX_DIMENSIONS, Pieces};
use crate::protocol::Violation;

const STRIDED: usize = 1;
const BLOCKS: usize = 2;
const RANGES: usize = 3;
const WORD: usize = size_of::<u64>();

pub(crate) const MAX_ENCODED_LEN: usize = WORD + Layout::MAX_PIECES * 2 * WORD;

pub(crate) fn encoded_len(layout: &Layout) -> usize {
    head(layout).count() * WORD + layout.pieces().table().len()
}

pub(crate) fn encode(layout: &Layout) -> Vec<u8> {
    const { assert!(cfg!(target_endian = "little") && size_of::<usize>() == WORD) };
    let mut bytes = Vec::with_capacity(encoded_len(layout));
    bytes.extend(head(layout).flat_map(usize::to_le_bytes));
    bytes.extend_from_slice(layout.pieces().table());
    bytes
}

/// The words ahead of the table.
fn head(layout: &Layout) -> impl Iterator<Item = usize> {
    let (fixed, count, dimensions) = match layout.pieces() {
        Pieces::Strided(it) => ([STRIDED, it.offset, it.len], 3, it.dimensions()),
        Pieces::Blocks { len, .. } => ([BLOCKS, *len, 0], 2, &[][..]),
        Pieces::Ranges(_) => ([RANGES, 0, 0], 1, &[][..]),
        Pieces::Members(_) => unreachable!("a peer is told the ranges of a list"),
    };
    fixed.into_iter().take(count).chain(dimensions.iter().flat_map(|it| [it.count, it.stride as usize]))
}

/// The result has passed the checks of any other layout, and is not empty.
pub(crate) fn decode(bytes: &[u8]) -> Result<Layout, Violation> {
    let layout = parse(bytes).and_then(|pieces| Layout::new(pieces).ok());
    layout.filter(|it| !it.is_empty()).ok_or(Violation("a layout is malformed, or over the limit"))
}

fn parse(mut bytes: &[u8]) -> Option<Pieces> {
    let mut word = || {
        let (word, rest) = U64::read_from_prefix(bytes).ok()?;
        bytes = rest;
        Some(word.get() as usize)
    };
    let pairs = |bytes| {
        let pairs = <[[U64; 2]]>::ref_from_bytes(bytes).ok()?;
        Some(pairs.iter().map(|pair| pair.map(|it| it.get() as usize)))
    };
    match word()? {
        STRIDED => {
            let mut strided = Strided::contiguous(word()?, word()?);
            for [count, stride] in pairs(bytes).filter(|it| it.len() <= MAX_DIMENSIONS)? {
                strided.repeat((count > 1).then_some(Dimension { count, stride: stride as isize })?).ok()?;
            }
            Some(Pieces::Strided(strided))
        }
        BLOCKS => {
            let len = word()?;
            let indices = <[U32]>::ref_from_bytes(bytes).ok().filter(|it| it.len() <= Layout::MAX_PIECES)?;
            Some(Pieces::blocks(len, indices.iter().map(|index| index.get()).collect()))
        }
        RANGES => {
            // A range that ends too early in the message wraps around here, and is refused for that.
            let ranges = pairs(bytes)?.scan(0, |start, [offset, end]| {
                Some(offset..offset.wrapping_add(end.wrapping_sub(std::mem::replace(start, end))))
            });
            Pieces::ranges(ranges, true).ok()
        }
        _ => None,
    }
}
