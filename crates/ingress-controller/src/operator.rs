//! Puts the parts together.

use std::sync::Arc;

use mc_runtime::Runtime;
use mc_runtime::webhook::WebhookFlags;

use crate::api::Class;
use crate::children::ChildReconciler;
use crate::config::LiveConfig;
use crate::flags::Options;
use crate::twins::Twins;
use crate::{api, ingress, serverless, webhooks};

pub(crate) fn set_up(runtime: &mut Runtime, options: &Options, webhook_flags: &WebhookFlags) {
    options.ignored.warn_of_ignored_settings();
    let config = options.watch_config(runtime);
    LiveConfig::maintain(&config, runtime);
    let classes = options.classes();
    let twins = Twins::watch(runtime, &classes);
    Twins::report(&twins, runtime);
    let virtual_services = Arc::new(ChildReconciler::new(
        runtime,
        classes.watch(Class::Istio, api::istio("virtualservices", "VirtualService")),
    ));
    let leases = ingress::set_up(runtime, options, &config, &twins, &virtual_services);
    serverless::set_up(runtime, &classes, &config, &twins, &virtual_services, leases);
    webhooks::all(classes.first(), config.settings().clone()).set_up(runtime, webhook_flags);
}
