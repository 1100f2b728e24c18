//! A cold start on waiting Ingresses of the Gateway API's class. The benchmark plays a gateway that
//! accepts each route and passes each probe at once, since a real one would take most of the time.

use anyhow::Result;
use axum::http::Method;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::bench::{name, ready, split};
use super::gateway_api::{CLASS_NAME, ROUTE};
use super::objects::{CLASS, loopback_slice};
use super::{APP, Knative, SYSTEM};
use crate::bench::{self, Comparison, Entry, Expectation, Outcome, Peer, Scorecard, Workload};
use crate::{Bed, Cluster, Process};

const INGRESSES: u32 = 1000;

pub(super) struct Setup {
    knative: Knative,
    peer: Option<Peer>,
    ingresses: u32,
    _gateway: JoinSet<std::io::Result<()>>,
}

impl Workload for Setup {
    const NAME: &str = "ingress-controller-gateway-api";
    const AGAINST_PEER: bench::Ratios = bench::Ratios::LEAN;

    async fn prepare(bed: &Bed, entry: &Entry) -> Result<Self> {
        let (knative, ingresses) =
            (Knative::without_istio(bed, &[]).await?, entry.scaled(INGRESSES));
        let (ports, mut gateway) = (knative.add_gateways().await?, JoinSet::new());
        knative.prepare_for_adapter(ports).await?;
        for (service, port) in [("edge/external", ports.public), ("edge/local", ports.local)] {
            let listener = TcpListener::bind(("127.0.0.1", port)).await?;
            gateway.spawn(
                axum::serve(listener, axum::Router::new().fallback(async || ())).into_future(),
            );
            knative.apply(&loopback_slice(service, "gateway", &[("http", port)])).await?;
        }
        let create = async |number| knative.apply(&ingress(number, "00002")).await.map(drop);
        stream::iter(0..ingresses).map(Ok).try_for_each_concurrent(16, create).await?;
        Ok(Self { knative, peer: entry.peer.clone(), ingresses, _gateway: gateway })
    }

    fn describe(&self) -> String {
        format!("a cold start on {} Ingresses with two rules of two splits each", self.ingresses)
    }

    fn clusters(&mut self) -> Vec<&mut Cluster> {
        vec![&mut self.knative.cluster]
    }

    fn launch(&self, flags: &[&str]) -> Result<Vec<(&'static str, Process)>> {
        let Some(peer) = &self.peer else {
            return Ok(vec![("the controller", bench::launch(&self.knative.operator, flags)?)]);
        };
        let mut command = peer.command(&self.knative);
        command
            .arg("--disable-ha")
            .envs([("SYSTEM_NAMESPACE", SYSTEM), ("KUBERNETES_MIN_VERSION", "v1.0.0")]);
        Ok(vec![("the controller", self.knative.bed.spawn("peer", &mut command)?)])
    }

    async fn surroundings(&self) -> Result<()> {
        let (found, mut routes) = tokio::sync::mpsc::unbounded_channel();
        let unseen = Expectation::of(&self.knative, ROUTE, APP)
            .when(|event| !event.contains(r#""parents""#));
        let read = unseen.follow(|_, name| found.send(name.to_owned()).is_ok());
        let routes = stream::poll_fn(|context| routes.poll_recv(context)).map(Ok);
        let accept = routes.try_for_each_concurrent(16, async |name| self.accept(&name).await);
        tokio::try_join!(read, accept).map(|((), ())| ())
    }

    fn load_expectations(&self) -> Vec<Expectation<'_>> {
        vec![ready(&self.knative).times(self.ingresses)]
    }

    async fn change(&self, number: u32) -> Result<()> {
        self.knative
            .apply(&ingress(number % self.ingresses, &format!("change{number}x")))
            .await
            .map(drop)
    }

    fn change_expectation(&self, number: u32) -> Expectation<'_> {
        Expectation::of(&self.knative, ROUTE, APP)
            .selected(&format!("metadata.name={}.app.test", name(number % self.ingresses)))
            .saying(format!(r#"change{number}x","port":80,"weight":10}}"#))
    }

    async fn judge(
        contest: Comparison<Self>,
        outcome: &Outcome,
        scores: &mut Scorecard,
    ) -> Result<()> {
        let each = outcome.load.writes.total() as f64 / f64::from(contest.site.ingresses);
        scores.at_most("writes an Ingress", each, "", 5.0);
        Ok(())
    }
}

impl Setup {
    async fn accept(&self, route: &str) -> Result<()> {
        let accepted = json!({"type": "Accepted", "status": "True", "reason": "Accepted", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let parent = json!({"parentRef": {"name": "any"}, "controllerName": "bench.test/gateway", "conditions": [accepted]});
        let path = format!("{}/{route}/status", ROUTE.requests(Some(APP)).url_path);
        let patch = json!({"status": {"parents": [parent]}}).to_string();
        self.knative.call(Method::PATCH, &path, patch).await.map(drop)
    }
}

fn ingress(number: u32, newer: &str) -> Value {
    let mut ingress = split(number, newer);
    ingress["metadata"]["annotations"][CLASS] = CLASS_NAME.into();
    ingress
}
