//! Listeners.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use gdr_transport::Listener;

use crate::arguments::{output, required, text, timeout};
use crate::boundary::{call, call_or, one_line};
use crate::context::{Home, gdrt_context};
use crate::endpoint::gdrt_endpoint;
use crate::options::GDRT_FOREVER;
use crate::status::gdrt_status;

/// A port at which a context accepts peers that prove its secret.
pub struct gdrt_listener {
    home: Arc<Home>,
    listener: Listener,
    address: CString,
}

/// Listens at "host:port". Port 0 picks a free one; see `gdrt_listener_address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_listen(
    context: Option<&gdrt_context>,
    host_port: *const c_char,
    out: Option<&mut MaybeUninit<*mut gdrt_listener>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null_mut())?;
        let home = &required(context, "context")?.home;
        // SAFETY: the C contract.
        let listener = home.context.listen(unsafe { text(host_port, "host_port") }?)?;
        let address = one_line(&listener.local_addr().to_string());
        *out = home.adopt(gdrt_listener { home: Arc::clone(home), listener, address });
        Ok(())
    })
}

/// The "host:port" that it listens at, or NULL if `listener` is. The text lives as long as the listener.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_listener_address(listener: Option<&gdrt_listener>) -> *const c_char {
    call_or(ptr::null(), || Ok(required(listener, "listener")?.address.as_ptr()))
}

/// Waits for the next peer. Handshakes run in the background, so the peer's `gdrt_connect` does not wait for this.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_accept(
    listener: Option<&gdrt_listener>,
    out: Option<&mut MaybeUninit<*mut gdrt_endpoint>>,
) -> gdrt_status {
    gdrt_accept_timeout(listener, GDRT_FOREVER, out)
}

/// Like `gdrt_accept`, but gives up with `GDRT_ERROR_TIMEOUT` after `timeout_ns`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_accept_timeout(
    listener: Option<&gdrt_listener>,
    timeout_ns: u64,
    out: Option<&mut MaybeUninit<*mut gdrt_endpoint>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null_mut())?;
        let gdrt_listener { home, listener, .. } = required(listener, "listener")?;
        let accepted = timeout(timeout_ns).map_or_else(|| listener.accept(), |limit| listener.accept_timeout(limit));
        *out = home.handle_for(accepted?);
        Ok(())
    })
}

/// Stops listening, and closes the peers that were never accepted. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_listener_destroy(listener: *mut gdrt_listener) {
    call_or((), || {
        // SAFETY: the C contract.
        if let Some(home) = unsafe { listener.as_ref() }.map(|it| Arc::clone(&it.home)) {
            home.disown(listener);
        }
        Ok(())
    });
}
