//! The world's collectives with the default options.

use super::World;
use crate::buffer::{RecvBuffer, SendBuffer};
use crate::collective::{Collective, Numbers, Op};
use crate::error::Result;
use crate::report::Counters;

impl World {
    /// Starts a chain of options for a collective: a time-out, a stream, or the type of a raw buffer's elements.
    pub fn collective(&self) -> Collective<'_> {
        Collective::new(self)
    }

    /// Replaces each element by its reduction over all ranks. See [`Collective::all_reduce`].
    ///
    /// ```
    /// # fn main() -> gdr_transport::Result<()> {
    /// # let world = gdr_transport::World::join(&gdr_transport::Context::new()?)?;
    /// let mut values = [1.0f64, 2.0];
    /// world.all_reduce(&mut values, gdr_transport::Op::Sum)?;
    /// assert_eq!(values[0], world.size() as f64);
    /// # Ok(())
    /// # }
    /// ```
    pub fn all_reduce<B: RecvBuffer + Numbers + ?Sized>(&self, values: &mut B, op: Op) -> Result<()> {
        self.collective().all_reduce(values, op)
    }

    /// Gives each rank its equal part of the reduction of `input`. See [`Collective::reduce_scatter`].
    pub fn reduce_scatter<S, R>(&self, input: &S, output: &mut R, op: Op) -> Result<()>
    where
        S: SendBuffer + Numbers + ?Sized,
        R: RecvBuffer + Numbers + ?Sized,
    {
        self.collective().reduce_scatter(input, output, op)
    }

    /// Copies the `buffer` of rank `root` to that of every other. See [`Collective::broadcast`].
    pub fn broadcast<B: RecvBuffer + ?Sized>(&self, buffer: &mut B, root: usize) -> Result<()> {
        self.collective().broadcast(buffer, root)
    }

    /// Fills `output` with every rank's `input`. See [`Collective::all_gather`].
    pub fn all_gather<S: SendBuffer + ?Sized, R: RecvBuffer + ?Sized>(&self, input: &S, output: &mut R) -> Result<()> {
        self.collective().all_gather(input, output)
    }

    /// Exchanges an equal part of `input` with each rank. See [`Collective::all_to_all`].
    pub fn all_to_all<S: SendBuffer + ?Sized, R: RecvBuffer + ?Sized>(&self, input: &S, output: &mut R) -> Result<()> {
        self.collective().all_to_all(input, output)
    }

    /// Makes a world of the ranks that give the same `color`. See [`Collective::split`].
    pub fn split(&self, color: u64, key: i64) -> Result<Self> {
        self.collective().split(color, key)
    }

    /// Ends the collective that is running, on any thread, and fails all later ones. It does not wait for that.
    ///
    /// They give [`Cancelled`](crate::ErrorKind::Cancelled) here, and [`PeerFailed`](crate::ErrorKind::PeerFailed) on the
    /// other ranks. Endpoints and other worlds are not affected.
    pub fn abort(&self) {
        if self.context().engine().check_process().is_ok() {
            self.0.handle.abort();
        }
    }

    /// The messages of this world's collectives, by path. The context's own counters leave them out.
    pub fn counters(&self) -> Counters {
        self.context().engine().check_process().map(|()| self.0.handle.counters()).unwrap_or_default()
    }
}
