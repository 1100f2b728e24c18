//! Reads and writes the instances of a service.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_sdk_servicediscovery::types::HealthStatusFilter;
use mc_runtime::writer::External;
use serde_json::{Value, json};

use super::listing::{all_pages, entries};
use super::rates::Call;
use super::{CloudMap, Error, Namespace, ServiceRef, or_empty};
use crate::format::{Attributes, Claim, Heartbeat, ToAttributes};

/// Discovery has no paging, but this is also the most that a service can hold.
const MOST_INSTANCES: i32 = 1000;

const PROPAGATION_SECONDS: u32 = 30;

/// An instance's id and attributes.
pub(crate) type RawInstance = (String, Attributes);

#[derive(Default)]
pub(crate) struct Discovered {
    pub instances: Vec<RawInstance>,
    /// The value of [`CloudMap::revision`] at the time of this read.
    pub revision: Option<i64>,
}

/// Takes the instance `id` from `old` to `new`, `None` being its absence.
pub(crate) struct InstanceChange<'a, T> {
    pub service: &'a ServiceRef,
    pub id: &'a str,
    pub old: Option<&'a T>,
    pub new: Option<&'a T>,
}

impl CloudMap {
    /// The instances that have every attribute in `filter`. Quick, but it lags behind writes.
    pub(crate) async fn discover(
        &self,
        namespace: &Namespace,
        service: &str,
        filter: &[(&str, &str)],
    ) -> Result<Discovered, Error> {
        let mut request = (self.discovery.discover_instances())
            .namespace_name(&namespace.http_name)
            .set_owner_account(namespace.owner.clone())
            .service_name(service)
            .health_status(HealthStatusFilter::All)
            .max_results(MOST_INSTANCES);
        for &(key, value) in filter {
            request = request.query_parameters(key, value);
        }
        let reply = self.read(Call::DiscoverInstances, || request.send()).await?;
        if reply.instances.is_none() && reply.instances_revision.is_none() {
            return Err(Error::empty_answer());
        }
        let instances = (reply.instances.into_iter().flatten())
            .filter_map(|one| Some((one.instance_id?, one.attributes.unwrap_or_default())))
            .collect();
        Ok(Discovered { instances, revision: reply.instances_revision })
    }

    /// A number that changes when an instance of `service` comes or goes.
    pub(crate) async fn revision(
        &self,
        namespace: &Namespace,
        service: &str,
    ) -> Result<Option<i64>, Error> {
        let request = (self.discovery.discover_instances_revision())
            .namespace_name(&namespace.http_name)
            .set_owner_account(namespace.owner.clone())
            .service_name(service);
        Ok(self.read(Call::DiscoverInstancesRevision, || request.send()).await?.instances_revision)
    }

    /// Every instance of `service`, from the control plane.
    pub(crate) async fn list_instances(
        &self,
        service: &ServiceRef,
    ) -> Result<Vec<RawInstance>, Error> {
        if !service.exists() {
            return Ok(Vec::new());
        }
        self.list_instances_by_id(&service.id)
            .await
            .inspect_err(|error| self.invalidate(service, error))
    }

    /// Lists the instances of the service with this `id`, never those of a recreated service.
    pub(crate) async fn list_instances_by_id(&self, id: &str) -> Result<Vec<RawInstance>, Error> {
        let instances = all_pages(|token| async move {
            let send = || self.client.list_instances().service_id(id).set_next_token(token).send();
            let mut page = self.read(Call::ListInstances, send).await?;
            Ok((entries(page.instances.take(), &page)?, page.next_token))
        });
        let instances = instances.await?.into_iter();
        Ok(instances.filter_map(|it| Some((it.id?, it.attributes.unwrap_or_default()))).collect())
    }

    /// Makes `change`, and waits until it is done.
    pub(crate) async fn change(
        &self,
        change: &InstanceChange<'_, impl ToAttributes>,
    ) -> Result<(), Error> {
        let operation = self.begin_change(change).await?;
        self.finish(operation, change.service.namespace.owner.as_deref()).await
    }

    /// Deregisters a listed instance, and waits until no list shows it any more if Cloud Map claims
    /// not to know it.
    pub(crate) async fn deregister(
        &self,
        service: &ServiceRef,
        (id, old): &RawInstance,
    ) -> Result<(), Error> {
        for _ in 0..PROPAGATION_SECONDS {
            match self.change(&InstanceChange { service, id, old: Some(old), new: None }).await {
                Err(Error::NoInstance) => tokio::time::sleep(Duration::from_secs(1)).await,
                outcome => return outcome,
            }
            if !self.is_listed(service, id).await? {
                return Ok(());
            }
        }
        Err(Error::NoInstance)
    }

    pub(crate) async fn is_listed(&self, service: &ServiceRef, id: &str) -> Result<bool, Error> {
        Ok(or_empty(self.list_instances(service).await)?.iter().any(|(listed, _)| listed == id))
    }

    /// Submits `change` without waiting for it. Returns the id of its operation, if it needed one.
    pub(crate) async fn begin_change(
        &self,
        change: &InstanceChange<'_, impl ToAttributes>,
    ) -> Result<Option<String>, Error> {
        let mut submitted = self.submit(change).await;
        if let Err(Error::Busy { operation: earlier @ Some(_) }) = submitted {
            // Our change must wait for the earlier operation, whether that succeeds or not.
            let _ = self.finish(earlier, change.service.namespace.owner.as_deref()).await;
            submitted = self.submit(change).await;
        }
        match submitted {
            Err(Error::NotFound(_)) if change.new.is_none() => Ok(None),
            other => other.inspect_err(|error| self.invalidate(change.service, error)),
        }
    }

    async fn submit(
        &self,
        &InstanceChange { service, id, old, new }: &InstanceChange<'_, impl ToAttributes>,
    ) -> Result<Option<String>, Error> {
        // Like a Lease, these are written when nothing has changed, so they are counted apart.
        let kind = match &service.key {
            key if *key == Claim::service() => "CloudMapClaim",
            key if *key == Heartbeat::service() => "CloudMapHeartbeat",
            _ => "CloudMapInstance",
        };
        let name = &format!("{}/{id}", service.key);
        let states = &|| [old, new].map(|state| state.map_or(Value::Null, sorted_attributes));
        let operation = if let Some(new) = new {
            let send = || {
                let request = self.client.register_instance().service_id(&service.id);
                request.instance_id(id).set_attributes(Some(new.to_attributes())).send()
            };
            let change = External { kind, verb: "register", name, states };
            let reply = self.write(Call::RegisterInstance, change, send).await?;
            reply.map(|reply| reply.operation_id)
        } else {
            let send =
                || self.client.deregister_instance().service_id(&service.id).instance_id(id).send();
            let change = External { kind, verb: "deregister", name, states };
            let reply = self.write(Call::DeregisterInstance, change, send).await?;
            reply.map(|reply| reply.operation_id)
        };
        // Only a dry run has no reply.
        operation.map(|id| id.ok_or_else(Error::empty_answer)).transpose()
    }
}

fn sorted_attributes(instance: &impl ToAttributes) -> Value {
    json!(BTreeMap::from_iter(instance.to_attributes()))
}
