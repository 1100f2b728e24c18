//! All members have one Role here, so only these webhooks keep each to its own objects. A
//! ServiceAccount is tied to a member by an annotation.

use std::sync::Arc;

use antrea_mc_api::admission::{answer, check_cluster_set, hook, service_account, webhooks};
use antrea_mc_api::exchange::{
    ExchangeResource, FINALIZERS, Payload, ResourceKind, SOURCE_CLUSTER,
};
use antrea_mc_api::{CONTROLLER, TOUCHED, announce_name};
use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::ResourceExt;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionResponse, Operation};
use mc_core::ObjectKey;
use mc_runtime::cache::Meta;
use mc_runtime::queue::Queue;
use mc_runtime::webhook::{Request, Webhooks};
use serde::Deserialize;
use serde_json::json;

use crate::flags::Quota;
use crate::watched::{CLUSTER_ID, Caches, Index};

struct Guard {
    caches: Arc<Caches>,
    quota: Quota,
    /// The queue for announces whose heartbeat was refused.
    refusals: Queue<ObjectKey>,
}

enum Caller {
    Leader,
    Member(String),
    /// A ServiceAccount of this Namespace that is gone, though its token still works.
    Deleted,
    /// A ServiceAccount that is tied to no member, as all were before Antrea 2.7.
    Untied,
    /// A person, or a ServiceAccount of another Namespace.
    Outsider,
}

pub(crate) fn all(caches: &Arc<Caches>, quota: Quota, refusals: Queue<ObjectKey>) -> Webhooks {
    let guard = Arc::new(Guard { caches: Arc::clone(caches), quota, refusals });
    let prefix = format!("{}-", caches.namespace);
    let checking = |kind, check: fn(&Guard, &Request) -> Result<()>| {
        let guard = Arc::clone(&guard);
        hook(&prefix, false, kind, &["CREATE", "UPDATE", "DELETE"], move |request| {
            answer(request, check(&guard, request))
        })
    };
    let hooks = vec![
        checking("clusterset", Guard::cluster_set),
        checking("memberclusterannounce", Guard::announce),
        checking("resourceexport", Guard::export),
        hook(&prefix, true, "resourceexport", &["CREATE", "UPDATE"], complete_policy),
    ];
    webhooks("antrea-mc-leader-webhook-certs", hooks)
}

impl Guard {
    fn caller(&self, request: &Request) -> Result<Caller> {
        let Some((namespace, name)) =
            service_account(request).filter(|(namespace, _)| *namespace == self.caches.namespace)
        else {
            return Ok(Caller::Outsider);
        };
        Ok(
            match self
                .caches
                .accounts
                .get(&ObjectKey::new(namespace, name))?
                .map(|account| account.0.clone())
            {
                _ if name == CONTROLLER && request.operation != Operation::Create => Caller::Leader,
                None => Caller::Deleted,
                Some(None) => Caller::Untied,
                Some(Some(member)) if member.is_empty() => {
                    bail!("the annotation {CLUSTER_ID} of the ServiceAccount {name} is empty")
                }
                Some(Some(member)) => Caller::Member(member),
            },
        )
    }

    fn cluster_set(&self, request: &Request) -> Result<()> {
        if request.operation == Operation::Delete {
            let members = Vec::from_iter(
                self.caches.announces.all()?.iter().map(|announce| announce.cluster.clone()),
            );
            ensure!(members.is_empty(), "it still has members: {}", members.join(", "));
        }
        check_cluster_set(request, &self.caches.sets)
    }

    fn announce(&self, request: &Request) -> Result<()> {
        let outcome = self.check_announce(request);
        let stamp = |announce: &DynamicObject| announce.annotations().get(TOUCHED).cloned();
        let stamps = request.old_object.as_ref().map(stamp).zip(request.object.as_ref().map(stamp));
        if outcome.is_err() && !request.dry_run && stamps.is_some_and(|(old, new)| old != new) {
            self.refusals.enqueue(ObjectKey::new(&self.caches.namespace, &request.name));
        }
        outcome
    }

    fn is_tied(&self, member: &str) -> Result<bool> {
        Ok(self.caches.accounts.all()?.iter().any(|account| account.0.as_deref() == Some(member)))
    }

    fn check_announce(&self, request: &Request) -> Result<()> {
        let ids = |announce: &DynamicObject| {
            ["clusterID", "clusterSetID", "leaderClusterID"]
                .map(|id| announce.data[id].as_str().unwrap_or_default().to_owned())
        };
        let (old, new) = (request.old_object.as_ref().map(ids), request.object.as_ref().map(ids));
        let [member, set, leader] =
            new.as_ref().or(old.as_ref()).context("the request has no object")?;
        match self.caller(request)? {
            Caller::Leader => {}
            Caller::Member(caller) if caller == *member => {}
            // An untied token may write any export, here as in Antrea. Allowing its updates keeps a
            // member's heartbeat going while the member moves to a token of its own.
            Caller::Untied
                if request.operation == Operation::Update || !self.is_tied(member)? => {}
            Caller::Deleted | Caller::Outsider if request.operation == Operation::Delete => {}
            _ => bail!(
                "only a ServiceAccount of this Namespace with the annotation {CLUSTER_ID}={member} may speak for {member}"
            ),
        }
        ensure!(old.is_none() || new.is_none() || old == new, "its three IDs cannot change");
        if old.is_some() {
            return Ok(());
        }
        let ours = self.caches.sets.current()?.context("the leader has no ClusterSet")?;
        ensure!(
            ours.target.key.name == *set,
            "the ClusterSet here is {}, not {set}",
            ours.target.key.name
        );
        ensure!(
            ours.spec.leader_id() == leader,
            "the leader here is {}, not {leader}",
            ours.spec.leader_id()
        );
        ensure!(
            request.name == announce_name(member),
            "it must be named {}",
            announce_name(member)
        );
        let extends = |long: &str, short: &str| {
            long.strip_prefix(short).is_some_and(|rest| rest.starts_with('-'))
        };
        let accounts = self.caches.accounts.all()?;
        match accounts
            .iter()
            .filter_map(|account| account.0.as_ref())
            .find(|other| extends(other, member) || extends(member, other))
        {
            Some(other) => bail!(
                "the exports of {member} and {other} could have the same names; give one another ID"
            ),
            None => Ok(()),
        }
    }

    fn export(&self, request: &Request) -> Result<()> {
        let old = request.old_object.as_ref().map(resource).transpose()?;
        let member = match self.caller(request)? {
            Caller::Member(member) => member,
            Caller::Deleted
                if request.operation == Operation::Delete
                    && old.as_ref().is_some_and(|old| old.is_deleting) =>
            {
                return Ok(());
            }
            Caller::Deleted => bail!("the caller's ServiceAccount does not exist"),
            Caller::Leader | Caller::Untied | Caller::Outsider => return Ok(()),
        };
        ensure!(
            old.as_ref().is_none_or(|old| old.cluster == member),
            "{member} may not touch an export that is not its own"
        );
        let Some(new) = &request.object else { return Ok(()) };
        let new = check_export(&member, old.as_ref(), new)?;
        self.check_quota(&new, old.as_ref())
    }

    /// Enforces the member's quota. An update that does not grow the export is always allowed.
    fn check_quota(&self, new: &ExchangeResource, old: Option<&ExchangeResource>) -> Result<()> {
        let (exports, quota) = (&self.caches.exports, self.quota.member_quota);
        let fits_beside = |others: usize| others + new.cost() <= quota.saturating_mul(1 << 20);
        // The sum over all members is at hand, and that over one takes as long as it has exports.
        // A read fails until the cache is synced, and until then the sum is too low.
        let is_synced = exports.named(&ObjectKey::new(&self.caches.namespace, &new.name)).is_ok();
        if old.is_some_and(|old| new.cost() <= old.cost())
            || is_synced && fits_beside(exports.weight())
        {
            return Ok(());
        }
        let own = exports.list(&Index::Member(new.cluster.clone()))?;
        ensure!(
            fits_beside(own.iter().filter(|it| it.name != new.name).map(|it| it.cost()).sum()),
            "the exports of {} would take more than {quota} MiB of memory; export less, or raise the \
             leader's --member-quota together with every operator's memory limit",
            new.cluster
        );
        Ok(())
    }
}

fn resource(export: &DynamicObject) -> Result<ExchangeResource> {
    Ok(ExchangeResource::new(
        Meta::deserialize(json!(export.metadata))?,
        serde_json::from_str(&export.data.to_string())?,
    ))
}

fn check_export(
    member: &str,
    old: Option<&ExchangeResource>,
    object: &DynamicObject,
) -> Result<ExchangeResource> {
    let new = resource(object)?;
    let subject = new.subject.as_ref().filter(|subject| {
        subject.resource_kind != ResourceKind::Policy
            && object.data["spec"]["kind"] == subject.resource_kind.exported_as()
    });
    let subject = subject.context("a member may not export that kind")?;
    ensure!(
        object.data["spec"].get("clusterNetworkPolicy").is_none(),
        "a member may not export a policy"
    );
    ensure!(new.cluster == member, "spec.clusterID must be {member}");
    match new.payload.as_ref().map_err(|mistake| anyhow!("{mistake}"))? {
        Payload::ClusterInfo(info) => {
            ensure!(info.cluster == member, "spec.clusterInfo.clusterID must be {member}")
        }
        Payload::Service(_) | Payload::Endpoints(_) => ensure!(
            old.is_none_or(|old| old.subject == new.subject),
            "its kind, namespace and name cannot change"
        ),
        _ => {}
    }
    let name = new.export_name().unwrap_or_default();
    ensure!(new.name == name, "it must be named {name}");
    let labels = [
        (SOURCE_CLUSTER, member),
        ("sourceKind", subject.resource_kind.exported_as()),
        ("sourceNamespace", &subject.namespace),
        ("sourceName", &subject.name),
    ];
    for (label, value) in &labels[..if matches!(
        subject.resource_kind,
        ResourceKind::Service | ResourceKind::Endpoints
    ) {
        4
    } else {
        2
    }] {
        // Before Antrea 2.7 a ClusterInfo's export had no labels.
        let is_optional = subject.resource_kind == ResourceKind::ClusterInfo;
        ensure!(
            object.labels().get(*label).map_or(is_optional, |has| has == value),
            "it must have the label {label}={value}"
        );
    }
    let is_held = |export: &ExchangeResource| {
        export.finalizers.iter().any(|finalizer| FINALIZERS.contains(&finalizer.as_str()))
    };
    ensure!(
        is_held(&new) || !old.map_or(subject.resource_kind != ResourceKind::LabelIdentity, is_held),
        "it must have the finalizer {}",
        FINALIZERS[0]
    );
    Ok(new)
}

/// Adds the labels and the finalizer to a policy's export, which an administrator writes by hand.
fn complete_policy(request: &Request) -> AdmissionResponse {
    let response = AdmissionResponse::from(request);
    let Some(mut export) = request
        .object
        .clone()
        .filter(|export| export.data["spec"]["clusterNetworkPolicy"].is_object())
    else {
        return response;
    };
    let before = json!(export);
    let name =
        mc_core::names::shorten(export.data["spec"]["name"].as_str().unwrap_or_default(), 63);
    let labels = [
        ("sourceKind", ResourceKind::Policy.exported_as()),
        ("sourceName", &name),
        ("sourceNamespace", ""),
    ];
    export.labels_mut().extend(labels.map(|(label, value)| (label.to_owned(), value.to_owned())));
    if export.metadata.deletion_timestamp.is_none()
        && !export.finalizers().iter().any(|finalizer| FINALIZERS.contains(&finalizer.as_str()))
    {
        export.finalizers_mut().push(FINALIZERS[0].to_owned());
    }
    response.clone().with_patch(json_patch::diff(&before, &json!(export))).unwrap_or(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_members_export() {
        let export = |name: &str, kind: &str, field: &str, payload| {
            let labels = json!({SOURCE_CLUSTER: "east", "sourceKind": kind, "sourceNamespace": "app", "sourceName": "web"});
            json!({
                "apiVersion": "multicluster.crd.antrea.io/v1alpha1", "kind": "ResourceExport",
                "metadata": {"name": name, "labels": labels, "finalizers": [FINALIZERS[0]]},
                "spec": {"clusterID": "east", "kind": kind, "namespace": "app", "name": "web", field: payload},
            })
        };
        let ports = json!([{"name": "http", "port": 80, "protocol": "TCP"}]);
        let info = json!({"clusterID": "east", "serviceCIDR": "10.96.0.0/16", "gatewayInfos": [{"gatewayIP": "10.0.0.1"}], "podCIDRs": ["10.1.0.0/16"]});
        let samples = [
            export(
                "east-app-web-service",
                "Service",
                "service",
                json!({"serviceSpec": {"ports": ports}}),
            ),
            export(
                "east-app-web-endpoints",
                "Endpoints",
                "endpoints",
                json!({"subsets": [{"addresses": [{"ip": "10.1.0.1"}], "ports": ports}]}),
            ),
            export("east-clusterinfo", "ClusterInfo", "clusterInfo", info),
            export(
                "east-84f96bdf70fe8425",
                "LabelIdentity",
                "labelIdentity",
                json!({"normalizedLabel": "ns:kubernetes.io/metadata.name=test-ns&pod:purpose=test"}),
            ),
            export(
                "iso",
                "AntreaClusterNetworkPolicy",
                "clusterNetworkPolicy",
                json!({"priority": 1}),
            ),
        ];
        mc_fuzz::json(&samples, |object| {
            let kinds = json!({"group": "", "version": "", "kind": "", "resource": ""});
            let request = json!({"uid": "", "kind": kinds, "resource": kinds, "name": "", "operation": "CREATE", "userInfo": {}, "object": object});
            let Ok(request) = Request::deserialize(request) else { return false };
            assert!(complete_policy(&request).allowed);
            let Some(export) = &request.object else { return false };
            assert!(check_export("west", None, export).is_err(), "it may speak for east");
            check_export("east", None, export).is_ok()
        });
    }
}
