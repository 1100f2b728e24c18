//! What others write stays, and one object that fails or is large holds up no other.

use anyhow::Result;
use mc_e2e::Bed;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::{pod, service};
use tokio::net::TcpListener;

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        keys_of_others_stay_and_those_dropped_from_the_source_go,
        a_service_whose_copy_fails_holds_up_no_pod,
        an_ingress_whose_write_hangs_holds_up_no_other_tenant,
        large_config_maps_take_little_memory,
    ]
}

/// Sets or removes both the label and the annotation `key`.
fn tag(key: &str, value: Option<&str>) -> Value {
    json!({"metadata": {"labels": {key: value}, "annotations": {key: value}}})
}

async fn await_tag(
    cluster: &Cluster,
    kind: Kind<'_>,
    name: &str,
    key: &str,
    value: Option<&str>,
) -> Result<()> {
    for map in ["labels", "annotations"] {
        let pointer = format!("/metadata/{map}/{}", key.replace('/', "~1"));
        cluster.await_field(kind, name, &pointer, value).await?;
    }
    Ok(())
}

async fn keys_of_others_stay_and_those_dropped_from_the_source_go(bed: &Bed) -> Result<()> {
    let values = [
        "--set=extraSyncingResources={ingress},isolation.allowServiceAccountAnnotations={*}",
        "--set=isolation.allowNamespaceMetadata={*}",
    ];
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &values, ["blue"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let down = [
        (kinds::NAMESPACE, kinds::NAMESPACE.object("default", json!({}))),
        (kinds::POD, pod("default/web", json!({}))),
        (kinds::SERVICE, service("default/web", json!({}))),
        (kinds::ENDPOINTS, endpoints("default/web", &["192.0.2.1"])),
        (kinds::CONFIG_MAP, config_map("default/web", "a")),
        (kinds::SECRET, kinds::SECRET.object("default/web", json!({}))),
        (kinds::SERVICE_ACCOUNT, kinds::SERVICE_ACCOUNT.object("default/web", json!({}))),
        (CLAIM, claim("default/web", json!({}))),
        (INGRESS, ingress("default/web", "web.test")),
    ];
    // Each has the cluster and key of a source, and those of its copy.
    let mut pairs = Vec::new();
    for (kind, object) in down {
        blue.apply(&object).await?;
        let key = if kind.1 == "Namespace" { "default" } else { "default/web" };
        pairs.push((kind, "ours", (&blue, key), (&super_cluster.cluster, format!("blue-{key}"))));
    }
    super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    let public = json!({"metadata": {"labels": {PUBLIC: "true"}}, "provisioner": "disks.test"});
    super_cluster.apply(&STORAGE_CLASS.object("fast", public)).await?;
    pairs.push((STORAGE_CLASS, "ours", (&super_cluster, "fast"), (&blue, "fast".to_owned())));
    for kind in [kinds::POD, kinds::SERVICE] {
        pairs.push((
            kind,
            "net.test/ours",
            (&super_cluster, "blue-default/web"),
            (&blue, "default/web".to_owned()),
        ));
    }

    for (kind, key, (source, name), (cluster, copy)) in &pairs {
        let theirs = key.replace("ours", "theirs");
        cluster.await_object(*kind, copy).await?;
        cluster.patch(*kind, copy, tag(&theirs, Some("1"))).await?;
        source.patch(*kind, name, tag(key, Some("1"))).await?;
        await_tag(cluster, *kind, copy, key, Some("1")).await?;
        source.patch(*kind, name, tag(key, None)).await?;
        await_tag(cluster, *kind, copy, key, None).await?;
    }
    // This patch is made from a live read.
    blue.apply(&config_map("default/web", "b")).await?;
    super_cluster.await_field(kinds::CONFIG_MAP, "blue-default/web", "/data/value", "b").await?;
    await_rest(&operator).await?;
    for (kind, key, _, (cluster, copy)) in &pairs {
        await_tag(cluster, *kind, copy, &key.replace("ours", "theirs"), Some("1")).await?;
    }
    Ok(())
}

/// Has the super cluster ask `listener` before it creates one of `resources` with the label `vetted`.
async fn add_webhook(
    super_cluster: &SuperCluster,
    resources: &str,
    listener: &TcpListener,
) -> Result<()> {
    let webhook = json!({
        "name": "vetting.admission.test",
        "clientConfig": {"url": format!("https://{}", listener.local_addr()?)},
        "rules": [{"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resources]}],
        "objectSelector": {"matchLabels": {"vetted": "true"}},
        "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
    });
    super_cluster
        .apply(&kinds::VALIDATING_WEBHOOKS.object("vetting", json!({"webhooks": [webhook]})))
        .await
        .map(drop)
}

fn vetted(mut object: Value) -> Value {
    object["metadata"]["labels"] = json!({"vetted": "true"});
    object
}

async fn a_service_whose_copy_fails_holds_up_no_pod(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    // A webhook that hangs up makes a 500, as node ports that are used up do.
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    add_webhook(&super_cluster, "services", &listener).await?;
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let _operator = super_cluster.operator.start(&[]).await?;
    super_cluster.await_object(kinds::SERVICE, "blue-default/kubernetes").await?;

    blue.apply(&vetted(service("default/failing", json!({})))).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.await_object(kinds::POD, "blue-default/web").await?;
    blue.await_warning("default", "could not make its copy").await?;
    assert!(!super_cluster.has(kinds::SERVICE, "blue-default/failing").await?);
    Ok(())
}

async fn an_ingress_whose_write_hangs_holds_up_no_other_tenant(bed: &Bed) -> Result<()> {
    let values = ["--set=extraSyncingResources={ingress}"];
    let (super_cluster, [blue, green]) =
        SuperCluster::with_tenants(bed, &values, ["blue", "green"]).await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    add_webhook(&super_cluster, "ingresses", &listener).await?;
    let operator = super_cluster.operator.start(&["--workers=3", "--workers-per-tenant=2"]).await?;
    super_cluster.await_settled(&["--extra-syncing-resources=ingress"]).await?;

    blue.apply(&vetted(ingress("default/slow", "slow.test"))).await?;
    let _unanswered = listener.accept().await?;
    green.apply(&ingress("default/rival", "slow.test")).await?;
    for name in ["a", "b", "c"] {
        green.apply(&ingress(&format!("default/{name}"), &format!("{name}.test"))).await?;
    }
    super_cluster.await_object(INGRESS, "green-default/c").await?;
    let failed = operator.writes(r#"kind="Ingress",result="error""#).await?;
    assert_eq!(failed, 0.0, "blue's write should still hang");
    assert!(!super_cluster.has(INGRESS, "green-default/rival").await?);
    Ok(())
}

async fn large_config_maps_take_little_memory(bed: &Bed) -> Result<()> {
    const COUNT: usize = 100;
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let flags = ["--leader-elect=false"];
    let operator = super_cluster.operator.start(&flags).await?;
    super_cluster.await_settled(&[]).await?;
    let without = operator.peak_memory()?;
    operator.stop().await?;

    // An API server writes each bracket as six bytes.
    let value = "<b></b>".repeat(1_000_000 / 7);
    for number in 0..COUNT {
        blue.apply(&config_map(&format!("default/large-{number}"), &value)).await?;
    }
    let cached = async |operator: &Operator| {
        let originals = operator.metric(r#"mc_cache_objects{cache="tenant-configmaps"}"#).await?;
        anyhow::Ok(originals + operator.metric(r#"mc_cache_objects{cache="configmaps"}"#).await?)
    };
    for round in ["copying", "restart"] {
        let operator = super_cluster.operator.spawn(&flags)?;
        // Each step has the patience to itself.
        for goal in (10..=2 * COUNT).step_by(10) {
            mc_e2e::after_heavy_work("more of them", async || {
                let count = cached(&operator).await?;
                anyhow::ensure!(count >= goal as f64, "there are {count}, not {goal}");
                Ok(())
            })
            .await?;
        }
        blue.apply(&config_map("default/probe", round)).await?;
        super_cluster
            .await_field(kinds::CONFIG_MAP, "blue-default/probe", "/data/value", round)
            .await?;
        let more = operator.peak_memory()? - without;
        eprintln!("{round}: {more:.0} MiB more than the {without:.0} MiB without them");
        assert!(more < 128.0, "{round} took {more:.0} MiB more");
        operator.stop().await?;
    }
    Ok(())
}
