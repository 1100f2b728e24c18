//! Puts together what an import should show: this cluster's part from its own objects, the others'
//! from Cloud Map, and from the import itself whatever Cloud Map has lost or cannot be asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mc_core::ObjectKey;
use mc_core::model::{ClusterId, Identity, Service};
use mc_runtime::queue::is_transient;

use super::absences::Gap;
use super::last_known::Objects;
use super::sources::{Seen, Sources};
use super::watched::Import;
use super::{Importer, Purpose};
use crate::claim::ExportState;
use crate::format::{self, Audience, Instance, Instances, RECORDS_SERVICE, endpoints_digest};

/// After this many polls an absence is reported. A withdrawal, and a loss that the exporter makes
/// good, take fewer.
const POLLS_OF_GRACE: u32 = 10;
const SHORTEST_GRACE: Duration = Duration::from_secs(3);

/// After this many graces a cluster that has only endpoints is taken to run AWS's controller.
const GRACES_OF_A_ROLLBACK: u32 = 6;

pub(super) struct Gathered {
    pub service: Service,
    pub sources: Sources,
    /// The owners of the instances that cannot be read.
    pub unreadable: Vec<Option<Identity>>,
    /// When the passing of time alone changes this.
    pub expires_in: Option<Duration>,
}

impl Importer {
    /// `known` is what Cloud Map has, if we know. Returns `None` if nothing should change.
    pub(super) async fn gather(
        &self,
        key: &ObjectKey,
        identity: &Identity,
        known: Option<Instances>,
        import: Option<&Import>,
    ) -> anyhow::Result<Option<Gathered>> {
        let is_blind = known.is_none();
        let mut instances = known.unwrap_or_default();
        instances.retain(|_, one| one.clusterset() == Some(&identity.clusterset));
        let is_published = instances.values().any(|one| one.owner() == Some(identity));
        let own = match import.is_some() || is_published {
            true => self.own_instances(key, identity).await?,
            false => None,
        };
        let (services, slices) = (self.caches.services.list(key)?, self.caches.slices.list(key)?);
        let no_import = Import::default();
        let import = import.unwrap_or(&no_import);
        let objects = Objects { import, services: &services, slices: &slices };
        if is_blind && own.as_ref().is_none_or(|own| shows_pods(&objects, identity, own)) {
            return Ok(None);
        }

        let shown = import.services().into_keys().filter_map(|id| id.parse().ok());
        let mut shown: BTreeSet<ClusterId> = shown.collect();
        let is_home_shown = own.is_some() && shown.remove(&identity.cluster);
        if own.is_some() {
            instances.retain(|_, one| one.owner() != Some(identity));
        }
        let (sources, mut kept, expires_in) = match is_blind {
            true => (import.sources.clone(), Vec::from_iter(shown), None),
            false => self.review(key, identity, &instances, &objects, shown),
        };
        // An import goes only on Cloud Map's word, since another cluster may have just begun to export.
        let is_last = instances.is_empty() && kept.is_empty();
        if is_last && is_home_shown && (is_blind || is_published) && own == Some(Instances::new()) {
            kept.push(identity.cluster.clone());
        }

        for (id, instance) in own.into_iter().flatten() {
            instances.entry(id).or_insert(instance);
        }
        if matches!(self.purpose, Purpose::HandBack) {
            instances.retain(|_, one| !matches!(one, Instance::Endpoint(_, Audience::OnlyUs)));
        }
        let unreadable =
            instances.values().filter(|one| matches!(one, Instance::Unreadable { .. }));
        let unreadable = unreadable.map(|one| one.owner().cloned()).collect();
        let mut service = format::exported(key, &identity.clusterset, instances);
        for cluster in kept {
            objects.restore(&Identity { cluster, ..identity.clone() }, &mut service);
        }
        if self.context.id_ownership.is_newcomer(identity) {
            // What has this cluster's id runs on another's nodes.
            service.endpoints.iter_mut().for_each(|endpoint| endpoint.backend.node_name = None);
        }
        Ok(Some(Gathered { service, sources, unreadable, expires_in }))
    }

    /// `None` if what Cloud Map has under this cluster's id has to do.
    async fn own_instances(
        &self,
        key: &ObjectKey,
        identity: &Identity,
    ) -> anyhow::Result<Option<Instances>> {
        let Purpose::Operate(_, _, local) = &self.purpose else { return Ok(None) };
        if self.context.id_ownership.is_newcomer(identity) {
            return Ok(None);
        }
        match local.instances(identity, key).await {
            Err(error) if is_transient(&error) => Err(error),
            // The export's own run reports what is wrong with it.
            own => Ok(own.ok()),
        }
    }

    /// Compares the clusters that the import has `shown` with Cloud Map's `instances`. Returns what
    /// to remember, the clusters whose part is kept as it is, and when that may change.
    fn review(
        &self,
        key: &ObjectKey,
        identity: &Identity,
        instances: &Instances,
        objects: &Objects,
        mut shown: BTreeSet<ClusterId>,
    ) -> (Sources, Vec<ClusterId>, Option<Duration>) {
        let (import, clusterset) = (objects.import, &identity.clusterset);
        let mut before = import.sources.clone();
        if !before.clusters.is_empty() && before.cluster_set != clusterset.as_str() {
            // This cluster has been moved to another clusterset, which is an order.
            (before, shown) = Default::default();
        }
        let mut parts: BTreeMap<&Identity, Vec<&Instance>> = BTreeMap::new();
        for instance in instances.values() {
            instance.owner().into_iter().for_each(|id| parts.entry(id).or_default().push(instance));
        }

        let (mut clusters, mut gaps) = (BTreeMap::new(), Vec::new());
        let last_seen =
            |id: &ClusterId| before.clusters.get(id.as_str()).cloned().unwrap_or_default();
        for (owner, part) in parts {
            let last = last_seen(&owner.cluster);
            let (seen, mut gap) = self.see(key, owner, &part, &last);
            let was_shown = shown.remove(&owner.cluster);
            if was_shown
                && lacks_endpoints(&part)
                && objects.slices_of(owner.cluster.as_str()).next().is_some()
            {
                gap = Some(Gap::Endpoints);
            }
            gaps.extend(gap.map(|gap| (owner.cluster.clone(), gap, last)));
            clusters.insert(owner.cluster.to_string(), seen);
        }
        gaps.extend(shown.into_iter().map(|id| (id.clone(), Gap::Everything, last_seen(&id))));
        let released = import.release.as_deref().unwrap_or_default();
        gaps.retain(|(id, ..)| !released.split(',').any(|named| named.trim() == id.as_str()));

        let grace = (self.context.pace.poll_interval * POLLS_OF_GRACE).max(SHORTEST_GRACE);
        let (mut kept, mut waits) = (Vec::new(), Vec::new());
        for (cluster, absence) in self.absences.review(key, gaps) {
            if absence.is_withdrawn {
                continue;
            }
            let last = last_seen(&cluster);
            let seen = clusters.entry(cluster.to_string()).or_insert_with(|| last.clone());
            let graces = if absence.gap == Gap::Claim { GRACES_OF_A_ROLLBACK } else { 1 };
            let left = (grace * graces).checked_sub(absence.since.elapsed());
            waits.extend(left);
            if absence.gap == Gap::Claim {
                seen.listed = left.is_some();
            } else {
                seen.held = last.held || left.is_none();
                kept.push(cluster);
            }
        }
        (Sources::new(clusterset.as_str(), clusters), kept, waits.into_iter().min())
    }

    /// What to remember of `owner`, which has `part` in Cloud Map.
    fn see(
        &self,
        key: &ObjectKey,
        owner: &Identity,
        part: &[&Instance],
        last: &Seen,
    ) -> (Seen, Option<Gap>) {
        let has_record = part.iter().any(|one| matches!(one, Instance::Record(_)));
        let word =
            self.context.directory.known().map(|claims| ExportState::of(&claims, owner, key));
        let (listed, gap) = match word {
            Some(ExportState::Exported | ExportState::NotExported) if has_record => (true, None),
            Some(ExportState::NoList) => (false, None),
            Some(ExportState::NoClaim) if last.listed && !has_record => (false, Some(Gap::Claim)),
            _ => (last.listed, None),
        };
        let service = key.sibling(if has_record { RECORDS_SERVICE } else { &key.name });
        let id = self.context.mirror.service_id(&owner.clusterset, &service);
        let service = id.or(last.service.clone()).filter(|_| !listed);
        (Seen { listed, service, held: false }, gap)
    }
}

/// Whether a cluster's `part` is only records, each of which tells of endpoints.
fn lacks_endpoints(part: &[&Instance]) -> bool {
    part.iter()
        .all(|one| matches!(one, Instance::Record(it) if it.endpoints != endpoints_digest([])))
}

/// Whether the import's slices have just the pods that are in `own`.
fn shows_pods(objects: &Objects, home: &Identity, own: &Instances) -> bool {
    let contents = objects.slices_of(home.cluster.as_str()).filter_map(|it| it.content.as_ref());
    let shown: BTreeSet<_> = contents.flat_map(|content| &content.backends).collect();
    let pods = own.values().filter_map(|instance| match instance {
        Instance::Endpoint(endpoint, _) => Some(&endpoint.backend),
        _ => None,
    });
    shown == pods.collect()
}
