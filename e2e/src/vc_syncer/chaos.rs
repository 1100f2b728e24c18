//! A tenant fills a namespace, replaces and loses pods, retains a volume, and deletes it all, beside a pod that stays.
//! Meanwhile a second tenant is created and deleted, whose control plane never gets a pod.

use std::sync::Arc;

use anyhow::Result;
use axum::http::Method;
use serde_json::{Value, json};

use super::objects::{
    CLAIM, INGRESS, STORAGE_CLASS, VOLUME, attachment, binding, claim, pod, running, service,
    volume,
};
use super::{NODE, SuperCluster, tenant};
use crate::chaos::{
    Act, Counterpart, DisasterConfig, Network, Role, Scenario, ScenarioFactory, Step, key_of,
};
use crate::{Bed, Cluster, ClusterOptions, Kind, kinds};

const SUPER: usize = 0;
const TENANT: usize = 1;

const STATEFUL_SET: Kind = Kind("apps/v1", "StatefulSet");

/// The VirtualCluster whose control plane the syncer makes.
const HOSTED: &str = "default/hosted";

/// The volume that is provisioned for the claim `app/data`.
const DISK: &str = "disk";

/// The scenario that the fault driver runs.
pub const SCENARIO: ScenarioFactory =
    ScenarioFactory(|bed, network| Box::pin(prepare(bed, network)));

async fn prepare(bed: &Bed, network: &Arc<Network>) -> Result<Scenario> {
    let with_controllers = ClusterOptions { controllers: true, ..ClusterOptions::default() };
    let super_cluster = async {
        SuperCluster::on(
            Cluster::start(bed, "super", with_controllers).await?,
            &["--set=extraSyncingResources={ingress}"],
        )
        .await
    };
    let (super_cluster, team) =
        tokio::try_join!(super_cluster, tenant(bed, "team", ClusterOptions::default()))?;
    let proxy = format!("https://{}", network.proxy_to(0, &team).await?);
    let kubeconfig = std::fs::read_to_string(team.kubeconfig())?.replace(&team.server().0, &proxy);
    for object in attachment("team", &kubeconfig) {
        super_cluster.apply(&object).await?;
    }
    team.apply(&pod("default/steady", json!({}))).await?;
    super_cluster.apply(&kinds::CONFIG_MAP.object("default/theirs", json!({}))).await?;

    let observed = vec![
        kinds::NAMESPACE,
        kinds::POD,
        kinds::SERVICE,
        kinds::CONFIG_MAP,
        kinds::SECRET,
        kinds::SERVICE_ACCOUNT,
        kinds::NODE,
        kinds::ENDPOINTS,
        INGRESS,
        STORAGE_CLASS,
        CLAIM,
        VOLUME,
    ];
    Ok(Scenario {
        clusters: vec![super_cluster.cluster, team],
        cloud_map: None,
        observed: vec![[&observed[..], &[kinds::VIRTUAL_CLUSTER, STATEFUL_SET]].concat(), observed],
        roles: vec![Role { launcher: super_cluster.operator, cluster: SUPER, args: Vec::new() }],
        steps: steps(),
        churn: |name| {
            let goes = [kinds::POD, kinds::CONFIG_MAP].map(|kind| delete(kind, name));
            [
                Step::new("it comes", [web(name, 1), settings(name, "1")]).has(runs(name, 1)),
                Step::new("it goes", goes).lacks(name),
            ]
        },
        normalize,
        react: |cluster, object| {
            react(cluster, object).map_or_else(|| provision(cluster, object), |act| vec![act])
        },
        risks: DisasterConfig {
            peak_step: "pods come",
            counterpart: Some(Counterpart::Tenant(TENANT)),
            outlives: &["super PersistentVolume"],
            twin: Some(0),
            after_restore: None,
        },
        stand_ins: Vec::new(),
    })
}

fn steps() -> Vec<Step> {
    let apply = |object| Act::Apply(TENANT, object);
    let namespace = [
        kinds::NAMESPACE.object("app", json!({})),
        kinds::SERVICE_ACCOUNT.object("app/default", json!({})),
        kinds::SECRET.object("app/login", json!({"stringData": {"password": "x"}})),
        service("app/web", json!({})),
    ];
    let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
    let paths = json!([{"path": "/", "pathType": "Prefix", "backend": backend}]);
    let rules = json!([{"host": "web.team.test", "http": {"paths": paths}}]);
    let subsets =
        json!([{"addresses": [{"ip": "192.0.2.7"}], "ports": [{"name": "http", "port": 80}]}]);
    let public = json!({"metadata": {"labels": {"tenancy.x-k8s.io/super.public": "true"}}, "provisioner": "disks.test"});
    let other_kinds = [
        apply(INGRESS.object("app/web", json!({"spec": {"rules": rules}}))),
        apply(kinds::ENDPOINTS.object("app/web", json!({"subsets": subsets}))),
        Act::Apply(SUPER, STORAGE_CLASS.object("fast", public)),
    ];
    let rest = [
        (INGRESS, "web"),
        (kinds::ENDPOINTS, "web"),
        (kinds::POD, "web"),
        (kinds::CONFIG_MAP, "settings"),
        (kinds::SECRET, "login"),
        (kinds::SERVICE, "web"),
    ];
    let hosted = kinds::VIRTUAL_CLUSTER.object(HOSTED, json!({"spec": {"controlPlane": {}}}));
    let data = apply(claim("app/data", json!({})));
    let retain = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
    let retain =
        Act::Call(TENANT, Method::PATCH, format!("/api/v1/persistentvolumes/{DISK}"), retain);
    let last = [
        Act::delete(SUPER, STORAGE_CLASS, "fast"),
        delete(kinds::SERVICE_ACCOUNT, "default"),
        Act::delete(TENANT, kinds::NAMESPACE, "app"),
    ];
    vec![
        Step::new("the start", []).has("team Pod default/steady Running"),
        Step::new("a namespace comes", namespace.map(apply))
            .has("super Service team-app/web")
            .has("team Service app/web mirrored"),
        Step::new("the other kinds come", other_kinds)
            .has("super Ingress team-app/web")
            .has("super Endpoints team-app/web 192.0.2.7")
            .has("team StorageClass fast"),
        Step::new("a tenant is created", [Act::Apply(SUPER, hosted)])
            .has("super StatefulSet hosted/control-plane")
            .has("super PersistentVolumeClaim hosted/etcd")
            .has("super Secret hosted/admin-kubeconfig")
            .has(format!("super VirtualCluster {HOSTED} Starting")),
        Step::new("pods come", [data, settings("settings", "one"), web("web", 1), web("job", 1)])
            .has("team PersistentVolumeClaim app/data 2Gi")
            .has(format!("team PersistentVolume {DISK} csi.test Delete"))
            .has(runs("web", 1))
            .has(runs("job", 1)),
        Step::new("they change", [settings("settings", "two"), web("web", 2)])
            .has("super ConfigMap team-app/settings two")
            .has(runs("web", 2)),
        Step::new("that tenant is deleted", [Act::delete(SUPER, kinds::VIRTUAL_CLUSTER, HOSTED)])
            .lacks("hosted"),
        Step::new("a pod goes", [delete(kinds::POD, "web")])
            .lacks("Pod app/web")
            .lacks("tokens-of-web"),
        Step::new("comes anew", [web("web", 3)]).successor().has(runs("web", 3)),
        Step::new("a ConfigMap goes", [delete(kinds::CONFIG_MAP, "settings")])
            .lacks("app/settings"),
        Step::new("comes anew", [settings("settings", "three")])
            .successor()
            .has("super ConfigMap team-app/settings three"),
        Step::new(
            "the super cluster evicts a pod",
            [Act::delete(SUPER, kinds::POD, "team-app/job")],
        )
        .lacks("app/job")
        .lacks("tokens-of-job"),
        Step::new("the claim goes, and its volume is retained", [retain, delete(CLAIM, "data")])
            .after_restore(Act::delete(SUPER, CLAIM, "team-app/data"))
            .has(format!("super PersistentVolume {DISK} csi.test Retain"))
            .lacks("Claim app/data")
            .lacks("Claim team-app/data"),
        Step::new("the volume goes", [Act::delete(SUPER, VOLUME, DISK)]).lacks("csi.test"),
        Step::new("the namespace is emptied", rest.map(|(kind, name)| delete(kind, name)))
            .lacks("app/web")
            .lacks("tokens-of-web"),
        Step::new("it goes", last).lacks("team-app").lacks("StorageClass"),
    ]
}

/// Plays scheduler, kubelet and binder, the protection of claims and volumes, and the tenant's
/// namespace controller.
fn react(cluster: usize, object: &Value) -> Option<Act> {
    let (key, is_ending) = (key_of(object), object["metadata"]["deletionTimestamp"].is_string());
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let image = |list: &str| object.pointer(&format!("{list}/0/image"));
    Some(match (cluster, object["kind"].as_str()?) {
        (SUPER, "Pod") if is_ending => {
            let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": object["metadata"]["uid"]}});
            Act::Call(
                SUPER,
                Method::DELETE,
                format!("/api/v1/namespaces/{namespace}/pods/{name}"),
                options,
            )
        }
        (SUPER, "Pod") if object["spec"]["nodeName"].is_null() => {
            let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/binding");
            Act::Call(SUPER, Method::POST, path, binding(name, NODE))
        }
        (SUPER, "Pod") if image("/status/containerStatuses") != image("/spec/containers") => {
            Act::Status(SUPER, kinds::POD, key, running(object, "10.244.0.7"))
        }
        (_, "PersistentVolumeClaim" | "PersistentVolume") if is_ending => {
            unprotect(cluster, object)?
        }
        (SUPER, "PersistentVolumeClaim")
            if name == "data" && object["spec"]["volumeName"].is_null() =>
        {
            let path = format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}");
            Act::Call(SUPER, Method::PATCH, path, json!({"spec": {"volumeName": DISK}}))
        }
        (TENANT, "Namespace") if is_ending => {
            let emptied = kinds::NAMESPACE.object(&key, json!({"spec": {"finalizers": []}}));
            Act::Call(TENANT, Method::PUT, format!("/api/v1/namespaces/{key}/finalize"), emptied)
        }
        _ => return None,
    })
}

/// Gives an unbound claim its volume. One that is there from before a restore keeps its reclaim policy.
fn provision(cluster: usize, claim: &Value) -> Vec<Act> {
    let Value::Object(metadata) = &claim["metadata"] else { return Vec::new() };
    let is_unbound = claim["kind"] == CLAIM.1
        && metadata["name"] == "data"
        && claim["status"]["phase"] != "Bound";
    if cluster != SUPER || !is_unbound || metadata.contains_key("deletionTimestamp") {
        return Vec::new();
    }
    let reference = Value::from_iter(
        ["namespace", "name", "uid"].map(|field| (field, metadata[field].clone())),
    );
    let mut disk = volume(DISK, &reference);
    disk["spec"]["persistentVolumeReclaimPolicy"] = "Delete".into();
    let (volumes, binding) =
        ("/api/v1/persistentvolumes", json!({"spec": {"claimRef": reference}}));
    vec![
        Act::Call(SUPER, Method::POST, volumes.to_owned(), disk),
        Act::Call(SUPER, Method::PATCH, format!("{volumes}/{DISK}"), binding),
        Act::Status(
            SUPER,
            CLAIM,
            key_of(claim),
            json!({"phase": "Bound", "capacity": {"storage": "2Gi"}}),
        ),
    ]
}

/// Removes Kubernetes' own finalizer from a claim or volume, which no pod uses here.
fn unprotect(cluster: usize, object: &Value) -> Option<Act> {
    let metadata = &object["metadata"];
    let finalizers = metadata["finalizers"].as_array()?;
    let is_protection =
        |name: &&Value| name.as_str().is_some_and(|name| name.ends_with("-protection"));
    let (protection, rest): (Vec<_>, Vec<_>) = finalizers.iter().partition(is_protection);
    let path = match metadata["namespace"].as_str() {
        Some(namespace) => format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims"),
        None => "/api/v1/persistentvolumes".to_owned(),
    };
    let path = format!("{path}/{}", metadata["name"].as_str()?);
    let patch =
        json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "finalizers": rest}});
    (!protection.is_empty()).then_some(Act::Call(cluster, Method::PATCH, path, patch))
}

/// Removes what differs between runs. A token Secret is renamed after its pod, and its tokens are
/// masked. For a Service's IP, it matters only whether it equals the super cluster's.
fn normalize(object: &mut Value) {
    let super_ip = &object["metadata"]["annotations"]["transparency.tenancy.x-k8s.io/clusterIP"];
    if super_ip.is_string()
        && *super_ip == object["spec"]["clusterIP"]
        && object["metadata"]["namespace"] == "app"
    {
        object["mirrored"] = true.into();
    }
    // The tenant's copy of a volume stops being synced when the claim is deleted, so whether it has
    // this annotation depends on timing.
    if let Some(annotations) =
        object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut)
    {
        annotations.remove("tenancy.x-k8s.io/v1.retained-by");
    }
    // Each run gives a control plane new keys, which are hashed too.
    if object["metadata"]["namespace"] == "hosted" {
        for pointer in ["/data", "/metadata/annotations", "/spec/template/metadata/annotations"] {
            let map =
                object.pointer_mut(pointer).and_then(Value::as_object_mut).into_iter().flatten();
            map.filter(|(key, _)| pointer == "/data" || key.ends_with("manifest"))
                .for_each(|(_, value)| *value = "<keys>".into());
        }
    }
    // A retained volume's claim is gone, so nothing repairs or reads these uids after a restore.
    if object["spec"]["persistentVolumeReclaimPolicy"] == "Retain" {
        for pointer in ["/spec/claimRef", "/metadata/annotations"] {
            let map = object.pointer_mut(pointer).and_then(Value::as_object_mut);
            map.into_iter().for_each(|map| map.retain(|key, _| !key.ends_with("uid")));
        }
    }
    if let Some(pod) = object["metadata"]["annotations"]["tenancy.x-k8s.io/v1.pod"].as_str() {
        object["metadata"]["name"] = format!("tokens-of-{pod}").into();
        let tokens = object["data"].as_object_mut().into_iter().flat_map(|data| data.values_mut());
        tokens.for_each(|token| *token = "<token>".into());
    }
}

fn web(name: &str, version: u8) -> Act {
    let containers = json!([{"name": "main", "image": format!("registry.test/web:{version}")}]);
    Act::Apply(TENANT, pod(&format!("app/{name}"), json!({"containers": containers})))
}

fn runs(name: &str, version: u8) -> String {
    format!(r#"team Pod app/{name} Running "image":"registry.test/web:{version}","imageID""#)
}

fn settings(name: &str, value: &str) -> Act {
    let data = json!({"data": {"value": value}});
    Act::Apply(TENANT, kinds::CONFIG_MAP.object(&format!("app/{name}"), data))
}

fn delete(kind: Kind<'static>, name: &str) -> Act {
    Act::delete(TENANT, kind, format!("app/{name}"))
}
