//! Keeps a pod's affinities to its own tenant's pods.

use std::collections::BTreeSet;

use mc_core::Warning;
use serde_json::{Value, json};

use super::PodContext;
use crate::conversion::keys;
use crate::conversion::selector::matches;
use crate::json::Json;

/// Whether converting `original` needs [`PodContext::namespaces`].
pub fn selects_namespaces(original: &Value) -> bool {
    let mut selects = false;
    each_term(&mut json!({"spec": {"affinity": original.at("spec.affinity")}}), |term| {
        selects |= has_namespace_rules(term)
    });
    selects
}

pub(super) fn confine(
    pod_context: &PodContext,
    _: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let conversion = pod_context.conversion;
    copy.items_mut("spec.topologySpreadConstraints").iter_mut().for_each(forget_merged_keys);
    each_term(copy, |term| {
        forget_merged_keys(term);
        if term.has("labelSelector") {
            term.put("labelSelector.matchLabels", keys::CLUSTER, &*conversion.tenant.key);
        }
        let named = term.items("namespaces").iter().filter_map(Value::as_str);
        let mut namespaces =
            BTreeSet::from_iter(named.map(|name| conversion.super_namespace(name)));
        // An empty selector stays: with the label above it means all of this tenant's namespaces.
        if has_namespace_rules(term) {
            let chosen = pod_context
                .namespaces
                .iter()
                .filter(|namespace| matches(&term["namespaceSelector"], namespace));
            namespaces.extend(chosen.map(|namespace| conversion.super_namespace(namespace.name())));
            term.clear("", &["namespaceSelector"]);
            // An empty list would mean the pod's own namespace. A term with no selector matches no
            // pod.
            if namespaces.is_empty() {
                term.clear("", &["labelSelector", "matchLabelKeys", "mismatchLabelKeys"]);
            }
        }
        term.set_items("namespaces", namespaces.into_iter().map(Value::from));
    });
    Ok(())
}

/// Drops the label keys that the tenant's API server has already merged into the selector. The
/// super cluster would reject a second merge.
fn forget_merged_keys(term: &mut Value) {
    let selector = term["labelSelector"].clone();
    let is_merged =
        |key: &Value| selector.items("matchExpressions").iter().any(|rule| rule["key"] == *key);
    for list in ["matchLabelKeys", "mismatchLabelKeys"] {
        term.retain(list, |key| !is_merged(key));
    }
}

fn has_namespace_rules(term: &Value) -> bool {
    term.entries("namespaceSelector").next().is_some()
}

fn each_term(pod: &mut Value, mut edit: impl FnMut(&mut Value)) {
    for kind in ["spec.affinity.podAffinity", "spec.affinity.podAntiAffinity"] {
        let Some(affinity) = pod.at_mut(kind) else { continue };
        affinity
            .items_mut("requiredDuringSchedulingIgnoredDuringExecution")
            .iter_mut()
            .for_each(&mut edit);
        let preferred = affinity.items_mut("preferredDuringSchedulingIgnoredDuringExecution");
        preferred
            .iter_mut()
            .filter_map(|weighted| weighted.at_mut("podAffinityTerm"))
            .for_each(&mut edit);
    }
}
