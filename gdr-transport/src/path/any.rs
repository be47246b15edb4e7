//! The way that a transfer is taking, and the change to another when that fails.

use std::mem;

use super::cma::Cma;
use super::device_bounce::DeviceBounce;
use super::eager::Eager;
use super::mover::{Cx, Mover, Progress};
use super::pipeline::Pipeline;
use super::pull::Pull;
use super::push::Push;
use super::resources::Held;
use super::ring::Ring;
use super::routing::choose;
use super::transfer::RemoteBuffer;
use super::zero_copy::ZeroCopy;
use crate::link::Received;
use crate::memory::Cursor;
use crate::protocol::{Acceptance, Exposed, Frame, Role, Violation, Window};
use crate::route::{Method, Path, Plan, Reason, Route};

/// Makes the enum of the movers, each of which has the name of its plan, and passes the trait's calls on to them.
macro_rules! movers {
    ($($name:ident),*) => {
        #[derive(Default)]
        #[repr(u64)]
        pub(crate) enum AnyMover {
            #[default]
            None,
            $($name($name),)*
        }

        impl From<Plan> for AnyMover {
            #[inline]
            fn from(plan: Plan) -> Self {
                match plan {
                    $(Plan::$name => Self::$name($name::default()),)*
                }
            }
        }

        macro_rules! dispatch {
            ($any:expr, $mover:ident => $call:expr, $without:expr) => {
                match $any {
                    AnyMover::None => $without,
                    $(AnyMover::$name($mover) => $call,)*
                }
            };
        }
    };
}

movers!(Eager, Pipeline, Pull, Push, Ring, ZeroCopy, Cma, DeviceBounce);

impl AnyMover {
    /// At the receiver: takes the best route, now that the buffer is ready. `exposed` came with the envelope.
    #[inline(always)]
    pub fn receive(&mut self, cx: &mut Cx, exposed: Exposed) -> Progress {
        cx.transfer.remote_exposure = exposed;
        self.receive_by_best_route(cx)
    }

    fn receive_by_best_route(&mut self, cx: &mut Cx) -> Progress {
        match choose(cx) {
            Ok(route) => self.take_route(cx, route),
            Err(error) => return Progress::Failed(error),
        }
        let transfer = &mut *cx.transfer;
        if transfer.buffer.is_on_device() && transfer.remote.on_device && transfer.backlog == 0 {
            transfer.backlog = transfer.cursor.len().min(u32::MAX as usize);
            cx.connection.backlog += transfer.backlog;
        }
        let progress = dispatch!(self, mover => mover.start_recv(cx), Progress::Wait);
        self.follow_up(cx, progress)
    }

    /// At the sender: has the keys of a buffer that goes by `gdr` travel with its envelope, which saves a round trip.
    ///
    /// Nothing short of the connection's end takes them back from a silent receiver. So the send must be one that
    /// nobody can cancel, and that waits for its receive.
    pub fn expose_by_key(&mut self, cx: &mut Cx) -> Exposed {
        let buffer = &cx.transfer.buffer;
        let may_use_gdr = cx.connection.capabilities.needs_registration && buffer.gpu().is_some() && buffer.is_ready();
        // An announcement has no room for a list of runs.
        if !may_use_gdr
            || buffer.layout.is_some()
            || cx.transfer.cursor.len() == 0
            || choose(cx).ok() != Some(Route::GDR)
        {
            return Exposed::No;
        }
        let mut mover = ZeroCopy::default();
        let exposed = mover.expose_by_key(cx);
        if exposed != Exposed::No {
            (*self, cx.transfer.route) = (Self::ZeroCopy(mover), Route::GDR);
        }
        exposed
    }

    /// At the sender: checks the receiver's choice of route, and takes it. `payload` is that of its frame.
    pub fn accept(&mut self, cx: &mut Cx, acceptance: Acceptance, payload: &[u8]) -> Result<Progress, Violation> {
        let Acceptance { len, route, gpu, bounced, address, .. } = acceptance;
        let transfer = &mut *cx.transfer;
        // Only the receiver's own copies can fail after we have begun, so only a plan with two may be given up midway.
        let leaves_plan = transfer.route.plan.method() == Method::DeviceRing && route.plan != transfer.route.plan;
        let is_in_time = transfer.cursor.moved() == 0 || leaves_plan;
        if !(is_in_time && cx.connection.paths.contains(route.path) && (1..=transfer.cursor.len()).contains(&len)) {
            return Err(Violation::BAD_ACCEPTANCE);
        }
        cx.connection.learn(transfer.buffer.gpu(), gpu, route.reason)?;
        transfer.cursor = transfer.buffer.cursor(len);
        transfer.remote = RemoteBuffer::new(gpu, false, bounced);
        transfer.remote_exposure = address.map_or(Exposed::No, |address| Exposed::ByAddress { address });
        if !transfer.in_flight.is_exposed() {
            transfer.leave(cx.connection);
        }
        self.replace(cx, route, route.plan);
        dispatch!(self, mover => mover.on_accept(cx, Window::parse_list(payload)?), Ok(Progress::Wait))
    }

    /// At the sender: starts on the accepted route, now that the buffer is ready.
    pub fn serve(&mut self, cx: &mut Cx) -> Progress {
        let (buffer, accepted) = (&cx.transfer.buffer, cx.transfer.route);
        if buffer.is_bounced() && !accepted.plan.uses_chunk_frames() && accepted.plan != Plan::DeviceBounce {
            return Progress::Retry(Reason::StreamOrdered);
        }
        if cx.connection.capabilities.is_local {
            let progress = dispatch!(self, mover => mover.start_send(cx), Progress::Wait);
            return self.follow_up(cx, progress);
        }
        // Across a network each side chooses for its own buffer. A host buffer reports the path of a peer's GPU.
        let chooses = buffer.is_on_device() || accepted.path == Path::Host;
        loop {
            match if chooses { choose(cx) } else { Ok(accepted) } {
                Ok(route) => self.take_route(cx, route),
                Err(error) => return Progress::Failed(error),
            }
            match dispatch!(self, mover => mover.start_send(cx), Progress::Wait) {
                Progress::Retry(reason) => cx.transfer.failures.note(cx.transfer.route.plan, reason),
                progress => return self.follow_up(cx, progress),
            }
        }
    }

    /// At the sender: takes the credit and the room for sending the whole message at once. False if either is short.
    #[inline]
    pub fn reserve_eager(&mut self, cx: &mut Cx) -> bool {
        let Some(eager) = Eager::reserve(cx) else { return false };
        *self = Self::Eager(eager);
        true
    }

    /// Makes a message whose room is [reserved](Self::reserve_eager) ready to leave, once its copy has ended.
    #[inline]
    pub fn load_eager(&mut self, cx: &mut Cx, route: Route) -> Progress {
        cx.transfer.route = route;
        dispatch!(self, mover => mover.start_send(cx), Progress::Wait)
    }

    /// Takes the transfer's turn. A loaded eager message leaves with it.
    pub fn step(&mut self, cx: &mut Cx) -> Progress {
        cx.transfer.has_turn = false;
        let progress = dispatch!(self, mover => mover.step(cx), Progress::Wait);
        self.schedule(cx, progress)
    }

    pub fn on_frame(&mut self, cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
        if matches!(payload, Received::Unread) {
            cx.transfer.in_flight.end_exposure();
            return Ok(self.receive(cx, Exposed::No));
        }
        let progress = dispatch!(self, mover => mover.on_frame(cx, frame, payload), cx.on_other_frame(frame, payload))?;
        Ok(self.follow_up(cx, progress))
    }

    #[inline]
    pub fn on_copy(&mut self, cx: &mut Cx, held: Held) -> Progress {
        dispatch!(self, mover => mover.on_copy(cx, held), {
            cx.staging().release(held);
            Progress::Wait
        })
    }

    pub fn on_unreachable(&mut self, cx: &mut Cx, address: usize) -> Progress {
        let progress = dispatch!(self, mover => mover.on_unreachable(cx, address), Progress::Wait);
        self.follow_up(cx, progress)
    }

    /// Whether bytes may have come, or the peer may be writing them, so that the message cannot start afresh.
    pub fn has_begun(&self, cursor: Cursor) -> bool {
        cursor.moved() > 0 || matches!(self, Self::Cma(_))
    }

    /// Whether the buffer has to stay where it is. One that only waits for the sender can still be bounced.
    pub fn needs_buffer_in_place(&self) -> bool {
        !matches!(self, Self::None | Self::Pipeline(_) | Self::DeviceBounce(_))
    }

    /// Leaves the current way. That unmaps the peer's buffer, so it comes before the peer hears of the message's end.
    #[inline(always)]
    pub fn stop(&mut self, cx: &mut Cx) {
        dispatch!(self, mover => mover.stop(cx), return);
        *self = Self::None;
    }

    /// Lets the shared-GPU policy learn from a message that has been delivered.
    #[inline(always)]
    pub fn note_delivery(cx: &mut Cx) {
        let Some(gpu) = cx.transfer.buffer.gpu() else { return };
        let (connection, resources) = (&mut *cx.connection, &mut *cx.resources);
        let (device, message) = ((gpu, &mut resources.gpus[gpu]), (cx.transfer.role, cx.transfer.route));
        if connection.ownership.learn(device, message, connection.backlog > 0, &resources.settings) {
            connection.report_ownership(resources, gpu);
        }
    }

    /// Starts afresh on `route`. Chunks go to and from a host buffer in whichever way suits it, whatever the path.
    #[inline(always)]
    fn take_route(&mut self, cx: &mut Cx, route: Route) {
        let mut plan = route.plan;
        if plan.uses_chunk_frames() && cx.transfer.buffer.is_in_host_memory() {
            let in_place = cx.connection.moves_in_place(cx.resources, &cx.transfer.buffer, cx.transfer.cursor.len());
            plan = if in_place { Plan::ZeroCopy } else { Plan::Pipeline };
        }
        cx.transfer.cursor.rewind(0);
        self.replace(cx, route, plan);
    }

    #[inline(always)]
    fn replace(&mut self, cx: &mut Cx, route: Route, plan: Plan) {
        self.stop(cx);
        if mem::take(&mut cx.transfer.has_turn) {
            cx.connection.turns.retain(|other| *other != cx.transfer.id);
        }
        cx.transfer.route = route;
        *self = plan.into();
    }

    /// Takes a first step at once if no other transfer is waiting for its turn.
    #[inline(always)]
    fn follow_up(&mut self, cx: &mut Cx, progress: Progress) -> Progress {
        match progress {
            Progress::More if cx.connection.turns.is_empty() => self.step(cx),
            other => self.schedule(cx, other),
        }
    }

    /// Queues the transfer's next turn, or has a receiver choose again.
    #[inline]
    fn schedule(&mut self, cx: &mut Cx, progress: Progress) -> Progress {
        match progress {
            Progress::More | Progress::NoRoom if mem::replace(&mut cx.transfer.has_turn, true) => {}
            Progress::More => cx.connection.turns.push_back(cx.transfer.id),
            Progress::NoRoom => cx.connection.turns.push_front(cx.transfer.id),
            Progress::Retry(reason) if cx.transfer.role == Role::Recv => {
                cx.transfer.failures.note(cx.transfer.route.plan, reason);
                cx.transfer.leave(cx.connection);
                return self.receive_by_best_route(cx);
            }
            _ => {}
        }
        progress
    }
}
