//! A site gets its manifests, goes offline, changes its mirrors and artifacts, and is emptied.

use std::sync::Arc;

use anyhow::Result;

use super::objects::{Generation, artifact_set, chart_manifest, config, mirrors, release_manifest};
use super::{GLOBAL, Kubean, SYSTEM};
use crate::chaos::{Act, DisasterConfig, Network, Role, Scenario, ScenarioFactory, Step};
use crate::{Bed, kinds};

/// The scenario that the fault driver runs.
pub const SCENARIO: ScenarioFactory =
    ScenarioFactory(|bed, network| Box::pin(prepare(bed, network)));

async fn prepare(bed: &Bed, _: &Arc<Network>) -> Result<Scenario> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    kubean.apply_all(&[config(SYSTEM, "mirror.test"), mirrors_at("first")]).await?;
    Ok(Scenario {
        clusters: vec![kubean.cluster],
        cloud_map: None,
        observed: vec![vec![kinds::MANIFEST, kinds::ARTIFACT_SET]],
        roles: vec![Role { launcher: kubean.operator, cluster: 0, args: Vec::new() }],
        steps: steps(),
        churn: |name| {
            let key = format!("manifest-2.27-{name}");
            [
                Step::new("it comes", [Act::Apply(0, release_manifest("2.27", name))])
                    .has(format!("{key} kubesprayImage")),
                Step::new("it goes", [Act::delete(0, kinds::MANIFEST, &key)]).lacks(name),
            ]
        },
        normalize: |_| {},
        react: |_, _| Vec::new(),
        risks: DisasterConfig { peak_step: "a set comes", ..DisasterConfig::default() },
        stand_ins: Vec::new(),
    })
}

fn steps() -> Vec<Step> {
    let (old, new) = ("manifest-v0-34-0", "manifest-v0-35-1");
    let (apply, delete) = (|object| Act::Apply(0, object), |kind, name| Act::delete(0, kind, name));
    let global = |words: &str| format!("{GLOBAL} {words}");
    vec![
        Step::new("the start", []),
        Step::new("a manifest comes", [apply(chart_manifest("v0.34.0"))]).has(global("v0.34.0")),
        Step::new("a newer one comes", [apply(chart_manifest("v0.35.1"))]).has(global("v0.35.1")),
        Step::new("a set comes", [apply(artifact_set("offline", None, "v1.31.9"))])
            .has(global("/first/")),
        Step::new("the mirrors change", [apply(mirrors_at("second"))]).lacks("/first/"),
        Step::new("the set goes", [delete(kinds::ARTIFACT_SET, "offline")]).lacks("ArtifactSet"),
        Step::new("comes anew", [apply(artifact_set("offline", None, "v1.30.4"))])
            .successor()
            .has("ArtifactSet offline v1.30.4 sprayRelease"),
        Step::new("the newer manifest goes", [delete(kinds::MANIFEST, new)]).lacks("v0.35.1"),
        Step::new(
            "all goes",
            [
                delete(kinds::MANIFEST, old),
                delete(kinds::ARTIFACT_SET, "offline"),
                apply(mirrors_at("first")),
            ],
        )
        .lacks("kubean.io"),
    ]
}

fn mirrors_at(folder: &str) -> serde_json::Value {
    mirrors(SYSTEM, &format!("filesRepo: http://mirror.test/{folder}/"))
}
