//! A web server in `east` answers a client in `west` through install, failover, upgrade and
//! uninstall. The client sends requests throughout, and none may fail, not even while `east` is
//! silent.

mod dns;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::mcs_routing::Routing;
use crate::nodes::pod::PORT;
use crate::nodes::{NodeCluster, NodeEnv, Scenario};
use crate::{Step, eventually, kinds};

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
    // Refuse a cluster with these CRDs: against an empty emulator, the operator would delete its
    // real imports.
    crds: CRDS,
    run: |env| Box::pin(run(env)),
};

struct Steps<'a> {
    env: &'a NodeEnv,
    east: &'a NodeCluster,
    west: &'a NodeCluster,
}

async fn run(env: &NodeEnv) -> Result<()> {
    let story = Steps { env, east: &env.sites[0], west: &env.sites[1] };
    story.claim_clusters().await?;
    let values = story.start_cloud_map().await?;
    story.helm("install", &values, "--set=replicas=2").await?;
    let ip = story.export().await?;
    dns::resolve(&story).await?;
    story.roll_and_shrink().await?;
    let operator = &format!("-n {SYSTEM} deployment/{APP}-{OPERATOR}");
    Routing { env, east: story.east, west: story.west, namespace: APP, operator }.run().await?;
    story.fail_over().await?;
    story.helm("upgrade", &values, "--set=replicas=2,logFormat=json").await?;
    story.scale(1).await?;
    story.uninstall(&ip).await
}

impl Steps<'_> {
    async fn claim_clusters(&self) -> Result<()> {
        let crds = CRDS.join(" ");
        for site in &self.env.sites {
            // The clean-up commands run in reverse order.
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

    /// Starts the emulator as a pod. Returns the Helm argument that points the operator at it.
    async fn start_cloud_map(&self) -> Result<String> {
        let step = Step::begin("Run the Cloud Map emulator as a pod in east");
        let args = ["emulator", "--listen=0.0.0.0:4566"];
        self.east
            .apply(&[self.env.deployment(&format!("{APP}/cloud-map"), &args, Some(4566))])
            .await?;
        let pod = self.east.await_pods(APP, "cloud-map", 1).await?.remove(0);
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
        let run = async |site: &NodeCluster, id: &str| {
            let identity = format!("--set=clusterId={id},clusterSetId=e2e");
            self.env.helm(site, verb, OPERATOR, (SYSTEM, APP), &[values, &identity, more]).await?;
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
        let mut web = self.env.deployment(key, &["pod", "serve"], Some(PORT));
        web["spec"]["replicas"] = 3.into();
        // A pod must keep serving until its removal has reached the client's cluster.
        web["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 8.into();
        let spec = json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]});
        let service = kinds::SERVICE.object(key, json!({"spec": spec}));
        self.east.apply(&[web, service, kinds::EXPORT_V1BETA1.object(key, json!({}))]).await?;
        // Clean-up runs in reverse: it deletes the operator first, so that the finalizer stays off.
        let unheld = json!({"metadata": {"finalizers": null}});
        self.east.clean_up_with(&format!(
            "-n {APP} patch serviceexport web --type=merge --patch={unheld}"
        ))?;
        self.east.clean_up_with(&format!(
            "-n {SYSTEM} delete deployments --all --cascade=foreground --timeout=60s"
        ))?;
        self.east.await_pods(APP, "web", 3).await?;

        let ip = eventually("the import's IP", async || self.clusterset_ip().await).await?;
        let url = format!("http://{ip}/");
        self.west
            .apply(&[self.env.deployment(&format!("{APP}/client"), &["pod", "probe", &url], None)])
            .await?;
        self.west.await_pods(APP, "client", 1).await?;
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
        for site in &self.env.sites {
            site.delete_leader_pod(SYSTEM, "aws-cloud-map-mcs-controller-for-k8s-lock").await?;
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
        for site in &self.env.sites {
            site.uninstall(SYSTEM, APP).await?;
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

    /// Waits until there are `count` web servers, and the client's answers come from just those.
    async fn await_answers_from(&self, count: usize) -> Result<usize> {
        self.west.await_answers(APP, &self.east.await_pods(APP, "web", count).await?).await
    }
}
