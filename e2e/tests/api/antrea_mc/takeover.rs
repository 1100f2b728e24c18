//! Taking upstream's place, giving it back, and working with its other half.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON, SYSTEM};
use mc_e2e::upstream::DATA;
use mc_e2e::{Bed, Launcher, Process, kinds, until_eq};
use serde_json::{Value, json};

use super::{POD_IP, await_reason, await_settled, pair};

/// Antrea's multicluster-controller.
const PEER: &str = "UPSTREAM_ANTREA_MC";

pub(super) fn all() -> Vec<Trial> {
    let mut all = crate::tests![crate::CLUSTERS => the_member_waits_for_upstream_adopts_its_objects_and_hands_them_back];
    all.extend(crate::tests![&[Launcher::BINARIES, DATA, PEER] => each_half_works_with_upstreams_other_and_takes_over_from_its_own]);
    all
}

async fn the_member_waits_for_upstream_adopts_its_objects_and_hands_them_back(
    bed: &Bed,
) -> Result<()> {
    let (leader, mut east) = pair(bed, "").await?;
    east.cluster.start_controllers().await?;
    let (marked, ports) = (
        json!({"annotations": {"multicluster.antrea.io/imported-service": "true"}}),
        json!([{"name": "http", "port": 80, "protocol": "TCP"}]),
    );
    let subsets = json!([{"addresses": [{"ip": "10.2.0.1"}], "ports": ports}, {"addresses": [{"ip": "10.2.0.1"}, {"ip": "10.2.0.2"}], "ports": ports}]);
    let import = |name, kind, key: &str, payload| {
        RESOURCE_IMPORT.object(
            &format!("{COMMON}/app-web-{name}"),
            json!({"spec": {"kind": kind, "namespace": "app", "name": "web", key: payload}}),
        )
    };
    leader
        .apply(&import(
            "service",
            "ServiceImport",
            "serviceImport",
            json!({"spec": {"type": "ClusterSetIP", "ports": ports}}),
        ))
        .await?;
    leader
        .apply(&import("endpoints", "Endpoints", "endpoints", json!({"subsets": subsets})))
        .await?;
    let service = east
        .apply(
            &kinds::SERVICE
                .object("app/antrea-mc-web", json!({"metadata": marked, "spec": {"ports": ports}})),
        )
        .await?;
    east.apply(
        &ENDPOINTS.object("app/antrea-mc-web", json!({"metadata": marked, "subsets": subsets})),
    )
    .await?;
    let theirs = east.apply(&kinds::IMPORT.object("app/web", json!({"spec": {"type": "ClusterSetIP", "ports": ports, "ips": service["spec"]["clusterIPs"]}}))).await?;
    let pod = json!({"metadata": {"labels": {"of": "antrea"}}, "spec": {"containers": [{"name": "main", "image": "none"}]}});
    let deployment = "kube-system/antrea-mc-controller";
    east.apply(&kinds::DEPLOYMENT.object(
        deployment,
        json!({"spec": {"selector": {"matchLabels": {"of": "antrea"}}, "template": pod}}),
    ))
    .await?;
    let scale = async |replicas: u8| {
        east.patch(kinds::DEPLOYMENT, deployment, json!({"spec": {"replicas": replicas}})).await
    };
    let await_manager = async |manager: &str| {
        until_eq("the slices' manager", json!([manager]), async || {
            assert_eq!(east.imported("web").await?.len(), 2, "traffic was dropped");
            let slices = east.list(kinds::SLICE, "app", "").await?;
            Ok(Value::from_iter(slices.iter().map(|slice| {
                slice["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"].clone()
            })))
        })
        .await
    };
    east.await_imported("web", &["10.2.0.1", "10.2.0.2"]).await?;

    let config = bed.write("config.yaml", "kind: MultiClusterConfig\r\nserviceCIDR: 10.200.0.0/16\r\nendpointIPType: PodIP\r\nwebhook: {port: 9443}\r\n")?;
    let member = east
        .operator
        .start(&[&format!("--config={}", config.display()), "-v=4", "--logtostderr"])
        .await?;
    member
        .await_log("standing by until the Deployment antrea-mc-controller is scaled to zero")
        .await?;
    assert_eq!(member.writes(r#"kind="EndpointSlice""#).await?, 0.0);
    scale(0).await?;
    await_manager("antrea-mc-member").await?;
    east.add_gateway_node("a", "192.0.2.1").await?;
    east.await_field(GATEWAY, "kube-system/a", "/serviceCIDR", "10.200.0.0/16").await?;
    assert_eq!(east.get(kinds::SERVICE, "app/antrea-mc-web").await?, service);
    assert_eq!(
        east.get(kinds::IMPORT, "app/web").await?["metadata"]["uid"],
        theirs["metadata"]["uid"]
    );

    scale(1).await?;
    until_eq("it to give way", 0.0, async || member.metric("mc_leader").await).await?;
    member.await_log("released the lease").await?;
    east.operator.run(&["handback"]).await?.success()?;
    await_manager("endpointslicemirroring-controller.k8s.io").await?;
    east.await_field(CLUSTER_SET, "kube-system/set", "/metadata/finalizers", Value::Null).await?;

    // The second time, upstream has written newer addresses before the handback.
    member.stop().await?;
    scale(0).await?;
    let member = east.operator.start(&[]).await?;
    await_manager("antrea-mc-member").await?;
    member.stop().await?;
    let newer = json!({"subsets": [{"addresses": [{"ip": "10.2.0.3"}], "ports": ports}]});
    east.patch(ENDPOINTS, "app/antrea-mc-web", newer).await?;
    east.operator.run(&["handback"]).await?.success()?;
    east.await_imported("web", &["10.2.0.3"]).await
}

/// `spec` without what we add to exports and imports, and with one subset for each address.
fn upstreams_part(kind: mc_e2e::Kind, spec: &Value) -> Value {
    const ADDED: [&str; 3] = ["sessionAffinity", "ipFamilies", "internalTrafficPolicy"];
    let Some(fields) = spec.as_object().filter(|_| kind.1 != "Service") else {
        return spec.clone();
    };
    let field =
        |(key, value): (&String, &Value)| match value.as_array().filter(|_| key == "subsets") {
            Some(subsets) => {
                let pairs = subsets.iter().flat_map(|subset| {
                    let addresses = subset["addresses"].as_array().into_iter().flatten();
                    addresses.map(|address| format!("{} {}", address["ip"], subset["ports"]))
                });
                (key.clone(), json!(std::collections::BTreeSet::from_iter(pairs)))
            }
            None => (key.clone(), upstreams_part(kind, value)),
        };
    fields.iter().filter(|(key, _)| !ADDED.contains(&key.as_str())).map(field).collect()
}

fn start_peer(bed: &Bed, half: &AntreaCluster) -> Result<Process> {
    half.spawn_upstream(bed.command(std::env::var(PEER)?.as_ref()))
}

/// `east` is ours throughout. The leader, and after it `west`, pass from upstream to us
/// and back.
async fn each_half_works_with_upstreams_other_and_takes_over_from_its_own(bed: &Bed) -> Result<()> {
    let values = format!("{POD_IP},enableStretchedNetworkPolicy=true");
    let leader = AntreaCluster::leader(bed, "enableStretchedNetworkPolicy=true").await?;
    let (east, mut west) =
        tokio::try_join!(leader.member("east", &values), leader.member("west", &values))?;
    west.add_policy_crds().await?;
    west.cluster.start_controllers().await?;
    let (their_leader, their_member) = (start_peer(bed, &leader)?, start_peer(bed, &west)?);
    // Upstream's member never handles a ServiceExport that it sees before it has connected.
    let connected = "connected=true";
    their_member.await_log(connected).await?;
    let _east = east.operator.start(&[]).await?;
    let exchange = async |round: u8| {
        let name = format!("web{round}");
        for (half, side) in [(&east, 1), (&west, 2)] {
            half.export(&format!("app/{name}"), 80, &[]).await?;
            let mut slice = slice(
                &format!("app/{name}"),
                0,
                &[format!("10.{side}.0.1"), format!("10.{side}.0.2")],
            );
            slice["endpoints"]
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .for_each(|endpoint| endpoint["conditions"] = json!({"ready": true}));
            half.apply(&slice).await?;
            half.add_gateway_node("a", &format!("192.0.{side}.{round}")).await?;
            half.apply(&kinds::SERVICE_ACCOUNT.object("app/default", json!({}))).await?;
            half.apply(&pod(&format!("app/{name}"), &json!({"app": name, "app2": ""}))).await?;
        }
        east.await_imported(&name, &["10.1.0.1", "10.1.0.2", "10.2.0.1", "10.2.0.2"]).await?;
        let has_ours = async || {
            Ok(west
                .get(ENDPOINTS, &format!("app/antrea-mc-{name}"))
                .await?
                .to_string()
                .contains("10.1.0.2"))
        };
        until_eq("upstream's import", true, has_ours).await?;
        for (half, other, side) in [(&east, "west", 2), (&west, "east", 1)] {
            await_reason(half, &format!("app/{name}"), "Succeed").await?;
            half.await_field(
                CLUSTER_INFO_IMPORT,
                &format!("{SYSTEM}/{other}-clusterinfo"),
                "/spec/gatewayInfos/0/gatewayIP",
                format!("192.0.{side}.{round}"),
            )
            .await?;
            // Both members must have spelled the one label alike.
            until_eq("the identities", usize::from(round), async || {
                // West's controllers make a pod for the chart too.
                let all = half.list(LABEL_IDENTITY, "", "").await?;
                Ok(all.iter().filter(|one| one["spec"].to_string().contains("app=web")).count())
            })
            .await?;
        }
        leader.await_field(CLUSTER_SET, &format!("{COMMON}/set"), "/status/readyClusters", 2).await
    };
    let specs = async |half: &AntreaCluster, kind: mc_e2e::Kind<'static>| {
        anyhow::Ok(Vec::from_iter(
            half.list(kind, "", "")
                .await?
                .iter()
                // The labels of the chart's own pod arrive at any time.
                .filter(|it| !it["spec"].to_string().contains("metadata.name=kube-system"))
                .map(|it| json!([it["metadata"]["uid"], upstreams_part(kind, &it["spec"])])),
        ))
    };
    exchange(1).await?;

    drop(their_leader);
    let before = specs(&leader, RESOURCE_IMPORT).await?;
    let leading = leader.start_with_webhooks(&[]).await?;
    await_settled(&leader, &["--enable-stretched-network-policy"]).await?;
    assert_eq!(specs(&leader, RESOURCE_IMPORT).await?, before);
    exchange(2).await?;

    drop(their_member);
    let before = [
        specs(&leader, RESOURCE_EXPORT).await?,
        specs(&west, kinds::SERVICE).await?,
        specs(&west, kinds::IMPORT).await?,
        specs(&west, LABEL_IDENTITY).await?,
    ];
    let ours = west.operator.start(&[]).await?;
    await_settled(&west, &["--endpoint-ip-type=PodIP", "--enable-stretched-network-policy"])
        .await?;
    assert_eq!(
        [
            specs(&leader, RESOURCE_EXPORT).await?,
            specs(&west, kinds::SERVICE).await?,
            specs(&west, kinds::IMPORT).await?,
            specs(&west, LABEL_IDENTITY).await?
        ],
        before
    );
    west.await_imported("web1", &["10.1.0.1", "10.1.0.2", "10.2.0.1", "10.2.0.2"]).await?;

    let their_member = start_peer(bed, &west)?;
    ours.stop().await?;
    west.operator.run(&["handback"]).await?.success()?;
    // Upstream's leader has no certificate here, so our webhooks go with our leader.
    for (kind, name) in leader.configurations() {
        leader.delete(kind, &name).await?;
    }
    leading.stop().await?;
    let _their_leader = start_peer(bed, &leader)?;
    their_member.await_log(connected).await?;
    exchange(3).await?;
    west.await_imported("web1", &["10.1.0.1", "10.1.0.2", "10.2.0.1", "10.2.0.2"]).await
}
