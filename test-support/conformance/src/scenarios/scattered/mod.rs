//! Messages whose buffers have layouts.

mod calls;
mod channels;
mod enqueued;
mod gdr;
mod halos;
mod kernels;
mod lists;
mod random;

use gdr_transport::{Memory, RawBuffer, Transfer};

use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    [
        random::scenarios,
        calls::scenarios,
        kernels::scenarios,
        channels::scenarios,
        enqueued::scenarios,
        gdr::scenarios,
        halos::scenarios,
        lists::scenarios,
    ]
    .into_iter()
    .flat_map(|topic| topic())
    .collect()
}

/// A pair for `way`, on which short pieces may be staged in place of `gdr`. Its kernels are loaded.
fn pair_for<'a>(rank: &'a Rank, way: Way, more: Settings) -> Pair<'a> {
    let pair = if way.settings == GDR_ONLY { Pair::with(rank, more) } else { way.pair_with(rank, more) };
    if !(way.source.is_host() && way.target.is_host()) {
        rank.gpu();
        pair.peer.warm_up(Memory::Device(0)).unwrap();
    }
    pair
}

/// A message from rank 0 to rank 1, with what each side picks of its buffer.
struct Case {
    source: Picked,
    target: Picked,
    seed: u64,
}

impl Case {
    /// The least contiguous face of a grid of doubles, into shuffled blocks.
    fn face_to_blocks(n: usize) -> Self {
        let source = Picked::subarray(8, &[n, n, 4], &[0, 0, 1], &[n, n, 1]);
        Self { source, target: Picked::shuffled_blocks(&mut fastrand::Rng::with_seed(1), 8 * n, n), seed: n as u64 }
    }

    fn reversed(self) -> Self {
        Self { source: self.target, target: self.source, ..self }
    }

    fn ours(&self, pair: &Pair) -> &Picked {
        if pair.rank.leads() { &self.source } else { &self.target }
    }

    /// This rank's block, ready for the message. The buffer begins [`MARGIN`] bytes into it.
    fn block(&self, pair: &Pair, way: Way) -> Block {
        let block = way.block(pair, self.ours(pair).end() + 2 * MARGIN);
        self.prepare(pair, &block, MARGIN);
        block
    }

    fn prepare(&self, pair: &Pair, block: &Block, start: usize) {
        if pair.rank.leads() {
            block.fill(self.seed, start..start + self.source.end());
        } else {
            block.clear(0..block.len());
        }
    }

    fn buffer(&self, pair: &Pair, block: &Block) -> RawBuffer {
        block.part(MARGIN..MARGIN + self.ours(pair).end())
    }

    /// Sends or receives, with the receive posted first.
    #[track_caller]
    fn transfer(&self, pair: &Pair, block: &Block) -> Transfer {
        let (options, buffer) = (self.ours(pair).on(&pair.peer), self.buffer(pair, block));
        let receive = (!pair.rank.leads()).then(|| options.recv_owned(buffer));
        pair.rank.meet();
        receive.map_or_else(|| options.send(&buffer), |receive| receive.wait().0).unwrap()
    }

    #[track_caller]
    fn check(&self, pair: &Pair, block: &Block) {
        if !pair.rank.leads() {
            self.target.check(block, MARGIN, &self.source.message(self.seed));
        }
    }

    #[track_caller]
    fn pass(&self, pair: &Pair, way: Way) -> Transfer {
        let block = self.block(pair, way);
        let transfer = self.transfer(pair, &block);
        self.check(pair, &block);
        transfer
    }
}
