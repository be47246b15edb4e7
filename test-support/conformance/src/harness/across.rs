//! A run across two machines. Each runs the same scenarios, one at a time, and starts only its own rank.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The other machine may still be booting.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Across {
    pub rank: usize,
    /// Where rank 0's launcher listens.
    meeting: SocketAddr,
    listener: OnceLock<TcpListener>,
}

impl Across {
    pub fn parse(text: &str) -> Option<Self> {
        let (rank, meeting) = text.split_once('@')?;
        let rank = rank.parse().ok().filter(|rank| *rank < 2)?;
        Some(Self { rank, meeting: meeting.parse().ok()?, listener: OnceLock::new() })
    }

    /// The side channel for the next scenario.
    pub(super) fn channel(&self) -> io::Result<OwnedFd> {
        let stream = if self.rank == 0 { self.accept() } else { self.connect() }?;
        stream.set_nodelay(true)?;
        Ok(stream.into())
    }

    fn accept(&self) -> io::Result<TcpStream> {
        let listener = match self.listener.get() {
            Some(listener) => listener,
            None => TcpListener::bind(self.meeting).map(|listener| self.listener.get_or_init(|| listener))?,
        };
        Ok(listener.accept()?.0)
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let start = Instant::now();
        loop {
            match TcpStream::connect(self.meeting) {
                Err(_) if start.elapsed() < PATIENCE => sleep(Duration::from_millis(100)),
                outcome => return outcome,
            }
        }
    }
}
