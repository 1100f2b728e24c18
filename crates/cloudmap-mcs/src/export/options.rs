//! The flags that say what is exported.

use clap::Args;
use mc_core::selector::Selector;
use mc_runtime::Switch;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
#[group(id = "export")]
pub(crate) struct Options {
    /// Export only the ServiceExports with these labels, such as via=cloudmap [default: all]
    #[arg(
        long,
        global = true,
        value_name = "SELECTOR",
        default_value = "",
        hide_default_value = true
    )]
    pub export_selector: Selector,

    /// Keep endpoints that are not ready out of Cloud Map
    #[arg(long, global = true, switch = false)]
    pub publish_ready_only: bool,
}
