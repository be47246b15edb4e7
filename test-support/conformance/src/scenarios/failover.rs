//! Hosts with two cards, one of which is lost under traffic both ways.

use std::thread;
use std::time::Duration;

use gdr_transport::{Link, Path};

use super::links::assert_lost_in_time;
use crate::harness::{Feature, Rank, Scenario};
use crate::kit::*;

const PEER_TIMEOUT: Duration = Duration::from_secs(3);
const LOST_RAIL: &str = "doing without the rail from ";
const LOST_SOCKET: &str = "doing without the control socket";

/// Inline, read as one piece, in chunks, read in place and striped, by `gdr`, and staged.
const MESSAGES: [(Mem, usize); 8] = [
    (Mem::Pageable, SMALL),
    (Mem::LibraryHost, 260 * KIB),
    (Mem::Pageable, 9 * KIB),
    (Mem::Device, 40 * KIB),
    (Mem::Pageable, 1),
    (Mem::Pageable, 70 * KIB),
    (Mem::Pool, 20 * KIB),
    (Mem::Pageable, 8 * KIB),
];

#[derive(Clone, Copy, PartialEq)]
enum Mishap {
    /// Nothing gets through, TCP included, and neither end is told.
    Cut,
    LinkDown,
    /// Of the Soft-RoCE device, which the kernel keeps for as long as it is open.
    Deletion,
    /// As of a real card, on rank 0.
    Removal,
}

pub fn scenarios() -> Vec<Scenario> {
    let mishaps = [
        ("cut", Mishap::Cut),
        ("link_down", Mishap::LinkDown),
        ("deleted", Mishap::Deletion),
        ("removed", Mishap::Removal),
    ];
    let cases = mishaps.into_iter().flat_map(|mishap| [(mishap, "first", 0), (mishap, "second", 1)]);
    let scenario = |(((label, mishap), which, card), fabrics)| {
        let scenario = Scenario::variant(losing_a_card_loses_no_message, label, (mishap, card, fabrics));
        let scenario = scenario.labelled(which).needs(Feature::SoftRoce).needs(Feature::Gdr).over(&[Link::Rdma]);
        if (mishap, card) == (Mishap::Cut, 0) { scenario.stand_in() } else { scenario.stand_in().on_request() }
    };
    cases.zip((10..).step_by(2)).map(scenario).collect()
}

/// The first card carries the frames and the control socket, and the second only stripes. Then the other goes too.
fn losing_a_card_loses_no_message(rank: &Rank, (mishap, card, number): (Mishap, usize, u8)) {
    tracing_subscriber::fmt().with_max_level(tracing_subscriber::filter::LevelFilter::WARN).init();
    // Each rank makes one.
    Fabric::new(number + rank.index as u8);
    rank.meet();
    let fabrics = [number, number + 1].map(Fabric::existing);
    let devices = fabrics.each_ref().map(|fabric| fabric.device(rank.index));
    let pair = Pair::with(
        rank,
        &[
            ("GDRT_RDMA_DEVICES", &devices.join(",")),
            ("GDRT_INTERFACES", &fabrics[0].interface(rank.index)),
            ("GDRT_SPIN_TIME", "0 s"),
            ("GDRT_PEER_TIMEOUT", &format!("{} s", PEER_TIMEOUT.as_secs())),
        ],
    );
    let mut traffic = Traffic::new(&pair);
    let explanation = || pair.peer.explain(&[0u8]).to_string();
    traffic.round();
    assert!(!explanation().contains("doing without"), "{}", explanation());
    rank.meet();

    let loss = format!("{LOST_RAIL}{}:1", devices[card]);
    thread::scope(|scope| {
        let harm = scope.spawn(|| match mishap {
            _ if !rank.leads() => {}
            Mishap::Cut => fabrics[card].cut(),
            Mishap::LinkDown => shell(&format!("ip link set {} down", fabrics[card].interface(0))),
            Mishap::Deletion => shell(&format!("ip link delete {}", fabrics[card].interface(0))),
            Mishap::Removal => verbs::remove_device(&devices[card]),
        });
        let loses_socket = card == 0 && mishap == Mishap::Cut;
        traffic.go_on_until(|| {
            let text = explanation();
            harm.is_finished() && text.contains(&loss) && (!loses_socket || text.contains(LOST_SOCKET))
        });
    });
    if mishap != Mishap::Cut {
        // New buffers have to be registered without the card.
        Traffic::new(&pair).round();
    }
    traffic.round();
    assert_eq!([&rank.output(), &explanation()].map(|text| text.matches(&loss).count()), [1, 1]);
    println!("{} messages each way", traffic.sent);

    rank.meet();
    if rank.leads() {
        fabrics[1 - card].cut();
    }
    rank.meet();
    assert_lost_in_time(rank, &pair.peer, PEER_TIMEOUT);
}

struct Traffic<'a> {
    pair: &'a Pair<'a>,
    sources: Vec<Block>,
    /// Used in turn, so that a late write to one set would show during the next round.
    targets: [Vec<Block>; 2],
    sent: u64,
}

impl<'a> Traffic<'a> {
    fn new(pair: &'a Pair<'a>) -> Self {
        let blocks = || MESSAGES.iter().map(|(mem, len)| pair.alloc(*mem, *len)).collect::<Vec<_>>();
        let targets = [blocks(), blocks()];
        targets.iter().flatten().for_each(|block| block.clear(0..block.len()));
        Self { pair, sources: blocks(), targets, sent: 0 }
    }

    fn go_on_until(&mut self, is_enough: impl Fn() -> bool) {
        within(PEER_TIMEOUT * 4, "both sides report the loss", || {
            self.round();
            self.pair.rank.gather(is_enough()) == [true; 2]
        });
    }

    /// All the messages at once and both ways, under one tag, so that one lost, repeated or overtaken would show.
    fn round(&mut self) {
        let (Pair { peer, rank, .. }, [targets, resting]) = (self.pair, &self.targets);
        let seed = |sender: usize, number: u64| 2 * number + sender as u64;
        let receives: Vec<_> = targets.iter().map(|block| peer.options().recv_owned(block.whole())).collect();
        let send = |(block, number): (&Block, u64)| {
            block.fill(seed(rank.index, number), 0..block.len());
            peer.options().word(number).send_owned(block.whole())
        };
        let sends: Vec<_> = self.sources.iter().zip(self.sent..).map(send).collect();
        for ((receive, block), number) in receives.into_iter().zip(targets).zip(self.sent..) {
            let transfer = receive.wait().0.unwrap();
            assert_eq!((transfer.word(), transfer.len()), (number, block.len()));
            assert_eq!(transfer.path() == Path::Gdr, block.mem == Mem::Device, "{transfer}");
            block.check(seed(1 - rank.index, number), 0..block.len());
            block.clear(0..block.len());
        }
        sends.into_iter().for_each(|send| _ = send.wait().0.unwrap());
        resting.iter().for_each(|block| block.check_untouched(0..block.len()));
        self.targets.swap(0, 1);
        self.sent += MESSAGES.len() as u64;
    }
}
