//! Calls of which one part fails, or gives up, while another goes on.

use std::thread;
use std::time::Duration;

use gdr_transport::ErrorKind;

use crate::harness::process::Process;
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(a_failed_sendrecv_says_what_it_received),
        Scenario::new(a_scope_ends_when_any_of_its_requests_fails),
        Scenario::new(cancelling_a_claimed_send_leaves_the_connection_up),
        Scenario::new(close_succeeds_only_if_every_send_is_delivered).stops_a_rank(),
    ]
}

fn a_failed_sendrecv_says_what_it_received(rank: &Rank) {
    let pair = Pair::new(rank);
    if rank.leads() {
        pair.peer.options().probe().unwrap();
        let mut inbox = [0u8; 4];
        let error = fails_with(ErrorKind::Timeout, pair.peer.timeout(MOMENT).sendrecv(&vec![0u8; large()], &mut inbox));
        assert_eq!((error.envelope().map(|it| it.len()), inbox), (Some(2), [7, 8, 0, 0]));
    } else {
        pair.peer.send(&[7u8, 8]).unwrap();
    }
    rank.meet();
}

fn a_scope_ends_when_any_of_its_requests_fails(rank: &Rank) {
    let pair = Pair::new(rank);
    let (outgoing, mut never) = (vec![0u8; large()], [0u8]);
    let ended = pair.context().try_scope(|scope| {
        pair.peer.tag(1).start_recv(scope, &mut never);
        pair.peer.tag(2).timeout(MOMENT).start_send(scope, &outgoing);
        Ok::<_, Box<dyn std::error::Error>>(())
    });
    assert_mentions(ended.unwrap_err(), &["tag 2", "in time"]);
    rank.meet();
}

fn cancelling_a_claimed_send_leaves_the_connection_up(rank: &Rank) {
    let patience = RIG.allow(Duration::from_secs(1));
    let pair = Pair::with(rank, &[("GDRT_PEER_TIMEOUT", &patience.as_secs().to_string())]);
    if rank.leads() {
        let send = pair.peer.options().send_owned(vec![1u8; MIB]);
        rank.meet();
        send.cancel();
        send.wait().0.unwrap();
    } else {
        let message = pair.peer.options().claim().unwrap();
        rank.meet();
        thread::sleep(patience + 4 * MOMENT);
        assert!(message.recv_owned(vec![0u8; MIB]).wait().1 == vec![1u8; MIB]);
    }
    pair.assert_alive();
}

fn close_succeeds_only_if_every_send_is_delivered(rank: &Rank) {
    let pair = Pair::with(rank, &[("GDRT_EAGER_CREDIT", "64M"), ("GDRT_CLOSE_TIMEOUT", "100 ms")]);
    let other = rank.swap(Process::this());
    let mut message = vec![0u8; 32 * KIB];
    if rank.leads() {
        other.stop();
        let sends: Vec<_> = (0..250).map(|_| pair.peer.options().send_owned(message.clone())).collect();
        let closed = pair.peer.close();
        other.resume();
        rank.tell(1, closed.is_ok().then(|| sends.into_iter().filter_map(|send| finish(send).ok()).count()));
    } else {
        let promised: Option<usize> = rank.hear(0);
        let received = std::iter::from_fn(|| pair.peer.recv(&mut message).ok()).count();
        assert!(promised.is_none_or(|promised| received == promised), "{received} of {promised:?} arrived");
    }
}
