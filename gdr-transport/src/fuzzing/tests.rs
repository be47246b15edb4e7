//! A short run of every target, on seeded mutations of its seeds.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;

use super::*;
use crate::protocol::simulation::seeded;

#[global_allocator]
static HEAP: WatchedHeap = WatchedHeap;

/// Puts some bytes in the place of as many, or of some other number.
fn splice() -> impl Strategy<Value = (Index, Option<usize>, Vec<u8>)> {
    let byte = prop_oneof![any::<u8>(), select(&[0, 1, 2, 0x7f, 0x80, 0xff][..]), select(&b"<>/=\"&: \n\x1b"[..])];
    (any::<Index>(), prop::option::weighted(0.3, 0..40usize), prop::collection::vec(byte, 0..5))
}

#[test]
fn every_seed_is_taken() {
    for target in TARGETS {
        target.seeds().iter().for_each(|seed| assert!(target.check(seed), "{}: {}", target.name, seed.escape_ascii()));
    }
}

#[test]
fn mutated_seeds_break_no_property() {
    for target in TARGETS {
        let inputs = (select(target.seeds()), prop::collection::vec(splice(), 1..4));
        let verdicts = std::cell::Cell::new([false; 2]);
        let outcome = TestRunner::new(seeded(1500)).run(&inputs, |(mut input, splices)| {
            for (at, removed, bytes) in splices {
                let at = at.index(input.len() + 1);
                input.splice(at..input.len().min(at + removed.unwrap_or(bytes.len())), bytes);
            }
            let (is_taken, [taken, refused]) = (target.check(&input), verdicts.get());
            verdicts.set([taken || is_taken, refused || !is_taken]);
            Ok(())
        });
        outcome.unwrap_or_else(|error| panic!("{}: {error}", target.name));
        assert_eq!(verdicts.get(), [true; 2], "{}: some must be taken and some refused", target.name);
    }
}

#[test]
#[should_panic = "bytes for 1 of input"]
fn a_parser_that_allocates_by_its_input_is_caught() {
    let check = |input: &[u8]| std::hint::black_box(vec![0u8; usize::from(input[0]) << 12]).is_empty();
    Target { name: "greedy", parsers: vec![Parser { check, seeds: Vec::new }].leak() }.check(&[0, 255]);
}
