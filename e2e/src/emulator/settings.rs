use std::time::Duration;

use clap::Parser;
use humantime::parse_duration;

/// How the emulator behaves. The quotas default to AWS's, which publishes no rates but those of
/// discovery.
#[derive(Parser, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// How long an asynchronous operation stays pending
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = parse_duration)]
    pub operation_time: Duration,

    /// How long discovery takes to show a finished operation
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = parse_duration)]
    pub discovery_lag: Duration,

    /// How long the List calls take to show one
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    pub list_lag: Duration,

    /// The most entries that a List call looks at; it filters afterwards
    #[arg(long, value_name = "N", default_value = "100")]
    pub page_size: usize,

    /// The most namespaces in the account
    #[arg(long, value_name = "N", default_value = "50")]
    pub namespace_quota: usize,

    /// The most instances in a namespace
    #[arg(long, value_name = "N", default_value = "2000")]
    pub instances_per_namespace: usize,

    /// The most instances in a service
    #[arg(long, value_name = "N", default_value = "1000")]
    pub instances_per_service: usize,

    /// DiscoverInstances calls a second, with a burst of twice that; revision calls get three times as many
    #[arg(long, value_name = "N", default_value = "1000")]
    pub discovery_rate: u32,

    /// ListNamespaces calls a second, and ListServices calls, with a burst of twice that
    #[arg(long, value_name = "N", default_value = "10")]
    pub list_rate: u32,

    /// Calls a second for each other operation that is not discovery
    #[arg(long, value_name = "N", default_value = "250")]
    pub control_rate: u32,

    /// Move the revision when an existing instance is rewritten, which AWS does not promise
    #[arg(long)]
    pub rewrite_moves_revision: bool,

    /// Leave the optional InstanceCount out of the list of services
    #[arg(long)]
    pub no_instance_counts: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse_from(["emulator"])
    }
}
