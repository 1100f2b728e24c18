use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;

use super::Scenario;
use crate::bed::shell_words;
use crate::programs::{Program, find};
use crate::{Bed, Process, free_port, run};

/// A cluster with nodes. It is reached only through kubectl and Helm, since its API server may
/// be in another network namespace.
pub struct NodeCluster {
    /// The provider's name for it.
    pub name: String,
    bed: Bed,
    kubeconfig: PathBuf,
    /// The command prefix that runs a client where it can reach the API server. It may be empty.
    gateway: Vec<OsString>,
}

impl NodeCluster {
    /// The cluster of `kubeconfig`. Each client is run with `gateway` before it.
    pub fn new(bed: &Bed, name: &str, kubeconfig: &Path, gateway: Vec<OsString>) -> Self {
        Self { name: name.to_owned(), bed: bed.clone(), kubeconfig: kubeconfig.to_owned(), gateway }
    }

    /// The same cluster, with its clients and clean-up in another bed.
    pub(super) fn in_bed(&self, bed: &Bed) -> Self {
        Self::new(bed, &self.name, &self.kubeconfig, self.gateway.clone())
    }

    /// Another cluster, which is reached from where this one is.
    pub fn beside(&self, name: &str, kubeconfig: &Path) -> Self {
        Self::new(&self.bed, name, kubeconfig, self.gateway.clone())
    }

    /// Has kubectl forward a free port of loopback to `port` of `target`, for as long as the
    /// process is kept. Returns that port too.
    pub async fn forward(
        &self,
        namespace: &str,
        target: &str,
        port: u16,
    ) -> Result<(Process, u16)> {
        let (mut relay, local) = (self.play("relay")?, free_port()?);
        relay
            .args([&local.to_string(), "--"])
            .args(&self.words(Program::Kubectl)?[self.gateway.len()..]);
        relay.args([
            "-n",
            namespace,
            "port-forward",
            "--address=127.0.0.1",
            target,
            &format!(":{port}"),
        ]);
        let process = self.bed.spawn(&format!("{}-port-forward", self.name), &mut relay)?;
        let is_listening =
            async || process.stdout().find("Forwarding").map(drop).context("it is not listening");
        process.await_start(is_listening).await?;
        Ok((process, local))
    }

    /// The body of a GET to a `port` that `forward` has returned.
    pub async fn get_forwarded(&self, port: u16) -> Result<String> {
        run(self.play("get")?.arg(format!("http://127.0.0.1:{port}/"))).await?.success()
    }

    /// Whether its clients run in a node's network, where they reach Services' IPs.
    pub(crate) fn runs_clients_on_node(&self) -> bool {
        !self.gateway.is_empty()
    }

    /// A command that runs `program` in the node's network. Only the `node` provider can do that.
    pub(crate) fn on_node(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let (first, rest) = self.gateway.split_first().context("this needs --provider node")?;
        let mut command = self.bed.users_command(first);
        command.args(rest).arg(program);
        Ok(command)
    }

    /// A command that runs `program` where this cluster's clients run, with its kubeconfig.
    pub(crate) fn client(&self, program: &Path) -> Command {
        let mut kubeconfig = OsString::from("KUBECONFIG=");
        kubeconfig.push(&self.kubeconfig);
        let words = [&self.gateway[..], &["env".into(), kubeconfig, program.into()]].concat();
        let mut command = self.bed.users_command(&words[0]);
        command.args(&words[1..]);
        command
    }

    /// The body of a GET from the router between the nodes, which is outside the cluster.
    pub(crate) async fn get_from_outside(&self, url: &str) -> Result<String> {
        let mut shell = self.on_node("sh")?;
        shell.args(["-c", r#"exec nsenter --net="$ROUTER_NETNS" "$0" pod get "$1""#]);
        run(shell.arg(std::env::current_exe()?).arg(url)).await?.success()
    }

    /// Plays one of the [pods' roles](super::pod::Role) where this cluster's clients run.
    fn play(&self, role: &str) -> Result<Command> {
        let words = [&self.gateway[..], &[std::env::current_exe()?.into()]].concat();
        let mut command = self.bed.users_command(&words[0]);
        command.args(&words[1..]).args(["pod", role]);
        Ok(command)
    }

    pub(crate) fn bed(&self) -> &Bed {
        &self.bed
    }

    pub(crate) fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Runs kubectl with `line`, which is split at white space, and returns its output.
    pub async fn kubectl(&self, line: &str) -> Result<String> {
        let ran = run(self.command(Program::Kubectl)?.args(line.split_whitespace())).await?;
        ran.success().with_context(|| format!("kubectl {line}, in {}", self.name))
    }

    /// Like `kubectl`, but runs in the background for as long as the process is kept.
    pub fn spawn_kubectl(&self, line: &str) -> Result<Process> {
        let mut kubectl = self.command(Program::Kubectl)?;
        self.bed.spawn(&format!("{}-kubectl", self.name), kubectl.args(line.split_whitespace()))
    }

    /// The JSON of `kubectl get` with `line`.
    pub async fn get(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get {line} --output=json")).await?)?)
    }

    /// Creates or updates `objects`.
    pub async fn apply(&self, objects: &[Value]) -> Result<()> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let list = File::open(
            self.bed.write(&format!("objects-{:x}.json", fastrand::u64(..)), list.to_string())?,
        )?;
        let mut kubectl = self.command(Program::Kubectl)?;
        run(kubectl.args(["apply", "--filename=-"]).stdin(list)).await?.success().map(drop)
    }

    /// Runs Helm, and returns its output.
    pub async fn helm(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        let ran = run(self.command(Program::Helm)?.args(args)).await?;
        ran.success().with_context(|| format!("helm, in {}", self.name))
    }

    /// Registers a kubectl command to run when the bed is torn down, for a cluster that outlives
    /// it.
    pub fn clean_up_with(&self, line: &str) -> Result<()> {
        let mut words = self.words(Program::Kubectl)?;
        words.extend(line.split_whitespace().map(Into::into));
        self.bed.at_exit(&words)
    }

    /// Fails if the cluster has any of what `scenario` would make, and later remove.
    pub(super) async fn ensure_vacant(&self, scenario: &Scenario) -> Result<()> {
        let mut found = String::new();
        for (kind, names) in [("crds", scenario.crds), ("namespaces", scenario.namespaces)] {
            for name in names {
                let get = format!("get {kind} {name} --ignore-not-found --output");
                // The scenario before may have left it terminating.
                let deleted_at = format!("{get}=jsonpath={{.metadata.deletionTimestamp}}");
                if !self.kubectl(&deleted_at).await?.is_empty() {
                    self.kubectl(&format!("wait --for=delete {kind} {name} --timeout=2m")).await?;
                }
                found += &self.kubectl(&format!("{get}=name")).await?;
            }
        }
        ensure!(
            found.is_empty(),
            "{} is left alone, since it has these already:\n{found}",
            self.name
        );
        Ok(())
    }

    /// Saves the pod logs, Events and objects of `scenario` in `folder`, and no Secret.
    pub(super) async fn save_evidence(&self, scenario: &Scenario, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let mut dump = self.command(Program::Kubectl)?;
        dump.args([
            "cluster-info",
            "dump",
            "--output=yaml",
            "--namespaces",
            &scenario.namespaces.join(","),
        ]);
        // Ignore the exit code, so that one unavailable log does not stop the rest from being
        // saved.
        fs::write(
            folder.join("dump.log"),
            run(dump.arg("--output-directory").arg(folder)).await?.stderr,
        )?;
        for kind in scenario.crds.iter().chain(&["endpointslices", "leases"]) {
            for namespace in scenario.namespaces {
                let objects =
                    self.kubectl(&format!("-n {namespace} get {kind} --output=yaml")).await;
                let objects = objects.unwrap_or_else(|error| format!("# {error:#}"));
                fs::write(folder.join(format!("{namespace}-{kind}.yaml")), objects)?;
            }
        }
        Ok(())
    }

    /// How a shell runs `program` against this cluster.
    pub(super) fn shell_line(&self, program: Program) -> Result<String> {
        Ok(shell_words(&self.words(program)?))
    }

    pub(crate) fn command(&self, program: Program) -> Result<Command> {
        let words = self.words(program)?;
        let mut command = self.bed.users_command(&words[0]);
        command.args(&words[1..]);
        Ok(command)
    }

    /// The command line that runs `program` against this cluster. `--kubeconfig` overrides
    /// `$KUBECONFIG`, but Helm's own variables override the flag, so they are unset.
    fn words(&self, program: Program) -> Result<Vec<OsString>> {
        let mut words = [&self.gateway[..], &["env".into()]].concat();
        if program == Program::Helm {
            for variable in ["APISERVER", "CONTEXT", "TOKEN", "ASUSER", "ASGROUPS", "CAFILE"] {
                words.extend(["-u".into(), format!("HELM_KUBE{variable}").into()]);
            }
        }
        words.extend([
            find(program)?.into(),
            "--kubeconfig".into(),
            self.kubeconfig.clone().into(),
        ]);
        Ok(words)
    }
}
