//! Every kind of memory to every other, at awkward offsets and lengths.

use gdr_transport::{Link, Path};

use crate::harness::{Feature, RIG, Rank, Scenario};
use crate::kit::*;

/// Each side of the limits between one-row and two-row copies, eager and rendezvous, chunks, and paths.
const LENGTHS: &[usize] = &[
    0,
    1,
    2,
    3,
    255,
    8 * KIB - 1,
    8 * KIB,
    8 * KIB + 1,
    24 * KIB + 1,
    32 * KIB - 1,
    32 * KIB,
    32 * KIB + 1,
    512 * KIB + 7,
    2 * MIB - 1,
    2 * MIB,
    2 * MIB + 1,
    5 * MIB + 3,
    10 * MIB + 1,
];
const OFFSETS: &[usize] = &[MARGIN + 1, 0, MARGIN + 3, 4096, 65537];

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(host_memory_arrives_exact),
        Scenario::variant(every_pairing_arrives_exact, "by_default", &[][..]).gpu(),
        Scenario::variant(every_pairing_arrives_exact, "staged_only", &[("GDRT_PATHS", "staged")][..])
            .gpu()
            // Over tcp that is the default.
            .over(&[Link::Shm, Link::Rdma]),
        Scenario::variant(every_pairing_arrives_exact, "ipc_only", &[("GDRT_PATHS", "cuda-ipc")][..]).gpu().shm_only(),
        Scenario::variant(every_pairing_arrives_exact, "gdr_only", &[("GDRT_PATHS", "gdr")][..])
            .gpu()
            .over(&[Link::Rdma])
            .needs(Feature::Gdr),
        Scenario::new(slices_of_one_allocation_keep_their_offsets).gpu().shm_only(),
        Scenario::new(vmm_ranges_cross_seams_and_follow_a_replaced_chunk).gpu(),
    ];
    all = all.into_iter().map(Scenario::many_rounds).collect();
    all.extend(on_every_way(lengths_around_tiny_chunks_arrive_exact));
    all
}

/// Passes each length between each two of `kinds`, wherever the pair's settings leave a path.
pub fn pass_every_pairing(pair: &Pair, kinds: &[Mem], lengths: &[usize]) {
    let lengths: Vec<usize> = lengths.iter().copied().filter(|len| *len <= RIG.scaled(RIG.max_bytes, MIB)).collect();
    let room = lengths.iter().max().unwrap() + OFFSETS.iter().max().unwrap() + MARGIN;
    let blocks: Vec<Block> = kinds.iter().map(|mem| pair.alloc(*mem, room)).collect();
    let mut offsets = OFFSETS.iter().copied().cycle().skip(2 * pair.rank.index);
    let mut turn = 0;
    for source in &blocks {
        for target in &blocks {
            // A slow machine deals the lengths out among the pairings.
            let stride = RIG.scaled(1, kinds.len().saturating_sub(2).max(1));
            let share = lengths.iter().skip(turn % stride).step_by(stride);
            turn += 1;
            for &len in share.filter(|len| pair.expected(source.mem, target.mem, **len).is_some()) {
                let (block, offset) = (if pair.rank.leads() { source } else { target }, offsets.next().unwrap());
                let case = format!("{:?} to {:?}, {len} bytes at {offset}", source.mem, target.mem);
                pair.rank.case(case, || pair.pass(block, offset, len));
            }
        }
    }
}

fn host_memory_arrives_exact(rank: &Rank) {
    for settings in [&[("GDRT_PATHS", "host")][..], &[("GDRT_PULL_ONLY", "on")], &[]] {
        pass_every_pairing(&Pair::with(rank, settings), &[Mem::Pageable, Mem::LibraryHost], LENGTHS);
    }
}

fn every_pairing_arrives_exact(rank: &Rank, settings: Settings) {
    pass_every_pairing(&Pair::with(rank, settings), Mem::ALL, LENGTHS);
}

fn lengths_around_tiny_chunks_arrive_exact(rank: &Rank, way: Way) {
    let pair = way.pair_with(rank, TINY_CHUNKS);
    let block = way.block(&pair, 64 * KIB);
    for &chunks in RIG.scaled(&[1, 2, 3, 9, 10][..], &[2, 9]) {
        for len in chunks * 4 * KIB - 1..=chunks * 4 * KIB + 2 {
            rank.case(len, || pair.pass(&block, MARGIN + rank.index, len));
        }
    }
}

fn slices_of_one_allocation_keep_their_offsets(rank: &Rank) {
    Way::each(rank, &[Way::PULL, Way::PUSH], |rank, way| {
        let pair = way.pair(rank);
        let block = way.block(&pair, 2 * MIB);
        let offsets = [0, 1, 512, 65537];
        for from in offsets {
            for to in offsets {
                let transfer = pair.pass(&block, if rank.leads() { from } else { to }, 4099);
                assert_eq!(transfer.path(), Path::CudaIpc);
            }
        }
    });
}

fn vmm_ranges_cross_seams_and_follow_a_replaced_chunk(rank: &Rank) {
    let ways = [
        Way::new("pulled", IPC_ONLY, Mem::Vmm, Mem::Vmm),
        Way::new("pushed", IPC_ONLY, Mem::PrivateVmm, Mem::Vmm),
        Way::new("through the ring", IPC_ONLY, Mem::PrivateVmm, Mem::PrivateVmm),
        Way::new("staged", STAGED_ONLY, Mem::Vmm, Mem::Vmm),
        Way::new("gdr", GDR_ONLY, Mem::Vmm, Mem::Vmm),
    ];
    Way::each(rank, &ways, |rank, way| {
        let pair = way.pair(rank);
        let block = way.block(&pair, 6 * MIB);
        let seam = block.buffer().chunk_len().unwrap();
        // The ranks' seams fall at different bytes of the message.
        let start = seam - 1001 - 500 * rank.index;
        for _ in 0..RIG.scaled(3, 2) {
            pair.pass(&block, start, seam + 4003);
            pair.pass(&block, seam - 1, 2);
            pair.pass(&block, 2 * seam + 5, SMALL);
            block.buffer().replace_chunk(1);
        }
    });
}
