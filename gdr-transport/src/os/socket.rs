//! A stream socket, TCP or Unix, for setting a connection up: fixed-size records, each within a deadline.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, getpeername, getsockname, recv, recvmsg, send,
    sendmsg, socket_with,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::NotInherited;
use crate::error::{Error, ErrorKind, printable};

const MAX_DESCRIPTORS: usize = 2;
const COMPLAINT_LEN: usize = 512;

/// Connects to an abstract Unix socket. While its backlog is full, this waits until the deadline.
pub(crate) fn connect_locally(name: &str, deadline: Instant) -> io::Result<OwnedFd> {
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    loop {
        // Such a connect cannot be polled, but heeds the time-out for sending, where 0 would mean none.
        let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(left))?;
        match connect(&socket, &address) {
            Ok(()) => return Ok(socket),
            Err(Errno::AGAIN | Errno::INTR) if Instant::now() < deadline => {}
            Err(Errno::AGAIN | Errno::INTR) => return Err(io::ErrorKind::TimedOut.into()),
            Err(error) => return Err(error.into()),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Socket {
    _not_inherited: Option<NotInherited>,
    descriptor: OwnedFd,
    pub deadline: Instant,
}

impl Socket {
    /// It is closed in a forked child, which must therefore neither use nor drop it.
    pub fn new(descriptor: impl Into<OwnedFd>, deadline: Instant) -> Self {
        let descriptor = descriptor.into();
        Self { _not_inherited: Some(NotInherited::new([descriptor.as_fd()].into_iter())), descriptor, deadline }
    }

    /// For a socket that a forked child can still reach.
    pub fn inheritable(descriptor: OwnedFd, deadline: Instant) -> Self {
        Self { _not_inherited: None, descriptor, deadline }
    }

    /// Lets a forked child reach it again.
    pub fn into_inheritable(self) -> Self {
        Self { _not_inherited: None, ..self }
    }

    /// Starts a TCP connection. Once it is writable, call [`finish_connecting`](Self::finish_connecting).
    pub fn start_connecting(address: SocketAddr, deadline: Instant) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = Self::new(socket_with(family, SocketType::STREAM, flags, None)?, deadline);
        // The kernel may give this socket the very port at which the peer is about to listen.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        match connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error.into()),
        }
    }

    /// Tells whether the connection was made. With nobody listening, TCP now and then connects a socket to itself,
    /// which counts as a refusal.
    pub fn finish_connecting(&self) -> io::Result<()> {
        sockopt::socket_error(self)??;
        if getpeername(self)? == Some(getsockname(self)?) {
            // A plain close would hold the port for a minute.
            sockopt::set_socket_linger(self, Some(Duration::ZERO))?;
            return Err(Errno::CONNREFUSED.into());
        }
        sockopt::set_tcp_nodelay(self, true)?;
        Ok(rustix::io::ioctl_fionbio(self, false)?)
    }

    /// For TCP: the address of this end.
    pub fn local_address(&self) -> Option<SocketAddr> {
        getsockname(self).ok()?.try_into().ok()
    }

    /// For a Unix socket: the process and the effective user at the other end, as this process's namespaces map them.
    pub fn peer_credentials(&self) -> io::Result<libc::ucred> {
        // rustix's type cannot hold the pid 0, which the kernel gives for a peer in another namespace.
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let (descriptor, mut len) = (self.descriptor.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the struct is as long as `len` says.
        let code = unsafe {
            libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
        };
        if code == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
    }

    /// Whether a byte is waiting to be read. It fails if none ever will be.
    pub fn has_bytes(&self) -> io::Result<bool> {
        match recv(self, &mut [0u8], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(hung_up()),
            Ok(_) => Ok(true),
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, record: &T) -> io::Result<()> {
        self.write_with(record, &[])
    }

    pub fn write_with<T>(&self, record: &T, mut descriptors: &[BorrowedFd<'_>]) -> io::Result<()>
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        let mut rest = record.as_bytes();
        while !rest.is_empty() {
            match self.try_write(rest, descriptors) {
                Ok(written) => (rest, descriptors) = (&rest[written..], &[]),
                Err(Errno::AGAIN | Errno::INTR) => self.wait_for(PollFlags::OUT)?,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    pub fn read<T: FromBytes + IntoBytes>(&self) -> io::Result<T> {
        self.read_with(&mut Vec::new())
    }

    pub fn read_with<T: FromBytes + IntoBytes>(&self, descriptors: &mut Vec<OwnedFd>) -> io::Result<T> {
        let mut record = T::new_zeroed();
        self.fill(record.as_mut_bytes(), descriptors)?;
        Ok(record)
    }

    /// Reads until `rest` is full, and adds the descriptors that come with the bytes.
    pub fn fill(&self, mut rest: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<()> {
        while !rest.is_empty() {
            match self.try_read(rest, |descriptor| descriptors.push(descriptor)) {
                Ok(0) => return Err(hung_up()),
                Ok(read) => rest = &mut rest[read..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait_for(PollFlags::IN)?,
                Err(error) => return Err(error.into()),
            }
            descriptors.truncate(MAX_DESCRIPTORS);
        }
        Ok(())
    }

    /// Tells the other side how a step went, and returns its complaint if its own step failed.
    pub fn swap_complaints(&self, ours: Option<&Error>) -> io::Result<Option<String>> {
        self.write(&u8::from(ours.is_some()))?;
        if let Some(error) = ours {
            let mut text = [0; COMPLAINT_LEN];
            text.iter_mut().zip(error.to_string().bytes()).for_each(|(place, byte)| *place = byte);
            self.write(&text)?;
        }
        if self.read::<u8>()? == 0 {
            return Ok(None);
        }
        let text: [u8; COMPLAINT_LEN] = self.read()?;
        Ok(Some(printable(String::from_utf8_lossy(&text).trim_end_matches('\0'))))
    }

    /// Ends a step that both sides take, so that neither goes on alone. The inner error is ours, or else the peer's.
    pub fn agree<T>(&self, outcome: Result<T, Error>) -> io::Result<Result<T, Error>> {
        let Some(complaint) = self.swap_complaints(outcome.as_ref().err())? else { return Ok(outcome) };
        Ok(outcome.and(Err(Error::new(ErrorKind::System, format_args!("the peer says: {complaint}")))))
    }

    /// Never blocks, and never raises SIGPIPE.
    pub fn try_write(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> rustix::io::Result<usize> {
        self.try_write_parts(&[IoSlice::new(bytes)], descriptors)
    }

    pub fn try_write_parts(&self, parts: &[IoSlice<'_>], descriptors: &[BorrowedFd<'_>]) -> rustix::io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        if let ([bytes], []) = (parts, descriptors) {
            // Spares the kernel from copying in a header and a list.
            return send(self, bytes, flags);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
        sendmsg(self, parts, &mut control, flags)
    }

    /// Never blocks. Descriptors that do not fit this process's limit are lost.
    pub fn try_read(&self, bytes: &mut [u8], mut take: impl FnMut(OwnedFd)) -> rustix::io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let read = recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, flags)?.bytes;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                descriptors.for_each(&mut take);
            }
        }
        Ok(read)
    }

    /// For TCP: sends without delay, and fails an idle connection once the peer's host has been silent for `timeout`.
    ///
    /// It does not set `TCP_USER_TIMEOUT`, which would also fail a connection whose reader is only stopped.
    pub fn tune(&self, timeout: Duration) -> io::Result<()> {
        let interval = Self::keep_alive_interval(timeout);
        // The first interval passes before any probe is sent.
        let probes = (timeout.as_millis().div_ceil(interval.as_millis()) as u32).saturating_sub(1).max(1);
        sockopt::set_tcp_nodelay(self, true)?;
        sockopt::set_socket_keepalive(self, true)?;
        sockopt::set_tcp_keepidle(self, interval)?;
        sockopt::set_tcp_keepintvl(self, interval)?;
        Ok(sockopt::set_tcp_keepcnt(self, probes)?)
    }

    /// For TCP that never fills the peer's window: has `timeout` hold while bytes are unacknowledged, too.
    pub fn limit_retransmissions(&self, timeout: Duration) -> io::Result<()> {
        Ok(sockopt::set_tcp_user_timeout(self, timeout.as_millis() as u32)?)
    }

    /// How far apart the probes of an idle connection are after [`tune`](Self::tune).
    pub fn keep_alive_interval(timeout: Duration) -> Duration {
        // The kernel takes whole seconds up to 32767.
        Duration::from_secs((timeout.as_secs() / 4).clamp(1, 32767))
    }

    /// For TCP: how many segments of any kind have come in, which wraps. `None` if the kernel does not count them.
    pub fn segments_received(&self) -> Option<u32> {
        // The index of `tcpi_segs_in` in the kernel's `struct tcp_info`, of which glibc declares only the start.
        const SEGMENTS_IN: usize = 35;
        let mut info = [0u32; SEGMENTS_IN + 1];
        let (descriptor, mut len) = (self.descriptor.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the buffer is as long as `len` says.
        unsafe { libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len) };
        // The handshake alone makes the count more than zero.
        Some(info[SEGMENTS_IN]).filter(|count| *count > 0)
    }

    /// For TCP: how many of the bytes written the peer's host has yet to acknowledge. The end of the stream counts as one.
    pub fn unacknowledged(&self) -> io::Result<u64> {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        let code = unsafe { libc::ioctl(self.descriptor.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        if code == 0 { Ok(bytes as u64) } else { Err(io::Error::last_os_error()) }
    }

    /// False if nothing has come by the end of `patience`. It fails once the deadline has passed.
    pub fn is_readable_within(&self, patience: Duration) -> io::Result<bool> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        match poll(&mut [PollFd::new(self, PollFlags::IN)], Timespec::try_from(left.min(patience)).ok().as_ref()) {
            Ok(0) if left.is_zero() => Err(io::ErrorKind::TimedOut.into()),
            Ok(ready) => Ok(ready > 0),
            Err(Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    fn wait_for(&self, readiness: PollFlags) -> io::Result<()> {
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        match poll(&mut [PollFd::new(self, readiness)], Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the other side hung up")
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;
    use std::thread;

    use rustix::net::{accept, bind, listen, socket};
    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    const HANG: Duration = Duration::from_secs(60);

    #[test]
    fn a_connect_to_a_full_backlog_waits_for_room_but_not_past_its_deadline() {
        let name = format!("gdr-transport-test-{:x?}", crate::os::random::<8>().unwrap());
        let listener = socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
        listen(&listener, 0).unwrap();
        let _fills_it = connect_locally(&name, Instant::now()).unwrap();

        let (report, outcomes) = mpsc::channel();
        thread::spawn(move || {
            for patience in [Duration::from_millis(20), HANG] {
                _ = report.send(connect_locally(&name, Instant::now() + patience).map(drop).map_err(|it| it.kind()));
            }
        });
        assert_eq!(outcomes.recv_timeout(HANG), Ok(Err(io::ErrorKind::TimedOut)));
        accept(&listener).unwrap();
        assert_eq!(outcomes.recv_timeout(HANG), Ok(Ok(())));
    }

    #[test]
    fn a_forked_child_holds_no_socket_but_an_inheritable_one() {
        let (near, far) = UnixStream::pair().unwrap();
        let sockets = [Socket::new(near, Instant::now()), Socket::inheritable(far.into(), Instant::now())];
        // SAFETY: the child makes only system calls, which take any number.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                let are_open = sockets.each_ref().map(|it| libc::fcntl(it.as_fd().as_raw_fd(), libc::F_GETFD) >= 0);
                libc::_exit((are_open != [false, true]).into());
            }
            Pid::from_raw(child).unwrap()
        };
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
    }
}
