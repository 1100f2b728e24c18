//! A member's two webhooks, under Antrea's names.

use antrea_mc_api::CONTROLLER;
use antrea_mc_api::admission::{answer, check_cluster_set, hook, service_account, webhooks};
use antrea_mc_api::cluster_set::ClusterSets;
use anyhow::ensure;
use mc_runtime::webhook::{Request, Webhooks};

pub(crate) fn all(sets: &ClusterSets) -> Webhooks {
    let sets = sets.clone();
    let hooks = vec![
        hook("", false, "clusterset", &["CREATE", "UPDATE"], move |request| {
            answer(request, check_cluster_set(request, &sets))
        }),
        hook("", false, "gateway", &["CREATE", "UPDATE"], |request| {
            answer(request, check_gateway(request))
        }),
    ];
    webhooks("antrea-mc-member-webhook-certs", hooks)
}

fn check_gateway(request: &Request) -> anyhow::Result<()> {
    let is_antreas = service_account(request)
        .is_some_and(|(_, name)| [CONTROLLER, "antrea-agent"].contains(&name));
    ensure!(
        is_antreas,
        "only Antrea writes a Gateway; annotate a Node with multicluster.antrea.io/gateway=true"
    );
    Ok(())
}
