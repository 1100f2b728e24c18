//! The flags that only this operator has.

use std::time::Duration;

use clap::Args;

#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None, next_help_heading = "Members")]
pub(crate) struct Timeouts {
    /// How long a member stays Ready without a heartbeat; it sends one every 10s. After twice as
    /// long, imports lose its endpoints where another member has ready ones
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub member_timeout: Duration,

    /// After how long without one it is removed, unless only it exports some Service
    #[arg(long, global = true, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
    pub remove_member_after: Duration,
}

impl Timeouts {
    /// How long a member is silent before imports lose its endpoints.
    pub(crate) fn drop_after(self) -> Duration {
        self.member_timeout.saturating_mul(2)
    }

    /// The interval at which a member's silence is added up in its announce.
    pub(crate) fn step(self) -> Duration {
        (self.remove_member_after / 24).max(self.member_timeout).max(Duration::from_secs(1))
    }
}

#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None, next_help_heading = "Members")]
pub(crate) struct Quota {
    /// How much memory one member's exports may cost the leader and each other member
    #[arg(long, global = true, value_name = "MIB", default_value = "64")]
    pub member_quota: usize,
}
