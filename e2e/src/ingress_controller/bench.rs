//! A cold start on waiting mesh-only Ingresses, beside the API server's own time for the writes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::objects::{ingress, route};
use super::{APP, Knative, readiness};
use crate::process::cpu_seconds_of;
use crate::wait::retry;
use crate::{Bed, Operator, Part, Scorecard, kinds};

const INGRESSES: u32 = 1000;
const ROUNDS: usize = 3;

/// As many requests as the operator has under way.
const AT_ONCE: usize = 16;

/// Of about a megabyte each.
const SECRETS: u32 = 500;

/// A sixth of net-istio's CPU and a quarter of its memory, with its rate limits lifted.
const CPU_TARGET: f64 = 9.8 / 6.0;
const MEMORY_TARGET: f64 = 104.0 / 4.0;

type Request = axum::http::Request<Vec<u8>>;

/// Runs all parts, or `only` one. Returns whether every target was met.
pub async fn run(_: &Bed, only: Option<Part>) -> Result<bool> {
    let mut scores = Scorecard::default();
    if only != Some(Part::Memory) {
        eprintln!("Measuring speed and cost; this takes about two minutes.");
        speed(&mut scores).await?;
    }
    if only != Some(Part::Speed) {
        eprintln!("Measuring memory; this takes about a minute.");
        memory(&mut scores).await?;
    }
    Ok(scores.is_clean())
}

/// Every measurement has a new etcd and API server.
async fn speed(scores: &mut Scorecard) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let bed = Bed::new()?;
        let knative = waiting(&bed).await?;
        let began = Instant::now();
        let operator = converge(&knative).await?;
        let (time, cpu) = (began.elapsed().as_secs_f64(), operator.cpu_seconds()?);
        let done = knative.list(kinds::INGRESS, APP, "").await?;
        ensure!(
            done.iter().all(|it| readiness(it).is_some_and(|ready| ready["status"] == "True")),
            "some are not Ready"
        );
        let writes = operator.metric("mc_writes_total").await?;
        let routes = knative.list(kinds::VIRTUAL_SERVICE, APP, "").await?;
        drop((operator, knative, bed));

        let [floor, floor_cpu] = floor(&done, routes).await?;
        eprintln!("   one round: {time:.2} s, the floor {floor:.2} s");
        rounds.push([time, floor, floor_cpu, writes, cpu]);
    }
    let [time, floor, floor_cpu, writes, cpu] = std::array::from_fn(|figure| {
        let mut all = Vec::from_iter(rounds.iter().map(|round| round[figure]));
        all.sort_by(f64::total_cmp);
        all[ROUNDS / 2]
    });
    scores.note("from start until 1,000 Ingresses are Ready", time, "s");
    scores.note("the floor: the same 3,000 writes, sent ready-made", floor, "s");
    scores.note("CPU that sending them took", floor_cpu, "s");
    scores.judge("time over the floor", time / floor, "x", 1.3);
    scores.judge("writes in all", writes, "", f64::from(3 * INGRESSES + 1));
    scores.judge("CPU", cpu, "s", (CPU_TARGET * 100.0).floor() / 100.0);
    Ok(())
}

/// The seconds that a cluster takes for the writes which gave `done` and `routes`, with nobody
/// watching, and the CPU seconds that this process spends on them.
async fn floor(done: &[Value], routes: Vec<Value>) -> Result<[f64; 2]> {
    let bed = Bed::new()?;
    let knative = waiting(&bed).await?;
    let (of_ingresses, of_routes) =
        (kinds::INGRESS.requests(Some(APP)), kinds::VIRTUAL_SERVICE.requests(Some(APP)));
    let mut work = Vec::new();
    for (done, mut routes) in done.iter().zip(routes) {
        let (name, params) =
            (done["metadata"]["name"].as_str().context("it has no name")?, PatchParams::default());
        let metadata = routes["metadata"].as_object_mut().context("it has no metadata")?;
        metadata.retain(|field, _| {
            !["resourceVersion", "uid", "managedFields"].contains(&field.as_str())
        });
        let finalizers = json!({"metadata": {"finalizers": done["metadata"]["finalizers"]}});
        work.push(vec![
            of_ingresses.patch(name, &params, &Patch::Merge(finalizers))?,
            of_routes.create(&PostParams::default(), routes.to_string().into_bytes())?,
            of_ingresses.patch_subresource(
                "status",
                name,
                &params,
                &Patch::Merge(json!({"status": done["status"]})),
            )?,
        ]);
    }
    let (began, cpu) = (Instant::now(), cpu_seconds_of(std::process::id())?);
    send(&knative, work).await?;
    Ok([began.elapsed().as_secs_f64(), cpu_seconds_of(std::process::id())? - cpu])
}

async fn memory(scores: &mut Scorecard) -> Result<()> {
    let bed = Bed::new()?;
    let knative = waiting(&bed).await?;
    let operator = converge(&knative).await?;
    scores.judge("peak memory", operator.peak_memory()?, "MiB", MEMORY_TARGET);
    let operator = restart(&knative, &operator).await?;
    scores.judge("the same after a restart", operator.peak_memory()?, "MiB", MEMORY_TARGET);

    let secret = kinds::SECRET
        .object("app/NAME", json!({"stringData": {"filler": "x".repeat(1_000_000)}}))
        .to_string();
    for number in 0..SECRETS {
        let secret = secret.replacen("NAME", &format!("unrelated-{number}"), 1).into_bytes();
        send(
            &knative,
            [vec![kinds::SECRET.requests(Some(APP)).create(&PostParams::default(), secret)?]],
        )
        .await?;
    }
    scores.judge(
        "after 500 MB of unrelated Secrets have come",
        operator.peak_memory()?,
        "MiB",
        MEMORY_TARGET,
    );
    let operator = restart(&knative, &operator).await?;
    scores.judge("after a restart beside them", operator.peak_memory()?, "MiB", MEMORY_TARGET);
    Ok(())
}

/// A cluster with the Ingresses, and no controller yet.
async fn waiting(bed: &Bed) -> Result<Knative> {
    let knative = Knative::start(bed, &[]).await?;
    knative
        .configure("config-istio", json!({"external-gateways": "[]", "local-gateways": "[]"}))
        .await?;
    let create = |number| {
        let name = format!("route-{number:04}");
        let (blue, green) = (format!("{name}-00001"), format!("{name}-00002"));
        let mut spec = route(&name, &[(&blue, 90), (&green, 10)]);
        for (rule, split, revision) in
            [(0, 0, &blue), (0, 1, &green), (1, 0, &blue), (1, 1, &green)]
        {
            let headers =
                json!({"Knative-Serving-Namespace": APP, "Knative-Serving-Revision": revision});
            spec["rules"][rule]["http"]["paths"][0]["splits"][split]["appendHeaders"] = headers;
        }
        let mut ingress = ingress(&name, &spec);
        ingress["metadata"]["labels"] =
            json!({"serving.knative.dev/route": name, "serving.knative.dev/routeNamespace": APP});
        Ok(vec![
            kinds::INGRESS
                .requests(Some(APP))
                .create(&PostParams::default(), ingress.to_string().into_bytes())?,
        ])
    };
    send(&knative, (0..INGRESSES).map(create).collect::<Result<Vec<_>>>()?).await?;
    Ok(knative)
}

/// Sends each list of requests in its order, and several lists at once.
async fn send(knative: &Knative, work: impl IntoIterator<Item = Vec<Request>>) -> Result<()> {
    let in_turn = async |requests: Vec<Request>| {
        for request in requests {
            knative.client.request_text(request).await?;
        }
        Ok(())
    };
    stream::iter(work).map(Ok).try_for_each_concurrent(AT_ONCE, in_turn).await
}

async fn converge(knative: &Knative) -> Result<Operator> {
    let operator = knative.operator.spawn(&[])?;
    await_count(&operator, r#"mc_writes_total{kind="Ingress",result="ok",verb="patch-status"}"#)
        .await?;
    Ok(operator)
}

async fn restart(knative: &Knative, old: &Operator) -> Result<Operator> {
    old.stop().await?;
    let operator = knative.operator.spawn(&[])?;
    await_count(&operator, r#"mc_reconciles_total{queue="ingress"}"#).await?;
    ensure!(operator.metric("mc_writes_total").await? == 0.0, "a restart has written");
    Ok(operator)
}

async fn await_count(operator: &Operator, series: &str) -> Result<()> {
    let is_done = async || {
        let count = operator.metric(series).await?;
        ensure!(count >= INGRESSES.into(), "it is {count}: {}", operator.log());
        Ok(())
    };
    retry(series, Duration::from_secs(300), Duration::from_millis(100), is_done).await
}
