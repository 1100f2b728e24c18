//! The member and cloudmap-mcs in one cluster.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::RESOURCE_EXPORT;
use mc_e2e::cloudmap_mcs::ClusterSet;
use mc_e2e::emulator::Settings;
use mc_e2e::{Bed, Release, kinds, until_eq};
use serde_json::{Value, json};

use super::{await_reason, await_settled, pair};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => each_takes_its_own_exports_and_a_clash_is_only_reported]
}

async fn each_takes_its_own_exports_and_a_clash_is_only_reported(bed: &Bed) -> Result<()> {
    let (leader, east) = pair(bed, "endpointIPType=PodIP,exportSelector=via!=cloudmap").await?;
    let cloud_map = ClusterSet::start(bed, Settings::default()).await?.cloud_map;
    let helm_args = &["--set=clusterId=east,clusterSetId=set,exportSelector=via"];
    let mut other =
        Release { operator: "cloudmap-mcs", namespace: "other", helm_args }.install(&east).await?;
    for (name, value) in cloud_map.environment() {
        other.env(name, value);
    }
    let _operators = (
        leader.operator.start(&[]).await?,
        east.operator.start(&[]).await?,
        other.start(&[]).await?,
    );
    let send_via = async |via: Value| {
        east.patch(kinds::EXPORT, "app/web", json!({"metadata": {"labels": {"via": via}}})).await
    };
    let await_instances = async |count: usize| {
        until_eq("the instances", count, async || Ok(cloud_map.instances("app/web").len())).await
    };
    let await_importer = async |annotation: &str| {
        until_eq(annotation, true, async || {
            Ok(east.get(kinds::IMPORT, "app/web").await?["metadata"]["annotations"][annotation]
                .is_string())
        })
        .await
    };

    east.export("app/web", 80, &["10.1.0.1"]).await?;
    await_reason(&east, "app/web", "Succeed").await?;
    await_importer("multicluster.antrea.io/imported-service").await?;
    east.await_field(kinds::IMPORT, "app/web", "/status/clusters/0/cluster", "east").await?;
    await_settled(&leader, &[]).await?;
    await_settled(&east, &["--endpoint-ip-type=PodIP", "--export-selector=via!=cloudmap"]).await?;
    let import = east.get(kinds::IMPORT, "app/web").await?;

    let export = send_via("both".into()).await?;
    east.await_warning("app", "so cloudmap-mcs sets none").await?;
    east.await_warning("app", "it is somebody else's").await?;
    await_instances(1).await?;
    assert_eq!(east.get(kinds::EXPORT, "app/web").await?["status"], export["status"]);
    assert_eq!(east.get(kinds::IMPORT, "app/web").await?, import);

    send_via("cloudmap".into()).await?;
    await_reason(&east, "app/web", "Valid").await?;
    leader.await_names(RESOURCE_EXPORT, &[]).await?;
    await_importer("multicluster.k8s.aws/derived-service").await?;

    send_via(Value::Null).await?;
    await_reason(&east, "app/web", "Succeed").await?;
    await_instances(0).await?;
    await_importer("multicluster.antrea.io/imported-service").await?;
    east.await_field(kinds::EXPORT, "app/web", "/metadata/finalizers", Value::Null).await
}
