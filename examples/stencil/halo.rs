//! The exchange of a box's six faces with its neighbours, straight from and into the grid.

use gdr_transport::{Channel, Endpoint, Layout, Result, SharedSlice, Transfer};

/// A side of the box, and the rank beyond it.
pub struct Face {
    peer: Endpoint,
    /// It tells the faces apart, since one rank may lie beyond several.
    number: u64,
    /// The outermost layer of the box, and the layer of halo outside that.
    edge: Layout,
    halo: Layout,
}

impl Face {
    /// The lower or the `upper` face along `axis`, of a box of `size` values.
    pub fn new(peer: Endpoint, size: [usize; 3], axis: usize, upper: bool) -> Result<Self> {
        let layer = |at| {
            let (mut start, mut layer) = ([1; 3], size);
            (start[axis], layer[axis]) = (at, 1);
            Layout::subarray::<f64>(size.map(|len| len + 2), start, layer)
        };
        let (edge, halo) = if upper { (size[axis], size[axis] + 1) } else { (1, 0) };
        Ok(Self { peer, number: 2 * axis as u64 + u64::from(upper), edge: layer(edge)?, halo: layer(halo)? })
    }

    /// What leaves by one face comes in by the peer's opposite one.
    fn tags(&self) -> (u64, u64) {
        (self.number, self.number ^ 1)
    }
}

/// Exchanges all faces by ordinary calls, after the work on the grid's stream. Returns the last halo's report.
pub fn exchange(faces: &[Face], grid: &SharedSlice<f64>) -> Result<Option<Transfer>> {
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for face in faces {
        receives.push(face.peer.tag(face.tags().1).layout(&face.halo).recv_owned(grid.slice(..)?));
    }
    for face in faces {
        sends.push(face.peer.tag(face.tags().0).layout(&face.edge).send_owned(grid.slice(..)?));
    }
    sends.into_iter().chain(receives).try_fold(None, |_, request| request.wait().0.map(Some))
}

/// Opens the channels that exchange all faces when they are started together, on a stream or in a graph.
pub fn channels(faces: &[Face], grid: &SharedSlice<f64>) -> Result<Vec<Channel<SharedSlice<f64>>>> {
    let mut all = Vec::new();
    for face in faces {
        all.push(face.peer.tag(face.tags().0).layout(&face.edge).send_channel(grid.slice(..)?));
        all.push(face.peer.tag(face.tags().1).layout(&face.halo).recv_channel(grid.slice(..)?));
    }
    // All are open before any is waited for, so the ranks' orders need not agree.
    all.iter().try_for_each(|channel| channel.matched().map(drop))?;
    Ok(all)
}
