//! One queue pair between one of our NICs and one of the peer's, and the reads that wait for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Nic;
use crate::error::{Error, ErrorKind, Result};
use crate::verbs::{
    self, Completion, CompletionChannel, CompletionFailure, CompletionQueue, PathConfig, QueuePair, QueuePairAddress,
    QueuePairConfig, RemoteSegment, Segment, SendOptions, Unconnected,
};

/// How long a new rail has to carry its first message.
pub(super) const PROOF_TIME: Duration = Duration::from_secs(3);
const MAX_READS: u32 = 16;
const MAX_INLINE: u32 = 220;
const BATCH: usize = 16;

// A request's id is one of these in its low bits, below a number.
const SEND: u64 = 0;
const RECEIVE: u64 = 1;
const READ: u64 = 2;
const KIND_BITS: u32 = 2;

/// Retries that run out within `peer_timeout`.
pub(super) fn path_config(peer_timeout: Duration) -> PathConfig {
    const RETRIES: u8 = 6;
    let units = peer_timeout.as_nanos() / 4096 / u128::from(RETRIES + 1);
    // A lost packet can cost one time-out, so that stays within seconds.
    let ack_timeout = units.max(2).ilog2().min(20) as u8;
    // Credits see to it that a receive is posted, so there is no reason to wait for one for ever.
    PathConfig { ack_timeout, retries: RETRIES, not_ready_retries: RETRIES, ..Default::default() }
}

/// A rail whose address the peer has yet to answer.
pub(super) struct Opening {
    queue_pair: QueuePair<Unconnected>,
    completions: Arc<CompletionQueue>,
}

impl Opening {
    /// Has room for `messages` sends and as many receives. Without `events` it can only be polled.
    pub fn new(nic: &Nic, messages: u32, events: Option<&Arc<CompletionChannel>>) -> Result<Self, verbs::Error> {
        let send_depth = messages + MAX_READS;
        let completions = match events {
            Some(events) => CompletionQueue::new(events, send_depth + messages),
            None => CompletionQueue::polled(nic.domain.device(), send_depth + messages),
        }?;
        let config = QueuePairConfig {
            port: &nic.port,
            gid: nic.gid,
            send_completions: &completions,
            receive_completions: &completions,
            send_depth,
            receive_depth: messages,
            max_inline: MAX_INLINE,
        };
        Ok(Self { queue_pair: QueuePair::new(&nic.domain, config)?, completions })
    }

    pub fn address(&self) -> QueuePairAddress {
        self.queue_pair.address()
    }

    pub fn connect(self, peer: &QueuePairAddress, path: &PathConfig) -> Result<Rail, verbs::Error> {
        Ok(Rail {
            queue_pair: Some(self.queue_pair.connect(peer, path)?),
            completions: self.completions,
            batch: Box::new([Completion::default(); BATCH]),
            waiting: VecDeque::new(),
            reads_posted: 0,
            bytes: Progress::default(),
        })
    }
}

pub(super) enum Event {
    /// The send with this number, and all before it, have reached the peer's NIC.
    Sent(u64),
    Arrived {
        cell: usize,
        len: usize,
    },
}

/// Totals of bytes to read.
#[derive(Default)]
struct Progress {
    asked: u64,
    posted: u64,
    read: u64,
}

pub(super) struct Rail {
    /// `None` once fenced.
    queue_pair: Option<QueuePair>,
    completions: Arc<CompletionQueue>,
    batch: Box<[Completion; BATCH]>,
    waiting: VecDeque<(Segment, RemoteSegment)>,
    reads_posted: u32,
    bytes: Progress,
}

impl Rail {
    /// Sends inline if it fits.
    ///
    /// # Safety
    /// `from` is registered host memory, and stays unchanged until [`Event::Sent`] or the fence.
    pub unsafe fn send(&self, number: u64, from: Segment, signalled: bool) -> Result<()> {
        let Some(queue_pair) = &self.queue_pair else { return Ok(()) };
        let options = SendOptions { signalled, inline: from.len <= queue_pair.max_inline() };
        // SAFETY: the caller's promise.
        unsafe { queue_pair.post_send(number << KIND_BITS | SEND, from, options) }.map_err(broken)
    }

    /// # Safety
    /// `into` stays registered and unused until [`Event::Arrived`] or the fence.
    pub unsafe fn receive(&self, cell: usize, into: Segment) -> Result<()> {
        let Some(queue_pair) = &self.queue_pair else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { queue_pair.post_receive((cell as u64) << KIND_BITS | RECEIVE, into) }.map_err(broken)
    }

    /// Queues a read for [`post_reads`](Self::post_reads), and gives a ticket for [`has_read`](Self::has_read).
    ///
    /// # Safety
    /// `into` stays registered and unused until it has been read, or the fence.
    pub unsafe fn read(&mut self, into: Segment, from: RemoteSegment) -> u64 {
        self.waiting.push_back((into, from));
        self.bytes.asked += u64::from(into.len);
        self.bytes.asked
    }

    pub fn has_read(&self, ticket: u64) -> bool {
        self.bytes.read >= ticket
    }

    pub fn is_reading(&self) -> bool {
        !self.has_read(self.bytes.asked)
    }

    pub fn post_reads(&mut self) -> Result<()> {
        let Some(queue_pair) = &self.queue_pair else { return Ok(()) };
        while self.reads_posted < MAX_READS
            && let Some((into, from)) = self.waiting.front_mut()
        {
            let len = into.len.min(queue_pair.max_message_len());
            self.bytes.posted += u64::from(len);
            let id = self.bytes.posted << KIND_BITS | READ;
            // SAFETY: promised to `read`.
            unsafe { queue_pair.post_read(id, Segment { len, ..*into }, *from, true) }.map_err(broken)?;
            self.reads_posted += 1;
            into.address += u64::from(len);
            from.address += u64::from(len);
            into.len -= len;
            if into.len == 0 {
                self.waiting.pop_front();
            }
        }
        Ok(())
    }

    /// Takes every completion, and tells whether there was any. Successes go to `events` even if another failed.
    pub fn poll(&mut self, events: &mut Vec<Event>) -> Result<bool> {
        let Some(queue_pair) = &self.queue_pair else { return Ok(false) };
        let (mut found, mut first_failure) = (false, None);
        loop {
            let batch = self.completions.poll(&mut *self.batch).map_err(broken)?;
            for completion in batch {
                if let Err(failure) = completion.result() {
                    first_failure.get_or_insert(failure);
                    continue;
                }
                let number = completion.id() >> KIND_BITS;
                match completion.id() % (1 << KIND_BITS) {
                    SEND => events.push(Event::Sent(number)),
                    RECEIVE => {
                        events.push(Event::Arrived { cell: number as usize, len: completion.byte_len() as usize })
                    }
                    _ => (self.bytes.read, self.reads_posted) = (number, self.reads_posted - 1),
                }
            }
            found |= !batch.is_empty();
            if batch.len() < BATCH {
                return first_failure.map_or(Ok(found), |failure| Err(explain(failure, queue_pair)));
            }
        }
    }

    pub fn arm(&self) -> Result<()> {
        self.completions.arm().map_err(broken)
    }

    /// Destroys the queue pair. From then on neither NIC touches any memory through it.
    pub fn fence(&mut self) {
        self.queue_pair = None;
    }

    /// The error for a first message that did not get through within its time.
    pub fn silence(&self) -> Error {
        let ends = self.queue_pair.as_ref().map(ends).unwrap_or_default();
        let remedy = "check that each can ping the other, or choose with GDRT_RDMA_DEVICES and GDRT_GID_INDEX";
        Error::new(ErrorKind::NoPath, format_args!("no RDMA message got through {ends}; {remedy}"))
    }
}

fn ends(queue_pair: &QueuePair) -> String {
    format!("between {} and {}", queue_pair.address(), queue_pair.peer())
}

pub(super) fn broken(error: verbs::Error) -> Error {
    Error::new(ErrorKind::System, error)
}

/// A refused key counts as a loss: the kernel may take a dying process's registrations before its queue pairs.
#[cold]
fn explain(failure: CompletionFailure, queue_pair: &QueuePair) -> Error {
    let kind = if failure.is_misuse() { ErrorKind::Protocol } else { ErrorKind::PeerLost };
    let cause = failure.likely_cause().map(|cause| format!("; {cause}")).unwrap_or_default();
    Error::new(kind, format_args!("RDMA failed {}: {failure}{cause}", ends(queue_pair)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_retries_run_out_within_the_peer_timeout() {
        for timeout in [1, 2, 7, 30].map(Duration::from_secs) {
            let path = path_config(timeout);
            let patience = Duration::from_nanos(4096 << path.ack_timeout) * (u32::from(path.retries) + 1);
            assert!((timeout / 2..=timeout).contains(&patience), "{patience:?} for {timeout:?}");
        }
    }
}
