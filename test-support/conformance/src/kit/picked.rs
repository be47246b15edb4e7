//! Layouts, each with the offsets that a plain loop gives for it.

use fastrand::Rng;
use gdr_transport::{Endpoint, Layout, Options};
use gpu_kit::pattern;

use super::{Block, UNTOUCHED};

/// The bytes of a buffer that a send or a receive takes.
pub struct Picked {
    pub layout: Option<Layout>,
    /// Those of each byte, in the order of the message.
    pub offsets: Vec<usize>,
    pub description: String,
}

impl Picked {
    pub fn whole(len: usize) -> Self {
        Self { layout: None, offsets: (0..len).collect(), description: format!("no layout, {len} bytes") }
    }

    /// A box of an array whose elements have `element` bytes.
    pub fn subarray(element: usize, shape: &[usize], start: &[usize], size: &[usize]) -> Self {
        let [shape, start, size] =
            [(shape, element), (start, 0), (size, element)].map(|(it, last)| [it, &[last]].concat());
        let mut offsets = vec![0];
        for at in 0..shape.len() {
            let (indices, len) = (start[at]..start[at] + size[at], shape[at]);
            offsets = offsets.iter().flat_map(|outer| indices.clone().map(move |index| outer * len + index)).collect();
        }
        let description = format!("{size:?} at {start:?} of {shape:?}");
        Self { layout: Some(Layout::subarray::<u8>(shape, start, size).unwrap()), offsets, description }
    }

    pub fn blocks(len: usize, indices: &[usize]) -> Self {
        let offsets = indices.iter().flat_map(|index| index * len..(index + 1) * len).collect();
        let description = format!("{} blocks of {len}", indices.len());
        Self { layout: Some(Layout::blocks(len, indices).unwrap()), offsets, description }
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
                let offsets = elements.flat_map(|at| at * piece..(at + 1) * piece).collect();
                let layout = Layout::strided::<u8>(piece, [columns, rows, piece], [piece, columns * piece, 1]);
                let description = format!("{rows} by {columns} of {piece}, transposed");
                Self { layout: Some(layout.unwrap()), offsets, description }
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
        let offsets = ranges.iter().cloned().flatten().collect();
        Self { layout: Some(Layout::ranges(ranges).unwrap()), offsets, description }
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    /// The shortest buffer that it fits.
    pub fn end(&self) -> usize {
        self.offsets.iter().max().map_or(0, |last| last + 1)
    }

    /// Whether its bytes are not simply consecutive.
    pub fn is_scattered(&self) -> bool {
        self.offsets.windows(2).any(|pair| pair[0] + 1 != pair[1])
    }

    pub fn on<'a>(&'a self, peer: &'a Endpoint) -> Options<'a> {
        self.layout.as_ref().map_or(peer.options(), |layout| peer.layout(layout))
    }

    /// The message that it makes of a buffer which has the pattern of `seed`.
    pub fn message(&self, seed: u64) -> Vec<u8> {
        let buffer = pattern::bytes(seed, self.end());
        self.offsets.iter().map(|offset| buffer[*offset]).collect()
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
        self.offsets.iter().zip(message).for_each(|(offset, byte)| expected[start + offset] = *byte);
        let found = block.read();
        assert!(found == expected, "byte {:?} is wrong", found.iter().zip(&expected).position(|(a, b)| a != b));
    }
}
