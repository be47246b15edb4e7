//! The library's `tracing` events as records for `logging`.

use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

use crate::error::OrRaise;
use crate::process::Process;

/// Whether each transfer is logged. Other events are rare, so all go to Python, whose levels can change at any time.
static TRACES: AtomicBool = AtomicBool::new(false);

#[pyfunction]
pub fn start_log(traces: bool) {
    static START: Once = Once::new();
    let traced = TRACES.swap(traces, Relaxed);
    START.call_once(|| _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Forward)));
    if traced != traces {
        tracing::callsite::rebuild_interest_cache();
    }
}

/// The level in `logging` that `GDRT_LOG` names.
#[pyfunction]
pub fn level_in_environment(py: Python<'_>) -> PyResult<u8> {
    gdr_transport::log_level(None).map(number).or_raise(py)
}

fn number(level: LevelFilter) -> u8 {
    match level {
        LevelFilter::TRACE => 5,
        LevelFilter::DEBUG => 10,
        LevelFilter::INFO => 20,
        LevelFilter::WARN => 30,
        LevelFilter::ERROR => 40,
        _ => 60,
    }
}

fn filter() -> LevelFilter {
    if TRACES.load(Relaxed) { LevelFilter::TRACE } else { LevelFilter::DEBUG }
}

struct Forward;

impl<S: Subscriber> Layer<S> for Forward {
    fn enabled(&self, metadata: &Metadata<'_>, _: layer::Context<'_, S>) -> bool {
        metadata.is_event() && *metadata.level() <= filter()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(filter())
    }

    fn on_event(&self, event: &Event<'_>, _: layer::Context<'_, S>) {
        let mut text = String::new();
        _ = DefaultFields::new().format_fields(Writer::new(&mut text), event);
        Process::get().chores.log(number((*event.metadata().level()).into()), text);
    }
}
