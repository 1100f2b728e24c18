//! Answers that are too large, from a proxy in front of a tenant's API server.

use std::convert::Infallible;

use anyhow::Result;
use axum::body::{Body, Bytes};
use axum::http::{Request, Response};
use futures::stream;
use http_body_util::BodyExt;
use mc_e2e::vc_syncer::objects::attachment;
use mc_e2e::vc_syncer::{SuperCluster, tenant};
use mc_e2e::{Bed, ClusterOptions};
use tokio::sync::watch;

use super::*;
use crate::https;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => an_oversized_answer_fails_only_its_tenant]
}

/// How the proxy answers for ConfigMaps.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    HugeEvent,
    /// Follows the huge event, so that no new list clears the failure before it is reported.
    Stalled,
    HugeList,
    DenseList,
    Faithful,
}

/// Half a gibibyte without a line break.
fn huge() -> Body {
    let chunk = Ok::<_, Infallible>(Bytes::from(vec![b' '; 1 << 20]));
    Body::from_stream(stream::iter(std::iter::repeat_n(chunk, 512)))
}

/// Two megabytes that decode to over a hundred.
fn dense() -> Body {
    let maps = r#"{"a":0},"#.repeat(250_000);
    format!(r#"{{"metadata":{{}},"items":[{{"metadata":{{"name":"a"}},"a":[{maps}{{}}]}}]}}"#)
        .into()
}

/// Returns a kubeconfig that reaches `cluster` through the proxy.
async fn proxy(cluster: &Cluster, mode: watch::Sender<Mode>) -> Result<String> {
    let (url, _) = cluster.server();
    let client = kube::Client::try_from(https::client_config(&url, Some(&cluster.authority))?)?;
    let port = https::serve(&cluster.authority, None, move |request| {
        let (client, mode) = (client.clone(), mode.clone());
        async move {
            let (head, body) = request.into_parts();
            if head.uri.path() == "/api/v1/configmaps" {
                let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
                let now = *mode.subscribe().wait_for(|mode| *mode != Mode::Stalled).await?;
                match now {
                    Mode::HugeEvent if is_watch => {
                        mode.send_replace(Mode::Stalled);
                        return Ok(Response::new(huge()));
                    }
                    // A server that cannot stream a list is asked for pages.
                    Mode::HugeList | Mode::DenseList if is_watch => {
                        return Ok(Response::builder().status(422).body(Body::empty())?);
                    }
                    Mode::HugeList => return Ok(Response::new(huge())),
                    Mode::DenseList => return Ok(Response::new(dense())),
                    _ => {}
                }
            }
            let request = Request::from_parts(head, body.collect().await?.to_bytes().into());
            Ok(client.send(request).await?.map(Body::new))
        }
    })
    .await?;
    let kubeconfig = std::fs::read_to_string(cluster.kubeconfig())?;
    Ok(kubeconfig.replace(&url, &format!("https://127.0.0.1:{port}")))
}

async fn an_oversized_answer_fails_only_its_tenant(bed: &Bed) -> Result<()> {
    let ((super_cluster, [blue]), green) = tokio::try_join!(
        SuperCluster::with_tenants(bed, &[], ["blue"]),
        tenant(bed, "green", ClusterOptions::default())
    )?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let await_sync = async |tenant: &Cluster, value| {
        tenant.apply(&config_map("default/probe", value)).await?;
        let copy = format!("{}-default/probe", tenant.name);
        super_cluster.await_field(kinds::CONFIG_MAP, &copy, "/data/value", value).await
    };
    await_sync(&blue, "alone").await?;
    let (before, mode) = (operator.peak_memory()?, watch::Sender::new(Mode::HugeEvent));
    for object in attachment("green", &proxy(&green, mode.clone()).await?) {
        super_cluster.apply(&object).await?;
    }

    for (cause, next) in [
        ("WATCH /api/v1/configmaps is over 20 MiB", Mode::HugeList),
        ("GET /api/v1/configmaps is over 20 MiB", Mode::DenseList),
        ("GET /api/v1/configmaps would decode to over 64 MiB", Mode::Faithful),
    ] {
        super_cluster.await_warning("green", cause).await?;
        mode.send_replace(next);
        await_sync(&blue, cause).await?;
    }
    await_sync(&green, "recovered").await?;
    let more = operator.peak_memory()? - before;
    assert!(more < 128.0, "it took {more:.0} MiB more");
    Ok(())
}
