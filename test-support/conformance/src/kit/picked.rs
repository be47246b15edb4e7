//! Layouts, each with the pieces that a plain loop gives for it.

use std::ops::Range;

use fastrand::Rng;
use gdr_transport::{Endpoint, Layout, Options};
use gpu_kit::pattern;

use super::{Block, UNTOUCHED};

/// The bytes of a buffer that a send or a receive takes.
pub struct Picked {
    pub layout: Option<Layout>,
    /// In the order of the message. None is empty.
    pub pieces: Vec<Range<usize>>,
    pub description: String,
}

impl Picked {
    pub fn whole(len: usize) -> Self {
        let pieces = (len > 0).then_some(0..len).into_iter().collect();
        Self { layout: None, pieces, description: format!("no layout, {len} bytes") }
    }

    /// A box of an array whose elements have `element` bytes.
    pub fn subarray(element: usize, shape: &[usize], start: &[usize], size: &[usize]) -> Self {
        // The box's last dimension is consecutive, so each row of it is one piece.
        let (last, mut rows) = (shape.len() - 1, vec![0]);
        for at in 0..last {
            let (indices, len) = (start[at]..start[at] + size[at], shape[at]);
            rows = rows.iter().flat_map(|outer| indices.clone().map(move |index| outer * len + index)).collect();
        }
        let firsts = rows.iter().map(|row| (row * shape[last] + start[last]) * element);
        let pieces = firsts.map(|first| first..first + size[last] * element).collect();
        let [shape, start, size] =
            [(shape, element), (start, 0), (size, element)].map(|(it, last)| [it, &[last]].concat());
        let description = format!("{size:?} at {start:?} of {shape:?}");
        Self { layout: Some(Layout::subarray::<u8>(shape, start, size).unwrap()), pieces, description }
    }

    pub fn blocks(len: usize, indices: &[usize]) -> Self {
        let pieces = indices.iter().map(|index| index * len..(index + 1) * len).collect();
        let description = format!("{} blocks of {len}", indices.len());
        Self { layout: Some(Layout::blocks(len, indices).unwrap()), pieces, description }
    }

    /// `count` blocks, out of twice as many.
    pub fn shuffled_blocks(random: &mut Rng, len: usize, count: usize) -> Self {
        let mut indices: Vec<usize> = (0..2 * count).collect();
        random.shuffle(&mut indices);
        Self::blocks(len, &indices[..count])
    }

    /// At least `len` bytes, none of them twice. Pieces, offsets and strides are multiples of `unit`.
    pub fn random(random: &mut Rng, len: usize, unit: usize) -> Self {
        let longest = [1, 3, 40, 3000][random.usize(..4)].min(len.div_ceil(2 * unit));
        let piece = unit * random.usize(1..=longest);
        let count = len.div_ceil(piece);
        match random.usize(..9) {
            0 => Self::whole(len),
            1 | 2 => Self::shuffled_blocks(random, piece, count),
            3 | 4 => Self::random_ranges(random, len, unit, longest),
            5 => {
                let (rows, columns) = (count.isqrt(), count.div_ceil(count.isqrt()));
                let elements = (0..columns).flat_map(|column| (0..rows).map(move |row| 1 + row * columns + column));
                let pieces = elements.map(|at| at * piece..(at + 1) * piece).collect();
                let layout = Layout::strided::<u8>(piece, [columns, rows, piece], [piece, columns * piece, 1]);
                let description = format!("{rows} by {columns} of {piece}, transposed");
                Self { layout: Some(layout.unwrap()), pieces, description }
            }
            _ => {
                let mut size: Vec<usize> = (0..random.usize(..4)).map(|_| random.usize(2..=4)).collect();
                size.push(count.div_ceil(size.iter().product()));
                random.shuffle(&mut size);
                let start: Vec<usize> = size.iter().map(|_| random.usize(..2)).collect();
                let shape: Vec<usize> = size.iter().map(|size| size + 1).collect();
                // A last dimension keeps the pieces apart, as it does those of a face.
                let last = random.usize(1..3);
                Self::subarray(
                    piece,
                    &[&shape[..], &[last]].concat(),
                    &[&start[..], &[last - 1]].concat(),
                    &[&size[..], &[1]].concat(),
                )
            }
        }
    }

    fn random_ranges(random: &mut Rng, len: usize, unit: usize, longest: usize) -> Self {
        let (mut ranges, mut end, mut total) = (Vec::new(), 0, 0);
        while total < len {
            let (start, len) = (end + unit * random.usize(..3), unit * random.usize(..=longest));
            ranges.push(start..start + len);
            (end, total) = (start + len, total + len);
        }
        random.shuffle(&mut ranges);
        let description = format!("{} ranges of up to {longest} times {unit}", ranges.len());
        let pieces = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
        Self { layout: Some(Layout::ranges(ranges).unwrap()), pieces, description }
    }

    pub fn len(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }

    /// The shortest buffer that it fits.
    pub fn end(&self) -> usize {
        self.pieces.iter().map(|piece| piece.end).max().unwrap_or(0)
    }

    /// Whether its bytes are not simply consecutive.
    pub fn is_scattered(&self) -> bool {
        self.pieces.windows(2).any(|pair| pair[0].end != pair[1].start)
    }

    pub fn on<'a>(&'a self, peer: &'a Endpoint) -> Options<'a> {
        self.layout.as_ref().map_or(peer.options(), |layout| peer.layout(layout))
    }

    /// The message that it makes of a buffer which has the pattern of `seed`.
    pub fn message(&self, seed: u64) -> Vec<u8> {
        let buffer = pattern::bytes(seed, self.end());
        self.pieces.iter().map(|piece| &buffer[piece.clone()]).collect::<Vec<_>>().concat()
    }

    /// Checks that as much of `message` as fits lies in the buffer at `start` of `block`, and that the rest of the block
    /// is untouched.
    #[track_caller]
    pub fn check(&self, block: &Block, start: usize, message: &[u8]) {
        self.check_over(vec![UNTOUCHED; block.len()], block, start, message);
    }

    /// As [`check`](Self::check), for a block that held `expected` before.
    #[track_caller]
    pub fn check_over(&self, mut expected: Vec<u8>, block: &Block, start: usize, message: &[u8]) {
        let mut rest = message;
        for piece in &self.pieces {
            let bytes = rest.split_off(..piece.len().min(rest.len())).unwrap();
            if !bytes.is_empty() {
                expected[start + piece.start..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        let found = block.read();
        assert!(found == expected, "byte {:?} is wrong", found.iter().zip(&expected).position(|(a, b)| a != b));
    }
}
