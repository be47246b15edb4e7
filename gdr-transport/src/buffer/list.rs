//! Several buffers as one.

use std::ops::{Deref, DerefMut};

use super::sealed::{Ownership, Source, Target};
use crate::cuda::{RawStream, Tracking};
use crate::memory::{BufferRef, Members};

/// Separate buffers whose bytes, one after another, make up one message. It matches any other buffer or layout.
///
/// All must be in host memory, or all on one GPU. The list holds the buffers themselves, or references to them.
///
/// ```
/// # fn main() -> gdr_transport::Result<()> {
/// # let context = gdr_transport::Context::new()?;
/// # let peer = context.connect_to(&context.address()?)?;
/// use gdr_transport::BufferList;
///
/// peer.send(&BufferList::new(["head", "er and body"]))?;
///
/// let (mut header, mut body) = (vec![0u8; 6], vec![0u8; 9]);
/// peer.recv(&mut BufferList::new([&mut header, &mut body]))?;
/// assert_eq!(header, b"header");
/// # Ok(())
/// # }
/// ```
///
/// A list takes no [`Layout`](crate::Layout).
#[derive(Debug, Clone)]
pub struct BufferList<B>(Vec<B>);

impl<B> BufferList<B> {
    /// The buffers, in the order of the message.
    pub fn new(buffers: impl IntoIterator<Item = B>) -> Self {
        Self(buffers.into_iter().collect())
    }

    /// Gives the buffers back.
    pub fn into_vec(self) -> Vec<B> {
        self.0
    }
}

impl<B> Deref for BufferList<B> {
    type Target = [B];

    fn deref(&self) -> &[B] {
        &self.0
    }
}

impl<B> DerefMut for BufferList<B> {
    fn deref_mut(&mut self) -> &mut [B] {
        &mut self.0
    }
}

impl<B: Ownership> Ownership for BufferList<B> {
    const CAN_BE_KEPT: bool = B::CAN_BE_KEPT;
    const MAY_SHARE_BYTES: bool = B::MAY_SHARE_BYTES;

    fn freeing_streams(&self) -> Vec<RawStream> {
        self.iter().flat_map(B::freeing_streams).collect()
    }
}

impl<B: Source> Source for BufferList<B> {
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        let mut members = Members::default();
        self.iter().for_each(|buffer| buffer.describe(|it| members.add(it)));
        with(members.as_buffer())
    }

    fn tracking(&mut self) -> Option<Tracking> {
        self.iter_mut().filter_map(B::tracking).reduce(Tracking::join)
    }
}

impl<B: Target> Target for BufferList<B> {
    fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
        let mut members = Members::default();
        self.iter_mut().for_each(|buffer| buffer.describe_mut(|it| members.add(it)));
        with(members.as_buffer())
    }

    fn tracking(&mut self) -> Option<Tracking> {
        self.iter_mut().filter_map(B::tracking).reduce(Tracking::join)
    }
}
