//! Custom resources, Services, IngressClasses and node pools that the super cluster shares.

use std::path::PathBuf;

use axum::http::Request;
use data_encoding::BASE64;
use mc_e2e::ingress_controller::objects::schemaless;
use mc_e2e::vc_syncer::SuperCluster;
use mc_e2e::vc_syncer::objects::{pod, service};
use mc_e2e::{Authority, Bed, Issued, Launcher, documents, free_port};

use super::*;

pub(super) fn all() -> Vec<Trial> {
    let mut all = crate::tests![crate::CLUSTERS =>
        a_spec_goes_down_and_its_status_and_secret_come_up,
        a_service_and_an_ingress_class_are_shown,
        a_mistake_fails_only_its_own_tenant,
        only_a_tenants_api_server_gets_its_metrics,
    ];
    all.extend(crate::tests![&[Launcher::BINARIES, CERT_MANAGER] => cert_manager_issues_a_tenants_certificate]);
    all
}

/// The variable that names a folder with cert-manager's `controller` and `crds`.
const CERT_MANAGER: &str = "CERT_MANAGER";

const WIDGET: Kind = Kind("example.test/v1", "Widget");

fn values(name: &str, values: &Value) -> String {
    format!("--set-json={name}={values}")
}

async fn a_spec_goes_down_and_its_status_and_secret_come_up(bed: &Bed) -> Result<()> {
    let shared = json!({"customResources": [{"name": "widgets.example.test", "secrets": ["spec.secretName"]}]});
    let own = values("tenantSharing", &json!({"blue/blue": shared}));
    let (super_cluster, [blue, green]) =
        SuperCluster::with_tenants(bed, &[&own], ["blue", "green"]).await?;
    let operator = super_cluster.operator.start(OFTEN).await?;
    assert!(
        await_condition(&super_cluster, "blue", "SharingReady", "False")
            .await?
            .contains("no CRD widgets")
    );
    for cluster in [&super_cluster.cluster, &green] {
        cluster.add_crd(&schemaless(WIDGET)).await?;
    }
    await_condition(&super_cluster, "blue", "SharingReady", "True").await?;

    let widget = WIDGET.object(
        "default/a",
        json!({"spec": {"size": 1, "secretName": "login", "peer": {"namespace": "kube-public"}}}),
    );
    green.apply(&widget).await?;
    eventually("the kind", async || blue.apply(&widget).await).await?;
    super_cluster
        .await_field(WIDGET, "blue-default/a", "/spec/peer/namespace", "blue-kube-public")
        .await?;
    // A webhook or a controller may write the copy's spec, so the generations differ.
    super_cluster.patch(WIDGET, "blue-default/a", json!({"spec": {"size": 7}})).await?;
    blue.patch(WIDGET, "default/a", json!({"spec": {"size": 2}})).await?;
    super_cluster.await_field(WIDGET, "blue-default/a", "/spec/size", 2).await?;
    let generation =
        super_cluster.get(WIDGET, "blue-default/a").await?["metadata"]["generation"].take();
    super_cluster
        .patch_status(
            WIDGET,
            "blue-default/a",
            json!({"observedGeneration": generation, "namespace": "blue-default"}),
        )
        .await?;
    blue.await_field(
        WIDGET,
        "default/a",
        "/status",
        json!({"observedGeneration": 2, "namespace": "default"}),
    )
    .await?;
    for password in ["b25l", "dHdv"] {
        super_cluster
            .apply(
                &kinds::SECRET
                    .object("blue-default/login", json!({"data": {"password": password}})),
            )
            .await?;
        blue.await_field(kinds::SECRET, "default/login", "/data/password", password).await?;
    }
    super_cluster.patch_status(WIDGET, "blue-default/a", Value::Null).await?;
    mc_e2e::until_eq("the status to go", Value::Null, async || {
        Ok(blue.get(WIDGET, "default/a").await?["status"].take())
    })
    .await?;
    let volumes = json!({"volumes": [{"name": "login", "secret": {"secretName": "login"}}]});
    blue.apply(&pod("default/web", volumes)).await?;
    super_cluster.await_object(kinds::POD, "blue-default/web").await?;
    await_rest(&operator).await?;
    assert!(!super_cluster.has(WIDGET, "green-default/a").await?);
    assert!(green.get(WIDGET, "default/a").await?["metadata"]["finalizers"].is_null());

    let spec = blue.get(WIDGET, "default/a").await?["spec"].take();
    operator.stop().await?;
    blue.delete(WIDGET, "default/a").await?;
    let _operator = super_cluster.operator.start(OFTEN).await?;
    blue.await_absence(WIDGET, "default/a").await?;
    super_cluster.await_absence(WIDGET, "blue-default/a").await?;

    // The tenant starts over, while the controller's Secret is still there.
    blue.delete(kinds::SECRET, "default/login").await?;
    blue.apply(&WIDGET.object("default/a", json!({"spec": spec}))).await?;
    blue.await_field(kinds::SECRET, "default/login", "/data/password", "dHdv").await
}

async fn cert_manager_issues_a_tenants_certificate(bed: &Bed) -> Result<()> {
    const CERTIFICATE: Kind = Kind("cert-manager.io/v1", "Certificate");
    let shared = json!({"customResources": [{"name": "certificates.cert-manager.io", "secrets": ["spec.secretName"]}]});
    let (super_cluster, [blue]) =
        SuperCluster::with_tenants(bed, &[&values("sharing", &shared)], ["blue"]).await?;
    let folder = PathBuf::from(std::env::var_os(CERT_MANAGER).unwrap());
    for file in std::fs::read_dir(folder.join("crds"))? {
        super_cluster.add_crd(&documents(&file?.path())?[0]).await?;
    }
    let mut command = bed.command(&folder.join("controller"));
    command.arg("--kubeconfig").arg(super_cluster.kubeconfig()).arg("--leader-elect=false");
    for flag in ["--metrics-listen-address", "--internal-healthz-listen-address"] {
        command.arg(format!("{flag}=127.0.0.1:{}", free_port()?));
    }
    let _cert_manager = bed.spawn("cert-manager", &mut command)?;
    super_cluster
        .apply(
            &Kind(CERTIFICATE.0, "ClusterIssuer")
                .object("shared", json!({"spec": {"selfSigned": {}}})),
        )
        .await?;
    let operator = super_cluster.operator.start(&[]).await?;

    let mut issued = Vec::new();
    for (generation, host) in [(1, "one.test"), (2, "two.test")] {
        let spec = json!({"secretName": "tls", "dnsNames": [host], "issuerRef": {"kind": "ClusterIssuer", "name": "shared"}});
        eventually("the kind", async || {
            blue.apply(&CERTIFICATE.object("default/web", json!({"spec": spec}))).await
        })
        .await?;
        blue.await_field(CERTIFICATE, "default/web", "/status/revision", generation).await?;
        blue.await_field(CERTIFICATE, "default/web", "/status/conditions/0/status", "True").await?;
        blue.await_field(
            CERTIFICATE,
            "default/web",
            "/status/conditions/0/observedGeneration",
            generation,
        )
        .await?;
        let data = super_cluster.get(kinds::SECRET, "blue-default/tls").await?["data"].take();
        blue.await_field(kinds::SECRET, "default/tls", "/data", data.clone()).await?;
        issued.push(data["tls.crt"].clone());
    }
    assert_ne!(issued[0], issued[1]);
    assert_eq!(blue.get(kinds::SECRET, "default/tls").await?["type"], "kubernetes.io/tls");
    operator.stop().await?;
    super_cluster.await_settled(&[]).await
}

async fn a_service_and_an_ingress_class_are_shown(bed: &Bed) -> Result<()> {
    const CLASS: Kind = Kind(INGRESS.0, "IngressClass");
    let services = json!([{"from": "default/postgres", "to": "data/postgres"}, {"from": "default/postgres", "to": "default/mine"}]);
    let helm_args =
        [&values("sharing.services", &services), "--set=extraSyncingResources={ingress}"];
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &helm_args, ["blue"]).await?;
    blue.apply(&service("default/mine", json!({}))).await?;
    for (name, is_public) in [("private", "false"), ("public", "true")] {
        let class = json!({"metadata": {"labels": {PUBLIC: is_public}}, "spec": {"controller": "proxy.test/controller"}});
        super_cluster.apply(&CLASS.object(name, class)).await?;
    }
    let operator = super_cluster.operator.start(OFTEN).await?;
    blue.await_field(CLASS, "public", "/spec/controller", "proxy.test/controller").await?;

    let ip =
        super_cluster.apply(&service("default/postgres", json!({}))).await?["spec"]["clusterIP"]
            .take();
    blue.await_field(kinds::ENDPOINTS, "data/postgres", "/subsets/0/addresses/0/ip", ip).await?;
    eventually("the conflict", async || {
        let message = await_condition(&super_cluster, "blue", "SharingReady", "False").await?;
        anyhow::ensure!(message.contains("a Service default/mine of its own"), "{message}");
        Ok(())
    })
    .await?;
    await_rest(&operator).await?;
    assert!(
        !blue.has(CLASS, "private").await? && !blue.has(kinds::ENDPOINTS, "default/mine").await?
    );
    let warnings = blue.list(kinds::EVENT, "data", "").await?;
    assert_eq!(warnings, [Value::Null; 0]);

    super_cluster.delete(kinds::SERVICE, "default/postgres").await?;
    blue.await_absence(kinds::ENDPOINTS, "data/postgres").await?;
    operator.stop().await?;
    let _operator = super_cluster.operator.start(&["--sharing={}"]).await?;
    blue.await_absence(kinds::SERVICE, "data/postgres").await?;
    assert!(blue.has(kinds::SERVICE, "default/mine").await?);
    Ok(())
}

async fn a_mistake_fails_only_its_own_tenant(bed: &Bed) -> Result<()> {
    let pool = json!({"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "pool", "operator": "Exists"}]});
    let mistakes = json!({"green/green": {"customResources": [{"name": "secrets"}], "services": [{"from": "db", "to": "db"}]}});
    let helm_args = [&*values("sharing.nodePool", &pool), &values("tenantSharing", &mistakes)];
    let (super_cluster, [blue, green]) =
        SuperCluster::with_tenants(bed, &helm_args, ["blue", "green"]).await?;
    let _operator = super_cluster.operator.start(&[]).await?;
    let message = await_condition(&super_cluster, "green", "SharingReady", "False").await?;
    assert!(
        message.contains("is no name of a CRD") && message.contains("NAMESPACE/NAME"),
        "{message}"
    );
    await_condition(&super_cluster, "blue", "SharingReady", "True").await?;

    for tenant in [&blue, &green] {
        tenant.apply(&pod("default/web", json!({"nodeSelector": {"disk": "ssd"}}))).await?;
        let spec = super_cluster
            .await_object(kinds::POD, &format!("{}-default/web", tenant.name))
            .await?["spec"]
            .take();
        assert_eq!(spec["nodeSelector"], json!({"disk": "ssd", "pool": "a"}));
        assert!(
            spec["tolerations"].as_array().unwrap().contains(&pool["tolerations"][0]),
            "{spec}"
        );
    }
    blue.apply(&pod("default/astray", json!({"nodeSelector": {"pool": "b"}}))).await?;
    blue.await_warning("default", "contradicts this cluster's node pool").await
}

async fn only_a_tenants_api_server_gets_its_metrics(bed: &Bed) -> Result<()> {
    const API_SERVICE: Kind = Kind("apiregistration.k8s.io/v1", "APIService");
    bed.stop_borrowing_servers();
    let (super_cluster, tenants) =
        SuperCluster::with_tenants(bed, &["--set=sharing.metrics=true"], ["blue", "green"]).await?;
    let [blue, green] = [Authority::new("blue")?, Authority::new("green")?];
    for (tenant, authority) in tenants.iter().zip([&blue, &green]) {
        let data = json!({"requestheader-client-ca-file": authority.pem(), "requestheader-allowed-names": r#"["proxy"]"#});
        let key = "kube-system/extension-apiserver-authentication";
        tenant.apply(&kinds::CONFIG_MAP.object(key, json!({"data": data}))).await?;
    }
    let address = format!("127.0.0.1:{}", free_port()?);
    let _operator =
        super_cluster.operator.start(&[&format!("--metrics-api-bind-address={address}")]).await?;
    tenants[1].await_object(API_SERVICE, "v1beta1.metrics.k8s.io").await?;
    let registered = tenants[0].await_object(API_SERVICE, "v1beta1.metrics.k8s.io").await?;
    let service = registered["spec"]["service"]["name"].as_str().unwrap();

    let status = async |caller: Option<Issued>| {
        let mut config = crate::https::client_config(&format!("https://{address}"), None)?;
        config.tls_server_name = Some(format!("{service}.kube-system.svc"));
        if let Some(Issued { certificate, key }) = caller {
            config.auth_info.client_certificate_data = Some(BASE64.encode(certificate.as_bytes()));
            config.auth_info.client_key_data = Some(BASE64.encode(key.as_bytes()).into());
        }
        let request = Request::get("/apis/metrics.k8s.io/v1beta1/nodes/none")
            .body(kube::client::Body::empty())?;
        anyhow::Ok(kube::Client::try_from(config)?.send(request).await?.status().as_u16())
    };
    assert_eq!(status(None).await?, 401);
    assert_eq!(status(Some(green.issue("proxy", &[])?)).await?, 401);
    assert_eq!(status(Some(blue.issue("somebody", &[])?)).await?, 401);
    // This caller gets as far as the metrics-server, of which there is none.
    assert_eq!(status(Some(blue.issue("proxy", &[])?)).await?, 503);
    Ok(())
}
