//! The side that is called.

use std::time::Instant;

use super::acceptor::Stranger;
use super::directory::Entry;
use super::handshake::{self, Failure, Hello};
use super::{Host, Way};
use crate::engine::Attachment;
use crate::error::ErrorKind;
use crate::os::Socket;

impl Host {
    /// `door` is the listener whose port was called, if one was.
    pub(super) fn answer(&self, socket: Socket, stranger: Stranger, way: Way, door: Option<u64>) {
        match self.try_answer(socket, stranger, way, door) {
            Ok(()) => {}
            Err(Failure::Io(error)) => tracing::debug!(%error, "a caller went away"),
            Err(Failure::Fatal(error)) => tracing::warn!(%error, "refused a caller"),
        }
    }

    fn try_answer(&self, mut socket: Socket, stranger: Stranger, way: Way, door: Option<u64>) -> Result<(), Failure> {
        let settings = self.engine.settings();
        let secret_for =
            |by_address| if by_address { Some(self.token_secret()) } else { self.shared_secret.get().cloned() };
        let by_address = handshake::answer(&socket, secret_for, &settings.job)?;
        drop(stranger);
        socket.deadline = socket.deadline.max(Instant::now() + settings.connect_timeout);
        let theirs: Hello = socket.read()?;
        let door = if by_address { 0 } else { door.unwrap_or(theirs.door.get()) };
        let lobby = self.lobbies.lock().get(&door).cloned();

        let mut ours = Hello::new(settings, self.id, door);
        ours.admission = match self.engine.check_room_for_peer() {
            Err(error) if error.kind() == ErrorKind::Limit => Hello::FULL,
            // Those that have left again count too, until they are accepted.
            Ok(()) if lobby.as_ref().is_some_and(|lobby| lobby.waiting() >= settings.max_peers) => Hello::FULL,
            Ok(()) if by_address && !self.directory.begin_answering(&self.engine, self.id, theirs.context) => {
                Hello::CROSSED
            }
            Ok(()) if by_address || lobby.is_some() => Hello::ADMITTED,
            _ => Hello::CLOSED,
        };
        if ours.admission != Hello::ADMITTED {
            return Ok(socket.write(&ours)?);
        }
        let connect = || -> Result<Attachment, Failure> {
            socket.write(&ours)?;
            self.join(socket, way, false, &theirs, by_address)
        };
        let connected = connect();
        if by_address {
            self.directory.end(theirs.context, Entry::Answering, connected.as_ref().ok().map(|it| it.peer));
        }
        let attachment = connected?;
        if !lobby.is_some_and(|lobby| lobby.admit(attachment)) {
            self.engine.detach(attachment.peer);
        }
        Ok(())
    }
}
