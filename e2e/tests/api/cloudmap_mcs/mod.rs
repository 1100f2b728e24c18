//! cloudmap-mcs. "Upstream" is AWS's controller, which it replaces.

mod bad_input;
pub(crate) mod chart;
mod cloud_map;
mod conformance;
mod consistency;
mod crds;
mod departures;
pub(crate) mod fixtures;
mod layouts;
mod lists;
mod losses;
mod ownership;
mod publishing;
mod restores;
mod routing;
mod services;
mod status;
mod takeover;
mod twins;
mod upstream;

use libtest_mimic::Trial;

pub(crate) fn all() -> Vec<Trial> {
    let modules = [
        services::all,
        conformance::all,
        layouts::all,
        routing::all,
        status::all,
        consistency::all,
        publishing::all,
        lists::all,
        departures::all,
        cloud_map::all,
        losses::all,
        restores::all,
        twins::all,
        ownership::all,
        bad_input::all,
        takeover::all,
        upstream::all,
        chart::all,
    ];
    modules.into_iter().flat_map(|tests| tests()).collect()
}
