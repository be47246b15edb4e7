//! Regions, and the gets and puts that peers make on them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use gdr_transport::{Access, RawBuffer, Region, Request};

use crate::arguments::{buffer, output, required};
use crate::boundary::{Result, call, call_or};
use crate::context::{Home, gdrt_context};
use crate::endpoint::gdrt_endpoint;
use crate::options::{Terms, gdrt_options};
use crate::request::{GDRT_REQUEST_NULL, check_start, gdrt_request};
use crate::status::gdrt_status;
use crate::table;
use crate::transfer::{call_reporting, gdrt_transfer};

/// Memory that any peer with its key can get from, or put into too, with no call of its owner's.
pub struct gdrt_region {
    home: Arc<Home>,
    _region: Region<RawBuffer>,
}

/// What a peer needs to use a region. Hand it over by any means. It cannot be guessed, so don't log it. Its size is fixed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gdrt_key {
    /// Opaque.
    pub bytes: [u8; 32],
}

/// Lets peers get from a buffer, and if it is `writable`, put into it. It sets `key`, which they need for that.
///
/// The buffer must stay allocated until `gdrt_region_destroy`. Gets and puts do not wait for your kernels, so tell a peer of
/// new contents only once they are there. It loads the library's kernels, for which the driver may wait for running ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_expose(
    context: Option<&gdrt_context>,
    buf: *mut c_void,
    len: usize,
    writable: bool,
    key: Option<&mut MaybeUninit<gdrt_key>>,
    out: Option<&mut MaybeUninit<*mut gdrt_region>>,
) -> gdrt_status {
    call(|| {
        let (out, key) = (output(out, "out", ptr::null_mut())?, output(key, "key", gdrt_key { bytes: [0; 32] })?);
        let home = &required(context, "context")?.home;
        let access = if writable { Access::ReadWrite } else { Access::Read };
        // SAFETY: the C contract.
        let region = home.context.expose(unsafe { buffer(buf, len) }?, access)?;
        key.bytes.copy_from_slice(region.key());
        *out = home.adopt(gdrt_region { home: Arc::clone(home), _region: region });
        Ok(())
    })
}

/// Refuses new gets and puts, and waits for those whose bytes are moving. From its return on, no peer reads or writes
/// the buffer. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_region_destroy(region: *mut gdrt_region) {
    call_or((), || {
        // SAFETY: the C contract.
        if let Some(home) = unsafe { region.as_ref() }.map(|it| Arc::clone(&it.home)) {
            home.disown(region);
        }
        Ok(())
    });
}

/// Fills a buffer from the peer's region that has `key`, from `offset` bytes into that on.
///
/// Of the options, `send_layout` picks the region's bytes, counted from `offset`, and `recv_layout` the buffer's. Both
/// sides must have as many. A wrong, stale or read-only key, and bytes outside the region, give
/// `GDRT_ERROR_INVALID_ARGUMENT` before any byte moves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_get(
    endpoint: Option<&gdrt_endpoint>,
    key: Option<&gdrt_key>,
    offset: usize,
    buf: *mut c_void,
    len: usize,
    options: *const gdrt_options,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe { Call { endpoint, key, offset, buf, len, options, is_put: false }.wait(transfer) }
}

/// Writes a buffer into the peer's region that has `key`. On return the bytes are in place.
///
/// It is like `gdrt_get`, but `send_layout` picks the buffer's bytes, and `recv_layout` the region's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_put(
    endpoint: Option<&gdrt_endpoint>,
    key: Option<&gdrt_key>,
    offset: usize,
    buf: *const c_void,
    len: usize,
    options: *const gdrt_options,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe { Call { endpoint, key, offset, buf, len, options, is_put: true }.wait(transfer) }
}

/// Starts a `gdrt_get`. The buffer must stay allocated and unused until the request has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_iget(
    endpoint: Option<&gdrt_endpoint>,
    key: Option<&gdrt_key>,
    offset: usize,
    buf: *mut c_void,
    len: usize,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<gdrt_request>>,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe { Call { endpoint, key, offset, buf, len, options, is_put: false }.start(out) }
}

/// Starts a `gdrt_put`. The buffer must stay unchanged until the request has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_iput(
    endpoint: Option<&gdrt_endpoint>,
    key: Option<&gdrt_key>,
    offset: usize,
    buf: *const c_void,
    len: usize,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<gdrt_request>>,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe { Call { endpoint, key, offset, buf, len, options, is_put: true }.start(out) }
}

/// The arguments of a get or a put. Its methods are safe if those keep the C contract.
struct Call<'a> {
    endpoint: Option<&'a gdrt_endpoint>,
    key: Option<&'a gdrt_key>,
    offset: usize,
    buf: *const c_void,
    len: usize,
    options: *const gdrt_options,
    is_put: bool,
}

impl<'a> Call<'a> {
    unsafe fn wait(self, transfer: *mut gdrt_transfer) -> gdrt_status {
        // SAFETY: passed on to the caller.
        unsafe {
            call_reporting(transfer, |transfer| {
                let (endpoint, request) = self.post()?;
                transfer.report_on(endpoint, request.wait().0)
            })
        }
    }

    unsafe fn start(self, out: Option<&mut MaybeUninit<gdrt_request>>) -> gdrt_status {
        call(|| {
            let out = output(out, "out", GDRT_REQUEST_NULL)?;
            // SAFETY: passed on to the caller.
            let (endpoint, request) = unsafe { self.post() }?;
            check_start(&request)?;
            *out = table::add_request(&endpoint.home, endpoint.id(), request);
            Ok(())
        })
    }

    unsafe fn post(&self) -> Result<(&'a gdrt_endpoint, Request<RawBuffer>)> {
        let endpoint = required(self.endpoint, "endpoint")?;
        let remote = endpoint.peer()?.attach(&required(self.key, "key")?.bytes)?;
        // SAFETY: passed on to the caller.
        let (terms, buffer) = unsafe { (Terms::read(self.options)?, buffer(self.buf, self.len)?) };
        let options = terms.accessing(remote.at(self.offset), self.is_put);
        Ok((endpoint, if self.is_put { options.put_owned(buffer) } else { options.get_owned(buffer) }))
    }
}
