//! The suite's program. Cargo builds it both as a binary and as a test, so its code is in the library, which is built once.

fn main() -> std::process::ExitCode {
    conformance::main()
}
