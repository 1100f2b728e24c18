//! What goes into Cloud Map, and what it costs to follow it.

use std::time::Duration;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::ClusterSet;
use mc_e2e::emulator::{Effect, Fault, Settings};
use mc_e2e::{Bed, ClusterOptions, kinds, until_eq};
use serde_json::json;

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        records_announce_every_change_and_at_rest_only_the_revision_is_read,
        only_a_service_with_an_unrecorded_cluster_is_polled_singly,
        upstream_is_shown_an_endpoint_only_once_it_is_ready,
        a_full_service_takes_ready_endpoints_first_and_says_what_is_left_out,
        an_old_record_that_fails_to_go_is_removed_again_and_holds_the_finalizer,
        labels_that_cannot_be_exported_are_named_and_cost_no_traffic,
    ]
}

async fn records_announce_every_change_and_at_rest_only_the_revision_is_read(
    bed: &Bed,
) -> Result<()> {
    // A record shows long before the read that it announces could be taken for complete.
    let settings = Settings { discovery_lag: Duration::from_millis(400), ..Settings::default() };
    let set = ClusterSet::start(bed, settings).await?;
    let options = ClusterOptions::default();
    let (east, west) = tokio::try_join!(set.add("east", options), set.add("west", options))?;
    let operators =
        [east.operator.start(BY_RECORDS).await?, west.operator.start(BY_RECORDS).await?];
    serve(&east, "demo/idle", &["10.1.1.1"]).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&west, "demo/idle", &["10.1.1.1"]).await?;

    // The second and third only rewrite an instance, which moves no revision.
    for pods in
        [&["10.1.0.1"][..], &["!10.1.0.1"], &["10.1.0.1"], &["10.1.0.2", "10.1.0.3"], &["10.1.0.3"]]
    {
        set_pods(&east, WEB, pods).await?;
        await_imported(&west, WEB, pods).await?;
    }
    until_eq("one record for each export", 2, async || Ok(set.cloud_map.instances(RECORDS).len()))
        .await?;
    await_polls(&operators[1]).await?;
    let counts =
        || ["DiscoverInstances", "DiscoverInstancesRevision"].map(|call| set.cloud_map.calls(call));
    let [reads, revisions] = counts();
    await_polls(&operators[1]).await?;
    assert!(counts()[0] == reads && counts()[1] > revisions, "{:?} after {reads}", counts());
    assert_eq!(operators.map(|operator| complaints(&operator)).concat(), [""; 0]);
    Ok(())
}

async fn only_a_service_with_an_unrecorded_cluster_is_polled_singly(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, "demo/theirs", "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let flags = [FAST[0], "--service-poll-interval=100ms", "--resync-interval=1h"];
    let operator = east.operator.start(&flags).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    operator
        .await_more(r#"cloudmap_mcs_calls_total{operation="ListServices",result="ok"}"#, 4.0)
        .await?;
    await_polls(&operator).await?;

    // The operator would repair its own instance, if it read that service.
    let (id, written) = set.cloud_map.instances(WEB).pop_first().unwrap();
    let mut edited = written.clone();
    edited.insert("READY".to_owned(), "false".to_owned());
    set.cloud_map.register(WEB, &id, &edited)?;
    from_upstream(&set, "demo/theirs", "north", "10.3.0.1", &[("READY", "false")])?;
    await_imported(&east, "demo/theirs", &["!10.3.0.1"]).await?;
    await_polls(&operator).await?;
    assert_eq!(set.cloud_map.instances(WEB)[&id], edited);

    // The read of everything finds what nothing announced.
    operator.stop().await?;
    // An edit that followed a repair at the start would look like a read that lags behind that repair.
    set.cloud_map.register(WEB, &id, &written)?;
    serve(&east, "demo/api", &["10.1.0.2"]).await?;
    let _resyncing = east.operator.start(&[FAST[0], "--resync-interval=2s"]).await?;
    await_imported(&east, "demo/api", &["10.1.0.2"]).await?;
    await_condition(&east, "demo/api", "Ready", "Exported").await?;
    set.cloud_map.register(WEB, &id, &edited)?;
    until_eq("the repair", "true", async || Ok(set.cloud_map.instances(WEB)[&id]["READY"].clone()))
        .await
}

async fn upstream_is_shown_an_endpoint_only_once_it_is_ready(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let operator = east.operator.start(BY_RECORDS).await?;
    serve(&east, WEB, &["10.1.0.1", "!10.1.0.2"]).await?;
    await_imported(&east, WEB, &["10.1.0.1", "!10.1.0.2"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_1-8080", "tcp-10_1_0_2-8080"]).await?;
    assert_eq!(seen_by_upstream(&set, WEB), ["tcp-10_1_0_1-8080"]);
    set_pods(&east, WEB, &["!10.1.0.1", "10.1.0.2"]).await?;
    await_imported(&east, WEB, &["!10.1.0.1", "10.1.0.2"]).await?;
    let both = ["tcp-10_1_0_1-8080", "tcp-10_1_0_2-8080"];
    until_eq("what upstream sees", both, async || Ok(seen_by_upstream(&set, WEB))).await?;
    assert_eq!(seen_by_upstream(&set, RECORDS), [""; 0]);

    operator.stop().await?;
    let _ready_only = east.operator.start(&[FAST[0], "--publish-ready-only"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_2-8080"]).await?;
    let ips = await_ips(&east, WEB).await?;
    set_pods(&east, WEB, &["!10.1.0.1", "!10.1.0.2"]).await?;
    await_imported(&east, WEB, &[]).await?;
    await_instances(&set, WEB, &[]).await?;
    assert_eq!(await_ips(&east, WEB).await?, ips);
    Ok(())
}

async fn a_full_service_takes_ready_endpoints_first_and_says_what_is_left_out(
    bed: &Bed,
) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    // The limit is the service's, so another clusterset's instances count too.
    let fill = |n: u32| {
        from_upstream(
            &set,
            WEB,
            "far",
            &format!("10.9.{}.{}", n / 256, n % 256),
            &[("CLUSTERSET_ID", "another")],
        )
    };
    let theirs = (0..998).map(fill).collect::<Result<Vec<_>>>()?;
    let operator = east.operator.start(&[FAST[0], "--resync-interval=2s"]).await?;
    serve(&east, WEB, &["!10.1.0.1", "10.1.0.2", "!10.1.0.3", "10.1.0.4", "!10.1.0.5"]).await?;
    let message = await_condition(&east, WEB, "Ready", "Failed").await?;
    assert!(message.starts_with("3 of 5 endpoints are left out"), "{message}");
    let published = async || Ok(seen_by_upstream(&set, WEB));
    until_eq("the instances", ["tcp-10_1_0_2-8080", "tcp-10_1_0_4-8080"], published).await?;
    // The cluster's own import has no such limit.
    await_imported(&east, WEB, &["!10.1.0.1", "10.1.0.2", "!10.1.0.3", "10.1.0.4", "!10.1.0.5"])
        .await?;

    set_pods(&east, WEB, &["!10.1.0.1", "!10.1.0.2", "10.1.0.3", "10.1.0.4", "!10.1.0.5"]).await?;
    until_eq("the instances", ["tcp-10_1_0_3-8080", "tcp-10_1_0_4-8080"], published).await?;
    assert_eq!(complaints(&operator).len(), 1);
    assert_said_once(&operator, "3 of 5", "export fewer pods or ports");

    theirs[..3].iter().try_for_each(|id| set.cloud_map.deregister(WEB, id))?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    assert_eq!(set.cloud_map.instances(WEB).len(), 1000);
    Ok(())
}

async fn an_old_record_that_fails_to_go_is_removed_again_and_holds_the_finalizer(
    bed: &Bed,
) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let _operator = east.operator.start(BY_RECORDS).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    let records = async || Ok(set.cloud_map.instances(RECORDS).len());
    let change_with_fault = async |pods| {
        let fault = Fault::on("DeregisterInstance", Effect::FailOperation);
        set.cloud_map.set_faults([fault.for_service("_mcs-exports").times(1)]);
        set_pods(&east, WEB, pods).await?;
        await_imported(&east, WEB, pods).await?;
        until_eq("both records", 2, records).await
    };
    change_with_fault(&["10.1.0.2"]).await?;
    until_eq("the old record to go", 1, records).await?;

    change_with_fault(&["10.1.0.3"]).await?;
    east.delete(kinds::EXPORT, WEB).await?;
    await_gone(&east, kinds::EXPORT, WEB).await?;
    assert_eq!(records().await?, 0);
    Ok(())
}

async fn labels_that_cannot_be_exported_are_named_and_cost_no_traffic(bed: &Bed) -> Result<()> {
    let (_set, east) = east_alone(bed).await?;
    let operator = east.operator.start(BY_RECORDS).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let export = async |labels, note: String| {
        let spec = json!({"exportedLabels": labels, "exportedAnnotations": {"note": note}});
        east.apply(&kinds::EXPORT.object(WEB, json!({"spec": spec}))).await
    };
    export(json!({"good": "yes", "not a key": "x"}), "x".repeat(6000)).await?;
    let message = await_condition(&east, WEB, "Ready", "Failed").await?;
    assert!(
        message.contains("\"not a key\"") && message.contains("exportedAnnotations are left out"),
        "{message}"
    );
    await_field(&east, kinds::IMPORT, WEB, "/metadata/labels", json!({"good": "yes"})).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;
    assert_said_once(&operator, "not a key", "correct it");

    export(json!({"good": "yes"}), "x".repeat(4000)).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_field(&east, kinds::IMPORT, WEB, "/metadata/annotations/note", json!("x".repeat(4000)))
        .await
}
