//! Keeps the [`Record`] in a Lease, so that it outlives the process.

use anyhow::Context;
use k8s_openapi::api::coordination::v1::Lease;
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, Cached, Meta, Projection, Watch};
use mc_runtime::writer::Change;
use mc_runtime::{Kind, Runtime};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::leader::claim::Record;
use crate::member::Member;

const LEASE: &str = "antrea-mc-member-heartbeat";

/// The annotation that holds the record. `v1` is the version of its format.
const ANNOTATION: &str = "v1.antrea-mc-member/heartbeat";

pub(super) struct Records(Cache<Stored>);

/// A damaged record counts as none, which costs a wait and nothing else.
#[derive(Clone, PartialEq)]
pub(super) struct Stored(Option<Record>);

/// A record, with the Lease as it was last read or written.
pub(super) struct Draft {
    pub record: Record,
    lease: Option<Cached<Stored>>,
}

impl Projection for Stored {
    type Body = IgnoredAny;
    type Index = ObjectKey;

    fn project(meta: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self(meta.annotations.get(ANNOTATION).and_then(|text| serde_json::from_str(text).ok())))
    }
}

impl Records {
    pub(super) fn watch(runtime: &mut Runtime) -> Self {
        let watch = Watch::all("heartbeat", Kind::built_in::<Lease>());
        Self(runtime.cache(watch.namespace(runtime.namespace()).named(LEASE)))
    }

    /// Reads the record of the member `id`. The higher count wins, so `remembered` outranks an
    /// older record that a restore has put back.
    pub(super) async fn read(
        &self,
        member: &Member,
        id: &str,
        remembered: Option<&Record>,
    ) -> anyhow::Result<Draft> {
        let lease = self.0.fetch(&ObjectKey::new(&member.namespace, LEASE)).await?;
        let stored = lease.as_ref().and_then(|lease| lease.0.as_ref());
        let known = stored.into_iter().chain(remembered).filter(|record| record.member == id);
        let record = match known.max_by_key(|record| record.count) {
            Some(record) => record.clone(),
            None => {
                let system = member.namespaces.get(&ObjectKey::cluster_scoped("kube-system"))?;
                let origin =
                    system.context("there is no Namespace kube-system")?.target.uid.clone();
                Record { member: id.to_owned(), origin, ..Record::default() }
            }
        };
        Ok(Draft { record, lease })
    }

    pub(super) async fn write(&self, member: &Member, draft: &mut Draft) -> anyhow::Result<()> {
        let mut metadata = json!({"annotations": {ANNOTATION: json!(draft.record).to_string()}});
        let change = match &draft.lease {
            _ if member.writer.is_dry_run() => return Ok(()),
            Some(lease) if lease.0.as_ref() == Some(&draft.record) => return Ok(()),
            Some(lease) => Change::Patch(lease.target.clone(), json!({"metadata": metadata})),
            None => {
                metadata["namespace"] = json!(member.namespace);
                metadata["name"] = json!(LEASE);
                Change::Create(json!({"kind": "Lease", "metadata": metadata}))
            }
        };
        draft.lease = member.writer.apply(&self.0, change).await?;
        Ok(())
    }
}
