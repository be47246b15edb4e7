//! Several issues of one step. The first to begin is the *winner*, and the others miss whenever they run.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};

use parking_lot::Mutex;

use super::launch::Launch;
use super::pool::{BounceBuffer, Kept};
use crate::error::Result;

pub(super) struct Attempts {
    /// Its control has the winner's number. The steps of one transfer share it.
    pub race: Arc<BounceBuffer>,
    /// No driver call is made under this lock.
    all: Mutex<Vec<Arc<Launch>>>,
    is_retrying: AtomicBool,
}

impl Attempts {
    pub fn new(race: Arc<BounceBuffer>) -> Self {
        Self { race, all: Mutex::default(), is_retrying: false.into() }
    }

    /// Returns the attempt's number.
    pub fn add(&self, attempt: &Arc<Launch>) -> usize {
        attempt.keep(self.race.clone());
        let mut all = self.all.lock();
        all.push(Arc::clone(attempt));
        all.len()
    }

    /// Whether a further attempt could be of use.
    pub fn is_undecided(&self) -> bool {
        self.race.control.winner().is_none() && !self.all.lock().first().is_some_and(|first| first.is_refused())
    }

    /// Runs `issue`, unless an attempt has won.
    pub fn retry<T>(&self, issue: impl FnOnce() -> T) -> Option<T> {
        self.is_retrying.store(true, SeqCst);
        fence(SeqCst);
        let result = self.is_undecided().then(issue);
        self.is_retrying.store(false, SeqCst);
        result
    }

    /// Whether the driver is being called for it. Once its request has finished, the program may reset the GPU or exit.
    pub fn is_retrying(&self) -> bool {
        self.is_retrying.load(SeqCst)
    }

    pub fn stop(&self) {
        self.all.lock().iter().for_each(|attempt| attempt.stop());
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        let all = self.all.lock();
        match self.race.control.winner() {
            Some(number) => all.get(number - 1)?.outcome(),
            // Passing means nothing here: a later attempt may have won since, and the first have missed.
            None => all.first()?.outcome().filter(Result::is_err),
        }
    }

    /// Ends them. `other_end` owns the memory that the winner copies to or from, which the others never touch.
    pub fn retire(self, other_end: Kept) {
        if !matches!(self.outcome(), Some(Ok(()))) {
            self.all.lock().iter().for_each(|attempt| attempt.keep(Arc::clone(&other_end)));
        }
    }
}
