//! Exports each distinct set of Namespace and Pod labels, for the leader to number.

use std::collections::BTreeMap;
use std::sync::Arc;

use antrea_mc_api::exchange::{ResourceKind, Subject};
use antrea_mc_api::{LAST_LABEL_ID, label};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1;
use mc_core::ObjectKey;
use mc_runtime::cache::IndexKey;
use mc_runtime::cache::{Cache, Meta, Projection, Watch};
use mc_runtime::queue::Singleton;
use mc_runtime::queue::{Action, Pending, Queue};
use mc_runtime::writer::Change;
use mc_runtime::{Kind, Runtime};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::leader::Leader;
use crate::member::{Controller, Member};
use crate::watched::ImportKey;

const WRITES_AT_ONCE: usize = 8;

/// In bytes. A Namespace's labels are repeated for each set of Pod labels in it, in every cluster.
const LONGEST: usize = 16 << 10;

struct Exporter {
    member: Arc<Member>,
    pods: Cache<Pod>,
    queue: Queue<Singleton>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct PodLabels {
    namespace: String,
    labels: String,
}

impl IndexKey for PodLabels {}

/// It is indexed by its Namespace and its labels, so the cache's keys are all that is read.
#[derive(Clone, PartialEq)]
struct Pod;

impl Projection for Pod {
    type Body = IgnoredAny;
    type Index = PodLabels;

    fn index(meta: &Meta) -> Vec<PodLabels> {
        vec![PodLabels { namespace: meta.namespace.clone(), labels: label::pairs(&meta.labels) }]
    }

    fn project(_: Meta, _: IgnoredAny) -> anyhow::Result<Self> {
        Ok(Self)
    }
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) -> Arc<dyn Controller> {
    // Listing a large cluster's Pods outlasts the leader's patience for a heartbeat.
    let pods = runtime.cache(Watch::of(Kind::built_in::<v1::Pod>()).metadata_only().non_blocking());
    let exporter =
        Arc::new(Exporter { member: Arc::clone(member), pods, queue: runtime.queue("labels") });
    let this = Arc::clone(&exporter);
    exporter.pods.on_change(move |_| this.enqueue_all());
    let this = Arc::clone(&exporter);
    member.namespaces.on_change(move |_| this.enqueue_all());
    runtime.work(&exporter.queue, 1, Arc::clone(&exporter), Exporter::reconcile);
    exporter
}

impl Controller for Exporter {
    fn follow(self: Arc<Self>, leader: &Leader) {
        leader.exports.on_change(move |key| {
            if key.as_name().is_some_and(|key| !key.name.ends_with("-endpoints")) {
                self.enqueue_all();
            }
        });
    }

    fn enqueue_all(&self) {
        self.queue.enqueue(Singleton);
    }
}

impl Exporter {
    async fn reconcile(self: Arc<Self>, _: Singleton) -> anyhow::Result<Action> {
        self.pods.synced().await;
        let Some(leader) = self.member.exporting_to() else { return Ok(Action::AwaitChange) };
        let (mut missing, mut unknown, mut too_long) = (BTreeMap::new(), None, BTreeMap::new());
        for PodLabels { namespace, labels: of_pod } in self.pods.keys() {
            let Some(found) = self.member.namespaces.get(&ObjectKey::cluster_scoped(&namespace))?
            else {
                unknown = Some(namespace);
                continue;
            };
            let label = label::normalised(&label::pairs(&found.labels), &of_pod);
            let name = format!("{}-{}", leader.route.cluster, label::hash(&label));
            // An export that exists stays, however long it is.
            let is_exported = leader.exports.has(&leader.export_key(&name));
            if label.len() > LONGEST && !is_exported {
                too_long.insert(namespace, found);
            } else {
                missing.insert(name, if is_exported { String::new() } else { label });
            }
        }
        let mut unused = leader.exports.all()?;
        unused.retain(|export| {
            export.resource_kind() == Some(ResourceKind::LabelIdentity)
                && missing.remove(&export.name).is_none()
                && !export.is_deleting
                && unknown.is_none()
        });

        let subject = Subject {
            resource_kind: ResourceKind::LabelIdentity,
            namespace: String::new(),
            name: String::new(),
        };
        let creates = missing.into_iter().map(|(name, label)| {
            let payload = json!({"normalizedLabel": label});
            let mut export = leader.new_export(&name, &subject, "labelIdentity", payload);
            // A leader that has lost the label's number can then give it back.
            let import_key = ImportKey::Label(label::hash(&label));
            if let Ok(Some(identity)) = self.member.imported.identities.get(&import_key) {
                export["metadata"]["annotations"] = json!({LAST_LABEL_ID: identity.id.to_string()});
            }
            Change::Create(export)
        });
        let deletes = unused.into_iter().map(|export| Change::Delete(export.target.clone()));
        let mut writes = stream::iter(creates.chain(deletes))
            .map(|change| self.member.writer.apply(&leader.exports, change))
            .buffer_unordered(WRITES_AT_ONCE)
            .boxed();
        for namespace in too_long.values() {
            let note = format!(
                "some of its Pods get no label identity, since their labels and its own come to \
                 more than {} KiB; remove some",
                LONGEST >> 10
            );
            let (writer, namespaces) = (&self.member.writer, &self.member.namespaces);
            writer.warn(namespaces, &namespace.target, "LabelsTooLong", &note).await;
        }
        // One that fails holds up no other.
        let mut outcome = unknown.map_or(Ok(()), |namespace| {
            Err(Pending(format!("the Namespace {namespace} of a Pod is not known")).into())
        });
        while let Some(written) = writes.next().await {
            outcome = outcome.and(written.map(drop));
        }
        outcome.map(|()| Action::AwaitChange)
    }
}
