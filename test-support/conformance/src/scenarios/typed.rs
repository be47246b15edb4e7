//! `Context::alloc_zeros`, and owned ranges of a slice.

use std::ops::Bound;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaView, DevicePtr, sys};
use gdr_transport::{Channel, ErrorKind, Layout, Memory, Method, Path, SharedSlice};
use gpu_kit::{StandIn, Stream, pattern};

use crate::harness::{Rank, Scenario};
use crate::kit::*;

/// Longer than an eager message.
const ROW: usize = 300 * KIB;
const GLOBAL: sys::CUstreamCaptureMode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;

pub fn scenarios() -> Vec<Scenario> {
    let on_a_small_gpu = |scenario: Scenario| scenario.stand_in().env("CUDA_STAND_IN_MEMORY_MIB", "128");
    vec![
        Scenario::new(a_slice_is_zeroed_and_has_its_own_allocation).ranks(1).gpu(),
        Scenario::new(slices_move_in_one_copy).gpu().shm_only(),
        Scenario::new(odd_lengths_and_ranges_are_refused_or_empty).ranks(1).gpu(),
        Scenario::new(dropped_slices_do_not_pile_up).ranks(1).gpu(),
        on_a_small_gpu(Scenario::new(a_full_gpu_takes_dropped_slices_back).ranks(1)),
        on_a_small_gpu(Scenario::new(a_full_gpu_waits_for_a_peer_to_unmap).shm_only()),
        Scenario::new(allocating_goes_on_beside_a_waiting_step).gpu(),
        Scenario::new(allocating_leaves_a_capture_alone).ranks(1).gpu(),
        Scenario::new(requests_own_ranges_and_follow_the_grids_work).gpu(),
        Scenario::new(channels_own_ranges_on_a_stream_and_in_a_graph).gpu(),
        Scenario::new(an_unordered_range_waits_for_its_stream_only_once).gpu(),
        Scenario::new(the_last_range_frees_the_slice_outside_a_capture).gpu(),
        Scenario::new(ranges_that_overlap_may_go_both_ways).gpu(),
        Scenario::new(a_receive_dropped_while_it_unpacks_keeps_its_message).gpu().shm_only(),
        Scenario::new(untracked_ranges_cost_no_more_calls_than_raw_buffers).stand_in(),
    ]
}

fn ranges_that_overlap_may_go_both_ways(rank: &Rank) {
    let (pair, [stream]) = (Pair::new(rank), new_streams());
    let [ours, theirs] = [rank.index, 1 - rank.index].map(|seed| pattern::bytes(seed as u64, 3 * ROW));
    for (from, to) in [([0, 1], [0, 1]), ([0, 1], [1, 2]), ([2, 0], [0, 2])] {
        let mut grid = SharedSlice::new(stream.clone_htod(&ours).unwrap());
        let [outgoing, incoming] = [from, to].map(|rows| Layout::blocks(ROW, &rows).unwrap());
        // The late rank finds the message waiting, so its receive starts before its send.
        if rank.leads() {
            pair.peer.options().probe().unwrap();
        }
        let options = pair.peer.options().send_layout(&outgoing).recv_layout(&incoming);
        options.sendrecv(&grid.slice(..).unwrap(), &mut grid).unwrap();
        let found = read(&stream, grid.view());
        for (from, to) in from.into_iter().zip::<[usize; 2]>(to) {
            assert!(found[to * ROW..][..ROW] == theirs[from * ROW..][..ROW], "row {from} to row {to}");
        }
    }
}

/// Beside a step, the message comes from the sender's GPU, and its receive may finish after its send.
fn a_receive_dropped_while_it_unpacks_keeps_its_message(rank: &Rank) {
    const LEN: usize = 8 * MIB;
    let (pair, [stream]) = (Pair::new(rank), new_streams());
    let backwards = Layout::blocks(64, &Vec::from_iter((0..LEN / 64).rev())).unwrap();
    for seed in 0..4 {
        let (message, mut found) = (pattern::bytes(seed, LEN), vec![0u8; LEN]);
        let slice = SharedSlice::new(stream.clone_htod(&message).unwrap()).unordered().unwrap();
        while_both_wait(&pair, By::Channel, || {
            let options = pair.peer.tag(9);
            if rank.leads() {
                options.send(&slice).unwrap();
                return rank.meet();
            }
            let receive = options.layout(&backwards).recv_owned(slice.slice(..).unwrap());
            rank.meet();
            drop(receive);
            options.recv(&mut found).unwrap();
            assert!(found == message);
        });
    }
}

fn new_streams<const N: usize>() -> [Arc<CudaStream>; N] {
    let context = CudaContext::new(0).unwrap();
    [(); N].map(|()| context.new_stream().unwrap())
}

/// A stream for [`delay`], whose kernel has been loaded.
pub(super) fn kernel_stream(rank: &Rank) -> Stream {
    let kernels = rank.gpu().stream();
    kernels.delay(Duration::ZERO);
    kernels
}

/// Keeps the later work of `stream` from running for `time`.
pub(super) fn delay(kernels: &Stream, stream: &CudaStream, time: Duration) {
    kernels.delay(time);
    let event = stream.context().new_event(None).unwrap();
    // SAFETY: the event and the stream are alive, and of the current context.
    unsafe { sys::cuEventRecord(event.cu_event(), kernels.raw()) }.result().unwrap();
    stream.wait(&event).unwrap();
}

fn read(stream: &Arc<CudaStream>, view: CudaView<'_, u8>) -> Vec<u8> {
    let bytes = stream.clone_dtoh(&view).unwrap();
    stream.synchronize().unwrap();
    bytes
}

/// Three rows, on the GPU so that a copy of them does not block the host.
fn rows(stream: &Arc<CudaStream>, seed: usize) -> CudaSlice<u8> {
    let rows = stream.clone_htod(&pattern::bytes(seed as u64, 3 * ROW)).unwrap();
    stream.synchronize().unwrap();
    rows
}

/// The rows of seed `own`, with the middle row of seed `theirs` in place of the last.
fn rows_with_halo(own: usize, theirs: usize) -> Vec<u8> {
    let [own, theirs] = [own, theirs].map(|seed| pattern::bytes(seed as u64, 3 * ROW));
    [&own[..2 * ROW], &theirs[ROW..2 * ROW]].concat()
}

fn address<T>(slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

/// The id of the allocation at `address`, or 0 if there is none.
fn buffer_id(address: u64) -> u64 {
    let (mut name, mut id) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID, 0u64);
    // SAFETY: the place is as large as the attribute.
    unsafe { sys::cuPointerGetAttributes(1, &mut name, &mut (&raw mut id).cast(), address) }.result().unwrap();
    id
}

/// The slice takes the memory of a dropped `Buffer`, since the waiting step keeps that from being freed.
fn assert_reused_memory_is_zeroed(pair: &Pair, stream: &Arc<CudaStream>) {
    let buffer = pair.context().alloc(Memory::Device(0), 20 * MIB).unwrap();
    // SAFETY: the buffer is that long, and outlives the fill.
    unsafe { sys::cuMemsetD8Async(buffer.as_ptr() as u64, 7, ROW, stream.cu_stream()) }.result().unwrap();
    stream.synchronize().unwrap();
    drop(buffer);
    sleep(MOMENT);
    let slice = pair.context().alloc_zeros::<u8>(stream, 20 * MIB).unwrap();
    assert!(read(stream, slice.slice(..ROW)) == [0; ROW]);
}

fn a_slice_is_zeroed_and_has_its_own_allocation(_: &Rank) {
    let (context, [stream]) = (context_with(&[]), new_streams());
    let slice = context.alloc_zeros::<f64>(&stream, 1000).unwrap();
    drop(context);
    let (mut base, mut len) = (0, 0);
    // SAFETY: a plain query.
    unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut len, address(&slice)) }.result().unwrap();
    assert_eq!((base, len), (address(&slice), 2 * MIB));
    let values = stream.clone_dtoh(&slice).unwrap();
    drop(slice);
    stream.synchronize().unwrap();
    assert_eq!((values, buffer_id(base)), (vec![0.0; 1000], 0));
}

fn slices_move_in_one_copy(rank: &Rank) {
    let (pair, [stream]) = (Pair::with(rank, IPC_ONLY), new_streams());
    let alloc = || pair.context().alloc_zeros::<u8>(&stream, 3 * ROW).unwrap();
    let (mut ours, mut theirs, pooled) = (alloc(), alloc(), rows(&stream, rank.index));
    assert_mentions(pair.peer.explain(&pooled), &["Context::alloc_zeros"]);
    stream.memcpy_dtod(&pooled, &mut ours).unwrap();
    let got = pair.peer.sendrecv(&ours, &mut theirs).unwrap();
    assert_eq!((got.path(), got.method()), (Path::CudaIpc, Method::Direct));
    assert!(read(&stream, theirs.as_view()) == pattern::bytes(1 - rank.index as u64, 3 * ROW));
}

fn odd_lengths_and_ranges_are_refused_or_empty(_: &Rank) {
    let (context, [stream]) = (context_with(&[]), new_streams());
    for len in [usize::MAX / 8 + 2, usize::MAX / 8] {
        fails_with(ErrorKind::InvalidArgument, context.alloc_zeros::<u64>(&stream, len));
    }
    let error = fails_with(ErrorKind::Cuda, context.alloc_zeros::<u64>(&stream, 1 << 40));
    assert_mentions(error, &["cannot allocate", "GPU 0", "OUT_OF_MEMORY"]);
    assert!(SharedSlice::new(context.alloc_zeros::<u64>(&stream, 0).unwrap()).is_empty());
    assert_eq!(context.alloc_zeros::<[u8; 0]>(&stream, 5).unwrap().len(), 5);

    // cudarc keeps the error of a drop for its next call.
    stream.context().record_err(sys::CUresult::CUDA_ERROR_INVALID_VALUE.result());
    assert_mentions(fails_with(ErrorKind::Cuda, context.alloc_zeros::<u8>(&stream, 1)), &["INVALID_VALUE"]);

    let middle = SharedSlice::new(stream.clone_htod(&[0u32, 1, 2, 3, 4, 5]).unwrap()).slice(1..=4).unwrap();
    assert_mentions(fails_with(ErrorKind::InvalidArgument, middle.slice(2..5)), &["2..5", "4 elements"]);
    fails_with(ErrorKind::InvalidArgument, middle.slice(..=usize::MAX));
    fails_with(ErrorKind::InvalidArgument, middle.slice((Bound::Excluded(2), Bound::Excluded(2))));
    assert!(middle.slice(4..).unwrap().is_empty());
    let (itself, mut got) = (context.connect_to(&context.address().unwrap()).unwrap(), [0u32; 2]);
    for inner in [middle.slice(1..3), middle.slice(1..3).and_then(SharedSlice::unordered)] {
        itself.sendrecv(&inner.unwrap(), &mut got).unwrap();
        assert_eq!(std::mem::take(&mut got), [2, 3]);
    }
}

/// Allocates and drops 512 MiB, and tells how many MiB were ever held at once.
fn most_held(context: &gdr_transport::Context, stream: impl Fn(usize) -> Arc<CudaStream>) -> usize {
    let mut held = Vec::new();
    let round = |round| {
        // It takes 2 MiB.
        let address = address(&context.alloc_zeros::<u8>(&stream(round), 1).unwrap());
        held.push((address, buffer_id(address)));
        held.retain(|&(address, id)| buffer_id(address) == id);
        2 * held.len()
    };
    (0..256).map(round).max().unwrap()
}

fn dropped_slices_do_not_pile_up(rank: &Rank) {
    let (context, [stream], kernels) = (context_with(&[]), new_streams(), kernel_stream(rank));
    rank.case("the default stream", || assert!(most_held(&context, |_| stream.context().default_stream()) <= 256));
    let busy_at_the_bound = |round| {
        if round == 127 {
            delay(&kernels, &stream, 10 * MOMENT);
        }
        Arc::clone(&stream)
    };
    rank.case("a busy stream", || assert!(most_held(&context, busy_at_the_bound) <= 256));
}

fn a_full_gpu_takes_dropped_slices_back(rank: &Rank) {
    let (context, [one, other], kernels) = (context_with(&[]), new_streams(), kernel_stream(rank));
    for round in 0..6 {
        let stream = [Arc::clone(&one), one.context().default_stream(), Arc::clone(&other)][round % 3].clone();
        delay(&kernels, &stream, MOMENT);
        context.alloc_zeros::<u8>(&stream, 66 * MIB).unwrap();
    }
    drop(other);
    assert_mentions(fails_with(ErrorKind::Cuda, context.alloc_zeros::<u8>(&one, 66 * MIB)), &["synchronise"]);
    one.context().synchronize().unwrap();
    context.alloc_zeros::<u8>(&one, 66 * MIB).unwrap();
}

fn a_full_gpu_waits_for_a_peer_to_unmap(rank: &Rank) {
    let (pair, [stream]) = (Pair::with(rank, IPC_ONLY), new_streams());
    for _ in 0..3 {
        if rank.leads() {
            pair.peer.send(&pair.context().alloc_zeros::<u8>(&stream, 66 * MIB).unwrap().slice(..ROW)).unwrap();
        } else {
            assert_eq!(pair.peer.recv(&mut stream.alloc_zeros::<u8>(ROW).unwrap()).unwrap().method(), Method::Direct);
        }
    }
}

fn allocating_goes_on_beside_a_waiting_step(rank: &Rank) {
    let (pair, [waiting, other]) = (Pair::new(rank), new_streams());
    let (options, slice) = (pair.peer.tag(1), pair.context().alloc_zeros::<u8>(&waiting, SMALL).unwrap());
    let channel = if rank.leads() { options.recv_channel(slice) } else { options.send_channel(slice) };
    channel.matched().unwrap();
    if rank.leads() {
        channel.start(&waiting).unwrap();
        assert_reused_memory_is_zeroed(&pair, &other);
        assert!(most_held(pair.context(), |_| Arc::clone(&other)) <= 256);
        // Few slices, since a waiting stream takes only so much work.
        (0..4).for_each(|_| drop(pair.context().alloc_zeros::<u8>(&waiting, 90 * MIB).unwrap()));
        fails_with(ErrorKind::Cuda, pair.context().alloc_zeros::<u8>(&other, 1 << 44));
        rank.meet();
    } else {
        rank.meet();
        channel.start(&waiting).unwrap();
    }
    waiting.synchronize().unwrap();
    assert_eq!(channel.check().unwrap(), 1);
}

fn allocating_leaves_a_capture_alone(_: &Rank) {
    let (context, [capturing, other]) = (context_with(&[]), new_streams());
    let shared = SharedSlice::new(context.alloc_zeros::<u8>(&capturing, 1).unwrap());
    capturing.begin_capture(GLOBAL).unwrap();
    assert_mentions(fails_with(ErrorKind::InvalidArgument, context.alloc_zeros::<u8>(&capturing, 1)), &["captured"]);
    fails_with(ErrorKind::InvalidArgument, shared.slice(..).unwrap().unordered());
    // These synchronise the other stream, and then all that they can.
    let _kept: Vec<_> = (0..130).map(|_| context.alloc_zeros::<u8>(&other, 1).unwrap()).collect();
    fails_with(ErrorKind::Cuda, context.alloc_zeros::<u8>(&other, 1 << 44));
    capturing.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap();
}

/// A write of the whole grid is held up, on another stream while cudarc tracks events, and then on the slice's own.
fn requests_own_ranges_and_follow_the_grids_work(rank: &Rank) {
    let (pair, [own, other], kernels) = (Pair::new(rank), new_streams(), kernel_stream(rank));
    let mut grid = SharedSlice::new(pair.context().alloc_zeros::<u8>(&own, 3 * ROW).unwrap());
    for (seed, writer) in [(2, &other), (4, &own)] {
        let (ours, theirs) = (seed + rank.index, seed + 1 - rank.index);
        let source = rows(&own, ours);
        rank.meet();
        // The ranks differ, so that one's receive and the other's send would each come too early.
        delay(&kernels, writer, MOMENT * (1 + 3 * rank.index as u32));
        writer.memcpy_dtod(&source, &mut grid.view_mut()).unwrap();
        let receive = pair.peer.options().recv_owned(grid.slice(2 * ROW..).unwrap());
        let send = pair.peer.options().send_owned(grid.slice(ROW..2 * ROW).unwrap());
        finish(receive).and(finish(send)).unwrap();
        assert!(read(writer, grid.view()) == rows_with_halo(ours, theirs), "seed {seed}");
        own.context().synchronize().unwrap();
        // SAFETY: all work has finished, and the next round uses one stream.
        unsafe { own.context().disable_event_tracking() };
    }
}

/// The grid is cudarc's own, and is written and read on another stream than the steps.
fn channels_own_ranges_on_a_stream_and_in_a_graph(rank: &Rank) {
    let (pair, [own, steps, other], kernels) = (Pair::new(rank), new_streams(), kernel_stream(rank));
    let mut grid = SharedSlice::new(own.alloc_zeros::<u8>(3 * ROW).unwrap());
    let send = pair.peer.tag(1).send_channel(grid.slice(ROW..2 * ROW).unwrap());
    let receive = pair.peer.tag(1).recv_channel(grid.slice(2 * ROW..).unwrap());
    let start = || Channel::start_all([&send, &receive], &steps).unwrap();
    let mut round = |seed: usize, step: &dyn Fn()| {
        let (ours, theirs) = (seed + rank.index, seed + 1 - rank.index);
        let source = rows(&other, ours);
        delay(&kernels, &other, MOMENT * (1 + rank.index as u32));
        other.memcpy_dtod(&source, &mut grid.view_mut()).unwrap();
        step();
        assert!(read(&other, grid.view()) == rows_with_halo(ours, theirs), "seed {seed}");
    };
    round(2, &start);
    steps.begin_capture(GLOBAL).unwrap();
    start();
    let graph = steps.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
    [4, 6].into_iter().for_each(|seed| round(seed, &|| graph.launch().unwrap()));
    steps.synchronize().unwrap();
    assert_eq!((send.check().unwrap(), receive.check().unwrap()), (3, 3));

    // Alone, a step is not ordered by the other that shares its launch.
    let source = rows(&other, 8 + rank.index);
    delay(&kernels, &other, MOMENT * (3 - 2 * rank.index as u32));
    other.memcpy_dtod(&source, &mut grid.view_mut()).unwrap();
    if rank.leads() { &send } else { &receive }.start(&steps).unwrap();
    assert!(rank.leads() || read(&other, grid.view()) == rows_with_halo(9, 8));
    steps.synchronize().unwrap();
}

fn an_unordered_range_waits_for_its_stream_only_once(rank: &Rank) {
    let (pair, [stream], kernels) = (Pair::new(rank), new_streams(), kernel_stream(rank));
    let message = pattern::bytes(1, ROW);
    if rank.leads() {
        return (0..2).for_each(|_| _ = pair.peer.send(&message).unwrap());
    }
    pair.peer.warm_up(Memory::Device(0)).unwrap();
    delay(&kernels, &stream, 4 * MOMENT);
    let grid = SharedSlice::new(pair.context().alloc_zeros::<u8>(&stream, 2 * ROW).unwrap()).unordered().unwrap();
    pair.peer.recv(&mut grid.slice(..ROW).unwrap()).unwrap();

    let (start, busy) = (Instant::now(), 40 * MOMENT);
    delay(&kernels, &stream, busy);
    pair.peer.recv(&mut grid.slice(ROW..).unwrap()).unwrap();
    assert!(start.elapsed() < busy, "the receive has waited for the stream");
    assert!(read(&stream, grid.view()) == message.repeat(2));
}

/// The queued step is left with the only range.
fn the_last_range_frees_the_slice_outside_a_capture(rank: &Rank) {
    let (pair, [stream]) = (Pair::new(rank), new_streams());
    let slice = pair.context().alloc_zeros::<u8>(&stream, 2 * SMALL).unwrap();
    let (address, options) = (address(&slice), pair.peer.tag(1));
    let (id, range) = (buffer_id(address), SharedSlice::new(slice).slice(SMALL..).unwrap());
    let channel = if rank.leads() { options.send_channel(range) } else { options.recv_channel(range) };
    channel.matched().unwrap();
    if rank.leads() {
        sleep(3 * MOMENT);
    }
    channel.start(&stream).unwrap();
    drop(channel);
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    sleep(8 * MOMENT);
    stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap();
    eventually("the slice is freed", || {
        pair.context().alloc(Memory::Device(0), SMALL).unwrap();
        stream.synchronize().unwrap();
        buffer_id(address) != id
    });
}

/// A receive that nothing matches makes only the calls of its posting.
fn untracked_ranges_cost_no_more_calls_than_raw_buffers(rank: &Rank) {
    let (pair, stand_in) = (Pair::new(rank), StandIn::get().unwrap());
    let stream = CudaContext::new(0).unwrap().default_stream();
    let block = pair.alloc(Mem::Device, ROW);
    let mut ordered = SharedSlice::new(pair.context().alloc_zeros::<u8>(&stream, ROW).unwrap());
    let mut unordered = ordered.slice(..).unwrap().unordered().unwrap();
    let options = pair.peer.options().timeout(Duration::ZERO);
    let calls = |receive: &mut dyn FnMut() -> gdr_transport::Result<gdr_transport::Transfer>| {
        let count = || ["cuCtxGetCurrent", "cuStreamQuery", "cuEventRecord"].map(|it| stand_in.calls(it)).iter().sum();
        // The first receive on an allocation does more.
        fails_with(ErrorKind::Timeout, receive());
        sleep(MOMENT);
        fails_with(ErrorKind::Timeout, receive());
        let before: u64 = count();
        fails_with(ErrorKind::Timeout, receive());
        count() - before
    };
    let raw_on_the_stream = calls(&mut || options.stream(&stream).recv(&mut block.part(0..ROW)));
    assert_eq!(calls(&mut || options.recv(&mut ordered)), raw_on_the_stream);
    assert_eq!(calls(&mut || options.recv(&mut unordered)), calls(&mut || options.recv(&mut block.part(0..ROW))));
    rank.meet();
}
