//! Ours is kept right and cleaned up; what is not ours is never touched.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::{Bed, kinds, until_eq};
use serde_json::json;

use super::crds::east_on_old_crds;
use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        another_clusters_instance_is_never_overwritten,
        imports_and_services_of_others_are_left_alone,
        edits_to_imported_objects_are_undone_and_additions_kept,
        orphans_are_swept_at_start,
        a_changed_identity_moves_everything_along,
    ]
}

async fn another_clusters_instance_is_never_overwritten(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    let id = from_upstream(&set, WEB, "north", "10.1.0.1", &[])?;
    let operator = east.operator.start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1", "10.1.0.2"]).await?;

    let message = await_condition(&east, WEB, "Ready", "Failed").await?;
    assert!(message.contains(&id) && message.contains("the cluster north"), "{message}");
    await_instances(&set, WEB, &[&id, "tcp-10_1_0_2-8080"]).await?;
    operator.await_more("mc_reconcile_errors_total{queue=\"export\"}", 2.0).await?;
    assert_said_once(&operator, &id, "pod ranges that do not overlap");
    assert_eq!(set.cloud_map.instances(WEB)[&id], upstream_attributes("north", "10.1.0.1", &[]));

    east.delete(kinds::EXPORT, WEB).await?;
    await_gone(&east, kinds::EXPORT, WEB).await?;
    await_instances(&set, WEB, &[&id]).await
}

async fn imports_and_services_of_others_are_left_alone(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    let spec = json!({"spec": {"type": "Headless", "ports": [{"port": 1}]}});
    let mut theirs = Vec::new();
    for key in ["demo/unexported", "demo/exported"] {
        theirs.push((kinds::IMPORT, east.apply(&kinds::IMPORT.object(key, spec.clone())).await?));
    }
    // It has the name that cls1's export of nginx-hello is given.
    theirs.push((kinds::SERVICE, east.apply(&http_service("demo/imported-9cfu7k5mkr")).await?));
    from_upstream(&set, "demo/exported", "north", "10.3.0.1", &[])?;
    from_upstream(&set, "demo/nginx-hello", "cls1", "10.3.0.2", &[])?;
    // These two hash to one name.
    from_upstream(&set, WEB, "1a", "10.3.0.3", &[])?;
    let web1 = from_upstream(&set, "demo/web1", "a", "10.3.0.4", &[])?;

    let operator = east.operator.start(FAST).await?;
    await_imported(&east, "demo/nginx-hello", &["10.3.0.2"]).await?;
    await_imported(&east, WEB, &["10.3.0.3"]).await?;
    await_imported(&east, "demo/web1", &["10.3.0.4"]).await?;
    assert_ne!(await_ips(&east, WEB).await?, await_ips(&east, "demo/web1").await?);
    assert!(await_events(&east, "ForeignImport").await?[0].contains("demo/exported"));

    // The status is written last.
    await_field(&east, kinds::IMPORT, WEB, "/status/clusters/0/cluster", "1a".into()).await?;
    let web = imported_metadata(&east, WEB, "resourceVersion").await?;
    set.cloud_map.deregister("demo/web1", &web1)?;
    await_gone(&east, kinds::IMPORT, "demo/web1").await?;
    await_polls(&operator).await?;
    assert_eq!(imported_metadata(&east, WEB, "resourceVersion").await?, web);
    for (kind, object) in theirs {
        assert_eq!(east.get(kind, &key_of(&object)).await?, object);
    }
    assert_eq!(east.imported("demo/exported").await?, [""; 0]);
    assert_said_once(&operator, "not importing demo/exported", "delete it");
    Ok(())
}

async fn edits_to_imported_objects_are_undone_and_additions_kept(bed: &Bed) -> Result<()> {
    let (set, east) = east_on_old_crds(bed).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    let _operator = east.operator.start(FAST).await?;
    let ips = await_ips(&east, WEB).await?;
    let service = key_of(&derived_service(&east, WEB, "north").await?);

    let labels = json!({"team": "payments", "multicluster.kubernetes.io/service-name": null});
    let edit = json!({"metadata": {"labels": labels}, "spec": {"ports": [{"port": 1}]}});
    east.patch(kinds::SERVICE, &service, edit).await?;
    await_field(&east, kinds::SERVICE, &service, "/spec/ports/0/port", json!(80)).await?;
    assert_eq!(
        derived_service(&east, WEB, "north").await?["metadata"]["labels"]["team"],
        "payments"
    );

    let slice = east.derived(kinds::SLICE, WEB).await?.remove(0);
    east.delete(kinds::SLICE, &key_of(&slice)).await?;
    await_imported(&east, WEB, &["10.3.0.1"]).await?;

    // No garbage collector runs here, so the new import finds the old Service, and keeps its IP.
    east.delete(kinds::IMPORT, WEB).await?;
    assert_eq!(await_ips(&east, WEB).await?, ips);
    let uid = east.get(kinds::IMPORT, WEB).await?["metadata"]["uid"].take();
    await_field(&east, kinds::SERVICE, &service, "/metadata/ownerReferences/0/uid", uid).await
}

async fn orphans_are_swept_at_start(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_ips(&east, WEB).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    operator.stop().await?;

    east.patch(kinds::EXPORT, WEB, json!({"metadata": {"finalizers": null}})).await?;
    east.delete(kinds::EXPORT, WEB).await?;
    from_upstream(&set, "deleted-namespace/api", "east", "10.1.0.2", &[])?;
    let theirs = from_upstream(&set, "deleted-namespace/api", "north", "10.3.0.1", &[])?;

    let _restarted = east.operator.start(FAST).await?;
    await_instances(&set, WEB, &[]).await?;
    await_instances(&set, RECORDS, &[]).await?;
    await_instances(&set, "deleted-namespace/api", &[&theirs]).await?;
    await_gone(&east, kinds::IMPORT, WEB).await
}

async fn a_changed_identity_moves_everything_along(bed: &Bed) -> Result<()> {
    let (set, east) = east_alone(bed).await?;
    from_upstream(&set, "demo/api", "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1", "10.1.0.2"]).await?;
    let operator = east.operator.start(FAST).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_ips(&east, "demo/api").await?;
    let rename = async |property, value: &str| {
        east.patch(kinds::CLUSTER_PROPERTY, property, json!({"spec": {"value": value}})).await
    };
    let owners = async || {
        let of = |service, cluster: &'static str, clusterset: &'static str| {
            let instances = set.cloud_map.instances(service).into_values();
            instances.map(move |instance| format!("{} {}", instance[cluster], instance[clusterset]))
        };
        let records = of(RECORDS, "CLUSTER_ID", "MCS_CLUSTERSET");
        Ok(Vec::from_iter(records.chain(of(WEB, "CLUSTER_ID", "CLUSTERSET_ID"))))
    };

    // The old id is known only from Cloud Map when it changes between two runs.
    operator.stop().await?;
    rename("cluster.clusterset.k8s.io", "renamed").await?;
    set_pods(&east, WEB, &["10.1.0.1"]).await?;
    let _restarted = east.operator.start(FAST).await?;
    until_eq("the owners", ["renamed demo-set"; 2], owners).await?;
    await_field(&east, kinds::IMPORT, WEB, "/status/clusters", json!([{"cluster": "renamed"}]))
        .await?;

    rename("clusterset.k8s.io", "another").await?;
    until_eq("the owners", ["renamed another"; 2], owners).await?;
    await_gone(&east, kinds::IMPORT, "demo/api").await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await
}
