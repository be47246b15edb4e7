//! Which messages have got through, and which must be sent again after a change of rail. Pure.
//!
//! A card's acknowledgement does not show that the peer has seen a message, since the completion may go down with the
//! rail. So the peer says how many it has taken in. The rest are the latest, and their credit is still out: there are
//! at most [`CELLS`], and the ring of send cells still holds them.

use std::ops::Range;

use super::credits::CELLS;
use crate::protocol::Violation;

/// In a burst of frames, one in this many asks for a completion.
const SIGNAL_INTERVAL: u64 = 8;

/// Totals of messages since the link began.
#[derive(Debug)]
pub(super) struct Sequence {
    posted: u64,
    /// Up to the last that asked for a completion, and up to the last that got one.
    signalled: u64,
    completed: u64,
    /// What `posted` may grow to; 0 while paused.
    limit: u64,
    arrived: u64,
}

impl Sequence {
    pub fn starting_at(count: u64) -> Self {
        Self { posted: count, signalled: count, completed: count, limit: count + CELLS as u64, arrived: count }
    }

    pub fn has_room(&self) -> bool {
        self.posted < self.limit
    }

    /// Gives the next message's number, and whether it is to ask for a completion. One on its own does, since learning
    /// of its fate would otherwise take another.
    pub fn post(&mut self, wants_completion: bool) -> (u64, bool) {
        self.posted += 1;
        let signalled =
            wants_completion || self.signalled == self.completed || self.posted - self.signalled >= SIGNAL_INTERVAL;
        if signalled {
            self.signalled = self.posted;
        }
        (self.posted - 1, signalled)
    }

    /// The message with this number, and all before it, have reached the peer's NIC.
    pub fn on_sent(&mut self, number: u64) {
        self.completed = number + 1;
        self.limit = self.completed + CELLS as u64;
    }

    pub fn on_arrival(&mut self) {
        self.arrived += 1;
    }

    /// Whether a burst has ended with messages that no completion will report.
    pub fn has_silent_tail(&self) -> bool {
        self.completed == self.signalled && self.signalled < self.posted
    }

    /// Whether all that was sent has reached the peer's NIC, by a rail that is still in use.
    pub fn is_delivered(&self) -> bool {
        self.limit == self.posted + CELLS as u64
    }

    /// Stops sending, and gives what the peer needs to [`resume`](Self::resume): the low bits of how many have arrived.
    pub fn pause(&mut self) -> u32 {
        self.limit = 0;
        self.arrived as u32
    }

    /// The numbers of the messages to send again, each with a completion. `unreturned` is the credit that is out.
    pub fn resume(&mut self, arrived: u32, unreturned: u64) -> Result<Range<u64>, Violation> {
        let missing = u64::from((self.posted as u32).wrapping_sub(arrived));
        if missing > unreturned {
            return Err(Violation("it asks again for messages that it has had, or that were never sent"));
        }
        (self.completed, self.signalled) = (self.posted - missing, self.posted);
        self.limit = self.completed + CELLS as u64;
        Ok(self.completed..self.posted)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::credits::{Class, Credits, Returns};
    use super::*;

    /// A note, or a frame with its place among the frames.
    type Message = (Option<u32>, Returns);

    enum Packet {
        /// With its number, if it asks for a completion.
        Message(Message, Option<u64>),
        Resume(u32),
    }

    enum Completion {
        Sent(u64),
        Arrived(Packet),
    }

    /// One end of the first rail, and then of the spare.
    #[derive(Default)]
    struct End {
        leaving: VecDeque<Packet>,
        completions: VecDeque<Completion>,
    }

    struct Side {
        sequence: Sequence,
        credits: Credits,
        ring: [Message; CELLS],
        ends: [End; 2],
        rail: usize,
        /// Totals of frames.
        wanted: u32,
        sent: u32,
        taken_in: u32,
        delivered: u32,
    }

    impl Side {
        fn new(start: u64, wanted: u32) -> Self {
            let (sequence, credits, ends) = (Sequence::starting_at(start), Credits::default(), Default::default());
            let ring = [(None, [0; 2]); CELLS];
            Self { sequence, credits, ring, ends, rail: 0, wanted, sent: 0, taken_in: 0, delivered: 0 }
        }

        fn send(&mut self, class: Class) -> bool {
            let is_due = match class {
                Class::Frame => self.sent < self.wanted,
                Class::Note => self.credits.is_return_due() || self.sequence.has_silent_tail(),
            };
            let goes = is_due && self.sequence.has_room() && self.credits.can_send(class);
            if goes {
                let frame = (class == Class::Frame).then_some(self.sent);
                self.sent += u32::from(frame.is_some());
                let (number, signalled) = self.sequence.post(class == Class::Note);
                self.ring[number as usize % CELLS] = (frame, self.credits.spend(class));
                self.transmit(number, signalled);
            }
            goes
        }

        fn transmit(&mut self, number: u64, signalled: bool) {
            let packet = Packet::Message(self.ring[number as usize % CELLS], signalled.then_some(number));
            self.ends[self.rail].leaving.push_back(packet);
        }

        /// Whatever is on the first rail, or unseen in its queue, is lost.
        fn change_rail(&mut self) -> bool {
            let is_new = std::mem::replace(&mut self.rail, 1) == 0;
            if is_new {
                self.ends[1].leaving.push_back(Packet::Resume(self.sequence.pause()));
            }
            is_new
        }

        fn poll(&mut self, rail: usize) -> bool {
            let Some(completion) = self.ends[rail].completions.pop_front() else { return false };
            match completion {
                Completion::Sent(number) => self.sequence.on_sent(number),
                Completion::Arrived(Packet::Message((frame, returns), _)) => {
                    self.sequence.on_arrival();
                    self.credits.on_arrival(frame.map_or(Class::Note, |_| Class::Frame), returns).unwrap();
                    match frame {
                        Some(frame) => assert_eq!(frame, std::mem::replace(&mut self.taken_in, frame + 1)),
                        None => self.credits.free(Class::Note, false),
                    }
                }
                Completion::Arrived(Packet::Resume(arrived)) => {
                    self.change_rail();
                    let again = self.sequence.resume(arrived, self.credits.unreturned()).unwrap();
                    again.for_each(|number| self.transmit(number, true));
                }
            }
            true
        }
    }

    const ACTIONS: u8 = 7;

    /// Lets the first side take one kind of step, and tells whether it could.
    fn step([side, peer]: [&mut Side; 2], action: u8) -> bool {
        let rail = side.rail;
        match action {
            0 => side.send(Class::Frame),
            1 => side.send(Class::Note),
            2 => side.poll(rail),
            3 => side.poll(1),
            4 if side.delivered < side.taken_in => {
                side.delivered += 1;
                side.credits.free(Class::Frame, side.delivered.is_multiple_of(5));
                true
            }
            // The packet may land just before the peer gives the rail up, and its acknowledgement get back or not.
            5 | 6 if let Some(packet) = side.ends[rail].leaving.pop_front() => {
                if let Packet::Message(_, Some(number)) = packet
                    && (action == 5 || peer.rail == rail)
                {
                    side.ends[rail].completions.push_back(Completion::Sent(number));
                }
                peer.ends[rail].completions.push_back(Completion::Arrived(packet));
                true
            }
            ACTIONS => side.change_rail(),
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn wherever_the_rail_is_lost_each_frame_arrives_once_and_in_order(
            start in prop::sample::select(vec![0, (1u64 << 32) - 20]),
            wanted in prop::array::uniform2(0..150u32),
            mut schedule in prop::collection::vec((any::<bool>(), 0..ACTIONS, 1..40), 1..100),
            losses in prop::collection::vec((any::<prop::sample::Index>(), any::<bool>()), 1..3),
        ) {
            for (place, first) in losses {
                schedule.insert(place.index(schedule.len()), (first, ACTIONS, 1));
            }
            let [mut a, mut b] = wanted.map(|wanted| Side::new(start, wanted));
            let mut act = |first, action| step(if first { [&mut a, &mut b] } else { [&mut b, &mut a] }, action);
            for (first, action, times) in schedule {
                (0..times).for_each(|_| _ = act(first, action));
            }
            let fell_silent =
                (0..10_000).any(|_| (0..2 * ACTIONS).filter(|turn| act(turn % 2 == 0, turn / 2)).count() == 0);
            prop_assert!(fell_silent && a.rail == 1 && b.rail == 1);
            prop_assert_eq!([b.delivered, a.delivered], wanted);
        }
    }

    #[test]
    fn a_count_that_cannot_be_true_is_refused() {
        let mut sequence = Sequence::starting_at(100);
        (0..5).for_each(|_| _ = sequence.post(false));
        sequence.pause();
        for arrived in [106, 99, 0, u32::MAX] {
            assert!(sequence.resume(arrived, 5).is_err() && !sequence.has_room(), "{arrived}");
        }
        assert_eq!(sequence.resume(100, 5), Ok(100..105));
    }
}
