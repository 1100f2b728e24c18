//! The flags that say how the operator works.

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use mc_core::names::is_dns_subdomain;
use mc_runtime::{Runtime, Switch};

use crate::api::{Class, Classes};
use crate::compat::IgnoredFlags;
use crate::config::{ClusterSettings, LiveConfig};
use crate::probe::Strictness;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Routing and probing")]
pub(crate) struct Options {
    /// The cluster's DNS domain [default: that in /etc/resolv.conf, or cluster.local]
    #[arg(long, global = true, value_name = "DOMAIN", env = "CLUSTER_DOMAIN", value_parser = domain)]
    cluster_domain: Option<String>,

    /// The ingress classes to serve. Of two, each is served while its CRDs exist and may be read
    #[arg(long, global = true, value_name = "CLASS", env = "INGRESS_CLASSES")]
    #[arg(value_delimiter = ',', default_value = "istio,gateway-api")]
    classes: Vec<Class>,

    /// Which gateway pods must serve an Ingress before it is Ready
    #[arg(long, global = true, value_name = "RULE", default_value = "strict")]
    pub probing: Strictness,

    /// The longest pause between two probes of one pod
    #[arg(long, value_name = "SECONDS", env = "PROBE_MAX_RETRY_DELAY_SECONDS")]
    #[arg(default_value = "30", value_parser = clap::value_parser!(u32).range(1..))]
    probe_max_retry_delay_seconds: u32,

    // Flags and variables that net-istio accepts.
    #[arg(long, hide = true, env = "SYSTEM_NAMESPACE")]
    pub system_namespace: Option<String>,
    #[arg(long, hide = true, env = "CONFIG_LEADERELECTION_NAME")]
    #[arg(default_value = "config-leader-election")]
    pub config_leaderelection_name: String,
    #[arg(long, hide = true, switch = false)]
    pub disable_ha: bool,
    #[command(flatten)]
    pub ignored: IgnoredFlags,
}

impl Options {
    pub(crate) fn settings(&self, namespace: &str) -> ClusterSettings {
        let named = self.cluster_domain.clone().filter(|domain| !domain.is_empty());
        let found = || searched_domain(&std::fs::read_to_string("/etc/resolv.conf").ok()?);
        let domain = named.or_else(found).unwrap_or_else(|| "cluster.local".to_owned());
        ClusterSettings { namespace: namespace.to_owned(), domain }
    }

    pub(crate) fn classes(&self) -> Classes {
        Classes::new(&self.classes)
    }

    pub(crate) fn watch_config(&self, runtime: &mut Runtime) -> Arc<LiveConfig> {
        let settings = self.settings(runtime.namespace());
        LiveConfig::watch(runtime, settings, &self.classes(), &self.config_leaderelection_name)
    }

    pub(crate) fn longest_probe_pause(&self) -> Duration {
        Duration::from_secs(self.probe_max_retry_delay_seconds.into())
    }
}

fn domain(text: &str) -> Result<String, &'static str> {
    let domain = text.trim_end_matches('.');
    let is_legal = domain.is_empty() || is_dns_subdomain(domain);
    is_legal.then(|| domain.to_owned()).ok_or("expected a DNS name such as cluster.local")
}

/// Finds the cluster's domain in a pod's search path, which includes `svc.<domain>`.
fn searched_domain(resolv_conf: &str) -> Option<String> {
    let searches = resolv_conf.lines().filter_map(|line| line.strip_prefix("search"));
    let domain =
        searches.flat_map(str::split_whitespace).find_map(|name| name.strip_prefix("svc."));
    domain.map(|domain| domain.trim_end_matches('.').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domain_is_found_among_the_searches() {
        let pods = "nameserver 127.0.0.1\nsearch app.svc.corp.test. svc.corp.test. corp.test.\n";
        assert_eq!(searched_domain(pods).as_deref(), Some("corp.test"));
        assert_eq!(searched_domain("# search svc.old\nsearch example.com\n"), None);
    }
}
