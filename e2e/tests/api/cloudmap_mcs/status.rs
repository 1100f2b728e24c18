//! What `status` says of a Service that does not work.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::ClusterSet;
use mc_e2e::emulator::{Effect, Fault, Settings};
use mc_e2e::{Bed, ClusterOptions, kinds};

use super::fixtures::*;
use crate::mcs::{self, await_broken, await_ready, await_row};

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        each_cause_in_the_cluster_is_named,
        each_cause_in_cloud_map_is_named,
    ]
}

async fn each_cause_in_the_cluster_is_named(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east = set.add("east", ClusterOptions { controllers: true, ..Default::default() }).await?;
    mcs::each_cause_is_named(&east, &east.operator).await.map(drop)
}

async fn each_cause_in_cloud_map_is_named(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let (status, _operator) = (&east.operator, east.operator.start(FAST).await?);
    from_upstream(&set, WEB, "north", "10.3.0.1", &[("CLUSTERSET_ID", "demo-ste")])?;
    await_broken(status, WEB, "Exports", "in the other clusterset demo-ste").await?;
    await_row(status, "north ", "in another clusterset").await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[("READY", "false")])?;
    await_broken(status, WEB, "Exports", "north has 0 ready").await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_broken(status, WEB, "", "").await?;
    await_row(status, "east ", " ago ").await?;
    let admin = [("SERVICE_PORT", "81"), ("SERVICE_PORT_NAME", "admin"), ("READY", "false")];
    from_upstream(&set, WEB, "north", "10.3.0.1", &admin)?;
    await_broken(status, WEB, "Endpoints", "no ready pod serves the port admin").await?;
    await_ready(&east, kinds::IMPORT, WEB, "True", "no ready pod serves the port admin").await?;

    // The role of AWS's controller lacks these two.
    for call in ["ListInstances", "DiscoverInstancesRevision"] {
        set.cloud_map.set_faults([Fault::on(call, Effect::Deny)]);
        await_row(status, "Cloud Map: failing", &format!("servicediscovery:{call}")).await?;
    }
    set.cloud_map.set_faults([Fault::all(Effect::Deny)]);
    await_row(status, WEB, "unknown").await?;
    set.cloud_map.set_faults([]);
    set.cloud_map.unplug();
    await_row(status, "Cloud Map: failing", "cannot reach Cloud Map").await?;
    await_broken(status, "demo/api", "Registry", "cannot reach Cloud Map").await?;
    await_ready(&east, kinds::IMPORT, WEB, "Unknown", "may be out of date").await?;
    set.cloud_map.plug_in().await?;
    for kind in [kinds::EXPORT, kinds::IMPORT] {
        await_ready(&east, kind, WEB, "True", "").await?;
    }
    Ok(())
}
