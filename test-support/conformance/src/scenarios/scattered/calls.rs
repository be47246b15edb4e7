//! Layouts in each kind of call, and those that are refused.

use std::time::Duration;

use gdr_transport::{ErrorKind, Layout};
use gpu_kit::pattern;

use super::{Case, pair_for};
use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![Scenario::new(the_stream_is_waited_for).gpu()];
    all.extend(on_every_way(a_bad_layout_moves_no_byte));
    all.extend(on_every_way(scopes_and_claims_take_layouts));
    all.extend(on_every_way(a_dropped_receive_leaves_its_message));
    all.extend(on_every_way(one_grid_may_go_both_ways));
    all
}

fn a_bad_layout_moves_no_byte(rank: &Rank, way: Way) {
    let (pair, case) = (pair_for(rank, way, &[]), Case::face_to_blocks(8));
    let block = case.block(&pair, way);
    let mut buffer = block.part(0..100);
    let too_long = Layout::blocks(10, &[3, 10]).unwrap();
    let [twice, interleaved] =
        [Layout::blocks(10, &[3, 1, 3]), Layout::strided::<u8>(0, [3, 2], [2, 4])].map(Result::unwrap);
    let options = pair.peer.layout(&too_long);
    for refused in [options.send(&buffer), options.send_owned(buffer).wait().0, options.recv(&mut buffer)] {
        assert_mentions(fails_with(ErrorKind::InvalidArgument, refused), &["110 bytes", "has 100"]);
    }
    assert_mentions(options.explain(&buffer), &["no path", "110 bytes"]);
    for (layout, place) in [(&twice, "block 3"), (&interleaved, "byte 4")] {
        let refused = pair.peer.layout(layout).recv_owned(buffer).wait().0;
        assert_mentions(fails_with(ErrorKind::InvalidArgument, refused), &["overlap", place]);
    }
    case.transfer(&pair, &block);
    case.check(&pair, &block);

    // A send may name a byte twice, or none.
    Case { source: Picked::blocks(10, &[3, 1, 3]), target: Picked::whole(30), seed: 1 }.pass(&pair, way);
    assert!(
        Case { source: Picked::blocks(10, &[]), target: Picked::blocks(1, &[2, 0]), seed: 1 }
            .pass(&pair, way)
            .is_empty()
    );
}

fn scopes_and_claims_take_layouts(rank: &Rank, way: Way) {
    let (pair, case) = (pair_for(rank, way, &[]), Case::face_to_blocks(80));
    for round in 0..4 {
        let block = case.block(&pair, way);
        let (options, mut buffer) = (case.ours(&pair).on(&pair.peer), case.buffer(&pair, &block));
        let layout = case.ours(&pair).layout.as_ref().unwrap();
        match round {
            _ if rank.leads() => pair.context().scope(|scope| options.start_send(scope, &buffer).wait()),
            0 => pair.context().scope(|scope| options.start_recv(scope, &mut buffer).wait()),
            1 => options.claim().unwrap().recv(&mut buffer),
            2 => pair.peer.options().claim().unwrap().layout(layout).recv_owned(buffer).wait().0,
            _ => pair.context().any_source().layout(layout).recv(&mut buffer),
        }
        .unwrap();
        case.check(&pair, &block);
    }
}

/// The message lies in the dropped buffer by that receive's layout, and the next receive has another.
fn a_dropped_receive_leaves_its_message(rank: &Rank, way: Way) {
    let (pair, case) = (pair_for(rank, way, &[]), Case::face_to_blocks(80));
    let (first, message) = (case.target.layout.as_ref().unwrap(), case.source.message(case.seed));
    let (block, next) = (case.block(&pair, way), [Picked::whole(message.len()), Case::face_to_blocks(80).source]);
    let kinds: &[Mem] = match way.settings {
        _ if way.target.is_host() => &[Mem::Pageable],
        IPC_ONLY => &[Mem::Device],
        _ => &[Mem::Pageable, Mem::Device],
    };
    for (is_owned, next, mem) in [true, false]
        .iter()
        .flat_map(|it| next.iter().flat_map(move |next| kinds.iter().map(move |mem| (*it, next, *mem))))
    {
        if rank.leads() {
            case.source.on(&pair.peer).synchronous().send(&case.buffer(&pair, &block)).unwrap();
            rank.meet();
            continue;
        }
        let options = pair.peer.layout(first);
        if is_owned {
            let memory =
                if way.target.is_host() { gdr_transport::Memory::Host } else { gdr_transport::Memory::Device(0) };
            let _dropped = options.recv_owned(pair.context().alloc(memory, case.target.end()).unwrap());
            rank.meet();
        } else {
            let _dropped = options.recv_owned(block.whole());
            rank.meet();
        }
        let target = pair.alloc(mem, next.end());
        target.clear(0..target.len());
        next.on(&pair.peer).recv(&mut target.whole()).unwrap();
        next.check(&target, 0, &message);
    }
}

fn one_grid_may_go_both_ways(rank: &Rank, way: Way) {
    let (pair, n) = (pair_for(rank, way, &[]), 72);
    let (block, ours) = (way.block(&pair, n * n * 4 * 8), rank.index as u64);
    let face = |at| Picked::subarray(8, &[n, n, 4], &[0, 0, at], &[n, n, 1]);
    let blocks = || Picked::shuffled_blocks(&mut fastrand::Rng::with_seed(1), 8 * n, n);
    for (outgoing, incoming) in [(face(1), face(0)), (face(2), face(2)), (blocks(), face(3))] {
        block.fill(ours, 0..block.len());
        // The late rank finds the message waiting, so its receive starts before its send.
        if rank.leads() {
            pair.peer.options().probe().unwrap();
        }
        let [send, recv] = [&outgoing, &incoming].map(|it| it.layout.as_ref().unwrap());
        pair.peer.options().send_layout(send).recv_layout(recv).sendrecv(&block.whole(), &mut block.whole()).unwrap();
        incoming.check_over(pattern::bytes(ours, block.len()), &block, 0, &outgoing.message(1 - ours));
    }
}

fn the_stream_is_waited_for(rank: &Rank) {
    let (pair, case, stream) = (Pair::new(rank), Case::face_to_blocks(80), rank.gpu().stream());
    for mem in [Mem::Pinned, Mem::Device] {
        let block = case.block(&pair, Way::new("", &[], mem, mem));
        let (options, mut buffer) = (case.ours(&pair).on(&pair.peer).stream(on(&stream)), case.buffer(&pair, &block));
        stream.fill_after(
            Duration::from_millis(if rank.leads() { 20 } else { 50 }),
            block.buffer(),
            ..,
            rank.index as u8,
        );
        if rank.leads() {
            options.send(&buffer).unwrap();
        } else {
            options.recv(&mut buffer).unwrap();
            case.target.check_over(vec![1; block.len()], &block, MARGIN, &vec![0; case.source.len()]);
        }
    }
}
