//! What must hold for any bytes in place of a peer's layout.

use super::{Layout, View, decode, encode, encoded_len};
use crate::fuzzing::{Parser, assert_plain};
use crate::os::Span;

/// How many runs are checked from each position, since a few bytes can describe any number.
const RUNS: usize = 300;

pub(crate) const LAYOUT: Parser = Parser {
    check,
    seeds: || {
        let layouts = [
            Layout::subarray::<f64>([5, 6, 7, 8], [1, 1, 1, 1], [2, 3, 4, 5]),
            Layout::strided::<u16>(3, [4, 2], [0, 9]),
            Layout::of_array(2, 40, &[(3, -16), (2, 6)]),
            Layout::blocks(48, &[7, 2, 2, 90]),
            Layout::ranges([10..14, 3..4, 100..150]),
        ];
        layouts.into_iter().map(|layout| encode(&layout.expect("a valid layout"))).collect()
    },
};

fn check(input: &[u8]) -> bool {
    let Ok(layout) = decode(input).map_err(assert_plain) else { return false };
    let encoded = encode(&layout);
    assert_eq!(encoded.len(), encoded_len(&layout));
    assert_eq!(decode(&encoded).expect("our own encoding").pieces(), layout.pieces());

    let (extent, len) = (Span { address: 4096, len: layout.extent().len() }, layout.len());
    for position in [0, len / 3, len - 1] {
        let view = View::new(extent, Some(&layout)).part(position, len - position);
        let runs: Vec<Span> = view.runs().take(RUNS).collect();
        assert!(runs.iter().all(|run| run.len > 0 && extent.contains(*run)), "{layout:?} leaves its extent");
        assert!(runs.len() == RUNS || runs.iter().map(|run| run.len).sum::<usize>() == view.len());
    }
    true
}
