//! vn-agent, between real API servers and a stand-in for the kubelet. Upgraded streams are for the
//! node tier to show.

use std::sync::Arc;

use anyhow::Result;
use axum::http::Request;
use data_encoding::BASE64;
use hyper_util::rt::TokioIo;
use mc_e2e::programs::Program;
use mc_e2e::vc_syncer::objects::pod;
use mc_e2e::vc_syncer::{NODE, SuperCluster};
use mc_e2e::{Authority, Bed, Issued, free_port, run, until_eq};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;

use super::*;

pub(super) fn all() -> Vec<Trial> {
    crate::tests![crate::CLUSTERS => a_tenant_reaches_its_own_pods_and_nothing_else]
}

/// Answers each request with its URL and the names of its headers. Returns its port.
async fn kubelet() -> Result<u16> {
    let (listener, own) = (
        TcpListener::bind("127.0.0.1:0").await?,
        Authority::new("kubelet")?.issue("kubelet", &["127.0.0.1"])?,
    );
    let config = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()?
    .with_no_client_auth()
    .with_single_cert(
        vec![CertificateDer::from_pem_slice(own.certificate.as_bytes())?],
        PrivateKeyDer::from_pem_slice(own.key.as_bytes())?,
    )?;
    let (port, tls) =
        (listener.local_addr()?.port(), tokio_rustls::TlsAcceptor::from(Arc::new(config)));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let Ok(stream) = tls.accept(stream).await else { continue };
            let echo = hyper::service::service_fn(async |request: Request<_>| {
                anyhow::Ok(axum::http::Response::new(format!(
                    "{} {:?}\n",
                    request.uri(),
                    Vec::from_iter(request.headers().keys())
                )))
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), echo),
            );
        }
    });
    Ok(port)
}

/// The status and body of the agent's answer to `caller`, who also asks to be somebody else.
async fn call(port: u16, caller: Option<&Issued>, path: &str) -> Result<(u16, String)> {
    let mut config = kube::Config::new(format!("https://127.0.0.1:{port}").parse()?);
    config.accept_invalid_certs = true;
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
    let (port, kubelet) = (free_port()?, kubelet().await?);
    let (super_cluster, [team, rival]) = SuperCluster::with_tenants(
        bed,
        &[&format!("--set=vnAgent.port={port}")],
        ["team", "team-a"],
    )
    .await?;
    super_cluster
        .patch_status(
            kinds::NODE,
            NODE,
            json!({"daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet}}}),
        )
        .await?;
    let (_operator, agents) =
        (super_cluster.operator.start(&[]).await?, super_cluster.agent().await?);
    let agent = agents.start(&["--bind-address=127.0.0.1"]).await?;
    let long = "n".repeat(63);
    let mut copies = Vec::new();
    for namespace in ["x", &long] {
        rival.add_namespace(namespace).await?;
        rival
            .apply(&kinds::SERVICE_ACCOUNT.object(&format!("{namespace}/default"), json!({})))
            .await?;
        rival.apply(&pod(&format!("{namespace}/web"), json!({}))).await?;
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
        let home = eventually("its copy", stamped).await?["metadata"]["namespace"]
            .as_str()
            .unwrap()
            .to_owned();
        copies.push(super_cluster.run_pod(&format!("{home}/web"), "10.244.0.7").await?);
        rival
            .await_field(kinds::POD, &format!("{namespace}/web"), "/status/phase", "Running")
            .await?;
        let logs =
            run(rival.tool(Program::Kubectl)?.args(["-n", namespace, "logs", "web", "--since=5s"]))
                .await?
                .success()?;
        assert!(
            logs.starts_with(&format!("/containerLogs/{home}/web/main?sinceSeconds=5")),
            "{logs}"
        );
    }

    let (own, logs) = (rival.authority.issue("team-a", &[])?, "/containerLogs/x/web/main");
    for (caller, path, status) in [
        (Some(own.clone()), logs, 200),
        (None, logs, 403),
        (Some(team.authority.issue("team-a", &[])?), logs, 403),
        (Some(rival.authority.issue("nobody", &[])?), logs, 403),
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
