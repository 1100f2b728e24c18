//! `--mirror-service-ips`. A Service's IP is immutable, but an `ExternalName` Service has none, and
//! can choose one when it changes type. So the tenant's Service passes through that type. It is
//! never deleted, and keeps its uid and all that it owns. Meanwhile its spec is saved in
//! [`keys::MIRRORING`], from which any later reconcile finishes the job.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use mc_core::Warning;
use mc_core::names::digest;
use mc_runtime::queue::Pending;
use mc_runtime::writer::{Change, Rejection};
use serde_json::{Value, json};

use super::{SERVICE, managed_fields, ranges};
use crate::conversion::keys;
use crate::conversion::service::{cluster_ip, ips_of, same_port};
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::kinds::endpoints::api_server;
use crate::object::Object;
use crate::plan::{Input, Plan, Side, Step};

/// Labels the Service on which the change is tried first.
const PROBE: &str = "tenancy.x-k8s.io/v1.ip-probe";

/// The `externalName` of a Service that is between two IPs.
const NOWHERE: &str = "mirroring.invalid";

/// The fields of a spec that change, or must be absent, while its type is `ExternalName`.
const SET_ASIDE: [&str; 12] = [
    "type",
    "externalName",
    "clusterIP",
    "clusterIPs",
    "ipFamilies",
    "ipFamilyPolicy",
    "healthCheckNodePort",
    "externalTrafficPolicy",
    "internalTrafficPolicy",
    "allocateLoadBalancerNodePorts",
    "loadBalancerClass",
    "loadBalancerSourceRanges",
];

/// How long to leave a Service alone after it was refused what its copy has.
pub(super) const PAUSE: Duration = Duration::from_secs(600);

pub(super) fn is_probe(service: &Value) -> bool {
    service.label(PROBE) == "true"
}

/// Makes `original` an `ExternalName` if it lacks the IP of `copy`. A probe Service with the same
/// spec tries the change first, and `original` is changed only if that works.
pub(super) fn begin(
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    copy: &Value,
) -> Result<()> {
    let mut pairs = original.items("spec.clusterIPs").iter().zip(copy.items("spec.clusterIPs"));
    let differs = cluster_ip(original).and(cluster_ip(copy)).is_some()
        && pairs.any(|(ours, theirs)| ours != theirs);
    if !differs || !input.config.mirrors_service_ips {
        return Ok(());
    }
    let message = format!("it would get the IP {}", copy.text("spec.clusterIP"));
    plan.push(Step::Summary(Warning { reason: "Mirrored", message }));
    if input.state.paused_until.is_some() {
        bail!(not_mirrored(copy, "this cluster has refused the Service that IP"));
    }
    if let Some(rejection) = input.rejections.first() {
        bail!(not_mirrored(copy, &explain(rejection)));
    }
    if ranges::add_missing(input, plan, copy)? {
        // The tenant's allocator needs a moment to see the range.
        plan.requeue_after = Some(Duration::from_secs(1));
        return Ok(());
    }
    let in_use = ips_in_use(input, original)?;
    let ips = Vec::from_iter(ips_of(copy));
    if ips.iter().any(|ip| in_use.contains(ip)) {
        bail!(not_mirrored(copy, "another Service of this cluster has it"));
    }
    let mut original = input.in_full(Side::Tenant, original)?.clone();
    ensure!(original.annotation(keys::MIRRORING).is_empty(), Pending("it is changing".to_owned()));
    let is_chosen = *input.key != api_server()
        && ["f:clusterIP", "f:clusterIPs"]
            .iter()
            .any(|it| managed_fields::has_manager(&original, it));
    let changed = is_chosen.then(|| Step::Warn(ip_changed(&all_ips(&original), &all_ips(copy))));
    let mut probe = Object::planned(probe_for(&original));
    // If the probe is left over, its own reconcile deletes it.
    plan.locked = Some(probe.target.key.clone());
    plan.attempt(|plan| {
        plan.write(Side::Tenant, &SERVICE, Change::Create(probe.json.clone()));
        // Without this annotation the Service itself would stay an `ExternalName`.
        plan.push(Step::Require {
            key: probe.target.key.clone(),
            annotation: keys::MIRRORING,
            otherwise: not_mirrored(copy, &format!("a webhook removes {}", keys::MIRRORING)),
        });
        let mut desired = with_own_type(&probe);
        take_ips(copy, &mut desired);
        let nearby = Vec::from_iter(ips.iter().map(|ip| neighbour(*ip, &in_use).to_string()));
        desired.set("spec.clusterIP", nearby.first().cloned());
        desired.set("spec.clusterIPs", nearby);
        plan.converge(input, (Side::Tenant, &SERVICE), &mut probe, desired)?;
        plan.write(Side::Tenant, &SERVICE, Change::Delete(probe.target));
        let mut desired = without_ip(&original);
        // After an earlier change, the manifest still names the IP that was recorded then.
        if is_chosen && original.annotation(keys::ASKED_IP).is_empty() {
            desired.put(ANNOTATIONS, keys::ASKED_IP, original.text("spec.clusterIP"));
        }
        managed_fields::save(&original, &mut desired);
        plan.converge(input, (Side::Tenant, &SERVICE), &mut original, desired)
    })?;
    changed.into_iter().chain([Step::Replan]).for_each(|step| plan.push(step));
    Ok(())
}

/// The IPs of the tenant's Services, but for `own`.
fn ips_in_use(input: &Input<'_>, own: &Value) -> Result<BTreeSet<IpAddr>> {
    let mut in_use = BTreeSet::new();
    for service in input.caches.each(Side::Tenant, &SERVICE, None) {
        let service = service?;
        in_use.extend(ips_of(&service).filter(|_| service.uid() != own.uid()));
    }
    Ok(in_use)
}

/// A Service's IP, or both of them.
pub(super) fn all_ips(service: &Value) -> String {
    let second = service.items("spec.clusterIPs").get(1).and_then(Value::as_str);
    Vec::from_iter(cluster_ip(service).into_iter().chain(second)).join(" and ")
}

pub(super) fn ip_changed(asked: &str, given: &str) -> Warning {
    let message = format!("the super cluster cannot give it the IP {asked}, so it has {given}");
    Warning { reason: "ClusterIPChanged", message }
}

/// A free IP beside `ip`, and so in the same range. The probe must not take `ip` itself: the API
/// server's repair loop can keep the IP of a short-lived Service allocated for minutes.
fn neighbour(ip: IpAddr, in_use: &BTreeSet<IpAddr>) -> IpAddr {
    let block = IpNet::new(ip, IpNet::from(ip).max_prefix_len() - 3);
    let mut others = block.iter().flat_map(IpNet::hosts).skip(1);
    others.find(|other| *other != ip && !in_use.contains(other)).unwrap_or(ip)
}

fn probe_for(original: &Value) -> Value {
    let name = format!("vc-ip-probe-{}", &digest(original.uid())[..10]);
    let metadata = json!({"namespace": original.namespace(), "name": name});
    let mut probe = json!({"metadata": metadata, "spec": original["spec"]});
    // An admission policy may depend on labels and annotations.
    [LABELS, ANNOTATIONS].iter().for_each(|map| probe.copy_from(original, map));
    probe.put(LABELS, PROBE, "true");
    drop_node_ports(&mut probe);
    without_ip(&probe)
}

/// Restores a Service's type. The IP or node ports may have been taken meanwhile, and any are
/// better than none. So each retry after a rejection asks for less: first without the node ports,
/// then without the IP, then without both.
pub(super) fn finish(
    input: &Input<'_>,
    plan: &mut Plan,
    mut original: Object,
    copy: Option<&Value>,
) -> Result<()> {
    let rejections = input.rejections.len();
    let mut desired = with_own_type(&original);
    if let Some(copy) = copy.filter(|copy| cluster_ip(copy).is_some() && is_between_ips(&original))
    {
        take_ips(copy, &mut desired);
    }
    if matches!(rejections, 1 | 3) {
        drop_node_ports(&mut desired);
    }
    if rejections >= 2 {
        desired.clear("spec", &["clusterIP", "clusterIPs"]);
    }
    let takes_any_ip = !desired.has("spec.clusterIP");
    let converge =
        |plan: &mut Plan| plan.converge(input, (Side::Tenant, &SERVICE), &mut original, desired);
    plan.attempt_if(rejections < 3, converge)?;
    if takes_any_ip {
        plan.push(Step::Pause(PAUSE));
    } else {
        plan.push(Step::Replan);
    }
    Ok(())
}

/// `service` as an `ExternalName`, with its former spec saved in an annotation.
fn without_ip(service: &Value) -> Value {
    let mut wanted = service.clone();
    wanted.put(ANNOTATIONS, keys::MIRRORING, service["spec"].to_string());
    wanted.clear("spec", &SET_ASIDE);
    drop_node_ports(&mut wanted);
    wanted.set("spec.type", "ExternalName");
    wanted.set("spec.externalName", NOWHERE);
    wanted
}

/// The reverse of [`without_ip`], with the edits that the tenant has made since.
fn with_own_type(service: &Value) -> Value {
    let record: Value =
        serde_json::from_str(service.annotation(keys::MIRRORING)).unwrap_or_default();
    let mut wanted = service.clone();
    wanted.put(ANNOTATIONS, keys::MIRRORING, Value::Null);
    if !is_between_ips(service) {
        if service.text("spec.externalName") == NOWHERE {
            wanted.clear("spec", &["externalName"]);
        }
        return wanted;
    }
    SET_ASIDE.iter().for_each(|field| wanted.put("spec", field, record[field].clone()));
    for port in wanted.items_mut("spec.ports") {
        if let Some(old) = same_port(record.items("ports"), port) {
            port.copy_from(old, "nodePort");
        }
    }
    wanted
}

fn is_between_ips(service: &Value) -> bool {
    service.text("spec.type") == "ExternalName" && service.text("spec.externalName") == NOWHERE
}

fn drop_node_ports(service: &mut Value) {
    service.clear("spec", &["healthCheckNodePort"]);
    service.items_mut("spec.ports").iter_mut().for_each(|port| port.clear("", &["nodePort"]));
}

pub(super) fn take_ips(copy: &Value, service: &mut Value) {
    for field in ["spec.clusterIP", "spec.clusterIPs", "spec.ipFamilies"] {
        service.copy_from(copy, field);
    }
}

fn not_mirrored(copy: &Value, why: &str) -> Warning {
    let message = format!("it cannot have the IP {}: {why}", copy.text("spec.clusterIP"));
    Warning { reason: "NotMirrored", message }
}

fn explain(rejection: &Rejection) -> String {
    match rejection.invalid_field("spec.clusterIPs") {
        Some(cause) if !cause.contains("already allocated") => {
            "this cluster's Service range must cover the super cluster's; set its API server's --service-cluster-ip-range to that".to_owned()
        }
        _ => rejection.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn balancer() -> Value {
        json!({"metadata": {"annotations": {}}, "spec": {
            "type": "LoadBalancer", "clusterIP": "10.0.0.1", "clusterIPs": ["10.0.0.1"],
            "externalTrafficPolicy": "Local", "healthCheckNodePort": 30001, "selector": {"a": "b"},
            "ports": [{"port": 80, "protocol": "TCP", "nodePort": 30002}],
        }})
    }

    #[test]
    fn a_service_comes_back_whole_and_with_its_tenants_edits() {
        let mut between = without_ip(&balancer());
        let ports = json!([{"port": 80, "protocol": "TCP"}]);
        assert_eq!(
            between["spec"],
            json!({"type": "ExternalName", "externalName": NOWHERE, "selector": {"a": "b"}, "ports": ports})
        );
        let mut edited = balancer();
        for service in [&mut between, &mut edited] {
            service.set("spec.selector.a", "c");
        }
        assert_eq!(with_own_type(&between), edited);
    }

    #[test]
    fn a_type_that_the_tenant_has_set_meanwhile_voids_the_record() {
        let mut between = without_ip(&balancer());
        between.set("spec.type", "ClusterIP");
        let voided = with_own_type(&between);
        assert_eq!(voided.text("spec.type"), "ClusterIP");
        assert!(!voided.has("spec.externalName") && voided.annotation(keys::MIRRORING).is_empty());
    }
}
