//! What calls return. The numbers never change, and new ones go at the end.

use std::ffi::{CStr, c_char};

use gdr_transport::ErrorKind;

/// `GDRT_OK` or a `GDRT_ERROR_*`. Later versions may add more.
pub type gdrt_status = i32;

/// Success.
pub const GDRT_OK: gdrt_status = 0;
/// A pointer, struct, buffer, address or other argument cannot be used.
pub const GDRT_ERROR_INVALID_ARGUMENT: gdrt_status = 1;
/// A setting is unknown, or has a value that cannot be used.
pub const GDRT_ERROR_CONFIG: gdrt_status = 2;
/// The time-out passed before a match or a connection. No message was consumed or delivered.
pub const GDRT_ERROR_TIMEOUT: gdrt_status = 3;
/// The request was cancelled before a match. No message was consumed or delivered.
pub const GDRT_ERROR_CANCELLED: gdrt_status = 4;
/// The message was longer than the receive buffer, which holds its first bytes. The transfer has its whole length.
pub const GDRT_ERROR_TRUNCATED: gdrt_status = 5;
/// No allowed path or link can do the job. The transfer has the reason.
pub const GDRT_ERROR_NO_PATH: gdrt_status = 6;
/// A documented limit was reached.
pub const GDRT_ERROR_LIMIT: gdrt_status = 7;
/// Either side closed the endpoint or its context.
pub const GDRT_ERROR_CLOSED: gdrt_status = 8;
/// The peer died, or went away without closing.
pub const GDRT_ERROR_PEER_LOST: gdrt_status = 9;
/// The peer could not do its half of this transfer. The endpoint lives on.
pub const GDRT_ERROR_PEER_FAILED: gdrt_status = 10;
/// The peer has another secret or belongs to another job.
pub const GDRT_ERROR_AUTHENTICATION: gdrt_status = 11;
/// The peer speaks another wire version, or broke the protocol.
pub const GDRT_ERROR_PROTOCOL: gdrt_status = 12;
/// The CUDA driver is missing or reported an error.
pub const GDRT_ERROR_CUDA: gdrt_status = 13;
/// The operating system reported an error.
pub const GDRT_ERROR_SYSTEM: gdrt_status = 14;
/// The context was inherited through `fork`.
pub const GDRT_ERROR_FORKED: gdrt_status = 15;
/// The request or message has already ended, or never existed.
pub const GDRT_ERROR_STALE: gdrt_status = 16;
/// A flag or a field is set that this version of the library does not know.
pub const GDRT_ERROR_UNSUPPORTED: gdrt_status = 17;
/// A bug in the library. The context should not be used further.
pub const GDRT_ERROR_INTERNAL: gdrt_status = 18;

pub(crate) fn status_of(kind: ErrorKind) -> gdrt_status {
    match kind {
        ErrorKind::InvalidArgument => GDRT_ERROR_INVALID_ARGUMENT,
        ErrorKind::Config => GDRT_ERROR_CONFIG,
        ErrorKind::Timeout => GDRT_ERROR_TIMEOUT,
        ErrorKind::Cancelled => GDRT_ERROR_CANCELLED,
        ErrorKind::Truncated => GDRT_ERROR_TRUNCATED,
        ErrorKind::NoPath => GDRT_ERROR_NO_PATH,
        ErrorKind::Limit => GDRT_ERROR_LIMIT,
        ErrorKind::Closed => GDRT_ERROR_CLOSED,
        ErrorKind::PeerLost => GDRT_ERROR_PEER_LOST,
        ErrorKind::PeerFailed => GDRT_ERROR_PEER_FAILED,
        ErrorKind::Authentication => GDRT_ERROR_AUTHENTICATION,
        ErrorKind::Protocol => GDRT_ERROR_PROTOCOL,
        ErrorKind::Cuda => GDRT_ERROR_CUDA,
        ErrorKind::System => GDRT_ERROR_SYSTEM,
        ErrorKind::Forked => GDRT_ERROR_FORKED,
        _ => GDRT_ERROR_INTERNAL,
    }
}

/// A status's short name, such as "timeout", or "unknown". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_status_name(status: gdrt_status) -> *const c_char {
    let name: &CStr = match status {
        GDRT_OK => c"ok",
        GDRT_ERROR_INVALID_ARGUMENT => c"invalid-argument",
        GDRT_ERROR_CONFIG => c"config",
        GDRT_ERROR_TIMEOUT => c"timeout",
        GDRT_ERROR_CANCELLED => c"cancelled",
        GDRT_ERROR_TRUNCATED => c"truncated",
        GDRT_ERROR_NO_PATH => c"no-path",
        GDRT_ERROR_LIMIT => c"limit",
        GDRT_ERROR_CLOSED => c"closed",
        GDRT_ERROR_PEER_LOST => c"peer-lost",
        GDRT_ERROR_PEER_FAILED => c"peer-failed",
        GDRT_ERROR_AUTHENTICATION => c"authentication",
        GDRT_ERROR_PROTOCOL => c"protocol",
        GDRT_ERROR_CUDA => c"cuda",
        GDRT_ERROR_SYSTEM => c"system",
        GDRT_ERROR_FORKED => c"forked",
        GDRT_ERROR_STALE => c"stale",
        GDRT_ERROR_UNSUPPORTED => c"unsupported",
        GDRT_ERROR_INTERNAL => c"internal",
        _ => c"unknown",
    };
    name.as_ptr()
}

/// The cause and remedy of this thread's last failed call, on one line; "" if none has failed.
///
/// The text is valid until the thread's next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_last_error() -> *const c_char {
    crate::boundary::last_error()
}
