//! Finds out which Cloud Map services there are to read.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mc_core::model::Identity;
use mc_core::{ObjectKey, names};
use mc_runtime::queue::{Action, Key};
use tokio::time::Instant;

use super::Mirror;
use super::list_pace::SHORTEST_LIST_INTERVAL;
use super::state::State;
use super::unannounced::LAG;
use crate::cloudmap::{Error, Namespace, or_empty};
use crate::format::{CLUSTER_ID, exported_name, may_be_ours, owner};

/// How often a namespace that this cluster lacks is searched for what we left in it.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum List {
    Namespaces,
    Account,
    Services(String),
    /// Lists each local namespace again, in case the account's list has missed something.
    Resync,
    /// Does the same for the other namespaces.
    Sweep,
}

impl Mirror {
    pub(super) async fn list(self: Arc<Self>, list: List) -> anyhow::Result<Action> {
        let interval = match list {
            List::Services(name) => {
                self.list_namespace(&self.properties.identity()?, &name).await?;
                return Ok(Action::AwaitChange);
            }
            List::Namespaces => {
                self.list_namespaces(&self.properties.identity()?).await?;
                self.namespaces_interval()
            }
            List::Account => {
                self.list_account(&self.properties.identity()?).await?;
                self.account_interval()
            }
            List::Resync => {
                self.enqueue_routine_lists(|name| self.is_local(name)).await;
                self.pace.resync_interval
            }
            List::Sweep => {
                self.enqueue_routine_lists(|name| !self.is_local(name)).await;
                SWEEP_INTERVAL
            }
        };
        Ok(Action::Requeue(interval.max(SHORTEST_LIST_INTERVAL)))
    }

    async fn enqueue_routine_lists(&self, is_wanted: impl Fn(&str) -> bool) {
        let all = self.state.lock().1.namespace_names();
        for name in all.into_iter().filter(|name| names::is_dns_label(name) && is_wanted(name)) {
            self.cloud_map.wait_for_routine_list().await;
            self.lists.enqueue(List::Services(name));
        }
    }

    async fn list_namespace(&self, identity: &Identity, name: &str) -> Result<(), Error> {
        let namespace =
            self.with_state(&identity.clusterset, |state| state.namespace(name)).flatten();
        let is_local = self.is_local(name);
        if !is_local {
            self.with_state(&identity.clusterset, |state| state.forget(name));
        }
        match namespace {
            None => Ok(()),
            Some(namespace) if is_local => self.list_services(identity, &namespace).await,
            Some(namespace) => self.sweep(identity, &namespace).await,
        }
    }

    async fn list_namespaces(&self, identity: &Identity) -> Result<(), Error> {
        let namespaces = self.cloud_map.namespaces(Instant::now()).await?;
        let news = {
            let (about, state) = &mut *self.state.lock();
            if about.as_ref() != Some(&identity.clusterset) {
                *about = Some(identity.clusterset.clone());
                *state = State::default();
            }
            state.set_namespaces(&namespaces)
        };
        if let Some(new) = news {
            self.expect_other_namespaces();
            self.expect_other_services();
            for name in new.into_iter().filter(|name| names::is_dns_label(name)) {
                self.enqueue_namespace(&name);
            }
            self.enqueue_waiting(|namespace| !namespaces.contains_key(namespace));
        }
        Ok(())
    }

    async fn list_services(
        &self,
        identity: &Identity,
        namespace: &Arc<Namespace>,
    ) -> Result<(), Error> {
        let services = self.cloud_map.services(namespace, Instant::now()).await?;
        let ours = services.iter().filter(|(name, _)| may_be_ours(name));
        let names = ours.map(|(name, service)| (name.clone(), service.id.clone())).collect();
        let set = |state: &mut State| state.set_listed(&namespace.name, names);
        if let Some(unread) = self.with_state(&identity.clusterset, set).flatten() {
            unread.into_iter().for_each(|service| self.reads.enqueue(service));
            self.enqueue_waiting(|waiting| waiting == namespace.name);
        }
        for service in services.values() {
            if let Some(count) = service.instance_count {
                self.note_count(identity, &service.key, count);
            }
        }
        Ok(())
    }

    async fn list_account(&self, identity: &Identity) -> Result<(), Error> {
        let of_lists = |state: &mut State| (state.listed_namespaces(), state.listed_services());
        let (namespaces, known) =
            self.with_state(&identity.clusterset, of_lists).unwrap_or_default();
        if namespaces.is_empty() && self.account.lock().is_listed() {
            return Ok(());
        }
        let mut listed = self.cloud_map.account_services().await?;
        listed.retain(|service| may_be_ours(&service.name));
        let comparison = &{
            let mut account = self.account.lock();
            // By then every namespace has been listed anyway.
            let patience = if account.search_failed { self.pace.resync_interval } else { LAG };
            account.compare(known, listed, patience.max(LAG), Instant::now())
        };
        if !comparison.new.is_empty() || !comparison.outdated.is_empty() {
            self.expect_other_services();
        }
        for (service, count) in &comparison.counts {
            self.note_count(identity, service, *count);
        }
        let follow = async |namespace: &Arc<Namespace>| {
            if comparison.outdated.contains(&namespace.name) {
                self.lists.enqueue(List::Services(namespace.name.clone()));
            }
            self.search(identity, namespace, &comparison.new).await
        };
        // The polls of records report what is wrong with discovery.
        let searches = join_all(namespaces.iter().map(follow)).await;
        self.account.lock().search_failed = searches.iter().any(Result::is_err);
        Ok(())
    }

    /// Asks discovery whether `namespace` has services of these `names` that its list lacks. Those
    /// are read at once, since a list takes long in a large account.
    async fn search(
        &self,
        identity: &Identity,
        namespace: &Namespace,
        names: &BTreeSet<String>,
    ) -> Result<(), Error> {
        for name in names {
            let key = ObjectKey::new(&namespace.name, name);
            let is_listed = self.with_state(&identity.clusterset, |state| state.is_listed(&key));
            // An unknown service may also get the revision 0.
            if is_listed.flatten() == Some(false)
                && or_empty(self.cloud_map.revision(namespace, name).await)? > Some(0)
            {
                self.with_state(&identity.clusterset, |state| state.note_found(&key));
                self.reads.enqueue(key);
                self.lists.enqueue(List::Services(namespace.name.clone()));
            }
        }
        Ok(())
    }

    fn note_count(&self, identity: &Identity, service: &ObjectKey, count: i32) {
        let differs = |state: &mut State| state.note_count(service, count);
        if names::is_dns_label(&service.name)
            && self.with_state(&identity.clusterset, differs) == Some(true)
        {
            self.reads.enqueue(service.clone());
        }
    }

    /// Enqueues the services in which this cluster still has instances, as it may when their
    /// namespace was deleted while no controller ran.
    async fn sweep(&self, identity: &Identity, namespace: &Arc<Namespace>) -> Result<(), Error> {
        let ours = [(CLUSTER_ID, identity.cluster.as_str())];
        let services = self.cloud_map.services(namespace, Instant::now()).await?;
        for service in services.keys().filter(|service| may_be_ours(service)) {
            let found = or_empty(self.cloud_map.discover(namespace, service, &ours).await)?;
            for (_, attributes) in found.instances {
                if owner(&attributes).as_ref() == Ok(identity)
                    && let Some(exported) = exported_name(service, &attributes)
                {
                    self.enqueue(&ObjectKey::new(&namespace.name, exported));
                }
            }
        }
        Ok(())
    }
}

impl Key for List {}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Namespaces => f.write_str("namespaces"),
            Self::Account => f.write_str("services"),
            Self::Resync => f.write_str("resync"),
            Self::Sweep => f.write_str("sweep"),
            Self::Services(namespace) => write!(f, "services in {namespace}"),
        }
    }
}
