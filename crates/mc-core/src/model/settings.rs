use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ClientIPConfig, SessionAffinityConfig};

use super::InvalidValue;

/// What an export asks of its import, besides a type and ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Settings {
    /// The Service's `sessionAffinity`, with its config.
    pub affinity: Affinity,
    /// The Service's `internalTrafficPolicy`.
    pub traffic_policy: TrafficPolicy,
    /// The Service's `trafficDistribution`. Kubernetes keeps adding values, so it is text.
    pub traffic_distribution: Option<String>,
    /// The ServiceExport's `exportedLabels`.
    pub labels: BTreeMap<String, String>,
    /// The ServiceExport's `exportedAnnotations`.
    pub annotations: BTreeMap<String, String>,
}

/// Whether a client keeps reaching the same pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Affinity {
    /// Each connection may reach any pod.
    #[default]
    None,
    /// Connections from one client IP reach the same pod.
    ClientIp {
        /// The idle time, in seconds, after which the affinity ends.
        timeout: i32,
    },
}

impl Affinity {
    /// `ClientIP` affinity.
    ///
    /// # Errors
    ///
    /// If Kubernetes would refuse the timeout.
    pub fn client_ip(timeout: i32) -> Result<Self, InvalidValue> {
        match timeout {
            1..=86_400 => Ok(Self::ClientIp { timeout }),
            _ => Err(InvalidValue::new(timeout, "a timeout from 1 to 86400 seconds")),
        }
    }

    /// The affinity of a Service with these two fields.
    pub fn of(kind: Option<&str>, config: Option<&SessionAffinityConfig>) -> Self {
        const THREE_HOURS: i32 = 10_800;
        let timeout = config.and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
        match kind {
            Some("ClientIP") => Self::ClientIp { timeout: timeout.unwrap_or(THREE_HOURS) },
            _ => Self::None,
        }
    }

    /// The spelling of `sessionAffinity`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "None",
            Self::ClientIp { .. } => "ClientIP",
        }
    }

    /// The timeout, if there is affinity.
    pub fn timeout(self) -> Option<i32> {
        match self {
            Self::None => None,
            Self::ClientIp { timeout } => Some(timeout),
        }
    }

    /// The value of `sessionAffinityConfig`.
    pub fn config(self) -> Option<SessionAffinityConfig> {
        let client_ip = ClientIPConfig { timeout_seconds: Some(self.timeout()?) };
        Some(SessionAffinityConfig { client_ip: Some(client_ip) })
    }
}

/// Which pods a client inside the cluster may reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TrafficPolicy {
    /// Any pod.
    #[default]
    Cluster,
    /// Only pods on the client's node.
    Local,
}

impl TrafficPolicy {
    /// The policy of a Service with this `internalTrafficPolicy`.
    pub fn of(text: Option<&str>) -> Self {
        if text == Some("Local") { Self::Local } else { Self::Cluster }
    }

    /// The spelling of `internalTrafficPolicy`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cluster => "Cluster",
            Self::Local => "Local",
        }
    }
}
