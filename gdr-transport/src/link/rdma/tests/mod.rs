//! The link by itself, on real devices, which Soft-RoCE provides: run this binary under `scripts/with-softroce`.
//!
//! With no device they are skipped, unless `TEST_REQUIRE_RDMA=1` makes that a failure.

mod connecting;
mod ending;
mod failover;
mod pairing;
mod transfers;

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Nics, Rdma, RdmaLinks, Registration};
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Direct, NetworkTransport, Payload, Received, Transport};
use crate::os::{Mapping, Socket, Span};
use crate::protocol::{Frame, MessageId, Outbox};
use crate::verbs::tests::skip;
use crate::verbs::{Access, MemoryRegion};

const PATIENCE: Duration = Duration::from_secs(60);

/// One context's side of things.
struct Host {
    nics: Arc<Nics>,
    links: RdmaLinks,
}

impl Host {
    fn new(overrides: &[(&str, &str)]) -> Self {
        let overrides = [&[("staging_size", "1 MiB")], overrides].concat();
        let overrides: Vec<_> = overrides.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let settings = Arc::new(Settings::load(&overrides).unwrap());
        let nics = Arc::new(Nics::new(Arc::clone(&settings)));
        Self { links: RdmaLinks::new(settings, Arc::clone(&nics)), nics }
    }

    /// `None` if the test is to be skipped.
    fn with_nics(count: usize, overrides: &[(&str, &str)]) -> Option<Self> {
        let host = Self::new(overrides);
        if host.nics.get().map_or(0, <[_]>::len) < count {
            skip(&format!("it needs {count} active RDMA ports"));
            return None;
        }
        Some(host)
    }

    fn buffer(&self, contents: &[u8], nics: &[usize]) -> Buffer {
        let memory = Mapping::private(contents.len()).unwrap();
        let (span, access) = (memory.span(), Access::LOCAL_WRITE | Access::REMOTE_READ);
        // SAFETY: the mapping is fresh, and peers can only read it.
        let regions = unsafe {
            span.copy_from(Span::of(contents));
            let register = |nic: usize| MemoryRegion::register(&self.nics.get().unwrap()[nic].domain, span, access);
            nics.iter().map(|&nic| (nic, register(nic).unwrap())).collect()
        };
        Buffer { registration: Arc::new(Registration(regions)), memory }
    }
}

/// The NIC's own hold on the pages makes it sound to drop this while a link has it.
struct Buffer {
    registration: Arc<Registration>,
    memory: Mapping,
}

impl Buffer {
    fn direct(&self) -> Direct {
        Direct::new(self.memory.span(), Some(Arc::clone(&self.registration)))
    }

    fn is_held(&self) -> bool {
        Arc::strong_count(&self.registration) > 1
    }

    fn send(&self, link: &mut Rdma, message: MessageId) {
        // SAFETY: see the type.
        unsafe { link.send_direct(message, self.direct()) }
    }

    fn expect(&self, link: &mut Rdma, message: MessageId) {
        // SAFETY: see the type.
        unsafe { link.expect(message, self.direct()) }
    }
}

/// Also checks that the socket is left in step.
fn establish(hosts: [&Host; 2]) -> [Result<Rdma>; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let streams = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    let sockets = streams.map(|stream| Socket::new(stream, Instant::now() + PATIENCE));
    let side = |side: usize| {
        sockets[side].tune(PATIENCE).unwrap();
        let link = hosts[side].links.establish(&sockets[side], side == 0).unwrap();
        sockets[side].write(b"next").unwrap();
        assert_eq!(&sockets[side].read::<[u8; 4]>().unwrap(), b"next");
        link
    };
    std::thread::scope(|scope| [0, 1].map(|it| scope.spawn(move || side(it))).map(|thread| thread.join().unwrap()))
}

/// A host, and both ends of a link from its first NIC to itself.
fn linked(nics: usize) -> Option<(Host, Rdma, Rdma)> {
    let host = Host::with_nics(nics, &[])?;
    let [a, b] = establish([&host; 2]).map(Result::unwrap);
    Some((host, a, b))
}

#[track_caller]
fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum How {
    Inline,
    Slot,
    Placed,
    Unplaced,
    Unread,
}

fn try_take(link: &mut Rdma) -> Result<Option<(Frame, How, Vec<u8>)>> {
    let Some((frame, received)) = link.receive()? else { return Ok(None) };
    // SAFETY: every kind is readable now.
    let bytes = unsafe { received.span().bytes() }.to_vec();
    let how = match received {
        Received::Inline(_) => How::Inline,
        Received::Placed(_) => How::Placed,
        Received::Unplaced => How::Unplaced,
        Received::Unread => How::Unread,
        Received::Slot(slot) => {
            link.release(slot);
            How::Slot
        }
    };
    Ok(Some((frame, how, bytes)))
}

/// The next frame or error at `link`, while `peer` is kept going.
#[track_caller]
fn next(link: &mut Rdma, peer: &mut Rdma) -> Result<(Frame, How, Vec<u8>)> {
    until(|| {
        peer.flush();
        try_take(link).transpose()
    })
}

/// The bytes of a message of `len`, all of whose chunks must come `how`.
#[track_caller]
fn chunks(link: &mut Rdma, peer: &mut Rdma, id: MessageId, how: How, len: usize) -> Vec<u8> {
    let mut all = Vec::new();
    while all.len() < len {
        let (frame, came, bytes) = next(link, peer).unwrap();
        assert_eq!((frame, came), (Frame::Chunk { id }, how));
        all.extend(bytes);
    }
    all
}

/// Drives both ends until neither has work left. No frame may come.
#[track_caller]
fn settle(a: &mut Rdma, b: &mut Rdma) {
    let is_settled =
        |link: &mut Rdma| try_take(link).unwrap().map(|got| panic!("{:?}", got.0)).is_none() && link.flush();
    until(|| (is_settled(a) & is_settled(b)).then_some(()));
}

fn send_slot(link: &mut Rdma, frame: Frame, bytes: &[u8]) {
    let slot = link.reserve(bytes.len()).unwrap();
    // SAFETY: the slot is reserved.
    unsafe { slot.span().copy_from(Span::of(bytes)) };
    link.send(&frame, Payload::Slot(slot));
}

fn eager(tag: usize) -> Frame {
    Frame::Eager { tag: tag as u64, word: 0, on_device: false, staged: None }
}

fn message_ids() -> impl FnMut() -> MessageId {
    let mut outbox = Outbox::new();
    move || outbox.open(()).unwrap()
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index + index / 251 + seed) as u8).collect()
}
