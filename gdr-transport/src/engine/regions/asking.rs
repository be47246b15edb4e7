//! The side that gets or puts.

use std::mem;

use crate::engine::accesses::Asked;
use crate::engine::env::Env;
use crate::engine::names::PeerName;
use crate::engine::peer::Peer;
use crate::engine::peers::closed;
use crate::engine::receives::{Addressed, Receives, await_reply, fail_matched};
use crate::engine::requests::{RequestId, Requests, Stage};
use crate::engine::sends::{Params, Purpose, Sends};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::memory::Located;
use crate::protocol::{Access, AccessId, PeerId, Refusal, Role, Violation};

/// Starts a get into `buffer`, or a put from it. `layout` is that in the region.
pub fn post(
    (env, sends, receives): (&mut Env, &mut Sends, &mut Receives),
    owner: PeerId,
    (access, layout): (Access, Option<&Layout>),
    buffer: Located,
) -> Result<RequestId> {
    let id = if access.is_put {
        let params = Params { tag: access.tag, word: access.word, ..Params::for_access(Purpose::Put(None)) };
        sends.post(env, owner, buffer, &params)?
    } else {
        match env.peers.live(owner).and_then(|peer| peer.closing.as_ref().map_or(Ok(()), |_| Err(closed(peer.name)))) {
            Ok(()) => await_reply(receives, env, owner, buffer),
            Err(error) => env.refuse(Role::Recv, buffer, error)?,
        }
    };
    if let Some(peer) = env.peers.get_mut(owner).filter(|_| is_queued(&mut env.requests, sends, id)) {
        let queue = &mut peer.outgoing_accesses.queue;
        // Those that are cancelled behind one that cannot leave never reach the front.
        if queue.len() > 2 * env.requests.unfinished() {
            queue.retain(|it| is_queued(&mut env.requests, sends, it.request));
        }
        peer.outgoing_accesses.push(id, access, layout);
        peer.connection.transport.expect_frames();
        env.peers.poll_set.activate(owner);
        send_queued(env, sends, owner);
    }
    Ok(id)
}

fn is_queued(requests: &mut Requests, sends: &Sends, id: RequestId) -> bool {
    sends.is_queued(id) || is_getting(requests, id)
}

/// Whether `id` is a get that has no message yet.
fn is_getting(requests: &mut Requests, id: RequestId) -> bool {
    requests.get_mut(id).is_some_and(|request| matches!(request.stage, Stage::Getting(_)))
}

/// Sends queued requests, in order, for as long as the first can leave. Returns true if any has.
pub fn send_queued(env: &mut Env, sends: &mut Sends, to: PeerId) -> bool {
    let mut worked = false;
    loop {
        let Peer { outgoing_accesses: accesses, connection, .. } = &mut env.peers[to];
        let Some(first) = accesses.queue.front() else { return worked };
        let (request, is_put) = (first.request, first.access.is_put);
        if !is_queued(&mut env.requests, sends, request) {
            accesses.queue.pop_front();
            continue;
        }
        let Some(id) = accesses.send_first(connection) else { return worked };
        if is_put {
            sends.announce_put(env, request, id);
        }
        worked = true;
    }
}

/// Gives a get its message, unless the get has been cancelled.
pub fn on_reply(env: &mut Env, receives: &mut Receives, id: AccessId, message: Addressed) -> Result<(), Violation> {
    let from = message.envelope.peer;
    let &mut Asked { request, access: Access { len, notifies, .. }, .. } =
        env.peers[from].outgoing_accesses.get_mut(id)?;
    if message.envelope.len != len {
        return Err(Violation("the message of a get has the wrong length"));
    }
    if !is_getting(&mut env.requests, request) {
        message.reject(env);
        return Ok(());
    }
    // A get that has returned must not lose its notification to an exit, so it waits until the owner has that.
    env.requests[request].pings += u32::from(notifies);
    if message.give_to_get(receives, env, request) {
        env.peers[from].outgoing_accesses.get_mut(id)?.is_awaited = notifies;
    } else {
        env.requests[request].pings -= u32::from(notifies);
    }
    Ok(())
}

pub fn on_served(
    (env, sends, receives): (&mut Env, &mut Sends, &mut Receives),
    from: PeerId,
    id: AccessId,
    refusal: Option<Refusal>,
) -> Result<(), Violation> {
    let peer = &mut env.peers[from];
    // The get stays among those asked, where the end of the connection finds it.
    if refusal.is_none() && is_getting(&mut env.requests, peer.outgoing_accesses.get_mut(id)?.request) {
        return Err(Violation("a get was served with no message"));
    }
    let (Asked { request, is_awaited, .. }, name) = (peer.outgoing_accesses.on_served(id)?, peer.name);
    if let Some(refusal) = refusal {
        fail((env, sends, receives), request, is_awaited, refused(name, refusal));
    }
    if is_awaited {
        env.on_ping_answered(request);
    }
    Ok(())
}

/// Fails the gets and puts that still need the peer's answer, even if their messages have arrived. Without that answer,
/// nothing tells that a put's bytes are in place, or that a notification has been delivered.
pub fn on_peer_end((env, sends, receives): (&mut Env, &mut Sends, &mut Receives), peer: PeerId, error: &Error) {
    let accesses = mem::take(&mut env.peers[peer].outgoing_accesses);
    let asked = accesses.asked.iter().map(|(_, it)| (it.request, it.is_awaited));
    for (request, is_awaited) in asked.chain(accesses.queue.iter().map(|it| (it.request, false))) {
        fail((env, sends, receives), request, is_awaited, error.clone());
        if is_awaited {
            env.on_ping_answered(request);
        }
    }
}

/// Whether a get or a put between us and the peer, that somebody may be waiting for, still lacks its answer.
pub fn is_unanswered(env: &mut Env, peer: PeerId) -> bool {
    let Peer { outgoing_accesses, incoming_accesses, .. } = &env.peers[peer];
    !incoming_accesses.is_idle()
        || outgoing_accesses.asked.iter().any(|(_, it)| it.is_awaited || is_getting(&mut env.requests, it.request))
}

/// Gives a get or a put `error`, unless it has one. A get that has its message and needs no answer goes on.
fn fail(
    (env, sends, receives): (&mut Env, &mut Sends, &mut Receives),
    request: RequestId,
    is_awaited: bool,
    error: Error,
) {
    match env.requests.get_mut(request).map(|it| &mut it.stage) {
        Some(Stage::Getting(_)) => receives.cancel(env, request, error),
        Some(Stage::Finishing(outcome, _)) if is_awaited => _ = outcome.error.get_or_insert(error),
        Some(Stage::Moving) if is_awaited => fail_matched(receives, env, request, error),
        _ => sends.fail(env, request, error),
    }
}

fn refused(owner: PeerName, refusal: Refusal) -> Error {
    let (kind, what) = match refusal {
        Refusal::NoRegion => (
            ErrorKind::InvalidArgument,
            "has no region with this key; the region has been closed, or the key is another peer's",
        ),
        Refusal::ReadOnly => (ErrorKind::InvalidArgument, "has exposed this region for reading only"),
        Refusal::OutOfBounds => (ErrorKind::InvalidArgument, "has a shorter region than this get or put needs"),
        Refusal::TooManyNotifications => {
            (ErrorKind::Limit, "has too many messages waiting to take another notification; it has to receive them")
        }
        Refusal::Closing => (ErrorKind::Closed, "is closing its endpoint"),
        Refusal::Failed => (ErrorKind::PeerFailed, "could not serve this get or put; its log has the cause"),
    };
    owner.error(kind, format_args!("{owner} {what}"))
}
