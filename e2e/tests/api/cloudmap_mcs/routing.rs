//! Which endpoints get an import's traffic, and which of them Cloud Map gets.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{ClusterSet, Member};
use mc_e2e::emulator::{Attributes, Settings};
use mc_e2e::{Bed, ClusterOptions, after_heavy_work, kinds, until_eq};
use serde_json::{Value, json};

use super::crds;
use super::fixtures::*;
use crate::mcs::{self, AFFINITY, await_usable, run_pod, set_zoned_pods};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        clients_stay_close_and_pods_drain,
        a_failover_needs_neither_cloud_map_nor_the_same_process,
        a_headless_service_needs_no_ports_and_its_pods_are_listed_once,
        a_local_policy_cuts_no_importer_off,
        clusters_share_a_full_service_evenly,
        dns_gets_no_unready_pod_and_another_programs_service_no_pod_at_all,
    ]
}

async fn clients_stay_close_and_pods_drain(bed: &Bed) -> Result<()> {
    let (_set, east, west) = pair(bed).await?;
    let _operators =
        (east.operator.start(BY_RECORDS).await?, west.operator.start(BY_RECORDS).await?);
    mcs::clients_stay_close_and_pods_drain(&east, &west, WEB).await
}

async fn a_failover_needs_neither_cloud_map_nor_the_same_process(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    east.patch(kinds::EXPORT, WEB, json!({"metadata": {"annotations": {AFFINITY: "local"}}}))
        .await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1", "!10.3.0.1"]).await?;
    operator.stop().await?;
    set.cloud_map.unplug();
    let _operator = east.operator.start(FAST).await?;
    for (own, expected) in [("!10.1.0.1", "10.3.0.1"), ("10.1.0.2", "10.1.0.2")] {
        set_zoned_pods(&east, WEB, &[own]).await?;
        await_usable(&east, WEB, &[expected]).await?;
    }
    Ok(())
}

async fn a_headless_service_needs_no_ports_and_its_pods_are_listed_once(bed: &Bed) -> Result<()> {
    const DB: &str = "demo/db";
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let options = ClusterOptions { controllers: true, ..Default::default() };
    let (east, west) =
        tokio::try_join!(set.add("east", options), set.add("west", Default::default()))?;
    let _operators =
        (east.operator.start(BY_RECORDS).await?, west.operator.start(BY_RECORDS).await?);
    let spec = json!({"clusterIP": "None", "selector": {"app": "db"}});
    east.apply(&kinds::SERVICE.object(DB, json!({"spec": spec}))).await?;
    run_pod(&east, "demo/db-0", "10.1.0.1", true).await?;
    east.export(DB).await?;
    await_condition(&east, DB, "Ready", "Exported").await?;

    // CoreDNS gives a pod a PTR name for each slice that lists it.
    let listed = async |member: &Member| {
        let slices = member.list(kinds::SLICE, "demo", "").await?;
        let describe = |slice: &Value| {
            let label =
                |name| &slice["metadata"]["labels"][format!("multicluster.kubernetes.io/{name}")];
            json!([
                slice["endpoints"][0]["hostname"],
                label("source-cluster"),
                label("service-name")
            ])
        };
        anyhow::Ok(Value::from_iter(slices.iter().map(describe)))
    };
    for member in [&west, &east] {
        await_field(member, kinds::IMPORT, DB, "/spec/type", "Headless".into()).await?;
        until_eq("its slices", json!([["db-0", "east", "db"]]), async || listed(member).await)
            .await?;
    }
    assert_eq!(seen_by_upstream(&set, DB), [""; 0]);
    east.delete(kinds::EXPORT, DB).await?;
    until_eq("its slices", json!([["db-0", null, null]]), async || listed(&east).await).await?;

    // A name like those of derived Services does not make it one.
    let key = "demo/imported-db";
    let service = east.apply(&kinds::SERVICE.object(key, json!({"spec": spec}))).await?;
    east.export(key).await?;
    await_imported(&west, key, &["10.1.0.1"]).await?;
    await_imported(&east, key, &["10.1.0.1"]).await?;
    assert_eq!(east.get(kinds::SERVICE, key).await?, service);
    Ok(())
}

async fn a_local_policy_cuts_no_importer_off(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let old = crds::of_2022()?;
    let (east, west) = tokio::try_join!(
        set.add("east", Default::default()),
        crds::add_with(bed, &set, "west", &old, &[])
    )?;
    let (_exporter, importer) =
        (east.operator.start(FAST).await?, west.operator.start(FAST).await?);
    serve(&east, WEB, &["10.1.0.1"]).await?;
    east.patch(kinds::SERVICE, WEB, json!({"spec": {"internalTrafficPolicy": "Local"}})).await?;
    let policy = "/spec/internalTrafficPolicy";
    await_field(&east, kinds::SERVICE, WEB_SINGLE, policy, "Local".into()).await?;
    await_imported(&west, WEB, &["10.1.0.1"]).await?;

    crds::apply(&west, &crds::todays()?).await?;
    await_field(&west, kinds::IMPORT, WEB, policy, "Local".into()).await?;
    assert_comes_to_rest(&importer).await?;
    let service = &west.derived(kinds::SERVICE, WEB).await?[0];
    assert_eq!(service["spec"]["internalTrafficPolicy"], "Cluster");
    assert_eq!(routes(&west, &key_of(service)).await?, ["TCP/80 10.1.0.1"]);
    Ok(())
}

async fn clusters_share_a_full_service_evenly(bed: &Bed) -> Result<()> {
    let (set, east, west) = pair(bed).await?;
    for n in 0..990 {
        let address = format!("10.9.{}.{}", n / 256, n % 256);
        let attributes = Attributes::from([("AWS_INSTANCE_IPV4".to_owned(), address)]);
        set.cloud_map.register(WEB, &format!("other-{n}"), &attributes)?;
    }
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    from_upstream(&set, WEB, "north", "10.3.0.2", &[])?;
    let _operators =
        (east.operator.start(BY_RECORDS).await?, west.operator.start(BY_RECORDS).await?);
    let export = async |member: &Member, network: u8, count: u8| {
        let pods = Vec::from_iter((1..=count).map(|n| format!("10.{network}.0.{n}")));
        serve(member, WEB, &Vec::from_iter(pods.iter().map(String::as_str))).await
    };
    let await_shares = async |expected: [usize; 2]| {
        after_heavy_work("the shares", async || {
            let all = set.cloud_map.instances(WEB);
            let count = |id| {
                all.values().filter(|it| it.get("CLUSTER_ID").is_some_and(|it| it == id)).count()
            };
            let shares = ["east", "west"].map(count);
            (shares == expected).then_some(()).with_context(|| format!("they are {shares:?}"))
        })
        .await
    };
    export(&east, 1, 20).await?;
    await_shares([8, 0]).await?;
    export(&west, 2, 20).await?;
    await_shares([4, 4]).await?;
    export(&west, 2, 1).await?;
    await_shares([7, 1]).await
}

async fn dns_gets_no_unready_pod_and_another_programs_service_no_pod_at_all(
    bed: &Bed,
) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    set.cloud_map.call("CreatePrivateDnsNamespace", &json!({"Name": "demo", "Vpc": "vpc-1"}))?;
    let task = Attributes::from([("AWS_INSTANCE_IPV4".to_owned(), "10.9.0.1".to_owned())]);
    set.cloud_map.register("demo/api", "ecs-task", &task)?;
    let _operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1", "!10.1.0.2"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_instances(&set, WEB, &["tcp-10_1_0_1-8080"]).await?;
    set_pods(&east, WEB, &["!10.1.0.1", "10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;

    serve(&east, "demo/api", &["10.1.0.3"]).await?;
    let message = await_condition(&east, "demo/api", "Ready", "Failed").await?;
    assert!(message.contains("ecs-task"), "{message}");
    await_instances(&set, "demo/api", &["ecs-task"]).await?;
    set.cloud_map.deregister("demo/api", "ecs-task")?;
    await_instances(&set, "demo/api", &["tcp-10_1_0_3-8080"]).await
}
