//! A volume's whole life, with csi-driver-host-path and its sidecars. The test plays the kubelet,
//! and uses a volume through the driver's folder for it.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::{Bed, Process};

use super::storage::{
    ATTRIBUTES_CLASS, CLASS, DEFAULT, PHASE, POLICY, await_bound, free, public, set_policy,
};
use super::*;

/// The variable that names a folder with `hostpathplugin`, `csi-provisioner` and `csi-resizer`.
const BINARIES: &str = "CSI_HOST_PATH";

const DRIVER: &str = "hostpath.csi.k8s.io";

const DATA: &str = "default/data";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![&[mc_e2e::Launcher::BINARIES, BINARIES] => a_volume_lives_its_whole_life]
}

struct Storage {
    super_cluster: SuperCluster,
    blue: Cluster,
    green: Cluster,
    volumes: PathBuf,
    _processes: Vec<Process>,
}

async fn a_volume_lives_its_whole_life(bed: &Bed) -> Result<()> {
    let storage = Storage::start(bed).await?;
    let Storage { super_cluster, blue, .. } = &storage;
    let operator = super_cluster.operator.start(OFTEN).await?;

    // Nothing is published yet.
    blue.apply(&claim(DATA, json!({}))).await?;
    let disk = await_bound(super_cluster, blue, DATA).await?;
    fs::write(storage.file(&disk).await?, "precious")?;
    storage.retain_and_claim_again(&disk).await?;

    super_cluster.patch(STORAGE_CLASS, "standard", public()).await?;
    blue.await_object(STORAGE_CLASS, "standard").await?;
    blue.await_field(CLAIM, DATA, CLASS, "standard").await?;
    storage.clone_and_delete().await?;
    storage.expand(&disk).await?;
    storage.modify(&disk).await?;
    storage.change_the_default_class().await?;
    await_rest(&operator).await?;

    blue.delete(CLAIM, DATA).await?;
    super_cluster.await_field(VOLUME, &disk, PHASE, "Released").await?;
    assert_eq!(fs::read_to_string(storage.file(&disk).await?)?, "precious");
    storage.await_deletion(&disk, set_policy(blue, &disk, "Delete")).await?;
    assert!(!super_cluster.has(CLAIM, "green-default/data").await?);
    storage.green.delete(CLAIM, DATA).await?;
    super_cluster.await_settled(&[]).await
}

impl Storage {
    async fn start(bed: &Bed) -> Result<Self> {
        let (super_cluster, [blue, green]) =
            SuperCluster::with_tenants(bed, &[], ["blue", "green"]).await?;
        let controllers = [&*super_cluster, &blue].map(Cluster::run_volume_controllers);
        let mut processes = futures::future::try_join_all(controllers).await?;

        let folder = PathBuf::from(std::env::var(BINARIES)?);
        let (socket, volumes) = (bed.dir().join("csi.sock"), bed.dir().join("volumes"));
        let mut driver = bed.command(&folder.join("hostpathplugin"));
        driver.arg(format!("--endpoint=unix://{}", socket.display()));
        driver.arg("--statedir").arg(&volumes);
        driver.args([
            "--nodeid=node-1",
            "--enable-topology=false",
            "--max-volume-size=10737418240",
        ]);
        driver
            .args(["--enable-controller-modify-volume", "--accepted-mutable-parameter-names=iops"]);
        processes.push(bed.spawn("hostpathplugin", &mut driver)?);
        for name in ["csi-provisioner", "csi-resizer"] {
            let mut sidecar = bed.command(&folder.join(name));
            sidecar.arg("--csi-address").arg(&socket);
            sidecar.arg("--kubeconfig").arg(super_cluster.kubeconfig());
            processes.push(bed.spawn(name, &mut sidecar)?);
        }

        for (name, is_default) in [("standard", "true"), ("fast", "false")] {
            let metadata = json!({"annotations": {DEFAULT: is_default}});
            let class =
                json!({"metadata": metadata, "provisioner": DRIVER, "allowVolumeExpansion": true});
            super_cluster.apply(&STORAGE_CLASS.object(name, class)).await?;
        }
        for (name, parameter) in [("gold", "iops"), ("broken", "unknown")] {
            let mut class = public();
            (class["driverName"], class["parameters"]) = (DRIVER.into(), json!({parameter: "1"}));
            super_cluster.apply(&ATTRIBUTES_CLASS.object(name, class)).await?;
        }
        Ok(Self { super_cluster, blue, green, volumes, _processes: processes })
    }

    /// A file on the volume `name`.
    async fn file(&self, name: &str) -> Result<PathBuf> {
        let volume = self.super_cluster.get(VOLUME, name).await?;
        let handle = volume["spec"]["csi"]["volumeHandle"].as_str().context("it has no handle")?;
        Ok(self.volumes.join(handle).join("file"))
    }

    /// Waits until `cause` has removed the volume `name` from both clusters and from the disk.
    async fn await_deletion(
        &self,
        name: &str,
        cause: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let file = self.file(name).await?;
        assert!(file.exists());
        cause.await?;
        self.super_cluster.await_absence(VOLUME, name).await?;
        assert!(!file.exists());
        self.blue.await_absence(VOLUME, name).await
    }

    async fn retain_and_claim_again(&self, disk: &str) -> Result<()> {
        let Self { super_cluster, blue, green, .. } = self;
        set_policy(blue, disk, "Retain").await?;
        free(blue, DATA, disk).await?;
        blue.await_field(VOLUME, disk, PHASE, "Available").await?;
        super_cluster.await_field(VOLUME, disk, PHASE, "Released").await?;

        green.apply(&claim(DATA, json!({"volumeName": disk}))).await?;
        green.await_warning("default", "spec.volumeName could reach storage").await?;
        assert!(!green.has(VOLUME, disk).await?);

        for (key, spec) in [
            ("default/named", json!({"volumeName": disk, "storageClassName": "standard"})),
            ("default/named", json!({"volumeName": disk})),
            ("kube-public/any", json!({})),
        ] {
            blue.apply(&claim(key, spec)).await?;
            assert_eq!(await_bound(super_cluster, blue, key).await?, disk);
            free(blue, key, disk).await?;
        }
        let reserved = json!({"spec": {"claimRef": {"namespace": "default", "name": "data"}}});
        blue.patch(VOLUME, disk, reserved).await?;
        blue.apply(&claim(DATA, json!({}))).await?;
        assert_eq!(await_bound(super_cluster, blue, DATA).await?, disk);
        assert_eq!(super_cluster.list(VOLUME, "", "").await?.len(), 1);
        blue.await_field(VOLUME, disk, POLICY, "Retain").await
    }

    async fn clone_and_delete(&self) -> Result<()> {
        let Self { super_cluster, blue, .. } = self;
        let source = json!({"dataSource": {"kind": CLAIM.1, "name": "data"}});
        blue.apply(&claim("default/clone", source)).await?;
        let clone = await_bound(super_cluster, blue, "default/clone").await?;
        assert_eq!(fs::read_to_string(self.file(&clone).await?)?, "precious");
        self.await_deletion(&clone, blue.delete(CLAIM, "default/clone")).await
    }

    async fn expand(&self, disk: &str) -> Result<()> {
        const STEP: &str = "/status/allocatedResourceStatuses/storage";
        let Self { super_cluster, blue, .. } = self;
        let request = async |size: &str| {
            blue.patch(CLAIM, DATA, json!({"spec": {"resources": {"requests": {"storage": size}}}}))
                .await
        };
        request("1Ti").await?;
        blue.await_field(CLAIM, DATA, STEP, "ControllerResizeInfeasible").await?;
        blue.await_warning("default", "exceeds maximum allowed").await?;
        request("2Gi").await?;
        blue.await_field(CLAIM, DATA, STEP, "NodeResizePending").await?;
        self.await_condition("FileSystemResizePending").await?;
        blue.await_field(VOLUME, disk, "/spec/capacity/storage", "2Gi").await?;

        let resized = json!({"capacity": {"storage": "2Gi"}, "conditions": null, "allocatedResourceStatuses": null});
        let copy = super_cluster.patch_status(CLAIM, "blue-default/data", resized).await?;
        blue.await_field(CLAIM, DATA, "/status", copy["status"].clone()).await
    }

    async fn modify(&self, disk: &str) -> Result<()> {
        const STEP: &str = "/status/modifyVolumeStatus/status";
        let blue = &self.blue;
        let request = async |class: &str| {
            blue.patch(CLAIM, DATA, json!({"spec": {"volumeAttributesClassName": class}})).await
        };
        blue.await_object(ATTRIBUTES_CLASS, "gold").await?;
        request("broken").await?;
        blue.await_field(CLAIM, DATA, STEP, "Infeasible").await?;
        self.await_condition("ModifyVolumeError").await?;
        request("gold").await?;
        blue.await_field(CLAIM, DATA, "/status/currentVolumeAttributesClassName", "gold").await?;
        blue.await_field(CLAIM, DATA, STEP, Value::Null).await?;
        blue.await_field(VOLUME, disk, "/spec/volumeAttributesClassName", "gold").await
    }

    /// A claim that is made while there is no default class gets the next one.
    async fn change_the_default_class(&self) -> Result<()> {
        let Self { super_cluster, blue, .. } = self;
        let set_default = async |name: &str, value: &str| {
            let mut patch = public();
            patch["metadata"]["annotations"] = json!({DEFAULT: value});
            super_cluster.patch(STORAGE_CLASS, name, patch).await?;
            let pointer = format!("/metadata/annotations/{}", DEFAULT.replace('/', "~1"));
            blue.await_field(STORAGE_CLASS, name, &pointer, value).await
        };
        set_default("standard", "false").await?;
        blue.apply(&claim("default/late", json!({}))).await?;
        super_cluster.await_field(CLAIM, "blue-default/late", PHASE, "Pending").await?;
        set_default("fast", "true").await?;
        let volume = await_bound(super_cluster, blue, "default/late").await?;
        blue.await_field(CLAIM, "default/late", CLASS, "fast").await?;
        blue.await_field(VOLUME, &volume, CLASS, "fast").await
    }

    async fn await_condition(&self, name: &str) -> Result<()> {
        eventually(name, async || {
            let conditions = self.blue.get(CLAIM, DATA).await?["status"]["conditions"].take();
            let mut items = conditions.as_array().into_iter().flatten();
            anyhow::ensure!(items.any(|it| it["type"] == name), "there are {conditions}");
            Ok(())
        })
        .await
    }
}
