//! The library's events, as lines on standard error or calls of the program's callback.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::RwLock;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};

use crate::boundary::{Failure, Result, call, one_line};
use crate::status::{GDRT_ERROR_CONFIG, gdrt_status};

/// How much is logged: a `GDRT_LOG_*`. Each level includes those before it.
pub type gdrt_log_level = u32;
/// Nothing.
pub const GDRT_LOG_OFF: gdrt_log_level = 0;
/// Errors.
pub const GDRT_LOG_ERROR: gdrt_log_level = 1;
/// Lost peers, failed paths and misspelt variables. This is the default.
pub const GDRT_LOG_WARN: gdrt_log_level = 2;
/// Notices.
pub const GDRT_LOG_INFO: gdrt_log_level = 3;
/// Connections and set-up.
pub const GDRT_LOG_DEBUG: gdrt_log_level = 4;
/// Every transfer, with its path.
pub const GDRT_LOG_TRACE: gdrt_log_level = 5;

/// Takes one line, without a newline, that is valid during the call.
///
/// It runs on any thread, on several at once, and under the library's locks: it must not call the library.
pub type gdrt_log_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, level: gdrt_log_level, line: *const c_char)>;

const VARIABLE: &str = "GDRT_LOG";

/// By level, with the ways in which people spell it.
const LEVELS: [(LevelFilter, &[&str]); 6] = [
    (LevelFilter::OFF, &["off", "none", "no", "false", "quiet", "0"]),
    (LevelFilter::ERROR, &["error", "errors", "err", "1"]),
    (LevelFilter::WARN, &["warn", "warning", "warnings", "2"]),
    (LevelFilter::INFO, &["info", "3"]),
    (LevelFilter::DEBUG, &["debug", "4"]),
    (LevelFilter::TRACE, &["trace", "all", "5"]),
];

static LEVEL: AtomicU32 = AtomicU32::new(GDRT_LOG_WARN);
static PROGRAM_CHOSE_LEVEL: AtomicBool = AtomicBool::new(false);
/// The callback, and the address of its `user`.
static CALLBACK: RwLock<(gdrt_log_callback, usize)> = RwLock::new((None, 0));

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Sends the whole process's log to `callback`, or to standard error again if that is NULL.
///
/// On return the previous callback is no longer running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_set_log_callback(callback: gdrt_log_callback, user: *mut c_void) -> gdrt_status {
    call(|| {
        *CALLBACK.write() = (callback, user.expose_provenance());
        Ok(())
    })
}

/// Sets the whole process's log level, overriding the `GDRT_LOG` variable.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_set_log_level(level: gdrt_log_level) -> gdrt_status {
    call(|| {
        if level > GDRT_LOG_TRACE {
            return Err(Failure::invalid(format_args!("{level} is not a GDRT_LOG_* level")));
        }
        PROGRAM_CHOSE_LEVEL.store(true, Relaxed);
        set_level(level);
        Ok(())
    })
}

#[inline]
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

pub(crate) fn is_its_setting(name: &str) -> bool {
    matches!(&*tidy(name).replace('-', "_"), "gdrt_log" | "log")
}

/// Starts logging for a new context, whose config may have given a level.
pub(crate) fn configure(setting: Option<&str>) -> Result {
    if let Some(text) = setting {
        set_level(parse(text)?);
        PROGRAM_CHOSE_LEVEL.store(true, Relaxed);
    } else if !PROGRAM_CHOSE_LEVEL.load(Relaxed) {
        set_level(parse(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())?);
    }
    Ok(())
}

fn tidy(text: &str) -> String {
    text.trim().trim_matches(['"', '\'']).trim().to_lowercase()
}

fn parse(text: &str) -> Result<gdrt_log_level> {
    let word = tidy(text);
    let level = LEVELS.iter().position(|(_, spellings)| spellings.contains(&&*word));
    level.map(|level| level as gdrt_log_level).or(word.is_empty().then_some(GDRT_LOG_WARN)).ok_or_else(|| {
        let text = format_args!("{VARIABLE} is {text:?}; expected off, error, warn, info, debug or trace");
        Failure::new(GDRT_ERROR_CONFIG, text)
    })
}

fn set_level(level: gdrt_log_level) {
    static START: Once = Once::new();
    let before = LEVEL.swap(level, Relaxed);
    START.call_once(|| drop(tracing::subscriber::set_global_default(Logger)));
    if before != level {
        tracing::callsite::rebuild_interest_cache();
    }
}

fn filter() -> LevelFilter {
    LEVELS[LEVEL.load(Relaxed) as usize].0
}

struct Logger;

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= filter()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(filter())
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line::default();
        event.record(&mut line);
        let line = one_line((line.message + &line.fields).trim_start());
        let level = LEVELS.iter().position(|(filter, _)| filter == event.metadata().level()).unwrap_or_default();

        let sink = CALLBACK.read();
        if let (Some(callback), user) = *sink {
            IN_CALLBACK.set(true);
            // SAFETY: the program vouched for the callback and its `user`, and the lock keeps them in force.
            unsafe { callback(std::ptr::with_exposed_provenance_mut(user), level as gdrt_log_level, line.as_ptr()) };
            IN_CALLBACK.set(false);
        } else {
            // One write, so that the lines of ranks that share a terminal do not mix.
            let (process, name) = (std::process::id(), LEVELS[level].1[0]);
            let line = format!("gdr-transport[{process}]: {name}: {}\n", line.to_string_lossy());
            _ = io::stderr().write_all(line.as_bytes());
        }
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[derive(Default)]
struct Line {
    message: String,
    fields: String,
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}
