//! The API servers' own time for a load: its writes, sent ready-made, with nobody watching.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::Method;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::figures::Floor;
use super::journal::Write;
use crate::Cluster;
use crate::process::cpu_seconds_of;
use crate::wait::retry;

/// Enough to keep the cores busy while etcd waits for its disk.
const AT_ONCE: usize = 32;

/// What held only on the clusters that the write first went to.
const STALE: [(&str, &str); 5] = [
    ("/metadata", "uid"),
    ("/metadata", "resourceVersion"),
    ("/spec/boundObjectRef", "uid"),
    ("/preconditions", "uid"),
    ("/preconditions", "resourceVersion"),
];

struct Call<'a> {
    write: &'a Write,
    method: Method,
    body: String,
    /// Shared by the calls about one object, which go in order.
    turn: Rc<Mutex<()>>,
}

pub(super) async fn replay(
    clusters: &[&mut Cluster],
    warm_up: &[Write],
    load: &[Write],
) -> Result<Floor> {
    send(clusters, &calls(warm_up)?).await?;
    let calls = calls(load)?;
    let (began, cpu) = (Instant::now(), cpu_seconds_of(std::process::id())?);
    send(clusters, &calls).await?;
    Ok(Floor {
        seconds: began.elapsed().as_secs_f64(),
        writes: calls.len(),
        cpu_seconds: cpu_seconds_of(std::process::id())? - cpu,
    })
}

fn calls(writes: &[Write]) -> Result<Vec<Call<'_>>> {
    // A webhook that is switched on would have nobody to answer it.
    let counts = |write: &&Write| {
        write.has_succeeded() && !write.object.resource.ends_with("webhookconfigurations")
    };
    let mut writes = Vec::from_iter(writes.iter().filter(counts));
    // Not by their answers: a watch can tell of a write, and cause the next, before that is sent.
    writes.sort_by_key(|write| &write.received);
    let mut turns = HashMap::new();
    let call = |write: &Write| {
        let mut body: Value =
            serde_json::from_str(write.body.as_ref().map_or("{}", |body| body.get()))?;
        for (parent, field) in STALE {
            body.pointer_mut(parent)
                .and_then(Value::as_object_mut)
                .map(|parent| parent.remove(field));
        }
        // Later writes go to the name that was generated then.
        if write.verb == "create" && body["metadata"]["generateName"].is_string() {
            body["metadata"]["name"] = write.name().into();
        }
        let method = match write.verb.as_str() {
            "create" => Method::POST,
            "update" => Method::PUT,
            "patch" => Method::PATCH,
            _ => Method::DELETE,
        };
        let about = body["spec"]["boundObjectRef"]["name"].as_str().unwrap_or(write.name());
        let turn = turns.entry((write.cluster, write.object.namespace.clone(), about.to_owned()));
        Ok((method, body.to_string(), Rc::clone(turn.or_default())))
    };
    let made = writes.iter().copied().map(call).collect::<Result<Vec<_>>>()?;
    Ok(writes
        .into_iter()
        .zip(made)
        .map(|(write, (method, body, turn))| Call { write, method, body, turn })
        .collect())
}

async fn send(clusters: &[&mut Cluster], calls: &[Call<'_>]) -> Result<()> {
    let send = async |Call { write, method, body, turn }: &Call<'_>| {
        let _turn = turn.lock().await;
        // It fails while something that it needs, such as its namespace, is still under way.
        let attempt =
            async || clusters[write.cluster].call(method.clone(), &write.uri, body.clone()).await;
        let reply = retry(
            "the API server to take it",
            Duration::from_secs(10),
            Duration::from_millis(10),
            attempt,
        );
        reply.await.map(drop).with_context(|| format!("{method} {}", write.uri))
    };
    stream::iter(calls).map(Ok).try_for_each_concurrent(AT_ONCE, send).await
}
