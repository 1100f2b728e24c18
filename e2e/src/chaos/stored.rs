//! Upgrade tests: records what one release has stored at a scenario's fullest step, and starts a
//! later release on that recording.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use super::harness::Harness;
use super::script::{Act, Scenario, Step, is_installed, key_of};
use super::{ScenarioFactory, harness};
use crate::emulator::Attributes;
use crate::{Bed, Cluster, Kind, kinds};

const QUIET: Duration = Duration::from_secs(1);

/// One line of a recording.
#[derive(Deserialize, Serialize)]
#[serde(tag = "v1", rename_all = "kebab-case")]
enum Record {
    Object { cluster: String, object: Value },
    Instance { service: String, id: String, attributes: Attributes },
}

/// Runs the operators up to the fullest step, and writes what is stored then to `file`.
pub(super) async fn record(bed: &Bed, prepare: ScenarioFactory, file: &Path) -> Result<()> {
    let harness = harness(bed, prepare).await?;
    let scenario = &harness.scenario;
    harness.network.replicas.start(None);
    for step in &scenario.steps[..=scenario.peak_step()?] {
        harness.perform(step).await?;
        settle(&harness, step).await?;
    }
    harness.network.replicas.stop().await?;

    let mut records = Vec::new();
    for (number, cluster) in scenario.clusters.iter().enumerate() {
        for kind in kinds_in(scenario, number) {
            for object in cluster.list(kind, "", "").await? {
                let mut object = kind.object(&key_of(&object), object);
                object["metadata"]
                    .as_object_mut()
                    .map(|metadata| metadata.remove("resourceVersion"));
                // Keys and tokens are new in each run, and do not belong in a repository.
                let data = object.get_mut("data").and_then(Value::as_object_mut);
                for value in data
                    .filter(|_| kind.1 == kinds::SECRET.1)
                    .into_iter()
                    .flat_map(|data| data.values_mut())
                {
                    *value = "".into();
                }
                if !is_installed(&object, &scenario.operator_namespaces()) {
                    records.push(Record::Object { cluster: cluster.name.clone(), object });
                }
            }
        }
    }
    if let Some(cloud_map) = &scenario.cloud_map {
        for (name, id, attributes) in cloud_map.all_instances() {
            let mut services =
                cloud_map.namespaces().into_iter().map(|namespace| format!("{namespace}/{name}"));
            let service = services.find(|service| cloud_map.instances(service).contains_key(&id));
            records.push(Record::Instance {
                service: service.context("an instance has gone")?,
                id,
                attributes,
            });
        }
    }
    let lines = records.iter().map(|record| Ok(serde_json::to_string(record)? + "\n"));
    Ok(std::fs::write(file, lines.collect::<Result<String>>()?)?)
}

/// Puts a recording into etcd and Cloud Map, uids and all, and starts the operators on it. They
/// must keep every object, and then take the scenario to its end.
pub async fn upgrade(bed: &Bed, prepare: ScenarioFactory, recording: &Path) -> Result<()> {
    let mut harness = harness(bed, prepare).await?;
    let mut records = Vec::new();
    for line in std::fs::read_to_string(recording)?.lines() {
        records.push(serde_json::from_str(line)?);
    }
    for number in 0..harness.scenario.clusters.len() {
        harness.scenario.clusters[number]
            .without_controllers(async |cluster| load(cluster, &records).await)
            .await?;
    }
    for record in &records {
        if let Some((cloud_map, Record::Instance { service, id, attributes })) =
            harness.scenario.cloud_map.as_ref().map(|it| (it, record))
        {
            cloud_map.register(service, id, attributes)?;
        }
    }
    // Repeat the first step, since its objects may contain addresses that change in each run.
    harness.perform(&harness.scenario.steps[1]).await?;
    harness.observer.list_again(&harness.scenario).await?;
    harness.tick().await?;
    harness.observer.take_losses();

    let uids = || {
        harness.observer.each(|_, object| Some((object["metadata"]["uid"].clone(), key_of(object))))
    };
    let (stored, stored_state, peak_step) =
        (uids(), harness.observer.state(), harness.scenario.peak_step()?);
    harness.network.replicas.start(None);
    settle(&harness, &harness.scenario.steps[peak_step]).await?;
    let (kept, mut losses) = (uids(), harness.observer.take_losses());
    // An operator may make and delete temporary objects of its own.
    losses.retain(|subject, _| stored_state.contains_key(subject));
    let gone = Vec::from_iter(stored.iter().filter(|object| !kept.contains(object)));
    ensure!(gone.is_empty() && losses.is_empty(), "these were deleted: {gone:?} {losses:?}");
    for (subject, now) in harness.observer.state().iter() {
        let before = stored_state.get(subject).map_or(now.len(), Vec::len);
        ensure!(now.len() == before, "{subject} is there {} times, not {before}", now.len());
    }
    for step in &harness.scenario.steps[peak_step + 1..] {
        harness.perform(step).await?;
        harness.run_until(async || harness.check_effect(step)).await.context(step.name.clone())?;
    }
    harness.network.replicas.stop().await
}

async fn load(cluster: &Cluster, records: &[Record]) -> Result<()> {
    for record in records {
        let Record::Object { cluster: name, object } = record else { continue };
        if *name != cluster.name {
            continue;
        }
        let mut object = object.clone();
        if object["kind"] == kinds::SECRET.1
            && let Some(live) = cluster.find(kinds::SECRET, &key_of(&object)).await?
        {
            object["data"] = live["data"].clone();
        }
        cluster.store(&object).await?;
    }
    Ok(())
}

/// Waits until `step` has had its effect, and nothing is left to do.
async fn settle(harness: &Harness, step: &Step) -> Result<()> {
    let mut since = Instant::now();
    let is_settled = async || {
        harness.check_effect(step)?;
        harness.check_rest(&mut since, QUIET).await?;
        harness.network.replicas.confirm_done().await
    };
    harness.run_until(is_settled).await.context(step.name.clone())
}

/// The kinds that are observed in a cluster, and those that its users make.
fn kinds_in(scenario: &Scenario, cluster: usize) -> Vec<Kind<'_>> {
    let applied = scenario.steps.iter().flat_map(|step| &step.acts).filter_map(|act| match act {
        Act::Apply(at, object) if *at == cluster => {
            Some(Kind(object["apiVersion"].as_str()?, object["kind"].as_str()?))
        }
        _ => None,
    });
    let all = scenario.observed[cluster].iter().copied().chain(applied);
    BTreeMap::from_iter(all.map(|kind| (kind.1, kind))).into_values().collect()
}
