//! Wires the parts together.

use std::sync::Arc;

use antrea_mc_api::{CONTROLLER, config};
use mc_runtime::Runtime;
use mc_runtime::webhook::WebhookFlags;

use crate::flags::{Patience, Quota};
use crate::watched::Caches;
use crate::{fold, members, webhooks};

pub(crate) fn set_up(
    runtime: &mut Runtime,
    shared: &config::Shared,
    patience: Patience,
    quota: Quota,
    webhook_flags: &WebhookFlags,
) {
    shared.warn_of_idle_flags();
    runtime.give_way_to(CONTROLLER);
    let caches = Arc::new(Caches::watch(runtime));
    fold::set_up(runtime, &caches, shared.enable_stretched_network_policy);
    members::set_up(runtime, &caches, patience);
    let refusals = members::refusals::set_up(runtime, &caches, patience);
    webhooks::all(&caches, quota, refusals).set_up(runtime, webhook_flags);
}
