//! The `cloudmap-mcs` binary.

fn main() -> std::process::ExitCode {
    cloudmap_mcs::main()
}
