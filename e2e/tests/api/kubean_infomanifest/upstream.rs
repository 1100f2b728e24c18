//! Tests that need files or programs which are not ours; see CONTRIBUTING.md.

use std::path::PathBuf;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::kubean_infomanifest::objects::*;
use mc_e2e::kubean_infomanifest::{GLOBAL, Kubean, OPERATOR, SYSTEM};
use mc_e2e::upstream::{self, DATA};
use mc_e2e::{Bed, Launcher, documents, free_port, kinds, until_eq};
use serde_json::{Value, json};

use super::{LATEST, await_settled};

/// kubean-operator.
const PEER: &str = "UPSTREAM_KUBEAN";

pub(super) fn all() -> Vec<Trial> {
    let mut all =
        crate::tests![&[Launcher::BINARIES, DATA] => upstreams_samples_work_however_they_are_saved];
    all.extend(crate::tests![&[Launcher::BINARIES, DATA, PEER] => we_and_upstream_do_not_fight]);
    all
}

async fn with_samples(bed: &Bed, helm_args: &[&str]) -> Result<Kubean> {
    let kubean = Kubean::start(bed, &[Generation::Today, Generation::Legacy], helm_args).await?;
    for folder in ["manifests", "artifactsets"] {
        let mut files = std::fs::read_dir(upstream::file(OPERATOR, folder)?)?
            .map(|file| Ok(file?.path()))
            .collect::<Result<Vec<_>>>()?;
        files.sort();
        // This one is the latest by its version, so it must not be older than any other.
        files.sort_by_key(|file| file.ends_with("chart-v0.35.1.yaml"));
        for file in files {
            let mut object = documents(&file)?.remove(0);
            // One has a status that only a create ignores.
            object.as_object_mut().unwrap().remove("status");
            kubean.apply(&object).await?;
        }
    }
    Ok(kubean)
}

fn sample(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(upstream::file(OPERATOR, &format!("localservice/{name}.yaml"))?)?)
}

async fn upstreams_samples_work_however_they_are_saved(bed: &Bed) -> Result<()> {
    let kubean = with_samples(bed, &["--set=mode=exclusive"]).await?;
    let _operator = kubean.operator.start(&[]).await?;
    kubean.await_field(GLOBAL, "/metadata/labels/origin", LATEST).await?;
    for name in ["legacy", "v0.4.0", "current"] {
        let text = sample(name)?;
        let mut expected: Value = serde_saphyr::from_str(&text)?;
        let fields = expected.as_object_mut().unwrap();
        if let Some(registry) = fields.remove("registryRepo") {
            let all = ["kube", "gcr", "github", "docker", "quay"]
                .map(|name| (format!("{name}ImageRepo"), registry.clone()));
            fields.insert("imageRepo".to_owned(), Value::from_iter(all));
        }
        if let Some(urls) = fields.remove("yumRepo") {
            fields.insert("yumRepos".to_owned(), json!({"external": urls}));
        }
        expected["imageRepoScheme"] = "https".into();

        let flush_left: String =
            text.lines().map(|line| format!("{}\n", line.get(6..).unwrap_or_default())).collect();
        let odd_case = text
            .replace("Repo:", "REPO:")
            .replace("hostsMap", "HostsMap")
            .replace("userName", "username");
        for form in [
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
            flush_left,
            odd_case.replace("aREPO", "aRepo").replace("bREPO", "bRepo"),
            text,
        ] {
            kubean.set_mirrors("filesRepo: between").await?;
            kubean.await_field(LATEST, FILES, "between").await?;
            kubean.set_mirrors(&form).await?;
            kubean.await_field(LATEST, "/spec/localService", expected.clone()).await?;
        }
    }
    kubean
        .await_field_of(
            kinds::LEGACY_MANIFEST,
            "infomanifest-global",
            IMAGE,
            "ghcr.m.daocloud.io/kubean-io/spray-job:v0.2.5",
        )
        .await?;
    await_settled(&kubean, &["--mode=exclusive"]).await
}

async fn we_and_upstream_do_not_fight(bed: &Bed) -> Result<()> {
    let kubean = with_samples(bed, &[]).await?;
    for kind in ["Cluster", "ClusterOperation"] {
        kubean.add_crd(&crd(mc_e2e::Kind(kinds::MANIFEST.0, kind), &json!({}))).await?;
    }
    kubean
        .apply_all(&[config(SYSTEM, "a.test"), artifact_set("extra", Some("2.27"), "v1.31.9")])
        .await?;
    let mut command = bed.command(&PathBuf::from(std::env::var(PEER)?));
    command.args(["--bind-address=127.0.0.1", &format!("--secure-port={}", free_port()?)]);
    let peer = bed.spawn(
        "kubean-operator",
        command.env("KUBECONFIG", kubean.kubeconfig()).env("POD_NAMESPACE", SYSTEM),
    )?;

    // Upstream goes first, and we find nothing to change in what it has done.
    kubean.await_field(LATEST, IMAGE, "a.test/kubean-io/spray-job:v0.35.1").await?;
    until_eq("upstream's work", "", async || {
        let diff = kubean.operator.run(&["diff", "--global=false"]).await?.stdout;
        Ok(Vec::from_iter(diff.lines().filter(|line| {
            line.starts_with("+++ planned") && !line.contains("KubeanInfoManifest")
        }))
        .join("\n"))
    })
    .await?;

    let operator = kubean.operator.start(&[]).await?;
    kubean.delete(kinds::ARTIFACT_SET, "localartifactset-1709796014").await?;
    // Upstream merges the set with a `v` every 15 s, so five of those span two of its 30 s rounds.
    let merges = || peer.logged("since extra").len();
    for more in ["imageRepoScheme: http", ""] {
        kubean.set_mirrors(&format!("{}      {more}", sample("current")?)).await?;

        await_settled(&kubean, &[]).await?;
        let (manifests, writes) =
            (kubean.list(kinds::MANIFEST, "", "").await?, operator.writes("").await?);
        for _ in 0..5 {
            let seen = merges();
            until_eq("upstream's next round", true, async || Ok(merges() >= seen + 2)).await?;
        }
        assert_eq!(operator.writes("").await?, writes);
        let content = |all: Vec<Value>| {
            Vec::from_iter(all.iter().map(|it| json!([it["spec"]["localService"], it["status"]])))
        };
        assert_eq!(content(kubean.list(kinds::MANIFEST, "", "").await?), content(manifests));
    }
    assert_eq!(operator.logged("undoing"), [""; 0]);

    // The way back.
    operator.stop().await?;
    kubean.delete(kinds::MANIFEST, GLOBAL).await?;
    kubean.apply(&config(SYSTEM, "b.test")).await?;

    kubean.delete(kinds::CONFIG_MAP, &format!("{SYSTEM}/kubean-localservice")).await?;
    kubean.await_field(LATEST, IMAGE, "b.test/kubean-io/spray-job:v0.35.1").await
}
