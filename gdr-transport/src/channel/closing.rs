//! Delivering the steps that have completed, when channels close or the process exits.
//!
//! Where the two ends share a mailbox, such a step is with the receiver already. Where proxies carry the channel, it may
//! still be in our mailbox, or in the link.

use std::sync::Arc;

use super::end::End;
use crate::engine::{Engine, LOCK_PATIENCE, Wait, timed_out};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::mailbox::Side;
use crate::log::log_error;
use crate::os::poll_until;

/// Closes the ends, and waits until their steps have reached the peers' hosts. `engine` is the proxy's.
pub(super) fn close(ends: &[Arc<End>], engine: &Engine) -> Result<()> {
    let (settings, mut wait) = (engine.settings(), Wait::new());
    // First, since a send may be queued behind a receive.
    ends.iter().for_each(|end| end.close_here());
    let has_queued_send = |end: &&Arc<End>| end.side == Side::Sending && !end.retire();
    let mut outcome = Ok(());
    poll_until(None, || {
        // In this order, because a step that passes meanwhile fills the mailbox.
        let queued = ends.iter().find(has_queued_send);
        match (ends.iter().find(|end| end.has_unsent()), queued) {
            (None, None) => return true,
            (Some(end), _) if wait.is_past(settings.close_timeout) => outcome = Err(timed_out(end.peer)),
            (Some(end), _) => wait.remark("a close", end.peer),
            (None, Some(end)) if wait.is_past(Some(settings.close_patience())) => outcome = Err(steps_given_up(end)),
            (None, Some(_)) => {}
        }
        outcome.is_err()
    });
    for end in ends.iter().filter(|end| end.side == Side::Sending) {
        let (proxy_peer, loss) = (end.remote_peer.get(), end.state.lock().loss.take());
        let delivered = proxy_peer.map_or(Ok(()), |peer| engine.wait_for_delivery(*peer, end.peer, &mut wait));
        outcome = outcome.and(loss.map_or(delivered, Err));
    }
    for end in ends {
        end.state.lock().drops_unsent = true;
        end.leave();
    }
    let has_left = |end: &Arc<End>| end.state.lock().has_left;
    poll_until(None, || ends.iter().all(has_left) || wait.is_past(Some(settings.close_patience())));
    outcome
}

/// Has the proxy pass on what is in the mailboxes. The proxy's engine then sees it to the peers.
pub(super) fn pass_on_at_exit(ends: &[Arc<End>], engine: &Engine) {
    for end in ends {
        let Some(mut state) = end.state.try_lock_for(LOCK_PATIENCE) else {
            return log_error("steps of a channel may not have arrived: the process exited in the middle of a call");
        };
        // The peer may be exiting too, with a step that waits for room here.
        state.discards = true;
        end.proxy.unpark();
    }
    let (settings, mut wait) = (engine.settings(), Wait::new());
    poll_until(None, || {
        let Some(end) = ends.iter().find(|end| end.has_unsent()) else {
            return !ends.iter().any(|end| end.owes_goodbye()) || wait.is_past(Some(settings.close_patience()));
        };
        wait.remark("the exit", end.peer);
        let is_past_bound = wait.is_past(settings.close_timeout);
        if is_past_bound {
            log_error(timed_out(end.peer));
        }
        is_past_bound
    });
    ends.iter().filter_map(|end| end.state.lock().loss.take()).for_each(log_error);
}

fn steps_given_up(end: &End) -> Error {
    let (name, peer) = (end.name(), end.peer);
    let text = format!(
        "steps of {name} to {peer} had not run in time for the close, and were given up; wait for \
         their stream first, or set GDRT_CLOSE_TIMEOUT"
    );
    Error::new(ErrorKind::Timeout, text).about(peer.id)
}
