//! Lets an interpreter run its signal handlers while a collective waits on its thread.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Collective;

const PERIOD: Duration = Duration::from_millis(100);

thread_local! {
    static HOOK: Cell<Option<fn()>> = const { Cell::new(None) };
}

impl Collective<'_> {
    /// Runs `call`, whose collectives run `hook` every 0.1 s while they wait, with no lock held. It may abort the world.
    #[doc(hidden)]
    pub fn with_hook<T>(hook: fn(), call: impl FnOnce() -> T) -> T {
        let _outer = scopeguard::guard(HOOK.replace(Some(hook)), |outer| HOOK.set(outer));
        call()
    }
}

/// Does what `wait(deadline)` does, which gives false if its time has run out, or if it has failed.
pub(super) fn wait_with_hook(deadline: Option<Instant>, mut wait: impl FnMut(Option<Instant>) -> bool) -> bool {
    while let Some(hook) = HOOK.get() {
        let pause = Instant::now() + PERIOD;
        if deadline.is_some_and(|deadline| deadline <= pause) {
            break;
        }
        let has_succeeded = wait(Some(pause));
        if has_succeeded || Instant::now() < pause {
            return has_succeeded;
        }
        hook();
    }
    wait(deadline)
}
