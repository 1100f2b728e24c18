//! A web server in `east` answers a client in `west`, through everything that happens to an
//! installation. The client asks all the while, and no request may fail.

mod dns;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::nodes::pod::PORT;
use crate::nodes::{Scenario, Site, Stage};
use crate::{Step, eventually, kinds, until_eq};

const OPERATOR: &str = "cloudmap-mcs";
const SYSTEM: &str = "mc-e2e-system";
const APP: &str = "mc-e2e";
const CRDS: &[&str] = &[
    "serviceexports.multicluster.x-k8s.io",
    "serviceimports.multicluster.x-k8s.io",
    "clusterproperties.about.k8s.io",
];

/// The node-tier scenario of cloudmap-mcs.
pub const SCENARIO: Scenario = Scenario {
    name: OPERATOR,
    operators: &[OPERATOR],
    clusters: 2,
    namespaces: &[SYSTEM, APP],
    // Against an empty emulator, the operator would delete a cluster's real imports.
    crds: CRDS,
    run: |stage| Box::pin(run(stage)),
};

struct Story<'a> {
    stage: &'a Stage,
    east: &'a Site,
    west: &'a Site,
}

async fn run(stage: &Stage) -> Result<()> {
    let story = Story { stage, east: &stage.sites[0], west: &stage.sites[1] };
    story.claim_clusters().await?;
    let values = story.start_cloud_map().await?;
    story.helm("install", &values, "--set=replicas=2").await?;
    let ip = story.export().await?;
    dns::resolve(&story).await?;
    story.roll_and_shrink().await?;
    story.fail_over().await?;
    story.helm("upgrade", &values, "--set=replicas=2,logFormat=json").await?;
    story.scale(1).await?;
    story.uninstall(&ip).await
}

impl Story<'_> {
    async fn claim_clusters(&self) -> Result<()> {
        let crds = CRDS.join(" ");
        for site in &self.stage.sites {
            // These run in reverse.
            site.clean_up_with(&format!("delete crds {crds} --ignore-not-found --timeout=60s"))?;
            site.clean_up_with(&format!("delete clusterroles,clusterrolebindings {APP}-{OPERATOR} {APP}-dns --ignore-not-found"))?;
            site.clean_up_with(&format!(
                "delete namespaces {SYSTEM} {APP} --ignore-not-found --wait=false"
            ))?;
            let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
            site.apply(&[
                kinds::NAMESPACE.object(SYSTEM, restricted),
                kinds::NAMESPACE.object(APP, json!({})),
            ])
            .await?;
        }
        Ok(())
    }

    /// Returns Helm's argument for using it.
    async fn start_cloud_map(&self) -> Result<String> {
        let step = Step::begin("Run the Cloud Map emulator as a pod in east");
        let args = ["emulator", "--listen=0.0.0.0:4566"];
        self.east
            .apply(&[self.stage.deployment(&format!("{APP}/cloud-map"), &args, Some(4566))])
            .await?;
        let pod = await_pods(self.east, "cloud-map", 1).await?.remove(0);
        let url = format!(
            "http://{}:4566",
            pod["status"]["podIP"].as_str().context("it has no address")?
        );
        step.end(&format!("it is at {url}"));

        let variables = [
            ("AWS_ACCESS_KEY_ID", "emulator"),
            ("AWS_SECRET_ACCESS_KEY", "emulator"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ];
        let variables = variables.map(|(name, value)| json!({"name": name, "value": value}));
        let aws = json!({"region": "us-east-1", "endpointUrl": url});
        Ok(format!("--set-json=aws={aws},extraEnv={}", json!(variables)))
    }

    async fn helm(&self, verb: &str, values: &str, more: &str) -> Result<()> {
        let step = Step::begin(&format!("helm {verb} --wait {more}, in both"));
        let [chart, image] = &self.stage.chart(OPERATOR).await?;
        let run = async |site: &Site, id: &str| {
            let identity = format!("--set=clusterId={id},clusterSetId=e2e");
            site.helm([
                verb,
                APP,
                chart,
                "--namespace",
                SYSTEM,
                "--wait",
                "--timeout=2m",
                image,
                values,
                &identity,
                more,
            ])
            .await?;
            site.kubectl(&format!(
                "-n {SYSTEM} rollout status deployment/{APP}-{OPERATOR} --timeout=2m"
            ))
            .await
        };
        tokio::try_join!(run(self.east, "east"), run(self.west, "west"))?;
        step.end("both replicas are ready in each");
        Ok(())
    }

    /// Returns the clusterset IP.
    async fn export(&self) -> Result<String> {
        let step = Step::begin("Export three web servers from east, and ask for them in west");
        let key = &format!("{APP}/web");
        let mut web = self.stage.deployment(key, &["pod", "serve"], Some(PORT));
        web["spec"]["replicas"] = 3.into();
        // A pod has to outlast the news of its end, here as in one cluster.
        web["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 8.into();
        let spec = json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]});
        let service = kinds::SERVICE.object(key, json!({"spec": spec}));
        self.east.apply(&[web, service, kinds::EXPORT_V1BETA1.object(key, json!({}))]).await?;
        // In reverse: once no operator can put the finalizer back, it is taken off.
        let unheld = json!({"metadata": {"finalizers": null}});
        self.east.clean_up_with(&format!(
            "-n {APP} patch serviceexport web --type=merge --patch={unheld}"
        ))?;
        self.east.clean_up_with(&format!(
            "-n {SYSTEM} delete deployments --all --cascade=foreground --timeout=60s"
        ))?;
        await_pods(self.east, "web", 3).await?;

        let ip = eventually("the import's IP", async || self.clusterset_ip().await).await?;
        let url = format!("http://{ip}/");
        self.west
            .apply(&[self.stage.deployment(
                &format!("{APP}/client"),
                &["pod", "probe", &url],
                None,
            )])
            .await?;
        await_pods(self.west, "client", 1).await?;
        self.await_answers_from(3).await?;
        step.end(&format!("all three answer at {ip}"));
        Ok(ip)
    }

    async fn roll_and_shrink(&self) -> Result<()> {
        let step = Step::begin("Restart the web servers, one by one");
        self.east.kubectl(&format!("-n {APP} rollout restart deployment/web")).await?;
        self.await_answers_from(3).await?;
        step.end("only the new ones answer");
        self.scale(2).await
    }

    async fn scale(&self, replicas: usize) -> Result<()> {
        let step = Step::begin(&format!("Scale the web servers to {replicas}"));
        self.east.kubectl(&format!("-n {APP} scale deployment/web --replicas={replicas}")).await?;
        self.await_answers_from(replicas).await?;
        step.end("all of them answer, and no other");
        Ok(())
    }

    async fn fail_over(&self) -> Result<()> {
        let step = Step::begin("Delete the leader's pod in both clusters");
        for site in &self.stage.sites {
            let leader = async || {
                let lease = site
                    .get(&format!("-n {SYSTEM} lease aws-cloud-map-mcs-controller-for-k8s-lock"))
                    .await?;
                let pod =
                    lease["spec"]["holderIdentity"].as_str().and_then(|id| id.split_once('_'));
                Ok::<_, anyhow::Error>(pod.context("nobody leads")?.0.to_owned())
            };
            let old = leader().await?;
            site.kubectl(&format!("-n {SYSTEM} delete pod {old}")).await?;
            until_eq("another leader", true, async || Ok(leader().await? != old)).await?;
        }
        step.end("another replica leads in each");
        self.scale(3).await
    }

    async fn uninstall(&self, ip: &str) -> Result<()> {
        let step = Step::begin("helm uninstall, in both");
        let objects = format!(
            "-n {APP} get serviceimports,services,endpointslices --output=jsonpath={{.items[*].metadata.uid}}"
        );
        let before = self.west.kubectl(&objects).await?;
        for site in &self.stage.sites {
            let pods = site.get(&format!("-n {SYSTEM} pods")).await?;
            for pod in pods["items"].as_array().into_iter().flatten() {
                let restarts = &pod["status"]["containerStatuses"][0]["restartCount"];
                ensure!(*restarts == 0, "{} has restarted", pod["metadata"]["name"]);
            }
            site.helm(["uninstall", APP, "--namespace", SYSTEM, "--wait"]).await?;
            until_eq("its pods to go", "", async || {
                site.kubectl(&format!("-n {SYSTEM} get pods --output=name")).await
            })
            .await?;
            site.kubectl(&format!("get crds {}", CRDS.join(" "))).await?;
        }
        ensure!(self.west.kubectl(&objects).await? == before, "imported objects have gone");
        ensure!(self.clusterset_ip().await? == ip, "the clusterset IP has changed");
        let requests = self.await_answers_from(1).await?;
        step.end(&format!(
            "the import and the CRDs are still there; none of {requests} requests has failed"
        ));
        Ok(())
    }

    async fn clusterset_ip(&self) -> Result<String> {
        let import = self.west.get(&format!("-n {APP} serviceimport web")).await?;
        Ok(import["spec"]["ips"][0].as_str().context("the import has no IP")?.to_owned())
    }

    /// Waits until there are `count` web servers, and the client's answers from now on come from
    /// just those. Returns how many requests it has made since its first answer.
    async fn await_answers_from(&self, count: usize) -> Result<usize> {
        const SAMPLE: usize = 40;
        let pods = await_pods(self.east, "web", count).await?;
        let pods: BTreeSet<_> =
            pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()).collect();
        let answers = async || {
            let log =
                self.west.kubectl(&format!("-n {APP} logs deployment/client --tail=-1")).await?;
            let since_first = log.lines().skip_while(|line| line.starts_with("FAILED"));
            Ok::<_, anyhow::Error>(Vec::from_iter(since_first.map(str::to_owned)))
        };
        let earlier = answers().await?.len();
        let answers = eventually("answers from every web server", async || {
            let answers = answers().await?;
            ensure!(answers.len() >= earlier + SAMPLE, "there are too few answers");
            let latest: BTreeSet<_> =
                answers.iter().rev().take(SAMPLE).map(String::as_str).collect();
            ensure!(latest == pods, "they come from {latest:?}, not from {pods:?}");
            Ok(answers)
        })
        .await?;
        let failed: Vec<_> = answers.iter().filter(|line| line.starts_with("FAILED")).collect();
        ensure!(
            failed.is_empty(),
            "{} request(s) failed, the first with {}",
            failed.len(),
            failed[0]
        );
        Ok(answers.len())
    }
}

/// Waits until a Deployment is rolled out and its old pods are gone. Returns its `count` pods.
async fn await_pods(site: &Site, name: &str, count: usize) -> Result<Vec<Value>> {
    site.kubectl(&format!("-n {APP} rollout status deployment/{name} --timeout=2m")).await?;
    eventually(&format!("{count} pod(s) of {name}"), async || {
        let pods = site.get(&format!("-n {APP} pods --selector=app={name}")).await?["items"].take();
        let pods: Vec<Value> = serde_json::from_value(pods)?;
        ensure!(pods.len() == count, "there are {}", pods.len());
        Ok(pods)
    })
    .await
}
