//! Ordering against the application's kernels.

use std::time::Duration;

use cudarc::driver::{CudaContext, DevicePtr, result};
use gdr_transport::ErrorKind;

use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

const SLOW_KERNEL: Duration = Duration::from_millis(200);
const FILLED: u8 = 0x3C;

/// A kernel cannot reach pageable memory.
const WAYS: &[Way] = &[
    Way::new("pinned", &[], Mem::Pinned, Mem::Pinned),
    Way::new("pinned to device", &[], Mem::Pinned, Mem::Device),
    Way::new("managed to pinned", &[], Mem::Managed, Mem::Pinned),
    Way::STAGED,
    Way::PULL,
    Way::PUSH,
    Way::RING,
    Way::GDR,
];

pub fn scenarios() -> Vec<Scenario> {
    vec![
        with_kernels(a_send_waits_for_the_kernel_that_fills_its_buffer),
        with_kernels(a_receive_waits_for_the_kernel_that_reads_its_buffer),
        Scenario::new(waiting_for_a_stream_keeps_the_posting_order).gpu(),
        Scenario::new(a_send_that_waits_for_its_stream_can_be_cancelled).gpu(),
        Scenario::new(a_cudarc_slice_waits_for_its_own_stream).gpu(),
        Scenario::new(a_kernel_on_another_stream_holds_nothing_up).gpu(),
    ]
}

fn with_kernels<F: Fn(&Rank, Way) + Copy + Send + 'static>(body: F) -> Scenario {
    Scenario::around::<F>(move |rank| Way::each(rank, WAYS, body)).gpu()
}

fn a_send_waits_for_the_kernel_that_fills_its_buffer(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let block = way.block(&pair, large());
    let parts = [block.part(0..SMALL), block.part(SMALL..large())];
    let stream = rank.gpu().stream();
    // Set-up could wait for the kernel by accident, so it is got out of the way.
    pair.pass(&block, 0, large());
    rank.meet();
    let requests = if rank.leads() {
        stream.fill_after(SLOW_KERNEL, block.buffer(), .., FILLED);
        parts.map(|part| pair.peer.stream(on(&stream)).send_owned(part))
    } else {
        parts.map(|part| pair.peer.options().recv_owned(part))
    };
    requests.into_iter().for_each(|request| _ = finish(request).unwrap());
    block.buffer().verify_byte(FILLED, ..).unwrap();
}

fn a_receive_waits_for_the_kernel_that_reads_its_buffer(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let (block, seen) = (way.block(&pair, large()), pair.alloc(Mem::Device, large()));
    let parts = [block.part(0..SMALL), block.part(SMALL..large())];
    let stream = rank.gpu().stream();
    pair.pass(&block, 0, large());
    block.fill(rank.index as u64, 0..large());
    rank.meet();
    if rank.leads() {
        let sends = parts.map(|part| pair.peer.options().send_owned(part));
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    } else {
        stream.copy_after(SLOW_KERNEL, block.buffer(), seen.buffer());
        let receives = parts.map(|part| pair.peer.stream(on(&stream)).recv_owned(part));
        receives.into_iter().for_each(|receive| _ = finish(receive).unwrap());
        seen.check(1, 0..large());
        block.check(0, 0..large());
    }
}

fn waiting_for_a_stream_keeps_the_posting_order(rank: &Rank) {
    let pair = Pair::new(rank);
    let lengths = [SMALL, SMALL, large(), large(), SMALL, 0];
    let kinds = [Mem::Device, Mem::Pageable, Mem::Device, Mem::Pageable, Mem::Pinned, Mem::Device];
    let blocks = kinds.map(|mem| pair.alloc(mem, large()));
    let stream = rank.gpu().stream();
    for (round, delayed) in [0, 1].into_iter().enumerate() {
        let seed = |index: usize| (10 * round + index) as u64;
        if rank.leads() {
            blocks.iter().enumerate().for_each(|(index, block)| block.fill(seed(index), 0..lengths[index]));
        }
        rank.meet();
        if rank.index == delayed {
            stream.delay(SLOW_KERNEL);
        }
        let post = |(index, block): (usize, &Block)| {
            let options = if index % 2 == 0 { pair.peer.stream(on(&stream)) } else { pair.peer.options() };
            if rank.leads() {
                options.word(seed(index)).send_owned(block.part(0..lengths[index]))
            } else {
                options.recv_owned(block.whole())
            }
        };
        let requests: Vec<_> = blocks.iter().enumerate().map(post).collect();
        for (index, request) in requests.into_iter().enumerate() {
            assert_eq!(finish(request).unwrap().word(), seed(index));
            blocks[index].check(seed(index), 0..lengths[index]);
        }
    }
}

fn a_send_that_waits_for_its_stream_can_be_cancelled(rank: &Rank) {
    let pair = Pair::new(rank);
    let block = pair.alloc(Mem::Device, large());
    let stream = rank.gpu().stream();
    if rank.leads() {
        stream.delay(SLOW_KERNEL);
        let options = pair.peer.stream(on(&stream)).synchronous();
        let cancelled = options.send_owned(block.whole());
        let timed_out = options.timeout(MOMENT / 10).send_owned(block.part(0..SMALL));
        cancelled.cancel();
        fails_with(ErrorKind::Cancelled, finish(cancelled));
        fails_with(ErrorKind::Timeout, finish(timed_out));
    }
    pair.pass(&block, 0, large());
    assert_eq!(pair.peer.mask(0).try_probe().unwrap(), None);
}

fn a_cudarc_slice_waits_for_its_own_stream(rank: &Rank) {
    let pair = Pair::new(rank);
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let mut slice = stream.alloc_zeros::<u8>(large()).unwrap();
    pair.pass(&pair.alloc(Mem::Pool, large()), 0, large());

    // Holds the slice's stream back behind a slow kernel, and queues a fill behind that.
    let slow = rank.gpu().stream();
    let gate = stream.context().new_event(None).unwrap();
    slow.delay(SLOW_KERNEL * (1 + rank.index as u32));
    // SAFETY: the event, both streams and the slice outlive the work, and the length is the slice's.
    unsafe {
        result::event::record(gate.cu_event(), slow.raw()).unwrap();
        stream.wait(&gate).unwrap();
        let byte = if rank.leads() { FILLED } else { UNTOUCHED };
        result::memset_d8_async(slice.device_ptr(&stream).0, byte, large(), stream.cu_stream()).unwrap();
    }
    if rank.leads() { pair.peer.send(&slice) } else { pair.peer.recv(&mut slice) }.unwrap();
    assert!(stream.clone_dtoh(&slice).unwrap() == vec![FILLED; large()]);
}

fn a_kernel_on_another_stream_holds_nothing_up(rank: &Rank) {
    const LEN: usize = 100_000;
    let pairs: Vec<_> = Way::available(Way::WITH_GPU).map(|way| (way, way.pair(rank))).collect();
    let blocks: Vec<_> = pairs.iter().map(|(way, pair)| way.block(pair, LEN)).collect();
    for ((_, pair), block) in pairs.iter().zip(&blocks) {
        pair.pass(block, 0, LEN);
        block.fill(rank.index as u64, 0..LEN);
    }
    let stream = rank.gpu().stream();
    rank.meet();
    stream.delay(RIG.allow(Duration::from_millis(1500)));
    for ((way, pair), block) in pairs.iter().zip(&blocks) {
        for mut part in [block.part(0..SMALL), block.part(SMALL..LEN)] {
            if rank.leads() { pair.peer.send(&part) } else { pair.peer.recv(&mut part) }.unwrap();
        }
        assert!(!stream.is_idle(), "{} waited for the kernel", way.name);
    }
    blocks.iter().for_each(|block| block.check(0, 0..LEN));
}
