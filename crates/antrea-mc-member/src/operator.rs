//! Wires the parts together.

use antrea_mc_api::CONTROLLER;
use mc_runtime::Runtime;
use mc_runtime::webhook::WebhookFlags;

use crate::flags::Options;
use crate::member::Member;
use crate::webhooks;

pub(crate) fn set_up(runtime: &mut Runtime, options: &Options, webhook_flags: &WebhookFlags) {
    options.shared.warn_of_idle_flags();
    runtime.give_way_to(CONTROLLER);
    let member = Member::set_up(runtime, options);
    webhooks::all(&member.sets).set_up(runtime, webhook_flags);
}
