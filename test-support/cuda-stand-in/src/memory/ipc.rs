//! Legacy IPC. A handle names the exporter's memfd, which the importer opens through `/proc`.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::allocate::alignment;
use super::backing::Backing;
use super::{Kind, Memory, Region};
use crate::abi::{IpcHandle, Out};
use crate::config::CONFIG;
use crate::driver::{self, INSTANCE};
use crate::error::{Error, Result, ensure};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

#[derive(PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Export {
    instance: u64,
    pid: u64,
    descriptor: u64,
    inode: u64,
    claim: i64,
    gpu: u64,
    start: u64,
    end: u64,
}

pub struct Import {
    pub(super) backing: Backing,
    export: Export,
    opens: AtomicUsize,
}

impl Export {
    fn overlaps(&self, other: &Self) -> bool {
        self.instance == other.instance && self.start < other.end && other.start < self.end
    }

    /// `None` once the exporter has freed the memory or died.
    fn open(&self) -> Option<Backing> {
        // The descriptor's number may have been reused, for something that must not be opened.
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        fs::metadata(&path).ok().filter(|metadata| metadata.ino() == self.inode)?;
        let backing = Backing::import(File::options().read(true).write(true).open(path).ok()?).ok()?;
        (backing.claim.id() == self.claim).then_some(backing)
    }
}

impl Memory {
    pub fn ipc_opens(&self) -> usize {
        self.imports().map(|(_, import)| import.opens.load(Relaxed)).sum()
    }

    fn imports(&self) -> impl Iterator<Item = (&Region, &Import)> {
        self.regions().filter_map(|region| match &region.kind {
            Kind::Ipc(import) => Some((&**region, import)),
            _ => None,
        })
    }
}

/// As with the driver, an interior address yields a handle for the whole allocation.
pub fn export(out: Out<IpcHandle>, address: u64) -> Result {
    let driver = driver::lock()?;
    driver.current()?;
    let region = driver.memory.find(address).ok_or(Error::INVALID_VALUE)?;
    let Kind::Device(backing) = &region.kind else { return Err(Error::INVALID_VALUE) };
    out.set(IpcHandle(transmute!(Export {
        instance: *INSTANCE,
        pid: std::process::id().into(),
        descriptor: backing.file.as_raw_fd() as u64,
        inode: backing.file.metadata()?.ino(),
        claim: backing.claim.id(),
        gpu: backing.gpu.into(),
        start: region.start,
        end: region.end(),
    })))
}

pub fn open(out: Out<u64>, handle: IpcHandle, flags: u32) -> Result {
    let mut driver = driver::lock_outside_capture()?;
    let context = driver.current()?;
    let export: Export = transmute!(handle.0);
    ensure(flags == LAZY_ENABLE_PEER_ACCESS, Error::INVALID_VALUE)?;
    ensure(export.instance != *INSTANCE, Error::INVALID_CONTEXT)?;

    let memory = &mut driver.memory;
    let on_this_gpu = |region: &Region| region.context.is_some_and(|opener| opener.gpu == context.gpu);
    let earlier = memory.imports().find(|(region, import)| on_this_gpu(region) && import.export.overlaps(&export));
    if let Some((region, import)) = earlier {
        ensure(import.export == export && region.owner() == Some(context.handle), Error::ALREADY_MAPPED)?;
        import.opens.fetch_add(1, Relaxed);
        return out.set(region.start);
    }

    let backing = export.open().ok_or(Error::INVALID_VALUE)?;
    CONFIG.check_importable(backing.gpu)?;
    CONFIG.check_reachable(context.gpu, backing.gpu)?;
    let len = backing.len();
    let start = memory.import_addresses.take(len, alignment(len))?;
    memory.insert(start, len, Kind::Ipc(Import { backing, export, opens: AtomicUsize::new(1) }), Some(context));
    out.set(start)
}

pub fn close(address: u64) -> Result {
    let mut driver = driver::lock_to_free()?;
    let region = driver.memory.regions.get(&address).cloned().ok_or(Error::INVALID_VALUE)?;
    let Kind::Ipc(import) = &region.kind else { return Err(Error::INVALID_VALUE) };
    ensure(region.owner() == Some(driver.current()?.handle), Error::INVALID_CONTEXT)?;
    if import.opens.fetch_sub(1, Relaxed) == 1 || CONFIG.sanitizer {
        driver.memory.remove(&region);
    }
    Ok(())
}
