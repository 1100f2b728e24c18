//! Plans of a control plane, against a super cluster that stores what they write.

use std::collections::BTreeMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::pki::Pki;
use super::plan::{Input, Plan, plan};
use super::{PKI, STATEFUL_SET, Settings};
use crate::api::{Hosted, phase};
use crate::conversion::{VirtualCluster, keys};
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::object::Object;

/// An edit, and the words with which it is refused.
type Mistake<T> = (fn(&mut T), &'static str);

#[derive(Default)]
struct SuperCluster {
    hosted: Hosted,
    settings: Settings,
    phase: &'static str,
    days: i64,
    namespace: Option<Value>,
    objects: BTreeMap<(&'static str, String), Value>,
    pods: Vec<Value>,
}

impl SuperCluster {
    fn running() -> Self {
        let mut this = Self::default();
        this.settle();
        this.roll_out();
        this
    }

    fn plan(&self) -> Plan {
        let tenant = VirtualCluster {
            key: "blue".into(),
            namespace: "tenants".into(),
            name: "blue".into(),
            cluster_domain: "cluster.test".into(),
            ..crate::fixtures::conversion().tenant
        };
        let object = |json: &Value| Object::of_full(json.clone());
        let input = Input {
            tenant: &tenant,
            hosted: &self.hosted,
            phase: self.phase,
            settings: &self.settings,
            now: Timestamp::from_second(1_800_000_000).unwrap()
                + SignedDuration::from_hours(24 * self.days),
            namespace: self.namespace.as_ref().map(object),
            objects: self.objects.iter().map(|(key, json)| (key.clone(), object(json))).collect(),
            service_ranges: vec!["10.96.0.0/16".parse().unwrap()],
            pods: self.pods.iter().map(object).collect(),
        };
        plan(&input).unwrap()
    }

    /// Carries out one plan, and returns the names of what it has written.
    fn step(&mut self) -> String {
        let (plan, mut names) = (self.plan(), Vec::new());
        self.phase = plan.phase.unwrap_or(self.phase);
        let changes =
            plan.namespace.map(|change| ("Namespace", change)).into_iter().chain(plan.changes);
        for (kind, change) in changes {
            let (name, fields) = match change {
                Change::Create(object) => (object.name().to_owned(), object),
                Change::Patch(target, patch) => (target.key.name, patch),
                Change::Delete(target) => {
                    self.pods.retain(|pod| pod.name() != target.key.name);
                    names.push(target.key.name);
                    continue;
                }
                other => panic!("{other:?}"),
            };
            let stored = match kind {
                "Namespace" => self.namespace.get_or_insert_default(),
                _ => self.objects.entry((kind, name.clone())).or_default(),
            };
            json_patch::merge(stored, &fields);
            if kind == "StatefulSet" {
                stored["status"] = json!({});
            }
            names.push(name);
        }
        names.join(" ")
    }

    fn settle(&mut self) {
        assert!((0..4).any(|_| self.step().is_empty()), "it does not converge");
    }

    fn roll_out(&mut self) {
        self.stateful_set()["status"] = json!({"updatedReplicas": 1, "readyReplicas": 1});
        self.settle();
    }

    fn stateful_set(&mut self) -> &mut Value {
        self.objects.get_mut(&("StatefulSet", STATEFUL_SET.to_owned())).unwrap()
    }

    fn image(&mut self) -> String {
        self.stateful_set()["spec"]["template"]["spec"]["containers"][0].text("image").to_owned()
    }

    fn pki(&self) -> Pki {
        Pki::of(&self.objects[&("Secret", PKI.to_owned())])
    }

    fn refusal(&self) -> String {
        self.plan().refusals.join("; ")
    }
}

fn pod(name: &str) -> Value {
    json!({"metadata": {"name": name}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}})
}

#[test]
fn a_control_plane_is_made_once_and_is_ready_with_its_dns() {
    let mut cluster = SuperCluster::default();
    assert_eq!(
        cluster.step(),
        "blue control-plane-pki admin-kubeconfig apiserver-svc etcd control-plane"
    );
    assert_eq!((cluster.step(), cluster.phase), (String::new(), phase::STARTING));
    assert!(cluster.plan().waits_for.unwrap().contains("no default StorageClass"));
    cluster.roll_out();
    assert_eq!(cluster.phase, phase::RUNNING);
    assert!(cluster.plan().waits_for.unwrap().contains("CoreDNS"));
    cluster.pods.push(pod("coredns-1"));
    assert_eq!(cluster.plan().waits_for, None);
}

#[test]
fn the_chart_and_the_flag_have_the_same_defaults() {
    let values: Value =
        serde_saphyr::from_str(include_str!("../../../../charts/vc-syncer/values.yaml")).unwrap();
    assert_eq!(
        values["controlPlanes"].to_string().parse::<Settings>().unwrap(),
        Settings::default()
    );
    assert!(crate::sharing::Sharing::read(&values["sharing"].to_string()).is_empty());
}

#[test]
fn nothing_of_somebody_elses_is_touched() {
    let edits: [Mistake<SuperCluster>; 3] = [
        (|it| it.hosted.foreign_field = Some("spec.clusterVersionName"), "somebody else provides"),
        (|it| it.namespace.as_mut().unwrap().set(LABELS, Value::Null), "is not this tenant's"),
        (
            |it| it.namespace.as_mut().unwrap().put(ANNOTATIONS, keys::VC_NAMESPACE, "other"),
            "is not this tenant's",
        ),
    ];
    for (edit, why) in edits {
        let mut cluster = SuperCluster::running();
        cluster.objects.clear();
        edit(&mut cluster);
        assert!(cluster.refusal().contains(why), "{}", cluster.refusal());
        assert_eq!((cluster.plan().phase, cluster.step()), (None, String::new()));
    }
}

#[test]
fn a_size_that_is_none_is_refused_and_the_claim_stays() {
    let mut cluster = SuperCluster::running();
    cluster.hosted.spec.storage = Some("lots".into());
    assert!(cluster.refusal().contains(r#"its storage "lots" is no size"#));
    assert_eq!(cluster.step(), "");
}

#[test]
fn versions_move_one_minor_at_a_time_and_only_when_the_tenant_says_so() {
    let mut cluster = SuperCluster::running();
    cluster.settings = r#"{"version": "v1.35.0", "etcdVersion": "3.7.0-0"}"#.parse().unwrap();
    assert_eq!(cluster.step(), "");
    for (version, why) in [
        ("v1.36.0", "upgrade to 1.35 first"),
        ("v1.34.2", "cannot go back"),
        ("v2.35.0", "cannot skip"),
        ("1.35", "all three numbers"),
    ] {
        cluster.hosted.spec.version = Some(version.into());
        assert!(cluster.refusal().contains(why), "{}", cluster.refusal());
        assert_eq!(cluster.step(), "");
    }

    cluster.hosted.spec.version = Some(" 1.35.1".into());
    cluster.settle();
    assert_eq!(cluster.image(), "registry.k8s.io/kube-controller-manager:v1.35.1");
    cluster.hosted.spec.version = Some("v1.36.0".into());
    assert!(cluster.refusal().contains("cannot skip"), "1.35 has not run yet");
    cluster.hosted.spec.version = Some("v1.35.1".into());
    cluster.roll_out();

    cluster.objects.retain(|(kind, _), _| *kind != "StatefulSet");
    (cluster.hosted.spec.version, cluster.settings) = (None, Settings::default());
    cluster.settle();
    assert!(cluster.image().ends_with(":v1.35.1"));
}

#[test]
fn certificates_are_renewed_in_time_under_the_same_keys() {
    let mut cluster = SuperCluster::running();
    let first = cluster.pki();
    let names = [
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.test",
    ];
    assert_eq!(first.certificate("apiserver").unwrap().dns_names[..4], names);
    assert!(
        ["ca.key", "sa.key"]
            .iter()
            .all(|file| SuperCluster::running().pki().get(file) != first.get(file))
    );

    cluster.days = 240;
    assert_eq!(cluster.step(), "");
    cluster.days = 245;
    assert_eq!(cluster.step(), "control-plane-pki admin-kubeconfig control-plane");
    let changed = |pki: &Pki| {
        Vec::from_iter(
            pki.0
                .keys()
                .filter(|file| file.ends_with(".crt") && pki.get(file) != first.get(file))
                .cloned(),
        )
    };
    assert_eq!(
        changed(&cluster.pki()),
        ["admin", "apiserver", "controller-manager", "etcd", "front-proxy", "kubelet-client"]
            .map(|it| format!("{it}.crt"))
    );
    cluster.days = 7 * 365;
    cluster.settle();
    assert_eq!(changed(&cluster.pki()).len(), 7);
    assert!(["ca.key", "sa.key"].iter().all(|file| cluster.pki().get(file) == first.get(file)));
}

#[test]
fn a_pause_stops_the_syncing_first_and_then_every_pod() {
    let mut cluster = SuperCluster { pods: vec![pod("web")], ..SuperCluster::running() };
    cluster.hosted.spec.paused = Some(true);
    let steps = [(); 3].map(|()| (cluster.step(), cluster.phase));
    assert_eq!(
        steps,
        [("control-plane", phase::PAUSING), ("web", phase::PAUSING), ("", phase::PAUSED)]
            .map(|(names, phase)| (names.to_owned(), phase))
    );
    assert_eq!(cluster.stateful_set()["spec"]["replicas"], 0);
    cluster.hosted.spec.paused = None;
    assert_eq!((cluster.step(), cluster.phase), ("control-plane".to_owned(), phase::STARTING));
}

#[test]
fn a_pause_waits_until_a_stopped_pod_is_gone_but_not_for_a_finished_one() {
    for (deleted, expected) in
        [(Some("2026-01-01T00:00:00Z"), phase::PAUSING), (None, phase::PAUSED)]
    {
        let mut ended = pod("web");
        ended.set("status.phase", "Failed");
        ended.set("metadata.deletionTimestamp", deleted);
        let mut cluster = SuperCluster { pods: vec![ended], ..SuperCluster::running() };
        cluster.hosted.spec.paused = Some(true);
        cluster.settle();
        assert_eq!(cluster.phase, expected);
    }
}

#[test]
fn a_restore_runs_etcd_alone_and_deletes_no_pod() {
    let mut cluster = SuperCluster { pods: vec![pod("web")], ..SuperCluster::running() };
    cluster.hosted.is_restoring = true;
    cluster.settle();
    cluster.roll_out();
    assert_eq!(
        (cluster.image(), cluster.phase, cluster.pods.len()),
        ("registry.k8s.io/etcd:3.6.5-0".to_owned(), phase::RESTORING, 1)
    );
    assert!(!cluster.stateful_set().has("spec.template.spec.initContainers"));
    cluster.hosted.is_restoring = false;
    assert_eq!((cluster.step(), cluster.phase), ("control-plane".to_owned(), phase::STARTING));
}

#[test]
fn a_bad_edit_leaves_a_running_control_plane_as_it_is() {
    let edits: [Mistake<Hosted>; 4] = [
        (|it| it.service_cidr = Some("10.97.0.0/16".into()), "cannot change"),
        (|it| it.service_cidr = Some("ten".into()), "is no CIDR"),
        (|it| it.pki_expire_days = Some(i64::MAX), "from 1 to 3650"),
        (|it| it.spec.etcd_version = Some("3.5.0".into()), "etcd cannot go back"),
    ];
    for (edit, why) in edits {
        let mut cluster = SuperCluster::running();
        edit(&mut cluster.hosted);
        assert!(cluster.refusal().contains(why), "{}", cluster.refusal());
        assert_eq!((cluster.step(), cluster.phase), (String::new(), phase::RUNNING));
    }
}
