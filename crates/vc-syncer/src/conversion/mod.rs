//! What a tenant's object looks like in the super cluster, and the reverse. Everything here is a
//! pure function over JSON.
//!
//! A tenant's object is the *original*, and what the super cluster has of it the *copy*. A
//! function that takes both edits one of them into what it should be;
//! [`mc_core::patch::difference`] then gives the patch, or nothing when they were equal.
//!
//! ```
//! use serde_json::json;
//! use vc_syncer::conversion::{Conversion, VirtualCluster};
//!
//! let tenant = VirtualCluster { key: "team".into(), ..VirtualCluster::default() };
//! let conversion = Conversion { tenant, settings: Default::default() };
//! let original = json!({"metadata": {"namespace": "web", "name": "a"}, "novel": 1});
//! let copy = conversion.super_object(&original);
//! assert_eq!((&copy["metadata"]["namespace"], &copy["novel"]), (&json!("team-web"), &json!(1)));
//! ```

pub mod keys;
mod meta;
pub mod names;
pub mod network_policy;
pub mod node;
pub mod pod;
pub mod secret;
pub mod selector;
pub mod service;
pub mod upward;

use std::collections::BTreeSet;

use clap::ValueEnum;
use mc_core::Warning;

pub use self::meta::{reset_metadata, virtual_owner};

/// Converts the objects of one tenant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conversion {
    /// The tenant that owns the objects.
    pub tenant: VirtualCluster,
    /// The settings that all tenants share.
    pub settings: Settings,
}

/// What conversion reads of a VirtualCluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VirtualCluster {
    /// See [`names::cluster_key`].
    pub key: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its uid.
    pub uid: String,
    /// The DNS domain of its Services; it may be empty.
    pub cluster_domain: String,
    /// Labels and annotations with these prefixes are never copied.
    pub opaque_prefixes: Vec<String>,
    /// Labels and annotations with these prefixes are copied up, not down.
    pub transparent_prefixes: Vec<String>,
}

/// The syncer's flags that bear on conversion.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Labels and annotations of these domains are never copied.
    pub opaque_domains: Vec<String>,
    /// Whether the super cluster is kept from mounting its own token.
    pub disables_token: bool,
    /// Whether pods get no variables for the Services of their namespace.
    pub disables_links: bool,
    /// The resolver's options; a value may be empty.
    pub dns_options: Vec<(String, String)>,
    /// An image of the syncer, with which a pod gets its full name into `/etc/hosts`.
    pub hosts_image: Option<String>,
    /// The gates that are on.
    pub gates: BTreeSet<Gate>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            opaque_domains: Vec::new(),
            disables_token: true,
            disables_links: false,
            dns_options: vec![("ndots".into(), "5".into())],
            hosts_image: None,
            gates: BTreeSet::new(),
        }
    }
}

/// The names that `--feature-gates` takes.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[value(rename_all = "verbatim")]
pub enum Gate {
    /// Pods reach their API server through the Service `<key>/apiserver-svc`.
    SuperClusterServiceNetwork,
    /// Copies get [`keys::CONTROLLED`].
    SuperClusterLabelling,
    /// With `SuperClusterLabelling`, a copy without the label is never deleted.
    SuperClusterLabelFilter,
    /// A virtual node's address is that of vn-agent's Service.
    VNodeProviderService,
    /// A virtual node's address is that of vn-agent's pod on the node.
    VNodeProviderPodIP,
    /// A pod can keep its DNS settings, with [`keys::KEEP_DNS`].
    TenantAllowDNSPolicy,
    /// A pod can stay out of the super cluster, with [`keys::IGNORE`].
    TenantAllowResourceNoSync,
    /// A Service without `externalIPs` gets its copy's IP there.
    VServiceExternalIP,
    /// A Bound claim takes its copy's phase when that is no longer Bound.
    SyncTenantPVCStatusPhase,
    /// Published CRDs lose `preserveUnknownFields`.
    DisableCRDPreserveUnknownFields,
    /// Always in effect.
    RootCACertConfigMapSupport,
    /// Superseded by projected tokens, which are always in effect.
    KubeAPIAccessSupport,
    /// It concerns only vc-manager.
    ClusterVersionPartialUpgrade,
    /// Not supported: the syncer refuses to start.
    SuperClusterPooling,
}

/// The warning for something that a tenant asks for and may not have.
pub(crate) fn forbidden(message: impl Into<String>) -> Warning {
    Warning::new("Forbidden", message)
}

/// The warning for something that a tenant asks for and the syncer cannot do.
pub(crate) fn unsupported(message: impl Into<String>) -> Warning {
    Warning::new("NotSupported", message)
}

impl Conversion {
    /// Whether `gate` is on.
    pub fn has(&self, gate: Gate) -> bool {
        self.settings.gates.contains(&gate)
    }
}
