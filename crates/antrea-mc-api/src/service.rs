//! What an export or an import says of a Service, apart from its endpoints.

use k8s_openapi::api::core::v1::ServicePort;
use mc_core::model::{Affinity, IpFamily, Port, ServiceType, Settings, TrafficPolicy};
use mc_core::names::is_label_value;
use mc_core::service_fields::ServiceFields;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::subsets::ports_json;

/// The fields of an export's `serviceSpec` that it may lack.
const OPTIONAL: [&str; 4] =
    ["clusterIP", "internalTrafficPolicy", "sessionAffinityConfig", "trafficDistribution"];

/// An export's `serviceSpec`, or the spec of an import's `serviceImport`.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceSpec {
    /// Its ports, sorted, without their targets.
    pub ports: Vec<Port>,
    /// Whether it is headless.
    pub service_type: ServiceType,
    /// The families that are exported.
    pub families: Vec<IpFamily>,
    /// `None` if it has only ports, as from Antrea's controller.
    pub settings: Option<Settings>,
}

impl ServiceSpec {
    /// Validates either kind of spec.
    pub(crate) fn read(spec: &Value) -> Result<Self, String> {
        if spec["ports"].is_null() {
            return Err("it lacks the Service's ports".to_owned());
        }
        let fields =
            ServiceFields::deserialize(spec).map_err(|error| format!("the Service: {error}"))?;
        let mut read = Self::of(&fields)?;
        read.settings.take_if(|_| spec["sessionAffinity"].is_null());
        Ok(read)
    }

    /// The spec of a Service with these `fields`.
    ///
    /// # Errors
    ///
    /// If it has no ports, or no Service could have the fields.
    pub fn of(fields: &ServiceFields) -> Result<Self, String> {
        let affinity = fields.affinity().timeout().map(Affinity::client_ip).transpose();
        let settings = Settings {
            affinity: affinity.map_err(|error| error.to_string())?.unwrap_or_default(),
            traffic_policy: fields.traffic_policy(),
            traffic_distribution: fields
                .traffic_distribution
                .clone()
                .filter(|it| is_label_value(it)),
            ..Settings::default()
        };
        let families = match fields.families()[..] {
            [first, second] if first != second => vec![first, second],
            [first, ..] => vec![first],
            [] => vec![IpFamily::V4],
        };
        let service_type = match &*fields.r#type {
            "Headless" => ServiceType::Headless,
            _ => ServiceType::of_cluster_ip(fields.cluster_ip.as_deref()),
        };
        Ok(Self { ports: ports(&fields.ports)?, service_type, families, settings: Some(settings) })
    }

    /// Whether it has the names, protocols and numbers of `ports`. Members must agree on those.
    pub fn has_ports(&self, ports: &[Port]) -> bool {
        self.ports.iter().map(Port::bare).eq(ports.iter().map(Port::bare))
    }

    /// Its session affinity.
    pub fn affinity(&self) -> Affinity {
        self.settings.as_ref().map(|settings| settings.affinity).unwrap_or_default()
    }

    /// Its `trafficDistribution`.
    pub fn distribution(&self) -> Option<&str> {
        self.settings.as_ref()?.traffic_distribution.as_deref()
    }

    /// Whether it is headless.
    pub fn is_headless(&self) -> bool {
        self.service_type == ServiceType::Headless
    }

    /// As an export's `serviceSpec`, with the Service's whole `ports`. A patch names the fields that
    /// it lacks.
    pub fn to_export(&self, ports: Value, is_patch: bool) -> Value {
        let mut spec = self.shared_fields(ports);
        if self.is_headless() {
            spec["clusterIP"] = "None".into();
        }
        for field in OPTIONAL.into_iter().filter(|_| is_patch) {
            spec[field] = spec[field].take();
        }
        spec
    }

    /// As the spec of an import's `serviceImport`.
    pub fn to_import(&self) -> Value {
        let mut spec = self.shared_fields(ports_json(&self.ports));
        spec["type"] = self.service_type.as_str().into();
        spec
    }

    fn shared_fields(&self, ports: Value) -> Value {
        let mut spec = Value::from_iter([("ports", ports)]);
        let Some(settings) = &self.settings else { return spec };
        spec["ipFamilies"] = self.families.iter().map(|family| family.as_str()).collect();
        spec["sessionAffinity"] = settings.affinity.as_str().into();
        if let Some(config) = settings.affinity.config() {
            spec["sessionAffinityConfig"] = json!(config);
        }
        if settings.traffic_policy == TrafficPolicy::Local {
            spec["internalTrafficPolicy"] = settings.traffic_policy.as_str().into();
        }
        if let Some(distribution) = &settings.traffic_distribution {
            spec["trafficDistribution"] = json!(distribution);
        }
        spec
    }
}

/// A Service's ports, sorted. Each has its own number as its target, as in an imported Service.
///
/// # Errors
///
/// If no Service could have them.
pub fn ports(ports: &[ServicePort]) -> Result<Vec<Port>, String> {
    let read =
        |port: &ServicePort| Port::try_from(&ServicePort { target_port: None, ..port.clone() });
    let mut ports: Vec<_> =
        ports.iter().map(read).collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    ports.sort();
    Some(ports).filter(|ports| !ports.is_empty()).ok_or("the Service has no ports".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_reads_the_same_from_an_export_and_from_an_import() {
        let ports = json!([{"port": 80, "appProtocol": "http"}]);
        let rich = json!({"ports": ports, "clusterIP": "None", "ipFamilies": ["IPv6", "IPv4"], "sessionAffinity": "ClientIP", "trafficDistribution": "PreferClose", "internalTrafficPolicy": "Local"});
        for stored in [json!({"ports": ports}), rich] {
            let spec = ServiceSpec::read(&stored).unwrap();
            assert_eq!(spec.settings.is_some(), spec.is_headless());
            assert_eq!(ServiceSpec::read(&spec.to_import()).as_ref(), Ok(&spec));
            assert_eq!(ServiceSpec::read(&spec.to_export(ports.clone(), true)), Ok(spec));
        }
        let forever = json!({"ports": ports, "sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 0}}});
        assert!(ServiceSpec::read(&forever).unwrap_err().contains("timeout"));
    }
}
