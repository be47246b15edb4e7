//! Choosing and setting up the link, which both sides do in step after their hellos.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::handshake::{Failure, Hello};
use super::{Connector, SocketKind};
use crate::cipher::Cipher;
use crate::engine::{Attachment, PeerSettings};
use crate::error::{Error, ErrorKind};
use crate::link::Transport;
use crate::link::rdma::kernel_devices;
use crate::link::shm::Shm;
use crate::log::log_warning;
use crate::os::Socket;
use crate::route::Link;

impl Connector {
    pub(super) fn both_allow(&self, theirs: &Hello, link: Link) -> bool {
        self.engine.settings().links.contains(link) && theirs.links().contains(link)
    }

    pub(super) fn both_allow_a_network(&self, theirs: &Hello) -> bool {
        self.both_allow(theirs, Link::Tcp) || self.both_allow(theirs, Link::Rdma)
    }

    /// Sets the link up and adds the peer to the engine. A `kept` peer stays connected with no handle.
    pub(super) fn join(
        &self,
        socket: Socket,
        kind: SocketKind,
        is_caller: bool,
        (theirs, cipher): (Hello, Cipher),
        kept: bool,
    ) -> Result<Attachment, Failure> {
        let settings = self.engine.settings();
        let (mut peer_settings, theirs) = (theirs.peer_settings(cipher), &theirs);
        let transport: Box<dyn Transport> = match kind {
            SocketKind::Local if self.both_allow(theirs, Link::Shm) => {
                Box::new(Shm::establish(socket, settings)?.map_err(Failure::Shortage)?)
            }
            SocketKind::Local => return Err(self.no_link(theirs, "").into()),
            SocketKind::Network => self.network_link(socket, is_caller, theirs, &mut peer_settings)?,
        };
        let attachment = self.engine.add_peer(transport, theirs.context, peer_settings, kept)?;
        // A listener's caller is published when it is accepted.
        if is_caller || kept {
            self.engine.publish_peer(attachment.peer);
        }
        Ok(attachment)
    }

    fn network_link(
        &self,
        socket: Socket,
        is_caller: bool,
        theirs: &Hello,
        peer_settings: &mut PeerSettings,
    ) -> Result<Box<dyn Transport>, Failure> {
        let settings = self.engine.settings();
        // Each side relies on the other's keep-alive probes to come often enough for its own time-out.
        let peer_timeout = settings.peer_timeout.min(theirs.peer_timeout());
        socket.tune(peer_timeout)?;
        // A caller that has found us on its own host hangs up here, before we open any device for it.
        agree(&socket, true)?;
        let not_rdma = if self.both_allow(theirs, Link::Rdma) {
            self.engine.find_nearest_nics();
            match self.rdma.establish(&socket, is_caller)? {
                Ok(rdma) => return Ok(Box::new(rdma)),
                Err(error) => error,
            }
        } else {
            Error::new(ErrorKind::NoPath, "GDRT_LINKS does not allow it on one side or both")
        };

        // Whoever named a device or a GID does not want another link in silence.
        let is_misconfigured = not_rdma.kind() == ErrorKind::Config;
        if !agree(&socket, !is_misconfigured && self.both_allow(theirs, Link::Tcp))? {
            let error = self.no_link(theirs, &format!("; not rdma: {not_rdma}"));
            let error = if is_misconfigured { not_rdma } else { error };
            return Err(if error.names_a_ulimit() { Failure::Shortage(error) } else { error.into() });
        }
        if self.both_allow(theirs, Link::Rdma) {
            warn_of_tcp(&not_rdma);
        }
        peer_settings.not_rdma = Some(not_rdma);
        Ok(Box::new(self.tcp.establish(socket, settings, peer_timeout)?.map_err(Failure::Shortage)?))
    }

    fn no_link(&self, theirs: &Hello, more: &str) -> Error {
        let (ours, theirs) = (self.engine.settings().links, theirs.links());
        let shm = if ours.contains(Link::Shm) && theirs.contains(Link::Shm) { ", and shm needs one host" } else { "" };
        let text = format!("no link reaches the peer: GDRT_LINKS is {ours} here and {theirs} there{shm}{more}");
        Error::new(ErrorKind::NoPath, text)
    }
}

/// Says once in a process that a host with an RDMA device does without it.
fn warn_of_tcp(cause: &Error) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !kernel_devices().is_empty() && !HAS_WARNED.swap(true, Relaxed) {
        log_warning(format_args!(
            "using tcp, although this host has an RDMA device: {cause}. Run \"gdrt doctor\" on both hosts, or leave \
             rdma out of GDRT_LINKS if tcp is intended"
        ));
    }
}

/// Whether both sides are willing.
fn agree(socket: &Socket, willing: bool) -> std::io::Result<bool> {
    socket.write(&u8::from(willing))?;
    Ok(socket.read::<u8>()? != 0 && willing)
}
