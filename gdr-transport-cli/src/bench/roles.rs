//! The conversation of a run: the source names a size, both measure it, and so on until the source says stop.

use std::io;

use anyhow::{Context as _, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::args::Args;
use super::control::Control;
use super::measure::Session;
use super::output::Row;
use super::plan::{Place, Rank, Size};
use super::route::Route;
use super::side::{Side, Summary};
use crate::log::{note, printable};

/// The first word of a run. The last byte changes whenever the conversation does.
const GREETING: u64 = u64::from_be_bytes(*b"bench\0\0\x01");

/// Runs the source's half and prints the rows.
pub fn lead(control: Control<'_>, side: &Side, args: &Args) -> Result<()> {
    control.send_word(GREETING)?;
    control.send(&args.wish(Rank::Destination))?;
    let (ours, theirs): (_, Summary) = (&side.summary, control.recv()?);
    if ours.description == theirs.description {
        note(format_args!("both sides use {}", ours.description));
    } else {
        note(format_args!("SRC uses {}\nDST uses {}", ours.description, printable(&theirs.description)));
    }
    let allocators = [ours.allocator, theirs.allocator];
    let time_copy = allocators.iter().all(|allocator| allocator.place() == Place::Device);

    let mut session = Session::start(control, side)?;
    let progress = progress_bar(args.sizes.len());
    for (index, &size) in args.sizes.iter().enumerate() {
        control.send(&Some(size))?;
        let announce = |phase: &str| progress.set_message(format!("{} bytes: {phase}", size.bytes()));
        let mut figures = session.measure(size, time_copy, announce)?;
        let (route, window_route) = control.recv()?;
        figures.route = Route::agreed(figures.route, route);
        figures.window_route = Route::agreed(figures.window_route, window_route);

        let row = Row::new(size, figures, control.peer.link(), allocators);
        match progress.suspend(|| row.write(args.format, index == 0, io::stdout())) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written.context("cannot write to standard output")?,
        }
        progress.inc(1);
    }
    control.send(&None::<Size>)
}

/// Runs the destination's half, calling `chosen` once it knows which memory it uses.
pub fn follow(control: Control<'_>, chosen: impl FnOnce(&Summary)) -> Result<()> {
    ensure!(control.recv_word()? == GREETING, "the other side is not this version of gdrt bench");
    let side = Side::new(control.recv()?)?;
    chosen(&side.summary);
    control.send(&side.summary)?;

    let mut session = Session::start(control, &side)?;
    while let Some(size) = control.recv()? {
        let figures = session.measure(size, false, |_| ())?;
        control.send(&(figures.route, figures.window_route))?;
    }
    Ok(())
}

/// Drawn only on a terminal, and only between phases: a ticking thread would disturb the measurement.
fn progress_bar(sizes: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} {wide_msg}").expect("the template is valid");
    ProgressBar::new(sizes as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}
