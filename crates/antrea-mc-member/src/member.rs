//! Puts the parts together, and holds what they share.

use std::collections::BTreeMap;
use std::sync::Arc;

use antrea_mc_api::cluster_info::Gateway;
use antrea_mc_api::cluster_set::ClusterSets;
use k8s_openapi::api::core::v1;
use mc_runtime::cache::{Cache, Meta, Projection, Watch};
use mc_runtime::writer::Writer;
use mc_runtime::{Kind, Runtime};
use parking_lot::{Mutex, RwLock};
use serde::de::IgnoredAny;

use crate::flags::Options;
use crate::import::Imported;
use crate::leader::Leader;
use crate::{export, gateway, import, membership};

pub(crate) struct Member {
    pub options: Options,
    pub namespace: String,
    pub writer: Writer,
    pub sets: ClusterSets,
    pub namespaces: Cache<Namespace>,
    pub gateways: Cache<Gateway>,
    pub imported: Imported,
    standing: Mutex<Standing>,
    parts: RwLock<Vec<Arc<dyn Part>>>,
}

/// Where this cluster stands with its ClusterSet.
#[derive(Clone)]
pub(crate) enum Standing {
    /// It has none, or has not heard from the leader. Everything stays as it is.
    Waiting,
    /// The leader has accepted it and its objects have been read. It may be out of reach since.
    Joined(Arc<Leader>),
    /// Its ClusterSet is being deleted.
    Leaving,
}

/// A controller that works with the leader's objects.
pub(crate) trait Part: Send + Sync {
    /// Subscribes to the caches of a new connection.
    fn follow(self: Arc<Self>, leader: &Leader);

    /// Has every key run, since the [`Standing`] has changed or the leader is back.
    fn wake_all(&self);

    /// While leaving, whether it has yet to clear something away.
    fn has_leftovers(&self) -> bool {
        false
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Namespace {
    pub labels: BTreeMap<String, String>,
    pub is_deleting: bool,
}

impl Projection for Namespace {
    type Body = IgnoredAny;

    fn project(meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self { labels: meta.labels, is_deleting: meta.deletion_timestamp.is_some() })
    }
}

impl Member {
    pub(crate) fn set_up(runtime: &mut Runtime, options: &Options) -> Arc<Self> {
        let namespace = runtime.namespace().to_owned();
        let member = Arc::new(Self {
            options: options.clone(),
            writer: runtime.writer().clone(),
            sets: ClusterSets::watch(runtime),
            namespaces: runtime.cache(Watch::of(Kind::built_in::<v1::Namespace>())),
            gateways: runtime.cache(antrea_mc_api::watch("Gateway").within(&namespace)),
            imported: Imported::watch(runtime),
            standing: Mutex::new(Standing::Waiting),
            parts: RwLock::default(),
            namespace,
        });
        let election = gateway::set_up(runtime, &member);
        let mut parts = vec![
            import::set_up(runtime, &member),
            export::services::set_up(runtime, &member),
            export::cluster_info::set_up(runtime, &member, election),
        ];
        parts.extend(member.has_labels().then(|| export::labels::set_up(runtime, &member)));
        *member.parts.write() = parts;
        membership::set_up(runtime, &member);
        member
    }

    pub(crate) fn has_labels(&self) -> bool {
        self.options.shared.enable_stretched_network_policy
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }

    /// The leader, while it takes our exports. It deletes those of a member that it is removing.
    pub(crate) fn exporting_to(&self) -> Option<Arc<Leader>> {
        let Standing::Joined(leader) = self.standing() else { return None };
        (leader.has_accepted_us() || self.writer.is_dry_run()).then_some(leader)
    }

    pub(crate) fn has_leftovers(&self) -> bool {
        !self.gateways.keys().is_empty()
            || self.parts.read().iter().any(|part| part.has_leftovers())
    }

    pub(crate) fn introduce(&self, leader: &Leader) {
        self.parts.read().iter().for_each(|part| Arc::clone(part).follow(leader));
    }

    pub(crate) fn stand(&self, standing: Standing) {
        *self.standing.lock() = standing;
        self.parts.read().iter().for_each(|part| part.wake_all());
    }
}
