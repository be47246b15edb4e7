//! The library hands addresses from peer to peer. Whoever reads that traffic must not learn their tokens.

use gdr_transport::{Address, Context, Link, World};

use super::relay::*;
use super::strangers::join;
use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        Scenario::new(a_root_shows_no_address),
        Scenario::new(a_world_shows_no_address),
        Scenario::new(a_channel_shows_no_address).gpu(),
    ];
    // They choose their own link, so once is enough.
    all.map(|it| it.over(&[Link::Shm]).env("GDRT_LINKS", "tcp")).into()
}

/// Between them the ranks must have recorded enough for the two addresses.
fn assert_no_address_in(rank: &Rank, recording: &Recording) {
    rank.meet();
    let bytes = recording.bytes();
    assert!(bytes.len() + rank.swap(bytes.len()) > 2 * Address::LEN, "the traffic went another way");
    assert!(!bytes.windows(ADDRESS_MAGIC.len()).any(|it| it == ADDRESS_MAGIC), "an address passed in the clear");
}

fn a_root_shows_no_address(rank: &Rank) {
    let (recording, root) = (Recording::default(), rank.gather(Place::new_name()).remove(0));
    let root = if rank.leads() { root } else { root.relay(recording.tap(), recording.tap()) };
    let _world = join(&root, &rank.index.to_string(), &[]).unwrap();
    assert_no_address_in(rank, &recording);
}

fn a_world_shows_no_address(rank: &Rank) {
    let recording = Recording::default();
    let all_gather = |ours: &[u8], all: &mut [u8]| {
        let mut ticket = ours.to_vec();
        divert(&mut ticket[ours.len() - Address::LEN..], recording.tap(), recording.tap());
        all.copy_from_slice(&rank.gather(ticket).concat());
        Ok(())
    };
    let world = World::with_all_gather(&Context::new().unwrap(), rank.index, 2, all_gather).unwrap();
    crate::scenarios::connecting::greet(rank, &world.endpoint(1 - rank.index).unwrap());
    assert_no_address_in(rank, &recording);
}

fn a_channel_shows_no_address(rank: &Rank) {
    let (recording, context) = (Recording::default(), Context::new().unwrap());
    let block = Block::new(rank, &context, Mem::Device, SMALL);
    let channel = if rank.leads() {
        let listener = context.listen(&rank.any_port()).unwrap();
        rank.tell(1, Place::Port(listener.local_addr().port()).relay(recording.tap(), recording.tap()).to_string());
        listener.accept().unwrap().tag(1).send_channel(block.whole())
    } else {
        context.connect(&rank.hear::<String>(0)).unwrap().tag(1).recv_channel(block.whole())
    };
    channel.matched().unwrap();
    assert_no_address_in(rank, &recording);
}
