//! The tokens of pods.

use anyhow::Result;
use data_encoding::BASE64;
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::pod;
use mc_e2e::{Bed, Kind, eventually, run, until_eq};

use super::pods::{WEB, start_web};
use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_pods_token_is_its_tenants_and_is_renewed,
        the_default_token_is_kept_for_most_of_a_day_unless_its_account_is_replaced,
        a_pod_gets_its_token_once_its_tenant_stops_refusing_one,
    ]
}

async fn a_pods_token_is_its_tenants_and_is_renewed(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    let vault = json!({"serviceAccountToken": {"path": "t", "audience": "vault", "expirationSeconds": 600}});
    let copy = start_web(
        &super_cluster,
        &blue,
        &pod(WEB, json!({"volumes": [{"name": "vault", "projected": {"sources": [vault]}}]})),
    )
    .await?;
    assert!(!copy["spec"].to_string().contains("\"serviceAccountToken\""), "{copy}");
    let secret =
        format!("blue-default/vc-token-{}", copy.pointer(ORIGINAL_UID).unwrap().as_str().unwrap());
    super_cluster
        .await_field(
            kinds::SECRET,
            &secret,
            "/metadata/ownerReferences/0/uid",
            copy["metadata"]["uid"].clone(),
        )
        .await?;
    // It has its owner from its creation on.
    assert_eq!(operator.writes(r#"kind="Secret",result="ok",verb="patch""#).await?, 0.0);

    let token = async |volume: &str| {
        let data = super_cluster.get(kinds::SECRET, &secret).await?["data"].take();
        let (_, token) =
            data.as_object().unwrap().iter().find(|(key, _)| key.starts_with(volume)).unwrap();
        anyhow::Ok(String::from_utf8(BASE64.decode(token.as_str().unwrap().as_bytes())?)?)
    };
    let whoami = async |cluster: &Cluster, token: &str| {
        run(cluster.tool(Program::Kubectl)?.args(["auth", "whoami", "--token", token])).await
    };
    let first = token("kube-api-access").await?;
    let at_home = whoami(&blue, &first).await?.success()?;
    assert!(
        at_home.contains("system:serviceaccount:default:default") && at_home.contains("[web]"),
        "{at_home}"
    );
    assert!(whoami(&super_cluster, &first).await?.stderr.contains("Unauthorized"));
    assert!(
        whoami(&blue, &token("vault").await?).await?.stderr.contains("Unauthorized"),
        "its audience is another"
    );

    // Up to half of the shorter token's ten minutes.
    let metadata = super_cluster.get(kinds::SECRET, &secret).await?["metadata"].take();
    let time = |text: &Value| humantime::parse_rfc3339(text.as_str().unwrap()).unwrap();
    let kept = time(&metadata["annotations"]["tenancy.x-k8s.io/v1.renew-at"])
        .duration_since(time(&metadata["creationTimestamp"]))?;
    assert!((205..=301).contains(&kept.as_secs()), "{kept:?}");

    // The time comes while the syncer is stopped, and the pod terminates.
    operator.stop().await?;
    blue.delete(kinds::POD, WEB).await?;
    super_cluster.patch(kinds::SECRET, &secret, json!({"metadata": {"annotations": {"tenancy.x-k8s.io/v1.renew-at": metadata["creationTimestamp"]}}})).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    until_eq("a new token", true, async || Ok(token("kube-api-access").await? != first)).await?;
    whoami(&blue, &token("kube-api-access").await?).await?.success()?;
    assert!(!operator.log().contains("eyJ"));
    Ok(())
}

async fn the_default_token_is_kept_for_most_of_a_day_unless_its_account_is_replaced(
    bed: &Bed,
) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    // Only every tenth check looks at all pods, and the test would give up before that.
    let _operator = super_cluster.operator.start(&["--check-interval=10s"]).await?;
    let copy = start_web(&super_cluster, &blue, &pod(WEB, json!({}))).await?;
    let uid = copy.pointer(ORIGINAL_UID).unwrap().as_str().unwrap();
    let name = format!("blue-default/vc-token-{uid}");
    let secret = async || super_cluster.get(kinds::SECRET, &name).await;
    let metadata = eventually("the Secret", secret).await?["metadata"].take();
    let time = |text: &Value| humantime::parse_rfc3339(text.as_str().unwrap()).unwrap();
    let kept = time(&metadata["annotations"]["tenancy.x-k8s.io/v1.renew-at"])
        .duration_since(time(&metadata["creationTimestamp"]))?;
    assert!((17..=24).contains(&(kept.as_secs() / 3600)), "{kept:?}");

    let account = "default/default";
    blue.delete(kinds::SERVICE_ACCOUNT, account).await?;
    let uid =
        blue.apply(&kinds::SERVICE_ACCOUNT.object(account, json!({}))).await?["metadata"]["uid"]
            .take();
    until_eq("a token of the new account", uid, async || {
        let data = secret().await?["data"].take();
        let token = data.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        let token = String::from_utf8(BASE64.decode(token.as_bytes())?)?;
        let claims =
            data_encoding::BASE64URL_NOPAD.decode(token.split('.').nth(1).unwrap().as_bytes())?;
        Ok(serde_json::from_slice::<Value>(&claims)?["kubernetes.io"]["serviceaccount"]["uid"]
            .take())
    })
    .await
}

async fn a_pod_gets_its_token_once_its_tenant_stops_refusing_one(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let _operator = super_cluster.operator.start(OFTEN).await?;
    let rules = json!([{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["serviceaccounts/token", "podtemplates"]}]);
    let template = json!({"template": {"spec": {"containers": [{"name": "a", "image": "a"}]}}});
    let forbidden = async || {
        let name = format!("default/t{}", fastrand::u32(..));
        blue.apply(&Kind("v1", "PodTemplate").object(&name, template.clone())).await
    };
    crate::admit_only(&blue, (&rules, "false"), forbidden).await?;
    let original = blue.apply(&pod(WEB, json!({}))).await?;
    blue.await_warning("default", "it is frozen").await?;

    let name = format!("blue-default/vc-token-{}", original["metadata"]["uid"].as_str().unwrap());
    assert!(!super_cluster.has(kinds::SECRET, &name).await?);
    blue.delete(crate::POLICY_BINDING, "frozen").await?;
    let secret = super_cluster.await_object(kinds::SECRET, &name).await?;
    let copy = super_cluster.get(kinds::POD, "blue-default/web").await?;
    assert_eq!(secret["metadata"]["ownerReferences"][0]["uid"], copy["metadata"]["uid"]);
    Ok(())
}
