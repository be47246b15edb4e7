//! Non-blocking calls on borrowed buffers.

use std::cell::Cell;
use std::marker::PhantomData;
use std::{mem, ptr};

use parking_lot::Mutex;
use slab::Slab;

use crate::context::Context;
use crate::engine::OpId;
use crate::error::{Error, Result};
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
#[derive(Debug)]
struct Requests(Mutex<List>);

type List = Slab<(Owner, Result<OpId>)>;

thread_local! {
    /// The emptied list of this thread's last scope, so that the next allocates nothing.
    static SPARE_LIST: Cell<List> = const { Cell::new(List::new()) };
}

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
        self.try_scope(body)
    }

    /// [`scope`](Self::scope) for a body with an error type of its own, such as one that also launches kernels.
    pub fn try_scope<'env, T, E: From<Error>>(
        &self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let requests = Requests(Mutex::new(SPARE_LIST.try_with(Cell::take).unwrap_or_default()));
        let scope = Scope { requests, _scope: PhantomData, _env: PhantomData };
        let value = body(&scope)?;
        scope.requests.wait_all()?;
        Ok(value)
    }
}

impl<'scope> Scope<'scope, '_> {
    #[inline]
    pub(crate) fn adopt(&'scope self, owner: Owner, op: Result<OpId>) -> Pending<'scope> {
        Pending { requests: &self.requests, key: self.requests.0.lock().insert((owner, op)) }
    }
}

impl Requests {
    fn wait(&self, key: usize) -> Result<Transfer> {
        let (owner, op) = self.0.lock().remove(key);
        owner.engine().wait(op?)
    }

    /// For when the body has returned, and no handle can want the lock any more.
    fn wait_all(&self) -> Result<()> {
        let mut list = self.0.lock();
        list.iter().try_for_each(|(_, (_, op))| op.clone().map(drop))?;
        while let Some(first) = list.iter().next().map(|(_, (owner, _))| owner.clone()) {
            let engine = first.engine();
            let op_here =
                |(owner, op): &(Owner, Result<OpId>)| op.clone().ok().filter(|_| ptr::eq(owner.engine(), engine));
            // One that has failed may be what the others are waiting for.
            let failed = engine.wait_for_all(list.iter().filter_map(|(_, entry)| op_here(entry)))?;
            let mut outcome = Ok(());
            list.retain(|_, entry| {
                let finished = op_here(entry).filter(|op| failed.is_none_or(|failed| failed == *op));
                finished.inspect(|op| outcome = engine.wait(*op).map(drop)).is_none()
            });
            outcome?;
        }
        Ok(())
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        let mut list = mem::take(self.0.get_mut());
        let started = || list.iter().filter_map(|(_, (owner, op))| Some((owner.engine(), op.clone().ok()?)));
        // All are cancelled before any is waited for, so that none matches in the meantime.
        started().for_each(|(engine, op)| engine.cancel(op));
        started().for_each(|(engine, op)| engine.abandon(op));
        list.clear();
        _ = SPARE_LIST.try_with(|spare| spare.set(list));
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
