//! The key of a region.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, ErrorKind, Result};
use crate::os;
use crate::protocol::RegionSecret;

/// Only the secret counts at the owner. The rest lets a caller refuse a bad access with a better error.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Key {
    pub secret: RegionSecret,
    len: U64,
    is_writable: U64,
}

impl Key {
    pub fn new(len: usize, is_writable: bool) -> Result<Self> {
        let secret = os::random().map_err(Error::system("draw a region's key"))?;
        Ok(Self { secret, len: (len as u64).into(), is_writable: u64::from(is_writable).into() })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        // Zeros are what a buffer holds whose key has not been received yet.
        let is_plausible =
            |it: &Self| it.secret != [0; _] && it.is_writable.get() <= 1 && it.len() <= isize::MAX as usize;
        let key = Self::read_from_bytes(bytes).ok().filter(is_plausible);
        key.ok_or_else(|| {
            let text = format!(
                "these {} bytes are no region's key, which has {}; pass on all of the key, unchanged",
                bytes.len(),
                size_of::<Self>()
            );
            Error::new(ErrorKind::InvalidArgument, text)
        })
    }

    pub fn len(&self) -> usize {
        self.len.get() as usize
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable.get() == 1
    }
}
