//! The global manifest: a copy of the latest one, under a name that never changes.

use std::time::Duration;

use mc_core::names::shorten;
use mc_core::patch::difference;
use mc_runtime::cache::Cached;
use serde_json::{Value, json};

use super::{Write, mirrors_patch};
use crate::api::{COMMIT, Manifest, ORIGIN_ANNOTATION, ORIGIN_LABEL, RELEASE, Strings};
use crate::mirrors::{is_empty, names_any};
use crate::snapshot::Snapshot;

const LABEL_LIMIT: usize = 63;

/// How long a restored global manifest waits for its source. A restore goes in name order, so it
/// creates the global before the manifests of Kubean's chart.
const RESTORE_TIME: Duration = Duration::from_secs(3600);

/// Manifests that are created within this time, as by a restore, come in no meaningful order.
const TOGETHER: Duration = Duration::from_secs(120);

impl Snapshot {
    /// Whether `name` is the global manifest, and this operator maintains it.
    pub(crate) fn is_global(&self, name: &str) -> bool {
        name == self.generation.global && (self.generation.is_global_only || self.options.global)
    }

    /// The manifests that the global could be a copy of.
    pub(super) fn sources(&self) -> impl Iterator<Item = &Cached<Manifest>> {
        let all = self.manifests.iter().map(|manifest| &**manifest);
        all.filter(|manifest| {
            manifest.target.key.name != self.generation.global
                && !manifest.is_deleting
                && manifest.problem.is_none()
        })
    }

    /// Whether the global is to stay as it is, since its source is unreadable or yet to be restored.
    pub(super) fn awaits_origin(&self) -> bool {
        self.hold().is_some() || self.origin().is_some_and(|origin| origin.problem.is_some())
    }

    /// How much longer a restored global is kept without its source. `None` if it is not waiting.
    pub(crate) fn hold(&self) -> Option<Duration> {
        let global = self.manifest(self.generation.global)?;
        let lacks_origin = global.labels.contains_key(ORIGIN_LABEL) && self.origin().is_none();
        let since = global
            .restored_at
            .filter(|_| lacks_origin && self.is_global(self.generation.global))?;
        RESTORE_TIME.checked_sub(self.now.duration_since(since).try_into().unwrap_or_default())
    }

    /// The manifest that the global is a copy of now.
    fn origin(&self) -> Option<&Cached<Manifest>> {
        let label = self.manifest(self.generation.global)?.labels.get(ORIGIN_LABEL)?;
        let mut all = self.manifests.iter().map(|manifest| &**manifest);
        all.find(|manifest| shorten(&manifest.target.key.name, LABEL_LIMIT) == *label)
    }

    /// The manifest that the global should copy: of those that came last, the highest version.
    pub(crate) fn latest(&self) -> Option<&Cached<Manifest>> {
        let has_version = |it: &Cached<Manifest>| !it.kubean_version().is_empty();
        let newest = self.sources().max_by_key(|it| (has_version(it), it.created))?;
        let since = newest.created.and_then(|created| created.checked_sub(TOGETHER).ok());
        self.sources().filter(|it| it.created >= since).max_by_key(|it| {
            (has_version(it), it.semantic_version(), it.created, &it.target.key.name)
        })
    }

    pub(super) fn plan_global(
        &self,
        source: &Cached<Manifest>,
        live: Option<&Cached<Manifest>>,
    ) -> Vec<Write> {
        let metadata = self.global_metadata(source);
        let mirrors =
            self.presentable(self.global_mirrors(&source.mirrors, live.map(|live| &live.mirrors)));
        let write = match live {
            Some(live) => global_patch(live, source, &metadata, &mirrors).map(Write::Patch),
            None => {
                let mut global = json!({"kind": self.generation.manifest_kind, "metadata": metadata, "spec": source.spec});
                global["metadata"]["name"] = self.generation.global.into();
                json_patch::merge(&mut global["spec"], &json!({"localService": mirrors}));
                Some(Write::Create(global))
            }
        };
        let available = live.map(|live| live.available.clone()).unwrap_or_default();
        let status = self.status_patch(self.generation.global, &available, source, &mirrors);
        write.into_iter().chain(status.map(Write::PatchStatus)).collect()
    }

    /// The global's labels and annotations. With the source's annotations,
    /// kubean-operator computes the same job image as we do. Without the release label,
    /// it merges no versions into the global.
    fn global_metadata(&self, source: &Cached<Manifest>) -> Value {
        let name = &source.target.key.name;
        let mut annotations = Strings::from_iter(
            (name.len() > LABEL_LIMIT).then(|| (ORIGIN_ANNOTATION.to_owned(), name.clone())),
        );
        let of_image = source.annotations.iter().filter(|(key, _)| {
            self.generation.has_releases && [RELEASE, COMMIT].contains(&key.as_str())
        });
        annotations.extend(of_image.map(|(key, value)| (key.clone(), value.clone())));
        json!({"labels": {ORIGIN_LABEL: shorten(name, LABEL_LIMIT)}, "annotations": annotations})
    }

    /// The global's mirrors: the ConfigMap's, else the source's, else those that it already has,
    /// which a new source must not erase.
    fn global_mirrors(&self, of_source: &Value, own: Option<&Value>) -> Value {
        if let Some(configured) = self.configured_mirrors() {
            return configured;
        }
        let Some(own) = own else { return of_source.clone() };
        // Where the source is never written, only the global has the last good mirrors.
        let is_broken = self.local_service.as_ref().is_some_and(|map| map.mirrors.is_err());
        if self.generation.is_global_only && is_broken && names_any(own) {
            return own.clone();
        }
        if names_any(of_source) { of_source.clone() } else { own.clone() }
    }
}

/// One patch for metadata, spec and mirrors, so that no reader sees half of a new source.
fn global_patch(
    live: &Manifest,
    source: &Manifest,
    metadata: &Value,
    mirrors: &Value,
) -> Option<Value> {
    let ours = json!({"metadata": {"labels": live.labels, "annotations": live.annotations}});
    let mut patch = difference(&ours, &json!({"metadata": metadata})).unwrap_or_default();
    if without_empty_fields(&live.spec) != without_empty_fields(&source.spec) {
        patch["spec"] = difference(&live.spec, &source.spec).unwrap_or_default();
    }
    if let Some(mirrors) = mirrors_patch(&live.mirrors, mirrors) {
        patch["spec"]["localService"] = mirrors;
    }
    Some(patch).filter(|patch| !patch.is_null())
}

/// `value` without its empty fields, which kubean-operator drops whenever it writes.
fn without_empty_fields(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_empty_fields).collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(name, value)| (name, without_empty_fields(value)))
            .filter(|(_, value)| !is_empty(value))
            .collect(),
        scalar => scalar.clone(),
    }
}
