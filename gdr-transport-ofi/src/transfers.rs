//! Starting sends, receives and peeks on an endpoint.

#![forbid(unsafe_code)]

use gdr_transport::{Envelope, Message};
use parking_lot::MutexGuard;

use crate::abi::*;
use crate::boundary::{Errno, Result, check_flags};
use crate::endpoint::{Binding, Direction, Endpoint};
use crate::ledger::{Account, Ledger, Request, Running};
use crate::operation::Operation;

/// The most sends under way on an endpoint. It is below gdr-transport's limit for one peer, past which a send fails.
pub const MAX_SENDS: usize = 100_000;

/// A send with one of these completes only once the receiver has it.
const AWAITS_RECEIVER: u64 = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
const COMPLETION_LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | AWAITS_RECEIVER;
pub const SEND_FLAGS: u64 = FI_COMPLETION | FI_MORE | FI_INJECT | FI_REMOTE_CQ_DATA | COMPLETION_LEVELS;
pub const RECV_FLAGS: u64 = FI_COMPLETION | FI_MORE;
const PEEK_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// An endpoint's account, locked, and the peer that an operation names.
struct Desk<'a> {
    ledger: MutexGuard<'a, Ledger>,
    binding: &'a Binding,
    peer: Option<(fi_addr_t, u64)>,
}

impl Endpoint {
    pub fn send(&self, operation: Operation, flags: u64) -> Result {
        self.start_send(operation, flags, true)
    }

    /// Unlike a send with `FI_INJECT`, it never reports success.
    pub fn inject(&self, operation: Operation, flags: u64) -> Result {
        self.start_send(operation, flags | FI_INJECT, false)
    }

    pub fn recv(&self, operation: Operation, flags: u64) -> Result {
        check_flags(flags, RECV_FLAGS | if operation.tag.is_some() { PEEK_FLAGS } else { 0 })?;
        if flags & FI_PEEK != 0 {
            return self.peek(operation, flags);
        }
        if flags & PEEK_FLAGS != 0 {
            return self.recv_claimed(operation, flags);
        }
        let (tag, mask) = operation.tag_and_mask()?;
        let mut desk = self.desk(&self.receiving, self.source(&operation))?;
        let request = match desk.peer() {
            Some(peer) => peer.tag(tag).mask(mask).recv_owned(operation.buffer()),
            None => self.context.any_source().tag(tag).mask(mask).recv_owned(operation.buffer()),
        };
        let reports = desk.reports(flags);
        desk.account().add(Running { request: Request::InPlace(request), operation, direction: FI_RECV, reports })
    }

    fn start_send(&self, operation: Operation, flags: u64, may_report: bool) -> Result {
        check_flags(flags, SEND_FLAGS)?;
        let (tag, _) = operation.tag_and_mask()?;
        let copy = (flags & FI_INJECT != 0).then(|| operation.copy(self.inject_size)).transpose()?;
        let mut desk = self.desk(&self.sending, Some(operation.peer))?;
        if desk.account().sends() >= MAX_SENDS {
            desk.ledger.collect()?;
            return Err(Errno(FI_EAGAIN));
        }
        let options = desk.peer().expect("a send names one").tag(tag).word(operation.word(flags));
        let options = if flags & AWAITS_RECEIVER == 0 { options } else { options.synchronous() };
        let request = match copy {
            Some(bytes) => Request::Injected(options.send_owned(bytes)),
            None => Request::InPlace(options.send_owned(operation.buffer())),
        };
        let reports = may_report && desk.reports(flags);
        desk.account().add(Running { request, operation, direction: FI_SEND, reports })?;
        // A program that expects no report may never read this queue.
        if reports { Ok(()) } else { desk.ledger.collect() }
    }

    fn peek(&self, operation: Operation, flags: u64) -> Result {
        let (tag, mask) = operation.tag_and_mask()?;
        let mut desk = self.desk(&self.receiving, self.source(&operation))?;
        let keeps = flags & (FI_CLAIM | FI_DISCARD) == FI_CLAIM;
        if keeps && (operation.context == 0 || desk.account().claimed.contains_key(&operation.context)) {
            return Err(Errno::invalid("each claimed message needs a context of its own"));
        }
        let any = self.context.any_source().tag(tag).mask(mask);
        let one = desk.peer().map(|peer| peer.tag(tag).mask(mask));
        let found = if flags & (FI_CLAIM | FI_DISCARD) == 0 {
            one.map_or_else(|| any.try_probe(), |one| one.try_probe())?
        } else {
            let message = one.map_or_else(|| any.try_claim(), |one| one.try_claim())?;
            let envelope = message.as_ref().map(Message::envelope);
            desk.account().claimed.extend(message.filter(|_| keeps).map(|message| (operation.context, message)));
            envelope
        };
        desk.report_peek(&operation, flags, found);
        Ok(())
    }

    fn recv_claimed(&self, operation: Operation, flags: u64) -> Result {
        let mut desk = self.desk(&self.receiving, None)?;
        let claimed = (flags & FI_CLAIM != 0).then(|| desk.account().claimed.remove(&operation.context)).flatten();
        let message = claimed.ok_or_else(|| Errno::invalid("no message was claimed with this context"))?;
        if flags & FI_DISCARD != 0 {
            desk.report_peek(&operation, flags, Some(message.envelope()));
        } else {
            let (request, reports) = (Request::InPlace(message.recv_owned(operation.buffer())), desk.reports(flags));
            desk.account().add(Running { request, operation, direction: FI_RECV, reports })?;
        }
        Ok(())
    }

    fn source(&self, operation: &Operation) -> Option<fi_addr_t> {
        Some(operation.peer).filter(|peer| self.caps & FI_DIRECTED_RECV != 0 && *peer != FI_ADDR_UNSPEC)
    }

    /// Connects to `peer` if this is its first use.
    #[inline]
    fn desk<'a>(&'a self, direction: &'a Direction, peer: Option<fi_addr_t>) -> Result<Desk<'a>> {
        let (binding, addresses) = self.bound(direction)?;
        let peer = peer.map(|index| (index, addresses.generation()));
        let mut desk = Desk { ledger: binding.queue.ledger.lock(), binding, peer };
        if let (Some((index, generation)), None) = (peer, desk.peer()) {
            // Other threads' messages need not wait for the handshake.
            let connect = || -> Result<_> { Ok(self.context.connect_to(&addresses.get(index)?)?) };
            let connected = MutexGuard::unlocked(&mut desk.ledger, connect)?;
            desk.account().peers.insert(index, generation, connected);
        }
        Ok(desk)
    }
}

impl Desk<'_> {
    fn account(&mut self) -> &mut Account {
        &mut self.ledger.accounts[self.binding.account]
    }

    fn peer(&self) -> Option<&gdr_transport::Endpoint> {
        let (index, generation) = self.peer?;
        self.ledger.accounts[self.binding.account].peers.get(index, generation)
    }

    fn reports(&self, flags: u64) -> bool {
        !self.binding.is_selective || flags & FI_COMPLETION != 0
    }

    fn report_peek(&mut self, operation: &Operation, flags: u64, found: Option<Envelope>) {
        if found.is_none() || self.reports(flags) {
            self.ledger.ready.push_back(operation.peeked(found));
        }
    }
}
