//! Eight threads that use one context at random, and the check of what they saw against the rules of matching.
//!
//! Each rank's context has three peers: the other rank twice, and itself. Calls time out or are cancelled all the
//! time, so any outcome is allowed for one call, and only the [`history`] as a whole can be wrong.

mod history;
mod worker;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::thread;

use fastrand::Rng;
use history::History;
use worker::{Stage, Worker};

use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

const THREADS: usize = 8;

pub fn scenarios() -> Vec<Scenario> {
    let (host, device) = (&[Mem::Pageable, Mem::Pageable, Mem::LibraryHost], &[Mem::Pageable, Mem::Device, Mem::Pool]);
    let run = |label, rounds: usize, kinds: &'static [Mem; 3]| {
        Scenario::variant(eight_threads_keep_to_the_rules, label, (rounds, kinds)).many_rounds()
    };
    vec![
        run("host", RIG.scaled(3, 1), host),
        run("device", 1, device).gpu().at_full_scale(),
        run("long_host", 200, host).on_request(),
        run("long_device", 100, device).gpu().on_request(),
    ]
}

fn eight_threads_keep_to_the_rules(rank: &Rank, (rounds, kinds): (usize, &[Mem; 3])) {
    // Little credit, so that short messages change between eager and announced.
    let context = context_with(&[("GDRT_EAGER_CREDIT", "64 KiB")]);
    let itself = context.connect_to(&context.address().unwrap()).unwrap();
    let peers = [connect_by_port(rank, &context), connect_by_port(rank, &context), itself];
    let stage = Stage { rank: rank.index, peers, clock: AtomicU64::new(0) };
    let mut random = Rng::with_seed(2 * RIG.seed + rank.index as u64);
    let mut workers = [(); THREADS].map(|()| Worker::new(rank, &stage, kinds, random.fork()));

    // Which outcomes occur depends on timing, so it goes on until all have.
    let (mut round, mut calls, mut unseen) = (0, 0, BTreeSet::from(history::OUTCOMES));
    while rank.gather(round < rounds || !unseen.is_empty()).contains(&true) {
        let mut ours = thread::scope(|scope| {
            let threads = workers.each_mut().map(|worker| scope.spawn(|| worker.run(RIG.scaled(100, 25))));
            threads.into_iter().fold(History::default(), |all, thread| all.and(thread.join().unwrap()))
        });
        rank.meet();
        ours = ours.and(workers[0].take_what_is_left());
        // In turn, since a history does not fit the socket's buffer.
        let theirs: History = if rank.leads() {
            rank.tell(1, &ours);
            rank.hear(1)
        } else {
            (rank.hear(0), rank.tell(0, &ours)).0
        };
        rank.case(format_args!("round {round} of TEST_SEED={}", RIG.seed), || ours.check(&theirs));
        ours.outcomes().for_each(|outcome| _ = unseen.remove(&outcome));
        (round, calls) = (round + 1, calls + ours.len());
    }
    println!("{calls} calls in {round} rounds");
}
