//! Finds out which Cloud Map services there are to read.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use mc_core::model::Identity;
use mc_core::{ObjectKey, names};
use mc_runtime::queue::{Action, Key};
use tokio::time::Instant;

use super::Mirror;
use super::state::State;
use crate::cloudmap::{Error, Namespace, or_empty};
use crate::format::{CLUSTER_ID, exported_name, may_be_ours, owner};

/// Polling at this pace takes half of the rate limit of ListNamespaces, and leaves the rest
/// to exports.
const SHORTEST_LIST_INTERVAL: Duration = Duration::from_secs(4);

/// How often a namespace that this cluster lacks is searched for what we left in it.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum List {
    Namespaces,
    Services(String),
}

impl Mirror {
    pub(super) async fn list(self: Arc<Self>, list: List) -> anyhow::Result<Action> {
        let identity = self.properties.identity()?;
        let again = Action::Requeue(self.pace.poll_interval.max(SHORTEST_LIST_INTERVAL));
        let List::Services(name) = list else {
            self.list_namespaces(&identity).await?;
            return Ok(again);
        };
        let namespace =
            self.with_state(&identity.clusterset, |state| state.namespace(&name)).flatten();
        let is_local = self.is_local(&name);
        if !is_local {
            self.with_state(&identity.clusterset, |state| state.forget(&name));
        }
        match namespace {
            None => Ok(Action::AwaitChange),
            Some(namespace) if is_local => {
                self.list_services(&identity, &namespace).await?;
                Ok(again)
            }
            Some(namespace) => {
                self.sweep(&identity, &namespace).await?;
                Ok(Action::Requeue(SWEEP_INTERVAL))
            }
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
        for service in services.values().filter(|service| names::is_dns_label(&service.key.name)) {
            let differs =
                |state: &mut State| Some(state.note_count(&service.key, service.instance_count?));
            if self.with_state(&identity.clusterset, differs).flatten() == Some(true) {
                self.reads.enqueue(service.key.clone());
            }
        }
        Ok(())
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
            Self::Services(namespace) => write!(f, "services in {namespace}"),
        }
    }
}
