//! `gdrt run`: starts the ranks of a job on this machine, and ends them together.

mod job;
mod signals;

use std::ffi::OsString;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context as _, Result};
use job::Job;
use rustix::rand::{GetRandomFlags, getrandom};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    ranks: u32,

    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, num_args = 1..)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // In the environment, which other users cannot read, where they can a command line.
    let (root, secret) = (format!("@gdrt-run-{}", random_word()?), random_word()?);
    let mut job = Job::new()?;
    for rank in 0..args.ranks {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.env("GDRT_ROOT", &root).env("GDRT_ROOT_SECRET", &secret).env_remove("GDRT_LAUNCHER");
        command.env("GDRT_RANK", rank.to_string()).env("GDRT_WORLD_SIZE", args.ranks.to_string());
        if !job.start(command) {
            break;
        }
    }
    job.finish()
}

fn random_word() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot get random numbers")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
