//! Numbers and names of paths, links, methods, copiers and reasons.
//!
//! A number is the choice's place in the Rust API's list, which only grows at its end, plus one; 0 is none.

use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use gdr_transport::{Copier, Link, Method, Path, Reason};

use crate::boundary::one_line;

/// The length of the arrays that are indexed by a path or a copier.
pub const GDRT_MAX_CHOICES: usize = 16;
const _: () = assert!(Path::ALL.len() < GDRT_MAX_CHOICES && Copier::ALL.len() < GDRT_MAX_CHOICES);

/// How a message's bytes move: a `GDRT_PATH_*`. Later versions may add more.
pub type gdrt_path = u32;
/// No path.
pub const GDRT_PATH_NONE: gdrt_path = 0;
/// From GPU to GPU on one host, without passing through host memory.
pub const GDRT_PATH_CUDA_IPC: gdrt_path = 1;
/// The network card reads or writes GPU memory.
pub const GDRT_PATH_GDR: gdrt_path = 2;
/// To or from a GPU through pinned host memory.
pub const GDRT_PATH_STAGED: gdrt_path = 3;
/// From host memory to host memory.
pub const GDRT_PATH_HOST: gdrt_path = 4;

/// How frames reach a peer: a `GDRT_LINK_*`. Later versions may add more.
pub type gdrt_link = u32;
/// No link.
pub const GDRT_LINK_NONE: gdrt_link = 0;
/// Shared memory, on one host.
pub const GDRT_LINK_SHM: gdrt_link = 1;
/// A TCP connection.
pub const GDRT_LINK_TCP: gdrt_link = 2;
/// InfiniBand or RoCE.
pub const GDRT_LINK_RDMA: gdrt_link = 3;

/// How a path moves the bytes: a `GDRT_METHOD_*`. Later versions may add more.
pub type gdrt_method = u32;
/// No method.
pub const GDRT_METHOD_NONE: gdrt_method = 0;
/// Together with the envelope, without waiting for the receive.
pub const GDRT_METHOD_EAGER: gdrt_method = 1;
/// In chunks through host buffers of the library, with the copies overlapping.
pub const GDRT_METHOD_PIPELINED: gdrt_method = 2;
/// In one copy, from buffer to buffer.
pub const GDRT_METHOD_DIRECT: gdrt_method = 3;
/// In two copies, through a bounce buffer on a GPU.
pub const GDRT_METHOD_DEVICE_RING: gdrt_method = 4;

/// What copies between a GPU and host memory on the staged path: a `GDRT_COPIER_*`. Later versions may add more.
pub type gdrt_copier = u32;
/// Nothing was staged.
pub const GDRT_COPIER_NONE: gdrt_copier = 0;
/// The CPU, through GDRCopy's mapping of GPU memory.
pub const GDRT_COPIER_GDRCOPY: gdrt_copier = 1;
/// The network card, talking to itself.
pub const GDRT_COPIER_LOOPBACK: gdrt_copier = 2;
/// The GPU's copy engine.
pub const GDRT_COPIER_COPY_ENGINE: gdrt_copier = 3;
/// The library's persistent kernel, in the copy engine's place.
pub const GDRT_COPIER_GPU_KERNEL: gdrt_copier = 4;

/// Why a path was passed over: a `GDRT_REASON_*`. Later versions may add more.
pub type gdrt_reason = u32;
/// Nothing was passed over.
pub const GDRT_REASON_NONE: gdrt_reason = 0;
/// `GDRT_PATHS` does not allow it.
pub const GDRT_REASON_FORBIDDEN: gdrt_reason = 1;
/// A faster path is available.
pub const GDRT_REASON_SLOWER: gdrt_reason = 2;
/// A buffer is in host memory.
pub const GDRT_REASON_HOST_MEMORY: gdrt_reason = 3;
/// A buffer is in device memory.
pub const GDRT_REASON_DEVICE_MEMORY: gdrt_reason = 4;
/// The link is not shm.
pub const GDRT_REASON_NOT_SHM: gdrt_reason = 5;
/// The link is not rdma.
pub const GDRT_REASON_NOT_RDMA: gdrt_reason = 6;
/// Both processes share one GPU, and staging is quicker.
pub const GDRT_REASON_SHARED_GPU: gdrt_reason = 7;
/// Neither buffer can be shared with another process.
pub const GDRT_REASON_NOT_EXPORTABLE: gdrt_reason = 8;
/// The send buffer cannot be shared, and the sender may not write the other.
pub const GDRT_REASON_PULL_ONLY: gdrt_reason = 9;
/// The buffer spans too many allocations.
pub const GDRT_REASON_TOO_MANY_CHUNKS: gdrt_reason = 10;
/// Memory could not be exported.
pub const GDRT_REASON_EXPORT_FAILED: gdrt_reason = 11;
/// The peer's memory could not be mapped.
pub const GDRT_REASON_IMPORT_FAILED: gdrt_reason = 12;
/// One process cannot map the other's GPU.
pub const GDRT_REASON_GPU_UNREACHABLE: gdrt_reason = 13;
/// A trial copy's bytes did not arrive.
pub const GDRT_REASON_TRIAL_CORRUPT: gdrt_reason = 14;
/// The buffer or the endpoint cannot be used.
pub const GDRT_REASON_UNUSABLE: gdrt_reason = 15;
/// The message is quicker staged.
pub const GDRT_REASON_SHORT: gdrt_reason = 16;
/// The network card is further from the GPU than `GDRT_GDR_LEVEL` allows.
pub const GDRT_REASON_NIC_TOO_FAR: gdrt_reason = 17;
/// The network card cannot register this GPU's memory.
pub const GDRT_REASON_GDR_UNAVAILABLE: gdrt_reason = 18;
/// A network card cannot reach this kind of device memory.
pub const GDRT_REASON_NOT_REGISTRABLE: gdrt_reason = 19;
/// The buffer could not be registered.
pub const GDRT_REASON_REGISTRATION_FAILED: gdrt_reason = 20;
/// No copier that `GDRT_COPIERS` allows can do the copy.
pub const GDRT_REASON_NO_COPIER: gdrt_reason = 21;
/// The transfer is in stream order, or a stream was waiting for one.
pub const GDRT_REASON_STREAM_ORDERED: gdrt_reason = 22;
/// The network cards nearest to the GPU no longer reach this peer.
pub const GDRT_REASON_NIC_LOST: gdrt_reason = 23;
/// The message was short and had no receive yet, so it was staged to let its send complete.
pub const GDRT_REASON_NO_RECEIVE: gdrt_reason = 24;
/// No rail joins the network cards nearest to the GPU to those that carry the message at the peer.
pub const GDRT_REASON_NO_RAIL: gdrt_reason = 25;
/// The buffer has a layout of several pieces, and the network card takes device memory only in one.
pub const GDRT_REASON_SCATTERED: gdrt_reason = 26;
/// The driver copies a layout piece by piece, since the library's kernels are not loaded or cannot reach the memory.
pub const GDRT_REASON_NO_KERNEL: gdrt_reason = 27;

pub(crate) trait Choice: Copy + PartialEq + 'static {
    const EVERY: &[Self];
}

macro_rules! choices {
    ($($type:ty),*) => {
        $(impl Choice for $type {
            const EVERY: &[Self] = Self::ALL;
        })*
    };
}

choices!(Path, Link, Method, Copier, Reason);

pub(crate) fn number<T: Choice>(choice: T) -> u32 {
    T::EVERY.iter().position(|other| *other == choice).expect("every choice is listed") as u32 + 1
}

/// One text for each choice of a kind, kept for the life of the process.
struct Texts(OnceLock<Vec<CString>>);

impl Texts {
    const fn new() -> Self {
        Self(OnceLock::new())
    }

    fn get<T: Choice, S: AsRef<str>>(&self, number: u32, text: fn(T) -> S) -> Option<*const c_char> {
        let texts = self.0.get_or_init(|| T::EVERY.iter().map(|choice| one_line(text(*choice).as_ref())).collect());
        Some(texts.get((number as usize).checked_sub(1)?)?.as_ptr())
    }

    fn name<T: Choice>(&self, number: u32, name: fn(T) -> &'static str) -> *const c_char {
        self.get(number, name).unwrap_or(if number == 0 { c"none" } else { c"unknown" }.as_ptr())
    }
}

/// A path's name, such as "cuda-ipc"; else "none" or "unknown". The text of this and the next calls is static.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_path_name(path: gdrt_path) -> *const c_char {
    static NAMES: Texts = Texts::new();
    NAMES.name(path, Path::name)
}

/// A link's name, such as "shm"; else "none" or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_link_name(link: gdrt_link) -> *const c_char {
    static NAMES: Texts = Texts::new();
    NAMES.name(link, Link::name)
}

/// A method's name, such as "eager"; else "none" or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_method_name(method: gdrt_method) -> *const c_char {
    static NAMES: Texts = Texts::new();
    NAMES.name(method, Method::name)
}

/// A copier's name, such as "copy-engine"; else "none" or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_copier_name(copier: gdrt_copier) -> *const c_char {
    static NAMES: Texts = Texts::new();
    NAMES.name(copier, Copier::name)
}

/// A reason's name, such as "shared-gpu"; else "none" or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_reason_name(reason: gdrt_reason) -> *const c_char {
    static NAMES: Texts = Texts::new();
    NAMES.name(reason, Reason::name)
}

/// A reason in words, to follow "because"; else "".
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_reason_cause(reason: gdrt_reason) -> *const c_char {
    static CAUSES: Texts = Texts::new();
    CAUSES.get(reason, |it: Reason| it.to_string()).unwrap_or(c"".as_ptr())
}

/// What to change to get the path that was passed over; "" if nothing can be.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_reason_remedy(reason: gdrt_reason) -> *const c_char {
    static REMEDIES: Texts = Texts::new();
    REMEDIES.get(reason, |it: Reason| it.remedy().unwrap_or_default()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_declared<T: Choice>(kind: &str, name: fn(T) -> &'static str) {
        for choice in T::EVERY {
            let line =
                format!("#define GDRT_{kind}_{} {}", name(*choice).to_uppercase().replace('-', "_"), number(*choice));
            assert!(include_str!("../include/gdrtransport.h").lines().any(|it| it == line), "the header lacks {line}");
        }
    }

    #[test]
    fn the_header_has_every_choice_under_its_number() {
        assert_declared("PATH", Path::name);
        assert_declared("LINK", Link::name);
        assert_declared("METHOD", Method::name);
        assert_declared("COPIER", Copier::name);
        assert_declared("REASON", Reason::name);
    }
}
