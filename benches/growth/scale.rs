//! What one context spends on many peers and many waiting messages. The peers are connections to the partner.

use std::fs;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use gdr_transport::{Endpoint, Link, Options, Request};

use crate::{Partner, context, cpu_time};

pub const USAGE: &str = "usage: growth [shm|tcp|rdma PEERS MESSAGES]";

/// A request's buffer, which holds its tag.
type Number = [u64; 1];

pub fn report(partner: &mut Partner, link: &str, peers: &str, messages: &str) -> Result<()> {
    let link = Link::ALL.iter().copied().find(|it| it.name() == link).context(USAGE)?;
    let (peers, messages): (usize, u64) = (peers.parse().context(USAGE)?, messages.parse().context(USAGE)?);
    ensure!(peers > 0, USAGE);
    let context = context(link)?;
    let listener = context.listen("127.0.0.1:0")?;
    let port = partner.swap(&listener.local_addr().to_string())?;
    let mut meter = Meter::new(partner)?;
    if meter.partner.leads() {
        let peers: Vec<_> = (0..peers).map(|_| context.connect(&port)).collect::<Result<_, _>>()?;
        meter.lap("connect")?;
        measure(&mut meter, &peers, messages)
    } else {
        // Handshakes may end out of order, so each connection says its number.
        let mut accepted: Vec<_> = (0..peers).map(|_| listener.accept()).collect::<Result<_, _>>()?;
        meter.lap("connect")?;
        accepted.sort_by_cached_key(|peer| peer.options().recv_owned([0u64]).wait().1);
        serve(&mut meter, accepted, messages)
    }
}

fn numbered(peers: &[Endpoint], tag: u64) -> Options<'_> {
    peers[tag as usize % peers.len()].tag(tag)
}

fn measure(meter: &mut Meter, peers: &[Endpoint], messages: u64) -> Result<()> {
    (0u64..).zip(peers).try_for_each(|(number, peer)| peer.send(&[number]).map(drop))?;
    let receive = |tag| (tag, numbered(peers, tag).recv_owned([0]));
    let check = |(tag, request): (u64, Request<Number>)| {
        let (result, number) = request.wait();
        ensure!(result?.tag() == tag && number == [tag], "message {tag} is wrong");
        Ok(())
    };

    let receives: Vec<_> = (0..messages).map(receive).collect();
    meter.lap("post the receives")?;
    meter.partner.meet()?;
    receives.into_iter().try_for_each(check)?;
    meter.lap("match them, last first")?;

    meter.partner.meet()?;
    meter.lap("queue unexpected messages")?;
    (0..messages).rev().map(receive).try_for_each(check)?;
    meter.lap("receive them, last first")?;

    let start = |tag| {
        let options = numbered(peers, tag);
        if tag < messages / 2 { options.synchronous().send_owned([tag]) } else { options.recv_owned([tag]) }
    };
    let requests: Vec<Request<Number>> = (0..messages).map(start).collect();
    meter.lap("start sends and receives")?;
    meter.partner.meet()?;
    ensure!(requests.into_iter().all(|request| request.wait().0.is_err()), "a request was matched");
    meter.lap("every peer leaves")
}

fn serve(meter: &mut Meter, peers: Vec<Endpoint>, messages: u64) -> Result<()> {
    let send = |tag| numbered(&peers, tag).send(&[tag]).map(drop);
    meter.partner.meet()?;
    (0..messages).rev().try_for_each(send)?;
    (0..2).try_for_each(|_| meter.partner.meet())?;
    (0..messages).try_for_each(send)?;
    (0..4).try_for_each(|_| meter.partner.meet())?;
    drop(peers);
    (0..2).try_for_each(|_| meter.partner.meet())
}

struct Meter<'a> {
    partner: &'a mut Partner,
    cpu_time: Duration,
    resident_at_start: usize,
}

impl<'a> Meter<'a> {
    fn new(partner: &'a mut Partner) -> Result<Self> {
        Ok(Self { partner, cpu_time: cpu_time(), resident_at_start: resident()? })
    }

    /// Prints the CPU time since the last lap and the growth in memory since the start, and meets the partner.
    fn lap(&mut self, what: &str) -> Result<()> {
        let (spent, grown) = (cpu_time() - self.cpu_time, resident()?.saturating_sub(self.resident_at_start));
        if self.partner.leads() {
            println!("{what:<28} {:>9.1} ms {:>8.1} MiB", spent.as_secs_f64() * 1e3, grown as f64 / f64::from(1 << 20));
        }
        self.cpu_time += spent;
        self.partner.meet()
    }
}

fn resident() -> Result<usize> {
    let pages: usize = fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).context("a short statm")?.parse()?;
    Ok(pages * rustix::param::page_size())
}
