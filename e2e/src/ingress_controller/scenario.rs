//! A client calls a Revision through two gateway pods during install, failover, upgrade and
//! uninstall, and from the upgrade on another does so through two pods of Traefik. No request may
//! fail.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::gateway_api::{self, CLASS_NAME, Ports};
use super::objects::{self, CLASS, certificate, path, rule};
use super::{LEASE, OPERATOR, gateway, readiness};
use crate::nodes::pod::PORT;
use crate::nodes::{NodeCluster, NodeEnv, Scenario, TRAEFIK};
use crate::{Kind, Step, eventually, kinds};

const SYSTEM: &str = "mc-e2e-system";
const GATEWAYS: &str = "mc-e2e-gateways";
const APP: &str = "mc-e2e";
const HOST: &str = "web.mc-e2e.test";
const PORTS: Ports = Ports { public: 8000, secure: 8443, local: 8001 };
const CRDS: &[&str] = &[
    "ingresses.networking.internal.knative.dev",
    "serverlessservices.networking.internal.knative.dev",
    "virtualservices.networking.istio.io",
    "gateways.networking.istio.io",
    "destinationrules.networking.istio.io",
    "backendtlspolicies.gateway.networking.k8s.io",
    "gatewayclasses.gateway.networking.k8s.io",
    "gateways.gateway.networking.k8s.io",
    "grpcroutes.gateway.networking.k8s.io",
    "httproutes.gateway.networking.k8s.io",
    "listenersets.gateway.networking.k8s.io",
    "referencegrants.gateway.networking.k8s.io",
    "tlsroutes.gateway.networking.k8s.io",
];

/// The node-tier scenario of ingress-controller.
pub const SCENARIO: Scenario = Scenario {
    name: OPERATOR,
    operators: &[OPERATOR, TRAEFIK],
    clusters: 1,
    namespaces: &[SYSTEM, GATEWAYS, APP],
    crds: CRDS,
    run: |env| Box::pin(run(env)),
};

struct Steps<'a> {
    env: &'a NodeEnv,
    site: &'a NodeCluster,
}

async fn run(env: &NodeEnv) -> Result<()> {
    let story = Steps { env, site: &env.sites[0] };
    story.claim_cluster().await?;
    story.start_pods().await?;
    story.helm("install", "--set=logFormat=text").await?;
    story.serve().await?;
    story.check_webhooks().await?;

    let step = Step::begin("Delete the leader's pod, and move the traffic to green");
    story.site.delete_leader_pod(SYSTEM, LEASE).await?;
    story.route_to("green").await?;
    step.end("another replica leads, and only green answers");

    story.helm("upgrade", "--set=logFormat=json,gatewayApi.enabled=true").await?;
    story.check_webhooks().await?;
    story.route_to("blue").await?;
    story.serve_by_traefik().await?;

    let step = Step::begin("helm uninstall");
    story.site.uninstall(SYSTEM, APP).await?;
    let requests =
        story.await_answers_from("blue").await? + story.await_answers_by_traefik("green").await?;
    step.end(&format!(
        "the routes and Gateways still serve; none of {requests} requests has failed"
    ));
    Ok(())
}

impl Steps<'_> {
    async fn claim_cluster(&self) -> Result<()> {
        let hooks = "istio.networking.internal.knative.dev";
        let unheld = json!({"metadata": {"finalizers": null}});
        // The clean-up commands run in reverse order.
        for line in [
            format!("delete crds {} --ignore-not-found --timeout=60s", CRDS.join(" ")),
            format!(
                "delete clusterroles,clusterrolebindings {APP}-{OPERATOR} {GATEWAYS} --ignore-not-found"
            ),
            format!("delete namespaces {SYSTEM} {GATEWAYS} {APP} --ignore-not-found --wait=false"),
            format!("-n {APP} patch {} web secure shop --type=merge --patch={unheld}", CRDS[0]),
            format!("-n {SYSTEM} delete deployments --all --cascade=foreground --timeout=60s"),
            format!(
                "delete mutatingwebhookconfiguration/webhook.{hooks} validatingwebhookconfiguration/config.webhook.{hooks} --ignore-not-found"
            ),
        ] {
            self.site.clean_up_with(&line)?;
        }
        let restricted =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
        let namespaces = [(SYSTEM, restricted), (GATEWAYS, json!({})), (APP, json!({}))];
        self.site
            .apply(&namespaces.map(|(name, fields)| kinds::NAMESPACE.object(name, fields)))
            .await?;
        self.site.apply(&[objects::crds()?, gateway_api::crds()?].concat()).await?;
        self.site
            .kubectl(&format!("wait --for=condition=Established crds {}", CRDS.join(" ")))
            .await
            .map(drop)
    }

    async fn start_pods(&self) -> Result<()> {
        let step = Step::begin("Run two pods that stand in for Istio's gateway, and two Revisions");
        let mut pods = self.env.deployment(
            &format!("{GATEWAYS}/gateway"),
            &["pod", "gateway"],
            Some(gateway::LOCAL[1]),
        );
        pods["spec"]["replicas"] = 2.into();
        pods["spec"]["template"]["metadata"]["labels"]["istio"] = "ingressgateway".into();
        let reads = json!([{
            "apiGroups": ["", "discovery.k8s.io", "networking.istio.io"],
            "resources": ["services", "secrets", "endpointslices", "gateways", "virtualservices"],
            "verbs": ["list", "watch"],
        }, {
            "apiGroups": ["", "gateway.networking.k8s.io"],
            "resources": [
                "namespaces", "configmaps", "gatewayclasses", "gateways", "httproutes", "grpcroutes", "tlsroutes",
                "referencegrants", "backendtlspolicies", "gatewayclasses/status", "gateways/status", "httproutes/status",
            ],
            "verbs": ["list", "watch", "update"],
        }]);
        let binding = json!({
            "roleRef": {"kind": "ClusterRole", "name": GATEWAYS, "apiGroup": "rbac.authorization.k8s.io"},
            "subjects": [{"kind": "ServiceAccount", "namespace": GATEWAYS, "name": "default"}],
        });
        let mut objects = vec![
            kinds::CLUSTER_ROLE.object(GATEWAYS, json!({"rules": reads})),
            Kind(kinds::CLUSTER_ROLE.0, "ClusterRoleBinding").object(GATEWAYS, binding),
            objects::gateway_service(GATEWAYS),
            pods,
        ];
        for name in ["blue", "green"] {
            let key = &format!("{APP}/{name}");
            let spec = json!({"selector": {"app": name}, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]});
            objects.push(self.env.deployment(key, &["pod", "revision"], Some(PORT)));
            objects.push(kinds::SERVICE.object(key, json!({"spec": spec})));
        }
        self.site.apply(&objects).await?;
        self.site.await_pods(GATEWAYS, "gateway", 2).await?;
        step.end("the gateway pods are ready");
        Ok(())
    }

    async fn helm(&self, verb: &str, more: &str) -> Result<()> {
        let step = Step::begin(&format!(
            "helm {verb} --wait {more}, with the Gateways, config-istio and webhooks"
        ));
        let data = json!({
            "gateway.knative-ingress-gateway": format!("istio-ingressgateway.{GATEWAYS}.svc.cluster.local"),
            "local-gateway.knative-local-gateway": format!("knative-local-gateway.{GATEWAYS}.svc.cluster.local"),
        });
        let made = format!(
            "--set=webhook.create=true,gateways.create=true,gateways.namespace={GATEWAYS},config.create=true"
        );
        let config = format!("--set-json=config.data={data}");
        self.env.helm(self.site, verb, OPERATOR, (SYSTEM, APP), &[&made, &config, more]).await?;
        self.site
            .kubectl(&format!(
                "-n {SYSTEM} rollout status deployment/{APP}-{OPERATOR} --timeout=2m"
            ))
            .await?;
        step.end("both replicas are ready");
        Ok(())
    }

    async fn serve(&self) -> Result<()> {
        let step = Step::begin(
            "Create an Ingress and one with TLS, and ask for the first through the gateway's Service",
        );
        let secure = "secure.mc-e2e.test";
        self.site.apply(&[certificate(&format!("{APP}/secure"), &[secure])?]).await?;
        let tls = json!([{"hosts": [secure], "secretNamespace": APP, "secretName": "secure"}]);
        self.await_ready("secure", secure, "blue", &tls).await?;
        self.await_ready("web", HOST, "blue", &json!([])).await?;

        self.start_client(APP, "istio-ingressgateway", HOST).await?;
        self.await_answers_from("blue").await?;
        step.end("both pods have been probed, over HTTP and HTTPS, and blue answers");
        Ok(())
    }

    async fn serve_by_traefik(&self) -> Result<()> {
        let step = Step::begin(
            "Run two pods of Traefik, and move an Ingress of the Gateway API's class to green",
        );
        let flags = PORTS.flags(std::net::Ipv4Addr::UNSPECIFIED);
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        let mut pods =
            self.env.deployment(&format!("{GATEWAYS}/traefik"), &flags, Some(PORTS.local));
        pods["spec"]["replicas"] = 2.into();
        pods["spec"]["template"]["spec"]["containers"][0]["image"] =
            self.env.traefik_image().into();
        let config = json!({"data": PORTS.config(GATEWAYS, "")});
        let mut objects = PORTS.objects(GATEWAYS, &json!({"app": "traefik"}));
        objects
            .extend([pods, kinds::CONFIG_MAP.object(&format!("{SYSTEM}/config-gateway"), config)]);
        self.site.apply(&objects).await?;
        self.site.await_pods(GATEWAYS, "traefik", 2).await?;

        let host = "shop.mc-e2e.test";
        self.site.apply(&[certificate(&format!("{APP}/shop"), &[host])?]).await?;
        let tls = json!([{"hosts": [host], "secretNamespace": APP, "secretName": "shop"}]);
        self.await_ready("shop", host, "blue", &tls).await?;
        self.start_client(GATEWAYS, "external", host).await?;
        self.await_answers_by_traefik("blue").await?;
        self.await_ready("shop", host, "green", &tls).await?;
        self.await_answers_by_traefik("green").await?;
        step.end("both pods have been probed, over HTTP and HTTPS, and only green answers");
        Ok(())
    }

    /// Starts a client in `namespace` that asks the gateway's `service` for `host`.
    async fn start_client(&self, namespace: &str, service: &str, host: &str) -> Result<()> {
        let service = self.site.get(&format!("-n {GATEWAYS} service {service}")).await?;
        let url =
            format!("http://{}/", service["spec"]["clusterIP"].as_str().context("it has no IP")?);
        let args = ["pod", "probe", &url, "--host", host];
        self.site
            .apply(&[self.env.deployment(&format!("{namespace}/client"), &args, None)])
            .await?;
        self.site.await_pods(namespace, "client", 1).await.map(drop)
    }

    async fn await_answers_by_traefik(&self, revision: &str) -> Result<usize> {
        self.site.await_answers(GATEWAYS, &self.site.await_pods(APP, revision, 1).await?).await
    }

    async fn check_webhooks(&self) -> Result<()> {
        let step = Step::begin("Have the API server call both webhooks");
        let patch = json!({"metadata": {"labels": {"serving.knative.dev/configuration": "web"}}});
        let line = format!(
            "-n {APP} patch deployment blue --dry-run=server --output=json --patch={patch}"
        );
        let labelled: Value = serde_json::from_str(&self.site.kubectl(&line).await?)?;
        ensure!(
            labelled["spec"]["template"]["metadata"]["labels"]["service.istio.io/canonical-name"]
                == "web",
            "no label was set"
        );
        let patch = json!({"data": {"export-to": "Nowhere"}});
        let refusal = self
            .site
            .kubectl(&format!("-n {SYSTEM} patch configmap config-istio --patch={patch}"))
            .await
            .err();
        ensure!(
            format!("{refusal:?}").contains("data.export-to: expected"),
            "a bad config-istio got {refusal:?}"
        );
        step.end("a Revision's Deployment is labelled, and a bad config-istio refused");
        Ok(())
    }

    async fn route_to(&self, revision: &str) -> Result<()> {
        self.await_ready("web", HOST, revision, &json!([])).await?;
        self.await_answers_from(revision).await.map(drop)
    }

    async fn await_ready(&self, name: &str, host: &str, revision: &str, tls: &Value) -> Result<()> {
        let mut path = path(&[(revision, 100)]);
        path["splits"][0]["serviceNamespace"] = APP.into();
        let local = format!("{name}.{APP}.svc.cluster.local");
        let paths = [path];
        let rules = [rule("ExternalIP", &[host], &paths), rule("ClusterLocal", &[&local], &paths)];
        let mut ingress = objects::ingress(name, &json!({"rules": rules, "tls": tls}));
        ingress["metadata"]["namespace"] = APP.into();
        if name == "shop" {
            ingress["metadata"]["annotations"][CLASS] = CLASS_NAME.into();
        }
        self.site.apply(&[ingress]).await?;
        eventually(&format!("{name} to be Ready"), async || {
            let ingress = self.site.get(&format!("-n {APP} {} {name}", CRDS[0])).await?;
            ensure!(
                readiness(&ingress).is_some_and(|ready| ready["status"] == "True"),
                "it has {}",
                ingress["status"]
            );
            Ok(())
        })
        .await
    }

    async fn await_answers_from(&self, revision: &str) -> Result<usize> {
        self.site.await_answers(APP, &self.site.await_pods(APP, revision, 1).await?).await
    }
}
