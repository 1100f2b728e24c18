//! The `kubean-infomanifest` binary.

fn main() -> std::process::ExitCode {
    kubean_infomanifest::main()
}
