//! Streams that wait for a message that will never come.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use gdr_transport::{Context, ErrorKind};

use super::waiting::Stall;
use crate::harness::Rank;
use crate::harness::process::{self, Process};
use crate::kit::*;

const RELEASE_LIMIT: Duration = Duration::from_secs(2);
const LEN: usize = 70_001;

pub fn closing_releases_a_waiting_stream(rank: &Rank, by: By) {
    for (closer, whole_context) in [(1, false), (1, true), (0, false), (0, true)] {
        rank.case(
            format_args!("rank {closer} closes its {}", if whole_context { "context" } else { "endpoint" }),
            || {
                let pair = Pair::new(rank);
                let (payload, stream) = (Payload::new(rank, pair.context(), 1, LEN), rank.gpu().stream());
                let mut end = End::new(by, &pair.peer, &payload, rank.leads());
                if !rank.leads() {
                    (0..2).for_each(|_| end.step(&stream));
                    assert!(!stream.is_idle());
                }
                rank.meet();
                if rank.index == closer {
                    if whole_context { pair.context().close() } else { pair.peer.close() }.unwrap();
                }
                if !rank.leads() {
                    eventually("the stream is released", || stream.is_idle());
                    fails_with(ErrorKind::Closed, end.outcome());
                    payload.assert_untouched();
                }
                rank.meet();
            },
        );
    }
}

/// Rank 0 survives the others, one after another. At the second death it is inside `cuMemFree`.
pub fn a_death_releases_a_waiting_stream(rank: &Rank, by: By) {
    let context = Context::new().unwrap();
    let stream = rank.gpu().stream();
    if !rank.leads() {
        let (payload, peer) = (Payload::new(rank, &context, 1, LEN), connect_with(rank, 0, &context));
        let mut end = End::new(by, &peer, &payload, true);
        end.step(&stream);
        stream.synchronize();
        rank.tell(0, Process::this());
        process::wait_to_be_killed();
    }
    for (victim, stalls) in [(1, false), (2, true)] {
        let (payload, peer) = (Payload::new(rank, &context, 1, LEN), connect_with(rank, victim, &context));
        let mut end = End::new(by, &peer, &payload, false);
        end.step(&stream);
        payload.assert_steps(1);
        payload.block.clear(0..LEN);
        let process: Process = rank.hear(victim);

        (0..2).for_each(|_| end.step(&stream));
        let released = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                sleep(MOMENT);
                assert!(!released.load(Ordering::Relaxed), "the stream did not wait");
                process.kill();
                within(RELEASE_LIMIT, "the stream is released", || released.load(Ordering::Relaxed));
            });
            if stalls {
                Stall::Free.call(rank.gpu(), &stream);
            }
            stream.synchronize();
            released.store(true, Ordering::Relaxed);
        });
        assert_eq!(fails_with(ErrorKind::PeerLost, end.outcome()).peer(), Some(peer.id()));
        payload.assert_untouched();
    }
}
