//! What the `cargo xtask` commands share with the test bed.

pub mod image;
