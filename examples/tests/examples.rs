//! Runs the examples, which `cargo test` builds beside this test.

use std::env;
use std::io::{self, Write};
use std::process::{Command, Output};

fn run(example: &str, arguments: &[&str]) -> Output {
    let test = env::current_exe().unwrap();
    let program = test.ancestors().nth(2).unwrap().join("examples").join(example);
    let output = Command::new(&program).args(arguments).env("GDRT_SECRET", "the secret of the example tests").output();
    output.unwrap_or_else(|error| panic!("{}: {error}; run \"cargo build --examples\"", program.display()))
}

fn stdout_of(example: &str, arguments: &[&str]) -> String {
    let output = run(example, arguments);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn has_gpu() -> bool {
    let (found, required) = (gpu_kit::device_count() > 0, env::var("TEST_REQUIRE").unwrap_or_default());
    assert!(found || required.is_empty(), "TEST_REQUIRE is {required}, but there is no GPU");
    found
}

#[test]
fn hello_delivers_its_greeting() {
    if !has_gpu() {
        assert_eq!(run("hello", &[]).status.code(), Some(1), "with no GPU it reports an error, and does not panic");
        // Not `eprintln!`, which the harness hides when a test passes.
        return writeln!(io::stderr(), "skipped hello's transfer: no GPU").unwrap();
    }
    let stdout = stdout_of("hello", &[]);
    assert!(stdout.contains("received \"hello from the GPU\": 18 bytes by "), "{stdout}");
    assert!(stdout.contains("not gdr: "), "{stdout}");
}

#[test]
fn ping_pong_reports_each_size() {
    let memory = if has_gpu() { "device memory" } else { "host memory" };
    let stdout = stdout_of("ping_pong", &[]);
    let lines: Vec<_> = stdout.lines().collect();
    assert_eq!((lines[0], lines.len()), (memory, 4), "{stdout}");
    for (line, bytes) in lines[1..].iter().zip([8, 4096, 1 << 20]) {
        assert!(line.contains(&format!("one way: {bytes} bytes by ")), "{stdout}");
    }
}

#[test]
fn the_cache_outlives_a_decoder_that_dies() {
    if !has_gpu() {
        return writeln!(io::stderr(), "skipped kv_cache: no GPU").unwrap();
    }
    let stdout = stdout_of("kv_cache", &[]);
    let count = |words| stdout.lines().filter(|line| line.contains(words)).count();
    assert_eq!(["has all its pages", "was fetched", "was lost"].map(count), [2, 2, 1], "{stdout}");
    assert!(stdout.ends_with("64 of 64 pages are free\n"), "{stdout}");
}

#[test]
fn pages_reports_gets_and_puts() {
    if !has_gpu() {
        return writeln!(io::stderr(), "skipped pages: no GPU").unwrap();
    }
    let stdout = stdout_of("pages", &["1", "16"]);
    assert_eq!(stdout.lines().filter(|line| line.contains("65536 bytes by ")).count(), 2, "{stdout}");
}

#[test]
fn layouts_reports_each_shape() {
    let stdout = stdout_of("layouts", &["1", "16"]);
    let lines: Vec<_> = stdout.lines().skip(1).collect();
    assert_eq!(lines.len(), 3, "{stdout}");
    for (line, bytes) in lines.iter().zip([16 << 15, 16 << 12, 128 << 10]) {
        assert!(line.contains(&format!(": {bytes} bytes by ")), "{stdout}");
    }
}
