//! Tells a withdrawn import from one that the leader has only lost.
//!
//! A leader that still has our last heartbeat has everything written before it, so a missing import
//! was withdrawn. If the leader lacks that heartbeat, each object without an import is *held*: it
//! gets a label, and stays until its import is back or an administrator deletes it.

mod recovery;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use antrea_mc_api::exchange::ResourceKind;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Holds;
use mc_runtime::cache::{Cache, CacheError, Cached, ObjectVersion, Projection};
use mc_runtime::writer::{Change, Writer};
use parking_lot::Mutex;
use serde_json::json;
use tracing::warn;

use self::recovery::{CATCHING_UP, Recovery};
use crate::leader::Leader;
use crate::watched::{HELD, Import, ImportKey, Imported};

/// A leader whose Namespace or CRDs are being deleted loses its imports and our announce in no
/// fixed order, so an absence has to last this long.
const SETTLING: Duration = Duration::from_secs(2);

pub(crate) struct HeldImports {
    /// The import keys that are held, and do not have the label yet.
    unmarked: Mutex<HashSet<ImportKey>>,
    absent_since: Mutex<HashMap<ImportKey, Instant>>,
    /// When the leader was last found to have lost data.
    lost_at: Mutex<Option<Instant>>,
    pub(crate) recovery: Recovery,
    gauges: [(&'static str, Holds<ImportKey>); 4],
}

/// The main object of an import key. The key's other objects are deleted along with it.
pub(crate) struct PrimaryObject {
    pub kind: &'static str,
    pub target: ObjectVersion,
    pub is_held: bool,
}

pub(crate) enum HoldDecision {
    /// Follow the leader: apply its imports, and delete what has none.
    Follow,
    Hold,
    Wait(Duration),
}

impl HeldImports {
    pub(crate) fn new() -> Self {
        let kinds = ["Service", "ClusterInfoImport", "LabelIdentity", "ClusterNetworkPolicy"];
        Self {
            unmarked: Mutex::default(),
            absent_since: Mutex::default(),
            lost_at: Mutex::default(),
            recovery: Recovery::default(),
            gauges: kinds.map(|kind| (kind, Holds::new(kind))),
        }
    }

    /// Holds every imported object for which `leader`, having lost data, has no import.
    pub(crate) fn begin(&self, imported: &Imported, leader: &Leader) -> Result<(), CacheError> {
        let mut lost = Vec::new();
        for import_key in imported.keys() {
            let is_made = imported.primary(&import_key).map_or(true, |primary| primary.is_some());
            if is_made && is_missing(&import_key, &leader.imports_of(&import_key)?) {
                lost.push(import_key.clone());
            }
            if is_made && matches!(import_key, ImportKey::Service(_)) {
                self.recovery.begin(import_key.clone());
                *self.lost_at.lock() = Some(Instant::now());
            }
        }
        if !lost.is_empty() {
            warn!("the leader has lost imports, so what was made from them is held; see `status`");
        }
        self.unmarked.lock().extend(lost);
        Ok(())
    }

    pub(crate) fn has_unmarked(&self) -> bool {
        !self.unmarked.lock().is_empty()
    }

    pub(crate) fn forget(&self, key: &ImportKey) {
        self.unmarked.lock().remove(key);
        self.absent_since.lock().remove(key);
    }

    pub(crate) fn count(&self, key: &ImportKey, primary: Option<&PrimaryObject>) {
        for (kind, gauge) in &self.gauges {
            gauge.set(key, primary.is_some_and(|primary| primary.is_held && primary.kind == *kind));
        }
    }

    /// Decides whether to follow the leader, hold or wait, and sets the held label of `primary` to
    /// match.
    pub(crate) async fn decide(
        &self,
        imported: &Imported,
        writer: &Writer,
        leader: &Leader,
        import_key: &ImportKey,
        primary: &PrimaryObject,
        imports: &[Arc<Cached<Import>>],
    ) -> anyhow::Result<HoldDecision> {
        let key = import_key.clone();
        if !is_missing(import_key, imports) {
            self.forget(&key);
            if primary.is_held {
                if matches!(import_key, ImportKey::Service(_)) {
                    self.recovery.begin(key);
                }
                leader.heartbeats.await_one_after(imports).await;
                imported.set_held(writer, import_key, primary, false).await?;
            }
            return Ok(HoldDecision::Follow);
        }
        let is_unmarked = self.unmarked.lock().contains(&key);
        if primary.is_held || is_unmarked || self.recovery.is_incomplete(&key, Instant::now()) {
            imported.set_held(writer, import_key, primary, true).await?;
            self.forget(&key);
            return Ok(HoldDecision::Hold);
        }
        if writer.is_dry_run() {
            return Ok(HoldDecision::Follow);
        }
        let since = *self.absent_since.lock().entry(key).or_insert_with(Instant::now);
        let since_loss = self.lost_at.lock().map(|at| at.elapsed());
        Ok(match time_to_wait(import_key, since.elapsed(), since_loss) {
            Some(left) => HoldDecision::Wait(left),
            None if leader.remembers_us().await => HoldDecision::Follow,
            None => HoldDecision::Wait(SETTLING),
        })
    }
}

/// How much longer an import must be missing to count as withdrawn. After a restore, one member may
/// withdraw an export that only the backup has before another member has exported its own again.
fn time_to_wait(
    import_key: &ImportKey,
    missing_for: Duration,
    since_loss: Option<Duration>,
) -> Option<Duration> {
    let since_loss = since_loss.filter(|_| matches!(import_key, ImportKey::Service(_)));
    SETTLING.checked_sub(missing_for).max(since_loss.and_then(|time| CATCHING_UP.checked_sub(time)))
}

/// A Service needs both of its imports, or it would be left without addresses.
fn is_missing(import_key: &ImportKey, imports: &[Arc<Cached<Import>>]) -> bool {
    let lacks =
        |resource_kind| imports.iter().all(|import| import.resource_kind() != Some(resource_kind));
    match import_key {
        ImportKey::Service(_) => lacks(ResourceKind::Service) || lacks(ResourceKind::Endpoints),
        _ => imports.is_empty(),
    }
}

impl PrimaryObject {
    /// The `kubectl` command that releases a held object by deleting it.
    pub(crate) fn release(&self) -> String {
        let ObjectKey { namespace, name } = &self.target.key;
        let resource = match self.kind {
            "ClusterNetworkPolicy" => "clusternetworkpolicy.crd.antrea.io".to_owned(),
            kind => kind.to_lowercase(),
        };
        let scope = if namespace.is_empty() { String::new() } else { format!(" -n {namespace}") };
        format!("kubectl{scope} delete {resource} {name}")
    }

    pub(crate) fn hold_note(&self) -> String {
        format!(
            "the leader has lost its import, and nobody was seen to withdraw that; if it is no longer \
             wanted, run: {}",
            self.release()
        )
    }

    async fn set_held<P: Projection>(
        &self,
        writer: &Writer,
        cache: &Cache<P>,
        is_held: bool,
    ) -> anyhow::Result<()> {
        if is_held {
            let warning = Warning::new(Holds::REASON, self.hold_note());
            writer.raise_event(cache, &self.target, &warning).await;
        }
        if is_held != self.is_held {
            let patch = json!({"metadata": {"labels": {HELD: is_held.then_some("true")}}});
            writer.apply(cache, Change::Patch(self.target.clone(), patch)).await?;
        }
        Ok(())
    }
}

impl Imported {
    pub(crate) fn primary(
        &self,
        import_key: &ImportKey,
    ) -> Result<Option<PrimaryObject>, CacheError> {
        let key = import_key.clone();
        let primary = |kind, target: &ObjectVersion, is_held| PrimaryObject {
            kind,
            target: target.clone(),
            is_held,
        };
        Ok(match import_key {
            ImportKey::Service(_) => {
                let service = self.services.get(&key)?.filter(|service| service.is_ours);
                service.map(|it| primary("Service", &it.target, it.is_held))
            }
            ImportKey::Cluster(_) => self
                .clusters
                .get(&key)?
                .map(|it| primary("ClusterInfoImport", &it.target, it.is_held)),
            ImportKey::Label(_) => self
                .identities
                .get(&key)?
                .map(|it| primary("LabelIdentity", &it.target, it.is_held)),
            ImportKey::Policy(_) => {
                let policy = self.policies.get(&key)?.filter(|policy| policy.is_ours);
                policy.map(|it| primary("ClusterNetworkPolicy", &it.target, it.is_held))
            }
            ImportKey::LabelId(_) => None,
        })
    }

    /// Each import key whose primary object has the held label.
    pub(crate) fn held(&self) -> Vec<(ImportKey, PrimaryObject)> {
        let keys = std::collections::BTreeSet::from_iter(self.keys());
        let held = |import_key| {
            Some((self.primary(&import_key).ok()??, import_key)).filter(|(it, _)| it.is_held)
        };
        keys.into_iter().filter_map(held).map(|(it, import_key)| (import_key, it)).collect()
    }

    pub(crate) async fn set_held(
        &self,
        writer: &Writer,
        import_key: &ImportKey,
        primary: &PrimaryObject,
        is_held: bool,
    ) -> anyhow::Result<()> {
        match import_key {
            ImportKey::Service(_) => primary.set_held(writer, &self.services, is_held).await,
            ImportKey::Cluster(_) => primary.set_held(writer, &self.clusters, is_held).await,
            ImportKey::Label(_) => primary.set_held(writer, &self.identities, is_held).await,
            ImportKey::Policy(_) => primary.set_held(writer, &self.policies, is_held).await,
            ImportKey::LabelId(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_restore_a_service_waits_for_every_member_to_export_again() {
        let (service, policy) =
            (ImportKey::Service(ObjectKey::new("app", "web")), ImportKey::Policy("deny".into()));
        for (import_key, missing_for, since_loss, expected) in [
            (&service, 1, None, Some(1)),
            (&service, 3, None, None),
            (&service, 3, Some(10), Some(20)),
            (&service, 3, Some(31), None),
            (&policy, 3, Some(10), None),
        ] {
            let [since_loss, expected] =
                [since_loss, expected].map(|it| it.map(Duration::from_secs));
            assert_eq!(
                time_to_wait(import_key, Duration::from_secs(missing_for), since_loss),
                expected
            );
        }
    }
}
