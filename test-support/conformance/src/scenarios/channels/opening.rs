//! Matching the two ends, and choosing their path.

use std::thread::sleep;

use gdr_transport::{ErrorKind, Link, Options, Path, Reason};
use gpu_kit::StandIn;
use gpu_kit::sys::CUresult;

use crate::harness::{RIG, Rank};
use crate::kit::*;

pub fn channels_match_by_tag_in_order_and_apart_from_messages(rank: &Rank) {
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

pub fn different_sizes_fail_both_ends(rank: &Rank) {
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

pub fn an_unmatched_channel_times_out(rank: &Rank) {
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

pub fn host_memory_is_refused(rank: &Rank) {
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

pub fn the_path_follows_both_sides_settings(rank: &Rank) {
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

pub fn two_unmatched_channels_cannot_share_a_tag(rank: &Rank) {
    let pair = Pair::new(rank);
    let block = pair.alloc(Mem::Device, SMALL);
    if rank.leads() {
        let [_first, second] = [(); 2].map(|()| pair.peer.tag(1).send_channel(block.whole()));
        assert_mentions(fails_with(ErrorKind::InvalidArgument, second.matched()), &["tag 1"]);
    }
    rank.meet();
    assert_channels_work(&pair);
}

pub fn a_failure_of_ipc_leaves_the_staged_path(rank: &Rank) {
    let stand_in = StandIn::get().unwrap();
    for (function, reason) in
        [("cuIpcGetMemHandle", Reason::ExportFailed), ("cuIpcOpenMemHandle_v2", Reason::GpuUnreachable)]
    {
        let pair = Pair::new(rank);
        let (payload, stream) = (Payload::new(rank, pair.context(), 1, 70_001), rank.gpu().stream());
        stand_in.fail_always(function, CUresult::CUDA_ERROR_UNKNOWN);
        let mut end = End::new(By::Channel, &pair.peer, &payload, rank.leads());
        let matched = end.channel().matched().unwrap();
        assert_eq!((matched.path(), matched.reason()), (Path::Staged, Some(reason)));
        (0..2).for_each(|_| end.step(&stream));
        end.assert_steps(2);
        stand_in.stop_failing(function);
    }
}

pub fn a_failure_to_pin_fails_both_ends(rank: &Rank) {
    let (pair, stand_in) = (Pair::new(rank), StandIn::get().unwrap());
    let payload = Payload::new(rank, pair.context(), 1, SMALL);
    assert_channels_work(&pair);
    for failing in [0, 1] {
        if rank.index == failing {
            stand_in.fail_always("cuMemHostRegister_v2", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        }
        let end = End::new(By::Channel, &pair.peer, &payload, rank.leads());
        fails_with(
            if rank.index == failing { ErrorKind::Cuda } else { ErrorKind::PeerFailed },
            end.channel().matched(),
        );
        stand_in.stop_failing("cuMemHostRegister_v2");
    }
    assert_channels_work(&pair);
}

pub fn a_close_ends_the_wait_for_a_match(rank: &Rank) {
    for sends in [true, false] {
        let pair = Pair::new(rank);
        let payload = Payload::new(rank, pair.context(), 1, SMALL);
        assert_channels_work(&pair);
        if rank.leads() {
            let end = End::new(By::Channel, &pair.peer, &payload, sends);
            sleep(MOMENT);
            rank.meet();
            fails_with(ErrorKind::Closed, end.channel().matched());
        } else {
            rank.meet();
            pair.peer.close().unwrap();
        }
    }
}

pub fn channels_do_not_match_across_two_connections_of_the_same_contexts(rank: &Rank) {
    let pair = Pair::new(rank);
    let (block, peers) = (pair.alloc(Mem::Device, SMALL), [pair.peer.clone(), connect_by_port(rank, pair.context())]);
    let matched = |options: Options<'_>| {
        if rank.leads() { options.send_channel(block.whole()) } else { options.recv_channel(block.whole()) }.matched()
    };
    peers.iter().for_each(|peer| assert_eq!(matched(peer.tag(1)).unwrap().peer(), peer.id()));
    rank.meet();
    fails_with(ErrorKind::Timeout, matched(peers[rank.index].tag(1).timeout(2 * MOMENT)));
    rank.meet();
}
