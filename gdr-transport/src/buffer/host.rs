//! Rust's own containers. Their type shows that the CPU can reach them, so the driver is never asked.

use std::mem::needs_drop;

use bytes::{Bytes, BytesMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::sealed::{Ownership, Source, Target};
use crate::memory::BufferRef;

impl<T> Ownership for [T] {
    // An element with a destructor of its own may be bound to its thread.
    const CAN_BE_KEPT: bool = !needs_drop::<T>();
}

impl<T: IntoBytes + Immutable> Source for [T] {
    #[inline(always)]
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        with(BufferRef::host(self.as_ptr().expose_provenance(), size_of_val(self)))
    }
}

impl<T: FromBytes + IntoBytes> Target for [T] {
    #[inline(always)]
    fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
        let len = size_of_val(self);
        with(BufferRef::host(self.as_mut_ptr().expose_provenance(), len))
    }
}

macro_rules! source_as_slice {
    ($([$($generics:tt)*] $container:ty => $element:ty),*) => {$(
        impl<$($generics)*> Ownership for $container {
            const CAN_BE_KEPT: bool = <[$element]>::CAN_BE_KEPT;
        }

        impl<$($generics)*> Source for $container where $element: IntoBytes + Immutable {
            #[inline(always)]
            fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
                <[$element]>::describe(self.as_ref(), with)
            }
        }
    )*};
}

macro_rules! target_as_slice {
    ($([$($generics:tt)*] $container:ty => $element:ty),*) => {$(
        impl<$($generics)*> Target for $container {
            #[inline(always)]
            fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
                <[$element]>::describe_mut(self.as_mut(), with)
            }
        }
    )*};
}

source_as_slice! {
    [T, const N: usize] [T; N] => T,
    [T] Vec<T> => T,
    [] str => u8,
    [] String => u8,
    [] Bytes => u8,
    [] BytesMut => u8
}

target_as_slice! {
    [T: FromBytes + IntoBytes, const N: usize] [T; N] => T,
    [T: FromBytes + IntoBytes] Vec<T> => T,
    [] BytesMut => u8
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl Ownership for $scalar {
            const CAN_BE_KEPT: bool = true;
        }

        impl Source for $scalar {
            #[inline(always)]
            fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
                std::slice::from_ref(self).describe(with)
            }
        }

        impl Target for $scalar {
            #[inline(always)]
            fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
                std::slice::from_mut(self).describe_mut(with)
            }
        }
    )*};
}

scalars!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
