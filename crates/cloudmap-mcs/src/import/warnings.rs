//! Problems that do not stop an import, and that only a person can mend.

use mc_core::model::{ClusterSetId, Source};
use mc_core::{ObjectKey, Warning, labels};

use super::plan::ImportStatus;
use crate::format::{Instance, Instances};

/// One warning however many instances are unreadable.
pub(super) fn unreadable(
    key: &ObjectKey,
    clusterset: &ClusterSetId,
    instances: &Instances,
) -> Option<Warning> {
    let mut unreadable = instances.iter().filter_map(|(id, instance)| match instance {
        Instance::Unreadable { problem, .. } if instance.clusterset() == Some(clusterset) => {
            Some((id.as_str(), problem))
        }
        _ => None,
    });
    let (id, problem) = unreadable.next()?;
    let others = match unreadable.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    let message = format!(
        "skipping the Cloud Map instance {id}{others} of {key}: {problem}; correct or deregister it"
    );
    Some(Warning { reason: "MalformedInstance", message })
}

pub(super) fn foreign_import(key: &ObjectKey) -> Warning {
    let message = format!(
        "not importing {key}: its ServiceImport lacks the annotation {}, so it is somebody \
         else's; delete it to have the service imported",
        labels::DERIVED_SERVICE_ANNOTATION
    );
    Warning { reason: "ForeignImport", message }
}

/// What keeps clients from reaching all of an import.
pub(super) fn about(key: &ObjectKey, import_status: &ImportStatus) -> Vec<Warning> {
    let unreachable = |source: &&Source| {
        let families: Vec<_> = source.families.iter().map(|family| family.as_str()).collect();
        let message = format!(
            "{key} cannot reach the cluster {}, whose endpoints are {}; make this cluster or that \
             Service dual-stack",
            source.cluster,
            families.join(" and ")
        );
        Warning { reason: "WrongIPFamily", message }
    };
    let unlisted = (import_status.unlisted_ips > 0).then(|| {
        let message = format!(
            "{key} has {} more IP(s) than the installed CRD lets it list; use \
             --import-layout=single-ip, with the CRDs of this release",
            import_status.unlisted_ips
        );
        Warning { reason: "TooManyIPs", message }
    });
    import_status.unreachable.iter().map(unreachable).chain(unlisted).collect()
}
