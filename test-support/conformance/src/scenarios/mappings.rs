//! Peers' mappings of our memory: never stale, never closed in use, never kept for ever.

use std::collections::HashSet;
use std::time::Duration;

use gdr_transport::{Context, Endpoint, Memory, Path};
use gpu_kit::{StandIn, pattern, sys};

use crate::harness::{Rank, Scenario};
use crate::kit::*;

/// The documented quarter of a second, and room for a busy machine.
pub const UNMAP_BOUND: Duration = Duration::from_secs(2);

const MAPPING_WAYS: &[Way] = &[Way::PULL, Way::PUSH, Way::new("vmm", IPC_ONLY, Mem::Vmm, Mem::Vmm)];

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        on_mapping_ways(new_memory_at_an_old_address_sends_new_bytes).longest_message(8 * MIB),
        on_mapping_ways(a_tiny_cache_never_closes_a_mapping_in_use),
        on_mapping_ways(a_mapping_is_reused_until_it_is_released),
        on_mapping_ways(an_idle_peer_unmaps_what_was_freed),
        Scenario::variant(dropping_a_library_buffer_unmaps_it, "host", Mem::LibraryHost),
        Scenario::variant(dropping_a_library_buffer_unmaps_it, "device", Mem::LibraryDevice).gpu(),
        Scenario::new(endpoints_share_a_buffer_through_close_and_reconnect).gpu(),
        Scenario::new(endpoints_share_a_buffer_through_close_and_reconnect)
            .labelled("sanitized")
            .env("CUDA_STAND_IN_SANITIZER", "on")
            .stand_in(),
        Scenario::new(the_application_may_open_the_same_handle).gpu(),
    ];
    all.map(Scenario::shm_only).into()
}

fn on_mapping_ways<F: Fn(&Rank, Way) + Copy + Send + 'static>(body: F) -> Scenario {
    Scenario::around::<F>(move |rank| Way::each(rank, MAPPING_WAYS, body)).gpu()
}

/// How many mappings both ranks have opened, and how many of those are still open.
fn mappings(pair: &Pair) -> (u64, u64) {
    pair.rank.meet();
    let counters = pair.context().counters();
    let own = (counters.mappings_opened(), counters.mappings_opened() - counters.mappings_closed());
    let theirs = pair.rank.swap(own);
    (own.0 + theirs.0, own.1 + theirs.1)
}

/// A pair whose first-use trial, and whatever else it maps for itself, is behind it.
fn warm_pair<'a>(rank: &'a Rank, way: Way, settings: Settings) -> Pair<'a> {
    let pair = way.pair_with(rank, settings);
    let block = way.block(&pair, 64 * KIB);
    pair.pass(&block, 0, block.len());
    rank.meet();
    pair.context().release(&block.whole()).unwrap();
    pair
}

/// Whether the pair maps the application's memory at all: under MPS nothing is pushed.
fn maps(pair: &Pair, way: Way) -> bool {
    pair.expected(way.source, way.target, large()).unwrap().method == Some(gdr_transport::Method::Direct)
}

fn new_memory_at_an_old_address_sends_new_bytes(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let (mut addresses, mut recurrences) = (HashSet::new(), 0);
    for round in 0..500 {
        let lengths = match round {
            0..250 => vec![256 * KIB],
            250..480 => vec![(round - 249) * 12 * KIB],
            _ if round % 2 == 0 => vec![2 * MIB; 4],
            _ => vec![8 * MIB],
        };
        let blocks: Vec<Block> = lengths.into_iter().map(|len| way.block(&pair, len)).collect();
        for block in &blocks {
            recurrences += usize::from(!addresses.insert(block.address()));
            // The tail, which a mapping of a shorter predecessor would not reach.
            let len = block.len().min(64 * KIB);
            rank.case(format_args!("round {round}"), || pair.pass(block, block.len() - len, len));
        }
    }
    assert!(recurrences + rank.swap(recurrences) > 0, "no address recurred, so nothing was shown");
}

fn a_tiny_cache_never_closes_a_mapping_in_use(rank: &Rank, way: Way) {
    const SLICE: usize = 300_001;
    let drivers_imports = || StandIn::get().map(|stand_in| stand_in.ipc_imports() + stand_in.vmm_imports());
    for (capacity, text) in [(0, "0"), (1, "1")] {
        let pair = warm_pair(rank, way, &[("GDRT_IPC_CACHE", text)]);
        let (before, imports_before) = (mappings(&pair), drivers_imports());
        let blocks = [(); 2].map(|()| way.block(&pair, 11 * SLICE));
        if rank.leads() {
            (0..).zip(&blocks).for_each(|(seed, block)| block.fill(seed, 0..block.len()));
        }
        let slices = (0..22).map(|index| blocks[index % 2].part(index / 2 * SLICE..(index / 2 + 1) * SLICE));
        let options = pair.peer.options();
        let post = |slice| if rank.leads() { options.send_owned(slice) } else { options.recv_owned(slice) };
        for request in slices.map(post).collect::<Vec<_>>() {
            assert_eq!(finish(request).unwrap().path(), Path::CudaIpc);
        }
        (0..).zip(&blocks).for_each(|(seed, block)| block.check(seed, 0..block.len()));
        if !maps(&pair, way) {
            continue;
        }
        if capacity > 0 {
            rank.meet();
            blocks.iter().for_each(|block| pair.context().release(&block.whole()).unwrap());
        }
        let (opened, open) = mappings(&pair);
        assert!(opened >= before.0 + 2, "with a cache of {capacity}, {opened} were opened");
        assert_eq!((open, drivers_imports()), (before.1, imports_before), "with a cache of {capacity}");
    }
}

fn a_mapping_is_reused_until_it_is_released(rank: &Rank, way: Way) {
    let pair = warm_pair(rank, way, &[]);
    if !maps(&pair, way) {
        return;
    }
    let block = way.block(&pair, MIB);
    let (opened, open) = mappings(&pair);
    for releases in 0..2 {
        for offset in [0, 1, 5000] {
            pair.pass(&block, offset, 100_000);
        }
        assert_eq!(mappings(&pair), (opened + releases + 1, open + 1));
        pair.context().release(&block.part(7..8)).unwrap();
        assert_eq!(mappings(&pair), (opened + releases + 1, open));
    }
    pair.context().release(&block.whole()).unwrap();
    pair.context().release(&[0u8; 8]).unwrap();
}

fn an_idle_peer_unmaps_what_was_freed(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let open_here = || {
        let counters = pair.context().counters();
        counters.mappings_opened() - counters.mappings_closed()
    };
    let kept = way.block(&pair, MIB);
    pair.pass(&kept, 0, MIB);
    let (_, open) = mappings(&pair);
    let before = open_here();
    let freed = way.block(&pair, MIB);
    pair.pass(&freed, 0, MIB);
    assert_eq!(mappings(&pair).1, open + u64::from(maps(&pair, way)));
    drop(freed);
    within(UNMAP_BOUND, "the freed memory, and only that, is unmapped", || open_here() == before);
    pair.pass(&kept, 0, MIB);
}

fn dropping_a_library_buffer_unmaps_it(rank: &Rank, mem: Mem) {
    let way = Way::new("library", IPC_ONLY, mem, mem);
    let pair = warm_pair(rank, way, &[]);
    let (_, open) = mappings(&pair);
    for _ in 0..3 {
        let block = way.block(&pair, large());
        pair.pass(&block, 0, large());
        assert_eq!(mappings(&pair).1, open + 1);
        drop(block);
        if mem == Mem::LibraryHost {
            // Its drop does not wait for the peer, whose answer to this comes after the unmapping.
            pair.peer.warm_up(Memory::Host).unwrap();
        }
        assert_eq!(mappings(&pair).1, open);
    }
}

fn endpoints_share_a_buffer_through_close_and_reconnect(rank: &Rank) {
    // The receiver's two contexts share one CUDA context, and so whatever the driver maps for either.
    let contexts = [context_with(IPC_ONLY), context_with(IPC_ONLY)];
    let connect = |index: usize| connect_by_port(rank, &contexts[if rank.leads() { 0 } else { index }]);
    let blocks = [(); 2].map(|()| Block::new(rank, &contexts[0], Mem::Device, large()));
    let post = |peer: &Endpoint, target: &Block| match rank.leads() {
        true => peer.options().send_owned(blocks[0].whole()),
        false => peer.options().recv_owned(target.whole()),
    };
    let lasting = connect(0);
    for seed in 0..6 {
        let passing = connect(seed as usize % 2);
        if rank.leads() {
            blocks[0].fill(seed, 0..large());
        }
        let requests = [post(&lasting, &blocks[0]), post(&passing, &blocks[1]), post(&lasting, &blocks[0])];
        let [first, closed, last] = requests;
        if rank.leads() {
            passing.close().unwrap();
        }
        for request in [first, closed, last] {
            assert_eq!(finish(request).unwrap().path(), Path::CudaIpc);
        }
        if rank.leads() {
            send_to_self(&contexts[0], &blocks[0], &blocks[1]);
        }
        blocks.iter().for_each(|block| block.check(seed, 0..large()));
        rank.meet();
    }
}

fn send_to_self(context: &Context, source: &Block, target: &Block) {
    let itself = context.connect_to(&context.address().unwrap()).unwrap();
    assert_eq!(itself.sendrecv(&source.whole(), &mut target.whole()).unwrap().path(), Path::CudaIpc);
}

fn the_application_may_open_the_same_handle(rank: &Rank) {
    let pair = Way::PULL.pair(rank);
    let block = pair.alloc(Mem::Device, 2 * MIB);
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    let mut mapped = 0;
    // SAFETY: the outputs are live locals, and the handle is that of memory which rank 0 keeps until the end.
    rank.gpu().with_current(|| unsafe {
        if rank.leads() {
            sys::cuIpcGetMemHandle(&mut handle, block.address()).result().unwrap();
            rank.tell(1, &handle.reserved[..]);
        } else {
            handle.reserved.copy_from_slice(&rank.hear::<Vec<_>>(0));
            sys::cuIpcOpenMemHandle_v2(&mut mapped, handle, 1).result().unwrap();
        }
    });
    pair.pass(&block, 0, MIB);
    if rank.leads() {
        pair.context().release(&block.whole()).unwrap();
        block.fill(1, 0..SMALL);
    }
    rank.meet();
    if !rank.leads() {
        let mut seen = vec![0u8; SMALL];
        // SAFETY: the application's own mapping is still open, and `seen` has room.
        rank.gpu().with_current(|| unsafe {
            sys::cuMemcpyDtoH_v2(seen.as_mut_ptr().cast(), mapped, SMALL).result().unwrap();
            sys::cuIpcCloseMemHandle(mapped).result().unwrap();
        });
        assert_eq!(seen, pattern::bytes(1, SMALL));
    }
    pair.pass(&block, 0, MIB);
}
