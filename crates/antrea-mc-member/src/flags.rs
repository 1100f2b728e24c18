//! The flags that only this operator has.

use antrea_mc_api::config;
use clap::{Args, ValueEnum};
use ipnet::IpNet;
use mc_core::selector::Selector;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "This member")]
pub(crate) struct Options {
    /// Which addresses stand for an exported Service; all members must agree
    #[arg(long, global = true, value_name = "TYPE", default_value = "ClusterIP")]
    pub endpoint_ip_type: EndpointType,

    /// Export only the ServiceExports with these labels, such as via=antrea [default: all]
    #[arg(
        long,
        global = true,
        value_name = "SELECTOR",
        default_value = "",
        hide_default_value = true
    )]
    pub export_selector: Selector,

    /// Which of a Node's addresses other members reach it at
    #[arg(long, global = true, value_name = "WHICH", default_value = "private")]
    pub gateway_ip_precedence: Precedence,

    /// The range of this cluster's ClusterIPs [default: found out]
    #[arg(long, global = true, value_name = "CIDR")]
    pub service_cidr: Option<IpNet>,

    /// The ranges of its Pods, for other members to route to
    #[arg(long, global = true, value_name = "CIDR,…", value_delimiter = ',')]
    pub pod_cidrs: Vec<IpNet>,

    #[command(flatten)]
    pub shared: config::Shared,
}

impl Options {
    /// Antrea's gateways carry only IPv4. Pods without `podCIDRs` reach one another without them.
    pub(crate) fn carries_ipv6(&self) -> bool {
        self.endpoint_ip_type == EndpointType::PodIp && self.pod_cidrs.is_empty()
    }
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EndpointType {
    #[value(name = "ClusterIP")]
    ClusterIp,
    #[value(name = "PodIP")]
    PodIp,
}

impl EndpointType {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::PodIp => "PodIP",
        }
    }
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precedence {
    #[value(alias = "internal")]
    Private,
    #[value(alias = "external")]
    Public,
}
