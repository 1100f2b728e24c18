//! The NetworkPolicies that keep other tenants' pods out of a super Namespace. They have no
//! originals, and a key is the name of the policy itself.
//!
//! Policies add up, so an allowance of ours would undo a tenant's own denial. Ours therefore leave
//! out the pods with [`keys::HAS_POLICY`].

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use mc_core::ObjectKey;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::custom::route;
use super::ingress::{self, INGRESS};
use super::node::NODE;
use super::service::SERVICE;
use crate::conversion::selector::without_label;
use crate::conversion::{keys, network_policy};
use crate::json::{ANNOTATIONS, Json};
use crate::plan::{Input, Kind, KindSpec, Lookup, NamespaceState, Plan, Side};
use crate::policy::NetworkIsolation;
use crate::policy::addresses::parse_ranges;

pub(crate) static ISOLATION: KindSpec = KindSpec {
    metric_name: Some("NetworkPolicies"),
    sides: &[Side::Super],
    super_watch: |watch| watch.label_selector(keys::ISOLATION),
    follows_tenant: false,
    is_dependency: true,
    ..KindSpec::downward::<NetworkPolicy>("isolation-policies", plan)
};

pub(super) const PREFIX: &str = "vc-isolation";

/// Closes every pod, so that none is open while it moves between our policies and the tenant's.
const DENY: &str = "vc-isolation-deny";
/// Admits the tenant's own pods, and those of no tenant.
const ALLOW: &str = "vc-isolation-allow";
/// Followed by the name of a Service, opens the ports that the Service publishes.
const PUBLISH: &str = "vc-isolation-publish-";

pub(crate) const PER_NAMESPACE: [&str; 2] = [ALLOW, DENY];

/// The key of the policy for the tenant's Service `service`.
pub(super) fn key_for(service: &ObjectKey) -> (Kind, ObjectKey) {
    (&ISOLATION, service.sibling(format!("{PUBLISH}{}", service.name)))
}

/// The policies that a change to the copy of an Ingress or a route bears on: it may now lead, or
/// have led, to any Service of its namespace.
pub(super) fn for_backends(
    caches: &dyn Lookup,
    side: Side,
    _: &ObjectKey,
    key: &ObjectKey,
) -> Vec<(Kind, ObjectKey)> {
    if side == Side::Tenant {
        return Vec::new();
    }
    let services = caches.names(Side::Tenant, &SERVICE, Some(&key.namespace));
    let policies = super::network_policy::keys(caches, Some(&key.namespace));
    services.iter().map(key_for).chain(policies).collect()
}

/// Sets or removes [`keys::ISOLATED`] on a super Namespace. `current` is `None` for a new one.
pub(super) fn mark(input: &Input<'_>, current: Option<&Value>, desired: &mut Value) -> Result<()> {
    let is_isolated = match input.config.policy.network_isolation {
        NetworkIsolation::All => true,
        NetworkIsolation::None => false,
        NetworkIsolation::New if current.is_some() => return Ok(()),
        // A new namespace of an adopted tenant is like its others.
        NetworkIsolation::New => match input.caches.tenant_namespaces().first() {
            Some(other) => input.caches.is_isolated(&input.conversion().super_namespace(other))?,
            None => true,
        },
    };
    desired.put(ANNOTATIONS, keys::ISOLATED, is_isolated.then_some("true"));
    Ok(())
}

fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    if input.namespace != NamespaceState::Active {
        return Ok(());
    }
    let (key, mut spec) = (input.copy_key(), None);
    if input.caches.is_isolated(&key.namespace)? {
        spec = desired_spec(input, &key)?;
    }
    match (spec, input.caches.get(Side::Super, &ISOLATION, &key)?) {
        (Some(spec), Some(mut policy)) => {
            let mut desired = policy.json.clone();
            desired.set("spec", spec);
            plan.converge(input, (Side::Super, &ISOLATION), &mut policy, desired)?;
        }
        (Some(spec), None) => {
            let labels = json!({keys::ISOLATION: "true"});
            let metadata = json!({"namespace": key.namespace, "name": key.name, "labels": labels});
            let policy = json!({"metadata": metadata, "spec": spec});
            plan.write(Side::Super, &ISOLATION, Change::Create(policy));
        }
        (None, Some(policy)) => plan.write(Side::Super, &ISOLATION, Change::Delete(policy.target)),
        (None, None) => {}
    }
    Ok(())
}

fn desired_spec(input: &Input<'_>, key: &ObjectKey) -> Result<Option<Value>> {
    Ok(match key.name.strip_prefix(PUBLISH) {
        Some(service) => publish(input, &key.sibling(service))?,
        None if key.name == DENY => Some(json!({"podSelector": {}, "policyTypes": ["Ingress"]})),
        None if key.name == ALLOW => {
            Some(allowance(&json!({}), &json!({"from": trusted_peers(input)})))
        }
        None => None,
    })
}

/// The tenant's own pods, those of no tenant, and the ranges that the administrator has named.
fn trusted_peers(input: &Input<'_>) -> Value {
    let own = json!({"matchLabels": {keys::CLUSTER: input.conversion().tenant.key}});
    let pods = [own, without_label(&json!({}), keys::CLUSTER)]
        .map(|pods| json!({"namespaceSelector": {}, "podSelector": pods}));
    let ranges = input.config.policy.allow_traffic_from.iter();
    let ranges = ranges.map(|range| json!({"ipBlock": {"cidr": range.trunc().to_string()}}));
    Value::from_iter(pods.into_iter().chain(ranges))
}

fn publish(input: &Input<'_>, key: &ObjectKey) -> Result<Option<Value>> {
    let Some(service) = input.caches.get(Side::Super, &SERVICE, key)? else { return Ok(None) };
    let pods = json!({"matchLabels": service.at("spec.selector")});
    Ok(published_rule(input, &service)?.map(|rule| allowance(&pods, &rule)))
}

/// The rule that admits traffic from outside the cluster to the pods of `service`, if it gets any.
fn published_rule(input: &Input<'_>, service: &Value) -> Result<Option<Value>> {
    if !service.has("spec.selector") || !service.has("spec.ports") {
        return Ok(None);
    }
    let ports = service.items("spec.ports").iter();
    let ports = ports.map(|port| json!({"protocol": port["protocol"], "port": port["targetPort"]}));
    let mut rule = json!({"ports": Value::from_iter(ports)});
    // Every pod can reach a node port anyway, and its traffic may come from any address of a node.
    let is_public = matches!(service.text("spec.type"), "NodePort" | "LoadBalancer");
    if is_public || service.has("spec.externalIPs") {
        return Ok(Some(rule));
    }
    for kind in [&INGRESS].into_iter().chain(route::kinds(input)) {
        let backends = if kind == &INGRESS { ingress::backends } else { route::backends };
        for entry in input.caches.each(Side::Super, kind, Some(service.namespace())) {
            if backends(&entry?.json).iter().any(|name| name == service.name()) {
                rule.set("from", outside_pod_ranges(input)?);
                return Ok(Some(rule));
            }
        }
    }
    Ok(None)
}

/// Narrows the rules of a tenant's `policy` that admit anybody to what our own policies admit.
/// Many charts ship such a rule for their database, and it must not open that to other tenants.
pub(super) fn narrow_open_rules(input: &Input<'_>, policy: &mut Value) -> Result<()> {
    let rules = policy.items("spec.ingress").iter().cloned();
    let (open, mut rules): (Vec<_>, Vec<_>) = rules.partition(network_policy::admits_anybody);
    if open.is_empty() || !input.caches.is_isolated(policy.namespace())? {
        return Ok(());
    }
    let mut published = Vec::new();
    for service in input.caches.each(Side::Super, &SERVICE, Some(policy.namespace())) {
        let service = service?;
        if network_policy::may_select_pods_of(policy, &service) {
            published.extend(published_rule(input, &service)?);
        }
    }
    for mut rule in open {
        for mut outside in published.iter().cloned() {
            outside.set_items("ports", network_policy::common_ports(&rule, &outside));
            rules.extend(Some(outside).filter(|outside| outside.has("ports")));
        }
        // Its other peers stay, since they may name more than ours do.
        rule.retain("from", |peer| !network_policy::is_everywhere(peer));
        rule.set_items("from", [rule.items("from"), trusted_peers(input).items("")].concat());
        rules.push(rule);
    }
    policy.set_items("spec.ingress", rules);
    Ok(())
}

/// The peers for an ingress controller on the host network or outside the cluster.
fn outside_pod_ranges(input: &Input<'_>) -> Result<Value> {
    let mut ranges = input.config.policy.protected_cidrs.clone();
    for node in input.caches.each(Side::Super, &NODE, None) {
        ranges.extend(parse_ranges(node?.items("spec.podCIDRs")));
    }
    let ranges = IpNet::aggregate(&ranges);
    let peer = |(all, is_ipv4): (&str, bool)| {
        let except =
            ranges.iter().filter(|it| it.addr().is_ipv4() == is_ipv4 && it.prefix_len() > 0);
        let mut peer = json!({"ipBlock": {"cidr": all}});
        peer.set_items("ipBlock.except", except.map(|range| range.to_string().into()));
        peer
    };
    Ok([("0.0.0.0/0", true), ("::/0", false)].map(peer).into())
}

fn allowance(pods: &Value, rule: &Value) -> Value {
    let pods = without_label(pods, keys::HAS_POLICY);
    json!({"podSelector": pods, "policyTypes": ["Ingress"], "ingress": [rule]})
}
