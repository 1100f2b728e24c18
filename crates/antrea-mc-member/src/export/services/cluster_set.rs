//! Settings of the members that keep every export from working.

use antrea_mc_api::announce_name;
use antrea_mc_api::cluster_info::{ClusterInfo, overlaps};
use mc_core::Warning;
use mc_runtime::cache::CacheError;

use crate::flags::EndpointType;
use crate::leader::Leader;
use crate::member::Member;

/// The first such setting that involves `member`.
pub(super) fn problem(member: &Member, leader: &Leader) -> Result<Option<Warning>, CacheError> {
    let mode = member.options.endpoint_ip_type;
    if let Some(announce) = leader.of_other_type.keys().iter().min() {
        let other = announce.name.strip_prefix(&announce_name("")).unwrap_or(&announce.name);
        let why = format!(
            "this member's endpointIPType is {}, and that of {other} is not; give all members the same",
            mode.as_str()
        );
        return Ok(Some(Warning::new("EndpointIPTypeMismatch", why)));
    }
    let Some(gateway) = member.gateways.all()?.pop() else { return Ok(None) };
    let used = |mut info: ClusterInfo| {
        info.pod_cidrs.retain(|_| mode == EndpointType::PodIp);
        info
    };
    let own = used(gateway.cluster_info(&leader.route.cluster, &member.options.pod_cidrs));
    let others = member.imported.clusters.all()?;
    let all = others.iter().flat_map(|other| overlaps(&[own.clone(), used(other.info.clone())]));
    Ok(all.min().map(|overlap| {
        let why =
            format!("{overlap}, so neither reaches the other's Services; give each its own range");
        Warning::new("OverlappingCIDRs", why)
    }))
}
