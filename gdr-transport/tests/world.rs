//! Jobs whose ranks are threads. `scripts/test-jobs` runs real ones.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{io, process, thread};

use gdr_transport::{Context, ContextBuilder, Error, ErrorKind, Result, World};

fn in_threads<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Thread `index` says that it is rank `claim(index)`.
fn gathered(size: usize, claim: impl Fn(usize) -> usize + Sync) -> Vec<Result<World>> {
    let (table, filled) = (Mutex::new(vec![Vec::new(); size]), Barrier::new(size));
    in_threads(size, |index| {
        World::with_all_gather(&Context::new()?, claim(index), size, |ours, all| {
            table.lock().unwrap()[index] = ours.to_vec();
            filled.wait();
            all.copy_from_slice(&table.lock().unwrap().concat());
            Ok(())
        })
    })
}

fn job(size: usize) -> Vec<World> {
    gathered(size, |index| index).into_iter().map(Result::unwrap).collect()
}

fn seated(test: &str, (rank, size): (usize, usize)) -> ContextBuilder {
    let builder = Context::builder().set("GDRT_ROOT", format_args!("@gdrt-test-{}-{test}", process::id()));
    builder.set("GDRT_SECRET", test).set("GDRT_RANK", rank).set("GDRT_WORLD_SIZE", size)
}

fn join(builder: ContextBuilder) -> Result<World> {
    World::join(&builder.build()?)
}

#[track_caller]
fn assert_says(error: &Error, kind: ErrorKind, text: &str) {
    assert!(error.kind() == kind && error.to_string().contains(text), "expected {kind:?} with {text:?}: {error:?}");
}

#[test]
fn alone_is_rank_0_of_1() {
    let world = join(Context::builder().set("GDRT_LAUNCHER", "none")).unwrap();
    assert_eq!((world.rank(), world.size(), world.local_rank(), world.launcher()), (0, 1, 0, "none"));
    assert_eq!(world.rank_of(world.endpoint(0).unwrap().id()), Some(0));
    assert_says(&world.endpoint(1).unwrap_err(), ErrorKind::InvalidArgument, "no rank 1");
    world.barrier().unwrap();
}

#[test]
fn a_rank_that_called_first_is_known_and_shares_its_connection() {
    let worlds = job(3);
    assert!(worlds.iter().map(World::local_rank).eq(0..3));
    worlds[2].endpoint(1).unwrap().send(&[7u8]).unwrap();
    let peer = worlds[1].context().any_source().recv(&mut [0u8]).unwrap().peer();
    assert_eq!(worlds[1].rank_of(peer), Some(2));
    assert_eq!(worlds[1].endpoint(2).unwrap().id(), peer);

    let outsider = Context::new().unwrap();
    assert_eq!(worlds[1].rank_of(worlds[1].context().connect_to(&outsider.address().unwrap()).unwrap().id()), None);
}

#[test]
fn a_message_outlives_its_sender() {
    let [receiver, sender] = job(2).try_into().unwrap();
    sender.endpoint(0).unwrap().send(&[7u8]).unwrap();
    drop(sender);
    let (peer, mut inbox) = (receiver.endpoint(1).unwrap(), [0u8]);
    assert_eq!(receiver.rank_of(peer.recv(&mut inbox).unwrap().peer()), Some(1));
    assert_eq!(inbox, [7]);
    assert_eq!(receiver.endpoint(1).unwrap().recv(&mut inbox).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_barrier_holds_everyone_and_is_invisible_to_wildcards() {
    let (worlds, arrived) = (job(7), AtomicUsize::new(0));
    in_threads(7, |rank| {
        let wildcard = worlds[rank].context().any_source().mask(0).recv_owned(vec![0u8; 8]);
        for round in 0..14 {
            thread::sleep(Duration::from_millis(if round % 7 == rank { 10 } else { 0 }));
            arrived.fetch_add(1, SeqCst);
            worlds[rank].barrier().unwrap();
            assert!(arrived.load(SeqCst) >= 7 * (round + 1));
        }
        assert!(!wildcard.is_finished());
    });
}

#[test]
fn a_barrier_names_the_rank_that_left() {
    for leaver in [0, 2, 6] {
        let mut worlds = job(7);
        worlds.remove(leaver);
        for error in in_threads(6, |index| worlds[index].barrier().unwrap_err()) {
            assert_says(&error, ErrorKind::PeerLost, &format!("rank {leaver} has"));
        }
        assert!(worlds[0].barrier().is_err());
    }
}

#[test]
fn closing_the_context_ends_a_barrier_here_and_elsewhere() {
    let worlds = job(2);
    let error = thread::scope(|scope| {
        let waiter = scope.spawn(|| worlds[1].barrier().unwrap_err());
        thread::sleep(Duration::from_millis(20));
        worlds[1].context().close().unwrap();
        waiter.join().unwrap()
    });
    assert_says(&error, ErrorKind::Closed, "context has been closed");
    // Rank 1 may have done its part of the first.
    let error = worlds[0].barrier().and_then(|()| worlds[0].barrier()).unwrap_err();
    assert_says(&error, ErrorKind::PeerLost, "rank 1 has left");
}

#[test]
fn a_faulty_all_gather_is_an_error() {
    for outcome in gathered(3, |index| index.min(1)) {
        assert_says(&outcome.unwrap_err(), ErrorKind::Config, "place 2 says that it is rank 1");
    }
    let context = Context::new().unwrap();
    let with = |rank, outcome| World::with_all_gather(&context, rank, 2, |_, _| outcome).unwrap_err();
    assert_says(&with(2, Ok(())), ErrorKind::InvalidArgument, "no rank 2");
    assert_says(&with(0, Ok(())), ErrorKind::Config, "not what a rank handed in");
    assert_says(&with(0, Err(io::Error::other("no network"))), ErrorKind::System, "no network");
}

#[test]
fn ranks_can_meet_at_one_root_again_and_again() {
    in_threads(5, |rank| {
        // The world's own messages are not subject to these.
        let builder = seated("again", (rank, 5)).set("GDRT_PATHS", "cuda-ipc").set("GDRT_EAGER_CREDIT", 0);
        for _ in 0..3 {
            let world = join(builder.clone()).unwrap();
            assert_eq!((world.rank(), world.size(), world.launcher()), (rank, 5, "root"));
            world.barrier().unwrap();
        }
    });
}

#[test]
fn every_rank_learns_who_is_missing() {
    // Rank 1 runs out of time long before rank 0 would.
    let present = [(0, "60 s"), (1, "2 s"), (4, "60 s")];
    let attempt = |(rank, timeout)| join(seated("missing", (rank, 6)).set("GDRT_CONNECT_TIMEOUT", timeout));
    for outcome in in_threads(3, |index| attempt(present[index])) {
        assert_says(&outcome.unwrap_err(), ErrorKind::Timeout, "ranks 2-3, 5 of 6 did not join");
    }
    assert_says(&attempt((1, "50 ms")).unwrap_err(), ErrorKind::Timeout, "rank 0 did not answer");
}

#[test]
fn every_rank_learns_of_a_disagreement() {
    let twins = ("twins", [(0, 3), (1, 3), (1, 3)], "two processes say that they are rank 1");
    let sizes = ("sizes", [(0, 3), (1, 3), (2, 4)], "rank 2 says that the job has 4 ranks");
    in_threads(2, |case| {
        let (test, seats, expected) = [twins, sizes][case];
        for outcome in in_threads(3, |index| join(seated(test, seats[index]))) {
            assert_says(&outcome.unwrap_err(), ErrorKind::Config, expected);
        }
    });
}

#[test]
fn a_rank_with_another_secret_is_kept_out() {
    for variable in ["GDRT_SECRET", "GDRT_ROOT_SECRET"] {
        let errors = in_threads(2, |rank| {
            join(seated(variable, (rank, 2)).set(variable, rank).set("GDRT_CONNECT_TIMEOUT", "2 s")).unwrap_err()
        });
        assert_says(&errors[0], ErrorKind::Timeout, "refused a caller: the peer has another secret");
        assert_says(&errors[1], ErrorKind::Authentication, &format!("give both the same {variable}"));
    }
}

#[test]
fn a_root_secret_replaces_the_shared_one_for_joining_only() {
    let worlds = in_threads(2, |rank| {
        join(seated("root", (rank, 2)).set("GDRT_SECRET", rank).set("GDRT_ROOT_SECRET", "the job's")).unwrap()
    });
    let outsider = Context::builder().set("GDRT_SECRET", 1).build().unwrap().listen("127.0.0.1:0").unwrap();
    let call = |rank: usize| worlds[rank].context().connect(&outsider.local_addr().to_string());
    assert_says(&call(0).unwrap_err(), ErrorKind::Authentication, "the same GDRT_SECRET");
    call(1).unwrap();
}
