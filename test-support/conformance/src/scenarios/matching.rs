//! Which message meets which receive.

use std::thread;

use gdr_transport::{Context, ErrorKind};
use gpu_kit::pattern;

use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(all_64_bits_of_a_tag_select_the_message),
        Scenario::new(a_mask_takes_the_earliest_message_that_fits),
        Scenario::new(a_message_takes_the_earliest_receive_that_fits),
        Scenario::new(any_source_names_the_sender_and_one_source_ignores_others).ranks(4),
        Scenario::new(a_probe_describes_a_message_and_leaves_it),
        Scenario::new(a_dropped_claim_discards_only_its_message),
        Scenario::new(threads_never_claim_the_same_message),
    ];
    all.extend(on_every_way(messages_never_overtake));
    all.extend(on_every_way(a_claimed_message_is_out_of_reach_of_receives));
    all.extend(on_every_way(truncation_keeps_the_first_bytes_and_the_endpoint));
    all.extend(on_every_way(a_synchronous_send_waits_for_its_match));
    all.extend(on_every_way(sendrecv_exchanges_without_deadlock));
    all
}

fn all_64_bits_of_a_tag_select_the_message(rank: &Rank) {
    let pair = Pair::new(rank);
    let tags: Vec<u64> = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]).collect();
    if rank.leads() {
        let sends: Vec<_> = tags.iter().map(|&tag| pair.peer.tag(tag).word(!tag).send_owned([tag])).collect();
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    } else {
        for &tag in tags.iter().rev() {
            let mut inbox = [1u64];
            let got = pair.peer.tag(tag).recv(&mut inbox).unwrap();
            assert_eq!((inbox[0], got.tag(), got.word()), (tag, tag, !tag));
        }
    }
}

fn a_mask_takes_the_earliest_message_that_fits(rank: &Rank) {
    const HIGH: u64 = 1 << 63;
    let pair = Pair::new(rank);
    if rank.leads() {
        let sends = [0x11, 0x22, HIGH | 0x12, 0x21, 0x13].map(|tag| pair.peer.tag(tag).send_owned([tag]));
        sends.into_iter().for_each(|send| _ = finish(send).unwrap());
    } else {
        pair.peer.tag(0x13).probe().unwrap();
        let picks = [(0x2F, 0xF0, 0x22), (HIGH, HIGH, HIGH | 0x12), (0x99, 0, 0x11), (0x03, 0x0F, 0x13), (0, 0, 0x21)];
        for (tag, mask, expected) in picks {
            let mut inbox = [0u64];
            let got = pair.peer.tag(tag).mask(mask).recv(&mut inbox).unwrap();
            assert_eq!((got.tag(), inbox[0]), (expected, expected));
        }
    }
}

fn a_message_takes_the_earliest_receive_that_fits(rank: &Rank) {
    let pair = Pair::new(rank);
    if rank.leads() {
        rank.meet();
        for (word, tag) in (0..).zip([5, 5, 5, 5, 6]) {
            pair.peer.tag(tag).word(word).send(&[0u8]).unwrap();
        }
    } else {
        let receives = [
            pair.peer.tag(6).recv_owned([0u8]),
            pair.context().any_source().tag(5).recv_owned([0u8]),
            pair.peer.tag(5).recv_owned([0u8]),
            pair.peer.mask(0).recv_owned([0u8]),
            pair.peer.tag(5).recv_owned([0u8]),
        ];
        rank.meet();
        assert_eq!(receives.map(|receive| finish(receive).unwrap().word()), [4, 0, 1, 2, 3]);
    }
}

fn any_source_names_the_sender_and_one_source_ignores_others(rank: &Rank) {
    let context = Context::new().unwrap();
    let peers = connect_all(rank, &context);
    let mut inbox = vec![0u8; large()];
    if rank.leads() {
        // Rank 3 sends last, so the others' messages are there to be taken by mistake.
        peers[1].options().probe().unwrap();
        peers[2].options().probe().unwrap();
        rank.tell(3, ());
        assert_eq!(peers[3].recv(&mut inbox).unwrap().word(), 3);

        let mut next_len = [0, SMALL, SMALL, large()];
        for _ in 0..5 {
            let got = context.any_source().recv(&mut inbox).unwrap();
            let sender = got.word() as usize;
            assert_eq!((got.peer(), got.len()), (peers[sender].id(), next_len[sender]));
            assert!(inbox[..got.len()] == pattern::bytes(got.word(), got.len()));
            next_len[sender] = large();
            if got.len() == large() {
                context.endpoint(got.peer()).unwrap().options().word(got.word()).send(&[0u8]).unwrap();
            }
        }
    } else {
        if rank.index == 3 {
            rank.hear::<()>(0);
        }
        let word = rank.index as u64;
        for len in [SMALL, large()] {
            peers[0].options().word(word).send(&pattern::bytes(word, len)).unwrap();
        }
        assert_eq!(peers[0].recv(&mut inbox).unwrap().word(), word);
    }
    rank.barrier();
}

fn a_probe_describes_a_message_and_leaves_it(rank: &Rank) {
    let pair = Pair::new(rank);
    for len in [0, SMALL, large()] {
        if rank.leads() {
            rank.meet();
            pair.peer.tag(7).word(8).send(&pattern::bytes(1, len)).unwrap();
            continue;
        }
        assert!(pair.peer.mask(0).try_probe().unwrap().is_none());
        fails_with(ErrorKind::Timeout, pair.peer.mask(0).timeout(MOMENT).probe());
        rank.meet();
        let waited = pair.context().any_source().mask(0).probe().unwrap();
        for seen in [waited, pair.peer.tag(7).try_probe().unwrap().unwrap()] {
            assert_eq!((seen.peer(), seen.tag(), seen.word(), seen.len()), (pair.peer.id(), 7, 8, len));
        }
        assert!(pair.peer.tag(6).try_probe().unwrap().is_none());
        let mut inbox = vec![0u8; waited.len()];
        pair.peer.tag(7).recv(&mut inbox).unwrap();
        assert!(inbox == pattern::bytes(1, len));
    }
}

fn a_claimed_message_is_out_of_reach_of_receives(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    for len in [SMALL, large()] {
        let blocks = [way.block(&pair, len), way.block(&pair, len)];
        if rank.leads() {
            blocks[0].fill(1, 0..len);
            blocks[1].fill(2, 0..len);
            let sends = blocks.each_ref().map(|block| pair.peer.options().send_owned(block.whole()));
            sends.into_iter().for_each(|send| _ = finish(send).unwrap());
        } else {
            let message = pair.peer.options().claim().unwrap();
            assert_eq!(message.envelope().len(), len);
            pair.peer.recv(&mut blocks[1].whole()).unwrap();
            assert!(pair.peer.options().try_claim().unwrap().is_none());
            message.recv(&mut blocks[0].whole()).unwrap();
            blocks[0].check(1, 0..len);
            blocks[1].check(2, 0..len);
        }
        rank.meet();
    }
}

fn a_dropped_claim_discards_only_its_message(rank: &Rank) {
    let pair = Pair::new(rank);
    for len in [SMALL, large()] {
        if rank.leads() {
            let discarded = pair.peer.options().word(1).send_owned(vec![1u8; len]);
            pair.peer.options().word(2).send(&vec![2u8; len]).unwrap();
            eventually("the discarded send ends", || discarded.is_finished());
        } else {
            drop(pair.peer.options().claim().unwrap());
            let (result, inbox) = pair.peer.options().claim().unwrap().recv_owned(vec![0u8; len]).wait();
            assert_eq!(result.unwrap().word(), 2);
            assert!(inbox == vec![2; len]);
        }
    }
}

fn threads_never_claim_the_same_message(rank: &Rank) {
    const THREADS: u64 = 4;
    const EACH: u64 = 100;
    let pair = Pair::new(rank);
    let contents = |word: u64| pattern::bytes(word, (word as usize * 997) % (64 * KIB));
    if rank.leads() {
        (0..THREADS * EACH).for_each(|word| _ = pair.peer.options().word(word).send(&contents(word)).unwrap());
        return;
    }
    let take_one = |_| {
        let message = pair.context().any_source().claim().unwrap();
        let mut inbox = vec![0u8; message.envelope().len()];
        let word = message.recv(&mut inbox).unwrap().word();
        assert!(inbox == contents(word));
        word
    };
    let mut words: Vec<u64> = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(|| (0..EACH).map(take_one).collect())).collect();
        threads.into_iter().flat_map(|thread| -> Vec<u64> { thread.join().unwrap() }).collect()
    });
    words.sort_unstable();
    assert!(words.into_iter().eq(0..THREADS * EACH));
}

fn messages_never_overtake(rank: &Rank, way: Way) {
    const SLOT: usize = MIB;
    let lengths = [SLOT, 8, 0, 40_000, 1, SLOT - 1, SMALL, 32 * KIB, 32 * KIB + 1, 2];
    let pair = way.pair(rank);
    let block = way.block(&pair, lengths.len() * SLOT);
    // Small host messages in between, which nothing holds back.
    let host = pair.alloc(Mem::Pageable, lengths.len() * SLOT);
    let block_of = |index: usize| if index % 4 == 1 { &host } else { &block };
    let slot = |index: usize, len: usize| index * SLOT..index * SLOT + len;

    for (round, first_to_post) in [0, 1].into_iter().enumerate() {
        let seed = |index: usize| (100 * round + index) as u64;
        let post = |(index, &len): (usize, &usize)| {
            if rank.leads() {
                block_of(index).fill(seed(index), slot(index, len));
                pair.peer.options().word(seed(index)).send_owned(block_of(index).part(slot(index, len)))
            } else {
                pair.peer.options().recv_owned(block_of(index).part(slot(index, SLOT)))
            }
        };
        if rank.index != first_to_post {
            rank.meet();
        }
        let requests: Vec<_> = lengths.iter().enumerate().map(post).collect();
        if rank.index == first_to_post {
            rank.meet();
        }
        for (index, request) in requests.into_iter().enumerate() {
            let transfer = finish(request).unwrap();
            assert_eq!((transfer.word(), transfer.len()), (seed(index), lengths[index]));
            block_of(index).check(seed(index), slot(index, lengths[index]));
        }
    }
}

fn truncation_keeps_the_first_bytes_and_the_endpoint(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let block = way.block(&pair, large() + MARGIN);
    for (seed, (len, capacity)) in
        (1..).zip([(SMALL, 10), (SMALL, 0), (large(), large() - 1), (large(), 7), (large(), 0)])
    {
        rank.case(format_args!("{len} bytes into {capacity}"), || {
            if rank.leads() {
                block.fill(seed, 0..len);
                pair.peer.tag(3).word(seed).send(&block.part(0..len)).unwrap();
                return;
            }
            block.clear(0..block.len());
            let error = fails_with(ErrorKind::Truncated, pair.peer.tag(3).recv(&mut block.part(0..capacity)));
            let envelope = error.envelope().unwrap();
            assert_eq!((envelope.len(), envelope.tag(), envelope.word()), (len, 3, seed));
            assert_mentions(error, &[&format!("{len} bytes"), &format!("{capacity} bytes")]);
            block.check(seed, 0..capacity);
            block.check_untouched(capacity..block.len());
        });
    }
    pair.pass(&block, 0, large());
}

fn a_synchronous_send_waits_for_its_match(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let block = way.block(&pair, SMALL);
    for len in [0, SMALL] {
        if rank.leads() {
            block.fill(1, 0..len);
            let send = pair.peer.options().synchronous().send_owned(block.part(0..len));
            rank.meet();
            thread::sleep(MOMENT / 2);
            assert!(!send.is_finished(), "a probe is not a match");
            rank.meet();
            finish(send).unwrap();
        } else {
            pair.peer.options().probe().unwrap();
            rank.meet();
            rank.meet();
            pair.peer.recv(&mut block.whole()).unwrap();
            block.check(1, 0..len);
        }
    }
}

fn sendrecv_exchanges_without_deadlock(rank: &Rank, way: Way) {
    let pair = way.pair(rank);
    let (outgoing, incoming) = (pair.alloc(way.source, large()), pair.alloc(way.target, large()));
    for (round, lengths) in (0..).zip([[large(), large()], [SMALL, large()], [0, SMALL]]) {
        let (own, other) = (rank.index, 1 - rank.index);
        let seed = |rank: usize| 2 * round + rank as u64;
        outgoing.fill(seed(own), 0..lengths[own]);
        let got = pair.peer.sendrecv(&outgoing.part(0..lengths[own]), &mut incoming.whole()).unwrap();
        assert_eq!(got.len(), lengths[other]);
        incoming.check(seed(other), 0..got.len());
    }
}
