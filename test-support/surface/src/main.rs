//! Compares the public surface with the record of what has been released. `scripts/surface` runs it.
//!
//! Each part of the surface is turned into *promises*: lines that stay the same for as long as old programs keep
//! working. So a recorded line that is gone is a break, and any other difference is an addition.

mod c;
mod command;
mod record;
mod rust;

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context as _, Result, bail, ensure};

use command::Gdrt;
use record::Record;

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (records, rustdoc_json, header, gdrt, adds) = match &arguments[..] {
        [records, json, header, gdrt] => (records, json, header, Gdrt(gdrt), false),
        [records, json, header, gdrt, flag] if flag == "--record" => (records, json, header, Gdrt(gdrt), true),
        _ => bail!("usage: surface RECORDS RUSTDOC_JSON HEADER GDRT [--record]"),
    };
    let doctor = gdrt.doctor()?;
    let parts = [
        ("rust.txt", rust::promises(rustdoc_json)?),
        ("c.txt", c::promises(header)?),
        ("options.txt", gdrt.options()?),
        ("output.txt", gdrt.fields(&doctor)?),
        ("settings.txt", command::settings(&doctor)?),
    ];
    let mut all_hold = true;
    for (name, promises) in parts {
        all_hold &= Record::read(&Path::new(records).join(name))?.compare(&promises, adds)?;
    }
    Ok(if all_hold { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The standard output of a command that must succeed.
fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
