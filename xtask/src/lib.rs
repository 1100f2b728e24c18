//! What the `cargo xtask` commands share with the test bed.

pub mod image;

/// The variable that has the test bed check whether a command can run, and do nothing else.
pub const ONLY_CHECK: &str = "MC_ONLY_CHECK";
