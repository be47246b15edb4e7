//! Runs one of the targets in `gdr-transport/src/fuzzing` under libFuzzer. `scripts/soak fuzz` builds and starts it.
//!
//! ```text
//! fuzz FOLDER/TARGET [OPTION...]      # seeds the corpus in that folder, and fuzzes
//! fuzz FOLDER/TARGET-crash-...        # runs an input that was saved
//! ```

#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
mod run {
    use std::path::PathBuf;
    use std::sync::LazyLock;
    use std::{env, fs};

    use gdr_transport::fuzzing::{TARGETS, Target, WatchedHeap};

    #[global_allocator]
    static HEAP: WatchedHeap = WatchedHeap;

    static TARGET: LazyLock<&Target> = LazyLock::new(|| {
        let path = PathBuf::from(env::args_os().nth(1).expect("a corpus or an input"));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let target = TARGETS.iter().find(|it| name.starts_with(it.name)).expect("a name that begins with a target's");
        for (number, seed) in target.seeds().iter().enumerate().filter(|_| path.is_dir()) {
            fs::write(path.join(format!("seed-{number}")), seed).expect("a corpus that can be written");
        }
        target
    });

    libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| { TARGET.check(input); });
}

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this build has no libFuzzer; run scripts/soak fuzz")
}
