//! Wires the controllers together.

use antrea_mc_api::CONTROLLER;
use mc_runtime::Runtime;
use mc_runtime::webhook::WebhookFlags;

use crate::flags::Options;
use crate::member::Member;
use crate::{export, gateway, import, membership, webhooks};

pub(crate) fn set_up(runtime: &mut Runtime, options: &Options, webhook_flags: &WebhookFlags) {
    options.shared.warn_of_ignored_flags();
    runtime.stand_by_for(CONTROLLER);
    let member = Member::watch(runtime, options);
    let election = gateway::set_up(runtime, &member);
    let mut controllers = vec![
        import::set_up(runtime, &member),
        export::services::set_up(runtime, &member),
        export::cluster_info::set_up(runtime, &member, election),
    ];
    controllers.extend(member.has_labels().then(|| export::labels::set_up(runtime, &member)));
    member.set_controllers(controllers);
    membership::set_up(runtime, &member);
    webhooks::all(&member.sets).set_up(runtime, webhook_flags);
}
