//! A Service is exported in one cluster and appears in the other, told step by step.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use serde_json::json;

use super::{ClusterSet, Member, SYSTEM_NAMESPACE};
use crate::emulator::Settings;
use crate::programs::{Program, find};
use crate::step::indent;
use crate::{Bed, ClusterOptions, Kubelet, Step, kinds, until_eq};

const WEB: &str = "demo/web";

/// Runs the demo. With `keep` it then leaves the clusters running, and never returns.
pub async fn run_demo(bed: &Bed, keep: bool) -> Result<()> {
    let step =
        Step::begin("Start Cloud Map's emulator and two Kubernetes control planes, east and west");
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let options =
        |service_range| ClusterOptions { service_range, controllers: true, is_older: false };
    let (east, west) = tokio::try_join!(
        set.add("east", options("10.96.0.0/16")),
        set.add("west", options("10.97.0.0/16")),
    )?;
    let _operators = tokio::try_join!(east.operator.start(&[]), west.operator.start(&[]))?;
    step.end("each has the chart installed, and cloudmap-mcs running with the chart's token");
    println!("   There are no nodes: a stand-in gives pods addresses, and no container runs.");

    let east_pods = Kubelet::register(&east, "demo", Ipv4Addr::new(10, 1, 0, 1)).await?;
    let west_pods = Kubelet::register(&west, "demo", Ipv4Addr::new(10, 2, 0, 1)).await?;
    let demo = Demo { set: &set, east: &east, west: &west };
    tokio::select! {
        failed = east_pods.run() => failed,
        failed = west_pods.run() => failed,
        told = demo.tell(keep) => told,
    }
}

struct Demo<'a> {
    set: &'a ClusterSet,
    east: &'a Member,
    west: &'a Member,
}

impl Demo<'_> {
    async fn tell(&self, keep: bool) -> Result<()> {
        self.deploy().await?;
        self.export().await?;
        self.scale().await?;
        self.turn_unready().await?;
        self.unexport().await?;
        if keep {
            self.hand_over().await?;
            std::future::pending::<()>().await;
        }
        println!("\nDone. To try it yourself: cargo xtask demo --keep");
        Ok(())
    }

    async fn deploy(&self) -> Result<()> {
        let step = Step::begin("Run a Deployment of two pods behind the Service demo/web, in east");
        let labels = json!({"app": "web"});
        let pod = json!({
            "nodeName": Kubelet::NODE,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "web", "image": "web"}],
        });
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let spec =
            json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template});
        self.east.apply(&kinds::DEPLOYMENT.object(WEB, json!({"spec": spec}))).await?;
        let spec = json!({"selector": labels, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]});
        self.east.apply(&kinds::SERVICE.object(WEB, json!({"spec": spec}))).await?;
        until_eq("the pods", json!(2), async || {
            Ok(self.east.get(kinds::DEPLOYMENT, WEB).await?["status"]["readyReplicas"].take())
        })
        .await?;
        step.end("the pods are ready");
        self.east.show("demo", "get service,endpointslices").await
    }

    async fn export(&self) -> Result<()> {
        let step = Step::begin("Export it: create this in east");
        indent(&serde_saphyr::to_string(&kinds::EXPORT.object(WEB, json!({})))?);
        self.east.export(WEB).await?;
        until_eq("the instances", 2, async || Ok(self.set.cloud_map.instances(WEB).len())).await?;
        step.end("Cloud Map has an instance for each pod");
        self.show_instances();
        self.await_import(&["10.1.0.1", "10.1.0.2"]).await?;
        until_eq("the import's IP", true, async || {
            Ok(self.west.get(kinds::IMPORT, WEB).await?["spec"]["ips"][0].is_string())
        })
        .await?;
        step.end("west has imported it");
        self.west.show("demo", "get serviceimports,services,endpointslices").await
    }

    async fn scale(&self) -> Result<()> {
        let step = Step::begin("Scale the Deployment in east to three pods");
        self.east.patch(kinds::DEPLOYMENT, WEB, json!({"spec": {"replicas": 3}})).await?;
        self.await_import(&["10.1.0.1", "10.1.0.2", "10.1.0.3"]).await?;
        step.end("west has the new address");
        self.west.show("demo", "get endpointslices").await
    }

    async fn turn_unready(&self) -> Result<()> {
        let pods = self.east.list(kinds::POD, "demo", "").await?;
        let pod = pods.iter().find(|pod| pod["status"]["podIP"] == "10.1.0.2");
        let name = pod.and_then(|pod| pod["metadata"]["name"].as_str()).context("a pod is gone")?;
        let step = Step::begin(&format!("The pod {name} (10.1.0.2) turns unready"));
        let label = json!({"metadata": {"labels": {Kubelet::UNREADY_LABEL: "true"}}});
        self.east.patch(kinds::POD, &format!("demo/{name}"), label).await?;
        self.await_import(&["10.1.0.1", "!10.1.0.2", "10.1.0.3"]).await?;
        step.end("west knows");
        self.show_instances();
        println!("\n   west$ cloudmap-mcs status");
        indent(&self.west.operator.run(&["status"]).await?.success()?);
        Ok(())
    }

    async fn unexport(&self) -> Result<()> {
        let step = Step::begin("Unexport it: delete the ServiceExport in east");
        self.east.delete(kinds::EXPORT, WEB).await?;
        until_eq("the import to go", (false, 0), async || {
            let derived = self.west.derived(kinds::SERVICE, WEB).await?;
            Ok((self.west.has(kinds::IMPORT, WEB).await?, derived.len()))
        })
        .await?;
        let left = self.set.cloud_map.instances(WEB).len();
        step.end(&format!("west's import is gone, and Cloud Map has {left} instances left"));
        self.west.show("demo", "get serviceimports,services,endpointslices").await
    }

    async fn hand_over(&self) -> Result<()> {
        self.east.export(WEB).await?;
        self.await_import(&["10.1.0.1", "!10.1.0.2", "10.1.0.3"]).await?;
        let kubectl = find(Program::Kubectl)?;
        println!(
            "\nThe Service is exported again, and the clusters stay up. In another terminal:\n"
        );
        for member in [self.east, self.west] {
            let (name, config) = (&member.name, member.kubeconfig().display());
            println!(
                "   {name}() {{ '{}' --kubeconfig '{config}' -n demo \"$@\"; }}",
                kubectl.display()
            );
        }
        let (operator, config) =
            (self.west.operator.program.display(), self.west.kubeconfig().display());
        println!(
            "
   west get serviceimports,services,endpointslices
   east scale deployment web --replicas 5
   east label pods --all {label}-
   east get serviceexport web -o yaml
   west get leases -n {SYSTEM_NAMESPACE}
   '{operator}' status --kubeconfig '{config}'

A pod is unready while it has the label `{label}`. The emulator is at {url}, and the logs are
beside the kubeconfigs. Ctrl-C stops and removes everything.",
            label = Kubelet::UNREADY_LABEL,
            url = self.set.cloud_map.url(),
        );
        Ok(())
    }

    async fn await_import(&self, addresses: &[&str]) -> Result<()> {
        until_eq("west's endpoints", addresses, async || self.west.imported(WEB).await).await
    }

    fn show_instances(&self) {
        println!();
        for (id, attributes) in self.set.cloud_map.instances(WEB) {
            let shown = ["AWS_INSTANCE_IPV4", "CLUSTER_ID", "READY"];
            let shown = shown
                .map(|key| format!("{key}={}", attributes.get(key).map_or("", String::as_str)));
            println!("   {id}  {}", shown.join(" "));
        }
    }
}
