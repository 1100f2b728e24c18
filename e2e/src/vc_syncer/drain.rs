//! A tenant that tries to hold a node, with a budget and with a long grace period.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::nodes::{NodeCluster, NodeEnv};
use crate::{Kind, Step, eventually};

/// The chart's value for [`run`]. Grace periods are then cut to 30 s.
pub(super) const TIMEOUT: &str = "--set=isolation.drainTimeout=5s";

pub(super) async fn run(env: &NodeEnv, tenant: &NodeCluster) -> Result<()> {
    let step = Step::begin("Drain a pod whose budget allows no eviction, and that ignores SIGTERM");
    let super_cluster = &env.sites[0];
    let mut deployment = env.deployment("default/stubborn", &[], None);
    let pod = &mut deployment["spec"]["template"]["spec"];
    pod["terminationGracePeriodSeconds"] = 3600.into();
    // The kernel gives a container's first process no signal that it does not handle.
    pod["containers"] =
        json!([{"name": "main", "image": env.tools_image(), "command": ["sleep", "3600"]}]);
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "stubborn"}}});
    let budget = Kind("policy/v1", "PodDisruptionBudget");
    tenant.apply(&[budget.object("default/stubborn", json!({"spec": spec})), deployment]).await?;
    let pod = tenant.await_pods("default", "stubborn", 1).await?.remove(0);
    let node = pod["spec"]["nodeName"].as_str().unwrap_or_default();
    let copy = format!("-n {}-default poddisruptionbudget stubborn", tenant.name);
    eventually("the budget's copy", async || super_cluster.get(&copy).await).await?;

    let uncordon = format!("uncordon {node}");
    super_cluster.clean_up_with(&uncordon)?;
    let drain = format!("drain {node} --pod-selector=app=stubborn --timeout=2m");
    let drain = super_cluster.spawn_kubectl(&drain)?;
    eventually("the drain to end", async || {
        ensure!(drain.stdout().contains(" drained"), "it says {}", drain.log());
        Ok(())
    })
    .await?;
    ensure!(drain.log().contains("disruption budget"), "the budget has held nothing back");
    tenant.kubectl("delete deployment stubborn --wait=false").await?;
    super_cluster.kubectl(&uncordon).await?;
    step.end("the budget holds until the drain timeout, and the grace period is cut");
    Ok(())
}
