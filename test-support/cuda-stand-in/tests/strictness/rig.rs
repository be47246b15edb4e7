//! Starts the running test again, in a process that loads the stand-in.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs, thread};

use rustix::process::{Resource, Rlimit, setrlimit};

const ROLE: &str = "STRICTNESS_ROLE";
const FINISHED: &str = "the test's body ran to its end";

pub const MIB: usize = 1 << 20;

/// Names without the `CUDA_STAND_IN_` prefix, and their values.
pub type Settings<'a> = &'a [(&'a str, &'a str)];

fn driver_folder() -> PathBuf {
    let library = env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
    let folder = library.with_file_name("stand-in");
    fs::create_dir_all(&folder).unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        let linked = std::os::unix::fs::symlink(Path::new("../libcuda_stand_in.so"), folder.join(name));
        assert!(linked.err().is_none_or(|error| error.kind() == ErrorKind::AlreadyExists));
    }
    folder
}

pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// The current test, to be run in `role`.
pub fn again(role: &str, settings: Settings) -> Command {
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &test, "--nocapture"]).env(ROLE, role).env("LD_LIBRARY_PATH", driver_folder());
    if self::role().is_none() {
        for (name, _) in env::vars().filter(|(name, _)| name.starts_with("CUDA_STAND_IN_")) {
            command.env_remove(name);
        }
        command.env("CUDA_STAND_IN_MACHINE", format!("{test} {}", std::process::id()));
    }
    command.envs(settings.iter().map(|(name, value)| (format!("CUDA_STAND_IN_{name}"), value)));
    command
}

/// Runs `body` in a new process, and returns how that ended. In the new process it returns `None`.
fn isolated(settings: Settings, body: impl FnOnce()) -> Option<Output> {
    if role().is_none() {
        return Some(again("test", settings).output().unwrap());
    }
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    body();
    println!("{FINISHED}");
    None
}

pub fn passes(settings: Settings, body: impl FnOnce()) {
    if let Some(output) = isolated(settings, body) {
        let finished = String::from_utf8_lossy(&output.stdout).contains(FINISHED);
        assert!(output.status.success() && finished, "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    }
}

pub fn dies(signal: i32, message: &str, body: impl FnOnce()) {
    if let Some(output) = isolated(&[], body) {
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.signal() == Some(signal) && said.contains(message), "{}: {said}", output.status);
    }
}
