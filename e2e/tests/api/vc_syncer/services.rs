//! Services, their addresses, and Ingresses.

use anyhow::Result;
use mc_e2e::vc_syncer::objects::{pod, service};
use mc_e2e::vc_syncer::{SuperCluster, tenant};
use mc_e2e::{Bed, ClusterOptions};

use super::*;
use crate::is_denied_by_policy;

const IP: &str = "/spec/clusterIP";
const SUPER_IP: &str = "/metadata/annotations/transparency.tenancy.x-k8s.io~1clusterIP";
const NODE_PORT: &str = "/spec/ports/0/nodePort";

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_service_keeps_its_allocations_through_edits_and_shows_them_upward,
        manual_addresses_arrive_exactly_once,
        a_mirrored_service_gets_its_copys_ip_and_loses_nothing,
        mirroring_loses_no_service_to_a_policy_nor_what_it_owns,
        a_service_shows_the_ip_and_node_port_that_work_and_keeps_its_managers,
        a_former_alias_keeps_its_ip,
        a_tenant_that_cannot_have_the_ips_is_told_how,
        upstreams_gates_have_their_effects,
    ]
}

async fn a_service_keeps_its_allocations_through_edits_and_shows_them_upward(
    bed: &Bed,
) -> Result<()> {
    let dual_stack =
        ClusterOptions { service_range: "10.96.0.0/16,fd00:96::/112", ..ClusterOptions::default() };
    let (super_cluster, blue) = tokio::try_join!(
        SuperCluster::start(bed, &["--set=extraSyncingResources={ingress}"]),
        tenant(bed, "blue", dual_stack)
    )?;
    super_cluster.attach(&blue).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ipFamilyPolicy": "PreferDualStack", "selector": {"a": "b"}});
    let original = blue.apply(&service("default/web", spec)).await?;
    let copy = super_cluster.await_object(kinds::SERVICE, "blue-default/web").await?;
    assert_eq!(
        (original["spec"]["ipFamilies"].as_array().unwrap().len(), &copy["spec"]["ipFamilies"]),
        (2, &json!(["IPv4"]))
    );
    assert_eq!(
        copy["metadata"]["annotations"]["tenancy.x-k8s.io/clusterIP"],
        original["spec"]["clusterIP"]
    );
    assert_eq!(copy["spec"]["healthCheckNodePort"], original["spec"]["healthCheckNodePort"]);
    blue.await_field(kinds::SERVICE, "default/web", SUPER_IP, copy["spec"]["clusterIP"].clone())
        .await?;
    super_cluster
        .patch_status(
            kinds::SERVICE,
            "blue-default/web",
            json!({"loadBalancer": {"ingress": [{"hostname": "lb.test"}]}}),
        )
        .await?;
    blue.await_field(
        kinds::SERVICE,
        "default/web",
        "/status/loadBalancer/ingress/0/hostname",
        "lb.test",
    )
    .await?;

    let ports = json!([{"name": "first", "port": 1}, original["spec"]["ports"][0]]);
    blue.patch(kinds::SERVICE, "default/web", json!({"spec": {"ports": ports}})).await?;
    super_cluster
        .await_field(
            kinds::SERVICE,
            "blue-default/web",
            "/spec/ports/1/nodePort",
            copy["spec"]["ports"][0]["nodePort"].clone(),
        )
        .await?;
    await_rest(&operator).await?;
    for (kind, spec) in [
        ("ClusterIP", json!({})),
        ("ExternalName", json!({"externalName": "a.test", "ipFamilyPolicy": null})),
        ("NodePort", json!({"externalName": null})),
    ] {
        let mut patch = json!({"spec": spec});
        patch["spec"]["type"] = kind.into();
        blue.patch(kinds::SERVICE, "default/web", patch).await?;
        super_cluster.await_field(kinds::SERVICE, "blue-default/web", "/spec/type", kind).await?;
    }
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/web", UID, copy["metadata"]["uid"].clone())
        .await?;

    for name in ["a.test", "b.test"] {
        blue.apply(&ingress("default/web", name)).await?;
        super_cluster.await_field(INGRESS, "blue-default/web", "/spec/rules/0/host", name).await?;
    }
    super_cluster
        .patch_status(
            INGRESS,
            "blue-default/web",
            json!({"loadBalancer": {"ingress": [{"hostname": "lb.test"}]}}),
        )
        .await?;
    blue.await_field(INGRESS, "default/web", "/status/loadBalancer/ingress/0/hostname", "lb.test")
        .await?;
    await_rest(&operator).await?;
    assert_eq!(events(&blue).await?, [Value::Null; 0]);
    Ok(())
}

async fn manual_addresses_arrive_exactly_once(bed: &Bed) -> Result<()> {
    let (mut super_cluster, [mut blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    tokio::try_join!(super_cluster.cluster.start_controllers(), blue.start_controllers())?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let slice = |name: &str, service, ip| {
        kinds::SLICE.object(&format!("default/{name}"), json!({
        "metadata": {"labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [ip], "targetRef": {"kind": "Pod", "namespace": "kube-system", "name": "x", "uid": "1"}}],
    }))
    };
    // As an API server writes its own.
    let mut own = endpoints("default/kubernetes", &["192.0.2.1"]);
    own["metadata"]["labels"] = json!({"endpointslice.kubernetes.io/skip-mirror": "true"});
    for object in [
        own,
        slice("kubernetes", "kubernetes", "192.0.2.1"),
        service("default/old", json!({})),
        endpoints("default/old", &["192.0.2.2"]),
        service("default/new", json!({})),
        slice("new-1", "new", "192.0.2.3"),
        service("default/selecting", json!({"selector": {"a": "b"}})),
        endpoints("default/selecting", &["192.0.2.4"]),
    ] {
        blue.apply(&object).await?;
    }
    let arrived = async || {
        let slices = super_cluster.list(kinds::SLICE, "blue-default", "").await?;
        let lines = slices.iter().map(|slice| {
            json!([
                slice["metadata"]["labels"]["kubernetes.io/service-name"],
                slice["endpoints"][0]["addresses"][0]
            ])
        });
        Ok(Value::from_iter(lines))
    };
    let expected = json!([
        ["kubernetes", "192.0.2.1"],
        ["new", "192.0.2.3"],
        ["old", "192.0.2.2"],
        ["selecting", null]
    ]);
    mc_e2e::until_eq("the slices", expected.clone(), arrived).await?;
    super_cluster
        .await_field(
            kinds::SLICE,
            "blue-default/new-1",
            "/endpoints/0/targetRef",
            json!({"kind": "Pod", "namespace": "blue-kube-system", "name": "x"}),
        )
        .await?;
    await_rest(&operator).await?;
    assert_eq!(arrived().await?, expected);
    // The super cluster's controller has made `default`, which is adopted.
    super_cluster
        .await_field(
            kinds::SERVICE_ACCOUNT,
            "blue-kube-system/default",
            "/metadata/annotations/tenancy.x-k8s.io~1cluster",
            "blue",
        )
        .await?;
    assert_eq!(operator.writes(r#"kind="EndpointSlice",result="ok",verb="delete"}"#).await?, 0.0);
    Ok(())
}

async fn a_mirrored_service_gets_its_copys_ip_and_loses_nothing(bed: &Bed) -> Result<()> {
    let apart = ClusterOptions { service_range: "10.97.0.0/16", ..ClusterOptions::default() };
    let (super_cluster, blue) =
        tokio::try_join!(SuperCluster::start(bed, &[]), tenant(bed, "blue", apart))?;
    super_cluster.attach(&blue).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let mut db = service("default/db", json!({"type": "NodePort"}));
    db["metadata"]["labels"] = json!({"kept": "yes"});
    let original = blue.apply(&db).await?;
    blue.apply(&endpoints("default/db", &["192.0.2.2"])).await?;

    let copy = super_cluster.await_object(kinds::SERVICE, "blue-default/db").await?;
    let addresses =
        super_cluster.await_object(kinds::ENDPOINTS, "blue-default/db").await?["metadata"]["uid"]
            .take();
    let await_remade = async || {
        blue.await_field(kinds::SERVICE, "default/db", IP, copy["spec"]["clusterIP"].clone())
            .await?;
        let remade = blue.get(kinds::SERVICE, "default/db").await?;
        super_cluster
            .await_field(
                kinds::SERVICE,
                "blue-default/db",
                ORIGINAL_UID,
                remade["metadata"]["uid"].clone(),
            )
            .await?;
        super_cluster
            .await_field(kinds::SERVICE, "blue-default/db", UID, copy["metadata"]["uid"].clone())
            .await?;
        assert_eq!(
            (&remade["metadata"]["labels"], &remade["spec"]["ports"]),
            (&db["metadata"]["labels"], &original["spec"]["ports"])
        );
        anyhow::Ok(())
    };
    await_remade().await?;
    blue.await_field(kinds::SERVICE, "default/db", UID, original["metadata"]["uid"].clone())
        .await?;
    await_rest(&operator).await?;
    for (cluster, key) in [(&blue, "default/db"), (&super_cluster, "blue-default/db")] {
        cluster
            .await_field(kinds::ENDPOINTS, key, "/subsets/0/addresses/0/ip", "192.0.2.2")
            .await?;
    }
    super_cluster.await_field(kinds::ENDPOINTS, "blue-default/db", UID, addresses).await?;
    assert_eq!(blue.list(kinds::SERVICE, "default", "").await?.len(), 2);
    let api_server = super_cluster.get(kinds::SERVICE, "blue-default/kubernetes").await?;
    blue.await_field(kinds::SERVICE, "default/kubernetes", IP, json!(api_server.pointer(IP)))
        .await?;
    await_condition(&super_cluster, "blue", "ServiceIPsMirrored", "True").await?;

    // As a crash between its two IPs leaves it.
    operator.stop().await?;
    let record = json!({"tenancy.x-k8s.io/v1.mirroring": original["spec"].to_string()});
    let spec = json!({"type": "ExternalName", "externalName": "mirroring.invalid"});
    blue.patch(
        kinds::SERVICE,
        "default/db",
        json!({"metadata": {"annotations": record}, "spec": spec}),
    )
    .await?;
    let operator = super_cluster.operator.start(&[]).await?;
    await_remade().await?;

    // A copy may have the only record of a Service that was deleted to be made anew.
    operator.stop().await?;
    db["spec"] = original["spec"].clone();
    let record = json!({"tenancy.x-k8s.io/v1.remaking": json!({"service": db}).to_string()});
    super_cluster
        .patch(kinds::SERVICE, "blue-default/db", json!({"metadata": {"annotations": record}}))
        .await?;
    blue.delete(kinds::SERVICE, "default/db").await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    blue.await_field(kinds::SERVICE, "default/db", IP, copy["spec"]["clusterIP"].clone()).await?;
    super_cluster
        .await_field(
            kinds::SERVICE,
            "blue-default/db",
            "/metadata/annotations/tenancy.x-k8s.io~1v1.remaking",
            Value::Null,
        )
        .await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/db", UID, copy["metadata"]["uid"].clone())
        .await
}

async fn mirroring_loses_no_service_to_a_policy_nor_what_it_owns(bed: &Bed) -> Result<()> {
    let apart = ClusterOptions { service_range: "10.97.0.0/16", ..ClusterOptions::default() };
    let (super_cluster, mut blue) =
        tokio::try_join!(SuperCluster::start(bed, &[]), tenant(bed, "blue", apart))?;
    super_cluster.attach(&blue).await?;
    blue.start_controllers().await?;
    let balancer = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["192.0.2.0/24"], "selector": {"a": "b"}});
    let mut balancer = service("default/balancer", balancer);
    balancer["metadata"]["finalizers"] = json!(["lb.test/cleanup"]);
    let balancer = blue.apply(&balancer).await?;
    let ported = blue.apply(&service("default/ported", json!({"type": "NodePort"}))).await?;
    let plain = blue.apply(&service("default/plain", json!({}))).await?;
    let owner =
        json!({"apiVersion": "v1", "kind": "Service", "name": "plain", "uid": plain.pointer(UID)});
    blue.apply(
        &kinds::SECRET.object("default/owned", json!({"metadata": {"ownerReferences": [owner]}})),
    )
    .await?;

    let group = "admissionregistration.k8s.io/v1";
    let binding = Kind(group, "ValidatingAdmissionPolicyBinding");
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["services"]});
    let expression = "object.spec.type != 'NodePort' || (oldObject != null && oldObject.spec.type == 'NodePort')";
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": expression, "message": "no new NodePorts"}]});
    blue.apply(&Kind(group, "ValidatingAdmissionPolicy").object("ports", json!({"spec": policy})))
        .await?;
    blue.apply(
        &binding.object(
            "ports",
            json!({"spec": {"policyName": "ports", "validationActions": ["Deny"]}}),
        ),
    )
    .await?;
    mc_e2e::until_eq("the policy", true, async || {
        let trial = blue.apply(&service("kube-public/trial", json!({"type": "NodePort"}))).await;
        if trial.is_ok() {
            blue.delete(kinds::SERVICE, "kube-public/trial").await?;
        }
        Ok(is_denied_by_policy(&trial))
    })
    .await?;

    let _operator = super_cluster.operator.start(&[]).await?;
    let await_mirrored = async |original: &Value| {
        let key = format!("default/{}", original["metadata"]["name"].as_str().unwrap());
        let copy = super_cluster.await_object(kinds::SERVICE, &format!("blue-{key}")).await?;
        let mut spec = original["spec"].clone();
        ["clusterIP", "clusterIPs"]
            .iter()
            .for_each(|field| spec[field] = copy["spec"][field].clone());
        blue.await_field(kinds::SERVICE, &key, "/spec", spec).await?;
        blue.await_field(kinds::SERVICE, &key, UID, json!(original.pointer(UID))).await
    };
    blue.await_warning("default", "no new NodePorts").await?;
    blue.await_field(kinds::SERVICE, "default/ported", "/spec", ported["spec"].clone()).await?;
    await_mirrored(&plain).await?;
    await_mirrored(&balancer).await?;
    blue.delete(binding, "ports").await?;
    await_mirrored(&ported).await?;
    assert!(blue.has(kinds::SECRET, "default/owned").await?);
    Ok(())
}

async fn a_service_shows_the_ip_and_node_port_that_work_and_keeps_its_managers(
    bed: &Bed,
) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let on = |key, ip, port| {
        service(
            key,
            json!({"type": "NodePort", "clusterIP": ip, "ports": [{"port": 80, "nodePort": port}]}),
        )
    };
    super_cluster.apply(&on("default/theirs", "10.96.7.2", 30082)).await?;
    let before = blue.apply(&on("default/taken", "10.96.7.2", 30082)).await?;
    blue.apply(&on("default/free", "10.96.7.1", 30081)).await?;
    blue.apply(&on("default/static", "10.96.0.10", 30083)).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let await_agreement = async |name: &str| {
        eventually("both to agree", async || {
            let ours = blue.get(kinds::SERVICE, &format!("default/{name}")).await?;
            let theirs = super_cluster.get(kinds::SERVICE, &format!("blue-default/{name}")).await?;
            let notes = ours["metadata"]["annotations"].to_string();
            let is_done = !notes.contains("/v1.mirroring") && !notes.contains("/v1.managed-fields");
            anyhow::ensure!(is_done && ours["spec"] == theirs["spec"], "{ours} and {theirs}");
            Ok(json!([ours.pointer(IP), ours.pointer(NODE_PORT)]))
        })
        .await
    };
    assert_eq!(await_agreement("free").await?, json!(["10.96.7.1", 30081]));
    assert_ne!(await_agreement("static").await?[0], "10.96.0.10");
    blue.await_warning("default", "cannot give it the IP 10.96.0.10").await?;
    let other = await_agreement("taken").await?;
    assert!(other[0] != "10.96.7.2" && other[1] != 30082, "{other}");
    blue.await_warning("default", "cannot give it the node ports 80:30082/TCP").await?;

    // A server-side apply conflicts with any other manager of a field that it changes.
    let spec_managers = |service: &Value| {
        let all = service["metadata"]["managedFields"].as_array().unwrap().iter();
        Vec::from_iter(all.filter(|entry| entry["fieldsV1"]["f:spec"].is_object()).cloned())
    };
    let after = blue.get(kinds::SERVICE, "default/taken").await?;
    assert_eq!(
        (spec_managers(&after), after.pointer(UID)),
        (spec_managers(&before), before.pointer(UID))
    );

    let ask_for = |port: u16| json!({"spec": {"ports": [{"port": 80, "nodePort": port}]}});
    blue.patch(kinds::SERVICE, "default/free", ask_for(30084)).await?;
    assert_eq!(await_agreement("free").await?[1], 30084);
    blue.patch(kinds::SERVICE, "default/free", ask_for(30082)).await?;
    assert_eq!(await_agreement("free").await?[1], 30084);
    await_rest(&operator).await
}

async fn a_former_alias_keeps_its_ip(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    let alias = json!({"type": "ExternalName", "externalName": "a.test"});
    blue.apply(&service("default/alias", alias)).await?;
    super_cluster.await_object(kinds::SERVICE, "blue-default/alias").await?;
    let spec = json!({"type": "ClusterIP", "externalName": null, "clusterIP": "10.96.200.1"});
    blue.patch(kinds::SERVICE, "default/alias", json!({"spec": spec})).await?;
    super_cluster.await_field(kinds::SERVICE, "blue-default/alias", IP, "10.96.200.1").await
}

async fn a_tenant_that_cannot_have_the_ips_is_told_how(bed: &Bed) -> Result<()> {
    let options = ClusterOptions {
        service_range: "10.97.0.0/16",
        is_older: true,
        ..ClusterOptions::default()
    };
    let (super_cluster, blue) =
        tokio::try_join!(SuperCluster::start(bed, &[]), tenant(bed, "blue", options))?;
    super_cluster.attach(&blue).await?;
    let original = blue.apply(&service("default/web", json!({}))).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    blue.await_warning("default", "must cover the super cluster's").await?;
    let why = await_condition(&super_cluster, "blue", "ServiceIPsMirrored", "False").await?;
    assert!(why.contains("--service-cluster-ip-range"), "{why}");
    let why = await_condition(&super_cluster, "blue", "ServiceIPsStable", "False").await?;
    assert!(why.contains("upgrade its control plane to 1.33"), "{why}");
    blue.await_field(kinds::SERVICE, "default/web", "/spec", original["spec"].clone()).await
}

async fn upstreams_gates_have_their_effects(bed: &Bed) -> Result<()> {
    let gates = [
        "SuperClusterServiceNetwork",
        "SuperClusterLabelling",
        "VNodeProviderService",
        "TenantAllowResourceNoSync",
        "VServiceExternalIP",
    ];
    let values =
        format!("--set={}", gates.map(|gate| format!("featureGates.{gate}=true")).join(","));
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[&values], ["blue"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let mut ignored = pod("default/ignored", json!({}));
    ignored["metadata"]["labels"]["tenancy.x-k8s.io/ignore-sync"] = "true".into();
    for object in [ignored, service("default/web", json!({})), pod("default/web", json!({}))] {
        blue.apply(&object).await?;
    }
    blue.await_warning("default", "waits for the Service of its API server").await?;
    let api_server = super_cluster
        .apply(&service("blue/apiserver-svc", json!({"ports": [{"port": 6443}]})))
        .await?;
    let copy = super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    assert_eq!(copy["spec"]["hostAliases"][0]["ip"], api_server["spec"]["clusterIP"]);
    assert_eq!(copy["metadata"]["labels"]["tenancy.x-k8s.io/controlled"], "true");

    let agents = super_cluster.get(kinds::SERVICE, "vc-manager/mc-vc-syncer-vn-agent").await?;
    blue.await_field(
        kinds::NODE,
        "node-1",
        "/status/addresses/0/address",
        agents["spec"]["clusterIP"].clone(),
    )
    .await?;
    let web = super_cluster.get(kinds::SERVICE, "blue-default/web").await?;
    blue.await_field(
        kinds::SERVICE,
        "default/web",
        "/spec/externalIPs",
        json!([web["spec"]["clusterIP"]]),
    )
    .await?;
    await_rest(&operator).await?;
    assert!(!super_cluster.has(kinds::POD, "blue-default/ignored").await?);
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/web", "/spec/externalIPs", Value::Null)
        .await
}
