//! Streams, and the implicit ordering between the legacy stream and blocking ones.

use std::sync::atomic::Ordering;

use rustix::thread::{Pid, gettid};

use crate::abi::{Handle, Out};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::memory::{Access, Kind};
use crate::queue::{Marker, Queue};

pub const NULL: Handle = 0;
const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
const NON_BLOCKING: u32 = 1;

pub struct Stream {
    pub context: Handle,
    pub queue: Queue,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Legacy,
    PerThread(Pid),
    Blocking,
    NonBlocking,
}

impl Role {
    fn waits_for(self, other: Self) -> bool {
        (self == Self::Legacy) != (other == Self::Legacy) && self != Self::NonBlocking && other != Self::NonBlocking
    }
}

impl Stream {
    pub fn is_built_in(&self) -> bool {
        matches!(self.role, Role::Legacy | Role::PerThread(_))
    }
}

impl Driver {
    /// Queues `work` on a stream of the current context, to run once `after` is reached as well.
    pub fn enqueue(
        &mut self,
        stream: Handle,
        after: Option<Marker>,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<Marker> {
        let handle = self.own_stream(stream)?;
        let after = self.implicit_waits(handle).into_iter().chain(after).collect();
        Ok(self.streams.get_mut(&handle).ok_or(Error::INVALID_HANDLE)?.queue.push(after, work))
    }

    /// The key of `stream`, which must belong to the current context.
    pub fn own_stream(&mut self, stream: Handle) -> Result<Handle> {
        let handle = self.stream_key(stream)?;
        ensure(self.streams[&handle].context == self.current()?.handle, Error::INVALID_HANDLE)?;
        Ok(handle)
    }

    /// The key of `stream` in the table; a built-in stream is made on first use.
    fn stream_key(&mut self, stream: Handle) -> Result<Handle> {
        let context = self.current()?.handle;
        let role = match stream {
            NULL | LEGACY => Role::Legacy,
            PER_THREAD => Role::PerThread(gettid()),
            _ => return ensure(self.streams.contains_key(&stream), Error::INVALID_HANDLE).map(|()| stream),
        };
        let known = self.streams.iter().find(|(_, stream)| stream.context == context && stream.role == role);
        let handle = known.map_or_else(fresh_id, |(&handle, _)| handle);
        self.streams.entry(handle).or_insert_with(|| Stream { context, queue: Queue::new(), role });
        Ok(handle)
    }

    fn implicit_waits(&self, handle: Handle) -> Vec<Marker> {
        let stream = &self.streams[&handle];
        let earlier = |other: &&Stream| other.context == stream.context && stream.role.waits_for(other.role);
        self.streams.values().filter(earlier).map(|other| other.queue.tail()).collect()
    }
}

fn pending(stream: Handle) -> Result<Vec<Marker>> {
    let mut driver = driver::lock()?;
    let handle = driver.stream_key(stream)?;
    let stream = &driver.streams[&handle];
    let mut pending = if stream.role == Role::Legacy { driver.implicit_waits(handle) } else { Vec::new() };
    pending.push(stream.queue.tail());
    Ok(pending)
}

pub fn create(out: Out<Handle>, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.current()?.handle;
    ensure(flags <= NON_BLOCKING, Error::INVALID_VALUE)?;
    let role = if flags == NON_BLOCKING { Role::NonBlocking } else { Role::Blocking };
    let handle = fresh_id();
    out.set(handle)?;
    driver.streams.insert(handle, Stream { context, queue: Queue::new(), role });
    Ok(())
}

pub fn create_with_priority(out: Out<Handle>, flags: u32, _priority: i32) -> Result {
    create(out, flags)
}

pub fn destroy(handle: Handle) -> Result {
    let mut driver = driver::lock()?;
    driver.current()?;
    let stream = driver.streams.remove(&handle).ok_or(Error::INVALID_HANDLE)?;
    driver.orphaned_work.push((stream.context, stream.queue.tail()));
    driver.orphaned_work.retain(|(_, marker)| !marker.is_reached());
    Ok(())
}

pub fn query(stream: Handle) -> Result {
    ensure(pending(stream)?.iter().all(Marker::is_reached), Error::NOT_READY)
}

pub fn synchronize(stream: Handle) -> Result {
    pending(stream)?.iter().for_each(Marker::wait);
    Ok(())
}

pub fn context(stream: Handle, out: Out<Handle>) -> Result {
    let driver = driver::lock()?;
    out.set(match stream {
        NULL | LEGACY | PER_THREAD => driver.current()?.handle,
        _ => driver.streams.get(&stream).ok_or(Error::INVALID_HANDLE)?.context,
    })
}

/// With no graphs, no stream is ever capturing.
pub fn is_capturing(stream: Handle, out: Out<u32>) -> Result {
    driver::lock()?.stream_key(stream)?;
    out.set(0)
}

pub fn write_value(stream: Handle, address: u64, value: u64, _flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let span = driver.span(address, size_of::<u64>(), Access::Write)?;
    let allowed = span.region().is_some_and(|region| !matches!(region.kind, Kind::Managed(_)));
    ensure(allowed && address.is_multiple_of(8), Error::INVALID_VALUE)?;
    driver.enqueue(stream, None, move || span.word64().store(value, Ordering::Release)).map(drop)
}
