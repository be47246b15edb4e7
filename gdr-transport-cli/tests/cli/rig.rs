//! Starting `gdrt bench` and reading what it printed.

use std::env;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

/// Every run pins itself to the same two cores, so tests take turns.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `gdrt bench ARGUMENTS`, with none of the caller's settings.
pub fn bench(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gdrt"));
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"GDRT_")) {
        command.env_remove(name);
    }
    command.arg("bench").args(arguments.split_whitespace()).env("GDRT_SECRET", "the secret of the gdrt tests");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The same, where no driver shows a GPU.
pub fn bench_without_gpu(arguments: &str) -> Command {
    let mut command = bench(arguments);
    command.env("CUDA_VISIBLE_DEVICES", "").env("CUDA_STAND_IN_GPUS", "none");
    command
}

pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

/// A process that is killed if the test fails first.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Starts `command`, which has `--listen`, and returns its address too.
    pub fn listener(command: &mut Command) -> (Self, String) {
        let mut running = Self::start(command);
        let line = first_line(running.0.stderr.as_mut().unwrap());
        let address = line.strip_prefix("listening at ").unwrap_or_else(|| panic!("{line}")).to_owned();
        (running, address)
    }

    pub fn finish(mut self) -> Outcome {
        let (stdout, stderr) = (self.0.stdout.take(), self.0.stderr.take());
        let (stdout, stderr) = std::thread::scope(|scope| {
            let stderr = scope.spawn(|| read_all(stderr));
            (read_all(stdout), stderr.join().unwrap())
        });
        Outcome { code: self.0.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Reads a line, and nothing past it.
pub fn first_line(pipe: impl Read) -> String {
    BufReader::with_capacity(1, pipe).lines().next().expect("a line").unwrap()
}

fn read_all(pipe: Option<impl Read>) -> String {
    pipe.map_or_else(String::new, |pipe| std::io::read_to_string(pipe).unwrap())
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// Checks that it failed with exactly one error, which mentions `cause`.
    #[track_caller]
    pub fn failed_with(&self, cause: &str) {
        let errors: Vec<_> = self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(matches!(self.code, Some(1 | 2)), "{self:#?}");
        assert!(matches!(errors[..], [error] if error.contains(cause)), "expected {cause:?} in {self:#?}");
    }

    /// The rows of a successful run with `--format json`, of which there is at least one.
    #[track_caller]
    pub fn rows(&self) -> Vec<Value> {
        assert!(self.code == Some(0) && !self.stdout.is_empty(), "{self:#?}");
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
