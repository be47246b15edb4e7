//! The functions of `libgdrapi.so.2`. Each returns 0 or an `errno` value.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::ptr::{dangling_mut, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{EAGAIN, EFAULT, EINVAL, EIO, ENOMEM};
use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::faults::{declare, strikes};
use crate::pin::{Pin, Refusal};
use crate::settings::SETTINGS;

const GPU_PAGE: u64 = 64 << 10;

const FUNCTIONS: [&CStr; 9] = [
    c"gdr_open",
    c"gdr_close",
    c"gdr_pin_buffer",
    c"gdr_unpin_buffer",
    c"gdr_get_info_v2",
    c"gdr_map",
    c"gdr_unmap",
    c"gdr_copy_to_mapping",
    c"gdr_copy_from_mapping",
];

type Session = *mut c_void;
/// `gdr_mh_t` is a struct of this alone, and is passed in the same way.
type Handle = c_ulong;

static BUFFERS: Mutex<BTreeMap<Handle, Buffer>> = Mutex::new(BTreeMap::new());

struct Buffer {
    pin: Pin,
    /// As the caller gave it.
    address: u64,
    /// Whole pages.
    va: u64,
    size: usize,
    /// The addresses that stand for the mapping, and their length.
    mapping: Option<(usize, usize)>,
}

/// The start of `gdr_info_t`.
#[repr(C)]
struct Info {
    va: u64,
    mapped_size: u64,
    page_size: u32,
}

fn with_buffer(function: &CStr, handle: Handle, action: impl FnOnce(&mut Buffer) -> Result<(), c_int>) -> c_int {
    if strikes(function) {
        return EIO;
    }
    BUFFERS.lock().get_mut(&handle).ok_or(EINVAL).and_then(action).err().unwrap_or(0)
}

impl Buffer {
    /// Where the bytes at a place in the mapping really are.
    fn reach(&self, place: *const c_void, len: usize) -> Result<*mut c_void, c_int> {
        let (start, mapped) = self.mapping.ok_or(EINVAL)?;
        let offset = place.addr().checked_sub(start).filter(|offset| offset + len <= mapped).ok_or(EFAULT)?;
        self.pin.reach(self.va + offset as u64, len).map_err(|_| EFAULT)
    }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_open() -> Session {
    FUNCTIONS.into_iter().for_each(declare);
    if SETTINGS.gdrdrv && !strikes(c"gdr_open") { dangling_mut() } else { null_mut() }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_close(_: Session) -> c_int {
    if strikes(c"gdr_close") { EIO } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_pin_buffer(_: Session, address: c_ulong, len: usize, _: u64, _: u32, handle: &mut Handle) -> c_int {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if strikes(c"gdr_pin_buffer") {
        return ENOMEM;
    }
    let va = address - address % GPU_PAGE;
    let size = ((address + len as u64).next_multiple_of(GPU_PAGE) - va) as usize;
    match Pin::by_address(va, size) {
        Ok(pin) => {
            *handle = NEXT.fetch_add(1, Ordering::Relaxed);
            BUFFERS.lock().insert(*handle, Buffer { pin, address, va, size, mapping: None });
            0
        }
        Err(Refusal::Bar1Full) => ENOMEM,
        Err(_) => EINVAL,
    }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_unpin_buffer(_: Session, handle: Handle) -> c_int {
    if strikes(c"gdr_unpin_buffer") {
        return EIO;
    }
    let buffer = BUFFERS.lock().remove(&handle);
    assert!(buffer.as_ref().is_none_or(|buffer| buffer.mapping.is_none()), "gdr_unpin_buffer came before gdr_unmap");
    buffer.map_or(EINVAL, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn gdr_get_info_v2(_: Session, handle: Handle, info: &mut Info) -> c_int {
    with_buffer(c"gdr_get_info_v2", handle, |buffer| {
        *info = Info { va: buffer.va, mapped_size: buffer.size as u64, page_size: GPU_PAGE as u32 };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gdr_map(_: Session, handle: Handle, start: &mut *mut c_void, len: usize) -> c_int {
    with_buffer(c"gdr_map", handle, |buffer| {
        if buffer.mapping.is_some() {
            return Err(EAGAIN);
        }
        if buffer.address != buffer.va || len > buffer.size {
            return Err(EINVAL);
        }
        // SAFETY: the kernel chooses the address.
        *start =
            unsafe { mmap_anonymous(null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) }.map_err(|_| EINVAL)?;
        buffer.mapping = Some((start.addr(), len));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gdr_unmap(_: Session, handle: Handle, start: *mut c_void, len: usize) -> c_int {
    let mapping = BUFFERS.lock().get_mut(&handle).and_then(|it| it.mapping.take_if(|it| *it == (start.addr(), len)));
    if mapping.is_none() || strikes(c"gdr_unmap") {
        return EINVAL;
    }
    // SAFETY: it is the mapping that `gdr_map` made.
    unsafe { munmap(start, len) }.map_or(EINVAL, |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gdr_copy_to_mapping(handle: Handle, to: *mut c_void, from: *const c_void, len: usize) -> c_int {
    with_buffer(c"gdr_copy_to_mapping", handle, |buffer| {
        let to = buffer.reach(to, len)?;
        if !SETTINGS.drop_cpu_writes {
            // SAFETY: the pin keeps `to` mapped, and `from` is the caller's.
            unsafe { to.copy_from(from, len) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gdr_copy_from_mapping(handle: Handle, to: *mut c_void, from: *const c_void, len: usize) -> c_int {
    with_buffer(c"gdr_copy_from_mapping", handle, |buffer| {
        // SAFETY: the pin keeps `from` mapped, and `to` is the caller's.
        buffer.reach(from, len).map(|from| unsafe { to.copy_from(from, len) })
    })
}
