//! The chart, and the ways in which its pod gets AWS credentials.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{HeaderMap, header};
use axum::routing::{get, post};
use libtest_mimic::Trial;
use mc_e2e::cloudmap_mcs::{ClusterSet, SYSTEM_NAMESPACE};
use mc_e2e::emulator::Settings;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, Cluster, ClusterOptions, Output, chart, helm_template, kinds, run};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::fixtures::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        values_reach_the_pod_and_mistyped_ones_are_refused,
        an_install_keeps_existing_crds_and_an_uninstall_keeps_the_identity,
        credentials_come_from_irsa_or_pod_identity,
        a_role_is_assumed_at_home_and_used_in_the_registrys_region,
        a_role_that_may_not_tag_its_session_is_told_so,
        discovery_may_have_an_endpoint_of_its_own,
    ]
}

pub(crate) async fn template(bed: &Bed, values: Value) -> Result<Output> {
    let file = bed.write("values.json", values.to_string())?;
    helm_template(bed, "cloudmap-mcs", &["mcs", "--values", &file.to_string_lossy()]).await
}

async fn values_reach_the_pod_and_mistyped_ones_are_refused(bed: &Bed) -> Result<()> {
    let role = json!({"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/mcs"});
    let values = json!({
        "aws": {"region": "eu-west-1", "roleArn": "arn:aws:iam::444455556666:role/shared", "namespaceOwner": "044455556666"},
        "publishReadyOnly": true,
        "heartbeatTimeout": "2m",
        "removeEmptyAfter": false,
        "rateLimits": {"CreateService": 2.5, "RegisterInstance": "100/200"},
        "serviceAccount": {"name": "mcs-account", "annotations": role},
        "replicas": 2,
        "dryRun": true,
        "serviceMonitor": {"enabled": true},
        "nodeSelector": {"pool": "system"},
        "extraEnv": [{"name": "HTTPS_PROXY", "value": "http://proxy"}],
    });
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&template(bed, values).await?.success()?)?;
    let of_kind =
        |kind: &str| objects.iter().find(|object| object["kind"] == kind).context(kind.to_owned());
    assert_eq!(of_kind("ServiceAccount")?["metadata"]["annotations"], role);
    assert_eq!(of_kind("ClusterRoleBinding")?["subjects"][0]["name"], "mcs-account");
    assert_eq!(
        of_kind("PodDisruptionBudget")?["spec"]["selector"],
        of_kind("Deployment")?["spec"]["selector"]
    );
    assert_eq!(
        of_kind("ServiceMonitor")?["spec"]["endpoints"][0]["port"],
        of_kind("Service")?["spec"]["ports"][0]["name"]
    );
    let pod = &of_kind("Deployment")?["spec"]["template"]["spec"];
    assert_eq!(
        (&pod["serviceAccountName"], &pod["nodeSelector"]["pool"]),
        (&json!("mcs-account"), &json!("system"))
    );
    let container = &pod["containers"][0];
    let args = "--log-format=text --dry-run --heartbeat-timeout=2m --import-layout=auto \
                --namespace-owner=044455556666 \
                --poll-interval=1s --remove-empty-after=false --resync-interval=2m \
                --role-arn=arn:aws:iam::444455556666:role/shared --service-poll-interval=6s \
                --publish-ready-only --rate-limit=CreateService=2.5 \
                --rate-limit=RegisterInstance=100/200";
    assert_eq!(container["args"], json!(Vec::from_iter(args.split(' '))));
    assert_eq!(container["env"][1], json!({"name": "AWS_REGION", "value": "eu-west-1"}));
    assert_eq!(container["env"][2]["name"], "HTTPS_PROXY");

    for (values, named) in [
        (json!({"clusterID": "east"}), "clusterID"),
        (json!({"clusterId": "not a label"}), "clusterId"),
        (json!({"clusterId": "prod.north"}), "one DNS label"),
        (
            json!({"aws": {"endpointUrl": "https://vpce-1.servicediscovery.eu-west-1.vpce.example"}}),
            "aws.discoveryEndpointUrl",
        ),
        (json!({"heartbeatTimeout": "0s"}), "heartbeatTimeout"),
        (json!({"rateLimits": {"GetOperation": "1/0"}}), "GetOperation"),
        (json!({"aws": {"roleExternalId": "x"}}), "aws.roleArn"),
        (json!({"aws": {"namespaceOwner": "4444"}}), "namespaceOwner"),
        (json!({"importLayout": "single"}), "importLayout"),
        (json!({"rateLimits": {"Register": 1}}), "Register"),
        (json!({"serviceAccount": {"create": false}}), "serviceAccount.name"),
    ] {
        let refused = template(bed, values).await?;
        assert!(refused.code == Some(1) && refused.stderr.contains(named), "{refused:?}");
    }
    Ok(())
}

async fn an_install_keeps_existing_crds_and_an_uninstall_keeps_the_identity(
    bed: &Bed,
) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let cluster = Cluster::start(bed, "east", ClusterOptions::default()).await?;
    let name = "serviceimports.multicluster.x-k8s.io";
    let mut crd: Value = serde_saphyr::from_str(&std::fs::read_to_string(
        chart("cloudmap-mcs").join(format!("files/crds/{name}.yaml")),
    )?)?;
    crd["spec"]["versions"][0]["additionalPrinterColumns"][0]["name"] = "Theirs".into();
    let theirs = cluster.apply(&crd).await?["spec"].take();
    // The pod must be fit for the strictest Pod Security level.
    let labels =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    cluster.apply(&kinds::NAMESPACE.object(SYSTEM_NAMESPACE, labels)).await?;

    let east = set.install(cluster, &[]).await?;
    assert_eq!(east.get(kinds::CRD, name).await?["spec"], theirs);
    let mut deployment =
        east.get(kinds::DEPLOYMENT, &format!("{SYSTEM_NAMESPACE}/cloudmap-mcs")).await?;
    east.apply(
        &kinds::POD
            .object(&format!("{SYSTEM_NAMESPACE}/pod"), deployment["spec"]["template"].take()),
    )
    .await?;

    let crds = bed.write("crds.yaml", east.operator.run(&["crds"]).await?.success()?)?;
    let upgrade = ["apply", "--server-side", "--force-conflicts", "-f"];
    run(east.tool(Program::Kubectl)?.args(upgrade).arg(crds)).await?.success()?;
    assert_eq!(
        east.get(kinds::CRD, name).await?["spec"]["versions"][0]["additionalPrinterColumns"][0]["name"],
        "Type"
    );

    run(east.tool(Program::Helm)?.args(["uninstall", "cloudmap-mcs", "-n", SYSTEM_NAMESPACE]))
        .await?
        .success()?;
    assert!(!east.has(kinds::CLUSTER_ROLE, "cloudmap-mcs").await?);
    assert_eq!(
        east.get(kinds::CLUSTER_PROPERTY, "cluster.clusterset.k8s.io").await?["spec"]["value"],
        "east"
    );
    Ok(())
}

async fn credentials_come_from_irsa_or_pod_identity(bed: &Bed) -> Result<()> {
    // Stand-ins for STS and for the Pod Identity agent, which note the tokens that they are shown.
    let shown = Arc::new(Mutex::new(String::new()));
    let (to_sts, to_agent) = (Arc::clone(&shown), Arc::clone(&shown));
    let sts = async move |form: String| {
        to_sts.lock().push_str(&form);
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
         <AccessKeyId>id</AccessKeyId><SecretAccessKey>key</SecretAccessKey><SessionToken>s</SessionToken>\
         <Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>\
         </AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
    };
    let agent = async move |headers: HeaderMap| {
        to_agent.lock().push_str(&format!(
            "{:?}",
            headers.get(header::AUTHORIZATION).map(|token| token.to_str())
        ));
        let expiration = "2100-01-01T00:00:00Z";
        json!({"AccessKeyId": "id", "SecretAccessKey": "key", "Token": "s", "Expiration": expiration}).to_string()
    };
    let url =
        serve_on_loopback(Router::new().route("/", post(sts)).route("/agent", get(agent))).await?;

    let (_set, east) = east_alone(bed).await?;
    let mut irsa = east.operator.clone();
    irsa.variables.retain(|name, _| !name.contains("ACCESS_KEY"));
    let mut pod_identity = irsa.clone();
    irsa.env("AWS_ROLE_ARN", "arn:aws:iam::111122223333:role/mcs")
        .env("AWS_WEB_IDENTITY_TOKEN_FILE", bed.write("irsa", "irsa-token")?)
        .env("AWS_ENDPOINT_URL_STS", &url);
    pod_identity
        .env("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{url}/agent"))
        .env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", bed.write("agent", "agent-token")?);

    for (launcher, service, token) in
        [(irsa, "demo/a", "irsa-token"), (pod_identity, "demo/b", "agent-token")]
    {
        let operator = launcher.start(FAST).await?;
        serve(&east, service, &["10.1.0.1"]).await?;
        await_condition(&east, service, "Ready", "Exported").await?;
        assert!(shown.lock().contains(token), "{}", shown.lock());
        operator.stop().await?;
    }
    Ok(())
}

async fn a_role_is_assumed_at_home_and_used_in_the_registrys_region(bed: &Bed) -> Result<()> {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&asked);
    let sts = async move |headers: HeaderMap, form: String| {
        noted.lock().push(format!("{form} {:?}", headers[header::AUTHORIZATION].to_str()));
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>assumed</AccessKeyId>\
         <SecretAccessKey>key</SecretAccessKey><SessionToken>s</SessionToken>\
         <Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult>\
         </AssumeRoleResponse>"
    };
    let url = serve_on_loopback(Router::new().route("/", post(sts))).await?;
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let values = "--set=aws.registryRegion=eu-north-1,aws.roleExternalId=agreed,\
                  aws.roleArn=arn:aws:iam::444455556666:role/shared";
    let mut east = set
        .install(Cluster::start(bed, "east", ClusterOptions::default()).await?, &[values])
        .await?;
    let _operator = east.operator.env("AWS_ENDPOINT_URL_STS", url).start(FAST).await?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_imported(&east, WEB, &["10.1.0.1"]).await?;

    assert_eq!(set.cloud_map.signers(), ["assumed/eu-north-1"]);
    let asked = asked.lock();
    assert_eq!(asked.len(), 1);
    for part in ["role%2Fshared", "ExternalId=agreed", "Credential=emulator/", "/us-east-1/sts/"] {
        assert!(asked[0].contains(part), "{asked:?}");
    }
    Ok(())
}

async fn a_role_that_may_not_tag_its_session_is_told_so(bed: &Bed) -> Result<()> {
    let denial = "<ErrorResponse><Error><Type>Sender</Type><Code>AccessDenied</Code><Message>User: \
                  pod is not authorized to perform: sts:TagSession on resource: shared</Message>\
                  </Error></ErrorResponse>";
    let sts = async move || (axum::http::StatusCode::FORBIDDEN, denial);
    let url = serve_on_loopback(Router::new().route("/", post(sts))).await?;
    let (_set, mut east) = east_alone(bed).await?;
    let args = ["status", "--role-arn=arn:aws:iam::444455556666:role/shared"];
    let status = east.operator.env("AWS_ENDPOINT_URL_STS", url).run(&args).await?.success()?;
    assert!(status.contains("failing: STS denies sts:TagSession"), "{status}");
    Ok(())
}

async fn discovery_may_have_an_endpoint_of_its_own(bed: &Bed) -> Result<()> {
    let set = ClusterSet::start(bed, Settings::default()).await?;
    let url = set.cloud_map.url();
    let values = format!("--set=aws.discoveryEndpointUrl={url}/data-servicediscovery");
    let cluster = Cluster::start(bed, "east", ClusterOptions::default()).await?;
    let mut east = set.install(cluster, &[&values]).await?;
    east.operator.env("AWS_ENDPOINT_URL", format!("{url}/servicediscovery"));
    let operator = east.operator.start(FAST).await?;
    from_upstream(&set, WEB, "north", "10.3.0.1", &[])?;
    serve(&east, WEB, &["10.1.0.1"]).await?;
    await_condition(&east, WEB, "Ready", "Exported").await?;
    await_imported(&east, WEB, &["10.1.0.1", "10.3.0.1"]).await?;
    assert_eq!(complaints(&operator), [""; 0]);
    Ok(())
}

/// Returns the URL.
async fn serve_on_loopback(routes: Router) -> Result<String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(url)
}
