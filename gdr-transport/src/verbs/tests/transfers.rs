//! Requests that succeed.

use super::*;

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_send_gathers_two_segments_and_carries_its_immediate() {
    let Some([a, b]) = sides() else { return };
    let (sender, receiver) = connect(a.queue_pair(), b.queue_pair());
    let (header, payload, inbox) = (a.buffer(b"head"), a.buffer(&pattern(9000)), b.buffer(&[0; 10_000]));
    // SAFETY: the segments are of `Buffer`s.
    unsafe {
        receiver.post_receive(1, inbox.all()).unwrap();
        let options = SendOptions { immediate: Some(0x0102_0304), ..SIGNALLED };
        sender.post_send(2, [header.all(), payload.all()], options).unwrap();
    }
    let received = b.expect(1);
    assert!(received.is_receive() && !a.expect(2).is_receive());
    assert_eq!((received.byte_len(), received.immediate()), (9004, Some(0x0102_0304)));
    assert_eq!(received.queue_pair(), receiver.number());
    assert_eq!(inbox.contents()[..9004], [b"head", &pattern(9000)[..]].concat());
}

#[test]
fn an_inline_send_copies_at_once_and_an_unsignalled_one_is_silent() {
    let Some([a, b]) = sides() else { return };
    let greedy = QueuePair::new(&a.domain, QueuePairConfig { max_inline: 1 << 16, ..a.config() }).unwrap();
    let (sender, receiver) = connect(greedy, b.queue_pair());
    let inbox = b.buffer(&[0; 5]);
    let inline = SendOptions { inline: true, ..Default::default() };
    let mut message = *b"hello";
    let too_long = vec![0; sender.max_inline() as usize + 1];
    // SAFETY: the segments are inline or of a `Buffer`.
    unsafe {
        let refused = sender.post_send(0, [Segment::unregistered(&too_long)], inline).unwrap_err();
        assert!(refused.cause.contains("inline"), "{refused}");
        sender.post_send(1, [Segment::unregistered(&[]), Segment::unregistered(&message)], inline).unwrap();
        std::hint::black_box(&mut message).fill(0);
        sender.post_send(2, [], SIGNALLED).unwrap();
        receiver.post_receive(3, inbox.all()).unwrap();
        receiver.post_receive(4, Segment::default()).unwrap();
    }
    a.expect(2);
    assert_eq!([3, 4].map(|id| b.expect(id)).map(|got| (got.byte_len(), got.immediate())), [(5, None), (0, None)]);
    assert_eq!(inbox.contents(), b"hello");
}

#[test]
fn written_bytes_can_be_read_back() {
    let Some([a, b]) = sides() else { return };
    let (near, far) = connect(a.queue_pair(), b.queue_pair());
    let bytes = pattern(300_001);
    let zeros = vec![0; bytes.len()];
    let (source, target, copy) = (a.buffer(&bytes), b.buffer(&zeros), a.buffer(&zeros));
    // SAFETY: the segments are of `Buffer`s.
    unsafe {
        far.post_receive(1, Segment::default()).unwrap();
        near.post_write(2, [source.all()], target.remote(), SendOptions::default()).unwrap();
        near.post_read(3, copy.all(), target.remote(), true).unwrap();
        let announce = SendOptions { immediate: Some(7), fence: true, ..SIGNALLED };
        near.post_write(4, [], target.remote(), announce).unwrap();
    }
    a.expect(3);
    a.expect(4);
    assert_eq!(b.expect(1).immediate(), Some(7));
    assert!(target.contents() == bytes && copy.contents() == bytes);
}

#[test]
fn a_queue_pair_connected_to_itself_copies_locally() {
    let Some([a, _]) = sides() else { return };
    let unconnected = a.queue_pair();
    let address = unconnected.address();
    let loopback = unconnected.connect(&address, &PathConfig::default()).unwrap();
    let (source, target) = (a.buffer(b"loop"), a.buffer(&[0; 4]));
    // SAFETY: the segments are of `Buffer`s.
    unsafe { loopback.post_read(1, target.all(), source.remote(), true) }.unwrap();
    a.expect(1);
    assert_eq!(target.contents(), b"loop");
    assert_eq!((loopback.peer(), loopback.max_message_len()), (address, a.port.max_message_len));
}

#[test]
fn a_shared_queue_serves_several_queue_pairs() {
    let Some([a, b]) = sides() else { return };
    let shared = SharedReceiveQueue::new(&b.domain, DEPTH).unwrap();
    let sharing = || QueuePair::new(&b.domain, QueuePairConfig { receives: Receives::Shared(&shared), ..b.config() });
    let pairs = [(); 2].map(|()| connect(a.queue_pair(), sharing().unwrap()));
    let inboxes = [(); 2].map(|()| b.buffer(&[0]));
    // SAFETY: the segments are of `Buffer`s.
    unsafe {
        shared.post_receive(0, inboxes[0].all()).unwrap();
        pairs[0].1.post_receive(1, inboxes[1].all()).unwrap();
    }
    drop(shared);
    for (index, (sender, receiver)) in pairs.iter().enumerate() {
        let message = a.buffer(&[index as u8 + 1]);
        // SAFETY: the segment is of a `Buffer`.
        unsafe { sender.post_send(9, [message.all()], SIGNALLED) }.unwrap();
        a.expect(9);
        assert_eq!(b.expect(index as u64).queue_pair(), receiver.number());
        assert_eq!(inboxes[index].contents(), message.contents());
    }
}

#[test]
fn only_a_solicited_message_wakes_one_who_waits_for_that() {
    let Some([a, b]) = sides() else { return };
    let (sender, receiver) = connect(a.queue_pair(), b.queue_pair());
    let channel = b.completions.channel();
    b.completions.arm(Wake::OnSolicited).unwrap();
    for solicited in [false, true] {
        // SAFETY: no memory is involved.
        unsafe {
            receiver.post_receive(1, Segment::default()).unwrap();
            sender.post_send(2, [], SendOptions { solicited, ..SIGNALLED }).unwrap();
        }
        a.expect(2);
        assert_eq!(readable(channel, if solicited { PATIENCE } else { Duration::from_millis(100) }), solicited);
    }
    assert_eq!([channel.drain().unwrap(), channel.drain().unwrap()], [1, 0]);
    assert_eq!(b.completions.poll(&mut [Completion::default(); 4]).unwrap().len(), 2);
}

#[test]
fn a_forked_child_that_drops_a_queue_pair_leaves_it_working() {
    let Some([a, b]) = sides() else { return };
    let (near, _far) = connect(a.queue_pair(), b.queue_pair());
    // SAFETY: the child only drops a queue pair whose parents are still shared, which neither locks nor frees.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(near);
        // SAFETY: ends the child without running the harness's code.
        unsafe { libc::_exit(0) };
    }
    rustix::process::waitpid(rustix::process::Pid::from_raw(child), rustix::process::WaitOptions::empty()).unwrap();
    let (source, target) = (b.buffer(b"kept"), a.buffer(&[0; 4]));
    // SAFETY: the segments are of `Buffer`s.
    unsafe { near.post_read(1, target.all(), source.remote(), true) }.unwrap();
    a.expect(1);
    assert_eq!(target.contents(), b"kept");
}
