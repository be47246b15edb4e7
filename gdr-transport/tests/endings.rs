//! What can still be learnt from a receive that was cut short, and from a queue whose context has closed.

use std::thread;
use std::time::Duration;

use gdr_transport::{CompletionQueue, Context, Endpoint, ErrorKind, Link, Path};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

fn looped() -> Endpoint {
    let context = Context::builder().links([Link::Shm]).build().unwrap();
    context.connect_to(&context.address().unwrap()).unwrap()
}

fn is_readable(queue: &CompletionQueue) -> bool {
    poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn a_truncated_receive_tells_its_path() {
    for len in [8, 1 << 20] {
        let error = looped().tag(3).sendrecv(&vec![1u8; len], &mut [0u8; 4]).unwrap_err();
        let got = error.transfer().unwrap();
        assert_eq!((error.kind(), got.path(), got.len(), got.tag()), (ErrorKind::Truncated, Path::Host, len, 3));
    }
}

#[test]
fn a_close_wakes_every_thread_that_waits_on_a_queue() {
    let peer = looped();
    let queue = peer.context().completion_queue().unwrap();
    let receive = peer.options().recv_owned([0u8]);
    queue.watch(&receive, 7).unwrap();
    let mut outcomes = thread::scope(|scope| {
        let waiters = [(); 3].map(|()| scope.spawn(|| queue.wait(None).map_err(|error| error.kind())));
        thread::sleep(Duration::from_millis(20));
        peer.context().close().unwrap();
        waiters.map(|waiter| waiter.join().unwrap())
    });
    outcomes.sort_by_key(Result::is_err);
    assert_eq!(outcomes, [Ok(Some(7)), Err(ErrorKind::Closed), Err(ErrorKind::Closed)]);
    assert_eq!(peer.context().completion_queue().unwrap().poll().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_closed_queue_does_not_end_before_its_requests() {
    let (closed, peer) = (Context::new().unwrap(), looped());
    let (queue, receive) = (closed.completion_queue().unwrap(), peer.options().recv_owned([0u8]));
    queue.watch(&receive, 6).unwrap();
    queue.watch(&receive, 7).unwrap();
    closed.close().unwrap();
    assert!(queue.poll().unwrap().is_none() && !is_readable(&queue));
    peer.send(&[1u8]).unwrap();
    assert_eq!(queue.wait(None).unwrap(), Some(7));
    assert!(is_readable(&queue) && queue.poll().is_err());
}
