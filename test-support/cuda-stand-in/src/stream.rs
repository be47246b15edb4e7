//! Streams, and the implicit ordering between the legacy stream and blocking ones.

use std::sync::Arc;

use rustix::thread::{Pid, gettid};

use crate::abi::{Handle, Out};
use crate::capture::Capture;
use crate::config::CONFIG;
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::graph::Node;
use crate::queue::{Marker, Queue};

pub const NULL: Handle = 0;
const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
const NON_BLOCKING: u32 = 1;

pub struct Stream {
    /// It is never reused, unlike the handle.
    pub id: u64,
    pub context: Handle,
    pub queue: Queue,
    pub capture: Option<Capture>,
    /// It has had a kernel since it was last found idle.
    pub has_unchecked_kernel: bool,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Legacy,
    PerThread(Pid),
    Blocking,
    NonBlocking,
}

impl Stream {
    fn new(context: Handle, role: Role) -> Self {
        Self { id: fresh_id(), context, queue: Queue::new(), capture: None, has_unchecked_kernel: false, role }
    }

    pub fn is_legacy(&self) -> bool {
        self.role == Role::Legacy
    }

    pub fn waits_for(&self, other: &Self) -> bool {
        let both_block = self.role != Role::NonBlocking && other.role != Role::NonBlocking;
        self.context == other.context && self.is_legacy() != other.is_legacy() && both_block
    }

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
        let handle = self.live_stream(stream)?;
        let first_launch = self.first_launches.get(&self.streams[&handle].context).cloned();
        let after = self.implicit_waits(handle).into_iter().chain(first_launch).chain(after).collect();
        Ok(self.stream_mut(handle)?.queue.push(after, work))
    }

    /// Queues `work`, or adds it to the graph that the stream is capturing.
    pub fn enqueue_or_capture(&mut self, stream: Handle, work: impl Fn() + Send + Sync + 'static) -> Result<Marker> {
        let handle = self.own_stream(stream)?;
        let Some(graph) = self.capturing_into(handle)? else { return self.enqueue(stream, None, work) };
        self.graph(graph)?.push(Node::Work(Arc::new(work)));
        Ok(Marker::default())
    }

    /// As [`enqueue_or_capture`](Self::enqueue_or_capture), for work that takes a hardware queue.
    pub fn compute_or_capture(&mut self, stream: Handle, work: impl Fn() + Send + Sync + 'static) -> Result<Marker> {
        let handle = self.own_stream(stream)?;
        if self.streams[&handle].capture.is_some() {
            return self.enqueue_or_capture(stream, work);
        }
        self.check_not_capturing(handle)?;
        let Stream { id, queue, .. } = &self.streams[&handle];
        let ahead = self.hardware_queues.assign(*id, queue.next());
        self.enqueue(stream, ahead, work)
    }

    /// What compute-sanitizer does before `stream` is given a kernel, or a graph. A context's first comes after the
    /// earlier work of all its streams, and before their later work.
    pub fn prepare_launch(&mut self, stream: Handle) -> Result {
        let handle = self.own_stream(stream)?;
        let Stream { context, ref capture, .. } = self.streams[&handle];
        if !CONFIG.sanitizer || capture.is_some() {
            return Ok(());
        }
        if !self.first_launches.contains_key(&context) {
            let earlier = self.pending(|other| other == context);
            let barrier = self.stream_mut(handle)?.queue.push(earlier, || ());
            self.first_launches.insert(context, barrier);
        }
        self.stream_mut(handle).map(|stream| stream.has_unchecked_kernel = true)
    }

    pub fn stream_mut(&mut self, handle: Handle) -> Result<&mut Stream> {
        self.streams.get_mut(&handle).ok_or(Error::INVALID_HANDLE)
    }

    /// As [`own_stream`](Self::own_stream), for a call that cannot be captured.
    pub fn live_stream(&mut self, stream: Handle) -> Result<Handle> {
        let handle = self.own_stream(stream)?;
        self.check_not_capturing(handle).map(|()| handle)
    }

    fn check_not_capturing(&mut self, handle: Handle) -> Result {
        self.break_captures(Error::STREAM_CAPTURE_UNSUPPORTED, |capturing, _, _| capturing == handle)?;
        let (context, is_legacy) = (self.streams[&handle].context, self.streams[&handle].is_legacy());
        let is_waited_for = |other: &Stream| is_legacy && other.context == context && other.role != Role::NonBlocking;
        self.break_captures(Error::STREAM_CAPTURE_IMPLICIT, |_, other, _| is_waited_for(other))
    }

    /// The key of `stream`, which must belong to the current context.
    pub fn own_stream(&mut self, stream: Handle) -> Result<Handle> {
        let handle = self.stream_key(stream)?;
        ensure(self.streams[&handle].context == self.current()?.handle, Error::INVALID_HANDLE)?;
        Ok(handle)
    }

    /// The key of `stream` in the table; a built-in stream is made on first use.
    pub fn stream_key(&mut self, stream: Handle) -> Result<Handle> {
        let context = self.current()?.handle;
        let role = match stream {
            NULL | LEGACY => Role::Legacy,
            PER_THREAD => Role::PerThread(gettid()),
            _ => return ensure(self.streams.contains_key(&stream), Error::INVALID_HANDLE).map(|()| stream),
        };
        let known = self.streams.iter().find(|(_, stream)| stream.context == context && stream.role == role);
        let handle = known.map_or_else(fresh_id, |(&handle, _)| handle);
        self.streams.entry(handle).or_insert_with(|| Stream::new(context, role));
        Ok(handle)
    }

    fn implicit_waits(&self, handle: Handle) -> Vec<Marker> {
        let stream = &self.streams[&handle];
        self.streams.values().filter(|other| stream.waits_for(other)).map(|other| other.queue.tail()).collect()
    }
}

/// What a wait for the stream covers, with its own work last.
fn pending(stream: Handle) -> Result<Vec<Marker>> {
    let mut driver = driver::lock_outside_capture()?;
    let handle = driver.stream_key(stream)?;
    driver.check_not_capturing(handle)?;
    let stream = &driver.streams[&handle];
    let mut pending = if stream.is_legacy() { driver.implicit_waits(handle) } else { Vec::new() };
    pending.push(stream.queue.tail());
    Ok(pending)
}

/// What compute-sanitizer does when it learns that a stream's kernels have finished.
fn check_kernels(stream: Handle) -> Result {
    let mut driver = driver::lock()?;
    let handle = driver.stream_key(stream)?;
    let is_due = std::mem::take(&mut driver.stream_mut(handle)?.has_unchecked_kernel);
    drop(driver);
    if is_due { driver::lock_drained().map(drop) } else { Ok(()) }
}

pub fn create(out: Out<Handle>, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.current()?.handle;
    ensure(flags <= NON_BLOCKING, Error::INVALID_VALUE)?;
    let role = if flags == NON_BLOCKING { Role::NonBlocking } else { Role::Blocking };
    let handle = driver.spare_stream_handles.pop().unwrap_or_else(fresh_id);
    out.set(handle)?;
    driver.streams.insert(handle, Stream::new(context, role));
    Ok(())
}

pub fn create_with_priority(out: Out<Handle>, flags: u32, _priority: i32) -> Result {
    create(out, flags)
}

pub fn destroy(handle: Handle) -> Result {
    check_kernels(handle)?;
    let mut driver = driver::lock()?;
    driver.current()?;
    let stream = driver.streams.remove(&handle).ok_or(Error::INVALID_HANDLE)?;
    driver.spare_stream_handles.push(handle);
    driver.orphaned_work.push((stream.context, stream.queue.tail()));
    driver.orphaned_work.retain(|(_, marker)| !marker.is_reached());
    Ok(())
}

pub fn query(stream: Handle) -> Result {
    // CUDA does not promise that a query of the legacy stream sees the work of the streams that it waits for.
    ensure(pending(stream)?.last().is_some_and(Marker::is_reached), Error::NOT_READY)?;
    check_kernels(stream)
}

pub fn synchronize(stream: Handle) -> Result {
    pending(stream)?.iter().for_each(Marker::wait);
    let mut driver = driver::lock()?;
    let key = driver.stream_key(stream)?;
    let Stream { context, id, .. } = driver.streams[&key];
    driver.memory.finish_async_frees(context, Some(id));
    drop(driver);
    check_kernels(stream)
}

pub fn id(stream: Handle, out: Out<u64>) -> Result {
    let mut driver = driver::lock()?;
    let handle = driver.stream_key(stream)?;
    driver.break_captures(Error::STREAM_CAPTURE_UNSUPPORTED, |capturing, _, _| capturing == handle)?;
    out.set(driver.streams[&handle].id)
}

pub fn context(stream: Handle, out: Out<Handle>) -> Result {
    let driver = driver::lock()?;
    out.set(match stream {
        NULL | LEGACY | PER_THREAD => driver.current()?.handle,
        _ => driver.streams.get(&stream).ok_or(Error::INVALID_HANDLE)?.context,
    })
}
