//! From Nodes to a Gateway, and from that to the other members.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::COMMON;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::{Bed, until_eq};
use serde_json::json;

use super::pair;

const OWN: &str = "antrea-multicluster/east-clusterinfo";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        the_gateway_fails_over_with_or_without_the_leader,
        another_members_cluster_info_is_imported_only_while_it_is_sound,
    ]
}

async fn the_gateway_fails_over_with_or_without_the_leader(bed: &Bed) -> Result<()> {
    let (mut leader, east) = pair(bed, "podCIDRs={10.1.0.0/16}").await?;
    let _operators = (leader.operator.start(&[]).await?, east.start_with_webhooks(&[]).await?);
    east.export("app/web", 80, &["10.1.0.1"]).await?;
    east.add_gateway_node("c", "192.0.2.3").await?;
    let mut info = json!({"clusterID": "east", "gatewayInfos": [{"gatewayIP": "192.0.2.3"}], "serviceCIDR": "10.96.0.0/16", "podCIDRs": ["10.1.0.0/16"]});
    leader.await_field(RESOURCE_IMPORT, OWN, "/spec/clusterinfo", info.clone()).await?;
    east.add_gateway_node("b", "192.0.2.2").await?;
    east.add_gateway_node("a", "192.0.2.1").await?;

    let key = json!({"wireGuard": {"publicKey": format!("{}=", "A".repeat(43))}});
    let refusal = east.patch(GATEWAY, "kube-system/c", key.clone()).await.unwrap_err();
    assert!(refusal.to_string().contains("only Antrea writes a Gateway"), "{refusal}");
    let mut as_agent = east.tool(mc_e2e::programs::Program::Kubectl)?;
    as_agent.args([
        "--as=system:serviceaccount:kube-system:antrea-agent",
        "--as-group=system:masters",
        "-n=kube-system",
        "patch",
        "gateway",
        "c",
        "--type=merge",
        "-p",
        &key.to_string(),
    ]);
    mc_e2e::run(&mut as_agent).await?.success()?;
    east.patch(
        NODE,
        "c",
        json!({"metadata": {"annotations": {"multicluster.antrea.io/gateway-ip": "198.51.100.3"}}}),
    )
    .await?;
    (info["wireGuard"], info["gatewayInfos"][0]["gatewayIP"]) =
        (key["wireGuard"].clone(), "198.51.100.3".into());
    leader.await_field(RESOURCE_IMPORT, OWN, "/spec/clusterinfo", info.clone()).await?;
    until_eq("the import", 1, async || Ok(east.imported("web").await?.len())).await?;

    let meanwhile = async {
        east.patch_status(
            NODE,
            "c",
            json!({"conditions": [{"type": "Ready", "status": "Unknown"}]}),
        )
        .await?;
        east.await_names(GATEWAY, &["a"]).await?;
        east.delete(GATEWAY, "kube-system/a").await?;
        east.await_names(GATEWAY, &["a"]).await?;
        east.patch(
            NODE,
            "a",
            json!({"metadata": {"annotations": {"multicluster.antrea.io/gateway": "false"}}}),
        )
        .await?;
        east.await_names(GATEWAY, &["b"]).await?;
        east.await_field(
            CLUSTER_SET,
            "kube-system/set",
            "/status/clusterStatuses/0/conditions/1/reason",
            "Disconnected",
        )
        .await?;
        assert_eq!(east.imported("web").await?.len(), 1);
        Ok(())
    };
    leader.cluster.restart_api_server(meanwhile).await?;
    info.as_object_mut().unwrap().remove("wireGuard");
    info["gatewayInfos"][0]["gatewayIP"] = "192.0.2.2".into();
    leader.await_field(RESOURCE_EXPORT, OWN, "/spec/clusterInfo", info).await?;
    east.await_field(CLUSTER_SET, "kube-system/set", "/status/readyClusters", 1).await?;
    east.await_names(CLUSTER_INFO_IMPORT, &[]).await
}

async fn another_members_cluster_info_is_imported_only_while_it_is_sound(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, "").await?;
    let _member = east.operator.start(&[]).await?;
    east.add_gateway_node("a", "192.0.2.1").await?;
    let key = format!("{COMMON}/west-clusterinfo");
    let info = |range| json!({"clusterID": "west", "gatewayInfos": [{"gatewayIP": "192.0.2.9"}], "serviceCIDR": range});
    let import =
        async |range| {
            leader
                .apply(&RESOURCE_IMPORT.object(
                    &key,
                    json!({"spec": {"kind": "ClusterInfo", "clusterinfo": info(range)}}),
                ))
                .await
        };
    import("10.96.128.0/17").await?;
    east.await_field(
        CLUSTER_INFO_IMPORT,
        "kube-system/west-clusterinfo",
        "/spec",
        info("10.96.128.0/17"),
    )
    .await?;
    east.await_names(GATEWAY, &["a"]).await?;
    let status = east.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("Warning: 10.96.0.0/16 (serviceCIDR of east) overlaps 10.96.128.0/17 (serviceCIDR of west)"), "{status}");

    import("10.97.0.0").await?;
    leader.await_warning(COMMON, "serviceCIDR must be a CIDR").await?;
    east.await_field(
        CLUSTER_INFO_IMPORT,
        "kube-system/west-clusterinfo",
        "/spec",
        info("10.96.128.0/17"),
    )
    .await?;
    leader.delete(RESOURCE_IMPORT, &key).await?;
    east.await_names(CLUSTER_INFO_IMPORT, &[]).await?;
    leader.await_names(RESOURCE_EXPORT, &["east-clusterinfo"]).await?;
    east.delete(NODE, "a").await?;
    until_eq("the export's deletion", true, async || {
        Ok(leader.get(RESOURCE_EXPORT, OWN).await?["metadata"]["deletionTimestamp"].is_string())
    })
    .await
}
