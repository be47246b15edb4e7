//! Requests and registrations that fail.

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::*;

#[test]
fn aborting_flushes_what_was_posted() {
    let Some([a, b]) = sides() else { return };
    let (near, _far) = connect(a.queue_pair(), b.queue_pair());
    // SAFETY: no memory is involved.
    unsafe { near.post_receive(5, Segment::default()) }.unwrap();
    near.abort().unwrap();
    let flushed = a.next();
    assert_eq!((flushed.id(), flushed.result().unwrap_err().is_flush()), (5, true));
}

#[test]
fn a_vanished_peer_fails_the_next_request() {
    let Some([a, b]) = sides() else { return };
    let (near, far) = connect(a.queue_pair(), b.queue_pair());
    drop(far);
    // SAFETY: no memory is involved.
    unsafe { near.post_send(1, [], SendOptions::default()) }.unwrap();
    let failure = a.next().result().unwrap_err();
    assert!(failure.is_unreachable() && failure.likely_cause().is_some());
    assert!(failure.to_string().starts_with("transport retry counter exceeded (status 12"), "{failure}");
}

#[test]
fn a_dropped_region_can_no_longer_be_written() {
    let Some([a, b]) = sides() else { return };
    let (near, _far) = connect(a.queue_pair(), b.queue_pair());
    let (source, stale) = (a.buffer(b"late"), b.buffer(&[0; 4]).remote());
    // SAFETY: the segment is of a `Buffer`.
    unsafe { near.post_write(1, [source.all()], stale, SIGNALLED) }.unwrap();
    assert_eq!(a.next().result().unwrap_err().text(), "remote access error");
}

#[test]
fn a_full_queue_is_told_from_a_lack_of_memory() {
    let Some([a, _]) = sides() else { return };
    let queue_pair = a.queue_pair();
    // SAFETY: no memory is involved.
    let refusal = (0..100 * DEPTH).find_map(|_| unsafe { queue_pair.post_receive(0, Segment::default()) }.err());
    assert_eq!(refusal.unwrap().kind, ErrorKind::QueueFull);
}

#[test]
fn an_overrun_completion_queue_raises_an_event() {
    let Some([a, b]) = sides() else { return };
    let device = a.domain.device();
    assert_eq!(device.next_event().unwrap(), None);
    let tiny = CompletionQueue::new(a.completions.channel(), 1).unwrap();
    let cramped = QueuePair::new(&a.domain, QueuePairConfig { send_completions: &tiny, ..a.config() }).unwrap();
    let (near, _far) = connect(cramped, b.queue_pair());
    let (source, target) = (a.buffer(&[1]), b.buffer(&[0]));
    for _ in 0..DEPTH {
        // SAFETY: the segment is of a `Buffer`.
        unsafe { near.post_write(0, [source.all()], target.remote(), SIGNALLED) }.unwrap();
    }
    assert!(readable(device, PATIENCE));
    let events: Vec<_> = std::iter::from_fn(|| device.next_event().unwrap()).collect();
    assert!(events.contains(&AsyncEvent::Fatal { what: "CQ error" }), "{events:?}");
}

#[test]
fn memory_that_cannot_be_pinned_lists_the_likely_causes() {
    let Some([a, _]) = sides() else { return };
    let pages = Pages::new(4096);
    // SAFETY: nothing refers to the pages, and the registration is dropped at once.
    let error = unsafe {
        rustix::mm::mprotect(pages.start.cast(), pages.len, rustix::mm::MprotectFlags::empty()).unwrap();
        MemoryRegion::register(&a.domain, pages.start as u64, pages.len, Access::LOCAL_WRITE).err().unwrap()
    };
    assert_eq!((error.kind, error.errno), (ErrorKind::CannotPin, Some(Errno::FAULT)));
    assert!(["nvidia_peermem", "BAR1", "4 KiB"].iter().all(|hint| error.to_string().contains(hint)), "{error}");
}

#[test]
fn a_registration_past_the_lock_limit_names_the_limit() {
    let Some([a, _]) = sides() else { return };
    // Capabilities belong to this thread. The limit is the process's, but leaves the other tests room.
    let mut held = capabilities(None).unwrap();
    held.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, held).unwrap();
    let before = getrlimit(Resource::Memlock);
    let limit = before.current.unwrap_or(u64::MAX).min(8 << 20);
    setrlimit(Resource::Memlock, Rlimit { current: Some(limit), ..before }).unwrap();

    let pages = Pages::new(256 << 20);
    // SAFETY: no remote access is granted.
    let refused = unsafe { MemoryRegion::register(&a.domain, pages.start as u64, pages.len, Access::LOCAL_READ) };
    setrlimit(Resource::Memlock, before).unwrap();

    let (error, device, limit) = (refused.err().unwrap(), a.domain.device().name(), error::size_text(limit));
    assert_eq!((error.kind, error.errno), (ErrorKind::MemoryLockLimit, Some(Errno::NOMEM)));
    assert_eq!(error.cause, format!("cannot register 256 MiB with {device}: the locked-memory limit is {limit}"));
}

#[test]
fn a_descriptor_that_is_no_dma_buf_is_refused() {
    let Some([a, _]) = sides() else { return };
    let file = tempfile::tempfile().unwrap();
    // SAFETY: no remote access is granted.
    let refused = unsafe { MemoryRegion::register_dma_buf(&a.domain, file.as_fd(), 0, 0, 4096, Access::LOCAL_READ) };
    let error = refused.err().unwrap();
    assert!(error.cause.starts_with("cannot register 4 KiB of a dma-buf"), "{error}");
    if a.domain.device().name().starts_with("rxe") {
        assert_eq!((error.kind, error.errno), (ErrorKind::Unsupported, Some(Errno::OPNOTSUPP)));
    }
}
