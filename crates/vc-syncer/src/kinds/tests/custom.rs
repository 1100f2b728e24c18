//! Shared custom resources, and routes among them.

use super::*;
use crate::kinds::class::SHARED_CRD;
use crate::kinds::custom;

const WIDGETS: &str = "widgets.example.test";
const ROUTES: &str = "httproutes.gateway.networking.k8s.io";

fn sharing(kind: Kind) -> Clusters {
    let values = json!({"customResources": [{"name": kind.name, "secrets": ["spec.secretName"]}], "gateways": ["edge/public"]});
    let clusters =
        Clusters { sharing: Some(values), custom_kinds: vec![kind], ..Clusters::default() };
    clusters.with(Tenant, &SHARED_CRD, &json!({"metadata": {"name": kind.name}}))
}

fn widget(spec: Value) -> Value {
    edited(
        &original(json!({"metadata": {"finalizers": [keys::FINALIZER], "generation": 1}})),
        Value::from_iter([("spec", spec)]),
    )
}

#[test]
fn a_copy_that_may_hold_data_goes_only_with_a_deletion_that_was_seen() {
    let (kind, ours) = (custom::kind(WIDGETS), widget(json!({"size": 1})));
    let alone = sharing(kind).with(Tenant, kind, &ours);
    let copy = edited(&alone.created(kind), json!({"metadata": {"uid": "copy"}}));
    let orphan = sharing(kind).with(Super, kind, &copy);
    let marked = edited(&copy, json!({"metadata": {"annotations": {keys::DELETED: "true"}}}));
    let steps = |verbs: &[&str]| {
        Vec::from_iter(verbs.iter().map(|verb| format!("{verb} {WIDGETS}"))).join(", ")
    };
    check(
        kind,
        "app/a",
        [
            (
                "it is new",
                sharing(kind).with(Tenant, kind, &original(json!({}))),
                &steps(&["patch Tenant", "create Super"]),
            ),
            ("they agree", orphan.clone().with(Tenant, kind, &ours), ""),
            (
                "it is being deleted",
                orphan.clone().with(Tenant, kind, &terminating(&ours, 0)),
                &steps(&["patch Super", "patch Tenant"]),
            ),
            ("it was deleted", sharing(kind).with(Super, kind, &marked), &steps(&["delete Super"])),
            ("it has vanished", orphan, "hold"),
            ("the CRD is the tenant's own", Clusters::default().with(Tenant, kind, &ours), ""),
            (
                "it is shared with others only",
                Clusters { sharing: None, ..alone },
                "fail: widgets.example.test is no longer shared",
            ),
        ],
    );
}

#[test]
fn a_spec_reaches_no_namespace_or_secret_but_the_tenants() {
    let kind = custom::kind(WIDGETS);
    let with = |spec| sharing(kind).with(Tenant, kind, &widget(spec));
    let spec = json!({"refs": [{"namespace": "kube-system"}], "watchNamespaces": ["app"], "labels": {"namespace": "mine"}});
    let confined = json!({"refs": [{"namespace": "team-kube-system"}], "watchNamespaces": ["team-app"], "labels": {"namespace": "mine"}});
    assert_eq!(with(spec).created(kind)["spec"], confined);
    check(
        kind,
        "app/a",
        [
            (
                "a selector",
                with(json!({"namespaceSelector": {}})),
                "fail: its namespaceSelector would select",
            ),
            (
                "a forged owner",
                with(json!({"secretTemplate": {"annotations": {keys::CLUSTER: "other"}}})),
                "fail: tenancy.x-k8s.io/cluster, among",
            ),
            (
                "a pod's tokens",
                with(json!({"secretName": "vc-token-1"})),
                "fail: its controller would overwrite",
            ),
            (
                "a Secret of the administrator's",
                with(json!({"secretName": "a"})).with(
                    Super,
                    &SECRET,
                    &json!({"metadata": {"namespace": "team-app", "name": "a"}}),
                ),
                "fail: the super cluster has a Secret a already",
            ),
            (
                "the same, behind a forged view",
                with(json!({"secretName": "a"}))
                    .with(
                        Tenant,
                        &SECRET,
                        &original(json!({"metadata": {"labels": {keys::SHARED: "true"}}})),
                    )
                    .with(
                        Super,
                        &SECRET,
                        &json!({"metadata": {"namespace": "team-app", "name": "a"}}),
                    ),
                "fail: the super cluster has a Secret a already",
            ),
            (
                "a Secret of the tenant's",
                with(json!({"secretName": "a"})).with(Tenant, &SECRET, &original(json!({}))),
                "fail: its controller would overwrite",
            ),
        ],
    );
}

#[test]
fn a_route_gets_only_shared_gateways_and_free_hosts() {
    let kind = custom::kind(ROUTES);
    let parent = |name| json!([{"group": "gateway.networking.k8s.io", "kind": "Gateway", "namespace": "edge", "name": name}]);
    let spec = json!({"parentRefs": parent("public"), "hostnames": ["shop.test"], "rules": [{"backendRefs": [{"name": "web"}]}]});
    let with = |fields| {
        sharing(kind).with(Tenant, kind, &original(json!({"spec": edited(&spec, fields)})))
    };
    let beside = |other: Kind, spec| {
        with(json!({})).with(
            Super,
            other,
            &json!({"metadata": {"namespace": "other", "name": "b"}, "spec": spec}),
        )
    };
    let gateway = json!({"metadata": {"namespace": "edge", "name": "public"}, "spec": {"listeners": [{"hostname": "shop.test"}]}});
    assert_eq!(with(json!({})).created(kind)["spec"], spec);
    let elsewhere = edited(&spec, json!({"hostnames": ["blog.test"]}));
    assert_eq!(beside(kind, elsewhere).created(kind)["spec"], spec);
    let catch_all = json!({"rules": [{"http": {}}]});
    assert_eq!(beside(&INGRESS, catch_all).created(kind)["spec"], spec);
    let mut withdrawn = with(json!({})).with(Super, kind, &with(json!({})).created(kind));
    withdrawn.sharing = Some(json!({"customResources": [{"name": ROUTES}]}));
    assert_eq!(withdrawn.plan(kind, "app/a"), "");
    assert_eq!(withdrawn.reported(kind), ["KeptAgainstPolicy"]);
    check(
        kind,
        "app/a",
        [
            (
                "another Gateway",
                with(json!({"parentRefs": parent("private")})),
                "fail: its parent edge/private is not among",
            ),
            ("no host", with(json!({"hostnames": []})), "fail: without hostnames"),
            (
                "a proxy's dashboard",
                with(
                    json!({"rules": [{"backendRefs": [{"group": "traefik.io", "kind": "TraefikService"}]}]}),
                ),
                "fail: each of its backends",
            ),
            (
                "a route has the host",
                beside(kind, json!({"hostnames": ["*.test"]})),
                "fail: the host shop.test overlaps a route",
            ),
            (
                "an Ingress has it",
                beside(&INGRESS, json!({"rules": [{"host": "shop.test"}]})),
                "fail: the host shop.test overlaps an Ingress",
            ),
            (
                "a route has it from its listener",
                beside(kind, json!({"parentRefs": parent("public")})).with(
                    Super,
                    &crate::kinds::hosts::GATEWAYS,
                    &gateway,
                ),
                "fail: the host shop.test overlaps a route",
            ),
        ],
    );
}
