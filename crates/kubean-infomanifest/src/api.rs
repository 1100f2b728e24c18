//! Kubean's kinds, as projections, and the names that other programs rely on.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use mc_runtime::cache::{Meta, Projection};
use serde::Deserialize;
use serde_json::Value;

pub(crate) const GROUP: &str = "kubean.io";

/// As a label it pairs sets with manifests. As an annotation it begins the job image's tag.
pub(crate) const RELEASE: &str = "kubean.io/sprayRelease";
pub(crate) const COMMIT: &str = "kubean.io/sprayCommit";

/// The release of a set that names none.
pub(crate) const DEFAULT_RELEASE: &str = "master";

/// On the global manifest: the name of its source.
pub(crate) const ORIGIN_LABEL: &str = "origin";

/// The same, where that is too long for a label. The version is that of this format.
pub(crate) const ORIGIN_ANNOTATION: &str = "v1.kubean-infomanifest/origin";

/// Kubean renamed its kinds in v0.3.2. Each generation is served by itself.
#[derive(Debug)]
pub(crate) struct Generation {
    pub is_legacy: bool,
    pub manifest_kind: &'static str,
    pub manifest_crd: &'static str,
    pub set_kind: &'static str,
    pub global: &'static str,
}

pub(crate) const LEGACY: Generation = Generation {
    is_legacy: true,
    manifest_kind: "KubeanInfoManifest",
    manifest_crd: "kubeaninfomanifests.kubean.io",
    set_kind: "KuBeanOfflineVersion",
    global: "infomanifest-global",
};

pub(crate) const TODAY: Generation = Generation {
    is_legacy: false,
    manifest_kind: "Manifest",
    manifest_crd: "manifests.kubean.io",
    set_kind: "LocalArtifactSet",
    global: "manifest-global",
};

pub(crate) type Strings = BTreeMap<String, String>;

/// The versions that one release of Kubean or Kubespray supports.
#[derive(Clone, PartialEq)]
pub(crate) struct Manifest {
    pub created: Option<Timestamp>,
    pub is_deleting: bool,
    /// Only the ones named above, so that a change to any other wakes nobody.
    pub labels: Strings,
    pub annotations: Strings,
    /// All but `localService`, and as JSON, so that the global copies fields that we do not know.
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

/// The same two lists stand in a manifest's spec, in its status, and in a set.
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
    pub versions: Versions,
}

/// The fields that a cache decodes of either kind.
#[derive(Deserialize)]
pub(crate) struct Body<Spec> {
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Value,
}

impl Projection for Manifest {
    type Body = Body<serde_json::Map<String, Value>>;

    fn project(mut meta: Meta, Body { mut spec, status }: Self::Body) -> anyhow::Result<Self> {
        meta.labels.retain(|key, _| [RELEASE, ORIGIN_LABEL].contains(&key.as_str()));
        meta.annotations
            .retain(|key, _| [RELEASE, COMMIT, ORIGIN_ANNOTATION].contains(&key.as_str()));
        Ok(Self {
            created: meta.creation_timestamp.map(|time| time.0),
            is_deleting: meta.deletion_timestamp.is_some(),
            labels: meta.labels,
            annotations: meta.annotations,
            mirrors: spec.remove("localService").unwrap_or_default(),
            spec: spec.into(),
            available: Available::deserialize(&status["localAvailable"]).unwrap_or_default(),
        })
    }
}

impl Projection for ArtifactSet {
    type Body = Body<Versions>;

    fn project(mut meta: Meta, body: Self::Body) -> anyhow::Result<Self> {
        Ok(Self { release: meta.labels.remove(RELEASE), versions: body.spec })
    }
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
        self.named().find(|(known_as, _)| known_as == name).map(|(_, range)| range)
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
