//! Gets and puts that are errors for their caller alone.

use gdr_transport::{Access, BufferList, ErrorKind, Layout};

use super::pair_for;
use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    on_every_way(a_bad_access_moves_no_byte).into()
}

/// Where a key has the region's length, and says that it is writable. A caller that trusts an altered key leaves the
/// checks to the owner.
const LEN_AT: usize = 16;
const WRITABLE_AT: usize = 24;

fn a_bad_access_moves_no_byte(rank: &Rank, way: Way) {
    let (pair, len) = (pair_for(rank, way, &[]), 100 * KIB);
    let block = way.block(&pair, 2 * len);
    let expose = |access| pair.context().expose(block.part(0..len), access).unwrap();
    if !rank.leads() {
        block.clear(0..block.len());
        let regions = [Access::Read, Access::ReadWrite].map(expose);
        let stale = expose(Access::ReadWrite).key().to_vec();
        rank.tell(0, [regions[0].key(), regions[1].key(), &stale]);
        rank.meet();
        block.check_untouched(0..block.len());
        assert!(pair.peer.mask(0).try_probe().unwrap().is_none() && pair.context().counters().served().messages() == 0);
        rank.meet();
        rank.meet();
        return block.check(1, 0..len);
    }
    block.fill(1, 0..block.len());
    let [read_only, writable, stale] = rank.hear::<[Vec<u8>; 3]>(1);
    let altered = |key: &[u8], at: usize, bits: u8| [&key[..at], &[key[at] ^ bits], &key[at + 1..]].concat();
    let refuse = |key: &[u8], offset, layout: Option<&Layout>, also_get: bool, words: &[&str]| {
        let remote = pair.peer.attach(key).unwrap();
        let options = layout.into_iter().fold(remote.at(offset).notify(7), |options, layout| options.layout(layout));
        assert_mentions(fails_with(ErrorKind::InvalidArgument, options.put(&block.part(0..len))), words);
        if also_get {
            assert_mentions(fails_with(ErrorKind::InvalidArgument, options.get(&mut block.part(0..len))), words);
        }
    };
    let halves = |indices: &[usize]| Layout::blocks(len / 2, indices).unwrap();
    let longer = altered(&writable, LEN_AT + 3, 1);
    refuse(&stale, 0, None, true, &["no region with this key"]);
    refuse(&altered(&writable, 0, 1), 0, None, true, &["no region with this key"]);
    refuse(&read_only, 0, None, false, &["reading only"]);
    refuse(&altered(&read_only, WRITABLE_AT, 1), 0, None, false, &["has exposed", "reading only"]);
    refuse(&writable, 1, None, true, &["offset 1 run past", "102400"]);
    refuse(&writable, usize::MAX, None, true, &["run past"]);
    refuse(&longer, 1, None, true, &["shorter region"]);
    refuse(&longer, 0, Some(&halves(&[2, 0])), true, &["shorter region"]);
    refuse(&writable, 0, Some(&halves(&[1])), true, &["picks 51200 bytes", "102400"]);
    refuse(&writable, 0, Some(&halves(&[1, 1])), false, &["block 1 twice"]);
    assert_mentions(fails_with(ErrorKind::InvalidArgument, pair.peer.attach(&writable[1..])), &["31 bytes"]);
    fails_with(ErrorKind::InvalidArgument, pair.peer.attach(&[0; 32]));
    fails_with(ErrorKind::InvalidArgument, pair.context().expose(BufferList::new([[0u8; 1]; 2]), Access::Read));
    block.check(1, 0..block.len());
    rank.meet();
    rank.meet();
    pair.peer.attach(&writable).unwrap().put(&block.part(0..len)).unwrap();
    rank.meet();
}
