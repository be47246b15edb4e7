//! Keeps the engine clear of the CUDA driver while a stream waits for it.
//!
//! A `cudaFree`, or a kernel's first launch, waits for that stream and blocks every other thread's driver calls. One
//! made under the engine's lock would stop all progress, and with it the message that the stream waits for. So while a
//! [`Shield`] exists nothing under the lock calls the driver, and every device buffer is [relayed](super::relaying).

use std::sync::Arc;
use std::time::Instant;

use super::Engine;
use super::op::{Cargo, Op, OpId, Role, Stage};
use super::relaying::Sites;
use super::state::State;
use crate::error::{Error, ErrorKind, Result};
use crate::route::Plan;

/// Dropping it takes no lock.
#[derive(Debug, Clone, Default)]
pub(crate) struct Shield(Arc<()>);

impl Engine {
    /// First issues every CUDA call that unfinished operations still need. It waits for those whose bytes are moving.
    pub fn shield(&self) -> Result<Shield> {
        let deadline = Instant::now() + self.settings.connect_timeout;
        let shield = self.wait_until(Some(deadline), |state| state.raise_shield(&self.sites).transpose())?;
        shield.unwrap_or_else(|| {
            let text = "cannot make a stream wait: a transfer of device memory is still under way after \
                        GDRT_CONNECT_TIMEOUT, and its CUDA calls could be blocked by that wait; let it finish first";
            Err(Error::new(ErrorKind::Timeout, text))
        })
    }

    /// For a stream that waits for another engine, whose message may yet depend on what this one has begun.
    pub fn shield_if_busy(&self) -> Result<Option<Shield>> {
        let is_busy = self.lock()?.ops.unfinished() > 0;
        is_busy.then(|| self.shield()).transpose()
    }
}

impl State {
    pub fn is_shielded(&self) -> bool {
        Arc::strong_count(&self.shield.0) > 1
    }

    /// `None` while some operation is past the point where a relay can take over.
    fn raise_shield(&mut self, sites: &Sites) -> Result<Option<Shield>> {
        if !self.is_shielded() {
            let needy = || self.ops.iter().filter(|(_, op)| op.buffer.needs_driver() && !op.is_done());
            if !needy().all(|(_, op)| has_not_begun(op)) {
                return Ok(None);
            }
            for id in needy().map(|(id, _)| id).collect::<Vec<OpId>>() {
                self.switch_to_relay(id, sites)?;
            }
        }
        Ok(Some(self.shield.clone()))
    }

    fn switch_to_relay(&mut self, id: OpId, sites: &Sites) -> Result<()> {
        let op = &mut self.ops[id];
        let (ordinal, context) = match op.buffer.gpu {
            Some(gpu) => self.devices[usize::from(gpu)].gpu.place(),
            None => op.buffer.gates[0].place()?,
        };
        let on_device = op.buffer.gpu.is_some();
        // SAFETY: the operation keeps its buffer until it has finished.
        unsafe { Sites::relay(sites.get(ordinal, Some(context))?, &mut op.buffer, on_device, op.role) }
    }
}

fn has_not_begun(op: &Op) -> bool {
    let awaits_chunks = op.role == Role::Recv && op.route.plan == Plan::Chunks && op.direct.is_none();
    let is_waiting = match op.stage {
        Stage::Queued(Cargo::Envelope)
        | Stage::Announced { .. }
        | Stage::Posted(_)
        | Stage::Gated
        | Stage::Landing(_) => true,
        Stage::Moving => awaits_chunks,
        _ => false,
    };
    is_waiting && op.moved == 0 && op.outcome.is_none()
}
