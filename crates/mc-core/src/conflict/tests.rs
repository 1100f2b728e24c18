use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::ObjectKey;
use crate::model::{Affinity, Endpoint, Export, Identity, Protocol, TrafficPolicy};
use crate::slices::Backend;

fn port(name: &str, number: i32) -> Port {
    Port::new(name, Protocol::Tcp, number).unwrap()
}

fn export(cluster: &str, exported_at: i64, change: impl FnOnce(&mut Export)) -> Export {
    let mut export = Export {
        owner: Identity { cluster: cluster.parse().unwrap(), clusterset: "set".parse().unwrap() },
        service_type: ServiceType::ClusterSetIP,
        families: vec![IpFamily::V4],
        ports: vec![port("http", 80)],
        settings: Settings { affinity: Affinity::ClientIp { timeout: 10 }, ..Settings::default() },
        exported_at,
    };
    change(&mut export);
    export
}

/// The endpoints of one pod of `export`, which is all that a cluster without declarations has.
fn endpoints(export: &Export) -> Vec<Endpoint> {
    let endpoint = |port: &Port| Endpoint {
        owner: export.owner.clone(),
        backend: Backend::ready("10.0.0.1".parse().unwrap()),
        endpoint_port: port.bare(),
        service_port: port.bare(),
        service_type: export.service_type,
        exported_at: export.exported_at,
    };
    export.ports.iter().map(endpoint).collect()
}

fn service(exports: Vec<Export>, endpoints: Vec<Endpoint>) -> Service {
    Service { key: ObjectKey::new("demo", "web"), endpoints, exports }
}

/// A younger export that differs by `change` gives `reason`, and changes nothing but the ports
/// and the families.
#[track_caller]
fn check(change: impl FnOnce(&mut Export), reason: &str) {
    let oldest = export("z", 1, |_| {});
    let service = service(vec![export("a", 2, change), oldest.clone()], vec![]);
    let resolved = resolve(&service).unwrap();
    let condition = condition(&resolved.conflicts);
    assert_eq!((&*condition.reason, condition.is_true()), (reason, reason != "NoConflicts"));
    assert!(
        !condition.is_true() || condition.message.starts_with("a differs from the older z in ")
    );
    assert_eq!(
        (resolved.service_type, resolved.settings),
        (oldest.service_type, Some(&oldest.settings))
    );
}

#[test]
fn each_difference_has_its_reason() {
    let entry = || [("a".to_owned(), "b".to_owned())].into();
    check(|_| {}, "NoConflicts");
    check(|e| e.ports[0] = port("http", 80).with_target("web".parse().ok()), "NoConflicts");
    check(|e| e.ports.push(port("admin", 90)), "PortConflict");
    check(|e| e.ports[0].app_protocol = Some("http".into()), "PortConflict");
    check(|e| e.service_type = ServiceType::Headless, "TypeConflict");
    check(|e| e.settings.affinity = Affinity::None, "SessionAffinityConflict");
    check(
        |e| e.settings.affinity = Affinity::ClientIp { timeout: 9 },
        "SessionAffinityConfigConflict",
    );
    check(|e| e.settings.labels = entry(), "LabelsConflict");
    check(|e| e.settings.annotations = entry(), "AnnotationsConflict");
    check(|e| e.settings.traffic_policy = TrafficPolicy::Local, "InternalTrafficPolicyConflict");
    check(
        |e| e.settings.traffic_distribution = Some("PreferClose".into()),
        "TrafficDistributionConflict",
    );
    check(|e| e.families.push(IpFamily::V6), "IPFamilyConflict");
    check(
        |e| (e.ports, e.service_type) = (vec![], ServiceType::Headless),
        "PortConflict,TypeConflict",
    );
}

#[test]
fn ports_are_united_by_name_and_then_by_number() {
    let unite = |older: &[Port], younger: &[Port]| {
        let exports = vec![
            export("a", 1, |e| e.ports = older.into()),
            export("b", 1, |e| e.ports = younger.into()),
        ];
        resolve(&service(exports, vec![])).unwrap().ports
    };
    let (http, udp) = ([port("http", 80)], Port::new("udp", Protocol::Udp, 80).unwrap());
    assert_eq!(unite(&http, &[port("http", 81)]), http);
    assert_eq!(unite(&http, &[port("web", 80), udp.clone()]), [port("http", 80), udp]);
    assert_eq!(unite(&http, &[port("", 81)]), [port("", 81), port("http", 80)]);
}

#[test]
fn a_cluster_that_declares_nothing_has_a_say_only_in_type_and_ports() {
    let declared = export("ours", 2, |e| {
        e.ports[0].app_protocol = Some("http".into());
        e.families.push(IpFamily::V6);
    });
    let agreeing = service(vec![declared.clone()], endpoints(&export("theirs", 1, |_| {})));
    let resolved = resolve(&agreeing).unwrap();
    assert_eq!((resolved.conflicts, resolved.settings), (vec![], Some(&declared.settings)));
    assert_eq!(
        (resolved.ports, resolved.families),
        (declared.ports.clone(), declared.families.clone())
    );

    let headless = export("theirs", 1, |e| e.service_type = ServiceType::Headless);
    let disagreeing = service(vec![declared], endpoints(&headless));
    let resolved = resolve(&disagreeing).unwrap();
    assert_eq!(resolved.service_type, ServiceType::Headless);
    assert_eq!(condition(&resolved.conflicts).reason, "TypeConflict");
}

/// Few values of each field, so that ties and clashes are common. A cluster may come twice.
fn any_export() -> impl Strategy<Value = Export> {
    let name = prop::sample::select(&["", "a", "b", "c"][..]);
    let any_port = (name, 80..83, any::<bool>())
        .prop_map(|(name, number, h2)| port(name, number).with_app_protocol(h2.then_some("h2")));
    let cluster = prop::sample::select(&["east", "west", "north", "south"][..]);
    (cluster, 0..3i64, prop::collection::vec(any_port, 0..3), any::<[bool; 4]>()).prop_map(
        |(cluster, at, ports, [headless, v6, sticky, labelled])| {
            export(cluster, at, |e| {
                e.ports = ports;
                e.service_type = if headless { ServiceType::Headless } else { e.service_type };
                e.families = vec![if v6 { IpFamily::V6 } else { IpFamily::V4 }];
                e.settings.affinity = if sticky { e.settings.affinity } else { Affinity::None };
                e.settings.labels.extend(labelled.then(|| ("from".into(), cluster.into())));
            })
        },
    )
}

/// Each export is declared, or has endpoints, or both.
fn any_service() -> impl Strategy<Value = Service> {
    prop::collection::vec((any_export(), 0..3), 1..6).prop_map(|all| {
        let with_pods = all.iter().filter(|(_, how)| *how > 0);
        let endpoints = with_pods.flat_map(|(export, _)| endpoints(export)).collect();
        service(all.into_iter().filter(|(_, how)| *how < 2).map(|(e, _)| e).collect(), endpoints)
    })
}

/// One service as two clusters read it, each in an order of its own.
fn two_readings() -> impl Strategy<Value = (Service, Service)> {
    any_service().prop_flat_map(|one| {
        let (exports, endpoints) = (Just(one.exports.clone()), Just(one.endpoints.clone()));
        (exports.prop_shuffle(), endpoints.prop_shuffle())
            .prop_map(move |(exports, endpoints)| (one.clone(), service(exports, endpoints)))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1645),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_cluster_reaches_the_same_answer((here, there) in two_readings()) {
        prop_assert_eq!(resolve(&here), resolve(&there));
    }

    #[test]
    fn a_younger_export_takes_nothing_away(before in any_service(), mut young in any_export()) {
        (young.owner.cluster, young.exported_at) = ("a-newcomer".parse().unwrap(), 3);
        let mut after = before.clone();
        after.exports.push(young);
        let (Some(before), Some(after)) = (resolve(&before), resolve(&after)) else { return Ok(()) };
        prop_assert_eq!(before.service_type, after.service_type);
        prop_assert!(before.settings.is_none() || before.settings == after.settings);
        prop_assert!(after.families.starts_with(&before.families));
        for port in &before.ports {
            prop_assert!(after.ports.iter().any(|kept| kept.bare() == port.bare()));
        }
    }

    #[test]
    fn a_port_is_lost_only_to_a_clash_and_never_without_a_conflict(service in any_service()) {
        let Some(resolved) = resolve(&service) else { return Ok(()) };
        let clashes = |port: &Port| {
            resolved.ports.iter().filter(|p| p.name == port.name || p.same_number(port)).count()
        };
        prop_assert!(resolved.ports.iter().all(|port| clashes(port) == 1));
        for port in resolved.sources.iter().flat_map(|source| &source.ports) {
            let kept = resolved.ports.iter().any(|kept| kept.bare() == port.bare());
            let reported = resolved.conflicts.iter().any(|c| c.reason == "PortConflict");
            prop_assert!(kept || (clashes(port) > 0 && reported));
        }
    }
}
