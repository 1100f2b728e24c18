//! Which endpoints get an import's traffic, and what is carried of a Service.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::objects::*;
use mc_e2e::antrea_mc::{AntreaCluster, COMMON};
use mc_e2e::cloudmap_mcs::http_service;
use mc_e2e::{Bed, Cluster, ClusterOptions, after_heavy_work, kinds, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{POD_IP, await_reason, await_settled, trio, upgrade_crds};
use crate::mcs::{self, await_broken, await_gauge, await_ready, await_usable, set_zoned_pods};

const WEB: &str = "app/web";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_dead_members_endpoints_go_unless_they_are_the_last,
        clients_stay_close_and_pods_drain,
        cluster_ips_stay_close_and_drain_and_fail_over_without_the_leader,
        a_headless_service_keeps_its_pods_names_and_settings_are_carried,
        an_import_has_the_families_of_its_exports,
    ]
}

async fn a_dead_members_endpoints_go_unless_they_are_the_last(bed: &Bed) -> Result<()> {
    let [leader, east, west] = trio(bed, [POD_IP; 2]).await?;
    let flags = ["--member-timeout=13s"];
    let (leading, dying) = (leader.operator.start(&flags).await?, east.operator.start(&[]).await?);
    let _importer = west.operator.start(&[]).await?;
    for key in [WEB, "app/only"] {
        east.export(key, 80, &["10.1.0.1"]).await?;
    }
    west.export(WEB, 80, &["10.2.0.1"]).await?;
    west.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;
    west.await_imported("only", &["10.1.0.1"]).await?;

    dying.signal(Signal::KILL)?;
    after_heavy_work("east's end", async || west.await_imported("web", &["10.2.0.1"]).await)
        .await?;
    await_gauge(&leading, "mc_silent_peers", 1).await?;
    await_ready(&west, kinds::IMPORT, WEB, "True", "east's heartbeat has stopped").await?;
    await_ready(&west, kinds::IMPORT, "app/only", "Unknown", "the heartbeat of east has stopped")
        .await?;
    west.await_imported("only", &["10.1.0.1"]).await?;
    await_broken(&west.operator, WEB, "", "").await?;

    // A restart of the leader does not bring the dead back.
    leading.stop().await?;
    await_settled(&leader, &flags).await?;
    let leading = leader.operator.start(&flags).await?;
    west.export(WEB, 80, &[]).await?;
    west.await_imported("web", &["10.1.0.1"]).await?;
    west.export(WEB, 80, &["10.2.0.2"]).await?;
    west.await_imported("web", &["10.2.0.2"]).await?;

    let _revived = east.operator.start(&["--leader-elect=false"]).await?;
    west.await_imported("web", &["10.1.0.1", "10.2.0.2"]).await?;
    await_ready(&west, kinds::IMPORT, "app/only", "True", "").await?;
    await_gauge(&leading, "mc_silent_peers", 0).await
}

async fn clients_stay_close_and_pods_drain(bed: &Bed) -> Result<()> {
    let [leader, east, west] = trio(bed, [POD_IP; 2]).await?;
    let _operators = (
        leader.start_with_webhooks(&[]).await?,
        east.operator.start(&[]).await?,
        west.operator.start(&[]).await?,
    );
    mcs::clients_stay_close_and_pods_drain(&east, &west, WEB).await
}

async fn cluster_ips_stay_close_and_drain_and_fail_over_without_the_leader(
    bed: &Bed,
) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let (east, west) = tokio::try_join!(leader.member("east", ""), leader.member("west", ""))?;
    let _operators =
        (leader.operator.start(&["--leader-elect=false"]).await?, east.operator.start(&[]).await?);
    let importer = west.operator.start(&[]).await?;
    let (theirs, own) = ("10.96.9.9", "10.97.9.9");
    for (member, ip) in [(&east, theirs), (&west, own)] {
        let mut service = http_service(WEB);
        service["spec"]["clusterIP"] = ip.into();
        member.apply(&service).await?;
        set_zoned_pods(member, WEB, &["10.1.0.1 a"]).await?;
        member.apply(&kinds::EXPORT.object(WEB, json!({}))).await?;
    }
    await_usable(&west, WEB, &[theirs, own]).await?;
    set_zoned_pods(&east, WEB, &["~10.1.0.1"]).await?;
    await_usable(&west, WEB, &[own, "~10.96.9.9"]).await?;
    set_zoned_pods(&east, WEB, &["~10.1.0.1", "10.1.0.2"]).await?;
    await_usable(&west, WEB, &[theirs, own]).await?;
    for member in [&east, &west] {
        member
            .patch(kinds::SERVICE, WEB, json!({"spec": {"trafficDistribution": "PreferClose"}}))
            .await?;
    }
    await_usable(&west, WEB, &[own]).await?;
    await_settled(&leader, &[]).await?;
    await_settled(&west, &[]).await?;

    importer.stop().await?;
    leader.signal_api_server(Signal::STOP)?;
    let _importer = west.operator.start(&[]).await?;
    for (pod, expected) in [("!10.2.0.1", theirs), ("10.2.0.1", own)] {
        set_zoned_pods(&west, WEB, &[pod]).await?;
        await_usable(&west, WEB, &[expected]).await?;
    }
    leader.signal_api_server(Signal::CONT)
}

async fn a_headless_service_keeps_its_pods_names_and_settings_are_carried(bed: &Bed) -> Result<()> {
    const DB: &str = "app/db";
    let [leader, east, west] = trio(bed, [POD_IP; 2]).await?;
    let leading = leader.start_with_webhooks(&[]).await?;
    let _operators = (east.operator.start(&[]).await?, west.operator.start(&[]).await?);
    for (member, ip) in [(&east, "10.1.0.1"), (&west, "10.2.0.1")] {
        let (mut service, mut slice) = (http_service(DB), slice(DB, 0, &[ip]));
        (service["spec"]["clusterIP"], slice["endpoints"][0]["hostname"]) =
            ("None".into(), "db-0".into());
        for object in [service, slice, kinds::EXPORT.object(DB, json!({}))] {
            member.apply(&object).await?;
        }
    }
    // These make up a pod's name in CoreDNS.
    let names = async || {
        let slices =
            west.list(kinds::SLICE, "app", "multicluster.kubernetes.io/service-name=db").await?;
        let name = |slice: &Value| {
            let cluster = &slice["metadata"]["labels"]["multicluster.kubernetes.io/source-cluster"];
            Some(format!("{}.{}", slice["endpoints"][0]["hostname"].as_str()?, cluster.as_str()?))
        };
        Ok(std::collections::BTreeSet::from_iter(slices.iter().filter_map(name))
            .into_iter()
            .collect::<Vec<_>>())
    };
    until_eq("the pods' names", ["db-0.east", "db-0.west"], names).await?;
    west.await_field(kinds::IMPORT, DB, "/spec/type", "Headless").await?;
    west.await_field(kinds::SERVICE, "app/antrea-mc-db", "/spec/clusterIP", "None").await?;

    east.export(WEB, 80, &["10.1.0.1"]).await?;
    await_reason(&east, WEB, "Succeed").await?;
    let ports = json!([{"name": "http", "port": 80, "targetPort": 8080, "appProtocol": "kubernetes.io/h2c"}]);
    let config = json!({"clientIP": {"timeoutSeconds": 9}});
    let spec =
        json!({"ports": ports, "sessionAffinity": "ClientIP", "sessionAffinityConfig": config});
    east.patch(kinds::SERVICE, WEB, json!({"spec": spec})).await?;
    for (kind, key) in [(kinds::SERVICE, "app/antrea-mc-web"), (kinds::IMPORT, WEB)] {
        west.await_field(kind, key, "/spec/sessionAffinityConfig", config.clone()).await?;
        west.await_field(kind, key, "/spec/ports/0/appProtocol", "kubernetes.io/h2c").await?;
    }
    west.export(WEB, 80, &["10.2.0.1"]).await?;
    east.await_field(
        kinds::EXPORT,
        WEB,
        "/status/conditions/2/reason",
        "PortConflict,SessionAffinityConflict",
    )
    .await?;
    east.await_imported("web", &["10.1.0.1", "10.2.0.1"]).await?;
    await_settled(&leader, &[]).await?;
    await_settled(&west, &["--endpoint-ip-type=PodIP"]).await?;

    // Antrea's leader reports only this.
    leading.stop().await?;
    let status = json!({"conditions": [{"type": "Succeeded", "status": "True"}]});
    leader.patch_status(RESOURCE_EXPORT, &format!("{COMMON}/east-app-db-service"), status).await?;
    await_reason(&east, DB, "NotSupportedByLeader").await
}

async fn an_import_has_the_families_of_its_exports(bed: &Bed) -> Result<()> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let options =
        ClusterOptions { service_range: "fd00:96::/112,10.96.0.0/16", ..Default::default() };
    let east =
        leader.install_member(Cluster::start(bed, "east", options).await?, "east", POD_IP).await?;
    let west = leader.member("west", POD_IP).await?;
    upgrade_crds(&east).await?;
    let _operators = (
        leader.operator.start(&[]).await?,
        east.operator.start(&[]).await?,
        west.operator.start(&[]).await?,
    );
    west.export(WEB, 80, &["10.2.0.1"]).await?;
    east.await_field(kinds::IMPORT, WEB, "/spec/ipFamilies", json!(["IPv4"])).await?;
    let ipv4 = east.get(kinds::IMPORT, WEB).await?["spec"]["ips"][0].take();
    ipv4.as_str().context("it has no IP")?.parse::<std::net::Ipv4Addr>()?;

    let (mut service, mut slice) = (http_service(WEB), slice(WEB, 0, &["fd00:1::1"]));
    (service["spec"]["ipFamilyPolicy"], slice["addressType"]) =
        ("RequireDualStack".into(), "IPv6".into());
    for object in [service, slice, kinds::EXPORT.object(WEB, json!({}))] {
        east.apply(&object).await?;
    }
    east.await_field(kinds::IMPORT, WEB, "/spec/ipFamilies", json!(["IPv4", "IPv6"])).await?;
    east.await_imported("web", &["10.2.0.1", "fd00:1::1"]).await?;
    assert_eq!(east.get(kinds::IMPORT, WEB).await?["spec"]["ips"][0], ipv4);
    await_settled(&west, &["--endpoint-ip-type=PodIP"]).await?;
    west.await_imported("web", &["10.2.0.1"]).await
}
