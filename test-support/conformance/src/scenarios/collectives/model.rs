//! Inputs for collectives, and the plain loop that says what a reduction of them must give.

use fastrand::Rng;
use gdr_transport::{DataType, Op};
use half::{bf16, f16};

/// Inputs repeat after so many elements, which keeps the loop short. No part or chunk is a multiple of it.
const PERIOD: usize = 251;

pub const OPS: [Op; 5] = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average];
pub const TYPES: [DataType; 12] = {
    use DataType::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64]
};

/// The inputs of all ranks.
pub struct Inputs {
    data_type: DataType,
    periods: Vec<Vec<u8>>,
}

impl Inputs {
    pub fn new(rng: &mut Rng, data_type: DataType, ranks: usize) -> Self {
        let period = |_| (0..PERIOD).flat_map(|_| element(rng, data_type)).collect();
        Self { data_type, periods: (0..ranks).map(period).collect() }
    }

    /// The first `len` bytes of a rank's input.
    pub fn of(&self, rank: usize, len: usize) -> Vec<u8> {
        repeated(&self.periods[rank], len)
    }

    /// The first `len` bytes of the reduction.
    pub fn reduced(&self, op: Op, len: usize) -> Vec<u8> {
        let size = self.data_type.size();
        let element =
            |at: usize| reduce(self.data_type, op, self.periods.iter().map(|it| &it[at * size..][..size]).collect());
        repeated(&(0..PERIOD).flat_map(element).collect::<Vec<_>>(), len)
    }
}

fn repeated(period: &[u8], len: usize) -> Vec<u8> {
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn is_float(data_type: DataType) -> bool {
    matches!(data_type, DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64)
}

/// Any bits, which for floats includes NaNs and subnormals. But most floats are so close that their order matters.
fn element(rng: &mut Rng, data_type: DataType) -> Vec<u8> {
    let size = data_type.size();
    match rng.u8(..32) {
        0 if is_float(data_type) => encode(data_type, [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY][rng.usize(..4)]),
        1 => vec![0xff; size],
        2 => rng.u64(..8).to_le_bytes()[..size].to_vec(),
        5.. if is_float(data_type) => encode(data_type, rng.f64() * 8.0 - 4.0),
        _ => rng.u64(..).to_le_bytes()[..size].to_vec(),
    }
}

fn encode(data_type: DataType, value: f64) -> Vec<u8> {
    match data_type {
        DataType::F16 => if value.is_nan() { f16::NAN } else { f16::from_f32(value as f32) }.to_le_bytes().to_vec(),
        DataType::Bf16 => if value.is_nan() { bf16::NAN } else { bf16::from_f32(value as f32) }.to_le_bytes().to_vec(),
        DataType::F32 => if value.is_nan() { f32::NAN } else { value as f32 }.to_le_bytes().to_vec(),
        _ => if value.is_nan() { f64::NAN } else { value }.to_le_bytes().to_vec(),
    }
}

fn reduce(data_type: DataType, op: Op, elements: Vec<&[u8]>) -> Vec<u8> {
    let (size, ranks) = (data_type.size(), elements.len());
    if ranks == 1 {
        return elements[0].to_vec();
    }
    let bits = elements.iter().map(|bytes| bytes.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(*byte)));
    if !is_float(data_type) {
        let is_signed = matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
        let values =
            bits.map(|it| i128::from(it) - if is_signed { i128::from(it >> (8 * size - 1)) << (8 * size) } else { 0 });
        let result = match op {
            Op::Sum => values.sum(),
            Op::Product => values.fold(1, i128::wrapping_mul),
            Op::Min => values.min().unwrap(),
            Op::Max => values.max().unwrap(),
            _ => values.sum::<i128>() / ranks as i128,
        };
        return result.to_le_bytes()[..size].to_vec();
    }
    let mut values = bits.map(|it| match data_type {
        DataType::F16 => f16::from_bits(it as u16).to_f64(),
        DataType::Bf16 => bf16::from_bits(it as u16).to_f64(),
        DataType::F32 => f32::from_bits(it as u32).into(),
        _ => f64::from_bits(it),
    });
    // One operation on `f64` and a rounding give what that operation gives on `f32`.
    let round = |value: f64| if data_type == DataType::F64 { value } else { f64::from(value as f32) };
    let mut result = values.next().unwrap();
    for value in values {
        result = match op {
            _ if result.is_nan() || value.is_nan() => f64::NAN,
            Op::Sum | Op::Average => round(result + value),
            Op::Product => round(result * value),
            Op::Min if value < result => value,
            Op::Max if value > result => value,
            _ => result,
        };
    }
    encode(data_type, if op == Op::Average { round(result / ranks as f64) } else { result })
}
