//! The domain, and its memory regions.

use std::ffi::c_int;
use std::ptr;

use crate::abi::*;
use crate::boundary::{Errno, required};
use crate::object::{Class, base_ops, create};
use crate::unsupported::unsupported;
use crate::{addresses, endpoint, queue};

struct Domain;

/// Holds nothing, since gdr-transport registers what it has to by itself. Open MPI makes one for every device buffer
/// that it sends or receives, even if the provider does not ask for that.
struct Region {
    key: u64,
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: addresses::open,
    cq_open: queue::open,
    endpoint: endpoint::open,
    scalable_ep: unsupported,
    cntr_open: unsupported,
    poll_open: unsupported,
    stx_ctx: unsupported,
    srx_ctx: unsupported,
    query_atomic: unsupported,
    query_collective: unsupported,
};

static REGION_OPS: fi_ops_mr =
    fi_ops_mr { size: size_of::<fi_ops_mr>(), reg: register, regv: register, regattr: register_by_attributes };

// SAFETY: the head is libfabric's, and the table is this kind's own.
unsafe impl Class for Domain {
    type Head = fid_domain;
    const NUMBER: usize = FI_CLASS_DOMAIN;
    const NAME: &str = "domain";

    fn ops() -> &'static fi_ops {
        static BASE: fi_ops = base_ops::<Domain>();
        &BASE
    }

    fn head(&self, fid: fid) -> fid_domain {
        fid_domain { fid, ops: &OPS, mr: &REGION_OPS }
    }
}

// SAFETY: the head is libfabric's, and the table is this kind's own.
unsafe impl Class for Region {
    type Head = fid_mr;
    const NUMBER: usize = FI_CLASS_MR;
    const NAME: &str = "memory region";

    fn ops() -> &'static fi_ops {
        static BASE: fi_ops = base_ops::<Region>();
        &BASE
    }

    fn head(&self, fid: fid) -> fid_mr {
        fid_mr { fid, mem_desc: ptr::null(), key: self.key }
    }
}

pub extern "C" fn open(_fabric: Fid, _info: Ignored, out: Out<Fid>, context: UserContext) -> c_int {
    create(out, context, || Ok(Domain))
}

extern "C" fn register(
    _domain: Fid,
    _memory: Ignored,
    _len: usize,
    _access: u64,
    _offset: u64,
    key: u64,
    _flags: u64,
    out: Out<Fid>,
    context: UserContext,
) -> c_int {
    create(out, context, || Ok(Region { key }))
}

extern "C" fn register_by_attributes(
    _domain: Fid,
    attributes: Option<&fi_mr_attr>,
    _flags: u64,
    out: Out<Fid>,
) -> c_int {
    create(out, attributes.map_or(0, |it| it.context), || {
        let attributes = required(attributes, "attr")?;
        match attributes.iface {
            FI_HMEM_SYSTEM | FI_HMEM_CUDA => Ok(Region { key: attributes.requested_key }),
            _ => Err(Errno::because(FI_ENOSYS, "memory must be FI_HMEM_SYSTEM or FI_HMEM_CUDA")),
        }
    })
}
