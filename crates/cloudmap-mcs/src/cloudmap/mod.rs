//! The calls to AWS Cloud Map: paced, counted, paged, and awaited until they have taken effect.

mod calls;
mod catalog;
mod config;
mod error;
mod instances;
mod listing;
mod operations;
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
    first_wait: operations::FirstWait,
}

impl CloudMap {
    /// Fails only without a Region. Credentials are looked for at each call that lacks them.
    pub(crate) async fn connect(access: &Access, writer: Writer) -> anyhow::Result<Self> {
        Ok(Self::new(access.client().await?, writer, &access.rate_limit))
    }

    /// For the few calls that must not wait behind all the others.
    pub(crate) fn with_own_limits(&self) -> Self {
        Self::new(self.client.clone(), self.writer.clone(), &[])
    }

    fn new(client: Client, writer: Writer, rates: &[rates::Rate]) -> Self {
        let limits = rates::Limits::new(rates);
        Self { client, writer, limits, catalog: Default::default(), first_wait: Default::default() }
    }
}
