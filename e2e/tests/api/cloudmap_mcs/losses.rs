//! Cloud Map loses what it had, and nobody has withdrawn anything.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{CLUSTERSET, ClusterSet, Member};
use mc_e2e::emulator::Settings;
use mc_e2e::{Bed, ClusterOptions, Operator, kinds, until_eq};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        imports_outlive_every_loss_and_go_when_withdrawn,
        an_export_without_a_claim_is_held_if_its_service_is_lost,
    ]
}

/// The uids of an import, its Services and its slices, with its spec and its endpoints.
async fn state(member: &Member, import: &str) -> Result<(Vec<String>, Value, Vec<String>)> {
    let spec = member.get(kinds::IMPORT, import).await?["spec"].take();
    Ok((imported_metadata(member, import, "uid").await?, spec, member.imported(import).await?))
}

async fn await_held(operator: &Operator, count: f64) -> Result<()> {
    let held = async || operator.metric("mc_held_objects{kind=\"ServiceImport\"}").await;
    until_eq("the held imports", count, held).await
}

/// Waits until the import remembers `word` of its exporter.
async fn await_remembered(member: &Member, import: &str, word: &str) -> Result<()> {
    until_eq("what the import remembers", true, async || {
        let import = member.get(kinds::IMPORT, import).await?;
        Ok(text(&import["metadata"]["annotations"]["cloudmap-mcs/sources"]).contains(word))
    })
    .await
}

async fn imports_outlive_every_loss_and_go_when_withdrawn(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let (cloud_map, options) = (&set.cloud_map, ClusterOptions::default());
    let (east, west) = tokio::try_join!(set.add("east", options), set.add("west", options))?;
    let imports = [WEB, "demo/idle"];
    serve(&east, WEB, &["10.1.0.1", "!10.1.0.2"]).await?;
    serve(&east, "demo/idle", &[]).await?;
    let exported = json!({"spec": {"exportedLabels": {"tier": "gold"}}});
    east.patch(kinds::EXPORT, WEB, exported).await?;
    let (exporter, importer) = (east.operator.start(FAST).await?, west.operator.start(FAST).await?);
    await_imported(&west, WEB, &["10.1.0.1", "!10.1.0.2"]).await?;
    for import in imports {
        tokio::try_join!(await_ips(&east, import), await_ips(&west, import))?;
    }
    await_polls(&exporter).await?;
    let all = async || {
        anyhow::Ok([
            state(&west, WEB).await?,
            state(&west, imports[1]).await?,
            state(&east, WEB).await?,
        ])
    };
    let before = all().await?;
    let await_return = async |importer: &Operator| {
        let counts = async || Ok([WEB, RECORDS].map(|key| cloud_map.instances(key).len()));
        until_eq("the instances", [2, 2], counts).await?;
        await_polls(importer).await?;
        await_held(importer, 0.0).await
    };

    for lost in ["", "demo", WEB, RECORDS] {
        if lost.is_empty() {
            cloud_map.wipe()
        } else {
            cloud_map.lose(lost)
        }
        await_return(&importer).await?;
        await_polls(&exporter).await?;
        assert_eq!(all().await?, before, "after the loss of {lost:?}");
    }

    // With the exporter down, a script deregisters instance after instance, as it must to delete
    // a service. The importer restarts after the first of them.
    await_remembered(&west, WEB, "listed").await?;
    exporter.stop().await?;
    let empty =
        |key| cloud_map.instances(key).keys().try_for_each(|id| cloud_map.deregister(key, id));
    empty(WEB)?;
    await_held(&importer, 1.0).await?;
    importer.stop().await?;
    empty(CLAIMS)?;
    empty(RECORDS)?;
    let importer = west.operator.start(FAST).await?;
    await_held(&importer, 2.0).await?;
    cloud_map.wipe();
    importer.await_more("mc_reconciles_total{queue=\"cloudmap-list\"}", 4.0).await?;
    assert_eq!(all().await?, before);
    assert_eq!(west.get(kinds::IMPORT, WEB).await?["metadata"]["labels"], json!({"tier": "gold"}));

    // What was withdrawn meanwhile goes once its cluster is back to say so.
    east.delete(kinds::EXPORT, imports[1]).await?;
    let exporter = east.operator.start(FAST).await?;
    await_gone(&west, kinds::IMPORT, imports[1]).await?;
    await_held(&importer, 0.0).await?;
    assert_eq!(state(&west, WEB).await?, before[0]);

    // A cluster that leaves while the importer is down has withdrawn everything.
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_holding(&set, &exporter).await?;
    tokio::try_join!(exporter.stop(), importer.stop())?;
    let leave = ["leave", "--yes", "--cluster-id=east", "--clusterset-id", CLUSTERSET];
    west.operator.run(&leave).await?.success()?;
    let _importer = west.operator.start(FAST).await?;
    await_gone(&west, kinds::IMPORT, WEB).await
}

async fn an_export_without_a_claim_is_held_if_its_service_is_lost(bed: &Bed) -> Result<()> {
    let (set, east) = super::crds::east_on_old_crds(bed).await?;
    let (gone, back) = ("demo/gone", "demo/back");
    for (service, pod) in [(WEB, "10.3.0.1"), (gone, "10.3.0.2"), (back, "10.3.0.3")] {
        from_upstream(&set, service, "north", pod, &[])?;
    }
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    for import in [gone, back] {
        await_ips(&east, import).await?;
    }
    await_polls(&operator).await?;
    let all = async || {
        anyhow::Ok([state(&east, WEB).await?, state(&east, gone).await?, state(&east, back).await?])
    };
    let before = all().await?;

    // The services are there again when the importer starts, and only their ids tell.
    operator.stop().await?;
    set.cloud_map.wipe();
    for service in [WEB, gone, back] {
        set.cloud_map.ensure_service(service)?;
    }
    let operator = east.operator.start(FAST).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_1-8080"]).await?;
    await_polls(&operator).await?;
    assert_eq!(all().await?, before);
    await_held(&operator, 3.0).await?;
    let count = async || Ok(await_events(&east, "DeletionHeld").await?.len());
    until_eq("an Event for each", 3, count).await?;
    let status = east.operator.run(&["status"]).await?.success()?;
    let advice = |import: &str| {
        let mut held = status.lines().filter(|line| line.starts_with("Held: "));
        held.find(|line| line.contains(import)).context(status.clone())
    };

    crate::mcs::await_broken(&east.operator, gone, "Hold", "cloudmap-mcs/release=north").await?;

    // A held part holds up no other, and its release costs the rest nothing.
    set_pods(&east, WEB, &["10.1.0.2"]).await?;
    from_upstream(&set, WEB, "south", "10.4.0.1", &[])?;
    await_imported(&east, WEB, &["10.1.0.2", "10.3.0.1", "10.4.0.1"]).await?;
    run_advice(&east, advice(WEB)?).await?;
    await_imported(&east, WEB, &["10.1.0.2", "10.4.0.1"]).await?;
    await_field(
        &east,
        kinds::IMPORT,
        WEB,
        "/metadata/annotations/cloudmap-mcs~1release",
        Value::Null,
    )
    .await?;
    assert_eq!(state(&east, WEB).await?.0[0], before[0].0[0]);
    run_advice(&east, advice(gone)?).await?;
    await_gone(&east, kinds::IMPORT, gone).await?;

    let id = from_upstream(&set, back, "north", "10.3.0.3", &[])?;
    await_held(&operator, 0.0).await?;
    await_polls(&operator).await?;
    assert_eq!(state(&east, back).await?, before[2]);
    set.cloud_map.deregister(back, &id)?;
    await_gone(&east, kinds::IMPORT, back).await
}
