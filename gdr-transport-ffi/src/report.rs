//! What the library tells about its choices: for a buffer, and in total.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use gdr_transport::{Copier, Counters, Path, Traffic};

use crate::arguments::{array, buffer, required};
use crate::boundary::{Result, call};
use crate::context::gdrt_context;
use crate::endpoint::gdrt_endpoint;
use crate::growable::{Growable, Output};
use crate::layout::gdrt_layout;
use crate::names::{Choice, GDRT_MAX_CHOICES, gdrt_copier, gdrt_link, gdrt_method, gdrt_path, gdrt_reason, number};
use crate::status::gdrt_status;
use crate::world::gdrt_world;

/// Which path a buffer would take to a peer, and why not the others.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gdrt_explanation {
    /// `sizeof(gdrt_explanation)`.
    pub size: usize,
    /// The length of the whole text, without its NUL.
    pub text_len: usize,
    /// The path, or `GDRT_PATH_NONE` if the transfer would fail for lack of one.
    pub path: gdrt_path,
    /// The link to the peer.
    pub link: gdrt_link,
    /// How the path would move the bytes.
    pub method: gdrt_method,
    /// What would stage the bytes on this side.
    pub copier: gdrt_copier,
    /// By path: why it would not be taken.
    pub why_not: [gdrt_reason; GDRT_MAX_CHOICES],
}

// SAFETY: two words and an even number of 32-bit integers.
unsafe impl Growable for gdrt_explanation {
    const NAME: &str = "gdrt_explanation";
    const FIRST_SIZE: usize = 96;
}

/// A number of messages and their total length. Its size is fixed.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct gdrt_traffic {
    /// The number of messages.
    pub messages: u64,
    /// Their total length.
    pub bytes: u64,
}

impl From<Traffic> for gdrt_traffic {
    fn from(traffic: Traffic) -> Self {
        Self { messages: traffic.messages(), bytes: traffic.bytes() }
    }
}

/// What a context has done since it was made.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gdrt_counters {
    /// `sizeof(gdrt_counters)`.
    pub size: usize,
    /// By path: sends that succeeded.
    pub sent: [gdrt_traffic; GDRT_MAX_CHOICES],
    /// By path: receives that succeeded.
    pub received: [gdrt_traffic; GDRT_MAX_CHOICES],
    /// By copier: what it staged.
    pub copied: [gdrt_traffic; GDRT_MAX_CHOICES],
    /// Bytes copied between a GPU and a staging buffer in host memory.
    pub staged_bytes: u64,
    /// Transfers that took a slower way because a faster one failed.
    pub fallbacks: u64,
    /// Allocations of peers that this context has mapped.
    pub mappings_opened: u64,
    /// How many of those it has unmapped again.
    pub mappings_closed: u64,
    /// Sends and receives that succeeded with a layout of several pieces on this side.
    pub with_layout: gdrt_traffic,
    /// Gets and puts of peers that succeeded in this context's regions.
    pub served: gdrt_traffic,
}

// SAFETY: words only.
unsafe impl Growable for gdrt_counters {
    const NAME: &str = "gdrt_counters";
    const FIRST_SIZE: usize = 808;
}

fn by_number<C: Choice, T: Copy + Default>(value: impl Fn(C) -> T) -> [T; GDRT_MAX_CHOICES] {
    let mut values = [T::default(); GDRT_MAX_CHOICES];
    C::EVERY.iter().for_each(|choice| values[number(*choice) as usize] = value(*choice));
    values
}

/// Tells which path the buffer would take to one of the same kind at the peer, and why not the others.
///
/// `explanation` may be NULL. `text` gets the same in several lines, with remedies, cut to `capacity` as by
/// `snprintf`. For a device buffer it first settles what `gdrt_warm_up` would, giving the peer a second to answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_explain(
    endpoint: Option<&gdrt_endpoint>,
    buf: *const c_void,
    len: usize,
    explanation: *mut gdrt_explanation,
    text: *mut c_char,
    capacity: usize,
) -> gdrt_status {
    // SAFETY: the C contract.
    unsafe { gdrt_explain_layout(endpoint, buf, len, None, explanation, text, capacity) }
}

/// As `gdrt_explain`, for a send with `layout`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_explain_layout(
    endpoint: Option<&gdrt_endpoint>,
    buf: *const c_void,
    len: usize,
    layout: Option<&gdrt_layout>,
    explanation: *mut gdrt_explanation,
    text: *mut c_char,
    capacity: usize,
) -> gdrt_status {
    call(|| {
        // SAFETY: the C contract.
        let (room, mut out, buffer) =
            unsafe { (array(text.cast(), capacity, "text")?, Output::new(explanation)?, buffer(buf, len)?) };
        let options = required(endpoint, "endpoint")?.peer()?.options();
        let explained = layout.map_or(options, |layout| options.layout(&layout.0)).explain(&buffer);
        let words = explained.to_string();
        copy_cut(&words, room);
        out.write(0, || gdrt_explanation {
            size: 0,
            text_len: words.len(),
            path: explained.path().map_or(0, number),
            link: number(explained.link()),
            method: explained.method().map_or(0, number),
            copier: explained.copier().map_or(0, number),
            why_not: by_number(|path: Path| explained.why_not(path).map_or(0, number)),
        });
        Ok(())
    })
}

fn copy_cut(text: &str, room: &mut [MaybeUninit<u8>]) {
    let kept = &text[..text.floor_char_boundary(room.len().saturating_sub(1))];
    for (place, byte) in room.iter_mut().zip(kept.bytes().chain([0])) {
        place.write(byte);
    }
}

/// Gives a snapshot of the context's counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_context_counters(context: Option<&gdrt_context>, out: *mut gdrt_counters) -> gdrt_status {
    // SAFETY: the C contract.
    call(|| unsafe { write_counters(&required(context, "context")?.home.context.counters(), out) })
}

/// The same for the messages of a world's collectives, which the context's own counters leave out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_world_counters(world: Option<&gdrt_world>, out: *mut gdrt_counters) -> gdrt_status {
    // SAFETY: the C contract.
    call(|| unsafe { write_counters(&required(world, "world")?.world.counters(), out) })
}

/// # Safety
/// As for [`Output::new`].
unsafe fn write_counters(counters: &Counters, out: *mut gdrt_counters) -> Result {
    // SAFETY: passed on to the caller.
    unsafe { Output::new(required((!out.is_null()).then_some(out), "out")?) }?.write(0, || gdrt_counters {
        size: 0,
        sent: by_number(|path: Path| counters.sent(path).into()),
        received: by_number(|path: Path| counters.received(path).into()),
        copied: by_number(|copier: Copier| counters.copied_by(copier).into()),
        staged_bytes: counters.staged_bytes(),
        fallbacks: counters.fallbacks(),
        mappings_opened: counters.mappings_opened(),
        mappings_closed: counters.mappings_closed(),
        with_layout: counters.with_layout().into(),
        served: counters.served().into(),
    });
    Ok(())
}
