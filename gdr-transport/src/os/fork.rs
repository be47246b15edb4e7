//! Keeps a forked child apart from its parent's connections.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::mm::{Advice, madvise};

use super::Mapping;

/// Tells a forked child from its parent without a system call.
#[derive(Debug)]
pub(crate) enum ForkWatch {
    /// A page that the kernel zeroes in a child.
    Page(Mapping),
    /// For kernels that cannot do that.
    ProcessId(u32),
}

impl ForkWatch {
    pub fn new() -> io::Result<Self> {
        let page = Mapping::private(rustix::param::page_size())?;
        page.word(0).store(1, Relaxed);
        // SAFETY: the page is ours alone, and zero is a valid value for it.
        let wiped = unsafe { madvise(page.span().as_ptr(), page.span().len, Advice::LinuxWipeOnFork) };
        Ok(if wiped.is_ok() { Self::Page(page) } else { Self::ProcessId(std::process::id()) })
    }

    #[inline]
    pub fn in_child(&self) -> bool {
        match self {
            Self::Page(page) => page.word(0).load(Relaxed) == 0,
            Self::ProcessId(parent) => std::process::id() != *parent,
        }
    }
}

/// Descriptors that are closed in a forked child. While a child held a copy of a socket, the peer could not tell that
/// this process had died.
///
/// It must be dropped before the descriptors are closed, and their owner must never be dropped in the child.
#[derive(Debug)]
pub(crate) struct NotInherited(Vec<RawFd>);

type Listed = MutexGuard<'static, BTreeSet<RawFd>>;

// The standard mutex, since unlocking parking_lot's may take other locks, which a child may find held.
static LISTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<Listed>> = const { Cell::new(None) };
}

fn listed() -> Listed {
    LISTED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    _ = HELD_ACROSS_FORK.try_with(|held| held.set(Some(listed())));
}

extern "C" fn in_parent() {
    _ = HELD_ACROSS_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut listed)) = HELD_ACROSS_FORK.try_with(Cell::take) {
        // SAFETY: each is open, and its owner is leaked in the child.
        listed.iter().for_each(|descriptor| unsafe { rustix::io::close(*descriptor) });
        // Leaked, because the allocator may not be usable yet.
        std::mem::forget(std::mem::take(&mut *listed));
    }
}

impl NotInherited {
    pub fn new<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers only take a lock, and close descriptors.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        let descriptors: Vec<_> = descriptors.map(|descriptor| descriptor.as_raw_fd()).collect();
        listed().extend(&descriptors);
        Self(descriptors)
    }
}

impl Drop for NotInherited {
    fn drop(&mut self) {
        let mut listed = listed();
        self.0.iter().for_each(|descriptor| _ = listed.remove(descriptor));
    }
}
