//! The scope within which queue pairs may use memory regions.

use std::sync::Arc;

use gdr_rdma_core_sys as sys;

use super::device::Device;
use super::error::Result;
use super::handle::Handle;

pub(crate) struct ProtectionDomain {
    pub(super) handle: Handle<sys::ibv_pd>,
    device: Arc<Device>,
}

impl ProtectionDomain {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let library = device.library;
        // SAFETY: the context is open and the domain is new.
        let handle = unsafe { Handle::new((library.ibv_alloc_pd)(device.context.as_ptr()), library.ibv_dealloc_pd) }
            .map_err(|errno| device.error("allocate a protection domain", errno))?;
        Ok(Arc::new(Self { handle, device: Arc::clone(device) }))
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.device
    }
}
