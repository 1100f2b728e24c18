//! One live reading of the leader's members and exports.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use antrea_mc_api::cluster_set::ClusterSet;
use antrea_mc_api::exchange::ResourceKind;
use antrea_mc_api::{announce_name, watch};
use anyhow::Context;
use k8s_openapi::api::core::v1::Secret;
use mc_core::ObjectKey;
use mc_core::trace::{Exporter, Registry};
use mc_runtime::cache::{CacheError, Cached, NameOr, Watch};
use mc_runtime::mcs::Peer;
use mc_runtime::{Kind, Runtime};

use crate::leader::claim::Announce;
use crate::leader::{Export, Route};
use crate::membership::route::{self, Token};

const DEADLINE: Duration = Duration::from_secs(5);

/// When a leader on its defaults drops a member's endpoints.
const SILENT_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Survey {
    route: Route,
    announces: Vec<Arc<Cached<Announce>>>,
    exports: Vec<Arc<Cached<Export>>>,
}

impl Survey {
    /// Reads the exports of `service`, or without one the Services' exports of all members.
    pub(super) async fn take(
        runtime: &Runtime,
        set: Option<&Cached<ClusterSet>>,
        service: Option<&ObjectKey>,
    ) -> Result<Self, Registry> {
        let failing = |error: anyhow::Error| Registry::Failing(format!("{error:#}"));
        let set = set
            .with_context(|| format!("the namespace {} has no ClusterSet", runtime.namespace()))
            .map_err(failing)?;
        // The leader may answer reads and still refuse this member.
        let mut conditions =
            set.status.cluster_statuses.iter().flat_map(|leader| &leader.conditions);
        if let Some(unready) = conditions.find(|it| it.kind == "Ready" && !it.is_true()) {
            return Err(Registry::Failing(format!(
                "not connected to the leader: {}",
                unready.message
            )));
        }
        let secrets = runtime.reader::<Token>(Watch::of(Kind::built_in::<Secret>()));
        let route = route::read(set, &secrets).await.map_err(|error| {
            match error.downcast_ref::<CacheError>() {
                Some(error) => Registry::NotChecked(format!("its token cannot be read: {error}")),
                None => failing(error),
            }
        })?;
        let reading = tokio::time::timeout(DEADLINE, Self::read(runtime, route, service));
        reading.await.context("the leader does not answer").flatten().map_err(failing)
    }

    async fn read(
        runtime: &Runtime,
        route: Route,
        service: Option<&ObjectKey>,
    ) -> anyhow::Result<Self> {
        let mut remote = runtime.connector().connect(&route.access)?;
        let selector = service.map_or("sourceKind=Service".to_owned(), |key| {
            format!("sourceNamespace={},sourceName={}", key.namespace, key.name)
        });
        let announces = remote.cache(watch("MemberClusterAnnounce").namespace(&route.namespace));
        let all = remote.cache::<Export>(
            watch("ResourceExport").namespace(&route.namespace).label_selector(selector),
        );
        remote.synced().await?;
        let keys = all.keys().into_iter().filter(|key| matches!(key, NameOr::Key(_)));
        let exports =
            keys.flat_map(|key| all.list(&key)).flatten().filter(|it| !it.is_deleting).collect();
        Ok(Self { route, announces: announces.all()?, exports })
    }

    pub(super) fn peers(&self) -> Vec<Peer> {
        let mut peers = BTreeMap::new();
        for announce in &self.announces {
            let Some(id) = announce.target.key.name.strip_prefix(&announce_name("")) else {
                continue;
            };
            let heartbeat = announce.touched.parse().ok().map(|at| (at, SILENT_AFTER));
            peers.insert(id, Peer::new(id, &self.route.set, heartbeat));
        }
        for export in
            self.exports.iter().filter(|it| it.resource_kind() == Some(ResourceKind::Service))
        {
            let peer = peers
                .entry(&export.cluster)
                .or_insert_with(|| Peer::new(&export.cluster, &self.route.set, None));
            peer.exports
                .extend(export.subject.iter().map(|it| format!("{}/{}", it.namespace, it.name)));
        }
        peers.values_mut().for_each(|peer| peer.exports.sort());
        peers.into_values().collect()
    }

    pub(super) fn own_silence(&self) -> Option<String> {
        Peer::own_silence(&self.peers(), (&self.route.cluster, &self.route.set))
    }

    pub(super) fn exporters(&self) -> Vec<Exporter> {
        let exporter = |peer: Peer| {
            let its = self.exports.iter().filter(|export| export.cluster == peer.cluster);
            let ready = its.clone().filter_map(|export| export.subsets());
            Exporter {
                other_set: None,
                is_own: peer.cluster == self.route.cluster,
                is_silent: peer.silent,
                ready: ready
                    .map(|it| it.only(|common, _| !common.is_draining).addresses().count())
                    .sum(),
                refusal: its.clone().find_map(|export| export.failure().map(str::to_owned)),
                cluster: peer.cluster.clone(),
            }
        };
        self.peers().into_iter().filter(|peer| !peer.exports.is_empty()).map(exporter).collect()
    }
}
