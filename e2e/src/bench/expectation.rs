//! Tells from a watch that work is done. Events are read as text, since parsing them would take
//! CPU from what is being measured.

use std::collections::HashSet;

use anyhow::Result;
use axum::http::Request;
use futures::stream::LocalBoxStream;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};

use crate::{Cluster, Kind};

type Events = LocalBoxStream<'static, std::io::Result<String>>;

/// A condition to wait for: that a number of objects in a cluster match a filter.
pub(crate) struct Expectation<'a> {
    cluster: &'a Cluster,
    uri: String,
    count: u32,
    fits: Box<dyn Fn(&str) -> bool + 'a>,
}

impl<'a> Expectation<'a> {
    /// Expects one object of `kind` to exist. An empty `namespace` means all namespaces.
    pub(crate) fn of(cluster: &'a Cluster, kind: Kind<'_>, namespace: &str) -> Self {
        let uri =
            format!("{}?watch=true&timeoutSeconds=7200", kind.requests(Some(namespace)).url_path);
        Self { cluster, uri, count: 1, fits: Box::new(|_| true) }
    }

    /// Counts only objects that match a field selector.
    pub(crate) fn selected(self, fields: &str) -> Self {
        Self { uri: format!("{}&fieldSelector={fields}", self.uri), ..self }
    }

    /// Counts only objects that match a label selector.
    pub(crate) fn labelled(self, labels: &str) -> Self {
        Self { uri: format!("{}&labelSelector={labels}", self.uri), ..self }
    }

    /// Counts only objects whose watch event `fits`.
    pub(crate) fn when(self, fits: impl Fn(&str) -> bool + 'a) -> Self {
        Self { fits: Box::new(fits), ..self }
    }

    /// Counts only objects whose JSON contains `words`.
    pub(crate) fn saying(self, words: impl Into<String>) -> Self {
        let words = words.into();
        self.when(move |event| event.contains(&words))
    }

    /// Expects `count` distinct objects.
    pub(crate) fn times(self, count: u32) -> Self {
        Self { count, ..self }
    }

    pub(crate) async fn appear(self) -> Result<()> {
        self.watch().await?.await
    }

    /// Opens the watch now, so that opening is not timed, and returns the future that waits on it.
    pub(crate) async fn watch(self) -> Result<impl Future<Output = Result<()>> + 'a> {
        let (events, mut left) = (self.open().await?, self.count);
        // The watch has taken the idle connection. Open another now, since the first call on a new
        // connection takes 40 ms longer.
        self.cluster.text("/livez/ping").await?;
        Ok(self.read(events, move |_, _| {
            left -= 1;
            left > 0
        }))
    }

    /// Gives `found` the namespace and name of each object, once, while it returns true.
    pub(crate) async fn follow(self, found: impl FnMut(&str, &str) -> bool) -> Result<()> {
        let events = self.open().await?;
        self.read(events, found).await
    }

    async fn read(
        self,
        mut events: Events,
        mut found: impl FnMut(&str, &str) -> bool,
    ) -> Result<()> {
        let mut seen = HashSet::new();
        loop {
            // The server hangs up on a watcher that lags.
            let Some(event) = events.try_next().await? else {
                events = self.open().await?;
                continue;
            };
            if event.starts_with(r#"{"type":"ERROR""#) || !(self.fits)(&event) {
                continue;
            }
            let [namespace, name] = ["namespace", "name"].map(|part| field(&event, part));
            let created = field(&event, "creationTimestamp");
            if seen.insert(format!("{namespace}/{name} {created}")) && !found(namespace, name) {
                return Ok(());
            }
        }
    }

    async fn open(&self) -> Result<Events> {
        let request = Request::get(format!("{}&resourceVersion=0", self.uri)).body(Vec::new())?;
        Ok(self.cluster.client.request_stream(request).await?.lines().boxed_local())
    }
}

/// The first string field called `name` in `json`, or an empty string. For an object's name and
/// namespace, the first is the one in its metadata.
fn field<'a>(json: &'a str, name: &str) -> &'a str {
    let rest = json.split_once(&format!("\"{name}\":\"")).unwrap_or_default().1;
    rest.split('"').next().unwrap_or_default()
}
