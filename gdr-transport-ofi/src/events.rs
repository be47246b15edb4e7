//! The event queue. Programs open one as a matter of course, but no event ever comes: all control calls block.

use std::ffi::c_int;
use std::thread;
use std::time::Duration;

use crate::abi::*;
use crate::boundary::{Errno, check_flags, required};
use crate::object::{Class, base_ops, create};
use crate::queue::describe_error;
use crate::unsupported::unsupported;

pub struct EventQueue;

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read,
    readerr: read_error,
    write: unsupported,
    sread: wait,
    strerror: describe_error,
};

// SAFETY: the head is libfabric's, and the table is this kind's own.
unsafe impl Class for EventQueue {
    type Head = fid_eq;
    const NUMBER: usize = FI_CLASS_EQ;
    const NAME: &str = "event queue";

    fn ops() -> &'static fi_ops {
        static BASE: fi_ops = base_ops::<EventQueue>();
        &BASE
    }

    fn head(&self, fid: fid) -> fid_eq {
        fid_eq { fid, ops: &OPS }
    }
}

pub extern "C" fn open(_fabric: Fid, attributes: Option<&fi_eq_attr>, out: Out<Fid>, context: UserContext) -> c_int {
    create(out, context, || {
        let attributes = required(attributes, "attr")?;
        check_flags(attributes.flags, FI_AFFINITY)?;
        match attributes.wait_obj {
            FI_WAIT_NONE | FI_WAIT_UNSPEC => Ok(EventQueue),
            _ => Err(Errno::because(FI_ENOSYS, "an event queue's wait_obj must be FI_WAIT_NONE or FI_WAIT_UNSPEC")),
        }
    })
}

extern "C" fn read(_queue: Fid, _event: Ignored, _entry: Ignored, _len: usize, _flags: u64) -> isize {
    -FI_EAGAIN as isize
}

extern "C" fn read_error(_queue: Fid, _entry: Ignored, _flags: u64) -> isize {
    -FI_EAGAIN as isize
}

extern "C" fn wait(_queue: Fid, _event: Ignored, _entry: Ignored, _len: usize, timeout: c_int, _flags: u64) -> isize {
    thread::sleep(u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis));
    -FI_EAGAIN as isize
}
