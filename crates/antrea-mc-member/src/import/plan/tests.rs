//! Tables of what each kind of import plans. A step is written as its verb and kind.

use std::sync::Arc;

use antrea_mc_api::exchange::ExchangeResource;
use antrea_mc_api::label;
use antrea_mc_api::subsets::Subsets;
use mc_core::ObjectKey;
use mc_core::api::ServiceImportSpec;
use mc_core::locality::ClusterAffinity;
use mc_core::model::{IpFamily, Port, Protocol};
use mc_core::slices::{Backend, SliceContent};
use mc_runtime::cache::{Cached, Meta, ObjectVersion};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::endpoints::Own;
use super::identity::SameId;
use super::service::{Current, Plan};
use super::*;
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
    let (ips, families) = (vec!["10.96.0.9".to_owned()], vec![IpFamily::V4]);
    let ports = Vec::from_iter(ports().into_iter().map(|port| port.with_target(None)));
    cached(
        "antrea-mc-web",
        Service {
            is_ours,
            is_plain: true,
            is_single_stack: true,
            ips,
            families,
            ports,
            ..Service::default()
        },
    )
}

fn slice(owner_uid: &str, ip: &str) -> Arc<Cached<Slice>> {
    let backends = vec![Backend::ready(ip.parse().unwrap())];
    let content = SliceContent { family: backends[0].address.family(), ports: ports(), backends };
    let owner_uid = owner_uid.to_owned();
    cached(
        "a",
        Slice {
            is_ours: true,
            owner_uid,
            content: Some(content),
            cluster: None,
            is_labelled: true,
        },
    )
}

#[test]
fn a_service_is_imported_only_under_names_that_are_free() {
    let spec = json!({"spec": {"ports": [{"port": 80}]}});
    let spec =
        json!({"kind": "ServiceImport", "namespace": "shop", "name": "web", "serviceImport": spec});
    let import = import("shop-web-service", &spec);
    let unmarked = |ip: &str| {
        let spec = Some(ServiceImportSpec { ips: vec![ip.to_owned()], ..Default::default() });
        Some(cached("web", ServiceImport { spec, ..ServiceImport::default() }))
    };
    let whole = Current {
        service: Some(service(true)),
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
        assert_eq!(service_steps(is_exported.then_some(&import), has_namespace, current), expected);
    }
}

fn service_steps(
    import: Option<&ExchangeResource>,
    has_namespace: bool,
    current: &Current,
) -> String {
    describe(match service::plan(&ObjectKey::new("shop", "web"), import, has_namespace, current) {
        Plan::Done(steps) => steps,
        Plan::Import { steps, change, .. } => {
            steps.into_iter().chain(change.map(|it| Step::Write(Kind::Service, it))).collect()
        }
    })
}

#[test]
fn a_service_is_recreated_only_if_its_ip_is_of_no_use() {
    let slices = vec![slice("antrea-mc-web", "10.1.0.1")];
    let current = Current { service: Some(service(true)), slices, ..Current::default() };
    for (field, value, expected) in [
        ("ipFamilies", json!(["IPv4"]), ""),
        ("ipFamilies", json!(["IPv6", "IPv4"]), "patch Service"),
        ("ipFamilies", json!(["IPv6"]), "delete Service, create Service"),
        ("sessionAffinity", json!("ClientIP"), "patch Service"),
        ("type", json!("Headless"), "delete Service, create Service"),
    ] {
        let spec = json!({"spec": {"ports": [{"port": 80}], field: value}});
        let spec = json!({"kind": "ServiceImport", "namespace": "shop", "name": "web", "serviceImport": spec});
        assert_eq!(service_steps(Some(&import("web", &spec)), true, &current), expected, "{spec}");
    }
}

fn subsets(cluster: Option<&str>, ips: &[&str]) -> Subsets {
    let backends = ips.iter().map(|ip| Backend::ready(ip.parse().unwrap()));
    Subsets::of_backends(cluster.map(|id| id.parse().unwrap()).as_ref(), &ports(), backends)
}

#[test]
fn own_endpoints_come_from_the_service_and_no_others_from_its_range() {
    let own = Own {
        cluster: "east".parse().unwrap(),
        current: Some(subsets(None, &["10.96.0.2"])),
        known: ["10.96.0.1".parse().unwrap()].into(),
        affinity: ClusterAffinity::Unset,
        service_cidr: "10.96.0.0/16".parse().ok(),
    };
    let (east, west) =
        (subsets(Some("east"), &["10.96.0.2"]), subsets(Some("west"), &["10.97.0.1"]));
    for (listed, has_overlap) in [
        (subsets(Some("east"), &["10.96.0.7"]), false),
        (subsets(None, &["10.96.0.1"]), false),
        (subsets(Some("north"), &["10.96.0.1"]), true),
        (subsets(Some("north"), &["fd00::1"]), false),
    ] {
        let desired = own.merge(&Subsets::union([listed, west.clone()]), &service(true));
        assert_eq!(
            (desired.subsets, desired.has_overlap),
            (Subsets::union([east.clone(), west.clone()]), has_overlap)
        );
    }
}

#[test]
fn slices_are_adopted_or_replaced_before_antreas_endpoints_are_emptied() {
    let (key, service) = (ObjectKey::new("shop", "web"), service(true));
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
        assert_eq!(
            describe(slices::plan(
                &key,
                &service,
                &current,
                Vec::from_iter(subsets(None, &["10.1.0.1"]).backends())
            )),
            expected
        );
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
    let moved = json!({"kind": "AntreaClusterNetworkPolicy", "name": "a", "clusternetworkpolicy": {"priority": 1, "tier": "typo"}});
    let moved = import("a", &moved);
    let policy =
        |is_ours| Some(cached("a", Policy { is_ours, is_held: false, spec: spec.clone() }));
    for (import, current, tier, expected) in [
        (Some(&wanted), None, "securityops", "heartbeat, create Policy"),
        (Some(&wanted), policy(true), "securityops", ""),
        (Some(&wanted), policy(true), "other", "delete Policy, skip: it has no Tier securityops"),
        (Some(&wanted), policy(false), "other", "skip: it has a policy antrea-mc-a of its own"),
        (Some(&moved), policy(true), "securityops", "skip: it has no Tier typo"),
        (None, policy(true), "securityops", "delete Policy"),
        (None, policy(false), "securityops", ""),
    ] {
        let steps = policy::plan("a", import, current.as_deref(), &[tier.to_owned()]);
        assert_eq!(describe(steps), expected);
    }
}
