//! Answers of Cloud Map that are behind, and changes that nothing announces.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::emulator::{Effect, Fault};
use mc_e2e::{Bed, kinds};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        an_older_or_empty_answer_takes_nothing_from_an_import,
        an_instance_that_has_not_propagated_is_still_withdrawn,
        upstream_joining_a_service_is_seen_without_a_resync,
    ]
}

async fn an_older_or_empty_answer_takes_nothing_from_an_import(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    for address in ["10.3.0.1", "10.3.0.2"] {
        from_upstream(&set, WEB, "north", address, &[])?;
    }
    let mut operator = east.operator.start(FAST).await?;
    await_imported(&east, WEB, &["10.3.0.1", "10.3.0.2"]).await?;
    assert_comes_to_rest(&operator).await?;
    let versions = imported_metadata(&east, WEB, "resourceVersion").await?;
    for (effect, restarts) in [
        (Effect::OlderAnswer, false),
        (Effect::UnknownService, false),
        (Effect::UnknownService, true),
    ] {
        set.cloud_map.set_faults([Fault::on("DiscoverInstances", effect).for_service("web")]);
        if restarts {
            operator.stop().await?;
            operator = east.operator.start(FAST).await?;
        }
        await_polls(&operator).await?;
        await_polls(&operator).await?;
        assert_eq!(east.imported(WEB).await?, ["10.3.0.1", "10.3.0.2"], "{effect:?}");
        assert!(restarts || imported_metadata(&east, WEB, "resourceVersion").await? == versions);
    }
    set.cloud_map.set_faults([]);
    set.cloud_map.deregister(WEB, "tcp-10_3_0_2-8080")?;
    await_imported(&east, WEB, &["10.3.0.1"]).await
}

async fn an_instance_that_has_not_propagated_is_still_withdrawn(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let _operator = east.operator.start(BY_RECORDS).await?;
    serve(&east, WEB, &["10.1.0.1", "10.1.0.2"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    let fault =
        || Fault::on("DeregisterInstance", Effect::NotPropagated).for_service("web").times(2);
    set.cloud_map.set_faults([fault()]);
    set_pods(&east, WEB, &["10.1.0.1"]).await?;
    await_instances(&set, WEB, &["tcp-10_1_0_1-8080"]).await?;
    set.cloud_map.set_faults([fault()]);
    east.delete(kinds::EXPORT, WEB).await?;
    await_gone(&east, kinds::EXPORT, WEB).await?;
    assert!(set.cloud_map.instances(WEB).is_empty());
    Ok(())
}

async fn upstream_joining_a_service_is_seen_without_a_resync(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let _operator = east.operator.start(&["--resync-interval=1h"]).await?;
    for (service, has_counts) in [(WEB, true), ("demo/api", false)] {
        set.cloud_map.configure(|settings| settings.no_instance_counts = !has_counts);
        serve(&east, service, &["10.1.0.1"]).await?;
        await_condition(&east, service, "Ready", "Exported").await?;
        await_imported(&east, service, &["10.1.0.1"]).await?;
        from_upstream(&set, service, "north", "10.3.0.1", &[])?;
        await_imported(&east, service, &["10.1.0.1", "10.3.0.1"]).await?;
    }
    Ok(())
}
