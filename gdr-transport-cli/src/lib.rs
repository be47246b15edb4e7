//! The `gdrt` command as a function, for its own program and for the Python package. It is no stable interface.

mod affinity;
mod bench;
mod doctor;
mod gpu;
mod greeting;
mod log;
mod run;
mod second_process;
mod storage;
mod waiting;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};

/// CUDA-aware point-to-point messaging
#[derive(Debug, Parser)]
#[command(name = "gdrt", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Log the library's events to standard error; repeat for more
    #[arg(short, long, action = ArgAction::Count, global = true)]
    verbose: u8,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measure latency and bandwidth between two processes, and show the path taken
    Bench(bench::Args),
    /// Start the ranks of a job on this machine
    Run(run::Args),
    /// Try CUDA IPC, GPUDirect RDMA and GDRCopy on this host, and say what is in their way
    Doctor(doctor::Args),
}

/// Runs the command, once in a process. `arguments` begin with the program's name.
///
/// `launcher` is the command line that starts `gdrt` again, if this process's executable alone does not.
pub fn run(mut arguments: Vec<OsString>, launcher: Option<Vec<OsString>>) -> ExitCode {
    second_process::LAUNCHER.get_or_init(|| launcher.unwrap_or_default());
    run::respell_np(&mut arguments);
    let Cli { command, verbose } = Cli::parse_from(arguments);
    let outcome = match command {
        Command::Bench(args) => bench::run(&args, verbose),
        Command::Run(args) => run::run(&args),
        Command::Doctor(args) => doctor::run(&args, verbose),
    };
    outcome.unwrap_or_else(|error| {
        log::note(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
