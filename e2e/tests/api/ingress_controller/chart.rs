//! The chart.

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::ingress_controller::OPERATOR;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Output, Release, helm_template, kinds, run};
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        by_default_it_makes_nothing_that_net_istio_has_made,
        an_uninstall_keeps_what_traffic_needs,
    ]
}

async fn template(bed: &Bed, values: &str) -> Result<Output> {
    helm_template(bed, OPERATOR, &[OPERATOR, "--set", values]).await
}

async fn by_default_it_makes_nothing_that_net_istio_has_made(bed: &Bed) -> Result<()> {
    let objects = async |values| {
        anyhow::Ok(serde_saphyr::from_multiple::<Value>(&template(bed, values).await?.success()?)?)
    };
    assert!(
        objects("replicas=2").await?.iter().all(|object| object["metadata"]["name"] == OPERATOR)
    );
    // The webhooks fail closed.
    let defaults = objects("probing=strict").await?;
    assert!(defaults.iter().any(|it| it["kind"] == "Deployment" && it["spec"]["replicas"] == 2));
    assert!(defaults.iter().any(|it| it["kind"] == "PodDisruptionBudget"));
    // A pod that serves no webhook must stay out of their Service.
    for (values, expected) in [
        ("replicas=1", json!("net-istio-webhook")),
        ("dryRun=true", Value::Null),
        ("webhook.enabled=false", Value::Null),
    ] {
        let deployment = objects(values)
            .await?
            .into_iter()
            .find(|object| object["kind"] == "Deployment")
            .unwrap();
        let labels = &deployment["spec"]["template"]["metadata"]["labels"];
        assert_eq!(
            [&labels["app"], &labels["sidecar.istio.io/inject"]],
            [&expected, &json!("false")]
        );
    }
    let all = objects("peerAuthentication.create=true").await?;
    let opened =
        all.iter().filter(|object| object["spec"]["portLevelMtls"]["8443"]["mode"] == "PERMISSIVE");
    assert_eq!(
        Vec::from_iter(opened.map(|object| &object["spec"]["selector"]["matchLabels"]["app"])),
        ["webhook", "net-istio-webhook"]
    );

    for (values, granted) in [
        ("replicas=2", [true, false]),
        ("istio.enabled=false,gatewayApi.enabled=true", [false, true]),
    ] {
        let role = objects(values)
            .await?
            .into_iter()
            .find(|it| it["kind"] == "ClusterRole")
            .unwrap()
            .to_string();
        assert_eq!(
            ["networking.istio.io", "gateway.networking.k8s.io"].map(|group| role.contains(group)),
            granted
        );
    }

    for (values, named) in [
        ("istio.enabled=false", "gatewayApi.enabled"),
        ("probing=loose", "probing"),
        ("gateway.create=true", "gateway"),
        ("config.data.export-to=app", "config.create"),
        ("webhook.create=true,webhook.enabled=false", "webhook.enabled"),
    ] {
        let refused = template(bed, values).await?;
        assert!(refused.code == Some(1) && refused.stderr.contains(named), "{refused:?}");
    }
    Ok(())
}

async fn an_uninstall_keeps_what_traffic_needs(bed: &Bed) -> Result<()> {
    let knative =
        Knative::start(bed, &["--set=config.create=true,config.data.export-to=app"]).await?;
    let helm = async |args: &[&str]| {
        run(knative.tool(Program::Helm)?.args(args).args(["--namespace", SYSTEM])).await?.success()
    };
    let kept = async || {
        let mut kept = Vec::new();
        for (kind, key) in [
            (kinds::GATEWAY, "knative-serving/knative-ingress-gateway"),
            (kinds::GATEWAY, "knative-serving/knative-local-gateway"),
            (kinds::SERVICE, "istio-system/knative-local-gateway"),
            (kinds::CONFIG_MAP, "knative-serving/config-istio"),
        ] {
            let object = knative.get(kind, key).await?;
            kept.push(json!([object["metadata"]["uid"], object["spec"], object["data"]]));
        }
        anyhow::Ok(kept)
    };
    let before = kept().await?;
    helm(&["uninstall", OPERATOR]).await?;
    assert_eq!(kept().await?, before);

    let helm_args = &["--set=config.create=true,gateways.create=true,gateways.selector.app=edge"];
    let release = Release { operator: OPERATOR, namespace: SYSTEM, helm_args };
    // Another release may not take them over, so it must not ask for them to be changed.
    let refusal = format!("{:#}", release.install_as(&knative, "other").await.err().unwrap());
    assert!(refusal.contains("invalid ownership metadata"), "{refusal}");
    // Helm 3 cannot do it alone.
    let mut refusals = 0;
    while let Err(refusal) = release.install(&knative).await {
        refusals += 1;
        assert!(refusals <= 2, "{refusal:#}");
        crate::charts::follow_advice(&knative, refusal).await?;
    }
    let config = knative.get(kinds::CONFIG_MAP, "knative-serving/config-istio").await?;
    assert_eq!(config["data"], Value::Null);
    for name in ["knative-ingress-gateway", "knative-local-gateway"] {
        let gateway = knative.get(kinds::GATEWAY, &format!("{SYSTEM}/{name}")).await?;
        assert_eq!(gateway["spec"]["selector"], json!({"app": "edge"}));
    }
    let service = knative.get(kinds::SERVICE, "istio-system/knative-local-gateway").await?;
    assert_eq!(service["spec"]["selector"], json!({"app": "edge"}));
    Ok(())
}
