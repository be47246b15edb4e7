//! Regions that close, and owners and callers that stop, exit or die.

use std::thread::{self, sleep};
use std::time::Duration;

use fastrand::Rng;
use gdr_transport::{Access, Endpoint, Error, ErrorKind, Layout, Memory, Remote};
use gpu_kit::pattern;

use super::{Kind, Side, pair_for, share};
use crate::harness::process::{self, Process};
use crate::harness::{RIG, Rank, Scenario};
use crate::kit::*;

const KILLED_HOST: &[Way] = &[Way::HOST, Way::HOST_PUSH];
const KILLED_DEVICE: &[Way] = &[Way::STAGED, Way::PULL, Way::PUSH, Way::GDR];

pub fn scenarios() -> Vec<Scenario> {
    let killing = |label, ways: &'static [Way]| {
        let scenario = Scenario::variant(after_a_death_at_any_point_nothing_is_written, label, ways);
        scenario.ranks(1).victims(2 * killed(ways).len())
    };
    let mut all = vec![
        killing("host", KILLED_HOST),
        killing("device", KILLED_DEVICE).gpu(),
        Scenario::new(a_stopped_owner_holds_up_no_time_out_and_no_send).stops_a_rank(),
        Scenario::new(a_dropped_region_keeps_its_buffer_for_a_put_that_has_begun).gpu(),
        Scenario::new(a_get_that_a_close_takes_back_fails_as_stale).stops_a_rank(),
        Scenario::new(a_callers_close_waits_for_its_gets_and_puts).stops_a_rank(),
        Scenario::new(an_owner_that_is_closing_says_so),
        Scenario::new(a_get_fails_if_its_notification_is_never_confirmed).gpu().shm_only().stops_a_rank(),
        Scenario::new(an_exit_after_a_get_loses_no_notification),
    ];
    all.extend(on_every_way(after_a_close_nothing_is_read_or_written));
    all
}

fn killed(ways: &[Way]) -> Vec<Way> {
    Way::available(ways).skip(RIG.scaled(0, Way::available(ways).count() - 1)).collect()
}

fn length() -> usize {
    RIG.scaled(400 * KIB, 80 * KIB)
}

/// Gets or puts, by turns with and without a layout and several at a time, until that fails.
fn access_until_it_fails(remote: &Remote, kind: Kind, block: &Block, on_success: impl Fn()) -> Error {
    let pages = Layout::blocks(KIB, &Vec::from_iter((0..length() / KIB).rev())).unwrap();
    let failure = (0..).find_map(|round| {
        let options =
            if round % 2 == 0 { remote.notify(7) } else { remote.layout(&pages).local_layout(&pages).notify(7) };
        let requests = match kind {
            Kind::Get => vec![options.get_owned(block.whole())],
            Kind::Put => (0..3).map(|_| options.put_owned(block.whole())).collect(),
        };
        let results: Vec<_> = requests.into_iter().map(|it| it.wait().0.inspect(|_| on_success())).collect();
        results.into_iter().find_map(Result::err)
    });
    failure.unwrap()
}

fn after_a_close_nothing_is_read_or_written(rank: &Rank, way: Way) {
    let pair = pair_for(rank, way, TINY_CHUNKS);
    let block = way.block(&pair, length());
    for kind in Kind::BOTH {
        block.fill(1, 0..length());
        match share(&pair, kind, block.whole()) {
            Side::Owner(region) => {
                (0..2).for_each(|_| _ = pair.peer.tag(7).recv(&mut [0u8]).unwrap());
                region.close();
                block.clear(0..length());
                let successes = rank.swap(0);
                block.check_untouched(0..length());
                let waiting = (0..).map_while(|_| pair.peer.tag(7).try_claim().unwrap()).count();
                assert_eq!(2 + waiting, successes, "notifications");
            }
            Side::Caller(remote) => {
                let successes = std::cell::Cell::new(0);
                let error = access_until_it_fails(&remote, kind, &block, || successes.update(|it| it + 1));
                assert_mentions(fails_with::<()>(ErrorKind::InvalidArgument, Err(error)), &["has been closed"]);
                rank.swap(successes.get());
                block.check(1, 0..length());
            }
        }
    }
}

/// For each way, one victim dies while it puts into rank 0's region, and one while rank 0 gets from its own.
fn after_a_death_at_any_point_nothing_is_written(rank: &Rank, ways: &[Way]) {
    let mut random = Rng::with_seed(RIG.seed);
    let rounds = killed(ways).into_iter().flat_map(|way| Kind::BOTH.map(|kind| (way, kind)));
    for (victim, (way, kind)) in (1..).zip(rounds) {
        let delay = Duration::from_micros(random.u64(..3000));
        if rank.index != victim && !rank.leads() {
            continue;
        }
        let settings = if way.settings == GDR_ONLY { &[] } else { way.settings };
        let context = context_with(&[settings, TINY_CHUNKS].concat());
        let block = Block::new(rank, &context, if rank.leads() { way.target } else { way.source }, length());
        let peer = connect_with(rank, if rank.leads() { victim } else { 0 }, &context);
        block.fill(1, 0..length());
        rank.case(format_args!("{kind:?} by {}, {delay:?} in", way.name), || match rank.leads() {
            true => survive(rank, &peer, victim, kind, &block),
            false => die(rank, &peer, kind, &block, delay),
        });
    }
}

fn die(rank: &Rank, peer: &Endpoint, kind: Kind, block: &Block, delay: Duration) -> ! {
    if kind == Kind::Get {
        let region = peer.context().expose(block.whole(), Access::Read).unwrap();
        rank.tell(0, region.key());
        peer.tag(7).recv(&mut [0u8]).unwrap();
        process::die_at(process::now() + delay);
        process::wait_to_be_killed();
    }
    let (remote, timer) = (peer.attach(&rank.hear::<Vec<u8>>(0)).unwrap(), std::sync::Once::new());
    let error =
        access_until_it_fails(&remote, kind, block, || timer.call_once(|| process::die_at(process::now() + delay)));
    panic!("the victim's put failed first: {error}");
}

fn survive(rank: &Rank, peer: &Endpoint, victim: usize, kind: Kind, block: &Block) {
    let _region = if kind == Kind::Get {
        let remote = peer.attach(&rank.hear::<Vec<u8>>(victim)).unwrap();
        fails_with::<()>(ErrorKind::PeerLost, Err(access_until_it_fails(&remote, kind, block, || {})));
        fails_with(ErrorKind::PeerLost, remote.get(&mut block.whole()));
        None
    } else {
        let region = peer.context().expose(block.whole(), Access::ReadWrite).unwrap();
        rank.tell(victim, region.key());
        fails_with(ErrorKind::PeerLost, peer.tag(8).recv(&mut [0u8]));
        _ = peer.close();
        Some(region)
    };
    block.clear(0..length());
    sleep(MOMENT / 5);
    block.check_untouched(0..length());
}

fn a_stopped_owner_holds_up_no_time_out_and_no_send(rank: &Rank) {
    let (pair, count) = (Pair::with(rank, IMPATIENT), 100_000);
    let other = rank.swap(Process::this());
    if !rank.leads() {
        let region = pair.context().expose(vec![1u8; 2 * count], Access::ReadWrite).unwrap();
        rank.tell(0, region.key());
        pair.peer.recv(&mut 0u8).unwrap();
        assert_eq!(pair.peer.tag(7).recv(&mut [0u8]).unwrap().word(), 5);
        assert!(region.close() == vec![1u8; 2 * count] && pair.peer.tag(7).try_probe().unwrap().is_none());
        return rank.meet();
    }
    let remote = pair.peer.attach(&rank.hear::<Vec<u8>>(1)).unwrap();
    let every_other = Layout::blocks(1, &Vec::from_iter((0..count).map(|at| 2 * at))).unwrap();
    let mut buffer = vec![2u8; count];
    other.stop();
    for options in [remote.notify(7), remote.layout(&every_other).notify(7)] {
        let hurried = options.timeout(MOMENT / 5);
        assert_mentions(fails_with(ErrorKind::Timeout, hurried.get(&mut buffer)), &["did not begin to serve"]);
        fails_with(ErrorKind::Timeout, hurried.put(&buffer));
        drop(options.get_owned(buffer.clone()));
        let put = options.put_owned(buffer.clone());
        put.cancel();
        fails_with(ErrorKind::Cancelled, put.wait().0);
    }
    let patient = remote.layout(&every_other).notify(7).word(5).get_owned(buffer.clone());
    pair.peer.send(&0u8).unwrap();
    other.resume();
    let (result, got) = patient.wait();
    assert!(result.is_ok() && got == vec![1u8; count] && buffer == vec![2u8; count]);
    rank.meet();
}

/// The put has been accepted, and waits for its stream.
fn a_dropped_region_keeps_its_buffer_for_a_put_that_has_begun(rank: &Rank) {
    let (pair, stream) = (Pair::new(rank), rank.gpu().stream());
    if rank.leads() {
        let [dropped, closed] = [(); 2].map(|()| {
            pair.context().expose(pair.context().alloc(Memory::Host, large()).unwrap(), Access::ReadWrite).unwrap()
        });
        rank.tell(1, [dropped.key(), closed.key()]);
        pair.peer.recv(&mut 0u8).unwrap();
        drop(dropped);
        rank.meet();
        assert!(closed.close().as_slice().unwrap() == pattern::bytes(1, large()));
    } else {
        let block = pair.alloc(Mem::Device, large());
        block.fill(1, 0..large());
        pair.peer.warm_up(Memory::Device(0)).unwrap();
        let remotes = rank.hear::<[Vec<u8>; 2]>(0).map(|key| pair.peer.attach(&key).unwrap());
        stream.delay(RIG.allow(10 * MOMENT));
        let puts = remotes.map(|remote| remote.options().stream(on(&stream)).put_owned(block.whole()));
        pair.peer.send(&0u8).unwrap();
        rank.meet();
        assert!(!stream.is_idle(), "the drop has waited");
        puts.into_iter().for_each(|put| _ = finish(put).unwrap());
    }
    rank.meet();
}

/// The caller is stopped from before the owner's reply until after the close.
fn a_get_that_a_close_takes_back_fails_as_stale(rank: &Rank) {
    let pair = Pair::with(rank, IMPATIENT);
    let (other, its_id) = rank.swap((Process::this(), std::process::id()));
    if !rank.leads() {
        let region = pair.context().expose(vec![1u8; SMALL], Access::Read).unwrap();
        rank.tell(0, region.key());
        pair.peer.recv(&mut 0u8).unwrap();
        region.close();
        other.resume();
        rank.meet();
        return assert!(pair.peer.tag(7).try_probe().unwrap().is_none());
    }
    let remote = pair.peer.attach(&rank.hear::<Vec<u8>>(1)).unwrap();
    other.stop();
    let gets = [remote.options(), remote.notify(7)].map(|options| options.get_owned(vec![2u8; SMALL]));
    pair.peer.send(&0u8).unwrap();
    let is_running = format!("grep -q '^State:.[RSD]' /proc/{}/task/*/status", std::process::id());
    shell(&format!("kill -STOP {}; while {is_running}; do sleep 0.01; done; kill -CONT {its_id}", std::process::id()));
    for (result, buffer) in gets.map(|get| get.wait()) {
        assert_mentions(fails_with(ErrorKind::InvalidArgument, result), &["has been closed"]);
        assert_eq!(buffer, [2; SMALL]);
    }
    rank.meet();
}

fn a_callers_close_waits_for_its_gets_and_puts(rank: &Rank) {
    let pair = Pair::new(rank);
    let other = rank.swap(Process::this());
    if !rank.leads() {
        let region = pair.context().expose(vec![1u8; SMALL], Access::Read).unwrap();
        rank.tell(0, region.key());
        pair.peer.tag(7).recv(&mut [0u8]).unwrap();
        return rank.meet();
    }
    let remote = pair.peer.attach(&rank.hear::<Vec<u8>>(1)).unwrap();
    other.stop();
    let get = remote.notify(7).get_owned(vec![2u8; SMALL]);
    thread::scope(|scope| {
        scope.spawn(|| {
            sleep(MOMENT);
            other.resume();
        });
        pair.peer.close().unwrap();
    });
    let (result, buffer) = get.wait();
    assert_eq!((result.unwrap().len(), buffer), (SMALL, vec![1; SMALL]));
    rank.meet();
}

/// A send that has no receive keeps the close going.
fn an_owner_that_is_closing_says_so(rank: &Rank) {
    let pair = Pair::new(rank);
    if rank.leads() {
        let region = pair.context().expose(vec![1u8; SMALL], Access::ReadWrite).unwrap();
        let send = pair.peer.options().synchronous().send_owned(0u8);
        rank.tell(1, region.key());
        pair.peer.close().unwrap();
        finish(send).unwrap();
    } else {
        let (remote, mut buffer) = (pair.peer.attach(&rank.hear::<Vec<u8>>(0)).unwrap(), [0u8; SMALL]);
        eventually("a get fails", || remote.get(&mut buffer).is_err());
        for result in [remote.get(&mut buffer), remote.put(&buffer)] {
            assert_mentions(fails_with(ErrorKind::Closed, result), &["is closing"]);
        }
        pair.peer.recv(&mut 0u8).unwrap();
    }
    rank.meet();
}

/// The owner is stopped once it has replied, and the caller copies by itself when its stream allows.
fn a_get_fails_if_its_notification_is_never_confirmed(rank: &Rank) {
    let (pair, stream) = (Way::HOST_PULL.pair_with(rank, &[("GDRT_CLOSE_TIMEOUT", "0 s")]), rank.gpu().stream());
    let (other, block) = (rank.swap(Process::this()), Way::HOST_PULL.block(&pair, length()));
    block.fill(1, 0..length());
    match share(&pair, Kind::Get, block.whole()) {
        Side::Owner(_region) => rank.meet(),
        Side::Caller(remote) => {
            remote.get(&mut block.whole()).unwrap();
            block.clear(0..length());
            stream.delay(RIG.allow(5 * MOMENT));
            let get = remote.notify(7).stream(on(&stream)).get_owned(block.whole());
            remote.get(&mut [0u8; 0]).unwrap();
            other.stop();
            stream.synchronize();
            get.finishes_within(MOMENT);
            let was_confirmed = get.is_finished();
            _ = pair.peer.close();
            other.resume();
            block.check(1, 0..length());
            // On a busy machine, the stream may have ended before the owner was stopped.
            if !was_confirmed {
                fails_with(ErrorKind::Closed, finish(get));
            }
            rank.meet();
        }
    }
}

fn an_exit_after_a_get_loses_no_notification(rank: &Rank) {
    let context = context_with(&[]);
    let peer = connect_pair(rank, &context);
    if rank.leads() {
        let region = context.expose(pattern::bytes(1, large()), Access::Read).unwrap();
        rank.tell(1, region.key());
        assert_eq!(peer.tag(7).recv(&mut [0u8]).unwrap().word(), 5);
    } else {
        let remote = peer.attach(&rank.hear::<Vec<u8>>(0)).unwrap();
        remote.notify(7).word(5).get(&mut vec![0u8; large()]).unwrap();
        std::process::exit(0);
    }
}
