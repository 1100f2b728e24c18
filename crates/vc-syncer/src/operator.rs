//! Decides who leads and which cluster is which, and sets the syncer up.

use std::sync::Arc;

use mc_runtime::Runtime;

use crate::flags::Options;
use crate::policy::Policies;
use crate::tenants::Tenants;
use crate::{drains, hosts_files, sync};

/// Sets up the caches and workers. Nothing runs yet, and only the leader connects to tenants.
pub(crate) async fn set_up(
    runtime: &mut Runtime,
    options: Options,
    policies: Policies,
) -> anyhow::Result<Arc<Tenants>> {
    options.upstream.warn_of_ignored_flags();
    options.replaces.iter().for_each(|name| runtime.stand_by_for(name));
    let other = match options.other_cluster() {
        Some((file, server)) => {
            Some(runtime.connector().required_cluster(file.as_deref(), server.as_ref()).await?)
        }
        None => None,
    };
    let (host, meta) = if options.deployment_on_meta { (other, None) } else { (None, other) };
    let tenants = Tenants::set_up(runtime, host.as_ref(), meta.as_ref(), options, policies)?;
    sync::set_up(runtime, &tenants);
    drains::set_up(runtime, &tenants);
    hosts_files::set_up(runtime, &tenants.super_cluster.pods);
    Ok(tenants)
}
