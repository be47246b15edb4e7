//! Matching under more masks than there are indexes: its results, and its work as counted by the buckets.

use proptest::prelude::*;

use super::buckets::STEPS;
use super::simulation::seeded;
use super::{Envelope, Filter, Matcher, PeerId};

const PEER: PeerId = PeerId::new(1, 0);
const WAITING: u64 = 4000;

/// A search of the whole queue would take half of `WAITING` steps for each match.
const MAX_STEPS_FOR_A_MATCH: u64 = 200;

fn envelope(number: u64) -> Envelope {
    Envelope { peer: PEER, tag: number << 32, word: 0, len: 0 }
}

/// Every mask has the upper half of the tag, so a filter takes only the message of its own number.
fn filter(number: u64, masks: u64) -> Filter {
    let lower_half = (number % masks).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    Filter::new(Some(PEER), number << 32, u64::MAX << 32 | lower_half)
}

fn assert_quick(case: &str, mut match_one: impl FnMut(u64)) {
    STEPS.set(0);
    (0..WAITING).rev().for_each(&mut match_one);
    let steps = STEPS.get() / WAITING;
    assert!(steps <= MAX_STEPS_FOR_A_MATCH, "{case}: {steps} steps for each match");
}

fn with_messages() -> Matcher<u64, u64> {
    let mut matcher = Matcher::default();
    for number in 0..WAITING {
        matcher.add_message(envelope(number), number);
    }
    matcher
}

fn receive(matcher: &mut Matcher<u64, u64>, filter: Filter) -> u64 {
    let key = matcher.find_message(filter).unwrap();
    matcher.take_message(key).1
}

#[test]
fn messages_are_found_quickly_under_any_number_of_masks() {
    for masks in [1, 16, 17, 100, WAITING] {
        let mut matcher = with_messages();
        // The index by peer alone could serve every filter, but only as one long list.
        assert_eq!(matcher.messages_from(PEER).count() as u64, WAITING);
        assert_quick(&format!("{masks} masks"), |number| {
            assert_eq!(receive(&mut matcher, filter(number, masks)), number);
        });
    }
}

#[test]
fn masks_that_are_no_longer_used_do_not_slow_a_new_one_for_long() {
    let mut matcher = with_messages();
    for bit in 0..32 {
        assert_eq!(matcher.find_message(Filter::new(Some(PEER), 1 << bit, 1 << bit)), None);
    }
    assert_quick("a new mask", |number| assert_eq!(receive(&mut matcher, filter(number, 1)), number));
}

#[test]
fn receives_are_found_quickly_under_any_number_of_masks() {
    for masks in [1, 64, 65, 1000, WAITING] {
        let mut matcher = Matcher::<u64, u64>::default();
        for number in 0..WAITING {
            matcher.post(filter(number, masks), number);
        }
        assert_quick(&format!("{masks} masks"), |number| {
            let key = matcher.find_receive(&envelope(number)).unwrap();
            assert_eq!(matcher.take_receive(key), number);
        });
    }
}

fn any_peer() -> impl Strategy<Value = PeerId> {
    (0..3usize).prop_map(|index| PeerId::new(index as u64 + 1, index))
}

fn any_envelope() -> impl Strategy<Value = Envelope> {
    (any_peer(), 0..1024u64).prop_map(|(peer, tag)| Envelope { peer, tag, word: 0, len: 0 })
}

fn any_filter() -> impl Strategy<Value = Filter> {
    (prop::option::of(any_peer()), 0..1024u64, 0..1024u64).prop_map(|(peer, tag, mask)| Filter::new(peer, tag, mask))
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn shared_indexes_give_the_oldest_message(
        rounds in prop::collection::vec((prop::collection::vec(any_envelope(), 0..4), any_filter()), 1500),
    ) {
        let (mut matcher, mut model) = (Matcher::<(), ()>::default(), Vec::new());
        for (envelopes, filter) in rounds {
            model.extend(envelopes.into_iter().map(|envelope| (envelope, matcher.add_message(envelope, ()))));
            let oldest = model.iter().position(|(envelope, _)| filter.takes(envelope)).map(|at| model.remove(at).1);
            prop_assert_eq!(matcher.find_message(filter), oldest);
            if let Some(key) = oldest {
                matcher.take_message(key);
            }
        }
    }

    #[test]
    fn shared_indexes_give_the_oldest_receive(
        rounds in prop::collection::vec((prop::collection::vec(any_filter(), 0..4), any_envelope()), 1500),
    ) {
        let (mut matcher, mut model) = (Matcher::<(), ()>::default(), Vec::new());
        for (filters, envelope) in rounds {
            model.extend(filters.into_iter().map(|filter| (filter, matcher.post(filter, ()))));
            let oldest = model.iter().position(|(filter, _)| filter.takes(&envelope)).map(|at| model.remove(at).1);
            prop_assert_eq!(matcher.find_receive(&envelope), oldest);
            if let Some(key) = oldest {
                matcher.take_receive(key);
            }
        }
    }
}

#[test]
fn messages_come_back_quickly_and_in_their_old_order() {
    let any = Filter::new(Some(PEER), 0, 0);
    let in_order: fn(u64) -> u64 = |number| WAITING - 1 - number;
    let in_reverse = |number| number;
    let scattered = |number| number * 1237 % WAITING;
    for (case, order) in [("in order", in_order), ("in reverse", in_reverse), ("scattered", scattered)] {
        let mut matcher = with_messages();
        // This builds an index, which the messages have to find their places in too.
        assert_eq!(matcher.messages_from(PEER).count() as u64, WAITING);
        let take = |_| {
            let key = matcher.find_message(any).unwrap();
            (matcher.arrival_of(key), matcher.take_message(key).1)
        };
        let taken: Vec<_> = (0..WAITING).map(take).collect();
        let mut restore = |turn| {
            let (arrival, number) = taken[order(turn) as usize];
            matcher.restore(arrival, envelope(number), number);
        };
        if case == "scattered" {
            (0..WAITING).for_each(&mut restore)
        } else {
            assert_quick(case, restore)
        }
        assert!(matcher.messages_from(PEER).map(|(_, number)| *number).eq(0..WAITING), "{case}, in the index");
        assert!((0..WAITING).all(|number| receive(&mut matcher, any) == number), "{case}");
    }
}
