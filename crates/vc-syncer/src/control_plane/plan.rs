//! Decides what a control plane needs next.

use std::collections::BTreeMap;

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use mc_core::names::{is_dns_label, is_dns_subdomain};
use mc_core::patch;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::objects::{self, kubeconfig};
use super::pki::Pki;
use super::pod::{API_PORT, CONTROLLERS_KUBECONFIG, Pod};
use super::versions::{self, Versions};
use super::{CLAIM, PKI, POD, STATEFUL_SET, Settings, progress};
use crate::api::{Hosted, phase};
use crate::conversion::pod::has_ended;
use crate::conversion::{VirtualCluster, keys};
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::{manifest, quantity};

const STORAGE: &str = "spec.resources.requests.storage";

/// For how many days a certificate is issued, unless `spec.pkiExpireDays` says otherwise.
const DAYS: i64 = 365;

pub(crate) struct Input<'a> {
    pub tenant: &'a VirtualCluster,
    pub hosted: &'a Hosted,
    pub phase: &'a str,
    pub settings: &'a Settings,
    pub now: Timestamp,
    /// The Namespace named after the cluster key.
    pub namespace: Option<Object>,
    /// What the syncer has made in it, by kind and name.
    pub objects: BTreeMap<(&'static str, String), Object>,
    /// The super cluster's ranges of Service IPs.
    pub service_ranges: Vec<IpNet>,
    /// The copies of CoreDNS's pods. During a pause, those of all the tenant's pods.
    pub pods: Vec<Object>,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// It comes first, and the other changes need it.
    pub namespace: Option<Change>,
    /// Each after its kind.
    pub changes: Vec<(&'static str, Change)>,
    /// What the spec asks for and does not get.
    pub refusals: Vec<String>,
    /// Why the control plane is not ready, unless it is.
    pub waits_for: Option<String>,
    /// `None` leaves the VirtualCluster's as it is.
    pub phase: Option<&'static str>,
    /// The version of Kubernetes that it has last run.
    pub version: Option<String>,
}

impl Input<'_> {
    fn get(&self, kind: &'static str, name: &str) -> Option<&Object> {
        self.objects.get(&(kind, name.to_owned()))
    }

    fn recorded(&self, key: &str) -> Option<&str> {
        self.namespace.as_ref()?.at(ANNOTATIONS)[key].as_str()
    }
}

impl Plan {
    pub(crate) fn refusing(why: impl Into<String>) -> Self {
        let waits_for = Some("Its spec is not accepted.".to_owned());
        Self { refusals: vec![why.into()], waits_for, ..Self::default() }
    }

    /// Notes a refusal, after which the plan goes on with what the control plane has.
    fn accept<T>(&mut self, checked: Result<T, String>) -> Option<T> {
        checked.map_err(|why| self.refusals.push(why)).ok()
    }

    /// Returns whether anything changes.
    fn apply(
        &mut self,
        input: &Input<'_>,
        kind: &'static str,
        wanted: Value,
        owned: &[&str],
    ) -> bool {
        let current = input.get(kind, wanted.name());
        let change = manifest::apply(wanted, current, owned);
        change.map(|change| self.changes.push((kind, change))).is_some()
    }
}

pub(crate) fn plan(input: &Input<'_>) -> Result<Plan> {
    let Input { tenant, hosted, settings, .. } = *input;
    if let Err(why) = check_ownership(input) {
        return Ok(Plan::refusing(why));
    }
    let mut plan = Plan::default();
    if input.namespace.as_ref().is_some_and(|it| it.is_terminating()) {
        plan.waits_for = Some(format!("The namespace {} is still being deleted.", tenant.key));
        return Ok(plan);
    }
    let set = input.get("StatefulSet", STATEFUL_SET).filter(|set| progress::is_rolled_out(set));
    let has_run = set.and_then(|set| Versions::read(set.annotation(keys::VERSIONS)));
    let has_run = has_run.or_else(|| Versions::read(input.recorded(keys::VERSIONS)?));
    let versions = choose_versions(input, has_run.as_ref(), &mut plan);
    let Some((versions, service_cidr)) = versions.zip(choose_service_cidr(input, &mut plan)) else {
        return Ok(Plan::refusing(plan.refusals.join("; ")));
    };
    plan.namespace = record(input, has_run.as_ref(), &service_cidr);
    plan.version = has_run.as_ref().map(|it| it.kubernetes.clone());

    let pki = renewed_pki(input, &mut plan)?;
    plan.apply(input, "Secret", objects::pki(&tenant.key, &pki), &[]);
    plan.apply(input, "Secret", objects::admin_kubeconfig(&tenant.key, &pki), &[]);
    plan.apply(input, "Service", objects::service(&tenant.key, &hosted.spec), &[]);
    plan_claim(input, &mut plan);

    let is_paused = hosted.spec.paused == Some(true) && !hosted.is_restoring;
    let pod = Pod {
        settings,
        versions: &versions,
        service_cidr: &service_cidr,
        api_server_args: hosted.spec.api_server_args.as_deref().unwrap_or_default(),
        has_only_etcd: hosted.is_restoring,
    };
    let wanted = objects::stateful_set(&tenant.key, &pod, &pki, u8::from(!is_paused));
    let is_applied =
        input.get("StatefulSet", STATEFUL_SET).is_some_and(|it| manifest::is_applied(&wanted, it));
    plan.apply(input, "StatefulSet", wanted, &["spec.template.spec"]);

    if is_paused {
        pause(input, &mut plan);
    } else if hosted.is_restoring {
        plan.phase = Some(phase::RESTORING);
        plan.waits_for = Some(
            "It stays stopped until `vc-syncer tenant restore` has run to its end.".to_owned(),
        );
    } else {
        start(input, set.is_some() && is_applied, has_run.is_some(), &mut plan);
    }
    Ok(plan)
}

fn check_ownership(Input { tenant, hosted, namespace, .. }: &Input<'_>) -> Result<(), String> {
    if let Some(field) = hosted.foreign_field {
        return Err(format!(
            "it has {field}, so somebody else provides its control plane; remove that or spec.controlPlane"
        ));
    }
    if !is_dns_label(&tenant.key) {
        return Err("its name must be a DNS label".to_owned());
    }
    if !is_dns_subdomain(&tenant.cluster_domain) {
        return Err(format!("its clusterDomain {:?} is no domain name", tenant.cluster_domain));
    }
    // A restore changes uids, so the owner is known by its name.
    let is_ours = |it: &Object| {
        !it.label(keys::CONTROL_PLANE).is_empty()
            && it.annotation(keys::VC_NAMESPACE) == tenant.namespace
            && it.annotation(keys::VC_NAME) == tenant.name
    };
    match namespace.as_ref().is_none_or(is_ours) {
        true => Ok(()),
        false => Err(format!(
            "the namespace {} exists, and is not this tenant's; choose another name",
            tenant.key
        )),
    }
}

/// The settings' versions are for new tenants only, so that a new chart upgrades none of them.
fn choose_versions(
    input: &Input<'_>,
    has_run: Option<&Versions>,
    plan: &mut Plan,
) -> Option<Versions> {
    type Check = fn(&str, Option<&str>) -> Result<String, String>;
    let mut choose = |check: Check, named: Option<&str>, last: Option<&str>, usual: &str| {
        plan.accept(check(named.or(last).unwrap_or(usual), last)).or(last.map(str::to_owned))
    };
    let (spec, settings) = (&input.hosted.spec, input.settings);
    let last = has_run.map(|it| &*it.kubernetes);
    let kubernetes = choose(versions::kubernetes, spec.version.as_deref(), last, &settings.version);
    let last = has_run.map(|it| &*it.etcd);
    let etcd = choose(versions::etcd, spec.etcd_version.as_deref(), last, &settings.etcd_version);
    Some(Versions { kubernetes: kubernetes?, etcd: etcd? })
}

fn choose_service_cidr(input: &Input<'_>, plan: &mut Plan) -> Option<String> {
    let parse = |text: &str| {
        let ranges = text.split(',').map(|range| range.trim().parse::<IpNet>());
        ranges
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| format!("its serviceCidr {text:?} is no CIDR"))
    };
    let join = |ranges: &[IpNet]| Vec::from_iter(ranges.iter().map(IpNet::to_string)).join(",");
    let named = input.hosted.service_cidr.as_deref().map(|text| plan.accept(parse(text)));
    let named = named.map(|ranges| ranges.as_deref().map(join));
    match (input.recorded(keys::SERVICE_CIDR), named) {
        (Some(recorded), Some(Some(named))) if named != recorded => {
            plan.refusals.push(format!("its serviceCidr cannot change from {recorded}"));
            Some(recorded.to_owned())
        }
        (Some(recorded), _) => Some(recorded.to_owned()),
        (None, Some(named)) => named,
        (None, None) => Some(join(&input.service_ranges)),
    }
}

/// What must outlive the StatefulSet is kept on the Namespace, which lasts as long as the data.
fn record(input: &Input<'_>, has_run: Option<&Versions>, service_cidr: &str) -> Option<Change> {
    let current = input.namespace.as_ref();
    let mut desired =
        current.map_or_else(|| objects::namespace(input.tenant), |it| it.json.clone());
    desired.put(ANNOTATIONS, keys::VERSIONS, has_run.map(Versions::write));
    desired.put(ANNOTATIONS, keys::SERVICE_CIDR, service_cidr);
    match current {
        Some(current) => {
            Some(Change::Patch(current.target.clone(), patch::difference(current, &desired)?))
        }
        None => Some(Change::Create(desired)),
    }
}

fn renewed_pki(input: &Input<'_>, plan: &mut Plan) -> Result<Pki> {
    let days =
        Some(input.hosted.pki_expire_days.unwrap_or(DAYS)).filter(|days| (1..=3650).contains(days));
    let days =
        plan.accept(days.ok_or_else(|| "its pkiExpireDays must be from 1 to 3650".to_owned()));
    let mut pki = input.get("Secret", PKI).map(|secret| Pki::of(secret)).unwrap_or_default();
    let names = (&*input.tenant.key, &*input.tenant.cluster_domain);
    pki.renew(names, SignedDuration::from_hours(days.unwrap_or(DAYS) * 24), input.now)?;
    let server = format!("https://127.0.0.1:{API_PORT}");
    let config = kubeconfig("local", &server, &pki, &pki.user("controller-manager"));
    pki.0.insert(CONTROLLERS_KUBECONFIG.to_owned(), config.to_string());
    Ok(pki)
}

/// A claim that exists can only grow, and only the tenant's own spec makes it.
fn plan_claim(input: &Input<'_>, plan: &mut Plan) {
    const KIND: &str = "PersistentVolumeClaim";
    let spec = &input.hosted.spec;
    let wanted = objects::claim(&input.tenant.key, spec, input.settings);
    let size = |claim: &Value| quantity::thousandths(claim.text(STORAGE));
    if size(&wanted).is_none_or(|size| size == 0) {
        let why = format!("its storage {} is no size, such as 4Gi", wanted.at(STORAGE));
        return plan.refusals.push(why);
    }
    let Some(claim) = input.get(KIND, CLAIM) else {
        return plan.changes.push((KIND, Change::Create(wanted)));
    };
    let mut desired = claim.json.clone();
    if spec.storage_class_name.is_some()
        || !(claim.has("spec.storageClassName") || claim.has("spec.volumeName"))
    {
        desired.copy_from(&wanted, "spec.storageClassName");
    }
    if spec.storage.is_some() && size(&wanted) != size(claim) {
        desired.copy_from(&wanted, STORAGE);
    }
    let patch = patch::difference(claim, &desired);
    plan.changes.extend(patch.map(|patch| (KIND, Change::Patch(claim.target.clone(), patch))));
}

fn pause(input: &Input<'_>, plan: &mut Plan) {
    // A kubelet reports a deleted pod as ended before it has cleaned up after it.
    let running =
        Vec::from_iter(input.pods.iter().filter(|it| !has_ended(it) || it.is_terminating()));
    // Until the phase has stopped the syncing, the tenant's controllers would replace the pods.
    if [phase::PAUSING, phase::PAUSED].contains(&input.phase) {
        let doomed = running.iter().filter(|pod| !pod.is_terminating());
        plan.changes.extend(doomed.map(|pod| ("Pod", Change::Delete(pod.target.clone()))));
    }
    let (phase, why) = match running.len() + usize::from(input.get("Pod", POD).is_some()) {
        0 => (phase::PAUSED, "It is paused.".to_owned()),
        count => (phase::PAUSING, format!("{count} of its pods have yet to stop.")),
    };
    (plan.phase, plan.waits_for) = (Some(phase), Some(why));
}

fn start(input: &Input<'_>, is_up: bool, has_run: bool, plan: &mut Plan) {
    plan.phase = match input.phase {
        // An administrator has stopped the syncing.
        phase::ERROR if has_run => None,
        _ if is_up => Some(phase::RUNNING),
        phase::RUNNING => None,
        _ => Some(phase::STARTING),
    };
    let json = |kind, name| input.get(kind, name).map(|it| &it.json);
    plan.waits_for = match input.pods.iter().find(|pod| !pod.is_terminating()) {
        _ if !is_up => {
            Some(progress::of_control_plane(json("PersistentVolumeClaim", CLAIM), json("Pod", POD)))
        }
        _ if input.pods.iter().any(|pod| progress::is_ready(pod)) => None,
        Some(pod) => Some(progress::of_pod(pod)),
        None => Some(
            "CoreDNS has no pod yet; if that lasts, the tenant's Events in kube-system say why."
                .to_owned(),
        ),
    };
}
