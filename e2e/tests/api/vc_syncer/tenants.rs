//! Tenants come and go, and are split between syncers.

use anyhow::Result;
use data_encoding::BASE64;
use mc_e2e::vc_syncer::objects::{attachment, binding, node, pod, virtual_cluster};
use mc_e2e::vc_syncer::{SuperCluster, tenant};
use mc_e2e::{Bed, ClusterOptions, until_eq};
use rustix::process::Signal;

use super::*;

const CAS: &str = "vc-manager/vn-agent-tenants-v1";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_tenant_follows_its_phase_and_its_kubeconfig_and_is_cleaned_up,
        a_tenant_has_one_connection_whose_loss_is_no_outage,
        a_kubeconfig_of_the_wrong_cluster_deletes_nothing,
        a_refused_object_that_goes_while_its_tenant_is_away_is_forgotten,
        syncers_that_split_the_tenants_leave_each_others_alone,
        virtual_clusters_may_live_in_another_cluster,
    ]
}

async fn await_sync(
    super_cluster: &Cluster,
    tenant: &Cluster,
    key: &str,
    value: &str,
) -> Result<()> {
    tenant.apply(&config_map("default/probe", value)).await?;
    super_cluster
        .await_field(kinds::CONFIG_MAP, &format!("{key}-default/probe"), "/data/value", value)
        .await
}

async fn a_tenant_has_one_connection_whose_loss_is_no_outage(bed: &Bed) -> Result<()> {
    let (super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let port = blue.server().0.parse::<axum::http::Uri>()?.port_u16().unwrap();
    // On a busy machine, the pause below outlasts a lease.
    let operator = super_cluster.operator.start(&[OFTEN[0], "--leader-elect=false"]).await?;
    await_sync(&super_cluster, &blue, "blue", "before").await?;
    await_rest(&operator).await?;
    assert_eq!(operator.connections_to(port)?, 1);

    blue.signal_api_server(Signal::STOP)?;
    until_eq("a call to be in flight", true, async || has_unread_data(port)).await?;
    operator.signal(Signal::STOP)?;
    blue.restart_api_server(async { Ok(()) }).await?;
    operator.signal(Signal::CONT)?;
    await_sync(&super_cluster, &blue, "blue", "after").await?;
    until_eq("one connection", 1, async || operator.connections_to(port)).await?;
    assert_eq!(operator.logged("is not synced"), [""; 0]);
    let events = super_cluster.list(kinds::EVENT, "default", "").await?;
    assert!(events.iter().all(|event| event["reason"] != "ClusterUnHealth"), "{events:#?}");
    Ok(())
}

/// Whether the server on `port` has received data that it has not read.
fn has_unread_data(port: u16) -> Result<bool> {
    Ok(std::fs::read_to_string("/proc/net/tcp")?.lines().any(|line| {
        matches!(Vec::from_iter(line.split_whitespace())[..], [_, local, _, "01", queues, ..]
            if local.ends_with(&format!(":{port:04X}")) && !queues.ends_with(":00000000"))
    }))
}

async fn a_tenant_follows_its_phase_and_its_kubeconfig_and_is_cleaned_up(bed: &Bed) -> Result<()> {
    let (super_cluster, blue) = tokio::try_join!(
        SuperCluster::start(bed, &[]),
        tenant(bed, "blue", ClusterOptions::default())
    )?;
    let operator = super_cluster.operator.start(&[]).await?;
    let (kubeconfig, name) = (std::fs::read_to_string(blue.kubeconfig())?, "default/shop");
    let set = async |patch| super_cluster.patch(VC, name, patch).await.map(drop);
    let mut pending = virtual_cluster(name, "");
    pending["status"]["phase"] = "Creating".into();
    let uid = super_cluster.apply(&pending).await?["metadata"]["uid"].take();
    let report: Value = serde_json::from_str(
        &super_cluster.operator.run(&["status", "-o", "json"]).await?.success()?,
    )?;
    assert_eq!(report["tenants"][0]["problem"], "waiting for status.phase to be Running");
    let key = report["tenants"][0]["key"].as_str().unwrap();

    set(json!({"metadata": {"annotations": {"tenancy.x-k8s.io/secret.admin-kubeconfig": "capi"}}, "status": {"phase": "Running"}})).await?;
    super_cluster.await_warning("default", &format!("there is no Secret {key}/capi")).await?;
    assert_eq!(operator.probe("/readyz").await?.0, 200);
    let stamps = json!({"tenancy.x-k8s.io/vcrootns": "true", "tenancy.x-k8s.io/vcname": "shop", "tenancy.x-k8s.io/vcnamespace": "default", "tenancy.x-k8s.io/vcuid": uid});
    super_cluster
        .apply(&kinds::NAMESPACE.object(key, json!({"metadata": {"annotations": stamps}})))
        .await?;
    let secret = |text: &str| {
        kinds::SECRET.object(
            &format!("{key}/capi"),
            json!({"data": {"value": BASE64.encode(text.as_bytes())}}),
        )
    };
    super_cluster.apply(&secret(&format!("\u{feff}{}", kubeconfig.replace('\n', "\r\n")))).await?;
    await_sync(&super_cluster, &blue, key, "from a Secret").await?;
    super_cluster
        .await_field(
            kinds::CONFIG_MAP,
            CAS,
            &format!("/data/{key}"),
            blue.server().1.replace('\r', ""),
        )
        .await?;

    super_cluster.apply(&secret("users: [{name: a, user: {token: hunter2")).await?;
    super_cluster.await_warning("default", "the earlier one stays in use").await?;
    set(json!({"status": {"phase": "Updating"}})).await?;
    await_sync(&super_cluster, &blue, key, "still").await?;
    super_cluster
        .apply(&secret(&kubeconfig.replace("\"token\": \"", "\"token\": \"wrong")))
        .await?;
    super_cluster.await_warning("default", "rejects our credentials").await?;
    set(json!({"metadata": {"annotations": {"tenancy.x-k8s.io/admin-kubeconfig": BASE64.encode(kubeconfig.as_bytes())}}})).await?;
    await_sync(&super_cluster, &blue, key, "from an annotation").await?;

    set(json!({"status": {"phase": "Error"}})).await?;
    super_cluster.await_field(kinds::CONFIG_MAP, CAS, "/data", Value::Null).await?;
    assert_eq!(operator.metric(r#"mc_cache_objects{cache="tenant-"#).await?, 0.0);
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, &format!("{key}-default")).await?);
    super_cluster.delete(VC, name).await?;
    for namespace in [key.to_owned(), format!("{key}-default")] {
        await_terminating(&super_cluster, kinds::NAMESPACE, &namespace).await?;
    }
    assert!(
        !operator.log().contains("hunter2")
            && !is_terminating(&super_cluster, kinds::NAMESPACE, "vc-manager").await?
    );
    Ok(())
}

async fn a_kubeconfig_of_the_wrong_cluster_deletes_nothing(bed: &Bed) -> Result<()> {
    let ((super_cluster, [blue]), other) = tokio::try_join!(
        SuperCluster::with_tenants(bed, &[], ["blue"]),
        tenant(bed, "other", ClusterOptions::default())
    )?;
    let attach = async |key, cluster: &Cluster| {
        for object in attachment(key, &std::fs::read_to_string(cluster.kubeconfig())?) {
            super_cluster.apply(&object).await?;
        }
        anyhow::Ok(())
    };
    let operator = super_cluster.operator.start(OFTEN).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    blue.await_field(kinds::POD, "default/web", "/status/phase", "Running").await?;
    super_cluster.await_object(kinds::NAMESPACE, "blue-kube-system").await?;

    attach("mirror", &super_cluster).await?;
    super_cluster.await_warning("mirror", "leads to the super cluster itself").await?;
    attach("twin", &blue).await?;
    super_cluster.await_warning("twin", "under the cluster key blue already").await?;
    attach("blue", &other).await?;
    super_cluster.await_warning("blue", "another control plane than before").await?;
    attach("blue", &blue).await?;
    await_sync(&super_cluster, &blue, "blue", "back").await?;
    super_cluster.patch(VC, "blue/blue", json!({"status": {"clusterNamespace": "twin"}})).await?;
    super_cluster.delete(VC, "twin/twin").await?;
    super_cluster.await_warning("blue", "under the cluster key blue already").await?;

    // A cluster with a node of its own keeps the pods that run there.
    other.apply(&node("metal")).await?;
    other.apply(&pod("default/own", json!({}))).await?;
    other.post(kinds::POD, "default/own", "binding", &binding("own", "metal")).await?;
    attach("other", &other).await?;
    await_sync(&super_cluster, &other, "other", "1").await?;
    await_checks(&operator, 2.0).await?;
    for (cluster, pod) in [
        (&super_cluster.cluster, "blue-default/web"),
        (&blue, "default/web"),
        (&other, "default/own"),
    ] {
        assert!(!is_terminating(cluster, kinds::POD, pod).await?);
    }
    assert!(!is_terminating(&super_cluster, kinds::NAMESPACE, "blue-default").await?);
    assert!(
        !super_cluster.has(kinds::NAMESPACE, "twin-default").await?
            && !super_cluster.has(kinds::NAMESPACE, "mirror-default").await?
    );
    Ok(())
}

async fn a_refused_object_that_goes_while_its_tenant_is_away_is_forgotten(bed: &Bed) -> Result<()> {
    let (super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    // It is held still while an API server starts, which may outlast a lease.
    let operator = super_cluster.operator.start(&[OFTEN[0], "--leader-elect=false"]).await?;
    let await_count =
        async |series, count| until_eq(series, count, async || operator.metric(series).await).await;
    let refused = r#"syncer_checker_missmatch_count{counter_name="MissMatchedSecrets"}"#;
    super_cluster.await_object(kinds::SERVICE_ACCOUNT, "blue-default/default").await?;
    blue.apply(&kinds::SECRET.object("default/vc-token-1", json!({}))).await?;
    blue.await_warning("default", "reserved for pods' tokens").await?;
    await_count(refused, 1.0).await?;

    blue.restart_api_server(async {
        await_count(r#"syncer_virtual_cluster_health{status="health"}"#, 0.0).await?;
        operator.signal(Signal::STOP)
    })
    .await?;
    blue.delete(kinds::SECRET, "default/vc-token-1").await?;
    operator.signal(Signal::CONT)?;
    await_count(refused, 0.0).await
}

async fn syncers_that_split_the_tenants_leave_each_others_alone(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue, green]) =
        SuperCluster::with_tenants(bed, &["--set=tenantSelector=shard=a"], ["blue", "green"])
            .await?;
    let label = async |name: &str, shard| {
        super_cluster
            .patch(VC, &format!("{name}/{name}"), json!({"metadata": {"labels": {"shard": shard}}}))
            .await
    };
    tokio::try_join!(label("blue", "a"), label("green", "b"))?;
    let (first, second) = (
        super_cluster.operator.start(OFTEN).await?,
        super_cluster.operator.start(&["--tenant-selector=shard=b"]).await?,
    );
    tokio::try_join!(
        await_sync(&super_cluster, &blue, "blue", "1"),
        await_sync(&super_cluster, &green, "green", "1")
    )?;
    assert_eq!((first.logged("green"), second.logged("blue")), (vec![], vec![]));

    second.stop().await?;
    green.delete(kinds::CONFIG_MAP, "default/probe").await?;
    await_checks(&first, 3.0).await?;
    assert!(
        super_cluster.has(kinds::CONFIG_MAP, "green-default/probe").await?
            && !is_terminating(&super_cluster, kinds::NAMESPACE, "green-default").await?
    );
    until_eq("both CAs", 2, async || {
        Ok(super_cluster.get(kinds::CONFIG_MAP, CAS).await?["data"].as_object().unwrap().len())
    })
    .await?;
    label("green", "a").await?;
    super_cluster.await_absence(kinds::CONFIG_MAP, "green-default/probe").await?;

    // The finalizer of one that has no Namespaces here is that of another super cluster's syncer.
    let [.., mut elsewhere] = attachment("red", "");
    elsewhere["metadata"]["namespace"] = "default".into();
    elsewhere["metadata"]["finalizers"] =
        super_cluster.get(VC, "blue/blue").await?["metadata"]["finalizers"].take();
    super_cluster.apply(&elsewhere).await?;
    super_cluster.delete(VC, "default/red").await?;
    await_checks(&first, 3.0).await?;
    assert!(is_terminating(&super_cluster, VC, "default/red").await?);
    Ok(())
}

async fn virtual_clusters_may_live_in_another_cluster(bed: &Bed) -> Result<()> {
    let options = ClusterOptions::default();
    let (super_cluster, meta, blue) = tokio::try_join!(
        SuperCluster::start(bed, &[]),
        Cluster::start(bed, "meta", options),
        tenant(bed, "blue", options)
    )?;
    let meta = SuperCluster::on(meta, &[]).await?;
    for object in attachment("blue", &std::fs::read_to_string(blue.kubeconfig())?) {
        meta.apply(&object).await?;
    }
    let file = |of: &SuperCluster| of.operator.variables["KUBECONFIG"].display().to_string();
    let in_super = super_cluster
        .operator
        .start(&[&format!("--meta-cluster-kubeconfig={}", file(&meta))])
        .await?;
    await_sync(&super_cluster, &blue, "blue", "1").await?;
    in_super.stop().await?;

    let _in_meta = meta
        .operator
        .start(&[
            "--deployment-on-meta",
            &format!("--super-master-kubeconfig={}", file(&super_cluster)),
        ])
        .await?;
    await_sync(&super_cluster, &blue, "blue", "2").await?;
    assert!(
        meta.has(kinds::LEASE, "vc-manager/vc-syncer-leaderelection-lock").await?
            && !meta.has(kinds::NAMESPACE, "blue-default").await?
    );
    Ok(())
}
