//! The fields of a Service that exports and imports read, for decoding.

#![expect(missing_docs, reason = "these are the fields of Kubernetes' ServiceSpec")]

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ServicePort, SessionAffinityConfig};
use serde::Deserialize;

use crate::model::{Affinity, IpFamily, TrafficPolicy};

#[derive(Deserialize)]
pub struct ServiceBody {
    pub spec: ServiceFields,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceFields {
    pub r#type: String,
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Option<String>,
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<String>,
    pub ip_family_policy: String,
    pub ports: Vec<ServicePort>,
    pub selector: BTreeMap<String, String>,
    pub traffic_distribution: Option<String>,
    ip_families: Vec<String>,
    session_affinity: Option<String>,
    session_affinity_config: Option<SessionAffinityConfig>,
    internal_traffic_policy: Option<String>,
}

impl ServiceFields {
    pub fn families(&self) -> Vec<IpFamily> {
        self.ip_families.iter().filter_map(|family| family.parse().ok()).collect()
    }

    pub fn affinity(&self) -> Affinity {
        Affinity::of(self.session_affinity.as_deref(), self.session_affinity_config.as_ref())
    }

    pub fn traffic_policy(&self) -> TrafficPolicy {
        TrafficPolicy::of(self.internal_traffic_policy.as_deref())
    }
}
