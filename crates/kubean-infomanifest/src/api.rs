//! Kubean's kinds, as projections, and the names that other programs rely on.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

pub(crate) const GROUP: &str = "kubean.io";

/// As a label, it pairs artifact sets with manifests. As an annotation, it is the first part of the
/// job image's tag.
pub(crate) const RELEASE: &str = "kubean.io/sprayRelease";
pub(crate) const COMMIT: &str = "kubean.io/sprayCommit";

/// The release of a set that names none.
pub(crate) const DEFAULT_RELEASE: &str = "master";

/// On the global manifest: the name of its source.
pub(crate) const ORIGIN_LABEL: &str = "origin";

/// The source's full name, if it is too long for the label. `v1` versions the value's format.
pub(crate) const ORIGIN_ANNOTATION: &str = "v1.kubean-infomanifest/origin";

/// The most bytes of JSON that are read of a spec, and of the mirrors. Kubean's own specs have
/// 5 KiB, and decoded JSON takes up to 50 times the room of its text.
pub(crate) const LARGEST: usize = 64 << 10;

/// One generation of Kubean's kinds, which were renamed in v0.3.2. Each has its own controller.
#[derive(Debug)]
pub(crate) struct Generation {
    pub manifest_kind: &'static str,
    pub manifest_crd: &'static str,
    pub set_kind: &'static str,
    pub global: &'static str,
    /// Whether its objects name their Kubespray release, in a label and in annotations.
    pub has_releases: bool,
    /// Whether kubean-operator writes these kinds too, so that we must agree with it.
    pub is_shared: bool,
    /// Whether the global manifest is the only one to write.
    pub is_global_only: bool,
    /// Replaces the usual choice of the job image's registry. It gets a manifest and its mirrors.
    pub job_registry: Option<for<'a> fn(&Manifest, &'a Value) -> Option<&'a str>>,
}

pub(crate) const CURRENT: Generation = Generation {
    manifest_kind: "Manifest",
    manifest_crd: "manifests.kubean.io",
    set_kind: "LocalArtifactSet",
    global: "manifest-global",
    has_releases: true,
    is_shared: true,
    is_global_only: false,
    job_registry: None,
};

pub(crate) type Strings = BTreeMap<String, String>;

/// The versions that one release of Kubean or Kubespray supports.
#[derive(Clone, PartialEq)]
pub(crate) struct Manifest {
    /// The creation time. For a restored manifest, roughly that of the original.
    pub created: Option<Timestamp>,
    /// The creation time, if we have not written the manifest since. We create the global manifest,
    /// so there this means that it was restored.
    pub restored_at: Option<Timestamp>,
    /// Why the spec is unreadable. `spec` is then empty, and the manifest is neither
    /// written nor copied.
    pub problem: Option<String>,
    pub is_deleting: bool,
    /// Only the labels and annotations that we read, so that a change to any other
    /// enqueues nothing.
    pub labels: Strings,
    pub annotations: Strings,
    /// The spec without `localService`. It stays JSON, so that unknown fields reach the global too.
    pub spec: Value,
    /// `spec.localService`.
    pub mirrors: Value,
    /// `status.localAvailable`.
    pub available: Available,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Available {
    pub kubespray_image: String,
    #[serde(flatten)]
    pub versions: Versions,
}

/// The two lists of versions that a manifest's spec, its status and an artifact set all have.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Versions {
    #[serde(alias = "items")]
    pub components: Vec<Range>,
    pub docker: Vec<Range>,
}

/// The versions of one component, or those of Docker for one operating system.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Range {
    #[serde(alias = "os")]
    pub name: String,
    pub default_version: String,
    pub version_range: Vec<String>,
}

/// What one offline package has brought to the site.
#[derive(Clone, PartialEq)]
pub(crate) struct ArtifactSet {
    pub release: Option<String>,
    /// Why the spec is unreadable. `versions` is then empty.
    pub problem: Option<String>,
    pub versions: Versions,
}

/// The fields that a cache decodes of a manifest or a set. Neither projection fails, since a plan
/// reads all objects, and one undecodable object would block the rest.
#[derive(Deserialize)]
pub(crate) struct Body {
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    local_available: Available,
}

impl Projection for Manifest {
    type Body = Body;
    type Index = ObjectKey;

    fn project(mut meta: Meta, Body { spec, status }: Body) -> anyhow::Result<Self> {
        meta.labels.retain(|key, _| [RELEASE, ORIGIN_LABEL].contains(&key.as_str()));
        meta.annotations
            .retain(|key, _| [RELEASE, COMMIT, ORIGIN_ANNOTATION].contains(&key.as_str()));
        let parts = split_spec(spec.as_deref());
        let problem = parts.as_ref().err().cloned();
        let (spec, mirrors) = parts.unwrap_or_default();
        // The status merges several sets, so its limit is higher. An unreadable one is rewritten.
        let status: Status = decode("status", status.as_deref(), 4 * LARGEST).unwrap_or_default();
        let is_restored = meta.is_restored(&[env!("CARGO_PKG_NAME")]);
        Ok(Self {
            created: meta.first_created(),
            restored_at: meta.creation_timestamp.filter(|_| is_restored).map(|time| time.0),
            problem,
            is_deleting: meta.deletion_timestamp.is_some(),
            labels: meta.labels,
            annotations: meta.annotations,
            mirrors,
            spec,
            available: status.local_available,
        })
    }
}

impl Projection for ArtifactSet {
    type Body = Body;
    type Index = ObjectKey;

    fn project(mut meta: Meta, body: Body) -> anyhow::Result<Self> {
        let versions = decode("spec", body.spec.as_deref(), LARGEST);
        let problem = versions.as_ref().err().cloned();
        Ok(Self {
            release: meta.labels.remove(RELEASE),
            problem,
            versions: versions.unwrap_or_default(),
        })
    }
}

/// Splits a manifest's spec into the rest and its mirrors. Each has its own size limit, so that the
/// mirrors which we add never make a spec too large.
fn split_spec(spec: Option<&RawValue>) -> Result<(Value, Value), String> {
    let mut fields: BTreeMap<String, Box<RawValue>> = decode("spec", spec, usize::MAX)?;
    let mirrors =
        decode("spec.localService", fields.remove("localService").as_deref(), 2 * LARGEST)?;
    let rest = serde_json::value::to_raw_value(&fields).ok();
    Ok((decode("spec", rest.as_deref(), LARGEST)?, mirrors))
}

fn decode<T: DeserializeOwned + Default>(
    field: &str,
    json: Option<&RawValue>,
    limit: usize,
) -> Result<T, String> {
    let Some(json) = json else { return Ok(T::default()) };
    if json.get().len() > limit {
        return Err(format!("{field} is larger than {} KiB", limit >> 10));
    }
    // serde's error message could quote a password.
    T::deserialize(json).map_err(|_| format!("{field} does not have the form that Kubean gives it"))
}

impl Manifest {
    /// Empty in the manifest of a Kubespray release.
    pub(crate) fn kubean_version(&self) -> &str {
        self.spec["kubeanVersion"].as_str().unwrap_or_default()
    }

    pub(crate) fn semantic_version(&self) -> Option<semver::Version> {
        self.kubean_version().trim_start_matches('v').parse().ok()
    }

    pub(crate) fn supported(&self) -> Versions {
        Versions::deserialize(&self.spec).unwrap_or_default()
    }
}

impl Versions {
    /// Every range, with the name that people know it by.
    pub(crate) fn named(&self) -> impl Iterator<Item = (String, &Range)> {
        let docker = self.docker.iter().map(|range| (format!("docker on {}", range.name), range));
        self.components.iter().map(|range| (range.name.clone(), range)).chain(docker)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Range> {
        let docker = || {
            let os = name.strip_prefix("docker on ")?;
            self.docker.iter().find(|range| range.name == os)
        };
        self.components.iter().find(|range| range.name == name).or_else(docker)
    }
}

impl Range {
    /// Whether, as a manifest's range, it supports `version`. An empty one supports any.
    pub(crate) fn supports(&self, version: &str) -> bool {
        let mut listed = self.version_range.iter().chain([&self.default_version]);
        self.version_range.is_empty() || listed.any(|listed| bare(listed) == bare(version))
    }
}

/// Kubean writes one version both with and without a `v`.
pub(crate) fn bare(version: &str) -> &str {
    version.trim_start_matches('v')
}

/// What a cache decodes of a ConfigMap.
#[derive(Deserialize)]
pub(crate) struct Data {
    #[serde(default)]
    pub data: Strings,
}
