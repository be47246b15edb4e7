//! The options of one send, receive or probe.

use std::ffi::c_void;
use std::time::Duration;

use gdr_transport::{Endpoint, Layout, Options, RemoteOptions, Stream};

use crate::arguments::timeout;
use crate::boundary::{Failure, Result};
use crate::growable::{self, Growable};
use crate::layout::gdrt_layout;
use crate::status::GDRT_ERROR_UNSUPPORTED;

/// A time-out that never passes.
pub const GDRT_FOREVER: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// `gdrt_options.mask` applies.
pub const GDRT_OPTION_MASK: u64 = 1;
/// `gdrt_options.timeout_ns` applies.
pub const GDRT_OPTION_TIMEOUT: u64 = 2;
/// `gdrt_options.stream` applies.
pub const GDRT_OPTION_STREAM: u64 = 4;
/// A send completes only once a receive has matched it.
pub const GDRT_OPTION_SYNCHRONOUS: u64 = 8;
/// A get or a put has the region's owner receive an empty message, with `gdrt_options.notify_tag` and `word`, once the
/// bytes have been read or are in place.
pub const GDRT_OPTION_NOTIFY: u64 = 16;

const KNOWN_FLAGS: u64 =
    GDRT_OPTION_NOTIFY | GDRT_OPTION_MASK | GDRT_OPTION_TIMEOUT | GDRT_OPTION_STREAM | GDRT_OPTION_SYNCHRONOUS;

/// Options for one send, receive, probe, get or put, which uses those that concern it.
///
/// Zero means something for the mask, the time-out, the stream and the tag, so each has a flag. Setting one without its flag
/// is an error.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gdrt_options {
    /// `sizeof(gdrt_options)`.
    pub size: usize,
    /// Any of `GDRT_OPTION_*`.
    pub flags: u64,
    /// The bits of the tag that a receive or probe compares. 0 matches any tag.
    pub mask: u64,
    /// How long to wait for a match. A transfer that has matched runs to its end.
    pub timeout_ns: u64,
    /// A `cudaStream_t` or `CUstream`. The buffer is left alone until the work now queued there has finished.
    /// Without one the buffer comes only after synchronous calls such as `cudaMemcpy`, as in MPI.
    pub stream: *mut c_void,
    /// A value that travels with a send, outside the buffer and the matching.
    pub word: u64,
    /// The bytes of its buffer that a send takes, or NULL for all. The length in the call is still the whole buffer's.
    pub send_layout: *const gdrt_layout,
    /// The same for a receive.
    pub recv_layout: *const gdrt_layout,
    /// The tag of a get's or a put's notification.
    pub notify_tag: u64,
}

// SAFETY: nine words.
unsafe impl Growable for gdrt_options {
    const NAME: &str = "gdrt_options";
    const FIRST_SIZE: usize = 48;
}

/// The options, checked.
pub(crate) struct Terms<'a> {
    pub mask: u64,
    pub timeout: Option<Duration>,
    pub stream: Option<Stream<'a>>,
    pub send_layout: Option<&'a Layout>,
    pub recv_layout: Option<&'a Layout>,
    word: u64,
    synchronous: bool,
    notify_tag: Option<u64>,
}

impl<'a> Terms<'a> {
    /// # Safety
    /// `options` is NULL or valid, and so are its stream and its layouts during `'a`.
    #[inline(always)]
    pub unsafe fn read(options: *const gdrt_options) -> Result<Self> {
        if options.is_null() {
            return Ok(Self {
                mask: u64::MAX,
                timeout: None,
                stream: None,
                send_layout: None,
                recv_layout: None,
                word: 0,
                synchronous: false,
                notify_tag: None,
            });
        }
        // SAFETY: passed on to the caller.
        unsafe { Self::read_given(options) }
    }

    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_given(options: *const gdrt_options) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let gdrt_options { flags, mask, timeout_ns, stream, word, send_layout, recv_layout, notify_tag, .. } =
            unsafe { growable::read(options) }?;
        if flags & !KNOWN_FLAGS != 0 {
            let text = format_args!("options->flags has the unknown bits {:#x}", flags & !KNOWN_FLAGS);
            return Err(Failure::new(GDRT_ERROR_UNSUPPORTED, text));
        }
        let applies = |flag: u64, flag_name: &str, field: &str, is_set: bool| match flags & flag != 0 {
            false if is_set => Err(Failure::invalid(format_args!(
                "options->{field} is set but would be ignored; add {flag_name} to options->flags"
            ))),
            applies => Ok(applies),
        };
        let has_mask = applies(GDRT_OPTION_MASK, "GDRT_OPTION_MASK", "mask", mask != 0)?;
        let has_timeout = applies(GDRT_OPTION_TIMEOUT, "GDRT_OPTION_TIMEOUT", "timeout_ns", timeout_ns != 0)?;
        let has_stream = applies(GDRT_OPTION_STREAM, "GDRT_OPTION_STREAM", "stream", !stream.is_null())?;
        let notifies = applies(GDRT_OPTION_NOTIFY, "GDRT_OPTION_NOTIFY", "notify_tag", notify_tag != 0)?;
        // SAFETY: passed on to the caller.
        let [send_layout, recv_layout] = [send_layout, recv_layout].map(|it| unsafe { it.as_ref() }.map(|it| &it.0));
        Ok(Self {
            mask: if has_mask { mask } else { u64::MAX },
            timeout: timeout(timeout_ns).filter(|_| has_timeout),
            // SAFETY: passed on to the caller.
            stream: has_stream.then(|| unsafe { Stream::from_raw(stream) }),
            send_layout,
            recv_layout,
            word,
            synchronous: flags & GDRT_OPTION_SYNCHRONOUS != 0,
            notify_tag: notifies.then_some(notify_tag),
        })
    }

    #[inline]
    pub fn sending(&self, to: &'a Endpoint, tag: u64) -> Options<'a> {
        let options = apply!(self, to.tag(tag).word(self.word));
        let options = self.send_layout.map_or(options, |layout| options.send_layout(layout));
        if self.synchronous { options.synchronous() } else { options }
    }

    /// The send layout is that of the side which the bytes come from.
    pub fn accessing(&self, options: RemoteOptions<'a>, is_put: bool) -> RemoteOptions<'a> {
        let (ours, theirs) =
            if is_put { (self.send_layout, self.recv_layout) } else { (self.recv_layout, self.send_layout) };
        let options = theirs.map_or(options, |layout| options.layout(layout));
        let options = ours.map_or(options, |layout| options.local_layout(layout));
        let options = self.notify_tag.map_or(options, |tag| options.notify(tag).word(self.word));
        let options = self.timeout.map_or(options, |timeout| options.timeout(timeout));
        self.stream.map_or(options, |stream| options.stream(stream))
    }
}

/// Macros, because a chain to one peer and a chain to any have no trait in common that can be named here.
macro_rules! apply {
    ($terms:expr, $options:expr) => {{
        let options = $options.mask($terms.mask);
        let options = $terms.recv_layout.map_or(options, |layout| options.recv_layout(layout));
        let options = $terms.timeout.map_or(options, |timeout| options.timeout(timeout));
        $terms.stream.map_or(options, |stream| options.stream(stream))
    }};
}

/// Ends a chain of options with `$method`, for whomever a `gdrt_endpoint` listens to.
macro_rules! receiving {
    ($endpoint:expr, $tag:expr, $terms:expr, $($method:tt)+) => {
        match $endpoint.id() {
            Some(_) => $crate::options::apply!($terms, $endpoint.peer()?.tag($tag)).$($method)+,
            None => $crate::options::apply!($terms, $endpoint.home.context.any_source().tag($tag)).$($method)+,
        }
    };
}

pub(crate) use {apply, receiving};
