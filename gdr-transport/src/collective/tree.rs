//! A round: every rank's header and bytes go up the tree of ranks, and what the root has collected comes down again.

use zerocopy::{FromBytes, IntoBytes};

use super::fault::Fault;
use super::header::{Header, Kind};
use super::peers::{Peers, ROUND};
use super::workspace::Operand;
use crate::bootstrap::Address;
use crate::cipher::Cipher;
use crate::os::Span;
use crate::protocol::Role;

/// The most bytes of a collective's own that a round carries, for all ranks together.
pub(super) const SHORT_LIMIT: usize = 64 << 10;
/// The most bytes for each rank in a round that gathers addresses.
const RECORD_LIMIT: usize = Address::LEN + 16;

#[derive(Default)]
pub(super) struct Tree {
    /// A header and the bytes of its ranks, in their order.
    message: Vec<u8>,
    inbox: Vec<u8>,
}

impl Tree {
    /// Returns the header of all ranks. If that has bytes, [`bytes`](Self::bytes) gives them.
    pub fn round(&mut self, peers: &mut Peers, header: Header, bytes: &[u8]) -> Result<Header, Fault> {
        self.go_up(peers, header, bytes)?;
        self.come_down(peers)
    }

    /// Every rank's bytes from the last round, which must come to `len`.
    pub fn bytes(&self, len: usize) -> Result<&[u8], Fault> {
        Some(&self.message[Header::LEN..]).filter(|bytes| bytes.len() == len).ok_or_else(|| Fault::violation(0))
    }

    pub fn go_up(&mut self, peers: &mut Peers, mut header: Header, bytes: &[u8]) -> Result<(), Fault> {
        let (parent, children) = peers.parent_and_children();
        self.begin(&header, bytes);
        for child in children {
            let next = self.append_from(peers, child)?;
            header.merge(peers.neighbours[child].rank, &next);
        }
        self.message[..Header::LEN].copy_from_slice(header.as_bytes());
        if !header.has_bytes() {
            self.message.truncate(Header::LEN);
        }
        parent.into_iter().try_for_each(|parent| self.send(peers, parent))
    }

    pub fn come_down(&mut self, peers: &mut Peers) -> Result<Header, Fault> {
        let (parent, children) = peers.parent_and_children();
        for parent in parent {
            self.message.truncate(Header::LEN);
            let header = self.append_from(peers, parent)?;
            self.message[..Header::LEN].copy_from_slice(header.as_bytes());
        }
        // One child's death must not keep the other waiting.
        children.map(|child| self.send(peers, child)).fold(Ok(()), Result::and).map(|()| self.header())
    }

    fn begin(&mut self, header: &Header, bytes: &[u8]) {
        self.message.clear();
        self.message.extend_from_slice(header.as_bytes());
        self.message.extend_from_slice(bytes);
    }

    fn header(&self) -> Header {
        Header::read_from_prefix(&self.message).expect("a message begins with a header").0
    }

    /// Only the receiver is watched, since a child that already has the message may leave.
    fn send(&self, peers: &mut Peers, to: usize) -> Result<(), Fault> {
        let (neighbour, (header, bytes)) = (&peers.neighbours[to], self.message.split_at(Header::LEN));
        let sealed = self.header().call.is(Kind::Join).then(|| [header, &neighbour.cipher.seal(bytes)].concat());
        let message = Operand::on_host(Span::of(sealed.as_ref().unwrap_or(&self.message)));
        // SAFETY: the message is borrowed during the call.
        unsafe { peers.exchange(ROUND, &[(Role::Send, neighbour.rank, message)], to..to + 1) }.map(drop)
    }

    /// Receives a neighbour's message, adds its bytes to ours, and returns its header.
    fn append_from(&mut self, peers: &mut Peers, from: usize) -> Result<Header, Fault> {
        if self.inbox.is_empty() {
            self.inbox = vec![0; Header::LEN + SHORT_LIMIT.max(peers.info.size * RECORD_LIMIT) + Cipher::OVERHEAD];
        }
        let rank = peers.neighbours[from].rank;
        let inbox = Span { address: self.inbox.as_mut_ptr().expose_provenance(), len: self.inbox.len() };
        // SAFETY: the inbox is borrowed during the call.
        let len = unsafe {
            peers.exchange(ROUND, &[(Role::Recv, rank, Operand::on_host(inbox))], 0..peers.neighbours.len())
        }?;
        let (header, bytes) = Header::read_from_prefix(&self.inbox[..len]).map_err(|_| Fault::violation(rank))?;
        if header.call.is(Kind::Join) {
            self.message.extend(peers.neighbours[from].cipher.open(bytes).ok_or_else(|| Fault::violation(rank))?);
        } else {
            self.message.extend_from_slice(bytes);
        }
        Ok(header)
    }
}
