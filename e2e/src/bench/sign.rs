//! Tells from a watch that work is done. Events are read as text, since parsing them would take
//! CPU from what is being measured.

use std::collections::HashSet;

use anyhow::{Context, Result};
use axum::http::Request;
use futures::{AsyncBufRead, AsyncBufReadExt, TryStreamExt};

use crate::{Cluster, Kind};

/// That some objects of a cluster have come to look a certain way.
pub(crate) struct Sign<'a> {
    cluster: &'a Cluster,
    uri: String,
    count: u32,
    fits: Box<dyn Fn(&str) -> bool + 'a>,
}

impl<'a> Sign<'a> {
    /// That one object of `kind` exists. `namespace` may be empty, for all.
    pub(crate) fn of(cluster: &'a Cluster, kind: Kind<'_>, namespace: &str) -> Self {
        let uri =
            format!("{}?watch=true&timeoutSeconds=7200", kind.requests(Some(namespace)).url_path);
        Self { cluster, uri, count: 1, fits: Box::new(|_| true) }
    }

    /// Only those that match a field selector.
    pub(crate) fn selected(self, fields: &str) -> Self {
        Self { uri: format!("{}&fieldSelector={fields}", self.uri), ..self }
    }

    /// Only those that match a label selector.
    pub(crate) fn labelled(self, labels: &str) -> Self {
        Self { uri: format!("{}&labelSelector={labels}", self.uri), ..self }
    }

    /// Only those whose watch event `fits`.
    pub(crate) fn when(self, fits: impl Fn(&str) -> bool + 'a) -> Self {
        Self { fits: Box::new(fits), ..self }
    }

    /// Only those whose JSON has `words`.
    pub(crate) fn saying(self, words: impl Into<String>) -> Self {
        let words = words.into();
        self.when(move |event| event.contains(&words))
    }

    /// This many different ones.
    pub(crate) fn times(self, count: u32) -> Self {
        Self { count, ..self }
    }

    pub(crate) async fn appear(self) -> Result<()> {
        self.watch().await?.await
    }

    /// Opens the watch, so that this is not timed, and returns the wait.
    pub(crate) async fn watch(self) -> Result<impl Future<Output = Result<()>> + 'a> {
        let mut events = self.open().await?.lines();
        Ok(async move {
            let mut seen = HashSet::new();
            while seen.len() < self.count as usize {
                match events.try_next().await? {
                    Some(event)
                        if event.starts_with(r#"{"type":"ERROR""#) || !(self.fits)(&event) => {}
                    Some(event) => {
                        seen.insert(
                            [field(&event, "namespace").ok(), field(&event, "name").ok()]
                                .map(|part| part.map(str::to_owned)),
                        );
                    }
                    // The server hangs up on a watcher that lags.
                    None => events = self.open().await?.lines(),
                }
            }
            Ok(())
        })
    }

    async fn open(&self) -> Result<impl AsyncBufRead + Unpin + use<>> {
        let request = Request::get(format!("{}&resourceVersion=0", self.uri)).body(Vec::new())?;
        Ok(Box::pin(self.cluster.client.request_stream(request).await?))
    }
}

/// The first text of this name in an object's JSON, which for a name or a namespace is that of
/// the metadata.
pub(crate) fn field<'a>(json: &'a str, name: &str) -> Result<&'a str> {
    json.split_once(&format!("\"{name}\":\""))
        .and_then(|(_, rest)| rest.split('"').next())
        .with_context(|| format!("an object has no {name}"))
}
