//! Channels that are started with one call.

use gdr_transport::{Channel, ErrorKind, RawBuffer};
use gpu_kit::sys::CUresult;
use gpu_kit::{Graph, StandIn};

use crate::harness::{RIG, Rank, mps_enabled};
use crate::kit::*;

/// The ends of both directions, with the receives first: started in that order, they would never end.
struct Halos {
    channels: Vec<Channel<RawBuffer>>,
    incoming: Vec<Payload>,
    outgoing: Vec<Payload>,
}

impl Halos {
    fn new(rank: &Rank, pair: &Pair, lengths: &[usize]) -> Self {
        let payloads = || (1..).zip(lengths).map(|(tag, len)| Payload::new(rank, pair.context(), tag, *len)).collect();
        let (incoming, outgoing): (Vec<_>, Vec<_>) = (payloads(), payloads());
        let receives = (1..).zip(&incoming).map(|(tag, it)| pair.peer.tag(tag).recv_channel(it.raw()));
        let sends = (1..).zip(&outgoing).map(|(tag, it)| pair.peer.tag(tag).send_channel(it.raw()));
        Self { channels: receives.chain(sends).collect(), incoming, outgoing }
    }
}

pub fn every_step_of_every_channel_has_its_own_data(rank: &Rank) {
    let (pair, stream, replays) = (Pair::new(rank), rank.gpu().stream(), RIG.scaled(20, 2));
    for lengths in [&[1, 4099][..], &[70_001, 3], &[5; 9]] {
        let Halos { channels, incoming, outgoing } = &Halos::new(rank, &pair, lengths);
        let step = || {
            outgoing.iter().for_each(|payload| payload.produce(&stream));
            Channel::start_all(channels, on(&stream)).unwrap();
            incoming.iter().for_each(|payload| payload.consume(&stream));
        };
        rank.case(format_args!("{lengths:?}"), || {
            step();
            Graph::capture(&stream, step).unwrap().launch(&stream, replays);
            step();
            incoming.iter().for_each(|payload| payload.assert_steps(replays + 2));
            channels.iter().for_each(|channel| assert_eq!(channel.check().unwrap(), replays + 2));
        });
        rank.meet();
    }
}

pub fn a_receive_may_have_the_buffer_of_a_send(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let block = pair.alloc(Mem::Device, SMALL);
    block.fill(rank.index as u64, 0..SMALL);
    let channels = [pair.peer.tag(1).recv_channel(block.whole()), pair.peer.tag(1).send_channel(block.whole())];
    channels.iter().for_each(|channel| _ = channel.matched().unwrap());
    // So that rank 1 finds its message waiting, and could take it before it has sent.
    if !rank.leads() {
        rank.hear::<()>(0);
    }
    Channel::start_all(&channels, on(&stream)).unwrap();
    if rank.leads() {
        eventually("the send has run", || channels[1].check().unwrap() == 1);
        rank.tell(1, ());
    }
    stream.synchronize();
    block.check(1 - rank.index as u64, 0..SMALL);
    rank.meet();
}

pub fn a_wrong_list_starts_nothing(rank: &Rank) {
    let (pairs, stream) = ([(); 2].map(|()| Pair::new(rank)), rank.gpu().stream());
    let [ours, others] = pairs.each_ref().map(|pair| Halos::new(rank, pair, &[SMALL]));
    let ([receive, send], stranger) = ([0, 1].map(|at| &ours.channels[at]), &others.channels[1]);
    let twice = fails_with(ErrorKind::InvalidArgument, Channel::start_all([send, receive, send], on(&stream)));
    assert_mentions(twice, &["tag 1", "twice"]);
    let mixed = fails_with(ErrorKind::InvalidArgument, Channel::start_all([send, stranger], on(&stream)));
    assert_mentions(mixed, &["one context"]);
    Channel::<RawBuffer>::start_all([], on(&stream)).unwrap();

    Channel::start_all([receive, send], on(&stream)).unwrap();
    stream.synchronize();
    assert_eq!([receive, send, stranger].map(|channel| channel.check().unwrap()), [1, 1, 0]);
    rank.meet();
}

pub fn short_steps_share_a_launch_and_its_failure(rank: &Rank) {
    let (pair, stream, stand_in) = (Pair::new(rank), rank.gpu().stream(), StandIn::get().unwrap());
    let Halos { channels, .. } = &Halos::new(rank, &pair, &[SMALL; 4]);
    channels.iter().for_each(|channel| _ = channel.matched().unwrap());
    let before = stand_in.calls("cuLaunchKernel");
    Channel::start_all(channels, on(&stream)).unwrap();
    assert_eq!(stand_in.calls("cuLaunchKernel") - before, if mps_enabled() { 1 } else { 2 });
    stream.synchronize();

    if rank.leads() {
        rank.meet();
        stand_in.fail_nth("cuLaunchKernel", 1, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        fails_with(ErrorKind::Cuda, Channel::start_all(channels, on(&stream)));
    } else {
        Channel::start_all(channels, on(&stream)).unwrap();
        rank.meet();
    }
    eventually("the stream is released", || stream.is_idle());
    let kind = if rank.leads() { ErrorKind::Cuda } else { ErrorKind::Closed };
    channels[..4].iter().for_each(|receive| _ = fails_with(kind, receive.check()));
    rank.meet();
}
