//! The `vc-syncer` binary.

// Every reconcile builds and drops trees of JSON, on which glibc's allocator spent 30% of the CPU.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    vc_syncer::main()
}
