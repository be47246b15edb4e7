//! C types of the driver API. Only a foreign caller can make the pointer wrappers, and it vouches for them.

use std::ffi::{CStr, c_char};

use crate::error::{Error, Result, ensure};

/// A context, stream, event, module, function, graph, user object or VMM handle. Never reused.
pub type Handle = u64;

pub const MEMORY_HOST: u32 = 1;
pub const MEMORY_DEVICE: u32 = 2;
pub const MEMORY_UNIFIED: u32 = 4;

/// Where the caller wants a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(self, value: T) -> Result {
        ensure(!self.0.is_null(), Error::INVALID_VALUE)?;
        self.set_if_wanted(value);
        Ok(())
    }

    pub fn set_if_wanted(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller of the driver passed room for a `T`.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}

impl Out<()> {
    /// Sets a `void *` output, whose type follows from another argument.
    pub fn set_as<T>(&self, value: T) -> Result {
        Out(self.0.cast()).set(value)
    }
}

impl Out<c_char> {
    /// Stores as much of `text` as fits, with a NUL.
    pub fn set_text(self, text: &str, capacity: i32) -> Result {
        ensure(!self.0.is_null() && capacity > 0, Error::INVALID_VALUE)?;
        for (index, byte) in text.bytes().take(capacity as usize - 1).chain([0]).enumerate() {
            Out(self.0.wrapping_add(index)).set(byte as c_char)?;
        }
        Ok(())
    }
}

/// The caller's value or array.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> From<&Out<T>> for In<T> {
    /// For an argument that is both read and written.
    fn from(out: &Out<T>) -> Self {
        Self(out.0)
    }
}

impl<T> In<T> {
    pub fn get(&self) -> Result<&T> {
        Ok(&self.slice(1)?[0])
    }

    pub fn slice(&self, len: usize) -> Result<&[T]> {
        ensure(!self.0.is_null(), Error::INVALID_VALUE)?;
        // SAFETY: the caller of the driver passed as many elements as the API asks for.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }
}

impl In<c_char> {
    pub fn text(&self) -> Result<&str> {
        ensure(!self.0.is_null(), Error::INVALID_VALUE)?;
        // SAFETY: the caller of the driver passed a C string.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| Error::INVALID_VALUE)
    }
}

/// `CUipcMemHandle`.
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// `CUmemLocation`.
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub ordinal: i32,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    _windows_only: usize,
    _compression: u8,
    pub rdma_capable: u8,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct AccessDescription {
    pub location: Location,
    pub flags: u32,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub source: Side2d,
    pub target: Side2d,
    pub width: usize,
    pub height: usize,
}

#[repr(C)]
pub struct Side2d {
    pub x: usize,
    pub y: usize,
    pub memory_type: u32,
    pub host: u64,
    pub device: u64,
    pub array: u64,
    pub pitch: usize,
}
