//! The engine's side of regions: exposing one, and starting gets and puts.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::calls::Engine;
use super::regions::{Exposed, asking};
use super::requests::RequestId;
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::memory::{BufferRef, prepare_region};
use crate::os;
use crate::protocol::{Access, PeerId, RegionSecret, Role};

/// Lets peers access `buffer` until the request is cancelled. It first waits for the work on the buffer's streams.
///
/// # Safety
/// The buffer must stay valid until the request has finished.
pub(crate) unsafe fn expose(
    engine: &Arc<Engine>,
    buffer: BufferRef,
    secret: RegionSecret,
    is_writable: bool,
) -> Result<RequestId> {
    engine.check_open()?;
    let is_on_host = prepare_region(buffer)?;
    let weak = Arc::downgrade(engine);
    let start_thread = move || {
        let weak = Weak::clone(&weak);
        let thread = os::spawn("gdrt-regions", move || weak.upgrade().iter().for_each(|it| start_deferred_jobs(it)));
        thread.map(drop).map_err(Error::system("start a thread to serve a get or put"))
    };
    let Worker { env, receives, regions, .. } = &mut *engine.lock()?;
    receives.check_room_for_request(env)?;
    Ok(regions.expose(env, Exposed { secret, span: buffer.span, is_on_host, is_writable }, Box::new(start_thread)))
}

fn start_deferred_jobs(engine: &Engine) {
    while let Some(job) = engine.lock().ok().and_then(|mut worker| worker.regions.next_deferred()) {
        let (buffer, role) = job.buffer();
        // SAFETY: a region's memory is valid until its jobs have ended, and the result is posted below.
        let (mut worker, buffer) = match unsafe { engine.lock_and_locate(buffer, role) } {
            Ok((worker, located)) => (worker, Ok(located)),
            Err(error) => (engine.worker.lock_when_free(), Err(error)),
        };
        let Worker { env, sends, receives, regions, .. } = &mut *worker;
        regions.start((env, sends, receives), job, buffer);
        worker.hand_over();
    }
}

/// Starts a get into `buffer`, or a put from it. `layout` is that in the region.
///
/// # Safety
/// As for a receive into `buffer`, or a send from it.
pub(crate) unsafe fn start_access(
    engine: &Engine,
    owner: PeerId,
    (access, layout): (Access, Option<&Layout>),
    buffer: BufferRef,
    timeout: Option<Duration>,
) -> Result<RequestId> {
    let role = if access.is_put { Role::Send } else { Role::Recv };
    // SAFETY: passed on to the caller.
    let (mut worker, mut buffer) = unsafe { engine.lock_and_locate(buffer, role) }?;
    let Worker { env, sends, receives, .. } = &mut *worker;
    if let Err(error) = receives.check_room_for_request(env) {
        return env.refuse(role, buffer, error);
    }
    if role == Role::Recv {
        receives.put_backs.hold_back(&mut buffer);
    }
    let id = asking::post((env, sends, receives), owner, (access, layout), buffer)?;
    env.requests.set_timeout(id, timeout);
    Ok(id)
}
