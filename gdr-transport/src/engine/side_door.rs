//! What channels need of an engine: to learn where a peer's proxy is, and to share host memory with it.

use std::os::fd::BorrowedFd;

use super::Engine;
use super::state::State;
use crate::error::{Error, ErrorKind, Result};
use crate::os::Mapping;
use crate::protocol::{ExportId, Frame, PeerId, Violation};

impl Engine {
    /// Tells the peer how to reach our proxy, once, and returns the same of its proxy if it has told us.
    pub fn introduce_proxies(&self, with: PeerId, ours: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut state = self.lock_and_progress()?;
        let peer = state.peers.live(with)?;
        if !std::mem::replace(&mut peer.knows_our_proxy, true) {
            peer.send_with(Frame::Proxy, ours);
        }
        Ok(peer.proxy_address.clone())
    }

    pub fn check_connected(&self, peer: PeerId) -> Result<()> {
        self.lock()?.peers.live(peer).map(drop)
    }

    /// The peer can [`take_shared`](Self::take_shared) it once a later message has arrived.
    pub fn share(&self, with: PeerId, memory: BorrowedFd<'_>, len: usize) -> Result<ExportId> {
        let mut state = self.lock()?;
        let peer = state.peers.live(with)?;
        peer.exports.give_away(&mut *peer.carrier, memory, len).map_err(Error::system("share memory with the peer"))
    }

    pub fn take_shared(&self, from: PeerId, export: ExportId) -> Result<Mapping> {
        let missing = || Error::new(ErrorKind::System, "cannot map the peer's memory; check \"ulimit -n\"");
        self.lock()?.peers.live(from)?.imports.take_host(export).ok_or_else(missing)
    }
}

impl State {
    pub fn on_proxy(&mut self, from: PeerId, address: &[u8]) -> Result<(), Violation> {
        match self.peers[from].proxy_address.replace(address.to_vec()) {
            None => Ok(()),
            Some(_) => Err(Violation("a proxy was introduced twice")),
        }
    }
}
