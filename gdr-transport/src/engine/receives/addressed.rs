//! The receives of gets and puts, which get their messages without matching.

use std::mem;

use super::matching::{Announced, Arrival, Message, Receive, Receives};
use crate::engine::env::Env;
use crate::engine::peer::Place;
use crate::engine::requests::{RequestId, Stage};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::link::Received;
use crate::memory::Located;
use crate::protocol::{Ending, Envelope, Fate, Frame, PeerId, Role};

/// An announced message that is for a get or a put.
pub(in crate::engine) struct Addressed {
    pub envelope: Envelope,
    pub(super) announced: Announced,
}

impl Addressed {
    pub fn read(env: &mut Env, from: PeerId, frame: &Frame, payload: Received, known: Option<Layout>) -> Result<Self> {
        Announced::read(env, from, frame, payload, known).map(|(envelope, announced)| Self { envelope, announced })
    }

    /// Ends the message, which has no buffer, with a failure for its sender.
    pub fn reject(self, env: &mut Env) {
        if let Ok(peer) = env.peers.live(self.envelope.peer) {
            let id = self.announced.id();
            peer.inbox.close(id);
            peer.connection.send(Frame::Closed { id, ending: Ending::Failed });
        }
    }

    /// Gives the message to the get that waits for it. Returns false if its sender has withdrawn it first.
    pub fn give_to_get(self, receives: &mut Receives, env: &mut Env, id: RequestId) -> bool {
        let Some(message) = self.into_matched(receives, env) else { return false };
        let buffer = receives.take_buffer(env, id);
        receives.deliver(env, Receive { id, buffer, posting: None }, message);
        true
    }

    /// Takes the message as a matched probe would, unless its sender has withdrawn it first.
    pub fn claim(self, receives: &mut Receives, env: &mut Env) -> Option<RequestId> {
        let (from, open) = (self.envelope.peer, self.announced.id());
        let message = self.into_matched(receives, env)?;
        let id = env.requests.insert(Some(Role::Recv), |_| Stage::Claimed);
        env.peers[from].inbox.place(open, Place::Claimed(id));
        receives.claimed.insert(id, message);
        Some(id)
    }

    fn into_matched(self, receives: &mut Receives, env: &mut Env) -> Option<Message> {
        let Self { envelope, mut announced } = self;
        let fate = announced.state.on_match(&mut env.port(envelope.peer, Role::Recv, None));
        let ticket = receives.matcher.skip_arrival();
        (fate == Fate::Stays).then_some(Message { envelope, ticket, arrival: Arrival::Announced(announced) })
    }
}

/// [Rejects](Addressed::reject) a message that has been claimed, and fails its request.
pub(in crate::engine) fn reject_claimed(receives: &mut Receives, env: &mut Env, id: RequestId, error: Error) {
    if let Some(Message { envelope, arrival: Arrival::Announced(announced), .. }) = receives.claimed.remove(&id) {
        Addressed { envelope, announced }.reject(env);
    }
    env.fail(id, Located::default(), error);
}

/// Starts the receive of a get.
pub(in crate::engine) fn await_reply(
    receives: &mut Receives,
    env: &mut Env,
    from: PeerId,
    buffer: Located,
) -> RequestId {
    let id = env.requests.insert(Some(Role::Recv), |_| Stage::Getting(from));
    receives.keep_buffer(env, id, buffer);
    id
}

/// Has a get whose message was withdrawn after all wait for the owner's answer, which says why. Returns false if `id` is
/// no get, or has been cancelled.
pub(super) fn await_refusal(receives: &mut Receives, env: &mut Env, from: PeerId, id: RequestId) -> bool {
    let is_wanted = receives.matched[id].interruption.is_none();
    let found = env.peers[from].outgoing_accesses.asked.iter_mut().find(|(_, it)| is_wanted && it.request == id);
    let Some((_, asked)) = found else { return false };
    let request = &mut env.requests[id];
    request.pings -= u32::from(mem::take(&mut asked.is_awaited));
    request.stage = Stage::Getting(from);
    let buffer = receives.matched.take(id).expect("it has matched").transfer.buffer;
    receives.keep_buffer(env, id, buffer);
    true
}

/// Has a get that has its message end with `error`, once its buffer is free.
pub(in crate::engine) fn fail_matched(receives: &mut Receives, env: &mut Env, id: RequestId, error: Error) {
    receives.update(env, id, |recv, _| recv.state.decide(Err(error)));
}

/// Has an empty message arrive that its sender has not paid for.
pub(in crate::engine) fn notify(receives: &mut Receives, env: &mut Env, envelope: Envelope) {
    let link = env.peers[envelope.peer].connection.link;
    receives.post_blocked(env);
    if let Some(key) = receives.matcher.find_receive(&envelope) {
        let (receive, ticket) = (receives.unpost(env, key), receives.matcher.skip_arrival());
        return receives.deliver(env, receive, Message { envelope, ticket, arrival: Arrival::Notification { link } });
    }
    receives.matcher.add_message(envelope, Arrival::Notification { link });
    receives.probes.wake_for(&mut env.requests, &envelope);
    env.requests.has_news = true;
}

/// How many messages wait for their receives.
pub(in crate::engine) fn waiting_messages(receives: &Receives) -> usize {
    receives.matcher.messages()
}
