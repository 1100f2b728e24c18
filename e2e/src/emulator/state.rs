//! Everything that the emulator knows, and which function serves which call.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::error::{ApiError, Reply};
use super::lagged::Lagged;
use super::operations::Operations;
use super::{Attributes, Effect, Fault, Settings, validate};

pub(super) const REGION: &str = "us-east-1";
pub(super) const ACCOUNT: &str = "111122223333";

pub(super) const OTHER_ACCOUNT: &str = "444455556666";

pub(super) struct State {
    pub settings: Settings,
    pub faults: Vec<Fault>,
    pub calls: BTreeMap<String, u64>,
    /// Counts of the write calls, by operation and by the name of what they change.
    pub writes: BTreeMap<(String, String), u64>,
    /// The access key and the Region of each signature, with a slash between.
    pub signers: BTreeSet<String>,
    /// By id, which is also the order of creation.
    pub namespaces: BTreeMap<String, Namespace>,
    pub services: BTreeMap<String, Service>,
    pub operations: Operations,
    /// Every name that a namespace has ever had, with its account.
    pub used_names: BTreeSet<(&'static str, String)>,
    /// For each operation, when its token bucket will be full again.
    pub buckets: BTreeMap<String, Instant>,
    /// The fault that the call being served has run into.
    pub effect: Option<Effect>,
    /// The reply to each call that was accepted, by operation and `CreatorRequestId`.
    accepted: BTreeMap<(String, String), Value>,
    ids: u64,
}

pub(super) struct Namespace {
    pub id: String,
    pub name: String,
    pub http_name: String,
    pub kind: &'static str,
    pub owner: &'static str,
    pub description: Value,
    pub created: f64,
    pub listed_from: Instant,
}

pub(super) struct Service {
    pub name: String,
    pub namespace_id: String,
    pub description: Value,
    pub listed_from: Instant,
    pub instances: BTreeMap<String, Attributes>,
    pub listed: Lagged,
    pub discovered: Lagged,
}

impl State {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings,
            faults: Vec::new(),
            calls: BTreeMap::new(),
            writes: BTreeMap::new(),
            signers: BTreeSet::new(),
            namespaces: BTreeMap::new(),
            services: BTreeMap::new(),
            operations: Operations::default(),
            used_names: BTreeSet::new(),
            buckets: BTreeMap::new(),
            effect: None,
            accepted: BTreeMap::new(),
            ids: 0,
        }
    }

    /// Serves a call from the network. `None` is no answer at all.
    pub(super) fn serve(&mut self, operation: &str, input: &Value) -> Option<Reply> {
        *self.calls.entry(operation.to_owned()).or_default() += 1;
        let by_id = input["ServiceId"].as_str().and_then(|id| self.services.get(bare_id(id)));
        let service = by_id.map(|service| &*service.name).or(input["ServiceName"].as_str());
        if !["List", "Get", "Discover"].iter().any(|read| operation.starts_with(read)) {
            let name = service.or(input["Name"].as_str()).unwrap_or_default();
            *self.writes.entry((operation.to_owned(), name.to_owned())).or_default() += 1;
        }
        let effect = self
            .faults
            .iter_mut()
            .find_map(|fault| fault.strike(operation, service, input["InstanceId"].as_str()));
        let effect = effect.or_else(|| self.is_too_soon(operation).then_some(Effect::Throttle));

        let server_error =
            ApiError { status: 500, ..ApiError::new("InternalFailure", "an injected fault") };
        let throttled = match operation.starts_with("Discover") {
            true => "RequestLimitExceeded",
            false => "ThrottlingException",
        };
        Some(match effect {
            Some(Effect::Hang) => return None,
            Some(Effect::Throttle) => Err(ApiError::new(throttled, "Rate exceeded")),
            Some(Effect::Deny) => Err(ApiError::new("AccessDeniedException", "not authorized")),
            Some(Effect::ServerError) => Err(server_error),
            Some(Effect::LoseReply) => self.call(operation, input, None).and(Err(server_error)),
            Some(Effect::EmptyReply) => Ok(json!({})),
            Some(Effect::NotPropagated) => {
                Err(ApiError::new("InstanceNotFound", "no such instance"))
            }
            Some(Effect::UnknownService) => Ok(json!({"Instances": [], "InstancesRevision": 0})),
            effect => self.call(operation, input, effect),
        })
    }

    /// Whether a call to the control plane exceeds its rate. Discovery has limits of its own.
    fn is_too_soon(&mut self, operation: &str) -> bool {
        let rate = match operation {
            "DiscoverInstances" | "DiscoverInstancesRevision" => return false,
            "ListNamespaces" | "ListServices" => self.settings.list_rate,
            _ => self.settings.control_rate,
        };
        self.take_token(operation, rate).is_err()
    }

    /// Deletes the namespaces or services that `is_lost` selects, with all that is in them.
    pub(super) fn lose(&mut self, is_lost: impl Fn(&str, Option<&str>) -> bool) {
        self.finish_due_operations();
        self.namespaces.retain(|_, namespace| !is_lost(&namespace.name, None));
        self.services.retain(|_, service| {
            let namespace = self.namespaces.get(&service.namespace_id);
            namespace.is_some_and(|namespace| !is_lost(&namespace.name, Some(&service.name)))
        });
    }

    /// Starts afresh, but as at AWS no id is ever given out twice.
    pub(super) fn clear(&mut self) {
        *self = Self { ids: self.ids, ..Self::new(self.settings.clone()) };
    }

    pub(super) fn call_at_once(&mut self, operation: &str, input: &Value) -> Reply {
        let instant = Settings {
            operation_time: Duration::ZERO,
            discovery_lag: Duration::ZERO,
            list_lag: Duration::ZERO,
            ..self.settings.clone()
        };
        self.finish_due_operations();
        let usual = std::mem::replace(&mut self.settings, instant);
        let reply = self.call(operation, input, None);
        self.finish_due_operations();
        self.settings = usual;
        reply
    }

    fn call(&mut self, operation: &str, input: &Value, effect: Option<Effect>) -> Reply {
        self.finish_due_operations();
        self.effect = effect;
        let token = input["CreatorRequestId"].as_str();
        let request = token.map(|token| (operation.to_owned(), token.to_owned()));
        if let Some(earlier) = request.as_ref().and_then(|request| self.accepted.get(request)) {
            return Ok(earlier.clone());
        }
        let reply = self.dispatch(operation, input)?;
        self.accepted.extend(request.map(|request| (request, reply.clone())));
        Ok(reply)
    }

    fn dispatch(&mut self, operation: &str, input: &Value) -> Reply {
        match operation {
            "CreateHttpNamespace" => self.create_namespace(input, "HTTP"),
            "CreatePrivateDnsNamespace" => self.create_namespace(input, "DNS_PRIVATE"),
            "CreatePublicDnsNamespace" => self.create_namespace(input, "DNS_PUBLIC"),
            "GetNamespace" => self.get_namespace(input),
            "ListNamespaces" => self.list_namespaces(input),
            "DeleteNamespace" => self.delete_namespace(input),
            "CreateService" => self.create_service(input),
            "GetService" => Ok(json!({"Service": self.service(input, "Id")?.description})),
            "ListServices" => self.list_services(input),
            "DeleteService" => self.delete_service(input),
            "RegisterInstance" => self.register(input),
            "DeregisterInstance" => self.deregister(input),
            "GetInstance" => self.get_instance(input),
            "ListInstances" => self.list_instances(input),
            "DiscoverInstances" => self.discover(input),
            "DiscoverInstancesRevision" => self.discover_revision(input),
            "GetOperation" => self.get_operation(input),
            _ => Err(ApiError::new(
                "UnknownOperationException",
                format!("{operation} is not emulated"),
            )),
        }
    }

    pub(super) fn new_id(&mut self, prefix: &str) -> String {
        self.ids += 1;
        format!("{prefix}-{:016}", self.ids)
    }

    /// The namespace with the id or ARN `reference`. One that is shared needs its ARN.
    pub(super) fn namespace(&self, reference: &str) -> Reply<&Namespace> {
        let found = self.namespaces.get(bare_id(reference));
        let found = found.filter(|found| found.owner == ACCOUNT || reference.starts_with("arn:"));
        found.ok_or_else(|| ApiError::new("NamespaceNotFound", reference))
    }

    /// The service whose id or ARN is in `field`. A shared service needs its ARN.
    pub(super) fn service(&mut self, input: &Value, field: &str) -> Reply<&mut Service> {
        let reference = validate::text(input, field)?;
        let found = self.services.get_mut(bare_id(reference));
        let found = found
            .filter(|s| s.description["ResourceOwner"] == ACCOUNT || reference.starts_with("arn:"));
        found.ok_or_else(|| ApiError::new("ServiceNotFound", reference))
    }

    /// The service `namespace/name`.
    pub(super) fn named(&mut self, key: &str) -> Option<&Service> {
        self.finish_due_operations();
        let (namespace, name) = key.split_once('/')?;
        let is_in =
            |id: &String| self.namespaces.get(id).is_some_and(|found| found.name == namespace);
        self.services.values().find(|service| service.name == name && is_in(&service.namespace_id))
    }

    /// One page of `entries`, which are sorted by their key.
    pub(super) fn page<T>(
        &self,
        input: &Value,
        entries: impl Iterator<Item = (String, T)>,
    ) -> Reply<(Vec<T>, Option<String>)> {
        let size = validate::max_results(input, 100)?.min(self.settings.page_size).max(1);
        let from = input["NextToken"].as_str().unwrap_or_default();
        let mut entries = entries.skip_while(|(key, _)| key.as_str() < from);
        let page = entries.by_ref().take(size).map(|(_, entry)| entry).collect();
        Ok((page, entries.next().map(|(key, _)| key)))
    }
}

/// The id in an ARN, or the id itself.
pub(super) fn bare_id(reference: &str) -> &str {
    reference.rsplit('/').next().unwrap_or(reference)
}

pub(super) fn arn(owner: &str, kind: &str, id: &str) -> String {
    format!("arn:aws:servicediscovery:{REGION}:{owner}:{kind}/{id}")
}

pub(super) fn epoch_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
