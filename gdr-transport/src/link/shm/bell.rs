//! The Unix socket beside the rings: it wakes a sleeping peer, carries descriptors, and shows when the peer is gone.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::os::Socket;

const WAKE: u8 = 0;
const DESCRIPTOR: u8 = 1;
/// Each descriptor is taken by the frame after it, so a correct peer cannot have more than a ring of them waiting.
const MAX_WAITING_DESCRIPTORS: usize = 2048;

pub(super) struct Bell {
    socket: Socket,
    /// For a context that talks to itself: the other end of `socket`.
    own_far_end: Option<Socket>,
    /// A forked child keeps the socket open after the peer has died, so only this is sure.
    process: Option<OwnedFd>,
    /// `None` where the descriptor did not fit this process's limit.
    descriptors: VecDeque<Option<OwnedFd>>,
    hung_up: bool,
    exited: bool,
}

impl Bell {
    pub fn new(socket: Socket, own_far_end: Option<Socket>, process: Option<OwnedFd>) -> Self {
        Self { socket, own_far_end, process, descriptors: VecDeque::new(), hung_up: false, exited: false }
    }

    pub fn ring(&self) {
        // A full socket will wake the peer anyway, and a broken one shows when we read.
        _ = self.send(WAKE, &[]);
    }

    pub fn send_descriptor(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        self.send(DESCRIPTOR, &[descriptor])
    }

    pub fn take_descriptor(&mut self) -> io::Result<OwnedFd> {
        // One at a time, so that a burst of exports does not hold many descriptors at once.
        while self.descriptors.is_empty() && self.read_some() {}
        self.descriptors.pop_front().flatten().ok_or_else(|| Errno::MFILE.into())
    }

    pub fn watched(&self) -> Vec<BorrowedFd<'_>> {
        self.process.iter().map(AsFd::as_fd).chain([self.socket.as_fd()]).collect()
    }

    pub fn refresh(&mut self) {
        while self.read_some() {}
        if let Some(process) = &self.process {
            let mut watched = [PollFd::new(process, PollFlags::IN)];
            self.exited |= poll(&mut watched, Some(&Timespec::default())) == Ok(1);
        }
    }

    pub fn peer_is_gone(&self) -> bool {
        self.hung_up || self.exited
    }

    pub fn sees_exit(&self) -> bool {
        self.process.is_some()
    }

    pub fn peer_has_exited(&self) -> bool {
        if self.sees_exit() { self.exited } else { self.hung_up }
    }

    fn send(&self, byte: u8, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let socket = self.own_far_end.as_ref().unwrap_or(&self.socket);
        Ok(rustix::io::retry_on_intr(|| socket.try_write(&[byte], descriptors)).map(drop)?)
    }

    /// False if there was nothing. The kernel ends a read after a byte that carries a descriptor.
    fn read_some(&mut self) -> bool {
        let (mut bytes, mut descriptor) = ([0; 64], None);
        match rustix::io::retry_on_intr(|| self.socket.try_read(&mut bytes, |it| descriptor = Some(it))) {
            Err(Errno::AGAIN) => return false,
            Ok(0) | Err(_) => self.hung_up = true,
            Ok(read) if bytes[..read].contains(&DESCRIPTOR) => self.descriptors.push_back(descriptor),
            Ok(_) => {}
        }
        self.hung_up |= self.descriptors.len() > MAX_WAITING_DESCRIPTORS;
        !self.hung_up
    }
}
