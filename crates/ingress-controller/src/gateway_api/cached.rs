//! The cached form of the Gateway API's objects.

use mc_core::ObjectKey;
use mc_runtime::cache::{Meta, Projection};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::listeners::Listener;
use super::routes::VISIBILITY_LABEL;
use super::trial::TRIAL;
use super::warm_up::WARM_UP_LABEL;
use crate::api::{CLASS_ANNOTATION, Class, INGRESS_ANNOTATION, Visibility};
use crate::children::{ChildIndex, Digests, knative_owner, leniently, owned_by};

/// The most bytes of a gateway's message that are kept.
const LONGEST_MESSAGE: usize = 1024;

/// Any Gateway, since `config-gateway` may come to name it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Gateway {
    pub listeners: Vec<Listener>,
    /// Whether it takes ListenerSets from other namespaces.
    pub allows_listener_sets: bool,
    /// Its first address: an IP or a host name.
    pub address: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct GatewayBody {
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl Projection for Gateway {
    type Body = GatewayBody;
    type Index = ObjectKey;

    fn project(meta: Meta, GatewayBody { spec, status }: GatewayBody) -> anyhow::Result<Self> {
        let listeners = spec["listeners"].as_array().into_iter().flatten();
        let from = spec["allowedListeners"]["namespaces"]["from"].as_str();
        Ok(Self {
            listeners: listeners.map(|it| Listener::read(it, &meta.namespace)).collect(),
            allows_listener_sets: matches!(from, Some("All" | "Selector")),
            address: status["addresses"][0]["value"].as_str().map(str::to_owned),
        })
    }
}

/// An HTTPRoute, a ReferenceGrant or a ListenerSet of an Ingress, which it is indexed by.
#[derive(Clone, PartialEq)]
pub(crate) struct CachedChild {
    digests: Digests,
    pub has_owner: bool,
    pub is_warm_up: bool,
    /// A [trial route](super::Route::trial) counts as a warm-up route too.
    pub is_trial: bool,
    pub side: Visibility,
    /// The Services that an HTTPRoute sends requests to, with their ports.
    pub backends: Box<[(ObjectKey, i32)]>,
    pub verdict: Verdict,
    /// The Secret that a ReferenceGrant is for.
    pub secret: Option<Box<ObjectKey>>,
}

/// What the gateway says of an HTTPRoute's current generation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verdict {
    Pending,
    Accepted,
    Refused { reason: Box<str>, message: Box<str> },
}

#[derive(Deserialize)]
pub(crate) struct ChildBody {
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec<'a> {
    #[serde(borrow)]
    hostnames: Vec<&'a str>,
    rules: Vec<Rule>,
    #[serde(borrow)]
    listeners: Vec<SetListener<'a>>,
    to: Vec<Granted>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Granted {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SetListener<'a> {
    hostname: &'a str,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    backend_refs: Vec<BackendRef>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BackendRef {
    namespace: Option<String>,
    name: String,
    port: i32,
    weight: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status<'a> {
    #[serde(borrow)]
    parents: Vec<Parent<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Parent<'a> {
    #[serde(borrow)]
    parent_ref: &'a RawValue,
    #[serde(default)]
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    message: String,
    observed_generation: Option<i64>,
}

impl Status<'_> {
    fn verdict(&self, generation: Option<i64>) -> Verdict {
        let all = self.parents.iter().flat_map(|parent| {
            let is_current = |it: &&Condition| it.observed_generation.or(generation) == generation;
            parent.conditions.iter().filter(is_current).map(|it| (parent.parent_ref.get(), it))
        });
        let accepts = |it: &Condition| it.kind == "Accepted" && it.status == "True";
        // Some gateways have an entry for each listener, and one that accepts the route is enough.
        let is_accepted_by = |parent| all.clone().any(|(other, it)| other == parent && accepts(it));
        let refusal = all.clone().find(|&(parent, it)| {
            let counts =
                it.kind == "ResolvedRefs" || it.kind == "Accepted" && !is_accepted_by(parent);
            counts && it.status == "False"
        });
        match refusal {
            Some((_, Condition { kind, reason, message, .. })) => {
                let message = &message[..message.floor_char_boundary(LONGEST_MESSAGE)];
                let message = format!("{kind}=False, {reason}. {message}");
                Verdict::Refused { reason: reason.as_str().into(), message: message.trim().into() }
            }
            None if all.clone().any(|(_, it)| accepts(it)) => Verdict::Accepted,
            None => Verdict::Pending,
        }
    }
}

impl CachedChild {
    /// Whether it is a route for a cluster-local host.
    pub(crate) fn is_private(&self) -> bool {
        self.side == Visibility::ClusterLocal && !self.is_trial
    }
}

impl AsRef<Digests> for CachedChild {
    fn as_ref(&self) -> &Digests {
        &self.digests
    }
}

impl Projection for CachedChild {
    type Body = ChildBody;
    type Index = ChildIndex;

    fn index(meta: &Meta) -> Vec<ChildIndex> {
        let class = meta.annotations.get(CLASS_ANNOTATION);
        let named = meta.annotations.get(INGRESS_ANNOTATION).and_then(|key| key.split_once('/'));
        let named =
            named.map(|(namespace, name)| owned_by("Ingress", &ObjectKey::new(namespace, name)));
        let owner = knative_owner(meta, |_| false).or(named);
        Vec::from_iter(
            owner.filter(|_| class.is_none_or(|it| it == Class::GatewayApi.annotation())),
        )
    }

    fn project(meta: Meta, body: ChildBody) -> anyhow::Result<Self> {
        let Spec { mut hostnames, rules, listeners, to } = leniently(body.spec.as_deref());
        hostnames.extend(listeners.iter().map(|listener| listener.hostname));
        let refs = rules.into_iter().flat_map(|rule| rule.backend_refs);
        let mut backends = Vec::from_iter(refs.filter(|it| it.weight != Some(0)).map(|it| {
            (ObjectKey::new(it.namespace.as_ref().unwrap_or(&meta.namespace), it.name), it.port)
        }));
        backends.sort_unstable();
        backends.dedup();
        Ok(Self {
            digests: Digests::of(&meta, body.spec.as_deref(), hostnames),
            has_owner: meta.controller().is_some(),
            is_warm_up: meta.labels.contains_key(WARM_UP_LABEL),
            is_trial: meta.labels.get(WARM_UP_LABEL).is_some_and(|it| it == TRIAL),
            side: match meta.labels.get(VISIBILITY_LABEL).is_some_and(|it| !it.is_empty()) {
                true => Visibility::ClusterLocal,
                false => Visibility::Public,
            },
            backends: backends.into(),
            secret: to.first().map(|it| ObjectKey::new(&meta.namespace, &it.name).into()),
            verdict: leniently::<Status>(body.status.as_deref()).verdict(meta.generation),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_counts_if_it_is_current_and_no_listener_of_that_parent_accepts() {
        let entry = |parent, kind, status, generation| {
            let condition = json!({"type": kind, "status": status, "reason": "Why", "observedGeneration": generation});
            json!({"parentRef": {"name": parent}, "conditions": [condition]})
        };
        let accepted = || entry("a", "Accepted", "True", 2);
        for (parents, expected) in [
            (vec![], "Pending"),
            (vec![entry("a", "Accepted", "True", 1)], "Pending"),
            (vec![accepted(), entry("b", "Accepted", "False", 1)], "Accepted"),
            (vec![accepted(), entry("a", "Accepted", "False", 2)], "Accepted"),
            (vec![accepted(), entry("b", "Accepted", "False", 2)], "Accepted=False, Why."),
            (vec![accepted(), entry("a", "ResolvedRefs", "False", 2)], "ResolvedRefs=False, Why."),
        ] {
            let text = json!({"parents": parents}).to_string();
            let verdict = match serde_json::from_str::<Status>(&text).unwrap().verdict(Some(2)) {
                Verdict::Refused { message, .. } => message.into(),
                other => format!("{other:?}"),
            };
            assert_eq!(verdict, expected, "{text}");
        }
    }
}
