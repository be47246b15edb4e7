//! Reducing on the host. The bits are those of `gdrt_reduce`, in `cuda/kernels/reduce.cu`.

use half::{bf16, f16};

use super::{DataType, Op};
use crate::os::{Span, in_default_float_mode};

/// How many elements are taken from each rank in turn. Their running values stay in the nearest cache.
const BLOCK: usize = 256;

/// Combines `source(0)` to `source(ranks - 1)` into `target`. None need be aligned.
///
/// # Safety
/// All must be valid host memory of `target`'s length, and a source must be `target` itself or lie apart from it.
pub(super) unsafe fn on_host(
    (data_type, op): (DataType, Op),
    ranks: usize,
    source: impl Fn(usize) -> Span,
    target: Span,
) {
    let fold = Fold { ranks, source: &source, target };
    macro_rules! integers {
        ($type:ty) => {
            match op {
                Op::Sum => fold.run(|it: $type| it, <$type>::wrapping_add, |it| it),
                Op::Product => fold.run(|it: $type| it, <$type>::wrapping_mul, |it| it),
                Op::Min => fold.run(|it: $type| it, <$type>::min, |it| it),
                Op::Max => fold.run(|it: $type| it, <$type>::max, |it| it),
                Op::Average => fold.run(|it: $type| i128::from(it), |a, b| a + b, |sum| (sum / ranks as i128) as $type),
            }
        };
    }
    macro_rules! floats {
        ($type:ty as $wide:ty, $round:expr, $nan:literal) => {{
            // Processors differ in which NaN they make, so all become one.
            let finish = |it: $wide| if it.is_nan() { <$type>::from_bits($nan) } else { $round(it) };
            match op {
                Op::Sum => fold.run(<$wide>::from, |a, b| a + b, finish),
                Op::Product => fold.run(<$wide>::from, |a, b| a * b, finish),
                Op::Min => fold.run(<$wide>::from, |a, b| if b < a || b.is_nan() { b } else { a }, finish),
                Op::Max => fold.run(<$wide>::from, |a, b| if b > a || b.is_nan() { b } else { a }, finish),
                Op::Average => fold.run(<$wide>::from, |a, b| a + b, |sum| finish(sum / ranks as $wide)),
            }
        }};
    }
    // SAFETY: passed on to the caller. Any bytes are a valid number.
    in_default_float_mode(|| unsafe {
        match data_type {
            DataType::I8 => integers!(i8),
            DataType::U8 => integers!(u8),
            DataType::I16 => integers!(i16),
            DataType::U16 => integers!(u16),
            DataType::I32 => integers!(i32),
            DataType::U32 => integers!(u32),
            DataType::I64 => integers!(i64),
            DataType::U64 => integers!(u64),
            DataType::F16 => floats!(f16 as f32, f16::from_f32, 0x7e00),
            DataType::Bf16 => floats!(bf16 as f32, bf16::from_f32, 0x7fc0),
            DataType::F32 => floats!(f32 as f32, f32::from, 0x7fc0_0000),
            DataType::F64 => floats!(f64 as f64, f64::from, 0x7ff8_0000_0000_0000),
        }
    });
}

struct Fold<'a> {
    ranks: usize,
    source: &'a dyn Fn(usize) -> Span,
    target: Span,
}

impl Fold<'_> {
    /// # Safety
    /// As for [`on_host`], and any bytes must be a valid `T`.
    unsafe fn run<T, W: Copy + Default>(
        &self,
        widen: impl Fn(T) -> W,
        combine: impl Fn(W, W) -> W,
        finish: impl Fn(W) -> T,
    ) {
        let (count, mut values) = (self.target.len / size_of::<T>(), [W::default(); BLOCK]);
        for first in (0..count).step_by(BLOCK) {
            let values = &mut values[..BLOCK.min(count - first)];
            for rank in 0..self.ranks {
                let source = (self.source)(rank).as_ptr::<T>();
                // SAFETY: the element lies within the source.
                let read = |at: usize| widen(unsafe { source.add(first + at).read_unaligned() });
                let places = values.iter_mut().enumerate();
                match rank {
                    0 => places.for_each(|(at, value)| *value = read(at)),
                    _ => places.for_each(|(at, value)| *value = combine(*value, read(at))),
                }
            }
            for (at, value) in values.iter().enumerate() {
                // SAFETY: the element lies within the target, and every source's has been read.
                unsafe { self.target.as_ptr::<T>().add(first + at).write_unaligned(finish(*value)) };
            }
        }
    }
}
