//! One message meets its receive while many others wait, under eight masks.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};

use crate::protocol::{Envelope, Filter, Matcher, PeerId};

const WAITING: [u64; 4] = [0, 10, 1000, 100_000];
const MASKS: u64 = 8;
const PEER: PeerId = PeerId::new(1, 0);

/// Each mask ignores some of the tag's low bits, so only the message of the same number matches.
fn filter(number: u64) -> Filter {
    Filter::new(Some(PEER), number << MASKS, u64::MAX << (number % MASKS))
}

fn envelope(number: u64) -> Envelope {
    Envelope { peer: PEER, tag: number << MASKS, word: 0, len: 8 }
}

/// `step` is given a new number each time, so that it does not keep to one place in a table.
fn measure(
    criterion: &mut Criterion,
    name: &str,
    add_waiting: impl Fn(&mut Matcher<u64, u64>, u64),
    step: impl Fn(&mut Matcher<u64, u64>, u64) -> u64,
) {
    let mut group = criterion.benchmark_group(name);
    for waiting in WAITING {
        let (mut matcher, mut number) = (Matcher::default(), waiting);
        (0..waiting).for_each(|number| add_waiting(&mut matcher, number));
        group.bench_function(BenchmarkId::from_parameter(waiting), |bencher| {
            bencher.iter(|| {
                number += 1;
                assert_eq!(step(&mut matcher, black_box(number)), number);
            });
        });
    }
}

pub fn posted(criterion: &mut Criterion) {
    let post = |matcher: &mut Matcher<_, _>, number| _ = matcher.post(filter(number), number);
    measure(criterion, "receives posted", post, |matcher, number| {
        post(matcher, number);
        let key = matcher.find_receive(&envelope(number)).expect("it was just posted");
        matcher.take_receive(key)
    });
}

pub fn unexpected(criterion: &mut Criterion) {
    let keep = |matcher: &mut Matcher<_, _>, number| _ = matcher.add_message(envelope(number), number);
    measure(criterion, "messages unexpected", keep, |matcher, number| {
        keep(matcher, number);
        let key = matcher.find_message(filter(number)).expect("it has just come");
        matcher.take_message(key).1
    });
}
