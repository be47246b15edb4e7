//! Requests: what callers wait for. A request is small, and knows nothing of how its message moves.

use std::collections::BTreeSet;
use std::task::Waker;
use std::time::{Duration, Instant};

use derive_more::{Index, IndexMut};
use slotmap::SlotMap;

use super::by_request::ByRequest;
use super::completions::ReservedEntry;
use crate::cuda::drop_in_background;
use crate::error::{Error, ErrorKind, Result, with_remedy};
use crate::gpu::bounce::Bounce;
use crate::memory::KeepAlive;
use crate::os;
use crate::protocol::{GpuId, PeerId, PostedKey, Role, Ticket};
use crate::report::Transfer;

/// The most heap that a request takes, with its send or receive, while their tables grow.
const REQUEST_COST: usize = 1280;
/// How many requests there may be before the first look at the memory limits, whose margin has room for them.
const FIRST_LOOK: usize = 1024;

/// A request has the id of its transfer. Queues hold ids lazily: one whose request has gone is skipped.
pub(crate) type RequestId = crate::path::TransferId;

slotmap::new_key_type! {
    /// Names a message that waits in this process's memory for a receive.
    pub(super) struct KeptId;
}

/// How a request has ended.
#[derive(Debug, Clone, Default)]
pub(super) struct Outcome {
    /// Its message, if it had one.
    pub report: Option<Transfer>,
    pub error: Option<Error>,
}

impl From<Transfer> for Outcome {
    fn from(report: Transfer) -> Self {
        Self { report: Some(report), error: None }
    }
}

#[derive(Debug)]
pub(super) enum Stage {
    /// A receive that waits for its message.
    Posted(PostedKey),
    /// An async probe that waits for a message.
    Probing(PostedKey),
    /// A message that a matched probe has taken, and that has no buffer yet.
    Claimed,
    /// A get that waits for this peer's reply.
    Getting(PeerId),
    /// A region, until it has been closed and no peer is using it.
    Exposing,
    /// A send, or a receive that has its message.
    Moving,
    /// The message has ended. The request waits for its pings, and for the step of its bounce buffer.
    Finishing(Outcome, Option<Box<Bounce>>),
    Done(Outcome),
}

/// What it takes to offer a receive's message again, should the receive be dropped.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Delivery {
    /// The message's place in the order of arrival.
    pub arrival: Ticket,
    pub gpu: Option<GpuId>,
    pub is_bounced: bool,
    /// The kept message that the receive copies. That stays until the result is taken.
    pub kept: Option<KeptId>,
}

/// What a request that no caller waits for owns, until it has finished.
pub(super) struct Orphan {
    pub _memory: Option<KeepAlive>,
    /// Keeps the context open, and with it progress.
    pub owner: Option<Box<dyn Send>>,
}

pub(super) struct Request {
    /// `None` for a probe, for a region, and for a request that only waits for pings.
    pub role: Option<Role>,
    pub stage: Stage,
    /// How many pings have not been answered.
    pub pings: u32,
    pub delivery: Delivery,
}

/// Who has to hear that a request has finished, and when. It stands apart, since most requests have none.
#[derive(Default)]
pub(super) struct Waiters {
    pub waker: Option<Waker>,
    pub queue_entry: Option<ReservedEntry>,
    deadline: Option<Instant>,
    orphan: Option<Orphan>,
}

impl Request {
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done(_))
    }

    /// Notes that a receive has its message, which has this place in the order of arrival.
    #[inline]
    pub fn on_match(&mut self, arrival: Ticket) {
        self.stage = Stage::Moving;
        self.delivery.arrival = arrival;
    }

    pub fn outcome_mut(&mut self) -> Option<&mut Outcome> {
        if let Stage::Finishing(outcome, _) | Stage::Done(outcome) = &mut self.stage { Some(outcome) } else { None }
    }
}

#[derive(Default, Index, IndexMut)]
pub(super) struct Requests {
    #[index]
    #[index_mut]
    all: SlotMap<RequestId, Request>,
    waiters: ByRequest<Waiters>,
    newest: RequestId,
    unfinished: usize,
    failures: u64,
    deadlines: BTreeSet<(Instant, RequestId)>,
    finished_orphans: Vec<(RequestId, Orphan)>,
    /// How many requests there may be before the next look at the memory limits.
    headroom: usize,
    /// To be woken once the lock has been released, since a waker may run anything.
    pub wakers: Vec<Waker>,
    /// Something has happened that a sleeping thread may be waiting for.
    pub has_news: bool,
}

impl Requests {
    /// Checks for room beside `others` that count towards `limit` too. Blocking calls do not ask: threads bound their
    /// number, and one may be what makes room.
    #[inline]
    pub fn check_room(&mut self, others: usize, limit: usize) -> Result<()> {
        let count = self.all.len() + others;
        if count < limit.min(self.headroom) { Ok(()) } else { self.look_for_room(count, limit) }
    }

    /// A failed allocation aborts, so the memory limits are looked at whenever the tables are about to grow.
    #[cold]
    fn look_for_room(&mut self, count: usize, limit: usize) -> Result<()> {
        let text = if count >= limit {
            format!("the context has {limit} requests outstanding; wait for some, or raise GDRT_MAX_REQUESTS")
        } else if count >= FIRST_LOOK
            && let Err(error) = os::check_memory(count * REQUEST_COST)
        {
            format!("there is no memory for more than {count} requests: {}", with_remedy(&error))
        } else {
            self.headroom = FIRST_LOOK.max(count + count / 4);
            return Ok(());
        };
        Err(Error::new(ErrorKind::Limit, text))
    }

    /// Makes a request, in the stage that `stage` gives for its id.
    #[inline(always)]
    pub fn insert(&mut self, role: Option<Role>, stage: impl FnOnce(RequestId) -> Stage) -> RequestId {
        self.unfinished += 1;
        self.newest =
            self.all.insert_with_key(|id| Request { role, stage: stage(id), pings: 0, delivery: Delivery::default() });
        self.newest
    }

    pub fn newest(&self) -> RequestId {
        self.newest
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.all.get_mut(id)
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    pub fn finished(&self) -> usize {
        self.all.len() - self.unfinished
    }

    /// How many requests have ended with an error.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// Ends a request whose buffer is free, and tells whoever waits for it.
    #[inline(always)]
    pub fn finish(&mut self, id: RequestId, outcome: Outcome) {
        let request = &mut self.all[id];
        self.failures += u64::from(outcome.error.is_some());
        request.stage = Stage::Done(outcome);
        self.unfinished -= 1;
        self.has_news = true;
        if self.waiters.get(id).is_some() {
            self.tell_waiters(id);
        }
    }

    fn tell_waiters(&mut self, id: RequestId) {
        let Waiters { waker, queue_entry, deadline, orphan } = self.waiters.take(id).expect("it has waiters");
        self.wakers.extend(waker);
        self.finished_orphans.extend(orphan.map(|orphan| (id, orphan)));
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, id));
        }
        if let Some(entry) = queue_entry {
            entry.fill();
        }
    }

    /// The waiters of a request that is not done.
    pub fn waiters(&mut self, id: RequestId) -> Option<&mut Waiters> {
        self.all.get(id).filter(|request| !request.is_done())?;
        Some(self.waiters.insert(id, Waiters::default))
    }

    /// Removes a request that is done. Returns its outcome, and the kept message that it copied.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<(Outcome, Option<KeptId>)> {
        if !self.all[id].is_done() {
            return None;
        }
        let Request { stage: Stage::Done(outcome), delivery, .. } = self.all.remove(id)? else {
            unreachable!("it is done")
        };
        Some((outcome, delivery.kept))
    }

    /// Has the request be removed once it is done, by whoever asks for the [next](Self::next_finished_orphan) such.
    pub fn orphan(&mut self, id: RequestId, orphan: Orphan) {
        match self.waiters(id) {
            Some(waiters) => waiters.orphan = Some(orphan),
            None => self.finished_orphans.push((id, orphan)),
        }
    }

    /// Whether a request that is not done has no caller.
    pub fn is_orphan(&self, id: RequestId) -> bool {
        self.waiters.get(id).is_some_and(|waiters| waiters.orphan.is_some())
    }

    /// Drops what the next orphan that is done owns, and returns its id.
    #[inline]
    pub fn next_finished_orphan(&mut self) -> Option<RequestId> {
        let (id, orphan) = self.finished_orphans.pop()?;
        if let Some(owner) = orphan.owner {
            drop_in_background(owner);
        }
        Some(id)
    }

    pub fn has_finished_orphans(&self) -> bool {
        !self.finished_orphans.is_empty()
    }

    /// Whether memory that the program has dropped is still waiting for peers to unmap it.
    pub fn has_pending_frees(&self) -> bool {
        let is_free = |request: &Request| request.role.is_none() && !matches!(request.stage, Stage::Exposing);
        self.has_finished_orphans() || self.all.iter().any(|(id, request)| is_free(request) && self.is_orphan(id))
    }

    /// Sets or replaces the deadline of a request that is not done.
    #[inline]
    pub fn set_timeout(&mut self, id: RequestId, timeout: Option<Duration>) {
        if let Some(timeout) = timeout {
            self.set_deadline(id, Instant::now().checked_add(timeout));
        }
    }

    pub fn set_deadline(&mut self, id: RequestId, deadline: Option<Instant>) {
        let Some((deadline, waiters)) = deadline.and_then(|deadline| Some((deadline, self.waiters(id)?))) else {
            return;
        };
        if let Some(earlier) = waiters.deadline.replace(deadline) {
            self.deadlines.remove(&(earlier, id));
        }
        self.deadlines.insert((deadline, id));
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        if self.deadlines.is_empty() { None } else { self.deadlines.first().map(|(deadline, _)| *deadline) }
    }

    /// Takes the next request whose deadline has passed.
    #[inline]
    pub fn next_expired(&mut self) -> Option<RequestId> {
        self.next_deadline().filter(|deadline| *deadline <= Instant::now())?;
        self.deadlines.pop_first().map(|(_, id)| id)
    }
}
