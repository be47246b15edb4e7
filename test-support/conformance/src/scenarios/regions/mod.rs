//! Gets and puts.

mod endings;
mod moving;
mod refusals;

use gdr_transport::{Access, Memory, RawBuffer, Region, Remote};

use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    [moving::scenarios, refusals::scenarios, endings::scenarios].into_iter().flat_map(|topic| topic()).collect()
}

/// The bytes go from rank 0 to rank 1, as on any way. So rank 0 owns the region of a get, and rank 1 that of a put.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Get,
    Put,
}

impl Kind {
    const BOTH: [Self; 2] = [Self::Get, Self::Put];

    fn is_owned_by(self, rank: &Rank) -> bool {
        rank.leads() == (self == Self::Get)
    }
}

enum Side {
    Owner(Region<RawBuffer>),
    Caller(Remote),
}

/// Exposes the owner's `buffer`, and attaches the other rank to it.
fn share(pair: &Pair, kind: Kind, buffer: RawBuffer) -> Side {
    let other = 1 - pair.rank.index;
    if kind.is_owned_by(pair.rank) {
        let access = if kind == Kind::Get { Access::Read } else { Access::ReadWrite };
        let region = pair.context().expose(buffer, access).unwrap();
        pair.rank.tell(other, region.key());
        Side::Owner(region)
    } else {
        Side::Caller(pair.peer.attach(&pair.rank.hear::<Vec<u8>>(other)).unwrap())
    }
}

/// A pair for `way`, on which a buffer with a layout may be staged in place of `gdr`.
fn pair_for<'a>(rank: &'a Rank, way: Way, more: Settings) -> Pair<'a> {
    let pair = if way.settings == GDR_ONLY { Pair::with(rank, more) } else { way.pair_with(rank, more) };
    if !(way.source.is_host() && way.target.is_host()) {
        rank.gpu();
        pair.peer.warm_up(Memory::Device(0)).unwrap();
    }
    pair
}
