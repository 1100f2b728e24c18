//! Tells a withdrawn export from one that went with its CRD or Namespace. Those take their objects
//! one by one, so following them would shrink each import before the members can see a loss.

use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::jiff::Timestamp;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Meta, Presence, Projection, Watch};
use mc_runtime::{Kind, Runtime};
use serde::de::IgnoredAny;

const CRD: &str = "resourceexports.multicluster.crd.antrea.io";

/// How long the members get to export again once the CRD is back.
const CATCHING_UP: Duration = Duration::from_secs(60);

pub(super) struct Withdrawals {
    namespace: ObjectKey,
    namespaces: Cache<Presence>,
    crds: Cache<Crd>,
}

#[derive(Clone, PartialEq)]
struct Crd {
    /// `None` while it is being deleted.
    installed: Option<Timestamp>,
}

impl Withdrawals {
    pub(super) fn new(runtime: &Runtime, namespace: &str) -> Self {
        Self {
            namespace: ObjectKey::cluster_scoped(namespace),
            namespaces: runtime.reader(Watch::of(Kind::built_in::<Namespace>())),
            crds: runtime.reader(Watch::of(Kind::built_in::<CustomResourceDefinition>())),
        }
    }

    /// Why an import that was `created` then must not lose an exporter now. It reads live, since a
    /// watch may lag behind that of the exports.
    pub(super) async fn doubt(&self, created: Option<Timestamp>) -> anyhow::Result<Option<String>> {
        let crd = ObjectKey::cluster_scoped(CRD);
        let (namespace, crd) =
            tokio::try_join!(self.namespaces.fetch(&self.namespace), self.crds.fetch(&crd))?;
        if namespace.is_none_or(|it| it.is_terminating) {
            return Ok(Some(format!("the Namespace {} is being deleted", self.namespace.name)));
        }
        Ok(match crd.and_then(|it| it.installed) {
            None => Some(format!("the CRD {CRD} is being deleted")),
            Some(installed) => is_catching_up(created, installed, Timestamp::now())
                .then(|| format!("the CRD {CRD} is new, and members may still export again")),
        })
    }
}

fn is_catching_up(import: Option<Timestamp>, crd: Timestamp, now: Timestamp) -> bool {
    import.is_some_and(|import| import < crd)
        && now.duration_since(crd).unsigned_abs() < CATCHING_UP
}

impl Projection for Crd {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        let created = meta.creation_timestamp.map(|time| time.0);
        Ok(Self { installed: created.filter(|_| meta.deletion_timestamp.is_none()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_import_that_is_older_than_a_new_crd_waits() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (import, now, expected) in [(90, 110, true), (90, 160, false), (101, 110, false)] {
            assert_eq!(is_catching_up(Some(at(import)), at(100), at(now)), expected);
        }
    }
}
