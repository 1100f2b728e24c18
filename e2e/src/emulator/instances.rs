//! The calls about instances.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::error::{ApiError, Reply};
use super::operations::Task;
use super::state::{ACCOUNT, Service, State, bare_id};
use super::{Attributes, Effect, validate};

impl State {
    pub(super) fn register(&mut self, input: &Value) -> Reply {
        let id = validate::text(input, "InstanceId")?;
        validate::instance_id(id)?;
        let service = self.service(input, "ServiceId")?;
        let has_srv_record = service.description["DnsConfig"]["DnsRecords"][0]["Type"] == "SRV";
        let attributes = validate::attributes(input, has_srv_record)?;
        let (is_new, namespace_id) =
            (!service.instances.contains_key(id), service.namespace_id.clone());
        self.refuse_second_operation(input, id)?;

        let service_id = bare_id(validate::text(input, "ServiceId")?);
        let in_service = self.count_instances(|other_id, _| other_id == service_id);
        let in_namespace = self.count_instances(|_, other| other.namespace_id == namespace_id);
        let full = in_service >= self.settings.instances_per_service
            || in_namespace >= self.settings.instances_per_namespace;
        if is_new && full {
            return Err(ApiError::new("ResourceLimitExceeded", "a quota of instances is reached"));
        }
        self.set_instance(input, id, Some(attributes))
    }

    pub(super) fn deregister(&mut self, input: &Value) -> Reply {
        let id = validate::text(input, "InstanceId")?;
        self.refuse_second_operation(input, id)?;
        self.get_instance(input)?;
        self.set_instance(input, id, None)
    }

    pub(super) fn get_instance(&mut self, input: &Value) -> Reply {
        let id = validate::text(input, "InstanceId")?;
        let attributes = self.service(input, "ServiceId")?.instances.get(id);
        let attributes = attributes.ok_or_else(|| ApiError::new("InstanceNotFound", id))?;
        Ok(json!({"Instance": {"Id": id, "Attributes": attributes}}))
    }

    pub(super) fn list_instances(&mut self, input: &Value) -> Reply {
        let listed = self.service(input, "ServiceId")?.listed.read().0.clone();
        let describe = |(id, attributes): (String, _)| {
            (id.clone(), json!({"Id": id, "Attributes": attributes}))
        };
        let (page, token) = self.page(input, listed.into_iter().map(describe))?;
        Ok(json!({"Instances": page, "NextToken": token}))
    }

    pub(super) fn discover(&mut self, input: &Value) -> Reply {
        self.take_token("instances", self.settings.discovery_rate)?;
        let most = validate::max_results(input, 1000)?;
        let is_older = self.effect == Some(Effect::OlderAnswer);
        let discovered = &mut self.discoverable(input)?.discovered;
        let older = is_older.then(|| discovered.read_older());
        let (instances, revision) =
            older.as_ref().map_or_else(|| discovered.read(), |(all, revision)| (all, *revision));
        let matches = |attributes: &Attributes| {
            let mut wanted = input["QueryParameters"].as_object().into_iter().flatten();
            wanted.all(|(key, value)| attributes.get(key).is_some_and(|actual| value == actual))
        };
        let mut found: Vec<_> =
            instances.iter().filter(|(_, attributes)| matches(attributes)).collect();
        fastrand::shuffle(&mut found);
        let describe = |(id, attributes)| {
            json!({
                "InstanceId": id,
                "NamespaceName": input["NamespaceName"],
                "ServiceName": input["ServiceName"],
                "HealthStatus": "UNKNOWN",
                "Attributes": attributes,
            })
        };
        let found: Vec<_> = found.into_iter().take(most).map(describe).collect();
        Ok(json!({"Instances": found, "InstancesRevision": revision}))
    }

    pub(super) fn discover_revision(&mut self, input: &Value) -> Reply {
        self.take_token("revision", self.settings.discovery_rate.saturating_mul(3))?;
        let behind = u64::from(self.effect == Some(Effect::OlderAnswer));
        let revision = self.discoverable(input)?.discovered.read().1;
        Ok(json!({"InstancesRevision": revision.saturating_sub(behind)}))
    }

    /// Discovery goes by the namespace's HttpName, and for a shared one by its owner too.
    fn discoverable(&mut self, input: &Value) -> Reply<&mut Service> {
        let (http_name, name) =
            (validate::text(input, "NamespaceName")?, validate::text(input, "ServiceName")?);
        let owner = input["OwnerAccount"].as_str().unwrap_or(ACCOUNT);
        let namespace =
            self.namespaces.values().find(|n| n.http_name == http_name && n.owner == owner);
        let namespace = namespace.ok_or_else(|| ApiError::new("NamespaceNotFound", http_name))?;
        let service =
            self.services.values_mut().find(|s| s.namespace_id == namespace.id && s.name == name);
        service.ok_or_else(|| ApiError::new("ServiceNotFound", name))
    }

    /// A token bucket that holds two seconds' worth.
    pub(super) fn take_token(&mut self, bucket: &str, per_second: u32) -> Reply<()> {
        let now = Instant::now();
        let full_at = self.buckets.entry(bucket.to_owned()).or_insert(now);
        let after = now.max(*full_at) + Duration::from_secs(1) / per_second.max(1);
        if after > now + Duration::from_secs(2) {
            return Err(ApiError::new("RequestLimitExceeded", "Rate exceeded"));
        }
        *full_at = after;
        Ok(())
    }

    /// Counts the instances of the matching services, including pending registrations.
    fn count_instances(&self, counts: impl Fn(&str, &Service) -> bool) -> usize {
        let services = self.services.iter().filter(|(id, service)| counts(id, service));
        let coming = self.operations.tasks().filter(|(_, task)| {
            let Task::SetInstance { service_id, id, attributes: Some(_) } = task else {
                return false;
            };
            let service = self.services.get(service_id);
            service.is_some_and(|service| {
                counts(service_id, service) && !service.instances.contains_key(id)
            })
        });
        services.map(|(_, service)| service.instances.len()).sum::<usize>() + coming.count()
    }

    fn refuse_second_operation(&self, input: &Value, instance: &str) -> Reply<()> {
        let service = bare_id(validate::text(input, "ServiceId")?);
        self.operations.refuse_duplicate(|task| {
            matches!(task, Task::SetInstance { service_id, id, .. } if service_id == service && id == instance)
        })
    }

    fn set_instance(&mut self, input: &Value, id: &str, attributes: Option<Attributes>) -> Reply {
        let description = &self.service(input, "ServiceId")?.description;
        let service_id = validate::text(description, "Id")?.to_owned();
        let owner = validate::text(description, "ResourceOwner")?.to_owned();
        Ok(self.submit(Task::SetInstance { service_id, id: id.to_owned(), attributes }, &owner))
    }
}
