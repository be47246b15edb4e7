//! Setting the link up: each side passes its segment, and a handle on its process, over a Unix socket.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::process::{PidfdFlags, getpid, pidfd_open};
use zerocopy::little_endian::U32;

use super::{Bell, Segment, Shm};
use crate::os::Socket;

impl Shm {
    /// Both sides call this on an authenticated socket. That it succeeds is what "same host" means.
    pub fn establish(socket: Socket, staging_len: usize) -> io::Result<Self> {
        let (mine, memory) = Segment::create(staging_len)?;
        // Passed rather than opened by number, since the peer may be in another pid namespace.
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let descriptors: Vec<_> = [&memory].into_iter().chain(&process).map(AsFd::as_fd).collect();
        socket.write_with(&U32::new(staging_len as u32), &descriptors)?;

        let mut received = Vec::new();
        let their_len = socket.read_with::<U32>(&mut received)?.get() as usize;
        let mut received = received.into_iter();
        let their_memory = received.next().ok_or(rustix::io::Errno::MFILE)?;
        let theirs = Segment::attach(their_memory.as_fd(), their_len)?;

        // A side that failed has hung up instead, so neither goes on alone.
        socket.write(&1u8)?;
        socket.read::<u8>()?;
        let same_process = is_own_process(&socket);
        Ok(Self::new(mine, Some(theirs), Bell::new(socket, None, received.next()), same_process))
    }

    /// A link that delivers to the context that sends on it.
    pub fn looped(staging_len: usize) -> io::Result<Self> {
        let (near, far) = UnixStream::pair()?;
        let [near, far] = [near, far].map(|end| Socket::new(end, Instant::now()));
        Ok(Self::new(Segment::create(staging_len)?.0, None, Bell::new(near, Some(far), None), true))
    }
}

/// Such a peer's addresses are used as they are, so this takes the kernel's word and not the peer's.
fn is_own_process(socket: &Socket) -> bool {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&credentials) as libc::socklen_t;
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd());
    // Through libc, because the pid is 0 for a peer outside our pid namespace and rustix's type cannot hold that.
    // SAFETY: the buffer is as long as `len` says.
    let status = unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut credentials).cast(), &mut len)
    };
    status == 0 && credentials.pid as u32 == std::process::id()
}
