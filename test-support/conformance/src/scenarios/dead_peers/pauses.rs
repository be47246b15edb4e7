//! Peers on this host that are slow, or stopped, for longer than `GDRT_PEER_TIMEOUT`.

use std::thread::sleep;
use std::time::Duration;

use gdr_transport::ErrorKind;

use crate::harness::process::Process;
use crate::harness::{Rank, Scenario};
use crate::kit::*;

const PEER_TIMEOUT: (&str, &str) = ("GDRT_PEER_TIMEOUT", "1 s");
const PAUSE: Duration = Duration::from_millis(1300);
const LENGTHS: [usize; 3] = [70_001, SMALL, 400_001];

pub fn scenarios() -> Vec<Scenario> {
    let pausing =
        |label, calls| Scenario::variant(a_slow_or_stopped_peer_is_waited_for, label, calls).shm_only().stops_a_rank();
    // Apart, and with a hardware queue for each stream: one that waits can hold up another's work, or another context's.
    let in_stream_order = Traffic::every()
        .filter(|it| it.calls != Calls::Ordinary)
        .map(|it| pausing(it.way.name, (it.calls, true)).gpu().env("CUDA_DEVICE_MAX_CONNECTIONS", "32"));
    let ordinary = [pausing("host", (Calls::Ordinary, false)), pausing("device", (Calls::Ordinary, true)).gpu()];
    ordinary.into_iter().chain(in_stream_order).collect()
}

/// All ways run in both directions at once, so that they share the pauses. Rank 0 is slow to start, and then stops
/// rank 1: its early flows are moving by then, and its late ones meet a peer that cannot answer.
fn a_slow_or_stopped_peer_is_waited_for(rank: &Rank, (calls, on_gpu): (Calls, bool)) {
    let (other, gpu) = (rank.swap(Process::this()), on_gpu.then(|| rank.gpu()));
    let pairs: Vec<_> = Traffic::every()
        .filter(|traffic| traffic.calls == calls && traffic.needs_gpu() == on_gpu)
        .map(|traffic| (traffic, traffic.way.pair_with(rank, &[TINY_CHUNKS, &[PEER_TIMEOUT]].concat())))
        .collect();
    let [mut early, mut late] = [(); 2].map(|()| {
        let both_ways = pairs.iter().flat_map(|it| [(it, rank.leads()), (it, !rank.leads())]);
        let flows = both_ways.map(|((traffic, pair), sends)| {
            let mut flow = Flow::new(gpu, pair.context(), *traffic, sends, &LENGTHS);
            flow.open(&pair.peer);
            (flow, &pair.peer, traffic.way.name)
        });
        flows.collect::<Vec<_>>()
    });

    if rank.leads() {
        rank.hear::<()>(1);
        sleep(PAUSE);
        early.iter_mut().for_each(|(flow, peer, _)| flow.start(peer));
        other.stop();
        late.iter_mut().for_each(|(flow, peer, _)| flow.start(peer));
        // Across hosts, a cancellation that goes unanswered loses the peer.
        let unwanted = pairs[0].1.peer.tag(9).synchronous().timeout(MOMENT).send(&[0u8]);
        fails_with(ErrorKind::Timeout, unwanted);
        sleep(PAUSE);
        other.resume();
    } else {
        early.iter_mut().chain(&mut late).for_each(|(flow, peer, _)| flow.start(peer));
        rank.tell(0, ());
    }

    let outcomes: Vec<_> = early.iter_mut().chain(&mut late).map(|(flow, ..)| flow.finish(drop)).collect();
    for ((flow, _, name), outcome) in early.iter().chain(&late).zip(&outcomes) {
        assert!(flow.is_complete(outcome), "{name}: {:?}", outcome.results);
        rank.case(name, || flow.check(outcome));
    }
    rank.meet();
}
