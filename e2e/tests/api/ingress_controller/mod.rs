//! ingress-controller. "Upstream" is net-istio, which it replaces.

mod certificates;
mod chart;
mod configuration;
mod conformance;
mod fixtures;
mod gateway_api;
mod hosts;
mod lifecycle;
mod limits;
mod others;
mod probing;
mod render;
mod restores;
mod takeover;
mod upstream;
mod webhooks;

use libtest_mimic::Trial;

pub(crate) fn all() -> Vec<Trial> {
    let modules = [
        conformance::all,
        certificates::all,
        gateway_api::all,
        hosts::all,
        probing::all,
        lifecycle::all,
        configuration::all,
        webhooks::all,
        others::all,
        limits::all,
        restores::all,
        takeover::all,
        upstream::all,
        render::all,
        chart::all,
    ];
    modules.into_iter().flat_map(|tests| tests()).collect()
}
