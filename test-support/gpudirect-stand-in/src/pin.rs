//! Pins of the stand-in CUDA driver.

use std::ffi::{CStr, c_int, c_void};

/// Why memory cannot be pinned.
#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    HostMemory,
    Bar1Full,
    BadDescriptor,
    Invalid,
}

/// Holds the pages that were behind a range of device addresses when it was made.
pub struct Pin(u64);

impl Pin {
    pub fn by_address(address: u64, len: usize) -> Result<Self, Refusal> {
        let pin: extern "C" fn(&mut u64, u64, usize) -> u32 = function(c"standInPin")?;
        let mut handle = 0;
        check(pin(&mut handle, address, len)).map(|()| Self(handle))
    }

    /// With the device address of its first byte.
    pub fn by_dma_buf(descriptor: c_int, offset: u64, len: usize) -> Result<(Self, u64), Refusal> {
        let pin: extern "C" fn(&mut u64, &mut u64, c_int, u64, usize) -> u32 = function(c"standInPinDmaBuf")?;
        let (mut handle, mut address) = (0, 0);
        check(pin(&mut handle, &mut address, descriptor, offset, len)).map(|()| (Self(handle), address))
    }

    /// Host addresses for some of the pinned bytes, valid for as long as the pin.
    pub fn reach(&self, address: u64, len: usize) -> Result<*mut c_void, Refusal> {
        let reach: extern "C" fn(&mut u64, u64, u64, usize) -> u32 = function(c"standInReach")?;
        let mut alias = 0;
        check(reach(&mut alias, self.0, address, len)).map(|()| alias as *mut c_void)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(unpin) = function::<extern "C" fn(u64) -> u32>(c"standInUnpin") {
            unpin(self.0);
        }
    }
}

/// A process that has not loaded the stand-in driver has only host memory.
fn function<F: Copy>(name: &CStr) -> Result<F, Refusal> {
    // SAFETY: nothing is loaded, the driver is never unloaded, and each caller names the type of its export.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let address = if driver.is_null() { driver } else { libc::dlsym(driver, name.as_ptr()) };
        if address.is_null() { Err(Refusal::HostMemory) } else { Ok(std::mem::transmute_copy(&address)) }
    }
}

fn check(code: u32) -> Result<(), Refusal> {
    match code {
        0 => Ok(()),
        2 => Err(Refusal::Bar1Full),
        400 => Err(Refusal::BadDescriptor),
        500 => Err(Refusal::HostMemory),
        _ => Err(Refusal::Invalid),
    }
}
