//! What the scenarios' pods run. Being part of the test bed, it needs no image from a registry.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::routing::get;
use clap::Subcommand;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::NodeEnv;
use crate::ingress_controller::{gateway, revision};
use crate::kinds;
use crate::operator::http_get_as;

/// The port that [`Role::Serve`] listens on.
pub const PORT: u16 = 8080;

/// What a pod does.
#[derive(Subcommand, Debug)]
pub enum Role {
    /// Answer every request with the pod's name
    Serve,
    /// Print the answer to one request
    Get {
        /// What to ask for
        url: String,
        /// The Host header, in place of the URL's
        #[arg(long)]
        host: Option<String>,
    },
    /// Ask ten times a second, each time on a new connection, and print a line for each
    Probe {
        /// What to ask for
        url: String,
        /// The Host header, in place of the URL's
        #[arg(long)]
        host: Option<String>,
    },
    /// Print who an API server takes the pod's token for
    Whoami {
        /// Ask this one in place of the pod's own
        server: Option<axum::http::Uri>,
        /// Check its certificate all the same
        #[arg(long)]
        verify: bool,
    },
    /// Pass each connection to a port of loopback through a new `kubectl port-forward`
    Relay {
        /// Where to listen
        port: u16,
        /// That command
        #[arg(last = true)]
        forward: Vec<std::ffi::OsString>,
    },
    /// Be an admission webhook
    Webhook {
        /// The folder with tls.crt and tls.key
        certificates: std::path::PathBuf,
    },
    /// Stand in for Istio's gateway
    Gateway,
    /// Stand in for a Knative Revision, named after the pod
    Revision,
}

impl Role {
    /// Runs the role. As PID 1 with no handler, it ignores SIGTERM and serves through its grace
    /// period.
    pub async fn play(self) -> Result<()> {
        match self {
            Self::Serve => {
                let name = std::env::var("HOSTNAME")?;
                // The first takes both families, where the node has both.
                let any = ["::".parse()?, "0.0.0.0".parse()?].map(|ip| SocketAddr::new(ip, PORT));
                let listener = TcpListener::bind(&any[..]).await?;
                Ok(axum::serve(listener, Router::new().route("/", get(async || name))).await?)
            }
            Self::Get { url, host } => {
                println!("{}", http_get_as(url, host).await?.1);
                Ok(())
            }
            Self::Whoami { server, verify } => {
                let mut config = kube::Config::incluster()?;
                if let Some(server) = server {
                    (config.cluster_url, config.accept_invalid_certs) = (server, !verify);
                }
                let reviews = kube::Api::<SelfSubjectReview>::all(config.try_into()?);
                match reviews.create(&Default::default(), &Default::default()).await {
                    Ok(review) => println!("{}", json!(review)["status"]["userInfo"]["username"]),
                    Err(kube::Error::Api(status)) => println!("{}", status.reason),
                    Err(error) => return Err(error.into()),
                }
                Ok(())
            }
            Self::Relay { port, forward } => super::relay::serve(port, forward).await,
            Self::Webhook { certificates } => super::webhook::serve(&certificates).await,
            Self::Gateway => gateway::run_as_pod().await,
            Self::Revision => {
                let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
                Ok(revision::serve(listener, std::env::var("HOSTNAME")?).await?)
            }
            Self::Probe { url, host } => loop {
                match http_get_as(url.clone(), host.clone()).await {
                    Ok((200, name)) => println!("{name}"),
                    other => println!("FAILED: {other:?}"),
                }
                sleep(Duration::from_millis(100)).await;
            },
        }
    }
}

impl NodeEnv {
    /// The Deployment `namespace/name` of one pod that runs `testbed` with `args`, and is ready
    /// once it listens on `port`.
    pub fn deployment(&self, key: &str, args: &[&str], port: Option<u16>) -> Value {
        let labels = json!({"app": key.rsplit('/').next()});
        let probe = port.map(|port| json!({"tcpSocket": {"port": port}, "periodSeconds": 1}));
        let container = json!({"name": "main", "image": self.tools_image(), "args": args, "readinessProbe": probe});
        let pod = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        kinds::DEPLOYMENT.object(
            key,
            json!({"spec": {"selector": {"matchLabels": labels}, "template": template}}),
        )
    }
}
