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

/// The variable that selects kind's container engine.
const ENGINE: &str = "KIND_EXPERIMENTAL_PROVIDER";

/// The first run pulls the node image.
const CREATE_TIMEOUT: Duration = Duration::from_secs(900);

/// kind, with a container engine that answers.
pub struct Kind {
    bed: Bed,
    path: OsString,
    program: PathBuf,
    engine: String,
    /// The clusters that it has made, or begun to.
    made: Mutex<Vec<String>>,
}

impl Kind {
    /// Looks for kind and a container engine in the folders of `path`, or else of `PATH`.
    pub async fn find(bed: &Bed, path: Option<OsString>) -> Result<Self> {
        let path = path.or(std::env::var_os("PATH")).unwrap_or_default();
        let program =
            which::which_in("kind", Some(&path), ".").ok().context("kind is not on PATH")?;
        let mut kind =
            Self { bed: bed.clone(), path, program, engine: String::new(), made: Mutex::default() };
        let chosen = std::env::var(ENGINE).ok().filter(|engine| !engine.is_empty());
        let engines =
            chosen.as_deref().map_or(vec!["docker", "nerdctl", "podman"], |one| vec![one]);
        for engine in &engines {
            if run(kind.command(engine).arg("info")).await.is_ok_and(|info| info.code == Some(0)) {
                kind.engine = (*engine).to_owned();
                return Ok(kind);
            }
        }
        bail!("kind has no container engine: `info` fails for {}", engines.join(", "))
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
                run(self.command(&self.engine).args(["exec", &node]).args(route))
                    .await?
                    .success()?;
            }
        }
        Ok(sites)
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
        let delete = [
            "env".into(),
            path,
            format!("{ENGINE}={}", self.engine).into(),
            self.program.clone().into(),
            "delete".into(),
        ];
        self.bed.at_exit(&[&delete[..], &cluster].concat())?;

        self.made.lock().push(name.to_owned());

        // Nodes that fail to start are retained for their logs, and go with the bed.
        let mut create = self.command(&self.program);
        create
            .arg("create")
            .args(&cluster)
            .args(["--retain", "--wait", "5m", "--config"])
            .arg(config);
        let created = run_within(CREATE_TIMEOUT, &mut create).await?;
        created.success().with_context(|| format!("kind cannot create {name}"))?;
        Ok(NodeCluster::new(&self.bed, name, &kubeconfig, Vec::new()))
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.bed.users_command(program);
        command.env("PATH", &self.path).env(ENGINE, &self.engine);
        command
    }
}

fn pod_range(number: usize) -> String {
    format!("10.{}.0.0/16", 240 + number)
}
