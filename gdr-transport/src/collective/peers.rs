//! The connections that collectives use, and the wait for a set of transfers that any rank's failure ends.
//!
//! They belong to a private context, because every tag of the application's context belongs to the application.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::fault::Fault;
use super::interruption::wait_with_hook;
use super::workspace::Operand;
use crate::bootstrap::Address;
use crate::bootstrap::launchers::RankInfo;
use crate::cipher::Cipher;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::engine::{Params, Started};
use crate::error::{Error, ErrorKind, Result};
use crate::os::poll_until;
use crate::protocol::{Filter, Role};

// The tags. A notice is an empty message that is only ever probed for, so it stays.
pub(super) const ROUND: u64 = 0;
const NOTICE: u64 = 1;
pub(super) const DATA: u64 = 2;

/// How long a notice may take to leave, or to come by way of the tree.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);

/// A send to a rank, or a receive from one.
pub(super) type Move = (Role, usize, Operand);

pub(super) struct Neighbour {
    pub rank: usize,
    pub endpoint: Endpoint,
    pub cipher: Arc<Cipher>,
}

pub(super) struct Peers {
    pub info: RankInfo,
    /// In the order of [`RankInfo::neighbours`].
    pub neighbours: Vec<Neighbour>,
    /// When the current collective gives up.
    pub deadline: Option<Instant>,
    /// Every rank's, or none if only neighbours can be reached.
    addresses: Vec<Address>,
    endpoints: FxHashMap<usize, Endpoint>,
    /// Dropped after the endpoints, so that the world's drop waits until its last messages have been delivered.
    pub context: Context,
}

impl Peers {
    /// `addresses` are those of all ranks, or none. No connection is made yet.
    pub fn new(context: Context, info: RankInfo, addresses: Vec<Address>) -> Self {
        Self { info, neighbours: Vec::new(), deadline: None, addresses, endpoints: FxHashMap::default(), context }
    }

    /// Adds the next neighbour.
    pub fn add_neighbour(&mut self, rank: usize, endpoint: Endpoint) -> Result<()> {
        let cipher = self.context.engine().cipher(endpoint.id())?;
        self.endpoints.insert(rank, endpoint.clone());
        self.neighbours.push(Neighbour { rank, endpoint, cipher });
        Ok(())
    }

    pub fn reaches_all(&self) -> bool {
        !self.addresses.is_empty() || self.info.size == 1
    }

    /// Where the parent and the children are among the neighbours.
    pub fn parent_and_children(&self) -> (Range<usize>, Range<usize>) {
        let parents = usize::from(self.info.rank > 0);
        (0..parents, parents..self.neighbours.len())
    }

    /// Connects `context` to `rank`, unless the time runs out or a neighbour reports a failure first.
    pub fn call(&self, context: &Context, rank: usize, address: &Address) -> Result<Endpoint, Fault> {
        let is_late = || self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        context.connect_while(address, &|| !is_late() && self.alarm().is_none()).map_err(|error| match self.alarm() {
            Some(fault) => fault,
            None if is_late() => Fault::timed_out(format_args!("rank {rank}")),
            None => self.blame(rank, &error),
        })
    }

    /// Makes all the moves at once, and waits for them. It gives up if one of the `watched` neighbours reports a failure,
    /// or has gone. Returns the length of the last message that was received, which for [`DATA`] must fill its buffer.
    ///
    /// # Safety
    /// The buffers must be valid during the call, and those that are received into otherwise unused.
    pub unsafe fn exchange(&mut self, tag: u64, moves: &[Move], watched: Range<usize>) -> Result<usize, Fault> {
        let moves = || moves.iter().filter(|(_, _, operand)| operand.span.len > 0);
        for &(_, rank, _) in moves() {
            if !self.endpoints.contains_key(&rank) {
                let endpoint = self.call(&self.context, rank, &self.addresses[rank])?;
                self.endpoints.insert(rank, endpoint);
            }
        }
        let engine = self.context.engine();
        let start = |(role, rank, operand): &Move| {
            let (peer, buffer) = (self.endpoints[rank].id(), operand.describe());
            // SAFETY: passed on to the caller. Every request is waited for below.
            unsafe {
                match role {
                    Role::Send => engine.send(peer, &buffer, &Params { tag, ..Params::default() }),
                    Role::Recv => engine.recv(filter(&self.endpoints[rank], tag), &buffer, None).into(),
                }
            }
        };
        let started: SmallVec<[Started; 4]> = moves().map(start).collect();
        let running = || started.iter().filter_map(Started::running);
        let alarms: SmallVec<[Filter; 3]> =
            self.neighbours[watched.clone()].iter().map(|it| filter(&it.endpoint, NOTICE)).collect();
        if started.iter().any(|it| matches!(it, Started::Over(Err(_))))
            || (running().next().is_some()
                && !wait_with_hook(self.deadline, |until| engine.all_succeed_before(running(), &alarms, until)))
        {
            running().for_each(|id| engine.cancel(id));
        }
        // An alarm means nothing if all has gone well, since a rank may leave as soon as its own part is done.
        let (mut received, mut failed, mut cancelled) = (0, None, None);
        for (started, &(role, rank, operand)) in started.into_iter().zip(moves()) {
            let outcome = match started {
                Started::Running(id) => engine.wait(id),
                Started::Over(outcome) => outcome,
            };
            match outcome {
                Ok(it) if tag == DATA && it.len() != operand.span.len => {
                    failed = failed.or(Some(Fault::violation(rank)))
                }
                Ok(it) if role == Role::Recv => received = it.len(),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Cancelled => cancelled = cancelled.or(Some(rank)),
                Err(error) => failed = failed.or_else(|| Some(self.blame(rank, &error))),
            }
        }
        let why_cancelled = |rank| {
            let alarm = self.neighbours[watched].iter().find_map(|it| self.alarm_from(it.rank));
            alarm.unwrap_or_else(|| Fault::timed_out(format_args!("rank {rank}")))
        };
        failed.or_else(|| cancelled.map(why_cancelled)).map_or(Ok(received), Err)
    }

    /// Waits until a round's message from each of these neighbours in turn could be received at once, well or badly.
    pub async fn hear_from(&self, neighbours: Range<usize>) {
        for Neighbour { endpoint, .. } in &self.neighbours[neighbours] {
            if !endpoint.mask(!(ROUND | NOTICE)).probe_async().await.is_ok_and(|message| message.tag() == ROUND) {
                return;
            }
        }
    }

    /// Tells every rank that is connected, so that none takes this one's leaving for the cause.
    pub fn announce(&self, fault: &Fault) {
        let notice = fault.notice(self.info.rank);
        let sent = self.endpoints.values().map(|endpoint| send_notice(endpoint, notice));
        // A rank that has had no room for the notice would wait for ever. A close needs no credit.
        if sent.filter(|it| it.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout)).count() > 0 {
            self.context.engine().begin_close_all();
        }
    }

    fn alarm(&self) -> Option<Fault> {
        self.neighbours.iter().find_map(|it| self.alarm_from(it.rank))
    }

    /// The failure that `rank` has reported, or else its end.
    fn alarm_from(&self, rank: usize) -> Option<Fault> {
        match self.endpoints[&rank].tag(NOTICE).try_probe() {
            Ok(notice) => notice.map(|notice| Fault::from_notice(notice.word(), rank, self.info.size)),
            Err(error) => Some(Fault::with(rank, &error)),
        }
    }

    /// The cause of an `error` with `rank`, which may itself have left only because of a failure.
    fn blame(&self, rank: usize, error: &Error) -> Fault {
        if let Some(Ok(Some(notice))) = self.endpoints.get(&rank).map(|it| it.tag(NOTICE).try_probe()) {
            return Fault::from_notice(notice.word(), rank, self.info.size);
        }
        // Only its neighbours are sure to be told why a rank has gone, and they pass that on.
        let has_gone = matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerLost | ErrorKind::PeerFailed);
        let is_told_later = has_gone && self.neighbours.iter().all(|it| it.rank != rank);
        if is_told_later && poll_until(Instant::now() + NOTICE_TIMEOUT, || self.alarm().is_some()) {
            return self.alarm().unwrap_or_else(|| Fault::with(rank, error));
        }
        Fault::with(rank, error)
    }
}

pub(super) fn send_notice(endpoint: &Endpoint, word: u64) -> Result<()> {
    endpoint.tag(NOTICE).word(word).timeout(NOTICE_TIMEOUT).send(&[0u8; 0]).map(drop)
}

fn filter(endpoint: &Endpoint, tag: u64) -> Filter {
    Filter { peer: Some(endpoint.id()), tag, mask: u64::MAX, ignores_losses: false }
}
