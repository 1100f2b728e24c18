//! Mirrors the Gateway into this member's ClusterInfo export.

use std::sync::Arc;

use antrea_mc_api::cluster_info::ClusterInfo;
use antrea_mc_api::exchange::{Payload, ResourceKind, Subject};
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::cache::Cached;
use mc_runtime::queue::{Action, Queue, Singleton};
use mc_runtime::writer::Change;
use serde_json::json;

use crate::gateway::Election;
use crate::leader::{Export, Leader, Route, withdrawal};
use crate::member::{Controller, Member};

struct Exporter {
    member: Arc<Member>,
    election: Arc<Election>,
    queue: Queue<Singleton>,
}

pub(crate) fn set_up(
    runtime: &mut Runtime,
    member: &Arc<Member>,
    election: Arc<Election>,
) -> Arc<dyn Controller> {
    let exporter = Arc::new(Exporter {
        member: Arc::clone(member),
        election,
        queue: runtime.queue("cluster-info"),
    });
    let this = Arc::clone(&exporter);
    let enqueue = move |_: &ObjectKey| this.enqueue_all();
    member.gateways.on_change(enqueue.clone());
    exporter.election.nodes.on_change(enqueue);
    runtime.work(&exporter.queue, 1, Arc::clone(&exporter), Exporter::reconcile);
    exporter
}

impl Controller for Exporter {
    fn subscribe(self: Arc<Self>, leader: &Leader) {
        leader.cluster_info.on_change(move |_| self.enqueue_all());
    }

    fn enqueue_all(&self) {
        self.queue.enqueue(Singleton);
    }
}

impl Exporter {
    async fn reconcile(self: Arc<Self>, _: Singleton) -> anyhow::Result<Action> {
        let Member { gateways, writer, options, namespace, .. } = &*self.member;
        let Some(leader) = self.member.exporting_to() else { return Ok(Action::AwaitChange) };
        let current = leader.cluster_info.all()?.pop();
        let change = match gateways.all()?.first() {
            Some(gateway) => {
                let info = gateway.cluster_info(&leader.route.cluster, &options.pod_cidrs);
                plan(&leader.route, namespace, info, current.as_deref())
            }
            // Withdraw only if no Node can be the gateway. During a failover the other members are
            // better off with the old Gateway than with none.
            None if self.election.candidates().is_ok_and(|all| all.is_empty()) => {
                current.as_deref().and_then(withdrawal)
            }
            None => None,
        };
        writer.apply_in_order(&leader.cluster_info, Vec::from_iter(change)).await?;
        Ok(Action::AwaitChange)
    }
}

/// `namespace` is the member's own.
fn plan(
    route: &Route,
    namespace: &str,
    info: ClusterInfo,
    current: Option<&Cached<Export>>,
) -> Option<Change> {
    let subject = Subject {
        resource_kind: ResourceKind::ClusterInfo,
        namespace: namespace.to_owned(),
        name: route.cluster.clone(),
    };
    let name = format!("{}-clusterinfo", route.cluster);
    let export = route.new_export(&name, &subject, "clusterInfo", json!(info));
    let Some(current) = current else { return Some(Change::Create(export)) };
    let patch = json!({
        "metadata": {"labels": export["metadata"]["labels"]},
        "spec": {"clusterInfo": info.merge_patch()},
    });
    let is_current = current.is_labelled && current.carries(&Payload::ClusterInfo(info.into()));
    (!is_current && !current.is_deleting).then(|| Change::Patch(current.target.clone(), patch))
}
