//! What the super cluster's administrator shares with a tenant. A mistake in these values never stops
//! the syncer: it is left out, and named in the condition of each tenant that has it.

pub(crate) mod metrics;
pub(crate) mod node_pool;
pub(crate) mod services;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;

use clap::Args;
use mc_core::ObjectKey;
use mc_core::names::{is_dns_label, is_dns_subdomain};
use mc_runtime::BindAddress;
use serde::Deserialize;

use self::node_pool::NodePool;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Sharing")]
pub(crate) struct SharingFlags {
    /// What tenants get of the super cluster, as the chart's value `sharing`
    #[arg(long, global = true, value_name = "JSON", default_value = "{}", value_parser = read)]
    sharing: Arc<Sharing>,

    /// What one VirtualCluster gets instead
    #[arg(long, global = true, value_name = "'NAMESPACE/NAME JSON'", value_parser = read_for_tenant)]
    tenant_sharing: Vec<(String, Arc<Sharing>)>,

    /// Where to serve tenants their pods' metrics, if those are shared
    #[arg(long, value_name = "ADDRESS", default_value = ":8444")]
    pub metrics_api_bind_address: BindAddress,
}

/// The chart's `sharing`, which explains each field.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Sharing {
    pub custom_resources: Vec<CustomResource>,
    pub gateways: Vec<String>,
    pub metrics: bool,
    pub services: Vec<SharedService>,
    pub node_pool: NodePool,
    #[serde(skip)]
    pub mistakes: Vec<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CustomResource {
    /// The name of its CRD.
    pub name: String,
    /// The paths of the fields that name a Secret which its controller writes.
    #[serde(default)]
    pub secrets: Vec<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SharedService {
    /// Its namespace and name in the super cluster.
    #[serde(deserialize_with = "key")]
    pub from: ObjectKey,
    /// Those in the tenant.
    #[serde(deserialize_with = "key")]
    pub to: ObjectKey,
}

impl SharingFlags {
    pub(crate) fn of(&self, virtual_cluster: &ObjectKey) -> Arc<Sharing> {
        let own = self.tenant_sharing.iter().rfind(|(key, _)| *key == virtual_cluster.to_string());
        Arc::clone(own.map_or(&self.sharing, |(_, sharing)| sharing))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Sharing> {
        self.tenant_sharing.iter().map(|(_, sharing)| &**sharing).chain([&*self.sharing])
    }

    /// The CRDs that any tenant gets.
    pub(crate) fn crds(&self) -> BTreeSet<&str> {
        self.all().flat_map(|it| &it.custom_resources).map(|it| &*it.name).collect()
    }
}

impl Sharing {
    pub(crate) fn read(text: &str) -> Self {
        let mut sharing = serde_json::from_str(text).unwrap_or_else(|error| Self {
            node_pool: NodePool::unknown(),
            mistakes: vec![format!("its sharing values cannot be read: {error}")],
            ..Self::default()
        });
        sharing.leave_out_mistakes();
        sharing
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn custom_resource(&self, crd: &str) -> Option<&CustomResource> {
        self.custom_resources.iter().find(|it| it.name == crd)
    }

    fn leave_out_mistakes(&mut self) {
        let mut check = |is_right: bool, mistake: String| {
            self.mistakes.extend((!is_right).then_some(mistake));
            is_right
        };
        self.custom_resources.retain(|CustomResource { name, .. }| {
            let is_crd = is_dns_subdomain(name) && name.split('.').count() > 2;
            check(
                is_crd,
                format!("{name:?} is no name of a CRD, such as certificates.cert-manager.io"),
            ) && check(
                !name.ends_with(".tenancy.x-k8s.io"),
                format!("{name} cannot be shared, since a tenant could then make tenants"),
            )
        });
        let is_valid = |key: &ObjectKey| is_dns_label(&key.namespace) && is_dns_label(&key.name);
        self.gateways.retain(|gateway| {
            let is_key = gateway
                .split_once('/')
                .is_some_and(|(namespace, name)| is_dns_label(namespace) && is_dns_subdomain(name));
            check(is_key, format!("the Gateway {gateway:?} must be given as NAMESPACE/NAME"))
        });
        let mut names = BTreeSet::new();
        self.services.retain(|SharedService { from, to }| {
            let is_right = is_valid(from) && is_valid(to) && names.insert(to.clone());
            check(is_right, format!("the Service from {from} to {to} needs NAMESPACE/NAME for both, and a name of its own"))
        });
        // The pool stays, since without it pods would run on any node.
        self.mistakes
            .extend(self.node_pool.mistakes().map(|it| format!("{it}, so no new pod can run")));
    }
}

fn read(text: &str) -> Result<Arc<Sharing>, Infallible> {
    Ok(Sharing::read(text).into())
}

fn read_for_tenant(text: &str) -> Result<(String, Arc<Sharing>), &'static str> {
    let parts = text.trim().split_once(' ').filter(|(tenant, _)| tenant.contains('/'));
    let (tenant, values) =
        parts.ok_or("expected a VirtualCluster's NAMESPACE/NAME, and then JSON")?;
    Ok((tenant.to_owned(), Sharing::read(values).into()))
}

fn key<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<ObjectKey, D::Error> {
    let text = String::deserialize(deserializer)?;
    let (namespace, name) = text.split_once('/').unwrap_or(("", &text));
    Ok(ObjectKey::new(namespace, name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mistake_costs_only_its_own_entry() {
        let values = json!({
            "customResources": [{"name": "secrets"}, {"name": "virtualclusters.tenancy.x-k8s.io"}, {"name": "widgets.example.test"}],
            "gateways": ["shared", "edge/shared"],
            "services": [{"from": "db", "to": "a/b"}, {"from": "a/b", "to": "c/d"}, {"from": "e/f", "to": "c/d"}],
        });
        let sharing = Sharing::read(&values.to_string());
        let kept = [sharing.custom_resources.len(), sharing.gateways.len(), sharing.services.len()];
        assert_eq!((kept, sharing.mistakes.len()), ([1, 1, 1], 5));
        assert!(Sharing::read("{}").is_empty());
    }

    #[test]
    fn a_toleration_that_no_pod_may_have_is_named() {
        for (toleration, mistakes) in [
            (json!({"key": "pool", "value": "a", "effect": "NoSchedule"}), 0),
            (json!({"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}), 0),
            (json!({"key": "a", "effect": "Nope"}), 1),
            (json!({"key": "a", "operator": "exists"}), 1),
            (json!({"key": "a", "operator": "Exists", "value": "b"}), 1),
            (json!({"key": "a", "value": true}), 1),
            (json!({"key": "a", "tolerationSeconds": 5}), 1),
            (json!({"value": "a"}), 1),
        ] {
            let values = json!({"nodePool": {"tolerations": [toleration]}}).to_string();
            assert_eq!(Sharing::read(&values).mistakes.len(), mistakes, "{values}");
        }
    }

    #[test]
    fn no_pod_runs_outside_a_pool_that_cannot_be_read() {
        let sharing = Sharing::read(r#"{"nodePool": {"nodeSelectr": {"pool": "a"}}}"#);
        assert!(sharing.mistakes[0].contains("nodeSelectr"));
        assert!(sharing.node_pool.apply(&mut json!({})).is_err());
    }
}
