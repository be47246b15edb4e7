//! `gdrt doctor`: what works on this host, found by trying it. `docs/troubleshooting.md` describes the output.

mod conversation;
mod memory;
mod report;
mod survey;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};
use clap::builder::PossibleValuesParser;
use gdr_transport::Context;

use report::{FEATURES, Report};
use survey::Survey;

use crate::gpu::{self, Gpu};
use crate::log::{self, note};
use crate::second_process::{self, SecondProcess};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Exit with status 1 unless these features work
    #[arg(long, value_name = "FEATURE", value_delimiter = ',', value_parser = PossibleValuesParser::new(FEATURES))]
    require: Vec<String>,

    /// The GPU that this process sends from [default: 0]
    #[arg(long, value_name = "ORDINAL")]
    device: Option<usize>,

    /// Also check the way to a doctor on another host, which connects here
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "connect")]
    listen: Option<String>,

    /// Also check the way to a doctor on another host, which listens there
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,

    #[arg(long, hide = true)]
    second_process: bool,
}

pub fn run(args: &Args, verbosity: u8) -> Result<ExitCode> {
    log::start(verbosity, if args.second_process { "second" } else { "doctor" })?;
    // Having no GPU is a finding, but lacking the one that was asked for is a mistake.
    let gpu = args.device.map_or_else(|| Ok(Gpu::open(0).ok()), |ordinal| Gpu::open(ordinal).map(Some));
    if args.second_process {
        return Ok(second_process::serve(|peer| conversation::answer(peer, gpu.ok().flatten().as_ref())));
    }
    let (gpu, context) = (gpu?, Context::new()?);
    let remote = survey_other_host(&context, gpu.as_ref(), args)?;
    let local = survey_this_host(&context, gpu.as_ref(), verbosity);
    let report = Report::new(&context.diagnose()?, local, remote, &context.settings());

    let output = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        written => written.context("cannot write to standard output")?,
    }
    let complaints = report.complaints(&args.require);
    ensure!(complaints.is_empty(), "{}", complaints.join(". "));
    Ok(ExitCode::SUCCESS)
}

/// Each side surveys its own direction, the one that connected first.
fn survey_other_host(context: &Context, gpu: Option<&Gpu>, args: &Args) -> Result<Option<Survey>> {
    let (peer, survey) = if let Some(address) = &args.connect {
        let peer = context.connect(address)?;
        let survey = Survey::take(&peer, gpu, "the other doctor")?;
        conversation::answer(&peer, gpu)?;
        (peer, survey)
    } else if let Some(address) = &args.listen {
        let listener = context.listen(address)?;
        note(format_args!("listening at {}", listener.local_addr()));
        let peer = listener.accept()?;
        conversation::answer(&peer, gpu)?;
        let survey = Survey::take(&peer, gpu, "the other doctor")?;
        (peer, survey)
    } else {
        return Ok(None);
    };
    peer.close()?;
    Ok(Some(survey))
}

/// The second process takes the next GPU if there is one, as the next rank of a job would.
fn survey_this_host(context: &Context, gpu: Option<&Gpu>, verbosity: u8) -> Result<Survey> {
    let theirs = gpu.map(|gpu| gpu::count().map(|count| (gpu.ordinal() + 1) % count)).transpose()?;
    let place = theirs.map(|ordinal| format!(" on GPU {ordinal}")).unwrap_or_default();
    let mut second = SecondProcess::start(&["doctor", &format!("--device={}", theirs.unwrap_or(0))], verbosity)?;
    let peer = second.connect(context).context("cannot connect to a second process")?;
    let survey = Survey::take(&peer, gpu, &format!("a second process{place}"));
    let (closed, finished) = (peer.close(), second.finish());
    if let Err(error) = finished.and(closed.map_err(Into::into)) {
        tracing::warn!("{error:#}");
    }
    survey
}
