//! What `status` tells a new user.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::kubean_infomanifest::objects::*;
use mc_e2e::kubean_infomanifest::{GLOBAL, Kubean, SYSTEM};
use mc_e2e::programs::{Program, find};
use mc_e2e::{Bed, kinds, run};
use serde_json::json;

use super::await_settled;
use crate::laptop;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => first_use_gives_what_the_page_shows]
}

/// The first block of this `language` under "First use".
fn block(language: &str) -> Result<&'static str> {
    let page = include_str!("../../../../docs/kubean-infomanifest.md");
    let (_, section) = page.split_once("## First use").context("no such section")?;
    let (_, rest) = section.split_once(&format!("```{language}\n")).context("no such block")?;
    Ok(rest.split("```").next().unwrap_or_default())
}

async fn first_use_gives_what_the_page_shows(bed: &Bed) -> Result<()> {
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    let _operator = kubean.operator.start(&[]).await?;
    let laptop = laptop(&kubean.operator, &kubean);
    let status = async || {
        await_settled(&kubean, &[]).await?;
        laptop.run(&["status"]).await?.success()
    };
    let public = "the job image is in a public registry";
    kubean.apply(&kinds::CONFIG_MAP.object(&format!("{SYSTEM}/kubean-config"), json!({}))).await?;
    kubean.apply(&chart_manifest("v0.35.1")).await?;
    kubean.await_field(GLOBAL, "/spec/kubeanVersion", "v0.35.1").await?;
    let online = status().await?;
    assert!(online.contains("mirrors: none, since there is no ConfigMap"), "{online}");
    assert!(!online.contains(public), "{online}");

    kubean.set_mirrors("filesRepo: a").await?;
    let unused = status().await?;
    assert!(unused.contains("only once an offline package has been loaded"), "{unused}");
    kubean.apply(&artifact_set("offline", Some("master"), "v1.31.9")).await?;
    let air_gapped = status().await?;
    assert!(air_gapped.contains(public), "{air_gapped}");
    for registry in ["ghcr.io", "GHCR.io:443", "docker.io"] {
        let data = json!({"data": {"SPRAY_JOB_IMAGE_REGISTRY": registry}});
        kubean.patch(kinds::CONFIG_MAP, &format!("{SYSTEM}/kubean-config"), data).await?;
        let shown = status().await?;
        assert!(shown.contains(&format!("{registry}/")) && shown.contains(public), "{shown}");
    }

    let kubectl = find(Program::Kubectl)?;
    let script = block("sh")?.replace("kubean-infomanifest status", "");
    let script = format!("kubectl() {{ '{}' \"$@\"; }}\n{script}", kubectl.display());
    let mut shell = bed.command("sh".as_ref());
    run(shell.env("KUBECONFIG", kubean.kubeconfig()).args(["-ec", &script])).await?.success()?;
    let ready = status().await?;
    for line in block("text")?.lines().take(4) {
        assert!(ready.contains(line), "{line} is not in {ready}");
    }
    assert!(!ready.contains(public), "{ready}");
    Ok(())
}
