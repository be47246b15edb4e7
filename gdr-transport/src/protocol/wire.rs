//! How the fields of a frame are laid out: little-endian, unpadded, in order.

use std::ops::Deref;

use super::Violation;
use crate::route::{Named, Route};

pub(crate) const MAX_HEADER_LEN: usize = 64;

/// An encoded frame, without its payload.
pub(crate) struct Header {
    pub(super) bytes: [u8; MAX_HEADER_LEN],
    pub(super) len: usize,
}

impl Deref for Header {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

pub(super) trait Field: Sized {
    fn put(&self, room: &mut &mut [u8]);
    fn take(bytes: &mut &[u8]) -> Result<Self, Violation>;
}

impl<const N: usize> Field for [u8; N] {
    #[inline(always)]
    fn put(&self, room: &mut &mut [u8]) {
        room.split_off_mut(..N).expect("no frame is longer than the limit").copy_from_slice(self);
    }

    #[inline(always)]
    fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
        let (field, rest) = bytes.split_first_chunk().ok_or(Violation("a frame is cut short"))?;
        *bytes = rest;
        Ok(*field)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Field for $type {
            #[inline(always)]
            fn put(&self, room: &mut &mut [u8]) {
                self.to_le_bytes().put(room);
            }

            #[inline(always)]
            fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
                Field::take(bytes).map(Self::from_le_bytes)
            }
        }
    )*};
}

integers!(u8, u16, u32, u64);

/// A length or an offset. None exceeds `isize::MAX`, so adding two cannot overflow.
impl Field for usize {
    #[inline(always)]
    fn put(&self, room: &mut &mut [u8]) {
        (*self as u64).put(room);
    }

    #[inline(always)]
    fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
        isize::try_from(u64::take(bytes)?).map(isize::cast_unsigned).map_err(|_| Violation("a length is too large"))
    }
}

impl Field for bool {
    #[inline(always)]
    fn put(&self, room: &mut &mut [u8]) {
        u8::from(*self).put(room);
    }

    #[inline(always)]
    fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
        Ok(u8::take(bytes)? != 0)
    }
}

impl<T: Field> Field for Option<T> {
    #[inline(always)]
    fn put(&self, room: &mut &mut [u8]) {
        self.is_some().put(room);
        self.iter().for_each(|value| value.put(room));
    }

    #[inline(always)]
    fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
        bool::take(bytes)?.then(|| T::take(bytes)).transpose()
    }
}

impl<T: Named> Field for T {
    #[inline(always)]
    fn put(&self, room: &mut &mut [u8]) {
        self.number().put(room);
    }

    #[inline(always)]
    fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
        Self::from_number(u8::take(bytes)?).ok_or(Violation("a frame names an unknown choice"))
    }
}

/// Encodes a struct as its fields, in the order given.
macro_rules! wire_fields {
    ($type:ty: $($field:tt),*) => {
        impl Field for $type {
            #[inline(always)]
            fn put(&self, room: &mut &mut [u8]) {
                $(self.$field.put(room);)*
            }

            #[inline(always)]
            fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
                Ok(Self { $($field: Field::take(bytes)?),* })
            }
        }
    };
}

wire_fields!(Route: path, plan, reason);

/// Declares an enum that is encoded as its variant's number followed by its fields.
macro_rules! wire_enum {
    ($(#[$doc:meta])* $type:ident {
        $($(#[$variant_doc:meta])* $number:literal $variant:ident $({ $($field:ident: $field_type:ty),* })?,)*
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum $type {
            $($(#[$variant_doc])* $variant $({ $($field: $field_type),* })?,)*
        }

        impl Field for $type {
            #[inline(always)]
            fn put(&self, room: &mut &mut [u8]) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        u8::put(&$number, room);
                        $($($field.put(room);)*)?
                    })*
                }
            }

            #[inline(always)]
            fn take(bytes: &mut &[u8]) -> Result<Self, Violation> {
                match u8::take(bytes)? {
                    $($number => Ok(Self::$variant $({ $($field: Field::take(bytes)?),* })?),)*
                    _ => Err(Violation(concat!("unknown kind of ", stringify!($type)))),
                }
            }
        }
    };
}

pub(super) use {wire_enum, wire_fields};
