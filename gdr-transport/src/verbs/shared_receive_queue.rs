//! One pool of receive buffers for many queue pairs.

use std::sync::Arc;

use gdr_rdma_core_sys as sys;

use super::error::Result;
use super::handle::Handle;
use super::protection_domain::ProtectionDomain;
use super::request::{Segment, SegmentList, posted};

pub(crate) struct SharedReceiveQueue {
    pub(super) handle: Handle<sys::ibv_srq>,
    domain: Arc<ProtectionDomain>,
}

impl SharedReceiveQueue {
    /// A queue with room for at least `depth` receives.
    pub(crate) fn new(domain: &Arc<ProtectionDomain>, depth: u32) -> Result<Arc<Self>> {
        let (device, library) = (domain.device(), domain.device().library);
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let mut init = sys::ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is live and the queue is new.
        let handle = unsafe {
            Handle::new((library.ibv_create_srq)(domain.handle.as_ptr(), &mut init), library.ibv_destroy_srq)
        }
        .map_err(|errno| device.error(&format!("create a shared receive queue of {depth} entries"), errno))?;
        Ok(Arc::new(Self { handle, domain: Arc::clone(domain) }))
    }

    /// # Safety
    /// `into` stays registered, and untouched by anyone else, until the request completes or the queue is destroyed.
    #[inline]
    pub(crate) unsafe fn post_receive(&self, id: u64, into: Segment) -> Result<()> {
        let mut list = SegmentList::new([into]);
        // SAFETY: the queue is live and the list outlives the call; the memory is the caller's promise.
        let code = unsafe { sys::ibv_post_srq_recv(self.handle.as_ptr(), &mut list.receive_request(id)) };
        posted(self.domain.device(), code)
    }
}
