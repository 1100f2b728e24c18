//! The `antrea-mc-leader` binary.

fn main() -> std::process::ExitCode {
    antrea_mc_leader::main()
}
