//! Tells a forked child from its parent, without a hook and without a system call.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{Advice, madvise};

use super::Mapping;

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

    pub fn in_child(&self) -> bool {
        match self {
            Self::Page(page) => page.word(0).load(Relaxed) == 0,
            Self::ProcessId(parent) => std::process::id() != *parent,
        }
    }
}
