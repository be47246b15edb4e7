//! Setting the link up: each side passes its segment, and a handle on its process, over a Unix socket.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::process::{PidfdFlags, geteuid, getpid, pidfd_open};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Doorbell, Segment, Shm};
use crate::config::Settings;
use crate::error::Error;
use crate::os::{Directions, IdentityPage, ProcessMemory, Socket};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    staging_len: U32,
    /// Zeroes if the peer is not to reach into this process.
    identity_page: Directions,
}

impl Shm {
    /// Both sides call this on an authenticated socket. That it succeeds is what "same host" means.
    ///
    /// The outer error means that the socket broke; the peer gets the inner one too.
    pub fn establish(socket: Socket, settings: &Settings) -> io::Result<Result<Self, Error>> {
        let staging_len = settings.staging_size.0;
        let made = Segment::create(staging_len)
            .and_then(|it| Ok((it, settings.cross_memory.then(IdentityPage::new).transpose()?)));
        let ((mine, memory), identity_page) = match socket.agree(made.map_err(Error::system("make shared memory")))? {
            Ok(made) => made,
            Err(error) => return Ok(Err(error)),
        };
        // Passed rather than opened by number, since the peer may be in another pid namespace.
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let descriptors: Vec<_> = [&memory].into_iter().chain(&process).map(AsFd::as_fd).collect();
        let directions = identity_page.as_ref().map(IdentityPage::directions).unwrap_or_default();
        socket.write_with(
            &Greeting { staging_len: U32::new(staging_len as u32), identity_page: directions },
            &descriptors,
        )?;

        let mut received = Vec::new();
        let greeting: Greeting = socket.read_with(&mut received)?;
        let mut received = received.into_iter();
        let their_memory = received.next().ok_or(rustix::io::Errno::MFILE.into());
        let attached = their_memory.and_then(|it| Segment::attach(it.as_fd(), greeting.staging_len.get() as usize));
        let theirs = match socket.agree(attached.map_err(Error::system("map shared memory")))? {
            Ok(theirs) => theirs,
            Err(error) => return Ok(Err(error)),
        };

        // These decide whose memory the peer's addresses are used in, so they are the kernel's word and not the peer's.
        let peer = socket.peer_credentials().ok();
        let same_process = peer.is_some_and(|peer| peer.pid as u32 == std::process::id());
        // Only within one user: a privileged process must not lend its rights to a peer.
        let reachable = peer.filter(|peer| identity_page.is_some() && peer.uid == geteuid().as_raw());
        let their_process = reachable.and_then(|peer| {
            let trial = ProcessMemory::open(peer.pid, greeting.identity_page);
            trial.map_err(|error| crate::log::debug!(%error, "no copies straight from the peer's memory")).ok()
        });

        socket.write(&u8::from(their_process.is_some()))?;
        let is_mutual = socket.read::<u8>()? != 0;
        let mut link = Self::new(mine, Some(theirs), Doorbell::new(socket, None, received.next()), same_process);
        link.cross_memory = identity_page.zip(their_process).filter(|_| is_mutual);
        Ok(Ok(link))
    }

    /// A link that delivers to the context that sends on it.
    pub fn looped(staging_len: usize) -> io::Result<Self> {
        let (near, far) = UnixStream::pair()?;
        let [near, far] = [near, far].map(|end| Socket::new(end, Instant::now()));
        Ok(Self::new(Segment::create(staging_len)?.0, None, Doorbell::new(near, Some(far), None), true))
    }
}
