//! The context, which owns every other handle.

use std::any::Any;
use std::ffi::{CString, c_char};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::Arc;

use gdr_transport::{Buffer, CompletionQueue, Context, ErrorKind, PeerId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::arguments::{output, required, text};
use crate::boundary::{Failure, Result, call, call_or, one_line};
use crate::endpoint::gdrt_endpoint;
use crate::growable::{self, Growable};
use crate::status::{GDRT_ERROR_CONFIG, gdrt_status};
use crate::wait_set::WaitSet;
use crate::{log, table};

/// Settings for a new context.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gdrt_config {
    /// `sizeof(gdrt_config)`.
    pub size: usize,
    /// NULL, or a list that ends in NULL of strings such as "GDRT_PATHS=staged,host". They override the variables.
    pub settings: *const *const c_char,
}

// SAFETY: a size and a pointer.
unsafe impl Growable for gdrt_config {
    const NAME: &str = "gdrt_config";
    const FIRST_SIZE: usize = 16;
}

/// One matching domain: messages from all its peers meet its receives here.
pub struct gdrt_context {
    pub(crate) home: Arc<Home>,
    pub(crate) any_source: gdrt_endpoint,
    settings: StringList,
}

/// What a context shares with its handles. They refer to each other until `gdrt_context_destroy` empties this.
pub(crate) struct Home {
    pub context: Context,
    pub endpoints: Mutex<FxHashMap<PeerId, Arc<gdrt_endpoint>>>,
    /// By address.
    pub buffers: Mutex<FxHashMap<usize, Buffer>>,
    /// Queues that no thread is now using to wait for requests.
    pub spare_queues: Mutex<Vec<CompletionQueue>>,
    /// The long arrays that `gdrt_wait_any` remembers, oldest first.
    pub wait_sets: Mutex<Vec<Arc<WaitSet>>>,
    /// Listeners, queues, regions and worlds, by address.
    children: Mutex<FxHashMap<usize, Arc<dyn Any + Send + Sync>>>,
}

impl Home {
    /// Keeps `child` until it is disowned or the context is destroyed.
    pub fn adopt<T: Any + Send + Sync>(&self, child: T) -> *mut T {
        let child = Arc::new(child);
        let pointer = Arc::as_ptr(&child).cast_mut();
        self.children.lock().insert(pointer.addr(), child);
        pointer
    }

    pub fn disown<T>(&self, child: *mut T) {
        // Dropping it may block, so that happens after the lock is released.
        let child = self.children.lock().remove(&child.addr());
        drop(child);
    }

    fn clear(self: &Arc<Self>) {
        // Closing would wait in vain for claimed messages to be received.
        table::discard_messages(self);
        drop(take(&self.children));
        if let Err(error) = self.context.close() {
            tracing::error!(%error, "destroying the context");
        }
        table::discard_requests(self);
        table::discard_channels(self);
        drop((take(&self.endpoints), take(&self.buffers)));
    }
}

fn take<T: Default>(shared: &Mutex<T>) -> T {
    mem::take(&mut shared.lock())
}

/// Strings in the shape of `environ`.
struct StringList {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl StringList {
    fn new(strings: Vec<CString>) -> Self {
        Self { pointers: strings.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect(), _strings: strings }
    }
}

impl gdrt_config {
    /// # Safety
    /// `settings` is as the header describes it, during `'a`.
    unsafe fn pairs<'a>(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let mut pairs = Vec::new();
        // SAFETY: the loop stops at the NULL that ends the list.
        while !self.settings.is_null() && !unsafe { *self.settings.add(pairs.len()) }.is_null() {
            // SAFETY: every earlier entry is a C string.
            let setting = unsafe { text(*self.settings.add(pairs.len()), "config->settings") }?;
            // By its index, since the text may be a secret.
            let malformed =
                || Failure::new(GDRT_ERROR_CONFIG, format_args!("config->settings[{}] is not NAME=value", pairs.len()));
            pairs.push(setting.split_once('=').ok_or_else(malformed)?);
        }
        Ok(pairs)
    }
}

/// Makes a context from the defaults, then the `GDRT_*` variables, then `config`.
///
/// It does not start CUDA. If this thread has a CUDA context, it loads the library's kernels into that, and the driver
/// may first wait for running ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_context_create(
    config: *const gdrt_config,
    out: Option<&mut MaybeUninit<*mut gdrt_context>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null_mut())?;
        // SAFETY: the C contract.
        let settings = unsafe { growable::read(config)?.pairs() }?;
        log::configure(settings.iter().rfind(|(name, _)| log::is_its_setting(name)).map(|(_, value)| *value))?;
        let context = settings.iter().fold(Context::builder(), |it, (name, value)| it.set(name, value)).build()?;

        let in_force = context.settings().iter().map(|it| one_line(&format!("{}={}", it.name(), it.value()))).collect();
        let (endpoints, buffers, spare_queues, wait_sets, children) = Default::default();
        let home = Arc::new(Home { context, endpoints, buffers, spare_queues, wait_sets, children });
        let any_source = gdrt_endpoint::any_source(&home);
        *out = Box::into_raw(Box::new(gdrt_context { home, any_source, settings: StringList::new(in_force) }));
        Ok(())
    })
}

/// Stops accepting and closes every endpoint, but frees nothing.
///
/// Other threads' sends, receives, probes, accepts, barriers and waits on queues return, so that they can be joined
/// before the context is destroyed. It fails if anything that was sent had to be given up.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_context_close(context: Option<&gdrt_context>) -> gdrt_status {
    call(|| Ok(required(context, "context")?.home.context.close()?))
}

/// Closes the context and frees it, with its endpoints, listeners, worlds, queues, requests, messages, channels,
/// halo exchanges and memory.
///
/// What was sent is still delivered. NULL is ignored, and so is a context that was inherited through `fork`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_context_destroy(context: *mut gdrt_context) {
    call_or((), || {
        // SAFETY: the C contract.
        let Some(home) = unsafe { context.as_ref() }.map(|it| Arc::clone(&it.home)) else { return Ok(()) };
        if !home.context.progress().is_err_and(|error| error.kind() == ErrorKind::Forked) {
            home.clear();
            // SAFETY: it came from `Box::into_raw`, and the caller has given it up.
            drop(unsafe { Box::from_raw(context) });
        }
        Ok(())
    });
}

/// Gives every setting in force, in the form of `gdrt_config.settings`, with the secret hidden.
///
/// The list lives as long as the context.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_context_settings(
    context: Option<&gdrt_context>,
    out: Option<&mut MaybeUninit<*const *const c_char>>,
) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null())?;
        *out = required(context, "context")?.settings.pointers.as_ptr();
        Ok(())
    })
}

/// Does the work that is ready, without waiting. Calling it is never required.
///
/// `worked`, which may be NULL, tells whether there was any.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_progress(context: Option<&gdrt_context>, worked: Option<&mut MaybeUninit<bool>>) -> gdrt_status {
    call(|| {
        let any = required(context, "context")?.home.context.progress()?;
        if let Some(worked) = worked {
            worked.write(any);
        }
        Ok(())
    })
}
