//! Getting and returning each kind of memory.

use std::fmt;

use cudarc::driver::{DriverError, result, sys};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::Gpu;
use crate::vmm::VmmRange;

/// Where a buffer's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Ordinary host memory, in a mapping of its own.
    Pageable,
    /// `cuMemHostAlloc`.
    Pinned,
    /// `cuMemAlloc`.
    Device,
    /// `cuMemAllocAsync`, from the default pool.
    Pool,
    /// `cuMemCreate` and `cuMemMap`.
    Vmm {
        /// How many equal chunks are mapped back to back. Each is a multiple of the granularity (2 MiB), so a short
        /// buffer does not reach the later ones.
        chunks: usize,
        /// Whether the chunks have the POSIX file descriptor handle type and, where the GPU has it, the flag for
        /// GPUDirect RDMA.
        exportable: bool,
    },
    /// `cuMemAllocManaged`.
    Managed,
}

impl Kind {
    /// One of each, with VMM both exportable and not.
    pub const ALL: [Self; 7] = [
        Self::Pageable,
        Self::Pinned,
        Self::Device,
        Self::Pool,
        Self::Vmm { chunks: 3, exportable: true },
        Self::Vmm { chunks: 3, exportable: false },
        Self::Managed,
    ];

    /// Whether this is pageable or pinned memory.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Pageable | Self::Pinned)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pageable => "pageable",
            Self::Pinned => "pinned",
            Self::Device => "device",
            Self::Pool => "pool",
            Self::Vmm { exportable: true, .. } => "vmm",
            Self::Vmm { exportable: false, .. } => "vmm-private",
            Self::Managed => "managed",
        })
    }
}

/// Owned memory of at least one byte.
#[derive(Debug)]
pub(crate) struct Allocation {
    pub(crate) kind: Kind,
    pub(crate) address: u64,
    /// `None` for pageable memory, which must not need a driver.
    pub(crate) gpu: Option<Gpu>,
    pub(crate) vmm: Option<VmmRange>,
    len: usize,
}

impl Allocation {
    pub(crate) fn pageable(len: usize) -> Self {
        let len = len.max(1);
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, protection, MapFlags::PRIVATE) }.expect("mmap");
        if len >= 1 << 30 {
            // SAFETY: the advice only spares the kernel a fault for each small page.
            _ = unsafe { mm::madvise(start, len, Advice::LinuxHugepage) };
        }
        Self { kind: Kind::Pageable, address: start as u64, gpu: None, vmm: None, len }
    }

    pub(crate) fn new(gpu: &Gpu, kind: Kind, len: usize) -> Result<Self, DriverError> {
        let len = len.max(1);
        let mut vmm = None;
        gpu.with_current(|| {
            // SAFETY: the context is current, and nothing is assumed about the new memory's contents.
            let address = unsafe {
                match kind {
                    Kind::Pageable => return Ok(Self::pageable(len)),
                    Kind::Pinned => result::malloc_host(len, sys::CU_MEMHOSTALLOC_PORTABLE)? as u64,
                    Kind::Device => result::malloc_sync(len)?,
                    Kind::Pool => {
                        let address = result::malloc_async(result::stream::null(), len)?;
                        result::stream::synchronize(result::stream::null())?;
                        address
                    }
                    Kind::Vmm { chunks, exportable } => {
                        vmm.insert(VmmRange::new(gpu.device(), len, chunks, exportable)?).address
                    }
                    Kind::Managed => result::malloc_managed(len, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL)?,
                }
            };
            Ok(Self { kind, address, gpu: Some(gpu.clone()), vmm, len })
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some(gpu) = &self.gpu else {
            // SAFETY: the mapping is ours and is not used again.
            let _ = unsafe { mm::munmap(self.address as *mut _, self.len) };
            return;
        };
        // SAFETY: the memory is ours, no queued work is left to use it, and it is not used again.
        let _ = gpu.with_current(|| unsafe {
            let _ = result::ctx::synchronize();
            self.vmm = None;
            match self.kind {
                Kind::Pinned => result::free_host(self.address as *mut _),
                Kind::Device | Kind::Managed => result::free_sync(self.address),
                Kind::Pool => result::free_async(self.address, result::stream::null())
                    .and_then(|()| result::stream::synchronize(result::stream::null())),
                Kind::Pageable | Kind::Vmm { .. } => Ok(()),
            }
        });
    }
}
