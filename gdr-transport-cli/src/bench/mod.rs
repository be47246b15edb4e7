//! `gdrt bench`: latency and bandwidth between two processes. `docs/bench.md` describes the method.

mod args;
mod control;
mod measure;
mod output;
mod pattern;
mod plan;
mod roles;
mod route;
mod samples;
mod second_process;
mod side;
mod slots;
mod storage;

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use gdr_transport::{Context, ErrorKind};

pub use args::Args;
use control::Control;
use plan::Rank;
use second_process::SecondProcess;
use side::Side;

use crate::log::{self, note};

pub fn run(args: &Args, verbosity: u8) -> Result<ExitCode> {
    log::start(verbosity, if args.second_process || args.listen.is_some() { "DST" } else { "SRC" });
    if args.second_process {
        return Ok(second_process::serve(|peer| roles::follow(Control { peer, rank: Rank::Destination }, |_| ())));
    }
    let context = Context::new()?;
    match (&args.listen, &args.connect) {
        (Some(address), _) => listen(&context, address),
        (_, Some(address)) => connect(&context, address, args),
        _ => with_second_process(&context, args, verbosity),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn with_second_process(context: &Context, args: &Args, verbosity: u8) -> Result<()> {
    let side = Side::new(args.wish(Rank::Source))?;
    let mut second = SecondProcess::start(verbosity)?;
    let peer = second.connect(context)?;
    let ours = roles::lead(Control { peer: &peer, rank: Rank::Source }, &side, args);
    // Closing lets it end by itself, where a kill could take other clients of MPS down with it.
    let closed = peer.close();
    let theirs = second.finish();
    match ours {
        Err(error) if !blames_peer(&error) => Err(error),
        ours => theirs.and(ours).and(closed.map_err(Into::into)),
    }
}

fn connect(context: &Context, address: &str, args: &Args) -> Result<()> {
    let side = Side::new(args.wish(Rank::Source))?;
    let peer = context.connect(address)?;
    sharing_errors(Control { peer: &peer, rank: Rank::Source }, |control| roles::lead(control, &side, args))
}

fn listen(context: &Context, address: &str) -> Result<()> {
    let listener = context.listen(address)?;
    note(format_args!("listening at {}", listener.local_addr()));
    let peer = listener.accept()?;
    drop(listener);
    sharing_errors(Control { peer: &peer, rank: Rank::Destination }, |control| {
        roles::follow(control, |summary| note(format_args!("this side uses {}", summary.description)))
    })
}

/// Runs one side so that, whichever fails, the users of both see the cause.
fn sharing_errors(control: Control<'_>, role: impl FnOnce(Control<'_>) -> Result<()>) -> Result<()> {
    role(control).map_err(|error| {
        if blames_peer(&error) {
            return control.recv_failure().map_or(error, |text| anyhow!("the other side: {text}"));
        }
        control.send_failure(&format!("{error:#}"));
        error
    })
}

/// Whether the error only says that the other side failed, which knows the cause.
fn blames_peer(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<gdr_transport::Error>().map(gdr_transport::Error::kind);
    matches!(kind, Some(ErrorKind::Closed | ErrorKind::PeerLost | ErrorKind::PeerFailed))
}
