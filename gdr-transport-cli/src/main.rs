//! `gdrt`, the command-line tool of gdr-transport.

fn main() -> std::process::ExitCode {
    gdr_transport_cli::run(std::env::args_os().collect(), None)
}
