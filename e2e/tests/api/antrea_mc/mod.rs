//! antrea-mc-member and antrea-mc-leader. "Upstream" is Antrea's controller, which they replace.

mod gateways;
mod guards;
mod membership;
mod policies;
mod services;
mod sharing;
mod takeover;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::Half;
use mc_e2e::{Bed, kinds, until_eq};

const POD_IP: &str = "endpointIPType=PodIP";

pub(crate) fn all() -> Vec<Trial> {
    let modules = [
        services::all,
        gateways::all,
        membership::all,
        policies::all,
        guards::all,
        sharing::all,
        takeover::all,
    ];
    modules.into_iter().flat_map(|tests| tests()).collect()
}

/// A leader, and the member `east`. Both charts get `values`, where they have them.
async fn pair(bed: &Bed, values: &str) -> Result<(Half, Half)> {
    let leader = Half::leader(bed, if values.starts_with("enable") { values } else { "" }).await?;
    let east = leader.member("east", values).await?;
    Ok((leader, east))
}

async fn await_reason(member: &Half, key: &str, reason: &str) -> Result<()> {
    member.await_field(kinds::EXPORT, key, "/status/conditions/0/reason", reason).await
}

/// Waits until a new pass with `flags` would write nothing.
async fn await_settled(half: &Half, flags: &[&str]) -> Result<()> {
    until_eq("an empty diff", "", async || {
        half.operator.run(&[&["diff"], flags].concat()).await?.success()
    })
    .await
}
