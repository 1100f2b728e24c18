use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use mc_core::api::ServiceImportSpec;
use mc_core::conflict::resolve;
use mc_core::derived::derived_name;
use mc_core::model::{Affinity, Endpoint, Export, IpFamily, Service, TrafficPolicy};
use mc_core::slices::{Backend, SliceContent};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::Layout::{Auto, PerCluster, SingleIp};
use super::last_known::Objects;
use super::*;
use crate::fixtures::*;
use crate::import::watched::{Controller, Derived, Import, Slice};

/// What the cluster `west` has to plan from.
struct Case {
    service: Service,
    layout: Layout,
    schema: Schema,
    services: Vec<Cached<Derived>>,
    slices: Vec<Arc<Cached<Slice>>>,
    listed: Vec<String>,
}

/// A first import of `endpoints`, on the CRD of AWS's controller.
fn case(layout: Layout, endpoints: &[Endpoint]) -> Case {
    let service = Service { key: key(), endpoints: endpoints.into(), exports: vec![] };
    Case {
        service,
        layout,
        schema: Schema::default(),
        services: vec![],
        slices: vec![],
        listed: vec![],
    }
}

impl Case {
    /// Adds the derived Service named for `cluster`, and lists its IP.
    fn having(mut self, cluster: &str, ip: &str) -> Self {
        let owner =
            Controller { kind: "ServiceImport".into(), name: "web".into(), uid: "uid-web".into() };
        let derived = Derived {
            import_label: Some("web".into()),
            cluster_label: Some(cluster.to_owned()).filter(|id| !id.is_empty()),
            controller: Some(owner),
            ips: vec![ip.into()],
            families: vec![IpFamily::V4],
            single_stack: true,
            ports: vec![service_port("http", 80, 8080)],
            ..Derived::default()
        };
        self.services.push(cached(&name(cluster), derived));
        self.listed.push(ip.into());
        self
    }

    /// Adds a slice with `cluster`'s `address` to the Service named for `cluster`.
    fn with_slice(mut self, cluster: &str, address: &str) -> Self {
        let backends = vec![Backend::ready(address.parse().unwrap())];
        let content =
            SliceContent { family: IpFamily::V4, ports: vec![port("http", 8080)], backends };
        let slice = Slice {
            service: name(cluster),
            cluster: Some(cluster.into()),
            retired: false,
            owner_uid: Some(format!("uid-{}", name(cluster))),
            content: Some(content),
        };
        self.slices.push(Arc::new(cached(cluster, slice)));
        self
    }

    fn declaring(mut self, cluster: &str, change: impl FnOnce(&mut Export)) -> Self {
        let mut export = record(cluster, &[]).export;
        change(&mut export);
        self.service.exports.push(export);
        self
    }

    fn plan<T>(&self, plan: impl FnOnce(&DesiredImport, &[ServicePlan]) -> T) -> T {
        let (own_cluster, resolved) = (identity("west").cluster, resolve(&self.service).unwrap());
        let desired = DesiredImport::new(
            &self.service.key,
            resolved,
            &own_cluster,
            (self.layout, &self.schema),
        );
        plan(&desired, &desired.service_plans(&self.listed, self.services.clone()))
    }

    fn service_changes(&self) -> Vec<Value> {
        let import = import().target;
        self.plan(|w, service_plans| {
            service_plans.iter().flat_map(|f| w.service_changes(f, &import)).map(body).collect()
        })
    }

    fn slice_changes(&self) -> Vec<Value> {
        let of = |w: &DesiredImport, f: &ServicePlan| {
            w.slice_changes(f.role, &cached(&f.name, ()).target, &self.slices)
        };
        self.plan(|w, service_plans| {
            service_plans.iter().flat_map(|f| of(w, f)).map(body).collect()
        })
    }

    fn import_change(&self, import: &Cached<Import>) -> Value {
        let change = self.plan(|w, service_plans| {
            w.update_import(import, &w.import_status(service_plans, &self.listed))
        });
        change.map(body).unwrap_or_default()
    }

    /// The IPs of an import that had none.
    fn ips(&self) -> Value {
        self.import_change(&cached("web", Import::default()))["spec"]["ips"].take()
    }
}

/// The new object, the patch, or the name of what is deleted.
fn body(change: Change) -> Value {
    match change {
        Change::Create(body) | Change::Patch(_, body) | Change::PatchStatus(_, body) => body,
        Change::Delete(target) => target.key.name.into(),
        other => panic!("no import plans {other:?}"),
    }
}

fn name(cluster: &str) -> String {
    derived_name(&key(), cluster)
}

fn import() -> Cached<Import> {
    let annotation = json!([{"cluster": "east", "derived-service": name("east")}]).to_string();
    let (ips, ports) = (vec!["10.96.0.1".into()], vec![(&port("http", 80)).into()]);
    let spec = ServiceImportSpec { ips, ports, ..ServiceImportSpec::default() };
    let status = mc_core::import::Status { clusters: vec!["east".into()], ..Default::default() };
    cached("web", Import { annotation: Some(annotation), spec, status, ..Import::default() })
}

fn east() -> Endpoint {
    endpoint("east", "10.0.0.1")
}

fn north() -> Endpoint {
    endpoint("north", "10.0.0.2")
}

#[test]
fn converged_objects_need_no_change() {
    let case = case(Auto, &[east()]).having("east", "10.96.0.1").with_slice("east", "10.0.0.1");
    assert_eq!((case.service_changes(), case.slice_changes()), (vec![], vec![]));
    assert_eq!(case.import_change(&import()), Value::Null);
    let status = case.plan(|desired, service_plans| {
        let import_status = desired.import_status(service_plans, &case.listed);
        desired.update_status(
            &import(),
            &import_status,
            Some(desired.ready_condition(&import_status, None)),
            Timestamp::MIN,
        )
    });
    assert_eq!(status, None);
}

#[test]
fn only_fields_that_the_crd_has_are_written() {
    let sticky = |export: &mut Export| export.settings.affinity = Affinity::ClientIp { timeout: 9 };
    let mut case = case(Auto, &[east()]).having("east", "10.96.0.1").declaring("east", sticky);
    assert_eq!(case.import_change(&import()), Value::Null);
    case.schema.fields = ["sessionAffinity".into(), "ipFamilies".into()].into();
    let spec = json!({"sessionAffinity": "ClientIP", "ipFamilies": ["IPv4"]});
    assert_eq!(case.import_change(&import()), json!({"spec": spec}));
}

#[test]
fn auto_follows_the_bound_on_ips() {
    let mut case = case(Auto, &[east(), north()]);
    assert_eq!(case.service_changes().len(), 2);
    case.schema.most_ips = Some(2);
    let [whole] = &case.service_changes()[..] else { panic!("not one Service") };
    assert_eq!(whole["metadata"]["name"], name(""));
    assert_eq!(
        whole["metadata"]["labels"],
        json!({"multicluster.kubernetes.io/service-name": "web"})
    );

    // A headless import has no IP to share.
    case.service.endpoints[0].service_type = ServiceType::Headless;
    assert_eq!(case.service_changes().len(), 2);
}

#[test]
fn the_move_to_a_single_ip_promotes_the_first_listed_and_retires_the_rest() {
    let case =
        case(SingleIp, &[east(), north()]).having("north", "10.96.0.2").having("east", "10.96.0.1");
    let case = case.with_slice("east", "10.0.0.1").with_slice("north", "10.0.0.2");
    assert_eq!(case.ips(), json!(["10.96.0.2"]));
    let [promotion] = &case.service_changes()[..] else { panic!("not one change") };
    assert_eq!(
        promotion["metadata"]["labels"].get("multicluster.kubernetes.io/source-cluster"),
        Some(&Value::Null)
    );

    let [copy, retirement] = &case.slice_changes()[..] else { panic!("not two changes") };
    assert_eq!(copy["metadata"]["labels"]["kubernetes.io/service-name"], name("north"));
    assert_eq!(copy["metadata"]["labels"]["multicluster.kubernetes.io/source-cluster"], "east");
    let labels = json!({
        "multicluster.kubernetes.io/service-name": null,
        "multicluster.kubernetes.io/source-cluster": null,
        "cloudmap-mcs/retired-from": "web",
    });
    assert_eq!(*retirement, json!({"metadata": {"labels": labels}}));
}

#[test]
fn a_promoted_service_stays_when_its_cluster_leaves_or_the_import_is_made_anew() {
    let mut case =
        case(SingleIp, &[east()]).having("north", "10.96.0.2").having("east", "10.96.0.1");
    case.services[0].value.cluster_label = None;
    case.listed.clear();
    assert_eq!((case.ips(), case.service_changes()), (json!(["10.96.0.2"]), vec![]));
}

#[test]
fn the_way_back_hands_the_single_ip_to_the_oldest_export() {
    let changes = case(PerCluster, &[east(), north()]).having("", "10.96.0.9").service_changes();
    let [deleted, replacement, other] = &changes[..] else { panic!("{changes:?}") };
    assert_eq!(
        (deleted, &replacement["metadata"]["name"]),
        (&json!(name("")), &json!(name("east")))
    );
    assert_eq!(
        (&replacement["spec"]["clusterIP"], &other["spec"]["clusterIP"]),
        (&json!("10.96.0.9"), &Value::Null)
    );
}

#[test]
fn a_listed_ip_whose_service_is_gone_stays_listed_and_is_asked_for_again() {
    let mut case = case(PerCluster, &[east(), north()]).having("east", "10.96.0.1");
    case.listed.extend(["fd00::9".into(), "10.96.0.9".into()]);
    assert_eq!(case.ips(), json!(["10.96.0.1", "10.96.0.9"]));
    assert_eq!(case.service_changes()[0]["spec"]["clusterIPs"], json!(["10.96.0.9"]));
}

#[test]
fn an_import_is_ready_only_with_a_ready_pod() {
    let reason = |endpoints: &[Endpoint]| {
        let case = case(SingleIp, endpoints).declaring("east", |_| {});
        case.plan(|desired, service_plans| {
            desired.ready_condition(&desired.import_status(service_plans, &[]), None).reason
        })
    };
    assert_eq!([reason(&[]), reason(&[east()])], ["NoReadyEndpoints", "Ready"]);
}

#[test]
fn per_cluster_lists_the_clusters_that_have_pods_as_far_as_the_crd_allows() {
    let three = |endpoints: &[Endpoint]| {
        let declared = ["east", "north", "south"]
            .iter()
            .fold(case(PerCluster, endpoints), |case, id| case.declaring(id, |_| {}));
        declared
            .having("south", "10.96.0.3")
            .having("north", "10.96.0.2")
            .having("east", "10.96.0.1")
    };
    assert_eq!(three(&[north()]).ips(), json!(["10.96.0.2"]));
    let mut idle = three(&[]);
    assert_eq!(idle.ips(), json!(["10.96.0.3", "10.96.0.2", "10.96.0.1"]));
    idle.schema.most_ips = Some(2);
    assert_eq!(idle.ips(), json!(["10.96.0.3", "10.96.0.2"]));
    assert_eq!(
        idle.plan(|desired, service_plans| desired.import_status(service_plans, &[]).unlisted_ips),
        1
    );
}

#[test]
fn behind_a_single_ip_a_port_leads_only_to_the_clusters_that_expose_its_number() {
    let ports_for_north = |name: &str, number| {
        let (service_port, endpoint_port) = (service_port(name, number, 1), port(name, 1));
        let case = case(SingleIp, &[east(), Endpoint { service_port, endpoint_port, ..north() }]);
        case.slice_changes().get(1).map(|slice| slice["ports"][0]["name"].clone())
    };
    assert_eq!(ports_for_north("http", 81), None);
    assert_eq!(ports_for_north("web", 80), Some(json!("http")));
    assert_eq!(ports_for_north("admin", 90), Some(json!("admin")));
    assert_eq!(ports_for_north("", 90), Some(json!("unnamed")));
}

#[test]
fn only_a_service_for_all_clusters_with_a_local_pod_takes_the_traffic_policy() {
    let local = |export: &mut Export| export.settings.traffic_policy = TrafficPolicy::Local;
    let plan = |layout, cluster, pods_in| {
        let case = case(layout, &[endpoint(pods_in, "10.0.0.1")]).declaring(pods_in, local);
        case.having(cluster, "10.96.0.1").service_changes()
    };
    assert_eq!(plan(SingleIp, "", "west"), [json!({"spec": {"internalTrafficPolicy": "Local"}})]);
    assert_eq!(plan(SingleIp, "", "east"), [Value::Null; 0]);
    assert_eq!(plan(PerCluster, "west", "west"), [Value::Null; 0]);
}

#[test]
fn a_second_family_is_added_to_the_service_that_there_is() {
    let case = case(SingleIp, &[endpoint("east", "fd00::1")]).having("", "10.96.0.1");
    assert_eq!(case.service_changes(), [json!({"spec": {"ipFamilyPolicy": "PreferDualStack"}})]);
    let verdict = case.plan(|desired, service_plans| {
        desired.ready_condition(&desired.import_status(service_plans, &[]), None)
    });
    assert_eq!(verdict.reason, "IPFamilyNotSupported");
}

#[test]
fn an_annotation_in_another_order_is_left_alone() {
    use super::import::same_entries;
    let [a, b] = ["a", "b"].map(|id| format!(r#"{{"cluster":"{id}","derived-service":"x"}}"#));
    assert!(same_entries(&format!("[{a},{b}]"), &format!("[{b},{a}]")));
    assert!(!same_entries(&format!("[{a}]"), &format!("[{b},{a}]")));
    assert!(!same_entries("imported-x", &format!("[{a}]")));
}

#[test]
fn a_renamed_port_is_patched() {
    let renamed = Endpoint { service_port: service_port("web", 80, 8080), ..east() };
    let ports = json!([{"name": "web", "protocol": "TCP", "port": 80, "targetPort": 8080}]);
    let changes = case(Auto, &[renamed]).having("east", "10.96.0.1").service_changes();
    assert_eq!(changes, [json!({"spec": {"ports": ports}})]);
}

#[test]
fn only_a_change_of_type_replaces_the_service() {
    let headless = Endpoint { service_type: ServiceType::Headless, ..east() };
    let headless = case(Auto, &[headless]).having("east", "10.96.0.1");
    let changes = headless.service_changes();
    assert_eq!(
        (&changes[0], &changes[1]["spec"]["clusterIP"]),
        (&json!(name("east")), &json!("None"))
    );

    let mut restored = case(Auto, &[east()]).having("east", "10.96.0.1");
    restored.services[0].value.controller = None;
    assert_eq!(restored.service_changes()[0]["metadata"]["ownerReferences"][0]["uid"], "uid-web");
}

#[test]
fn a_node_name_is_kept_only_for_our_own_endpoints() {
    for (cluster, expected) in [("west", json!("node-1")), ("east", Value::Null)] {
        let mut endpoint = endpoint(cluster, "10.0.0.1");
        endpoint.backend.node_name = Some("node-1".into());
        assert_eq!(
            case(Auto, &[endpoint]).slice_changes()[0]["endpoints"][0]["nodeName"],
            expected
        );
    }
}

#[test]
fn a_slice_of_an_earlier_service_is_replaced_before_it_goes() {
    let mut case = case(Auto, &[east()]).with_slice("east", "10.0.0.1");
    Arc::make_mut(&mut case.slices[0]).value.owner_uid = Some("earlier".into());
    let changes = case.slice_changes();
    assert_eq!((&changes[0]["kind"], &changes[1]), (&json!("EndpointSlice"), &json!("east")));
}

#[test]
fn restored_objects_are_adopted_and_the_service_gets_its_old_ip_back() {
    let mut case = case(Auto, &[east()]).having("east", "10.96.0.1").with_slice("east", "10.0.0.1");
    case.services[0].value.controller = None;
    case.services[0].value.ips = vec!["10.96.7.7".into()];
    Arc::make_mut(&mut case.slices[0]).value.owner_uid = None;
    let [deleted, created] = &case.service_changes()[..] else { panic!("not two changes") };
    assert_eq!(
        (deleted, &created["spec"]["clusterIP"]),
        (&json!(name("east")), &json!("10.96.0.1"))
    );

    let [adoption] = &case.slice_changes()[..] else { panic!("not one change") };
    let uid = json!(format!("uid-{}", name("east")));
    assert_eq!(adoption["metadata"]["ownerReferences"][0]["uid"], uid);
    assert_eq!(adoption["endpoints"][0]["targetRef"]["uid"], uid);
}

#[test]
fn an_export_that_is_read_back_from_its_objects_changes_none_of_them() {
    let mut case = case(Auto, &[]).having("east", "10.96.0.1").with_slice("east", "10.0.0.1");
    let services = Vec::from_iter(case.services.iter().cloned().map(Arc::new));
    for affinity in [None, Some("None".to_owned())] {
        let mut import = import();
        import.value.spec.session_affinity = affinity;
        let mut service = Service { key: key(), endpoints: vec![], exports: vec![] };
        let objects = Objects { import: &import, services: &services, slices: &case.slices };
        objects.restore(&identity("east"), &mut service);
        case.service = service;
        case.schema.fields = ["sessionAffinity".into()].into();
        assert_eq!((case.service_changes(), case.slice_changes()), (vec![], vec![]));
        assert_eq!(case.import_change(&import), Value::Null);
    }
}

#[test]
fn a_silent_cluster_is_dropped_only_while_another_has_a_ready_pod() {
    for (ready, dropped) in [(true, 1), (false, 0)] {
        let mut other = north();
        other.backend.ready = ready;
        let case = case(Auto, &[east(), other]);
        let (own_cluster, resolved) = (identity("west").cluster, resolve(&case.service).unwrap());
        let mut desired =
            DesiredImport::new(&case.service.key, resolved, &own_cluster, (Auto, &case.schema));
        desired.drop_endpoints(|id| id.as_str() == "east");
        assert_eq!(desired.dropped.len(), dropped);
    }
}

#[test]
fn an_export_that_cloud_map_lacks_is_kept_until_it_is_known_to_be_withdrawn() {
    let current = case(PerCluster, &[]).having("east", "10.96.0.1").with_slice("east", "10.1.0.1");
    let services = Vec::from_iter(current.services.into_iter().map(Arc::new));
    let annotation = json!([{"cluster": "east", "derived-service": name("east")}]).to_string();
    let import = Import { annotation: Some(annotation), ..Import::default() };
    let released = Import { release: Some("east".into()), ..import.clone() };
    let start = tokio::time::Instant::now();
    let absent = |is_withdrawn| {
        let (gap, seen) = (Gap::Everything, Default::default());
        vec![(
            identity("east").cluster,
            Absence { gap, since: start, is_withdrawn, seen, is_lost: false },
        )]
    };
    let (nothing, moved) =
        (Some(Vec::new()), Some(vec![endpoint_instance(endpoint("east", "10.1.0.2"))]));
    for (known, import, absences, seconds, expected) in [
        (moved, &import, vec![], 0, "10.1.0.2"),
        (None, &import, vec![], 0, "unknown"),
        (nothing.clone(), &import, vec![], 0, "10.1.0.1"),
        (nothing.clone(), &import, absent(false), 60, "10.1.0.1 held"),
        (nothing.clone(), &import, absent(true), 0, "remove"),
        (nothing, &released, absent(false), 60, "remove"),
    ] {
        let input = Input {
            key: &key(),
            identity: &identity("west"),
            objects: Objects { import, services: &services, slices: &current.slices },
            absences: absences.into_iter().collect(),
            export_state: &|_| None,
            service_id: &|_| None,
            is_newcomer: false,
            is_handback: false,
            poll_interval: std::time::Duration::from_secs(1),
            now: start + std::time::Duration::from_secs(seconds),
        };
        let describe = |gathered: Gathered| match gathered.decide(Some(import)) {
            Decision::Import(_) => {
                let held = if gathered.review.sources.held().is_empty() { "" } else { " held" };
                format!("{}{held}", gathered.service.endpoints[0].backend.address)
            }
            Decision::Remove => "remove".to_owned(),
            Decision::NameTaken | Decision::Leave => "leave".to_owned(),
        };
        let gathered = input.gather(known.map(|known| known.into_iter().collect()), None);
        assert_eq!(gathered.map_or("unknown".to_owned(), describe), expected);
    }
}
