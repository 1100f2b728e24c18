//! antrea-mc-member and antrea-mc-leader. "Upstream" is Antrea's controller, which they replace.

mod antctl;
mod gateways;
mod guards;
mod membership;
mod policies;
mod restores;
mod routing;
mod services;
mod sharing;
mod status;
mod takeover;
mod twins;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use mc_e2e::antrea_mc::AntreaCluster;
use mc_e2e::programs::Program;
use mc_e2e::{Bed, kinds, run, until_eq};

const POD_IP: &str = "endpointIPType=PodIP";

pub(crate) fn all() -> Vec<Trial> {
    let modules = [
        routing::all,
        status::all,
        twins::all,
        restores::all,
        services::all,
        gateways::all,
        membership::all,
        policies::all,
        guards::all,
        sharing::all,
        takeover::all,
        antctl::all,
    ];
    modules.into_iter().flat_map(|tests| tests()).collect()
}

/// A leader, and the member `east`. Both charts get `values`, where they have them.
async fn pair(bed: &Bed, values: &str) -> Result<(AntreaCluster, AntreaCluster)> {
    let leader =
        AntreaCluster::leader(bed, if values.starts_with("enable") { values } else { "" }).await?;
    let east = leader.member("east", values).await?;
    Ok((leader, east))
}

/// Gives `member` its chart's own CRDs, in place of Antrea's older ones.
async fn upgrade_crds(member: &AntreaCluster) -> Result<()> {
    let crds = mc_e2e::chart("antrea-mc-member").join("files/crds");
    let upgrade = ["apply", "--server-side", "--force-conflicts", "-f"];
    run(member.tool(Program::Kubectl)?.args(upgrade).arg(crds)).await?.success().map(drop)
}

/// A leader, `east` and `west`, with the members' `values` and their chart's own CRDs.
async fn trio(bed: &Bed, values: [&str; 2]) -> Result<[AntreaCluster; 3]> {
    let leader = AntreaCluster::leader(bed, "").await?;
    let (east, west) =
        tokio::try_join!(leader.member("east", values[0]), leader.member("west", values[1]))?;
    tokio::try_join!(upgrade_crds(&east), upgrade_crds(&west))?;
    Ok([leader, east, west])
}

async fn await_reason(member: &AntreaCluster, key: &str, reason: &str) -> Result<()> {
    member.await_field(kinds::EXPORT, key, "/status/conditions/0/reason", reason).await
}

/// Waits until a new pass with `flags` would write nothing.
async fn await_settled(half: &AntreaCluster, flags: &[&str]) -> Result<()> {
    until_eq("an empty diff", "", async || {
        half.operator.run(&[&["diff"], flags].concat()).await?.success()
    })
    .await
}

/// Waits until `status` has `words`, and returns that line.
async fn await_status(half: &AntreaCluster, words: &str) -> Result<String> {
    mc_e2e::eventually(&format!("a status with {words:?}"), async || {
        let status = half.operator.run(&["status"]).await?.success()?;
        let line = status.lines().find(|line| line.contains(words)).map(str::to_owned);
        line.context(status)
    })
    .await
}

/// Runs the `kubectl` command that `advice` ends with.
async fn follow(half: &AntreaCluster, advice: &str) -> Result<()> {
    let (_, args) = advice.rsplit_once("kubectl ").context("it names no command")?;
    run(half.tool(Program::Kubectl)?.args(args.split(' '))).await?.success().map(drop)
}
