//! How much of each GPU is in use, by all processes together.
//!
//! Whoever holds an allocation keeps a shared lock on a byte range of this library's own file, a byte for each page,
//! far past its end. The memory in use is the union of the locked ranges. The kernel drops a dead process's locks, and
//! nothing is ever written.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::config::{CONFIG, Gpu};
use crate::driver::random;
use crate::error::{Error, Result, ensure, fatal};

const PAGE: usize = 4096;
/// Each GPU of each machine has a section so long that claims placed at random do not meet.
const SECTION_BITS: u32 = 42;
const SECTIONS: u64 = 1 << 20;

static LIBRARY: LazyLock<File> = LazyLock::new(open_library);
/// This process's claims, each with its number of holders, since locks do not nest.
static CLAIMS: LazyLock<Mutex<HashMap<Range<i64>, usize>>> = LazyLock::new(Mutex::default);

/// Keeps some of a GPU's memory counted as used.
pub struct Claim(Range<i64>);

impl Claim {
    pub fn new(gpu: Gpu, len: usize) -> Result<Self> {
        ensure(len <= free(gpu), Error::OUT_OF_MEMORY)?;
        Ok(Self::join(section(gpu).start + (random() >> (u64::BITS - SECTION_BITS + 1)) as i64, len))
    }

    /// Shares the claim whose [`id`](Self::id) another holder gave.
    pub fn join(id: i64, len: usize) -> Self {
        let range = id..id + len.div_ceil(PAGE) as i64;
        let mut claims = CLAIMS.lock();
        *claims.entry(range.clone()).or_default() += 1;
        lock_call(libc::F_OFD_SETLK, libc::F_RDLCK, &range);
        Self(range)
    }

    pub fn id(&self) -> i64 {
        self.0.start
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = CLAIMS.lock();
        match claims.remove(&self.0) {
            Some(holders @ 2..) => _ = claims.insert(self.0.clone(), holders - 1),
            _ => _ = lock_call(libc::F_OFD_SETLK, libc::F_UNLCK, &self.0),
        }
    }
}

pub fn free(gpu: Gpu) -> usize {
    let section = section(gpu);
    let mut claims: HashSet<_> = CLAIMS.lock().keys().filter(|claim| section.contains(&claim.start)).cloned().collect();
    // Each query reveals one lock of some other process.
    let mut unexplored = vec![section];
    while let Some(range) = unexplored.pop() {
        let found = lock_call(libc::F_OFD_GETLK, libc::F_WRLCK, &range);
        if i32::from(found.l_type) != libc::F_UNLCK {
            let (start, end) = (found.l_start.max(range.start), (found.l_start + found.l_len).min(range.end));
            claims.insert(start..end);
            unexplored.extend([range.start..start, end..range.end].into_iter().filter(|rest| !rest.is_empty()));
        }
    }
    let pages: i64 = claims.iter().map(|claim| claim.end - claim.start).sum();
    CONFIG.memory.saturating_sub(pages as usize * PAGE)
}

fn section(gpu: Gpu) -> Range<i64> {
    let index = BuildHasherDefault::<DefaultHasher>::default().hash_one((&CONFIG.machine, gpu)) % SECTIONS;
    let start = (index << SECTION_BITS) as i64;
    start..start + (1 << SECTION_BITS)
}

fn lock_call(command: i32, lock_type: i32, range: &Range<i64>) -> libc::flock {
    let mut lock = libc::flock {
        l_type: lock_type as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start,
        l_len: range.end - range.start,
        l_pid: 0,
    };
    // SAFETY: the lock commands take a pointer to a `flock`.
    if unsafe { libc::fcntl(LIBRARY.as_raw_fd(), command, &mut lock) } != 0 {
        fatal(format_args!("the library's file system refuses locks: {}", std::io::Error::last_os_error()));
    }
    lock
}

fn open_library() -> File {
    // SAFETY: `Dl_info` is plain data, and on success its name is a C string that lives as long as the library.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(open_library as *const _, &mut info) == 0 {
            fatal("cannot find the library's own file");
        }
        OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())
    };
    File::open(path).unwrap_or_else(|error| fatal(format_args!("cannot open {path:?}: {error}")))
}
