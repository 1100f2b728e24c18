//! Tells each of Kubean's manifests where the site's mirrors are, which job image to run, and
//! which versions are on site.
//!
//! ```text
//! manifests     ┐                      ┌▶ the global manifest
//! artifact sets ├─▶ Snapshot ─▶ plan ──┼▶ spec.localService
//! ConfigMaps    ┘                      └▶ status.localAvailable
//! ```
//!
//! This is the smallest operator, and the others use mc-runtime the same way. Read it
//! in this order:
//!
//! 1. `cli` hands mc-runtime one function, which serves a normal run, `--dry-run` and `diff`.
//! 2. `api` shrinks each watched object to a *projection*: only what is read of it.
//! 3. `snapshot` has the caches, and takes a snapshot of them.
//! 4. `plan` decides everything, from that snapshot and with no I/O. Most tests are here.
//! 5. `operator` enqueues keys when a cache changes, and writes what the plan says.
//!
//! `mirrors`, `status` and `compat` are particular to this operator.

mod api;
mod cli;
mod compat;
mod flags;
mod mirrors;
mod operator;
mod plan;
mod snapshot;
mod status;

pub use cli::main;
