//! vn-agent, between real API servers and a stand-in for the kubelet. Upgraded streams are for the
//! node tier to show.

use anyhow::Result;
use axum::body::Body;
use axum::http::{Request, Response};
use data_encoding::BASE64;
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::objects::pod;
use mc_e2e::vc_syncer::{NODE, SuperCluster};
use mc_e2e::{Authority, Bed, Issued, free_port, run, until_eq};

use super::*;
use crate::https;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS =>
        a_tenant_reaches_its_own_pods_and_nothing_else,
        errors_read_as_they_do_on_the_super_cluster,
        certificates_are_reloaded,
    ]
}

const LOGS: &str = "/containerLogs/default/web/main";

/// Answers each request with its URL and the names of its headers. Returns its port.
async fn kubelet(callers: Option<&Authority>) -> Result<u16> {
    https::serve(&Authority::new("kubelet")?, callers, |request| async move {
        let names = Vec::from_iter(request.headers().keys());
        Ok(Response::new(format!("{} {names:?}\n", request.uri()).into()))
    })
    .await
}

/// Refuses each request, for logs with the status in `tailLines`. Returns its port.
async fn refusing_kubelet() -> Result<u16> {
    https::serve(&Authority::new("kubelet")?, None, |request| async move {
        let (namespace, query) = (request.uri().path().split('/').nth(2), request.uri().query());
        let (status, text) = match query.unwrap_or_default().split_once('=') {
            Some(("previous", _)) => {
                (400, r#"previous terminated container "main" in pod "web" not found"#.to_owned())
            }
            other => (
                other
                    .filter(|pair| pair.0 == "tailLines")
                    .map_or(Ok(404), |pair| pair.1.parse())?,
                format!(r#"container "main" of web_{} is <gone>"#, namespace.unwrap_or_default()),
            ),
        };
        Ok(Response::builder().status(status).body(Body::from(text))?)
    })
    .await
}

async fn set_kubelet_port(super_cluster: &SuperCluster, port: u16) -> Result<()> {
    let status = json!({"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    super_cluster.patch_status(kinds::NODE, NODE, status).await.map(drop)
}

/// A synced tenant whose pod `web` runs, and whose API server calls an agent at `port`.
async fn running_pod(bed: &Bed, port: u16) -> Result<(SuperCluster, Cluster, Operator)> {
    let values = format!("--set=vnAgent.port={port}");
    let (super_cluster, [blue]) = SuperCluster::with_tenants(bed, &[&values], ["blue"]).await?;
    let operator = super_cluster.operator.start(&[]).await?;
    blue.apply(&pod("default/web", json!({}))).await?;
    super_cluster.run_pod("blue-default/web", "10.244.0.7").await?;
    blue.await_field(kinds::POD, "default/web", "/status/phase", "Running").await?;
    super_cluster.await_object(kinds::CONFIG_MAP, "vc-manager/vn-agent-tenants-v1").await?;
    Ok((super_cluster, blue, operator))
}

/// The status and body of the agent's answer to `caller`, who also asks to be somebody else.
async fn call(port: u16, caller: Option<&Issued>, path: &str) -> Result<(u16, String)> {
    call_trusting(None, port, caller, path).await
}

/// Like [`call`]. It fails unless `authority`, if there is one, has signed the agent's certificate.
async fn call_trusting(
    authority: Option<&Authority>,
    port: u16,
    caller: Option<&Issued>,
    path: &str,
) -> Result<(u16, String)> {
    let mut config = https::client_config(&format!("https://127.0.0.1:{port}"), authority)?;
    config.auth_info.client_certificate_data =
        caller.map(|caller| BASE64.encode(caller.certificate.as_bytes()));
    config.auth_info.client_key_data =
        caller.map(|caller| BASE64.encode(caller.key.as_bytes()).into());
    let request =
        Request::get(path).header("authorization", "Bearer x").header("impersonate-user", "admin");
    let response =
        kube::Client::try_from(config)?.send(request.body(kube::client::Body::empty())?).await?;
    Ok((
        response.status().as_u16(),
        String::from_utf8(response.into_body().collect_bytes().await?.to_vec())?,
    ))
}

async fn a_tenant_reaches_its_own_pods_and_nothing_else(bed: &Bed) -> Result<()> {
    bed.stop_borrowing_servers();
    let (port, kubelet) = (free_port()?, kubelet(None).await?);
    let (super_cluster, [team, team_a]) = SuperCluster::with_tenants(
        bed,
        &[&format!("--set=vnAgent.port={port}")],
        ["team", "team-a"],
    )
    .await?;
    set_kubelet_port(&super_cluster, kubelet).await?;
    let (_operator, agents) =
        (super_cluster.operator.start(&[]).await?, super_cluster.agent().await?);
    let agent = agents.start(&["--bind-address=127.0.0.1"]).await?;
    let long = "n".repeat(63);
    let mut copies = Vec::new();
    for namespace in ["x", &long] {
        team_a.add_namespace(namespace).await?;
        team_a
            .apply(&kinds::SERVICE_ACCOUNT.object(&format!("{namespace}/default"), json!({})))
            .await?;
        team_a.apply(&pod(&format!("{namespace}/web"), json!({}))).await?;
        let stamped = async || {
            super_cluster
                .list(kinds::POD, "", "")
                .await?
                .into_iter()
                .find(|copy| {
                    copy["metadata"]["annotations"]["tenancy.x-k8s.io/namespace"] == namespace
                })
                .ok_or(anyhow::anyhow!("none"))
        };
        let super_namespace = eventually("its copy", stamped).await?["metadata"]["namespace"]
            .as_str()
            .unwrap()
            .to_owned();
        copies.push(super_cluster.run_pod(&format!("{super_namespace}/web"), "10.244.0.7").await?);
        team_a
            .await_field(kinds::POD, &format!("{namespace}/web"), "/status/phase", "Running")
            .await?;
        let logs = run(team_a.tool(Program::Kubectl)?.args([
            "-n",
            namespace,
            "logs",
            "web",
            "--since=5s",
        ]))
        .await?
        .success()?;
        assert!(
            logs.starts_with(&format!("/containerLogs/{super_namespace}/web/main?sinceSeconds=5")),
            "{logs}"
        );
    }

    let (own, logs) = (team_a.authority.issue("team-a", &[])?, "/containerLogs/x/web/main");
    for (caller, path, status) in [
        (Some(own.clone()), logs, 200),
        (None, logs, 403),
        (Some(team.authority.issue("team-a", &[])?), logs, 403),
        (Some(team_a.authority.issue("nobody", &[])?), logs, 403),
        (Some(team.authority.issue("team", &[])?), "/containerLogs/a-x/web/main", 404),
        (Some(own.clone()), "/exec/x/web/another-uid/main?command=sh", 404),
        (Some(own.clone()), "/pods", 403),
    ] {
        let answer = call(port, caller.as_ref(), path).await?;
        assert_eq!(answer.0, status, "{path}: {}", answer.1);
    }

    agent.stop().await?;
    let (certificate, key) =
        (bed.write("client.crt", &own.certificate)?, bed.write("client.key", &own.key)?);
    let flags = [
        format!("--kubelet-client-certificate={}", certificate.display()),
        format!("--kubelet-client-key={}", key.display()),
        format!("--kubelet-port={kubelet}"),
    ];
    let _agent =
        agents.start(&["--bind-address=127.0.0.1", &flags[0], &flags[1], &flags[2]]).await?;
    let [theirs, ours] =
        [ORIGINAL_UID, UID].map(|uid| copies[0].pointer(uid).unwrap().as_str().unwrap());
    let answer =
        call(port, Some(&own), &format!("/exec/x/web/{theirs}/main?command=sh&tty=0")).await?.1;
    assert_eq!(answer, format!("/exec/team-a-x/web/{ours}/main?command=sh&tty=0 [\"host\"]\n"));

    super_cluster.delete(kinds::VIRTUAL_CLUSTER, "team-a/team-a").await?;
    until_eq("the end of its access", 403, async || Ok(call(port, Some(&own), logs).await?.0)).await
}

async fn errors_read_as_they_do_on_the_super_cluster(bed: &Bed) -> Result<()> {
    bed.stop_borrowing_servers();
    let port = free_port()?;
    let (super_cluster, blue, _operator) = running_pod(bed, port).await?;
    set_kubelet_port(&super_cluster, refusing_kubelet().await?).await?;
    let _agent = super_cluster.agent().await?.start(&["--bind-address=127.0.0.1"]).await?;
    let caller = blue.authority.issue("blue", &[])?;
    until_eq("its access", 404, async || Ok(call(port, Some(&caller), LOGS).await?.0)).await?;
    let complaint = async |cluster: &Cluster, namespace, command: &str| {
        let mut kubectl = cluster.tool(Program::Kubectl)?;
        let output = run(kubectl.args(["-n", namespace]).args(command.split(' '))).await?;
        assert_eq!(output.code, Some(1), "{command}: {}", output.stdout);
        anyhow::Ok(output.stderr)
    };

    let streams = ["exec web -- sh", "attach web", "port-forward --address=127.0.0.1 web :80"];
    let logs = [403, 404, 500, 502].map(|status| format!("logs web --tail={status}"));
    let logs = logs.iter().map(String::as_str).chain(["logs web --previous"]);
    for command in logs.chain(streams) {
        let (direct, relayed) = tokio::try_join!(
            complaint(&super_cluster, "blue-default", command),
            complaint(&blue, "default", command)
        )?;
        assert_eq!(relayed, direct.replace("blue-default", "default"), "{command}");
    }

    // With the kubelet down, the errors are the super cluster's API server's own.
    set_kubelet_port(&super_cluster, free_port()?).await?;
    for command in ["logs web"].into_iter().chain(streams) {
        let relayed = complaint(&blue, "default", command).await?;
        assert!(relayed.contains("connection refused") && !relayed.contains('{'), "{relayed}");
    }
    Ok(())
}

async fn certificates_are_reloaded(bed: &Bed) -> Result<()> {
    let (port, old, new) = (free_port()?, Authority::new("old")?, Authority::new("new")?);
    let (super_cluster, blue, _operator) = running_pod(bed, port).await?;
    let flag = |name, contents: &str| {
        anyhow::Ok(format!("--{name}={}", bed.write(name, contents)?.display()))
    };
    let serve_as = |pair: Issued| {
        anyhow::Ok([
            flag("tls-cert-file", &pair.certificate)?,
            flag("tls-private-key-file", &pair.key)?,
        ])
    };
    let call_kubelet_as = |pair: Issued| {
        anyhow::Ok([
            flag("kubelet-client-certificate", &pair.certificate)?,
            flag("kubelet-client-key", &pair.key)?,
        ])
    };
    let issue = |authority: &Authority| authority.issue("vn-agent", &["127.0.0.1"]);
    let flags = [
        serve_as(issue(&old)?)?,
        call_kubelet_as(issue(&old)?)?,
        [flag("client-ca-file", &blue.authority.pem())?, "--bind-address=127.0.0.1".to_owned()],
    ];
    let kubelet = format!("--kubelet-port={}", kubelet(Some(&new)).await?);
    let flags = Vec::from_iter(flags.iter().flatten().chain([&kubelet]).map(String::as_str));
    let agent = super_cluster.agent().await?.start(&flags).await?;
    let caller = blue.authority.issue("blue", &[])?;
    let status = async |signer: &Authority| {
        anyhow::Ok(call_trusting(Some(signer), port, Some(&caller), LOGS).await?.0)
    };
    until_eq("the kubelet to refuse the old pair", 502, async || status(&old).await).await?;
    assert!(status(&new).await.is_err());

    serve_as(issue(&new)?)?;
    call_kubelet_as(issue(&new)?)?;
    until_eq("both new pairs", 200, async || status(&new).await).await?;

    flag("client-ca-file", &old.pem())?;
    flag("tls-cert-file", &issue(&old)?.certificate)?;
    agent.await_log("they are not a certificate and its key").await?;
    until_eq("the new client CA, and the last good pair", 403, async || status(&new).await).await
}
