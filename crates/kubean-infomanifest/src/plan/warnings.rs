//! What the site's owner should know. Kubean's CRDs have no conditions, so these become Events.

use mc_core::Warning;
use mc_runtime::Holds;
use mc_runtime::cache::{Cached, ObjectVersion};

use crate::api::{ArtifactSet, COMMIT, DEFAULT_RELEASE, RELEASE};
use crate::mirrors::names_any;
use crate::snapshot::Snapshot;

/// Where Kubean publishes its images, or has done, and where people publish copies.
const PUBLIC_HOSTS: [&str; 5] =
    [super::PUBLIC_REGISTRY, "ghcr.io", "m.daocloud.io", "docker.io", "quay.io"];

const UNREADABLE: &str = "Unreadable";

/// A warning, with the object that it is about.
pub(crate) struct Finding {
    pub subject: Subject,
    pub target: ObjectVersion,
    pub warning: Warning,
}

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    ConfigMap,
    Manifest,
    Set,
}

impl Snapshot {
    pub(crate) fn warnings(&self) -> Vec<Finding> {
        let of_sets = self.sets.iter().filter_map(|set| self.set_warning(set));
        let of_manifests =
            self.unreadable().chain(self.hold_warning()).chain(self.image_warnings());
        self.mirror_warning().into_iter().chain(of_manifests).chain(of_sets).collect()
    }

    /// Why a manifest that has no mirrors has none.
    pub(crate) fn why_no_mirrors(&self) -> &'static str {
        match self.local_service.as_ref().map(|map| &map.mirrors) {
            None => "there is no ConfigMap kubean-localservice",
            Some(Err(_)) => "the ConfigMap kubean-localservice is invalid",
            Some(Ok(_)) => match self.configured_mirrors() {
                None => "they are used only once an offline package has been loaded",
                Some(mirrors) if names_any(&mirrors) => "the operator has not written them yet",
                Some(_) => "the ConfigMap kubean-localservice sets none",
            },
        }
    }

    /// A warning if a site with offline packages runs its jobs from a public registry.
    pub(crate) fn public_image(&self) -> Option<String> {
        let is_public = |image: &str| {
            let host = image.split(['/', ':']).next().unwrap_or_default();
            PUBLIC_HOSTS.iter().any(|public| public.eq_ignore_ascii_case(host))
        };
        let has_one = self.manifests.iter().any(|it| is_public(&it.available.kubespray_image));
        let fix = match self.generation.job_registry {
            None => "SPRAY_JOB_IMAGE_REGISTRY in the ConfigMap kubean-config",
            Some(_) => "registryRepo in the mirrors",
        };
        (has_one && !self.sets.is_empty()).then(|| {
            format!("the job image is in a public registry, which an air-gapped site cannot reach; set {fix}")
        })
    }

    fn unreadable(&self) -> impl Iterator<Item = Finding> {
        self.manifests.iter().filter_map(|manifest| {
            Some(Finding {
                subject: Subject::Manifest,
                target: manifest.target.clone(),
                warning: Warning::new(
                    UNREADABLE,
                    format!("{}. It is neither written nor copied.", manifest.problem.as_ref()?),
                ),
            })
        })
    }

    fn hold_warning(&self) -> Option<Finding> {
        let (name, crd) = (self.generation.global, self.generation.manifest_crd);
        let target = self.hold().and(self.manifest(name))?.target.clone();
        let note = format!(
            "it was restored and the manifest that it copies was not, so it is kept as it is for \
             an hour; to end that now, run: kubectl delete {crd} {name}"
        );
        Some(Finding {
            subject: Subject::Manifest,
            target,
            warning: Warning::new(Holds::REASON, note),
        })
    }

    fn mirror_warning(&self) -> Option<Finding> {
        let map = self.local_service.as_ref().filter(|_| !self.manifests.is_empty())?;
        let (reason, note) = match &map.mirrors {
            Err(mistake) => (
                "InvalidMirrors",
                format!("{mistake}. The manifests keep the mirrors that they have."),
            ),
            Ok(_) => {
                let remarks =
                    Some(self.fitted_mirrors()?.remarks).filter(|remarks| !remarks.is_empty())?;
                (
                    "IgnoredMirrors",
                    format!(
                        "for the kind {}, {}",
                        self.generation.manifest_kind,
                        remarks.join("; ")
                    ),
                )
            }
        };
        Some(Finding {
            subject: Subject::ConfigMap,
            target: map.target.clone(),
            warning: Warning::new(reason, note),
        })
    }

    fn image_warnings(&self) -> impl Iterator<Item = Finding> {
        self.sources().filter(|manifest| self.image_tag(manifest).is_none()).map(|manifest| Finding {
            subject: Subject::Manifest,
            target: manifest.target.clone(),
            warning: Warning::new("NoImageTag", if self.generation.has_releases {
                format!("the job image has no tag: set spec.kubeanVersion, or the annotations {RELEASE} and {COMMIT}")
            } else {
                "the job image has no tag: set spec.kubeanVersion".to_owned()
            }),
        })
    }

    /// Warns of a set that is unreadable, matches no manifest or has unsupported versions.
    /// Otherwise a package for another release would fail only when a cluster is installed.
    fn set_warning(&self, set: &Cached<ArtifactSet>) -> Option<Finding> {
        let warning = |reason, note: String| {
            Some(Finding {
                subject: Subject::Set,
                target: set.target.clone(),
                warning: Warning::new(reason, note),
            })
        };
        if let Some(problem) = &set.problem {
            let note = format!(
                "{problem}. The manifests of its release keep the versions that they list."
            );
            return warning(UNREADABLE, note);
        }
        let paired = Vec::from_iter(
            self.sources()
                .filter(|manifest| self.pairs(set, manifest))
                .map(|manifest| manifest.supported()),
        );
        if paired.is_empty() {
            let release = set.release.as_deref().unwrap_or(DEFAULT_RELEASE);
            let label = if self.generation.has_releases {
                format!(" with the label {RELEASE}={release}")
            } else {
                String::new()
            };
            return warning(
                "NoManifest",
                format!(
                    "there is no {}{label}; apply the one that came with the package",
                    self.generation.manifest_kind
                ),
            );
        }
        let mut unsupported = Vec::new();
        for (name, range) in set.versions.named() {
            let known = Vec::from_iter(paired.iter().filter_map(|supported| supported.find(&name)));
            let is_unsupported = |version: &&String| {
                !known.is_empty() && !known.iter().any(|known| known.supports(version))
            };
            unsupported.extend(
                range
                    .version_range
                    .iter()
                    .filter(is_unsupported)
                    .map(|version| format!("{name} {version}")),
            );
        }
        warning(
            "UnsupportedVersion",
            format!("no manifest of its release supports {}", unsupported.join(", ")),
        )
        .filter(|_| !unsupported.is_empty())
    }
}
