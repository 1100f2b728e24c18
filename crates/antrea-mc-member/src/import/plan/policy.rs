//! A replicated Antrea ClusterNetworkPolicy. Its spec passes through as JSON.

use antrea_mc_api::exchange::{ExchangeResource, IMPORT_PREFIX, Payload, ResourceKind};
use mc_core::patch::difference;
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{Kind, Step, malformed};
use crate::watched::{IMPORTED_POLICY, Policy};

/// `name` lacks the prefix of imports. `tiers` are the names of this cluster's Tiers.
pub(in crate::import) fn plan(
    name: &str,
    import: Option<&ExchangeResource>,
    current: Option<&Cached<Policy>>,
    tiers: &[String],
) -> Vec<Step> {
    let removal = current.filter(|current| current.is_ours).map(|it| Kind::Policy.delete(it));
    let Some(import) = import else { return Vec::from_iter(removal) };
    let Ok(Payload::Policy(spec)) = &import.payload else {
        return malformed(ResourceKind::Policy, &import.payload);
    };
    let (name, tier) = (format!("{IMPORT_PREFIX}{name}"), tier_of(spec));
    let skip = |why| Step::Skip(ResourceKind::Policy, why);
    match current {
        Some(current) if !current.is_ours => {
            vec![skip(format!("it has a policy {name} of its own"))]
        }
        // A policy that is to move to a missing Tier stays enforced in the one that it has.
        _ if !tiers.contains(&tier) => {
            let is_enforced = current.is_some_and(|it| tiers.contains(&tier_of(&it.spec)));
            let removal = removal.filter(|_| !is_enforced);
            removal.into_iter().chain([skip(format!("it has no Tier {tier}"))]).collect()
        }
        Some(current) if says_the_same(&current.spec, spec) => Vec::new(),
        Some(current) => {
            let patch = json!({"spec": difference(&current.spec, spec)});
            vec![Step::Write(Kind::Policy, Change::Patch(current.target.clone(), patch))]
        }
        None => {
            let metadata = json!({"name": name, "annotations": {IMPORTED_POLICY: "true"}});
            let policy =
                json!({"kind": "ClusterNetworkPolicy", "metadata": metadata, "spec": spec});
            vec![Step::AwaitHeartbeat, Step::Write(Kind::Policy, Change::Create(policy))]
        }
    }
}

fn tier_of(spec: &Value) -> String {
    spec["tier"].as_str().filter(|tier| !tier.is_empty()).unwrap_or("application").to_lowercase()
}

/// Compares specs, ignoring what Antrea's webhook fills in: the tier, and the names of unnamed
/// rules.
fn says_the_same(live: &Value, wanted: &Value) -> bool {
    let [mut live, wanted] = [live, wanted].map(|spec| {
        let mut without_zero_values = without_zero_values(spec);
        without_zero_values["tier"] = tier_of(spec).into();
        without_zero_values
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

/// Drops the zero values that Go writes for unset fields. An empty selector selects all, and stays.
fn without_zero_values(value: &Value) -> Value {
    let is_set = |value: &Value| {
        !(value.is_null() || *value == "" || *value == false || *value == json!([]))
    };
    match value {
        Value::Array(items) => items.iter().map(without_zero_values).collect(),
        Value::Object(fields) => {
            let kept = fields.iter().filter(|(_, value)| is_set(value));
            // A label's value may well be empty.
            kept.map(|(name, value)| {
                (
                    name,
                    if name == "matchLabels" { value.clone() } else { without_zero_values(value) },
                )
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
