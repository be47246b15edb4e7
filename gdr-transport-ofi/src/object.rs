//! The objects that the application holds: libfabric's part first, then ours.

use std::ffi::c_int;
use std::ptr;

use crate::abi::*;
use crate::boundary::{Errno, Result, required, status};
use crate::unsupported::unsupported;

/// Our part of one kind of object.
///
/// # Safety
/// `Head` must start with a [`fid`], and [`ops`](Self::ops) must give a static that no other kind gives.
pub unsafe trait Class: Send + Sync + Sized {
    type Head;
    const NUMBER: usize;
    const NAME: &str;

    /// A static made by [`base_ops`]. Its address tells this kind from all others, those of other providers too.
    fn ops() -> &'static fi_ops;

    fn head(&self, fid: fid) -> Self::Head;

    /// Whether an open endpoint still depends on it.
    fn is_busy(&self) -> bool {
        false
    }

    /// # Safety
    /// `_other` must be null or open.
    unsafe fn bind(&self, _other: Fid, _flags: u64) -> Result {
        Err(Errno(FI_ENOSYS))
    }

    fn control(&self, _command: c_int) -> Result {
        Err(Errno(FI_ENOSYS))
    }
}

#[repr(C)]
struct Object<T: Class> {
    head: T::Head,
    body: T,
}

pub const fn base_ops<T: Class>() -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close: close::<T>,
        bind: bind::<T>,
        control: control::<T>,
        ops_open: unsupported,
    }
}

/// Hands the application a new object, which lives until it calls `fi_close`.
pub fn create<T: Class>(out: Out<Fid>, context: UserContext, make: impl FnOnce() -> Result<T>) -> c_int {
    status(|| {
        let (out, body) = (required(out, "the place for the new object")?, make()?);
        let head = body.head(fid { fclass: T::NUMBER, context, ops: T::ops() });
        out.write(Box::into_raw(Box::new(Object { head, body })).cast());
        Ok(())
    })
}

/// Our part of `object`, if it is of this kind.
///
/// # Safety
/// `object` must be null, or stay open for `'a`.
#[inline]
pub unsafe fn downcast<'a, T: Class>(object: Fid) -> Option<&'a T> {
    // SAFETY: passed on to the caller. Only `create` puts this table in an object.
    unsafe { ptr::eq(object.as_ref()?.ops, T::ops()).then(|| &(*object.cast::<Object<T>>()).body) }
}

/// # Safety
/// As for [`downcast`].
#[inline]
pub unsafe fn body<'a, T: Class>(object: Fid) -> Result<&'a T> {
    // SAFETY: passed on to the caller.
    unsafe { downcast(object) }.ok_or_else(|| Errno::invalid(format_args!("that is no {} of this provider", T::NAME)))
}

unsafe extern "C" fn close<T: Class>(object: Fid) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        if unsafe { body::<T>(object) }?.is_busy() {
            return Err(Errno::because(FI_EBUSY, format_args!("close the endpoints of this {} first", T::NAME)));
        }
        // SAFETY: it came from `create`, and the caller has given it up.
        drop(unsafe { Box::from_raw(object.cast::<Object<T>>()) });
        Ok(())
    })
}

unsafe extern "C" fn bind<T: Class>(object: Fid, other: Fid, flags: u64) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe { body::<T>(object)?.bind(other, flags) })
}

unsafe extern "C" fn control<T: Class>(object: Fid, command: c_int, _argument: Ignored) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe { body::<T>(object) }?.control(command))
}
