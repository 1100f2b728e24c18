//! Objects to start from, and short ways to wait. Pod addresses are only data: nothing dials them.

use anyhow::{Context, Result, ensure};
use mc_e2e::cloudmap_mcs::{CLUSTERSET, ClusterSet, Member, describe_endpoints};
pub(crate) use mc_e2e::cloudmap_mcs::{http_service, slice};
use mc_e2e::emulator::{Attributes, Settings};
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Cluster, ClusterOptions, Kind, Operator, eventually, kinds, run, until_eq};
use serde_json::Value;

pub(crate) const WEB: &str = "demo/web";
pub(crate) const RECORDS: &str = "demo/_mcs-exports";
pub(crate) const FINALIZER: &str = "multicluster.k8s.aws/service-export-finalizer";
pub(crate) const HEARTBEATS: &str = "_mcs-clusters/heartbeats";
pub(crate) const CLAIMS: &str = "_mcs-clusters/claims";

/// The Service that leads to every export of [`WEB`] in the single-ip layout.
pub(crate) const WEB_SINGLE: &str = "demo/imported-defcrd02i0";

/// Everything is read often, so what a test registers by hand is seen at once.
pub(crate) const FAST: &[&str] = &["--poll-interval=100ms", "--resync-interval=200ms"];

/// A service is read only when a record calls for it.
pub(crate) const BY_RECORDS: &[&str] =
    &[FAST[0], "--resync-interval=1h", "--service-poll-interval=1h"];

pub(crate) const DUAL_STACK: ClusterOptions = ClusterOptions {
    service_range: "10.96.0.0/16,fd00:96::/112",
    controllers: false,
    is_older: false,
};

/// A clusterset whose one member is `east`. Other clusters are played by [`from_upstream`].
pub(crate) async fn east_alone(bed: &Bed) -> Result<(ClusterSet, Member)> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let east = set.add("east", ClusterOptions::default()).await?;
    Ok((set, east))
}

/// A clusterset of `east` and `west`.
pub(crate) async fn pair(bed: &Bed) -> Result<(ClusterSet, Member, Member)> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let options = ClusterOptions::default();
    let (east, west) = tokio::try_join!(set.add("east", options), set.add("west", options))?;
    Ok((set, east, west))
}

/// Registers `address` under the id, and with the attributes, that upstream in `cluster` would
/// give it, but for `changes`. Returns the id.
pub(crate) fn from_upstream(
    set: &ClusterSet,
    service: &str,
    cluster: &str,
    address: &str,
    changes: &[(&str, &str)],
) -> Result<String> {
    let id = format!("tcp-{}-8080", address.replace(['.', ':'], "_"));
    set.cloud_map.register(service, &id, &upstream_attributes(cluster, address, changes))?;
    Ok(id)
}

pub(crate) fn upstream_attributes(
    cluster: &str,
    address: &str,
    changes: &[(&str, &str)],
) -> Attributes {
    let usual = [
        (if address.contains(':') { "AWS_INSTANCE_IPV6" } else { "AWS_INSTANCE_IPV4" }, address),
        ("AWS_INSTANCE_PORT", "8080"),
        ("ENDPOINT_PORT_NAME", "http"),
        ("ENDPOINT_PROTOCOL", "TCP"),
        ("SERVICE_PORT", "80"),
        ("SERVICE_PORT_NAME", "http"),
        ("SERVICE_PROTOCOL", "TCP"),
        ("SERVICE_TARGET_PORT", "8080"),
        ("SERVICE_TYPE", "ClusterSetIP"),
        ("CLUSTER_ID", cluster),
        ("CLUSTERSET_ID", CLUSTERSET),
        ("READY", "true"),
        ("SERVICE_EXPORT_CREATION_TIMESTAMP", "1640995200000"),
        ("HOSTNAME", ""),
        ("NODENAME", ""),
        ("K8S_CONTROLLER", "aws-cloud-map-mcs-controller-for-k8s 0.0.1 (abcd)"),
    ];
    usual.iter().chain(changes).map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

pub(crate) async fn set_pods(member: &Member, service: &str, addresses: &[&str]) -> Result<()> {
    member.apply(&slice(service, "a", addresses)).await.map(drop)
}

/// Creates a Service with pods at `addresses`, and exports it. Returns the ServiceExport.
pub(crate) async fn serve(member: &Member, service: &str, addresses: &[&str]) -> Result<Value> {
    member.apply(&http_service(service)).await?;
    set_pods(member, service, addresses).await?;
    member.export(service).await
}

pub(crate) async fn await_imported(
    member: &Member,
    import: &str,
    addresses: &[&str],
) -> Result<()> {
    let what = format!("{}'s endpoints of {import}", member.name);
    until_eq(&what, addresses, async || member.imported(import).await).await
}

pub(crate) async fn await_instances(set: &ClusterSet, service: &str, ids: &[&str]) -> Result<()> {
    let registered = async || Ok(Vec::from_iter(set.cloud_map.instances(service).into_keys()));
    until_eq(&format!("the instances of {service}"), ids, registered).await
}

pub(crate) async fn await_gone(member: &Member, kind: Kind<'_>, key: &str) -> Result<()> {
    until_eq(&format!("the {} {key} to go", kind.1), false, async || member.has(kind, key).await)
        .await
}

/// Waits until an object has `expected` at a JSON `pointer`; `null` stands for nothing.
pub(crate) async fn await_field(
    member: &Member,
    kind: Kind<'_>,
    key: &str,
    pointer: &str,
    expected: Value,
) -> Result<()> {
    let field =
        async || Ok(member.get(kind, key).await?.pointer(pointer).cloned().unwrap_or_default());
    until_eq(&format!("{pointer} of the {} {key}", kind.1), expected, field).await
}

/// Waits for an export's condition to have `reason`, and returns its message.
pub(crate) async fn await_condition(
    member: &Member,
    export: &str,
    kind: &str,
    reason: &str,
) -> Result<String> {
    eventually(&format!("{kind} of {export} to be {reason}"), async || {
        let export = member.get(kinds::EXPORT, export).await?;
        let conditions = export["status"]["conditions"].as_array().context("no conditions")?;
        let condition =
            conditions.iter().find(|c| c["type"] == kind).context("no such condition")?;
        ensure!(condition["reason"] == reason, "{condition}");
        ensure!(
            (condition["status"] == "True")
                == (matches!(reason, "Valid" | "Exported") || reason.ends_with("Conflict")),
            "{condition}"
        );
        Ok(text(&condition["message"]))
    })
    .await
}

/// Waits for an Event in `demo` with `reason`, and returns the notes of all such.
pub(crate) async fn await_events(member: &Member, reason: &str) -> Result<Vec<String>> {
    eventually(&format!("an Event {reason}"), async || {
        let mut events = member.list(kinds::EVENT, "demo", "").await?;
        events.retain(|event| {
            event["reason"] == reason
                && event["type"] == "Warning"
                && event["reportingController"] == "cloudmap-mcs"
        });
        ensure!(!events.is_empty(), "there is none");
        Ok(events.iter().map(|event| text(&event["note"])).collect())
    })
    .await
}

/// Waits until the operator may write, and Cloud Map has its claim to its cluster's id.
pub(crate) async fn await_holding(set: &ClusterSet, operator: &Operator) -> Result<()> {
    operator.await_log("holding the cluster's id").await?;
    let holds = |claim: &Attributes| claim["MCS_STATE"] == "holding";
    until_eq("a claim", true, async || Ok(set.cloud_map.instances(CLAIMS).values().any(holds)))
        .await
}

/// The operator's writes, but for those of its claim and its heartbeat.
pub(crate) async fn writes(operator: &Operator) -> Result<f64> {
    let metrics = operator.metrics().await?;
    let counts = metrics.lines().filter(|line| line.starts_with("mc_writes_total"));
    let counts = counts
        .filter(|line| !line.contains("CloudMapClaim") && !line.contains("CloudMapHeartbeat"));
    Ok(counts.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}

/// How many calls have come in to register an instance in a service of this name.
pub(crate) fn registrations(set: &ClusterSet, service: &str) -> u64 {
    let key = ("RegisterInstance".to_owned(), service.to_owned());
    set.cloud_map.writes_by_service().get(&key).copied().unwrap_or(0)
}

/// Runs a `kubectl` command that a message ends with.
pub(crate) async fn run_advice(cluster: &Cluster, message: &str) -> Result<()> {
    let (_, command) = message.split_once("run: kubectl ").context("it names no command")?;
    let args = command.lines().next().unwrap_or_default().split(' ');
    run(cluster.tool(Program::Kubectl)?.args(args)).await?.success().map(drop)
}

/// Lets the operator read Cloud Map many more times. After that, what it has not done it will not do.
pub(crate) async fn await_polls(operator: &Operator) -> Result<()> {
    operator.await_more("mc_reconciles_total{queue=\"cloudmap-read\"}", 25.0).await
}

/// Asserts that the operator soon writes nothing more.
pub(crate) async fn assert_comes_to_rest(operator: &Operator) -> Result<()> {
    await_polls(operator).await?;
    let before = writes(operator).await?;
    await_polls(operator).await?;
    assert_eq!(writes(operator).await?, before);
    Ok(())
}

/// Where kube-proxy would send each port of a Service, as `TCP/80 10.0.0.1`, sorted.
pub(crate) async fn routes(member: &Member, service: &str) -> Result<Vec<String>> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let (namespace, name) = service.split_once('/').context("no namespace")?;
    let slices =
        member.list(kinds::SLICE, namespace, &format!("kubernetes.io/service-name={name}")).await?;
    let mut routes = Vec::new();
    for port in items(&member.get(kinds::SERVICE, service).await?["spec"]["ports"]) {
        let has_port = |slice: &&Value| {
            items(&slice["ports"]).iter().any(|own| text(&own["name"]) == text(&port["name"]))
        };
        for pod in describe_endpoints(&Vec::from_iter(slices.iter().filter(has_port).cloned())) {
            routes.push(format!("{}/{} {pod}", text(&port["protocol"]), port["port"]));
        }
    }
    routes.sort();
    Ok(routes)
}

/// The ids of the instances that upstream's query would find.
pub(crate) fn seen_by_upstream(set: &ClusterSet, service: &str) -> Vec<String> {
    let mut instances = set.cloud_map.instances(service);
    instances.retain(|_, found| found.get("CLUSTERSET_ID").is_some_and(|id| id == CLUSTERSET));
    instances.into_keys().collect()
}

/// Waits until the import has an IP, and returns them all.
pub(crate) async fn await_ips(member: &Member, import: &str) -> Result<Value> {
    eventually(&format!("an IP for {import}"), async || {
        let ips = member.get(kinds::IMPORT, import).await?["spec"]["ips"].take();
        ensure!(ips[0].is_string(), "it has none");
        Ok(ips)
    })
    .await
}

/// `field` of the metadata of the import, its Services and its slices.
pub(crate) async fn imported_metadata(
    member: &Member,
    import: &str,
    field: &str,
) -> Result<Vec<String>> {
    let mut objects = vec![member.get(kinds::IMPORT, import).await?];
    objects.extend(member.derived(kinds::SERVICE, import).await?);
    objects.extend(member.derived(kinds::SLICE, import).await?);
    Ok(objects.iter().map(|object| text(&object["metadata"][field])).collect())
}

/// The derived Service for one exporting cluster.
pub(crate) async fn derived_service(member: &Member, import: &str, cluster: &str) -> Result<Value> {
    let mut services = member.derived(kinds::SERVICE, import).await?.into_iter();
    let label = "multicluster.kubernetes.io/source-cluster";
    services
        .find(|service| service["metadata"]["labels"][label] == cluster)
        .context("no derived Service")
}

/// The operator's warnings and errors.
pub(crate) fn complaints(operator: &Operator) -> Vec<String> {
    [operator.logged("WARN"), operator.logged("ERROR")].concat()
}

/// Asserts that the operator has complained exactly once about `cause`, and named `fix`.
#[track_caller]
pub(crate) fn assert_said_once(operator: &Operator, cause: &str, fix: &str) {
    let mut said = complaints(operator);
    said.retain(|line| line.contains(cause));
    assert!(
        matches!(&said[..], [line] if line.contains(fix)),
        "{cause:?} and {fix:?} in {said:#?}"
    );
}

pub(crate) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub(crate) fn key_of(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub(crate) fn created_millis(object: &Value) -> Result<String> {
    let created: k8s_openapi::jiff::Timestamp =
        text(&object["metadata"]["creationTimestamp"]).parse()?;
    Ok(created.as_millisecond().to_string())
}
