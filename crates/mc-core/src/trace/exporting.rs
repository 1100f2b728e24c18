//! The links from this cluster's pods to its ServiceExport.

use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{Finding, Local, Registry, count_addresses};
use crate::ObjectKey;
use crate::conditions::Conditions;
use crate::export::{READY, VALID};
use crate::model::ServiceType;
use crate::service_fields::ServiceFields;

pub(super) fn links(
    key: &ObjectKey,
    local: &Local,
    registry: &Registry,
) -> Vec<(&'static str, Finding)> {
    let Some(conditions) = &local.export else {
        let is_unexported = matches!(registry, Registry::Exports(all) if all.is_empty());
        let finding = match local.service {
            Some(_) if is_unexported && local.hold.is_none() => {
                Err(format!("the Service {key} has none; create one with its name"))
            }
            _ => Ok("there is none, so this cluster only imports".to_owned()),
        };
        return vec![("ServiceExport", finding)];
    };
    let mut links = match &local.service {
        None => vec![(
            "Service",
            Err(format!(
                "there is no Service {key}; create it, or name the ServiceExport after one"
            )),
        )],
        Some(service) if service.r#type == "ExternalName" => {
            vec![(
                "Service",
                Err("it is an ExternalName, which has no endpoints; change its type".to_owned()),
            )]
        }
        Some(service) => {
            vec![("Service", Ok("it exists".to_owned())), ("Pods", pods(key, service, local))]
        }
    };
    let is_headless = local.service.as_ref().is_some_and(|it| {
        ServiceType::of_cluster_ip(it.cluster_ip.as_deref()) == ServiceType::Headless
    });
    let ignored = local.affinity.warning(is_headless).map(|warning| warning.message);
    links.push((
        "ServiceExport",
        export(conditions).and_then(|found| ignored.map_or(Ok(found), Err)),
    ));
    links
}

/// Kubernetes puts every selected pod that has an IP into a slice, with the ports that the pod has.
fn pods(key: &ObjectKey, service: &ServiceFields, local: &Local) -> Finding {
    let (ready, all) = count_addresses(&local.slices);
    let selector = service.selector.iter().map(|(key, value)| format!("{key}={value}"));
    let selector = Vec::from_iter(selector).join(",");
    let look = format!("kubectl -n {} get pods", key.namespace);
    let is_served = |port: &&ServicePort| {
        let slices = local.slices.iter().filter(|slice| !slice.backends.is_empty());
        slices
            .flat_map(|slice| &slice.ports)
            .any(|own| own.name == port.name.as_deref().unwrap_or_default())
    };
    Err(match service.ports.iter().find(|port| !is_served(port)) {
        _ if all == 0 && selector.is_empty() => {
            "the Service has no selector and no EndpointSlice with an address; give it either"
                .to_owned()
        }
        _ if all == 0 => format!(
            "the selector {selector} matches no running pod; compare it with: {look} --show-labels"
        ),
        Some(ServicePort { target_port: Some(IntOrString::String(name)), .. })
            if !selector.is_empty() =>
        {
            format!(
                "no pod has a container port named {name}; correct the Service's targetPort, or name that port"
            )
        }
        Some(port) => format!(
            "no EndpointSlice has a port with the name of the Service's port {}; name them alike",
            port.port
        ),
        None if ready == 0 && selector.is_empty() => {
            format!("none of {all} addresses is ready; see the Service's EndpointSlices")
        }
        None if ready == 0 => format!(
            "none of {all} addresses is ready; see why with: {look} --selector '{selector}'"
        ),
        None => return Ok(format!("{ready} of {all} addresses are ready")),
    })
}

fn export(conditions: &Conditions) -> Finding {
    let [valid, ready] = [VALID, READY].map(|kind| conditions.get(kind));
    match [valid, ready].into_iter().flatten().find(|it| it.status != "True") {
        Some(failed) => Err(failed.message.clone()),
        None if valid.is_none() => Err(
            "no operator has handled it; check that one runs, and that its export selector matches"
                .to_owned(),
        ),
        None => Ok(conditions
            .with_status(crate::conflict::CONDITION, true)
            .map_or("it is exported".to_owned(), |conflict| {
                format!("it is exported, but {}", conflict.message)
            })),
    }
}
