//! Restores, missing ConfigMaps and a second install.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::kubean_infomanifest::objects::*;
use mc_e2e::kubean_infomanifest::{GLOBAL, Kubean, OPERATOR, SYSTEM};
use mc_e2e::{Bed, Release, kinds, until_eq};
use serde_json::{Value, json};

use super::{LATEST, await_settled};

const OUR_IMAGE: &str = "a.test/kubean-io/spray-job:v0.35.1";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_restore_keeps_the_global_and_its_source,
        a_restore_without_managed_fields_takes_the_highest_version,
        missing_config_maps_and_a_second_install_change_nothing,
    ]
}

async fn air_gapped(bed: &Bed) -> Result<Kubean> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    kubean.apply_all(&[config(SYSTEM, "a.test"), mirrors(SYSTEM, "filesRepo: a")]).await?;
    kubean.apply_all(&small_site()).await.map(|()| kubean)
}

async fn a_restore_keeps_the_global_and_its_source(bed: &Bed) -> Result<()> {
    let kubean = air_gapped(bed).await?;
    let operator = kubean.operator.start(&[]).await?;
    kubean.await_field(GLOBAL, IMAGE, OUR_IMAGE).await?;
    let theirs = json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}}});
    kubean.patch(kinds::MANIFEST, GLOBAL, theirs).await?;
    await_settled(&kubean, &[]).await?;
    operator.stop().await?;

    // The backup is old. In it the site has gone back from v0.35.1 to v0.34.0.
    let older = "manifest-v0-34-0";
    for (name, day) in [(LATEST, 1), (older, 2), (GLOBAL, 3)] {
        let mut managers =
            kubean.get(kinds::MANIFEST, name).await?["metadata"]["managedFields"].take();
        for entry in managers.as_array_mut().unwrap() {
            entry["time"] = format!("2020-01-0{day}T00:00:00Z").into();
        }
        // An API server ignores a write that changes nothing but these times.
        let metadata = json!({"managedFields": managers, "annotations": {"backup": "old"}});
        kubean.patch(kinds::MANIFEST, name, json!({"metadata": metadata})).await?;
    }
    kubean.recreate(&[kinds::MANIFEST, kinds::ARTIFACT_SET], |_| true).await?;
    let restored = kubean.get(kinds::MANIFEST, GLOBAL).await?;

    // The operator runs before the global's source has come.
    let mut source = kubean.get(kinds::MANIFEST, LATEST).await?;
    kubean.delete(kinds::MANIFEST, LATEST).await?;
    let operator = kubean.operator.start(&[]).await?;
    kubean.await_field(older, IMAGE, "a.test/kubean-io/spray-job:v0.34.0").await?;
    until_eq("the hold", 1.0, async || operator.metric("mc_held_objects").await).await?;
    kubean.await_warning("default", "kubectl delete manifests.kubean.io manifest-global").await?;
    assert_eq!(kubean.get(kinds::MANIFEST, GLOBAL).await?, restored);

    // It is now the last to be created, and still not the latest.
    let managers = json!({"metadata": {"managedFields": source["metadata"]["managedFields"]}});
    source["metadata"] = json!({"name": LATEST, "labels": source["metadata"]["labels"]});
    kubean.apply(&source).await?;
    kubean.await_field(GLOBAL, IMAGE, OUR_IMAGE).await?;
    kubean.patch(kinds::MANIFEST, LATEST, managers).await?;
    kubean.await_field(GLOBAL, "/metadata/labels", json!({"origin": older, "team": "a"})).await?;
    let global = kubean.get(kinds::MANIFEST, GLOBAL).await?;
    assert_eq!(global["metadata"]["uid"], restored["metadata"]["uid"]);
    assert_eq!(global["metadata"]["annotations"]["note"], "b");
    assert_eq!(operator.metric("mc_held_objects").await?, 0.0);
    Ok(())
}

async fn a_restore_without_managed_fields_takes_the_highest_version(bed: &Bed) -> Result<()> {
    let kubean = air_gapped(bed).await?;
    let created = |manifest: &Value| manifest["metadata"]["creationTimestamp"].to_string();
    let first = created(&kubean.get(kinds::MANIFEST, LATEST).await?);
    // By name, v0.9.0 is restored after v0.35.1.
    let last = "manifest-v0-9-0";
    until_eq("a later second", true, async || {
        let is_later = created(&kubean.apply(&chart_manifest("v0.9.0")).await?) > first;
        if !is_later {
            kubean.delete(kinds::MANIFEST, last).await?;
        }
        Ok(is_later)
    })
    .await?;
    let _operator = kubean.operator.start(&[]).await?;
    kubean.await_field(last, IMAGE, "a.test/kubean-io/spray-job:v0.9.0").await?;
    kubean.await_field(GLOBAL, IMAGE, OUR_IMAGE).await
}

async fn missing_config_maps_and_a_second_install_change_nothing(bed: &Bed) -> Result<()> {
    let mut kubean = air_gapped(bed).await?;
    let operator = kubean.operator.start(&["--leader-elect=false"]).await?;
    kubean.await_field(GLOBAL, IMAGE, OUR_IMAGE).await?;
    await_settled(&kubean, &[]).await?;
    let before = kubean.list(kinds::MANIFEST, "", "").await?;

    // After a restore from a snapshot it goes on without a restart.
    let snapshot = kubean.snapshot().await?;
    kubean.apply(&chart_manifest("v0.36.0")).await?;
    kubean.await_field(GLOBAL, "/spec/kubeanVersion", "v0.36.0").await?;
    kubean.cluster.restore(&snapshot).await?;
    kubean.apply(&artifact_set("more", Some("2.27"), "v1.30.4")).await?;
    kubean.await_field("manifest-2.27-45140b5", ON_SITE, json!(["1.30.4"])).await?;
    kubean.delete(kinds::ARTIFACT_SET, "more").await?;
    await_settled(&kubean, &[]).await?;
    let content = |manifests: Vec<Value>| {
        Vec::from_iter(
            manifests.iter().map(|it| json!([it["metadata"]["uid"], it["spec"], it["status"]])),
        )
    };
    assert_eq!(content(kubean.list(kinds::MANIFEST, "", "").await?), content(before));

    // One in another namespace finds neither ConfigMap there.
    let twin = Release { operator: OPERATOR, namespace: "elsewhere", helm_args: &[] };
    let twin = twin.install_as(&kubean, "twin").await?;
    assert_eq!(twin.run(&["diff"]).await?.success()?, "");

    operator.stop().await?;
    for name in ["kubean-config", "kubean-localservice"] {
        kubean.delete(kinds::CONFIG_MAP, &format!("{SYSTEM}/{name}")).await?;
    }
    assert_eq!(kubean.operator.run(&["diff"]).await?.success()?, "");
    Ok(())
}
