//! The ways to run a lap of steps, each a kernel and then a swap of halos.

use std::sync::Arc;

use cudarc::driver::{CudaGraph, CudaStream, sys};
use gdr_transport::{Channel, Endpoint, SharedSlice, Transfer, World};

use crate::Result;
use crate::strip::Strip;

const HALO: u64 = 1;

type Row = SharedSlice<f64>;

/// A rank next to ours, with the row that we send it and the row that we receive from it.
pub struct Neighbour {
    peer: Endpoint,
    edge: usize,
    halo: usize,
}

impl Neighbour {
    pub fn all(world: &World, strip: &Strip<'_>) -> Result<Vec<Self>> {
        let above = world.rank().checked_sub(1).map(|rank| (rank, 1, 0));
        let below = (world.rank() + 1 < world.size()).then_some((world.rank() + 1, strip.rows, strip.rows + 1));
        let meet = |(rank, edge, halo)| {
            let peer = world.endpoint(rank)?;
            peer.warm_up(strip.gpu.memory())?;
            Ok(Self { peer, edge, halo })
        };
        above.into_iter().chain(below).map(meet).collect()
    }
}

/// Ordinary sends and receives. The host waits for them at every step.
pub struct Plain<'a> {
    /// For even and for odd steps, each neighbour's edge and halo.
    of_step: [Vec<(&'a Endpoint, Row, Row)>; 2],
}

impl<'a> Plain<'a> {
    pub fn new(strip: &Strip<'_>, neighbours: &'a [Neighbour]) -> Result<Self> {
        // A send waits for its step's kernel, and a receive need not. That kernel does not touch these halos, and the
        // one that read them had ended before the last step's sends did.
        let rows =
            |step, it: &'a Neighbour| Ok((&it.peer, strip.row(step, it.edge)?, strip.row(step, it.halo)?.unordered()?));
        let of_step = |step| neighbours.iter().map(|it| rows(step, it)).collect::<Result<_>>();
        Ok(Self { of_step: [of_step(0)?, of_step(1)?] })
    }

    pub fn run(&mut self, strip: &mut Strip<'_>, steps: usize) -> Result<Option<Transfer>> {
        let mut last = None;
        for step in 0..steps {
            strip.compute(step)?;
            let rows = &mut self.of_step[step % 2];
            let Some(&(first, ..)) = rows.first() else { continue };
            last = first.context().scope(|scope| {
                let mut arrival = None;
                for (peer, edge, halo) in rows {
                    arrival = Some(peer.tag(HALO).start_recv(scope, halo));
                    peer.tag(HALO).start_send(scope, edge);
                }
                arrival.map(|pending| pending.wait()).transpose()
            })?;
        }
        strip.gpu.stream.synchronize()?;
        Ok(last)
    }
}

/// Channels for the halos, whose steps run in the stream's order with no help from the host.
pub struct Channels<'a> {
    stream: &'a Arc<CudaStream>,
    /// For even and for odd steps, since a channel has one buffer.
    of_step: [Vec<Channel<Row>>; 2],
}

impl<'a> Channels<'a> {
    pub fn open(strip: &Strip<'a>, neighbours: &[Neighbour]) -> Result<Self> {
        let open = |step| {
            let tag = HALO + step as u64;
            let sends = neighbours.iter().map(|it| Ok(it.peer.tag(tag).send_channel(strip.row(step, it.edge)?)));
            let receives = neighbours.iter().map(|it| Ok(it.peer.tag(tag).recv_channel(strip.row(step, it.halo)?)));
            sends.chain(receives).collect::<Result<Vec<_>>>()
        };
        let of_step = [open(0)?, open(1)?];
        // All are open before any is waited for, so the ranks' orders need not agree.
        of_step.iter().flatten().try_for_each(|channel| channel.matched().map(drop))?;
        Ok(Self { stream: &strip.gpu.stream, of_step })
    }

    /// Enqueues a lap, and returns at once.
    pub fn enqueue(&self, strip: &mut Strip<'_>, steps: usize) -> Result {
        for step in 0..steps {
            strip.compute(step)?;
            Channel::start_all(&self.of_step[step % 2], self.stream)?;
        }
        Ok(())
    }

    /// Makes a graph of a lap.
    pub fn capture(&self, strip: &mut Strip<'_>, steps: usize) -> Result<CudaGraph> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let (enqueued, graph) = (self.enqueue(strip, steps), self.stream.end_capture(sys::CUgraphInstantiate_flags(0)));
        enqueued?;
        Ok(graph?.ok_or("the capture gave no graph")?)
    }

    /// Waits for the stream. It also goes on if a peer dies, so only the channels can tell that every halo came.
    pub fn finish(&self) -> Result<Option<Transfer>> {
        self.stream.synchronize()?;
        self.of_step.iter().flatten().try_for_each(|channel| channel.check().map(drop))?;
        Ok(self.of_step[1].last().map(Channel::matched).transpose()?)
    }
}
