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
pub mod export;
pub mod import;
mod key;
pub mod labels;
pub mod liveness;
pub mod locality;
pub mod model;
pub mod names;
pub mod patch;
pub mod redact;
pub mod selector;
pub mod service_fields;
pub mod slices;
pub mod trace;
mod warning;

pub use key::ObjectKey;
pub use warning::Warning;
