//! Looking at a message before receiving it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use gdr_transport::{Envelope, Message, RawBuffer, Request};

use crate::arguments::{buffer, output, required};
use crate::boundary::{Result, call};
use crate::endpoint::gdrt_endpoint;
use crate::growable::Output;
use crate::options::{Terms, gdrt_options, receiving};
use crate::request::{GDRT_REQUEST_NULL, check_start, gdrt_request};
use crate::status::gdrt_status;
use crate::table::{self, Origin};
use crate::transfer::{call_reporting, gdrt_transfer};

/// A message that `gdrt_claim` took out of matching. Like a request, it is a checked value.
pub type gdrt_message = u64;

/// No message.
pub const GDRT_MESSAGE_NULL: gdrt_message = 0;

/// Waits until a matching message has arrived and reports its peer, length, tag and word, leaving it for a receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_probe(
    endpoint: Option<&gdrt_endpoint>,
    tag: u64,
    options: *const gdrt_options,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe {
        call_reporting(transfer, |transfer| {
            let (endpoint, terms) = (required(endpoint, "endpoint")?, Terms::read(options)?);
            transfer.report_on(endpoint, receiving!(endpoint, tag, terms, probe()))
        })
    }
}

/// Like `gdrt_probe`, but clears `found` rather than wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_try_probe(
    endpoint: Option<&gdrt_endpoint>,
    tag: u64,
    options: *const gdrt_options,
    found: Option<&mut MaybeUninit<bool>>,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    let found = output(found, "found", false);
    // SAFETY: the C contract.
    unsafe {
        call_reporting(transfer, |transfer| {
            let (found, endpoint, terms) = (found?, required(endpoint, "endpoint")?, Terms::read(options)?);
            let outcome = receiving!(endpoint, tag, terms, try_probe()).transpose();
            *found = matches!(outcome, Some(Ok(_)));
            outcome.map_or(Ok(()), |outcome| transfer.report_on(endpoint, outcome))
        })
    }
}

/// A matched probe: like `gdrt_probe`, but takes the message, so that no other receive can.
///
/// Pass it to `gdrt_message_recv`, `gdrt_message_irecv` or `gdrt_message_discard`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_claim(
    endpoint: Option<&gdrt_endpoint>,
    tag: u64,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<gdrt_message>>,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    let out = output(out, "out", GDRT_MESSAGE_NULL);
    // SAFETY: the C contract.
    unsafe {
        call_reporting(transfer, |transfer| {
            let (out, endpoint, terms) = (out?, required(endpoint, "endpoint")?, Terms::read(options)?);
            let claimed = receiving!(endpoint, tag, terms, claim());
            transfer.report_on(endpoint, claimed.map(|message| keep(endpoint, message, out)))
        })
    }
}

/// Like `gdrt_claim`, but gives `GDRT_MESSAGE_NULL` rather than wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_try_claim(
    endpoint: Option<&gdrt_endpoint>,
    tag: u64,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<gdrt_message>>,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    let out = output(out, "out", GDRT_MESSAGE_NULL);
    // SAFETY: the C contract.
    unsafe {
        call_reporting(transfer, |transfer| {
            let (out, endpoint, terms) = (out?, required(endpoint, "endpoint")?, Terms::read(options)?);
            let Some(claimed) = receiving!(endpoint, tag, terms, try_claim()).transpose() else { return Ok(()) };
            transfer.report_on(endpoint, claimed.map(|message| keep(endpoint, message, out)))
        })
    }
}

/// Receives a claimed message, and sets the caller's variable to `GDRT_MESSAGE_NULL`.
///
/// It has already matched, so of the options only the stream and the layout apply. If the variable is cleared, the message is gone
/// even after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_message_recv(
    message: Option<&mut gdrt_message>,
    buf: *mut c_void,
    capacity: usize,
    options: *const gdrt_options,
    transfer: *mut gdrt_transfer,
) -> gdrt_status {
    let body = |transfer: &mut Output<'_, _>| {
        // SAFETY: the C contract.
        let (terms, buffer) = unsafe { (Terms::read(options)?, buffer(buf, capacity)?) };
        let (origin, message) = take(message)?;
        transfer.report(0, start(message, buffer, &terms).wait().0, |peer| origin.handle(peer))
    };
    // SAFETY: the C contract.
    unsafe { call_reporting(transfer, body) }
}

/// Starts what `gdrt_message_recv` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_message_irecv(
    message: Option<&mut gdrt_message>,
    buf: *mut c_void,
    capacity: usize,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<gdrt_request>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", GDRT_REQUEST_NULL)?;
        // SAFETY: the C contract.
        let (terms, buffer) = unsafe { (Terms::read(options)?, buffer(buf, capacity)?) };
        let (origin, message) = take(message)?;
        let request = start(message, buffer, &terms);
        check_start(&request)?;
        *out = table::add_request(&origin.home, origin.peer, request);
        Ok(())
    })
}

/// Drops a claimed message unread, and sets the caller's variable to `GDRT_MESSAGE_NULL`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_message_discard(message: Option<&mut gdrt_message>) -> gdrt_status {
    call(|| take(message).map(drop))
}

fn keep(endpoint: &gdrt_endpoint, message: Message, out: &mut gdrt_message) -> Envelope {
    let envelope = message.envelope();
    *out = table::add_message(Origin::of(endpoint), message);
    envelope
}

fn start(mut message: Message, buffer: RawBuffer, terms: &Terms<'_>) -> Request<RawBuffer> {
    if let Some(layout) = terms.recv_layout {
        message = message.layout(layout);
    }
    match terms.stream {
        Some(stream) => message.recv_owned_after(buffer, stream),
        None => message.recv_owned(buffer),
    }
}

fn take(message: Option<&mut gdrt_message>) -> Result<(Origin, Message)> {
    let message = required(message, "message")?;
    table::take_message(*message).inspect(|_| *message = GDRT_MESSAGE_NULL)
}
