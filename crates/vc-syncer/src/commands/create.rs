//! `tenant create`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use mc_core::ObjectKey;
use mc_core::names::is_dns_label;
use mc_runtime::writer::{Change, Rejection};
use mc_runtime::{Flags, Runtime, output};
use serde_json::{Value, json};
use tracing::warn;

use super::access;
use super::new_file::NewFile;
use super::tenant::{Tenant, Waiting, pending, problem};
use crate::api::{Expose, condition};
use crate::control_plane::versions;
use crate::json::{Json, LABELS};
use crate::kinds::namespace::NAMESPACE;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub(crate) struct Options {
    /// Also that of its control plane's namespace, and what its other namespaces begin with
    name: String,

    /// The version of Kubernetes [default: the chart's]
    #[arg(long, value_parser = |text: &str| versions::kubernetes(text, None))]
    version: Option<String>,

    /// How its API server is reached [default: PortForward]
    #[arg(long, value_name = "HOW", ignore_case = true)]
    expose: Option<Expose>,

    /// The class of etcd's claim [default: the chart's]
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,

    /// Labels of the VirtualCluster, for a syncer's selector
    #[arg(long, short, value_name = "KEY=VALUE,…", value_delimiter = ',', value_parser = label)]
    labels: Vec<(String, String)>,

    /// Where to write the kubeconfig [default: NAME.kubeconfig]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    waiting: Waiting,
}

pub(super) async fn run(runtime: &Runtime, flags: &Flags, options: &Options) -> Result<()> {
    let (name, tenant) = (&options.name, Tenant::new(runtime, &options.name));
    ensure!(
        is_dns_label(name),
        "{name:?} cannot name a namespace; use lower-case letters, digits and hyphens"
    );
    let is_there = tenant.virtual_clusters.fetch(&tenant.key).await?.is_some();
    ensure!(
        !is_there,
        "{} exists; `vc-syncer tenant kubeconfig {name}` prints its kubeconfig",
        tenant.key
    );
    // The syncer checks this too, for a user who may not read namespaces.
    let namespace = tenant.fetch(&NAMESPACE, &ObjectKey::cluster_scoped(name)).await.ok().flatten();
    ensure!(
        namespace.is_none_or(|it| it.is_terminating()),
        "the namespace {name} exists; choose another name"
    );
    let path = options.output.clone().unwrap_or_else(|| format!("{name}.kubeconfig").into());
    if options.waiting.wait {
        NewFile::begin(&path)?;
    }

    let others = tenant.virtual_clusters.fetch_in("").await.unwrap_or_default();
    let begins = |long: &str, short: &str| long.starts_with(&format!("{short}-"));
    let mut keys = others.iter().map(|it| &it.tenant.key);
    if let Some(other) = keys.find(|other| begins(name, other) || begins(other, name)) {
        warn!(
            "the namespaces of {name} and {other} can get the same name here, and the first to have one keeps it"
        );
    }

    let change = Change::CreateStrict(options.manifest(&tenant.key));
    runtime.writer().apply(&tenant.virtual_clusters, change).await.map_err(explain)?;
    let is_pending = async || {
        let found = tenant.get().await?;
        if let Some(why) = problem(&found, condition::ACCEPTED) {
            bail!(
                "{why}; edit the VirtualCluster {}, or run `vc-syncer tenant delete {name}`",
                tenant.key
            );
        }
        match pending(&found) {
            None => access::pending(&tenant, &found).await,
            why => Ok(why),
        }
    };
    if tenant.wait(options.waiting, is_pending).await? {
        let mut file = NewFile::begin(&path)?;
        file.contents.write_all(access::kubeconfig(&tenant, flags).await?.as_bytes())?;
        file.finish()?;
        output::print(&format!(
            "{name} is ready. Try:\n\n  kubectl --kubeconfig {} get namespaces\n",
            path.display()
        ));
    } else if !runtime.writer().is_dry_run() {
        output::print(&format!(
            "{name} is starting. `vc-syncer tenant kubeconfig {name}` prints its kubeconfig once it runs.\n"
        ));
    }
    Ok(())
}

impl Options {
    fn manifest(&self, key: &ObjectKey) -> Value {
        let mut manifest = json!({"metadata": {"namespace": key.namespace, "name": key.name}, "spec": {"controlPlane": {}}});
        manifest.set(
            LABELS,
            (!self.labels.is_empty()).then(|| json!(BTreeMap::from_iter(self.labels.clone()))),
        );
        manifest.set("spec.controlPlane.version", self.version.clone());
        manifest.set("spec.controlPlane.expose", json!(self.expose));
        manifest.set("spec.controlPlane.storageClassName", self.storage_class.clone());
        manifest
    }
}

/// Helm does not upgrade a CRD, and an older one knows no control planes.
fn explain(error: anyhow::Error) -> anyhow::Error {
    match Rejection::of(&error) {
        Some(rejection)
            if rejection.status.message.contains("spec.controlPlane\"")
                || rejection.status.message.contains("spec.clusterVersionName") =>
        {
            anyhow!(
                "the VirtualCluster CRD is too old; run `vc-syncer crds | kubectl apply --server-side --force-conflicts -f -`"
            )
        }
        _ => error,
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}
