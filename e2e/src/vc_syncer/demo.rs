//! Two existing control planes become tenants, told step by step.

use anyhow::Result;
use serde_json::json;

use super::objects::{pod, service};
use super::{SuperCluster, tenant};
use crate::programs::{Program, find};
use crate::step::indent;
use crate::{Bed, ClusterOptions, Step, kinds};

/// Runs the demo. With `keep` it then leaves the clusters running, and never returns.
pub async fn run(bed: &Bed, keep: bool) -> Result<()> {
    let step = Step::begin("Start three Kubernetes control planes: super, blue and green");
    let options = ClusterOptions::default();
    let (super_cluster, blue, green) = tokio::try_join!(
        SuperCluster::start(bed, &[]),
        tenant(bed, "blue", options),
        tenant(bed, "green", options)
    )?;
    let _operator = super_cluster.operator.start(&[]).await?;
    step.end("vc-syncer runs in super, with its chart's token");

    let step =
        Step::begin("Attach blue and green: a Secret with the kubeconfig, and a VirtualCluster");
    for tenant in [&blue, &green] {
        super_cluster.attach(tenant).await?;
        super_cluster
            .await_object(kinds::SERVICE, &format!("{}-default/kubernetes", tenant.name))
            .await?;
    }
    step.end("each of their namespaces has one in super");
    super_cluster.show("default", "get virtualclusters --all-namespaces").await?;
    super_cluster.show("default", "get namespaces").await?;

    let step = Step::begin("Create a pod in blue. The demo plays super's scheduler and kubelet");
    blue.apply(&service("default/web", json!({"selector": {"app.kubernetes.io/name": "web"}})))
        .await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    blue.await_field(kinds::POD, "default/web", "/status/phase", "Running").await?;
    step.end("it runs in super with a token of blue's; blue sees it on a virtual node, and green sees nothing");
    super_cluster.show("blue-default", "get pods,services,secrets").await?;
    blue.show("default", "get pods,nodes -o wide").await?;
    green.show("default", "get pods,nodes").await?;

    let step = Step::begin("Have green ask for a pod on the node's network, and an external IP");
    green.apply(&pod("default/intruder", json!({"hostNetwork": true}))).await?;
    green.apply(&service("default/capture", json!({"externalIPs": ["192.0.2.1"]}))).await?;
    green.await_warning("default", "PodSecurity").await?;
    green.await_warning("default", "external IP").await?;
    step.end("it gets neither, and is told why");
    green
        .show(
            "default",
            "get events -o custom-columns=OBJECT:.involvedObject.name,MESSAGE:.message",
        )
        .await?;
    println!("\n   $ vc-syncer status");
    indent(&super_cluster.operator.run(&["status"]).await?.success()?);

    if keep {
        let kubectl = find(Program::Kubectl)?;
        println!(
            "\nThe clusters stay up, without controllers, a scheduler or nodes. In another terminal:\n"
        );
        for cluster in [&super_cluster.cluster, &blue, &green] {
            println!(
                "   {}() {{ '{}' --kubeconfig '{}' \"$@\"; }}",
                cluster.name,
                kubectl.display(),
                cluster.kubeconfig().display()
            );
        }
        println!("   blue create configmap hello; super get configmaps -A");
        println!(
            "   '{}' status --kubeconfig '{}'",
            super_cluster.operator.program.display(),
            super_cluster.kubeconfig().display()
        );
        println!("\nCtrl-C stops and removes everything.");
        std::future::pending::<()>().await;
    }
    println!("\nDone. To try it yourself: cargo xtask demo vc-syncer --keep");
    Ok(())
}
