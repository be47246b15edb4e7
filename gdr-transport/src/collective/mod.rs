//! Collectives, built on point-to-point messages.
//!
//! Each begins with a round in the tree of ranks, which shows whether all have made the same call. A short one's data
//! travels in that round. A long one then exchanges its data directly, and ends with another round.

mod element;
mod fault;
mod group;
mod header;
mod interruption;
mod long;
mod peers;
mod reduce;
mod short;
mod task;
mod tree;
mod workspace;

use std::time::Duration;

pub use element::{DataType, Numbers, Op};
pub(crate) use group::{Group, GroupHandle, control_context, deadline};
pub(crate) use header::Kind;
use task::Pattern;

use crate::buffer::{RecvBuffer, SendBuffer, Stream};
use crate::error::Result;
use crate::memory::BufferRef;
use crate::world::World;

/// Options for one collective: `world.collective().timeout(limit).all_reduce(&mut values, Op::Sum)`.
///
/// Every rank must make the same calls in the same order. Each call blocks, and on return its output is visible to the
/// CPU and to every stream. Buffers may be in host or device memory, whatever the other ranks' are in.
///
/// If ranks disagree on a call, or one's arguments cannot be used, all get
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument), no buffer is written, and the world can be used on. Any other
/// error, such as a time-out or a rank's death, also ends the call on the other ranks. It leaves the output unspecified,
/// and every later collective of the world fails.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Collective<'a> {
    world: &'a World,
    timeout: Option<Duration>,
    stream: Option<Stream<'a>>,
    data_type: Option<DataType>,
}

impl<'a> Collective<'a> {
    pub(crate) fn new(world: &'a World) -> Self {
        Self { world, timeout: None, stream: None, data_type: None }
    }

    /// Gives up after `timeout`. The transfers that have matched by then run to their end.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Leaves the buffers alone until the work now queued on `stream` has finished, as [`Options::stream`](crate::Options::stream).
    pub fn stream(self, stream: impl Into<Stream<'a>>) -> Self {
        Self { stream: Some(stream.into()), ..self }
    }

    /// The type of the elements, for a [`Buffer`](crate::Buffer) or a [`RawBuffer`](crate::RawBuffer).
    ///
    /// A collective that only moves bytes needs none. If one is named there, every rank must name the same.
    pub fn data_type(self, data_type: DataType) -> Self {
        Self { data_type: Some(data_type), ..self }
    }

    /// As [`World::barrier`].
    pub fn barrier(self) -> Result<()> {
        let deadline = deadline(self.timeout);
        self.world.take_group(deadline)?.barrier(deadline)
    }

    /// Replaces each element by its reduction over all ranks. Every rank gets the same bits, and so does every run.
    pub fn all_reduce<B: RecvBuffer + Numbers + ?Sized>(self, values: &mut B, op: Op) -> Result<()> {
        self.in_place(Pattern::AllReduce(op), B::TYPE, values)
    }

    /// As [`all_reduce`](Self::all_reduce), from one buffer into another of its length.
    pub fn all_reduce_into<S, R>(self, input: &S, output: &mut R, op: Op) -> Result<()>
    where
        S: SendBuffer + Numbers + ?Sized,
        R: RecvBuffer + Numbers + ?Sized,
    {
        self.between(Pattern::AllReduce(op), [S::TYPE, R::TYPE], input, output)
    }

    /// Reduces `input`, which has an equal part for each rank, and gives each rank its part of the result.
    pub fn reduce_scatter<S, R>(self, input: &S, output: &mut R, op: Op) -> Result<()>
    where
        S: SendBuffer + Numbers + ?Sized,
        R: RecvBuffer + Numbers + ?Sized,
    {
        self.between(Pattern::ReduceScatter(op), [S::TYPE, R::TYPE], input, output)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), into this rank's own part of `values`. The others stay as they are.
    pub fn reduce_scatter_in_place<B: RecvBuffer + Numbers + ?Sized>(self, values: &mut B, op: Op) -> Result<()> {
        self.in_place(Pattern::ReduceScatter(op), B::TYPE, values)
    }

    /// Copies the `buffer` of rank `root` to that of every other.
    pub fn broadcast<B: RecvBuffer + ?Sized>(self, buffer: &mut B, root: usize) -> Result<()> {
        self.in_place(Pattern::Broadcast { root }, None, buffer)
    }

    /// Fills `output` with every rank's `input`, in order of rank.
    pub fn all_gather<S, R>(self, input: &S, output: &mut R) -> Result<()>
    where
        S: SendBuffer + ?Sized,
        R: RecvBuffer + ?Sized,
    {
        self.between(Pattern::AllGather, [None; 2], input, output)
    }

    /// As [`all_gather`](Self::all_gather), where the input is this rank's own part of `buffer`.
    pub fn all_gather_in_place<B: RecvBuffer + ?Sized>(self, buffer: &mut B) -> Result<()> {
        self.in_place(Pattern::AllGather, None, buffer)
    }

    /// Sends each rank its equal part of `input`, and fills `output` with the parts from them, in order of rank.
    pub fn all_to_all<S, R>(self, input: &S, output: &mut R) -> Result<()>
    where
        S: SendBuffer + ?Sized,
        R: RecvBuffer + ?Sized,
    {
        self.between(Pattern::AllToAll, [None; 2], input, output)
    }

    /// As [`all_to_all`](Self::all_to_all), where each part of `buffer` is replaced by the one from its rank.
    pub fn all_to_all_in_place<B: RecvBuffer + ?Sized>(self, buffer: &mut B) -> Result<()> {
        self.in_place(Pattern::AllToAll, None, buffer)
    }

    /// As [`all_to_all`](Self::all_to_all), with `sent[r]` elements for rank `r`, and `received[r]` from it.
    ///
    /// The parts follow each other from the start of each buffer. A count must be the same at both of its ranks.
    pub fn all_to_all_uneven<S, R>(self, input: &S, sent: &[usize], output: &mut R, received: &[usize]) -> Result<()>
    where
        S: SendBuffer + Numbers + ?Sized,
        R: RecvBuffer + Numbers + ?Sized,
    {
        self.between(Pattern::UnevenAllToAll { sent, received }, [S::TYPE, R::TYPE], input, output)
    }

    /// Makes a world of the ranks that give the same `color`, numbered in order of `key`, and then of their ranks here.
    ///
    /// It shares this world's context, and is otherwise independent: other threads may use it meanwhile, and it may
    /// outlive this one.
    pub fn split(self, color: u64, key: i64) -> Result<World> {
        self.world.split_by(color, key, deadline(self.timeout))
    }

    /// Takes the place of a collective whose arguments the caller has found unusable, so that the other ranks get an error
    /// and do not wait for this one. It is for wrappers that check arguments of their own.
    pub fn refuse(self) {
        let deadline = deadline(self.timeout);
        _ = self.world.take_group(deadline).map(|mut group| group.refuse(deadline));
    }

    fn in_place<B: RecvBuffer + ?Sized>(self, pattern: Pattern, own: Option<DataType>, buffer: &mut B) -> Result<()> {
        // SAFETY: the buffer stays borrowed during the call.
        buffer.describe_mut(|buffer| unsafe { self.run(pattern, [own, None], buffer, None) })
    }

    fn between<S, R>(self, pattern: Pattern, own: [Option<DataType>; 2], input: &S, output: &mut R) -> Result<()>
    where
        S: SendBuffer + ?Sized,
        R: RecvBuffer + ?Sized,
    {
        // SAFETY: the buffers stay borrowed during the call.
        input.describe(|input| output.describe_mut(|output| unsafe { self.run(pattern, own, input, Some(output)) }))
    }

    /// # Safety
    /// As for [`Group::run`].
    unsafe fn run(
        self,
        pattern: Pattern,
        [of_input, of_output]: [Option<DataType>; 2],
        input: BufferRef,
        output: Option<BufferRef>,
    ) -> Result<()> {
        let (deadline, types) = (deadline(self.timeout), [self.data_type, of_input, of_output]);
        let buffers = (input.after(self.stream), output.map(|it| it.after(self.stream)));
        // SAFETY: passed on to the caller.
        unsafe { self.world.take_group(deadline)?.run((pattern, types), buffers, deadline) }
    }
}
