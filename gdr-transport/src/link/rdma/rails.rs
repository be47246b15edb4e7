//! A link's rails: which of them carry a piece, and connecting more on demand.
//!
//! The side that wants to read asks for a rail and proves it with an empty message. Only that side reads through it,
//! so requests that cross need no arbitration.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use zerocopy::FromBytes;

use super::Nics;
use super::rail::{Opening, PROOF_TIME, Rail, broken};
use super::wire::{Key, Kind, RailNote};
use crate::error::{Error, ErrorKind, Result};
use crate::os::Span;
use crate::protocol::Violation;
use crate::verbs::{MemoryRegion, PathConfig, RemoteSegment, Segment};

/// A shorter piece takes one rail.
const STRIPING_MIN_LEN: usize = 256 << 10;
const STRIPE_GRANULE: usize = 4096;

/// The NICs at the ends of a rail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pair {
    pub ours: usize,
    pub theirs: usize,
}

enum State {
    Asked(Opening),
    Proving(Rail, Instant),
    /// With its index among the ready rails.
    Ready(usize),
    Failed(Error),
}

/// A rail, and the keys of a piece and its target at the two ends.
pub(super) struct Lane<'a> {
    rail: usize,
    target: &'a MemoryRegion,
    source_key: u32,
}

pub(super) type Lanes<'a> = SmallVec<[Lane<'a>; 8]>;

/// For each rail that has a part in some read, its ticket.
pub(super) struct Tickets(SmallVec<[(usize, u64); 2]>);

pub(super) struct Rails {
    /// The first carries the frames.
    ready: Vec<Rail>,
    /// Those that we read through, or wanted to. Like `served`, at most one for each pair of NICs.
    states: FxHashMap<Pair, State>,
    proving: Vec<Pair>,
    /// Those that the peer asked for; `None` if refused.
    served: FxHashMap<Pair, Option<Rail>>,
    /// To be sent.
    pub notes: VecDeque<(Kind, RailNote)>,
    pub first_pair: Pair,
    pub peer_nics: usize,
    nics: Arc<Nics>,
    path: PathConfig,
}

impl Rails {
    pub fn new(first: Rail, first_pair: Pair, peer_nics: usize, nics: Arc<Nics>, path: PathConfig) -> Self {
        Self {
            ready: vec![first],
            states: FxHashMap::from_iter([(first_pair, State::Ready(0))]),
            proving: Vec::new(),
            served: FxHashMap::default(),
            notes: VecDeque::new(),
            first_pair,
            peer_nics,
            nics,
            path,
        }
    }

    pub fn first(&mut self) -> &mut Rail {
        &mut self.ready[0]
    }

    /// The lanes for a piece of `len` bytes; `None` while one is being connected.
    pub fn choose<'a>(
        &mut self,
        targets: &[(usize, &'a MemoryRegion)],
        sources: &[Key],
        len: usize,
    ) -> Result<Option<Lanes<'a>>> {
        let ends = |(&(ours, target), source): (&(usize, &'a MemoryRegion), &Key)| {
            (Pair { ours, theirs: source.nic.into() }, target, source.key.get())
        };
        let width = if len >= STRIPING_MIN_LEN { usize::MAX } else { 1 };
        let (mut lanes, mut is_connecting, mut failure) = (Lanes::new(), false, None);
        // Stripes are equal, so a slow management port among them would set the pace.
        let nics = Arc::clone(&self.nics);
        let rate = |nic: usize| nics.get().map_or(0, |nics| nics[nic].port.megabits_per_second);
        let pairs = targets.iter().zip(sources).map(ends);
        let fastest = pairs.clone().map(|(pair, ..)| rate(pair.ours)).max();
        for (pair, target, source_key) in pairs.filter(|(pair, ..)| Some(rate(pair.ours)) == fastest).take(width) {
            match self.want(pair) {
                State::Ready(rail) => lanes.push(Lane { rail: *rail, target, source_key }),
                State::Failed(error) => failure = Some(error.clone()),
                State::Asked(_) | State::Proving(..) => is_connecting = true,
            }
        }
        let Some(failure) = failure.filter(|_| lanes.is_empty() && !is_connecting) else {
            return Ok((!is_connecting).then_some(lanes));
        };

        // Any other pair will do: one that is known to work, else like with like, which a railed fabric connects.
        let all = targets.iter().flat_map(|target| sources.iter().map(move |source| (target, source)));
        let mut all: Vec<_> = all.map(ends).collect();
        all.sort_by_key(|(pair, ..)| {
            (!matches!(self.states.get(pair), Some(State::Ready(_))), pair.ours != pair.theirs)
        });
        for (pair, target, source_key) in all {
            match self.want(pair) {
                State::Ready(rail) => return Ok(Some(smallvec![Lane { rail: *rail, target, source_key }])),
                State::Failed(_) => {}
                State::Asked(_) | State::Proving(..) => return Ok(None),
            }
        }
        Err(Error::new(ErrorKind::PeerLost, format_args!("no pair of NICs joins the two buffers: {failure}")))
    }

    /// Queues an equal stripe on each lane.
    ///
    /// # Safety
    /// `into` stays registered and unused until it has been read, or the fence.
    pub unsafe fn read(&mut self, lanes: &[Lane<'_>], into: Span, from: usize) -> Tickets {
        let stripe = into.len.div_ceil(lanes.len()).next_multiple_of(STRIPE_GRANULE);
        let tickets = lanes.iter().zip((0..into.len).step_by(stripe)).map(|(lane, at)| {
            let target = lane.target.segment((into.address + at) as u64, stripe.min(into.len - at) as u32);
            let source = RemoteSegment { address: (from + at) as u64, key: lane.source_key };
            // SAFETY: the caller's promise.
            (lane.rail, unsafe { self.ready[lane.rail].read(target, source) })
        });
        Tickets(tickets.collect())
    }

    pub fn has_read(&self, Tickets(tickets): &Tickets) -> bool {
        tickets.iter().all(|&(rail, ticket)| self.ready[rail].has_read(ticket))
    }

    pub fn post_reads(&mut self) -> Result<()> {
        self.ready.iter_mut().try_for_each(Rail::post_reads)
    }

    /// Takes the completions of all rails but the first.
    pub fn poll_others(&mut self) -> Result<()> {
        for rail in self.ready[1..].iter_mut().filter(|rail| rail.is_reading()) {
            rail.poll(&mut Vec::new())?;
        }
        for pair in std::mem::take(&mut self.proving) {
            let Some(State::Proving(mut rail, deadline)) = self.states.remove(&pair) else { continue };
            let state = match rail.poll(&mut Vec::new()) {
                Ok(true) => {
                    self.ready.push(rail);
                    State::Ready(self.ready.len() - 1)
                }
                Ok(false) if Instant::now() < deadline => State::Proving(rail, deadline),
                Ok(false) => failed(rail.silence()),
                Err(error) => failed(error),
            };
            self.enter(pair, state);
        }
        Ok(())
    }

    pub fn on_note(&mut self, kind: Kind, body: &[u8]) -> Result<()> {
        let note = RailNote::read_from_bytes(body).map_err(|_| Violation("a malformed note about a rail"))?;
        if kind == Kind::RailWanted {
            return self.serve(note);
        }
        let pair = Pair { ours: note.reader.into(), theirs: note.owner.into() };
        if !matches!(self.states.get(&pair), Some(State::Asked(_))) {
            return Err(Violation("it answered for a rail that was not asked for").into());
        }
        let state = match self.states.remove(&pair) {
            Some(State::Asked(opening)) if kind == Kind::RailOffered => self.prove(opening, &note),
            _ => Err(Error::new(ErrorKind::NoPath, format_args!("the peer cannot connect to {}", note.address))),
        };
        self.enter(pair, state.unwrap_or_else(failed));
        Ok(())
    }

    pub fn fence(&mut self) {
        self.ready.iter_mut().for_each(Rail::fence);
        self.states.clear();
        self.served.clear();
    }

    fn want(&mut self, pair: Pair) -> &State {
        self.states.entry(pair).or_insert_with(|| match open(&self.nics, pair.ours) {
            Ok(opening) => {
                let note = RailNote { reader: pair.ours as u8, owner: pair.theirs as u8, address: opening.address() };
                self.notes.push_back((Kind::RailWanted, note));
                State::Asked(opening)
            }
            Err(error) => failed(error),
        })
    }

    fn enter(&mut self, pair: Pair, state: State) {
        if matches!(state, State::Proving(..)) {
            self.proving.push(pair);
        }
        self.states.insert(pair, state);
    }

    fn prove(&self, opening: Opening, offer: &RailNote) -> Result<State> {
        let rail = opening.connect(&offer.address, &self.path).map_err(broken)?;
        // SAFETY: no memory is involved.
        unsafe { rail.send(0, Segment::default(), true) }?;
        Ok(State::Proving(rail, Instant::now() + PROOF_TIME))
    }

    fn serve(&mut self, note: RailNote) -> Result<()> {
        let pair = Pair { ours: note.owner.into(), theirs: note.reader.into() };
        if pair.ours >= self.nics.get()?.len() || pair.theirs >= self.peer_nics || self.served.contains_key(&pair) {
            return Err(Violation("it asked for a rail twice, or between NICs that do not exist").into());
        }
        let connected = open(&self.nics, pair.ours).and_then(|opening| {
            let address = opening.address();
            let rail = opening.connect(&note.address, &self.path).map_err(broken)?;
            // SAFETY: no memory is involved.
            unsafe { rail.receive(0, Segment::default()) }?;
            Ok((rail, address))
        });
        self.notes.push_back(match &connected {
            Ok((_, address)) => (Kind::RailOffered, RailNote { address: *address, ..note }),
            Err(error) => {
                tracing::warn!(%error, "cannot connect a pair of NICs that the peer asked for");
                (Kind::RailRefused, note)
            }
        });
        self.served.insert(pair, connected.ok().map(|(rail, _)| rail));
        Ok(())
    }
}

#[cfg(test)]
impl Rails {
    /// Makes the rails that the peer has asked for so far deaf, as a fabric that does not join their NICs would.
    pub fn sever_served(&mut self) {
        self.served.values_mut().for_each(|rail| *rail = None);
    }

    /// The pairs that bytes have been read through.
    pub fn pairs_used(&self) -> Vec<(usize, usize)> {
        let is_used = |state: &State| matches!(state, State::Ready(rail) if self.ready[*rail].has_read(1));
        let mut pairs: Vec<_> =
            self.states.iter().filter(|it| is_used(it.1)).map(|it| (it.0.ours, it.0.theirs)).collect();
        pairs.sort_unstable();
        pairs
    }
}

fn open(nics: &Nics, nic: usize) -> Result<Opening> {
    Opening::new(&nics.get()?[nic], 1, None).map_err(broken)
}

fn failed(error: Error) -> State {
    tracing::warn!(%error, "doing without a pair of NICs");
    State::Failed(error)
}
