//! The part of the PMIx client ABI that is used here. It is the same from release 2 on.

use std::ffi::{CStr, c_char, c_int, c_void};

use zerocopy::FromZeros;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
/// From a non-blocking call: it is done already, and there will be no callback.
pub const OPERATION_SUCCEEDED: Status = -157;
pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const SCOPE_GLOBAL: u8 = 3;

pub const TYPE_BOOL: u16 = 1;
pub const TYPE_INT: u16 = 6;
pub const TYPE_UINT32: u16 = 14;
pub const TYPE_BYTES: u16 = 27;

#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Proc {
    pub namespace: [u8; 256],
    pub rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Data {
    pub flag: bool,
    pub int: c_int,
    pub uint32: u32,
    pub bytes: Bytes,
    /// The size of the largest member, which is not used here.
    _whole: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Bytes {
    pub start: *mut u8,
    pub len: usize,
}

#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    pub fn new(name: &CStr, value: Value) -> Self {
        let mut key = [0; 512];
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        Self { key, flags: 0, value }
    }
}

pub type Done = unsafe extern "C" fn(Status, *mut c_void);
pub type Got = unsafe extern "C" fn(Status, *mut Value, *mut c_void);

macro_rules! functions {
    ($($symbol:literal $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is libpmix, and stays loaded.
            pub unsafe fn find(library: &libloading::os::unix::Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the signatures in pmix.h.
                unsafe { Ok(Self { $($name: *library.get($symbol)?,)* }) }
            }
        }
    };
}

functions! {
    "PMIx_Get_version" version() -> *const c_char;
    "PMIx_Initialized" initialized() -> c_int;
    "PMIx_Init" init(*mut Proc, *mut Info, usize) -> Status;
    "PMIx_Finalize" finalize(*const Info, usize) -> Status;
    "PMIx_Put" put(u8, *const c_char, *mut Value) -> Status;
    "PMIx_Commit" commit() -> Status;
    "PMIx_Fence_nb" start_fence(*const Proc, usize, *const Info, usize, Done, *mut c_void) -> Status;
    "PMIx_Get" get(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> Status;
    "PMIx_Get_nb" start_get(*const Proc, *const c_char, *const Info, usize, Got, *mut c_void) -> Status;
    "PMIx_Error_string" error_string(Status) -> *const c_char;
}
