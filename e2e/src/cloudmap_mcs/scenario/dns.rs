//! Resolves `clusterset.local`. It runs a second CoreDNS from the cluster's own image, so that the
//! cluster's DNS is never changed.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{APP, Steps};
use crate::{Kind, Step, eventually, kinds};

/// The first CoreDNS whose `kubernetes` plugin knows ServiceImports.
const OLDEST: [u32; 3] = [1, 12, 2];

const COREFILE: &str = "
.:53 {
    errors
    kubernetes cluster.local clusterset.local {
        multicluster clusterset.local
    }
}";

pub(super) async fn resolve(Steps { env, west, .. }: &Steps<'_>) -> Result<()> {
    let step = Step::begin("Ask for web.mc-e2e.svc.clusterset.local in west");
    let deployment = "-n kube-system get deployment coredns --ignore-not-found --output=name";
    if west.kubectl(deployment).await?.is_empty() {
        env.skip("DNS: the cluster has no CoreDNS".to_owned());
        return Ok(());
    }
    let about = west.kubectl("-n kube-system exec deployment/coredns -- /coredns -version").await?;
    let name = about.split_whitespace().next().unwrap_or_default();
    let version = name.trim_start_matches("CoreDNS-").split(['.', '-']).take(3).map(str::parse);
    let version: Vec<u32> =
        version.collect::<Result<_, _>>().with_context(|| format!("{about:?} has no version"))?;
    if version[..] < OLDEST[..] {
        env.skip(format!("DNS: the cluster has {name}, and this needs 1.12.2 or later"));
        return Ok(());
    }

    let theirs = west.get("-n kube-system deployment coredns").await?;
    let (key, role) = (&format!("{APP}/dns"), &format!("{APP}-dns"));
    let mut server = env.deployment(key, &["-conf", "/etc/coredns/Corefile"], Some(53));
    let pod = &mut server["spec"]["template"]["spec"];
    pod["serviceAccountName"] = "dns".into();
    pod["volumes"] = json!([{"name": "config", "configMap": {"name": "dns"}}]);
    let container = &mut pod["containers"][0];
    container["image"] = theirs["spec"]["template"]["spec"]["containers"][0]["image"].clone();
    container["volumeMounts"] = json!([{"name": "config", "mountPath": "/etc/coredns"}]);
    let rule = |group, resources| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
    let rules = [
        rule("", json!(["namespaces", "services"])),
        rule("discovery.k8s.io", json!(["endpointslices"])),
        rule("multicluster.x-k8s.io", json!(["serviceimports"])),
    ];
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": "dns", "namespace": APP}],
    });
    west.apply(&[
        kinds::SERVICE_ACCOUNT.object(key, json!({})),
        kinds::CLUSTER_ROLE.object(role, json!({"rules": rules})),
        Kind(kinds::CLUSTER_ROLE.0, "ClusterRoleBinding").object(role, binding),
        Kind("v1", "ConfigMap").object(key, json!({"data": {"Corefile": COREFILE}})),
        server,
    ])
    .await?;
    let address = west.await_pods(APP, "dns", 1).await?[0]["status"]["podIP"].take();

    let mut asker = env.deployment(&format!("{APP}/asker"), &["pod", "serve"], None);
    asker["spec"]["template"]["spec"]["dnsPolicy"] = "None".into();
    asker["spec"]["template"]["spec"]["dnsConfig"] = json!({"nameservers": [address]});
    west.apply(&[asker]).await?;
    west.await_pods(APP, "asker", 1).await?;
    let ask = format!(
        "-n {APP} exec deployment/asker -- /operator pod get http://web.{APP}.svc.clusterset.local/"
    );
    let answer = eventually("an answer by name", async || west.kubectl(&ask).await).await?;
    ensure!(answer.starts_with("web-"), "the answer is {answer:?}");
    step.end(&format!("{} answers, by way of {name}", answer.trim()));
    Ok(())
}
