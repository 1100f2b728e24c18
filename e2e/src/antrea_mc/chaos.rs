//! Two members join, exchange Services, a gateway, a policy and label identities, and leave.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::objects::*;
use super::{AntreaCluster, COMMON, SET, SYSTEM, cluster_set};
use crate::chaos::{
    Act, Counterpart, DisasterConfig, Network, Role, Scenario, ScenarioFactory, Step,
};
use crate::kubean_infomanifest::objects::crd;
use crate::{Bed, kinds};

const LEADER: usize = 0;
const EAST: usize = 1;
const WEST: usize = 2;

/// The scenario that the fault driver runs.
pub const SCENARIO: ScenarioFactory =
    ScenarioFactory(|bed, network| Box::pin(prepare(bed, network)));

async fn prepare(bed: &Bed, network: &Arc<Network>) -> Result<Scenario> {
    let (leader, east, west) = cluster_set(bed).await?;
    let set = format!("{SYSTEM}/{SET}");
    let joining = async |role, member: &AntreaCluster| {
        let mut spec = member.get(CLUSTER_SET, &set).await?["spec"].take();
        spec["leaders"][0]["server"] =
            format!("https://{}", network.proxy_to(role, &leader).await?).into();
        member.delete(CLUSTER_SET, &set).await?;
        anyhow::Ok(Act::Apply(role, CLUSTER_SET.object(&set, json!({"spec": spec}))))
    };
    let joins = [joining(EAST, &east).await?, joining(WEST, &west).await?];
    east.add_gateway_node("edge", "172.18.0.2").await?;
    east.apply(&kinds::SERVICE_ACCOUNT.object("app/default", json!({}))).await?;
    west.apply(&service("antrea-mc-theirs", 80)).await?;
    for member in [&east, &west] {
        for kind in [POLICY, TIER] {
            member.add_crd(&crd(kind, &json!({}))).await?;
        }
        member.apply(&TIER.object("application", json!({"spec": {"priority": 250}}))).await?;
    }
    west.apply(&POLICY.object("antrea-mc-theirs", json!({"spec": policy(9)}))).await?;

    let of_member = vec![
        CLUSTER_SET,
        GATEWAY,
        CLUSTER_INFO_IMPORT,
        LABEL_IDENTITY,
        POLICY,
        kinds::SERVICE,
        kinds::SLICE,
        kinds::EXPORT,
        kinds::IMPORT,
    ];
    let args = vec!["--webhook-bind-address=0"];
    let role = |cluster, half: &AntreaCluster| Role {
        launcher: half.operator.clone(),
        cluster,
        args: args.clone(),
    };
    Ok(Scenario {
        roles: vec![role(LEADER, &leader), role(EAST, &east), role(WEST, &west)],
        clusters: vec![leader.cluster, east.cluster, west.cluster],
        cloud_map: None,
        observed: vec![
            vec![CLUSTER_SET, ANNOUNCE, RESOURCE_EXPORT, RESOURCE_IMPORT],
            of_member.clone(),
            of_member,
        ],
        steps: steps(joins),
        churn: |name| {
            let (comes, goes) = (export(EAST, name, &["10.1.2.1"]), withdraw(EAST, name));
            [
                Step::new("it comes", comes.chain([run(name)]))
                    .has(format!("west ServiceImport app/{name}"))
                    .has(format!("west LabelIdentity {name}")),
                Step::new("it goes", goes.chain([end(name)])).lacks(name),
            ]
        },
        normalize,
        react: |_, _| Vec::new(),
        risks: DisasterConfig {
            peak_step: "west exports it too",
            counterpart: Some(Counterpart::Registry(LEADER)),
            outlives: &["east Service", "west Service"],
            twin: Some(EAST),
            after_restore: None,
        },
        stand_ins: Vec::new(),
    })
}

fn steps(joins: [Act; 2]) -> Vec<Step> {
    let imported = |address: &str| format!("west endpoint app/antrea-mc- {address}");
    let pods = |name, addresses: &[&str]| Act::Apply(EAST, slice(name, 0, addresses));
    let leave = |member| Act::delete(member, CLUSTER_SET, format!("{SYSTEM}/{SET}"));
    let isolation = format!("{COMMON}/isolation");
    let isolate = |priority| {
        let spec = json!({"kind": "AntreaClusterNetworkPolicy", "name": "isolation", "clusterNetworkPolicy": policy(priority)});
        Act::Apply(LEADER, RESOURCE_EXPORT.object(&isolation, json!({"spec": spec})))
    };
    let has_policy =
        |priority| format!(r#"west ClusterNetworkPolicy isolation "priority":{priority}"#);
    let anew = [
        pods("app/db", &["10.1.1.2"]),
        Act::Apply(EAST, kinds::EXPORT.object("app/db", json!({}))),
    ];
    vec![
        Step::new("the start", []).has("west Service app/antrea-mc-theirs"),
        Step::new("both join", joins).has("west ClusterInfoImport"),
        Step::new("east exports db", export(EAST, "db", &["10.1.1.1"]).chain([run("db")]))
            .has(imported("10.1.1.1"))
            .has("west LabelIdentity"),
        Step::new("east exports web", export(EAST, "web", &["10.1.0.1", "10.1.0.2"]))
            .has(imported("10.1.0.2")),
        Step::new("west exports it too", export(WEST, "web", &["10.2.0.1"]).chain([isolate(1)]))
            .has(has_policy(1))
            .has(imported("10.2.0.1")),
        Step::new("its pods change", [pods("app/web", &["10.1.0.2", "10.1.0.3"]), isolate(2)])
            .has(has_policy(2))
            .has(imported("10.1.0.3"))
            .lacks("10.1.0.1"),
        Step::new("east unexports db", [Act::delete(EAST, kinds::EXPORT, "app/db")])
            .lacks("antrea-mc-db"),
        Step::new("exports it anew", anew).successor().has(imported("10.1.1.2")),
        Step::new("west leaves", [leave(WEST)])
            .after_restore(Act::delete(
                LEADER,
                ANNOUNCE,
                format!("{COMMON}/member-announce-from-west"),
            ))
            .lacks("west ClusterSet")
            .lacks("east endpoint 10.2.0.1"),
        Step::new(
            "all goes",
            [(EAST, "db"), (EAST, "web"), (WEST, "web")]
                .into_iter()
                .flat_map(|(member, name)| withdraw(member, name))
                .chain([end("db"), Act::delete(LEADER, RESOURCE_EXPORT, &isolation), leave(EAST)]),
        )
        .lacks("east ClusterSet")
        .lacks("leader Resource"),
    ]
}

/// Removes what differs between runs: label identity IDs, and bookkeeping annotations.
fn normalize(object: &mut Value) {
    for pointer in ["/spec/id", "/spec/labelIdentity/id"] {
        object.pointer_mut(pointer).map(Value::take);
    }
    // A member that has left empties an export's status, and a restore drops that.
    if object["status"] == json!({"conditions": []}) {
        object.as_object_mut().map(|fields| fields.remove("status"));
    }
    let Some(metadata) = object["metadata"].as_object_mut() else { return };
    // A restore drops `generateName`, and an adopted slice does not need it.
    metadata.remove("generateName");
    let Some(Value::Object(mut annotations)) = metadata.remove("annotations") else { return };
    for name in [
        "v1.antrea-mc-leader/next-label-id",
        "v1.antrea-mc-member/highest-label-id",
        "v1.antrea-mc-member/last-label-id",
        "v1.antrea-mc-member/claim",
    ] {
        annotations.remove(name);
    }
    if !annotations.is_empty() {
        metadata.insert("annotations".to_owned(), annotations.into());
    }
}

fn policy(priority: u8) -> Value {
    json!({"priority": priority, "appliedTo": [{"namespaceSelector": {}}], "ingress": [{"action": "Drop"}]})
}

fn service(name: &str, port: u16) -> Value {
    let ports = json!([{"name": "http", "port": port, "targetPort": 8080}]);
    kinds::SERVICE.object(&format!("app/{name}"), json!({"spec": {"ports": ports}}))
}

fn export(member: usize, name: &str, pods: &[&str]) -> impl Iterator<Item = Act> + use<> {
    let key = format!("app/{name}");
    let objects = [service(name, 80), slice(&key, 0, pods), kinds::EXPORT.object(&key, json!({}))];
    objects.into_iter().map(move |object| Act::Apply(member, object))
}

fn withdraw(member: usize, name: &str) -> impl Iterator<Item = Act> + use<> {
    [(kinds::EXPORT, ""), (kinds::SERVICE, ""), (kinds::SLICE, "-0")]
        .map(|(kind, suffix)| Act::delete(member, kind, format!("app/{name}{suffix}")))
        .into_iter()
}

fn run(name: &str) -> Act {
    Act::Apply(EAST, pod(&format!("app/{name}"), &json!({"app": name})))
}

fn end(name: &str) -> Act {
    Act::delete(EAST, kinds::POD, format!("app/{name}"))
}
