//! What the operators share that needs no I/O: plain data and functions over it.
//!
//! ```text
//! Service ──conflict::resolve()──> Resolved, with a Source for each exporting cluster
//!                                    │
//!                                    ├── derived ──> ServiceImport ◀─owner─ derived Service
//!                                    └── slices ───> EndpointSlices ─owner─▶ derived Service
//! ```

pub mod api;
pub mod certificate;
pub mod conditions;
pub mod conflict;
pub mod derived;
mod key;
pub mod labels;
pub mod model;
pub mod names;
pub mod patch;
pub mod redact;
pub mod selector;
pub mod slices;

pub use key::ObjectKey;
