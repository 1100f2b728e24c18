//! The `ingress-controller` binary.

fn main() -> std::process::ExitCode {
    ingress_controller::main()
}
