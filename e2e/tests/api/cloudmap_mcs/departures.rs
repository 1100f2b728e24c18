//! What is left when a cluster dies or leaves, and when services fall empty.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{CLUSTERSET, ClusterSet};
use mc_e2e::emulator::{Attributes, Effect, Fault, Settings};
use mc_e2e::{Bed, ClusterOptions, Operator, kinds, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::*;
use crate::mcs::{await_broken, await_gauge, await_ready, await_row};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_dead_clusters_endpoints_are_dropped_until_it_is_back,
        a_dead_cluster_that_alone_has_ready_pods_keeps_its_traffic,
        a_role_without_heartbeats_loses_nothing_and_is_named,
        a_role_that_loses_the_right_to_its_heartbeat_is_not_dead,
        no_outage_of_cloud_map_is_taken_for_a_death,
        a_heartbeat_waits_for_no_rate_limit_and_follows_the_identity,
        leave_withdraws_a_cluster_from_elsewhere_after_asking,
        leave_withdraws_this_cluster_once_its_operator_is_stopped,
        empty_services_and_namespaces_go_only_if_we_made_them,
    ]
}

const BEATING: &[&str] = &[FAST[0], "--heartbeat-timeout=3s", "--leader-elect=false"];

/// Waits for twice as many rounds as a timeout takes, each with its tick.
async fn await_two_timeouts(operator: &Operator) -> Result<()> {
    operator.await_more("mc_reconciles_total{queue=\"heartbeat\"}", 16.0).await
}

async fn await_heartbeats(set: &ClusterSet, count: usize) -> Result<()> {
    until_eq("the heartbeats", count, async || Ok(set.cloud_map.instances(HEARTBEATS).len())).await
}

async fn a_dead_clusters_endpoints_are_dropped_until_it_is_back(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let options = ClusterOptions::default();
    let (east, west) = tokio::try_join!(set.add("east", options), set.add("west", options))?;
    // It keeps no heartbeat, and so is never dropped.
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let (dying, importer) =
        (east.operator.start(BEATING).await?, west.operator.start(BEATING).await?);
    await_imported(&west, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    await_heartbeats(&set, 2).await?;
    let ips = await_ips(&west, WEB).await?;

    dying.signal(Signal::KILL)?;
    await_imported(&west, WEB, &["10.3.0.1"]).await?;
    assert_said_once(&importer, "heartbeat has stopped", "`leave`");
    assert_eq!(await_ips(&west, WEB).await?, ips);

    // A restart does not bring the dead back, even for a moment.
    let message =
        "the service is imported; east's heartbeat has stopped, so its endpoints are dropped";
    await_field(&west, kinds::IMPORT, WEB, "/status/conditions/0/message", json!(message)).await?;
    importer.stop().await?;
    assert_eq!(west.operator.run(&["diff", BEATING[1]]).await?.success()?, "");
    let unreadable = Fault::on("DiscoverInstances", Effect::ServerError).for_service("heartbeats");
    set.cloud_map.set_faults([unreadable.times(6)]);
    let importer = west.operator.start(BEATING).await?;
    importer.await_log("heartbeat has stopped").await?;
    assert_eq!(importer.writes(r#"kind="EndpointSlice""#).await?, 0.0);

    let revived = east.operator.start(BEATING).await?;
    await_imported(&west, WEB, &["10.1.0.1", "10.3.0.1"]).await?;

    // Turning the heartbeat off is no death either.
    revived.stop().await?;
    let _silent = east.operator.start(&[FAST[0], "--heartbeat-timeout=off", BEATING[2]]).await?;
    await_heartbeats(&set, 1).await?;
    await_two_timeouts(&importer).await?;
    await_imported(&west, WEB, &["10.1.0.1", "10.3.0.1"]).await
}

async fn a_dead_cluster_that_alone_has_ready_pods_keeps_its_traffic(bed: &Bed) -> Result<()> {
    let (_set, east, west) = pair(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    serve(&west, WEB, &["!10.2.0.1"]).await?;
    let (dying, importer) =
        (east.operator.start(BEATING).await?, west.operator.start(BEATING).await?);
    await_imported(&west, WEB, &["10.1.0.1", "!10.2.0.1"]).await?;
    await_two_timeouts(&importer).await?;

    dying.signal(Signal::KILL)?;
    await_gauge(&importer, "mc_silent_peers", 1).await?;
    await_ready(&west, kinds::IMPORT, WEB, "Unknown", "the heartbeat of east has stopped").await?;
    assert_eq!(west.imported(WEB).await?, ["10.1.0.1", "!10.2.0.1"]);
    await_row(&west.operator, "east ", "its heartbeat has stopped").await?;
    await_broken(&east.operator, WEB, "Operator", "this cluster's heartbeat has stopped").await?;
    await_broken(&west.operator, WEB, "Pods", "none of 1 addresses is ready").await?;
    west.delete(kinds::EXPORT, WEB).await?;
    await_row(&west.operator, WEB, "unknown").await?;
    await_broken(&west.operator, WEB, "Exports", "east has stopped sending heartbeats").await?;

    serve(&west, WEB, &["10.2.0.1"]).await?;
    await_imported(&west, WEB, &["10.2.0.1"]).await?;
    set_pods(&west, WEB, &[]).await?;
    await_imported(&west, WEB, &["10.1.0.1"]).await
}

async fn a_role_without_heartbeats_loses_nothing_and_is_named(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    set.cloud_map
        .set_faults([Fault::on("RegisterInstance", Effect::Deny).for_service("heartbeats")]);
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(BEATING).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_two_timeouts(&operator).await?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    for peer in ["east ", "north "] {
        await_row(&east.operator, peer, "it sends no heartbeats").await?;
    }
    assert_said_once(&operator, "keeps no heartbeat", "RegisterInstance");
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    Ok(())
}

async fn a_role_that_loses_the_right_to_its_heartbeat_is_not_dead(bed: &Bed) -> Result<()> {
    let (set, east, west) = pair(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    serve(&west, WEB, &["10.2.0.1"]).await?;
    let (exporter, importer) =
        (east.operator.start(BEATING).await?, west.operator.start(BEATING).await?);
    await_imported(&west, WEB, &["10.1.0.1", "10.2.0.1"]).await?;
    await_heartbeats(&set, 2).await?;

    let beats = set.cloud_map.instances(HEARTBEATS);
    let (id, _) = beats.iter().find(|(_, beat)| beat["CLUSTER_ID"] == "east").unwrap();
    let denied = ["RegisterInstance", "DeregisterInstance"];
    set.cloud_map.set_faults(denied.map(|call| Fault::on(call, Effect::Deny).for_instance(id)));
    importer.await_log("heartbeat has stopped").await?;
    await_two_timeouts(&importer).await?;
    await_imported(&west, WEB, &["10.1.0.1", "10.2.0.1"]).await?;
    await_row(&west.operator, "east ", "it sends no heartbeats").await?;

    // A new process does not know of the refusal at first.
    let records = set.cloud_map.instances(RECORDS);
    exporter.stop().await?;
    let exporter = east.operator.start(BEATING).await?;
    await_two_timeouts(&exporter).await?;
    assert_eq!(exporter.logged("updated Cloud Map"), [""; 0]);
    assert_eq!(set.cloud_map.instances(RECORDS), records);

    let writes = importer.writes(r#"kind="EndpointSlice""#).await?;
    set.cloud_map.set_faults([]);
    until_eq("other records", true, async || Ok(set.cloud_map.instances(RECORDS) != records))
        .await?;
    await_two_timeouts(&importer).await?;
    assert_eq!(importer.writes(r#"kind="EndpointSlice""#).await?, writes);
    exporter.signal(Signal::KILL)?;
    await_imported(&west, WEB, &["10.2.0.1"]).await
}

async fn no_outage_of_cloud_map_is_taken_for_a_death(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let options = ClusterOptions::default();
    let (east, west) = tokio::try_join!(set.add("east", options), set.add("west", options))?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let (_exporter, importer) =
        (east.operator.start(BEATING).await?, west.operator.start(BEATING).await?);
    await_imported(&west, WEB, &["10.1.0.1"]).await?;
    await_heartbeats(&set, 2).await?;
    let slices = west.derived(kinds::SLICE, WEB).await?;

    // All of it is away; then it is read but takes no writes; then its writes never finish.
    set.cloud_map.unplug();
    await_two_timeouts(&importer).await?;
    set.cloud_map.plug_in().await?;
    for effect in [Effect::ServerError, Effect::StallOperation] {
        set.cloud_map.set_faults([Fault::on("RegisterInstance", effect)]);
        importer.await_more("mc_reconciles_total{queue=\"heartbeat\"}", 8.0).await?;
    }
    set.cloud_map.set_faults([]);
    await_two_timeouts(&importer).await?;
    assert_eq!(
        (west.derived(kinds::SLICE, WEB).await?, importer.logged("has stopped")),
        (slices, vec![])
    );
    Ok(())
}

async fn a_heartbeat_waits_for_no_rate_limit_and_follows_the_identity(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    serve(&east, WEB, &["10.1.0.1", "10.1.0.2"]).await?;
    let exhausted = "--rate-limit=RegisterInstance=0.001/1,GetOperation=0.001/1";
    let _operator = east.operator.start(&[BEATING, &[exhausted]].concat()).await?;
    let beats = |key| {
        Vec::from_iter(
            set.cloud_map.instances(HEARTBEATS).values().map(|beat: &Attributes| beat[key].clone()),
        )
    };
    for _ in 0..4 {
        let last = beats("MCS_BEAT_AT");
        until_eq("another beat", true, async || Ok(beats("MCS_BEAT_AT") != last)).await?;
    }
    let rename = json!({"spec": {"value": "renamed"}});
    east.patch(kinds::CLUSTER_PROPERTY, "cluster.clusterset.k8s.io", rename).await?;
    until_eq("the heartbeats", ["renamed"], async || Ok(beats("CLUSTER_ID"))).await
}

async fn leave_withdraws_a_cluster_from_elsewhere_after_asking(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let namesake = from_upstream(&set, WEB, "east", "10.9.0.1", &[("CLUSTERSET_ID", "another")])?;
    let north = from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1", "!10.1.0.2"]).await?;
    let operator = east.operator.start(BEATING).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_heartbeats(&set, 1).await?;
    operator.signal(Signal::KILL)?;
    operator.exit_code().await?;
    from_upstream(&set, "elsewhere/api", "east", "10.1.0.3", &[])?;

    let mut laptop = east.operator.clone();
    laptop.variables.remove("KUBECONFIG");
    let leave = async |id, more: &[&str], answer| {
        let args = ["leave", "--cluster-id", id, "--clusterset-id", CLUSTERSET];
        laptop.run_answering(&[&args, more].concat(), answer).await
    };
    let writes = set.cloud_map.writes();
    let typo = leave("eats", &["--yes"], "").await?.success()?;
    assert!(
        typo.contains("has nothing in Cloud Map") && typo.contains("north     demo-set"),
        "{typo}"
    );
    for answer in ["", "y\n"] {
        let refused = leave("east", &[], answer).await?;
        assert!(refused.code == Some(1) && refused.stderr.contains("--yes"), "{refused:?}");
        let shown: Vec<_> = refused.stdout.lines().filter(|line| line.contains('/')).collect();
        let shown: Vec<_> =
            shown.iter().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect();
        assert_eq!(
            shown,
            [
                "_mcs-clusters/claims 1",
                "_mcs-clusters/heartbeats 1",
                "demo/_mcs-exports 1",
                "demo/web 2",
                "elsewhere/api 1"
            ]
        );
    }
    assert!(
        leave("east", &["--dry-run"], "")
            .await?
            .success()?
            .contains("live CloudMapInstance elsewhere/api/")
    );
    assert_eq!(set.cloud_map.writes(), writes);

    assert!(leave("east", &[], "east\n").await?.success()?.contains("Withdrew 6 instances"));
    assert_eq!(Vec::from_iter(set.cloud_map.instances(WEB).into_keys()), [north, namesake]);
    assert_eq!(
        [RECORDS, HEARTBEATS, "elsewhere/api"].map(|key| set.cloud_map.instances(key).len()),
        [0; 3]
    );
    let claims = set.cloud_map.instances(CLAIMS).into_values();
    assert_eq!(Vec::from_iter(claims.map(|claim| claim["MCS_STATE"].clone())), ["left"]);
    assert!(leave("east", &[], "").await?.success()?.contains("has nothing in Cloud Map"));
    Ok(())
}

async fn leave_withdraws_this_cluster_once_its_operator_is_stopped(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    let refused = east.operator.run(&["leave", "--yes"]).await?;
    assert!(refused.code == Some(1) && refused.stderr.contains("stop it first"), "{refused:?}");

    operator.stop().await?;
    east.operator.run(&["leave", "--yes"]).await?.success()?;
    assert_eq!([WEB, RECORDS].map(|key| set.cloud_map.instances(key).len()), [0, 0]);
    let export = east.get(kinds::EXPORT, WEB).await?;
    assert_eq!(
        [&export["metadata"]["finalizers"], &export["status"]["conditions"]],
        [&Value::Null; 2]
    );
    Ok(())
}

async fn empty_services_and_namespaces_go_only_if_we_made_them(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let cloud_map = &set.cloud_map;
    cloud_map.ensure_service("theirs/empty")?;
    let others = "Made by cloudmap-mcs (mark 1) for the clusterset another";
    cloud_map.call("CreateHttpNamespace", &json!({"Name": "other-set", "Description": others}))?;
    let exports = [WEB, "demo/idle", "theirs/web", "brief/web"];
    for key in exports {
        east.add_namespace(key.split('/').next().unwrap_or_default()).await?;
        serve(&east, key, &["10.1.0.1"]).await?;
    }
    cloud_map.configure(|settings| settings.list_rate = 1000);
    let lists = "--rate-limit=ListNamespaces=100,ListServices=100";
    let operator = east.operator.start(&[FAST[0], "--remove-empty-after=500ms", lists]).await?;
    for key in exports {
        await_imported(&east, key, &["10.1.0.1"]).await?;
    }

    set_pods(&east, "demo/idle", &[]).await?;
    await_instances(&set, "demo/idle", &[]).await?;
    for key in [WEB, "theirs/web", "brief/web"] {
        east.delete(kinds::EXPORT, key).await?;
    }
    let services = [WEB, "theirs/web", "theirs/_mcs-exports", "demo/idle", RECORDS, "theirs/empty"];
    let left = async || {
        let left = services.into_iter().filter(|key| cloud_map.service(key).is_some());
        let mut namespaces = cloud_map.namespaces();
        namespaces.sort();
        Ok((left.collect::<Vec<_>>(), namespaces))
    };
    let namespaces = ["_mcs-clusters", "demo", "other-set", "theirs"].map(str::to_owned);
    until_eq("what is left", (services[3..].to_vec(), namespaces.to_vec()), left).await?;
    await_gone(&east, kinds::IMPORT, "brief/web").await?;

    for key in [WEB, "theirs/web", "brief/web"] {
        set_pods(&east, key, &["10.1.0.2"]).await?;
        east.export(key).await?;
        await_imported(&east, key, &["10.1.0.2"]).await?;
    }
    assert_eq!(complaints(&operator), [""; 0]);
    Ok(())
}
