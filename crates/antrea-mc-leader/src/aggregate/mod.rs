//! Aggregates exports into imports, and reports the outcome in each export's status.

mod ids;
mod plan;
mod service;
mod withdrawals;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use antrea_mc_api::announce_name;
use antrea_mc_api::budget::Budget;
use antrea_mc_api::condition::{ClusterStatus, Condition};
use antrea_mc_api::exchange::{FINALIZERS, Payload, ResourceKind, SILENT, Subject};
use k8s_openapi::jiff::Timestamp;
use mc_core::conditions::Transition;
use mc_core::patch::difference;
use mc_core::{ObjectKey, Warning};
use mc_runtime::Runtime;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, Pending, Queue};
use mc_runtime::writer::{Change, Writer, is_too_large};
use serde_json::{Value, json};
use tracing::warn;

use self::ids::Ids;
use self::plan::{Aggregation, Sources, Wanted};
use self::withdrawals::Withdrawals;
use crate::heartbeats::Heartbeats;
use crate::watched::{Caches, Export, Group, Import, Index};

const WORKERS: usize = 16;

/// How often a withdrawal that is in doubt is looked at again.
const RECHECK: Duration = Duration::from_secs(15);

struct Aggregator {
    caches: Arc<Caches>,
    heartbeats: Arc<Heartbeats>,
    writer: Writer,
    withdrawals: Withdrawals,
    ids: Ids,
    budget: Budget,
    has_labels: bool,
}

/// Returns the queue of imports.
pub(crate) fn set_up(
    runtime: &mut Runtime,
    caches: &Arc<Caches>,
    heartbeats: &Arc<Heartbeats>,
    has_labels: bool,
) -> Queue<Group> {
    let queue = runtime.queue("fold");
    let handle = queue.clone();
    let enqueue = move |key: &Index| {
        if let Index::Group(group) = key {
            handle.enqueue(group.clone());
        }
    };
    caches.exports.on_change(enqueue.clone());
    caches.imports.on_change(enqueue);
    let aggregator = Aggregator {
        caches: Arc::clone(caches),
        heartbeats: Arc::clone(heartbeats),
        writer: runtime.writer().clone(),
        withdrawals: Withdrawals::new(runtime, &caches.namespace),
        ids: Ids::default(),
        budget: Budget::default(),
        has_labels,
    };
    runtime.work(&queue, WORKERS, Arc::new(aggregator), Aggregator::reconcile);
    queue
}

impl Aggregator {
    async fn reconcile(self: Arc<Self>, group: Group) -> anyhow::Result<Action> {
        let group = Index::Group(group);
        let (exports, imports) =
            (self.caches.exports.list(&group)?, self.caches.imports.list(&group)?);
        let [of_exports, of_imports] = [
            Vec::from_iter(exports.iter().map(|it| &it.0)),
            Vec::from_iter(imports.iter().map(|it| &it.0)),
        ];
        if !self.has_labels
            && of_exports
                .iter()
                .chain(&of_imports)
                .any(|it| it.resource_kind() == Some(ResourceKind::LabelIdentity))
        {
            return Ok(Action::AwaitChange);
        }
        let mut liveness = BTreeMap::new();
        for export in exports.iter().filter(|export| export.subsets().is_some()) {
            let key = ObjectKey::new(&self.caches.namespace, announce_name(&export.cluster));
            let its =
                self.caches.announces.get(&key)?.and_then(|it| self.heartbeats.of(&it).liveness);
            liveness.extend(its.map(|its| (export.cluster.clone(), its)));
        }
        let mut aggregate = plan::aggregate(&of_exports, &of_imports, &liveness);
        let mut action = Action::AwaitChange;
        if let Some(import) = imports.iter().find(|import| aggregate.withdraws_from(import))
            && let Some(why) = self.withdrawals.doubt(import.created).await?
        {
            warn!(import = import.name, "the import keeps the exports that it has lost: {why}");
            aggregate.imports =
                imports.iter().map(|it| (it.name.clone(), Wanted::AsItIs)).collect();
            action = Action::Requeue(RECHECK);
        }

        // In reverse name order, `-service` is written before `-endpoints`.
        for (name, wanted) in aggregate.imports.iter().rev() {
            let Wanted::With(subject, payload, members) = wanted else { continue };
            let live = imports.iter().find(|import| import.name == *name);
            let siblings = exports
                .iter()
                .filter(|export| export.resource_kind() == Some(subject.resource_kind));
            if live.is_none() && subject.resource_kind != ResourceKind::LabelIdentity {
                self.confirm(siblings.clone().map(|export| &**export)).await?;
            }
            let is_written = match payload {
                Payload::Endpoints(subsets) if subsets.check_size().is_err() => false,
                _ => {
                    match self.write(name, subject, payload, members, live.map(|it| &**it)).await {
                        Err(error) if is_too_large(&error) => false,
                        written => written.map(|()| true)?,
                    }
                }
            };
            if !is_written {
                if let Some((live, smaller)) =
                    live.and_then(|it| Some((it, without_withdrawn(it, payload)?)))
                {
                    self.write(name, subject, &smaller, members, Some(live)).await?;
                }
                let why = "together the members' endpoints are more than one object can hold, so the import is out of date";
                aggregate
                    .outcomes
                    .extend(siblings.map(|export| (export.name.clone(), Err(why.to_owned()))));
            }
        }
        for import in imports.iter().filter(|import| !aggregate.imports.contains_key(&import.name))
        {
            self.writer.apply(&self.caches.imports, Change::Delete(import.target.clone())).await?;
        }
        // A failed write to one member's export must not block the writes to the others.
        let export_changes = exports.iter().filter_map(|it| export_change(it, &aggregate));
        let export_changes = Vec::from_iter(export_changes);
        self.writer.apply_each(&self.caches.exports, export_changes).await.map(|()| action)
    }

    /// Checks with a live read that at least one of `exports` still exists. After a restore the
    /// imports may be relisted before the exports. An import built from a lost export would soon be
    /// deleted, and the members would take that for a withdrawal.
    async fn confirm(&self, exports: impl Iterator<Item = &Cached<Export>>) -> anyhow::Result<()> {
        for export in exports {
            let live = self.caches.exports.fetch(&export.target.key).await?;
            if live.is_some_and(|live| live.target.uid == export.target.uid) {
                return Ok(());
            }
        }
        Err(Pending("the exports that it was to be made from are gone".to_owned()).into())
    }

    async fn write(
        &self,
        name: &str,
        subject: &Subject,
        payload: &Payload,
        members: &Sources,
        mut live: Option<&Cached<Import>>,
    ) -> anyhow::Result<()> {
        let (imports, mut payload) = (&self.caches.imports, payload.clone());
        // antrea-controller ignores an update to a label's ID, so the import is recreated instead.
        if let Some(old) = live.filter(|live| !self.can_stay(live, subject)) {
            self.writer.apply(imports, Change::Delete(old.target.clone())).await?;
            live = None;
        }
        if let Payload::Label(_, id) = &mut payload {
            if live.is_some() {
                return Ok(());
            }
            *id = match ids::last_of(&self.caches, name)? {
                Some(last) => last,
                None => self.ids.next(&self.caches, &self.writer).await?,
            };
        }
        let _room = match &payload {
            Payload::Endpoints(subsets) => self.budget.reserve(subsets).await,
            _ => None,
        };
        let spec = || spec(&ObjectKey::new(&self.caches.namespace, name), subject, &payload);
        let change = match live {
            None => Some(Change::Create(
                json!({"kind": "ResourceImport", "metadata": {"namespace": self.caches.namespace, "name": name}, "spec": spec()}),
            )),
            Some(live) if live.payload.as_ref() == Ok(&payload) => None,
            Some(live) => {
                // A merge patch replaces a list whole, but must name each field that it removes.
                let old =
                    live.payload.as_ref().ok().filter(|old| !matches!(old, Payload::Endpoints(_)));
                let old =
                    old.map(|old| self::spec(&live.target.key, subject, old)).unwrap_or_default();
                difference(&old, &spec())
                    .map(|patch| Change::Patch(live.target.clone(), json!({"spec": patch})))
            }
        };
        let written = match change {
            Some(change) => self.writer.apply(imports, change).await?,
            None => None,
        };
        if let Some(import) = written.as_ref().filter(|it| {
            it.service().is_some()
                && it.payload.as_ref() != Ok(&payload)
                && !self.writer.is_dry_run()
        }) {
            let why = "the CRD of ResourceImports drops some of the Service's settings; upgrade it";
            self.writer.warn(imports, &import.target, &Warning::new("OutdatedCRD", why)).await;
        }
        if matches!(subject.resource_kind, ResourceKind::Service | ResourceKind::Endpoints)
            && let Some(change) =
                written.as_ref().or(live).and_then(|it| sources_change(it, members))
        {
            self.writer.apply(imports, change).await?;
        }
        Ok(())
    }

    /// Whether `import` can be kept for `subject`, or must be recreated. Antrea's controller can
    /// leave two labels with one ID; the first by name keeps it.
    fn can_stay(&self, import: &Import, subject: &Subject) -> bool {
        let is_first = |(_, id)| {
            self.caches
                .imports
                .list(&Index::LabelId(id))
                .is_ok_and(|all| all.first().is_none_or(|first| first.name == import.name))
        };
        match subject.resource_kind {
            ResourceKind::LabelIdentity => import.identity().is_ok_and(is_first),
            ResourceKind::ClusterInfo => import.resource_kind() == Some(subject.resource_kind),
            _ => import.subject.as_ref() == Some(subject),
        }
    }
}

/// The endpoints of `import` that are among the `wanted` ones, for when those do not all fit.
fn without_withdrawn(import: &Import, wanted: &Payload) -> Option<Payload> {
    let Payload::Endpoints(wanted) = wanted else { return None };
    let addresses = BTreeSet::from_iter(wanted.addresses());
    Some(Payload::Endpoints(import.subsets()?.only(|_, ip| addresses.contains(&ip))))
}

fn spec(import: &ObjectKey, subject: &Subject, payload: &Payload) -> Value {
    let (key, content) = match payload {
        Payload::Service(spec) => ("serviceImport", json!({"spec": spec.to_import()})),
        Payload::Endpoints(subsets) => {
            ("endpoints", Value::from_iter([("subsets", subsets.to_json())]))
        }
        Payload::ClusterInfo(info) => ("clusterinfo", json!(info)),
        Payload::Label(label, id) => ("labelIdentity", json!({"label": label, "id": id})),
        Payload::Policy(policy) => ("clusternetworkpolicy", policy.clone()),
    };
    let subject_name = if subject.resource_kind == ResourceKind::ClusterInfo {
        import.clone()
    } else {
        ObjectKey::new(&subject.namespace, &subject.name)
    };
    let subject_name = [("namespace", subject_name.namespace), ("name", subject_name.name)]
        .into_iter()
        .filter(|(_, text)| !text.is_empty());
    subject_name
        .map(|(field, text)| (field, text.into()))
        .chain([("kind", subject.resource_kind.imported_as().into()), (key, content)])
        .collect()
}

/// The change that records the `sources` of `import` in its status.
fn sources_change(import: &Cached<Import>, sources: &Sources) -> Option<Change> {
    let source = |(member, &is_silent): (&String, &bool)| {
        let condition =
            Condition::new("Succeeded", !is_silent, if is_silent { SILENT } else { "" }, "");
        ClusterStatus::new(member, [condition], &import.sources, Timestamp::now())
    };
    let statuses = Vec::from_iter(sources.iter().map(source));
    (statuses != import.sources)
        .then(|| Change::PatchStatus(import.target.clone(), json!({"clusterStatuses": statuses})))
}

/// The change that removes the finalizers of a deleted export, or records a live one's outcome.
fn export_change(export: &Cached<Export>, aggregate: &Aggregation) -> Option<Change> {
    let target = export.target.clone();
    if export.is_deleting {
        // With both finalizers, the removal of the first enqueues the key again.
        let remove = |ours| Change::finalizer(&target, &export.finalizers, ours, false);
        return FINALIZERS.into_iter().find_map(remove);
    }
    let condition = match aggregate.outcomes.get(&export.name)? {
        // Reporting plain success on a thousand labels would waste a thousand writes.
        Ok(())
            if export.conditions.is_empty()
                && matches!(
                    export.resource_kind(),
                    Some(ResourceKind::LabelIdentity | ResourceKind::ClusterInfo)
                ) =>
        {
            return None;
        }
        Ok(()) => Condition::new("Succeeded", true, "", ""),
        Err(why) => Condition::new("Failure", false, "ConvergeFailure", why),
    };
    let now = Timestamp::now();
    let mut conditions = vec![condition.in_place_of(&export.conditions, now)];
    // True or not, it tells the member that this leader carries more of a Service than its ports.
    if let Some(it) = aggregate.conflict.as_ref().filter(|_| export.service().is_some()) {
        let conflict = Condition::new(it.condition, it.is_true(), &it.reason, &it.message);
        conditions.push(conflict.replacing(&export.conditions, now));
    }
    (export.conditions != conditions).then(|| Change::conditions(&target, &conditions))
}
