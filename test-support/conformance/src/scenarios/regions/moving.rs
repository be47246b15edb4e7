//! Gets and puts that succeed.

use std::time::Duration;

use cudarc::driver::CudaContext;
use fastrand::Rng;
use gdr_transport::{Access, Layout, Path, Remote, Result, Transfer};
use gpu_kit::pattern;

use super::{Kind, Side, pair_for, share};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;
use crate::scenarios::typed::{delay, kernel_stream};

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(more_than_the_window_may_be_outstanding),
        Scenario::new(a_layout_may_be_longer_than_the_links_queue),
        Scenario::new(streams_that_wait_hold_up_neither_side).gpu(),
        Scenario::new(a_slice_is_exposed_after_its_stream_and_stays_in_use).gpu(),
        Scenario::new(the_owners_copies_wait_for_the_work_on_a_slice).ranks(1).gpu(),
        Scenario::new(a_put_waits_for_its_stream).gpu(),
    ];
    all.extend(on_every_way(any_layout_matches_any_other));
    all.push(on_device_ways(a_cache_that_is_mapped_takes_new_pages));
    all.extend(on_every_way(contiguous_bytes_take_the_path_of_a_message));
    all
}

/// Gets into `block`, or puts from it, by the blocking, the owned or the scoped call.
fn access(
    pair: &Pair,
    kind: Kind,
    remote: &Remote,
    (ours, theirs): (&Picked, &Picked),
    block: &Block,
    round: u64,
) -> Result<Transfer> {
    let options = remote.at(MARGIN).notify(7).word(round);
    let options = theirs.layout.as_ref().map_or(options, |layout| options.layout(layout));
    let options = ours.layout.as_ref().map_or(options, |layout| options.local_layout(layout));
    let mut buffer = block.part(MARGIN..MARGIN + ours.end());
    match (kind, round % 3) {
        (Kind::Get, 0) => options.get(&mut buffer),
        (Kind::Get, 1) => options.get_owned(buffer).wait().0,
        (Kind::Get, _) => pair.context().scope(|scope| options.start_get(scope, &mut buffer).wait()),
        (Kind::Put, 0) => options.put(&buffer),
        (Kind::Put, 1) => options.put_owned(buffer).wait().0,
        (Kind::Put, _) => pair.context().scope(|scope| options.start_put(scope, &buffer).wait()),
    }
}

/// A source and a target that pick as many bytes.
fn random_pair(random: &mut Rng) -> [Picked; 2] {
    let (limit, unit) = ([40, 3 * KIB, RIG.scaled(200 * KIB, 50 * KIB)][random.usize(..3)], 1 << random.usize(..6));
    let len = random.usize(1..=limit);
    let first = Picked::random(random, len, unit);
    let pieces = (1..=64).filter(|count| first.len().is_multiple_of(*count)).max().unwrap();
    let second = match random.usize(..3) {
        0 => Picked::whole(first.len()),
        1 => Picked::shuffled_blocks(random, first.len() / pieces, pieces),
        _ => Picked::subarray(1, &[pieces, first.len() / pieces + 3], &[0, 2], &[pieces, first.len() / pieces]),
    };
    if random.bool() { [first, second] } else { [second, first] }
}

/// The owner makes no call until the access has returned, and then finds the notification at once.
fn any_layout_matches_any_other(rank: &Rank, way: Way) {
    let pair = pair_for(rank, way, &[]);
    let mut random = Rng::with_seed(way.name.bytes().map(u64::from).fold(RIG.seed << 16, u64::wrapping_add));
    for kind in Kind::BOTH {
        let cases: Vec<_> = (0..RIG.scaled(12, 4)).map(|_| random_pair(&mut random)).collect();
        let block = way.block(&pair, cases.iter().map(|it| it[rank.index].end()).max().unwrap() + 2 * MARGIN);
        let (side, served) = (share(&pair, kind, block.whole()), pair.context().counters().served().messages());
        for (round, case @ [source, target]) in (0..).zip(&cases) {
            rank.case(format_args!("{kind:?} of {} to {}", source.description, target.description), || {
                if rank.leads() {
                    block.fill(round, MARGIN..MARGIN + source.end());
                } else {
                    block.clear(0..block.len());
                }
                rank.meet();
                if let Side::Caller(remote) = &side {
                    let picked = (&case[rank.index], &case[1 - rank.index]);
                    assert_eq!(access(&pair, kind, remote, picked, &block, round).unwrap().len(), source.len());
                }
                rank.meet();
                if !rank.leads() {
                    target.check(&block, MARGIN, &source.message(round));
                }
                if let Side::Owner(_) = side {
                    let notification = pair.peer.tag(7).timeout(Duration::ZERO).recv(&mut [0u8]).unwrap();
                    assert_eq!((notification.word(), notification.len()), (round, 0));
                    assert_eq!(pair.context().counters().served().messages(), served + round + 1);
                }
            });
        }
    }
    assert_eq!(pair.context().counters().fallbacks(), 0);
}

fn contiguous_bytes_take_the_path_of_a_message(rank: &Rank, way: Way) {
    let (pair, len) = (way.pair(rank), large());
    let block = way.block(&pair, len + 2 * MARGIN);
    let by_message = pair.pass(&block, MARGIN, len).path();
    for (seed, kind) in (1..).zip(Kind::BOTH) {
        if rank.leads() {
            block.fill(seed, MARGIN..MARGIN + len)
        } else {
            block.clear(0..block.len())
        }
        let (side, whole) = (share(&pair, kind, block.whole()), Picked::whole(len));
        if let Side::Caller(remote) = &side {
            assert_eq!(access(&pair, kind, remote, (&whole, &whole), &block, 0).unwrap().path(), by_message);
        }
        rank.meet();
        if !rank.leads() {
            block.check(seed, MARGIN..MARGIN + len);
            block.check_untouched(0..MARGIN);
            block.check_untouched(MARGIN + len..block.len());
        }
    }
}

/// The notifications, which nobody receives meanwhile, are also more than the credit.
fn more_than_the_window_may_be_outstanding(rank: &Rank) {
    let (pair, count) = (Pair::with(rank, &[("GDRT_EAGER_CREDIT", "64 KiB")]), RIG.scaled(1500, 600));
    if rank.leads() {
        let mut region = pair.context().expose(vec![0u64; 2 * count], Access::ReadWrite).unwrap();
        region.write(0, &Vec::from_iter(0..count as u64)).unwrap();
        rank.tell(1, region.key());
        rank.meet();
        let mut words: Vec<u64> = (0..2 * count).map(|_| pair.peer.tag(7).recv(&mut [0u8]).unwrap().word()).collect();
        words.sort_unstable();
        assert!(words.into_iter().eq(0..2 * count as u64) && pair.peer.mask(0).try_probe().unwrap().is_none());
        let mut last = 0u64;
        region.read(8 * (2 * count - 1), &mut last).unwrap();
        assert!(region.close().into_iter().eq(0..2 * count as u64) && last == 2 * count as u64 - 1);
    } else {
        let remote = pair.peer.attach(&rank.hear::<Vec<u8>>(0)).unwrap();
        let options = |at: usize| remote.at(8 * at).notify(7).word(at as u64);
        let start = |at| [options(at).get_owned(u64::MAX), options(count + at).put_owned((count + at) as u64)];
        for (at, [get, put]) in (0..count).map(start).collect::<Vec<_>>().into_iter().enumerate() {
            let (result, value) = get.wait();
            assert_eq!((result.unwrap().len(), value, put.wait().0.unwrap().len()), (8, at as u64, 8));
        }
        rank.meet();
    }
    pair.assert_alive();
}

fn a_layout_may_be_longer_than_the_links_queue(rank: &Rank) {
    let (pair, mut random) = (Pair::new(rank), Rng::with_seed(RIG.seed));
    let case = [(); 2].map(|()| Picked::shuffled_blocks(&mut random, 2, RIG.scaled(60_000, 20_000)));
    pass_each_kind(&pair, Way::HOST, &case, |access| access());
}

/// Once the peer has mapped a buffer, a long layout goes ahead of the envelope, or stays with the caller.
fn a_cache_that_is_mapped_takes_new_pages(rank: &Rank, way: Way) {
    let (pair, mut random) = (pair_for(rank, way, &[]), Rng::with_seed(RIG.seed));
    let block = way.block(&pair, 2 * 3000 * 16 + 2 * MARGIN);
    for (seed, kind) in (1..).zip([Kind::Put, Kind::Put, Kind::Get]) {
        let case @ [source, target] = &[(); 2].map(|()| Picked::shuffled_blocks(&mut random, 16, 3000));
        if rank.leads() {
            block.fill(seed, MARGIN..block.len())
        } else {
            block.clear(0..block.len())
        }
        let side = share(&pair, kind, block.whole());
        rank.meet();
        if let Side::Caller(remote) = &side {
            access(&pair, kind, remote, (&case[rank.index], &case[1 - rank.index]), &block, 0).unwrap();
        }
        rank.meet();
        if !rank.leads() {
            target.check(&block, MARGIN, &source.message(seed));
        }
    }
}

/// A get and then a put of `case`. Each runs within `around`.
fn pass_each_kind(pair: &Pair, way: Way, case @ [source, target]: &[Picked; 2], around: impl Fn(&dyn Fn())) {
    let (rank, block) = (pair.rank, way.block(pair, case[pair.rank.index].end() + 2 * MARGIN));
    for (seed, kind) in (1..).zip(Kind::BOTH) {
        if rank.leads() {
            block.fill(seed, MARGIN..MARGIN + source.end())
        } else {
            block.clear(0..block.len())
        }
        let side = share(pair, kind, block.whole());
        around(&|| {
            if let Side::Caller(remote) = &side {
                access(pair, kind, remote, (&case[rank.index], &case[1 - rank.index]), &block, 0).unwrap();
            }
        });
        rank.meet();
        if !rank.leads() {
            target.check(&block, MARGIN, &source.message(seed));
        }
    }
}

/// The owner's engine may then make no CUDA call, so a thread has to bounce the region's bytes.
fn streams_that_wait_hold_up_neither_side(rank: &Rank) {
    let (way, mut random) = (Way::new("", &[], Mem::Device, Mem::Device), Rng::with_seed(RIG.seed));
    let pair = pair_for(rank, way, &[]);
    let pages = [(); 2].map(|()| Picked::shuffled_blocks(&mut random, KIB, 100));
    for case in [pages, [(); 2].map(|()| Picked::whole(100 * KIB))] {
        pass_each_kind(&pair, way, &case, |access| while_both_wait(&pair, By::Channel, access));
    }
}

fn a_slice_is_exposed_after_its_stream_and_stays_in_use(rank: &Rank) {
    const PAGE: usize = 16 * KIB;
    let (pair, stream) = (Pair::new(rank), CudaContext::new(0).unwrap().new_stream().unwrap());
    let contents = |seed| pattern::bytes(seed, 4 * PAGE);
    let mut cache = pair.context().alloc_zeros::<u8>(&stream, 4 * PAGE).unwrap();
    if rank.leads() {
        stream.memcpy_htod(&contents(1), &mut cache).unwrap();
        let mut region = pair.context().expose(cache, Access::ReadWrite).unwrap();
        pair.peer.send(region.key()).unwrap();
        pair.peer.tag(7).recv(&mut [0u8]).unwrap();
        stream.memcpy_htod(&contents(2), &mut region.view_mut()).unwrap();
        pair.peer.stream(&stream).send(&1u8).unwrap();
        pair.peer.tag(8).recv(&mut [0u8]).unwrap();
        assert!(stream.clone_dtoh(&region.view()).unwrap()[..PAGE] == contents(2)[3 * PAGE..]);
        assert!(stream.clone_dtoh(&region.close()).unwrap()[PAGE..] == contents(2)[PAGE..]);
    } else {
        let mut key = [0u8; 64];
        let len = pair.peer.recv(&mut key).unwrap().len();
        let (remote, last) = (pair.peer.attach(&key[..len]).unwrap(), Layout::blocks(PAGE, &[3]).unwrap());
        assert_ne!(remote.notify(7).get(&mut cache).unwrap().path(), Path::Host);
        assert!(remote.len() == 4 * PAGE && stream.clone_dtoh(&cache).unwrap() == contents(1));
        pair.peer.recv(&mut 0u8).unwrap();
        remote.get(&mut cache).unwrap();
        remote.notify(8).local_layout(&last).put(&cache).unwrap();
    }
    rank.meet();
}

fn the_owners_copies_wait_for_the_work_on_a_slice(rank: &Rank) {
    let (kernels, cuda, context) = (kernel_stream(rank), CudaContext::new(0).unwrap(), context_with(&[]));
    let [own, other] = [(); 2].map(|()| cuda.new_stream().unwrap());
    let mut region = context.expose(own.alloc_zeros::<u8>(SMALL).unwrap(), Access::Read).unwrap();
    for stream in [&own, &other] {
        let mut seen = [2u8; SMALL];
        delay(&kernels, stream, MOMENT);
        stream.memset_zeros(&mut region.view_mut()).unwrap();
        region.write(0, &[1u8; SMALL]).unwrap();
        stream.synchronize().unwrap();
        region.read(0, &mut seen).unwrap();
        assert_eq!(seen, [1; SMALL], "the write has overtaken the stream");

        delay(&kernels, stream, MOMENT);
        stream.memset_zeros(&mut region.view_mut()).unwrap();
        region.read(0, &mut seen).unwrap();
        assert_eq!(seen, [0; SMALL], "the read has overtaken the stream");
    }
}

fn a_put_waits_for_its_stream(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let block = pair.alloc(Mem::Device, SMALL);
    block.clear(0..SMALL);
    let side = share(&pair, Kind::Put, block.whole());
    if let Side::Caller(remote) = &side {
        stream.fill_after(MOMENT, block.buffer(), .., 9);
        remote.options().stream(on(&stream)).put(&block.whole()).unwrap();
    }
    rank.meet();
    assert_eq!(block.read(), [9; SMALL]);
}
