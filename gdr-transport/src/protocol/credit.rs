//! Credit, which bounds the eager messages that wait for their receives.

use super::Violation;

/// The longest message that any setting lets go eagerly.
pub(crate) const MAX_EAGER_LIMIT: usize = 256 << 10;
/// Stands for the bookkeeping of a waiting message, so that empty ones are bounded too.
pub(crate) const COST_PER_MESSAGE: usize = 256;

/// Credit is returned in batches of this size.
fn batch(limit: usize) -> usize {
    limit / 4
}

/// How much a sender may have spent. A batch that is not full yet must not count against the limit.
fn window(limit: usize) -> usize {
    limit.saturating_add(batch(limit))
}

/// The sender's half. Without credit a message is announced instead, so running out never blocks.
#[derive(Debug)]
pub(crate) struct SendCredit {
    available: usize,
    limit: usize,
}

impl SendCredit {
    pub fn new(limit: usize) -> Self {
        Self { available: window(limit), limit: window(limit) }
    }

    #[inline]
    pub fn covers(&self, len: usize) -> bool {
        len + COST_PER_MESSAGE <= self.available
    }

    #[inline]
    pub fn try_spend(&mut self, len: usize) -> bool {
        self.available.checked_sub(len + COST_PER_MESSAGE).map(|rest| self.available = rest).is_some()
    }

    /// For a message that was paid for and never left.
    pub fn refund(&mut self, len: usize) {
        self.available = self.limit.min(self.available + len + COST_PER_MESSAGE);
    }

    pub fn refill(&mut self, bytes: usize) -> Result<(), Violation> {
        if bytes > self.limit - self.available {
            return Err(Violation("more credit came back than was spent"));
        }
        self.available += bytes;
        Ok(())
    }
}

/// The receiver's half.
#[derive(Debug)]
pub(crate) struct CreditOwed {
    /// Spent by the sender and not yet returned, whether or not the messages still wait.
    spent: usize,
    returnable: usize,
    limit: usize,
}

impl CreditOwed {
    pub fn new(limit: usize) -> Self {
        Self { spent: 0, returnable: 0, limit }
    }

    #[inline]
    pub fn admit(&mut self, len: usize) -> Result<(), Violation> {
        if len > MAX_EAGER_LIMIT {
            return Err(Violation("an eager message is over the limit"));
        }
        self.spent += len + COST_PER_MESSAGE;
        if self.spent > window(self.limit) { Err(Violation("an eager message came without credit")) } else { Ok(()) }
    }

    /// Notes that a message has been matched. Returns credit to send back, once there is a batch of it.
    #[inline]
    pub fn matched(&mut self, len: usize) -> Option<usize> {
        self.returnable += len + COST_PER_MESSAGE;
        (self.returnable >= batch(self.limit)).then(|| {
            self.spent -= self.returnable;
            std::mem::take(&mut self.returnable)
        })
    }
}
