//! The numbers that a reduction works on, and what it does with them.

use half::{bf16, f16};
use strum::{FromRepr, IntoStaticStr};

use crate::buffer::{Buffer, RawBuffer};

/// How a reduction combines the ranks' elements, which it takes in order of rank.
///
/// Integer sums and products wrap around. A NaN on any rank gives NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The sum divided by the number of ranks. For integers it cannot overflow, and is rounded towards zero.
    Average,
}

/// The type of a buffer's elements. The two 16-bit floats are combined as `f32`, and rounded once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its Rust type")]
pub enum DataType {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

impl DataType {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// A buffer that can be reduced: a number, or a slice, array, `Vec` or cudarc buffer of numbers, among which are the `f16`
/// and `bf16` of the `half` crate. A [`Buffer`] or a [`RawBuffer`] needs [`Collective::data_type`](crate::Collective::data_type).
/// This trait is sealed.
pub trait Numbers: sealed::Typed {}

impl<B: sealed::Typed + ?Sized> Numbers for B {}

pub(crate) mod sealed {
    pub trait Typed {
        #[doc(hidden)]
        const TYPE: Option<super::DataType>;
    }
}

macro_rules! typed {
    ($([$($generics:tt)*] $buffer:ty => $data_type:expr),* $(,)?) => {$(
        impl<$($generics)*> sealed::Typed for $buffer {
            const TYPE: Option<DataType> = $data_type;
        }
    )*};
}

macro_rules! numbers {
    ($($number:ty => $variant:ident),*) => { typed!($([] $number => Some(DataType::$variant)),*); };
}

numbers!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
numbers!(isize => I64, usize => U64, f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);

typed! {
    [] Buffer => None,
    [] RawBuffer => None,
    [T: Numbers] [T] => T::TYPE,
    [T: Numbers, const N: usize] [T; N] => T::TYPE,
    [T: Numbers] Vec<T> => T::TYPE,
    [B: Numbers + ?Sized] Box<B> => B::TYPE,
    [B: Numbers + ?Sized] std::sync::Arc<B> => B::TYPE,
    [B: Numbers + ?Sized] &B => B::TYPE,
    [B: Numbers + ?Sized] &mut B => B::TYPE,
}

#[cfg(feature = "cudarc-0-19")]
typed! {
    [T: Numbers] cudarc::driver::CudaSlice<T> => T::TYPE,
    [T: Numbers] cudarc::driver::CudaView<'_, T> => T::TYPE,
    [T: Numbers] cudarc::driver::CudaViewMut<'_, T> => T::TYPE,
    [T: Numbers] crate::buffer::SharedSlice<T> => T::TYPE,
}
