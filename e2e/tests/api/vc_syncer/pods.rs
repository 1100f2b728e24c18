//! Pods and their nodes.

use anyhow::Result;
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::objects::{pod, running, service};
use mc_e2e::vc_syncer::{NODE, SuperCluster, tenant};
use mc_e2e::{Bed, ClusterOptions, eventually, run, until_eq};

use super::*;

pub(super) const WEB: &str = "default/web";
const COPY: &str = "blue-default/web";
const PHASE: &str = "/status/phase";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_pod_runs_on_a_virtual_node_and_ends_with_its_last_status,
        every_change_that_a_pod_allows_reaches_its_copy,
        a_pod_with_a_subdomain_frees_its_node_when_it_is_resized_down,
        a_pod_whose_copy_is_evicted_or_lost_is_deleted_and_never_run_again,
        a_refused_pod_is_reported_and_runs_once_the_quota_allows,
        an_older_tenant_causes_no_write_loop,
        an_older_super_cluster_causes_no_write_loop,
    ]
}

pub(super) async fn start_web(
    super_cluster: &SuperCluster,
    blue: &Cluster,
    original: &Value,
) -> Result<Value> {
    blue.apply(original).await?;
    let copy = super_cluster.run_pod(COPY, "10.244.0.7").await?;
    blue.await_field(kinds::POD, WEB, PHASE, "Running").await?;
    Ok(copy)
}

async fn a_pod_runs_on_a_virtual_node_and_ends_with_its_last_status(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(
        bed,
        &["--set=extraNodeLabels={rack},vnAgent.port=10560"],
        ["blue"],
    )
    .await?;
    blue.apply(&service("kube-system/kube-dns", json!({}))).await?;
    let mut web = pod(
        WEB,
        json!({"readinessGates": [{"conditionType": "lb.test/in"}], "terminationGracePeriodSeconds": 77}),
    );
    web["metadata"]["finalizers"] = json!(["job.test/tracking"]);
    blue.apply(&web).await?;
    let operator = super_cluster.operator.start(&["--virtual-node-linger=1s"]).await?;

    let (copy, dns) = (
        super_cluster.await_object(kinds::POD, COPY).await?,
        super_cluster.get(kinds::SERVICE, "blue-kube-system/kube-dns").await?,
    );
    assert_eq!(copy["spec"]["dnsConfig"]["nameservers"], json!([dns["spec"]["clusterIP"]]));
    assert_eq!(
        (&copy["metadata"]["labels"]["app.kubernetes.io/name"], &copy["metadata"]["finalizers"]),
        (&json!("web"), &Value::Null)
    );
    super_cluster.patch_status(kinds::POD, COPY, json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]})).await?;
    blue.await_field(kinds::POD, WEB, "/status/conditions/0/reason", "Unschedulable").await?;
    start_web(&super_cluster, &blue, &web).await?;
    blue.await_field(kinds::POD, WEB, "/spec/nodeName", NODE).await?;
    super_cluster
        .patch(kinds::POD, COPY, json!({"metadata": {"annotations": {"net.test/mac": "m"}}}))
        .await?;
    blue.await_field(kinds::POD, WEB, "/metadata/annotations/net.test~1mac", "m").await?;

    let mut conditions = blue.get(kinds::POD, WEB).await?["status"]["conditions"].take();
    conditions.as_array_mut().unwrap().push(json!({"type": "lb.test/in", "status": "True"}));
    blue.patch_status(kinds::POD, WEB, json!({"conditions": conditions})).await?;
    super_cluster.await_field(kinds::POD, COPY, "/status/conditions/5/type", "lb.test/in").await?;

    let node = blue.get(kinds::NODE, NODE).await?;
    assert_eq!(
        (&node["metadata"]["labels"]["rack"], &node["spec"]["unschedulable"]),
        (&json!("7"), &json!(true))
    );
    assert_eq!(
        (
            &node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"],
            node["status"]["addresses"].as_array().unwrap().len()
        ),
        (&json!(10560), 1)
    );
    super_cluster.patch_status(kinds::NODE, NODE, json!({"capacity": {"cpu": "16"}})).await?;
    blue.await_field(kinds::NODE, NODE, "/status/capacity/cpu", "16").await?;
    let cordon = json!([{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]);
    blue.await_field(kinds::NODE, NODE, "/spec/taints", cordon).await?;
    let lease = format!("kube-node-lease/{NODE}");
    let first = blue.await_object(kinds::LEASE, &lease).await?["spec"].take();
    until_eq(
        "a renewal",
        true,
        async || Ok(blue.get(kinds::LEASE, &lease).await?["spec"] != first),
    )
    .await?;

    blue.delete(kinds::POD, WEB).await?;
    super_cluster.await_field(kinds::POD, COPY, "/metadata/deletionGracePeriodSeconds", 77).await?;
    // It gets both of a kubelet's last acts at once.
    operator.signal(rustix::process::Signal::STOP)?;
    super_cluster.patch_status(kinds::POD, COPY, json!({"phase": "Succeeded"})).await?;
    super_cluster.delete_within(kinds::POD, COPY, 0).await?;
    operator.signal(rustix::process::Signal::CONT)?;
    blue.await_field(kinds::POD, WEB, "/metadata/deletionGracePeriodSeconds", 0).await?;
    blue.await_field(kinds::POD, WEB, PHASE, "Succeeded").await?;
    blue.await_absence(kinds::NODE, NODE).await?;
    assert_eq!(operator.logged("ERROR"), [""; 0]);
    Ok(())
}

/// It has a sidecar, and keys that the API server merges into its selectors.
fn modern_pod() -> Value {
    let container = |name| json!({"name": name, "image": "registry.test/web:1", "resources": {"requests": {"cpu": "100m"}}});
    let term = json!({"topologyKey": "zone", "labelSelector": {}, "matchLabelKeys": ["app.kubernetes.io/name"]});
    let (mut sidecar, mut spread) = (container("sidecar"), term.clone());
    sidecar["restartPolicy"] = "Always".into();
    (spread["maxSkew"], spread["whenUnsatisfiable"]) = (1.into(), "ScheduleAnyway".into());
    pod(
        WEB,
        json!({
            "initContainers": [sidecar],
            "containers": [container("main")],
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
            "topologySpreadConstraints": [spread],
        }),
    )
}

async fn edit(blue: &Cluster, through: Option<&str>, pointer: &str, value: Value) -> Result<()> {
    let mut spec = blue.get(kinds::POD, WEB).await?["spec"].take();
    *spec.pointer_mut(pointer).unwrap() = value;
    match through {
        Some(subresource) => {
            blue.patch_through(kinds::POD, WEB, subresource, json!({"spec": spec})).await.map(drop)
        }
        None => blue.patch(kinds::POD, WEB, json!({"spec": spec})).await.map(drop),
    }
}

async fn every_change_that_a_pod_allows_reaches_its_copy(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) =
        SuperCluster::with_tenants(bed, &["--set=isolation.allowTolerations={gpu}"], ["blue"])
            .await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let mut web = modern_pod();
    web["spec"]["schedulingGates"] = json!([{"name": "queue.test/wait"}]);
    blue.apply(&web).await?;
    super_cluster
        .await_field(kinds::POD, COPY, "/spec/schedulingGates/0/name", "queue.test/wait")
        .await?;
    blue.patch(
        kinds::POD,
        WEB,
        json!({"spec": {"schedulingGates": null, "nodeSelector": {"rack": "7"}}}),
    )
    .await?;
    super_cluster.await_field(kinds::POD, COPY, "/spec/schedulingGates", Value::Null).await?;
    let copy = super_cluster.run_pod(COPY, "10.244.0.7").await?;
    assert_eq!(
        (
            &copy["spec"]["nodeSelector"]["rack"],
            &copy["spec"]["initContainers"][0]["restartPolicy"]
        ),
        (&json!("7"), &json!("Always"))
    );
    blue.await_field(kinds::POD, WEB, "/status/initContainerStatuses/0/name", "sidecar").await?;

    let mut tolerations = copy["spec"]["tolerations"].clone();
    tolerations.as_array_mut().unwrap().push(json!({"key": "gpu", "operator": "Exists"}));
    blue.patch(
        kinds::POD,
        WEB,
        json!({"metadata": {"labels": {"new": "yes"}}, "spec": {"activeDeadlineSeconds": 900}}),
    )
    .await?;
    for (through, pointer, value) in [
        (None, "/containers/0/image", json!("registry.test/web:2")),
        (None, "/activeDeadlineSeconds", json!(800)),
        (None, "/tolerations", tolerations),
        (Some("resize"), "/initContainers/0/resources/requests/cpu", json!("200m")),
    ] {
        edit(&blue, through, pointer, value.clone()).await?;
        super_cluster.await_field(kinds::POD, COPY, &format!("/spec{pointer}"), value).await?;
    }
    // Pod Security refuses this one, as it does that of `kubectl debug --profile=general`.
    let tracer = json!({"name": "trace", "image": "registry.test/sh:1", "securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}});
    let debugger = json!({"name": "debug", "image": "registry.test/sh:1", "env": [{"name": "NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}]});
    blue.patch_through(
        kinds::POD,
        WEB,
        "ephemeralcontainers",
        json!({"spec": {"ephemeralContainers": [tracer, debugger]}}),
    )
    .await?;
    super_cluster
        .await_field(kinds::POD, COPY, "/spec/ephemeralContainers/0/name", "debug")
        .await?;
    let refusal = "/status/ephemeralContainerStatuses/0/state/terminated/reason";
    blue.await_field(kinds::POD, WEB, refusal, "RefusedBySuperCluster").await?;
    blue.await_warning("default", "violates PodSecurity").await?;
    let cpu = "/containers/0/resources/requests/cpu";
    edit(&blue, Some("resize"), cpu, "300m".into()).await?;
    super_cluster.await_field(kinds::POD, COPY, &format!("/spec{cpu}"), "300m").await?;
    let now = super_cluster.get(kinds::POD, COPY).await?;
    assert_eq!(
        now["spec"]["ephemeralContainers"][0]["env"].as_array().unwrap().last(),
        Some(&json!({"name": "NS", "value": "default"}))
    );
    assert_eq!(
        (&now["spec"]["containers"][0]["env"], &now["metadata"]["labels"]["new"]),
        (&copy["spec"]["containers"][0]["env"], &json!("yes"))
    );

    super_cluster.patch_status(kinds::POD, COPY, running(&now, "10.244.0.7")).await?;
    let generation = blue.get(kinds::POD, WEB).await?["metadata"]["generation"].take();
    blue.await_field(kinds::POD, WEB, "/status/observedGeneration", generation).await?;
    await_rest(&operator).await
}

async fn a_pod_with_a_subdomain_frees_its_node_when_it_is_resized_down(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    let both = |cpu, memory| {
        let amounts = json!({"cpu": cpu, "memory": memory});
        json!({"requests": amounts, "limits": amounts})
    };
    let main =
        json!({"name": "main", "image": "registry.test/db:1", "resources": both("4", "8Gi")});
    let spec = json!({"subdomain": "db", "containers": [main]});
    let init = "/spec/initContainers/0/resources";
    let copy = start_web(&super_cluster, &blue, &pod(WEB, spec.clone())).await?;
    assert_eq!(copy.pointer(init), Some(&both("50m", "32Mi")));
    assert_eq!(copy["status"]["qosClass"], "Guaranteed");
    edit(&blue, Some("resize"), "/containers/0/resources", both("1", "8Gi")).await?;
    let cpu = "/spec/containers/0/resources/requests/cpu";
    super_cluster.await_field(kinds::POD, COPY, cpu, "1").await?;

    let debugger = json!({"name": "debug", "image": "registry.test/sh:1"});
    let patch = json!({"spec": {"ephemeralContainers": [debugger]}});
    blue.patch_through(kinds::POD, WEB, "ephemeralcontainers", patch).await?;
    blue.await_warning("default", "`hostname -f` is short in debug").await?;

    let limits = json!({"spec": {"limits": [{"type": "Container", "min": {"cpu": "200m"}}]}});
    super_cluster.apply(&Kind("v1", "LimitRange").object("blue-default/least", limits)).await?;
    eventually("the LimitRange", async || {
        let args = "-n blue-default run a --image=a --dry-run=server --output=yaml".split(' ');
        let tried = run(super_cluster.tool(Program::Kubectl)?.args(args)).await?;
        anyhow::ensure!(tried.stdout.contains("cpu: 200m"), "{tried:?}");
        Ok(())
    })
    .await?;
    blue.apply(&pod("default/db", spec)).await?;
    super_cluster.await_field(kinds::POD, "blue-default/db", init, both("4", "8Gi")).await?;
    Ok(())
}

async fn a_pod_whose_copy_is_evicted_or_lost_is_deleted_and_never_run_again(
    bed: &Bed,
) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    let web = pod(WEB, json!({}));
    start_web(&super_cluster, &blue, &web).await?;
    super_cluster.delete_within(kinds::POD, COPY, 20).await?;
    blue.await_field(kinds::POD, WEB, "/metadata/deletionGracePeriodSeconds", 20).await?;
    super_cluster.delete_within(kinds::POD, COPY, 0).await?;
    blue.await_absence(kinds::POD, WEB).await?;

    // A successor of its name waits until the orphan has ended.
    start_web(&super_cluster, &blue, &web).await?;
    operator.stop().await?;
    blue.delete_within(kinds::POD, WEB, 0).await?;
    let successor = blue.apply(&web).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    super_cluster.await_field(kinds::POD, COPY, "/metadata/deletionGracePeriodSeconds", 30).await?;
    super_cluster.delete_within(kinds::POD, COPY, 0).await?;
    assert_eq!(
        start_web(&super_cluster, &blue, &web).await?.pointer(ORIGINAL_UID),
        successor.pointer(UID)
    );

    operator.stop().await?;
    super_cluster.delete_within(kinds::POD, COPY, 0).await?;
    super_cluster.delete(kinds::NODE, NODE).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    blue.await_absence(kinds::POD, WEB).await?;
    blue.await_absence(kinds::NODE, NODE).await?;
    assert!(!super_cluster.has(kinds::POD, COPY).await?);
    Ok(())
}

async fn a_refused_pod_is_reported_and_runs_once_the_quota_allows(bed: &Bed) -> Result<()> {
    const QUOTA: Kind = Kind("v1", "ResourceQuota");
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    super_cluster.await_object(kinds::NAMESPACE, "blue-default").await?;
    super_cluster
        .apply(&QUOTA.object("blue-default/none", json!({"spec": {"hard": {"pods": "0"}}})))
        .await?;
    super_cluster
        .patch_status(
            QUOTA,
            "blue-default/none",
            json!({"hard": {"pods": "0"}, "used": {"pods": "0"}}),
        )
        .await?;
    eventually("the quota", async || {
        let tried = run(super_cluster
            .tool(Program::Kubectl)?
            .args("-n blue-default run a --image=a --dry-run=server".split(' ')))
        .await?;
        anyhow::ensure!(tried.stderr.contains("exceeded quota"), "{tried:?}");
        Ok(())
    })
    .await?;

    let mut web = pod(WEB, json!({}));
    web["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "owner", "uid": "1"}]);
    blue.apply(&web).await?;
    blue.apply(&pod("default/brief", json!({}))).await?;
    let told = async || {
        let events = blue.list(kinds::EVENT, "default", "").await?;
        let about_quota = events.iter().filter(|event| {
            event["reason"] == "FailedCreate"
                && event["note"].to_string().contains("exceeded quota")
        });
        Ok(Value::from_iter(about_quota.map(|event| event["regarding"]["name"].clone())))
    };
    until_eq("the Events", json!(["brief", "owner", "web"]), told).await?;
    let status = super_cluster.operator.run(&["status"]).await?.success()?;
    assert!(status.contains("default/web") && status.contains("no copy yet"), "{status}");
    assert_eq!(super_cluster.list(kinds::SECRET, "blue-default", "").await?, [Value::Null; 0]);

    // A token Secret without a pod or an owner, as a restore can leave one.
    let metadata = json!({"labels": {"tenancy.x-k8s.io/v1.tokens-of": "1"}, "annotations": {"tenancy.x-k8s.io/v1.pod": "gone"}});
    let stray = "blue-default/vc-token-1";
    super_cluster.apply(&kinds::SECRET.object(stray, json!({"metadata": metadata}))).await?;
    super_cluster.await_absence(kinds::SECRET, stray).await?;

    super_cluster.delete(QUOTA, "blue-default/none").await?;
    super_cluster.await_object(kinds::POD, COPY).await?;
    assert_eq!(operator.metric("mc_reconcile_errors_total").await?, 0.0);
    Ok(())
}

async fn mixed(bed: &Bed, is_the_tenant_older: bool) -> Result<(SuperCluster, Cluster, Operator)> {
    let options = |is_older| ClusterOptions { is_older, ..ClusterOptions::default() };
    let (super_cluster, blue) = tokio::try_join!(
        Cluster::start(bed, "super", options(!is_the_tenant_older)),
        tenant(bed, "blue", options(is_the_tenant_older))
    )?;
    let super_cluster = SuperCluster::on(super_cluster, &[]).await?;
    super_cluster.attach(&blue).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    for object in [
        service(WEB, json!({"type": "LoadBalancer"})),
        endpoints(WEB, &["192.0.2.1"]),
        claim("default/data", json!({})),
        config_map(WEB, "a"),
    ] {
        blue.apply(&object).await?;
    }
    start_web(&super_cluster, &blue, &modern_pod()).await?;
    edit(&blue, None, "/containers/0/image", "registry.test/web:2".into()).await?;
    super_cluster
        .await_field(kinds::POD, COPY, "/spec/containers/0/image", "registry.test/web:2")
        .await?;
    await_rest(&operator).await?;
    Ok((super_cluster, blue, operator))
}

async fn an_older_tenant_causes_no_write_loop(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = mixed(bed, true).await?;
    let mut status = super_cluster.get(kinds::POD, COPY).await?["status"].take();
    (status["phase"], status["containerStatuses"][0]["stopSignal"]) =
        ("Succeeded".into(), "SIGTERM".into());
    super_cluster.patch_status(kinds::POD, COPY, status).await?;
    blue.await_field(kinds::POD, WEB, PHASE, "Succeeded").await?;
    let novel = "/status/containerStatuses/0/stopSignal";
    assert_eq!(super_cluster.get(kinds::POD, COPY).await?.pointer(novel), Some(&json!("SIGTERM")));
    assert_eq!(blue.get(kinds::POD, WEB).await?.pointer(novel), None);
    await_rest(&operator).await
}

async fn an_older_super_cluster_causes_no_write_loop(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = mixed(bed, false).await?;
    // A running pod's status would show that it cannot be resized, and the tenant would refuse.
    super_cluster
        .patch_status(
            kinds::POD,
            COPY,
            json!({"containerStatuses": null, "initContainerStatuses": null}),
        )
        .await?;
    blue.await_field(kinds::POD, WEB, "/status/containerStatuses", Value::Null).await?;
    edit(&blue, Some("resize"), "/containers/0/resources/requests/cpu", "200m".into()).await?;
    blue.await_warning("default", "cannot resize").await?;
    await_rest(&operator).await?;

    blue.apply(&pod("default/novel", json!({"resources": {"limits": {"cpu": "1"}}}))).await?;
    blue.await_warning("default", "unknown field").await?;
    assert!(!super_cluster.has(kinds::POD, "blue-default/novel").await?);
    Ok(())
}
