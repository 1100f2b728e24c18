//! Tables of what each kind plans.

mod clusters;
mod custom;
mod pods;
mod services;
mod storage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{CacheError, ObjectVersion};
use mc_runtime::writer::{Change, Rejection};
use serde_json::{Value, json};

use self::clusters::{Clusters, check, copy_of, edited, original, terminating};
use super::claim::CLAIM;
use super::class::STORAGE_CLASS;
use super::config_map::CONFIG_MAP;
use super::disruption_budget::DISRUPTION_BUDGET;
use super::endpoints::ENDPOINTS;
use super::event::EVENT;
use super::ingress::INGRESS;
use super::namespace::NAMESPACE;
use super::network_policy::NETWORK_POLICY;
use super::node::NODE;
use super::pod::POD;
use super::secret::SECRET;
use super::service::SERVICE;
use super::service_account::SERVICE_ACCOUNT;
use super::volume::VOLUME;
use crate::conversion::node::VirtualNodeConfig;
use crate::conversion::{keys, network_policy};
use crate::fixtures::conversion;
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::object::Object;
use crate::plan::Side::{Super, Tenant};
use crate::plan::{
    Answer, Input, Kind, LiveRead, LiveReads, Lookup, NamespaceState, Plan, Side, Step, SyncState,
    TenantConfig,
};
use crate::policy::Policy;
use crate::sharing::Sharing;

#[test]
fn a_copy_follows_its_original_and_is_deleted_only_after_a_live_read() {
    let map = original(json!({"data": {"a": "1"}}));
    let alone = Clusters::default().with(Tenant, &CONFIG_MAP, &map);
    let orphan = Clusters::default().with(Super, &CONFIG_MAP, &copy_of(&map));
    let with_original = |fields| orphan.clone().with(Tenant, &CONFIG_MAP, &edited(&map, fields));
    let in_namespace =
        |state, clusters: &Clusters| Clusters { namespace: Some(state), ..clusters.clone() };
    let strangers = json!({"metadata": {"namespace": "team-app", "name": "a"}});
    let failed =
        Clusters { state: SyncState { has_failed: true, ..SyncState::default() }, ..alone.clone() };
    check(
        &CONFIG_MAP,
        "app/a",
        [
            ("it is new", alone.clone(), "create Super ConfigMap"),
            ("they agree", with_original(json!({})), ""),
            ("it has changed", with_original(json!({"data": {"a": "2"}})), "patch Super ConfigMap"),
            ("it is gone", orphan.clone(), "delete Super ConfigMap"),
            (
                "it has a successor",
                with_original(json!({"metadata": {"uid": "2"}})),
                "delete Super ConfigMap",
            ),
            ("the cache lags", orphan.clone().with_uncached(Tenant, &CONFIG_MAP, &map), ""),
            (
                "another control plane answers",
                Clusters { is_replaced: true, ..orphan.clone() },
                "fail: replaced",
            ),
            ("its namespace is not there yet", in_namespace(NamespaceState::NotReady, &alone), ""),
            ("its namespace is another's", in_namespace(NamespaceState::NotOwned, &orphan), ""),
            (
                "its name is taken",
                failed.with_uncached(Super, &CONFIG_MAP, &strangers),
                "fail: the super cluster has something else",
            ),
        ],
    );
}

#[test]
fn the_first_to_name_a_host_owns_it() {
    let ingress = |namespace, host| json!({"metadata": {"namespace": namespace, "name": "a"}, "spec": {"rules": [{"host": host}]}});
    let beside = |namespace, host| {
        let other = edited(&ingress(namespace, host), json!({"metadata": {"name": "b"}}));
        let own = original(ingress("app", "shop.test"));
        Clusters::default().with(Super, &INGRESS, &other).with(Tenant, &INGRESS, &own)
    };
    let shared =
        Clusters { flags: vec!["--allow-shared-ingress-hosts"], ..beside("other", "shop.test") };
    let (create, taken) = ("create Super Ingress", "fail: the host shop.test overlaps");
    check(
        &INGRESS,
        "app/a",
        [
            ("it is free", beside("other", "mail.test"), create),
            ("another has it", beside("other", "shop.test"), taken),
            ("another has a wildcard for it", beside("other", "*.test"), taken),
            ("the tenant has it already", beside("team-web", "shop.test"), create),
            ("sharing is allowed", shared, create),
        ],
    );
}

#[test]
fn endpoints_lose_the_addresses_that_are_not_the_tenants() {
    let node = json!({"metadata": {"name": "n"}, "spec": {"podCIDRs": ["10.244.0.0/24"]}});
    let pod = copy_of(&original(json!({})));
    let pod =
        edited(&pod, json!({"status": {"podIP": "10.244.0.7", "podIPs": [{"ip": "10.244.0.7"}]}}));
    let (own, others, outside) = ("10.244.0.7", "10.244.0.9", "198.51.100.1");
    let addresses = Value::from_iter([own, others, outside].map(|ip| json!({"ip": ip})));
    let clusters = Clusters::default().with(Super, &NODE, &node).with(Super, &POD, &pod).with(
        Tenant,
        &ENDPOINTS,
        &original(json!({"subsets": [{"addresses": addresses}]})),
    );
    let (manual, selecting) = (json!({"spec": {}}), json!({"spec": {"selector": {"a": "b"}}}));
    for (service, flags, expected) in [
        (&manual, vec![], vec![own, outside]),
        (&manual, vec!["--protected-cidrs=198.51.100.0/24"], vec![own]),
        (&manual, vec!["--allow-any-endpoints"], vec![own, others, outside]),
        (&selecting, vec![], vec![]),
    ] {
        let clusters = clusters.clone().with(Tenant, &SERVICE, &original(service.clone()));
        let copy = Clusters { flags, ..clusters }.created(&ENDPOINTS);
        let kept = copy["subsets"][0].items("addresses").iter().map(|address| address.text("ip"));
        assert_eq!(Vec::from_iter(kept), expected);
    }
}

#[test]
fn without_pod_cidrs_a_private_address_may_be_anothers_pod() {
    let node =
        json!({"metadata": {"name": "n"}, "status": {"addresses": [{"address": "198.18.0.1"}]}});
    let all = ["10.1.2.3", "198.18.7.7", "203.0.113.1"];
    let addresses = Value::from_iter(all.map(|ip| json!({"ip": ip})));
    let endpoints = original(json!({"subsets": [{"addresses": addresses}]}));
    let clusters =
        Clusters::default().with(Super, &NODE, &node).with(Tenant, &ENDPOINTS, &endpoints);
    let clusters = clusters.with(Tenant, &SERVICE, &original(json!({"spec": {}})));
    for (flags, expected) in [(vec![], &all[2..]), (vec!["--protected-cidrs=10.9.0.0/16"], &all)] {
        let copy = Clusters { flags, ..clusters.clone() }.created(&ENDPOINTS);
        let kept = copy["subsets"][0].items("addresses").iter().map(|address| address.text("ip"));
        assert_eq!(Vec::from_iter(kept), expected);
    }
    let vetted = |key: &str| {
        let marks = json!({"metadata": {"annotations": {keys::VETTED: "true", key: "true"}}});
        clusters.clone().with(Super, &ENDPOINTS, &edited(&copy_of(&endpoints), marks))
    };
    check(
        &ENDPOINTS,
        "app/a",
        [
            ("it was made before this rule", vetted(keys::VETTED), ""),
            ("it was made under it", vetted(keys::VETTED_PRIVATE), "patch Super Endpoints"),
        ],
    );
}

#[test]
fn a_rule_that_admits_anybody_opens_only_published_ports_to_other_tenants() {
    let port = |port: Value| json!({"protocol": "TCP", "port": port});
    let service = |name: &str, kind, app, target: Value| {
        let spec = json!({"type": kind, "selector": {"app": app}, "ports": [{"protocol": "TCP", "targetPort": target}]});
        copy_of(&original(json!({"metadata": {"name": name}, "spec": spec})))
    };
    let clusters = Clusters { is_isolated: true, ..Clusters::default() }
        .with(Super, &SERVICE, &service("db", "ClusterIP", "db", json!(6379)))
        .with(Super, &SERVICE, &service("named", "NodePort", "api", json!("http")))
        .with(Super, &SERVICE, &service("web", "LoadBalancer", "web", json!(80)));
    let everywhere = json!([{"ipBlock": {"cidr": "0.0.0.0/0"}}]);
    for (app, rule, expected) in [
        ("db", json!({"ports": [port(json!(6379))]}), json!([])),
        ("db", json!({"from": everywhere}), json!([])),
        ("web", json!({}), json!([[port(json!(80))]])),
        ("web", json!({"ports": [port(json!(80)), port(json!(9090))]}), json!([[port(json!(80))]])),
        ("web", json!({"ports": [port(json!(9090))]}), json!([])),
        ("api", json!({"ports": [port(json!(8080))]}), json!([[port(json!(8080))]])),
    ] {
        let policy = original(
            json!({"spec": {"podSelector": {"matchLabels": {"app": app}}, "ingress": [rule]}}),
        );
        let clusters = clusters.clone().with(Tenant, &NETWORK_POLICY, &policy);
        let copy = clusters.created(&NETWORK_POLICY);
        let (open, closed): (Vec<_>, Vec<_>) = copy
            .items("spec.ingress")
            .iter()
            .partition(|rule| network_policy::admits_anybody(rule));
        assert_eq!(
            Value::from_iter(open.iter().map(|it| it["ports"].clone())),
            expected,
            "{app} {rule}"
        );
        assert_eq!((closed.len(), &closed[0]["ports"]), (1, &rule["ports"]));
        let adopted = Clusters { is_isolated: false, ..clusters }.created(&NETWORK_POLICY);
        assert_eq!(adopted["spec"], policy["spec"]);
    }
}

#[test]
fn a_service_account_gains_no_identity_in_the_super_cluster() {
    let role = "cloud.test/role";
    let account =
        original(json!({"metadata": {"annotations": {role: "admin"}}, "secrets": [{"name": "s"}]}));
    let clusters = Clusters::default().with(Tenant, &SERVICE_ACCOUNT, &account);
    for (flags, expected) in [
        (vec![], ""),
        (vec!["--allow-service-account-annotations=other"], ""),
        (vec!["--allow-service-account-annotations=cloud.test/role"], "admin"),
    ] {
        let copy = Clusters { flags, ..clusters.clone() }.created(&SERVICE_ACCOUNT);
        assert_eq!(
            (copy.name(), copy.annotation(role), copy.has("secrets")),
            ("a", expected, false)
        );
    }
}

#[test]
fn a_tenant_sees_only_the_events_about_its_own_objects() {
    let pod = original(json!({}));
    let event = |kind, uid, count| {
        let about = json!({"kind": kind, "namespace": "team-app", "name": "a", "uid": uid});
        json!({"metadata": {"namespace": "team-app", "name": "a"}, "involvedObject": about, "count": count})
    };
    let pods = Clusters::default().with(Tenant, &POD, &pod).with(Super, &POD, &copy_of(&pod));
    let with = |event| pods.clone().with(Super, &EVENT, &event);
    let shown = original(json!({"count": 1}));
    check(
        &EVENT,
        "app/a",
        [
            ("it is new", with(event("Pod", "copy", 1)), "create Tenant Event"),
            ("it is shown", with(event("Pod", "copy", 1)).with(Tenant, &EVENT, &shown), ""),
            (
                "it has recurred",
                with(event("Pod", "copy", 2)).with(Tenant, &EVENT, &shown),
                "patch Tenant Event",
            ),
            ("it is about an earlier pod", with(event("Pod", "earlier", 1)), ""),
            ("it is about another kind", with(event("Secret", "copy", 1)), ""),
        ],
    );
}

#[test]
fn the_names_that_the_syncer_uses_are_reserved() {
    for (kind, name, expected) in [
        (&CONFIG_MAP, "tenant-kube-root-ca.crt", "fail: this name is reserved"),
        (&SECRET, "vc-token-1", "fail: names that begin with vc-token-"),
        (&SECRET, "pvc-token-1", "create Super Secret"),
    ] {
        let clusters =
            Clusters::default().with(Tenant, kind, &original(json!({"metadata": {"name": name}})));
        check(kind, &format!("app/{name}"), [(name, clusters, expected)]);
    }
}

#[test]
fn a_namespace_outlasts_its_claims() {
    let mut copy =
        conversion().super_namespace_object(&json!({"metadata": {"name": "app", "uid": "1"}}));
    let empty = Clusters::default().with(Super, &NAMESPACE, &copy);
    let mut claim = copy_of(&original(json!({})));
    let held = empty.clone().with_uncached(Super, &CLAIM, &claim);
    claim.put(ANNOTATIONS, keys::DELETED, "true");
    copy.put(ANNOTATIONS, keys::CLUSTER, "another");
    check(
        &NAMESPACE,
        "app",
        [
            ("it is empty", empty.clone(), "delete Super Namespace"),
            ("a claim has vanished with it", held, "hold"),
            ("its claim is about to go", empty.with_uncached(Super, &CLAIM, &claim), ""),
            ("it is another tenant's", Clusters::default().with(Super, &NAMESPACE, &copy), ""),
        ],
    );
}

#[test]
fn a_class_is_replaced_only_if_validation_rejects_its_update() {
    let class = |provisioner| json!({"metadata": {"name": "fast", "labels": {keys::PUBLIC: "true"}}, "provisioner": provisioner});
    let new = Clusters::default().with(Super, &STORAGE_CLASS, &class("new"));
    let changed = new.clone().with(Tenant, &STORAGE_CLASS, &class("old"));
    let own = json!({"metadata": {"name": "fast"}});
    let at = |version: &str| {
        edited(
            &class("new"),
            json!({"metadata": {"resourceVersion": version, "labels": {version: ""}}}),
        )
    };
    let racing = new.clone().with(Tenant, &STORAGE_CLASS, &at("11"));
    let racing = racing.with_uncached(Tenant, &STORAGE_CLASS, &at("10"));
    check(
        &STORAGE_CLASS,
        "fast",
        [
            ("it is new", new.clone(), "create Tenant StorageClass"),
            ("it has changed", changed.clone(), "patch Tenant StorageClass"),
            (
                "that field is immutable",
                changed.clone().rejected("provisioner"),
                "delete Tenant StorageClass",
            ),
            ("the live read is of another version", racing, "fail: fast is changing"),
            ("a policy rejects the update", changed.rejected(""), "fail: in the tenant"),
            (
                "the tenant has its own",
                new.with(Tenant, &STORAGE_CLASS, &own),
                "fail: it hides one",
            ),
            (
                "it is gone",
                Clusters::default().with(Tenant, &STORAGE_CLASS, &class("old")),
                "delete Tenant StorageClass",
            ),
        ],
    );
}

#[test]
fn a_virtual_node_lingers_after_its_last_pod() {
    let node = json!({"metadata": {"name": "n"}});
    let view = json!({"metadata": {"name": "n", "labels": {keys::VIRTUAL_NODE: "true"}}});
    let unused = Clusters::default().with(Super, &NODE, &node);
    let used =
        unused.clone().with(Super, &POD, &copy_of(&original(json!({"spec": {"nodeName": "n"}}))));
    let idle = unused.clone().with(Tenant, &NODE, &view);
    assert!(!idle.plan(&NODE, "n").contains("delete"));
    let state = SyncState {
        idle_since: Instant::now().checked_sub(Duration::from_secs(2)),
        ..SyncState::default()
    };
    check(
        &NODE,
        "n",
        [
            ("it has no pod of the tenant's", unused, ""),
            ("it has one", used.clone(), "create Tenant Node"),
            ("the tenant has a real node of its name", used.with(Tenant, &NODE, &node), ""),
            (
                "its pods are unknown",
                Clusters { is_relisting: true, state: state.clone(), ..idle.clone() },
                "fail: the cache is not synced",
            ),
            ("it has long had none", Clusters { state, ..idle }, "delete Tenant Node"),
        ],
    );
}

#[test]
fn a_new_copy_never_has_a_key_that_grants_something() {
    let key = "external-dns.alpha.kubernetes.io/hostname";
    let object = original(json!({"metadata": {"annotations": {key: "a.test"}}}));
    let clusters = Clusters::default().with(Tenant, &SERVICE, &object);
    for kind in [&CONFIG_MAP, &SECRET, &SERVICE, &ENDPOINTS, &NETWORK_POLICY, &DISRUPTION_BUDGET] {
        let copy = clusters.clone().with(Tenant, kind, &object).created(kind);
        assert_eq!((copy.name(), copy.annotation(key)), ("a", ""), "{kind}");
    }
}
