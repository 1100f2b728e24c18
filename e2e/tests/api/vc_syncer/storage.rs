//! A claim's classes and status, and claiming a retained volume again.

use mc_e2e::Bed;
use mc_e2e::vc_syncer::SuperCluster;
use rustix::process::Signal;

use super::*;

pub(super) const ATTRIBUTES_CLASS: Kind = Kind("storage.k8s.io/v1", "VolumeAttributesClass");

pub(super) const CLASS: &str = "/spec/storageClassName";
pub(super) const PHASE: &str = "/status/phase";
pub(super) const POLICY: &str = "/spec/persistentVolumeReclaimPolicy";
pub(super) const DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_claim_gets_only_public_classes_and_shows_its_copys_status,
        a_retained_volume_goes_to_its_tenants_next_claim,
    ]
}

pub(super) fn public() -> Value {
    json!({"metadata": {"labels": {PUBLIC: "true"}}})
}

pub(super) async fn set_policy(cluster: &Cluster, volume: &str, policy: &str) -> Result<()> {
    let patch = json!({"spec": {"persistentVolumeReclaimPolicy": policy}});
    cluster.patch(VOLUME, volume, patch).await.map(drop)
}

/// Deletes the claim `key`, and clears the `claimRef` of its `volume` once that is released.
pub(super) async fn free(cluster: &Cluster, key: &str, volume: &str) -> Result<()> {
    cluster.delete(CLAIM, key).await?;
    cluster.await_absence(CLAIM, key).await?;
    cluster.await_field(VOLUME, volume, PHASE, "Released").await?;
    cluster.patch(VOLUME, volume, json!({"spec": {"claimRef": null}})).await.map(drop)
}

/// Waits until the tenant's claim `key` and its copy are bound to the same volume, and returns that.
pub(super) async fn await_bound(
    super_cluster: &Cluster,
    tenant: &Cluster,
    key: &str,
) -> Result<String> {
    let copy = format!("{}-{key}", tenant.name);
    let uid = json!(tenant.get(CLAIM, key).await?.pointer(UID));
    super_cluster.await_field(CLAIM, &copy, ORIGINAL_UID, uid).await?;
    super_cluster.await_field(CLAIM, &copy, PHASE, "Bound").await?;
    tenant.await_field(CLAIM, key, PHASE, "Bound").await?;
    let name = super_cluster.get(CLAIM, &copy).await?["spec"]["volumeName"].take();
    assert_eq!(tenant.get(CLAIM, key).await?["spec"]["volumeName"], name);
    Ok(serde_json::from_value(name)?)
}

async fn a_claim_gets_only_public_classes_and_shows_its_copys_status(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    for name in ["standard", "fast"] {
        let class = STORAGE_CLASS.object(name, json!({"provisioner": "csi.test"}));
        super_cluster.apply(&class).await?;
    }
    let gold = json!({"driverName": "csi.test", "parameters": {"iops": "1"}});
    super_cluster.apply(&ATTRIBUTES_CLASS.object("gold", gold)).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;

    // A claim that waits for a default class gets one that is not public, too.
    let (key, copy) = ("default/data", "blue-default/data");
    blue.apply(&claim(key, json!({}))).await?;
    super_cluster
        .await_field(CLAIM, copy, "/spec/selector/matchLabels", json!({PUBLIC: "true"}))
        .await?;
    let default = json!({"metadata": {"annotations": {DEFAULT: "true"}}});
    super_cluster.patch(STORAGE_CLASS, "standard", default).await?;
    await_terminating(&super_cluster, CLAIM, copy).await?;
    super_cluster.patch(CLAIM, copy, json!({"metadata": {"finalizers": null}})).await?;
    super_cluster.await_field(CLAIM, copy, CLASS, "standard").await?;
    super_cluster.patch(STORAGE_CLASS, "standard", public()).await?;
    blue.await_field(CLAIM, key, CLASS, "standard").await?;

    blue.apply(&claim("default/fast", json!({"storageClassName": "fast"}))).await?;
    blue.await_warning("default", "any other needs the syncer's --allow-storage-classes").await?;
    assert!(!super_cluster.has(CLAIM, "blue-default/fast").await?);
    super_cluster.patch(STORAGE_CLASS, "fast", public()).await?;
    super_cluster.await_field(CLAIM, "blue-default/fast", CLASS, "fast").await?;
    super_cluster.patch(STORAGE_CLASS, "fast", json!({"metadata": {"labels": null}})).await?;
    blue.await_warning("default", "the StorageClass fast, which is not public, stays").await?;
    assert!(!is_terminating(&super_cluster, CLAIM, "blue-default/fast").await?);

    for (cluster, key) in [(&*super_cluster, copy), (&blue, key)] {
        cluster.patch_status(CLAIM, key, json!({"phase": "Bound"})).await?;
    }
    blue.patch(CLAIM, key, json!({"spec": {"volumeAttributesClassName": "gold"}})).await?;
    blue.await_warning("default", "the VolumeAttributesClass gold is not public").await?;
    super_cluster.patch(ATTRIBUTES_CLASS, "gold", public()).await?;
    blue.await_field(ATTRIBUTES_CLASS, "gold", "/parameters/iops", "1").await?;
    super_cluster.await_field(CLAIM, copy, "/spec/volumeAttributesClassName", "gold").await?;

    let busy = json!({
        "phase": "Bound",
        "allocatedResources": {"storage": "2Gi"},
        "allocatedResourceStatuses": {"storage": "NodeResizePending"},
        "modifyVolumeStatus": {"targetVolumeAttributesClassName": "gold", "status": "InProgress"},
        "conditions": [{"type": "FileSystemResizePending", "status": "True", "lastProbeTime": null, "lastTransitionTime": "2026-01-01T00:00:00Z"}],
    });
    let done = json!({
        "allocatedResourceStatuses": null, "modifyVolumeStatus": null, "conditions": null,
        "currentVolumeAttributesClassName": "gold",
    });
    for status in [busy, done] {
        let status = super_cluster.patch_status(CLAIM, copy, status).await?["status"].take();
        blue.await_field(CLAIM, key, "/status", status).await?;
    }
    await_rest(&operator).await
}

async fn a_retained_volume_goes_to_its_tenants_next_claim(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let (_binder, tenants_binder) =
        tokio::try_join!(super_cluster.run_volume_controllers(), blue.run_volume_controllers())?;
    let mut disk = volume("disk", &Value::Null);
    disk["metadata"]["labels"] = json!({PUBLIC: "true"});
    super_cluster.apply(&disk).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    blue.apply(&claim("default/first", json!({}))).await?;
    assert_eq!(await_bound(&super_cluster, &blue, "default/first").await?, "disk");

    // Its neighbours wait for any volume, and must never get this one.
    super_cluster.apply(&claim("default/neighbour", json!({}))).await?;
    free(&blue, "default/first", "disk").await?;
    tenants_binder.signal(Signal::STOP)?;
    blue.apply(&claim("default/second", json!({}))).await?;
    let words = "controller manager has yet to bind it to disk";
    blue.await_warning("default", words).await?;
    let status = super_cluster.operator.run(&["status"]).await?.success()?;
    assert!(status.contains(words), "{status}");
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    tenants_binder.signal(Signal::CONT)?;
    assert_eq!(await_bound(&super_cluster, &blue, "default/second").await?, "disk");

    // This claim has a copy before the volume is free.
    blue.apply(&claim("default/third", json!({}))).await?;
    super_cluster.await_object(CLAIM, "blue-default/third").await?;
    free(&blue, "default/second", "disk").await?;
    assert_eq!(await_bound(&super_cluster, &blue, "default/third").await?, "disk");
    assert_eq!(super_cluster.get(CLAIM, "default/neighbour").await?["status"]["phase"], "Pending");
    super_cluster.await_settled(&[]).await
}
