//! The ranges of Service IPs on both sides. Clusters before 1.33 do not show theirs.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use mc_core::ObjectKey;
use mc_core::names::digest;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use crate::conversion::service::{cluster_ip, ips_of};
use crate::json::Json;
use crate::kinds::endpoints::SERVICE_RANGES;
use crate::plan::downward::RuleContext;
use crate::plan::{Input, Lookup, Plan, Side};
use crate::policy::addresses::parse_ranges;

/// Has a new `copy` ask for the IPs of `original`, which then need not change.
pub(super) fn ask_for_ip(
    context: &mut RuleContext<'_>,
    original: &Value,
    copy: &mut Value,
) -> Result<()> {
    let input = context.input;
    let is_open = input.config.mirrors_service_ips
        && input.rejections.iter().all(|it| it.invalid_field("spec.ports").is_some());
    if !is_open || cluster_ip(original).is_none() {
        return Ok(());
    }
    let ranges = of(input.caches, Side::Super)?;
    let ips = ips_of(original).take_while(|ip| is_dynamic(&ranges, *ip));
    let ips = Vec::from_iter(ips.map(|ip| ip.to_string()));
    if let Some(first) = ips.first() {
        copy.set("spec.clusterIP", &**first);
        copy.set("spec.clusterIPs", ips);
        context.has_fallback = true;
    }
    Ok(())
}

/// Adds a ServiceCIDR to the tenant if it lacks the range of an IP of `copy`. Returns whether it did.
pub(super) fn add_missing(input: &Input<'_>, plan: &mut Plan, copy: &Value) -> Result<bool> {
    let own = of(input.caches, Side::Tenant)?;
    let foreign =
        Vec::from_iter(ips_of(copy).filter(|ip| !own.iter().any(|range| range.contains(ip))));
    let missing = of(input.caches, Side::Super)?
        .into_iter()
        .find(|it| foreign.iter().any(|ip| it.contains(ip)));
    let Some(range) = missing.filter(|_| !own.is_empty()).map(|it| it.to_string()) else {
        return Ok(false);
    };
    let name = format!("super-cluster-{}", &digest(&range)[..10]);
    // The tenant is deleting ours, and gets told by the probe that it is needed.
    if input.caches.has(Side::Tenant, &SERVICE_RANGES, &ObjectKey::cluster_scoped(&name)) {
        return Ok(false);
    }
    let object = json!({"metadata": {"name": name}, "spec": {"cidrs": [range]}});
    plan.write(Side::Tenant, &SERVICE_RANGES, Change::Create(object));
    Ok(true)
}

/// The ranges from which a cluster allocates. One that is being deleted gives out no IP.
pub(crate) fn of(caches: &dyn Lookup, side: Side) -> Result<Vec<IpNet>> {
    let mut ranges = Vec::new();
    for object in caches.each(side, &SERVICE_RANGES, None) {
        let object = object?;
        if !object.is_terminating() {
            ranges.extend(parse_ranges(object.items("spec.cidrs")));
        }
    }
    Ok(ranges)
}

/// Whether `ip` is in one of `ranges`, and not among the first IPs of any.
pub(super) fn is_dynamic(ranges: &[IpNet], ip: IpAddr) -> bool {
    let mut ranges = ranges.iter().filter(|range| range.contains(&ip)).peekable();
    ranges.peek().is_some() && ranges.all(|range| !is_static(range, ip))
}

/// Kubernetes keeps the first IPs of a range for Services such as DNS, which choose their own.
fn is_static(range: &IpNet, ip: IpAddr) -> bool {
    let host_bits = range.max_prefix_len() - range.prefix_len();
    let reserved = 1 << host_bits.saturating_sub(4).clamp(4, 8);
    range.hosts().take(reserved + 1).any(|host| host == ip)
}
