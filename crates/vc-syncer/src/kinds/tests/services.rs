//! How a Service gets the IP that works: when it is created, or later.

use std::net::IpAddr;

use super::*;
use crate::kinds::endpoints::SERVICE_RANGES;
use crate::kinds::service::admission::{self, IP_ADDRESSES, Review};

fn range(cidr: &str) -> Value {
    json!({"metadata": {"name": cidr}, "spec": {"cidrs": [cidr]}})
}

fn allocated(ip: &str) -> Value {
    json!({"metadata": {"name": ip}})
}

fn service(name: &str, ip: &str) -> Value {
    let metadata = json!({"namespace": "default", "name": name, "uid": name});
    json!({"metadata": metadata, "spec": {"clusterIP": ip, "clusterIPs": [ip]}})
}

/// The super cluster's range is 10.0.0.0/24, and the tenant's `kubernetes` has the IP `first`.
fn with_ranges(own: &[Value], first: &str) -> Clusters {
    let clusters = Clusters::default().with(Super, &SERVICE_RANGES, &range("10.0.0.0/24")).with(
        Tenant,
        &SERVICE,
        &service("kubernetes", first),
    );
    let clusters = clusters.with(Tenant, &IP_ADDRESSES, &allocated(first));
    own.iter().fold(clusters, |all, range| all.with(Tenant, &SERVICE_RANGES, range))
}

/// The IP that the webhook leaves in `spec`, and whether it warns.
fn admitted(clusters: &Clusters, spec: &Value, random: u32, recent: &[IpAddr]) -> (String, bool) {
    let mut service = original(json!({"spec": spec}));
    let (config, key) = (&clusters.config(), &ObjectKey::new("app", "a"));
    let review = Review { config, caches: clusters, key, is_new: true, recent, random };
    let warning = review.give_ip(&mut service).unwrap();
    (service.text("spec.clusterIP").to_owned(), warning.is_some())
}

#[test]
fn a_new_service_gets_only_an_ip_that_both_clusters_would_give_it() {
    let (shared, apart) = (range("10.0.0.0/24"), range("10.1.0.0/24"));
    let usual = with_ranges(&[apart.clone(), shared.clone()], "10.0.0.99");
    let theirs = usual.clone().with(Super, &IP_ADDRESSES, &allocated("10.0.0.100"));
    let ours = usual.clone().with(Tenant, &IP_ADDRESSES, &allocated("10.0.0.100"));
    let twice = usual.clone().with(Tenant, &SERVICE, &original(json!({})));
    let larger = with_ranges(&[shared.clone(), range("10.2.0.0/16")], "10.0.0.99")
        .with(Super, &SERVICE_RANGES, &range("10.2.0.0/16"))
        .with(Tenant, &IP_ADDRESSES, &allocated("10.2.9.9"));
    let copy = copy_of(&original(json!({"spec": {"clusterIPs": ["10.0.0.100"]}})));
    let recreated = theirs.clone().with(Super, &SERVICE, &copy);
    let (any, named) = (json!({}), |ip| json!({"clusterIP": ip}));
    for (what, clusters, spec, expected) in [
        ("plain", &usual, &any, ("10.0.0.100", false)),
        ("the super cluster has it", &theirs, &any, ("10.0.0.101", false)),
        ("the tenant has it", &ours, &any, ("10.0.0.101", false)),
        (
            "a wider range",
            &with_ranges(&[range("10.0.0.0/8")], "10.0.0.1"),
            &any,
            ("10.0.0.100", false),
        ),
        (
            "a narrower one",
            &with_ranges(&[range("10.0.0.128/28")], "10.0.0.129"),
            &any,
            ("10.0.0.132", false),
        ),
        (
            "no shared range",
            &with_ranges(std::slice::from_ref(&apart), "10.1.0.1"),
            &any,
            ("", false),
        ),
        (
            "a range that is new",
            &with_ranges(&[apart, shared.clone()], "10.1.0.1"),
            &any,
            ("", false),
        ),
        (
            "one being deleted",
            &with_ranges(&[terminating(&shared, 0)], "10.0.0.1"),
            &any,
            ("", false),
        ),
        ("an old tenant", &with_ranges(&[], "10.0.0.1"), &any, ("", false)),
        ("another family", &usual, &json!({"ipFamilies": ["IPv6"]}), ("", false)),
        ("two shared ranges", &larger, &any, ("10.2.1.2", false)),
        ("created twice", &twice, &named("10.0.0.10"), ("10.0.0.10", false)),
        ("an alias", &usual, &json!({"type": "ExternalName"}), ("", false)),
        ("headless", &usual, &named("None"), ("None", false)),
        ("named and free", &usual, &named("10.0.0.50"), ("10.0.0.50", false)),
        ("named and static", &usual, &named("10.0.0.10"), ("10.0.0.100", true)),
        ("named and not routed", &usual, &named("10.1.0.50"), ("10.0.0.100", true)),
        ("named and another's", &theirs, &named("10.0.0.100"), ("10.0.0.101", true)),
        ("named and its copy's", &recreated, &named("10.0.0.100"), ("10.0.0.100", false)),
        ("the tenant will reject it", &ours, &named("10.0.0.100"), ("10.0.0.100", false)),
        ("or its range", &usual, &named("192.0.2.1"), ("192.0.2.1", false)),
    ] {
        let (ip, warns) = admitted(clusters, spec, 100, &[]);
        assert_eq!((&*ip, warns), expected, "{what}");
    }
    assert_eq!(admitted(&usual, &any, 100, &[[10, 0, 0, 100].into()]).0, "10.0.0.101");
    // The broadcast address and the static IPs are passed over.
    assert_eq!(admitted(&usual, &any, u32::MAX, &[]).0, "10.0.0.18");

    let mut full = original(
        json!({"metadata": {"annotations": {"a": "a".repeat(255 << 10)}}, "spec": named("10.0.0.10")}),
    );
    let (config, key) = (&usual.config(), &ObjectKey::new("app", "a"));
    let review = Review { config, caches: &usual, key, is_new: true, recent: &[], random: 0 };
    assert!(review.give_ip(&mut full).unwrap().is_none());

    let wide = range("fd00::/64");
    let clusters = with_ranges(std::slice::from_ref(&wide), "fd00::1");
    let clusters = clusters.with(Super, &SERVICE_RANGES, &wide);
    assert_eq!(admitted(&clusters, &any, 0x1234, &[]).0, "fd00::1234");
}

#[test]
fn a_probe_takes_no_ip_that_has_just_been_given_out() {
    let clusters = with_ranges(&[range("10.0.0.0/24")], "10.0.0.99");
    let (config, key) = (&clusters.config(), &ObjectKey::new("app", "probe"));
    let recent = &[[10, 0, 0, 50].into()];
    let review = Review { config, caches: &clusters, key, is_new: false, recent, random: 100 };
    for (asked, given) in [("10.0.0.10", "10.0.0.10"), ("10.0.0.50", "10.0.0.100")] {
        let probe = |ip| {
            edited(
                &service("probe", ip),
                json!({"metadata": {"labels": {"tenancy.x-k8s.io/v1.ip-probe": "true"}}}),
            )
        };
        let mut reviewed = probe(asked);
        assert!(admission::needs_ip(&reviewed) && review.give_ip(&mut reviewed).unwrap().is_none());
        assert_eq!(reviewed, probe(given));
    }
}

#[test]
fn only_the_ip_that_a_service_did_not_get_may_be_applied_again() {
    let mut old = service("a", "10.0.0.100");
    old.put(ANNOTATIONS, keys::ASKED_IP, "10.0.0.10");
    let mut again = service("a", "10.0.0.10");
    assert!(admission::keep_ip(&old, &mut again).is_some());
    assert_eq!(again, old);
    let mut other = service("a", "10.0.0.11");
    assert!(admission::keep_ip(&old, &mut other).is_none());
    assert_eq!(
        (&other["spec"], &other["metadata"]),
        (&service("a", "10.0.0.11")["spec"], &old["metadata"])
    );

    // Only the second IP was not granted.
    let dual = |second| {
        edited(
            &old,
            json!({"spec": {"clusterIP": "10.0.0.10", "clusterIPs": ["10.0.0.10", second]}}),
        )
    };
    let mut again = dual("fd00::1");
    let warning = admission::keep_ip(&dual("fd00::2"), &mut again).unwrap();
    assert!(
        warning.message.ends_with("so it has 10.0.0.10 and fd00::2") && again == dual("fd00::2")
    );
    assert!(admission::keep_ip(&dual("fd00::2"), &mut again).is_none());
}

#[test]
fn both_ips_of_a_dual_stack_service_are_its_copys() {
    let with_ips = |service: &Value, second| {
        edited(
            service,
            json!({"spec": {"clusterIP": "10.0.0.50", "clusterIPs": ["10.0.0.50", second]}}),
        )
    };
    let ours = with_ips(&original(json!({})), "fd00::1");
    for (second, is_changed) in [("fd00::1", false), ("fd00::2", true), ("fd00::01", true)] {
        let clusters = Clusters { mirrors_service_ips: true, ..Clusters::default() }
            .with(Tenant, &SERVICE, &ours)
            .with(Super, &SERVICE, &with_ips(&copy_of(&ours), second));
        assert_eq!(clusters.plan(&SERVICE, "app/a").contains("check the probe"), is_changed);
    }
}

#[test]
fn a_service_is_changed_only_after_a_probe_has_got_the_ip() {
    let service = original(
        json!({"spec": {"type": "ClusterIP", "clusterIP": "10.0.0.1", "clusterIPs": ["10.0.0.1"]}}),
    );
    let copy = edited(
        &copy_of(&service),
        json!({"spec": {"clusterIP": "10.0.0.2", "clusterIPs": ["10.0.0.2"]}}),
    );
    let mut shown = service.clone();
    crate::conversion::service::back_populate(&conversion(), &copy, &mut shown);
    let clusters =
        Clusters { mirrors_service_ips: true, ..Clusters::default() }.with(Super, &SERVICE, &copy);
    let differs = clusters.clone().with(Tenant, &SERVICE, &shown);
    let steps = "create Tenant Service, check the probe, patch Tenant Service, delete Tenant Service, patch Tenant Service, replan";
    assert!(differs.plan(&SERVICE, "app/a").ends_with(steps));
    let rejected = differs.rejected("spec.clusterIPs").plan(&SERVICE, "app/a");
    assert!(
        !rejected.contains("create") && rejected.contains("it cannot have the IP 10.0.0.2"),
        "{rejected}"
    );

    let record = json!({keys::MIRRORING: service["spec"].to_string()});
    let spec = json!({"type": "ExternalName", "externalName": "mirroring.invalid"});
    let between = clusters.with(
        Tenant,
        &SERVICE,
        &original(json!({"metadata": {"annotations": record}, "spec": spec})),
    );
    check(
        &SERVICE,
        "app/a",
        [
            ("it is between two IPs", between.clone(), "patch Tenant Service, replan"),
            (
                "the IP has been taken",
                between.rejected("").rejected(""),
                "patch Tenant Service, pause",
            ),
        ],
    );
}

#[test]
fn a_missing_range_is_added_unless_the_tenant_is_deleting_it() {
    let with_ip = |service: &Value, ip| {
        edited(service, json!({"spec": {"clusterIP": ip, "clusterIPs": [ip]}}))
    };
    let ours = with_ip(&original(json!({})), "10.1.0.50");
    let clusters =
        Clusters { mirrors_service_ips: true, ..with_ranges(&[range("10.1.0.0/24")], "10.1.0.1") }
            .with(Tenant, &SERVICE, &ours)
            .with(Super, &SERVICE, &with_ip(&copy_of(&ours), "10.0.0.50"));
    assert!(clusters.plan(&SERVICE, "app/a").ends_with("create Tenant ServiceCIDR"));
    let deleted = terminating(&clusters.created(&SERVICE), 0);
    let planned = clusters.with(Tenant, &SERVICE_RANGES, &deleted).plan(&SERVICE, "app/a");
    assert!(planned.contains("check the probe"), "{planned}");
}
