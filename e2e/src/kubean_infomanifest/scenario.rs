//! The manifests keep following the mirrors through install, failover and upgrade, and an uninstall
//! leaves them alone.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::objects::{FILES, Generation, mirrors, small_site};
use super::{GLOBAL, OPERATOR};
use crate::nodes::{NodeCluster, NodeEnv, Scenario};
use crate::{Step, kinds, until_eq};

const SYSTEM: &str = "mc-e2e-system";
const RELEASE: &str = "mc-e2e";
const CRDS: &[&str] = &["manifests.kubean.io", "localartifactsets.kubean.io"];

/// The node-tier scenario of kubean-infomanifest.
pub const SCENARIO: Scenario = Scenario {
    name: OPERATOR,
    operators: &[OPERATOR],
    clusters: 1,
    namespaces: &[SYSTEM],
    crds: CRDS,
    run: |env| Box::pin(run(env)),
};

async fn run(env: &NodeEnv) -> Result<()> {
    let site = &env.sites[0];
    claim(site).await?;
    let helm = async |verb, values| {
        env.helm(site, verb, OPERATOR, (SYSTEM, RELEASE), &[values]).await?;
        site.kubectl(&format!(
            "-n {SYSTEM} rollout status deployment/{RELEASE}-{OPERATOR} --timeout=2m"
        ))
        .await
    };

    let step = Step::begin("helm install --wait, with two replicas");
    helm("install", "--set=replicas=2").await?;
    move_mirrors(site, "http://first.test").await?;
    let status = site
        .kubectl(&format!("-n {SYSTEM} exec deployment/{RELEASE}-{OPERATOR} -- /operator status"))
        .await?;
    ensure!(status.contains("manifest-global, a copy of manifest-v0-35-1"), "status says {status}");
    step.end("every manifest has the mirrors, and `status` in the pod shows the global");

    let step = Step::begin("Delete the leader's pod");
    site.delete_leader_pod(SYSTEM, OPERATOR).await?;
    move_mirrors(site, "http://second.test").await?;
    step.end("another replica leads, and the manifests follow an edit");

    let step = Step::begin("helm upgrade --wait, to exclusive mode");
    helm("upgrade", "--set=replicas=2,mode=exclusive").await?;
    move_mirrors(site, "http://third.test").await?;
    step.end("they follow another");

    let step = Step::begin("helm uninstall");
    let before = site.get(&format!("manifest {GLOBAL}")).await?;
    site.uninstall(SYSTEM, RELEASE).await?;
    ensure!(site.get(&format!("manifest {GLOBAL}")).await? == before, "the global has changed");
    step.end("the manifests are as they were");
    Ok(())
}

async fn claim(site: &NodeCluster) -> Result<()> {
    let crds = CRDS.join(" ");
    site.clean_up_with(&format!("delete crds {crds} --ignore-not-found --timeout=60s"))?;
    site.clean_up_with(&format!(
        "delete clusterroles,clusterrolebindings {RELEASE}-{OPERATOR} --ignore-not-found"
    ))?;
    site.clean_up_with(&format!(
        "-n default delete roles,rolebindings {RELEASE}-{OPERATOR}-configmaps --ignore-not-found"
    ))?;
    site.clean_up_with(&format!("delete namespace {SYSTEM} --ignore-not-found --wait=false"))?;
    let restricted =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    site.apply(&[kinds::NAMESPACE.object(SYSTEM, restricted)]).await?;
    site.apply(&Generation::Today.crds()?).await?;
    site.kubectl(&format!("wait --for=condition=Established crds {crds}")).await?;
    site.apply(&small_site()).await
}

async fn move_mirrors(site: &NodeCluster, files: &str) -> Result<()> {
    site.apply(&[mirrors(SYSTEM, &format!("filesRepo: {files}"))]).await?;
    until_eq("the mirrors", json!(vec![files; 5]), async || {
        let manifests: Vec<Value> =
            serde_json::from_value(site.get("manifests").await?["items"].take())?;
        Ok(Value::from_iter(manifests.iter().map(|manifest| manifest.pointer(FILES).cloned())))
    })
    .await
}
