//! The floor: the time that the API servers alone need for a load. It is measured by replaying the
//! load's writes with no controller running.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::Method;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::audit_log::Write;
use super::figures::Floor;
use crate::Cluster;
use crate::process::cpu_seconds_of;
use crate::wait::retry;

/// Enough to keep the cores busy while etcd waits for its disk.
const AT_ONCE: usize = 32;

/// Fields that are valid only in the cluster that first received the write.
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
    // Skip webhook configurations, since no server would answer those webhooks in the replay.
    let counts = |write: &&Write| {
        write.has_succeeded() && !write.object.resource.ends_with("webhookconfigurations")
    };
    let mut writes = Vec::from_iter(writes.iter().filter(counts));
    // Sort by arrival, not by reply: a watch event can cause the next write before the reply to the
    // first is sent.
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
        // Reuse the name that was generated in the original run, since later writes refer to it.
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
        // A write fails while something that it needs, such as its namespace, is still being
        // created.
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
