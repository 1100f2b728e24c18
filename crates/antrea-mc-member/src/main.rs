//! The `antrea-mc-member` binary.

fn main() -> std::process::ExitCode {
    antrea_mc_member::main()
}
