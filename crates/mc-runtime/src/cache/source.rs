//! Where objects come from: which ones, from which cluster, and how following them is going.

use kube::Client;
use kube::api::{ListParams, ObjectList};
use mc_core::ObjectKey;
use tokio::sync::watch;

use super::{CacheError, RawObject};
use crate::Kind;
use crate::connect::in_time;
use crate::kind::Served;

/// Which objects a [`Cache`](super::Cache) or a [`Tracker`](super::Tracker) follows.
#[derive(Debug)]
pub struct Watch {
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    /// Empty for all.
    pub(super) namespace: String,
    pub(super) labels: Option<String>,
    pub(super) fields: Option<String>,
    pub(super) optional: bool,
    pub(super) may_be_forbidden: bool,
    pub(super) is_remote: bool,
    /// For a cache on demand, the cache that creates the demand.
    pub(super) demand: Option<watch::Receiver<Progress>>,
}

impl Watch {
    /// Every object of `kind`. `name` labels the cache's logs and metrics.
    pub fn all(name: &'static str, kind: Kind) -> Self {
        let namespace = String::new();
        Self {
            name,
            kind,
            namespace,
            labels: None,
            fields: None,
            optional: false,
            may_be_forbidden: false,
            is_remote: false,
            demand: None,
        }
    }

    /// The same under another label.
    pub fn called(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub(crate) fn of_remote(self) -> Self {
        Self { is_remote: true, ..self }
    }

    /// Only those in one namespace, which a Role there allows.
    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self }
    }

    /// Only those that match a label selector.
    pub fn labelled(self, selector: impl Into<String>) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    /// Only those of this name. A role that is limited by `resourceNames` allows such a watch.
    pub fn named(self, name: &str) -> Self {
        Self { fields: Some(format!("metadata.name={name}")), ..self }
    }

    /// While the kind's CRD is not installed there are none, and that is no problem.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// The same while the operator has no permission to read them.
    pub fn if_permitted(self) -> Self {
        Self { may_be_forbidden: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Starting,
    Failing(String),
    Synced,
}

pub(crate) struct Source {
    pub(super) client: Client,
    pub(super) watch: Watch,
    pub(super) progress: watch::Sender<Progress>,
}

impl Source {
    pub(super) fn new(client: Client, watch: Watch) -> Self {
        Self { client, watch, progress: watch::Sender::new(Progress::Starting) }
    }

    pub(super) async fn served(&self) -> Result<Served, CacheError> {
        self.watch.kind.served(&self.client).await?.ok_or_else(|| self.missing_crd())
    }

    pub(super) fn missing_crd(&self) -> CacheError {
        let kind = &self.watch.kind;
        CacheError::Api(format!(
            "the CRD {} is not installed; {}",
            kind.qualified_plural(),
            kind.remedy()
        ))
    }

    /// The objects that have `key`'s name in `label`, or without a label, as their own name.
    pub(super) async fn list(
        &self,
        key: &ObjectKey,
        label: Option<&str>,
    ) -> Result<Vec<RawObject>, CacheError> {
        let named = label.map(|label| format!("{label}={}", key.name));
        let labels: Vec<_> = self.watch.labels.iter().cloned().chain(named).collect();
        let params = ListParams {
            label_selector: Some(labels.join(",")),
            field_selector: label.is_none().then(|| format!("metadata.name={}", key.name)),
            ..ListParams::default()
        };
        let request = self.served().await?.requests(&key.namespace).list(&params);
        let request = request.map_err(kube::Error::BuildRequest)?;
        Ok(in_time(self.client.request::<ObjectList<RawObject>>(request)).await?.items)
    }
}
