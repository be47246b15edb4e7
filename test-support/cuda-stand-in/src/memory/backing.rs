//! Where the bytes really are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use rustix::mm::{self, MapFlags, ProtFlags};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::ledger::Claim;
use crate::config::Gpu;
use crate::error::{Error, Result, ensure};

const MAGIC: u64 = u64::from_le_bytes(*b"stand-in");
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Pages that the CPU can use, unmapped on drop.
pub struct Mapping {
    pub start: u64,
    len: usize,
}

impl Mapping {
    pub fn anonymous(len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) };
        Ok(Self { start: start.map_err(|_| Error::OUT_OF_MEMORY)? as u64, len })
    }

    /// VMM chunks, back to back.
    pub fn joining(chunks: &[&Backing]) -> Result<Self> {
        let joined = Self::anonymous(chunks.iter().map(|chunk| chunk.len()).sum())?;
        let mut next = joined.start;
        for chunk in chunks {
            // SAFETY: it replaces a part of the mapping that was just made.
            unsafe {
                mm::mmap(next as *mut _, chunk.len(), READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, &chunk.file, 0)
            }?;
            next += chunk.len() as u64;
        }
        Ok(joined)
    }

    fn shared(file: &File, len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: start as u64, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and queued work keeps their owner alive.
        let _ = unsafe { mm::munmap(self.start as *mut _, self.len) };
    }
}

/// Whether every page of a range of host addresses is mapped.
pub fn is_mapped(start: u64, len: usize) -> bool {
    let slack = start as usize % rustix::param::page_size();
    // SAFETY: an asynchronous msync changes nothing; it only fails on a hole.
    unsafe { libc::msync((start as usize - slack) as *mut _, len.saturating_add(slack), libc::MS_ASYNC) == 0 }
}

/// Device memory: a memfd, mapped at an address that the application never learns.
pub struct Backing {
    /// Dropped first: the kernel takes seconds to free gigabytes of pages, which a GPU does not.
    pub claim: Claim,
    pub file: File,
    view: Mapping,
    /// Where in the file the bytes start. A NIC needs them to lie in their page as the device address does.
    lead: usize,
    pub gpu: Gpu,
}

/// Follows the bytes in the file, so that a descriptor is all that an importer needs.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Trailer {
    magic: u64,
    gpu: u64,
    claim: i64,
    lead: u64,
}

impl Backing {
    pub fn new(gpu: Gpu, lead: usize, len: usize) -> Result<Self> {
        ensure(len > 0, Error::INVALID_VALUE)?;
        let claim = Claim::new(gpu, len)?;
        let file = File::from(memfd_create("cuda-stand-in", MemfdFlags::CLOEXEC)?);
        let trailer = Trailer { magic: MAGIC, gpu: gpu.into(), claim: claim.id(), lead: lead as u64 };
        file.write_all_at(trailer.as_bytes(), (lead + len) as u64)?;
        Ok(Self { view: Mapping::shared(&file, lead + len)?, lead, file, gpu, claim })
    }

    pub fn import(file: File) -> Result<Self> {
        let end = file.metadata()?.len().checked_sub(size_of::<Trailer>() as u64).ok_or(Error::INVALID_VALUE)?;
        let mut trailer = Trailer::new_zeroed();
        file.read_exact_at(trailer.as_mut_bytes(), end)?;
        ensure(trailer.magic == MAGIC, Error::INVALID_VALUE)?;
        let (claim, lead) = (Claim::join(trailer.claim, (end - trailer.lead) as usize), trailer.lead as usize);
        Ok(Self { view: Mapping::shared(&file, end as usize)?, lead, file, gpu: trailer.gpu as Gpu, claim })
    }

    /// Where the CPU reaches the first byte.
    pub fn start(&self) -> u64 {
        self.view.start + self.lead as u64
    }

    pub fn len(&self) -> usize {
        self.view.len - self.lead
    }

    /// Whether the byte that the CPU reaches at `start` is in a page that was never touched, and how many bytes from
    /// there are known to be alike in that.
    pub fn stretch_from(&self, start: u64) -> (bool, usize) {
        let (offset, page) = (start - self.view.start, rustix::param::page_size());
        match seek(&self.file, SeekFrom::Data(offset)) {
            Ok(touched) if touched > offset => (true, (touched - offset) as usize),
            _ => (false, page - offset as usize % page),
        }
    }
}
