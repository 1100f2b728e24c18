use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::model::{IpFamily, Port, Protocol};

type Slices = BTreeMap<String, SliceContent>;
type Desired = Vec<(Backend, Port)>;

fn backend(host: u8, family: IpFamily) -> Backend {
    let text = match family {
        IpFamily::V4 => format!("10.0.0.{host}"),
        IpFamily::V6 => format!("fd00::{host}"),
    };
    Backend::ready(text.parse().unwrap())
}

fn port(name: &str, number: i32) -> Port {
    Port::new(name, Protocol::Tcp, number).unwrap()
}

fn on(port: &Port, hosts: impl IntoIterator<Item = u8>) -> Desired {
    hosts.into_iter().map(|host| (backend(host, IpFamily::V4), port.clone())).collect()
}

fn http(hosts: impl IntoIterator<Item = u8>) -> Desired {
    on(&port("http", 80), hosts)
}

/// Slices named `s0`, `s1`… that hold these hosts on the `http` port.
fn slices(hosts: &[&[u8]]) -> Slices {
    let content = |hosts: &[u8]| SliceContent {
        family: IpFamily::V4,
        ports: vec![port("http", 80)],
        backends: hosts.iter().map(|&host| backend(host, IpFamily::V4)).collect(),
    };
    hosts.iter().enumerate().map(|(at, hosts)| (format!("s{at}"), content(hosts))).collect()
}

fn plan(current: &Slices, desired: &Desired, limit: usize) -> EndpointSliceChanges {
    EndpointSlicePlan::new(current.iter().map(|(name, slice)| (name.as_str(), slice)), desired)
        .with_limit(NonZeroUsize::new(limit).unwrap())
        .changes()
}

fn apply(current: &Slices, changes: EndpointSliceChanges) -> Slices {
    let mut next = Slices::from_iter(changes.update);
    next.extend(changes.unmodified.into_iter().map(|name| (name.clone(), current[&name].clone())));
    let free = (0..).map(|n| format!("s{n}")).filter(|name| !current.contains_key(name));
    next.extend(free.zip(changes.create));
    next
}

#[track_caller]
fn check(current: &[&[u8]], desired: &Desired, limit: usize, expected: &[&str]) {
    let hosts = |slice: &SliceContent| {
        let last_part =
            |b: &Backend| b.address.to_string().rsplit(['.', ':']).next().map(String::from);
        slice.backends.iter().filter_map(last_part).collect::<Vec<_>>().join(",")
    };
    let changes = plan(&slices(current), desired, limit);
    let actual: Vec<_> = (changes.create.iter().map(|slice| format!("create {}", hosts(slice))))
        .chain(changes.update.iter().map(|(name, new)| format!("update {name} {}", hosts(new))))
        .chain(changes.delete.iter().map(|name| format!("delete {name}")))
        .chain(changes.unmodified.iter().map(|name| format!("keep {name}")))
        .collect();
    assert_eq!(actual, expected);
}

#[test]
fn new_endpoints_fill_as_few_slices_as_they_can() {
    assert_eq!(plan(&Slices::new(), &http(1..=43), 2).create.len(), 22);
    let many = http(1..=201);
    assert_eq!(EndpointSlicePlan::new([], &many).changes().create.len(), 3);
}

#[test]
fn an_untouched_slice_is_filled_only_if_all_that_is_new_fits() {
    check(&[&[1]], &http([1, 2]), 2, &["update s0 1,2"]);
    check(&[&[1]], &http([1, 2, 3]), 2, &["create 2,3", "keep s0"]);
}

#[test]
fn slices_that_change_anyway_are_filled_first() {
    check(&[&[1], &[2, 3]], &http([1, 2, 4]), 2, &["update s1 2,4", "keep s0"]);
    check(&[&[1], &[2]], &http([1, 3]), 100, &["update s1 3", "keep s0"]);
    check(&[&[1]], &http([2]), 100, &["update s0 2"]);
}

#[test]
fn emptied_and_repeated_slices_are_deleted() {
    check(&[&[1]], &http([]), 100, &["delete s0"]);
    check(&[&[1], &[1]], &http([1]), 100, &["delete s1", "keep s0"]);
}

#[test]
fn readiness_and_hostname_are_updated_in_place() {
    let mut unready = http([1, 2]);
    unready[1].0.ready = false;
    check(&[&[1], &[2]], &unready, 100, &["update s1 2", "keep s0"]);
    let mut named = http([1, 2]);
    named[0].0.hostname = Some("web-0".into());
    check(&[&[1], &[2]], &named, 100, &["update s0 1", "keep s1"]);
}

#[test]
fn a_renamed_port_moves_no_endpoint_to_another_slice() {
    let renamed = on(&port("web", 80), [1, 2, 3, 4]);
    check(&[&[2, 4], &[1, 3]], &renamed, 2, &["update s0 2,4", "update s1 1,3"]);
}

#[test]
fn pods_with_different_numbers_for_a_port_get_different_slices() {
    let desired = [http([1]), on(&port("http", 81), [2])].concat();
    check(&[], &desired, 100, &["create 1", "create 2"]);
}

#[test]
fn a_slice_is_never_reused_for_the_other_family() {
    let desired = vec![(backend(1, IpFamily::V6), port("http", 80))];
    check(&[&[1]], &desired, 100, &["create 1", "delete s0"]);
}

#[test]
fn of_two_claims_about_an_endpoint_the_ready_one_wins() {
    let mut desired = http([1, 1, 1]);
    desired[0].0.ready = false;
    desired[2].0.ready = false;
    check(&[&[1]], &desired, 100, &["keep s0"]);
}

#[test]
fn reading_a_slice_applies_kubernetes_defaults() {
    let read = |address_type: &str| {
        let slice = json!({
            "addressType": address_type,
            "ports": [{"name": "all"}, {"port": 80}],
            "endpoints": [{"addresses": ["10.0.0.1"]}],
        });
        serde_json::from_value::<SliceFields>(slice).unwrap().into_content()
    };
    let content = read("IPv4").unwrap();
    assert_eq!(content.ports, [port("", 80)]);
    assert_eq!(content.backends, [backend(1, IpFamily::V4)]);
    assert_eq!(read("FQDN"), None);
}

fn any_family() -> impl Strategy<Value = IpFamily> {
    prop::sample::select(vec![IpFamily::V4, IpFamily::V4, IpFamily::V6])
}

fn any_port() -> impl Strategy<Value = Port> {
    prop::sample::select(vec![port("http", 80), port("http", 81), port("admin", 90)])
}

/// Endpoints in which no address and port repeat.
fn any_desired() -> impl Strategy<Value = Desired> {
    let place = (0..30u8, any_family(), any_port());
    prop::collection::btree_map(place, prop::bool::weighted(0.9), 0..60).prop_map(|all| {
        let pair =
            |((host, family, port), ready)| (Backend { ready, ..backend(host, family) }, port);
        all.into_iter().map(pair).collect()
    })
}

/// Slices as anyone might have left them: overfull, empty, unsorted, with repeats.
fn any_slices() -> impl Strategy<Value = Slices> {
    let hosts = prop::collection::vec(0..30u8, 0..12);
    let slice = (any_family(), prop::collection::vec(any_port(), 0..3), hosts).prop_map(
        |(family, ports, hosts)| {
            let backends = hosts.into_iter().map(|host| backend(host, family)).collect();
            SliceContent { family, ports, backends }
        },
    );
    prop::collection::btree_map("s[0-9]", slice, 0..8)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1645),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn applying_a_plan_gives_exactly_the_desired_endpoints(
        current in any_slices(), mut desired in any_desired(), limit in 1..8usize,
    ) {
        let mut served = Desired::new();
        for slice in apply(&current, plan(&current, &desired, limit)).values() {
            for backend in &slice.backends {
                served.extend(slice.ports.iter().map(|port| (backend.clone(), port.clone())));
            }
        }
        served.sort();
        desired.sort();
        prop_assert_eq!(served, desired);
    }

    #[test]
    fn every_slice_is_accounted_for_once(
        current in any_slices(), desired in any_desired(), limit in 1..8usize,
    ) {
        let changes = plan(&current, &desired, limit);
        let updated = changes.update.iter().map(|(name, _)| name);
        let mut names: Vec<_> = updated.chain(&changes.delete).chain(&changes.unmodified).collect();
        names.sort();
        prop_assert_eq!(names, Vec::from_iter(current.keys()));
    }

    #[test]
    fn a_second_plan_is_empty(
        current in any_slices(), desired in any_desired(), limit in 1..8usize,
    ) {
        let next = apply(&current, plan(&current, &desired, limit));
        prop_assert!(plan(&next, &desired, limit).is_empty());
    }

    #[test]
    fn input_order_is_irrelevant(
        current in any_slices(),
        (desired, shuffled) in
            any_desired().prop_flat_map(|all| (Just(all.clone()), Just(all).prop_shuffle())),
    ) {
        let named = || current.iter().map(|(name, slice)| (name.as_str(), slice));
        let limit = NonZeroUsize::new(4).unwrap();
        prop_assert_eq!(
            EndpointSlicePlan::new(named(), &desired).with_limit(limit).changes(),
            EndpointSlicePlan::new(named().rev(), &shuffled).with_limit(limit).changes()
        );
    }

    #[test]
    fn no_slice_passes_the_limit_or_breaks_an_api_rule(
        current in any_slices(), desired in any_desired(), limit in 1..8usize,
    ) {
        for (name, slice) in apply(&current, plan(&current, &desired, limit)) {
            prop_assert!((1..=limit).contains(&slice.backends.len()));
            prop_assert!(slice.backends.iter().all(|b| b.address.family() == slice.family));
            prop_assert!(current.get(&name).is_none_or(|old| old.family == slice.family));
            let names: BTreeSet<_> = slice.ports.iter().map(|port| &port.name).collect();
            prop_assert_eq!(names.len(), slice.ports.len());
        }
    }

    #[test]
    fn one_changed_endpoint_touches_one_slice(
        current in any_slices(),
        hosts in prop::collection::btree_set(0..30u8, 1..25),
        chosen in any::<prop::sample::Index>(),
        change in prop::sample::select(vec!["add", "remove", "replace", "unready", "rename"]),
        limit in 1..8usize,
    ) {
        let on_both_ports = |backends: &[Backend]| -> Desired {
            let ports = [port("http", 80), port("admin", 90)];
            backends.iter().flat_map(|b| ports.clone().map(|port| (b.clone(), port))).collect()
        };
        let mut backends: Vec<_> = hosts.into_iter().map(|h| backend(h, IpFamily::V4)).collect();
        let settled = apply(&current, plan(&current, &on_both_ports(&backends), limit));

        let at = chosen.index(backends.len());
        match change {
            "add" => backends.push(backend(99, IpFamily::V4)),
            "remove" => drop(backends.remove(at)),
            "replace" => backends[at] = backend(99, IpFamily::V4),
            "unready" => backends[at].ready = false,
            _ => backends[at].hostname = Some("web-0".into()),
        }
        let changes = plan(&settled, &on_both_ports(&backends), limit);
        prop_assert_eq!(changes.create.len() + changes.update.len() + changes.delete.len(), 1);
    }
}
