//! Whether a layout names a byte twice, and whether two layouts share one.

use std::ops::Range;

use super::pieces::Strided;
use super::{Dimension, Layout, Pieces, View};

/// Up to this many blocks in the extent for each that is picked, a bitmap finds a repeat sooner than sorting.
const BITMAP_SPARSITY: usize = 1024;

/// What keeps `layout` from being received into, in words.
pub(super) fn find(layout: &Layout) -> Option<String> {
    let (pieces, extent) = (layout.pieces(), layout.extent());
    match pieces {
        Pieces::Strided(strided) if is_nested(strided) => None,
        Pieces::Strided(_) if layout.len() > extent.len() => Some("its elements overlap".into()),
        Pieces::Members(members) if are_disjoint(members.iter().map(|it| it.extent())) => {
            members.iter().find_map(|it| it.layout.overlap().clone())
        }
        _ if pieces.count() > Layout::MAX_PIECES => Some(format!(
            "its dimensions or buffers interleave, and then at most {} pieces can be checked for overlap",
            Layout::MAX_PIECES
        )),
        Pieces::Blocks { len, indices } if extent.len() / len <= BITMAP_SPARSITY * indices.len() => {
            let (first, mut seen) = (extent.start / len, vec![0u64; (extent.len() / len).div_ceil(64)]);
            let is_repeat = |index: &&u32| {
                let at = **index as usize - first;
                let (word, bit) = (&mut seen[at / 64], 1 << (at % 64));
                std::mem::replace(word, *word | bit) & bit != 0
            };
            indices
                .iter()
                .find(is_repeat)
                .map(|index| format!("its blocks overlap, since it names block {index} twice"))
        }
        _ => {
            let mut sorted: Vec<_> = pieces.walk_from(0).collect();
            sorted.sort_unstable_by_key(|piece| piece.start);
            let pair = sorted.windows(2).find(|pair| pair[1].start < pair[0].end)?;
            Some(match pair[1].start {
                address if layout.is_list() => format!("two of its buffers overlap, or are the same, at {address:#x}"),
                offset => format!("its pieces overlap at byte {offset}"),
            })
        }
    }
}

/// Whether each stride steps over all that the shorter ones reach, as in any part of an array, transposed or not.
fn is_nested(strided: &Strided) -> bool {
    let mut dimensions = strided.dimensions().to_vec();
    dimensions.sort_unstable_by_key(|it| it.stride.unsigned_abs());
    let step = |reach, it: Dimension| Some(reach + it.reach()?).filter(|_| it.stride.unsigned_abs() >= reach);
    dimensions.into_iter().try_fold(strided.len, step).is_some()
}

fn are_disjoint(ranges: impl Iterator<Item = Range<usize>>) -> bool {
    let mut sorted: Vec<_> = ranges.collect();
    sorted.sort_unstable_by_key(|range| range.start);
    sorted.windows(2).all(|pair| pair[0].end <= pair[1].start)
}

/// Whether two views are sure to share no byte. It can tell for two boxes of one array, and for lists of other buffers.
pub(crate) fn are_apart(a: &View, b: &View) -> bool {
    if !a.extent().overlaps(b.extent()) {
        return true;
    }
    if [a, b].iter().any(|view| view.layout().is_some_and(Layout::is_list)) {
        return are_disjoint(a.buffers().chain(b.buffers()).map(|it| it.address..it.end()));
    }
    let strided = |view: &View| match view.layout().map(Layout::pieces) {
        None => Some(Strided::contiguous(0, view.len())),
        Some(Pieces::Strided(strided)) => Some(*strided),
        Some(_) => None,
    };
    let (Some(first), Some(second)) = (strided(a), strided(b)) else { return false };
    // Modulo a stride, each view lies within one interval, to which the multiples of that stride add nothing.
    let width = |it: &Strided, period: usize| {
        it.dimensions().iter().fold(it.len, |width, it| width + (it.count - 1) * (it.stride.unsigned_abs() % period))
    };
    let mut periods =
        first.dimensions().iter().chain(second.dimensions()).map(|it| it.stride.unsigned_abs()).filter(|it| *it > 0);
    periods.any(|period| {
        let distance = (b.extent().address % period + period - a.extent().address % period) % period;
        width(&first, period) <= distance && width(&second, period) <= period - distance
    })
}
