//! What a pod waits for, what it may mount, and what a drain sees of it.

use super::*;
use crate::policy::metadata::SAFE_TO_EVICT;

/// The tenant has a new pod with `spec`, and its API server's Service has a copy.
fn new_pod(spec: &Value) -> Clusters {
    let api = json!({"metadata": {"namespace": "default", "name": "kubernetes"}, "spec": {"clusterIP": "10.0.0.1"}});
    let pod = edited(
        &original(json!({"spec": {"containers": [{"name": "main"}]}})),
        json!({"spec": spec}),
    );
    Clusters::default().with(Super, &SERVICE, &copy_of(&api)).with(Tenant, &POD, &pod)
}

fn mounting(source: Value) -> Clusters {
    new_pod(&json!({"volumes": [edited(&json!({"name": "v"}), source)]}))
}

const CREATE: &str = "create Super Pod";

#[test]
fn tokens_are_requested_before_the_copy_and_stored_after_it() {
    let pod = mounting(json!({"projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}));
    assert_eq!(pod.plan(&POD, "app/a"), "request tokens, create Super Pod, store tokens");
}

#[test]
fn a_pod_waits_until_its_configuration_is_current() {
    let map = |value| original(json!({"data": {"a": value}}));
    let pod = mounting(json!({"configMap": {"name": "a"}}));
    let old = pod.clone().with(Tenant, &CONFIG_MAP, &map("1")).with(
        Super,
        &CONFIG_MAP,
        &copy_of(&map("1")),
    );
    let changed = old.clone().with_uncached(Tenant, &CONFIG_MAP, &map("2"));
    let since = Instant::now().checked_sub(Duration::from_secs(11));
    let state = SyncState {
        blocked: since.map(|since| (since, "it waits for the ConfigMap a".into())),
        ..SyncState::default()
    };
    let wait = "wait for the ConfigMap a in the super cluster";
    let isolation = "wait for the NetworkPolicies that isolate its namespace in the super cluster";
    check(
        &POD,
        "app/a",
        [
            ("the tenant has none", pod.clone(), CREATE),
            ("it has no copy", pod.clone().with(Tenant, &CONFIG_MAP, &map("1")), wait),
            ("its copy is current", old, CREATE),
            ("it has just changed", changed.clone(), wait),
            ("a webhook keeps the copy different", Clusters { state, ..changed }, CREATE),
            ("its namespace is not closed yet", Clusters { is_isolated: true, ..pod }, isolation),
        ],
    );
}

#[test]
fn a_pod_never_mounts_its_predecessors_ephemeral_claim() {
    let claim = |uid, owner| {
        original(
            json!({"metadata": {"name": "a-v", "uid": uid, "ownerReferences": [{"uid": owner}]}}),
        )
    };
    let with = |claim: Value, copied: Value| {
        mounting(json!({"ephemeral": {}})).with(Tenant, &CLAIM, &claim).with(
            Super,
            &CLAIM,
            &copy_of(&copied),
        )
    };
    let wait = "wait for the PersistentVolumeClaim a-v in the super cluster";
    check(
        &POD,
        "app/a",
        [
            ("both are the predecessor's", with(claim("old", "0"), claim("old", "0")), wait),
            ("the copy is", with(claim("new", "1"), claim("old", "0")), wait),
            ("both are its own", with(claim("new", "1"), claim("new", "1")), CREATE),
        ],
    );
}

#[test]
fn a_pod_is_refused_inline_storage_and_what_is_not_synced() {
    let (nfs, csi) = (mounting(json!({"nfs": {}})), mounting(json!({"csi": {"driver": "d"}})));
    let with = |flag, clusters: &Clusters| Clusters { flags: vec![flag], ..clusters.clone() };
    let refused = "fail: the volume v could reach storage";
    check(
        &POD,
        "app/a",
        [
            ("nfs", nfs.clone(), refused),
            ("a type of the future", mounting(json!({"novel": {}})), refused),
            ("another driver is allowed", with("--allow-csi-drivers=other", &csi), refused),
            ("its driver is allowed", with("--allow-csi-drivers=d", &csi), CREATE),
            ("nfs is allowed", with("--allow-volume-types=nfs", &nfs), CREATE),
            (
                "a device",
                new_pod(&json!({"resourceClaims": [{}]})),
                "fail: resource claims are not",
            ),
            (
                "no request",
                with("--quota=cpu=1", &new_pod(&json!({}))),
                "fail: this cluster has a quota",
            ),
        ],
    );
}

#[test]
fn a_budgets_copy_has_the_number_that_the_tenant_has_worked_out() {
    let status = |observed| json!({"observedGeneration": observed, "desiredHealthy": 4});
    for (spec, status, expected) in [
        (json!({"minAvailable": 2}), json!({}), 2),
        (json!({"minAvailable": "80%"}), status(2), 4),
        (json!({"maxUnavailable": 1}), status(2), 4),
        (json!({"maxUnavailable": 1}), status(1), i32::MAX),
    ] {
        let budget =
            original(json!({"metadata": {"generation": 2}, "spec": spec, "status": status}));
        let copy = Clusters::default()
            .with(Tenant, &DISRUPTION_BUDGET, &budget)
            .created(&DISRUPTION_BUDGET);
        assert_eq!(copy["spec"], json!({"minAvailable": expected}), "{spec}");
    }
}

#[test]
fn the_autoscaler_may_evict_only_what_has_a_controller_and_no_data_on_the_node() {
    for (controller, empty_dir, expected) in [
        (true, json!({"medium": "Memory"}), "true"),
        (true, json!({}), ""),
        (false, Value::Null, ""),
    ] {
        let mut clusters = mounting(json!({"emptyDir": empty_dir}));
        let pod = clusters.cached.get_mut(&(Tenant, &POD, ObjectKey::new("app", "a"))).unwrap();
        pod.set("metadata.ownerReferences", [json!({"controller": controller})]);
        let copy = clusters.created(&POD);
        assert_eq!((copy.name(), copy.annotation(SAFE_TO_EVICT)), ("a", expected), "{empty_dir}");
    }
}

#[test]
fn only_a_daemon_beside_its_tenants_pods_tolerates_a_cordon() {
    let term = |node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let toleration = json!({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"});
    let neighbour =
        json!({"metadata": {"namespace": "team-app", "name": "b"}, "spec": {"nodeName": "used"}});
    for (owner, terms, tolerates) in [
        ("DaemonSet", vec![term("used")], true),
        ("DaemonSet", vec![term("unused")], false),
        ("DaemonSet", vec![term("used"), term("unused")], false),
        ("DaemonSet", vec![], false),
        ("ReplicaSet", vec![term("used")], false),
    ] {
        let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        let spec = json!({"affinity": affinity, "tolerations": [toleration]});
        let mut clusters = new_pod(&spec).with(Super, &POD, &neighbour);
        let pod = clusters.cached.get_mut(&(Tenant, &POD, ObjectKey::new("app", "a"))).unwrap();
        pod.set("metadata.ownerReferences", [json!({"kind": owner, "controller": true})]);
        let copy = clusters.created(&POD);
        assert_eq!(copy.items("spec.tolerations").contains(&toleration), tolerates, "{spec}");
        let mark = copy.annotation("cluster-autoscaler.kubernetes.io/daemonset-pod");
        assert_eq!(mark == "true", owner == "DaemonSet");
    }
}

#[test]
fn a_pod_waits_for_what_it_needs_and_never_runs_twice() {
    let pod = original(json!({"spec": {"containers": [{"name": "main", "image": "a"}]}}));
    let scheduled = json!({"spec": {"nodeName": "n"}, "status": {"conditions": [{"type": "PodScheduled", "status": "True"}]}});
    let bound = edited(&pod, scheduled.clone());
    let mut copy = edited(&copy_of(&pod), scheduled);
    copy.put(LABELS, keys::CLUSTER, "team");
    let node = json!({"metadata": {"name": "n", "labels": {keys::VIRTUAL_NODE: "true"}}});
    let api = json!({"metadata": {"namespace": "default", "name": "kubernetes"}, "spec": {"clusterIP": "10.0.0.1"}});
    let clusters = Clusters::default().with(Super, &SERVICE, &copy_of(&api));
    let only = |pod: &Value| clusters.clone().with(Tenant, &POD, pod);
    let both = |pod: &Value, copy: &Value| only(pod).with(Super, &POD, copy);
    let first_step = |clusters: Clusters| {
        clusters.plan(&POD, "app/a").split([',', '|']).next().unwrap().trim().to_owned()
    };
    let no_namespace = Clusters { namespace: Some(NamespaceState::NotReady), ..only(&pod) };
    assert_eq!(no_namespace.plan(&POD, "app/a"), "wait for its namespace in the super cluster");
    assert_eq!(first_step(both(&pod, &copy)), "wait for the virtual node n");
    assert_eq!(first_step(both(&pod, &copy).with(Tenant, &NODE, &node)), "bind");
    let moved = edited(&copy, json!({"spec": {"nodeName": "m"}}));
    assert_eq!(first_step(both(&bound, &moved)), "delete in 30 Tenant Pod");
    assert!(
        both(&terminating(&bound, 7), &copy).plan(&POD, "app/a").ends_with("delete in 7 Super Pod")
    );

    let of_a_job = edited(&bound, json!({"metadata": {"finalizers": ["job"]}}));
    check(
        &POD,
        "app/a",
        [
            ("it is new", only(&pod), "create Super Pod"),
            ("its copy is gone", only(&bound), "delete in 0 Tenant Pod"),
            (
                "the cache lags",
                only(&bound).with_uncached(Super, &POD, &copy),
                "fail: its copy has yet to show",
            ),
            (
                "a Job waits for its end",
                only(&of_a_job),
                "status Tenant Pod, delete in 0 Tenant Pod",
            ),
            ("its last status is rejected", only(&of_a_job).rejected(""), "delete in 0 Tenant Pod"),
            ("it is gone", clusters.clone().with(Super, &POD, &copy), "delete in 30 Super Pod"),
        ],
    );
}
