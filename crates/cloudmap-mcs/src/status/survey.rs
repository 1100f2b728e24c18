//! What Cloud Map has now, of every clusterset.

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_core::model::Identity;
use mc_core::names::is_dns_label;
use mc_core::trace::{Exporter, Registry};
use mc_runtime::mcs::Peer;
use mc_runtime::writer::Writer;
use tokio::time::Instant;

use crate::cloudmap::{Access, CloudMap, Error, RawInstance, ServiceRef, or_empty};
use crate::format::{self, Claim, ClaimState, Heartbeat, Instance, RECORDS_SERVICE};

const AT_ONCE: usize = 16;

#[derive(Default)]
pub(super) struct Survey(BTreeMap<Identity, Cluster>);

#[derive(Default)]
struct Cluster {
    heartbeat: Option<Heartbeat>,
    disowns_heartbeat: bool,
    /// The ready addresses of each export.
    exports: BTreeMap<ObjectKey, std::collections::BTreeSet<IpAddr>>,
}

impl Survey {
    /// Reads everything, or what concerns the Service `only`. It makes each kind of read that the
    /// operator does, so that a missing permission shows.
    pub(super) async fn take(
        access: &Access,
        writer: &Writer,
        only: Option<&ObjectKey>,
    ) -> Result<Self, Registry> {
        let not_checked = |what| {
            Registry::NotChecked(format!(
                "this command has no AWS {what}; give it those of the operator, or run it in the operator's pod"
            ))
        };
        let cloud_map = CloudMap::connect(access, writer.clone())
            .await
            .map_err(|_| not_checked("Region and credentials"))?;
        Self::read(&cloud_map, only).await.map_err(|error| match error {
            Error::NoCredentials => not_checked("credentials"),
            error => Registry::Failing(error.to_string()),
        })
    }

    async fn read(cloud_map: &CloudMap, only: Option<&ObjectKey>) -> Result<Self, Error> {
        let (now, of_clusters, mut services) =
            (Instant::now(), Heartbeat::service().namespace, Vec::new());
        for (name, namespace) in &*cloud_map.namespaces(now).await? {
            if *name == of_clusters || only.map_or(is_dns_label(name), |key| key.namespace == *name)
            {
                services
                    .extend(or_empty(cloud_map.services(namespace, now).await)?.values().cloned());
            }
        }
        services.retain(|ServiceRef { key, .. }| {
            key.namespace == of_clusters
                || key.name == RECORDS_SERVICE
                || only.map_or(is_dns_label(&key.name), |only| only == key)
        });
        if let Some(any) = services.first() {
            or_empty(cloud_map.revision(&any.namespace, &any.key.name).await)?;
            or_empty(cloud_map.list_instances(any).await)?;
        }
        let discover = async |service: &ServiceRef| {
            let found =
                or_empty(cloud_map.discover(&service.namespace, &service.key.name, &[]).await)?;
            Ok::<_, Error>((service.key.clone(), found.instances))
        };
        let (mut survey, mut reads) =
            (Self::default(), stream::iter(&services).map(discover).buffer_unordered(AT_ONCE));
        while let Some((service, instances)) = reads.try_next().await? {
            instances.into_iter().for_each(|instance| survey.add(&service, instance));
        }
        Ok(survey)
    }

    fn add(&mut self, service: &ObjectKey, (id, attributes): RawInstance) {
        let Ok(owner) = format::owner(&attributes) else { return };
        if Claim::read(&attributes).is_ok_and(|claim| claim.state == ClaimState::Left) {
            return;
        }
        let cluster = self.0.entry(owner).or_default();
        if *service == Heartbeat::service() {
            cluster.heartbeat = Heartbeat::read(&attributes).ok();
        } else if let Some(name) = format::exported_name(&service.name, &attributes)
            .filter(|_| *service != Claim::service())
        {
            let ready = cluster.exports.entry(service.sibling(name)).or_default();
            let (_, instance) = Instance::read(&service.name, id, &attributes);
            cluster.disowns_heartbeat |= instance.has_no_heartbeat();
            if let Instance::Endpoint(endpoint, _) = instance {
                ready.extend(endpoint.backend.ready.then(|| endpoint.backend.address.ip()));
            }
        }
    }

    pub(super) fn peers(&self) -> Vec<Peer> {
        self.0.iter().map(|(identity, cluster)| cluster.as_peer(identity)).collect()
    }

    /// The clusters that export `key`, as the cluster `own` sees them.
    pub(super) fn exporters(&self, key: &ObjectKey, own: &Identity) -> Vec<Exporter> {
        let exporter = |(identity, cluster): (&Identity, &Cluster)| {
            Some(Exporter {
                ready: cluster.exports.get(key)?.len(),
                cluster: identity.cluster.to_string(),
                other_set: (identity.clusterset != own.clusterset)
                    .then(|| identity.clusterset.to_string()),
                is_own: identity == own,
                is_silent: identity != own && cluster.as_peer(identity).silent,
                refusal: None,
            })
        };
        self.0.iter().filter_map(exporter).collect()
    }
}

impl Cluster {
    fn as_peer(&self, Identity { cluster, clusterset }: &Identity) -> Peer {
        let beat = self
            .heartbeat
            .as_ref()
            .filter(|_| !self.disowns_heartbeat)
            .and_then(|beat| Some((Timestamp::from_millisecond(beat.at).ok()?, beat.timeout)));
        let exports = self.exports.keys().map(ToString::to_string).collect();
        Peer { exports, ..Peer::new(cluster.as_str(), clusterset.as_str(), beat) }
    }
}
