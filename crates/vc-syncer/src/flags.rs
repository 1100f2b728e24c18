//! The syncer's flags. Those that upstream has keep their names.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use http::Uri;
use mc_core::ObjectKey;
use mc_core::names::is_dns_label;
use mc_core::selector::Selector;
use mc_runtime::webhook::DirectFlags;
use mc_runtime::{Flags, Switch};

use crate::compat::UpstreamFlags;
use crate::conversion::node::VirtualNodeConfig;
use crate::conversion::{Gate, Settings, names};
use crate::plan::Kind;
use crate::sharing::{Sharing, SharingFlags};
use crate::{control_plane, kinds};

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Syncing")]
pub(crate) struct Options {
    /// Serve only the VirtualClusters with these labels, under a lease of their own
    #[arg(long, global = true, value_name = "SELECTOR", default_value = "", hide_default_value = true, value_parser = selector)]
    tenant_selector: (String, Selector),

    /// What the lease's name begins with
    #[arg(long, global = true, value_name = "NAME", default_value = "vc")]
    syncer_name: String,

    /// Stand by while this Deployment, in the operator's namespace, has pods
    #[arg(long, global = true, value_name = "DEPLOYMENT")]
    pub replaces: Option<String>,

    /// More kinds to sync
    #[arg(long, global = true, value_name = "KINDS", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(BTreeSet::from_iter(kinds::ALL.iter().filter_map(|kind| kind.flag))))]
    extra_syncing_resources: Vec<String>,

    /// Give each tenant Service the IP of its copy, so that a stock CoreDNS works
    #[arg(long, global = true, switch = true)]
    pub mirror_service_ips: bool,

    /// Labels and annotations of these domains are never copied
    #[arg(long, global = true, value_name = "DOMAINS", value_delimiter = ',')]
    default_opaque_meta_domains: Vec<String>,

    /// This program's image. It gives a pod with a subdomain its full name in /etc/hosts
    #[arg(long, global = true, value_name = "IMAGE")]
    hosts_image: Option<String>,

    /// Keep the super cluster from mounting its own token into pods
    #[arg(long, global = true, switch = true)]
    disable_service_account_token: bool,

    /// Give pods no variables for the Services of their namespace
    #[arg(long, global = true, switch = false)]
    disable_service_links: bool,

    /// The resolver's options in pods
    #[arg(
        long,
        global = true,
        value_name = "NAME=VALUE,…",
        value_delimiter = ',',
        default_value = "ndots=5"
    )]
    dns_options: Vec<String>,

    /// Upstream's gates
    #[arg(long, global = true, value_name = "GATE=BOOL,…", value_delimiter = ',', value_parser = gate)]
    feature_gates: Vec<Option<(Gate, bool)>>,

    /// More labels to show on virtual nodes
    #[arg(long, global = true, value_name = "KEYS", value_delimiter = ',')]
    extra_node_labels: Vec<String>,

    /// The taints to show on virtual nodes
    #[arg(long, global = true, value_name = "KEYS", value_delimiter = ',')]
    opaque_taint_keys: Vec<String>,

    /// How long a virtual node outlasts its last pod
    #[arg(long, global = true, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    pub virtual_node_linger: Duration,

    /// The port that vn-agent listens on
    #[arg(long, global = true, value_name = "PORT", default_value = "10550")]
    vn_agent_port: u16,

    /// vn-agent's Service. The tenants' CAs are published in its namespace
    #[arg(long, global = true, value_name = "NAMESPACE/NAME", default_value = "vc-manager/vn-agent", value_parser = object_key)]
    pub vn_agent_namespace_name: ObjectKey,

    /// The labels of vn-agent's pods
    #[arg(long, global = true, value_name = "SELECTOR", default_value = "app=vn-agent", value_parser = selector)]
    pub vn_agent_label_selector: (String, Selector),

    /// How often every tenant is probed, and its objects are looked at again
    #[arg(long, global = true, value_name = "DURATION", default_value = "1m", value_parser = interval)]
    pub check_interval: Duration,

    /// How many objects of one sort are worked on at a time
    #[arg(long, global = true, value_name = "COUNT", default_value = "64", value_parser = clap::value_parser!(u16).range(1..))]
    pub workers: u16,

    /// How many of those can be one tenant's
    #[arg(long, global = true, value_name = "COUNT", default_value = "8", value_parser = clap::value_parser!(u16).range(1..))]
    pub workers_per_tenant: u16,

    /// Suspend a tenant whose own objects take more memory than this
    #[arg(long, global = true, value_name = "MIB", default_value = "128", value_parser = clap::value_parser!(u16).range(1..))]
    pub tenant_memory_limit: u16,

    /// The kubeconfig of the cluster with the VirtualClusters [default: the super cluster]
    #[arg(long, global = true, value_name = "FILE")]
    meta_cluster_kubeconfig: Option<PathBuf>,

    /// The super cluster's kubeconfig [default: as --kubeconfig]
    #[arg(long, global = true, value_name = "FILE")]
    super_master_kubeconfig: Option<PathBuf>,

    /// The operator runs, and keeps its lease, in the cluster with the VirtualClusters
    #[arg(long, global = true, switch = false)]
    pub deployment_on_meta: bool,

    /// What control planes are made of, as the chart's value `controlPlanes`
    #[arg(long, global = true, value_name = "JSON", default_value = "{}")]
    pub control_planes: control_plane::Settings,

    // Upstream's overrides of the two kubeconfigs.
    #[arg(long, global = true, hide = true)]
    super_master: Option<Uri>,
    #[arg(long, global = true, hide = true)]
    meta_cluster_address: Option<Uri>,
    #[command(flatten)]
    pub upstream: UpstreamFlags,
    #[command(flatten)]
    pub webhook: DirectFlags,
    #[command(flatten)]
    pub sharing: SharingFlags,
    #[arg(skip)]
    custom_kinds: OnceLock<Vec<Kind>>,
}

/// A kubeconfig, and a server to use in place of the one that it names.
pub(crate) type Place = (Option<PathBuf>, Option<Uri>);

impl Options {
    pub(crate) fn selects(&self, labels: &std::collections::BTreeMap<String, String>) -> bool {
        self.tenant_selector.1.matches(labels)
    }

    pub(crate) fn lease(&self) -> String {
        let share = match self.tenant_selector.0.as_str() {
            "" => String::new(),
            selector => format!("-{}", &names::sha256(selector)[..8]),
        };
        format!("{}-syncer-leaderelection-lock{share}", self.syncer_name)
    }

    /// The kinds that are synced.
    pub(crate) fn kinds(&self) -> impl Iterator<Item = Kind> {
        let is_given =
            |flag| self.extra_syncing_resources.iter().any(|it| it.eq_ignore_ascii_case(flag));
        let is_on = move |kind: &Kind| {
            kind.flag.is_none_or(is_given) && !kind.unless_flag.is_some_and(is_given)
        };
        let custom = self.custom_kinds().iter().copied();
        let crds = (!self.custom_kinds().is_empty()).then_some(&kinds::class::SHARED_CRD);
        kinds::ALL.iter().copied().filter(is_on).chain(crds).chain(custom)
    }

    /// The custom resources that are shared with any tenant.
    pub(crate) fn custom_kinds(&self) -> &[Kind] {
        self.custom_kinds
            .get_or_init(|| self.sharing.crds().into_iter().map(kinds::custom::kind).collect())
    }

    pub(crate) fn gates(&self) -> BTreeSet<Gate> {
        let mut gates = BTreeSet::new();
        for &(gate, is_on) in self.feature_gates.iter().flatten() {
            gates.remove(&gate);
            gates.extend(is_on.then_some(gate));
        }
        gates
    }

    pub(crate) fn settings(&self) -> Settings {
        let option = |text: &String| {
            let (name, value) = text.split_once('=').unwrap_or((text, ""));
            (name.to_owned(), value.to_owned())
        };
        Settings {
            opaque_domains: given(&self.default_opaque_meta_domains),
            disables_token: self.disable_service_account_token,
            disables_links: self.disable_service_links,
            dns_options: given(&self.dns_options).iter().map(option).collect(),
            hosts_image: self.hosts_image.clone(),
            gates: self.gates(),
        }
    }

    pub(crate) fn virtual_nodes(&self, sharing: &Sharing) -> VirtualNodeConfig {
        let of_pool = sharing.node_pool.node_selector.keys().cloned();
        VirtualNodeConfig {
            labels: given(&self.extra_node_labels).into_iter().chain(of_pool).collect(),
            taints: given(&self.opaque_taint_keys),
            agent_port: self.vn_agent_port,
        }
    }

    /// The cluster that the operator does not run in, if the two differ.
    pub(crate) fn other_cluster(&self) -> Option<Place> {
        let [_, other] = self.places();
        Some(other).filter(|other| *other != (None, None))
    }

    /// Maps upstream's flags onto the flags that all operators have.
    pub(crate) fn translate(&self, flags: &mut Flags) {
        let [(kubeconfig, server), _] = self.places();
        flags.set_cluster(kubeconfig, server);
        self.upstream.translate(flags);
    }

    /// The operator's own cluster, and the other.
    fn places(&self) -> [Place; 2] {
        let host = (self.super_master_kubeconfig.clone(), self.super_master.clone());
        let meta = (self.meta_cluster_kubeconfig.clone(), self.meta_cluster_address.clone());
        if self.deployment_on_meta { [meta, host] } else { [host, meta] }
    }
}

/// `--flag=` gives a list of one empty entry, and means none.
fn given(list: &[String]) -> Vec<String> {
    list.iter().map(|entry| entry.trim().to_owned()).filter(|entry| !entry.is_empty()).collect()
}

pub(crate) fn gate(text: &str) -> Result<Option<(Gate, bool)>, String> {
    if text.trim().is_empty() {
        return Ok(None);
    }
    let (name, is_on) = text.split_once('=').ok_or("expected GATE=true or GATE=false")?;
    let is_on =
        is_on.trim().to_lowercase().parse().map_err(|_| "expected true or false after the =")?;
    match Gate::from_str(name.trim(), false) {
        Ok(Gate::SuperClusterPooling) if is_on => {
            Err("pooling several super clusters is not supported".to_owned())
        }
        Ok(gate) => Ok(Some((gate, is_on))),
        Err(_) => Err(format!("there is no such gate; there are {:?}", Gate::value_variants())),
    }
}

fn selector(text: &str) -> Result<(String, Selector), String> {
    Ok((text.trim().to_owned(), text.parse()?))
}

fn object_key(text: &str) -> Result<ObjectKey, &'static str> {
    let parts = text
        .split_once('/')
        .filter(|(namespace, name)| is_dns_label(namespace) && is_dns_label(name));
    parts.map(|(namespace, name)| ObjectKey::new(namespace, name)).ok_or("expected NAMESPACE/NAME")
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let time =
        humantime::parse_duration(text).ok().filter(|time| (1..=86_400).contains(&time.as_secs()));
    time.ok_or("expected a time from 1s to 24h")
}
