//! Clean-up that must not run while a stream waits for a message.
//!
//! Freeing, unmapping and unpinning wait for all of a context's streams, and block every other thread's calls
//! meanwhile. The call that they block may be the very send that the awaited message answers. Under compute-sanitizer,
//! destroying a stream that has run a kernel is such a call too.

use std::mem;

use parking_lot::Mutex;

use super::chores::{elsewhere, finish_before_exit};

type Chore = Box<dyn FnOnce() + Send>;

struct Deferral {
    holds: usize,
    chores: Vec<Chore>,
}

/// For the whole process, as the driver's lock is. It stays locked during a clean-up, so that no wait begins then.
static DEFERRAL: Mutex<Deferral> = Mutex::new(Deferral { holds: 0, chores: Vec::new() });

/// Stands for a stream that may be waiting. Dropping it makes no CUDA call, and does not block.
#[derive(Debug)]
pub(crate) struct Hold(());

impl Hold {
    pub fn new() -> Self {
        finish_before_exit();
        DEFERRAL.lock().holds += 1;
        Self(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut deferral = DEFERRAL.lock();
        deferral.holds -= 1;
        if deferral.holds == 0 && !deferral.chores.is_empty() {
            let chores = mem::take(&mut deferral.chores);
            drop(deferral);
            elsewhere(|| chores.into_iter().for_each(|chore| chore()));
        }
    }
}

/// Makes a driver call only if no stream waits.
pub(super) fn unless_a_stream_waits(call: impl FnOnce()) {
    let deferral = DEFERRAL.lock();
    if deferral.holds == 0 {
        call();
    }
}

/// Makes a driver call now, or else once no stream waits.
pub(super) fn when_no_stream_waits(call: impl FnOnce() + Send + 'static) {
    let mut deferral = DEFERRAL.lock();
    if deferral.holds == 0 {
        return call();
    }
    // Boxed, so that the function does not instantiate itself without end.
    let call: Chore = Box::new(call);
    deferral.chores.push(Box::new(|| when_no_stream_waits(call)));
}

/// The same for a value of the application's, whose drop may do anything.
pub(crate) fn drop_when_no_stream_waits(value: Box<dyn Send>) {
    let mut deferral = DEFERRAL.lock();
    if deferral.holds > 0 {
        return deferral.chores.push(Box::new(|| drop_when_no_stream_waits(value)));
    }
    drop((deferral, value));
}
