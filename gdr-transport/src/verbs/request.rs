//! The parts of a work request.

use std::ffi::{c_int, c_uint};

use gdr_rdma_core_sys as sys;
use rustix::io::Errno;

use super::device::Device;
use super::error::{Error, ErrorKind, Result, status};

/// The most segments that one send or write gathers: a header and a payload.
pub(super) const MAX_GATHER: usize = 2;

/// Local memory that a request reads or writes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) key: u32,
}

impl Segment {
    /// Memory that is not registered, and so can only be sent inline.
    #[inline]
    pub(crate) fn unregistered(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, len: bytes.len().try_into().unwrap_or(u32::MAX), key: 0 }
    }
}

/// Where in a peer's memory region an RDMA read or write starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RemoteSegment {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SendOptions {
    /// Report success too. That completion also frees the queue entries of earlier unsignalled requests.
    pub(crate) signalled: bool,
    /// The CPU copies the bytes during the call, so they must be host memory and need no registration.
    pub(crate) inline: bool,
    /// Start only once earlier RDMA reads on this queue pair have finished.
    pub(crate) fence: bool,
    /// Delivered in the receiver's completion. With it, an RDMA write consumes a receive.
    pub(crate) immediate: Option<u32>,
}

impl SendOptions {
    #[inline]
    pub(super) fn flags(&self) -> c_uint {
        let flag = |wanted, flag| if wanted { flag } else { 0 };
        flag(self.signalled, sys::IBV_SEND_SIGNALED)
            | flag(self.inline, sys::IBV_SEND_INLINE)
            | flag(self.fence, sys::IBV_SEND_FENCE)
    }
}

/// Segments in the form that the library takes.
#[derive(Default)]
pub(super) struct SegmentList {
    pub(super) entries: [sys::ibv_sge; MAX_GATHER],
    pub(super) len: c_int,
}

impl SegmentList {
    /// Leaves out empty segments, because some NICs read a length of zero as 2 GiB.
    #[inline]
    pub(super) fn new<const N: usize>(segments: [Segment; N]) -> Self {
        const { assert!(N <= MAX_GATHER) };
        let mut list = Self::default();
        for segment in segments.into_iter().filter(|segment| segment.len > 0) {
            list.entries[list.len as usize] =
                sys::ibv_sge { addr: segment.address, length: segment.len, lkey: segment.key };
            list.len += 1;
        }
        list
    }

    #[inline]
    pub(super) fn byte_len(&self) -> u64 {
        self.entries.iter().map(|entry| u64::from(entry.length)).sum()
    }

    /// A request that points into this list.
    #[inline]
    pub(super) fn receive_request(&mut self, id: u64) -> sys::ibv_recv_wr {
        sys::ibv_recv_wr { wr_id: id, sg_list: self.entries.as_mut_ptr(), num_sge: self.len, ..Default::default() }
    }
}

/// Reads the result of a posting verb, for which `ENOMEM` means a full queue.
#[inline]
pub(super) fn posted(device: &Device, code: c_int) -> Result<()> {
    status(code).map_err(|errno| match errno {
        Errno::NOMEM => Error {
            errno: Some(errno),
            ..Error::new(ErrorKind::QueueFull, format!("a work queue of {} is full", device.name()))
        },
        _ => device.error("post a request", errno),
    })
}
