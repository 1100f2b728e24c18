//! Every decision, as functions of a [`Snapshot`]. A converged snapshot gives no writes.

mod global;
#[cfg(test)]
mod tests;
mod versions;
mod warnings;

use mc_core::patch::difference;
use mc_runtime::cache::Cached;
use serde_json::{Value, json};

pub(crate) use self::warnings::{Finding, Subject};
use crate::api::{
    ArtifactSet, Available, COMMIT, DEFAULT_RELEASE, Manifest, ORIGIN_LABEL, RELEASE,
};
use crate::flags::Mode;
use crate::mirrors::Fitted;
use crate::snapshot::Snapshot;

/// What the job image has between its registry and its tag.
const JOB_IMAGE: &str = "/kubean-io/spray-job:";

/// The job image's registry if the site configures none.
const PUBLIC_REGISTRY: &str = "ghcr.m.daocloud.io";

/// A write to one manifest.
#[derive(Clone, PartialEq)]
pub(crate) enum Write {
    Create(Value),
    Patch(Value),
    PatchStatus(Value),
    Delete,
}

impl Snapshot {
    /// The writes that the manifest `name` needs, in order.
    pub(crate) fn plan(&self, name: &str) -> Vec<Write> {
        let live = self.manifest(name);
        if live.is_some_and(|live| live.is_deleting || live.problem.is_some())
            || (self.is_global(name) && self.awaits_origin())
        {
            return Vec::new();
        }
        match (self.is_global(name), self.latest(), live) {
            (true, Some(source), _) => self.plan_global(source, live),
            // The global has no source left. Without the origin label it is not ours to delete.
            (true, None, Some(live)) if live.labels.contains_key(ORIGIN_LABEL) => {
                vec![Write::Delete]
            }
            (_, _, Some(live)) if !self.generation.is_global_only => self.plan_manifest(live),
            _ => Vec::new(),
        }
    }

    fn plan_manifest(&self, live: &Cached<Manifest>) -> Vec<Write> {
        let mirrors =
            self.presentable(self.configured_mirrors().unwrap_or_else(|| live.mirrors.clone()));
        let spec = mirrors_patch(&live.mirrors, &mirrors)
            .map(|patch| json!({"spec": {"localService": patch}}));
        let status = self.status_patch(&live.target.key.name, &live.available, live, &mirrors);
        spec.map(Write::Patch).into_iter().chain(status.map(Write::PatchStatus)).collect()
    }

    /// The patch that the set `name` needs.
    pub(crate) fn plan_set(&self, name: &str) -> Option<(&Cached<ArtifactSet>, Value)> {
        let set = self.sets.iter().find(|set| set.target.key.name == name)?;
        let lacks_label = set.release.is_none() && self.generation.has_releases;
        lacks_label.then(|| (&**set, json!({"metadata": {"labels": {RELEASE: DEFAULT_RELEASE}}})))
    }

    pub(crate) fn manifest(&self, name: &str) -> Option<&Cached<Manifest>> {
        self.manifests
            .iter()
            .find(|manifest| manifest.target.key.name == name)
            .map(|found| &**found)
    }

    /// The ConfigMap's mirrors, if they are to be used. Otherwise each manifest keeps what it
    /// has, which is how the last good ones outlive a bad edit, and a restart.
    fn configured_mirrors(&self) -> Option<Value> {
        let is_air_gapped = !self.generation.is_shared || !self.sets.is_empty();
        self.fitted_mirrors().filter(|_| is_air_gapped).map(|fitted| fitted.value)
    }

    /// `mirrors` as they are written to a manifest: without passwords under `--omit-passwords`.
    fn presentable(&self, mut mirrors: Value) -> Value {
        let logins =
            mirrors.get_mut("imageRepoAuth").and_then(Value::as_array_mut).into_iter().flatten();
        for login in logins.filter_map(Value::as_object_mut).filter(|_| self.options.omit_passwords)
        {
            login.remove("passwordBase64");
        }
        mirrors
    }

    fn fitted_mirrors(&self) -> Option<Fitted> {
        let mirrors = self.local_service.as_ref()?.mirrors.as_ref().ok()?;
        Some(mirrors.fit(self.schema.as_ref()?, self.options.mode))
    }

    /// The status patch from `old` to what is available for `source`, if they differ.
    fn status_patch(
        &self,
        name: &str,
        old: &Available,
        source: &Manifest,
        mirrors: &Value,
    ) -> Option<Value> {
        let mut patch = versions::patch(&old.versions, &self.on_site(name, source));
        let is_ours_alone = self.options.mode == Mode::Exclusive || !self.generation.is_shared;
        match self.job_image(source, mirrors, old) {
            Some(image) if image != old.kubespray_image => patch["kubesprayImage"] = image.into(),
            // kubean-operator writes an image without a tag, and would undo our removing it.
            None if is_ours_alone && !old.kubespray_image.is_empty() => {
                patch["kubesprayImage"] = Value::Null;
            }
            _ => {}
        }
        (!patch.is_null()).then(|| json!({"localAvailable": patch}))
    }

    fn job_image(&self, manifest: &Manifest, mirrors: &Value, old: &Available) -> Option<String> {
        let mirror =
            |place| mirrors.pointer(place)?.as_str().filter(|registry| !registry.is_empty());
        let registry = if let Some(registry_of) = self.generation.job_registry {
            registry_of(manifest, mirrors)
        } else {
            let mirrored = mirror("/imageRepo/githubImageRepo").or(mirror("/registryRepo"));
            // A missing `kubean-config` must not send an air-gapped site to the public registry.
            let others = self.manifests.iter().map(|other| &other.available);
            let last = [old, &manifest.available].into_iter().chain(others).find_map(|available| {
                Some(available.kubespray_image.split_once(JOB_IMAGE)?.0)
                    .filter(|_| !self.has_config)
            });
            self.job_registry
                .as_deref()
                .or(mirrored.filter(|_| self.options.mode == Mode::Exclusive))
                .or(last)
        };
        Some(format!(
            "{}{JOB_IMAGE}{}",
            registry.unwrap_or(PUBLIC_REGISTRY),
            self.image_tag(manifest)?
        ))
    }

    fn image_tag(&self, manifest: &Manifest) -> Option<String> {
        let annotation = |key| manifest.annotations.get(key).filter(|value| !value.is_empty());
        match annotation(RELEASE).zip(annotation(COMMIT)) {
            Some((release, commit)) if self.generation.has_releases => {
                Some(format!("{release}-{commit}"))
            }
            _ => Some(manifest.kubean_version().to_owned()).filter(|version| !version.is_empty()),
        }
    }
}

/// The merge patch from the `live` mirrors to `wanted`, which also removes the keys that `wanted`
/// lacks. Absent mirrors and empty ones count as equal.
fn mirrors_patch(live: &Value, wanted: &Value) -> Option<Value> {
    difference(live, wanted).filter(|_| !(live.is_null() && *wanted == json!({})))
}
