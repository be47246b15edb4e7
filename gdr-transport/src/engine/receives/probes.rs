//! The probes of async tasks, which wait with no thread.
//!
//! Each is a request that finishes when its task should look again. It takes no message, so a task that is dropped
//! meanwhile loses none.

use crate::engine::requests::{Outcome, RequestId, Requests, Stage};
use crate::protocol::{Envelope, Filter, Matcher, PeerId, PostedKey};

#[derive(Default)]
pub(in crate::engine) struct Probes(Matcher<RequestId, ()>);

impl Probes {
    pub fn post(&mut self, requests: &mut Requests, filter: Filter) -> RequestId {
        requests.insert(None, |id| Stage::Probing(self.0.post(filter, id)))
    }

    pub fn filter_of(&self, key: PostedKey) -> Filter {
        self.0.posting(key).0
    }

    pub fn finish(&mut self, requests: &mut Requests, key: PostedKey, outcome: Outcome) {
        requests.finish(self.0.take_receive(key), outcome);
    }

    /// Wakes those that would find a message which has begun to wait.
    #[inline]
    pub fn wake_for(&mut self, requests: &mut Requests, envelope: &Envelope) {
        while self.0.receives() > 0
            && let Some(key) = self.0.find_receive(envelope)
        {
            self.finish(requests, key, Outcome::default());
        }
    }

    /// Wakes those that name `from`, or with `None`, that name nobody.
    pub fn wake_all_from(&mut self, requests: &mut Requests, from: Option<PeerId>) {
        for id in self.0.receives_from(from).copied().collect::<Vec<_>>() {
            let Stage::Probing(key) = requests[id].stage else { unreachable!("it is posted here") };
            self.finish(requests, key, Outcome::default());
        }
    }
}
