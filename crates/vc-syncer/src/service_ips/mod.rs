//! `--mirror-service-ips`. A Service's IP cannot be edited, but one of type `ExternalName` has none,
//! and can choose one as it leaves that type. So the tenant's Service passes through that type. It
//! is never deleted, and keeps its uid and all that it owns. Meanwhile it has its spec in
//! [`keys::MIRRORING`], from which any later run finishes the job.

mod remade;

use std::time::Duration;

use anyhow::Result;
use mc_core::names::digest;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

pub(crate) use self::remade::sync_addresses;
use crate::conversion::service::cluster_ip;
use crate::conversion::{Refusal, keys};
use crate::down;
use crate::held::{Object, Objects};
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::key::Kind;
use crate::rules::{Downward, endpoints};
use crate::run::{Run, Side, Standing};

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

/// How long a Service is left alone that was refused the IP which its probe was given.
const PAUSE: Duration = Duration::from_secs(600);

/// [`down::sync`] for a Service, with the mirroring around it.
pub(crate) async fn sync(run: &mut Run<'_>, rule: &dyn Downward) -> Result<()> {
    let (originals, key) = (run.tenant.of(Kind::Service), &run.key.object);
    // All but the last step also run with the flag off: it may have been turned off half-way.
    match run.original(originals)? {
        Some(probe) if probe.label(PROBE) == "true" => {
            if !run.tenant.notes.is_probing(key) {
                run.write(Side::Tenant, originals, Change::Delete(probe.target)).await?;
            }
            return Ok(());
        }
        Some(original) if !original.annotation(keys::MIRRORING).is_empty() => {
            return finish(run, original).await;
        }
        _ => {}
    }
    if let Some(copy) =
        own_copy(run).await?.filter(|copy| !copy.annotation(keys::REMAKING).is_empty())
    {
        return remade::finish(run, copy).await;
    }
    down::sync(run, rule).await?;

    // The tenant's API server keeps its own Service on the first IP of the range.
    if !run.syncer.options.mirror_service_ips || *key == endpoints::api_server() {
        return Ok(());
    }
    let Some((original, copy)) = originals.find(key)?.zip(own_copy(run).await?) else {
        return Ok(());
    };
    let differs =
        cluster_ip(&original).zip(cluster_ip(&copy)).is_some_and(|(ours, theirs)| ours != theirs);
    if !differs || original.is_terminating() || copy.annotation(keys::UID) != original.uid() {
        return Ok(());
    }
    if run.syncer.writer.is_dry_run() {
        let message = format!("it would get the IP {}", copy.text("spec.clusterIP"));
        run.warn(&Refusal { reason: "Mirrored", message }).await;
        return Ok(());
    }
    if run.is_paused() {
        return Err(not_mirrored(&copy, "this cluster has refused the Service that IP").into());
    }
    begin(run, original, &copy).await.map_err(|error| match run.refusal(&error) {
        Some(_) => not_mirrored(&copy, &explain(&error)).into(),
        None => error,
    })
}

async fn own_copy(run: &Run<'_>) -> Result<Option<Object>> {
    let copy = run.syncer.host.of(Kind::Service).find(&run.copy_key())?;
    let copy = copy.filter(|copy| down::is_a_copy(run, copy));
    Ok(if copy.is_some() && run.standing().await? == Standing::Open { copy } else { None })
}

/// The Service is not touched until the tenant has let its like take the IP.
async fn begin(run: &mut Run<'_>, mut original: Object, copy: &Object) -> Result<()> {
    let (syncer, tenant) = (run.syncer, run.tenant);
    let probe = run.key.object.sibling(format!("vc-ip-probe-{}", &digest(original.uid())[..10]));
    tenant.notes.set_probing(&probe, true);
    let tried = try_on_probe(run, &probe.name, &original, copy).await;
    tenant.notes.set_probing(&probe, false);
    // If the probe is left over, its own run deletes it.
    syncer.wake(tenant, Kind::Service, probe);
    tried?;

    let wanted = without_ip(&original);
    run.converge(Side::Tenant, tenant.of(Kind::Service), &mut original, wanted).await?;
    finish(run, original).await
}

async fn try_on_probe(run: &mut Run<'_>, name: &str, original: &Value, copy: &Value) -> Result<()> {
    let originals = run.tenant.of(Kind::Service);
    let metadata = json!({"namespace": original.namespace(), "name": name});
    let mut like = json!({"metadata": metadata, "spec": original["spec"]});
    // An admission policy may go by these.
    [LABELS, ANNOTATIONS].iter().for_each(|map| like.follow(original, map));
    like.put(LABELS, PROBE, "true");
    drop_node_ports(&mut like);
    let made = run.write(Side::Tenant, originals, Change::Create(without_ip(&like))).await?;
    let Some(mut probe) = made.as_ref().map(Object::of) else { return Ok(()) };
    let mut wanted = with_own_type(&probe);
    take_ips(copy, &mut wanted);
    let tried = run.converge(Side::Tenant, originals, &mut probe, wanted).await;
    run.write(Side::Tenant, originals, Change::Delete(probe.target)).await.and(tried)
}

/// Gives a Service its type back. What it has let go of may have been taken since, and then any IP
/// or node port is better than none.
async fn finish(run: &mut Run<'_>, mut original: Object) -> Result<()> {
    let mut wanted = with_own_type(&original);
    let copy = own_copy(run).await?.filter(|copy| cluster_ip(copy).is_some());
    if let Some(copy) = copy.filter(|_| is_between_ips(&original)) {
        take_ips(&copy, &mut wanted);
    }
    let mut any_ip = wanted.clone();
    any_ip.clear("spec", &["clusterIP", "clusterIPs"]);
    let mut choices = [wanted.clone(), wanted, any_ip.clone(), any_ip];
    choices.iter_mut().skip(1).step_by(2).for_each(drop_node_ports);

    let (originals, mut outcome) = (run.tenant.of(Kind::Service), Ok(()));
    for choice in choices {
        let has_any_ip = !choice.has("spec.clusterIP");
        outcome = run.converge(Side::Tenant, originals, &mut original, choice).await;
        if outcome.is_ok() && has_any_ip {
            run.pause(PAUSE);
        }
        if !outcome.as_ref().is_err_and(|error| run.refusal(error).is_some()) {
            break;
        }
    }
    outcome
}

/// `service` as an `ExternalName`, with the record of what it was.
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
        let is_the_same =
            |old: &&Value| old["port"] == port["port"] && old["protocol"] == port["protocol"];
        if let Some(old) = record.items("ports").iter().find(is_the_same) {
            port.follow(old, "nodePort");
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

fn take_ips(copy: &Value, service: &mut Value) {
    for field in ["spec.clusterIP", "spec.clusterIPs", "spec.ipFamilies"] {
        service.follow(copy, field);
    }
}

fn not_mirrored(copy: &Value, why: &str) -> Refusal {
    let message = format!("it cannot have the IP {}: {why}", copy.text("spec.clusterIP"));
    Refusal { reason: "NotMirrored", message }
}

fn explain(refusal: &anyhow::Error) -> String {
    let cause = refusal.root_cause().to_string();
    match cause.rsplit_once("Invalid value: ").filter(|_| cause.contains("spec.clusterIPs")) {
        Some((_, cause)) => {
            format!("{cause}; this cluster's Service range must cover the super cluster's")
        }
        None => cause,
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
