//! A replicated Antrea ClusterNetworkPolicy. Its spec passes through as JSON.

use antrea_mc_api::exchange::{IMPORT_PREFIX, Payload, ResourceKind};
use mc_core::ObjectKey;
use mc_core::patch::difference;
use mc_runtime::cache::Cache;
use mc_runtime::queue::is_transient;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{Reconciliation, Tier};
use crate::watched::IMPORTED_POLICY;

impl Reconciliation<'_> {
    pub(super) async fn policy(&self, name: &str, tiers: &Cache<Tier>) -> anyhow::Result<()> {
        let policies = &self.member.imported.policies;
        let Some(import) = self.import(ResourceKind::Policy) else {
            return self.remove(policies, |policy| policy.is_ours).await;
        };
        let spec = match &import.payload {
            Ok(Payload::Policy(spec)) => spec,
            other => {
                return self.skip(import, other.as_ref().err().map_or("", String::as_str)).await;
            }
        };
        let (name, tier) = (format!("{IMPORT_PREFIX}{name}"), tier_of(spec));
        let change = match policies.get(&self.key)? {
            Some(live) if !live.is_ours => {
                return self.skip(import, &format!("it has a policy {name} of its own")).await;
            }
            _ if tiers.get(&ObjectKey::cluster_scoped(&tier))?.is_none() => {
                self.remove(policies, |policy| policy.is_ours).await?;
                return self.skip(import, &format!("it has no Tier {tier}")).await;
            }
            Some(live) if says_the_same(&live.spec, spec) => return Ok(()),
            Some(live) => {
                Change::Patch(live.target.clone(), json!({"spec": difference(&live.spec, spec)}))
            }
            None => Change::Create(
                json!({"kind": "ClusterNetworkPolicy", "metadata": {"name": name, "annotations": {IMPORTED_POLICY: "true"}}, "spec": spec}),
            ),
        };
        if matches!(change, Change::Create(_)) {
            self.await_heartbeat().await;
        }
        let written = self.write(policies, change).await;
        if let Some(error) = written.as_ref().err().filter(|error| !is_transient(error)) {
            self.skip(import, &error.to_string()).await?;
        }
        written
    }
}

fn tier_of(spec: &Value) -> String {
    spec["tier"].as_str().filter(|tier| !tier.is_empty()).unwrap_or("application").to_lowercase()
}

/// Antrea's webhook fills in the tier, and names the rules that have no name.
fn says_the_same(live: &Value, wanted: &Value) -> bool {
    let [mut live, wanted] = [live, wanted].map(|spec| {
        let mut essence = essence(spec);
        essence["tier"] = tier_of(spec).into();
        essence
    });
    for direction in ["ingress", "egress"] {
        let rules = live.get_mut(direction).and_then(Value::as_array_mut).into_iter().flatten();
        for (at, rule) in
            rules.enumerate().filter_map(|(at, rule)| Some((at, rule.as_object_mut()?)))
        {
            rule.retain(|field, _| field != "name" || wanted[direction][at].get("name").is_some());
        }
    }
    live == wanted
}

/// Without the fields that Go writes when they are not set. An empty selector selects all, and stays.
fn essence(value: &Value) -> Value {
    let is_set = |value: &Value| {
        !(value.is_null() || *value == "" || *value == false || *value == json!([]))
    };
    match value {
        Value::Array(items) => items.iter().map(essence).collect(),
        Value::Object(fields) => {
            let kept = fields.iter().filter(|(_, value)| is_set(value));
            // A label's value may well be empty.
            kept.map(|(name, value)| {
                (name, if name == "matchLabels" { value.clone() } else { essence(value) })
            })
            .collect()
        }
        scalar => scalar.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_antrea_fills_in_is_no_drift() {
        let policy = |tier: &str, name: &str, selector: Value| json!({"tier": tier, "priority": 1, "ingress": [{"name": name, "from": [selector]}]});
        let all = || json!({"podSelector": {}});
        let mut live = policy("application", "ingress-drop-1a2b", all());
        live["ingress"][0]["enableLogging"] = false.into();
        assert!(
            says_the_same(&live, &policy("", "", all()))
                && says_the_same(&live, &policy("Application", "", all()))
        );
        assert!(
            !says_the_same(&live, &policy("", "named", all()))
                && !says_the_same(&live, &policy("", "", json!({})))
        );
        let labelled = |labels| policy("", "", json!({"podSelector": {"matchLabels": labels}}));
        assert!(!says_the_same(&labelled(json!({"a": ""})), &labelled(json!({"b": ""}))));
    }
}
