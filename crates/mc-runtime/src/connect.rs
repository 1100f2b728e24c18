//! Reaching the operator's cluster, and explaining why a call to it failed.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::config::{KubeConfigOptions, KubeconfigError};
use kube::core::Status;
use kube::{Client, Config};
use tracing::info;

use crate::responses::{Bounds, TooLarge, shorten};
use crate::transport::Connections;
use crate::transport::causes;
use crate::{Flags, kubeconfig, transport};

/// The deadline of any one call.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// A cluster that the command line names; see [`Watch::at`](crate::cache::Watch::at).
#[derive(Clone)]
pub struct RequiredCluster(pub(crate) Client);

/// A client whose default namespace is the operator's own.
pub(crate) async fn client(name: &str, flags: &Flags) -> anyhow::Result<Client> {
    let (context, cluster) = (flags.context.clone(), flags.cluster.clone());
    let options = KubeConfigOptions { context, cluster, user: None };
    let mut config = config(flags.kubeconfig.as_deref(), options).await?;
    if let Some(namespace) = flags.namespace.as_ref().filter(|name| !name.is_empty()) {
        config.default_namespace.clone_from(namespace);
    }
    if let Some(server) = &flags.server {
        config.cluster_url = server.clone();
    }
    client_of(name, config, None, Connections::OneForEachCall)
}

pub(crate) fn client_of(
    name: &str,
    mut config: Config,
    bounds: Option<Bounds>,
    connections: Connections,
) -> anyhow::Result<Client> {
    // The API server also takes our field manager's name from this.
    let agent = format!("{name}/{}", env!("CARGO_PKG_VERSION"));
    config.headers.push((axum::http::header::USER_AGENT, agent.parse()?));
    transport::client(config, bounds, connections).context("cannot make a Kubernetes client")
}

pub(crate) async fn config(
    path: Option<&Path>,
    options: KubeConfigOptions,
) -> anyhow::Result<Config> {
    let Some(file) = kubeconfig::find(path)? else {
        let in_pod = Config::incluster()
            .ok()
            .filter(|_| options.context.is_none() && options.cluster.is_none());
        return in_pod.context(
            "no Kubernetes credentials: not in a pod, and no ~/.kube/config; pass --kubeconfig or set KUBECONFIG",
        );
    };
    let context = options.context.clone().or(file.current_context.clone()).unwrap_or_default();
    let contexts = Vec::from_iter(file.contexts.iter().map(|named| &*named.name)).join(", ");
    let config = Config::from_custom_kubeconfig(file, &options).await.map_err(|error| match error {
        KubeconfigError::LoadContext(_) | KubeconfigError::CurrentContextNotSet => {
            let lacking = match &*context {
                "" => "current context".to_owned(),
                named => format!("context {named:?}"),
            };
            anyhow!("the kubeconfig has no {lacking}; give --context one of: {contexts}")
        }
        KubeconfigError::ParseNoProxy(cause) => {
            anyhow!("cannot use NO_PROXY: {cause}; each entry must be an IP, a range, a host or a .domain")
        }
        error => anyhow!("cannot use the kubeconfig: {error}"),
    })?;
    kubeconfig::check_plugin(config.auth_info.exec.as_ref())?;
    // A command that writes must say where, before it does.
    info!(context, server = config.cluster_url.host(), "using the kubeconfig");
    Ok(config)
}

/// Runs one call under [`CALL_TIMEOUT`].
pub(crate) async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let late = |_| Err(kube::Error::Service("no answer in time".into()));
    tokio::time::timeout(CALL_TIMEOUT, call).await.unwrap_or_else(late)
}

/// Whether the API server turned down our credentials, as opposed to a quota or a webhook
/// turning down one object.
pub(crate) fn is_denied(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 401 || lacks_rule(status))
}

fn lacks_rule(status: &Status) -> bool {
    status.code == 403 && status.message.contains(" resource \"")
}

/// The cause of a failed call and, where we know it, the fix.
pub(crate) fn explain(error: &kube::Error) -> String {
    if let Some(refusal) = too_large(error) {
        return refusal.to_string();
    }
    shorten(&match error {
        kube::Error::Api(status) if lacks_rule(status) => {
            // Drop the object's name, so that the message is the same for all objects of the kind.
            let (_, denial) =
                status.message.split_once("forbidden: ").unwrap_or(("", &status.message));
            format!("{denial}; grant that, as the chart's roles do")
        }
        kube::Error::Api(status) if status.code == 401 => {
            "the API server rejects our credentials; renew the token or kubeconfig".to_owned()
        }
        kube::Error::Api(status) => status.message.clone(),
        kube::Error::Service(_) | kube::Error::HyperError(_) | kube::Error::ReadEvents(_) => {
            format!("cannot reach the API server: {}", causes(error).last().unwrap_or(error))
        }
        other => other.to_string(),
    })
}

/// Our refusal of the response, if that is why a call failed.
pub(crate) fn too_large(error: &kube::Error) -> Option<&TooLarge> {
    causes(error).find_map(|cause| cause.downcast_ref())
}
