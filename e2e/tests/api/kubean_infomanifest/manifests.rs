//! The global, the job image, the versions, and `status`.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::kubean_infomanifest::objects::*;
use mc_e2e::kubean_infomanifest::{GLOBAL, Kubean, OPERATOR, SYSTEM};
use mc_e2e::{Bed, eventually, kinds, until_eq};
use serde_json::{Value, json};

use super::{LATEST, await_settled};

const ORIGIN: &str = "/metadata/labels/origin";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        the_global_and_the_versions_follow_the_site_and_a_restart_writes_nothing,
        each_generation_is_served_by_itself_once_its_crds_come,
        a_manifest_that_cannot_be_written_holds_up_no_other,
        a_write_that_keeps_being_undone_is_slowed_down_and_reported,
        an_oversized_object_is_refused_and_holds_up_no_other,
        status_says_what_can_be_installed,
    ]
}

async fn the_global_and_the_versions_follow_the_site_and_a_restart_writes_nothing(
    bed: &Bed,
) -> Result<()> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    kubean.apply_all(&small_site()).await?;
    let (astray, doubt) = (kubean.operator.run(&["diff"]).await?, "is that Kubean's?");
    assert!(astray.stderr.contains(doubt), "{astray:?}");
    // With no scheme, and with a `v`: on both upstream writes for ever.
    kubean
        .apply_all(&[
            config(SYSTEM, "a.test"),
            mirrors(SYSTEM, "filesRepo: a\nhostsMap: []"),
            artifact_set("old", None, "v1.30.4"),
        ])
        .await?;
    let before = kubean.list(kinds::MANIFEST, "", "").await?;
    let diff = kubean.operator.run(&["diff"]).await?;
    assert!(
        diff.code == Some(1) && diff.stdout.contains("+++ planned Manifest manifest-global"),
        "{diff:?}"
    );
    assert_eq!(kubean.list(kinds::MANIFEST, "", "").await?, before);
    assert!(!diff.stderr.contains(doubt), "{diff:?}");

    let operator = kubean.operator.start(&[]).await?;
    kubean.await_field(GLOBAL, ORIGIN, LATEST).await?;
    kubean.await_field(GLOBAL, ON_SITE, json!(["1.31.9", "1.30.4"])).await?;
    kubean
        .await_field("manifest-2.27-45140b5", IMAGE, "a.test/kubean-io/spray-job:2.27-45140b5")
        .await?;
    kubean
        .await_field_of(kinds::ARTIFACT_SET, "old", "/metadata/labels", json!({RELEASE: "master"}))
        .await?;
    await_settled(&kubean, &[]).await?;
    operator.stop().await?;
    let operator = kubean.operator.start(&[]).await?;
    until_eq("a pass", true, async || Ok(operator.metric("mc_reconciles_total").await? >= 8.0))
        .await?;
    assert_eq!(operator.writes("").await?, 0.0);
    let leases = kubean.list(kinds::LEASE, SYSTEM, "").await?;
    assert_eq!(Vec::from_iter(leases.iter().map(|lease| &lease["metadata"]["name"])), [OPERATOR]);

    kubean.delete(kinds::ARTIFACT_SET, "offline").await?;
    kubean.await_field(LATEST, ON_SITE, json!(["1.30.4"])).await?;
    kubean.apply(&artifact_set("old", Some("2.27"), "v1.30.4")).await?;
    kubean.await_field(GLOBAL, ON_SITE, Value::Null).await?;
    kubean.await_field("manifest-2.27-45140b5", ON_SITE, json!(["1.30.4"])).await?;

    let global = kubean
        .patch(kinds::MANIFEST, GLOBAL, json!({"metadata": {"labels": {"theirs": "1"}}}))
        .await?;
    let long = format!("manifest-{}", "v0-36-0.".repeat(9)) + "x";
    kubean
        .apply_all(&[
            kinds::MANIFEST.object(&long, chart_manifest("v0.36.0")),
            config(SYSTEM, "b.test"),
        ])
        .await?;
    kubean.await_field(GLOBAL, IMAGE, "b.test/kubean-io/spray-job:v0.36.0").await?;
    let metadata = kubean.get(kinds::MANIFEST, GLOBAL).await?["metadata"].take();
    assert_eq!(
        [&metadata["uid"], &metadata["labels"]["theirs"]],
        [&global["metadata"]["uid"], &json!("1")]
    );
    assert_eq!(metadata["annotations"]["v1.kubean-infomanifest/origin"], long);

    // As Kubean's uninstall hook does.
    for manifest in kubean.list(kinds::MANIFEST, "", "").await? {
        assert_eq!(manifest["metadata"]["finalizers"], Value::Null);
        eventually("the delete", async || {
            kubean.delete(kinds::MANIFEST, manifest["metadata"]["name"].as_str().unwrap()).await
        })
        .await?;
    }
    until_eq("no manifest", 0, async || Ok(kubean.list(kinds::MANIFEST, "", "").await?.len())).await
}

async fn each_generation_is_served_by_itself_once_its_crds_come(bed: &Bed) -> Result<()> {
    let kubean = Kubean::start(bed, &[], &["--set=globalManifest=false"]).await?;
    let _operator = kubean.operator.start(&[]).await?;
    let status = kubean.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("neither of Kubean's manifest CRDs is installed"), "{status}");
    kubean.install(Generation::Legacy).await?;
    kubean.install(Generation::Today).await?;

    let source =
        kubean.apply(&kinds::LEGACY_MANIFEST.object("old", chart_manifest("v0.2.5"))).await?;
    let set = kubean
        .apply(&kinds::LEGACY_SET.object("old", artifact_set("old", None, "v1.30.4")))
        .await?;
    kubean
        .apply_all(&[chart_manifest("v0.35.1"), artifact_set("new", Some("master"), "v1.31.9")])
        .await?;
    kubean.set_mirrors("{registryRepo: old.test, imageRepo: {kubeImageRepo: new.test}}").await?;
    let legacy = async |pointer, expected: Value| {
        kubean
            .await_field_of(kinds::LEGACY_MANIFEST, "infomanifest-global", pointer, expected)
            .await
    };
    legacy(ORIGIN, json!("old")).await?;
    legacy("/spec/localService", json!({"registryRepo": "old.test"})).await?;
    legacy(IMAGE, json!("old.test/kubean-io/spray-job:v0.2.5")).await?;
    legacy(ON_SITE, json!(["v1.30.4"])).await?;
    kubean
        .await_field(
            LATEST,
            "/spec/localService",
            json!({"imageRepo": {"kubeImageRepo": "new.test"}, "imageRepoScheme": "https"}),
        )
        .await?;
    kubean.await_field(LATEST, ON_SITE, json!(["1.31.9"])).await?;
    await_settled(&kubean, &["--global=false"]).await?;
    assert_eq!(
        [
            kubean.get(kinds::LEGACY_MANIFEST, "old").await?,
            kubean.get(kinds::LEGACY_SET, "old").await?
        ],
        [source, set]
    );
    assert!(!kubean.has(kinds::MANIFEST, GLOBAL).await?);

    kubean
        .patch(kinds::LEGACY_MANIFEST, "old", json!({"spec": {"kubesprayVersion": "edited"}}))
        .await?;
    legacy("/spec/kubesprayVersion", json!("edited")).await
}

async fn a_manifest_that_cannot_be_written_holds_up_no_other(bed: &Bed) -> Result<()> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    let stuck = "manifest-2.26-d92b1ab";
    kubean.apply_all(&small_site()).await?;
    let rule = json!({"apiGroups": ["kubean.io"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["manifests"], "resourceNames": [stuck]});
    let edit = async || kubean.patch(kinds::MANIFEST, stuck, json!({})).await;
    crate::admit_only(&kubean, (&json!([rule]), "false"), edit).await?;

    kubean.set_mirrors("filesRepo: a").await?;
    kubean.apply(&kinds::MANIFEST.object("tagless", chart_manifest(""))).await?;
    let operator = kubean.operator.start(&[]).await?;
    operator.await_log("it is frozen").await?;
    for name in ["manifest-2.27-45140b5", LATEST, GLOBAL, "tagless"] {
        kubean.await_field(name, FILES, "a").await?;
    }
    kubean.await_warning("default", "the job image has no tag").await?;
    kubean.await_field("tagless", ON_SITE, json!(["1.31.9"])).await?;
    kubean.await_field("tagless", IMAGE, Value::Null).await?;
    kubean.delete(crate::POLICY_BINDING, "frozen").await?;
    kubean.await_field(stuck, FILES, "a").await
}

async fn a_write_that_keeps_being_undone_is_slowed_down_and_reported(bed: &Bed) -> Result<()> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    kubean.apply_all(&small_site()).await?;
    let operator = kubean.operator.start(&[]).await?;
    kubean.await_field(LATEST, IMAGE, "ghcr.m.daocloud.io/kubean-io/spray-job:v0.35.1").await?;
    let reverted = r#"mc_kubean_warnings_total{reason="Reverted"}"#;
    let field = async |pointer| {
        anyhow::Ok(json!(kubean.get(kinds::MANIFEST, LATEST).await?.pointer(pointer)))
    };
    // A pause may run out between two steps, and the next one is then longer.
    let mut round = 0;
    let undo_the_status = async || {
        round += 1;
        let theirs = json!({"localAvailable": {"kubesprayImage": "theirs"}});
        kubean.patch_status(kinds::MANIFEST, LATEST, theirs).await?;
        let is_paused = operator.exceeds(reverted, 0.0).await?;
        if is_paused {
            kubean.set_mirrors(&format!("filesRepo: a{round}")).await?;
            kubean.await_field(LATEST, FILES, format!("a{round}")).await?;
        }
        Ok(is_paused && field(IMAGE).await? == "theirs")
    };
    until_eq("the spec to be written while the status waits", true, undo_the_status).await?;
    kubean.await_warning("default", "something keeps undoing our writes to its status").await?;
    kubean.await_warning("default", "check --kubean-namespace and --mode").await?;
    assert_eq!(operator.metric(reverted).await?, 1.0);

    kubean.apply(&config(SYSTEM, "new.test")).await?;
    kubean.await_field(LATEST, IMAGE, "new.test/kubean-io/spray-job:v0.35.1").await?;

    // The spec is written first, and its pause must not hold up the status.
    let undo_the_spec = async || {
        round += 1;
        let theirs = json!({"spec": {"localService": {"filesRepo": "theirs"}}});
        kubean.patch(kinds::MANIFEST, LATEST, theirs).await?;
        let is_paused = operator.exceeds(reverted, 1.0).await?;
        if is_paused {
            kubean.apply(&config(SYSTEM, &format!("r{round}.test"))).await?;
            kubean
                .await_field(LATEST, IMAGE, format!("r{round}.test/kubean-io/spray-job:v0.35.1"))
                .await?;
        }
        Ok(is_paused && field(FILES).await? == "theirs")
    };
    until_eq("the status to be written while the spec waits", true, undo_the_spec).await
}

async fn an_oversized_object_is_refused_and_holds_up_no_other(bed: &Bed) -> Result<()> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    kubean.apply_all(&small_site()).await?;
    let ranges = |count| Value::from_iter((0..count).map(|at| json!({"name": format!("c{at}")})));
    let [mut huge, mut large] = ["v0.37.0", "v0.36.0"].map(chart_manifest);
    (huge["spec"]["components"], large["spec"]["components"]) = (ranges(60_000), ranges(3500));
    let mut set = artifact_set("huge", Some("2.27"), "v1.30.4");
    set["spec"]["items"] = ranges(5000);
    kubean.apply_all(&[large, huge, set]).await?;
    kubean.set_mirrors("filesRepo: a").await?;

    let operator = kubean.operator.start(&[]).await?;
    for name in [LATEST, GLOBAL, "manifest-v0-36-0", "manifest-2.27-45140b5"] {
        kubean.await_field(name, FILES, "a").await?;
    }
    kubean.await_field(GLOBAL, ORIGIN, "manifest-v0-36-0").await?;
    kubean.await_warning("default", "spec is larger than 64 KiB. It is neither").await?;
    kubean.await_warning("default", "spec is larger than 64 KiB. The manifests").await?;
    kubean.set_mirrors(&format!("hostsMap: [{}]", "{domain: a},".repeat(80_000))).await?;
    kubean.await_warning(SYSTEM, "localService is larger than 64 KiB").await?;
    // That is the chart's limit.
    let peak = operator.peak_memory()?;
    assert!(peak < 64.0, "it took {peak} MiB");
    kubean.await_field(LATEST, FILES, "a").await
}

async fn status_says_what_can_be_installed(bed: &Bed) -> Result<()> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    let sets = [
        ("good", "master", "v1.31.9"),
        ("early", "master", "v1.40.0"),
        ("stray", "2.28", "v1.31.9"),
    ];
    kubean
        .apply_all(&sets.map(|(name, release, kube)| artifact_set(name, Some(release), kube)))
        .await?;
    kubean
        .apply_all(&[
            chart_manifest("v0.35.1"),
            config(SYSTEM, "a.test"),
            mirrors(SYSTEM, "filesRepo: a"),
        ])
        .await?;
    let status =
        async |args: &[&str]| kubean.operator.run(&[&["status"], args].concat()).await?.success();
    assert_eq!(
        status(&[]).await?.lines().next(),
        Some("Manifest manifest-v0-35-1, Kubean v0.35.1, release master, OUT OF DATE")
    );

    let _operator = kubean.operator.start(&[]).await?;
    kubean.await_warning("default", "no manifest of its release supports kube v1.40.0").await?;
    kubean
        .await_warning("default", "there is no Manifest with the label kubean.io/sprayRelease=2.28")
        .await?;
    await_settled(&kubean, &[]).await?;
    let expected = "\
Manifest manifest-global, a copy of manifest-v0-35-1, Kubean v0.35.1
  job image: a.test/kubean-io/spray-job:v0.35.1
  mirrors:
    filesRepo: a
    imageRepoScheme: https
  COMPONENT          ON SITE                        DEFAULT   SUPPORTED
  kube               1.31.9, 1.40.0 (unsupported)   1.31.9    1.30.4, 1.31.9, 1.32.5
  cilium             -                              1.17.3    any
  docker on debian   -                              28.3      27.5, 28.3
";
    let text = status(&[]).await?;
    assert!(
        text.starts_with(expected)
            && text.contains("Warning: LocalArtifactSet stray: there is no Manifest"),
        "{text}"
    );
    let report: Value = serde_json::from_str(&status(&["-o", "json"]).await?)?;
    assert_eq!([&report["version"], &report["unmatchedSets"]], [&json!(1), &json!(["stray"])]);
    let kube = json!({"name": "kube", "default": "1.31.9", "supported": ["1.30.4", "1.31.9", "1.32.5"], "installable": ["1.31.9"], "unsupported": ["1.40.0"]});
    assert_eq!(report["manifests"][1]["components"][0], kube);
    let elsewhere = status(&["--kubean-namespace=default"]).await.unwrap_err().to_string();
    assert!(elsewhere.contains(r#"cannot list resource "configmaps""#), "{elsewhere}");
    Ok(())
}
