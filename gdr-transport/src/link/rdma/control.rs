//! The TCP socket beside a link. An idle queue pair never learns that its peer has gone; this does.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use crate::error::{Error, ErrorKind, Result};
use crate::os::Socket;
use crate::protocol::Violation;

/// The only byte that is ever sent. It stands for a `Goodbye` frame that a fence may have cut off.
const GOODBYE: u8 = b'G';

pub(super) struct Control {
    socket: Socket,
    heard_goodbye: bool,
}

impl Control {
    pub fn new(socket: &Socket) -> io::Result<Self> {
        Ok(Self { socket: Socket::new(socket.as_fd().try_clone_to_owned()?, socket.deadline), heard_goodbye: false })
    }

    /// An error once the peer has hung up or fallen silent.
    pub fn check(&mut self) -> Result<()> {
        let mut byte = [0];
        let cause = match self.socket.try_read(&mut byte, drop) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            Ok(0) | Err(Errno::CONNRESET) => "its process ended or dropped the connection".into(),
            Ok(_) if byte == [GOODBYE] => {
                self.heard_goodbye = true;
                "it closed the connection".into()
            }
            Ok(_) => return Err(Violation("it wrote to the control socket").into()),
            Err(error) => format!("its host does not answer: {error}"),
        };
        Err(Error::new(ErrorKind::PeerLost, cause))
    }

    pub fn take_goodbye(&mut self) -> bool {
        std::mem::take(&mut self.heard_goodbye)
    }

    /// Both calls fail only if the connection has ended already.
    pub fn hang_up(&self, with_goodbye: bool) {
        if with_goodbye {
            _ = self.socket.try_write(&[GOODBYE], &[]);
        }
        _ = shutdown(&self.socket, Shutdown::Write);
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
