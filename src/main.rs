//! The `rhizo` command.

fn main() -> std::process::ExitCode {
    rhizo::cli::main()
}
