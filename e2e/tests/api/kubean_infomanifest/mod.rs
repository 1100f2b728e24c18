//! kubean-infomanifest. "Upstream" is kubean-operator, beside which it runs.

mod manifests;
mod mirrors;
mod restores;
mod status;
mod upstream;

use anyhow::Result;
use libtest_mimic::Trial;
use mc_e2e::kubean_infomanifest::Kubean;
use mc_e2e::until_eq;

/// The latest manifest of a small site.
const LATEST: &str = "manifest-v0-35-1";

pub(crate) fn all() -> Vec<Trial> {
    [manifests::all, mirrors::all, restores::all, status::all, upstream::all]
        .into_iter()
        .flat_map(|tests| tests())
        .collect()
}

/// Waits until a new pass with `flags` would write nothing.
async fn await_settled(kubean: &Kubean, flags: &[&str]) -> Result<()> {
    until_eq("an empty diff", "", async || {
        kubean.operator.run(&[&["diff"], flags].concat()).await?.success()
    })
    .await
}
