//! Contexts, and each thread's stack of them.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use crate::abi::{Handle, Out};
use crate::config::{CONFIG, Gpu};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::queue::Marker;

thread_local! {
    // With no destructor it stays usable from exit handlers and other thread-locals' destructors.
    static STACK: RefCell<ManuallyDrop<Vec<Handle>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

#[derive(Clone, Copy)]
pub struct Context {
    pub handle: Handle,
    pub gpu: Gpu,
    pub ordinal: i32,
    /// `None` while inactive. A primary context keeps its handle when it comes back, but not its id.
    id: Option<u64>,
    /// `Some` for a primary context.
    retains: Option<usize>,
    flags: u32,
}

impl Context {
    /// Whether its synchronous copies and fills have to end before they return.
    pub fn has_sync_memops(&self) -> bool {
        const SYNC_MEMOPS: u32 = 0x80;
        self.flags & SYNC_MEMOPS != 0
    }
}

fn top() -> Handle {
    STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

/// Makes `context` current on a stream's own thread, for a kernel that finds its operands as it runs.
pub fn adopt(context: Context) {
    STACK.with_borrow_mut(|stack| **stack = vec![context.handle]);
}

impl Driver {
    pub fn current(&self) -> Result<Context> {
        self.active(top())
    }

    fn active(&self, handle: Handle) -> Result<Context> {
        let context = self.contexts.get(&handle).ok_or(Error::INVALID_CONTEXT)?;
        context.id.map(|_| *context).ok_or(Error::CONTEXT_IS_DESTROYED)
    }

    fn primary(&mut self, ordinal: i32) -> Result<&mut Context> {
        let gpu = CONFIG.gpu(ordinal)?;
        let known = self.contexts.values().find(|context| context.ordinal == ordinal && context.retains.is_some());
        let handle = known.map_or_else(fresh_id, |context| context.handle);
        Ok(self.contexts.entry(handle).or_insert(Context {
            handle,
            gpu,
            ordinal,
            id: None,
            retains: Some(0),
            flags: 0,
        }))
    }
}

fn wait_for(handle: Handle) -> Result {
    let mut driver = driver::lock()?;
    driver.streams.values_mut().filter(|it| it.context == handle).for_each(|it| it.has_unchecked_kernel = false);
    let pending = driver.pending(|context| context == handle);
    drop(driver);
    pending.iter().for_each(Marker::wait);
    driver::lock()?.memory.finish_async_frees(handle, None);
    Ok(())
}

/// Destroys all that a context owns. Pool and VMM memory belong to no context, and stay.
fn deactivate(handle: Handle, still_wanted: impl Fn(&Context) -> bool) -> Result {
    wait_for(handle)?;
    let mut driver = driver::lock()?;
    if let Some(context) = driver.contexts.get_mut(&handle).filter(|context| !still_wanted(context)) {
        (context.id, context.flags) = (None, 0);
        driver.streams.retain(|_, stream| stream.context != handle);
        driver.peer_access.retain(|(from, to)| *from != handle && *to != handle);
        driver.first_launches.remove(&handle);
        driver.events.retain(|_, event| event.context != handle);
        driver.modules.retain(|_, module| module.context != handle);
        driver.memory.remove_context(handle);
    }
    Ok(())
}

pub fn retain_primary(out: Out<Handle>, ordinal: i32) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.primary(ordinal)?;
    out.set(context.handle)?;
    context.retains = context.retains.map(|retains| retains + 1);
    context.id.get_or_insert_with(fresh_id);
    Ok(())
}

pub fn release_primary(ordinal: i32) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.primary(ordinal)?;
    let left = context.retains.and_then(|retains| retains.checked_sub(1)).ok_or(Error::INVALID_CONTEXT)?;
    context.retains = Some(left);
    let handle = context.handle;
    drop(driver);
    if left > 0 { Ok(()) } else { deactivate(handle, |context| context.retains != Some(0)) }
}

pub fn reset_primary(ordinal: i32) -> Result {
    let handle = driver::lock()?.primary(ordinal)?.handle;
    deactivate(handle, |_| false)
}

pub fn primary_state(ordinal: i32, flags: Out<u32>, active: Out<i32>) -> Result {
    active.set(driver::lock()?.primary(ordinal)?.id.is_some().into())?;
    flags.set(0)
}

pub fn create(out: Out<Handle>, _flags: u32, ordinal: i32) -> Result {
    let mut driver = driver::lock()?;
    let (handle, gpu) = (fresh_id(), CONFIG.gpu(ordinal)?);
    out.set(handle)?;
    driver.contexts.insert(handle, Context { handle, gpu, ordinal, id: Some(fresh_id()), retains: None, flags: 0 });
    STACK.with_borrow_mut(|stack| stack.push(handle));
    Ok(())
}

pub fn create_v3(out: Out<Handle>, _affinities: usize, _count: i32, flags: u32, ordinal: i32) -> Result {
    create(out, flags, ordinal)
}

pub fn create_v4(out: Out<Handle>, _parameters: usize, flags: u32, ordinal: i32) -> Result {
    create(out, flags, ordinal)
}

pub fn destroy(handle: Handle) -> Result {
    ensure(driver::lock()?.active(handle)?.retains.is_none(), Error::INVALID_CONTEXT)?;
    STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == handle));
    deactivate(handle, |_| false)
}

pub fn get_current(out: Out<Handle>) -> Result {
    driver::lock().and_then(|_| out.set(top()))
}

pub fn set_current(handle: Handle) -> Result {
    ensure(driver::lock()?.contexts.contains_key(&handle) || handle == 0, Error::INVALID_CONTEXT)?;
    STACK.with_borrow_mut(|stack| {
        stack.pop();
        stack.extend((handle != 0).then_some(handle));
    });
    Ok(())
}

pub fn push(handle: Handle) -> Result {
    ensure(driver::lock()?.contexts.contains_key(&handle), Error::INVALID_CONTEXT)?;
    STACK.with_borrow_mut(|stack| stack.push(handle));
    Ok(())
}

pub fn pop(out: Out<Handle>) -> Result {
    drop(driver::lock()?);
    out.set_if_wanted(STACK.with_borrow_mut(|stack| stack.pop()).ok_or(Error::INVALID_CONTEXT)?);
    Ok(())
}

pub fn device(out: Out<i32>) -> Result {
    out.set(driver::lock()?.current()?.ordinal)
}

pub fn id(handle: Handle, out: Out<u64>) -> Result {
    let context = driver::lock()?.active(if handle == 0 { top() } else { handle })?;
    out.set(context.id.ok_or(Error::CONTEXT_IS_DESTROYED)?)
}

pub fn enable_peer_access(peer: Handle, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let (current, peer) = (driver.current()?, driver.active(peer)?);
    ensure(flags == 0 && current.gpu != peer.gpu, Error::INVALID_VALUE)?;
    CONFIG.check_reachable(current.gpu, peer.gpu)?;
    ensure(!driver.peer_access.contains(&(current.handle, peer.handle)), Error::PEER_ACCESS_ALREADY_ENABLED)?;
    driver.peer_access.push((current.handle, peer.handle));
    Ok(())
}

pub fn flags(out: Out<u32>) -> Result {
    out.set(driver::lock()?.current()?.flags)
}

pub fn set_flags(flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.current()?;
    driver.contexts.insert(context.handle, Context { flags, ..context });
    Ok(())
}

pub fn priority_range(least: Out<i32>, greatest: Out<i32>) -> Result {
    driver::lock()?.current()?;
    least.set_if_wanted(0);
    greatest.set_if_wanted(-5);
    Ok(())
}

pub fn synchronize() -> Result {
    let mut driver = driver::lock_outside_capture()?;
    let context = driver.current()?.handle;
    driver.break_captures(Error::STREAM_CAPTURE_UNSUPPORTED, |_, stream, _| stream.context == context)?;
    drop(driver);
    wait_for(context)
}
