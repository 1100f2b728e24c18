//! The parity suite: the same manifests, run directly on the super cluster and through a tenant.
//!
//! The behaviours are data, in `behaviours/`, and [`behaviour`] describes their format. One passes
//! if each side shows what is expected, and both show the same.

mod behaviour;
mod objects;
mod side;
mod verdict;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use self::behaviour::Behaviour;
use self::side::Side;
use crate::nodes::{NodeCluster, NodeEnv};

/// The namespace of every behaviour, on both sides. The webhook's configuration has this name too.
pub(super) const NAMESPACE: &str = "mc-e2e-parity";

/// How many behaviours run at once. It keeps the node well below its 110 pods.
const CONCURRENCY: usize = 10;

/// Runs the behaviours that `env` chooses, and returns their number. The error has every
/// difference.
pub(super) async fn run(env: &NodeEnv, tenant: &NodeCluster) -> Result<usize> {
    let behaviours = behaviour::load(&folder().join("behaviours"), &env.behaviours)?;
    let (direct, tenant) =
        tokio::try_join!(Side::start(env, None), Side::start(env, Some(tenant)))?;
    let check = async |behaviour: &Behaviour| {
        let began = Instant::now();
        let sides = (direct.observe(behaviour), tenant.observe(behaviour));
        let seen = match behaviour.last {
            true => (sides.0.await, sides.1.await),
            false => tokio::join!(sides.0, sides.1),
        };
        let difference = verdict::difference(&seen.0, &seen.1);
        let outcome = if difference.is_some() { "FAILED" } else { "ok" };
        println!("   {outcome:6} {:5.1} s  {}", began.elapsed().as_secs_f64(), behaviour.name);
        difference.map(|difference| format!("\n\n{}: {difference}", behaviour.name))
    };

    let (last, others): (Vec<_>, Vec<_>) = behaviours.iter().partition(|one| one.last);
    let mut outcomes = Vec::new();
    for (group, concurrency) in [(others, CONCURRENCY), (last, 1)] {
        let running = stream::iter(group).map(&check).buffer_unordered(concurrency);
        outcomes.extend(running.collect::<Vec<_>>().await);
    }
    let differences = Vec::from_iter(outcomes.into_iter().flatten());
    ensure!(
        differences.is_empty(),
        "{} of {} behaviours failed:{}",
        differences.len(),
        behaviours.len(),
        differences.concat()
    );
    tokio::try_join!(direct.finish(), tenant.finish())?;
    Ok(behaviours.len())
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/vc_syncer/parity")
}
