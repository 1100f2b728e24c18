//! A short set of the fault driver's runs, and proof that it can fail.

use anyhow::{Context, Result};
use mc_e2e::chaos::{InjectedBug, Runner, ScenarioFactory};
use mc_e2e::{Bed, antrea_mc, cloudmap_mcs, ingress_controller, kubean_infomanifest, vc_syncer};

pub(super) fn all() -> Vec<libtest_mimic::Trial> {
    crate::tests![crate::CLUSTERS =>
        cloudmap_mcs_loses_nothing,
        ingress_controller_loses_nothing,
        the_gateway_apis_class_loses_nothing,
        kubean_infomanifest_loses_nothing,
        antrea_mc_loses_nothing,
        vc_syncer_loses_nothing,
        a_standby_that_lags_withdraws_nothing,
        a_deleted_ingress_gets_no_routes_back,
        a_delete_without_its_uid_is_caught,
        an_unlisted_cache_taken_for_empty_is_caught,
        an_orphan_is_caught,
        writes_that_never_stop_are_caught,
    ]
}

async fn check(bed: &Bed, scenario: ScenarioFactory, seed: u64) -> Result<()> {
    let mut runner = Runner::new(bed, scenario).await?;
    runner.run_seed(seed).await.with_context(|| format!("with the seed {seed}"))?;
    assert!(runner.injected().len() >= 3, "few faults struck: {:?}", runner.injected());
    Ok(())
}

async fn cloudmap_mcs_loses_nothing(bed: &Bed) -> Result<()> {
    check(bed, cloudmap_mcs::chaos::SCENARIO, 1).await
}

async fn ingress_controller_loses_nothing(bed: &Bed) -> Result<()> {
    check(bed, ingress_controller::chaos::SCENARIO, 2).await
}

async fn the_gateway_apis_class_loses_nothing(bed: &Bed) -> Result<()> {
    check(bed, ingress_controller::gateway_api_chaos::SCENARIO, 2).await
}

async fn kubean_infomanifest_loses_nothing(bed: &Bed) -> Result<()> {
    check(bed, kubean_infomanifest::chaos::SCENARIO, 3).await
}

async fn antrea_mc_loses_nothing(bed: &Bed) -> Result<()> {
    check(bed, antrea_mc::chaos::SCENARIO, 4).await
}

async fn vc_syncer_loses_nothing(bed: &Bed) -> Result<()> {
    check(bed, vc_syncer::chaos::SCENARIO, 22).await
}

async fn a_standby_that_lags_withdraws_nothing(bed: &Bed) -> Result<()> {
    let mut runner = Runner::new(bed, cloudmap_mcs::chaos::SCENARIO).await?;
    runner.run_handovers().await?;
    assert!(
        runner.injected().contains_key("Watches(Lag)"),
        "no watch lagged: {:?}",
        runner.injected()
    );
    Ok(())
}

async fn a_deleted_ingress_gets_no_routes_back(bed: &Bed) -> Result<()> {
    let mut runner = Runner::new(bed, ingress_controller::chaos::SCENARIO).await?;
    runner.run_lagging("ingresses").await?;
    assert!(
        runner.injected().contains_key("Watches(Lag)"),
        "no watch lagged: {:?}",
        runner.injected()
    );
    Ok(())
}

async fn check_caught(bed: &Bed, bug: InjectedBug, expected: &str) -> Result<()> {
    let mut runner = Runner::new(bed, kubean_infomanifest::chaos::SCENARIO).await?;
    let error = format!("{:#}", runner.run_with_bug(bug).await.unwrap_err());
    assert!(error.contains(expected), "{error}");
    Ok(())
}

async fn a_delete_without_its_uid_is_caught(bed: &Bed) -> Result<()> {
    check_caught(bed, InjectedBug::BlindDeletes, "a stranger's object was deleted").await
}

async fn an_unlisted_cache_taken_for_empty_is_caught(bed: &Bed) -> Result<()> {
    let bug = InjectedBug::Unlisted("manifest-v");
    check_caught(bed, bug, "manifest-global was deleted while it was wanted").await
}

async fn an_orphan_is_caught(bed: &Bed) -> Result<()> {
    check_caught(bed, InjectedBug::Orphans, "manifest-global is left over").await
}

async fn writes_that_never_stop_are_caught(bed: &Bed) -> Result<()> {
    check_caught(bed, InjectedBug::HotLoop, "the writes do not stop").await
}
