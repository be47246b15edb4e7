//! Chunks that a network link reads or writes in the caller's buffer itself: GPUDirect RDMA, and host memory in place.
//!
//! Each side decides this for its own buffer, and the frames are those of the [pipeline](super::pipeline). So a side
//! whose buffer the link cannot reach, from the start or from midway, goes on as a pipeline.
//!
//! A device buffer with a layout goes as lists of its runs, each of which the receiver's card reads into its place.

use std::sync::Arc;

use super::mover::{Cx, Mover, Progress};
use super::pipeline::{Pipeline, ask_for_chunks};
use super::resources::Held;
use super::routing::choose;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Direct, Direction, Received};
use crate::protocol::{Exposed, Frame, Role, Violation, Window};
use crate::route::{Path, Plan, Reason};

#[derive(Default)]
pub(crate) struct ZeroCopy {
    /// The buffer, for as long as the link can reach it.
    direct: Option<Direct>,
    is_exposed_by_key: bool,
}

impl Mover for ZeroCopy {
    fn start_recv(&mut self, cx: &mut Cx) -> Progress {
        if let Err(reason) = self.register(cx) {
            return Progress::Retry(reason);
        }
        let id = cx.message();
        if let Some((target, network)) = self.direct.clone().zip(cx.connection.transport.network()) {
            cx.transfer.in_flight.expose();
            // SAFETY: an exposed buffer is kept until its last byte, an abort, or until the peer has quiesced.
            unsafe { network.expect(id, target) };
        }
        ask_for_chunks(cx)
    }

    fn on_accept(&mut self, cx: &mut Cx, _: &[Window]) -> Result<Progress, Violation> {
        if cx.connection.capabilities.is_local { Err(Violation::BAD_ACCEPTANCE) } else { Ok(Progress::Wait) }
    }

    fn start_send(&mut self, cx: &mut Cx) -> Progress {
        self.register(cx).map_or_else(Progress::Retry, |()| Pipeline.start_send(cx))
    }

    /// Hands the link the next piece of the send buffer.
    fn step(&mut self, cx: &mut Cx) -> Progress {
        let id = cx.message();
        let (Some(direct), Some(network)) = (&self.direct, cx.connection.transport.network()) else {
            return Pipeline.step(cx);
        };
        let mut len = network.direct_room();
        if direct.scattered.is_some() {
            let rest = Direct { span: cx.transfer.cursor.peek(len), ..direct.clone() }.view();
            len = rest.runs().take(Direct::MAX_RUNS).map(|run| run.len).sum();
        }
        let span = cx.transfer.cursor.take(len);
        if span.len == 0 {
            return Progress::NoRoom;
        }
        cx.transfer.in_flight.begin_copy();
        // SAFETY: the piece counts as a copy until the link has returned it or the peer has quiesced.
        unsafe { network.send_direct(id, Direct { span, ..direct.clone() }) };
        cx.connection.pieces.push_back(cx.transfer.id);
        if cx.transfer.cursor.is_done() { Progress::Wait } else { Progress::More }
    }

    fn on_frame(&mut self, cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
        if self.direct.is_none() || !matches!(frame, Frame::Chunk { .. }) {
            return Pipeline.on_frame(cx, frame, payload);
        }
        let outcome = match payload {
            Received::Placed(place) if place != cx.transfer.cursor.take(place.len) => {
                return Err(Violation("a chunk came out of order"));
            }
            Received::Placed(_) if !cx.transfer.cursor.is_done() => return Ok(Progress::Wait),
            Received::Placed(_) => flush(cx).map(|()| Progress::Done),
            Received::Unplaced => flush(cx).and_then(|()| self.fall_back(cx)).map(|()| Progress::Wait),
            _ => return Err(Violation("a chunk came in the wrong form")),
        };
        // The link has let go of the buffer.
        cx.transfer.in_flight.end_exposure();
        Ok(outcome.unwrap_or_else(Progress::Failed))
    }

    fn on_copy(&mut self, cx: &mut Cx, held: Held) -> Progress {
        Pipeline.on_copy(cx, held)
    }

    /// Goes back to `address`, unless an earlier piece has had it do so.
    fn on_unreachable(&mut self, cx: &mut Cx, address: usize) -> Progress {
        let cursor = &mut cx.transfer.cursor;
        match address.checked_sub(cursor.span().address) {
            Some(offset) if self.direct.is_some() && offset < cursor.moved() => cursor.rewind(offset),
            _ => return Progress::Wait,
        }
        self.fall_back(cx).map_or_else(Progress::Failed, |()| Pipeline.start_send(cx))
    }

    fn stop(&mut self, cx: &mut Cx) {
        if let Some(network) = cx.connection.transport.network().filter(|_| self.is_exposed_by_key) {
            network.end_exposure_by_key();
        }
    }
}

impl ZeroCopy {
    /// At the sender: registers the buffer before its announcement, so that the receiver need not ask for it.
    pub(super) fn expose_by_key(&mut self, cx: &mut Cx) -> Exposed {
        if let Err(reason) = self.register(cx) {
            cx.transfer.failures.note(Plan::ZeroCopy, reason);
        }
        let Some((source, network)) = self.direct.as_ref().zip(cx.connection.transport.network()) else {
            return Exposed::No;
        };
        let Some(keys) = network.expose_by_key(source) else { return Exposed::No };
        self.is_exposed_by_key = true;
        cx.transfer.in_flight.expose();
        Exposed::ByKey { address: source.span.address, keys }
    }

    /// Lets the link at the buffer. A host buffer that has a layout, or cannot be registered, is staged, on the same path.
    fn register(&mut self, cx: &mut Cx) -> Result<(), Reason> {
        let (span, buffer) = (cx.transfer.cursor.span(), &cx.transfer.buffer);
        self.direct = match buffer.gpu() {
            Some(gpu) => {
                let extent = cx.resources.register_device(gpu, cx.transfer.extent());
                let extent = extent.map_err(|cause| cx.connection.note(cause))?;
                Some(Direct { span, scattered: buffer.layout.is_some().then(|| Arc::new(buffer.view())), ..extent })
            }
            None if buffer.layout.is_some() => None,
            None if let Some(memory) = &cx.transfer.buffer.registered => {
                let lost = cx.connection.transport.network().map_or(0, |network| network.unreachable_nics());
                if memory.registration().nics() & !lost == 0 {
                    return Err(Reason::NicLost);
                }
                Some(Direct::new(span, Some(Arc::clone(memory.registration()))))
            }
            None if cx.connection.capabilities.needs_registration => {
                let (receives, peer_is_on_device) = (cx.transfer.role == Role::Recv, cx.transfer.remote.on_device);
                let direction = if receives { Direction::Incoming } else { Direction::Outgoing };
                let nic = cx
                    .connection
                    .transport
                    .network()
                    .map_or(0, |it| it.nic_for_host_buffer(direction, peer_is_on_device));
                let registration = cx.resources.gdr.register_host(span, receives, nic);
                registration.map(|it| Direct::new(span, Some(it)))
            }
            None => Some(Direct::new(span, None)),
        };
        if self.direct.is_none() && cx.transfer.route.path == Path::Host {
            cx.transfer.route.plan = Plan::Pipeline;
        }
        Ok(())
    }

    /// Reroutes a transfer whose buffer no rail reaches.
    #[cold]
    fn fall_back(&mut self, cx: &mut Cx) -> Result<()> {
        let nics = self.direct.take().and_then(|direct| direct.registration).map_or(0, |it| it.nics());
        if !cx.transfer.buffer.is_in_host_memory() {
            let lost = cx.connection.transport.network().map_or(0, |network| network.unreachable_nics());
            cx.transfer.failures.note(Plan::ZeroCopy, if nics & lost != 0 { Reason::NicLost } else { Reason::NoRail });
            cx.transfer.route = choose(cx)?;
        } else if cx.transfer.route.path == Path::Host {
            cx.transfer.route.plan = Plan::Pipeline;
        }
        Ok(())
    }
}

/// Makes what the card has written visible to the GPU's kernels.
fn flush(cx: &mut Cx) -> Result<()> {
    let Some(gpu) = cx.transfer.buffer.gpu() else { return Ok(()) };
    let flushed = cx.resources.gdr.flush(&cx.resources.gpus[gpu].gpu);
    flushed.map_err(|error| Error::new(ErrorKind::Cuda, format_args!("cannot make the message visible: {error}")))
}
