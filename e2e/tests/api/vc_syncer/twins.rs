//! A clone of either cluster, or a second super cluster, takes nothing from the first.

use anyhow::Result;
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::{attachment, pod};
use mc_e2e::{Bed, run};
use rustix::process::Signal;

use super::*;

const HOLDER: &str = "/spec/holderIdentity";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        clones_of_either_cluster_wait_and_both_sides_say_so,
        another_super_cluster_gets_a_tenant_only_when_told,
        a_slow_holder_keeps_its_tenant_and_its_successor_need_not_ask,
    ]
}

async fn run_web(super_cluster: &SuperCluster, blue: &Cluster) -> Result<()> {
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    blue.await_field(kinds::POD, "default/web", "/status/phase", "Running").await
}

async fn clones_of_either_cluster_wait_and_both_sides_say_so(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&["--leader-elect=false"]).await?;
    super_cluster.await_settled(&[]).await?;
    let (snapshot, of_blue) = (super_cluster.snapshot().await?, blue.snapshot().await?);
    run_web(&super_cluster, &blue).await?;

    let clone = super_cluster.twin("clone", &snapshot).await?;
    let mut launcher = super_cluster.operator.clone();
    launcher.env("KUBECONFIG", clone.kubeconfig_for("syncer", &super_cluster.operator.token)?);
    let newcomer = launcher.start(&["--leader-elect=false"]).await?;
    clone.await_warning("blue", "another syncer has its Lease").await?;
    super_cluster.await_warning("blue", "a second syncer asks for this tenant").await?;
    assert!(!is_terminating(&blue, kinds::POD, "default/web").await?);
    let status = launcher.run(&["status"]).await?.success()?;
    assert!(status.contains("another syncer has its Lease"), "{status}");

    // Nor does it take the tenant from a syncer that restarts, not even if it restarts itself.
    operator.stop().await?;
    newcomer.stop().await?;
    let newcomer = launcher.start(&["--leader-elect=false"]).await?;
    newcomer.await_log("standing by").await?;
    let _operator = super_cluster.operator.start(&["--leader-elect=false"]).await?;
    blue.apply(&claim("default/data", json!({}))).await?;
    super_cluster.await_object(CLAIM, "blue-default/data").await?;
    // It does not strip the tenant as it leaves, either.
    clone.delete(VC, "blue/blue").await?;
    clone.await_absence(VC, "blue/blue").await?;
    clone.await_warning("default", "kubectl delete namespace blue-default").await?;
    assert!(!is_terminating(&clone, kinds::NAMESPACE, "blue-default").await?);
    newcomer.stop().await?;
    assert_eq!(newcomer.logged("leaving its claims as they are").len(), 1);
    assert!(!clone.has(CLAIM, "blue-default/data").await?);
    drop(clone);

    let clone = blue.twin("copycat", &of_blue).await?;
    super_cluster.attach(&clone).await?;
    super_cluster.await_warning("copycat", "under the cluster key blue already").await?;
    super_cluster.await_warning("blue", "copycat/copycat leads to its control plane too").await?;
    assert!(!super_cluster.has(kinds::NAMESPACE, "copycat-default").await?);
    assert!(!is_terminating(&blue, kinds::POD, "default/web").await?);
    Ok(())
}

async fn another_super_cluster_gets_a_tenant_only_when_told(bed: &Bed) -> Result<()> {
    let other = async {
        SuperCluster::on(Cluster::start(bed, "other", Default::default()).await?, &[]).await
    };
    let ((super_cluster, [blue]), other) =
        tokio::try_join!(SuperCluster::with_tenants(bed, &[], ["blue"]), other)?;
    let operator = super_cluster.operator.start(&[]).await?;
    run_web(&super_cluster, &blue).await?;
    for object in attachment("blue", &std::fs::read_to_string(blue.kubeconfig())?) {
        other.apply(&object).await?;
    }
    let newcomer = other.operator.start(&[]).await?;
    let command = "-n kube-node-lease delete lease vc-syncer-v1";
    other.await_warning("blue", command).await?;
    super_cluster.await_warning("blue", "a second syncer asks for this tenant").await?;
    let status = other.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("another syncer has its Lease"), "{status}");
    assert!(!other.has(kinds::NAMESPACE, "blue-default").await?);
    assert!(!is_terminating(&blue, kinds::POD, "default/web").await?);

    operator.stop().await?;
    run(blue.tool(Program::Kubectl)?.args(command.split(' '))).await?.success()?;
    other.await_object(kinds::NAMESPACE, "blue-default").await?;

    let refused = super_cluster.operator.run(&["handback"]).await?;
    assert!(refused.code == Some(1) && refused.stderr.contains("another syncer"), "{refused:?}");

    // The first has Namespaces for it, as one that is restored from the other's backup would.
    newcomer.stop().await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    let ours = super_cluster.get(kinds::NAMESPACE, "kube-system").await?["metadata"]["uid"].take();
    mc_e2e::until_eq("the Lease to return", true, async || {
        let holder = json!(blue.get(kinds::LEASE, TENANT_LEASE).await?.pointer(HOLDER));
        Ok(holder.as_str().unwrap().starts_with(ours.as_str().unwrap()))
    })
    .await
}

async fn a_slow_holder_keeps_its_tenant_and_its_successor_need_not_ask(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let snapshot = super_cluster.snapshot().await?;
    // With this lease, any wait for an answer would outlast the test.
    let patient = ["--leader-elect-lease-duration=1h"];
    let operator = super_cluster.operator.start(&patient).await?;
    run_web(&super_cluster, &blue).await?;
    let clone = super_cluster.twin("clone", &snapshot).await?;
    let mut launcher = super_cluster.operator.clone();
    launcher.env("KUBECONFIG", clone.kubeconfig_for("syncer", &super_cluster.operator.token)?);

    operator.signal(Signal::STOP)?;
    let newcomer = launcher.start(&patient).await?;
    // It is renewed every 2 s, so the holder is silent for longer than an answer usually takes.
    let clock = super_cluster.operator.start(&["--tenant-selector=none=true"]).await?;
    clock.await_leading().await?;
    for _ in 0..3 {
        let renewals =
            async || anyhow::Ok(json!(super_cluster.list(kinds::LEASE, "vc-manager", "").await?));
        let before = renewals().await?;
        mc_e2e::until_eq("a renewal", true, async || Ok(renewals().await? != before)).await?;
    }
    operator.signal(Signal::CONT)?;
    clone.await_warning("blue", "another syncer has its Lease").await?;
    assert!(!is_terminating(&blue, kinds::POD, "default/web").await?);
    newcomer.stop().await?;

    operator.stop().await?;
    let _successor = super_cluster.operator.start(&patient).await?;
    blue.apply(&claim("default/data", json!({}))).await?;
    super_cluster.await_object(CLAIM, "blue-default/data").await.map(drop)
}
