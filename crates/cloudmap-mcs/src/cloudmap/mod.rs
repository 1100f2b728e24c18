//! The calls to AWS Cloud Map: paced, counted, paged, and awaited until they have taken effect.

mod calls;
mod catalog;
mod config;
mod error;
mod instances;
mod listing;
mod rates;
mod removal;

use aws_sdk_servicediscovery::Client;
use mc_runtime::writer::Writer;

pub(crate) use self::catalog::{Namespace, ServiceRef};
pub(crate) use self::config::Access;
pub(crate) use self::error::{Error, or_empty};
pub(crate) use self::instances::{Discovered, InstanceChange, RawInstance};
pub(crate) use self::removal::makers_mark;

pub(crate) struct CloudMap {
    client: Client,
    writer: Writer,
    limits: rates::Limits,
    catalog: catalog::Catalog,
}

impl CloudMap {
    /// Fails only without a Region. Credentials are looked for at each call that lacks them.
    pub(crate) async fn connect(access: &Access, writer: Writer) -> anyhow::Result<Self> {
        let (client, limits) = (access.client().await?, rates::Limits::new(&access.rate_limit));
        Ok(Self { client, writer, limits, catalog: Default::default() })
    }

    /// For the few calls that must not wait behind all the others.
    pub(crate) fn with_own_limits(&self) -> Self {
        let (client, writer) = (self.client.clone(), self.writer.clone());
        Self { client, writer, limits: rates::Limits::new(&[]), catalog: Default::default() }
    }
}
