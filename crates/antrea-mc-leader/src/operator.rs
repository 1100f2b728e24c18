//! Sets up the caches, the controllers and the webhooks.

use std::sync::Arc;

use antrea_mc_api::{CONTROLLER, config};
use mc_runtime::Runtime;
use mc_runtime::webhook::WebhookFlags;

use crate::flags::{Quota, Timeouts};
use crate::heartbeats::Heartbeats;
use crate::watched::Caches;
use crate::{aggregate, members, webhooks};

pub(crate) fn set_up(
    runtime: &mut Runtime,
    shared: &config::Shared,
    timeouts: Timeouts,
    quota: Quota,
    webhook_flags: &WebhookFlags,
) {
    shared.warn_of_ignored_flags();
    runtime.stand_by_for(CONTROLLER);
    let caches = Arc::new(Caches::watch(runtime));
    let heartbeats = Arc::new(Heartbeats::new(timeouts));
    let has_labels = shared.enable_stretched_network_policy;
    let imports = aggregate::set_up(runtime, &caches, &heartbeats, has_labels);
    members::set_up(runtime, &caches, heartbeats, imports, timeouts);
    let refusals = members::refusals::set_up(runtime, &caches, timeouts);
    webhooks::all(&caches, quota, refusals).set_up(runtime, webhook_flags);
}
