//! What the super cluster shares with one tenant, shown with real programs and packets.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::hosted::SYSTEM;
use super::objects::service;
use crate::ingress_controller::gateway_api::{self, Ports, ROUTE};
use crate::nodes::pod::PORT;
use crate::nodes::{NodeCluster, NodeEnv};
use crate::{Kind, Process, Step, after_heavy_work, eventually, kinds, until_eq};

/// The namespace of what is shared.
pub(super) const NAMESPACE: &str = "mc-e2e-shared";

/// The variable that names metrics-server's binary.
const METRICS_SERVER: &str = "METRICS_SERVER";

const PORTS: Ports = Ports { public: 8000, secure: 8443, local: 8001 };
const HOST: &str = "web.mc-e2e.test";
const POOL: &str = "mc-e2e-pool";

/// The Helm argument that shares it all with `tenant`.
pub(super) fn values(tenant: &str) -> String {
    let values = json!({
        "customResources": [{"name": "httproutes.gateway.networking.k8s.io"}],
        "gateways": [format!("{NAMESPACE}/external")],
        "metrics": std::env::var_os(METRICS_SERVER).is_some(),
        "services": [{"from": format!("{NAMESPACE}/database"), "to": "default/database"}],
        "nodePool": {"nodeSelector": {POOL: "true"}, "tolerations": [{"key": POOL, "operator": "Exists"}]},
    });
    format!("--set-json=tenantSharing={}", json!({format!("{SYSTEM}/{tenant}"): values}))
}

/// Starts Traefik, a server and, if it can, metrics-server, which runs while its process is kept.
pub(super) async fn start(env: &NodeEnv) -> Result<Option<Process>> {
    let (super_cluster, crds) = (&env.sites[0], gateway_api::crds()?);
    let names =
        Vec::from_iter(crds.iter().filter_map(|crd| crd["metadata"]["name"].as_str())).join(" ");
    for line in [
        format!("delete crds {names} --ignore-not-found --timeout=60s"),
        format!(
            "delete namespace/{NAMESPACE} clusterrolebinding/{NAMESPACE} --ignore-not-found --wait=false"
        ),
        format!("label nodes --all {POOL}-"),
    ] {
        super_cluster.clean_up_with(&line)?;
    }
    super_cluster.kubectl(&format!("label nodes --all {POOL}=true")).await?;
    super_cluster.apply(&crds).await?;
    super_cluster.kubectl(&format!("wait --for=condition=Established crds {names}")).await?;

    let flags = PORTS.flags(std::net::Ipv4Addr::UNSPECIFIED);
    let mut traefik = env.deployment(
        &format!("{NAMESPACE}/traefik"),
        &Vec::from_iter(flags.iter().map(String::as_str)),
        Some(PORTS.public),
    );
    traefik["spec"]["template"]["spec"]["containers"][0]["image"] = env.traefik_image().into();
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": "default"}],
    });
    let database = &format!("{NAMESPACE}/database");
    let objects = [
        kinds::NAMESPACE.object(NAMESPACE, json!({})),
        Kind(kinds::CLUSTER_ROLE.0, "ClusterRoleBinding").object(NAMESPACE, binding),
        traefik,
        env.deployment(database, &["pod", "serve"], Some(PORT)),
        service(
            database,
            json!({"selector": {"app": "database"}, "ports": [{"port": 5432, "targetPort": PORT}]}),
        ),
    ];
    super_cluster
        .apply(&[&objects[..], &PORTS.objects(NAMESPACE, &json!({"app": "traefik"}))].concat())
        .await?;
    start_metrics_server(super_cluster).await
}

async fn start_metrics_server(cluster: &NodeCluster) -> Result<Option<Process>> {
    let Some(binary) = std::env::var_os(METRICS_SERVER) else { return Ok(None) };
    let mut server = cluster.on_node(binary)?;
    for flag in ["--kubeconfig", "--authentication-kubeconfig", "--authorization-kubeconfig"] {
        server.arg(flag).arg(cluster.kubeconfig());
    }
    server.arg("--cert-dir").arg(cluster.bed().dir());
    server.args(["--secure-port=4443", "--metric-resolution=10s", "--kubelet-request-timeout=5s"]);
    server.args(["--kubelet-insecure-tls", "--kubelet-preferred-address-types=InternalIP"]);
    let process = cluster.bed().spawn("metrics-server", &mut server)?;
    let spec = json!({
        "group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": NAMESPACE, "name": "metrics", "port": 4443}, "insecureSkipTLSVerify": true,
    });
    cluster.clean_up_with("delete apiservice v1beta1.metrics.k8s.io --ignore-not-found")?;
    cluster
        .apply(&[
            service(
                &format!("{NAMESPACE}/metrics"),
                json!({"type": "ExternalName", "externalName": "127.0.0.1"}),
            ),
            Kind("apiregistration.k8s.io/v1", "APIService")
                .object("v1beta1.metrics.k8s.io", json!({"spec": spec})),
        ])
        .await?;
    Ok(Some(process))
}

/// `tenant` has the [`values`], and the Deployments `own` and `client`. `other` has nothing shared.
pub(super) async fn run(env: &NodeEnv, tenant: &NodeCluster, other: &NodeCluster) -> Result<()> {
    let step = Step::begin("Use a shared Service and a node pool, which only one tenant has");
    let super_cluster = &env.sites[0];
    let get = async |url: &str| {
        tenant.kubectl(&format!("exec deployment/client -- /operator pod get {url}")).await
    };
    until_eq("the shared server", true, async || {
        Ok(get("http://database:5432").await?.starts_with("database-"))
    })
    .await?;
    ensure!(
        !other.kubectl("get services,crds --output=name").await?.contains("database"),
        "the other has it too"
    );
    for (site, is_pooled) in [(tenant, true), (other, false)] {
        let copy = super_cluster
            .get(&format!("-n {}-default pods --selector=app=client", site.name))
            .await?;
        let spec = &copy["items"][0]["spec"];
        let found =
            ["nodeSelector", "tolerations"].map(|field| spec[field].to_string().contains(POOL));
        ensure!(found == [is_pooled; 2], "a pod of {} has {spec}", site.name);
    }
    step.end(
        "the Service answers by its name, and the pods have the pool's selector and toleration",
    );

    route(env, tenant).await?;
    match std::env::var_os(METRICS_SERVER) {
        Some(_) => metrics(env, tenant).await?,
        None => env.skip(format!("metrics, since {METRICS_SERVER} is not set")),
    }
    let ready = format!(
        "-n {SYSTEM} wait virtualcluster/{} --for=condition=SharingReady --timeout=1m",
        tenant.name
    );
    super_cluster.kubectl(&ready).await.map(drop)
}

async fn route(env: &NodeEnv, tenant: &NodeCluster) -> Result<()> {
    let step = Step::begin("Give the tenant an HTTPRoute on the shared Traefik");
    let route = |name: &str, gateway: &str| {
        let parent = json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "namespace": NAMESPACE, "name": gateway});
        let backend =
            json!({"group": "", "kind": "Service", "name": "own", "port": 80, "weight": 1});
        let rule = json!({"matches": [{"path": {"type": "PathPrefix", "value": "/"}}], "backendRefs": [backend]});
        ROUTE.object(
            &format!("default/{name}"),
            json!({"spec": {"parentRefs": [parent], "hostnames": [HOST], "rules": [rule]}}),
        )
    };
    eventually("the kind", async || {
        tenant.apply(&[route("web", "external"), route("private", "local")]).await
    })
    .await?;
    let gateway = env.sites[0].get(&format!("-n {NAMESPACE} service external")).await?;
    let ip = gateway["spec"]["clusterIP"].as_str().context("it has no IP")?;
    let call = format!("exec deployment/client -- /operator pod get http://{ip} --host {HOST}");
    until_eq("the route", true, async || Ok(tenant.kubectl(&call).await?.starts_with("own-")))
        .await?;
    let accepted = "get httproute web --output=jsonpath={.status.parents[0].conditions[?(@.type=='Accepted')].status}";
    until_eq("Traefik's status", "True", async || tenant.kubectl(accepted).await).await?;
    let events = tenant.kubectl("get events --field-selector=involvedObject.name=private").await?;
    ensure!(events.contains("is not among the Gateways"), "the other route has {events}");
    tenant.kubectl("delete httproutes web private").await?;
    until_eq("the route to go", true, async || Ok(tenant.kubectl(&call).await?.starts_with("404")))
        .await?;
    step.end("it answers and gets its status, and a Gateway that is not shared is refused");
    Ok(())
}

async fn metrics(env: &NodeEnv, tenant: &NodeCluster) -> Result<()> {
    let step = Step::begin("`kubectl top`, and a HorizontalPodAutoscaler, with metrics-server");
    let mut busy = env.deployment("default/busy", &[], None);
    let container = &mut busy["spec"]["template"]["spec"]["containers"][0];
    container["command"] = json!(["sh", "-c", "while :; do :; done"]);
    container["resources"] = json!({"requests": {"cpu": "10m"}, "limits": {"cpu": "50m"}});
    tenant.apply(&[busy]).await?;
    tenant.kubectl("autoscale deployment busy --max=2").await?;
    after_heavy_work("the autoscaler", async || {
        let replicas = tenant.get("deployment busy").await?["spec"]["replicas"].take();
        ensure!(replicas == 2, "{}", tenant.kubectl("describe hpa").await?);
        Ok(())
    })
    .await?;
    let top = tenant.kubectl("top pods --all-namespaces --no-headers").await?;
    let own = tenant.kubectl("get pods --all-namespaces --output=name").await?;
    let is_own = |line: &str| line.split_whitespace().nth(1).is_some_and(|pod| own.contains(pod));
    ensure!(
        top.contains("busy-") && top.contains("kube-system") && top.lines().all(is_own),
        "it shows {top}"
    );
    ensure!(tenant.kubectl("top nodes --no-headers").await?.contains("Mi"), "no node has metrics");
    tenant.kubectl("delete hpa/busy deployment/busy --wait=false").await?;
    step.end("it shows the tenant's own pods only, and a busy Deployment grows");
    Ok(())
}
