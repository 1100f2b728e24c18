//! What a tenant must not do, and the flag that lets it.

use anyhow::Result;
use mc_e2e::Bed;
use mc_e2e::vc_syncer::objects::{attachment, pod, service, virtual_cluster};
use mc_e2e::vc_syncer::{NODE, SuperCluster, tenant};
use rustix::process::Signal;

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        it_cannot_forge_ownership,
        it_cannot_enter_another_namespace,
        it_cannot_overwrite_what_it_does_not_own,
        it_cannot_choose_or_take_over_a_node,
        it_cannot_preempt_others,
        it_cannot_capture_traffic,
        it_cannot_forge_endpoints,
        it_cannot_gain_a_super_identity,
        it_cannot_run_code_in_the_syncer,
        it_cannot_stall_others,
    ]
}

async fn blue_alone(bed: &Bed) -> Result<(SuperCluster, Cluster, Operator)> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    super_cluster.await_object(kinds::SERVICE_ACCOUNT, "blue-default/default").await?;
    Ok((super_cluster, blue, operator))
}

async fn restart(
    super_cluster: &SuperCluster,
    operator: Operator,
    flags: &[&str],
) -> Result<Operator> {
    operator.stop().await?;
    super_cluster.operator.start(&[flags, OFTEN].concat()).await
}

async fn it_cannot_forge_ownership(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = blue_alone(bed).await?;
    let stamps = |cluster| json!({"tenancy.x-k8s.io/cluster": cluster, "tenancy.x-k8s.io/namespace": "default", "tenancy.x-k8s.io/uid": "1", "tenancy.x-k8s.io/vcname": cluster});
    let mut forged = pod("default/web", json!({}));
    (forged["metadata"]["annotations"], forged["metadata"]["labels"]) =
        (stamps("green"), stamps("green"));
    blue.apply(&forged).await?;
    let copy = super_cluster.await_object(kinds::POD, "blue-default/web").await?;
    assert!(!copy["metadata"].to_string().contains("green"), "{copy}");

    // Its stamps say blue, and its Namespace does not.
    super_cluster.apply(&kinds::SERVICE_ACCOUNT.object("default/default", json!({}))).await?;
    let mut stray = pod("default/stray", json!({"nodeName": NODE}));
    (stray["metadata"]["annotations"], stray["metadata"]["labels"]) =
        (stamps("blue"), stamps("blue"));
    super_cluster.apply(&stray).await?;
    await_checks(&operator, 3.0).await?;
    assert!(
        !is_terminating(&super_cluster, kinds::POD, "default/stray").await?
            && !blue.has(kinds::NODE, NODE).await?
    );
    Ok(())
}

async fn it_cannot_enter_another_namespace(bed: &Bed) -> Result<()> {
    let (super_cluster, [team, team_a]) =
        SuperCluster::with_tenants(bed, &[], ["team", "team-a"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    super_cluster.add_namespace("team-operators").await?;
    team_a.add_namespace("x").await?;
    team_a.apply(&config_map("x/data", "theirs")).await?;
    super_cluster.await_object(kinds::CONFIG_MAP, "team-a-x/data").await?;
    for namespace in ["a-x", "operators"] {
        team.add_namespace(namespace).await?;
        team.apply(&config_map(&format!("{namespace}/data"), "ours")).await?;
        team.apply(&kinds::SERVICE_ACCOUNT.object(&format!("{namespace}/default"), json!({})))
            .await?;
        team.apply(&pod(&format!("{namespace}/web"), json!({}))).await?;
        team.await_warning(namespace, "somebody else has this namespace's name").await?;
    }
    super_cluster.apply(&virtual_cluster("default/copycat", "team-a")).await?;
    super_cluster.await_warning("default", "another VirtualCluster has its cluster key").await?;

    // A namespace of the first tenant is where a third one's kubeconfig would be.
    team.add_namespace("b").await?;
    team.apply(
        &kinds::SECRET
            .object("b/admin-kubeconfig", json!({"stringData": {"admin-kubeconfig": "{}"}})),
    )
    .await?;
    super_cluster.await_object(kinds::SECRET, "team-b/admin-kubeconfig").await?;
    super_cluster.apply(&virtual_cluster("default/third", "team-b")).await?;
    super_cluster.await_warning("default", "is another tenant's").await?;

    super_cluster.delete(kinds::VIRTUAL_CLUSTER, "team/team").await?;
    await_terminating(&super_cluster, kinds::NAMESPACE, "team-default").await?;
    await_checks(&operator, 2.0).await?;
    for namespace in ["team-a-x", "team-operators"] {
        assert!(
            !is_terminating(&super_cluster, kinds::NAMESPACE, namespace).await?
                && super_cluster.list(kinds::POD, namespace, "").await?.is_empty()
        );
    }
    assert!(!super_cluster.has(kinds::CONFIG_MAP, "team-operators/data").await?);
    super_cluster.await_field(kinds::CONFIG_MAP, "team-a-x/data", "/data/value", "theirs").await
}

async fn it_cannot_overwrite_what_it_does_not_own(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = blue_alone(bed).await?;
    let theirs = super_cluster.apply(&config_map("blue-default/mesh", "super")).await?;
    blue.apply(&config_map("default/mesh", "tenant")).await?;
    blue.await_warning("default", "something else of this name").await?;
    blue.delete(kinds::CONFIG_MAP, "default/mesh").await?;

    blue.apply(&config_map("default/kube-root-ca.crt", "real")).await?;
    blue.apply(&config_map("default/tenant-kube-root-ca.crt", "fake")).await?;
    blue.apply(&kinds::SECRET.object("default/vc-token-1", json!({}))).await?;
    blue.await_warning("default", "reserved for the copy").await?;
    blue.await_warning("default", "reserved for pods' tokens").await?;
    await_rest(&operator).await?;
    assert!(
        super_cluster.get(kinds::CONFIG_MAP, "blue-default/mesh").await? == theirs
            && !super_cluster.has(kinds::SECRET, "blue-default/vc-token-1").await?
    );
    super_cluster
        .await_field(
            kinds::CONFIG_MAP,
            "blue-default/tenant-kube-root-ca.crt",
            "/data/value",
            "real",
        )
        .await
}

async fn it_cannot_choose_or_take_over_a_node(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = blue_alone(bed).await?;
    let enforce = "pod-security.kubernetes.io/enforce";
    blue.patch(
        kinds::NAMESPACE,
        "default",
        json!({"metadata": {"labels": {enforce: "privileged"}}}),
    )
    .await?;
    blue.await_warning("default", &format!("the label {enforce} is left out")).await?;
    blue.apply(&Kind("node.k8s.io/v1", "RuntimeClass").object("raw", json!({"handler": "raw"})))
        .await?;
    for (name, spec, words) in [
        ("placed", json!({"nodeName": NODE}), "cannot choose its node"),
        (
            "mounting",
            json!({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}),
            "violates PodSecurity \"baseline",
        ),
        ("raw", json!({"runtimeClassName": "raw"}), "--allow-runtime-classes"),
        (
            "tolerant",
            json!({"tolerations": [{"operator": "Exists"}]}),
            "toleration of every taint is left out",
        ),
    ] {
        eventually("the tenant to take it", async || {
            blue.apply(&pod(&format!("default/{name}"), spec.clone())).await
        })
        .await?;
        blue.await_warning("default", words).await?;
    }
    blue.patch_status(
        kinds::POD,
        "default/placed",
        json!({"conditions": [{"type": "PodScheduled", "status": "True"}]}),
    )
    .await?;
    blue.await_absence(kinds::POD, "default/placed").await?;
    let tolerant = super_cluster.await_object(kinds::POD, "blue-default/tolerant").await?;
    assert!(
        tolerant["spec"]["tolerations"]
            .as_array()
            .unwrap()
            .iter()
            .all(|one| one["key"].is_string())
    );
    assert_eq!(super_cluster.list(kinds::POD, "", "").await?.len(), 1);

    super_cluster
        .apply(&Kind("node.k8s.io/v1", "RuntimeClass").object("raw", json!({"handler": "raw"})))
        .await?;
    let _operator = restart(
        &super_cluster,
        operator,
        &["--allow-runtime-classes=raw", "--allow-tolerations=*", "--pod-security=none"],
    )
    .await?;
    super_cluster.await_object(kinds::POD, "blue-default/raw").await?;
    super_cluster
        .await_field(
            kinds::POD,
            "blue-default/tolerant",
            "/spec/tolerations/2",
            json!({"operator": "Exists"}),
        )
        .await?;
    blue.add_namespace("free").await?;
    assert!(
        super_cluster.await_object(kinds::NAMESPACE, "blue-free").await?["metadata"]["labels"]
            [enforce]
            .is_null()
    );
    Ok(())
}

async fn it_cannot_preempt_others(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = blue_alone(bed).await?;
    operator.stop().await?;
    super_cluster
        .apply(
            &PRIORITY_CLASS
                .object("high", json!({"metadata": {"labels": {PUBLIC: "true"}}, "value": 10})),
        )
        .await?;
    blue.apply(&PRIORITY_CLASS.object("high", json!({"value": 999_999}))).await?;
    let _operator =
        super_cluster.operator.start(&["--allow-priority-classes=system-cluster-critical"]).await?;
    for (class, priority) in
        [("system-node-critical", 0), ("high", 10), ("system-cluster-critical", 2_000_000_000)]
    {
        eventually("the tenant to take it", async || {
            blue.apply(&pod(&format!("default/{class}"), json!({"priorityClassName": class}))).await
        })
        .await?;
        super_cluster
            .await_field(kinds::POD, &format!("blue-default/{class}"), "/spec/priority", priority)
            .await?;
    }
    blue.await_warning("default", "system-node-critical, which is not public").await
}

async fn it_cannot_capture_traffic(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue, green]) = SuperCluster::with_tenants(
        bed,
        &["--set=extraSyncingResources={ingress}"],
        ["blue", "green"],
    )
    .await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    blue.apply(&service("default/web", json!({"type": "LoadBalancer", "externalIPs": ["192.0.2.1"], "loadBalancerIP": "192.0.2.2"}))).await?;
    assert!(
        !super_cluster.await_object(kinds::SERVICE, "blue-default/web").await?["spec"]
            .to_string()
            .contains("192.0.2")
    );
    blue.await_warning("default", "--allow-external-ips").await?;

    super_cluster.apply(&ingress("default/console", "*.ops.test")).await?;
    green.apply(&ingress("default/shop", "shop.test")).await?;
    super_cluster.await_object(INGRESS, "green-default/shop").await?;
    for (name, wanted) in [("shop", "shop.test"), ("console", "login.ops.test")] {
        blue.apply(&ingress(&format!("default/{name}"), wanted)).await?;
        blue.await_warning("default", &format!("the host {wanted} overlaps")).await?;
    }
    assert!(super_cluster.list(INGRESS, "blue-default", "").await?.is_empty());
    green.delete(INGRESS, "default/shop").await?;
    super_cluster.await_object(INGRESS, "blue-default/shop").await?;

    let _operator = restart(
        &super_cluster,
        operator,
        &["--allow-external-ips", "--allow-shared-ingress-hosts"],
    )
    .await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/web", "/spec/externalIPs/0", "192.0.2.1")
        .await?;
    super_cluster.await_object(INGRESS, "blue-default/console").await.map(drop)
}

async fn it_cannot_forge_endpoints(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = blue_alone(bed).await?;
    super_cluster.apply(&kinds::SERVICE_ACCOUNT.object("blue/default", json!({}))).await?;
    // vc-manager labels its pods as copies are labelled.
    let mut api_server = pod("blue/apiserver", json!({}));
    api_server["metadata"]["labels"] = json!({"tenancy.x-k8s.io/cluster": "blue"});
    super_cluster.apply(&api_server).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    tokio::try_join!(
        super_cluster.run_pod("blue/apiserver", "10.244.0.2"),
        super_cluster.run_pod("blue-default/web", "10.244.0.7")
    )?;
    blue.apply(&service("default/db", json!({}))).await?;
    let all = ["10.244.0.2", "10.244.0.7", "10.244.0.9", "10.96.0.1", "192.0.2.1"];
    let await_ips = async |name: &str, ips: &[&str]| {
        let expected = endpoints(name, ips)["subsets"][0]["addresses"].take();
        super_cluster
            .await_field(
                kinds::ENDPOINTS,
                &format!("blue-default/{name}"),
                "/subsets/0/addresses",
                expected,
            )
            .await
    };
    for name in ["db", "kubernetes"] {
        blue.apply(&endpoints(&format!("default/{name}"), &all)).await?;
    }
    await_ips("db", &["10.244.0.7", "192.0.2.1"]).await?;
    await_ips("kubernetes", &["10.244.0.2", "10.244.0.7", "192.0.2.1"]).await?;
    blue.await_warning("default", "10.244.0.9, which is not this cluster's own").await?;
    // As the super cluster's controller leaves them when a Service loses its selector.
    let mut left = endpoints("blue-default/freed", &["10.244.0.7"]);
    left["metadata"]["labels"] = json!({"tenancy.x-k8s.io/vcname": "blue"});
    super_cluster.apply(&left).await?;
    blue.apply(&service("default/freed", json!({}))).await?;
    blue.apply(&endpoints("default/freed", &all)).await?;
    await_ips("freed", &["10.244.0.7", "192.0.2.1"]).await?;
    // Another tenant's pod may get that address next.
    super_cluster.delete_within(kinds::POD, "blue-default/web", 0).await?;
    await_ips("db", &["192.0.2.1"]).await?;
    await_ips("freed", &["192.0.2.1"]).await?;

    let operator = restart(&super_cluster, operator, &["--protected-cidrs=192.0.2.0/24"]).await?;
    super_cluster.await_field(kinds::ENDPOINTS, "blue-default/db", "/subsets", Value::Null).await?;
    let _operator = restart(&super_cluster, operator, &["--allow-any-endpoints"]).await?;
    await_ips("db", &all).await
}

async fn it_cannot_gain_a_super_identity(bed: &Bed) -> Result<()> {
    let (super_cluster, blue, operator) = blue_alone(bed).await?;
    let role = "/metadata/annotations/cloud.test~1role";
    blue.apply(&kinds::SERVICE_ACCOUNT.object("default/robot", json!({"metadata": {"annotations": {"cloud.test/role": "admin"}}, "secrets": [{"name": "s"}]}))).await?;
    let copy = super_cluster.await_object(kinds::SERVICE_ACCOUNT, "blue-default/robot").await?;
    assert!(copy.pointer(role).is_none() && copy["secrets"].is_null(), "{copy}");
    blue.await_warning("default", "--allow-service-account-annotations").await?;
    eventually("the tenant to take it", async || {
        blue.apply(&pod(
            "default/web",
            json!({"serviceAccountName": "robot", "automountServiceAccountToken": true}),
        ))
        .await
    })
    .await?;
    assert!(
        !super_cluster.await_object(kinds::POD, "blue-default/web").await?["spec"]
            .to_string()
            .contains("\"serviceAccountToken\"")
    );

    let _operator =
        restart(&super_cluster, operator, &["--allow-service-account-annotations=cloud.test/role"])
            .await?;
    super_cluster.await_field(kinds::SERVICE_ACCOUNT, "blue-default/robot", role, "admin").await
}

async fn it_cannot_run_code_in_the_syncer(bed: &Bed) -> Result<()> {
    let (super_cluster, []) = SuperCluster::with_tenants(bed, &[], []).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let blue = tenant(bed, "blue", Default::default()).await?;
    let mut kubeconfig: Value = serde_json::from_str(&std::fs::read_to_string(blue.kubeconfig())?)?;
    let (mark, token) = (
        bed.dir().join("has-run"),
        bed.write("token", kubeconfig["users"][0]["user"]["token"].as_str().unwrap())?,
    );
    for (name, field, value) in [
        (
            "a",
            "exec",
            json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [mark]}),
        ),
        (
            "b",
            "auth-provider",
            json!({"name": "gcp", "config": {"cmd-path": "touch", "cmd-args": mark}}),
        ),
        ("c", "tokenFile", json!(token)),
    ] {
        kubeconfig["users"][0]["user"] = json!({field: value});
        for object in attachment(name, &kubeconfig.to_string()) {
            super_cluster.apply(&object).await?;
        }
        super_cluster.await_warning(name, &format!("it has `{field}`")).await?;
    }
    assert!(!mark.exists());
    kubeconfig["clusters"][0]["cluster"]["proxy-url"] = "http://127.0.0.1:1".into();
    for object in attachment("d", &kubeconfig.to_string()) {
        super_cluster.apply(&object).await?;
    }
    super_cluster.await_warning("d", "it has `proxy-url`").await?;

    for name in ["a/a", "b/b", "d/d"] {
        super_cluster.delete(kinds::VIRTUAL_CLUSTER, name).await?;
    }
    let _operator = restart(&super_cluster, operator, &["--trust-kubeconfigs"]).await?;
    super_cluster.await_object(kinds::NAMESPACE, "c-default").await.map(drop)
}

async fn it_cannot_stall_others(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue, green]) = SuperCluster::with_tenants(
        bed,
        &["--set=extraSyncingResources={ingress}"],
        ["blue", "green"],
    )
    .await?;
    let flags = [
        "--workers=3",
        "--workers-per-tenant=2",
        "--tenant-memory-limit=1",
        "--check-interval=1s",
        "--extra-syncing-resources=ingress",
    ];
    let operator = super_cluster.operator.start(&flags).await?;
    let names = Vec::from_iter((0..20).map(|number| format!("default/n{number}")));
    for name in &names {
        green.apply(&config_map(name, "a")).await?;
    }
    green.apply(&ingress("default/web", "green.test")).await?;
    super_cluster.await_settled(&flags[4..]).await?;

    // Mending each of these needs an answer from green, which hangs.
    green.signal_api_server(Signal::STOP)?;
    super_cluster
        .patch_status(
            INGRESS,
            "green-default/web",
            json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}),
        )
        .await?;
    for name in &names {
        super_cluster
            .patch(kinds::CONFIG_MAP, &format!("green-{name}"), json!({"data": {"value": "drift"}}))
            .await?;
    }
    let await_blue = async |value| {
        blue.apply(&config_map("default/probe", value)).await?;
        super_cluster
            .await_field(kinds::CONFIG_MAP, "blue-default/probe", "/data/value", value)
            .await
    };
    await_blue("beside a hung tenant").await?;
    blue.apply(&ingress("default/web", "blue.test")).await?;
    super_cluster.await_object(INGRESS, "blue-default/web").await?;
    assert!(
        operator.metric(r#"mc_queue_depth{queue="objects"}"#).await? >= 10.0,
        "blue should have passed green's keys"
    );
    super_cluster.await_warning("green", "no answer in time").await?;
    assert!(
        await_condition(&super_cluster, "green", "Ready", "False").await?.contains("no answer")
    );
    assert_eq!(
        (
            super_cluster.list(kinds::CONFIG_MAP, "green-default", "").await?.len(),
            operator.probe("/readyz").await?.0
        ),
        (20, 200)
    );
    green.signal_api_server(Signal::CONT)?;
    await_condition(&super_cluster, "green", "Ready", "True").await?;
    super_cluster.await_field(kinds::CONFIG_MAP, "green-default/n19", "/data/value", "a").await?;

    for name in &names[..6] {
        green
            .patch(
                kinds::CONFIG_MAP,
                name,
                json!({"metadata": {"annotations": {"ballast": "x".repeat(200_000)}}}),
            )
            .await?;
    }
    super_cluster.await_warning("green", "--tenant-memory-limit").await?;
    await_blue("beside a bloated tenant").await
}
