//! Delivering what was sent when the process exits without closing its contexts.
//!
//! No goodbye is said, so a peer still learns that this process went away without closing.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::os;

/// A signal handler may call `exit` on the very thread that has a lock, which then never comes free.
pub(crate) const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Something that may hold bytes whose sends have completed, or unfinished sends, which it only logs.
pub(crate) trait Undelivered: Send + Sync {
    /// False if it surely holds none. It must not wait, log or panic.
    fn may_hold_any(&self) -> bool;
    fn deliver(&self);
}

static REGISTERED: Mutex<Vec<Weak<dyn Undelivered>>> = Mutex::new(Vec::new());

/// Whatever is registered later delivers first, so it may send through what was registered before it.
pub(crate) fn deliver_at_exit(holder: &Arc<impl Undelivered + 'static>) {
    static HANDLER: Once = Once::new();
    // SAFETY: `at_exit` is a plain function, and unloading this library runs and removes it.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut registered = REGISTERED.lock();
    registered.retain(|it| it.strong_count() > 0);
    registered.push(Arc::downgrade(holder) as _);
}

extern "C" fn at_exit() {
    let Some(registered) = REGISTERED.try_lock_for(LOCK_PATIENCE) else { return };
    // Leaked, since dropping the last reference would call a CUDA driver that may have shut down.
    let holders = &*registered.iter().rev().filter_map(Weak::upgrade).collect::<Vec<_>>().leak();
    drop(registered);
    if holders.iter().any(|holder| holder.may_hold_any()) {
        // On a new thread, because this one's thread-locals are gone, and a log's subscriber may need them.
        let deliver = move || holders.iter().for_each(|holder| holder.deliver());
        match os::spawn("gdrt-exit", deliver) {
            Ok(thread) => _ = thread.join(),
            Err(_) => deliver(),
        }
    }
}
