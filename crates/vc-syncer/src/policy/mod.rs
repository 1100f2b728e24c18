//! What a tenant may not have. A tenant administers its own API server, so all that is read there
//! is untrusted.
//!
//! The rules apply only to new objects and new values. A copy that already has a forbidden value
//! keeps it, so that a takeover breaks nothing, and is reported.

pub(crate) mod addresses;
pub(crate) mod hosts;
pub(crate) mod pod;
pub(crate) mod reservations;

use clap::{Args, ValueEnum};
use ipnet::IpNet;
use mc_core::Warning;
use mc_runtime::Switch;
use serde_json::Value;

use crate::conversion::forbidden;
use crate::json::{Json, LABELS};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None, next_help_heading = "Isolation (in a list, * allows all)")]
pub(crate) struct Policy {
    /// The Pod Security level of new namespaces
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

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
enum PodSecurity {
    /// The super cluster's default
    None,
    Privileged,
    #[default]
    Baseline,
    Restricted,
}

impl Policy {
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
    list.iter().any(|allowed| allowed == "*" || (allowed == name && !name.is_empty()))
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
