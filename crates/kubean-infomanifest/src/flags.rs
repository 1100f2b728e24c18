//! The flags that only this operator has.

use clap::{Args, ValueEnum};
use mc_runtime::Switch;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Kubean")]
pub(crate) struct Options {
    /// Where Kubean's ConfigMaps are [default: the operator's namespace]
    #[arg(long, global = true, value_name = "NAMESPACE")]
    pub kubean_namespace: Option<String>,

    /// Whether kubean-operator writes to the manifests too
    #[arg(long, global = true, default_value = "shared")]
    pub mode: Mode,

    /// Keep manifest-global, a copy of the latest Manifest
    #[arg(long, global = true, switch = true)]
    pub global: bool,

    /// Leave the registries' passwords out of the manifests; needs --mode=exclusive
    #[arg(long, global = true, switch = false)]
    pub omit_passwords: bool,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// It does, and is v0.24.2 or later: write the same as it does, or nothing
    Shared,
    /// It is absent, or may only read them: also mend older forms of the mirrors
    Exclusive,
}
