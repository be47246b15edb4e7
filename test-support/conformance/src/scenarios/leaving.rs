//! What has been sent arrives, however its sender leaves and however late its receiver is.

use std::thread;
use std::time::{Duration, Instant};

use gdr_transport::{Context, Endpoint, ErrorKind, Link};
use gpu_kit::pattern;
use tracing_subscriber::filter::LevelFilter;

use crate::harness::process::{self, Process};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

const LEN: usize = 32 * KIB;
/// Longer than a close waits for sends that have not completed.
const LONG_STOP: Duration = Duration::from_millis(5500);

#[derive(Clone, Copy, PartialEq)]
enum Leave {
    Exit,
    Close,
    Drop,
}

pub fn scenarios() -> Vec<Scenario> {
    let with_a_stop = |it: Scenario| it.stops_a_rank().on_one_host();
    let messages = |label, leave| with_a_stop(Scenario::variant(messages_reach_a_stopped_peer, label, leave)).ranks(3);
    let steps = |label, leave| with_a_stop(Scenario::variant(steps_reach_a_stopped_peer, label, leave)).ranks(3).gpu();
    let bounded = |label, leave| with_a_stop(Scenario::variant(a_bound_gives_up_and_says_so, label, leave)).ranks(3);
    // Over rdma, the exit would wait for the stopped peer to confirm the send that has completed.
    let unfinished = |label, leave| {
        let scenario = with_a_stop(Scenario::variant(an_exit_logs_its_unfinished_sends, label, leave));
        scenario.ranks(3).over(&[Link::Shm, Link::Tcp])
    };
    let both = |label, leave| Scenario::variant(two_ranks_may_leave_with_steps_that_neither_takes, label, leave).gpu();
    let lost = |label, leave| Scenario::variant(an_earlier_loss_is_reported, label, leave).victims(1).on_one_host();
    vec![
        messages("exit", Leave::Exit),
        messages("close", Leave::Close).over(&[Link::Tcp]),
        steps("exit", Leave::Exit).over(&[Link::Tcp]),
        steps("close", Leave::Close).over(&[Link::Tcp]),
        bounded("exit", Leave::Exit).over(&[Link::Tcp]),
        bounded("close", Leave::Close).over(&[Link::Tcp]),
        bounded("drop", Leave::Drop).over(&[Link::Tcp]),
        lost("exit", Leave::Exit).over(&[Link::Tcp]),
        lost("close", Leave::Close).over(&[Link::Tcp]),
        lost("drop", Leave::Drop).over(&[Link::Tcp]),
        unfinished("open", Leave::Exit),
        unfinished("closing", Leave::Close),
        both("exit", Leave::Exit).over(&[Link::Tcp]),
        both("close", Leave::Close).over(&[Link::Tcp]),
    ]
}

/// Sends until one does not complete, or the credit would run out, and tells how many did.
fn fill_the_link(peer: &Endpoint) -> u64 {
    let completes = |seed: &u64| {
        let (send, began) = (peer.options().send_owned(pattern::bytes(*seed, LEN)), Instant::now());
        while !send.is_finished() && began.elapsed() < MOMENT {
            thread::yield_now();
        }
        send.cancel();
        send.wait().0.is_ok()
    };
    (0..120).take_while(completes).count() as u64
}

/// Rank 2's part. It stops rank 1, and resumes it a while after rank 0 has begun to leave.
fn stop_the_receiver(rank: &Rank, leave: Leave) {
    let receiver: Process = rank.hear(1);
    receiver.stop();
    rank.tell(0, ());
    let sent: u64 = rank.hear(0);
    thread::sleep(if leave == Leave::Close { LONG_STOP } else { 6 * MOMENT });
    receiver.resume();
    rank.tell(1, sent);
}

fn leave_by(rank: &Rank, leave: Leave, context: &Context, sent: u64) {
    tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).init();
    rank.tell(2, sent);
    if leave == Leave::Exit {
        std::process::exit(0);
    }
    context.close().unwrap();
    assert_mentions(rank.output(), &["still waiting", "peer", "GDRT_CLOSE_TIMEOUT"]);
}

fn messages_reach_a_stopped_peer(rank: &Rank, leave: Leave) {
    if rank.index == 2 {
        return stop_the_receiver(rank, leave);
    }
    let peer = connect_pair(rank, &Context::new().unwrap());
    if rank.leads() {
        rank.hear::<()>(2);
        return leave_by(rank, leave, peer.context(), fill_the_link(&peer));
    }
    rank.tell(2, Process::this());
    let (sent, mut inbox): (u64, _) = (rank.hear(2), vec![0u8; LEN]);
    assert!(sent > 0);
    // What comes back to a socket that has been closed resets the connection.
    _ = peer.send(&[0u8]);
    for seed in 0..sent {
        rank.case(format!("message {seed} of {sent}"), || peer.recv(&mut inbox).unwrap());
        assert!(inbox == pattern::bytes(seed, LEN));
    }
    fails_with(if leave == Leave::Exit { ErrorKind::PeerLost } else { ErrorKind::Closed }, peer.recv(&mut inbox));
}

/// The last step is too long to be eager, so it is still in the sender's mailbox.
fn steps_reach_a_stopped_peer(rank: &Rank, leave: Leave) {
    if rank.index == 2 {
        return stop_the_receiver(rank, leave);
    }
    let (peer, stream) = (connect_pair(rank, &Context::new().unwrap()), rank.gpu().stream());
    let payloads = [(1, LEN), (2, 2 * LEN)].map(|(tag, len)| Payload::new(rank, peer.context(), tag, len));
    let mut ends = payloads.each_ref().map(|payload| End::new(By::Channel, &peer, payload, rank.leads()));
    ends.iter().for_each(|end| _ = end.channel().matched().unwrap());
    if rank.leads() {
        rank.hear::<()>(2);
    } else {
        rank.tell(2, Process::this());
        rank.hear::<u64>(2);
    }
    for (end, steps) in ends.iter_mut().zip([40, 1]) {
        (0..steps).for_each(|_| end.step(&stream));
        stream.synchronize();
        assert_eq!(end.channel().check().unwrap(), steps);
    }
    if rank.leads() {
        return leave_by(rank, leave, peer.context(), 0);
    }
    payloads.iter().zip([40, 1]).for_each(|(payload, steps)| payload.assert_steps(steps));
}

/// Rank 2's part. It keeps rank 1 stopped until rank 0 has exited, and gives rank 0's output.
fn stop_the_receiver_until_the_exit(rank: &Rank) -> String {
    let [sender, receiver]: [Process; 2] = [0, 1].map(|other| rank.hear(other));
    receiver.stop();
    rank.tell(0, ());
    sender.wait_for_exit();
    receiver.resume();
    rank.output_of(0)
}

/// A program that collects no events is told on its standard error.
fn a_bound_gives_up_and_says_so(rank: &Rank, leave: Leave) {
    if rank.index == 2 {
        assert_mentions(stop_the_receiver_until_the_exit(rank), &["may not have arrived", "GDRT_CLOSE_TIMEOUT"]);
        return rank.tell(1, ());
    }
    let peer = connect_pair(rank, &context_with(&[("GDRT_CLOSE_TIMEOUT", "100 ms")]));
    rank.tell(2, Process::this());
    rank.hear::<()>(2);
    if rank.leads() {
        fill_the_link(&peer);
        match leave {
            Leave::Exit => std::process::exit(0),
            Leave::Close => println!("{}", fails_with(ErrorKind::Timeout, peer.close())),
            Leave::Drop => drop(peer),
        }
    }
}

/// The receiver is killed with messages on their way, before the sender begins to leave.
fn an_earlier_loss_is_reported(rank: &Rank, leave: Leave) {
    const VICTIM: usize = 2;
    if rank.index == 1 {
        rank.hear::<Process>(0).wait_for_exit();
        return assert_eq!(rank.output_of(0).matches("may not have arrived").count(), 1);
    }
    let peer = connect_with(rank, VICTIM - rank.index, &Context::new().unwrap());
    if rank.index == VICTIM {
        rank.tell(0, Process::this());
        process::wait_to_be_killed();
    }
    rank.tell(1, Process::this());
    let victim: Process = rank.hear(VICTIM);
    victim.stop();
    fill_the_link(&peer);
    victim.kill();
    fails_with(ErrorKind::PeerLost, peer.recv(&mut [0u8]));
    match leave {
        Leave::Exit => std::process::exit(0),
        Leave::Close => println!("{}", fails_with(ErrorKind::PeerLost, peer.context().close())),
        Leave::Drop => drop(peer),
    }
}

/// Neither a send that has completed counts, nor a receive, nor a cancelled send whose peer has yet to answer.
fn an_exit_logs_its_unfinished_sends(rank: &Rank, leave: Leave) {
    if rank.index == 2 {
        let output = stop_the_receiver_until_the_exit(rank);
        assert_eq!(output.matches("unfinished").count(), 1, "{output}");
        assert_mentions(output, &["exited with 2 of its sends to", "wait for each send"]);
        return rank.tell(1, ());
    }
    let peer = connect_pair(rank, &Context::new().unwrap());
    rank.tell(2, Process::this());
    rank.hear::<()>(2);
    if rank.leads() {
        peer.send(&[0u8]).unwrap();
        let _receive = peer.options().recv_owned([0u8]);
        let sends = [(); 3].map(|()| peer.options().send_owned(vec![0u8; 2 * LEN]));
        if leave == Leave::Close {
            thread::spawn(move || peer.close());
            thread::sleep(MOMENT);
        }
        sends[0].cancel();
        std::process::exit(0);
    }
}

/// Rank 0 exits, and `leave` is what rank 1 does.
fn two_ranks_may_leave_with_steps_that_neither_takes(rank: &Rank, leave: Leave) {
    let (peer, stream) = (connect_pair(rank, &Context::new().unwrap()), rank.gpu().stream());
    let tags = if rank.leads() { [1, 2] } else { [2, 1] };
    let [outgoing, incoming] = tags.map(|tag| Payload::new(rank, peer.context(), tag, 2 * LEN));
    let (mut sending, receiving) =
        (End::new(By::Channel, &peer, &outgoing, true), End::new(By::Channel, &peer, &incoming, false));
    receiving.channel().matched().unwrap();
    // The first fills the peer's mailbox, and the second stays in ours.
    (0..2).for_each(|_| sending.step(&stream));
    stream.synchronize();
    rank.meet();
    if rank.leads() || leave == Leave::Exit {
        std::process::exit(0);
    }
    let began = Instant::now();
    _ = peer.context().close();
    assert!(began.elapsed() < RIG.allow(Duration::from_secs(4)));
}
