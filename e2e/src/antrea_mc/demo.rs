//! A Service is exported in one member and appears in the other, told step by step.

use anyhow::Result;
use serde_json::json;

use super::objects::{CLUSTER_INFO_IMPORT, NODE};
use super::{AntreaCluster, COMMON, SYSTEM};
use crate::programs::{Program, find};
use crate::step::indent;
use crate::{Bed, Step, kinds};

/// Runs the demo. With `keep` it then leaves the clusters running, and never returns.
pub async fn run(bed: &Bed, keep: bool) -> Result<()> {
    let step = Step::begin("Start three Kubernetes control planes, with one helm install each");
    let leader = AntreaCluster::leader(bed, "").await?;
    let (east, west) = tokio::try_join!(
        leader.member("east", "endpointIPType=PodIP"),
        leader.member("west", "endpointIPType=PodIP")
    )?;
    let _operators = (
        leader.start_with_webhooks(&[]).await?,
        east.operator.start(&[]).await?,
        west.operator.start(&[]).await?,
    );
    step.end("the leader and the members east and west run with their charts' tokens");
    println!("   There are no nodes and no Antrea: addresses are only data.");

    let step = Step::begin("Export a Service of two pods from east");
    east.export("app/web", 80, &["10.1.0.1", "10.1.0.2"]).await?;
    west.await_imported("web", &["10.1.0.1", "10.1.0.2"]).await?;
    step.end("west has it");
    leader.show(COMMON, "get resourceexports,resourceimports").await?;
    west.show("app", "get serviceimports,services,endpointslices").await?;

    let step = Step::begin("Offer two of east's Nodes as its gateway, and lose the first");
    let gateway = async |ip| {
        west.await_field(
            CLUSTER_INFO_IMPORT,
            "kube-system/east-clusterinfo",
            "/spec/gatewayInfos/0/gatewayIP",
            ip,
        )
        .await
    };
    east.add_gateway_node("a", "192.0.2.1").await?;
    east.add_gateway_node("b", "192.0.2.2").await?;
    gateway("192.0.2.1").await?;
    east.delete(NODE, "a").await?;
    gateway("192.0.2.2").await?;
    step.end("west knows the second");
    west.show(SYSTEM, "get clusterinfoimports").await?;

    let step = Step::begin("Export a Service of the same name from west, with another port");
    west.export("app/web", 81, &["10.2.0.1"]).await?;
    west.await_field(
        kinds::EXPORT,
        "app/web",
        "/status/conditions/0/reason",
        json!("ExportRejected"),
    )
    .await?;
    step.end("its ServiceExport says why it is left out");
    println!("\n   leader$ antrea-mc-leader -n {COMMON} status");
    indent(&leader.operator.run(&["status"]).await?.success()?);

    if keep {
        println!("\nThe clusters stay up until Ctrl-C. In another terminal:\n");
        for half in [&leader, &east, &west] {
            println!(
                "   {}() {{ '{}' --kubeconfig '{}' \"$@\"; }}",
                half.name,
                find(Program::Kubectl)?.display(),
                half.kubeconfig().display()
            );
        }
        println!("   west -n app get serviceexport web -o yaml");
        std::future::pending::<()>().await;
    }
    println!("\nDone. To try it yourself: cargo xtask demo antrea-mc --keep");
    Ok(())
}
