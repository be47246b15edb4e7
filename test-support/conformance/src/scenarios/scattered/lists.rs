//! Lists of separate buffers.

use std::time::Duration;

use cudarc::driver::CudaContext;
use gdr_transport::{BufferList, ErrorKind, Layout, Method, Path, RawBuffer, Reason};
use gpu_kit::pattern;

use super::{Case, pair_for};
use crate::harness::{Rank, Scenario};
use crate::kit::*;

const LENGTHS: &[usize] = &[40_001, 0, 7, 70_000];
const TOTAL: usize = 110_008;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(a_list_of_many_members_still_arrives).gpu(),
        Scenario::new(lists_move_in_stream_order).gpu(),
        Scenario::new(a_step_is_ordered_with_each_members_users).gpu(),
        Scenario::new(a_bad_list_is_refused).gpu(),
        Scenario::new(each_members_stream_is_waited_for).gpu(),
        Scenario::new(a_list_moves_beside_a_waiting_stream).gpu().env("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    ];
    all.extend(on_every_way(a_list_matches_a_list_or_a_layout));
    all
}

/// An allocation for each member, with margins.
struct List(Vec<Block>);

impl List {
    /// On rank 0 it holds the pattern of seed 1.
    fn new(pair: &Pair, way: Way, lengths: impl IntoIterator<Item = usize>) -> Self {
        let mut skipped = 0;
        let member = |len| {
            let block = way.block(pair, len + 2 * MARGIN);
            block.clear(0..block.len());
            if pair.rank.leads() {
                block.fill_from(1, skipped, MARGIN..MARGIN + len);
            }
            skipped += len;
            block
        };
        Self(lengths.into_iter().map(member).collect())
    }

    fn buffer(&self) -> BufferList<RawBuffer> {
        BufferList::new(self.0.iter().map(|block| block.part(MARGIN..block.len() - MARGIN)))
    }

    #[track_caller]
    fn check(&self, mut message: &[u8]) {
        for block in &self.0 {
            let member = Picked::whole(block.len() - 2 * MARGIN);
            member.check(block, MARGIN, message.split_off(..member.len().min(message.len())).unwrap());
        }
    }
}

fn a_list_matches_a_list_or_a_layout(rank: &Rank, way: Way) {
    let (pair, message) = (pair_for(rank, way, &[]), pattern::bytes(1, TOTAL));
    let column = || Picked::subarray(8, &[TOTAL / 8, 3], &[0, 1], &[TOTAL / 8, 1]);
    let case = Case { source: column(), target: column(), seed: 2 };
    let (block, list) = (case.block(&pair, way), || List::new(&pair, way, LENGTHS.iter().copied()));
    let (options, mut buffer) = (case.ours(&pair).on(&pair.peer), case.buffer(&pair, &block));
    if rank.leads() {
        let list = list();
        for _ in 0..3 {
            pair.peer.send(&list.buffer()).unwrap();
        }
        options.send(&buffer).unwrap();
        return;
    }
    let reversed = List::new(&pair, way, LENGTHS.iter().rev().copied());
    let direct = pair.peer.options().recv_owned(reversed.buffer()).wait().0.unwrap();
    reversed.check(&message);
    assert!(way.name != Way::PULL.name || (direct.path(), direct.method()) == (Path::CudaIpc, Method::Direct));

    let short = List::new(&pair, way, [9, 50_000]);
    fails_with(ErrorKind::Truncated, pair.peer.recv(&mut short.buffer()));
    short.check(&message);

    assert_ne!(options.recv(&mut buffer).unwrap().reason(), Some(Reason::NoKernel));
    case.target.check(&block, MARGIN, &message);

    let list = list();
    assert_ne!(pair.peer.recv(&mut list.buffer()).unwrap().reason(), Some(Reason::NoKernel));
    list.check(&case.source.message(2));
}

/// They are more than a peer can be asked to map for one message.
fn a_list_of_many_members_still_arrives(rank: &Rank) {
    let (pair, count) = (Pair::new(rank), 300);
    let block = pair.alloc(Mem::Device, count * 400);
    let picked = Picked::subarray(200, &[count, 2], &[0, 1], &[count, 1]);
    let mut list = BufferList::new((0..count).map(|at| block.part(at * 400 + 200..(at + 1) * 400)));
    if rank.leads() {
        block.fill(1, 0..block.len());
        pair.peer.send(&list).unwrap();
    } else {
        block.clear(0..block.len());
        pair.peer.recv(&mut list).unwrap();
        picked.check(&block, 0, &picked.message(1));
    }
    pair.context().release(&list).unwrap();
}

fn a_bad_list_is_refused(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let [host, device] = [Mem::Pageable, Mem::Device].map(|mem| pair.alloc(mem, 100));
    let list = || BufferList::new([device.part(0..10), device.part(9..20)]);
    // SAFETY: the calls refuse them.
    let [null, too_long] = [(0, 1), (device.address(), GIB)].map(|(at, len)| unsafe { RawBuffer::new(at as _, len) });
    let refusals = [
        (pair.peer.send(&BufferList::new([host.whole(), device.whole()])), "not where the first is"),
        (pair.peer.send(&BufferList::new([device.whole(), host.whole()])), "not where the first is"),
        (pair.peer.send(&BufferList::new([host.whole(), null])), "null"),
        (pair.peer.send(&BufferList::new([device.whole(), too_long])), "past its device allocation"),
        (pair.peer.recv(&mut list()), "overlap"),
        (pair.peer.layout(&Layout::blocks(1, &[0]).unwrap()).send(&list()), "takes no layout"),
        (pair.peer.options().recv_channel(list()).matched(), "overlap"),
        (
            pair.peer.options().enqueue_send(on(&stream), BufferList::new([device.whole(), host.whole()])).wait().0,
            "not where",
        ),
    ];
    for (result, cause) in refusals {
        assert_mentions(fails_with(ErrorKind::InvalidArgument, result), &[cause]);
    }
    pair.assert_alive();
}

fn each_members_stream_is_waited_for(rank: &Rank) {
    let (pair, gpu) = (Pair::new(rank), CudaContext::new(0).unwrap());
    let streams = [(); 2].map(|()| gpu.new_stream().unwrap());
    let mut slices = streams.each_ref().map(|stream| stream.alloc_zeros::<u8>(50_000).unwrap());
    if !rank.leads() {
        pair.peer.recv(&mut BufferList::new(&mut slices)).unwrap();
        return assert!(streams[1].clone_dtoh(&slices[1]).unwrap() == [7; 50_000]);
    }
    // The second slice is written only after a kernel on another stream.
    let (sevens, busy) = (streams[1].clone_htod(&[7u8; 50_000]).unwrap(), rank.gpu().stream());
    let event = gpu.new_event(None).unwrap();
    busy.delay(Duration::from_millis(100));
    // SAFETY: the event and the stream are alive, and of one context.
    unsafe { gpu_kit::sys::cuEventRecord(event.cu_event(), busy.raw()) }.result().unwrap();
    streams[1].wait(&event).unwrap();
    streams[1].memcpy_dtod(&sevens, &mut slices[1]).unwrap();
    pair.peer.options().send_owned(BufferList::new(slices)).wait().0.unwrap();
}

fn a_list_moves_beside_a_waiting_stream(rank: &Rank) {
    let pair = Pair::new(rank);
    let list = List::new(&pair, Way::PULL, LENGTHS.iter().copied());
    while_both_wait(&pair, By::Channel, || {
        if rank.leads() { pair.peer.send(&list.buffer()) } else { pair.peer.recv(&mut list.buffer()) }.unwrap();
    });
    list.check(&pattern::bytes(1, TOTAL));
}

fn lists_move_in_stream_order(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    let mut lengths = LENGTHS.to_vec();
    lengths.rotate_left(rank.index);
    let [by_channel, enqueued] = [(); 2].map(|()| List::new(&pair, Way::PUSH, lengths.iter().copied()));
    let (options, list) = (pair.peer.options(), by_channel.buffer());
    let channel = if rank.leads() { options.send_channel(list) } else { options.recv_channel(list) };
    channel.start(on(&stream)).unwrap();
    let (on, list) = (on(&stream), enqueued.buffer());
    if rank.leads() { options.enqueue_send(on, list) } else { options.enqueue_recv(on, list) }.wait().0.unwrap();
    assert_eq!(channel.check().unwrap(), 1);
    [by_channel, enqueued].iter().for_each(|list| list.check(&pattern::bytes(1, TOTAL)));
}

fn a_step_is_ordered_with_each_members_users(rank: &Rank) {
    let (pair, own, busy) = (Pair::new(rank), CudaContext::new(0).unwrap().new_stream().unwrap(), rank.gpu().stream());
    let list = BufferList::new([(); 2].map(|()| own.clone_htod(&[7 * u8::from(rank.leads()); 5000]).unwrap()));
    let channel =
        if rank.leads() { pair.peer.options().send_channel(list) } else { pair.peer.options().recv_channel(list) };
    channel.matched().unwrap();
    busy.delay(Duration::from_millis(50));
    channel.start(on(&busy)).unwrap();
    assert!(own.clone_dtoh(&channel.buffer()[1]).unwrap() == [7; 5000]);
    busy.synchronize();
}
