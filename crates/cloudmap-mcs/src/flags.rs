//! The flags that say how the operator works.

use std::time::Duration;

use clap::Args;
use mc_core::selector::Selector;

use crate::import::Layout;
use crate::mirror::Pace;

/// They are global so that `diff` takes them too.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Exporting and importing")]
pub(crate) struct Options {
    /// Which Services stand for an import
    #[arg(long, global = true, value_name = "LAYOUT", default_value = "auto")]
    pub import_layout: Layout,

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
    #[arg(long, global = true)]
    pub publish_ready_only: bool,

    /// Keep a heartbeat in Cloud Map, and drop the endpoints of a cluster whose own has stopped
    /// for this long [default: off]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub heartbeat_timeout: Option<Duration>,

    /// Delete the Cloud Map services and namespaces that this clusterset made, once they have
    /// been empty for this long [default: off]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub remove_empty_after: Option<Duration>,

    #[command(flatten)]
    pub pace: Pace,
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let sensible = Duration::from_millis(100)..=Duration::from_secs(1000 * 24 * 3600);
    let time = humantime::parse_duration(text).ok().filter(|time| sensible.contains(time));
    time.ok_or("expected a time from 100ms to 1000d, such as 90s or 1h30m")
}
