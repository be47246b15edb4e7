//! A peer on this host. It hands over its address, which holds a secret, through a pipe.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use anyhow::{Context as _, Result, ensure};
use gdr_transport::{Address, Context, Endpoint};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::conversation;
use crate::gpu::Gpu;
use crate::log;

const MAX_LINE: u64 = 16 << 10;
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_POLL: Duration = Duration::from_millis(2);

pub struct SecondProcess {
    child: Child,
    peer: Option<Endpoint>,
}

impl SecondProcess {
    pub fn start(context: &Context, gpu: Option<usize>, verbosity: u8) -> Result<Self> {
        let mut child = Command::new(env::current_exe().context("cannot find this program")?)
            .args(["doctor", "--second-process"])
            .args(gpu.map(|ordinal| format!("--device={ordinal}")))
            .args(iter::repeat_n("-v", verbosity.into()))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a second process")?;
        let mut output = BufReader::new(child.stdout.take().expect("it is piped").take(MAX_LINE));
        let (mut second, mut line) = (Self { child, peer: None }, String::new());
        output.read_line(&mut line).context("cannot hear from the second process")?;
        ensure!(!line.is_empty(), "the second process ended before it could be reached");
        let peer = context.connect_to(&Address::from_hex(line.trim())?);
        second.peer = Some(peer.context("cannot connect to a second process")?);
        Ok(second)
    }

    pub fn peer(&self) -> &Endpoint {
        self.peer.as_ref().expect("connected in `start`")
    }
}

impl Drop for SecondProcess {
    /// Lets it end by itself if it can, since a kill could take other clients of MPS down with it.
    fn drop(&mut self) {
        if let Some(peer) = self.peer.take() {
            let _ = peer.close();
            let deadline = Instant::now() + EXIT_TIMEOUT;
            while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(EXIT_POLL);
            }
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The second process's `main`.
pub fn serve(gpu: Option<&Gpu>) -> Result<()> {
    // If the parent is already dead, the write below fails.
    set_parent_process_death_signal(Some(Signal::KILL)).context("cannot tie this process to its parent")?;
    // The first process has already warned about the same settings.
    let context = log::muted(Context::new)?;
    writeln!(io::stdout(), "{}", context.address()?.to_hex())?;
    let greeting = context.any_source().mask(0).probe()?;
    conversation::answer(&context.endpoint(greeting.peer())?, gpu)
}
