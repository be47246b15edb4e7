//! Steps of a kernel and then a message, on which the other side's next kernel depends.
//!
//! The sides take turns to add one to each byte that they last received and to send the result, so the bytes at the end
//! of a lap show whether every step had the one before it.

use anyhow::{Result, bail};
use cudarc::driver::CudaGraph;
use gdr_transport::{Channel, RawBuffer, Transfer};

use super::control::{Control, Tag};
use super::plan::Rank;
use super::side::Side;
use super::slots::Slots;
use crate::gpu::Relay;
use crate::storage::Storage;

pub const STEPS_PER_LAP: u8 = 100;

/// How the messages of a lap are ordered with its kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    /// Blocking calls, so the host waits at each step.
    Host,
    /// Channels, started on the stream.
    Stream,
    /// The same, captured once and replayed.
    Graph,
    /// Enqueued calls.
    Enqueued,
}

/// The steps of one side, ready to run.
pub struct Steps<'a> {
    control: Control<'a>,
    relay: &'a Relay,
    order: Order,
    len: usize,
    outgoing: (u64, RawBuffer),
    incoming: (u64, RawBuffer),
    graph: Option<CudaGraph>,
    /// For sending and for receiving.
    channels: Option<[Channel<RawBuffer>; 2]>,
}

impl<'a> Steps<'a> {
    /// # Safety
    /// The slots must outlive the result, and nothing else may use them during a lap.
    pub unsafe fn new(control: Control<'a>, relay: &'a Relay, order: Order, slots: [&Slots<'_>; 2]) -> Result<Self> {
        let len = slots[0].message_len();
        // SAFETY: the caller's promise.
        let (outgoing, incoming) = unsafe { (first_slot(slots[0])?, first_slot(slots[1])?) };
        let mut steps = Self { control, relay, order, len, outgoing, incoming, graph: None, channels: None };
        if matches!(order, Order::Stream | Order::Graph) {
            let options = control.on(Tag::Step);
            let channels = [options.send_channel(outgoing.1), options.recv_channel(incoming.1)];
            channels.iter().try_for_each(|channel| channel.matched().map(drop))?;
            steps.channels = Some(channels);
        }
        if order == Order::Graph {
            steps.graph = Some(relay.capture(|| steps.enqueue())?);
        }
        Ok(steps)
    }

    /// Runs a lap to its end.
    pub fn lap(&self) -> Result<()> {
        let enqueued = self.graph.as_ref().map_or_else(|| self.enqueue(), |graph| Ok(graph.launch()?));
        // Even after a failure, since the work that is queued uses the slots.
        let ended = self.relay.stream().synchronize();
        enqueued.and(ended.map_err(Into::into))?;
        Ok(self.channels.iter().flatten().try_for_each(|channel| channel.check().map(drop))?)
    }

    fn enqueue(&self) -> Result<()> {
        let (options, stream) = (self.control.on(Tag::Step), self.relay.stream());
        let (outgoing, mut incoming) = (self.outgoing.1, self.incoming.1);
        let mut requests = Vec::new();
        for step in 0..STEPS_PER_LAP {
            let sending = step % 2 == self.control.rank as u8;
            if sending {
                // SAFETY: the promise of `new`. A lap's transfers are in the stream's order, or block.
                unsafe { self.relay.launch(self.outgoing.0, self.incoming.0, self.len) }?;
            }
            match (&self.channels, self.order, sending) {
                (Some([channel, _]), _, true) | (Some([_, channel]), _, false) => channel.start(stream)?,
                (None, Order::Enqueued, true) => requests.push(options.enqueue_send(stream, outgoing)),
                (None, Order::Enqueued, false) => requests.push(options.enqueue_recv(stream, incoming)),
                (None, _, true) => _ = options.stream(stream).send(&outgoing)?,
                (None, _, false) => _ = options.recv(&mut incoming)?,
            }
            // Left to its wait, it would be behind a receive that the other side can never answer.
            if let Some(error) = requests.last().and_then(|request| request.start_error()) {
                return Err(error.clone().into());
            }
        }
        Ok(requests.into_iter().try_for_each(|request| request.wait().0.map(drop))?)
    }
}

/// The address of the first slot, and a buffer over it.
///
/// # Safety
/// The slots must outlive every transfer on the buffer, and nothing else may use them during one.
unsafe fn first_slot(slots: &Slots<'_>) -> Result<(u64, RawBuffer)> {
    let Storage::Cuda(block) = &slots.storage else { bail!("the step figures need device memory") };
    // SAFETY: the caller's promise.
    Ok((block.address_of(0, slots.message_len()), unsafe { block.part(0, slots.message_len()) }))
}

/// Enqueues a round trip of the first slots, waits for it, and reports on its first message.
pub fn enqueued_round_trip(
    control: Control<'_>,
    side: &Side,
    outgoing: &Slots<'_>,
    incoming: &mut Slots<'_>,
) -> Result<Transfer> {
    let (options, stream) = (control.on(Tag::RoundTrip), side.relay()?.stream());
    // SAFETY: both are borrowed until the requests have ended, which even their drop waits for.
    let (outgoing, incoming) = unsafe { (first_slot(outgoing)?.1, first_slot(incoming)?.1) };
    let start =
        |sends| if sends { options.enqueue_send(stream, outgoing) } else { options.enqueue_recv(stream, incoming) };
    let first = start(control.rank == Rank::Source);
    // Left to its wait, the other side would never get its message.
    if let Some(error) = first.start_error() {
        return Err(error.clone().into());
    }
    start(control.rank == Rank::Destination).wait().0?;
    Ok(first.wait().0?)
}

/// Runs `body` while this side's stream waits in an enqueued receive, which the other side answers afterwards.
pub fn beside_a_step<T>(control: Control<'_>, side: &Side, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (options, stream) = (control.on(Tag::Step), side.relay()?.stream());
    let waiting = options.enqueue_recv(stream, control.peer.context().alloc(side.memory(), 8)?);
    let outcome = body()?;
    options.send(&[0u8; 0])?;
    waiting.wait().0?;
    Ok(outcome)
}
