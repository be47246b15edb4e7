//! One thread's random calls. It checks bytes as they come, and notes everything else.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use gdr_transport::{Context, Endpoint, Envelope, ErrorKind, PeerId, RawBuffer, Request, Result, Transfer};

use super::history::{Filter, History, Look, Message, Outcome, Send, Times};
use crate::harness::Rank;
use crate::kit::*;

const CAPACITY: usize = 100 * KIB;
/// Empty, inline, in a slot, and announced.
const LONGEST: [usize; 6] = [0, 64, 64, 2 * KIB, 20 * KIB, CAPACITY];
const TAGS: u64 = 4;
/// The tag of the message that ends a round on each connection.
const LAST: u64 = TAGS;

pub struct Stage {
    pub rank: usize,
    pub peers: [Endpoint; 3],
    pub clock: AtomicU64,
}

pub struct Worker<'a> {
    stage: &'a Stage,
    random: Rng,
    /// Each call has a block to itself until it has ended.
    idle: Vec<Block>,
    running: Vec<(Call, Request<RawBuffer>)>,
    history: History,
}

struct Call {
    block: Block,
    role: Role,
    times: Times,
}

#[derive(Clone, Copy)]
enum Role {
    Send(Message),
    Receive { filter: Filter, capacity: usize },
}

/// Makes a call on the options for a filter, whose type depends on whether it names a peer.
macro_rules! with_options {
    ($stage:expr, $filter:expr, $timeout:expr, |$options:ident| $call:expr) => {
        match $filter.connection {
            Some(connection) => with_options!(@ $stage.peers[connection].options(), $filter, $timeout, $options, $call),
            None => with_options!(@ $stage.context().any_source(), $filter, $timeout, $options, $call),
        }
    };
    (@ $start:expr, $filter:expr, $timeout:expr, $options:ident, $call:expr) => {{
        let $options = $start.tag($filter.tag).mask($filter.mask);
        let $options = $timeout.map_or($options, |timeout| $options.timeout(timeout));
        $call
    }};
}

impl Stage {
    fn context(&self) -> &Context {
        self.peers[0].context()
    }

    fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst)
    }

    fn begin(&self) -> Times {
        let began = self.tick();
        Times { began, posted: u64::MAX, steady: began, ended: u64::MAX }
    }

    fn end(&self, times: Times) -> Times {
        let ended = self.tick();
        Times { posted: times.posted.min(ended), steady: times.steady.min(ended), ended, ..times }
    }

    fn connection(&self, id: PeerId) -> usize {
        self.peers.iter().position(|peer| peer.id() == id).expect("a known peer")
    }

    fn announced(&self, it: Envelope) -> Message {
        Message { id: it.word(), connection: self.connection(it.peer()), tag: it.tag(), len: it.len() }
    }

    fn received(&self, it: Transfer) -> Message {
        Message { id: it.word(), connection: self.connection(it.peer()), tag: it.tag(), len: it.len() }
    }
}

impl<'a> Worker<'a> {
    pub fn new(rank: &Rank, stage: &'a Stage, kinds: &[Mem], random: Rng) -> Self {
        let idle = kinds.iter().chain(kinds).map(|mem| Block::new(rank, stage.context(), *mem, CAPACITY)).collect();
        Self { stage, random, idle, running: Vec::new(), history: History::default() }
    }

    pub fn run(&mut self, steps: usize) -> History {
        for _ in 0..steps {
            let filter = self.any_filter();
            match self.random.u8(..10) {
                _ if self.idle.is_empty() => self.end_one(),
                0..4 => self.send(),
                4..7 => self.receive(filter),
                7 => self.claim(filter),
                _ => self.probe(filter),
            }
        }
        while !self.running.is_empty() {
            self.end_one();
        }
        std::mem::take(&mut self.history)
    }

    /// For when no other thread runs. Whatever was sent on a connection comes before its last message.
    pub fn take_what_is_left(&mut self) -> History {
        let stage = self.stage;
        let last_messages = stage.peers.each_ref().map(|peer| peer.tag(LAST).send_owned([0u8; 0]));
        for (connection, peer) in stage.peers.iter().enumerate() {
            let filter = Filter { connection: Some(connection), tag: 0, mask: 0 };
            loop {
                let mut call = self.begin_receive(filter, CAPACITY);
                let result = peer.mask(0).recv(&mut call.block.whole());
                if result.as_ref().is_ok_and(|transfer| transfer.tag() == LAST) {
                    break self.idle.push(call.block);
                }
                call.times = stage.end(call.times);
                self.note(call, result);
            }
        }
        last_messages.into_iter().for_each(|send| _ = send.wait().0.unwrap());
        std::mem::take(&mut self.history)
    }

    fn any_filter(&mut self) -> Filter {
        let connection = Some(self.random.usize(..5)).filter(|it| *it < self.stage.peers.len());
        Filter { connection, tag: self.random.u64(..TAGS), mask: [0, 1, 2, !0][self.random.usize(..4)] }
    }

    fn any_timeout(&mut self) -> Duration {
        Duration::from_micros([0, 50, 300, 2000][self.random.usize(..4)])
    }

    /// Whether the call blocks, and its time-out. One that blocks needs it, since its match may never come.
    fn any_style(&mut self) -> (bool, Option<Duration>) {
        let (blocks, timeout) = (self.random.u8(..3) == 0, self.any_timeout());
        (blocks, (blocks || self.random.u8(..3) == 0).then_some(timeout))
    }

    fn any_block(&mut self) -> Block {
        self.idle.swap_remove(self.random.usize(..self.idle.len()))
    }

    fn any_capacity(&mut self) -> usize {
        if self.random.u8(..8) == 0 { self.random.usize(..KIB) } else { CAPACITY }
    }

    fn send(&mut self) {
        let (stage, longest) = (self.stage, LONGEST[self.random.usize(..LONGEST.len())]);
        let (connection, len) = (self.random.usize(..stage.peers.len()), self.random.usize(longest / 2..=longest));
        let message =
            Message { id: stage.tick() << 1 | stage.rank as u64, connection, tag: self.random.u64(..TAGS), len };
        let (block, (blocks, timeout)) = (self.any_block(), self.any_style());
        block.fill(message.id, 0..len);
        let options = stage.peers[connection].tag(message.tag).word(message.id);
        let options = timeout.map_or(options, |timeout| options.timeout(timeout));
        let options = if self.random.u8(..5) == 0 { options.synchronous() } else { options };
        let (buffer, call) = (block.part(0..len), Call { block, role: Role::Send(message), times: stage.begin() });
        if blocks {
            self.end(call, options.send(&buffer));
        } else {
            self.keep(call, timeout, options.send_owned(buffer));
        }
    }

    fn begin_receive(&mut self, filter: Filter, capacity: usize) -> Call {
        let block = self.any_block();
        block.clear(0..CAPACITY);
        Call { block, role: Role::Receive { filter, capacity }, times: self.stage.begin() }
    }

    fn receive(&mut self, filter: Filter) {
        let (stage, capacity, (blocks, timeout)) = (self.stage, self.any_capacity(), self.any_style());
        let call = self.begin_receive(filter, capacity);
        let mut buffer = call.block.part(0..capacity);
        if blocks {
            self.end(call, with_options!(stage, filter, timeout, |options| options.recv(&mut buffer)));
        } else {
            self.keep(call, timeout, with_options!(stage, filter, timeout, |options| options.recv_owned(buffer)));
        }
    }

    fn claim(&mut self, filter: Filter) {
        let (stage, capacity, (blocks, timeout)) = (self.stage, self.any_capacity(), self.any_style());
        let mut call = self.begin_receive(filter, capacity);
        let claim =
            with_options!(stage, filter, timeout, |it| if blocks { it.claim().map(Some) } else { it.try_claim() });
        call.times = stage.end(call.times);
        match unless_timed_out(claim) {
            Some(claimed) if self.random.u8(..4) > 0 => {
                let result = claimed.recv(&mut call.block.part(0..capacity));
                self.note(call, result);
            }
            claimed => {
                self.note_look(filter, call.times, claimed.map(|it| it.envelope()), Outcome::Discarded);
                self.idle.push(call.block);
            }
        }
    }

    fn probe(&mut self, filter: Filter) {
        let (stage, (blocks, timeout), times) = (self.stage, self.any_style(), self.stage.begin());
        let probe =
            with_options!(stage, filter, timeout, |it| if blocks { it.probe().map(Some) } else { it.try_probe() });
        self.note_look(filter, stage.end(times), unless_timed_out(probe), Outcome::Probed);
    }

    fn keep(&mut self, mut call: Call, timeout: Option<Duration>, request: Request<RawBuffer>) {
        call.times.posted = self.stage.tick();
        call.times.steady = if timeout.is_some() { call.times.began } else { u64::MAX };
        self.running.push((call, request));
    }

    fn end_one(&mut self) {
        let (mut call, request) = self.running.swap_remove(self.random.usize(..self.running.len()));
        if call.times.steady == u64::MAX || self.random.bool() {
            call.times.steady = call.times.steady.min(self.stage.tick());
            request.cancel();
        }
        self.end(call, request.wait().0);
    }

    fn end(&mut self, mut call: Call, result: Result<Transfer>) {
        call.times = self.stage.end(call.times);
        self.note(call, result);
    }

    fn note(&mut self, Call { block, role, times }: Call, result: Result<Transfer>) {
        let (transfer, outcome) = match &result {
            Ok(transfer) => (Some(*transfer), Outcome::Received),
            Err(error) if error.kind() == ErrorKind::Truncated => (error.transfer(), Outcome::Truncated),
            Err(error) if error.kind() == ErrorKind::Cancelled => (None, Outcome::Cancelled),
            Err(error) if error.kind() == ErrorKind::Timeout => (None, Outcome::Missed),
            Err(error) => panic!("{error:?}"),
        };
        match role {
            Role::Send(message) => {
                let outcome = if result.is_ok() { Outcome::Sent } else { Outcome::Withdrawn };
                self.history.sends.push(Send { message, times, outcome });
            }
            Role::Receive { filter, capacity } => {
                let found = transfer.map(|it| self.stage.received(it));
                let (id, len) = found.map_or((0, 0), |it| (it.id, it.len));
                assert_eq!(outcome == Outcome::Truncated, len > capacity);
                block.check(id, 0..len.min(capacity));
                block.check_untouched(len.min(capacity)..CAPACITY);
                self.history.looks.push(Look { filter, found, times, outcome });
            }
        }
        self.idle.push(block);
    }

    fn note_look(&mut self, filter: Filter, times: Times, envelope: Option<Envelope>, if_found: Outcome) {
        let (found, outcome) =
            (envelope.map(|it| self.stage.announced(it)), envelope.map_or(Outcome::Missed, |_| if_found));
        self.history.looks.push(Look { filter, found, times, outcome });
    }
}

fn unless_timed_out<T: std::fmt::Debug>(result: Result<Option<T>>) -> Option<T> {
    result.unwrap_or_else(|error| {
        assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        None
    })
}
