//! Points a pod at its tenant's DNS, and never at the super cluster's.

use mc_core::Warning;
use serde_json::{Value, json};

use super::PodContext;
use crate::conversion::{Gate, keys};
use crate::json::Json;

/// The most nameservers that the API server accepts.
const NAMESERVERS: usize = 3;

pub(super) fn point_at_tenant(
    pod_context: &PodContext,
    original: &Value,
    copy: &mut Value,
) -> Result<(), Warning> {
    let conversion = pod_context.conversion;
    let uses_cluster_dns = match original.text("spec.dnsPolicy") {
        "None" | "Default" => false,
        "ClusterFirstWithHostNet" => true,
        _ => original.at("spec.hostNetwork") != true,
    };
    let opts_out =
        conversion.has(Gate::TenantAllowDNSPolicy) && original.label(keys::KEEP_DNS) == "true";
    if !uses_cluster_dns || opts_out {
        return Ok(());
    }
    let Some(nameserver) = &pod_context.nameserver else {
        copy.set("spec.dnsPolicy", "Default");
        return Ok(());
    };
    let own = original.at("spec.dnsConfig");
    let searches = match conversion.tenant.cluster_domain.as_str() {
        "" => Vec::new(),
        domain => vec![
            format!("{}.svc.{domain}", original.namespace()),
            format!("svc.{domain}"),
            domain.to_owned(),
        ],
    };
    let options = conversion
        .settings
        .dns_options
        .iter()
        .filter(|(name, _)| own.item("options", "name", name).is_none())
        .map(|(name, value)| match value.as_str() {
            "" => json!({"name": name}),
            value => json!({"name": name, "value": value}),
        });
    let nameservers = joined([json!(nameserver)], own.items("nameservers"));
    copy.set("spec.dnsPolicy", "None");
    copy.set_items("spec.dnsConfig.nameservers", nameservers.into_iter().take(NAMESERVERS));
    copy.set_items(
        "spec.dnsConfig.searches",
        joined(searches.into_iter().map(Value::from), own.items("searches")),
    );
    copy.set_items("spec.dnsConfig.options", joined(options, own.items("options")));
    Ok(())
}

/// Our entries and then the pod's own, without duplicates.
fn joined(ours: impl IntoIterator<Item = Value>, own: &[Value]) -> Vec<Value> {
    let mut all = Vec::from_iter(ours);
    for entry in own {
        if !all.contains(entry) {
            all.push(entry.clone());
        }
    }
    all
}
