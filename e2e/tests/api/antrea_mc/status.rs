//! What `status` and the conditions say of a Service that does not work.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::AntreaCluster;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Cluster, ClusterOptions, after_heavy_work, kinds, run};
use rustix::process::Signal;
use serde_json::json;

use super::{POD_IP, await_reason, pair, upgrade_crds};
use crate::mcs::{self, await_broken, await_ready, await_row};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        each_cause_is_named_and_so_is_an_absent_leader,
        members_that_cannot_reach_each_other_are_told,
        what_cannot_be_carried_makes_an_export_invalid,
    ]
}

async fn each_cause_is_named_and_so_is_an_absent_leader(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let mut east = leader.member("east", "").await?;
    east.cluster.start_controllers().await?;
    upgrade_crds(&east).await?;
    let _leading = leader.operator.start(&["--leader-elect=false"]).await?;
    let _member = mcs::each_cause_is_named(&east, &east.operator).await?;
    let table =
        run(east.tool(Program::Kubectl)?.args(["get", "serviceexports", "-A"])).await?.success()?;
    let row = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
    assert_eq!(row[..4], ["shop", "web", "True", "False"], "{table}");
    await_row(&east.operator, "east ", " ago ").await?;

    leader.signal_api_server(Signal::STOP)?;
    await_row(&east.operator, "Leader: failing", "").await?;
    after_heavy_work("the outage", async || {
        await_ready(&east, kinds::IMPORT, "shop/web", "Unknown", "not connected").await
    })
    .await?;
    await_ready(&east, kinds::EXPORT, "shop/web", "Unknown", "not connected").await?;
    await_broken(&east.operator, "shop/api", "Registry", "not connected to the leader").await?;
    leader.signal_api_server(Signal::CONT)?;
    await_broken(&east.operator, "shop/web", "", "").await
}

async fn members_that_cannot_reach_each_other_are_told(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, "").await?;
    let same_range = Cluster::start(bed, "west", ClusterOptions::default()).await?;
    let west = leader.install_member(same_range, "west", "").await?;
    let _operators = (leader.operator.start(&[]).await?, east.operator.start(&[]).await?);
    let other_type = west.operator.start(&["--endpoint-ip-type=PodIP"]).await?;
    west.export("app/web", 80, &["10.2.0.1"]).await?;
    east.export("app/api", 80, &["10.1.0.1"]).await?;
    await_reason(&west, "app/web", "EndpointIPTypeMismatch").await?;
    await_broken(&east.operator, "app/api", "ServiceExport", "that of west is not").await?;
    other_type.stop().await?;
    let _west = west.operator.start(&[]).await?;
    await_reason(&east, "app/api", "Succeed").await?;

    east.add_gateway_node("node", "192.0.2.1").await?;
    west.add_gateway_node("node", "192.0.2.2").await?;
    await_reason(&west, "app/web", "OverlappingCIDRs").await?;
    await_broken(&east.operator, "app/api", "ServiceExport", "overlaps 10.96.0.0/16").await?;
    // In east, west's ClusterIP would lead to some other Service.
    east.await_imported("web", &[]).await?;
    west.delete(NODE, "node").await?;
    await_reason(&east, "app/api", "Succeed").await
}

async fn what_cannot_be_carried_makes_an_export_invalid(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let cluster = Cluster::start(bed, "east", crate::cloudmap_mcs::fixtures::DUAL_STACK).await?;
    let east = leader
        .install_member(cluster, "east", &format!("{POD_IP},podCIDRs={{10.1.0.0/16}}"))
        .await?;
    upgrade_crds(&east).await?;
    let _operators = (leader.operator.start(&[]).await?, east.operator.start(&[]).await?);
    for (name, field, value, reason, is_exported) in [
        ("dual", "ipFamilyPolicy", json!("RequireDualStack"), "IPFamilyNotSupported", true),
        ("six", "ipFamilies", json!(["IPv6"]), "IPFamilyNotSupported", false),
        ("local", "internalTrafficPolicy", json!("Local"), "FieldNotSupported", true),
        ("portless", "ports", json!([]), "ServiceTypeNotSupported", false),
        ("labelled", "type", json!("ClusterIP"), "FieldNotSupported", true),
    ] {
        let key = &format!("app/{name}");
        let mut spec = json!({"ports": [{"name": "http", "port": 80}], "clusterIP": (name == "portless").then_some("None")});
        spec[field] = value;
        east.apply(&kinds::SERVICE.object(key, json!({"spec": spec}))).await?;
        east.apply(&slice(key, 0, &["10.1.0.1"])).await?;
        let labels = if name == "labelled" { json!({"a": "b"}) } else { json!({}) };
        east.apply(&kinds::EXPORT.object(key, json!({"spec": {"exportedLabels": labels}}))).await?;
        await_reason(&east, key, reason).await?;
        east.await_imported(name, &["10.1.0.1"][..usize::from(is_exported)]).await?;
    }
    Ok(())
}
