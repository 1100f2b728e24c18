//! Mirrors the Gateway into this member's ClusterInfo export.

use std::sync::Arc;

use antrea_mc_api::cluster_info::{ClusterInfo, GatewayInfo};
use antrea_mc_api::exchange::{Payload, ResourceKind, Subject};
use mc_core::ObjectKey;
use mc_runtime::Runtime;
use mc_runtime::queue::Singleton;
use mc_runtime::queue::{Action, Queue};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use crate::gateway::Election;
use crate::leader::{Leader, withdraw};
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
    fn follow(self: Arc<Self>, leader: &Leader) {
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
        let (live, cluster) = (leader.cluster_info.all()?.pop(), &leader.route.cluster);
        let Some(gateway) = gateways.all()?.into_iter().next() else {
            // Between two Gateways the other members are better off with the old one than with none.
            if let Some(live) =
                live.filter(|_| self.election.candidates().is_ok_and(|all| all.is_empty()))
            {
                withdraw(writer, &leader.cluster_info, &live).await?;
            }
            return Ok(Action::AwaitChange);
        };
        let info = ClusterInfo {
            cluster: cluster.clone(),
            service_cidr: gateway.service_cidr.clone(),
            gateway_infos: vec![GatewayInfo { ip: gateway.gateway_ip.clone() }],
            pod_cidrs: options.pod_cidrs.iter().map(ToString::to_string).collect(),
            wire_guard: gateway.wire_guard.clone(),
        };
        let subject = Subject {
            resource_kind: ResourceKind::ClusterInfo,
            namespace: namespace.clone(),
            name: cluster.clone(),
        };
        let mut export = leader.new_export(
            &format!("{cluster}-clusterinfo"),
            &subject,
            "clusterInfo",
            json!(info),
        );
        let change = match live {
            None => Change::Create(export),
            Some(live)
                if live.is_deleting
                    || (live.is_labelled && live.carries(&Payload::ClusterInfo(info.into()))) =>
            {
                return Ok(Action::AwaitChange);
            }
            Some(live) => {
                let info = patch_for(export["spec"]["clusterInfo"].take());
                Change::Patch(
                    live.target.clone(),
                    json!({"metadata": {"labels": export["metadata"]["labels"]}, "spec": {"clusterInfo": info}}),
                )
            }
        };
        writer.apply(&leader.cluster_info, change).await?;
        Ok(Action::AwaitChange)
    }
}

/// The merge patch that turns any ClusterInfo into `info`.
pub(crate) fn patch_for(mut info: Value) -> Value {
    for optional in ["podCIDRs", "wireGuard"] {
        info[optional] = info[optional].take();
    }
    info
}
