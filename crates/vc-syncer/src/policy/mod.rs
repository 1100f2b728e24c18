//! What a tenant may not have. A tenant administers its own API server, so all that is read there
//! is untrusted.
//!
//! The rules apply only to new objects and new values. A copy that already has a forbidden value
//! keeps it, so that a takeover breaks nothing, and is reported.

pub(crate) mod addresses;
pub(crate) mod exposure;
pub(crate) mod hosts;
pub(crate) mod metadata;
pub(crate) mod pod;
pub(crate) mod quota;
pub(crate) mod reservations;
pub(crate) mod routes;

use std::sync::Arc;

use clap::{Args, Parser, ValueEnum};
use ipnet::IpNet;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Switch;
use serde_json::Value;

use self::quota::Limit;
use crate::conversion::forbidden;
use crate::conversion::pod::DEFAULT_GRACE_PERIOD;
use crate::json::{Json, LABELS};

pub(crate) const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

/// The policy of most tenants, and those of single ones.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Isolation (in a list, * stands for any ending)")]
pub(crate) struct Policies {
    #[command(flatten)]
    usual: Policy,

    /// One VirtualCluster's own flags of this section, in place of all the others
    #[arg(long, global = true, value_name = "'NAMESPACE/NAME FLAG…'", value_parser = tenant_policy)]
    tenant_isolation: Vec<(ObjectKey, Policy)>,
}

#[derive(Parser, Clone, Debug)]
#[command(about = None, long_about = None)]
pub(crate) struct Policy {
    /// Whose pods accept no traffic from other tenants' pods
    #[arg(long, global = true, value_name = "TENANTS", default_value = "new")]
    pub network_isolation: NetworkIsolation,

    /// The ranges from which those pods accept traffic all the same, such as a control plane's
    #[arg(long, global = true, value_name = "CIDRS", value_delimiter = ',')]
    pub allow_traffic_from: Vec<IpNet>,

    /// The most that one tenant may have, in all of its namespaces together
    #[arg(long, global = true, value_name = "RESOURCE=AMOUNT,…", value_delimiter = ',')]
    pub quota: Vec<Limit>,

    /// How long a tenant's disruption budgets and grace periods can keep pods on a cordoned node
    #[arg(long, global = true, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    pub drain_timeout: std::time::Duration,

    /// The Pod Security level of tenants' namespaces
    #[arg(long, global = true, value_name = "LEVEL", default_value = "baseline")]
    pod_security: PodSecurity,

    /// The taints that pods may tolerate, besides not-ready and unreachable
    #[arg(long, global = true, value_name = "KEYS", value_delimiter = ',')]
    pub allow_tolerations: Vec<String>,

    /// The RuntimeClasses that pods may name
    #[arg(long, global = true, value_name = "NAMES", value_delimiter = ',')]
    pub allow_runtime_classes: Vec<String>,

    /// The PriorityClasses that pods may name, besides the public ones
    #[arg(long, global = true, value_name = "NAMES", value_delimiter = ',')]
    pub allow_priority_classes: Vec<String>,

    /// The annotations that ServiceAccounts may have; some grant cloud roles
    #[arg(long, global = true, value_name = "KEYS", value_delimiter = ',')]
    pub allow_service_account_annotations: Vec<String>,

    /// The labels and annotations that are copied although they grant something, such as an IP
    #[arg(long, global = true, value_name = "KEYS", value_delimiter = ',')]
    pub allow_metadata: Vec<String>,

    /// The labels and annotations that are copied to super Namespaces
    #[arg(long, global = true, value_name = "KEYS", value_delimiter = ',')]
    pub allow_namespace_metadata: Vec<String>,

    /// The types of inline volume, such as nfs, that pods may have
    #[arg(long, global = true, value_name = "TYPES", value_delimiter = ',')]
    pub allow_volume_types: Vec<String>,

    /// The drivers that pods' inline csi volumes may name
    #[arg(long, global = true, value_name = "NAMES", value_delimiter = ',')]
    pub allow_csi_drivers: Vec<String>,

    /// Let Services have externalIPs and a loadBalancerIP
    #[arg(long, global = true, switch = false)]
    pub allow_external_ips: bool,

    /// Let an Ingress have a host that somebody else's has
    #[arg(long, global = true, switch = false)]
    pub allow_shared_ingress_hosts: bool,

    /// Let claims choose a volume by name or selector, and a data source in any namespace
    #[arg(long, global = true, switch = false)]
    pub allow_volume_selection: bool,

    /// The StorageClasses and VolumeAttributesClasses that claims may name, besides the public ones
    #[arg(long, global = true, value_name = "NAMES", value_delimiter = ',')]
    pub allow_storage_classes: Vec<String>,

    /// Let Endpoints and EndpointSlices have any address
    #[arg(long, global = true, switch = false)]
    pub allow_any_endpoints: bool,

    /// More ranges that they may not point into, besides those of Nodes and ServiceCIDRs
    #[arg(long, global = true, value_name = "CIDRS", value_delimiter = ',')]
    pub protected_cidrs: Vec<IpNet>,

    /// Let tenants' kubeconfigs run programs and read files in the syncer's pod
    #[arg(long, global = true, switch = false)]
    pub trust_kubeconfigs: bool,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NetworkIsolation {
    /// Tenants that have no Namespaces in the super cluster yet, and those that are isolated already
    New,
    All,
    None,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
enum PodSecurity {
    /// The super cluster's default
    None,
    Privileged,
    Baseline,
    Restricted,
}

impl Policies {
    pub(crate) fn of(&self, virtual_cluster: &ObjectKey) -> Arc<Policy> {
        let own = self.tenant_isolation.iter().rfind(|(key, _)| key == virtual_cluster);
        Arc::new(own.map_or(&self.usual, |(_, policy)| policy).clone())
    }
}

fn tenant_policy(text: &str) -> Result<(ObjectKey, Policy), String> {
    let first = text.split_whitespace().next().unwrap_or_default();
    let (namespace, name) = first
        .split_once('/')
        .ok_or("expected a VirtualCluster's NAMESPACE/NAME, and then flags")?;
    // The first word passes for the program's name.
    let policy = Policy::try_parse_from(text.split_whitespace()).map_err(|error| {
        error.to_string().lines().next().unwrap_or_default().replace("error: ", "")
    })?;
    Ok((ObjectKey::new(namespace, name), policy))
}

impl Policy {
    /// The longest grace period of a pod's copy, in seconds. Kubernetes' default is always allowed.
    pub(crate) fn longest_grace_period(&self) -> u32 {
        self.drain_timeout.as_secs().try_into().unwrap_or(u32::MAX).max(DEFAULT_GRACE_PERIOD)
    }

    /// The warning for an adopted Namespace that has no Pod Security level.
    pub(crate) fn lacks_pod_security(&self, namespace: &Value) -> Option<Warning> {
        let (level, name) = (self.level()?, namespace.name());
        let message = format!(
            "the Namespace {name} has no Pod Security level; `kubectl label namespace {name} {ENFORCE}={level}` sets one"
        );
        (namespace.label(ENFORCE).is_empty() && self.pod_security != PodSecurity::Privileged)
            .then(|| kept_against_policy(message))
    }

    fn level(&self) -> Option<String> {
        let level = self
            .pod_security
            .to_possible_value()
            .filter(|_| self.pod_security != PodSecurity::None);
        level.map(|level| level.get_name().to_owned())
    }
}

pub(crate) fn label_namespace(policy: &Policy, copy: &mut Value) {
    copy.put(LABELS, ENFORCE, policy.level());
}

pub(crate) fn allows(list: &[String], name: &str) -> bool {
    list.iter().any(|allowed| match allowed.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => allowed == name && !name.is_empty(),
    })
}

/// The warning for `what`, which needs `flag`. `keeps` says whether the copy keeps it all the same.
pub(crate) fn violation(keeps: bool, what: &str, flag: &str) -> Warning {
    match keeps {
        true => kept_against_policy(format!(
            "{what} stays, but is no longer allowed without the syncer's {flag}"
        )),
        false => forbidden(format!("{what} is left out; it needs the syncer's {flag}")),
    }
}

pub(crate) fn kept_against_policy(message: String) -> Warning {
    Warning { reason: "KeptAgainstPolicy", message }
}
