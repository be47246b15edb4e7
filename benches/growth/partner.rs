//! The other of the two processes, which run the same code in step.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, Result, ensure};
use gdr_transport::{Address, Context};

const AS_PARTNER: &str = "--as-partner";

pub struct Partner {
    /// `None` in the process that was started by the other.
    child: Option<Child>,
    from: Box<dyn BufRead>,
    to: Box<dyn Write>,
}

impl Partner {
    /// Also gives the user's arguments, which are the same for both.
    pub fn start_or_join() -> Result<(Self, Vec<String>)> {
        let mut arguments: Vec<_> = std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()).collect();
        if arguments.pop_if(|last| last == AS_PARTNER).is_some() {
            return Ok((
                Self { child: None, from: Box::new(io::stdin().lock()), to: Box::new(io::stdout()) },
                arguments,
            ));
        }
        let mut command = Command::new(std::env::current_exe()?);
        let mut child =
            command.args(&arguments).arg(AS_PARTNER).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (from, to) = child.stdout.take().zip(child.stdin.take()).context("the partner has no pipes")?;
        Ok((Self { child: Some(child), from: Box::new(BufReader::new(from)), to: Box::new(to) }, arguments))
    }

    pub fn leads(&self) -> bool {
        self.child.is_some()
    }

    /// The address of the partner's counterpart of `context`.
    pub fn swap_address(&mut self, context: &Context) -> Result<Address> {
        Ok(Address::from_hex(&self.swap(&context.address()?.to_hex())?)?)
    }

    /// Waits until the partner has come this far.
    pub fn meet(&mut self) -> Result<()> {
        self.swap("").map(drop)
    }

    pub fn finish(self) -> Result<()> {
        let Some(mut child) = self.child else { return Ok(()) };
        let status = child.wait()?;
        ensure!(status.success(), "the partner ended with {status}");
        Ok(())
    }

    pub fn swap(&mut self, ours: &str) -> Result<String> {
        writeln!(self.to, "{ours}")?;
        let mut theirs = String::new();
        ensure!(self.from.read_line(&mut theirs)? > 0, "the partner has gone");
        Ok(theirs.trim_end().to_owned())
    }
}
