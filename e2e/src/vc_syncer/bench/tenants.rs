//! New tenants on a real node that has the images: how soon one serves, and what an idle one costs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::bench::{Scorecard, percentile};
use crate::nodes::pod::PORT;
use crate::nodes::{CONTROL_PLANE, NodeEnv, SHELL, Scenario};
use crate::vc_syncer::OPERATOR;
use crate::vc_syncer::hosted::{Hosted, SYSTEM, reserve_volume};
use crate::vc_syncer::scenario::{CRD, RELEASE, claim};
use crate::{eventually, kinds};

/// The first one also makes the syncer allocate what all share, so its memory is not counted.
const TENANTS: u32 = 11;

/// Long enough for a periodic check of every tenant.
const REST: Duration = Duration::from_secs(90);

pub(super) const SCENARIO: Scenario = Scenario {
    name: "the benchmark of new tenants",
    operators: &[OPERATOR, CONTROL_PLANE, SHELL],
    clusters: 1,
    namespaces: &[SYSTEM],
    crds: &[CRD],
    run: |env| Box::pin(run(env)),
};

async fn run(env: &NodeEnv) -> Result<()> {
    let names = Vec::from_iter((0..TENANTS).map(|number| format!("mc-e2e-{number:02}")));
    claim(&env.sites[0], &Vec::from_iter(names.iter().map(String::as_str))).await?;
    env.helm(
        &env.sites[0],
        "install",
        OPERATOR,
        (SYSTEM, RELEASE),
        &[&env.control_planes().await?],
    )
    .await?;
    let mut times = vec![first_answer(env, &names[0]).await?];
    let before = at_rest(env).await?;
    for name in &names[1..] {
        times.push(first_answer(env, name).await?);
    }
    let after = at_rest(env).await?;

    let mut scores = Scorecard::default();
    scores.note(
        &format!("from `tenant create` to a pod's answer, median of {TENANTS}"),
        percentile(&times, 50),
        "s",
    );
    scores.under("the same, slowest", percentile(&times, 100), "s", 30.0);
    let syncer = |pods: &[Value]| total(pods, OPERATOR, "/memory/rssBytes") / MIB;
    scores.note("the syncer's heap with one idle tenant", syncer(&before), "MiB");
    scores.under(
        "the same, for each further one",
        (syncer(&after) - syncer(&before)) / f64::from(TENANTS - 1),
        "MiB",
        1.0,
    );
    let each = |program, figure| total(&after, program, figure) / f64::from(TENANTS);
    let programs = ["etcd", "kube-apiserver", "kube-controller-manager", "coredns"];
    let of_tenant = |figure| programs.map(|program| each(program, figure));
    let memory = of_tenant("/memory/workingSetBytes").map(|bytes| bytes / MIB);
    for (program, memory) in programs.iter().zip(memory) {
        ensure!(
            memory > 0.0 && syncer(&before) > 0.0,
            "the kubelet reports no memory of {program}, or of the syncer"
        );
        scores.note(&format!("an idle tenant's {program}"), memory, "MiB");
    }
    scores.note("a whole idle tenant", memory.iter().sum(), "MiB");
    scores.note(
        "its CPU, in thousandths of a core",
        of_tenant("/cpu/usageNanoCores").iter().sum::<f64>() / 1e6,
        "",
    );
    print!("\n{scores}");
    ensure!(scores.is_clean(), "a target is missed");
    Ok(())
}

const MIB: f64 = 1024.0 * 1024.0;

/// The seconds from `tenant create` until a pod answers. The pod is then deleted.
async fn first_answer(env: &NodeEnv, name: &str) -> Result<f64> {
    reserve_volume(env, name, "etcd").await?;
    let began = Instant::now();
    let tenant = Hosted::create(env, name, "").await?;
    let spec =
        env.deployment("default/web", &["pod", "serve"], None)["spec"]["template"]["spec"].take();
    tenant.apply(&[kinds::POD.object("default/web", json!({"spec": spec}))]).await?;
    let get = format!("get --raw /api/v1/namespaces/default/pods/web:{PORT}/proxy/");
    let answer = eventually("an answer", async || tenant.kubectl(&get).await).await?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(answer == "web", "the answer is {answer}");
    eprintln!("  {name}: {seconds:.1} s");
    tenant.kubectl("delete pod web").await.map(|_| seconds)
}

/// The kubelet's figures of every pod but the super cluster's own.
async fn at_rest(env: &NodeEnv) -> Result<Vec<Value>> {
    sleep(REST).await;
    let node =
        env.sites[0].kubectl("get nodes --output=jsonpath={.items[0].metadata.name}").await?;
    let summary: Value = env.sites[0]
        .kubectl(&format!("get --raw /api/v1/nodes/{node}/proxy/stats/summary"))
        .await?
        .parse()?;
    let pods = summary["pods"].as_array().context("the kubelet reports no pods")?;
    Ok(pods.iter().filter(|pod| pod["podRef"]["namespace"] != "kube-system").cloned().collect())
}

/// The sum of a `figure` over the containers named `program`.
fn total(pods: &[Value], program: &str, figure: &str) -> f64 {
    let containers = pods.iter().flat_map(|pod| pod["containers"].as_array()).flatten();
    containers
        .filter(|it| it["name"] == program)
        .filter_map(|it| it.pointer(figure)?.as_f64())
        .sum()
}
