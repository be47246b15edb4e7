//! Sends and receives that return when they have ended.

use std::ffi::c_void;

use crate::arguments::{buffer, required};
use crate::endpoint::gdrt_endpoint;
use crate::options::{Terms, gdrt_options, receiving};
use crate::request::check_start;
use crate::status::gdrt_status;
use crate::transfer::{call_reporting, gdrt_transfer};

/// Sends `len` bytes. On return the buffer may be reused; the peer need not have the bytes yet.
///
/// Past `GDRT_EAGER_LIMIT` or `GDRT_EAGER_CREDIT` it waits for its receive, so two peers that both send that much first
/// should use `gdrt_sendrecv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_send(
    endpoint: Option<&gdrt_endpoint>,
    buf: *const c_void,
    len: usize,
    tag: u64,
    options: *const gdrt_options,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        call_reporting(transfer, |transfer| {
            let (endpoint, terms) = (required(endpoint, "endpoint")?, Terms::read(options)?);
            transfer.report_on(endpoint, terms.sending(endpoint.peer()?, tag).send(&buffer(buf, len)?))
        })
    }
}

/// Receives the earliest matching message. On return its bytes are visible to the CPU and to every stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_recv(
    endpoint: Option<&gdrt_endpoint>,
    buf: *mut c_void,
    capacity: usize,
    tag: u64,
    options: *const gdrt_options,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        call_reporting(transfer, |transfer| {
            let (endpoint, terms) = (required(endpoint, "endpoint")?, Terms::read(options)?);
            transfer.report_on(endpoint, receiving!(endpoint, tag, terms, recv(&mut buffer(buf, capacity)?)))
        })
    }
}

/// Sends to `to` and receives from `from` at once, so that a pair or a ring of peers can all call it.
///
/// The two buffers may begin at the same address, at the cost of a copy. Any other overlap is an error, unless a side
/// has a layout. Two boxes of one array that share no element need no copy.
///
/// The options apply to both halves, and `transfer` reports the receive. If the send fails, the receive is cancelled
/// and the call returns the send's status; `transfer->status` then tells whether a message had been received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_sendrecv(
    to: Option<&gdrt_endpoint>,
    send_buf: *const c_void,
    len: usize,
    send_tag: u64,
    from: Option<&gdrt_endpoint>,
    recv_buf: *mut c_void,
    capacity: usize,
    recv_tag: u64,
    options: *const gdrt_options,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    // SAFETY: the C contract. The request ends within the call, even if it is dropped by a panic.
    unsafe {
        call_reporting(transfer, |transfer| {
            let (to, from, mut terms) = (required(to, "to")?.peer()?, required(from, "from")?, Terms::read(options)?);
            let (outgoing, mut incoming) = (buffer(send_buf, len)?, buffer(recv_buf, capacity)?);
            let copy = terms.sending(to, send_tag).copy_if_in_place(&outgoing, &mut incoming, &mut terms.timeout)?;
            terms.send_layout = terms.send_layout.filter(|_| copy.is_none());
            let sending = terms.sending(to, send_tag);
            let receive = receiving!(from, recv_tag, terms, recv_owned(incoming));
            check_start(&receive)?;
            let sent = copy.map_or_else(|| sending.send(&outgoing), |copy| sending.send(&copy));
            if sent.is_err() {
                receive.cancel();
            }
            let received = transfer.report_on(from, receive.wait().0);
            sent?;
            received
        })
    }
}
