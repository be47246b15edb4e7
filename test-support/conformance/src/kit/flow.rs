//! A few messages in one direction, by any kind of call, of which any may fail.

use std::ops::Range;
use std::time::Duration;

use gdr_transport::{Channel, Context, Endpoint, Error, Layout, RawBuffer, Request, Result};
use gpu_kit::{Gpu, Graph, Stream};

use super::{Block, Mem, UNTOUCHED, Way, on};

/// What a receive buffer is overwritten with the moment that its receive has failed.
const RECLAIMED: u8 = 0x3C;
const BUSY_FOR: Duration = Duration::from_millis(2);
const UNUSED_TAG: u64 = 1 << 40;

/// How a flow's messages are started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Calls {
    Ordinary,
    AfterABusyStream,
    /// As the last, while another stream waits for a message.
    Relayed,
    Enqueued,
    Channel,
    Graph,
}

#[derive(Clone, Copy)]
pub struct Traffic {
    pub way: Way,
    pub calls: Calls,
    /// Whether both ends have a layout. It is the same, so the bytes end up where they would with none.
    has_layouts: bool,
}

impl Traffic {
    pub const fn ordinary(way: Way) -> Self {
        Self { way, calls: Calls::Ordinary, has_layouts: false }
    }

    /// Between buffers of plain device memory.
    pub const fn by(calls: Calls, name: &'static str) -> Self {
        Self { way: Way::new(name, &[], Mem::Device, Mem::Device), calls, has_layouts: false }
    }

    const fn with_layouts(calls: Calls, name: &'static str) -> Self {
        Self { has_layouts: true, ..Self::by(calls, name) }
    }

    /// All of `len` bytes, in pieces from the last to the first. A long message has more than a link's queue takes at once.
    fn layout(self, len: usize) -> Option<Layout> {
        let piece = (len / 5000).max(24);
        let ranges = (0..len).step_by(piece).rev().map(|start| start..len.min(start + piece));
        self.has_layouts.then(|| Layout::ranges(ranges).unwrap())
    }

    /// Every path and method that the link under test has, and the calls in stream order.
    pub fn every() -> impl Iterator<Item = Self> {
        let ways = Way::available(Way::WITHOUT_GPU).chain(Way::available(Way::WITH_GPU));
        let in_stream_order = [
            Self::by(Calls::Relayed, "relayed"),
            Self::by(Calls::Enqueued, "enqueued"),
            Self::by(Calls::Channel, "channel"),
            Self::by(Calls::Graph, "graph"),
        ];
        let with_layouts = [
            Self::with_layouts(Calls::Ordinary, "layouts"),
            Self::with_layouts(Calls::Relayed, "relayed_layouts"),
            Self::with_layouts(Calls::Enqueued, "enqueued_layouts"),
            Self::with_layouts(Calls::Channel, "channel_layouts"),
        ];
        let by_scatter_lists = Way::available(&[Way::GDR])
            .map(|way| Self { has_layouts: true, ..Self::ordinary(Way { name: "gdr_layouts", ..way }) });
        ways.map(Self::ordinary).chain(in_stream_order).chain(with_layouts).chain(by_scatter_lists)
    }

    pub fn needs_gpu(self) -> bool {
        !self.way.source.is_host() || !self.way.target.is_host()
    }

    pub fn uses_a_channel(self) -> bool {
        matches!(self.calls, Calls::Channel | Calls::Graph)
    }
}

/// One end. Each message has its own part of the block, but a channel's steps all use the whole.
pub struct Flow {
    requests: Vec<Request<RawBuffer>>,
    /// The receive that keeps a stream waiting.
    obstacle: Option<Request<RawBuffer>>,
    graph: Option<Graph>,
    channel: Option<Result<Channel<RawBuffer>>>,
    streams: Vec<Stream>,
    pub block: Block,
    parts: Vec<Range<usize>>,
    traffic: Traffic,
    sends: bool,
}

/// How a flow went at one end.
pub struct Outcome {
    /// For each message, or once for a channel.
    pub results: Vec<Result<()>>,
    /// How many steps a channel has made, if it says.
    steps: Option<u64>,
}

impl Flow {
    /// Makes every buffer and stream, and starts nothing.
    pub fn new(gpu: Option<&Gpu>, context: &Context, traffic: Traffic, sends: bool, lengths: &[usize]) -> Self {
        let mut len = 0;
        let parts = lengths.iter().map(|part| (len, len += part, len)).map(|(start, (), end)| start..end);
        let parts: Vec<_> = parts.collect();
        let len = if traffic.uses_a_channel() { lengths[0] } else { len };
        let block = Block::anywhere(gpu, context, if sends { traffic.way.source } else { traffic.way.target }, len);
        if sends {
            block.fill(1, 0..len);
        } else {
            block.clear(0..len);
        }
        let gpu = gpu.filter(|_| traffic.calls != Calls::Ordinary);
        let streams: Vec<_> = gpu.iter().flat_map(|gpu| [gpu.stream(), gpu.stream()]).collect();
        // Loads the test's kernels, which must not wait until a stream does.
        streams.iter().for_each(|stream| stream.delay(Duration::ZERO));
        Self { requests: Vec::new(), obstacle: None, graph: None, channel: None, streams, block, parts, traffic, sends }
    }

    /// Waits for the other end of the channel, if the flow has one.
    pub fn open(&mut self, peer: &Endpoint) {
        if self.traffic.uses_a_channel() {
            let layout = self.traffic.layout(self.block.len());
            let (options, buffer) = (layout.as_ref().map_or(peer.options(), |it| peer.layout(it)), self.block.whole());
            let channel = if self.sends { options.send_channel(buffer) } else { options.recv_channel(buffer) };
            // After a failure, the other end may be waiting for a match that will not come.
            self.channel = Some(channel.matched().map(|_| channel).inspect_err(|_| _ = peer.close()));
        }
    }

    /// Starts every message, and waits for none.
    pub fn start(&mut self, peer: &Endpoint) {
        match self.traffic.calls {
            Calls::Channel | Calls::Graph => {
                let opened = self.channel.take().expect("the flow is open");
                return self.channel = Some(opened.and_then(|channel| self.start_steps(channel)));
            }
            Calls::Relayed => {
                let never_sent = peer.tag(UNUSED_TAG).enqueue_recv(on(&self.streams[1]), self.block.part(0..0));
                self.obstacle = Some(never_sent.into_request());
            }
            _ => {}
        }
        self.requests = (0..self.parts.len()).map(|index| self.start_message(peer, index)).collect();
    }

    fn start_message(&self, peer: &Endpoint, index: usize) -> Request<RawBuffer> {
        let (mut options, part) = (peer.tag(index as u64), self.block.part(self.parts[index].clone()));
        let layout = self.traffic.layout(self.parts[index].len());
        options = layout.as_ref().map_or(options, |layout| options.layout(layout));
        // Not the first, whose set-up would outlast the stream's work.
        if matches!(self.traffic.calls, Calls::AfterABusyStream | Calls::Relayed) && index > 0 {
            self.streams[0].delay(BUSY_FOR);
            options = options.stream(on(&self.streams[0]));
        }
        match (self.traffic.calls, self.sends) {
            (Calls::Enqueued, true) => options.enqueue_send(on(&self.streams[0]), part).into_request(),
            (Calls::Enqueued, false) => options.enqueue_recv(on(&self.streams[0]), part).into_request(),
            (_, true) => options.send_owned(part),
            (_, false) => options.recv_owned(part),
        }
    }

    /// Every byte of a step's message is its number, from 1.
    fn start_steps(&mut self, channel: Channel<RawBuffer>) -> Result<Channel<RawBuffer>> {
        let stream = &self.streams[0];
        let start_all = || {
            (1..=self.parts.len() as u8).try_for_each(|step| {
                if self.sends {
                    stream.fill_after(Duration::ZERO, self.block.buffer(), .., step);
                }
                channel.start(on(stream))
            })
        };
        if self.traffic.calls == Calls::Channel {
            return start_all().map(|()| channel);
        }
        let mut started = Ok(());
        let graph = Graph::capture(stream, || started = start_all());
        started?;
        // A call that fails to relax the capture's mode may spoil it.
        self.graph = graph.ok();
        self.graph.iter().for_each(|graph| graph.launch(stream, 1));
        Ok(channel)
    }

    /// Gives up on the messages whose other ends have failed, since those may never have been announced.
    pub fn cancel(&self, has_failed: &[bool]) {
        self.requests.iter().zip(has_failed).filter(|(_, failed)| **failed).for_each(|(request, _)| request.cancel());
    }

    /// Waits for every message, and closes a channel. `before` is told of each wait.
    pub fn finish(&mut self, mut before: impl FnMut(usize)) -> Outcome {
        if let Some(channel) = self.channel.take() {
            (0..self.parts.len()).for_each(before);
            return self.finish_steps(channel);
        }
        let requests = std::mem::take(&mut self.requests).into_iter().enumerate();
        let results = requests.map(|(index, request)| {
            before(index);
            let transfer = request.wait().0.inspect_err(|_| self.reclaim(self.parts[index].clone()))?;
            assert_eq!((transfer.tag(), transfer.len()), (index as u64, self.parts[index].len()));
            Ok(())
        });
        let results = results.collect();
        self.obstacle = None;
        Outcome { results, steps: None }
    }

    fn finish_steps(&mut self, channel: Result<Channel<RawBuffer>>) -> Outcome {
        let steps = channel.and_then(|channel| {
            self.streams[0].synchronize();
            self.graph = None;
            channel.check()
        });
        Outcome { steps: steps.as_ref().ok().copied(), results: vec![steps.map(drop)] }
    }

    fn reclaim(&self, part: Range<usize>) {
        if !self.sends {
            self.block.overwrite_now(RECLAIMED, part);
        }
    }

    /// Each receive that succeeded has its bytes, and nothing has written to one since it failed.
    #[track_caller]
    pub fn check(&self, outcome: &Outcome) {
        if self.sends {
            return;
        } else if self.traffic.uses_a_channel() {
            return self.check_steps(outcome);
        }
        let found = self.block.read();
        let sent = gpu_kit::pattern::bytes(1, found.len());
        for (index, (part, result)) in self.parts.iter().zip(&outcome.results).enumerate() {
            let found = &found[part.clone()];
            match result {
                Ok(()) => assert!(*found == sent[part.clone()], "message {index} succeeded with wrong bytes"),
                Err(_) => {
                    assert!(found.iter().all(|it| *it == RECLAIMED), "message {index} was written after it failed")
                }
            }
        }
    }

    #[track_caller]
    fn check_steps(&self, outcome: &Outcome) {
        let found = self.block.read();
        let is_whole = found.iter().all(|byte| *byte == found[0]);
        assert!(is_whole, "a step was left half done");
        if self.is_complete(outcome) {
            assert_eq!(usize::from(found[0]), self.parts.len(), "the buffer does not hold the last step");
        } else {
            assert!(found[0] == UNTOUCHED || usize::from(found[0]) <= self.parts.len(), "no step sent {}", found[0]);
        }
    }

    /// Whether every message has been reported as moved.
    pub fn is_complete(&self, outcome: &Outcome) -> bool {
        outcome.errors().next().is_none() && outcome.steps.is_none_or(|steps| steps == self.parts.len() as u64)
    }
}

impl Outcome {
    pub fn errors(&self) -> impl Iterator<Item = &Error> {
        self.results.iter().filter_map(|result| result.as_ref().err())
    }
}
