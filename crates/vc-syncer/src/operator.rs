//! Decides who leads and which cluster is which, and sets the syncer up.

use std::sync::Arc;

use mc_runtime::Runtime;

use crate::flags::Options;
use crate::isolation::Policy;
use crate::syncer::Syncer;

pub(crate) async fn set_up(
    runtime: &mut Runtime,
    options: Options,
    policy: Policy,
) -> anyhow::Result<Arc<Syncer>> {
    options.warn_of_idle_flags();
    options.replaces.iter().for_each(|name| runtime.give_way_to(name));
    let other = match options.other_cluster() {
        Some((file, server)) => {
            Some(runtime.connector().neighbour(file.as_deref(), server.as_ref()).await?)
        }
        None => None,
    };
    let clusters = if options.deployment_on_meta { [other, None] } else { [None, other] };
    Ok(Syncer::set_up(runtime, clusters, options, policy))
}
