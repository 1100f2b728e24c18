//! Knative's ConfigMaps.

pub(crate) mod election;
mod gateway;
mod istio;
mod live;
mod network;

use std::sync::Arc;

pub(crate) use self::gateway::{GatewayApi, SharedGateway};
pub(crate) use self::istio::{Gateway, Istio};
pub(crate) use self::live::LiveConfig;
pub(crate) use self::network::Network;
use crate::api::{Invalid, Strings};

/// What is fixed for as long as the process runs.
#[derive(Clone, Debug)]
pub(crate) struct ClusterSettings {
    /// Knative Serving's namespace.
    pub namespace: String,
    pub domain: String,
}

/// All that translating an Ingress depends on, at one moment.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub settings: Arc<ClusterSettings>,
    pub istio: Arc<Istio>,
    /// `None` while it has been bad ever since the process began.
    pub gateway_api: Option<Arc<GatewayApi>>,
    pub network: Arc<Network>,
}

/// Which ConfigMaps this process has never seen. Their defaults will do for new routes, but are
/// no reason to move or delete those that exist.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assumed {
    pub istio: bool,
    pub gateway_api: bool,
    pub network: bool,
}

/// What a ConfigMap's data means. An absent ConfigMap means the same as an empty one.
pub(crate) trait Settings: Sized + Send + Sync + 'static {
    fn parse(data: &Strings, settings: &ClusterSettings) -> Result<Self, Invalid>;
}

impl ClusterSettings {
    pub(crate) fn service_host(&self, namespace: &str, name: &str) -> String {
        format!("{name}.{namespace}.svc.{}", self.domain)
    }
}

fn bad_key(key: &str, problem: impl Into<String>) -> Invalid {
    Invalid::new(format!("data.{key}"), problem)
}
