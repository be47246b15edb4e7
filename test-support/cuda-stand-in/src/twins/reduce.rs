//! The kernel of `gdr-transport/src/cuda/kernels/reduce.cu`.

use half::{bf16, f16};

use super::{Launch, Twin, Work, operand};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::memory::Access;

pub const TWINS: &[(&str, Twin)] = &[("gdrt_reduce", reduce)];

const SUM: u64 = 0;
const PRODUCT: u64 = 1;
const MIN: u64 = 2;
const MAX: u64 = 3;
const AVERAGE: u64 = 4;

fn reduce(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [own, slots, stride, target, copy, count, ranks, kind] = launch.structure()?;
    let ((rank, ranks), (data_type, op)) = ((ranks & 0xffff_ffff, ranks >> 32), (kind & 0xffff_ffff, kind >> 32));
    let size = *[1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8].get(data_type as usize).ok_or(Error::INVALID_VALUE)?;
    let elements = |address: u64, access| {
        ensure(address.is_multiple_of(size), Error::ILLEGAL_ADDRESS)?;
        operand(driver, address, count * size, access)
    };
    let source = |of| elements(if of == rank { own } else { slots + of * stride }, Access::Read);
    let sources: Vec<_> = (0..ranks).map(source).collect::<Result<_>>()?;
    let targets = [target].into_iter().chain((copy != 0).then_some(copy));
    let targets: Vec<_> = targets.map(|address| elements(address, Access::Write)).collect::<Result<_>>()?;
    Ok(Box::new(move || {
        let sources: Vec<_> = sources.iter().map(|source| source.read((count * size) as usize)).collect();
        macro_rules! integers {
            ($type:ty) => {
                each_element(
                    &sources,
                    |bytes| i128::from(<$type>::from_le_bytes(bytes)),
                    |a, b| match op {
                        SUM | AVERAGE => a + b,
                        PRODUCT => a.wrapping_mul(b),
                        MIN => a.min(b),
                        _ => a.max(b),
                    },
                    |it| ((if op == AVERAGE { it / i128::from(ranks) } else { it }) as $type).to_le_bytes(),
                )
            };
        }
        macro_rules! floats {
            ($type:ty as $wide:ty, $round:expr) => {
                each_element(
                    &sources,
                    |bytes| <$wide>::from(<$type>::from_le_bytes(bytes)),
                    |a, b| match op {
                        SUM | AVERAGE => a + b,
                        PRODUCT => a * b,
                        _ if b.is_nan() || (op == MIN && b < a) || (op == MAX && b > a) => b,
                        _ => a,
                    },
                    |it| {
                        let it = if op == AVERAGE { it / ranks as $wide } else { it };
                        if it.is_nan() { <$type>::NAN } else { $round(it) }.to_le_bytes()
                    },
                )
            };
        }
        let result = match data_type {
            0 => integers!(i8),
            1 => integers!(u8),
            2 => integers!(i16),
            3 => integers!(u16),
            4 => integers!(i32),
            5 => integers!(u32),
            6 => integers!(i64),
            7 => integers!(u64),
            8 => floats!(f16 as f32, f16::from_f32),
            9 => floats!(bf16 as f32, bf16::from_f32),
            10 => floats!(f32 as f32, f32::from),
            _ => floats!(f64 as f64, f64::from),
        };
        targets.iter().for_each(|target| target.write(0, &result));
    }))
}

fn each_element<const N: usize, W>(
    sources: &[Vec<u8>],
    widen: impl Fn([u8; N]) -> W,
    combine: impl Fn(W, W) -> W,
    finish: impl Fn(W) -> [u8; N],
) -> Vec<u8> {
    let mut result = sources[0].clone();
    for (at, element) in result.as_chunks_mut::<N>().0.iter_mut().enumerate() {
        let others = sources[1..].iter().map(|source| widen(source.as_chunks().0[at]));
        *element = finish(others.fold(widen(*element), &combine));
    }
    result
}
