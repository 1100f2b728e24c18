//! Tables of what each kind of import plans. A step is written as its verb and kind.

use std::sync::Arc;

use antrea_mc_api::exchange::ExchangeResource;
use antrea_mc_api::label;
use antrea_mc_api::subsets::Subsets;
use mc_core::ObjectKey;
use mc_core::model::{Port, Protocol};
use mc_core::slices::{Backend, SliceContent};
use mc_runtime::cache::{Cached, Meta, ObjectVersion};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::identity::SameId;
use super::service::{Current, Plan};
use super::*;
use crate::watched::own_endpoints::Own;
use crate::watched::{Endpoints, Identity, Import, Policy, Service, ServiceImport, Slice};

fn cached<P>(name: &str, value: P) -> Arc<Cached<P>> {
    let key = ObjectKey::new("shop", name);
    let target = ObjectVersion { key, uid: name.to_owned(), resource_version: "1".to_owned() };
    Arc::new(Cached { target, value })
}

fn import(name: &str, spec: &Value) -> ExchangeResource {
    let body = serde_json::from_str(&json!({"spec": spec}).to_string()).unwrap();
    ExchangeResource::new(Meta { name: name.to_owned(), ..Meta::default() }, body)
}

fn describe(steps: impl IntoIterator<Item = Step>) -> String {
    let words = steps.into_iter().map(|step| match step {
        Step::AwaitHeartbeat => "heartbeat".to_owned(),
        Step::Write(kind, Change::Create(_)) => format!("create {kind:?}"),
        Step::Write(kind, Change::Delete(_)) => format!("delete {kind:?}"),
        Step::Write(kind, _) => format!("patch {kind:?}"),
        Step::Skip(_, why) => format!("skip: {why}"),
        Step::RequireFreeId(id) => format!("{id} is free"),
    });
    Vec::from_iter(words).join(", ")
}

fn ports() -> Vec<Port> {
    vec![Port::new("", Protocol::Tcp, 80).unwrap()]
}

fn service(is_ours: bool) -> Arc<Cached<Service>> {
    let (ip, is_plain) = ("10.96.0.9".to_owned(), true);
    let ports = Vec::from_iter(ports().into_iter().map(|port| port.with_target(None)));
    cached("antrea-mc-web", Service { is_ours, is_held: false, is_plain, ip, ports })
}

fn slice(owner_uid: &str, ip: &str) -> Arc<Cached<Slice>> {
    let backends = vec![Backend::ready(ip.parse().unwrap())];
    let content = SliceContent { family: backends[0].address.family(), ports: ports(), backends };
    let owner_uid = owner_uid.to_owned();
    cached("a", Slice { is_ours: true, owner_uid, content: Some(content), own: Vec::new() })
}

#[test]
fn a_service_is_imported_only_under_names_that_are_free() {
    let spec = json!({"spec": {"ports": [{"port": 80}]}});
    let spec =
        json!({"kind": "ServiceImport", "namespace": "shop", "name": "web", "serviceImport": spec});
    let import = import("shop-web-service", &spec);
    let mut ours = Arc::unwrap_or_clone(service(true));
    let Ok(Payload::Ports(imported)) = &import.payload else { panic!("{import:?}") };
    ours.value.ports.clone_from(imported);
    let unmarked = |ip: &str| {
        let (ips, ports) = (vec![ip.to_owned()], Vec::new());
        Some(cached("web", ServiceImport { is_marked: false, is_headless: false, ips, ports }))
    };
    let whole = Current {
        service: Some(Arc::new(ours)),
        service_import: unmarked("10.96.0.9"),
        endpoints: None,
        slices: vec![slice("antrea-mc-web", "10.1.0.1")],
    };
    let strangers = Current { service: Some(service(false)), ..whole.clone() };
    let others_import = Current { service_import: unmarked("10.96.0.1"), ..whole.clone() };
    let taken = "delete Slice, skip: it has a Service or Endpoints shop/antrea-mc-web of its own";
    for (is_exported, has_namespace, current, expected) in [
        (true, true, &Current::default(), "heartbeat, create Service"),
        (true, false, &Current::default(), ""),
        (true, true, &whole, ""),
        (true, true, &strangers, taken),
        (false, true, &whole, "delete ServiceImport, delete Slice, delete Service"),
        (false, true, &others_import, "delete Slice, delete Service"),
        (false, true, &strangers, "delete Slice"),
    ] {
        let (key, import) = (ObjectKey::new("shop", "web"), is_exported.then_some(&import));
        let steps = match service::plan(&key, import, has_namespace, current) {
            Plan::Done(steps) => steps,
            Plan::Import { steps, change, .. } => {
                steps.into_iter().chain(change.map(|it| Step::Write(Kind::Service, it))).collect()
            }
        };
        assert_eq!(describe(steps), expected);
    }
}

#[test]
fn slices_are_adopted_or_replaced_before_antreas_endpoints_are_emptied() {
    let imported: Subsets = [(ports(), ["10.1.0.1".parse().unwrap()])].into_iter().collect();
    let (current, marked, outdated) = Default::default();
    let own = Own { current, marked, outdated, is_leader_away: false };
    let antreas =
        cached("antrea-mc-web", Endpoints { is_ours: true, is_mirrored: true, is_empty: false });
    for (slices, endpoints, expected) in [
        (vec![slice("antrea-mc-web", "10.1.0.1")], None, ""),
        (vec![slice("antrea-mc-web", "10.1.0.2")], None, "patch Slice"),
        (vec![slice("", "10.1.0.1")], None, "patch Slice"),
        (vec![slice("an earlier Service", "10.1.0.1")], None, "create Slice, delete Slice"),
        (Vec::new(), Some(antreas), "create Slice, patch Endpoints"),
    ] {
        let current = Current { slices, endpoints, ..Current::default() };
        assert_eq!(describe(slices::plan(&service(true), &current, &imported, &own)), expected);
    }
}

#[test]
fn two_labels_never_have_one_number() {
    let label = label::normalised("", "app=web");
    let name = label::hash(&label);
    let spec = json!({"kind": "LabelIdentity", "labelIdentity": {"label": label, "id": 7}});
    let wanted = import(&name, &spec);
    let identity =
        |name: &str, id, is_held| cached(name, Identity { label: label.clone(), id, is_held });
    let holders =
        |is_held| SameId { identities: vec![identity("b", 7, is_held)], ..SameId::default() };
    let twice =
        SameId { imports: vec![cached("b", Import(import("b", &spec)))], ..SameId::default() };
    let create = "7 is free, create LabelIdentity";
    for (current, same_id, expected) in [
        (Some(identity(&name, 7, false)), SameId::default(), String::new()),
        (
            Some(identity(&name, 6, false)),
            SameId::default(),
            format!("delete LabelIdentity, {create}"),
        ),
        (None, holders(false), create.to_owned()),
        (None, holders(true), format!("delete LabelIdentity, {create}")),
        (None, twice, "skip: b has the ID 7 too".to_owned()),
    ] {
        assert_eq!(describe(identity::plan(Some(&wanted), current.as_deref(), &same_id)), expected);
    }
}

#[test]
fn a_policy_needs_its_tier_and_a_free_name() {
    let spec = json!({"priority": 1, "tier": "securityops"});
    let body =
        json!({"kind": "AntreaClusterNetworkPolicy", "name": "a", "clusternetworkpolicy": spec});
    let wanted = import("a", &body);
    let policy =
        |is_ours| Some(cached("a", Policy { is_ours, is_held: false, spec: spec.clone() }));
    for (import, current, tier, expected) in [
        (Some(&wanted), None, "securityops", "heartbeat, create Policy"),
        (Some(&wanted), policy(true), "securityops", ""),
        (Some(&wanted), policy(true), "other", "delete Policy, skip: it has no Tier securityops"),
        (Some(&wanted), policy(false), "other", "skip: it has a policy antrea-mc-a of its own"),
        (None, policy(true), "securityops", "delete Policy"),
        (None, policy(false), "securityops", ""),
    ] {
        let steps = policy::plan("a", import, current.as_deref(), &[tier.to_owned()]);
        assert_eq!(describe(steps), expected);
    }
}
