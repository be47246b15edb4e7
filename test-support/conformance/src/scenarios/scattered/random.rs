//! Random pairs of layouts, against a plain loop.

use fastrand::Rng;
use gdr_transport::{ErrorKind, Method, Reason, Transfer};

use super::{Case, pair_for};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let kinds = |label| Scenario::new(any_kinds_of_memory_match).labelled(label);
    let mut all = vec![
        kinds("one_gpu").gpu(),
        kinds("two_gpus").stand_in().shm_only().env_each("CUDA_STAND_IN_GPUS", &["0,1", "1,0"]),
        kinds("mps").stand_in().shm_only().env("CUDA_STAND_IN_MPS", "on"),
        Scenario::new(a_process_sends_to_itself).gpu().ranks(1),
        Scenario::new(a_layout_may_span_chunks_of_virtual_memory).gpu().shm_only(),
    ];
    all.extend(on_every_way(any_layout_matches_any_other));
    all.extend(on_every_way(pieces_may_straddle_chunks));
    all.extend(on_every_way(a_list_may_be_longer_than_the_links_queue));
    all
}

pub(super) fn random_case(random: &mut Rng, longest: usize) -> Case {
    let limit = [40, 3 * KIB, 40 * KIB, longest][random.usize(..4)].min(longest);
    let (len, unit) = (random.usize(1..=limit), 1 << random.usize(..6));
    let source = Picked::random(random, len, unit);
    // One receive in eight is too short.
    let capacity = if random.usize(..8) == 0 { source.len().div_ceil(3) } else { source.len() };
    let unit = if random.bool() { unit } else { 1 << random.usize(..5) };
    Case { target: Picked::random(random, capacity, unit), source, seed: random.u64(..) }
}

/// Passes `rounds` random messages, and returns the reports of those that fitted.
fn pass_random(pair: &Pair, way: Way, random: &mut Rng, rounds: usize, longest: usize) -> Vec<Transfer> {
    let cases: Vec<Case> = (0..rounds).map(|_| random_case(random, longest)).collect();
    let block = way.block(pair, cases.iter().map(|case| case.ours(pair).end()).max().unwrap() + 3 * MARGIN);
    let pass = |case: &Case| {
        let starts = [(); 2].map(|()| MARGIN + [0, 0, 0, 8, 1][random.usize(..5)]);
        let (start, receive_goes_first, ours) = (starts[pair.rank.index], random.bool(), case.ours(pair));
        let name = format!("{} to {}, at {starts:?}", case.source.description, case.target.description);
        pair.rank.case(name, || {
            case.prepare(pair, &block, start);
            let (options, buffer) = (ours.on(&pair.peer), block.part(start..start + ours.end()));
            let before = pair.context().counters().with_layout();
            let start_now = || if pair.rank.leads() { options.send_owned(buffer) } else { options.recv_owned(buffer) };
            let early = (pair.rank.leads() != receive_goes_first).then(start_now);
            pair.rank.meet();
            let result = early.unwrap_or_else(start_now).wait().0;
            if !pair.rank.leads() {
                ours.check(&block, start, &case.source.message(case.seed));
                if ours.len() < case.source.len() {
                    fails_with(ErrorKind::Truncated, result);
                    return None;
                }
            }
            let counted = pair.context().counters().with_layout().messages() - before.messages();
            assert_eq!((result.as_ref().unwrap().len(), counted), (case.source.len(), ours.is_scattered().into()));
            result.ok()
        })
    };
    cases.iter().filter_map(pass).collect()
}

fn seeded(way: Way) -> Rng {
    Rng::with_seed(way.name.bytes().map(u64::from).fold(RIG.seed << 16, u64::wrapping_add))
}

fn any_layout_matches_any_other(rank: &Rank, way: Way) {
    let pair = pair_for(rank, way, &[]);
    pass_random(&pair, way, &mut seeded(way), RIG.scaled(40, 8), RIG.scaled(300 * KIB, 60 * KIB));
    assert_eq!(pair.context().counters().fallbacks(), 0);
}

fn pieces_may_straddle_chunks(rank: &Rank, way: Way) {
    let settings = [TINY_CHUNKS, &[("GDRT_EAGER_LIMIT", "1 KiB")]].concat();
    pass_random(&pair_for(rank, way, &settings), way, &mut seeded(way), RIG.scaled(12, 4), 40 * KIB);
}

fn any_kinds_of_memory_match(rank: &Rank) {
    rank.gpu();
    let (pair, mut random) = (Pair::new(rank), Rng::with_seed(RIG.seed));
    pair.peer.warm_up(gdr_transport::Memory::Device(0)).unwrap();
    for (source, target) in Mem::ALL.iter().flat_map(|source| Mem::ALL.iter().map(move |target| (*source, *target))) {
        let way = Way::new("", &[], source, target);
        let pass = || pass_random(&pair, way, &mut random, RIG.scaled(2, 1), 50 * KIB);
        let transfers = rank.case(format_args!("{source:?} to {target:?}"), pass);
        assert!(transfers.iter().all(|it| it.reason() != Some(Reason::NoKernel)), "{source:?} to {target:?}");
    }
}

fn a_process_sends_to_itself(rank: &Rank) {
    let (context, mut random) = (context_with(&[]), Rng::with_seed(RIG.seed));
    let itself = context.connect_to(&context.address().unwrap()).unwrap();
    let kinds = [Mem::Pageable, Mem::Device, Mem::Pool, Mem::Vmm, Mem::Managed];
    for (from, to) in kinds.iter().flat_map(|from| kinds.iter().map(move |to| (*from, *to))) {
        let source = Picked::random(&mut random, 50 * KIB, 4);
        let target = Picked::random(&mut random, source.len(), 2);
        let [from, to] = [(from, &source), (to, &target)].map(|(mem, it)| Block::new(rank, &context, mem, it.end()));
        from.fill(1, 0..from.len());
        to.clear(0..to.len());
        let receive = target.on(&itself).recv_owned(to.whole());
        source.on(&itself).send(&from.whole()).unwrap();
        finish(receive).unwrap();
        rank.case(format_args!("{:?} to {:?}", from.mem, to.mem), || target.check(&to, 0, &source.message(1)));
    }
}

/// The peer maps each chunk at an address of its own.
fn a_layout_may_span_chunks_of_virtual_memory(rank: &Rank) {
    let pair = Pair::with(rank, IPC_ONLY);
    // Some pieces lie in two chunks.
    let rows = || Picked::subarray(1, &[500, 10_007], &[0, 3], &[500, 9_999]);
    let column = || Picked::subarray(8, &[600, 1024], &[0, 5], &[600, 1]);
    for way in [Way::new("pull", &[], Mem::Vmm, Mem::Pool), Way::new("push", &[], Mem::Pool, Mem::Vmm)] {
        let pairs =
            [(rows(), Picked::whole(rows().len())), (Picked::whole(rows().len()), rows()), (column(), column())];
        for (source, target) in pairs {
            let transfer = rank.case(way.name, || Case { source, target, seed: 3 }.pass(&pair, way));
            assert!(transfer.method() == Method::Direct || transfer.reason() == Some(Reason::PullOnly), "{transfer}");
        }
    }
}

fn a_list_may_be_longer_than_the_links_queue(rank: &Rank, way: Way) {
    let (pair, mut random) = (pair_for(rank, way, &[]), seeded(way));
    let [source, target] = [(); 2].map(|()| Picked::shuffled_blocks(&mut random, 2, RIG.scaled(60_000, 20_000)));
    Case { source, target, seed: 5 }.pass(&pair, way);
}
