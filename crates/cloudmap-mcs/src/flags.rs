//! The flags that say how the operator works.

use clap::Args;

use crate::duration::UnlessOff;
use crate::export;
use crate::import::Layout;
use crate::mirror::Pace;

/// They are global so that `diff` takes them too.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Exporting and importing")]
pub(crate) struct Options {
    /// Which Services stand for an import
    #[arg(long, global = true, value_name = "LAYOUT", default_value = "auto")]
    pub import_layout: Layout,

    #[command(flatten)]
    pub export: export::Options,

    /// Keep a heartbeat in Cloud Map, and drop the endpoints of a cluster whose own has stopped
    /// for this long; or off
    #[arg(long, global = true, value_name = "DURATION", default_value = "1m")]
    pub heartbeat_timeout: UnlessOff,

    /// Delete the Cloud Map services and namespaces that this clusterset made, once they have
    /// been empty for this long; or off
    #[arg(long, global = true, value_name = "DURATION", default_value = "1h")]
    pub remove_empty_after: UnlessOff,

    #[command(flatten)]
    pub pace: Pace,
}
