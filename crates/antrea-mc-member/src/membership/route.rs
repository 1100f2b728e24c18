//! Reads the settings of the leader connection from the ClusterSet and its Secret.

use std::collections::BTreeMap;

use antrea_mc_api::cluster_set::ClusterSet;
use anyhow::{Context, ensure};
use k8s_openapi::ByteString;
use mc_core::ObjectKey;
use mc_core::names::{is_dns_label, is_dns_subdomain};
use mc_runtime::cache::{Cache, Cached, Meta, Projection};
use mc_runtime::remote::Access;
use serde::Deserialize;

use crate::leader::Route;

#[derive(Clone, PartialEq, Deserialize)]
pub(crate) struct Token {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

impl Projection for Token {
    type Body = Self;
    type Index = ObjectKey;

    fn project(_: Meta, token: Self) -> anyhow::Result<Self> {
        Ok(token)
    }
}

/// Checks `set`, and reads its Secret.
pub(crate) async fn read(set: &Cached<ClusterSet>, tokens: &Cache<Token>) -> anyhow::Result<Route> {
    let (spec, leader) = (&set.spec, set.spec.leaders.first().context("spec.leaders is empty")?);
    ensure!(
        is_dns_subdomain(&spec.cluster) && spec.cluster.len() <= 63,
        "spec.clusterID must be a DNS name of at most 63 characters"
    );
    ensure!(is_dns_label(&spec.namespace), "spec.namespace must name the leader's Namespace");
    ensure!(is_dns_subdomain(&leader.secret), "spec.leaders[0].secret must name a Secret");
    let key = set.target.key.sibling(&leader.secret);
    let secret = tokens.fetch(&key).await.with_context(|| {
        format!(
            "cannot read the Secret {key}; the chart allows that with leader.secret={}",
            key.name
        )
    })?;
    let secret = secret.with_context(|| format!("the Secret {key} does not exist"))?;
    let file = |name| {
        secret
            .data
            .get(name)
            .map(|file| file.0.clone())
            .with_context(|| format!("the Secret {key} lacks {name}"))
    };
    let token = String::from_utf8_lossy(&file("token")?).trim().to_owned();
    Ok(Route {
        access: Access { server: leader.server.clone(), ca: file("ca.crt")?, token },
        namespace: spec.namespace.clone(),
        cluster: spec.cluster.clone(),
        set: set.target.key.name.clone(),
        leader: leader.cluster.clone(),
    })
}
