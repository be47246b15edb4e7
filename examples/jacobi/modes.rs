//! The ways to run a lap of steps, each a kernel and then a swap of halos.

use cudarc::driver::{CudaGraph, sys};
use gdr_transport::{Channel, Endpoint, RawBuffer, Transfer, World};

use crate::Result;
use crate::strip::Strip;

const HALO: u64 = 1;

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
pub fn plain(strip: &Strip<'_>, neighbours: &[Neighbour], steps: usize) -> Result<Option<Transfer>> {
    let (stream, mut last) = (&strip.gpu.stream, None);
    for step in 0..steps {
        strip.compute(step)?;
        let Some(first) = neighbours.first() else { continue };
        // SAFETY: the scope ends the transfers. The sends are ordered after this kernel. It does not touch these
        // halos, and the kernel that read them had ended before the last step's sends did.
        let rows = |it: &Neighbour| unsafe { (strip.row(step, it.edge), strip.row(step, it.halo)) };
        let mut rows: Vec<_> = neighbours.iter().map(rows).collect();
        last = first.peer.context().scope(|scope| {
            let mut arrival = None;
            for (Neighbour { peer, .. }, (edge, halo)) in neighbours.iter().zip(&mut rows) {
                arrival = Some(peer.tag(HALO).start_recv(scope, halo));
                peer.tag(HALO).stream(stream).start_send(scope, edge);
            }
            arrival.map(|pending| pending.wait()).transpose()
        })?;
    }
    stream.synchronize()?;
    Ok(last)
}

/// Channels for the halos, whose steps run in the stream's order with no help from the host.
pub struct Channels<'a> {
    strip: &'a Strip<'a>,
    /// For even and for odd steps, since a channel has one buffer.
    of_step: [Vec<Channel<RawBuffer>>; 2],
}

impl<'a> Channels<'a> {
    pub fn open(strip: &'a Strip<'a>, neighbours: &[Neighbour]) -> Result<Self> {
        let of_step = [0, 1].map(|step| {
            // SAFETY: the channels borrow the strip, and only ever start on the stream of its kernels.
            let row = |row| unsafe { strip.row(step, row) };
            let tag = HALO + step as u64;
            let sends = neighbours.iter().map(|it| it.peer.tag(tag).send_channel(row(it.edge)));
            let receives = neighbours.iter().map(|it| it.peer.tag(tag).recv_channel(row(it.halo)));
            sends.chain(receives).collect::<Vec<_>>()
        });
        // All are open before any is waited for, so the ranks' orders need not agree.
        of_step.iter().flatten().try_for_each(|channel| channel.matched().map(drop))?;
        Ok(Self { strip, of_step })
    }

    /// Enqueues a lap, and returns at once.
    pub fn enqueue(&self, steps: usize) -> Result {
        for step in 0..steps {
            self.strip.compute(step)?;
            Channel::start_all(&self.of_step[step % 2], &self.strip.gpu.stream)?;
        }
        Ok(())
    }

    /// Makes a graph of a lap.
    pub fn capture(&self, steps: usize) -> Result<CudaGraph> {
        let stream = &self.strip.gpu.stream;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let (enqueued, graph) = (self.enqueue(steps), stream.end_capture(sys::CUgraphInstantiate_flags(0)));
        enqueued?;
        Ok(graph?.ok_or("the capture gave no graph")?)
    }

    /// Waits for the stream. A dead peer releases it too, so only the channels can tell that every halo came.
    pub fn finish(&self) -> Result<Option<Transfer>> {
        self.strip.gpu.stream.synchronize()?;
        self.of_step.iter().flatten().try_for_each(|channel| channel.check().map(drop))?;
        Ok(self.of_step[1].last().map(Channel::matched).transpose()?)
    }
}
