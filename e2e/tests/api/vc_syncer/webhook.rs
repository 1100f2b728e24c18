//! The webhook that gives a Service its IP when it is created.

use anyhow::{Result, ensure};
use axum::http::Uri;
use k8s_openapi::ByteString;
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::objects::service;
use mc_e2e::vc_syncer::{SYSTEM, SuperCluster, tenant};
use mc_e2e::{Bed, ClusterOptions, run};

use super::*;
use crate::https;

const CONFIGURATION: Kind = Kind("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
const NAME: &str = "vc-syncer-v1";
const IP: &str = "/spec/clusterIP";
const STABLE: &str = "ServiceIPsStable";

/// A request of this size needs a permit.
const LARGE: usize = 160 << 10;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        services_are_created_with_the_ips_that_work_even_in_a_small_range,
        a_manifest_that_names_an_ip_can_be_applied_again,
        a_dual_stack_service_keeps_or_is_told_of_both_ips,
        a_tenant_that_stalls_its_calls_delays_no_other,
        a_tenant_that_cannot_reach_the_webhook_is_reported,
        a_taken_health_check_port_is_replaced_and_its_manifest_can_be_applied_again,
        a_health_check_port_that_the_tenant_rejects_holds_nothing_up,
        the_webhook_follows_the_syncer_and_never_blocks_a_tenant,
    ]
}

/// A tenant whose own range, 10.97.0.0/16, is not routed.
async fn clusters(bed: &Bed, super_range: &'static str) -> Result<(SuperCluster, Cluster)> {
    let with = |service_range| ClusterOptions { service_range, ..ClusterOptions::default() };
    let (cluster, blue) = tokio::try_join!(
        Cluster::start(bed, "super", with(super_range)),
        tenant(bed, "blue", with("10.97.0.0/16"))
    )?;
    let super_cluster = SuperCluster::on(cluster, &[]).await?;
    super_cluster.attach(&blue).await?;
    Ok((super_cluster, blue))
}

/// Waits until `tenant` creates Services in the super cluster's range.
async fn await_webhook(super_cluster: &Cluster, tenant: &Cluster) -> Result<()> {
    await_condition(super_cluster, "blue", "ServiceIPsMirrored", "True").await?;
    eventually("the webhook", async || {
        // This IP is in the tenant's own range, so only the webhook can change it.
        let trial = service("kube-public/trial", json!({"clusterIP": "10.97.0.99"}));
        let ip = tenant.apply(&trial).await?["spec"]["clusterIP"].take();
        tenant.delete(kinds::SERVICE, "kube-public/trial").await?;
        ensure!(ip != "10.97.0.99", "it has not been called");
        Ok(())
    })
    .await
}

async fn services_are_created_with_the_ips_that_work_even_in_a_small_range(
    bed: &Bed,
) -> Result<()> {
    let (super_cluster, blue) = clusters(bed, "10.96.0.0/26").await?;
    for number in 0..10 {
        super_cluster.apply(&service(&format!("default/theirs-{number}"), json!({}))).await?;
    }
    let operator = super_cluster.operator.start(OFTEN).await?;
    await_webhook(&super_cluster, &blue).await?;

    // Among 45 IPs, a choice by chance would collide.
    for batch in 0..5 {
        let names = Vec::from_iter((0..4).map(|number| format!("default/web-{batch}-{number}")));
        let creates = names.iter().map(async |key| blue.apply(&service(key, json!({}))).await);
        for (key, created) in names.iter().zip(futures::future::try_join_all(creates).await?) {
            let copy = super_cluster.await_object(kinds::SERVICE, &format!("blue-{key}")).await?;
            assert_eq!(created.pointer(IP), copy.pointer(IP), "{key}");
        }
    }
    let alias = json!({"type": "ExternalName", "externalName": "a.test"});
    blue.apply(&service("default/alias", alias)).await?;
    super_cluster.await_object(kinds::SERVICE, "blue-default/alias").await?;
    let not_routed = service("default/alias", json!({"clusterIP": "10.97.0.50"}));
    let ip = blue.apply(&not_routed).await?["spec"]["clusterIP"].take();
    super_cluster.await_field(kinds::SERVICE, "blue-default/alias", IP, ip).await?;

    let headless = blue.apply(&service("default/headless", json!({"clusterIP": "None"}))).await?;
    assert_eq!(headless["spec"]["clusterIP"], "None");
    await_rest(&operator).await
}

async fn a_manifest_that_names_an_ip_can_be_applied_again(bed: &Bed) -> Result<()> {
    let (super_cluster, blue) = clusters(bed, "10.96.0.0/16").await?;
    let manifest = |name: &str, ip| service(&format!("default/{name}"), json!({"clusterIP": ip}));
    let (adopted, new) = (manifest("adopted", "10.97.0.10"), manifest("new", "10.97.0.11"));
    blue.apply(&adopted).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    await_webhook(&super_cluster, &blue).await?;
    let created = blue.apply(&new).await?;
    blue.await_warning("default", "cannot give it the IP 10.97.0.11").await?;
    await_rest(&operator).await?;

    for (name, manifest) in [("adopted", &adopted), ("new", &new)] {
        let copy = super_cluster.get(kinds::SERVICE, &format!("blue-default/{name}")).await?;
        assert!(name == "adopted" || created.pointer(IP) == copy.pointer(IP));
        let file = bed.write("service.json", manifest.to_string())?;
        for how in [&["apply", "--server-side"][..], &["apply"], &["replace"]] {
            let applied = run(blue
                .tool(Program::Kubectl)?
                .args(how)
                .args(["--field-manager=testbed", "-f"])
                .arg(&file))
            .await?;
            assert!(
                applied.stderr.contains("cannot give it the IP 10.97.0.1"),
                "{how:?} {applied:?}"
            );
            applied.success()?;
            let service = blue.get(kinds::SERVICE, &format!("default/{name}")).await?;
            assert_eq!(service.pointer(IP), copy.pointer(IP), "{name} {how:?}");
        }
    }
    let changed = blue.apply(&manifest("new", "10.97.0.12")).await.unwrap_err();
    assert!(format!("{changed:#}").contains("may not change once set"), "{changed:#}");
    Ok(())
}

async fn a_dual_stack_service_keeps_or_is_told_of_both_ips(bed: &Bed) -> Result<()> {
    let options = || ClusterOptions {
        service_range: "10.96.0.0/16,fd00:96::/112",
        ..ClusterOptions::default()
    };
    let (cluster, blue) =
        tokio::try_join!(Cluster::start(bed, "super", options()), tenant(bed, "blue", options()))?;
    let super_cluster = SuperCluster::on(cluster, &[]).await?;
    super_cluster.attach(&blue).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    let manifest = |name: &str, ips: [&str; 2]| {
        let spec =
            json!({"ipFamilyPolicy": "RequireDualStack", "clusterIP": ips[0], "clusterIPs": ips});
        service(&format!("default/{name}"), spec)
    };
    let (free, low) = (["10.96.7.1", "fd00:96::701"], ["10.96.7.2", "fd00:96::a"]);
    blue.apply(&manifest("free", free)).await?;
    blue.apply(&manifest("low", low)).await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/free", "/spec/clusterIPs", json!(free))
        .await?;
    blue.await_warning("default", "the IP 10.96.7.2 and fd00:96::a, so it has 10.96.7.2 and")
        .await?;
    await_rest(&operator).await?;
    let copy = super_cluster.get(kinds::SERVICE, "blue-default/low").await?;
    let again = blue.apply(&manifest("low", low)).await?;
    assert_eq!(again["spec"]["clusterIPs"], copy["spec"]["clusterIPs"]);
    Ok(())
}

async fn the_webhook_follows_the_syncer_and_never_blocks_a_tenant(bed: &Bed) -> Result<()> {
    let (super_cluster, blue) = clusters(bed, "10.96.0.0/16").await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    await_webhook(&super_cluster, &blue).await?;
    blue.delete(CONFIGURATION, NAME).await?;
    blue.await_object(CONFIGURATION, NAME).await?;

    operator.stop().await?;
    blue.apply(&service("default/meanwhile", json!({"clusterIP": "10.97.0.10"}))).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    await_webhook(&super_cluster, &blue).await?;
    let copy = super_cluster.await_object(kinds::SERVICE, "blue-default/meanwhile").await?;
    blue.await_field(kinds::SERVICE, "default/meanwhile", IP, json!(copy.pointer(IP))).await?;

    operator.stop().await?;
    super_cluster.operator.run(&["handback", "--namespace", SYSTEM]).await?.success()?;
    assert!(!blue.has(CONFIGURATION, NAME).await?);

    let operator = super_cluster.operator.start(&[]).await?;
    blue.await_object(CONFIGURATION, NAME).await?;
    operator.stop().await?;
    let _operator = super_cluster.operator.start(&["--webhook-bind-address=0"]).await?;
    mc_e2e::until_eq("its removal", false, async || blue.has(CONFIGURATION, NAME).await).await
}

/// Has a policy of `tenant` admit only Services for which `rule` holds, and not one with `fields`.
async fn forbid(tenant: &Cluster, rule: &str, fields: Value) -> Result<()> {
    let kind = |name| Kind("admissionregistration.k8s.io/v1", name);
    let services = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["services"]});
    let policy = json!({"matchConstraints": {"resourceRules": [services]}, "validations": [{"expression": rule}]});
    tenant
        .apply(&kind("ValidatingAdmissionPolicy").object("rule", json!({"spec": policy})))
        .await?;
    let binding = json!({"policyName": "rule", "validationActions": ["Deny"]});
    tenant
        .apply(&kind("ValidatingAdmissionPolicyBinding").object("rule", json!({"spec": binding})))
        .await?;
    let mut forbidden = service("kube-public/forbidden", json!({}));
    for (part, fields) in fields.as_object().into_iter().flatten() {
        for (field, value) in fields.as_object().into_iter().flatten() {
            forbidden[part][field] = value.clone();
        }
    }
    eventually("the policy", async || match tenant.apply(&forbidden).await {
        outcome if crate::is_denied_by_policy(&outcome) => Ok(()),
        outcome => {
            tenant.delete(kinds::SERVICE, "kube-public/forbidden").await?;
            anyhow::bail!("it is not in force: {outcome:?}")
        }
    })
    .await
}

async fn a_health_check_port_that_the_tenant_rejects_holds_nothing_up(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let ports = json!([{"name": "a", "port": 80, "nodePort": 30001}, {"name": "b", "port": 81, "nodePort": 30002}]);
    super_cluster
        .apply(&service("default/taken", json!({"type": "NodePort", "ports": ports})))
        .await?;
    let local = |port, node_port| {
        let ports = json!([{"port": 80, "nodePort": node_port}]);
        json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": port, "ports": ports})
    };
    forbid(
        &blue,
        "object.spec.?healthCheckNodePort.orValue(0) < 30010",
        json!({"spec": local(30011, 30012)}),
    )
    .await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    blue.apply(&service("default/web", local(30001, 30003))).await?;
    blue.await_warning("default", "but this cluster refuses it that port").await?;
    let selector = json!({"app": "new"});
    blue.patch(kinds::SERVICE, "default/web", json!({"spec": {"selector": selector}})).await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/web", "/spec/selector", selector)
        .await?;
    let spec = blue.get(kinds::SERVICE, "default/web").await?["spec"].take();
    assert_eq!(
        (&spec["externalTrafficPolicy"], &spec["healthCheckNodePort"]),
        (&json!("Local"), &json!(30001))
    );

    // Only its other node port is taken.
    blue.apply(&service("default/free", local(30005, 30002))).await?;
    super_cluster
        .await_field(kinds::SERVICE, "blue-default/free", "/spec/healthCheckNodePort", 30005)
        .await?;
    await_rest(&operator).await
}

async fn a_tenant_that_cannot_reach_the_webhook_is_reported(bed: &Bed) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    // A policy runs after the webhook, so what it rejects says as much as what it admits.
    forbid(&blue, "!has(object.metadata.generateName)", json!({"metadata": {"generateName": "a"}}))
        .await?;
    // It listens on 127.0.0.1 alone.
    let operator = super_cluster.operator.start(&["--webhook-advertise-address=127.0.0.2"]).await?;
    let why = await_condition(&super_cluster, "blue", STABLE, "False").await?;
    assert!(why.contains("cannot reach https://127.0.0.2:"), "{why}");
    operator.stop().await?;

    let operator = super_cluster.operator.start(&[]).await?;
    await_condition(&super_cluster, "blue", STABLE, "True").await?;
    assert_eq!(blue.list(kinds::SERVICE, "default", "").await?.len(), 1);
    operator.stop().await?;

    let _operator = super_cluster.operator.start(&["--webhook-bind-address=0"]).await?;
    let why = await_condition(&super_cluster, "blue", STABLE, "False").await?;
    assert!(why.contains("webhook.enabled"), "{why}");
    Ok(())
}

async fn a_taken_health_check_port_is_replaced_and_its_manifest_can_be_applied_again(
    bed: &Bed,
) -> Result<()> {
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[], ["blue"]).await?;
    let taken = json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": 30001}]});
    super_cluster.apply(&service("default/taken", taken)).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    await_condition(&super_cluster, "blue", STABLE, "True").await?;
    let manifest = |port| {
        let ports = json!([{"port": 80, "nodePort": 30002}]);
        service(
            "default/web",
            json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": port, "ports": ports}),
        )
    };
    blue.apply(&manifest(30001)).await?;
    let copy = super_cluster.await_object(kinds::SERVICE, "blue-default/web").await?;
    let working = &copy["spec"]["healthCheckNodePort"];
    blue.await_warning("default", &format!("the health check port 30001, so it has {working}"))
        .await?;
    blue.await_field(kinds::SERVICE, "default/web", "/spec", copy["spec"].clone()).await?;
    await_rest(&operator).await?;
    assert_eq!(copy["spec"]["ports"][0]["nodePort"], 30002);

    let file = bed.write("service.json", manifest(30001).to_string())?;
    for how in [&["apply", "--server-side"][..], &["apply"], &["replace"]] {
        let mut kubectl = blue.tool(Program::Kubectl)?;
        run(kubectl.args(how).args(["--field-manager=testbed", "-f"]).arg(&file))
            .await?
            .success()?;
        assert_eq!(blue.get(kinds::SERVICE, "default/web").await?["spec"], copy["spec"], "{how:?}");
    }
    let changed = blue.apply(&manifest(30003)).await.unwrap_err();
    assert!(format!("{changed:#}").contains("immutable"), "{changed:#}");
    assert_eq!(super_cluster.get(kinds::SERVICE, "blue-default/web").await?["spec"], copy["spec"]);

    blue.patch(
        kinds::SERVICE,
        "default/web",
        json!({"spec": {"externalTrafficPolicy": "Cluster"}}),
    )
    .await?;
    let asked = "/metadata/annotations/tenancy.x-k8s.io~1v1.asked-health-check-port";
    blue.await_field(kinds::SERVICE, "default/web", asked, Value::Null).await
}

async fn a_tenant_that_stalls_its_calls_delays_no_other(bed: &Bed) -> Result<()> {
    let (super_cluster, blue) = clusters(bed, "10.96.0.0/16").await?;
    let green = tenant(bed, "green", ClusterOptions::default()).await?;
    super_cluster.attach(&green).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    await_webhook(&super_cluster, &blue).await?;
    let config =
        green.await_object(CONFIGURATION, NAME).await?["webhooks"][0]["clientConfig"].take();
    let url: Uri = config["url"].as_str().unwrap().parse()?;
    let ca: ByteString = serde_json::from_value(config["caBundle"].clone())?;
    let call = async |path: &str, length| {
        https::stall(url.port_u16().unwrap(), ("127.0.0.1", &ca.0), path, length).await
    };
    assert_eq!(call(&url.path().replace("green", "blue"), 0).await?.0, "404");
    let stalled =
        futures::future::try_join_all([url.path(); 8].map(|path| call(path, LARGE))).await?;
    assert!(stalled.iter().all(|(code, _)| code == "100"));

    let mut large = service("default/web", json!({"clusterIP": "10.97.0.50"}));
    large["metadata"]["annotations"] = json!({"filler": "a".repeat(LARGE)});
    let created = blue.apply(&large).await?;
    assert_ne!(created["spec"]["clusterIP"], "10.97.0.50");
    Ok(())
}
