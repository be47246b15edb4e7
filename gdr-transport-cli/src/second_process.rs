//! Starting the other side on this host.
//!
//! The second process writes to its standard output, a pipe to the first: one line with its address, which holds a
//! secret and so stays off command lines, and then, if it fails, why. Only the first process prints errors.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, ExitCode, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use anyhow::{Context as _, Result, anyhow, bail};
use gdr_transport::{Address, Context, Endpoint};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::log::{self, printable};

const ADDRESS_PREFIX: &str = "address ";
const MAX_LINE: u64 = 16 << 10;
const EXIT_TIMEOUT: Duration = Duration::from_secs(20);
const EXIT_POLL: Duration = Duration::from_millis(2);

/// The command line that starts `gdrt`. If it is empty, this process's executable does.
pub static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

/// The first process's handle on the second, which it outlives.
#[derive(Debug)]
pub struct SecondProcess {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl SecondProcess {
    /// Runs this program with `arguments` and `--second-process`.
    pub fn start(arguments: &[&str], verbosity: u8) -> Result<Self> {
        let (program, leading) = match LAUNCHER.get().and_then(|words| words.split_first()) {
            Some((program, leading)) => (program.into(), leading),
            None => (env::current_exe().context("cannot find this program")?, &[][..]),
        };
        let mut child = Command::new(program)
            .args(leading)
            .args(arguments)
            .arg("--second-process")
            .args(iter::repeat_n("-v", verbosity.into()))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the second process")?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, output })
    }

    pub fn connect(&mut self, context: &Context) -> Result<Endpoint> {
        let line = self.read_line()?;
        match line.strip_prefix(ADDRESS_PREFIX) {
            Some(address) => Ok(context.connect_to(&Address::from_hex(address)?)?),
            None => Err(failure(&line, self.wait()?)),
        }
    }

    /// Waits for the process to end, and returns its error if it had one. Close the connection first, which lets it
    /// end by itself: a kill could take other clients of MPS down with it.
    pub fn finish(mut self) -> Result<()> {
        let status = self.wait()?;
        if status.success() { Ok(()) } else { Err(failure(&self.read_line()?, status)) }
    }

    fn wait(&mut self) -> Result<ExitStatus> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while Instant::now() < deadline {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            thread::sleep(EXIT_POLL);
        }
        bail!("the second process did not end within {EXIT_TIMEOUT:?}")
    }

    fn read_line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        let mut bounded = self.output.by_ref().take(MAX_LINE);
        bounded.read_until(b'\n', &mut line).context("cannot hear from the second process")?;
        Ok(printable(&String::from_utf8_lossy(&line)))
    }
}

impl Drop for SecondProcess {
    fn drop(&mut self) {
        // Both do nothing if it has already been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn failure(text: &str, status: ExitStatus) -> anyhow::Error {
    if text.is_empty() { anyhow!("the second process ended with {status}") } else { anyhow!("second process: {text}") }
}

/// The second process's `main`: waits for the first to connect, and runs `body` on that connection.
pub fn serve(body: impl FnOnce(&Endpoint) -> Result<()>) -> ExitCode {
    let Err(error) = await_first_process().and_then(|peer| body(&peer)) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stdout(), "{}", printable(&format!("{error:#}")));
    ExitCode::FAILURE
}

fn await_first_process() -> Result<Endpoint> {
    // If the parent is already dead, the write below fails.
    set_parent_process_death_signal(Some(Signal::KILL)).context("cannot tie this process to its parent")?;
    // The first process has already warned about the same settings.
    let context = log::muted(Context::new)?;
    writeln!(io::stdout(), "{ADDRESS_PREFIX}{}", context.address()?.to_hex())?;
    let greeting = context.any_source().mask(0).probe()?;
    Ok(context.endpoint(greeting.peer())?)
}
