//! Messages too long for one request, one system call or 32 bits.

use std::ops::Range;

use gpu_kit::{StandIn, pattern};

use super::mappings::UNMAP_BOUND;
use crate::harness::{Rank, Scenario};
use crate::kit::*;

const LENGTHS: [usize; 3] = [(1 << 31) - 1, (1 << 31) + 1, (1 << 32) + 1];
/// More than some network cards take in one request.
const LONG: usize = 17 * MIB + 1;
/// The furthest into its source that a message starts.
const MOST_SKIPPED: usize = 64 * KIB;
const ROOM: usize = LENGTHS[2] + MOST_SKIPPED;

pub fn scenarios() -> Vec<Scenario> {
    // Neighbours in these lists share a kind of memory, which is then allocated and filled only once.
    let host: &[Way] = &[Way::HOST, Way::HOST_PULL];
    let device: &[Way] = &[Way::STAGED, Way::PULL, Way::PUSH, Way::RING, Way::GDR];
    let mut all = vec![
        Scenario::variant(lengths_past_32_bits_arrive_exact, "host", host).longest_message(LENGTHS[2]),
        Scenario::variant(lengths_past_32_bits_arrive_exact, "device", device).longest_message(LENGTHS[2]).gpu(),
        Scenario::new(completion_means_that_the_copy_has_ended).longest_message(GIB).gpu(),
        Scenario::new(freed_memory_returns_while_the_peer_is_idle).longest_message(4 * GIB).gpu().shm_only(),
    ];
    all.extend(on_every_way(a_message_past_8_mib_arrives_exact).map(|it| it.longest_message(LONG)));
    all
}

fn a_message_past_8_mib_arrives_exact(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    pair.pass(&way.block(&pair, LONG + MARGIN), rank.index, LONG);
}

fn lengths_past_32_bits_arrive_exact(rank: &Rank, ways: &[Way]) {
    let mut kept: Option<Block> = None;
    // Each message starts further into the source, so what the last one left in the target is wrong for this one.
    let mut skipped = 0;
    for way in Way::available(ways) {
        let pair = way.pair(rank);
        kept.take_if(|block| block.mem != if rank.leads() { way.source } else { way.target });
        rank.meet();
        let block = kept.get_or_insert_with(|| {
            let block = way.block(&pair, ROOM);
            if rank.leads() {
                fill_huge(&block);
            }
            block
        });
        for len in LENGTHS {
            skipped += 4099;
            assert!(skipped <= MOST_SKIPPED);
            rank.case(format_args!("{len} bytes by {}", way.name), || {
                let transfer = if rank.leads() {
                    pair.peer.send(&block.part(skipped..skipped + len)).unwrap()
                } else {
                    block.clear(len..len + MARGIN);
                    let transfer = pair.peer.recv(&mut block.whole()).unwrap();
                    check_huge(block, skipped, len);
                    transfer
                };
                assert_eq!(transfer.len(), len);
                pair.expected(way.source, way.target, len).unwrap().check(&transfer);
            });
        }
    }
}

/// Only what will be checked, since untouched memory costs the stand-in nothing.
fn fill_huge(block: &Block) {
    for range in LENGTHS.into_iter().flat_map(checked_parts) {
        block.fill_from(1, range.start, range.start..range.end + MOST_SKIPPED);
    }
}

fn check_huge(block: &Block, skipped: usize, len: usize) {
    block.check_untouched(len..len + MARGIN);
    checked_parts(len).into_iter().for_each(|range| block.check_from(1, skipped + range.start, range));
}

/// The last megabyte and pages throughout. The longest message is checked in full, except on the slow stand-in.
fn checked_parts(len: usize) -> Vec<Range<usize>> {
    let (stride, sample) = match len == LENGTHS[2] {
        true if StandIn::get().is_none() => (len, len - MIB),
        true => (2 * MIB, 4 * KIB),
        false => (16 * MIB, 4 * KIB),
    };
    let samples = (0..len - MIB).step_by(stride).map(|start| start..start + sample);
    samples.chain(std::iter::once(len - MIB..len)).collect()
}

fn completion_means_that_the_copy_has_ended(rank: &Rank) {
    const TAIL: Range<usize> = GIB - 64 * KIB..GIB;
    Way::each(rank, &[Way::STAGED, Way::PULL, Way::PUSH, Way::RING, Way::GDR], |rank, way| {
        let pair = way.pair(rank);
        let block = way.block(&pair, GIB);
        block.fill(rank.index as u64, TAIL);
        // These accesses use a stream of their own and wait for nothing.
        if rank.leads() {
            pair.peer.send(&block.whole()).unwrap();
            block.buffer().write_now(TAIL.start, &[UNTOUCHED; 64 * KIB]);
        } else {
            pair.peer.recv(&mut block.whole()).unwrap();
            assert!(block.buffer().read_now(TAIL) == pattern::bytes(0, TAIL.len()), "the tail is not the original");
        }
    });
}

fn freed_memory_returns_while_the_peer_is_idle(rank: &Rank) {
    let pair = Pair::new(rank);
    let target = (!rank.leads()).then(|| pair.alloc(Mem::Device, 4 * GIB));
    pair.peer.warm_up(gdr_transport::Memory::Device(0)).unwrap();
    for (seed, len) in (0..).zip([256 * MIB, GIB, 4 * GIB]) {
        rank.meet();
        if let Some(target) = &target {
            let transfer = pair.peer.recv(&mut target.whole()).unwrap();
            pair.expected(Mem::Device, Mem::Device, len).unwrap().check(&transfer);
            target.check(seed, len - MIB..len);
            continue;
        }
        let nearly_all = rank.gpu().free_memory() - len / 2;
        let source = pair.alloc(Mem::Device, len);
        source.fill(seed, len - MIB..len);
        pair.peer.send(&source.whole()).unwrap();
        assert!(rank.gpu().free_memory() < nearly_all);
        drop(source);
        within(UNMAP_BOUND, "the memory returns", || rank.gpu().free_memory() > nearly_all);
    }
    rank.meet();
}
