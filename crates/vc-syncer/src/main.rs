//! The `vc-syncer` binary.

fn main() -> std::process::ExitCode {
    vc_syncer::main()
}
