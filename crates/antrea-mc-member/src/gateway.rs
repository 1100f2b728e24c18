//! Chooses the Node at which the cluster's tunnels end. It needs no leader.

use std::net::IpAddr;
use std::sync::Arc;

use antrea_mc_api::cluster_info::Gateway;
use anyhow::bail;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{self, NodeAddress, NodeCondition};
use mc_core::ObjectKey;
use mc_runtime::cache::{Cache, CacheError, Cached, Meta, Projection, Watch};
use mc_runtime::queue::{Action, Singleton};
use mc_runtime::writer::Change;
use mc_runtime::{Kind, Runtime};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::flags::Precedence;
use crate::member::Member;

const CANDIDATE: &str = "multicluster.antrea.io/gateway";
const GATEWAY_IP: &str = "multicluster.antrea.io/gateway-ip";

pub(crate) struct Election {
    member: Arc<Member>,
    pub nodes: Cache<Node>,
    ranges: Cache<ServiceRange>,
}

/// A Node that offers to be the gateway.
#[derive(Clone, PartialEq)]
pub(crate) struct Node {
    is_ready: bool,
    internal: Option<IpAddr>,
    external: Option<IpAddr>,
    annotated: Option<String>,
}

/// A Node that can be the gateway, with the addresses that its Gateway would have.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Candidate {
    name: String,
    gateway_ip: IpAddr,
    internal_ip: IpAddr,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct NodeBody {
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    addresses: Vec<NodeAddress>,
    conditions: Vec<NodeCondition>,
}

/// The first IPv4 range of a ServiceCIDR.
#[derive(Clone, PartialEq)]
struct ServiceRange(Option<IpNet>);

impl Projection for Node {
    type Body = NodeBody;
    type Index = ObjectKey;

    fn index(meta: &Meta) -> Vec<ObjectKey> {
        Vec::from_iter(
            meta.annotations
                .get(CANDIDATE)
                .filter(|value| !value.eq_ignore_ascii_case("false"))
                .map(|_| meta.key()),
        )
    }

    fn project(mut meta: Meta, NodeBody { status }: NodeBody) -> anyhow::Result<Self> {
        let address = |resource_kind| {
            status
                .addresses
                .iter()
                .filter(|it| it.type_ == resource_kind)
                .filter_map(|it| it.address.parse().ok())
                .min_by_key(IpAddr::is_ipv6)
        };
        Ok(Self {
            is_ready: status.conditions.iter().any(|it| it.type_ == "Ready" && it.status == "True"),
            internal: address("InternalIP"),
            external: address("ExternalIP"),
            annotated: meta.annotations.remove(GATEWAY_IP),
        })
    }
}

impl Projection for ServiceRange {
    type Body = Value;
    type Index = ObjectKey;

    fn project(_: Meta, object: Value) -> anyhow::Result<Self> {
        let ranges = Vec::<String>::deserialize(&object["spec"]["cidrs"]).unwrap_or_default();
        Ok(Self(
            ranges
                .iter()
                .filter_map(|range| range.parse().ok())
                .find(|range| matches!(range, IpNet::V4(_))),
        ))
    }
}

impl Node {
    fn candidate(&self, name: &str, precedence: Precedence) -> Option<Candidate> {
        let gateway_ip = match (&self.annotated, precedence) {
            (Some(annotated), _) => annotated.parse().ok(),
            (None, Precedence::Private) => self.internal,
            (None, Precedence::Public) => self.external,
        };
        self.is_ready.then_some(Candidate {
            name: name.to_owned(),
            gateway_ip: gateway_ip?,
            internal_ip: self.internal?,
        })
    }
}

pub(crate) fn set_up(runtime: &mut Runtime, member: &Arc<Member>) -> Arc<Election> {
    let ranges = Kind::foreign("Kubernetes 1.33", "networking.k8s.io", "ServiceCIDR", &["v1"]);
    let election = Arc::new(Election {
        member: Arc::clone(member),
        nodes: runtime.cache(Watch::of(Kind::built_in::<v1::Node>())),
        ranges: runtime.cache(Watch::of(ranges).named("kubernetes").optional()),
    });
    let queue = runtime.queue("gateway");
    let handle = queue.clone();
    let enqueue = move |_: &ObjectKey| handle.enqueue(Singleton);
    election.nodes.on_change(enqueue.clone());
    election.ranges.on_change(enqueue.clone());
    member.gateways.on_change(enqueue.clone());
    member.sets.on_change(enqueue);
    runtime.work(&queue, 1, Arc::clone(&election), Election::reconcile);
    election
}

impl Election {
    /// The Nodes that can be the gateway, sorted by name.
    pub(crate) fn candidates(&self) -> Result<Vec<Candidate>, CacheError> {
        let precedence = self.member.options.gateway_ip_precedence;
        Ok(self
            .nodes
            .all()?
            .iter()
            .filter_map(|node| node.candidate(&node.target.key.name, precedence))
            .collect())
    }

    async fn reconcile(self: Arc<Self>, _: Singleton) -> anyhow::Result<Action> {
        let Member { sets, gateways, writer, namespace, .. } = &*self.member;
        let Some(set) = sets.current()? else { return Ok(Action::AwaitChange) };
        if set.is_deleting && !self.member.is_told_to_leave(&set).await? {
            return Ok(Action::AwaitChange);
        }
        let (candidates, live) =
            (if set.is_deleting { Vec::new() } else { self.candidates()? }, gateways.all()?);
        let range =
            if candidates.is_empty() { String::new() } else { self.service_range(&live).await? };
        writer.apply_in_order(gateways, plan(&candidates, &live, &range, namespace)).await?;
        Ok(Action::AwaitChange)
    }

    async fn service_range(&self, live: &[Arc<Cached<Gateway>>]) -> anyhow::Result<String> {
        let Member { options, writer, imported, namespace, .. } = &*self.member;
        let known = options.service_cidr.or(self.ranges.all()?.pop().and_then(|range| range.0));
        if let Some(range) =
            known.or_else(|| live.iter().find_map(|gateway| gateway.service_cidr.parse().ok()))
        {
            return Ok(range.to_string());
        }
        // Before 1.33 an API server reveals the range only when it rejects a Service's address, and
        // a dry run cannot send that write.
        if writer.is_dry_run() {
            return Ok("(found out at run time)".to_owned());
        }
        let spec = json!({"clusterIP": "0.0.0.0", "ports": [{"port": 443}]});
        let probe = json!({"kind": "Service", "metadata": {"namespace": namespace, "name": "invalid-cluster-ip"}, "spec": spec});
        let refusal = writer
            .apply(&imported.services, Change::Create(probe))
            .await
            .err()
            .map(|error| error.to_string());
        match refusal.as_deref().and_then(range_in) {
            Some(range) => Ok(range.to_string()),
            None => bail!("cannot find out the range of ClusterIPs; set serviceCIDR"),
        }
    }
}

fn range_in(refusal: &str) -> Option<IpNet> {
    refusal.split_once("valid IPs is ")?.1.split([' ', ',', ']']).next()?.parse().ok()
}

/// The Antrea agent takes the first Gateway that it sees, so the old one goes before a new one comes.
fn plan(
    candidates: &[Candidate],
    live: &[Arc<Cached<Gateway>>],
    range: &str,
    namespace: &str,
) -> Vec<Change> {
    let gateway_of = |candidate: &Candidate| {
        live.iter().find(|gateway| gateway.target.key.name == candidate.name)
    };
    let chosen =
        candidates.iter().find(|candidate| gateway_of(candidate).is_some()).or(candidates.first());
    let others = live
        .iter()
        .filter(|gateway| chosen.is_none_or(|chosen| chosen.name != gateway.target.key.name));
    let mut changes = Vec::from_iter(others.map(|gateway| Change::Delete(gateway.target.clone())));
    let Some(chosen) = chosen else { return changes };
    let wanted = [chosen.gateway_ip.to_string(), chosen.internal_ip.to_string(), range.to_owned()];
    let mut fields = Value::from_iter(
        ["gatewayIP", "internalIP", "serviceCIDR"].into_iter().zip(wanted.clone()),
    );
    match gateway_of(chosen) {
        Some(live)
            if [&live.gateway_ip, &live.internal_ip, &live.service_cidr] == wanted.each_ref() => {}
        Some(live) => changes.push(Change::Patch(live.target.clone(), fields)),
        None => {
            (fields["kind"], fields["metadata"]) =
                ("Gateway".into(), json!({"namespace": namespace, "name": chosen.name}));
            changes.push(Change::Create(fields));
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_candidate_is_ready_and_has_the_address_that_is_asked_for() {
        let addresses = [("InternalIP", "10.0.0.1"), ("InternalIP", "fd00::1")]
            .map(|(resource_kind, address)| json!({"type": resource_kind, "address": address}));
        let body = json!({"status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]}});
        let node = Node::project(Meta::default(), serde_json::from_value(body).unwrap()).unwrap();
        let ip = |node: &Node, precedence| {
            node.candidate("n", precedence).map(|it| it.gateway_ip.to_string())
        };
        assert_eq!(
            [ip(&node, Precedence::Private), ip(&node, Precedence::Public)],
            [Some("10.0.0.1".to_owned()), None]
        );
        let annotated = |text: &str| Node { annotated: Some(text.to_owned()), ..node.clone() };
        assert_eq!(
            [
                ip(&annotated("192.0.2.1"), Precedence::Public),
                ip(&annotated("junk"), Precedence::Private)
            ],
            [Some("192.0.2.1".to_owned()), None]
        );
        assert_eq!(ip(&Node { is_ready: false, ..node.clone() }, Precedence::Private), None);
    }

    #[test]
    fn an_old_api_server_names_the_range_in_its_refusal() {
        assert_eq!(
            range_in("not in the valid range. The range of valid IPs is 10.96.0.0/12"),
            "10.96.0.0/12".parse().ok()
        );
        assert_eq!(range_in("the provided network does not match the current range"), None);
    }
}
