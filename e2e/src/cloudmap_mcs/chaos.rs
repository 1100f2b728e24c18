//! Two clusters export one service, change it and withdraw it, beside one that stays as it is.

use std::sync::Arc;

use anyhow::Result;
use serde_json::json;

use super::{ClusterSet, http_service, slice};
use crate::chaos::{
    Act, Counterpart, DisasterConfig, Network, Role, Scenario, ScenarioFactory, Step,
};
use crate::emulator::Settings;
use crate::{Bed, ClusterOptions, kinds};

const EAST: usize = 0;
const WEST: usize = 1;

/// The scenario that the fault driver runs.
pub const SCENARIO: ScenarioFactory =
    ScenarioFactory(|bed, network| Box::pin(prepare(bed, network)));

async fn prepare(bed: &Bed, _: &Arc<Network>) -> Result<Scenario> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let options = ClusterOptions::default();
    let (east, west) = tokio::try_join!(set.add("east", options), set.add("west", options))?;
    west.apply(&http_service("demo/theirs")).await?;
    west.apply(&slice("demo/theirs", "a", &["10.2.9.9"])).await?;

    // A write that lands after its sender's death may be found only by a resync.
    let args = vec!["--poll-interval=200ms", "--resync-interval=30s", "--remove-empty-after=1m"];
    let role = |cluster, launcher| Role { launcher, cluster, args: args.clone() };
    Ok(Scenario {
        roles: vec![role(EAST, east.operator), role(WEST, west.operator)],
        clusters: vec![east.cluster, west.cluster],
        cloud_map: Some(set.cloud_map),
        observed: vec![vec![kinds::SERVICE, kinds::SLICE, kinds::EXPORT, kinds::IMPORT]; 2],
        steps: steps(),
        churn: |name| {
            let import = format!("west ServiceImport demo/{name}");
            [
                Step::new("it comes", export(EAST, name, &["10.1.2.1"])).has(&import),
                Step::new("it goes", withdraw(EAST, name)).lacks(name),
            ]
        },
        // A restored slice keeps its name, but loses `generateName`.
        normalize: |object| {
            _ = object["metadata"].as_object_mut().map(|it| it.remove("generateName"))
        },
        react: |_, _| Vec::new(),
        risks: DisasterConfig {
            peak_step: "its pods change",
            counterpart: Some(Counterpart::CloudMap),
            outlives: &[],
            twin: Some(EAST),
            after_restore: None,
        },
        stand_ins: Vec::new(),
    })
}

fn steps() -> Vec<Step> {
    let imported = |address: &str| format!("west endpoint demo/imported- {address}");
    let pods = |name, addresses: &[&str]| Act::Apply(EAST, slice(name, "a", addresses));
    let labelled = json!({"spec": {"exportedLabels": {"tier": "gold"}}});
    let stranger = Act::CloudMap(|cloud_map| {
        cloud_map.register("demo/web", "theirs", &[("OWNER".into(), "them".into())].into())
    });
    vec![
        Step::new("the start", []).has("west Service demo/theirs"),
        Step::new("east exports db", export(EAST, "db", &["10.1.1.1"])).has(imported("10.1.1.1")),
        Step::new("east exports web", export(EAST, "web", &["10.1.0.1", "10.1.0.2"]))
            .has(imported("10.1.0.2")),
        Step::new("west exports it too", export(WEST, "web", &["10.2.0.1"]).chain([stranger]))
            .has("east endpoint demo/imported- 10.2.0.1"),
        Step::new("its pods change", [pods("demo/web", &["!10.1.0.2", "10.1.0.3"])])
            .has(imported("10.1.0.3"))
            .lacks("10.1.0.1"),
        // An unready endpoint's attributes tell whether it was ever ready. An unexport forgets
        // that, so remove the endpoint first.
        Step::new("the unready one goes", [pods("demo/web", &["10.1.0.3"])]).lacks("10.1.0.2"),
        Step::new("east unexports it", [Act::delete(EAST, kinds::EXPORT, "demo/web")])
            .lacks(imported("10.1.0.3")),
        Step::new(
            "exports it anew",
            [Act::Apply(EAST, kinds::EXPORT.object("demo/web", labelled))],
        )
        .successor()
        .has(imported("10.1.0.3")),
        Step::new("west withdraws it", withdraw(WEST, "web")).lacks("10.2.0.1"),
        Step::new("east withdraws it", withdraw(EAST, "web"))
            .lacks("ServiceImport demo/web")
            .has("cloud-map instance theirs"),
        Step::new(
            "east withdraws db",
            withdraw(EAST, "db").chain([Act::CloudMap(|it| it.deregister("demo/web", "theirs"))]),
        )
        .lacks("cloud-map")
        .lacks("ServiceImport"),
    ]
}

fn export(cluster: usize, name: &str, pods: &[&str]) -> impl Iterator<Item = Act> {
    let key = format!("demo/{name}");
    let objects =
        [http_service(&key), slice(&key, "a", pods), kinds::EXPORT.object(&key, json!({}))];
    objects.into_iter().map(move |object| Act::Apply(cluster, object))
}

fn withdraw(cluster: usize, name: &str) -> impl Iterator<Item = Act> {
    [(kinds::EXPORT, ""), (kinds::SERVICE, ""), (kinds::SLICE, "-a")]
        .map(|(kind, suffix)| Act::delete(cluster, kind, format!("demo/{name}{suffix}")))
        .into_iter()
}
