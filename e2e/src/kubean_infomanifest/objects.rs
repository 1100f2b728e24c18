//! Objects as Kubean and its users make them.

use anyhow::Result;
use serde_json::{Value, json};

use super::OPERATOR;
use crate::{Kind, documents, kinds, upstream};

/// The label that pairs artifact sets with manifests.
pub const RELEASE: &str = "kubean.io/sprayRelease";

/// The JSON pointer to a manifest's file mirror.
pub const FILES: &str = "/spec/localService/filesRepo";

/// The JSON pointer to a manifest's job image.
pub const IMAGE: &str = "/status/localAvailable/kubesprayImage";

/// The JSON pointer to the locally available versions of a manifest's first component.
pub const ON_SITE: &str = "/status/localAvailable/components/0/versionRange";

/// A generation of Kubean's API.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    /// Up to v0.3.1.
    Legacy,
    /// From v0.3.2.
    Today,
}

impl Generation {
    /// The CRDs of manifests and artifact sets: Kubean's own if `UPSTREAM_DATA` is set, or else
    /// stand-ins that prune and default the mirrors in the same way, and accept anything elsewhere.
    pub fn crds(self) -> Result<[Value; 2]> {
        let (folder, manifest, set) = match self {
            Self::Legacy => ("legacy", kinds::LEGACY_MANIFEST, kinds::LEGACY_SET),
            Self::Today => ("current", kinds::MANIFEST, kinds::ARTIFACT_SET),
        };
        let crd = |kind: Kind, spec| match upstream::file(
            OPERATOR,
            &format!("crds/{folder}/kubean.io_{}.yaml", kind.resource().plural),
        ) {
            Ok(path) => anyhow::Ok(documents(&path)?.remove(0)),
            Err(_) => Ok(crd(kind, &spec)),
        };
        Ok([crd(manifest, json!({"localService": self.mirrors_schema()}))?, crd(set, json!({}))?])
    }

    fn mirrors_schema(self) -> Value {
        let names = match self {
            Self::Legacy => &["registryRepo", "filesRepo", "yumRepo", "hostsMap"][..],
            Self::Today => &["imageRepo", "imageRepoAuth", "filesRepo", "yumRepos", "hostsMap"],
        };
        let mut fields = Value::from_iter(
            names.iter().map(|&name| (name, json!({"x-kubernetes-preserve-unknown-fields": true}))),
        );
        if self == Self::Today {
            fields["imageRepoScheme"] = json!({"type": "string", "default": "https"});
        }
        json!({"type": "object", "properties": fields})
    }
}

/// A cluster-scoped CRD that takes anything, and knows `spec_fields`.
pub fn crd(kind: Kind, spec_fields: &Value) -> Value {
    let open = |fields| json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": fields});
    let schema = json!({"openAPIV3Schema": open(&json!({"spec": open(spec_fields)}))});
    let version = json!({"name": kind.resource().version, "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema});
    let kube::core::ApiResource { plural, group, .. } = kind.resource();
    let spec = json!({"group": group, "scope": "Cluster", "names": {"kind": kind.1, "plural": plural}, "versions": [version]});
    kinds::CRD.object(&format!("{plural}.{group}"), json!({"spec": spec}))
}

/// The manifest that Kubean's chart of `version` installs, named like `manifest-v0-35-1`.
pub fn chart_manifest(version: &str) -> Value {
    let components = json!([
        {"name": "kube", "defaultVersion": "1.31.9", "versionRange": ["1.30.4", "1.31.9", "1.32.5"]},
        {"name": "cilium", "defaultVersion": "1.17.3", "versionRange": []},
    ]);
    let docker =
        json!([{"os": "debian", "defaultVersion": "28.3", "versionRange": ["27.5", "28.3"]}]);
    let spec = json!({"kubeanVersion": version, "components": components, "docker": docker});
    let fields = json!({"metadata": {"labels": {RELEASE: "master"}}, "spec": spec});
    kinds::MANIFEST.object(&format!("manifest-{}", version.replace('.', "-")), fields)
}

/// The manifest of a Kubespray `release`, named like `manifest-2.27-45140b5`.
pub fn release_manifest(release: &str, commit: &str) -> Value {
    let mut manifest = chart_manifest("");
    manifest["metadata"] = json!({"labels": {RELEASE: release}, "annotations": {RELEASE: release, "kubean.io/sprayCommit": commit}});
    kinds::MANIFEST.object(&format!("manifest-{release}-{commit}"), manifest)
}

/// An artifact set with one version of Kubernetes.
pub fn artifact_set(name: &str, release: Option<&str>, kube: &str) -> Value {
    let labels = Value::from_iter(release.map(|release| (RELEASE, release)));
    let spec = json!({"items": [{"name": "kube", "versionRange": [kube]}]});
    kinds::ARTIFACT_SET.object(name, json!({"metadata": {"labels": labels}, "spec": spec}))
}

/// The ConfigMap of the mirrors.
pub fn mirrors(namespace: &str, yaml: &str) -> Value {
    kinds::CONFIG_MAP.object(
        &format!("{namespace}/kubean-localservice"),
        json!({"data": {"localService": yaml}}),
    )
}

/// Kubean's own ConfigMap.
pub fn config(namespace: &str, job_registry: &str) -> Value {
    kinds::CONFIG_MAP.object(
        &format!("{namespace}/kubean-config"),
        json!({"data": {"SPRAY_JOB_IMAGE_REGISTRY": job_registry}}),
    )
}

/// Four manifests, and a set for two of them.
pub fn small_site() -> [Value; 5] {
    [
        chart_manifest("v0.34.0"),
        chart_manifest("v0.35.1"),
        release_manifest("2.26", "d92b1ab"),
        release_manifest("2.27", "45140b5"),
        artifact_set("offline", Some("master"), "v1.31.9"),
    ]
}
