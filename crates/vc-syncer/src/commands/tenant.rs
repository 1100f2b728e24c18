//! What the commands share: reading a tenant, asking before a loss, and waiting for the syncer.

use std::io::{Write, stderr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Cached, Watch};
use mc_runtime::queue::is_transient;
use mc_runtime::writer::Change;
use mc_runtime::{Runtime, Switch, output};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::api::{self, VirtualClusterInfo, condition, phase};
use crate::cluster::SuperNamespace;
use crate::control_plane::PKI;
use crate::control_plane::pki::Pki;
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::secret::SECRET;
use crate::object::{CachedObject, Object};
use crate::plan::Kind;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub(crate) struct Waiting {
    /// Return only when it is done
    #[arg(long, switch = true)]
    pub wait: bool,

    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Waiting {
    /// For a step that the command's next one depends on.
    pub(super) fn anyway(self) -> Self {
        Self { wait: true, ..self }
    }
}

#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub(crate) struct Consent {
    /// Do not ask
    #[arg(long, short, switch = false)]
    yes: bool,
}

/// The VirtualCluster that a command is about. Every read is live.
pub(super) struct Tenant<'a> {
    pub runtime: &'a Runtime,
    pub key: ObjectKey,
    pub virtual_clusters: Cache<VirtualClusterInfo>,
}

pub(super) fn virtual_clusters(runtime: &Runtime) -> Cache<VirtualClusterInfo> {
    runtime.reader(Watch::all("virtualclusters", api::kind()))
}

impl<'a> Tenant<'a> {
    pub(super) fn new(runtime: &'a Runtime, name: &str) -> Self {
        Self {
            runtime,
            key: ObjectKey::new(runtime.namespace(), name),
            virtual_clusters: virtual_clusters(runtime),
        }
    }

    pub(super) async fn get(&self) -> Result<Cached<VirtualClusterInfo>> {
        if let Some(found) = self.virtual_clusters.fetch(&self.key).await? {
            return Ok(found);
        }
        let all = self.virtual_clusters.fetch_in("").await.unwrap_or_default();
        let hint = match all.iter().find(|it| it.tenant.name == self.key.name) {
            Some(other) => {
                format!("add `--namespace {}` for the one there", other.tenant.namespace)
            }
            None => "`vc-syncer tenant list` shows all".to_owned(),
        };
        bail!("there is no VirtualCluster {}; {hint}", self.key)
    }

    /// Like `get`, for a command that needs the syncer to run the control plane.
    pub(super) async fn get_hosted(&self) -> Result<Cached<VirtualClusterInfo>> {
        let found = self.get().await?;
        ensure!(found.is_hosted(), "somebody else provides the control plane of {}", self.key);
        // Its cluster key could otherwise lead to another tenant's control plane.
        ensure!(
            found.has_cluster_namespace,
            "{} has no control plane yet: {}",
            self.key,
            progress(&found)
        );
        Ok(found)
    }

    pub(super) fn reader(&self, kind: Kind) -> Cache<CachedObject> {
        self.runtime.reader(Watch::all(kind.cache_name, (kind.api)()))
    }

    pub(super) async fn fetch(&self, kind: Kind, key: &ObjectKey) -> Result<Option<Object>> {
        Ok(self.reader(kind).fetch_as(key).await?.map(Object::of_full))
    }

    pub(super) async fn pki(&self, cluster_key: &str) -> Result<Pki> {
        let key = ObjectKey::new(cluster_key, PKI);
        let secret = self.fetch(&SECRET, &key).await?;
        Ok(Pki::of(&secret.with_context(|| format!("there is no Secret {key}"))?.json))
    }

    pub(super) async fn all_namespaces(&self) -> Result<Vec<Cached<SuperNamespace>>> {
        Ok(self.runtime.reader(Watch::all("namespaces", (NAMESPACE.api)())).fetch_in("").await?)
    }

    /// The objects in all of its super Namespaces.
    pub(super) async fn list(&self, kind: Kind) -> Result<Vec<Object>> {
        let mut all = Vec::new();
        for namespace in self.all_namespaces().await?.iter().filter(|it| it.owner == self.key) {
            let listed = self.reader(kind).fetch_in(&namespace.target.key.name).await?;
            all.extend(listed.iter().map(Object::of));
        }
        Ok(all)
    }

    pub(super) async fn patch(&self, patch: Value) -> Result<()> {
        let mut tries = 0..20;
        loop {
            let change = Change::Patch(self.get().await?.target, patch.clone());
            match self.runtime.writer().apply(&self.virtual_clusters, change).await {
                // The syncer has just written its status.
                Err(error) if is_transient(&error) && tries.next().is_some() => {
                    sleep(POLL_INTERVAL).await
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Prints what is at stake, and fails unless the user agrees.
    pub(super) async fn confirm(&self, consent: Consent, warning: &str) -> Result<()> {
        output::print(warning);
        let (name, is_given) = (&self.key.name, consent.yes || self.runtime.writer().is_dry_run());
        let is_given =
            is_given || output::confirm(&format!("Type {name} to go on: "), name).await?;
        ensure!(is_given, "nothing was changed; type the tenant's name, or pass --yes");
        Ok(())
    }

    /// Prints what `pending` returns whenever that changes, until it returns `None`. Returns whether it
    /// has waited.
    pub(super) async fn wait(
        &self,
        waiting: Waiting,
        pending: impl AsyncFn() -> Result<Option<String>>,
    ) -> Result<bool> {
        if !waiting.wait || self.runtime.writer().is_dry_run() {
            return Ok(false);
        }
        let (began, mut last) = (Instant::now(), String::new());
        while let Some(why) = pending().await? {
            if why != last {
                let _ = writeln!(
                    stderr(),
                    "{:4} s  {}",
                    began.elapsed().as_secs(),
                    output::one_line(&why)
                );
                last = why;
            }
            ensure!(
                began.elapsed() < waiting.timeout,
                "gave up waiting for {}, and undid nothing: {last}",
                self.key
            );
            sleep(POLL_INTERVAL).await;
        }
        Ok(true)
    }
}

/// What keeps a tenant from being ready, if anything does.
pub(super) fn pending(found: &VirtualClusterInfo) -> Option<String> {
    let holds = |kind| found.condition(kind).is_some_and(|it| it.status == "True");
    let is_ready = found.phase == phase::RUNNING
        && holds(condition::READY)
        && (!found.is_hosted() || holds(condition::CONTROL_PLANE));
    (!is_ready).then(|| progress(found))
}

/// The message of the first condition that is false.
pub(super) fn progress(found: &VirtualClusterInfo) -> String {
    let problem = [condition::ACCEPTED, condition::CONTROL_PLANE, condition::READY]
        .into_iter()
        .find_map(|kind| problem(found, kind));
    let otherwise = match found.is_hosted() || found.phase == phase::RUNNING {
        true => "It waits for a syncer that runs, and selects it.",
        false => "It has no spec.controlPlane, and waits for somebody to provide one.",
    };
    problem.unwrap_or(otherwise).to_owned()
}

pub(super) fn problem<'a>(found: &'a VirtualClusterInfo, kind: &str) -> Option<&'a str> {
    found.condition(kind).filter(|it| it.status != "True")?.message.as_deref()
}
