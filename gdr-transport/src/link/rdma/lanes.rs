//! Which rails carry a piece, and reading it through them.

use smallvec::SmallVec;

use super::pairing::{Pair, Pairs, Sender};
use super::rails::{Rails, State};
use super::wire::{Key, nics_of};
use crate::layout::View;
use crate::verbs::{MemoryRegion, RemoteSegment};

/// A shorter piece takes one rail.
const STRIPING_MIN_LEN: usize = 256 << 10;
const STRIPE_GRANULE: usize = 4096;

/// A rail, and the keys of a piece and its target at the two ends.
pub(super) struct Lane<'a> {
    rail: usize,
    target: &'a MemoryRegion,
    source_key: u32,
}

pub(super) type Lanes<'a> = SmallVec<[Lane<'a>; 8]>;

pub(super) enum Choice<'a> {
    Lanes(Lanes<'a>),
    Connecting,
    /// No pair of NICs joins the two buffers, or every one that could has failed.
    Unreachable,
}

/// For each rail that has a part in some read, its ticket.
pub(super) struct Tickets(SmallVec<[(usize, u64); 2]>);

impl Rails {
    /// The lanes for a piece of `len` bytes.
    pub fn choose<'a>(&mut self, targets: &[(usize, &'a MemoryRegion)], sources: &[Key], len: usize) -> Choice<'a> {
        let (ours, theirs) = (targets.iter().fold(0, |nics, (nic, _)| nics | 1 << nic), nics_of(sources));
        let lane = |pair: Pair, rail| {
            let (_, target) = targets.iter().find(|(nic, _)| *nic == pair.ours).expect("the pair is among them");
            let source = sources.iter().find(|key| usize::from(key.nic) == pair.theirs).expect("so is its other end");
            Lane { rail, target, source_key: source.key.get() }
        };
        loop {
            let (mut lanes, mut is_connecting) = (Lanes::new(), false);
            let wanted = self.pairs_to_want(ours, theirs, len);
            for &pair in &wanted {
                match *self.want(pair) {
                    State::Ready(rail) => lanes.push(lane(pair, rail)),
                    State::Asked(_) | State::Connecting | State::Proving(..) => is_connecting = true,
                    State::Failed => {}
                }
            }
            if wanted.is_empty() {
                return Choice::Unreachable;
            } else if lanes.len() == wanted.len() {
                return Choice::Lanes(lanes);
            } else if is_connecting {
                return Choice::Connecting;
            }
            // A pair has just failed, and is not wanted again.
        }
    }

    fn pairs_to_want(&self, ours: u64, theirs: u64, len: usize) -> Pairs {
        let pairing = &self.pairing;
        let has_failure = pairing.has_failure(ours, theirs);
        // After a failure, what is known to work will do, since each pair that leads nowhere takes seconds to tell.
        let candidates = pairing.usable(ours, theirs).filter(|pair| !has_failure || self.is_ready(*pair));
        let best = if len >= STRIPING_MIN_LEN {
            pairing.stripes(candidates)
        } else {
            pairing.best(candidates, Sender::Peer).into_iter().collect()
        };
        // For the same reason, if nothing is known to work, all that are likely to are asked for at once.
        if best.is_empty() { pairing.likeliest(ours, theirs) } else { best }
    }

    /// The one NIC to register a host buffer with for a single message. The peer chooses its own end of the same pair.
    pub fn nic_for_host_buffer(&self, sender: Sender, peer_is_on_device: bool) -> usize {
        let pairing = &self.pairing;
        let best = |theirs| pairing.best(pairing.usable(pairing.ours.all() & !self.unreachable_nics, theirs), sender);
        let to_its_gpu = if peer_is_on_device { best(pairing.theirs.home.nics()) } else { None };
        to_its_gpu.or_else(|| best(pairing.theirs.all())).unwrap_or(self.first_pair()).ours
    }

    /// For `explain`: how messages travel if the two ranks' own NICs have no way to each other.
    pub fn detour(&self) -> Option<String> {
        let pairing = &self.pairing;
        let (ours, theirs) = (pairing.ours.home, pairing.theirs.home);
        if !pairing.has_no_way(ours.nics(), theirs.nics()) {
            return None;
        }
        let via = pairing.best(pairing.usable(pairing.ours.all(), pairing.theirs.all()), Sender::We)?;
        let address = |nic: usize| pairing.theirs.cards[nic].address();
        Some(format!(
            "no rail joins {}, which is nearest here, and {}, which is nearest at the peer: sends go from {} to {}, and \
             device memory is staged at an end whose nearest card is not on that rail",
            self.nics.at(ours.first()),
            address(theirs.first()),
            self.nics.at(via.ours),
            address(via.theirs),
        ))
    }

    /// Queues an equal stripe on each lane, with a read for each run that is contiguous at both ends.
    ///
    /// # Safety
    /// `into` stays registered and unused until it has been read, or the fence.
    pub unsafe fn read(&mut self, lanes: &[Lane<'_>], into: &View, from: &View) -> Tickets {
        let mut tickets = SmallVec::new();
        let stripe = into.len().div_ceil(lanes.len()).next_multiple_of(STRIPE_GRANULE);
        for (lane, at) in lanes.iter().zip((0..into.len()).step_by(stripe)) {
            let [into, from] = [into, from].map(|view| view.part(at, stripe.min(view.len() - at)));
            let rail = self.rail_mut(lane.rail);
            let ticket = into.copies_from(&from).fold(0, |_, (target, source)| {
                let source = RemoteSegment { address: source.address as u64, key: lane.source_key };
                // SAFETY: the caller's promise.
                unsafe { rail.read(lane.target.segment(target), source) }
            });
            tickets.push((lane.rail, ticket));
        }
        Tickets(tickets)
    }

    pub fn has_read(&self, Tickets(tickets): &Tickets) -> bool {
        tickets.iter().all(|&(rail, ticket)| self.rail(rail).has_read(ticket))
    }

    /// Whether a stripe was on a rail that has been fenced since.
    pub fn has_lost(&self, Tickets(tickets): &Tickets) -> bool {
        tickets.iter().any(|&(rail, ticket)| self.rail(rail).has_lost(ticket))
    }

    /// Whether no stripe is still writing to the target.
    pub fn is_over(&self, Tickets(tickets): &Tickets) -> bool {
        tickets.iter().all(|&(rail, ticket)| self.rail(rail).has_read(ticket) || self.rail(rail).has_lost(ticket))
    }
}
