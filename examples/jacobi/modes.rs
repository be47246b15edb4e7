//! The ways to run a lap of steps, each a kernel and then a swap of halos.

use gdr_transport::{Endpoint, Transfer, World};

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
