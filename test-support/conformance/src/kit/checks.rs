//! Assertions.

use std::fmt::{Debug, Display};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gdr_transport::{Error, ErrorKind, Request, Result, Transfer};

use crate::harness::RIG;

#[track_caller]
pub fn fails_with<T: Debug>(kind: ErrorKind, result: Result<T>) -> Error {
    match result {
        Err(error) if error.kind() == kind => error,
        other => panic!("expected an error of kind {kind:?}, but got {other:?}"),
    }
}

#[track_caller]
pub fn assert_mentions(text: impl Display, words: &[&str]) {
    let text = text.to_string();
    for word in words {
        assert!(text.contains(word), "{word:?} is missing from {text:?}");
    }
}

/// Waits for `condition`, with a limit that only a hang exceeds.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(Duration::from_secs(15), what, condition);
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let (start, limit) = (Instant::now(), RIG.allow(limit));
    while !condition() {
        assert!(start.elapsed() < limit, "not within {limit:?}: {what}");
        sleep(Duration::from_micros(500));
    }
}

/// The request's result. A hang fails here, with a line number, and not as the scenario's time-out.
#[track_caller]
pub fn finish<B>(request: Request<B>) -> Result<Transfer> {
    eventually("the request finishes", || request.is_finished());
    request.wait().0
}
