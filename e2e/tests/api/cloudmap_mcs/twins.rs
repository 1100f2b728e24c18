//! Two clusters have one id.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{ClusterSet, Member};
use mc_e2e::emulator::Settings;
use mc_e2e::{Bed, ClusterOptions, Operator, eventually, kinds, until_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_cluster_with_a_copied_id_writes_nothing_until_it_is_told_to_take_over,
        a_clone_writes_nothing_and_can_be_given_an_id_of_its_own,
        the_id_of_a_cluster_that_keeps_no_claim_is_not_taken_either,
        processes_of_one_cluster_are_no_twins,
        a_heartbeat_without_a_claim_is_no_twin,
    ]
}

const ID: &str = "cluster.clusterset.k8s.io";

/// It has six seconds to answer, which is enough on a busy machine.
const PATIENT: &[&str] = &["--poll-interval=500ms"];

async fn set_id(member: &Member, id: &str) -> Result<()> {
    member.patch(kinds::CLUSTER_PROPERTY, ID, json!({"spec": {"value": id}})).await.map(drop)
}

/// Waits until the log, the metric, `status` and an Event say that there is a twin, and returns that.
async fn await_report(member: &Member, operator: &Operator, role: &str) -> Result<String> {
    let series = format!("cloudmap_mcs_twins{{role=\"{role}\"}}");
    until_eq(&series, 1.0, async || operator.metric(&series).await).await?;
    let problem = eventually("a problem in the status", async || {
        let status = member.operator.run(&["status", "-o", "json"]).await?.success()?;
        let problem = text(&serde_json::from_str::<Value>(&status)?["problems"][0]);
        anyhow::ensure!(problem.contains("the id east"), "{status}");
        Ok(problem)
    })
    .await?;
    operator.await_log(&problem).await?;
    member.await_warning("default", &problem).await.map(|()| problem)
}

/// Lets several times as long pass as a holder has to answer.
async fn await_rounds(operator: &Operator) -> Result<()> {
    operator.await_more("mc_reconciles_total{queue=\"claim\"}", 60.0).await
}

async fn a_cluster_with_a_copied_id_writes_nothing_until_it_is_told_to_take_over(
    bed: &Bed,
) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let options = ClusterOptions::default();
    let (east, copy) = tokio::try_join!(set.add("east", options), set.add("copy", options))?;
    set_id(&copy, "east").await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let first = east.operator.start(&[PATIENT[0], "--heartbeat-timeout=1h"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    until_eq("the heartbeat", 1, async || Ok(set.cloud_map.instances(HEARTBEATS).len())).await?;
    let theirs = || [WEB, RECORDS, HEARTBEATS].map(|key| set.cloud_map.instances(key));
    let deregistered = || {
        set.cloud_map
            .writes_by_service()
            .into_keys()
            .any(|(call, service)| call == "DeregisterInstance" && service != "claims")
    };

    // It has no export yet, and its heartbeat is off.
    let second = copy.operator.start(FAST).await?;
    await_polls(&second).await?;
    assert!(!deregistered());
    let advice = await_report(&copy, &second, "newcomer").await?;
    assert!(await_report(&east, &first, "holder").await?.contains("this one keeps the id"));
    await_imported(&copy, WEB, &["10.1.0.1"]).await?;
    let before = theirs();
    serve(&copy, WEB, &["10.2.0.1"]).await?;
    assert_eq!(await_condition(&copy, WEB, "Ready", "Failed").await?, advice);

    // The order is turned down while the first answers.
    let order = "/metadata/annotations/cloudmap-mcs~1take-over";
    run_advice(&copy, &advice).await?;
    await_field(&copy, kinds::CLUSTER_PROPERTY, ID, order, Value::Null).await?;
    second.await_log("not taking the id over").await?;
    second.stop().await?;
    let refused = copy.operator.run(&["handback"]).await?;
    assert!(refused.code == Some(1) && refused.stderr.contains("holds the id east"), "{refused:?}");
    copy.operator.run(&["leave", "--yes"]).await?.success()?;

    // Nor is it enough that the first is silent.
    first.signal(Signal::KILL)?;
    let second = copy.operator.start(FAST).await?;
    await_rounds(&second).await?;
    assert_eq!((theirs(), deregistered()), (before, false));
    let ips = await_ips(&copy, WEB).await?;

    run_advice(&copy, &advice).await?;
    await_instances(&set, WEB, &["tcp-10_2_0_1-8080"]).await?;
    await_condition(&copy, WEB, "Ready", "Exported").await?;
    await_imported(&copy, WEB, &["10.2.0.1"]).await?;
    assert_eq!(await_ips(&copy, WEB).await?, ips);

    // Should the first come back after all, it is the newcomer.
    let back = east.operator.start(&[FAST[0], "--leader-elect=false"]).await?;
    await_report(&east, &back, "newcomer").await?;
    await_instances(&set, WEB, &["tcp-10_2_0_1-8080"]).await
}

async fn a_clone_writes_nothing_and_can_be_given_an_id_of_its_own(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let first = east.operator.start(&[PATIENT[0], "--leader-elect-lease-duration=6s"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    let cluster = east.twin("clone", &east.snapshot().await?).await?;
    let mut launcher = east.operator.clone();
    launcher.env("KUBECONFIG", cluster.kubeconfig_for("operator", &launcher.token)?);
    let clone = Member { cluster, operator: launcher };
    serve(&east, "demo/later", &["10.1.1.1"]).await?;
    await_condition(&east, "demo/later", "Ready", "Exported").await?;
    set_pods(&clone, WEB, &["10.2.0.1"]).await?;
    let before = set.cloud_map.export_writes();

    let second = clone.operator.start(FAST).await?;
    second.await_leading().await?;
    await_polls(&second).await?;
    assert_eq!(set.cloud_map.export_writes(), before);
    await_report(&clone, &second, "newcomer").await?;
    await_report(&east, &first, "holder").await?;

    // It remembers through a restart of its own, an absence of the first and a loss of the claims.
    tokio::try_join!(first.stop(), second.stop())?;
    set.cloud_map.lose(CLAIMS);
    let second = clone.operator.start(FAST).await?;
    await_rounds(&second).await?;
    assert_eq!(set.cloud_map.export_writes(), before);

    // Its ServiceExport has the uid of the first's, whose instances are still not its own, even
    // while no claim says whose they are.
    set_id(&clone, "west").await?;
    await_condition(&clone, WEB, "Ready", "Exported").await?;
    let first = east.operator.start(PATIENT).await?;
    await_holding(&set, &first).await?;
    for member in [&east, &clone] {
        await_imported(member, WEB, &["10.1.0.1", "10.2.0.1"]).await?;
    }
    assert_eq!(registrations(&set, "web"), 2);
    for operator in [&first, &second] {
        until_eq("the end of it", 0.0, async || operator.metric("cloudmap_mcs_twins").await)
            .await?;
    }
    Ok(())
}

async fn the_id_of_a_cluster_that_keeps_no_claim_is_not_taken_either(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, WEB, "east", "10.1.0.1", &[])?;
    let diff = east.operator.run(&["diff"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_polls(&operator).await?;
    assert_eq!(Vec::from_iter(set.cloud_map.instances(WEB).into_keys()), ["tcp-10_1_0_1-8080"]);
    assert!(diff.stdout.contains("another cluster holds the id east"), "{diff:?}");
    let advice = await_report(&east, &operator, "newcomer").await?;
    run_advice(&east, &advice).await?;
    await_instances(&set, WEB, &[]).await?;
    await_gone(&east, kinds::IMPORT, WEB).await
}

async fn processes_of_one_cluster_are_no_twins(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let mut pods = (2..).map(|host| format!("10.1.0.{host}"));
    let mut await_working = async |operator: &Operator| {
        let pod = pods.next().unwrap_or_default();
        set_pods(&east, WEB, &[&pod]).await?;
        await_instances(&set, WEB, &[&format!("tcp-{}-8080", pod.replace('.', "_"))]).await?;
        until_eq("one claim", 1, async || Ok(set.cloud_map.instances(CLAIMS).len())).await?;
        until_eq("no twin", 0.0, async || operator.metric("cloudmap_mcs_twins").await).await
    };
    let elected = [FAST[0], "--leader-elect-lease-duration=6s"];
    let first = east.operator.start(&elected).await?;
    await_working(&first).await?;

    // A failover, and then a restart. The Lease shows each that its predecessor has ended, so
    // neither asks.
    let standby = east.operator.start(&elected).await?;
    let lease = "cloud-map-mcs-system/aws-cloud-map-mcs-controller-for-k8s-lock";
    let renewal =
        async || anyhow::Ok(east.get(kinds::LEASE, lease).await?["spec"]["renewTime"].take());
    let last = renewal().await?;
    until_eq("a renewal", true, async || Ok(renewal().await? != last)).await?;
    first.signal(Signal::KILL)?;
    await_working(&standby).await?;
    standby.stop().await?;
    let restarted = east.operator.start(&elected).await?;
    await_working(&restarted).await?;
    for operator in [&standby, &restarted] {
        assert_eq!([complaints(operator), operator.logged("asking whether")].concat(), [""; 0]);
    }

    // Without a lease, the new process of a rollout starts beside the old.
    let beside = east.operator.start(&[FAST[0], "--leader-elect=false"]).await?;
    beside.await_log("holding the cluster's id").await?;
    restarted.stop().await?;
    await_working(&beside).await
}

async fn a_heartbeat_without_a_claim_is_no_twin(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let beating = [FAST[0], "--heartbeat-timeout=1h"];
    let first = east.operator.start(&beating).await?;
    until_eq("the heartbeat", 1, async || Ok(set.cloud_map.instances(HEARTBEATS).len())).await?;
    first.stop().await?;
    set.cloud_map.lose(CLAIMS);

    let second = east.operator.start(&beating).await?;
    second.await_log("holding the cluster's id").await?;
    assert_eq!(complaints(&second), [""; 0]);
    Ok(())
}
