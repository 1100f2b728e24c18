//! Each operator starts on what a release has stored, and keeps all of it.

use std::path::Path;

use anyhow::Result;
use mc_e2e::chaos::{ScenarioFactory, upgrade};
use mc_e2e::{Bed, antrea_mc, cloudmap_mcs, ingress_controller, kubean_infomanifest, vc_syncer};

pub(super) fn all() -> Vec<libtest_mimic::Trial> {
    crate::tests![crate::CLUSTERS =>
        cloudmap_mcs_keeps_what_was_stored,
        ingress_controller_keeps_what_was_stored,
        kubean_infomanifest_keeps_what_was_stored,
        antrea_mc_keeps_what_was_stored,
        vc_syncer_keeps_what_was_stored,
    ]
}

async fn check(bed: &Bed, operator: &str, scenario: ScenarioFactory) -> Result<()> {
    let recording =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/stored/0.1.0/{operator}.jsonl"));
    upgrade(bed, scenario, &recording).await
}

async fn cloudmap_mcs_keeps_what_was_stored(bed: &Bed) -> Result<()> {
    check(bed, "cloudmap-mcs", cloudmap_mcs::chaos::SCENARIO).await
}

async fn ingress_controller_keeps_what_was_stored(bed: &Bed) -> Result<()> {
    check(bed, "ingress-controller", ingress_controller::chaos::SCENARIO).await
}

async fn kubean_infomanifest_keeps_what_was_stored(bed: &Bed) -> Result<()> {
    check(bed, "kubean-infomanifest", kubean_infomanifest::chaos::SCENARIO).await
}

async fn antrea_mc_keeps_what_was_stored(bed: &Bed) -> Result<()> {
    check(bed, "antrea-mc", antrea_mc::chaos::SCENARIO).await
}

async fn vc_syncer_keeps_what_was_stored(bed: &Bed) -> Result<()> {
    check(bed, "vc-syncer", vc_syncer::chaos::SCENARIO).await
}
