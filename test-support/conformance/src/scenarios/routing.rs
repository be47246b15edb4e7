//! The choice of path, and what the library says about it.

use gdr_transport::{ErrorKind, Link, Memory, Method, Path, Reason, Transfer};

use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

/// Past every break-even point of the cost model. A network has none that far up.
fn long() -> usize {
    if RIG.link == Link::Shm { 10 * MIB + 1 } else { large() }
}

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(the_first_message_takes_the_path_of_the_second).gpu().longest_message(long()),
        Scenario::new(a_forbidden_host_path_fails_on_both_sides),
        Scenario::new(a_forbidden_device_path_fails_on_both_sides).gpu(),
        Scenario::variant(explain_foretells_the_transfer, "host", &[Mem::Pageable, Mem::LibraryHost][..]),
        Scenario::variant(explain_foretells_the_transfer, "device", Mem::ALL).gpu(),
        Scenario::new(vmm_memory_without_a_handle_type_says_why_it_is_slower).gpu().shm_only(),
        Scenario::new(warm_up_leaves_the_first_message_nothing_to_set_up).stand_in(),
    ];
    all.extend(on_every_way(counters_add_up_by_path));
    all
}

fn the_first_message_takes_the_path_of_the_second(rank: &Rank) {
    let every = [&[][..], &[("GDRT_GPU_SWITCH_TIME", "0")]];
    for settings in every.into_iter().take(if RIG.link == Link::Shm { 2 } else { 1 }) {
        for mem in [Mem::Device, Mem::Pool, Mem::Vmm] {
            for len in [8, long()] {
                rank.case(format_args!("{len} bytes of {mem:?} with {settings:?}"), || {
                    let pair = Pair::with(rank, settings);
                    let block = pair.alloc(mem, len);
                    let routes = [(); 2].map(|()| pair.pass(&block, 0, len));
                    let [first, second] = routes.map(|it| (it.path(), it.reason()));
                    assert_eq!(first, second);
                    assert_eq!(pair.context().counters().fallbacks(), fallbacks_among(&routes));
                });
            }
        }
    }
}

/// Checks that a message from rank 0 fails on both sides, writes nothing, and leaves the endpoint usable.
pub fn assert_no_path(pair: &Pair, block: &Block, len: usize) -> Reason {
    let options = pair.peer.tag(1);
    block.clear(0..len);
    let request = if pair.rank.leads() {
        block.fill(1, 0..len);
        // Synchronous, since an eager send may end before the receive buffer is known.
        options.synchronous().send_owned(block.part(0..len))
    } else {
        options.recv_owned(block.part(0..len))
    };
    let error = fails_with(ErrorKind::NoPath, finish(request));
    assert_mentions(&error, &["GDRT_PATHS"]);
    if !pair.rank.leads() {
        block.check_untouched(0..len);
    }
    pair.pass(block, 0, 0);
    error.reason().expect("a typed reason")
}

/// Restricts one rank and then the other, since both lists apply.
fn forbid_on_each_side(rank: &Rank, paths: &str, source: Mem, target: Mem) {
    for restricted in [0, 1] {
        let pair = Pair::with(rank, &[("GDRT_PATHS", paths)][..usize::from(rank.index == restricted)]);
        let block = pair.alloc_ends(source, target, large());
        for len in [SMALL, large()] {
            rank.case(format_args!("{len} bytes, {source:?} to {target:?}, {paths} on rank {restricted}"), || {
                assert_eq!(assert_no_path(&pair, &block, len), Reason::Forbidden);
            });
        }
        if source == target {
            assert_eq!(pair.peer.explain(&block.whole()).path(), None);
        }
    }
}

fn a_forbidden_host_path_fails_on_both_sides(rank: &Rank) {
    forbid_on_each_side(rank, "cuda-ipc,staged", Mem::Pageable, Mem::Pageable);
}

fn a_forbidden_device_path_fails_on_both_sides(rank: &Rank) {
    forbid_on_each_side(rank, "host", Mem::Device, Mem::Device);
    forbid_on_each_side(rank, "cuda-ipc,host", Mem::Device, Mem::Pageable);
    forbid_on_each_side(rank, "cuda-ipc,host", Mem::Pageable, Mem::Device);
}

/// Checks that what rank 0 is told about each length of each kind is what then happens.
pub fn assert_explained(pair: &Pair, kinds: &[Mem], lengths: &[usize]) {
    for &mem in kinds {
        for &len in lengths.iter().filter(|len| **len <= RIG.max_bytes) {
            let block = pair.alloc(mem, len);
            // The peer has its buffer, and so its GPU, by now.
            pair.rank.meet();
            let explanation = pair.rank.leads().then(|| pair.peer.explain(&block.whole()));
            let transfer = pair.rank.case(format_args!("{len} bytes of {mem:?}"), || pair.pass(&block, 0, len));
            let Some(explanation) = explanation else { continue };
            pair.rank.case(format_args!("{explanation}\nagainst {transfer}"), || {
                assert_eq!(explanation.path(), Some(transfer.path()));
                assert_eq!((explanation.method(), explanation.link()), (Some(transfer.method()), transfer.link()));
                for &path in Path::ALL {
                    assert_eq!(explanation.why_not(path).is_none(), path == transfer.path(), "{path}");
                    assert_mentions(&explanation, &[path.name()]);
                }
                if let Some(reason) = transfer.reason() {
                    assert_mentions(&explanation, &[&reason.to_string(), reason.remedy().unwrap_or_default()]);
                }
            });
        }
    }
}

fn explain_foretells_the_transfer(rank: &Rank, kinds: &[Mem]) {
    let every = [&[][..], STAGED_ONLY, &[("GDRT_GPU_SWITCH_TIME", "0")]];
    for settings in every.into_iter().take(if RIG.link == Link::Shm { 3 } else { 2 }) {
        assert_explained(&Pair::with(rank, settings), kinds, &[8, RIG.scaled(MIB, 40 * KIB), long()]);
    }
}

fn vmm_memory_without_a_handle_type_says_why_it_is_slower(rank: &Rank) {
    let pair = Pair::with(rank, &[("GDRT_GPU_SWITCH_TIME", "0")]);
    let route = |mem, len| {
        let transfer = pair.pass(&pair.alloc(mem, len), 0, len);
        (transfer.path(), transfer.method(), transfer.reason())
    };
    assert_eq!(route(Mem::Vmm, large()), (Path::CudaIpc, Method::Direct, None));
    assert_eq!(route(Mem::PrivateVmm, large()), (Path::CudaIpc, Method::DeviceRing, Some(Reason::NotExportable)));
    assert_eq!(pair.context().counters().staged_bytes(), 0);
    let (path, _, reason) = route(Mem::PrivateVmm, SMALL);
    assert_eq!((path, reason), (Path::Staged, Some(Reason::NotExportable)));

    // Forbidding the slow path gives the fast one where there is a way, and an error where there is none.
    let strict = Pair::with(rank, IPC_ONLY);
    assert_eq!(strict.pass(&strict.alloc(Mem::PrivateVmm, SMALL), 0, SMALL).path(), Path::CudaIpc);
    assert_no_path(&strict, &strict.alloc_ends(Mem::PrivateVmm, Mem::Pageable, large()), large());
}

fn warm_up_leaves_the_first_message_nothing_to_set_up(rank: &Rank) {
    let stand_in = gpu_kit::StandIn::get().unwrap();
    let pair = Pair::new(rank);
    let block = pair.alloc(Mem::Device, large());
    block.fill(rank.index as u64, 0..large());
    rank.meet();
    pair.peer.warm_up(Memory::Host).unwrap();
    pair.peer.warm_up(Memory::Device(0)).unwrap();
    rank.meet();

    let set_up = ["cuMemHostRegister_v2", "cuStreamCreate", "cuStreamCreateWithPriority", "cuMemAlloc_v2"];
    let before = set_up.map(|function| stand_in.calls(function));
    for len in [SMALL, large()] {
        if rank.leads() { pair.peer.send(&block.part(0..len)) } else { pair.peer.recv(&mut block.whole()) }.unwrap();
    }
    assert_eq!(set_up.map(|function| stand_in.calls(function)), before, "calls of {set_up:?}");
    block.check(0, 0..large());
}

fn counters_add_up_by_path(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let block = way.block(&pair, large());
    fails_with(ErrorKind::Timeout, pair.peer.tag(rank.index as u64).timeout(MOMENT / 10).send(&block.whole()));
    let transfers = [0, SMALL, large(), large()].map(|len| pair.pass(&block, 0, len));

    let counters = pair.context().counters();
    for &path in Path::ALL {
        let lengths = || transfers.iter().filter(|it| it.path() == path).map(|it| it.len() as u64);
        let mut traffic = [counters.sent(path), counters.received(path)].map(|it| (it.messages(), it.bytes()));
        traffic.rotate_left(rank.index);
        assert_eq!(traffic, [(lengths().count() as u64, lengths().sum()), (0, 0)], "{path}");
    }
    let staged = transfers.iter().filter(|it| !block.mem.is_host() && it.path() == Path::Staged);
    assert_eq!(counters.staged_bytes(), staged.map(|it| it.len() as u64).sum::<u64>());
    assert_eq!(counters.fallbacks(), fallbacks_among(&transfers));
}

/// On a sound machine the only failure is a network card that cannot reach the GPU.
fn fallbacks_among(transfers: &[Transfer]) -> u64 {
    transfers.iter().filter(|it| it.reason() == Some(Reason::GdrUnavailable)).count() as u64
}
