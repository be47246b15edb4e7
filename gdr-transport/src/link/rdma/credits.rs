//! Who may fill how many of the other's receive cells. Pure.
//!
//! A frame keeps its cell until it has been delivered. A *note* is about the link itself and is acted on as it arrives,
//! so notes have cells of their own and pass when frames cannot. Every message returns all the credit that is owed.

use crate::protocol::Violation;

/// The cells for each [`Class`].
const LIMITS: [u64; 2] = [28, 4];
pub(super) const CELLS: usize = (LIMITS[0] + LIMITS[1]) as usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Frame,
    Note,
}

/// The low byte of how many cells of each class have been freed. It wraps all the time, so that is no rare event.
pub(super) type Returns = [u8; 2];

/// Totals since the link began.
#[derive(Debug, Clone, Copy, Default)]
struct Account {
    sent: u64,
    returned: u64,
    arrived: u64,
    freed: u64,
    /// What the peer has been told of `freed`.
    told: u64,
}

#[derive(Debug, Default)]
pub(super) struct Credits {
    accounts: [Account; 2],
    /// The peer is waiting to hear of a freed cell.
    is_urgent: bool,
}

impl Credits {
    /// The last note must return a note's credit. Otherwise both sides could run out, each owing the other.
    pub fn can_send(&self, class: Class) -> bool {
        let account = &self.accounts[class as usize];
        let kept = class == Class::Note && account.freed == account.told;
        account.sent - account.returned + u64::from(kept) < LIMITS[class as usize]
    }

    /// Pays for a message, and gives what its header must say.
    pub fn spend(&mut self, class: Class) -> Returns {
        self.accounts[class as usize].sent += 1;
        self.is_urgent = false;
        self.accounts.each_mut().map(|account| {
            account.told = account.freed;
            account.told as u8
        })
    }

    pub fn on_arrival(&mut self, class: Class, returns: Returns) -> Result<(), Violation> {
        let account = &mut self.accounts[class as usize];
        account.arrived += 1;
        if account.arrived - account.told > LIMITS[class as usize] {
            return Err(Violation("it sent more than it had credit for"));
        }
        for (account, low_byte) in self.accounts.iter_mut().zip(returns) {
            let returned = account.returned + u64::from(low_byte.wrapping_sub(account.returned as u8));
            if returned > account.sent {
                return Err(Violation("it returned credit that was not spent"));
            }
            account.returned = returned;
        }
        Ok(())
    }

    pub fn free(&mut self, class: Class, is_urgent: bool) {
        self.accounts[class as usize].freed += 1;
        self.is_urgent |= is_urgent;
    }

    /// Has the next note go out whatever is owed.
    pub fn hurry(&mut self) {
        self.is_urgent = true;
    }

    /// Whether what is owed is worth a note. It takes two notes to cause one, so an exchange of them dies out.
    pub fn is_return_due(&self) -> bool {
        self.is_urgent || self.accounts.iter().zip(LIMITS).any(|(it, limit)| it.freed - it.told >= limit / 2)
    }

    /// How many of our messages the peer has yet to return the credit for. At most [`CELLS`].
    pub fn unreturned(&self) -> u64 {
        self.accounts.iter().map(|account| account.sent - account.returned).sum()
    }

    /// How many of our frames the peer has finished with. It does so in order.
    pub fn frames_returned(&self) -> u64 {
        self.accounts[Class::Frame as usize].returned
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Default)]
    struct Side {
        credits: Credits,
        /// Frames and notes that it has yet to send.
        wanted: [u32; 2],
        on_the_way: VecDeque<(Class, Returns)>,
        undelivered: u32,
    }

    /// Lets the first side take one kind of step, and tells whether it could.
    fn step([side, peer]: [&mut Side; 2], action: u8) -> bool {
        let class = if action == 0 { Class::Frame } else { Class::Note };
        let wanted = &mut side.wanted[class as usize];
        match action {
            0 | 1 if side.credits.can_send(class) && (*wanted > 0 || action == 1 && side.credits.is_return_due()) => {
                *wanted = wanted.saturating_sub(1);
                peer.on_the_way.push_back((class, side.credits.spend(class)));
                assert!(peer.on_the_way.len() + peer.undelivered as usize <= CELLS);
            }
            2 if let Some((class, returns)) = side.on_the_way.pop_front() => {
                side.credits.on_arrival(class, returns).unwrap();
                if class == Class::Note { side.credits.free(class, false) } else { side.undelivered += 1 }
            }
            3 if side.undelivered > 0 => {
                side.undelivered -= 1;
                side.credits.free(Class::Frame, side.undelivered.is_multiple_of(5));
            }
            _ => return false,
        }
        true
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_schedule_sends_everything_and_falls_silent(
            start in prop::sample::select(vec![0, (1 << 16) - 9, (1 << 31) - 9, (1u64 << 32) - 9]),
            wanted in prop::array::uniform2([0..300u32, 0..20u32]),
            schedule in prop::collection::vec((any::<bool>(), 0..4u8, 1..8), 0..200),
        ) {
            let account = Account { sent: start, returned: start, arrived: start, freed: start, told: start };
            let credits = || Credits { accounts: [account; 2], is_urgent: false };
            let [mut a, mut b] = wanted.map(|wanted| Side { credits: credits(), wanted, ..Default::default() });
            let mut act = |first, action| step(if first { [&mut a, &mut b] } else { [&mut b, &mut a] }, action);
            for (first, action, times) in schedule {
                (0..times).for_each(|_| _ = act(first, action));
            }
            let fell_silent = (0..10_000).any(|_| (0..8).filter(|turn| act(turn % 2 == 0, turn / 2)).count() == 0);
            prop_assert!(fell_silent && !a.credits.is_return_due() && !b.credits.is_return_due());
            prop_assert_eq!([a.wanted, b.wanted], [[0; 2]; 2]);
        }
    }

    #[test]
    fn a_peer_that_overspends_or_invents_credit_is_caught() {
        assert!(Credits::default().on_arrival(Class::Note, [1, 0]).is_err());
        let mut credits = Credits::default();
        let admitted = (0..100).take_while(|_| credits.on_arrival(Class::Frame, [0, 0]).is_ok()).count();
        assert_eq!(admitted as u64, LIMITS[0]);
    }
}
