//! A cold start on waiting mesh-only Ingresses. A change moves one Ingress to a new Revision.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::objects::{ingress, route};
use super::{APP, Knative, OPERATOR, SYSTEM};
use crate::bench::{self, Comparison, Entry, Expectation, Outcome, Peer, Scorecard, Workload};
use crate::{Bed, Cluster, Process, kinds};

const INGRESSES: u32 = 1000;

/// The number of unrelated Secrets, of about a megabyte each.
const SECRETS: u32 = 500;

/// A sixth of net-istio's CPU and a quarter of its memory, for a run without it.
const CPU_TARGET: f64 = 9.8 / 6.0;
const MEMORY_TARGET: f64 = 104.0 / 4.0;

/// Returns whether every target was met.
pub async fn run(options: &bench::Options) -> Result<bool> {
    if options.gateway_api {
        return bench::run::<super::gateway_api_bench::Setup>(options).await;
    }
    bench::run::<Setup>(options).await
}

struct Setup {
    knative: Knative,
    peer: Option<Peer>,
    ingresses: u32,
}

impl Workload for Setup {
    const NAME: &str = OPERATOR;
    const AGAINST_PEER: bench::Ratios = bench::Ratios::LEAN;
    const ROUNDS: usize = 3;

    async fn prepare(bed: &Bed, entry: &Entry) -> Result<Self> {
        let (knative, ingresses) = (Knative::start(bed, &[]).await?, entry.scaled(INGRESSES));
        knative
            .configure("config-istio", json!({"external-gateways": "[]", "local-gateways": "[]"}))
            .await?;
        for name in ["config-network", "config-logging", "config-observability"] {
            knative.configure(name, json!({})).await?;
        }
        let create = async |number| knative.apply(&split(number, "00002")).await.map(drop);
        stream::iter(0..ingresses).map(Ok).try_for_each_concurrent(16, create).await?;
        Ok(Self { knative, peer: entry.peer.clone(), ingresses })
    }

    fn describe(&self) -> String {
        format!("a cold start on {} mesh-only Ingresses with two splits each", self.ingresses)
    }

    fn clusters(&mut self) -> Vec<&mut Cluster> {
        vec![&mut self.knative.cluster]
    }

    fn launch(&self, flags: &[&str]) -> Result<Vec<(&'static str, Process)>> {
        let Some(peer) = &self.peer else {
            return Ok(vec![("the controller", bench::launch(&self.knative.operator, flags)?)]);
        };
        let mut command = peer.command(&self.knative);
        command.arg("--disable-ha").envs([
            ("SYSTEM_NAMESPACE", SYSTEM),
            ("CLUSTER_DOMAIN", "cluster.local"),
            ("KUBERNETES_MIN_VERSION", "v1.0.0"),
        ]);
        Ok(vec![("the controller", self.knative.bed.spawn("peer", &mut command)?)])
    }

    fn load_expectations(&self) -> Vec<Expectation<'_>> {
        vec![ready(&self.knative).times(self.ingresses)]
    }

    async fn change(&self, number: u32) -> Result<()> {
        self.knative
            .apply(&split(number % self.ingresses, &format!("change{number}x")))
            .await
            .map(drop)
    }

    fn change_expectation(&self, number: u32) -> Expectation<'_> {
        Expectation::of(&self.knative, kinds::VIRTUAL_SERVICE, APP)
            .selected(&format!("metadata.name={}-mesh", name(number % self.ingresses)))
            .saying(format!("change{number}x"))
    }

    async fn judge(
        mut contest: Comparison<Self>,
        outcome: &Outcome,
        scores: &mut Scorecard,
    ) -> Result<()> {
        scores.under("time for the load, over the floor", outcome.over_floor(), "×", 1.3);
        scores.at_most(
            "writes an Ingress",
            outcome.load.writes.total() as f64 / f64::from(INGRESSES),
            "",
            3.0,
        );
        scores.under("CPU for the load", outcome.load.cpu_seconds, "s", CPU_TARGET);
        scores.under("peak memory", outcome.peak_memory(), "MiB", MEMORY_TARGET);

        let add_secrets = async |site: &Self| {
            let data = json!({"stringData": {"filler": "x".repeat(1_000_000)}});
            for number in 0..SECRETS {
                site.knative
                    .apply(
                        &kinds::SECRET.object(&format!("{APP}/unrelated-{number}"), data.clone()),
                    )
                    .await?;
            }
            Ok(())
        };
        let memory = contest.during(add_secrets).await?.memory();
        scores.under(
            "the same after 500 MB of unrelated Secrets have come",
            memory,
            "MiB",
            MEMORY_TARGET,
        );
        scores.under(
            "the same after a restart beside them",
            contest.restart().await?.memory(),
            "MiB",
            MEMORY_TARGET,
        );
        Ok(())
    }
}

pub(super) fn ready(cluster: &Cluster) -> Expectation<'_> {
    Expectation::of(cluster, kinds::INGRESS, APP).saying(r#""status":"True","type":"Ready""#)
}

pub(super) fn name(number: u32) -> String {
    format!("route-{number:04}")
}

/// An Ingress as Serving makes it, with a tenth of the traffic for the Revision `newer`.
pub(super) fn split(number: u32, newer: &str) -> Value {
    let name = name(number);
    let (blue, green) = (format!("{name}-00001"), format!("{name}-{newer}"));
    let mut spec = route(&name, &[(&blue, 90), (&green, 10)]);
    for (rule, split, revision) in [(0, 0, &blue), (0, 1, &green), (1, 0, &blue), (1, 1, &green)] {
        let headers =
            json!({"Knative-Serving-Namespace": APP, "Knative-Serving-Revision": revision});
        spec["rules"][rule]["http"]["paths"][0]["splits"][split]["appendHeaders"] = headers;
    }
    let mut ingress = ingress(&name, &spec);
    ingress["metadata"]["labels"] =
        json!({"serving.knative.dev/route": name, "serving.knative.dev/routeNamespace": APP});
    ingress
}
