use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::protocol::simulation::seeded;

const BASE: usize = 1 << 20;

/// A layout, and the offset of each of its bytes by a plain loop.
fn any_layout() -> impl Strategy<Value = (Layout, Vec<usize>)> {
    let strided =
        (1..4usize, 0..9usize, vec((0..4usize, 0..14usize), 0..5)).prop_map(|(element, start, dimensions)| {
            let (size, strides): (Vec<_>, Vec<_>) = dimensions.iter().copied().unzip();
            let elements = dimensions.iter().fold(vec![start], |outer, &(count, stride)| {
                outer.iter().flat_map(|at| (0..count).map(move |index| at + index * stride)).collect()
            });
            let offsets = elements.iter().flat_map(|at| at * element..(at + 1) * element).collect();
            (Layout::strided_of(element, start, &size, &strides).unwrap(), offsets)
        });
    let index = prop_oneof![9 => 0..12usize, 1 => 0..40_000usize];
    let blocks = (0..5usize, vec(index, 0..7)).prop_map(|(len, indices)| {
        (Layout::blocks(len, &indices).unwrap(), indices.iter().flat_map(|at| at * len..(at + 1) * len).collect())
    });
    let ranges = vec((0..30usize, 0..5usize).prop_map(|(start, len)| start..start + len), 0..7)
        .prop_map(|ranges| (Layout::ranges(ranges.clone()).unwrap(), ranges.into_iter().flatten().collect()));
    prop_oneof![strided, blocks, ranges, any_array(0..4)]
}

fn any_array(dimensions: Range<usize>) -> impl Strategy<Value = (Layout, Vec<usize>)> {
    let count = if dimensions.end > MAX_DIMENSIONS { 2..3 } else { 0..4usize };
    (1..4usize, vec((count, -14..14isize), dimensions)).prop_map(|(element, dimensions)| {
        let elements = dimensions.iter().fold(vec![200], |outer, &(count, stride)| {
            outer.iter().flat_map(|at| (0..count as isize).map(move |index| at + index * stride)).collect()
        });
        let offsets = elements.iter().flat_map(|at| *at as usize..*at as usize + element).collect();
        (Layout::of_array(element, 200, &dimensions).unwrap(), offsets)
    })
}

/// A list that keeps its members, and the address of each of its bytes.
fn any_list() -> impl Strategy<Value = (View, Vec<usize>)> {
    let member = (any_layout().prop_filter("empty", |(layout, _)| !layout.is_empty()), 0..3usize);
    vec(member, 1..4).prop_map(|parts| {
        let (mut members, mut all) = (Vec::new(), Vec::new());
        for ((layout, offsets), place) in parts {
            all.extend(offsets.iter().map(|offset| BASE + 150 * place + offset));
            members.push(members::Member { base: BASE + 150 * place, layout, end: all.len() });
        }
        (view_at(0, &Layout::checked(Pieces::Members(members), true).unwrap()), all)
    })
}

fn view_at(base: usize, layout: &Layout) -> View {
    View::new(layout.extent_in(Span { address: base, len: 1 << 40 }).unwrap(), Some(layout))
}

fn addresses(view: &View) -> Vec<usize> {
    view.runs().flat_map(|run| run.address..run.end()).collect()
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_part_has_the_bytes_of_a_plain_loop((layout, offsets) in any_layout(), from in 0..40usize, len in 0..99usize) {
        let from = from.min(offsets.len());
        let len = len.min(offsets.len() - from);
        let expected: Vec<_> = offsets[from..][..len].iter().map(|offset| BASE + offset).collect();
        prop_assert_eq!(layout.len(), offsets.len());
        prop_assert_eq!(addresses(&view_at(BASE, &layout).part(from, len)), expected);
        let (low, high) = (offsets.iter().min(), offsets.iter().max());
        prop_assert_eq!(layout.extent(), low.zip(high).map_or(0..0, |(low, high)| *low..high + 1));
    }

    #[test]
    fn a_receive_is_refused_just_if_a_byte_comes_twice((layout, mut offsets) in any_layout()) {
        offsets.sort_unstable();
        offsets.dedup();
        prop_assert_eq!(layout.check_for_receive().is_ok(), offsets.len() == layout.len());
    }

    #[test]
    fn views_that_are_apart_share_no_byte((a, _) in any_layout(), (b, _) in any_layout(), shift in 0..20usize) {
        let (a, b) = (view_at(BASE, &a), view_at(BASE + shift, &b));
        let theirs = addresses(&b);
        prop_assert!(!are_apart(&a, &b) || addresses(&a).iter().all(|address| !theirs.contains(address)));
    }

    #[test]
    fn a_peer_decodes_the_same_layout((layout, _) in any_layout()) {
        let decoded = decode(&encode(&layout)).ok();
        prop_assert_eq!(decoded.as_ref().map(Layout::pieces), (!layout.is_empty()).then(|| layout.pieces()));
    }

    #[test]
    fn an_extent_may_lie_in_several_mappings((layout, offsets) in any_layout(), step in 1..9usize) {
        let extent = layout.extent();
        if !(1..200).contains(&extent.len()) {
            return Ok(());
        }
        // The parts lie in reverse order.
        let place = |offset: usize| BASE - offset / step * 100 + offset % step;
        let part = |at| Span { address: place(at), len: step.min(extent.len() - at) };
        let parts: Vec<_> = (0..extent.len()).step_by(step).map(part).collect();
        let expected: Vec<_> = offsets.iter().map(|offset| place(offset - extent.start)).collect();
        prop_assert_eq!(addresses(&View::across(&parts, Some(&layout)).unwrap()), expected);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn an_array_may_have_any_number_of_dimensions((layout, offsets) in any_array(7..11)) {
        prop_assert_eq!(addresses(&view_at(0, &layout)), offsets);
    }

    #[test]
    fn any_part_of_a_list_has_the_bytes_of_its_members((list, all) in any_list(), from in 0..60usize, len in 0..99usize) {
        let from = from.min(all.len());
        let part = list.part(from, len.min(all.len() - from));
        let expected = &all[from..][..part.len()];
        prop_assert_eq!(addresses(&part), expected);
        prop_assert_eq!(part.by_member().flat_map(|member| addresses(&member)).collect::<Vec<_>>(), expected);
        prop_assert!(part.runs().all(|run| part.buffers().any(|buffer| buffer.contains(run))));
        let distinct = all.iter().collect::<std::collections::BTreeSet<_>>().len();
        prop_assert_eq!(list.layout().unwrap().check_for_receive().is_ok(), distinct == all.len());
    }

    #[test]
    fn lists_that_are_apart_share_no_byte((a, ours) in any_list(), (b, theirs) in any_list()) {
        prop_assert!(!are_apart(&a, &b) || ours.iter().all(|address| !theirs.contains(address)));
    }
}

#[test]
fn the_faces_of_a_grid_are_apart_from_its_halos() {
    let n = 9;
    let face = |axis: usize, at| {
        let (mut start, mut size) = ([1; 3], [n - 2; 3]);
        (start[axis], size[axis]) = (at, 1);
        view_at(BASE, &Layout::subarray::<f64>([n; 3], start, size).unwrap())
    };
    for (inner, outer) in (0..3).flat_map(|a| (0..3).map(move |b| (a, b))) {
        for (edge, halo) in [(1, 0), (1, n - 1), (n - 2, 0), (n - 2, n - 1)] {
            assert!(are_apart(&face(inner, edge), &face(outer, halo)), "{inner} {edge} {outer} {halo}");
        }
    }
}

#[test]
fn pieces_that_continue_each_other_are_one() {
    let layouts = [
        Layout::subarray::<u32>([4, 1, 3, 2, 2, 2], [1, 0, 0, 0, 0, 0], [2, 1, 3, 2, 2, 2]),
        Layout::blocks(96, &[1, 2]),
        Layout::ranges([96..100, 7..7, 100..288]),
    ];
    layouts.into_iter().for_each(|layout| assert_eq!(*layout.unwrap().pieces(), Pieces::contiguous(96, 192)));
}

#[test]
fn an_index_may_be_wider_than_32_bits() {
    let layout = Layout::blocks(2, &[1u64 << 33, 1]).unwrap();
    assert_eq!(addresses(&view_at(0, &layout)), [1 << 34, (1 << 34) + 1, 2, 3]);
}

#[test]
fn a_bad_layout_is_refused_with_its_cause() {
    let (huge, too_many) = (usize::MAX / 2 + 1, 0..Layout::MAX_PIECES + 1);
    let cases = [
        (Layout::subarray::<u8>([4, 4], [0], [1, 1]), "2, 1 and 2 dimensions"),
        (Layout::subarray::<u8>([4, 4], [0, 3], [1, 2]), "in dimension 1, 2 elements from 3 on"),
        (Layout::subarray::<u8>([4], [usize::MAX], [2]), "run past"),
        (Layout::subarray::<u8>([huge, 4], [0, 0], [1, 1]), "overflow"),
        (Layout::subarray::<u8>([3; 10], [0; 10], [2; 10]), "more than 8"),
        (Layout::strided::<u8>(0, [2, 2], [1]), "2 sizes and 1 strides"),
        (Layout::strided::<u16>(huge, [1], [1]), "overflow"),
        (Layout::strided::<u8>(0, [2], [huge]), "overflow"),
        (Layout::strided::<u8>(0, [huge, 4], [0, 0]), "overflow"),
        (Layout::blocks(8, &[3, -1]), "position 1 is negative"),
        (Layout::blocks(huge, &[2, 0]), "overflow"),
        (Layout::blocks(huge, &[2, 3]), "overflow"),
        (Layout::blocks(4, &[u64::MAX]), "overflow"),
        (Layout::ranges([Range { start: 5, end: 4 }]), "5..4 ends before"),
        (Layout::ranges([0..huge - 1, 0..huge - 1]), "overflow"),
        (Layout::ranges(too_many.clone().map(|_| 0..1)), "at most 4194304"),
        (Layout::blocks(1, &vec![0u8; too_many.len()]), "at most 4194304"),
    ];
    for (layout, cause) in cases {
        let error = layout.expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_peers_list_is_bounded() {
    let mut encoded = encode(&Layout::blocks(1, &vec![0u8; Layout::MAX_PIECES]).unwrap());
    assert!(decode(&encoded).is_ok());
    encoded.extend([0; 4]);
    assert!(decode(&encoded).is_err());
}
