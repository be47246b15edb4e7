//! Being woken, and wakers and log subscribers that call the library.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{self, Wake, Waker};
use std::thread;
use std::time::Duration;

use gdr_transport::ErrorKind;
use tracing_subscriber::filter::LevelFilter;

use super::services::join_world;
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(a_panicking_waker_disturbs_no_other_call),
        Scenario::new(a_waker_may_close_the_endpoint),
        Scenario::new(a_waker_that_blocks_leaves_no_thread_asleep),
        Scenario::new(the_waker_of_an_accept_may_accept).ranks(1),
        Scenario::new(the_waker_of_an_accept_may_panic_in_a_close).ranks(1),
        Scenario::new(the_waker_of_a_barrier_may_drop_it),
        Scenario::new(a_subscriber_may_call_the_context),
        Scenario::new(a_message_behind_one_that_was_received_still_wakes),
    ]
}

struct Action(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for Action {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap().take().into_iter().for_each(|action| action());
    }
}

fn when_finished(call: &mut (impl Future + Unpin), action: impl FnOnce() + Send + 'static) {
    let waker = Waker::from(Arc::new(Action(Mutex::new(Some(Box::new(action))))));
    assert!(Pin::new(call).poll(&mut task::Context::from_waker(&waker)).is_pending());
}

fn a_panicking_waker_disturbs_no_other_call(rank: &Rank) {
    let pair = Pair::with(rank, &[("GDRT_SPIN_TIME", "1 s")]);
    if !rank.leads() {
        rank.meet();
        thread::sleep(MOMENT);
        [1u8, 2].into_iter().for_each(|tag| _ = pair.peer.tag(tag.into()).send(&[tag]).unwrap());
        return;
    }
    let mut first = pair.peer.tag(1).recv_owned([0u8]);
    // Unwinds as a panic does, without the harness's hook.
    when_finished(&mut first, || std::panic::resume_unwind(Box::new(())));
    rank.meet();
    let mut second = [0u8];
    pair.peer.tag(2).recv(&mut second).unwrap();
    assert_eq!((first.wait().1, second), ([1], [2]));
}

fn the_waker_of_an_accept_may_accept(rank: &Rank) {
    let [server, client] = [(); 2].map(|()| context_with(&[]));
    let listener = Arc::new(server.listen(&rank.any_port()).unwrap());
    let (same, (tell, accepted)) = (Arc::clone(&listener), mpsc::channel());
    let mut accept = pin!(listener.accept_async());
    when_finished(&mut accept, move || tell.send(same.accept()).unwrap());
    let _peer = client.connect(&listener.local_addr().to_string()).unwrap();
    accepted.recv().unwrap().unwrap();
}

fn the_waker_of_an_accept_may_panic_in_a_close(rank: &Rank) {
    let context = context_with(&[]);
    let listener = context.listen(&rank.any_port()).unwrap();
    let mut accept = pin!(listener.accept_async());
    when_finished(&mut accept, || std::panic::resume_unwind(Box::new(())));
    context.close().unwrap();
}

/// The barrier waits for its turn behind another of the same world.
fn the_waker_of_a_barrier_may_drop_it(rank: &Rank) {
    let world = join_world(rank);
    if rank.leads() {
        let (mut first, same) = (Box::pin(world.barrier_async()), world.clone());
        when_finished(&mut first, || {});
        let second = Arc::new(Mutex::new(Some(Box::pin(async move { same.barrier_async().await }))));
        let in_waker = Arc::clone(&second);
        when_finished(second.lock().unwrap().as_mut().unwrap(), move || drop(in_waker.lock().unwrap().take()));
        drop(first);
        assert!(second.lock().unwrap().is_none());
    }
    rank.meet();
    world.barrier().unwrap();
}

/// A record that was written under the context's lock would keep the subscriber waiting for that lock.
fn a_subscriber_may_call_the_context(rank: &Rank) {
    let pair = Pair::new(rank);
    let context = pair.context().clone();
    let writer = move || {
        context.counters();
        std::io::stderr()
    };
    tracing_subscriber::fmt().with_max_level(LevelFilter::TRACE).with_writer(writer).init();
    let peer = pair.peer.clone();
    let traffic = thread::spawn(move || {
        [SMALL, MIB].into_iter().for_each(|len| _ = peer.sendrecv(&vec![1u8; len], &mut vec![0u8; len]).unwrap());
        peer.close().unwrap();
    });
    eventually("the messages and the close have finished", || traffic.is_finished());
    traffic.join().unwrap();
    // The progress thread may have seen the close, and writes its records only after it has let go of the lock.
    let transfers = || rank.output().matches(" transfer ").count();
    eventually("all has been logged", || transfers() >= 4 && rank.output().contains("disconnected"));
    assert_eq!(transfers(), 4);
}

fn a_waker_may_close_the_endpoint(rank: &Rank) {
    let pair = Pair::new(rank);
    if !rank.leads() {
        // Keeps the close waiting for long enough to have to sleep.
        thread::sleep(4 * MOMENT);
        assert_eq!(pair.peer.recv(&mut vec![0u8; large()]).unwrap().len(), large());
        return;
    }
    let send = pair.peer.options().send_owned(vec![1u8; large()]);
    let mut expiring = pair.peer.timeout(MOMENT).recv_owned([0u8]);
    let (peer, (tell, closed)) = (pair.peer.clone(), mpsc::channel());
    when_finished(&mut expiring, move || tell.send(peer.close()).unwrap());
    closed.recv().unwrap().unwrap();
    finish(send).unwrap();
    fails_with(ErrorKind::Timeout, finish(expiring));
}

/// The waker waits on the progress thread for an answer that depends on another thread's being woken.
fn a_waker_that_blocks_leaves_no_thread_asleep(rank: &Rank) {
    let pair = Pair::new(rank);
    if !rank.leads() {
        rank.meet();
        thread::sleep(MOMENT);
        pair.peer.tag(1).send(&[1u8]).unwrap();
        pair.peer.tag(2).recv(&mut [0u8]).unwrap();
        pair.peer.tag(3).send(&[3u8]).unwrap();
        return;
    }
    let mut expiring = pair.peer.timeout(MOMENT).recv_owned([0u8]);
    let (peer, (tell, heard)) = (pair.peer.clone(), mpsc::channel());
    when_finished(&mut expiring, move || {
        tell.send(Ok(0)).unwrap();
        let answer = peer.tag(3).timeout(RIG.allow(Duration::from_secs(5))).recv(&mut [0u8]);
        tell.send(answer.map(|it| it.tag())).unwrap();
    });
    heard.recv().unwrap().unwrap();
    rank.meet();
    pair.peer.tag(1).recv(&mut [0u8]).unwrap();
    pair.peer.tag(2).send(&[2u8]).unwrap();
    assert_eq!(heard.recv().unwrap().unwrap(), 3);
}

fn a_message_behind_one_that_was_received_still_wakes(rank: &Rank) {
    let pair = Pair::new(rank);
    for _ in 0..40 {
        if !rank.leads() {
            rank.meet();
            [1, 2].into_iter().for_each(|tag| _ = pair.peer.tag(tag).send(&[0u8]).unwrap());
            continue;
        }
        let (tell, woken) = mpsc::channel();
        let mut second = pair.peer.tag(2).recv_owned([0u8]);
        when_finished(&mut second, move || tell.send(()).unwrap());
        // Lets the background thread fall asleep.
        thread::sleep(MOMENT / 10);
        rank.meet();
        pair.peer.tag(1).recv(&mut [0u8]).unwrap();
        woken.recv_timeout(RIG.allow(Duration::from_secs(10))).unwrap();
        second.wait().0.unwrap();
    }
}
