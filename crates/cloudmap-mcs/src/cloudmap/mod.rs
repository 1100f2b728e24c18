//! The calls to AWS Cloud Map: paced, counted, paged, and awaited until they have taken effect.

mod calls;
mod catalog;
mod config;
mod error;
mod instances;
mod listing;
mod operations;
mod owners;
mod rates;
mod removal;

use std::sync::Arc;

use aws_sdk_servicediscovery::Client;
use mc_runtime::writer::Writer;

pub(crate) use self::catalog::{AccountService, Namespace, ServiceRef};
pub(crate) use self::config::Access;
pub(crate) use self::error::{Error, or_empty};
pub(crate) use self::instances::{Discovered, InstanceChange, RawInstance};
pub(crate) use self::removal::owner_marker;

pub(crate) struct CloudMap {
    client: Client,
    /// The client for discovery calls, which have an endpoint of their own.
    discovery: Client,
    writer: Writer,
    /// The account whose namespaces are used, unless that is the caller's own.
    namespace_owner: Option<String>,
    limits: rates::Limits,
    catalog: Arc<catalog::Catalog>,
    first_wait: operations::FirstWait,
}

impl CloudMap {
    /// Fails only without a Region. Credentials are looked for at each call that lacks them.
    pub(crate) async fn connect(access: &Access, writer: Writer) -> anyhow::Result<Self> {
        let [client, discovery] = access.clients().await?;
        Ok(Self {
            client,
            discovery,
            writer,
            namespace_owner: access.namespace_owner.clone(),
            limits: rates::Limits::new(&access.rate_limit),
            catalog: Arc::default(),
            first_wait: Default::default(),
        })
    }

    /// A client with separate rate limits, for the few calls that must not wait behind the others.
    pub(crate) fn with_own_limits(&self) -> Self {
        Self {
            client: self.client.clone(),
            discovery: self.discovery.clone(),
            writer: self.writer.clone(),
            namespace_owner: self.namespace_owner.clone(),
            limits: rates::Limits::new(&[]),
            catalog: Arc::clone(&self.catalog),
            first_wait: Default::default(),
        }
    }
}
