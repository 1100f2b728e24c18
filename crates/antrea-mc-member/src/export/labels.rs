//! Exports each distinct set of Namespace and Pod labels, for the leader to number.

use std::collections::BTreeMap;
use std::sync::Arc;

use antrea_mc_api::exchange::{ResourceKind, Subject};
use antrea_mc_api::{LAST_LABEL_ID, label};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1;
use mc_core::Warning;
use mc_runtime::cache::{Cache, Cached, IndexKey, Meta, ObjectVersion, Projection, Watch};
use mc_runtime::queue::{Action, Pending, Queue, Singleton};
use mc_runtime::writer::Change;
use mc_runtime::{Kind, Runtime};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::leader::{Export, Leader, withdrawal};
use crate::member::{Controller, Member, Namespace};
use crate::watched::ImportKey;

const WRITES_AT_ONCE: usize = 8;

/// The longest label identity to export, in bytes. A Namespace's labels are repeated for each set
/// of Pod labels in it, in every cluster.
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

/// A Pod is indexed by its Namespace and labels. Only the index is read, so nothing else is kept.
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
    // Listing a large cluster's Pods can take too long for the heartbeat to wait.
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
    fn subscribe(self: Arc<Self>, leader: &Leader) {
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

/// The label exports to create on the leader, and those to delete.
#[derive(Default)]
struct Plan {
    /// The labels to export, by the name of their export. Their JSON is made only when it is sent.
    missing: BTreeMap<String, String>,
    unused: Vec<Change>,
    /// The Namespaces with a label that is too long to export.
    too_long: BTreeMap<String, ObjectVersion>,
    /// A Namespace that has Pods and is not in the cache yet. Nothing is unused until it is.
    unknown_namespace: Option<String>,
}

fn plan(
    cluster: &str,
    pods: Vec<PodLabels>,
    namespaces: &[Arc<Cached<Namespace>>],
    exports: &[Arc<Cached<Export>>],
) -> Plan {
    let namespaces = BTreeMap::from_iter(namespaces.iter().map(|it| (&it.target.key.name, it)));
    let mut exported =
        BTreeMap::from_iter(exports.iter().map(|export| (&export.name, Some(export))));
    let mut plan = Plan::default();
    for PodLabels { namespace, labels: of_pod } in pods {
        let Some(found) = namespaces.get(&namespace) else {
            plan.unknown_namespace = Some(namespace);
            continue;
        };
        let label = label::normalised(&label::pairs(&found.labels), &of_pod);
        let name = format!("{cluster}-{}", label::hash(&label));
        match exported.get_mut(&name) {
            // An export that exists stays, however long its label is.
            Some(unused) => *unused = None,
            None if label.len() > LONGEST => {
                drop(plan.too_long.insert(namespace, found.target.clone()))
            }
            None => drop(plan.missing.insert(name, label)),
        }
    }
    if plan.unknown_namespace.is_none() {
        let unused = exported.into_values().flatten();
        let unused = unused.filter(|it| it.resource_kind() == Some(ResourceKind::LabelIdentity));
        plan.unused.extend(unused.filter_map(|export| withdrawal(export)));
    }
    plan
}

impl Exporter {
    async fn reconcile(self: Arc<Self>, _: Singleton) -> anyhow::Result<Action> {
        self.pods.synced().await;
        let Member { writer, namespaces, .. } = &*self.member;
        let Some(leader) = self.member.exporting_to() else { return Ok(Action::AwaitChange) };
        let (cluster, pods) = (&leader.route.cluster, self.pods.keys());
        let plan = plan(cluster, pods, &namespaces.all()?, &leader.exports.all()?);

        for namespace in plan.too_long.values() {
            let message = format!(
                "some of its Pods get no label identity, since their labels and its own come to \
                 more than {} KiB; remove some",
                LONGEST >> 10
            );
            writer
                .raise_event(namespaces, namespace, &Warning::new("LabelsTooLong", message))
                .await;
        }
        let creates =
            plan.missing.into_iter().map(|(name, label)| self.create(&leader, &name, &label));
        let mut writes = stream::iter(creates.chain(plan.unused))
            .map(|change| writer.apply(&leader.exports, change))
            .buffer_unordered(WRITES_AT_ONCE)
            .boxed();
        // A write that fails holds up no other.
        let mut outcome = plan.unknown_namespace.map_or(Ok(()), |namespace| {
            Err(Pending(format!("the Namespace {namespace} of a Pod is not known")).into())
        });
        while let Some(written) = writes.next().await {
            outcome = outcome.and(written.map(drop));
        }
        outcome.map(|()| Action::AwaitChange)
    }

    fn create(&self, leader: &Leader, name: &str, label: &str) -> Change {
        let subject = Subject {
            resource_kind: ResourceKind::LabelIdentity,
            namespace: String::new(),
            name: String::new(),
        };
        let payload = json!({"normalizedLabel": label});
        let mut export = leader.route.new_export(name, &subject, "labelIdentity", payload);
        // With this annotation, a leader that has lost the label's ID can assign the same one
        // again.
        let key = ImportKey::Label(label::hash(label));
        if let Ok(Some(identity)) = self.member.imported.identities.get(&key) {
            export["metadata"]["annotations"] = json!({LAST_LABEL_ID: identity.id.to_string()});
        }
        Change::Create(export)
    }
}
