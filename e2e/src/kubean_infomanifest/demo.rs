//! A site goes offline, told step by step.

use anyhow::Result;
use serde_json::{Value, json};

use super::objects::*;
use super::{GLOBAL, Kubean, SYSTEM};
use crate::programs::{Program, find};
use crate::step::indent;
use crate::{Bed, Step, kinds};

const MIRRORS: &str = "\
imageRepo:
  kubeImageRepo: mirror.test/registry.k8s.io
imageRepoAuth:
  - {imageRepoAddress: mirror.test, userName: admin, passwordBase64: c2VjcmV0}
filesRepo: http://mirror.test:9000
";

const SHOW: &str = "get manifests -o custom-columns=NAME:.metadata.name,ORIGIN:.metadata.labels.origin,\
                    FILES:.spec.localService.filesRepo,JOB:.status.localAvailable.kubesprayImage,\
                    KUBE:.status.localAvailable.components[0].versionRange";

/// Runs the demo. With `keep` it then leaves the cluster running, and never returns.
pub async fn run(bed: &Bed, keep: bool) -> Result<()> {
    let step = Step::begin("Start a Kubernetes control plane with two of Kubean's manifests");
    let kubean = Kubean::start(bed, &[Generation::Today], &[]).await?;
    kubean.apply_all(&[chart_manifest("v0.34.0"), release_manifest("2.27", "45140b5")]).await?;
    let _operator = kubean.operator.start(&[]).await?;
    kubean.await_field(GLOBAL, IMAGE, "ghcr.m.daocloud.io/kubean-io/spray-job:v0.34.0").await?;
    step.end("kubean-infomanifest runs with its chart's token, and has made the global manifest");
    kubean.show(SYSTEM, SHOW).await?;

    let step =
        Step::begin("Load an offline package, and name the site's registry and these mirrors");
    indent(MIRRORS);
    kubean
        .apply_all(&[
            artifact_set("offline", Some("master"), "v1.31.9"),
            config(SYSTEM, "mirror.test"),
            mirrors(SYSTEM, MIRRORS),
        ])
        .await?;
    kubean.await_field(GLOBAL, FILES, "http://mirror.test:9000").await?;
    kubean.await_field(GLOBAL, IMAGE, "mirror.test/kubean-io/spray-job:v0.34.0").await?;
    step.end("every manifest has the mirrors, and those of the package's release its versions");
    kubean.show(SYSTEM, SHOW).await?;

    let step = Step::begin("Upgrade Kubean, and replace the package with one for another release");
    kubean
        .apply_all(&[chart_manifest("v0.35.1"), artifact_set("newer", Some("2.27"), "v1.32.5")])
        .await?;
    kubean.delete(kinds::ARTIFACT_SET, "offline").await?;
    kubean.await_field(GLOBAL, ON_SITE, Value::Null).await?;
    kubean.await_field("manifest-2.27-45140b5", ON_SITE, json!(["1.32.5"])).await?;
    step.end("the global has followed, and the old package's versions are gone");
    kubean.show(SYSTEM, SHOW).await?;

    let step = Step::begin("Mistype the mirrors, and load a package that fits no manifest");
    kubean
        .apply_all(&[
            mirrors(SYSTEM, "imageRepo: mirror.test"),
            artifact_set("stray", Some("2.28"), "v1.33.1"),
        ])
        .await?;
    kubean.await_warning(SYSTEM, "imageRepo must be a map").await?;
    step.end("both have raised an Event, and the last good mirrors stay");
    println!("\n   $ kubean-infomanifest -n {SYSTEM} status");
    indent(&kubean.operator.run(&["status"]).await?.success()?);

    if keep {
        hand_over(&kubean)?;
        std::future::pending::<()>().await;
    }
    println!("\nDone. To try it yourself: cargo xtask demo kubean-infomanifest --keep");
    Ok(())
}

fn hand_over(kubean: &Kubean) -> Result<()> {
    let (kubectl, operator) = (find(Program::Kubectl)?, kubean.operator.program.display());
    println!(
        "
The cluster stays up. In another terminal:

   export KUBECONFIG='{config}'
   '{kubectl}' -n {SYSTEM} edit configmap kubean-localservice
   '{kubectl}' get events -A
   '{operator}' -n {SYSTEM} status

Ctrl-C stops and removes everything.",
        config = kubean.kubeconfig().display(),
        kubectl = kubectl.display(),
    );
    Ok(())
}
