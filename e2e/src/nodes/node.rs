//! The `node` provider: `node-cluster.sh`, which needs neither a container engine nor a registry.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::NodeCluster;
use crate::programs::{Program, find};
use crate::{Bed, run};

pub(super) struct Node {
    bed: Bed,
    programs: PathBuf,
    state: PathBuf,
    /// The script, with its variables.
    script: Vec<OsString>,
}

impl Node {
    pub(super) fn find(bed: &Bed) -> Result<Self> {
        ensure!(
            rustix::process::geteuid().is_root() && Path::new("/sys/fs/cgroup/memory").is_dir(),
            "the node provider needs root and cgroup v1"
        );
        let (programs, state) = (bed.dir().join("bin"), bed.dir().join("nodes"));
        std::fs::create_dir(&state)?;
        let variable =
            |name: &str, value: &Path| OsString::from_iter([name.as_ref(), value.as_os_str()]);
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("node-cluster.sh");
        let script = vec![
            "env".into(),
            variable("K8S_BIN=", &programs),
            variable("BED_STATE=", &state),
            script.into(),
        ];
        Ok(Self { bed: bed.clone(), programs, state, script })
    }

    pub(super) async fn create(&self, count: usize) -> Result<Vec<NodeCluster>> {
        std::fs::create_dir(&self.programs)?;
        for program in Program::CONTROL_PLANE.into_iter().chain(Program::NODE) {
            symlink(find(program)?, self.programs.join(program.name()))?;
        }
        try_join_all((1..=count).map(async |number| {
            let name = format!("node-{number}");
            self.bed.at_exit(&self.words("down", &name))?;
            // Only the scenarios that span clusters send IPv6.
            let has_ipv6 = count > 1 && Path::new("/proc/net/if_inet6").exists();
            let arguments = [number.to_string().into()]
                .into_iter()
                .chain(has_ipv6.then(|| "dual-stack".into()));
            self.run("up", &name, arguments).await?;
            let kubeconfig = self.state.join(&name).join("admin.conf");
            Ok(NodeCluster::new(&self.bed, &name, &kubeconfig, self.words("run", &name)))
        }))
        .await
    }

    pub(super) async fn load(&self, site: &NodeCluster, archive: &Path) -> Result<()> {
        self.run("import", &site.name, [archive.into()]).await
    }

    pub(super) async fn save_logs(&self, folder: &Path) -> Result<()> {
        for node in std::fs::read_dir(&self.state)? {
            let node = node?;
            let copy = folder.join(node.file_name());
            std::fs::create_dir_all(&copy)?;
            let mut cp = self.bed.users_command("cp");
            run(cp.arg("-R").arg(node.path().join("log")).arg(copy.join("node")))
                .await?
                .success()?;
        }
        Ok(())
    }

    fn words(&self, verb: &str, name: &str) -> Vec<OsString> {
        [&self.script[..], &[verb.into(), name.into()]].concat()
    }

    async fn run(
        &self,
        verb: &str,
        name: &str,
        arguments: impl IntoIterator<Item = OsString>,
    ) -> Result<()> {
        let words = self.words(verb, name);
        let ran = run(self.bed.users_command(&words[0]).args(&words[1..]).args(arguments)).await?;
        ran.success().map(drop).with_context(|| {
            format!("cannot {verb} {name}; docs/testbed.md lists the packages that a node needs")
        })
    }
}
