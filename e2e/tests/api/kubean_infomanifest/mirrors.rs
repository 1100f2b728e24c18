//! From the ConfigMap to `spec.localService`.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::kubean_infomanifest::objects::*;
use mc_e2e::kubean_infomanifest::{GLOBAL, Kubean, OPERATOR, SYSTEM};
use mc_e2e::{Bed, Kind, kinds, until_eq};
use serde_json::json;

use super::{LATEST, await_settled};

const MIRRORS: &str = "/spec/localService";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        bad_input_keeps_the_last_good_mirrors_and_no_password_shows,
        default_is_a_fallback_for_a_missing_config_map_and_may_be_forbidden,
        an_unreadable_config_never_selects_the_public_registry,
        exclusive_mode_mends_old_forms_as_far_as_the_crd_needs,
    ]
}

async fn with_small_site(bed: &Bed, helm_args: &[&str]) -> Result<Kubean> {
    let kubean = Kubean::start(bed, &[Generation::Today], helm_args).await?;
    kubean.apply_all(&small_site()).await.map(|()| kubean)
}

async fn bad_input_keeps_the_last_good_mirrors_and_no_password_shows(bed: &Bed) -> Result<()> {
    let mut kubean = with_small_site(bed, &[]).await?;
    kubean.operator.env("RUST_LOG", "trace");
    let good = |password| {
        format!(
            "imageRepo: {{a: b, {password:.1}: c}}\nfilesRepo: http://me:{password}@a.test\nimageRepoAuth: [{{passwordBase64: {password}}}]"
        )
    };
    kubean.apply(&config(SYSTEM, "me:hunter@a.test")).await?;
    let operator = kubean.operator.start(&[]).await?;
    kubean.set_mirrors(&good("x-hunter")).await?;
    kubean.await_field(GLOBAL, FILES, "http://me:x-hunter@a.test").await?;
    await_settled(&kubean, &[]).await?;
    let before = kubean.list(kinds::MANIFEST, "", "").await?;
    for (bad, words) in [
        ("", "localService sets nothing"),
        (
            "filesRepo: a\nimageRepoAuth:\n  passwordBase64: hunter",
            "line 2: imageRepoAuth must be a list",
        ),
        ("imageRepoAuth:\n  - passwordBase64: *hunter", "line 2, column"),
        ("# The mirrors\nfileRepo: a", "line 2: the key fileRepo is unknown"),
    ] {
        kubean.set_mirrors(bad).await?;
        kubean.await_warning(SYSTEM, words).await?;
    }
    await_settled(&kubean, &[]).await?;
    assert_eq!(kubean.list(kinds::MANIFEST, "", "").await?, before);

    operator.stop().await?;
    kubean.set_mirrors(&good("z-hunter")).await?;
    let (diff, status) = (
        kubean.operator.run(&["diff"]).await?,
        kubean.operator.run(&["status", "-o", "json"]).await?,
    );
    assert!(
        diff.stdout.contains("passwordBase64") && status.stdout.contains("passwordBase64"),
        "{diff:?} {status:?}"
    );
    let said = format!(
        "{diff:?} {status:?} {} {:?}",
        operator.log(),
        kubean.list(kinds::EVENT, "", "").await?
    );
    assert!(!said.contains("hunter"), "{said}");

    let _operator = kubean.operator.start(&[]).await?;
    kubean.await_field(LATEST, "/spec/localService/imageRepo", json!({"a": "b", "z": "c"})).await?;
    kubean.set_mirrors("{}").await?;
    kubean.await_field(LATEST, MIRRORS, json!({"imageRepoScheme": "https"})).await
}

async fn default_is_a_fallback_for_a_missing_config_map_and_may_be_forbidden(
    bed: &Bed,
) -> Result<()> {
    let kubean = with_small_site(bed, &["--set=kubeanNamespace=kube-public"]).await?;
    kubean
        .apply_all(&[mirrors("default", "filesRepo: default"), mirrors(SYSTEM, "filesRepo: ours")])
        .await?;
    let operator = kubean.operator.start(&[]).await?;
    kubean.await_field(LATEST, FILES, "default").await?;
    kubean.apply(&mirrors("kube-public", "filesRepo: kubeans")).await?;
    kubean.await_field(LATEST, FILES, "kubeans").await?;
    await_settled(&kubean, &["--kubean-namespace=kube-public"]).await?;
    kubean.apply(&mirrors("kube-public", "filesRepo: [")).await?;
    kubean.await_warning("kube-public", "not valid YAML").await?;
    await_settled(&kubean, &["--kubean-namespace=kube-public"]).await?;
    kubean.await_field(LATEST, FILES, "kubeans").await?;

    operator.stop().await?;
    kubean.delete(kinds::CONFIG_MAP, "kube-public/kubean-localservice").await?;
    let key = format!("default/{OPERATOR}-configmaps");
    let role = Kind(kinds::CLUSTER_ROLE.0, "Role");
    let rules = kubean.get(role, &key).await?["rules"].take();
    kubean.patch(role, &key, json!({"rules": []})).await?;
    await_settled(&kubean, &["--kubean-namespace=kube-public"]).await?;
    let operator = kubean.operator.start(&[]).await?;
    operator.await_leading().await?;
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    kubean.patch(role, &key, json!({"rules": rules})).await?;
    kubean.await_field(LATEST, FILES, "default").await
}

async fn an_unreadable_config_never_selects_the_public_registry(bed: &Bed) -> Result<()> {
    let kubean = with_small_site(bed, &[]).await?;
    kubean.apply(&config(SYSTEM, "a.test")).await?;
    kubean
        .patch_status(
            kinds::MANIFEST,
            LATEST,
            json!({"localAvailable": {"kubesprayImage": "the last"}}),
        )
        .await?;
    let (role, key) =
        (Kind(kinds::CLUSTER_ROLE.0, "Role"), format!("{SYSTEM}/{OPERATOR}-configmaps"));
    let rules = kubean.get(role, &key).await?["rules"].take();
    kubean.patch(role, &key, json!({"rules": []})).await?;
    until_eq("the permission to go", Some(2), async || {
        Ok(kubean.operator.run(&["diff"]).await?.code)
    })
    .await?;

    let operator = kubean.operator.spawn(&[])?;
    operator.await_log("configmaps").await?;
    assert_eq!(operator.probe("/readyz").await?.0, 503);
    kubean.await_field(LATEST, IMAGE, "the last").await?;
    kubean.patch(role, &key, json!({"rules": rules})).await?;
    kubean.await_field(LATEST, IMAGE, "a.test/kubean-io/spray-job:v0.35.1").await?;
    await_settled(&kubean, &[]).await?;
    let statuses = operator.writes(r#"kind="Manifest",result="ok",verb="patch-status"}"#).await?;
    assert_eq!(statuses, 5.0, "each manifest got the right image at once");
    Ok(())
}

async fn exclusive_mode_mends_old_forms_as_far_as_the_crd_needs(bed: &Bed) -> Result<()> {
    let kubean =
        Kubean::start(bed, &[Generation::Today], &["--set=mode=exclusive,omitPasswords=true"])
            .await?;
    let flags = &["--mode=exclusive", "--omit-passwords"];
    assert!(
        kubean.operator.run(&["diff", flags[1]]).await?.stderr.contains("needs --mode=exclusive")
    );
    // Kubean v0.3.2 had today's kinds with the legacy fields.
    let ([todays, _], [legacy, _]) = (Generation::Today.crds()?, Generation::Legacy.crds()?);
    let mut early = todays.clone();
    early["spec"]["versions"][0]["schema"] = legacy["spec"]["versions"][0]["schema"].clone();
    kubean.add_crd(&early).await?;
    kubean.apply_all(&small_site()).await?;
    kubean.set_mirrors("{registryRepo: a.test, yumRepo: [b], imageRepoAuth: [{userName: me, passwordBase64: c}]}").await?;
    let _operator = kubean.operator.start(&[]).await?;
    kubean
        .await_field(LATEST, MIRRORS, json!({"registryRepo": "a.test", "yumRepo": ["b"]}))
        .await?;
    kubean.await_field(LATEST, IMAGE, "a.test/kubean-io/spray-job:v0.35.1").await?;
    kubean.await_warning(SYSTEM, "imageRepoAuth is ignored: the installed CRD is too old").await?;
    await_settled(&kubean, flags).await?;

    kubean.add_crd(&todays).await?;
    let registries = ["kube", "gcr", "github", "docker", "quay"]
        .map(|name| (format!("{name}ImageRepo"), "a.test"));
    let expected = json!({
        "imageRepo": serde_json::Value::from_iter(registries),
        "imageRepoAuth": [{"imageRepoAddress": "", "userName": "me"}],
        "imageRepoScheme": "https",
        "yumRepos": {"external": ["b"]},
    });
    for name in [LATEST, GLOBAL] {
        kubean.await_field(name, MIRRORS, expected.clone()).await?;
        kubean.await_field(name, IMAGE, "a.test/kubean-io/spray-job:v0.35.1").await?;
    }
    await_settled(&kubean, flags).await
}
