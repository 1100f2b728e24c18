//! Each operator starts on what a release has stored, and keeps all of it. A clusterset may mix in
//! that release.

use std::path::Path;

use anyhow::Result;
use mc_e2e::antrea_mc::AntreaCluster;
use mc_e2e::chaos::{ScenarioFactory, upgrade};
use mc_e2e::{
    Bed, Kind, Launcher, antrea_mc, cloudmap_mcs, ingress_controller, kinds, kubean_infomanifest,
    vc_syncer,
};
use serde_json::json;

use crate::cloudmap_mcs::fixtures::{
    FAST, WEB, assert_comes_to_rest, await_imported, complaints, pair, serve,
};
use crate::mcs::{await_ready, await_usable, set_zoned_pods};

/// The folder with the binaries of release 0.1.0.
const RELEASED: &str = "RELEASED_BINARIES";

pub(super) fn all() -> Vec<libtest_mimic::Trial> {
    let mut all = crate::tests![crate::CLUSTERS =>
        cloudmap_mcs_keeps_what_was_stored,
        ingress_controller_keeps_what_was_stored,
        kubean_infomanifest_keeps_what_was_stored,
        antrea_mc_keeps_what_was_stored,
        vc_syncer_keeps_what_was_stored,
    ];
    all.extend(crate::tests![&[Launcher::BINARIES, RELEASED] =>
        cloudmap_mcs_shares_a_clusterset_with_the_release,
        antrea_mc_shares_a_cluster_set_with_the_release,
    ]);
    all
}

fn released(operator: &Launcher) -> Result<Launcher> {
    let mut released = operator.clone();
    released.program =
        Path::new(&std::env::var(RELEASED)?).join(operator.program.file_name().unwrap());
    Ok(released)
}

async fn cloudmap_mcs_shares_a_clusterset_with_the_release(bed: &Bed) -> Result<()> {
    let (_set, east, west) = pair(bed).await?;
    let (new, old) =
        (east.operator.start(FAST).await?, released(&west.operator)?.start(FAST).await?);
    serve(&west, WEB, &["10.2.0.1"]).await?;
    serve(&east, WEB, &[]).await?;
    set_zoned_pods(&east, WEB, &["10.1.0.1 a", "~10.1.0.2 a"]).await?;
    await_usable(&east, WEB, &["10.1.0.1", "10.2.0.1", "~10.1.0.2"]).await?;
    await_imported(&west, WEB, &["10.1.0.1", "!10.1.0.2", "10.2.0.1"]).await?;
    set_zoned_pods(&east, WEB, &["10.1.0.3 b"]).await?;
    await_imported(&west, WEB, &["10.1.0.3", "10.2.0.1"]).await?;
    assert_comes_to_rest(&new).await?;
    assert_eq!([complaints(&new), complaints(&old)].concat(), [""; 0]);

    old.stop().await?;
    let _upgraded = west.operator.start(FAST).await?;
    set_zoned_pods(&east, WEB, &["~10.1.0.3 b"]).await?;
    await_usable(&west, WEB, &["10.2.0.1", "~10.1.0.3"]).await
}

/// `east` is upgraded first, and then the leader. `west` never is.
async fn antrea_mc_shares_a_cluster_set_with_the_release(bed: &Bed) -> Result<()> {
    const KEY: &str = "app/web";
    let (leader, values) = (AntreaCluster::leader(bed, "").await?, "endpointIPType=PodIP");
    let (east, west) =
        tokio::try_join!(leader.member("east", values), leader.member("west", values))?;
    // The released chart lets a member watch the Secrets of its namespace.
    let rule = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"]});
    let role = Kind(kinds::CLUSTER_ROLE.0, "Role");
    let mut widened = west.get(role, "kube-system/antrea-mc-member").await?["rules"].take();
    widened.as_array_mut().unwrap().push(rule);
    west.patch(role, "kube-system/antrea-mc-member", json!({"rules": widened})).await?;
    let old_leader = released(&leader.operator)?.start(&[]).await?;
    let _members = (east.operator.start(&[]).await?, released(&west.operator)?.start(&[]).await?);
    let exchange = async |round: u8| {
        let [own, theirs, draining] = [1, 2, 3].map(|network| format!("10.{network}.0.{round}"));
        west.export(KEY, 80, &[&theirs]).await?;
        east.export(KEY, 80, &[]).await?;
        set_zoned_pods(&east, KEY, &[&format!("{own} a"), &format!("~{draining} a")]).await?;
        west.await_imported("web", &[&own, &theirs]).await?;
        await_usable(&east, KEY, &[&own, &theirs, &format!("~{draining}")]).await
    };
    exchange(1).await?;
    exchange(2).await?;
    east.patch(kinds::SERVICE, KEY, json!({"spec": {"sessionAffinity": "ClientIP"}})).await?;
    await_ready(&east, kinds::EXPORT, KEY, "False", "without sessionAffinity").await?;

    old_leader.stop().await?;
    let _leader = leader.start_with_webhooks(&[]).await?;
    await_ready(&east, kinds::EXPORT, KEY, "True", "").await?;
    exchange(3).await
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
