//! What an administrator does to a tenant's control plane, while a pod of the tenant's keeps data.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::hosted::{Hosted, reserve_volume};
use super::objects::{claim, service};
use crate::nodes::pod::PORT;
use crate::nodes::{NodeCluster, NodeEnv};
use crate::programs::Program;
use crate::{Step, eventually, kinds, until_eq};

/// The tenant must run the previous version of Kubernetes, and have the Deployment `client`.
pub(super) async fn run(env: &NodeEnv, tenant: &Hosted<'_>) -> Result<()> {
    let step = Step::begin("Write to a claim, and look at the control plane from the tenant's pod");
    reserve_volume(env, &format!("{}-default", tenant.name), "data").await?;
    let mut keeper = env.deployment("default/keeper", &[], None);
    let pod = &mut keeper["spec"]["template"]["spec"];
    pod["securityContext"] = json!({"fsGroup": 65532});
    pod["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    pod["containers"][0]["command"] = json!(["sleep", "3600"]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    tenant.apply(&[claim("default/data", json!({})), keeper]).await?;
    tenant.await_pods("default", "keeper", 1).await?;
    tenant.kubectl("exec deployment/keeper -- touch /data/kept").await?;
    check_ports(&env.sites[0], tenant).await?;
    step.end("the API server answers under all four names, and etcd not at all");

    upgrade(tenant).await?;
    pause(&env.sites[0], tenant).await?;
    restore(env, tenant).await?;
    replace_keys(env, tenant).await
}

async fn check_ports(super_cluster: &NodeCluster, tenant: &Hosted<'_>) -> Result<()> {
    for name in [
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "kubernetes.default.svc.cluster.local",
    ] {
        let user = tenant
            .kubectl(&format!(
                "exec deployment/client -- /operator pod whoami --verify https://{name}"
            ))
            .await?;
        ensure!(
            user.contains("system:serviceaccount:default:default"),
            "{name} takes it for {user}"
        );
    }
    let pod = super_cluster.get(&format!("-n {} pod control-plane-0", tenant.name)).await?;
    let ip = pod["status"]["podIP"].as_str().context("the control plane has no IP")?;
    for (port, is_open) in [(6443, true), (2379, false), (2380, false)] {
        let outcome = tenant
            .kubectl(&format!("exec deployment/client -- /operator pod get http://{ip}:{port}"))
            .await;
        let outcome = outcome.unwrap_or_else(|error| format!("{error:#}"));
        ensure!(outcome.contains("Connection refused") != is_open, "port {port} gives {outcome}");
    }
    Ok(())
}

async fn upgrade(tenant: &Hosted<'_>) -> Result<()> {
    let step = Step::begin("`tenant upgrade`");
    let before = tenant.await_pods("default", "keeper", 1).await?;
    let minor = async || {
        anyhow::Ok(
            tenant.kubectl("get --raw /version").await?.parse::<serde_json::Value>()?["minor"]
                .take(),
        )
    };
    let old = minor().await?;
    for (version, why) in [("v1.35.0", "cannot skip"), ("v1.32.0", "cannot go back")] {
        let refused = tenant.attempt("upgrade", version).await?;
        ensure!(
            refused.code == Some(1) && refused.stderr.contains(why),
            "{version} gives {refused:?}"
        );
    }
    tenant.run("upgrade", Program::ApiServer.version()).await?;
    ensure!(minor().await? != old, "it still runs 1.{old}");
    let after = tenant.await_pods("default", "keeper", 1).await?;
    ensure!(after[0]["metadata"]["uid"] == before[0]["metadata"]["uid"], "a pod was replaced");
    step.end("a skip and a downgrade are refused, and the next minor version keeps the pods");
    Ok(())
}

async fn pause(super_cluster: &NodeCluster, tenant: &Hosted<'_>) -> Result<()> {
    let step = Step::begin("`tenant pause` and `resume`");
    tenant.run("pause", "").await?;
    let selector = format!("--selector=tenancy.x-k8s.io/cluster={}", tenant.name);
    let left = super_cluster
        .kubectl(&format!("get pods --all-namespaces {selector} --output=name"))
        .await?;
    ensure!(left.is_empty(), "these are left: {left}");
    let said = format!("{:#}", tenant.kubectl("get namespaces").await.err().context("it answers")?);
    ensure!(said.contains("It is paused"), "kubectl says {said}");
    tenant.run("resume", "").await?;
    await_data(tenant).await?;
    step.end("no pod runs meanwhile, and the data is still there");
    Ok(())
}

async fn restore(env: &NodeEnv, tenant: &Hosted<'_>) -> Result<()> {
    let step = Step::begin("`tenant snapshot`, lose etcd's volume, and `tenant restore`");
    let (super_cluster, name) = (&env.sites[0], &tenant.name);
    // Together they are more than one page, and more than one transaction.
    let large = |number| {
        kinds::CONFIG_MAP
            .object(&format!("default/large-{number}"), json!({"data": {"a": "a".repeat(200_000)}}))
    };
    tenant.apply(&Vec::from_iter((0..8).map(large))).await?;
    tenant.run("snapshot", "good.snapshot").await?;
    tenant.apply(&[claim("default/later", json!({}))]).await?;
    let later = async || super_cluster.get(&format!("-n {name}-default pvc later")).await;
    eventually("the later claim's copy", later).await?;
    let before = tenant.await_pods("default", "keeper", 1).await?;

    reserve_volume(env, name, "etcd").await?;
    super_cluster.kubectl(&format!("-n {name} delete pvc/etcd pod/control-plane-0")).await?;
    crate::after_heavy_work("a snapshot of the empty etcd to be refused", async || {
        let refused = tenant.attempt("snapshot", "empty.snapshot").await?;
        ensure!(
            refused.stderr.contains("is not the one that has been synced"),
            "it gives {refused:?}"
        );
        Ok(())
    })
    .await?;
    tenant.run("restore", "good.snapshot --yes").await?;
    await_data(tenant).await?;
    let after = tenant.await_pods("default", "keeper", 1).await?;
    ensure!(after[0]["metadata"]["uid"] == before[0]["metadata"]["uid"], "a pod was replaced");
    let names = tenant.kubectl("get configmaps --output=name").await?;
    ensure!(names.matches("large-").count() == 8, "it has {names}");
    let holds = format!(
        "-n {name}-default get events --field-selector=reason=DeletionHeld --output=jsonpath={{..involvedObject.name}}"
    );
    until_eq("the later claim to be held", "later", async || super_cluster.kubectl(&holds).await)
        .await?;
    ensure!(
        later().await?["metadata"]["deletionTimestamp"].is_null(),
        "the later claim is deleted"
    );
    step.end("its pods have run on, its data is there, and a later claim is held");
    Ok(())
}

async fn replace_keys(env: &NodeEnv, tenant: &Hosted<'_>) -> Result<()> {
    let step = Step::begin("Delete the Secret with the tenant's keys");
    let revoked =
        env.sites[0].bed().write("revoked.kubeconfig", std::fs::read(tenant.kubeconfig())?)?;
    let (super_cluster, name) = (&env.sites[0], &tenant.name);
    super_cluster.kubectl(&format!("-n {name} delete secret control-plane-pki")).await?;
    crate::after_heavy_work("the old kubeconfig to fail, and a new one to work", async || {
        tenant.renew_kubeconfig().await?;
        tenant.kubectl("get namespaces").await?;
        let old = super_cluster.beside(name, &revoked).kubectl("get namespaces").await;
        ensure!(old.is_err(), "the old one works");
        Ok(())
    })
    .await?;
    let spec = json!({"selector": {"app": "own"}, "ports": [{"port": 80, "targetPort": PORT}]});
    tenant.apply(&[service("default/newer", spec)]).await?;
    crate::after_heavy_work("a new Service's name to resolve", async || {
        tenant.kubectl("exec deployment/client -- /operator pod get http://newer").await
    })
    .await?;
    step.end("only a new kubeconfig works, and CoreDNS follows");
    Ok(())
}

async fn await_data(tenant: &Hosted<'_>) -> Result<()> {
    until_eq("the data", "kept\n", async || {
        tenant.kubectl("exec deployment/keeper -- ls /data").await
    })
    .await
}
