//! How every operator runs.
//!
//! ```text
//! watch ─▶ Cache of projections ─▶ Queue of keys ─▶ plan (pure) ─▶ Writer ─▶ API server
//!            ▲                                                       │
//!            └───────────── what was just written ───────────────────┘
//! ```
//!
//! An operator flattens [`Flags`] into its command line and hands [`App`] a function that
//! sets up its caches and queues on a [`Runtime`]. The same function then serves a normal
//! run, `--dry-run` and `diff`.

mod admin;
mod app;
mod backoff;
pub mod cache;
mod command_line;
pub mod compat;
mod connect;
mod error;
mod flags;
mod health;
mod holds;
pub mod https;
mod key_gauge;
mod kind;
mod kubeconfig;
mod lease;
mod legacy_controller;
mod logs;
pub mod mcs;
mod metrics;
pub mod output;
mod problems;
pub mod queue;
pub mod remote;
mod responses;
mod running;
mod runtime;
mod shutdown;
pub mod slices;
mod terms;
mod transport;
pub mod webhook;
pub mod writer;
pub mod yaml;

pub use admin::BindAddress;
pub use app::App;
pub use command_line::{parse_args, parse_args_with};
pub use flags::{Command, Everything, Flags, Switch};
pub use holds::Holds;
pub use key_gauge::KeyGauge;
pub use kind::Kind;
pub use metrics::{counter, gauge, histogram};
pub use running::{CommandLine, mounted_file};
pub use runtime::Runtime;
pub use terms::LeaderTerms;
