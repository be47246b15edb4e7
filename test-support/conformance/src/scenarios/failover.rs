//! Hosts with two cards, one of which is lost under traffic both ways.

use std::thread;
use std::time::Duration;

use gdr_transport::{ErrorKind, Layout, Link, Path, Reason, Transfer};

use super::cards::lay_out;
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
pub enum Mishap {
    /// Nothing gets through, TCP included, and neither end is told.
    Cut,
    LinkDown,
    /// Of the Soft-RoCE device, which the kernel keeps for as long as it is open. The command returns only then.
    Deletion,
    /// As of a real card, on rank 0.
    Removal,
}

impl Mishap {
    pub fn befall(self, fabric: &Fabric) {
        match self {
            Self::Cut => fabric.cut(),
            Self::LinkDown => shell(&format!("ip link set {} down", fabric.interface(0))),
            Self::Deletion => shell(&format!("ip link delete {}", fabric.interface(0))),
            Self::Removal => verbs::remove_device(&fabric.device(0)),
        }
    }
}

/// The loss of the one card that is near each GPU, during a message from rank 1 to rank 0.
#[derive(Clone, Copy)]
struct Stranding {
    mishap: Mishap,
    source: Mem,
    target: Mem,
    /// The read that it comes before. Staged ends take several, and two that the cards reach take one.
    read: u64,
    /// Without a time-out, a source's key comes with its announcement, and its loss starts the message afresh.
    has_time_out: bool,
    has_layouts: bool,
}

pub fn scenarios() -> Vec<Scenario> {
    let mishaps = [
        ("cut", Mishap::Cut),
        ("link_down", Mishap::LinkDown),
        ("deleted", Mishap::Deletion),
        ("removed", Mishap::Removal),
    ];
    let (mut all, mut numbers) = (Vec::new(), (10..).step_by(2));
    for (label, mishap) in mishaps {
        for (card, which) in ["first", "second"].into_iter().enumerate() {
            let case = (mishap, card, numbers.next().unwrap());
            let scenario = Scenario::variant(losing_a_card_loses_no_message, label, case).labelled(which);
            all.push(if (mishap, card) == (Mishap::Cut, 0) { scenario } else { scenario.on_request() });
        }
    }
    for (label, mishap, source, target, read, has_time_out) in [
        ("cut::both_ends", Mishap::Cut, Mem::Device, Mem::Device, 1, false),
        ("cut::source", Mishap::Cut, Mem::Device, Mem::Pageable, 4, true),
        ("cut::announced_source", Mishap::Cut, Mem::Device, Mem::Pool, 4, false),
        ("cut::target", Mishap::Cut, Mem::Pool, Mem::Device, 6, false),
        ("cut::source_layout", Mishap::Cut, Mem::Device, Mem::Pageable, 50, true),
        ("cut::target_layout", Mishap::Cut, Mem::Pageable, Mem::Device, 50, true),
        ("removed::both_ends", Mishap::Removal, Mem::Device, Mem::Device, 1, true),
        ("removed::target", Mishap::Removal, Mem::Pageable, Mem::Device, 6, false),
    ] {
        let has_layouts = label.ends_with("layout");
        let case = (Stranding { mishap, source, target, read, has_time_out, has_layouts }, numbers.next().unwrap());
        let scenario = Scenario::variant(a_gpu_that_loses_its_only_near_card_goes_on_by_staging, label, case);
        all.push(scenario.under("unshare --mount").on_request());
    }
    let refusing =
        Scenario::variant(without_staging_that_message_fails_and_the_peer_stays, "cut", numbers.next().unwrap());
    all.push(refusing.under("unshare --mount").on_request());
    all.into_iter().map(|it| it.needs(Feature::SoftRoce).needs(Feature::Gdr).over(&[Link::Rdma]).stand_in()).collect()
}

/// Each rank makes one.
pub fn two_fabrics(rank: &Rank, number: u8) -> [Fabric; 2] {
    tracing_subscriber::fmt().with_max_level(tracing_subscriber::filter::LevelFilter::WARN).init();
    Fabric::new(number + rank.index as u8);
    rank.meet();
    [number, number + 1].map(Fabric::existing)
}

/// The first fabric carries the frames and the control socket.
fn pair_over<'a>(rank: &'a Rank, fabrics: &[Fabric; 2], more: Settings) -> Pair<'a> {
    let devices = fabrics.each_ref().map(|fabric| fabric.device(rank.index)).join(",");
    let (interface, timeout) = (fabrics[0].interface(rank.index), format!("{} s", PEER_TIMEOUT.as_secs()));
    let settings = [
        ("GDRT_RDMA_DEVICES", devices.as_str()),
        ("GDRT_INTERFACES", &interface),
        ("GDRT_SPIN_TIME", "0 s"),
        ("GDRT_PEER_TIMEOUT", &timeout),
    ];
    Pair::with(rank, &[&settings, more].concat())
}

/// The first fabric's card is behind the GPU's switch, and the other too far away for `gdr`.
pub fn pair_with_one_near_card<'a>(rank: &'a Rank, fabrics: &[Fabric; 2], more: Settings) -> Pair<'a> {
    const LAYOUT: &str = r#"<system version="1"><cpu numaid="0">
        <pci busid="0000:08:00.0" class="0x060400">
            <pci busid="0000:10:00.0" class="0x030200"/><pci busid="0000:11:00.0" class="0x020000"/>
        </pci>
        <pci busid="0000:20:00.0" class="0x020000"/>
    </cpu></system>"#;
    let [near, far] = fabrics.each_ref().map(|fabric| fabric.device(rank.index));
    let file = lay_out(rank, &[(&near, "0000:11:00.0"), (&far, "0000:20:00.0")], LAYOUT);
    pair_over(rank, fabrics, &[&[("GDRT_TOPO_FILE", file.as_str())], more].concat())
}

/// Both cards are equally near the GPU, and the second only stripes. Then the other goes too.
fn losing_a_card_loses_no_message(rank: &Rank, (mishap, card, number): (Mishap, usize, u8)) {
    let fabrics = two_fabrics(rank, number);
    let pair = pair_over(rank, &fabrics, &[]);
    let mut traffic = Traffic::new(&pair);
    let explanation = || pair.peer.explain(&[0u8]).to_string();
    traffic.round();
    assert!(!explanation().contains("doing without"), "{}", explanation());
    rank.meet();

    let loss = format!("{LOST_RAIL}{}:1 to the peer's NIC {card}", fabrics[card].device(rank.index));
    let victim = rank.leads().then(|| Fabric::existing(number + card as u8));
    let harm = thread::spawn(move || victim.iter().for_each(|fabric| mishap.befall(fabric)));
    let loses_socket = card == 0 && mishap == Mishap::Cut;
    traffic.go_on_until(|| {
        let (text, has_happened) = (explanation(), harm.is_finished() || mishap == Mishap::Deletion);
        has_happened && text.contains(&loss) && (!loses_socket || text.contains(LOST_SOCKET))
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
    drop(traffic);
    drop(pair);
    eventually("the closed device can go", || harm.is_finished());
    harm.join().unwrap();
}

fn a_gpu_that_loses_its_only_near_card_goes_on_by_staging(rank: &Rank, (stranding, number): (Stranding, u8)) {
    const LEN: usize = 700 * KIB + 1;
    let Stranding { mishap, source, target, read, has_time_out, has_layouts } = stranding;
    let fabrics = two_fabrics(rank, number);
    let pair = pair_with_one_near_card(rank, &fabrics, &[]);
    let mut traffic = Traffic::new(&pair);
    traffic.round();

    let block = pair.alloc_ends(target, source, LEN + MARGIN);
    let staged_before = pair.context().counters().staged_bytes();
    if rank.leads() {
        verbs::before_read(read, move || mishap.befall(&Fabric::existing(number)));
    }
    rank.meet();
    let transfer = if has_layouts {
        deliver_backwards(&pair, &block, LEN)
    } else {
        pair.deliver_timed(1, &block, 0..LEN, has_time_out)
    };
    let staged = pair.context().counters().staged_bytes() - staged_before;
    println!("{transfer}; {staged} bytes were staged");
    // A removal leaves rank 1 its card, which may still reach rank 0's other.
    let is_stranded = rank.leads() || mishap == Mishap::Cut;
    if is_stranded && block.mem == Mem::Device {
        assert_eq!((transfer.path(), transfer.reason()), (Path::Staged, Some(Reason::NicLost)));
        let keeps_its_place = read > 1 && (rank.leads() || has_time_out);
        assert!(staged > 0 && (staged < LEN as u64) == keeps_its_place, "only the rest is staged");
        assert_mentions(
            pair.peer.explain(&block.whole()),
            &[&Reason::NicLost.to_string(), &fabrics[0].device(rank.index)],
        );
    }
    block.clear(0..block.len());

    for traffic in [&mut traffic, &mut Traffic::new(&pair)] {
        traffic.device_path = is_stranded.then_some((Path::Staged, Some(Reason::NicLost)));
        traffic.round();
    }
    block.check_untouched(0..block.len());
}

/// Passes `len` bytes from rank 1 to rank 0, in pages from the last to the first.
fn deliver_backwards(pair: &Pair, block: &Block, len: usize) -> Transfer {
    let pages = Layout::ranges((0..len).step_by(8 * KIB).rev().map(|start| start..len.min(start + 8 * KIB))).unwrap();
    if !pair.rank.leads() {
        block.fill(9, 0..len);
        return pair.peer.layout(&pages).send(&block.whole()).unwrap();
    }
    block.clear(0..block.len());
    let transfer = pair.peer.layout(&pages).recv(&mut block.whole()).unwrap();
    block.check(9, 0..len);
    block.check_untouched(len..block.len());
    transfer
}

fn without_staging_that_message_fails_and_the_peer_stays(rank: &Rank, number: u8) {
    let pair = pair_with_one_near_card(rank, &two_fabrics(rank, number), &[("GDRT_PATHS", "gdr,host")]);
    let block = pair.alloc(Mem::Device, large());
    pair.deliver(&block, 0, large());
    if rank.leads() {
        Fabric::existing(number).cut();
    }
    rank.meet();
    let outcome = if rank.leads() { pair.peer.send(&block.whole()) } else { pair.peer.recv(&mut block.whole()) };
    assert_eq!(fails_with(ErrorKind::NoPath, outcome).reason(), Some(Reason::NicLost));
    pair.assert_alive();
}

struct Traffic<'a> {
    pair: &'a Pair<'a>,
    sources: Vec<Block>,
    /// Used in turn, so that a late write to one set would show during the next round.
    targets: [Vec<Block>; 2],
    sent: u64,
    /// What memory that a card can reach must report, if that is known.
    device_path: Option<(Path, Option<Reason>)>,
}

impl<'a> Traffic<'a> {
    fn new(pair: &'a Pair<'a>) -> Self {
        let blocks = || MESSAGES.iter().map(|(mem, len)| pair.alloc(*mem, *len)).collect::<Vec<_>>();
        let targets = [blocks(), blocks()];
        targets.iter().flatten().for_each(|block| block.clear(0..block.len()));
        Self { pair, sources: blocks(), targets, sent: 0, device_path: Some((Path::Gdr, None)) }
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
            match block.mem {
                Mem::Device => {
                    assert!(self.device_path.is_none_or(|it| it == (transfer.path(), transfer.reason())), "{transfer}")
                }
                _ => assert_ne!(transfer.path(), Path::Gdr, "{transfer}"),
            }
            block.check(seed(1 - rank.index, number), 0..block.len());
            block.clear(0..block.len());
        }
        sends.into_iter().for_each(|send| _ = send.wait().0.unwrap());
        resting.iter().for_each(|block| block.check_untouched(0..block.len()));
        self.targets.swap(0, 1);
        self.sent += MESSAGES.len() as u64;
    }
}
