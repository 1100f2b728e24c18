//! The `vn-agent` binary.

fn main() -> std::process::ExitCode {
    vc_syncer::agent::main()
}
