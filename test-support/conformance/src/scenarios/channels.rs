//! Persistent channels. A scenario has several parts, since starting a GPU process is slow.

use std::sync::Arc;
use std::thread::sleep;

use gdr_transport::{ErrorKind, Link, Path};
use gpu_kit::Graph;

use super::ordered::{delivery, releasing, waiting};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(every_replay_delivers_its_own_data).gpu(),
        Scenario::new(delivering).gpu(),
        Scenario::new(opening_and_closing).gpu(),
        Scenario::new(while_a_stream_waits).gpu(),
        Scenario::new(a_death_releases_a_waiting_stream).ranks(1).victims(2).gpu(),
        Scenario::new(nothing_is_left_behind).stand_in(),
    ]
}

fn delivering(rank: &Rank) {
    rank.part_with(delivery::any_length_arrives_at_any_offset, By::Channel);
    rank.part_with(delivery::every_kind_of_memory_sends_and_receives, By::Channel);
    rank.part_with(delivery::transfers_leave_a_capture_on_another_thread_alone, By::Channel);
    rank.part(ordinary_transfers_leave_a_capture_on_another_thread_alone);
    if rank.leads() {
        rank.part_with(delivery::a_process_is_its_own_peer, By::Channel);
    }
}

fn opening_and_closing(rank: &Rank) {
    rank.part(channels_match_by_tag_in_order_and_apart_from_messages);
    rank.part(different_sizes_fail_both_ends);
    rank.part(an_unmatched_channel_times_out);
    rank.part(host_memory_is_refused);
    rank.part(the_path_follows_both_sides_settings);
    rank.part(a_graph_keeps_its_dropped_channel_alive);
    rank.part(steps_queued_at_the_drop_are_delivered);
    rank.part(closing_releases_a_waiting_sender);
    rank.part_with(releasing::closing_releases_a_waiting_stream, By::Channel);
}

fn while_a_stream_waits(rank: &Rank) {
    waiting::all(rank, By::Channel);
}

fn a_death_releases_a_waiting_stream(rank: &Rank) {
    releasing::a_death_releases_a_waiting_stream(rank, By::Channel);
}

fn nothing_is_left_behind(rank: &Rank) {
    delivery::nothing_is_left_behind(rank, By::Channel);
}

fn every_replay_delivers_its_own_data(rank: &Rank) {
    let (pair, replays) = (Pair::new(rank), RIG.scaled(10_000, 300));
    let stream = rank.gpu().stream();
    let path = if RIG.link == Link::Shm { Path::CudaIpc } else { Path::Staged };
    rank.case("one way", || {
        let payload = Payload::new(rank, pair.context(), 3, 4 * KIB);
        let mut end = End::new(By::Channel, &pair.peer, &payload, rank.leads());
        // The match, too, is made within the capture.
        Graph::capture(&stream, || end.step(&stream)).unwrap().launch(&stream, replays);
        assert_eq!(end.channel().matched().unwrap().path(), path);
        end.assert_steps(replays);
    });
    rank.case("both send and then receive", || {
        let payloads = Exchange::payloads(rank, pair.context(), 4 * KIB);
        let mut exchange = Exchange::new(rank, By::Channel, &pair.peer, &payloads);
        exchange.step(&stream);
        Graph::capture(&stream, || exchange.step(&stream)).unwrap().launch(&stream, replays);
        exchange.step(&stream);
        exchange.assert_steps(replays + 2);
    });
}

fn ordinary_transfers_leave_a_capture_on_another_thread_alone(rank: &Rank) {
    Way::each(rank, Way::WITH_GPU, |rank, way| {
        let pair = way.pair(rank);
        let block = way.block(&pair, large());
        block.fill(rank.index as u64, 0..large());
        let parts = [block.part(0..SMALL), block.part(SMALL..large())];
        delivery::beside_a_capture(rank, || {
            for mut part in parts {
                if rank.leads() { pair.peer.send(&part) } else { pair.peer.recv(&mut part) }.unwrap();
            }
            rank.meet();
        });
        block.check(0, 0..large());
    });
}

fn channels_match_by_tag_in_order_and_apart_from_messages(rank: &Rank) {
    let pair = Pair::new(rank);
    let stream = rank.gpu().stream();
    let payloads = [(1, SMALL), (2, SMALL), (1, KIB)].map(|(tag, len)| Payload::new(rank, pair.context(), tag, len));
    let open = |index: usize| End::new(By::Channel, &pair.peer, &payloads[index], rank.leads());
    let any_message = pair.peer.mask(0).recv_owned([0u8]);
    let [first, second] = if rank.leads() {
        [0, 1].map(open)
    } else {
        let [second, first] = [1, 0].map(open);
        [first, second]
    };
    let matched = first.channel().matched().unwrap();
    assert_eq!((matched.tag(), matched.len()), (1, SMALL));
    let mut ends = [first, second, open(2)];
    (0..2).for_each(|_| ends.iter_mut().for_each(|end| end.step(&stream)));
    ends.into_iter().for_each(|end| end.assert_steps(2));
    assert!(!any_message.is_finished());
    rank.meet();
    pair.peer.tag(1).word(7).send(&[0u8]).unwrap();
    assert_eq!(finish(any_message).unwrap().word(), 7);
}

/// Checks that a channel with tag 1 still works.
fn assert_channels_work(pair: &Pair) {
    let (payload, stream) = (Payload::new(pair.rank, pair.context(), 1, SMALL), pair.rank.gpu().stream());
    let mut end = End::new(By::Channel, &pair.peer, &payload, pair.rank.leads());
    end.step(&stream);
    end.assert_steps(1);
}

fn different_sizes_fail_both_ends(rank: &Rank) {
    let pair = Pair::new(rank);
    let stream = rank.gpu().stream();
    for lengths in [[1000, 1001], [1001, 1000]] {
        let payload = Payload::new(rank, pair.context(), 1, lengths[rank.index]);
        let end = End::new(By::Channel, &pair.peer, &payload, rank.leads());
        assert_mentions(fails_with(ErrorKind::InvalidArgument, end.channel().matched()), &["1000", "1001"]);
        fails_with(ErrorKind::InvalidArgument, end.channel().start(on(&stream)));
        payload.assert_untouched();
    }
    assert_channels_work(&pair);
}

fn an_unmatched_channel_times_out(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, stream) = (pair.alloc(Mem::Device, SMALL), rank.gpu().stream());
    for opener in [0, 1] {
        if rank.index == opener {
            let options = pair.peer.tag(1).timeout(MOMENT / 5);
            let channel =
                if rank.leads() { options.send_channel(block.whole()) } else { options.recv_channel(block.whole()) };
            fails_with(ErrorKind::Timeout, channel.start(on(&stream)));
            fails_with(ErrorKind::Timeout, channel.matched());
            stream.synchronize();
        }
        pair.assert_alive();
    }
    assert_channels_work(&pair);
}

fn host_memory_is_refused(rank: &Rank) {
    let pair = Pair::new(rank);
    for mem in [Mem::Pageable, Mem::Pinned, Mem::LibraryHost] {
        let (block, options) = (pair.alloc(mem, SMALL), pair.peer.tag(1));
        let channel =
            if rank.leads() { options.send_channel(block.whole()) } else { options.recv_channel(block.whole()) };
        assert_mentions(fails_with(ErrorKind::InvalidArgument, channel.matched()), &["device"]);
    }
    pair.assert_alive();
    assert_channels_work(&pair);
}

fn the_path_follows_both_sides_settings(rank: &Rank) {
    let over_shm = (RIG.link == Link::Shm).then_some(Path::CudaIpc);
    let staged = Some(Path::Staged);
    for (settings, path) in [
        ([STAGED_ONLY, &[]], staged),
        ([&[], STAGED_ONLY], staged),
        ([IPC_ONLY, &[]], over_shm),
        ([IPC_ONLY, STAGED_ONLY], None),
        ([STAGED_ONLY, IPC_ONLY], None),
    ] {
        rank.case(format_args!("{settings:?}"), || {
            let pair = Pair::with(rank, settings[rank.index]);
            let (payload, stream) = (Payload::new(rank, pair.context(), 1, SMALL), rank.gpu().stream());
            let mut end = End::new(By::Channel, &pair.peer, &payload, rank.leads());
            let Some(path) = path else { return drop(fails_with(ErrorKind::NoPath, end.channel().matched())) };
            let matched = end.channel().matched().unwrap();
            assert_eq!(matched.path(), path);
            assert!(path == Path::CudaIpc || matched.reason().is_some(), "{matched}");
            end.step(&stream);
            end.assert_steps(1);
        });
    }
}

fn a_graph_keeps_its_dropped_channel_alive(rank: &Rank) {
    const REPLAYS: u64 = 20;
    let pair = Pair::new(rank);
    let (payload, stream) = (Payload::new(rank, pair.context(), 1, 70_001), rank.gpu().stream());
    let buffer = Arc::new(payload.raw());
    let graph = Graph::capture(&stream, || {
        if rank.leads() {
            payload.produce(&stream);
            pair.peer.tag(1).send_channel(Arc::clone(&buffer)).start(on(&stream)).unwrap();
        } else {
            End::new(By::Channel, &pair.peer, &payload, false).step(&stream);
        }
    });
    let graph = graph.unwrap();
    graph.launch(&stream, REPLAYS);
    payload.assert_steps(REPLAYS);
    pair.assert_alive();

    // The sender's graph goes while its launches are still waiting for the receiver's.
    if rank.leads() {
        graph.launch(&stream, REPLAYS);
        drop(graph);
        sleep(MOMENT);
        assert_eq!(Arc::strong_count(&buffer), 2, "the buffer was dropped under queued replays");
        rank.meet();
    } else {
        rank.meet();
        graph.launch(&stream, REPLAYS);
    }
    payload.assert_steps(2 * REPLAYS);
    eventually("the library lets go of the buffer", || Arc::strong_count(&buffer) == 1);
}

fn steps_queued_at_the_drop_are_delivered(rank: &Rank) {
    const STEPS: u64 = 4;
    let pair = Pair::new(rank);
    let stream = rank.gpu().stream();
    for early in [0, 1] {
        let payload = Payload::new(rank, pair.context(), 1, 70_001);
        let mut end = End::new(By::Channel, &pair.peer, &payload, rank.leads());
        if rank.index != early {
            rank.meet();
            sleep(MOMENT);
        }
        (0..STEPS).for_each(|_| end.step(&stream));
        drop(end);
        if rank.index == early {
            rank.meet();
        }
        rank.case(format_args!("rank {early} drops first"), || payload.assert_steps(STEPS));
    }
}

fn closing_releases_a_waiting_sender(rank: &Rank) {
    let pair = Pair::new(rank);
    // Across hosts, short messages would be buffered on the way.
    let (payload, stream) = (Payload::new(rank, pair.context(), 1, large()), rank.gpu().stream());
    let mut end = End::new(By::Channel, &pair.peer, &payload, rank.leads());
    end.channel().matched().unwrap();
    if rank.leads() {
        (0..10).for_each(|_| end.step(&stream));
        sleep(MOMENT);
        assert!(!stream.is_idle(), "the sender ran ahead of a receiver that took nothing");
        rank.meet();
        eventually("the stream is released", || stream.is_idle());
        fails_with(ErrorKind::Closed, end.channel().check());
        fails_with(ErrorKind::Closed, end.channel().start(on(&stream)));
    } else {
        rank.meet();
        drop(end);
        payload.assert_untouched();
    }
}
