//! The `kind` provider. kind puts all its nodes on one network of the container engine, so a
//! route on each is all that joins their pods.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use serde_json::json;
use tokio::process::Command;

use super::NodeCluster;
use crate::process::run_within;
use crate::{Bed, run};

/// The engines that kind may have chosen.
const ENGINES: [&str; 3] = ["docker", "nerdctl", "podman"];

/// The first run pulls the node image.
const CREATE_TIMEOUT: Duration = Duration::from_secs(900);

/// kind, with a container engine that answers.
pub struct Kind {
    bed: Bed,
    path: OsString,
    program: PathBuf,
    node_image: String,
    /// The clusters that it has made, or begun to.
    made: Mutex<Vec<String>>,
}

impl Kind {
    /// Looks for kind and a container engine in the folders of `path`, or else of `PATH`.
    pub async fn find(bed: &Bed, path: Option<OsString>, node_image: &str) -> Result<Self> {
        let path = path.or(std::env::var_os("PATH")).unwrap_or_default();
        let program =
            which::which_in("kind", Some(&path), ".").ok().context("kind is not on PATH")?;
        let node_image = node_image.to_owned();
        let kind = Self { bed: bed.clone(), path, program, node_image, made: Mutex::default() };
        let listed = run(kind.command(&kind.program).args(["get", "clusters"])).await?;
        listed.success().context("kind has no container engine")?;
        Ok(kind)
    }

    /// Makes `count` clusters of one node each.
    pub async fn create(&self, count: usize) -> Result<Vec<NodeCluster>> {
        // The names are random, so that clean-up can never delete one of the user's clusters.
        let run_id = format!("{:06x}", fastrand::u32(..1 << 24));
        let mut sites = Vec::new();
        for number in 1..=count {
            sites.push(self.create_one(&format!("mc-e2e-{run_id}-{number}"), number).await?);
        }
        for (to, number) in sites.iter().zip(1..) {
            let address = "get nodes --output=jsonpath={.items[0].status.addresses[?(@.type=='InternalIP')].address}";
            let address = to.kubectl(address).await?;
            for from in sites.iter().filter(|from| from.name != to.name) {
                let node = format!("{}-control-plane", from.name);
                let route = ["ip", "route", "add", &pod_range(number), "via", address.trim()];
                self.exec(&node, &route).await?;
            }
        }
        Ok(sites)
    }

    /// Runs `words` in the container `node`, with whichever engine has it.
    async fn exec(&self, node: &str, words: &[&str]) -> Result<()> {
        for engine in ENGINES {
            if run(self.command(engine).args(["inspect", node]))
                .await
                .is_ok_and(|it| it.code == Some(0))
            {
                return run(self.command(engine).args(["exec", node]).args(words))
                    .await?
                    .success()
                    .map(drop);
            }
        }
        bail!("none of {} has the container {node}", ENGINES.join(", "))
    }

    /// Loads an OCI archive into a cluster's nodes.
    pub async fn load(&self, site: &NodeCluster, archive: &Path) -> Result<()> {
        let mut load = self.command(&self.program);
        load.args(["load", "image-archive", "--name", &site.name]).arg(archive);
        run(&mut load).await?.success().map(drop).context("kind cannot load an image")
    }

    /// Saves the logs of the nodes under `folder`.
    pub async fn save_logs(&self, folder: &Path) -> Result<()> {
        let made = self.made.lock().clone();
        for name in made {
            let mut export = self.command(&self.program);
            export.args(["export", "logs", "--name", &name]).arg(folder.join(&name).join("node"));
            run(&mut export).await?.success().context("kind cannot export logs")?;
        }
        Ok(())
    }

    async fn create_one(&self, name: &str, number: usize) -> Result<NodeCluster> {
        let config = json!({
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "kind": "Cluster",
            "networking": {"podSubnet": pod_range(number), "serviceSubnet": format!("10.{}.0.0/16", 96 + number)},
            // From 1.35 on, the kubelet refuses cgroup v1 by default.
            "kubeadmConfigPatches": ["kind: KubeletConfiguration\nfailCgroupV1: false\n"],
        });
        let config = self.bed.write(&format!("{name}.yaml"), config.to_string())?;
        // Without `--kubeconfig`, kind would edit the user's own kubeconfig.
        let kubeconfig = self.bed.dir().join(format!("{name}.kubeconfig"));
        let cluster: [OsString; 5] = [
            "cluster".into(),
            "--name".into(),
            name.into(),
            "--kubeconfig".into(),
            kubeconfig.clone().into(),
        ];

        let path = OsString::from_iter([OsStr::new("PATH="), &self.path]);
        let delete = ["env".into(), path, self.program.clone().into(), "delete".into()];
        self.bed.at_exit(&[&delete[..], &cluster].concat())?;

        self.made.lock().push(name.to_owned());

        // Nodes that fail to start are retained for their logs, and go with the bed.
        let mut create = self.command(&self.program);
        create
            .arg("create")
            .args(&cluster)
            .args(["--retain", "--image", &self.node_image, "--config"])
            .arg(config);
        let created = run_within(CREATE_TIMEOUT, &mut create).await?;
        created.success().with_context(|| format!("kind cannot create {name}"))?;
        // kind's own `--wait` exits 0 on a timeout, and does not wait for CoreDNS.
        let site = NodeCluster::new(&self.bed, name, &kubeconfig, Vec::new());
        site.kubectl("wait nodes --all --for=condition=Ready --timeout=2m").await?;
        site.kubectl("-n kube-system rollout status deployment/coredns --timeout=2m").await?;
        Ok(site)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.bed.users_command(program);
        command.env("PATH", &self.path);
        command
    }
}

fn pod_range(number: usize) -> String {
    format!("10.{}.0.0/16", 240 + number)
}
