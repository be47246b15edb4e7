//! Every collective gives the bits of a plain loop, and writes nothing else.

use std::ffi::c_int;
use std::hint::black_box;

use fastrand::Rng;
use gdr_transport::{DataType, Op, Path, World};

use super::model::{Inputs, OPS, TYPES};
use super::{DEVICE, HOST, join};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::variant(match_a_plain_loop, "host", HOST).ranks(3),
        Scenario::variant(match_a_plain_loop, "any_memory", Mem::ALL).ranks(3).gpu(),
        Scenario::variant(match_it_for_1_to_9_ranks, "host", HOST).ranks(9).over(super::SHM_AND_TCP),
        Scenario::variant(match_it_for_1_to_9_ranks, "device", DEVICE).ranks(9).over(super::SHM_AND_TCP).gpu(),
        Scenario::new(every_type_and_operation_is_the_same_on_host_and_gpu).gpu(),
        Scenario::new(a_message_longer_than_the_staging_memory_goes_in_chunks)
            .ranks(3)
            .shm_only()
            .gpu()
            .longest_message(7 * MIB),
        Scenario::new(a_lone_rank_keeps_its_bits_at_any_length).shm_only(),
        Scenario::new(a_ranks_rounding_mode_changes_no_bit).shm_only(),
        Scenario::new(forbidden_staging_is_not_used_for_short_ones).shm_only().gpu(),
    ]
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Shape {
    AllReduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    Uneven,
}

const SHAPES: [Shape; 6] =
    [Shape::AllReduce, Shape::ReduceScatter, Shape::Broadcast, Shape::AllGather, Shape::AllToAll, Shape::Uneven];

/// What all ranks agree on. Each picks its own memory and offsets, and whether it works in place.
#[derive(Debug, Clone, Copy)]
struct Case {
    seed: u64,
    shape: Shape,
    data_type: DataType,
    op: Op,
    /// About how many bytes the longer buffer has.
    len: usize,
}

impl Case {
    fn random(seed: u64, shape: Shape, lens: std::ops::Range<usize>) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self { seed, shape, data_type: rng.choice(TYPES).unwrap(), op: rng.choice(OPS).unwrap(), len: rng.usize(lens) }
    }

    fn check(self, rank: &Rank, world: &World, memories: &[Mem]) {
        let (Self { shape, data_type, op, .. }, me, ranks) = (self, world.rank(), world.size());
        let (mut rng, unit) = (Rng::with_seed(self.seed), data_type.size());
        let (inputs, root) = (Inputs::new(&mut rng, data_type, ranks), rng.usize(..ranks));
        let (whole, part) = (self.len / unit * unit, self.len / ranks / unit * unit);
        let count = |_| if rng.bool() { rng.usize(..=2 * part / unit) } else { 0 };
        let counts: Vec<_> = (0..ranks * ranks).map(count).collect();
        let sent_by = |sender: usize| &counts[sender * ranks..][..ranks];
        let received: Vec<_> = (0..ranks).map(|sender| sent_by(sender)[me]).collect();
        let bytes = |counts: &[usize]| counts.iter().sum::<usize>() * unit;
        let from_each = |of: &dyn Fn(usize) -> Vec<u8>| (0..ranks).map(of).collect::<Vec<_>>().concat();
        let (input_len, expected) = match shape {
            Shape::AllReduce => (whole, inputs.reduced(op, whole)),
            Shape::ReduceScatter => (ranks * part, inputs.reduced(op, (me + 1) * part).split_off(me * part)),
            Shape::Broadcast => (whole, inputs.of(root, whole)),
            Shape::AllGather => (part, from_each(&|it| inputs.of(it, part))),
            Shape::AllToAll => (ranks * part, from_each(&|it| inputs.of(it, (me + 1) * part).split_off(me * part))),
            Shape::Uneven => {
                let of = |it| inputs.of(it, bytes(&sent_by(it)[..=me])).split_off(bytes(&sent_by(it)[..me]));
                (bytes(sent_by(me)), from_each(&of))
            }
        };

        let mut rng = Rng::with_seed(self.seed ^ (me as u64 + 1) << 32);
        let is_in_place = shape == Shape::Broadcast || (shape != Shape::Uneven && rng.bool());
        let longer = input_len.max(expected.len());
        let mut place = || (*rng.choice(memories).unwrap(), [256, 256, 256 + unit, 255][rng.usize(..4)]);
        let places: Vec<_> = (0..if is_in_place { 1 } else { 2 }).map(|_| place()).collect();
        let own_part = |applies| if is_in_place && shape == applies { me * part } else { 0 };
        let (input_at, output_at) =
            (places[0].1 + own_part(Shape::AllGather), places.last().unwrap().1 + own_part(Shape::ReduceScatter));
        let mut images = vec![vec![UNTOUCHED; longer + 512]; places.len()];
        images[0][input_at..][..input_len].copy_from_slice(&inputs.of(me, input_len));
        let blocks: Vec<_> =
            places.iter().map(|(mem, _)| Block::new(rank, world.context(), *mem, longer + 512)).collect();
        blocks.iter().zip(&images).for_each(|(block, image)| block.write(image));

        rank.case(format_args!("{self:?} as rank {me} of {ranks}, in {places:?}"), || {
            let (input, call) =
                (blocks[0].part(input_at..input_at + input_len), world.collective().data_type(data_type));
            let mut output = blocks.last().unwrap().part(output_at..output_at + expected.len());
            let mut both = blocks[0].part(places[0].1..places[0].1 + longer);
            // Raw buffers can also be in place by being the same.
            match (shape, is_in_place && rng.bool()) {
                (Shape::AllReduce, true) => call.all_reduce(&mut both, op),
                (Shape::AllReduce, false) => call.all_reduce_into(&input, &mut output, op),
                (Shape::ReduceScatter, true) => call.reduce_scatter_in_place(&mut both, op),
                (Shape::ReduceScatter, false) => call.reduce_scatter(&input, &mut output, op),
                (Shape::Broadcast, _) => call.broadcast(&mut both, root),
                (Shape::AllGather, true) => call.all_gather_in_place(&mut both),
                (Shape::AllGather, false) => call.all_gather(&input, &mut output),
                (Shape::AllToAll, true) => call.all_to_all_in_place(&mut both),
                (Shape::AllToAll, false) => call.all_to_all(&input, &mut output),
                (Shape::Uneven, _) => call.all_to_all_uneven(&input, sent_by(me), &mut output, &received),
            }
            .unwrap();
            images.last_mut().unwrap()[output_at..][..expected.len()].copy_from_slice(&expected);
            for (block, image) in blocks.iter().zip(&images) {
                let found = block.read();
                let first_wrong = || found.iter().zip(image).take_while(|(a, b)| a == b).count();
                assert!(found == *image, "byte {} is wrong, with the output at {output_at}", first_wrong());
            }
        });
    }
}

/// Each shape at lengths that are tiny, near the limit of short ones, and divided among several ranks.
fn check_every_shape(rank: &Rank, world: &World, memories: &[Mem], first_seed: u64) {
    let lens = [0..40 * world.size(), 16 * KIB / world.size()..80 * KIB, 80 * KIB..100 * KIB * world.size()];
    let cases = lens.iter().flat_map(|lens| SHAPES.map(|shape| (shape, lens.clone())));
    (first_seed..)
        .zip(cases)
        .for_each(|(seed, (shape, lens))| Case::random(seed, shape, lens).check(rank, world, memories));
}

fn match_a_plain_loop(rank: &Rank, memories: &[Mem]) {
    let world = join(rank, &[]);
    let wildcard = world.context().any_source().mask(0).recv_owned(vec![0u8; 8]);
    (0..RIG.scaled(2, 1)).for_each(|round| check_every_shape(rank, &world, memories, 100 * round as u64));
    assert!(!wildcard.is_finished());
}

fn match_it_for_1_to_9_ranks(rank: &Rank, memories: &[Mem]) {
    // Most of the time would go on pinning staging memory for each pair of ranks.
    let world = join(
        rank,
        &[("GDRT_STAGING_SIZE", "128 KiB"), ("GDRT_CHUNK_SIZE", "64 KiB"), ("GDRT_DEVICE_RING_SIZE", "2 MiB")],
    );
    for first in 0..=4 {
        let (is_in_first, index) = (rank.index < first, rank.index);
        let group = world.split(is_in_first.into(), -(index as i64)).unwrap();
        let (size, last) = if is_in_first { (first, first - 1) } else { (9 - first, 8) };
        assert_eq!((group.size(), group.rank()), (size, last - index));
        check_every_shape(rank, &group, memories, 1000 * size as u64);
    }
}

/// With two ranks, each reduces everything: one of them by the kernel.
fn every_type_and_operation_is_the_same_on_host_and_gpu(rank: &Rank) {
    let (world, mem) = (join(rank, &[]), [Mem::Device, Mem::Pageable][rank.index]);
    for (seed, (data_type, op)) in (0..).zip(TYPES.into_iter().flat_map(|it| OPS.map(|op| (it, op)))) {
        Case { seed, shape: Shape::AllReduce, data_type, op, len: 33 * KIB + 8 }.check(rank, &world, &[mem]);
    }
}

/// The one rank with host memory offers the least.
fn a_message_longer_than_the_staging_memory_goes_in_chunks(rank: &Rank) {
    let (world, mem) = (join(rank, &[]), if rank.leads() { Mem::Pageable } else { Mem::Device });
    let pair = world.split(rank.index as u64 / 2, 0).unwrap();
    for (seed, shape) in (0..).zip([Shape::AllReduce, Shape::ReduceScatter, Shape::AllToAll, Shape::AllToAll]) {
        let case = Case { seed, shape, data_type: DataType::F64, op: Op::Sum, len: 4 * MIB + 300 * KIB };
        case.check(rank, &world, &[mem]);
        if shape == Shape::AllReduce {
            case.check(rank, &pair, &[mem]);
        }
    }
}

fn a_lone_rank_keeps_its_bits_at_any_length(rank: &Rank) {
    const NAN: u32 = 0xffc0_1234;
    let alone = join(rank, &[]).split(rank.index as u64, 0).unwrap();
    for count in [1, 20_000] {
        let mut values = vec![f32::from_bits(NAN); count];
        alone.all_reduce(&mut values, Op::Sum).unwrap();
        assert_eq!(values[0].to_bits(), NAN);
    }
}

fn a_ranks_rounding_mode_changes_no_bit(rank: &Rank) {
    const UPWARD: c_int = if cfg!(target_arch = "x86_64") { 0x800 } else { 0x40_0000 };
    unsafe extern "C" {
        fn fesetround(mode: c_int) -> c_int;
    }
    let (world, terms) = (join(rank, &[]), [1f32, 1e-10]);
    // SAFETY: the process is this scenario's own, and nothing in it needs the last bit of a float.
    assert!(rank.leads() || unsafe { fesetround(UPWARD) } == 0);
    for count in [1, 20_000] {
        let mut values = vec![terms[rank.index]; count];
        world.all_reduce(&mut values, Op::Sum).unwrap();
        assert!(values == vec![1.0; count]);
    }
    // The thread has its own mode back.
    assert_eq!(black_box(terms[0]) + black_box(terms[1]) == 1.0, rank.leads());
}

fn forbidden_staging_is_not_used_for_short_ones(rank: &Rank) {
    let world = join(rank, &[("GDRT_PATHS", "cuda-ipc")]);
    Case { seed: 0, shape: Shape::AllReduce, data_type: DataType::F32, op: Op::Sum, len: 8 }.check(
        rank,
        &world,
        &[Mem::Device],
    );
    let counters = world.counters();
    assert_eq!([Path::CudaIpc, Path::Staged].map(|path| counters.received(path).bytes()), [8, 0]);
    assert_eq!(world.context().counters().received(Path::CudaIpc).bytes(), 0);
}
