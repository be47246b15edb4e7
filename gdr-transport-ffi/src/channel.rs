//! Persistent channels, whose steps run in the order of a CUDA stream.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};

use gdr_transport::{Channel, Stream};
use smallvec::SmallVec;

use crate::arguments::{buffer, const_array, output, required};
use crate::boundary::{Result, call};
use crate::endpoint::gdrt_endpoint;
use crate::growable::Output;
use crate::options::{Terms, gdrt_options};
use crate::status::gdrt_status;
use crate::table::{self, Origin};
use crate::transfer::{call_reporting, gdrt_transfer};

/// One end of a channel: a device buffer that is matched once with one of the peer's, and then moved any number of
/// times. It is a checked value, not a pointer: one that has been destroyed gives `GDRT_ERROR_STALE`.
pub type gdrt_channel = u64;

/// No channel.
pub const GDRT_CHANNEL_NULL: gdrt_channel = 0;

/// Opens the sending end of a channel, and returns at once. It matches the peer's `gdrt_recv_channel` with the same
/// tag, and never an ordinary receive. Of the options, the time-out limits the wait for that match.
///
/// The buffer must be in device memory. It must stay allocated until the channel is destroyed, and for as long as a
/// step is queued or a graph that holds one may be launched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_send_channel(
    endpoint: Option<&gdrt_endpoint>,
    buf: *const c_void,
    len: usize,
    tag: u64,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<gdrt_channel>>,
) -> gdrt_status {
    call(|| {
        let (out, endpoint) = (output(out, "out", GDRT_CHANNEL_NULL)?, required(endpoint, "endpoint")?);
        // SAFETY: the C contract.
        let (terms, buffer) = unsafe { (Terms::read(options)?, buffer(buf, len)?) };
        *out = table::add_channel(Origin::of(endpoint), terms.sending(endpoint.peer()?, tag).send_channel(buffer));
        Ok(())
    })
}

/// Opens the receiving end of a channel, as `gdrt_send_channel` does the other. Both ends must have the same `len`,
/// which for an end with a layout is that of the layout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_recv_channel(
    endpoint: Option<&gdrt_endpoint>,
    buf: *mut c_void,
    len: usize,
    tag: u64,
    options: *const gdrt_options,
    out: Option<&mut MaybeUninit<gdrt_channel>>,
) -> gdrt_status {
    call(|| {
        let (out, endpoint) = (output(out, "out", GDRT_CHANNEL_NULL)?, required(endpoint, "endpoint")?);
        // SAFETY: the C contract.
        let (terms, buffer) = unsafe { (Terms::read(options)?, buffer(buf, len)?) };
        *out = table::add_channel(Origin::of(endpoint), terms.sending(endpoint.peer()?, tag).recv_channel(buffer));
        Ok(())
    })
}

/// Waits until the peer has opened its end, and reports how every step will travel.
///
/// It gives the error of a channel that could not be opened or matched, which must still be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_channel_matched(channel: gdrt_channel, transfer: *mut gdrt_transfer) -> gdrt_status {
    let body = |transfer: &mut Output<'_, _>| {
        let end = table::channel(channel)?;
        transfer.report(0, end.channel.matched(), |peer| end.origin.handle(peer))
    };
    // SAFETY: the C contract.
    unsafe { call_reporting(transfer, body) }
}

/// Enqueues one step on `stream`, a `cudaStream_t` or `CUstream`, which may be capturing a graph. The first call waits
/// for the match. Any call outside a capture first waits for this context's ordinary device transfers whose bytes are
/// already moving.
///
/// A send step waits only until the previous message has been taken. A receive step waits for its message.
/// Outside graphs, the steps of one end run in the order of these calls, on whichever streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_channel_start(channel: gdrt_channel, stream: *mut c_void) -> gdrt_status {
    // SAFETY: the C contract.
    call(|| Ok(table::channel(channel)?.channel.start(unsafe { Stream::from_raw(stream) })?))
}

/// As `gdrt_channel_start` for each of `count` channels, but up to eight share a launch, which is most of what a short
/// step costs. Those that are `GDRT_CHANNEL_NULL` are skipped.
///
/// The sends go first, so a receive may have the buffer of a send. Otherwise the steps run in no particular order, and a
/// send may wait until all can go. The channels must be distinct, and of one context and GPU. After `GDRT_ERROR_CUDA`
/// all are closed, and after any other error none has been started.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_channel_start_all(
    channels: *const gdrt_channel,
    count: usize,
    stream: *mut c_void,
) -> gdrt_status {
    call(|| {
        // SAFETY: the C contract.
        let (channels, stream) = unsafe { (const_array(channels, count, "channels")?, Stream::from_raw(stream)) };
        let ends = channels.iter().filter(|value| **value != GDRT_CHANNEL_NULL).map(|value| table::channel(*value));
        let ends = ends.collect::<Result<SmallVec<[_; 8]>>>()?;
        Ok(Channel::start_all(ends.iter().map(|end| &end.channel), stream)?)
    })
}

/// Sets `steps`, which may be NULL, to the number of steps that have moved their message. It does not wait.
///
/// It fails, and gives 0, once a step has been skipped because of a dead peer or a close. Such a step leaves the
/// buffer as it was and the stream goes on, so call this after synchronising and before trusting the results.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_channel_check(channel: gdrt_channel, steps: Option<&mut MaybeUninit<u64>>) -> gdrt_status {
    let steps = steps.map(|steps| steps.write(0));
    call(|| {
        let moved = table::channel(channel)?.channel.check()?;
        steps.into_iter().for_each(|steps| *steps = moved);
        Ok(())
    })
}

/// Gives up the channel, and sets the caller's variable to `GDRT_CHANNEL_NULL`, which is itself ignored.
///
/// It does not wait for queued steps. They and graphs keep the channel open, and go on using its buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_channel_destroy(channel: Option<&mut gdrt_channel>) -> gdrt_status {
    call(|| match mem::replace(required(channel, "channel")?, GDRT_CHANNEL_NULL) {
        GDRT_CHANNEL_NULL => Ok(()),
        value => table::forget_channel(value),
    })
}
