//! The links from the registry to this cluster's imported endpoints.

use super::{Exporter, Finding, Local, Registry, count_addresses};
use crate::ObjectKey;
use crate::api::ServiceImportSpec;
use crate::export::READY;
use crate::import::{NO_ENDPOINTS, unserved};
use crate::model::{Port, ServiceType, State};

pub(super) fn links(
    key: &ObjectKey,
    local: &Local,
    registry: &Registry,
) -> Vec<(&'static str, Finding)> {
    let mut links = match registry {
        Registry::NotChecked(why) => vec![("Registry", Ok(format!("not checked: {why}")))],
        Registry::Failing(why) => vec![("Registry", Err(why.clone()))],
        Registry::Exports(all) => {
            vec![("Registry", Ok("it answers".to_owned())), ("Exports", exports(key, local, all))]
        }
    };
    // Before the exports, since it explains why one of them is missing.
    links.splice(1..1, local.hold.clone().map(|hold| ("Hold", Err(hold))));
    links.push(("ServiceImport", import(local)));
    links.extend(local.import.as_ref().map(|(spec, _)| ("Endpoints", endpoints(spec, local))));
    links
}

fn endpoints(spec: &ServiceImportSpec, local: &Local) -> Finding {
    let (ready, all) = count_addresses(&local.imported);
    let serving = local.imported.iter().filter(|slice| count_addresses([*slice]).0 > 0);
    let serves =
        |port: &Port| serving.clone().flat_map(|it| &it.ports).any(|it| it.name == port.name);
    let ports = Vec::from_iter(spec.ports.iter().flat_map(Port::try_from));
    let mut backends = local.imported.iter().flat_map(|slice| &slice.backends);
    let standby = match backends.any(|backend| backend.state == State::Standby) {
        true => ", and only this cluster's get traffic",
        false => "",
    };
    match unserved(&ports, serves) {
        _ if ready == 0 => Err(format!(
            "none of the import's {all} addresses is ready; if this lasts, see the operator's log"
        )),
        Some(unserved) => Err(unserved),
        None => Ok(format!("{ready} of {all} addresses are ready{standby}")),
    }
}

fn exports(key: &ObjectKey, local: &Local, all: &[Exporter]) -> Finding {
    let ours = Vec::from_iter(all.iter().filter(|it| it.other_set.is_none()));
    let is_usable = |it: &&Exporter| it.ready > 0 && !it.is_silent && it.refusal.is_none();
    let describe = |it: &&Exporter| match it {
        Exporter { cluster, refusal: Some(why), .. } => {
            format!("{cluster} is left out, since {why}")
        }
        Exporter { cluster, is_silent: true, .. } => {
            format!("{cluster} has stopped sending heartbeats")
        }
        Exporter { cluster, ready, .. } => format!("{cluster} has {ready} ready"),
    };
    let found = Vec::from_iter(ours.iter().map(describe)).join(", ");
    Err(match all.iter().find_map(|it| Some((&it.cluster, it.other_set.as_ref()?))) {
        _ if local.export.is_some() && !ours.iter().any(|it| it.is_own) => {
            "the registry lacks this cluster's export; if this lasts, see the operator's log"
                .to_owned()
        }
        _ if ours.iter().any(is_usable) => return Ok(found),
        Some((cluster, set)) if ours.is_empty() => format!(
            "only {cluster} exports it, in the other clusterset {set}; give both clusters the same clusterset id"
        ),
        _ if ours.is_empty() => format!(
            "no cluster exports {key}; check the name, or create a ServiceExport where the Service is"
        ),
        _ if ours.iter().any(|it| it.is_silent) => {
            format!("{found}; bring that cluster or its operator back")
        }
        _ if ours.iter().all(|it| it.is_own) => format!("{found}, and no other cluster exports it"),
        _ => format!("{found}; run this command in the exporting cluster"),
    })
}

fn import(local: &Local) -> Finding {
    let Some((spec, conditions)) = &local.import else {
        return Err("there is none; if it is exported, the operator's log says why".to_owned());
    };
    let unready =
        conditions.get(READY).filter(|it| it.status != "True" && it.reason != NO_ENDPOINTS);
    match unready {
        _ if local.is_import_foreign => {
            Err("another program has made it; delete it, so that the operator can make its own"
                .to_owned())
        }
        Some(unready) => Err(unready.message.clone()),
        None if spec.service_type == ServiceType::Headless => Ok("it is headless".to_owned()),
        None if spec.ips.is_empty() => Err("it has no IP; its Events say why".to_owned()),
        None => Ok(format!("it has the IP {}", spec.ips.join(" and "))),
    }
}
