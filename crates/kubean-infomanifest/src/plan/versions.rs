//! Which versions are on site. They are recomputed from the current artifact sets each time, so a
//! deleted set's versions disappear.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::api::{ArtifactSet, DEFAULT_RELEASE, Manifest, RELEASE, Range, Versions, bare};
use crate::snapshot::Snapshot;

impl Snapshot {
    pub(super) fn pairs(&self, set: &ArtifactSet, manifest: &Manifest) -> bool {
        let release = set.release.as_deref().unwrap_or(DEFAULT_RELEASE);
        !self.has_releases() || manifest.labels.get(RELEASE).is_some_and(|label| label == release)
    }

    /// Whether any manifest has the release label. Before Kubean v0.11 none does, and the global
    /// gets every set's versions.
    fn has_releases(&self) -> bool {
        let unreadable = self.manifests.iter().filter(|manifest| manifest.problem.is_some());
        let mut all = self.sources().chain(unreadable.map(|manifest| &**manifest));
        self.generation.has_releases && all.any(|manifest| manifest.labels.contains_key(RELEASE))
    }

    pub(crate) fn is_matched(&self, set: &ArtifactSet) -> bool {
        self.sources().any(|manifest| self.pairs(set, manifest))
    }

    /// The on-site versions for the manifest `name`, which is `source` or a copy of it.
    pub(crate) fn on_site(&self, name: &str, source: &Manifest) -> Versions {
        let gets_any = self.is_global(name) || self.has_releases() || !self.generation.has_releases;
        let sets = self.sets.iter().filter(|set| gets_any && self.pairs(set, source));
        // While a set is unreadable, keep every listed version: any of them may come from that set.
        let listed = self.manifest(name).filter(|_| sets.clone().any(|set| set.problem.is_some()));
        let listed = listed.map(|live| &live.available.versions);
        let all = listed.into_iter().chain(sets.map(|set| &set.versions));
        Versions {
            components: merge(all.clone().flat_map(|it| &it.components), self.generation.is_shared),
            docker: merge(all.flat_map(|it| &it.docker), false),
        }
    }
}

/// The fields of `localAvailable` in which `new` has other versions than `old`, or null.
pub(super) fn patch(old: &Versions, new: &Versions) -> Value {
    let mut patch = Value::Null;
    for (field, key, old, new) in [
        ("components", "name", &old.components, &new.components),
        ("docker", "os", &old.docker, &new.docker),
    ] {
        if content(old) != content(new) {
            patch[field] = if new.is_empty() {
                Value::Null
            } else {
                new.iter().map(|range| entry(key, range)).collect()
            };
        }
    }
    patch
}

/// One range for each name, with each version once, in the order of their first mention.
fn merge<'a>(ranges: impl Iterator<Item = &'a Range>, drops_v: bool) -> Vec<Range> {
    let mut merged: Vec<Range> = Vec::new();
    let (mut places, mut seen) = (BTreeMap::new(), BTreeSet::new());
    for range in ranges {
        let at = *places.entry(&range.name).or_insert_with(|| {
            merged.push(Range { name: range.name.clone(), ..Range::default() });
            merged.len() - 1
        });
        for version in &range.version_range {
            let version = version.strip_prefix('v').filter(|_| drops_v).unwrap_or(version);
            if seen.insert((at, version)) {
                merged[at].version_range.push(version.to_owned());
            }
        }
    }
    merged
}

/// `ranges` in a form to compare. It ignores order and a leading `v`, in which kubean-operator
/// differs from us.
fn content(ranges: &[Range]) -> BTreeMap<&str, BTreeSet<&str>> {
    ranges
        .iter()
        .map(|range| {
            (&*range.name, range.version_range.iter().map(|version| bare(version)).collect())
        })
        .collect()
}

fn entry(key: &str, range: &Range) -> Value {
    let mut entry = json!({key: range.name});
    if !range.version_range.is_empty() {
        entry["versionRange"] = json!(range.version_range);
    }
    entry
}
