use super::*;
use crate::fixtures::*;

type Entry = (InstanceId, Instance);

/// `!` before an address makes it unready.
fn pod(cluster: &str, address: &str) -> Entry {
    let mut endpoint = endpoint(cluster, address.trim_start_matches('!'));
    endpoint.backend.ready = !address.starts_with('!');
    endpoint_instance(endpoint)
}

fn unreadable(owner: Option<&str>, address: &str) -> Entry {
    let (owner, problem) = (owner.map(identity), "bad".into());
    (pod("any", address).0, Instance::Unreadable { owner, clusterset: None, problem })
}

/// Plans for the cluster `east`, whose export has the uid `uid-east` and IPv4 first.
fn plan_for(addresses: Option<&[&str]>, current: &Instances) -> Plan {
    let offer = addresses.map(|addresses| {
        let endpoints = addresses.iter().map(|address| match pod("east", address) {
            (id, Instance::Endpoint(endpoint, _)) => (id, endpoint),
            _ => unreachable!(),
        });
        DesiredExport {
            has_no_heartbeat: None,
            record: record("east", &[]),
            endpoints: endpoints.collect(),
            dropped: 0,
            omissions: vec![],
        }
    });
    let desired = DesiredState {
        identity: &identity("east"),
        export_uid: Some("uid-east"),
        offer: offer.as_ref(),
    };
    plan(&desired, &former_ids(&desired, current), current, false)
}

fn after(plan: &Plan, mut instances: Instances) -> Instances {
    for (id, new) in plan.writes().cloned() {
        match new {
            Some(new) => instances.insert(id, new),
            None => instances.remove(&id),
        };
    }
    instances
}

/// What there is once `east` has published `addresses`.
fn published(addresses: &[&str]) -> Vec<Entry> {
    after(&plan_for(Some(addresses), &Instances::new()), Instances::new()).into_iter().collect()
}

/// `+` registers, `~` does so only for us, and `-` deregisters. Also checks that the plan is
/// the last one needed.
#[track_caller]
fn check(addresses: Option<&[&str]>, current: &[Entry], expected: &str) -> Plan {
    let current: Instances = current.iter().cloned().collect();
    let plan = plan_for(addresses, &current);
    let describe = |(id, new): &(InstanceId, Option<Instance>)| {
        let verb = match new {
            None => '-',
            Some(Instance::Endpoint(_, Audience::OnlyUs)) => '~',
            Some(_) => '+',
        };
        let host = id.as_str().trim_end_matches("-8080").rsplit('_').next();
        format!("{verb}{}", host.filter(|_| !id.is_record()).unwrap_or("record"))
    };
    assert_eq!(plan.writes().map(describe).collect::<Vec<_>>().join(" "), expected);
    assert_eq!(plan_for(addresses, &after(&plan, current)).writes().count(), 0);
    plan
}

const A: &str = "10.0.0.1";
const B: &str = "10.0.0.2";

#[test]
fn a_change_touches_what_differs_and_replaces_the_record() {
    check(Some(&[A]), &[], "+1 +record");
    check(Some(&[A]), &published(&[A]), "");
    check(Some(&[B]), &published(&[A]), "+2 -1 +record -record");
    check(Some(&[A, "!10.0.0.2"]), &published(&[A, B]), "+2 +record -record");
    let withdrawal = check(None, &published(&[A]), "-1 -record");
    assert_eq!((withdrawal.superseded.len(), withdrawal.withdrawn.len()), (0, 1));
}

#[test]
fn the_record_has_the_digest_of_what_is_published() {
    assert!(published(&[A, B]).contains(&record_instance(record("east", &[A, B]))));
}

#[test]
fn upstream_sees_one_family_and_only_endpoints_that_have_been_ready() {
    check(Some(&["!10.0.0.1", "fd00::2"]), &[], "~1 ~2 +record");
    check(Some(&[A]), &published(&["!10.0.0.1"]), "+1 +record -record");
    check(Some(&["!10.0.0.1"]), &[pod("east", "!10.0.0.1")], "+record");
}

#[test]
fn rewrites_go_before_new_ids() {
    check(Some(&[A, "!10.0.0.2"]), &[pod("east", B)], "+2 +1 +record");
}

#[test]
fn what_others_registered_is_never_changed() {
    let mut other_clusterset = endpoint("east", "10.0.0.3");
    other_clusterset.owner.clusterset = "other".parse().unwrap();
    let theirs = [
        pod("west", A),
        unreadable(None, B),
        endpoint_instance(other_clusterset),
        record_instance(record("west", &[A])),
    ];
    check(None, &theirs, "");
    let plan = check(Some(&[A, B, "10.0.0.3", "10.0.0.4"]), &theirs, "+4 +record");
    assert_eq!(plan.taken.len(), 3);
    assert_eq!(plan.new_record[0].0, record_instance(record("east", &["10.0.0.4"])).0);
}

#[test]
fn our_own_unreadable_instances_are_mended_or_removed() {
    check(Some(&[A]), &[unreadable(Some("east"), A), unreadable(Some("east"), B)], "+1 -2 +record");
}

#[test]
fn what_we_registered_under_a_former_id_is_ours() {
    let former = Record { export_uid: "uid-east".into(), ..record("old", &[A, B]) };
    let current = [pod("old", A), pod("old", B), record_instance(former)];
    assert_eq!(check(Some(&[A]), &current, "+1 -2 +record -record").withdrawn.len(), 1);
}

/// `ours`, in a service where another cluster leaves room for two.
fn crowded(ours: &[&str]) -> Vec<Entry> {
    let theirs = (0..998).map(|n| pod("west", &format!("10.9.{}.{}", n / 256, n % 256)));
    theirs.chain(ours.iter().map(|address| pod("east", address))).collect()
}

#[test]
fn a_full_service_takes_the_ready_then_the_first_family_then_what_it_has() {
    let plan = check(Some(&["!10.0.0.1", B, "10.0.0.3"]), &crowded(&[]), "+2 +3 +record");
    assert_eq!(plan.left_out, 1);
    check(Some(&["!10.0.0.1", B, "fd00::3", "fd00::4"]), &crowded(&[]), "+2 ~3 +record");
    check(Some(&[A, B, "10.0.0.3"]), &crowded(&[B, "10.0.0.3"]), "+record");
}

#[test]
fn a_full_service_makes_only_as_much_room_as_it_needs() {
    check(Some(&["10.0.0.3"]), &crowded(&[A, "!10.0.0.2"]), "-2 +3 -1 +record");
    check(Some(&["!10.0.0.1", B, "10.0.0.3"]), &crowded(&[A, B]), "-1 +3 +record");
}

#[test]
fn a_full_record_still_says_that_its_cluster_has_no_heartbeat() {
    let with_note = |length| {
        let mut full = record("east", &[]);
        full.export.settings.annotations.insert("note".into(), "x".repeat(length));
        full
    };
    let fullest = (4000..5000).rev().map(with_note).find(Record::fits).unwrap();
    for (has_no_heartbeat, cut) in [(false, None), (true, Some("exportedAnnotations"))] {
        let offer = DesiredExport {
            has_no_heartbeat: Some(has_no_heartbeat),
            record: fullest.clone(),
            endpoints: [].into(),
            dropped: 0,
            omissions: vec![],
        };
        let desired =
            DesiredState { identity: &identity("east"), export_uid: None, offer: Some(&offer) };
        let plan = plan(&desired, &BTreeSet::new(), &Instances::new(), false);
        let written = plan.new_record[0].1.as_ref().unwrap();
        assert_eq!((written.has_no_heartbeat(), plan.cut), (has_no_heartbeat, Vec::from_iter(cut)));
    }
}
