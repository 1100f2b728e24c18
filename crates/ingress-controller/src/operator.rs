//! Puts the parts together.

use std::sync::Arc;

use mc_runtime::Runtime;
use mc_runtime::webhook::WebhookFlags;

use crate::children::ChildReconciler;
use crate::config::LiveConfig;
use crate::flags::Options;
use crate::twins::Twins;
use crate::{api, ingress, serverless, webhooks};

pub(crate) fn set_up(runtime: &mut Runtime, options: &Options, webhook_flags: &WebhookFlags) {
    options.ignored.warn_of_ignored_settings();
    let config = options.watch_config(runtime);
    LiveConfig::maintain(&config, runtime);
    let twins = Twins::watch(runtime);
    Twins::report(&twins, runtime);
    let virtual_services =
        Arc::new(ChildReconciler::new(runtime, api::istio("virtualservices", "VirtualService")));
    ingress::set_up(runtime, options, &config, &twins, &virtual_services);
    serverless::set_up(runtime, &config, &twins, &virtual_services);
    webhooks::all(config.settings().clone()).set_up(runtime, webhook_flags);
}
