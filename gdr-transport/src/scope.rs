//! Non-blocking calls on borrowed buffers.

use std::marker::PhantomData;

use parking_lot::Mutex;
use slab::Slab;

use crate::context::Context;
use crate::engine::OpId;
use crate::error::Result;
use crate::report::Transfer;
use crate::request::Owner;

/// The requests started within one [`Context::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    requests: Requests,
    // Invariant in both lifetimes, for the same reason as `std::thread::Scope`: neither may shrink.
    _scope: PhantomData<&'scope mut &'scope ()>,
    _env: PhantomData<&'env mut &'env ()>,
}

/// The scope, not the handles, owns the operations, so forgetting a handle frees nothing early.
#[derive(Debug, Default)]
struct Requests(Mutex<Slab<(Owner, Result<OpId>)>>);

impl Context {
    /// Runs `body`, in which sends and receives on borrowed buffers can be started, and waits for them all.
    ///
    /// If `body` fails or panics, or a request that nobody waited for fails, those that have not matched are
    /// cancelled and the first error is returned.
    ///
    /// ```
    /// # fn main() -> gdr_transport::Result<()> {
    /// # let context = gdr_transport::Context::new()?;
    /// # let left = context.connect_to(&context.address()?)?;
    /// # let right = left.clone();
    /// let (edge, mut halo) = ([1.0f32; 64], [0.0f32; 64]);
    /// context.scope(|scope| {
    ///     left.tag(1).start_recv(scope, &mut halo);
    ///     right.tag(1).start_send(scope, &edge);
    ///     // Compute here, while the messages move.
    ///     Ok(())
    /// })?;
    /// # assert_eq!(halo, edge);
    /// # Ok(())
    /// # }
    /// ```
    pub fn scope<'env, T>(&self, body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>) -> Result<T> {
        let scope = Scope { requests: Requests::default(), _scope: PhantomData, _env: PhantomData };
        let value = body(&scope)?;
        scope.requests.wait_all()?;
        Ok(value)
    }
}

impl<'scope> Scope<'scope, '_> {
    pub(crate) fn adopt(&'scope self, owner: Owner, op: Result<OpId>) -> Pending<'scope> {
        Pending { requests: &self.requests, key: self.requests.0.lock().insert((owner, op)) }
    }
}

impl Requests {
    fn wait(&self, key: usize) -> Result<Transfer> {
        let (owner, op) = self.0.lock().remove(key);
        owner.engine().wait(op?)
    }

    fn wait_all(&self) -> Result<()> {
        let mut keys = Vec::new();
        for (key, (_, op)) in self.0.lock().iter() {
            // One that never started may be what the others are waiting for.
            op.clone()?;
            keys.push(key);
        }
        keys.into_iter().try_for_each(|key| self.wait(key).map(drop))
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        let started =
            || self.0.lock().iter().filter_map(|(_, (owner, op))| Some((owner.clone(), op.clone().ok()?))).collect();
        let started: Vec<(Owner, OpId)> = started();
        // All are cancelled before any is waited for, so that none matches in the meantime.
        started.iter().for_each(|(owner, op)| owner.engine().cancel(*op));
        started.iter().for_each(|(owner, op)| owner.engine().abandon(*op));
    }
}

/// A send or receive in progress within a [`Scope`]. It may be dropped: the scope waits for it.
#[derive(Debug)]
pub struct Pending<'scope> {
    requests: &'scope Requests,
    key: usize,
}

impl Pending<'_> {
    /// Blocks until it has finished.
    pub fn wait(self) -> Result<Transfer> {
        self.requests.wait(self.key)
    }

    /// Makes progress, and tells whether [`wait`](Self::wait) would now return at once.
    pub fn is_finished(&self) -> bool {
        self.running().is_none_or(|(owner, op)| owner.engine().test(op, None))
    }

    /// As [`Request::cancel`](crate::Request::cancel). Wait for it afterwards, or the scope reports the cancellation.
    pub fn cancel(&self) {
        if let Some((owner, op)) = self.running() {
            owner.engine().cancel(op);
        }
    }

    fn running(&self) -> Option<(Owner, OpId)> {
        let (owner, op) = self.requests.0.lock()[self.key].clone();
        Some((owner, op.ok()?))
    }
}
