//! Requests that end early: by a cancel, by a time-out, or because their caller has dropped them.

use super::requests::{Orphan, Outcome, RequestId, Stage};
use super::worker::Worker;
use crate::error::{Error, ErrorKind};
use crate::layout::View;
use crate::memory::KeepAlive;
use crate::protocol::{Filter, Role};
use crate::route::Method;

/// What a dropped request leaves with the engine.
pub(crate) struct Remains {
    pub memory: Box<dyn Send>,
    /// Keeps the context open.
    pub owner: Box<dyn Send>,
}

/// What has become of a request that its caller has dropped.
pub(super) enum Dropped {
    Removed,
    Orphaned,
    /// Its message has to be copied out of its buffer, with the lock released.
    NeedsCopy,
}

impl Worker {
    /// Ends a request with `error`, unless it has matched.
    pub fn cancel(&mut self, id: RequestId, error: Error) {
        let request = &mut self.env.requests[id];
        match (request.role, &mut request.stage) {
            (Some(Role::Send), _) => self.sends.cancel(&mut self.env, id, error),
            (Some(Role::Recv), _) => self.receives.cancel(&mut self.env, id, error),
            (None, Stage::Finishing(outcome, _)) => {
                outcome.error = Some(error);
                request.pings = 0;
                self.env.try_finish(id);
            }
            (None, &mut Stage::Probing(key)) => {
                self.receives.probes.finish(&mut self.env.requests, key, Outcome { report: None, error: Some(error) });
            }
            (None, Stage::Exposing) => self.regions.close(&mut self.env, &mut self.sends, id),
            (None, _) => {}
        }
    }

    #[cold]
    pub fn expire(&mut self, id: RequestId) {
        let not_served = |owner| format!("{owner} did not begin to serve the get or put in time; it may be stopped");
        let text = match (self.sends.transfer(id), &self.env.requests[id].stage) {
            (Some(send), _) if self.sends.is_cancelling(id) => {
                return self.sends.give_up_cancellations(&mut self.env, send.envelope.peer);
            }
            (Some(send), _) if self.sends.is_put(id) => not_served(self.env.peers.name(send.envelope.peer)),
            (_, &Stage::Getting(owner)) => not_served(self.env.peers.name(owner)),
            (Some(send), _) => {
                format!(
                    "no receive at {} matched tag {} in time",
                    self.env.peers.name(send.envelope.peer),
                    send.envelope.tag
                )
            }
            (_, &Stage::Posted(key)) => self.nothing_matched(self.receives.filter_of(key)),
            (_, &Stage::Probing(key)) => self.nothing_matched(self.receives.probes.filter_of(key)),
            (_, Stage::Moving) => "no message matched in time".into(),
            _ => "a peer did not answer in time; it may be stopped".into(),
        };
        self.cancel(id, Error::new(ErrorKind::Timeout, text));
    }

    /// The text for a receive or a probe that has timed out.
    pub fn nothing_matched(&mut self, filter: Filter) -> String {
        match filter.peer {
            Some(peer) => format!("no message from {} matched tag {} in time", self.env.peers.name(peer), filter.tag),
            None => format!("no message from any peer matched tag {} in time", filter.tag),
        }
    }

    /// Cancels a request whose result nobody will take. `target` is the buffer of a receive whose message is to be
    /// received again. `remains` is called only if the request goes on, or keeps a message there.
    pub fn disown(&mut self, id: RequestId, target: Option<&View>, remains: impl FnOnce() -> Remains) -> Dropped {
        if target.is_some() {
            self.receives.give_back(&mut self.env, id, Error::cancelled());
        }
        self.cancel(id, Error::cancelled());
        let message = target.and_then(|target| Some((target, self.receives.message_to_keep(&self.env, id)?)));
        let request = &self.env.requests[id];
        if request.is_done() && message.is_none() {
            self.take_result(id);
            return Dropped::Removed;
        }
        // The engine can read a message only from a bounce buffer that is still there, or with the driver's help.
        let is_in_buffer = match &request.stage {
            // A message that has come straight from the sender's GPU has left the bounce buffer unwritten.
            Stage::Finishing(outcome, Some(_)) => outcome.report.is_some_and(|it| it.method() == Method::DeviceRing),
            stage => matches!(stage, Stage::Done(_) | Stage::Finishing(..)),
        };
        let is_guarded = request.delivery.gpu.is_some() && self.env.resources.gpus.guards.is_guarded();
        if message.is_some() && is_in_buffer && (request.delivery.is_bounced || is_guarded) {
            return Dropped::NeedsCopy;
        }
        let Remains { memory, owner } = remains();
        let memory = KeepAlive::new(memory);
        self.env.requests.orphan(id, Orphan { _memory: Some(memory.clone()), owner: Some(owner) });
        if let Some((target, report)) = message {
            self.receives.keep_in_place(&mut self.env, id, report, target, memory);
        }
        self.remove_finished_orphans();
        Dropped::Orphaned
    }
}
