//! A quota for a whole tenant. Resources are named and counted as in a ResourceQuota.

use std::str::FromStr;

use mc_core::Warning;
use serde_json::Value;

use crate::conversion::pod::has_ended;
use crate::json::Json;
use crate::quantity::thousandths;

/// Each resource, and the kind that uses it.
const RESOURCES: [(&str, &str); 10] = [
    ("namespaces", "Namespace"),
    ("pods", "Pod"),
    ("requests.cpu", "Pod"),
    ("requests.memory", "Pod"),
    ("limits.cpu", "Pod"),
    ("limits.memory", "Pod"),
    ("persistentvolumeclaims", "PersistentVolumeClaim"),
    ("requests.storage", "PersistentVolumeClaim"),
    ("services.loadbalancers", "Service"),
    ("services.nodeports", "Service"),
];

/// Amounts are in thousandths, the smallest unit of CPU.
const ONE: u128 = 1000;

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub resource: &'static str,
    pub kind: &'static str,
    pub amount: u128,
    as_given: String,
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, given) = text.split_once('=').ok_or("expected RESOURCE=AMOUNT")?;
        let (name, given) = (name.trim(), given.trim());
        let is_named = |resource: &str| resource == name || resource == format!("requests.{name}");
        let (resource, kind) =
            RESOURCES.into_iter().find(|(it, _)| is_named(it)).ok_or_else(|| {
                format!("the resources are {}", RESOURCES.map(|(name, _)| name).join(", "))
            })?;
        let amount = thousandths(given).ok_or("expected an amount such as 20, 500m or 64Gi")?;
        Ok(Self { resource, kind, amount, as_given: given.to_owned() })
    }
}

impl Limit {
    /// How much of the resource `object` uses. It is of the resource's kind.
    pub(crate) fn usage(&self, object: &Value) -> u128 {
        let service_type = object.text("spec.type");
        match self.resource {
            _ if object.is_null() => 0,
            _ if self.kind == "Pod" && has_ended(object) => 0,
            "namespaces" | "pods" | "persistentvolumeclaims" => ONE,
            "requests.storage" => amount(object, "spec.resources.requests.storage"),
            "services.loadbalancers" => ONE * u128::from(service_type == "LoadBalancer"),
            "services.nodeports" => {
                let allocates = matches!(service_type, "NodePort" | "LoadBalancer")
                    && object.at("spec.allocateLoadBalancerNodePorts") != false;
                let ports = object.items("spec.ports").iter();
                ports.map(|port| ONE * u128::from(allocates || port.has("nodePort"))).sum()
            }
            compute => pod_usage(object, compute),
        }
    }

    /// A container without a request or limit would use the resource and not be counted.
    pub(crate) fn check_is_specified(&self, pod: &Value) -> Result<(), Warning> {
        let (resource, field) = (self.resource, format!("resources.{}", self.resource));
        if self.kind != "Pod" || resource == "pods" || pod["spec"].has(&field) {
            return Ok(());
        }
        let mut containers =
            pod.items("spec.containers").iter().chain(pod.items("spec.initContainers"));
        containers.find(|container| !container.has(&field)).map_or(Ok(()), |container| {
            let name = container.text("name");
            Err(exceeded(format!(
                "this cluster has a quota, so the container {name} must specify {resource}"
            )))
        })
    }

    pub(crate) fn exceeded(&self) -> Warning {
        exceeded(format!(
            "it would exceed this cluster's quota of {}={}; free some, or ask the super cluster's administrator for more",
            self.resource, self.as_given
        ))
    }
}

fn exceeded(message: String) -> Warning {
    Warning { reason: "ExceededQuota", message }
}

/// Init containers run one at a time, each beside the sidecars that have started before it.
fn pod_usage(pod: &Value, resource: &str) -> u128 {
    let field = format!("resources.{resource}");
    let (mut running, mut peak) = (0, 0);
    for container in pod.items("spec.initContainers") {
        peak = peak.max(running + amount(container, &field));
        if container["restartPolicy"] == "Always" {
            running += amount(container, &field);
        }
    }
    running += pod.items("spec.containers").iter().map(|it| amount(it, &field)).sum::<u128>();
    peak.max(running).max(amount(&pod["spec"], &field))
}

/// A quantity that cannot be read counts as more than any quota.
fn amount(object: &Value, path: &str) -> u128 {
    object.at(path).as_str().map_or(0, |text| thousandths(text).unwrap_or(1 << 100))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn usage_is_that_of_a_resource_quota() {
        let cpu = |amount: &str| json!({"resources": {"requests": {"cpu": amount}}});
        let mut sidecar = cpu("1");
        sidecar.set("restartPolicy", "Always");
        let pod = |init| json!({"spec": {"initContainers": [sidecar, cpu(init)], "containers": [cpu("1"), cpu("1")]}});
        let service = |kind, allocates| json!({"spec": {"type": kind, "allocateLoadBalancerNodePorts": allocates, "ports": [{}, {"nodePort": 1}]}});
        for (limit, object, expected) in [
            ("cpu=1", pod("1"), 3),
            ("cpu=1", pod("4"), 5),
            ("pods=1", pod("1"), 1),
            ("pods=1", json!({"status": {"phase": "Succeeded"}}), 0),
            ("services.nodeports=1", service("LoadBalancer", true), 2),
            ("services.nodeports=1", service("LoadBalancer", false), 1),
            ("services.loadbalancers=1", service("NodePort", true), 0),
            ("storage=1", json!({"spec": {"resources": {"requests": {"storage": "1Ki"}}}}), 1024),
        ] {
            assert_eq!(limit.parse::<Limit>().unwrap().usage(&object), expected * ONE, "{limit}");
        }
    }
}
