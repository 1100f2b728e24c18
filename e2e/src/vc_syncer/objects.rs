//! Objects for tests, the demo and the benchmark.

use serde_json::{Value, json};

use crate::{Kind, kinds};

/// Kubernetes' Ingress, not Knative's.
pub const INGRESS: Kind = Kind("networking.k8s.io/v1", "Ingress");
/// StorageClass. A public one is synced to every tenant.
pub const STORAGE_CLASS: Kind = Kind("storage.k8s.io/v1", "StorageClass");
/// PersistentVolumeClaim. Its copy in the super cluster holds a tenant's data.
pub const CLAIM: Kind = Kind("v1", "PersistentVolumeClaim");
/// PersistentVolume. A tenant sees the volumes that are bound to its claims.
pub const VOLUME: Kind = Kind("v1", "PersistentVolume");

/// What attaches the control plane of `kubeconfig` under the cluster key `name`.
pub fn attachment(name: &str, kubeconfig: &str) -> [Value; 3] {
    [
        kinds::NAMESPACE.object(name, json!({})),
        kinds::SECRET.object(
            &format!("{name}/admin-kubeconfig"),
            json!({"stringData": {"admin-kubeconfig": kubeconfig}}),
        ),
        virtual_cluster(&format!("{name}/{name}"), name),
    ]
}

/// A running VirtualCluster.
pub fn virtual_cluster(key: &str, cluster_key: &str) -> Value {
    let spec = json!({"clusterDomain": "cluster.local", "clusterVersionName": "none", "transparentMetaPrefixes": ["net.test/"]});
    kinds::VIRTUAL_CLUSTER.object(
        key,
        json!({"spec": spec, "status": {"phase": "Running", "clusterNamespace": cluster_key}}),
    )
}

/// A ready node. Whatever calls it stays on loopback.
pub fn node(name: &str) -> Value {
    kinds::NODE.object(name, json!({
        "metadata": {"labels": {"kubernetes.io/hostname": name, "rack": "7"}},
        "spec": {"podCIDRs": ["10.244.0.0/16"]},
        "status": {
            "capacity": {"cpu": "8"},
            "addresses": [{"type": "Hostname", "address": "localhost"}, {"type": "InternalIP", "address": "127.0.0.1"}],
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }))
}

/// A pod of one container, `main`, with more fields of `spec`.
pub fn pod(key: &str, mut spec: Value) -> Value {
    if spec["containers"].is_null() {
        spec["containers"] = json!([{"name": "main", "image": "registry.test/web:1"}]);
    }
    kinds::POD.object(
        key,
        json!({"metadata": {"labels": {"app.kubernetes.io/name": "web"}}, "spec": spec}),
    )
}

/// A Service on port 80, with more fields of `spec`.
pub fn service(key: &str, mut spec: Value) -> Value {
    if spec["ports"].is_null() {
        spec["ports"] = json!([{"name": "http", "port": 80}]);
    }
    kinds::SERVICE.object(key, json!({"spec": spec}))
}

/// A claim of 1 GiB, with more fields of `spec`.
pub fn claim(key: &str, mut spec: Value) -> Value {
    spec["accessModes"] = json!(["ReadWriteOnce"]);
    spec["resources"] = json!({"requests": {"storage": "1Gi"}});
    CLAIM.object(key, json!({"spec": spec}))
}

/// A volume of 2 GiB, with `claim` as its `claimRef`.
pub fn volume(name: &str, claim: &Value) -> Value {
    let csi = json!({"driver": "csi.test", "volumeHandle": name});
    VOLUME.object(name, json!({"spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "2Gi"}, "csi": csi, "claimRef": claim}}))
}

/// The Binding with which a scheduler assigns `pod` to `node`.
pub fn binding(pod: &str, node: &str) -> Value {
    json!({"metadata": {"name": pod}, "target": {"kind": "Node", "name": node}})
}

/// The status that a kubelet gives `pod` once it is ready, at its full size.
pub fn running(pod: &Value, ip: &str) -> Value {
    let (time, generation) = ("2026-01-01T00:00:00Z", &pod["metadata"]["generation"]);
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": time, "observedGeneration": generation}));
    let statuses = |list: &str| {
        Value::from_iter(pod["spec"][list].as_array().into_iter().flatten().map(|container| {
            let mounts = container["volumeMounts"].as_array().into_iter().flatten();
            json!({
                "name": container["name"],
                "image": container["image"],
                "imageID": format!("registry.test/web@sha256:{}", "5".repeat(64)),
                "containerID": format!("containerd://{}", "c".repeat(64)),
                "resources": container["resources"],
                "ready": true,
                "started": true,
                "restartCount": 0,
                "state": {"running": {"startedAt": time}},
                "user": {"linux": {"uid": 65532, "gid": 65532}},
                "volumeMounts": Value::from_iter(mounts.map(|mount| json!({"name": mount["name"], "mountPath": mount["mountPath"], "readOnly": true, "recursiveReadOnly": "Disabled"}))),
            })
        }))
    };
    json!({
        "phase": "Running",
        "observedGeneration": generation,
        "startTime": time,
        "hostIP": "127.0.0.1",
        "hostIPs": [{"ip": "127.0.0.1"}],
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "conditions": conditions,
        "initContainerStatuses": statuses("initContainers"),
        "containerStatuses": statuses("containers"),
    })
}
