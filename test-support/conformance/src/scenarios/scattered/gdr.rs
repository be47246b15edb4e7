//! Layouts over `rdma`, where a network card reads long pieces in place.

use fastrand::Rng;
use gdr_transport::{BufferList, ErrorKind, Link, Path, Reason};

use super::random::random_case;
use super::{Case, pair_for};
use crate::harness::{Feature, RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        Scenario::new(long_pieces_go_in_place_and_short_ones_are_packed),
        Scenario::new(any_pieces_go_in_place_if_staging_is_forbidden),
        Scenario::new(a_list_of_buffers_needs_staging),
    ];
    all.into_iter().map(|scenario| scenario.gpu().needs(Feature::Gdr).over(&[Link::Rdma])).collect()
}

/// The pieces of the two sides have different lengths. The first message takes two frames, and the others two slots.
fn long_pieces_go_in_place_and_short_ones_are_packed(rank: &Rank) {
    let pair = pair_for(rank, Way::GDR, &[]);
    let blocks = |piece, len| Picked::shuffled_blocks(&mut Rng::with_seed(RIG.seed), piece, len / piece);
    let side = |kind, len| match kind {
        "pages" | "host" => blocks(4200, len),
        "rows" => Picked::subarray(1, &[len / 7000, 7003], &[0, 1], &[len / 7000, 7000]),
        "short" => blocks(600, len),
        _ => Picked::whole(len),
    };
    let pairs = [["pages", "rows"], ["pages", "short"], ["short", "pages"], ["whole", "pages"], ["rows", "host"]];
    for kinds in pairs {
        let len = 4200 * if kinds == pairs[0] { 260 } else { 30 };
        let [source, target] = kinds.map(|kind| if kind == "host" { Mem::Pageable } else { Mem::Device });
        let (case, before) =
            (Case { source: side(kinds[0], len), target: side(kinds[1], len), seed: 4 }, pair.context().counters());
        let transfer = rank.case(format_args!("{kinds:?}"), || case.pass(&pair, Way::new("", &[], source, target)));
        let staged = pair.context().counters().staged_bytes() - before.staged_bytes();
        let expected = if kinds[rank.index] == "short" {
            (Path::Staged, Some(Reason::Scattered), len)
        } else {
            (Path::Gdr, None, 0)
        };
        assert_eq!((transfer.path(), transfer.reason(), staged as usize), expected, "{kinds:?}");
    }
}

fn any_pieces_go_in_place_if_staging_is_forbidden(rank: &Rank) {
    let (pair, mut random) = (Pair::with(rank, GDR_ONLY), Rng::with_seed(RIG.seed));
    for case in (0..8).map(|_| random_case(&mut random, 2 * KIB)) {
        let block = case.block(&pair, Way::GDR);
        let (options, buffer) = (case.ours(&pair).on(&pair.peer), case.buffer(&pair, &block));
        let receive = (!rank.leads()).then(|| options.recv_owned(buffer));
        rank.meet();
        let result = receive.map_or_else(|| options.synchronous().send(&buffer), finish);
        let transfer = result.or_else(|error| error.transfer().ok_or(error)).unwrap();
        rank.case(format_args!("{} to {}", case.source.description, case.target.description), || {
            assert_eq!(transfer.path(), Path::Gdr);
            case.check(&pair, &block);
        });
    }
}

fn a_list_of_buffers_needs_staging(rank: &Rank) {
    let pair = Pair::with(rank, GDR_ONLY);
    let blocks = [(); 2].map(|()| pair.alloc(Mem::Device, 64 * KIB));
    let mut list = BufferList::new(blocks.iter().map(Block::whole));
    let result = if rank.leads() { pair.peer.send(&list) } else { pair.peer.recv(&mut list) };
    assert_eq!(fails_with(ErrorKind::NoPath, result).reason(), Some(Reason::Scattered));
}
