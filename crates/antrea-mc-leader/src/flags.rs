//! The flags that only this operator has.

use std::time::Duration;

use clap::Args;

#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None, next_help_heading = "Members")]
pub(crate) struct Patience {
    /// How long a member stays Ready without a heartbeat; it sends one every 10s
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub member_timeout: Duration,

    /// After how long without one it is removed, with its exports
    #[arg(long, global = true, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    pub remove_member_after: Duration,
}
