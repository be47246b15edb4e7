//! How the ranks of a job first find each other.
//!
//! A launcher tells a process its [`Seat`] and carries one [`Ticket`] for each rank. A rank collects only those of its
//! neighbours in a tree, so the launcher's work grows with the job, and not with its square.

mod callback;
mod detect;
mod root;
mod seat;
mod ticket;
mod venue;

use std::fmt;

pub(crate) use callback::introduce_by_callback;
use detect::Plan;
pub(crate) use seat::Seat;
use ticket::Ticket;

use super::Address;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Launcher {
    None,
    Root,
    Torchrun,
    Callback,
}

impl Launcher {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Root => "root",
            Self::Torchrun => "torchrun",
            Self::Callback => "callback",
        }
    }
}

pub(crate) struct Introduction {
    pub launcher: Launcher,
    pub seat: Seat,
    /// In the order of [`Seat::neighbours`].
    pub neighbours: Vec<Address>,
}

/// Hands `ours` to the launcher that started this process.
pub(crate) fn introduce(settings: &Settings, ours: &Address) -> Result<Introduction> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    match detect::plan(settings, &variable)? {
        Plan::Alone => {
            Ok(Introduction { launcher: Launcher::None, seat: Seat { rank: 0, size: 1 }, neighbours: vec![] })
        }
        Plan::Meet(meeting) => root::introduce(settings, &meeting, ours),
    }
}

fn cannot_join(kind: ErrorKind, why: impl fmt::Display) -> Error {
    Error::new(kind, format_args!("cannot join the job: {why}"))
}
