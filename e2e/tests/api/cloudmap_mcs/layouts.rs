//! The two layouts of an import, and the ways between them.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{ClusterSet, Member};
use mc_e2e::{Bed, kinds, until_eq};
use serde_json::{Value, json};

use super::crds::{self, east_on_old_crds};
use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        new_crds_move_an_import_to_one_ip_and_every_old_ip_keeps_working,
        handback_gives_a_single_ip_to_a_service_that_upstream_knows,
        per_cluster_on_todays_crds_lists_what_fits_and_says_so,
        a_service_that_is_made_anew_gets_the_imports_ip_unless_that_is_taken,
        an_export_without_pods_has_its_ip_and_ports,
        a_withdrawal_does_not_wait_for_a_slice_that_is_refused,
        an_import_is_not_ready_while_this_cluster_lacks_its_family,
    ]
}

const CLUSTERS: [(&str, &str); 3] = [("a", "10.3.0.1"), ("b", "10.4.0.1"), ("c", "10.5.0.1")];
const TO_ALL: [&str; 3] = ["TCP/80 10.3.0.1", "TCP/80 10.4.0.1", "TCP/80 10.5.0.1"];

fn three_exports(set: &ClusterSet) -> Result<Vec<String>> {
    CLUSTERS.iter().map(|(cluster, pod)| from_upstream(set, WEB, cluster, pod, &[])).collect()
}

async fn await_routes(member: &Member, service: &Value, expected: &[&str]) -> Result<()> {
    until_eq("the routes", expected, async || routes(member, &key_of(service)).await).await
}

async fn a_withdrawal_does_not_wait_for_a_slice_that_is_refused(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    crds::apply(&east, &crds::todays()?).await?;
    let ids = three_exports(&set)?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &CLUSTERS.map(|(_, pod)| pod)).await?;
    assert_eq!(east.derived(kinds::SERVICE, WEB).await?.len(), 1);

    crate::freeze_imported_slices(&east).await?;
    from_upstream(&set, WEB, "b", "10.4.0.2", &[])?;
    operator.await_log("it is frozen").await?;
    set.cloud_map.deregister(WEB, &ids[0])?;
    await_imported(&east, WEB, &["10.4.0.1", "10.5.0.1"]).await
}

async fn new_crds_move_an_import_to_one_ip_and_every_old_ip_keeps_working(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    let ids = three_exports(&set)?;
    let operator = east.operator.start(FAST).await?;
    await_field(&east, kinds::IMPORT, WEB, "/status/clusters/2/cluster", json!("c")).await?;
    let count_ips = async || Ok(await_ips(&east, WEB).await?.as_array().map(Vec::len));
    until_eq("three IPs", Some(3), count_ips).await?;
    let [a, b, c] = [
        derived_service(&east, WEB, "a").await?,
        derived_service(&east, WEB, "b").await?,
        derived_service(&east, WEB, "c").await?,
    ];
    let kept = json!([a["spec"]["clusterIP"]]);

    crds::apply(&east, &crds::todays()?).await?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/ipFamilies", json!(["IPv4"])).await?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/ips", kept.clone()).await?;
    await_routes(&east, &a, &TO_ALL).await?;
    await_routes(&east, &b, &["TCP/80 10.4.0.1"]).await?;
    // DNS finds each endpoint once.
    await_imported(&east, WEB, &CLUSTERS.map(|(_, pod)| pod)).await?;
    for service in [&a, &b, &c] {
        assert_eq!(
            east.get(kinds::SERVICE, &key_of(service)).await?["metadata"]["uid"],
            service["metadata"]["uid"]
        );
    }

    // A retired Service follows its pods, and goes with its cluster. The promoted one stays.
    from_upstream(&set, WEB, "b", "10.4.0.2", &[])?;
    await_routes(&east, &b, &["TCP/80 10.4.0.1", "TCP/80 10.4.0.2"]).await?;
    set.cloud_map.deregister(WEB, &ids[0])?;
    set.cloud_map.deregister(WEB, &ids[2])?;
    await_gone(&east, kinds::SERVICE, &key_of(&c)).await?;
    await_routes(&east, &a, &["TCP/80 10.4.0.1", "TCP/80 10.4.0.2"]).await?;
    assert_eq!(await_ips(&east, WEB).await?, kept);
    assert_comes_to_rest(&operator).await?;
    assert_eq!(operator.logged("ERROR"), [""; 0]);

    operator.stop().await?;
    assert_eq!(east.operator.run(&["diff"]).await?.success()?, "");
    let _per_cluster = east.operator.start(&[FAST[0], "--import-layout=per-cluster"]).await?;
    await_field(&east, kinds::IMPORT, WEB, "/spec/ips", json!([b["spec"]["clusterIP"]])).await?;
    await_gone(&east, kinds::SERVICE, &key_of(&a)).await?;
    await_imported(&east, WEB, &["10.4.0.1", "10.4.0.2"]).await
}

async fn handback_gives_a_single_ip_to_a_service_that_upstream_knows(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    three_exports(&set)?;
    serve(&east, "demo/own", &["10.1.0.1", "!10.1.0.2"]).await?;
    let flags = [FAST[0], "--import-layout=single-ip", "--heartbeat-timeout=1h"];
    let operator = east.operator.start(&flags).await?;
    await_imported(&east, "demo/own", &["10.1.0.1", "!10.1.0.2"]).await?;
    let ips = await_ips(&east, WEB).await?;
    await_routes(&east, &east.get(kinds::SERVICE, WEB_SINGLE).await?, &TO_ALL).await?;
    until_eq("the heartbeat", 1, async || Ok(set.cloud_map.instances(HEARTBEATS).len())).await?;
    operator.stop().await?;

    let mut administrator = east.operator.clone();
    administrator.env("KUBECONFIG", east.kubeconfig()).variables.remove("POD_NAMESPACE");
    let elsewhere = administrator.run(&["handback"]).await?;
    assert!(elsewhere.code == Some(1) && elsewhere.stderr.contains("--namespace"), "{elsewhere:?}");
    let rehearsal = east.operator.run(&["handback", "--dry-run"]).await?.success()?;
    assert!(rehearsal.contains(WEB_SINGLE) && east.has(kinds::SERVICE, WEB_SINGLE).await?);

    east.operator.run(&["handback"]).await?.success()?;
    assert!(!east.has(kinds::SERVICE, WEB_SINGLE).await?);
    assert_eq!(derived_service(&east, WEB, "a").await?["spec"]["clusterIP"], ips[0]);
    for (cluster, pod) in CLUSTERS {
        let service = key_of(&derived_service(&east, WEB, cluster).await?);
        assert_eq!(routes(&east, &service).await?, [format!("TCP/80 {pod}")]);
    }
    assert_eq!(await_ips(&east, WEB).await?.as_array().map(Vec::len), Some(3));
    // Only what upstream sees is left.
    assert_eq!(east.imported("demo/own").await?, ["10.1.0.1"]);
    await_instances(&set, "demo/own", &["tcp-10_1_0_1-8080"]).await?;
    assert_eq!([RECORDS, HEARTBEATS].map(|service| set.cloud_map.instances(service).len()), [0, 0]);
    Ok(())
}

async fn per_cluster_on_todays_crds_lists_what_fits_and_says_so(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let ids = three_exports(&set)?;
    let operator = east.operator.start(&[FAST[0], FAST[1], "--import-layout=per-cluster"]).await?;
    assert!(await_events(&east, "TooManyIPs").await?[0].contains("--import-layout=single-ip"));
    assert_eq!(await_ips(&east, WEB).await?.as_array().map(Vec::len), Some(2));

    set.cloud_map.deregister(WEB, &ids[0])?;
    let ip_of = async |id| {
        Ok::<_, anyhow::Error>(derived_service(&east, WEB, id).await?["spec"]["clusterIP"].take())
    };
    await_field(
        &east,
        kinds::IMPORT,
        WEB,
        "/spec/ips",
        json!([ip_of("b").await?, ip_of("c").await?]),
    )
    .await?;
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    Ok(())
}

async fn a_service_that_is_made_anew_gets_the_imports_ip_unless_that_is_taken(
    bed: &Bed,
) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    let operator = east.operator.start(FAST).await?;
    let ips = await_ips(&east, WEB).await?;
    east.delete(kinds::SERVICE, WEB_SINGLE).await?;
    await_field(&east, kinds::SERVICE, WEB_SINGLE, "/spec/clusterIPs", ips.clone()).await?;

    operator.stop().await?;
    east.delete(kinds::SERVICE, WEB_SINGLE).await?;
    let mut squatter = http_service("demo/squatter");
    squatter["spec"]["clusterIP"] = ips[0].clone();
    east.apply(&squatter).await?;
    let operator = east.operator.start(FAST).await?;
    until_eq("another IP", true, async || Ok(await_ips(&east, WEB).await? != ips)).await?;
    assert_eq!(
        await_ips(&east, WEB).await?,
        east.get(kinds::SERVICE, WEB_SINGLE).await?["spec"]["clusterIPs"]
    );
    assert_eq!(complaints(&operator), [""; 0]);
    Ok(())
}

async fn an_export_without_pods_has_its_ip_and_ports(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    let operator = east.operator.start(BY_RECORDS).await?;
    east.apply(&http_service(WEB)).await?;
    east.export(WEB).await?;
    let ips = await_ips(&east, WEB).await?;
    assert_eq!(east.get(kinds::IMPORT, WEB).await?["spec"]["ports"][0]["port"], 80);

    for pods in [&["10.1.0.1"][..], &[], &["10.1.0.1"], &[]] {
        set_pods(&east, WEB, pods).await?;
        await_imported(&east, WEB, pods).await?;
    }
    assert_comes_to_rest(&operator).await?;
    assert_eq!((await_ips(&east, WEB).await?, complaints(&operator)), (ips, vec![]));
    Ok(())
}

async fn an_import_is_not_ready_while_this_cluster_lacks_its_family(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "north", "2001:db8::3", &[])?;
    let _operator = east.operator.start(FAST).await?;
    let await_reason = async |reason| {
        await_field(&east, kinds::IMPORT, WEB, "/status/conditions/0/reason", json!(reason)).await
    };
    await_reason("IPFamilyNotSupported").await?;
    let table = east.operator.run(&["status"]).await?.success()?;
    assert!(table.contains("demo/web   no ") && table.contains("IPv6"), "{table}");

    let south = from_upstream(&set, WEB, "south", "10.4.0.1", &[])?;
    await_reason("Ready").await?;
    assert!(await_events(&east, "WrongIPFamily").await?[0].contains("the cluster north"));
    let ips = await_ips(&east, WEB).await?;

    set.cloud_map.deregister(WEB, &south)?;
    await_reason("IPFamilyNotSupported").await?;
    assert_eq!(await_ips(&east, WEB).await?, ips);
    Ok(())
}
