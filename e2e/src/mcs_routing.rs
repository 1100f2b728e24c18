//! The steps that show both operators of Multi-Cluster Services routing real traffic. `east` and
//! `west` each export one web server as the Service `near`, and a client in `west` asks for it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::nodes::pod::PORT;
use crate::nodes::{NodeCluster, NodeEnv};
use crate::{Step, eventually, kinds, retry};

const ZONE: &str = "topology.kubernetes.io/zone";
const AFFINITY: &str = "mc-operators/cluster-affinity";

/// The time within which the docs promise that a dead cluster gets no more traffic.
const DEAD_CLUSTER: Duration = Duration::from_secs(120);

/// How many answers in a row show where traffic goes.
const SAMPLE: usize = 25;

pub(crate) struct Routing<'a> {
    pub env: &'a NodeEnv,
    pub east: &'a NodeCluster,
    pub west: &'a NodeCluster,
    /// The namespace of the web servers.
    pub namespace: &'a str,
    /// `kubectl`'s arguments for the operator's Deployment, which has two replicas.
    pub operator: &'a str,
}

impl Routing<'_> {
    pub(crate) async fn run(&self) -> Result<()> {
        let Self { east, west, namespace, .. } = self;
        let has_own_zones = self.label_zones().await?;
        let ips = self.export().await?;
        let (theirs, own) = (self.server(east).await?, self.server(west).await?);
        self.await_answers(&[&theirs, &own]).await?;
        self.ask_over_ipv6(&ips, &theirs).await?;
        if has_own_zones {
            let step = Step::begin("Set trafficDistribution: PreferClose, and take it off again");
            for (distribution, pods) in
                [(Some("PreferClose"), &[&*own][..]), (None, &[&theirs, &own])]
            {
                let patch = json!({"spec": {"trafficDistribution": distribution}});
                let line =
                    format!("-n {namespace} patch service near --type=merge --patch={patch}");
                tokio::try_join!(east.kubectl(&line), west.kubectl(&line))?;
                self.await_answers(pods).await?;
            }
            step.end("meanwhile only the client's zone has answered");
        }
        let (theirs, own) = self.fail_over(&theirs, &own).await?;
        self.kill(&theirs, &own).await?;
        west.kubectl(&format!("-n {namespace} delete deployment near-client")).await.map(drop)
    }

    /// Returns whether each cluster now has a zone to itself.
    async fn label_zones(&self) -> Result<bool> {
        for site in [self.east, self.west] {
            if !site
                .kubectl(&format!("get nodes --selector={ZONE} --output=name"))
                .await?
                .is_empty()
            {
                self.env.skip("PreferClose: the nodes have zones already".to_owned());
                return Ok(false);
            }
        }
        for (site, zone) in [(self.east, "east"), (self.west, "west")] {
            site.clean_up_with(&format!("label nodes --all {ZONE}-"))?;
            site.kubectl(&format!("label nodes --all {ZONE}={zone}")).await?;
        }
        Ok(true)
    }

    /// Returns the import's IPs.
    async fn export(&self) -> Result<Vec<String>> {
        let step = Step::begin("Export a web server from each cluster, and ask for it in west");
        let (env, namespace) = (self.env, self.namespace);
        let key = &format!("{namespace}/near");
        let mut server = env.deployment(key, &["pod", "serve"], Some(PORT));
        server["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 45.into();
        let ports = json!([{"name": "http", "port": 80, "targetPort": PORT}]);
        let spec = json!({"selector": {"app": "near"}, "ports": ports, "ipFamilyPolicy": "PreferDualStack"});
        let objects = [
            server,
            kinds::SERVICE.object(key, json!({"spec": spec})),
            kinds::EXPORT.object(key, json!({})),
        ];
        for site in [self.east, self.west] {
            // Clean-up runs in reverse: it deletes the operator first, so that the finalizer stays off.
            for line in [
                format!("-n {namespace} delete pods --selector=app=near --force --grace-period=0"),
                format!("-n {namespace} delete deployment near"),
                format!(
                    "-n {namespace} patch serviceexport near --type=merge --patch={}",
                    json!({"metadata": {"finalizers": null}})
                ),
                format!(
                    "delete {} --ignore-not-found --cascade=foreground --timeout=60s",
                    self.operator
                ),
            ] {
                site.clean_up_with(&line)?;
            }
            site.apply(&objects).await?;
        }
        let ips: Vec<String> = eventually("the import's IP", async || {
            let mut import = self.west.get(&format!("-n {namespace} serviceimport near")).await?;
            Ok(serde_json::from_value(import["spec"]["ips"].take())?)
        })
        .await?;
        let url = format!(
            "http://{}/",
            ips.iter().find(|ip| !ip.contains(':')).context("it has no IPv4")?
        );
        // A request before kube-proxy has the IP leaves a conntrack entry, which can fail a later one.
        let ask = format!("-n {namespace} exec deployment/near -- /operator pod get {url}");
        eventually("a first answer", async || self.west.kubectl(&ask).await).await?;
        self.west
            .apply(&[env.deployment(&format!("{key}-client"), &["pod", "probe", &url], None)])
            .await?;
        self.west.await_pods(namespace, "near-client", 1).await?;
        step.end(&format!("it is at {}", ips.join(" and ")));
        Ok(ips)
    }

    async fn ask_over_ipv6(&self, ips: &[String], theirs: &str) -> Result<()> {
        let service = self.west.get(&format!("-n {} service near", self.namespace)).await?;
        if service["spec"]["clusterIPs"][1].is_null() {
            self.env.skip("IPv6: the clusters are not dual-stack".to_owned());
            return Ok(());
        }
        let step = Step::begin("Ask over IPv6");
        let ip = ips.iter().find(|ip| ip.contains(':')).context("the import has no IPv6")?;
        let ask = format!(
            "-n {} exec deployment/near-client -- /operator pod get http://[{ip}]/",
            self.namespace
        );
        eventually("an answer from east", async || {
            let answer = self.west.kubectl(&ask).await?;
            (answer.trim() == theirs).then_some(()).context(answer)
        })
        .await?;
        step.end(&format!("east's server answers at {ip}"));
        Ok(())
    }

    /// Replaces both servers. Returns the new ones.
    async fn fail_over(&self, theirs: &str, own: &str) -> Result<(String, String)> {
        let Self { east, west, namespace, .. } = self;
        let step = Step::begin("Prefer the local cluster, and scale its server to zero");
        west.kubectl(&format!("-n {namespace} annotate serviceexport near {AFFINITY}=local"))
            .await?;
        self.await_answers(&[own]).await?;
        self.scale(west, 0).await?;
        let before = self.answers().await?.len();
        self.await_answers(&[theirs]).await?;
        let late = self.answers().await?[before..].iter().filter(|pod| *pod == own).count();
        self.end_pod(west, own).await?;
        step.end(&format!("east answers, after {late} more requests at ten a second"));

        let step = Step::begin("Scale east's server to zero too, so that it only drains");
        self.scale(east, 0).await?;
        let slices = format!(
            "-n {namespace} get endpointslices --selector=multicluster.kubernetes.io/service-name=near --output=jsonpath={{..conditions.ready}}"
        );
        eventually("no ready endpoint", async || {
            let ready = west.kubectl(&slices).await?;
            (!ready.contains("true")).then_some(()).context(ready)
        })
        .await?;
        self.await_answers(&[theirs]).await?;
        step.end("it goes on answering");

        let step = Step::begin("Bring both servers back");
        tokio::try_join!(self.scale(east, 1), self.scale(west, 1))?;
        let own = self.server(west).await?;
        self.await_answers(&[&own]).await?;
        self.end_pod(east, theirs).await?;
        let theirs = self.server(east).await?;
        west.kubectl(&format!("-n {namespace} annotate serviceexport near {AFFINITY}-")).await?;
        self.await_answers(&[&theirs, &own]).await?;
        let answers = self.answers().await?;
        let failed = Vec::from_iter(answers.iter().filter(|line| line.starts_with("FAILED")));
        ensure!(
            failed.is_empty(),
            "{} request(s) failed, the first with {}",
            failed.len(),
            failed[0]
        );
        step.end(&format!(
            "only west has answered until the annotation went; none of {} requests has failed",
            answers.len()
        ));
        Ok((theirs, own))
    }

    /// To the other clusters, one whose operator and pods are gone is dead.
    async fn kill(&self, theirs: &str, own: &str) -> Result<()> {
        let Self { east, operator, .. } = self;
        let step = Step::begin("Kill east's operator and its server");
        let killed = Instant::now();
        east.kubectl(&format!("scale {operator} --replicas=0")).await?;
        let selector =
            east.get(operator).await?["spec"]["selector"]["matchLabels"]["app.kubernetes.io/name"]
                .take();
        let pods = format!(
            "get pods --all-namespaces --selector=app.kubernetes.io/name={} --output=name",
            selector.as_str().context("no selector")?
        );
        crate::until_eq("the operator's end", "", async || east.kubectl(&pods).await).await?;
        east.kubectl(&format!("-n {} delete pod {theirs} --now", self.namespace)).await?;
        let before = self.answers().await?.len();
        let left = DEAD_CLUSTER.saturating_sub(killed.elapsed());
        let recovered =
            retry("answers from west alone", left, Duration::from_millis(500), async || {
                self.sample(before, &[own]).await
            })
            .await?;
        let took = killed.elapsed().as_secs();
        ensure!(
            self.answers().await?[before..].iter().any(|line| line.starts_with("FAILED")),
            "east has not been dead"
        );
        self.await_answers(&[own]).await?;
        ensure!(
            self.answers().await?[recovered..].iter().all(|pod| pod == own),
            "requests have failed again"
        );
        east.kubectl(&format!("scale {operator} --replicas=2")).await?;
        east.kubectl(&format!("rollout status {operator} --timeout=2m")).await?;
        step.end(&format!("no request has failed after {took} s"));
        Ok(())
    }

    async fn scale(&self, site: &NodeCluster, replicas: usize) -> Result<()> {
        site.kubectl(&format!("-n {} scale deployment/near --replicas={replicas}", self.namespace))
            .await
            .map(drop)
    }

    /// Removes a draining `pod`. A kubelet does not shorten a grace period that has begun.
    async fn end_pod(&self, site: &NodeCluster, pod: &str) -> Result<()> {
        site.kubectl(&format!("-n {} delete pod {pod} --force --grace-period=0", self.namespace))
            .await
            .map(drop)
    }

    /// The name of the one server in `site`, once it is ready.
    async fn server(&self, site: &NodeCluster) -> Result<String> {
        let pod = site.await_pods(self.namespace, "near", 1).await?.remove(0);
        Ok(pod["metadata"]["name"].as_str().context("it has no name")?.to_owned())
    }

    /// The client's lines since its first answer.
    async fn answers(&self) -> Result<Vec<String>> {
        self.west.answers(self.namespace, "near-client").await
    }

    async fn await_answers(&self, pods: &[&str]) -> Result<()> {
        let before = self.answers().await?.len();
        eventually(&format!("answers from {pods:?}"), async || self.sample(before, pods).await)
            .await
            .map(drop)
    }

    /// Checks that the latest answers, all after the first `before`, are from exactly `pods`. Returns
    /// how many there are in all.
    async fn sample(&self, before: usize, pods: &[&str]) -> Result<usize> {
        let answers = self.answers().await?;
        ensure!(answers.len() >= before + SAMPLE, "there are too few answers");
        let latest = BTreeSet::from_iter(answers.iter().rev().take(SAMPLE).map(String::as_str));
        ensure!(latest == pods.iter().copied().collect(), "they come from {latest:?}");
        Ok(answers.len())
    }
}
