//! The kinds that Kubean had before v0.3.2.

use serde_json::Value;

use crate::api::{Generation, Manifest};

/// The default registry before Kubean v0.2.5.
const FIRST_PUBLIC_REGISTRY: &str = "ghcr.io";

pub(crate) const LEGACY: Generation = Generation {
    manifest_kind: "KubeanInfoManifest",
    manifest_crd: "kubeaninfomanifests.kubean.io",
    set_kind: "KuBeanOfflineVersion",
    global: "infomanifest-global",
    has_releases: false,
    is_shared: false,
    is_global_only: true,
    job_registry: Some(job_registry),
};

fn job_registry<'a>(manifest: &Manifest, mirrors: &'a Value) -> Option<&'a str> {
    let is_early = manifest.semantic_version().is_some_and(|it| it < semver::Version::new(0, 2, 5));
    let mirror = mirrors["registryRepo"].as_str().filter(|registry| !registry.is_empty());
    mirror.or(is_early.then_some(FIRST_PUBLIC_REGISTRY))
}
