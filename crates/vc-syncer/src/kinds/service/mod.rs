//! Services. A tenant must see the IP and the node ports that work, which are those of the copy. So
//! a webhook gives a new Service an IP that is free in the super cluster, and a copy asks for its
//! original's IP and ports. If it gets others, the original is changed.

pub(crate) mod admission;
pub(crate) mod health_check;
mod managed_fields;
mod mirror;
mod node_ports;
pub(crate) mod ranges;
pub(super) mod remade;

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use mc_core::ObjectKey;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::endpoints::{ENDPOINTS, SLICE};
use super::{isolation, network_policy};
use crate::conversion::service::cluster_ip;
use crate::conversion::{Gate, keys, service};
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::downward::{self, Downward, Narrowing, RuleContext};
use crate::plan::{Input, Kind, KindSpec, Lookup, NamespaceState, Plan, Side, Step};
use crate::policy::{exposure, violation};

const FLAG: &str = "--allow-external-ips";

pub(crate) static SERVICE: KindSpec =
    KindSpec { is_dependency: true, related, ..KindSpec::downward::<Service>("services", plan) };

/// A Service decides whether its Endpoints and slices get a copy, and its copy which ports are open.
fn related(
    caches: &dyn Lookup,
    side: Side,
    _: &ObjectKey,
    key: &ObjectKey,
) -> Vec<(Kind, ObjectKey)> {
    if side == Side::Super {
        let policies = network_policy::keys(caches, Some(&key.namespace));
        return policies.into_iter().chain([isolation::key_for(key)]).collect();
    }
    let slices = caches.names(side, &SLICE, Some(&key.namespace)).into_iter();
    slices.map(|slice| (&SLICE, slice)).chain([(&ENDPOINTS, key.clone())]).collect()
}

fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let original = input.original()?;
    // The first five arms run even with `--mirror-service-ips` off: it may have been turned off
    // half-way through a change.
    match (original, own_copy(input)?) {
        (Some(probe), _) if mirror::is_probe(&probe) => {
            plan.write(Side::Tenant, &SERVICE, Change::Delete(probe.target));
            Ok(())
        }
        (Some(original), copy) if !original.annotation(keys::MIRRORING).is_empty() => {
            mirror::finish(input, plan, original, copy.as_deref())
        }
        (Some(original), copy) if !original.annotation(keys::FORMER_HEALTH_PORT).is_empty() => {
            health_check::finish(input, plan, original, copy.as_deref())
        }
        (Some(original), _) if !original.annotation(keys::MANAGED_FIELDS).is_empty() => {
            managed_fields::restore(input, plan, &original)
        }
        (_, Some(copy)) if !copy.annotation(keys::REMAKING).is_empty() => {
            remade::finish(input, plan, copy)
        }
        (Some(original), Some(copy)) if !original.is_terminating() => {
            downward::plan(&Rule, input, plan)?;
            // The periodic check finds an isolation policy only through its Service.
            let (kind, key) = isolation::key_for(input.key);
            plan.push(Step::Enqueue(kind, key));
            // Those steps change the copy, which enqueues this key again.
            if copy.annotation(keys::UID) != original.uid()
                || node_ports::have_changed(&original, &copy)
            {
                return Ok(());
            }
            plan.end_sequence(Ok(()))?;
            let sent_up = node_ports::send_up(input, plan, &original, &copy);
            plan.end_sequence(sent_up)?;
            let mirrored = mirror::begin(input, plan, &original, &copy);
            plan.end_sequence(mirrored)?;
            health_check::begin(input, plan, &original, &copy)
        }
        (original, copy) => {
            // The webhook has warned only the Service's creator, which may be a controller.
            if let Some(new) = original.filter(|it| copy.is_none() && cluster_ip(it).is_some())
                && let Some(asked) = new.at(ANNOTATIONS)[keys::ASKED_IP].as_str()
                && asked != new.text("spec.clusterIP")
            {
                plan.push(Step::Warn(mirror::ip_changed(asked, new.text("spec.clusterIP"))));
            }
            downward::plan(&Rule, input, plan)
        }
    }
}

fn own_copy(input: &Input<'_>) -> Result<Option<Object>> {
    let copy = input.caches.get(Side::Super, &SERVICE, &input.copy_key())?;
    Ok(copy.filter(|copy| input.is_a_copy(copy) && input.namespace == NamespaceState::Active))
}

struct Rule;

impl Downward for Rule {
    /// The temporary `ExternalName` type of IP mirroring must not reach the copy.
    fn wants(&self, _: &RuleContext<'_>, original: &Value) -> Result<bool> {
        Ok(original.annotation(keys::MIRRORING).is_empty())
    }

    /// The copy holds addresses, so it is replaced only for what an update cannot change.
    fn survives_new_uid(&self, original: &Value, copy: &Value) -> bool {
        let is_headless = |service: &Value| service.text("spec.clusterIP") == "None";
        let is_alike = |field: &&str| original.at(field) == copy.at(field);
        is_headless(original) == is_headless(copy)
            && ["spec.ipFamilyPolicy", "spec.loadBalancerClass"].iter().all(is_alike)
    }

    fn create(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        service::prepare(copy);
        ranges::ask_for_ip(context, original, copy)?;
        node_ports::ask(context, original, copy);
        // If the IP is known already, this saves a second write.
        copy.put(ANNOTATIONS, keys::SUPER_IP, cluster_ip(copy).map(str::to_owned));
        // Under `VServiceExternalIP` the syncer itself put the super cluster's IP there.
        copy.retain("spec.externalIPs", |ip| ip != original.annotation(keys::SUPER_IP));
        apply_external_ip_policy(context, &Value::Null, copy);
        Ok(())
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        let current = copy.clone();
        context.conversion.copy_meta_down(original, copy);
        service::update(original, copy);
        // An `ExternalName` that changes its type gets its first IP.
        if !current.has("spec.clusterIP") {
            ranges::ask_for_ip(context, original, copy)?;
        }
        node_ports::ask(context, original, copy);
        if context.conversion.has(Gate::VServiceExternalIP) {
            copy.copy_from(&current, "spec.externalIPs");
        }
        apply_external_ip_policy(context, &current, copy);
        Ok(())
    }

    fn narrowings(&self) -> &[Narrowing] {
        &[exposure::narrow_service, exposure::narrow_selector]
    }

    fn back_populate(
        &self,
        context: &RuleContext<'_>,
        copy: &Value,
        original: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_up(copy, original);
        service::back_populate(context.conversion, copy, original);
        Ok(())
    }
}

/// Applies the policy on external IPs, with which a Service captures all pods' traffic to an
/// address.
fn apply_external_ip_policy(context: &mut RuleContext<'_>, current: &Value, copy: &mut Value) {
    if !context.policy.allow_external_ips {
        drop_external_ips(context, current, copy);
    }
    if copy.text("spec.type") == "ClusterIP" && !copy.has("spec.externalIPs") {
        copy.clear("spec", &["externalTrafficPolicy"]);
    }
}

fn drop_external_ips(context: &mut RuleContext<'_>, current: &Value, copy: &mut Value) {
    copy.retain("spec.externalIPs", |ip| {
        let keeps = current.items("spec.externalIPs").contains(ip);
        context.warnings.push(violation(keeps, &format!("the external IP {ip}"), FLAG));
        keeps
    });
    if let Some(ip) = copy.at("spec.loadBalancerIP").as_str() {
        context.warnings.push(violation(
            ip == current.text("spec.loadBalancerIP"),
            &format!("the loadBalancerIP {ip}"),
            FLAG,
        ));
        copy.copy_from(current, "spec.loadBalancerIP");
    }
}
