//! Finds Cloud Map's namespaces and services by name, and creates those that are missing.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aws_sdk_servicediscovery::types::{
    DnsConfig, DnsRecord, NamespaceSummary, NamespaceType, RecordType, ServiceFilter,
    ServiceFilterName, ServiceSummary, ServiceTypeOption,
};
use mc_core::ObjectKey;
use mc_core::model::ClusterSetId;
use mc_runtime::writer::External;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::Instant;

use super::listing::{Listing, Named, Priority, all_pages, entries};
use super::rates::Call;
use super::{CloudMap, Error, owner_marker};
use crate::format::RECORDS_SERVICE;

const SRV_TTL: i64 = 60;

/// A write waits for a list of services that has no more pages than this.
const SHORT_LIST: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Namespace {
    pub name: String,
    /// The id or ARN that API calls use; see [`Namespace::handle`].
    pub(super) id: String,
    /// The name that discovery calls use. It gains a suffix when a namespace name is reused.
    pub(super) http_name: String,
    /// The account that owns it, which may have shared it with ours.
    pub(super) owner: Option<String>,
    has_dns: bool,
    pub description: Option<String>,
}

/// A Cloud Map service. In a dry run it may be one that was only planned, and has no id.
#[derive(Clone, Debug)]
pub(crate) struct ServiceRef {
    pub key: ObjectKey,
    /// AWS never reuses an id, so it tells a service from a recreated one of the same name.
    pub id: String,
    pub namespace: Arc<Namespace>,
    pub description: Option<String>,
    /// How many instances it had, if the list says.
    pub instance_count: Option<i32>,
}

impl ServiceRef {
    pub(super) fn exists(&self) -> bool {
        !self.id.is_empty()
    }
}

/// A service in the list of the whole account, which does not give its namespace.
pub(crate) struct AccountService {
    pub id: String,
    pub arn: String,
    pub name: String,
    pub instance_count: Option<i32>,
}

#[derive(Default)]
pub(super) struct Catalog {
    namespaces: Listing<Arc<Namespace>>,
    /// The list of services, by namespace id.
    services: Mutex<HashMap<String, Arc<Listing<ServiceRef>>>>,
    /// How many pages a list of services has, as far as is known. Each pages through the whole account.
    pages: watch::Sender<u32>,
    priority: Priority,
    /// The services that we made, which a list may take a while to show.
    created: Mutex<HashMap<ObjectKey, ServiceRef>>,
    /// A lock for each name, so that exports which need the same new namespace or service create it
    /// only once.
    creating: Mutex<HashMap<ObjectKey, Weak<tokio::sync::Mutex<()>>>>,
}

impl CloudMap {
    /// The HTTP and private DNS namespaces by name, as of `since` or later.
    pub(crate) async fn namespaces(&self, since: Instant) -> Result<Named<Arc<Namespace>>, Error> {
        self.catalog.namespaces.newer_than(since, self.list_namespaces()).await
    }

    /// The services in `namespace` by name, as of `since` or later.
    pub(crate) async fn services(
        &self,
        namespace: &Arc<Namespace>,
        since: Instant,
    ) -> Result<Named<ServiceRef>, Error> {
        self.catalog.services_in(namespace).newer_than(since, self.list_services(namespace)).await
    }

    /// Waits until a list of services that nothing is waiting for would not delay the others.
    pub(crate) async fn wait_for_routine_list(&self) {
        let pages = *self.catalog.pages.borrow();
        self.limits.wait_for_routine_list(pages).await;
    }

    /// The time between two lists of the namespaces at rest.
    pub(crate) fn namespaces_interval(&self) -> Duration {
        self.limits.namespaces_interval()
    }

    /// The same for the services of every namespace.
    pub(crate) fn account_interval(&self) -> Duration {
        self.limits.account_interval(*self.catalog.pages.borrow())
    }

    /// The services of every namespace.
    pub(crate) async fn account_services(&self) -> Result<Vec<AccountService>, Error> {
        let read = |ServiceSummary { id, arn, name, instance_count, .. }| {
            Some(AccountService {
                id: id?,
                arn: arn.unwrap_or_default(),
                name: name?,
                instance_count,
            })
        };
        Ok(self.service_summaries(None).await?.into_iter().filter_map(read).collect())
    }

    /// The namespace `name`. `None` means that a list made at `since` or later lacks it.
    pub(crate) async fn find_namespace(
        &self,
        name: &str,
        since: Instant,
    ) -> Result<Option<Arc<Namespace>>, Error> {
        match self.catalog.namespaces.peek(name) {
            None => Ok(self.namespaces(since).await?.get(name).cloned()),
            known => Ok(known),
        }
    }

    /// Whether the namespace `name` is known to be a DNS namespace.
    pub(crate) fn has_dns(&self, name: &str) -> bool {
        self.catalog.namespaces.peek(name).is_some_and(|namespace| namespace.has_dns)
    }

    /// The service `key`. `None` means that a list made at `since` or later lacks it.
    pub(crate) async fn find_service(
        &self,
        key: &ObjectKey,
        since: Instant,
    ) -> Result<Option<ServiceRef>, Error> {
        let Some(namespace) = self.find_namespace(&key.namespace, since).await? else {
            return Ok(None);
        };
        if let Some(known) = self.catalog.known_service(key, &namespace) {
            return Ok(Some(known));
        }
        let is_first = !self.catalog.services_in(&namespace).is_known();
        let _first = is_first.then(|| self.catalog.priority.give_to(&namespace.id));
        Ok(self.services(&namespace, since).await?.get(&key.name).cloned())
    }

    /// The service `key`, created for `clusterset` along with its namespace if need be.
    pub(crate) async fn ensure_service(
        &self,
        key: &ObjectKey,
        clusterset: &ClusterSetId,
    ) -> Result<ServiceRef, Error> {
        let (mark, now) = (owner_marker(clusterset), Instant::now());
        let namespace = self.ensure_namespace(&key.namespace, &mark).await?;
        // Any list will do, however old.
        if namespace.id.is_empty() || self.catalog.services_in(&namespace).is_known() {
            return self.known_or_created(key, &namespace, &mark).await;
        }
        // A create gives the id of a service that exists too, and is quicker than a long list. But a
        // role need not allow it, and a dry run does not send it.
        let mut pages = self.catalog.pages.subscribe();
        let is_long = tokio::select! {
            biased;
            _ = pages.wait_for(|it| *it > SHORT_LIST), if !self.writer.is_dry_run() => true,
            listed = self.list_first(&namespace, now) => listed.map(|()| false)?,
        };
        match self.known_or_created(key, &namespace, &mark).await {
            Err(_) if is_long => self.list_first(&namespace, now).await?,
            outcome => return outcome,
        }
        self.known_or_created(key, &namespace, &mark).await
    }

    /// Lists the services of `namespace` ahead of all others.
    async fn list_first(&self, namespace: &Arc<Namespace>, since: Instant) -> Result<(), Error> {
        let _first = self.catalog.priority.give_to(&namespace.id);
        match self.services(namespace, since).await {
            Ok(_) | Err(Error::Throttled) => Ok(()),
            Err(error) => {
                self.catalog.invalidate_namespace(namespace, &error);
                Err(error)
            }
        }
    }

    async fn known_or_created(
        &self,
        key: &ObjectKey,
        namespace: &Arc<Namespace>,
        mark: &str,
    ) -> Result<ServiceRef, Error> {
        let _turn = self.catalog.turn_to_create(key).await;
        if let Some(known) = self.catalog.known_service(key, namespace) {
            return Ok(known);
        }
        let created = self.create_service(key, namespace, mark).await;
        let id =
            created.inspect_err(|error| self.catalog.invalidate_namespace(namespace, error))?;
        let (key, namespace) = (key.clone(), Arc::clone(namespace));
        let service = ServiceRef { key, id, namespace, description: None, instance_count: None };
        if service.exists() {
            self.catalog.created.lock().insert(service.key.clone(), service.clone());
        }
        Ok(service)
    }

    /// Drops `service` from the cache if `error` says that it is gone.
    pub(super) fn invalidate(&self, service: &ServiceRef, error: &Error) {
        if matches!(error, Error::NotFound(_)) {
            self.catalog.forget(&service.key, &service.namespace);
        }
    }

    async fn ensure_namespace(&self, name: &str, mark: &str) -> Result<Arc<Namespace>, Error> {
        let since = Instant::now();
        let _turn = self.catalog.turn_to_create(&ObjectKey::cluster_scoped(name)).await;
        if let Some(existing) = self.find_namespace(name, since).await? {
            return Ok(existing);
        }
        self.check_creatable(name).await?;
        let states = || [Value::Null, json!({"name": name, "type": "HTTP"})];
        let change = External { kind: "CloudMapNamespace", verb: "create", name, states: &states };
        let send = || self.client.create_http_namespace().name(name).description(mark).send();
        let operation = match self.write(Call::CreateHttpNamespace, change, send).await {
            Ok(None) => return Ok(Arc::default()),
            Ok(Some(reply)) => reply.operation_id,
            Err(Error::Busy { operation }) => operation,
            Err(Error::Exists { .. }) => None,
            Err(error) => return Err(error),
        };
        self.finish(operation, None).await?;
        self.find_namespace(name, Instant::now()).await?.ok_or_else(|| {
            Error::not_found(format!(
                "the namespace {name} is not listed; if a public DNS namespace has that name, \
                 rename one of the two"
            ))
        })
    }

    async fn create_service(
        &self,
        key: &ObjectKey,
        namespace: &Namespace,
        mark: &str,
    ) -> Result<String, Error> {
        let request = self.client.create_service().namespace_id(&namespace.id);
        let request = request.name(&key.name).description(mark);
        let (request, dns) = match (namespace.has_dns, key.name == RECORDS_SERVICE) {
            (false, _) => (request, "none"),
            // A record has no address to put in DNS.
            (true, true) => (request.r#type(ServiceTypeOption::Http), "none"),
            (true, false) => {
                let srv = DnsRecord::builder().r#type(RecordType::Srv).ttl(SRV_TTL).build();
                let config = srv.and_then(|srv| DnsConfig::builder().dns_records(srv).build());
                (request.set_dns_config(config.ok()), "SRV")
            }
        };
        let (name, states) =
            (key.to_string(), || [Value::Null, json!({"name": key.name, "dns": dns})]);
        let change =
            External { kind: "CloudMapService", verb: "create", name: &name, states: &states };
        let (id, arn) = match self.write(Call::CreateService, change, || request.send()).await {
            Ok(None) => return Ok(String::new()),
            Ok(Some(reply)) => reply.service.map(|made| (made.id, made.arn)).unwrap_or_default(),
            Err(Error::Exists { id, arn }) => (id, arn),
            Err(error) => return Err(error),
        };
        let unlisted = || Error::not_found(format!("the service {key} is not listed"));
        namespace.handle(id, arn).ok_or_else(unlisted)
    }

    async fn list_namespaces(&self) -> Result<BTreeMap<String, Arc<Namespace>>, Error> {
        let mut summaries = self.trusted_namespaces().await?;
        // Of two namespaces with one name, the oldest sorts last and wins, so all clusters agree.
        summaries.sort_by(|a, b| (b.create_date, &b.id).cmp(&(a.create_date, &a.id)));
        let namespaces: BTreeMap<_, _> =
            summaries.into_iter().filter_map(Namespace::usable).collect();
        self.catalog.services.lock().retain(|id, _| namespaces.values().any(|kept| kept.id == *id));
        Ok(namespaces)
    }

    async fn list_services(
        &self,
        namespace: &Arc<Namespace>,
    ) -> Result<BTreeMap<String, ServiceRef>, Error> {
        let mut services = BTreeMap::new();
        for service in self.service_summaries(Some(&namespace.id)).await? {
            let id = namespace.handle(service.id, service.arn);
            let Some((name, id)) = service.name.zip(id) else { continue };
            let (key, namespace) = (ObjectKey::new(&namespace.name, &name), Arc::clone(namespace));
            let (description, instance_count) = (service.description, service.instance_count);
            services.insert(name, ServiceRef { key, id, namespace, description, instance_count });
        }
        let is_listed = |made: &ServiceRef| {
            made.namespace == *namespace && services.contains_key(&made.key.name)
        };
        self.catalog.created.lock().retain(|_, made| !is_listed(made));
        Ok(services)
    }

    async fn service_summaries(
        &self,
        namespace_id: Option<&str>,
    ) -> Result<Vec<ServiceSummary>, Error> {
        let by_namespace = ServiceFilter::builder().name(ServiceFilterName::NamespaceId);
        let filter = namespace_id.map(|id| by_namespace.values(id).build()).transpose();
        let filter = filter.map_err(|error| Error::Failed(error.to_string()))?;
        let request = &self.client.list_services().set_filters(filter.map(|filter| vec![filter]));
        let pages = &AtomicU32::new(0);
        let services = all_pages(|token| async move {
            let send = || request.clone().set_next_token(token).send();
            self.catalog.priority.turn_of(namespace_id).await;
            let mut page = self.read(Call::ListServices, send).await?;
            let so_far = pages.fetch_add(1, Ordering::Relaxed) + 1;
            let at_least = so_far + u32::from(page.next_token.is_some());
            self.catalog.pages.send_modify(|known| *known = at_least.max(*known));
            Ok((entries(page.services.take(), &page)?, page.next_token))
        })
        .await?;
        self.catalog.pages.send_replace(pages.load(Ordering::Relaxed));
        Ok(services)
    }
}

impl Catalog {
    fn services_in(&self, namespace: &Namespace) -> Arc<Listing<ServiceRef>> {
        Arc::clone(self.services.lock().entry(namespace.id.clone()).or_default())
    }

    fn known_service(&self, key: &ObjectKey, namespace: &Arc<Namespace>) -> Option<ServiceRef> {
        let made =
            || self.created.lock().get(key).filter(|made| made.namespace == *namespace).cloned();
        self.services_in(namespace).peek(&key.name).or_else(made)
    }

    /// Drops `namespace` from the cache if `error`, from a call that named it, says that it is
    /// gone.
    fn invalidate_namespace(&self, namespace: &Namespace, error: &Error) {
        if matches!(error, Error::NotFound(_)) {
            self.namespaces.forget(&namespace.name);
        }
    }

    pub(super) fn forget(&self, key: &ObjectKey, namespace: &Namespace) {
        self.created.lock().remove(key);
        self.services_in(namespace).forget(&key.name);
    }

    async fn turn_to_create(&self, key: &ObjectKey) -> OwnedMutexGuard<()> {
        let turn = {
            let mut creating = self.creating.lock();
            creating.retain(|_, turn| turn.strong_count() > 0);
            let turn = creating.get(key).and_then(Weak::upgrade).unwrap_or_default();
            creating.insert(key.clone(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}

impl Namespace {
    /// A public DNS namespace would put pod addresses on the internet, so it is never used.
    fn usable(summary: NamespaceSummary) -> Option<(String, Arc<Self>)> {
        let has_dns = match summary.r#type? {
            NamespaceType::Http => false,
            NamespaceType::DnsPrivate => true,
            _ => return None,
        };
        let name = summary.name?;
        let http = summary.properties.and_then(|properties| properties.http_properties);
        let http_name = http.and_then(|http| http.http_name).unwrap_or_else(|| name.clone());
        let mut namespace = Self {
            name: name.clone(),
            id: String::new(),
            http_name,
            owner: summary.resource_owner,
            has_dns,
            description: summary.description,
        };
        namespace.id = namespace.handle(summary.id, summary.arn)?;
        Some((name, Arc::new(namespace)))
    }

    /// The identifier to use in calls for this namespace or a service in it. A namespace shared by
    /// another account needs an ARN, and an API that reports owners accepts ARNs everywhere.
    fn handle(&self, id: Option<String>, arn: Option<String>) -> Option<String> {
        arn.filter(|_| self.owner.is_some()).or(id)
    }
}
