//! `config-gateway`: the Gateway API's Gateway for each side, external and cluster-local.

use mc_core::ObjectKey;
use mc_core::names::{is_dns_label, is_dns_subdomain};
use mc_runtime::yaml;
use serde::Deserialize;

use super::{ClusterSettings, Settings, bad_key};
use crate::api::{Invalid, Strings, Visibility};

#[derive(Debug)]
pub(crate) struct GatewayApi {
    external: SharedGateway,
    local: SharedGateway,
}

/// A Gateway that the cluster's owner has made.
#[derive(Debug, PartialEq)]
pub(crate) struct SharedGateway {
    pub key: ObjectKey,
    /// The Service of its pods. Without one, the Gateway's own address is used.
    pub service: Option<ObjectKey>,
    pub has_request_timeout: bool,
    pub has_cors: bool,
    pub wants_proxy_protocol: bool,
    pub https_port: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Entry {
    class: String,
    gateway: String,
    service: Option<String>,
    supported_features: Option<Vec<String>>,
    proxy_protocol_enabled: bool,
    https_port: Option<std::num::NonZeroU16>,
}

const REQUEST_TIMEOUT: &str = "HTTPRouteRequestTimeout";

impl GatewayApi {
    pub(crate) const NAME: &str = "config-gateway";
    pub(crate) const CORS: &str = "HTTPRouteCORS";

    pub(crate) fn of(&self, side: Visibility) -> &SharedGateway {
        if side == Visibility::ClusterLocal { &self.local } else { &self.external }
    }
}

impl Settings for GatewayApi {
    fn parse(data: &Strings, _: &ClusterSettings) -> Result<Self, Invalid> {
        let read = |key, gateway, service| {
            let stock = Entry {
                class: "istio".to_owned(),
                gateway: format!("istio-system/{gateway}"),
                service: Some(format!("istio-system/{service}")),
                supported_features: Some(vec![REQUEST_TIMEOUT.to_owned()]),
                ..Entry::default()
            };
            let entry = sole_entry(data.get(key).map_or("", String::as_str));
            entry
                .and_then(|entry| entry.unwrap_or(stock).checked())
                .map_err(|why| bad_key(key, why))
        };
        let external = read("external-gateways", "knative-gateway", "istio-ingressgateway")?;
        let local = read("local-gateways", "knative-local-gateway", "knative-local-gateway")?;
        if external.key == local.key {
            let problem = format!(
                "the Gateway {} is both external and local, which makes cluster-local hosts \
                 public; give the local side a Gateway of its own",
                local.key
            );
            return Err(Invalid::new("data", problem));
        }
        Ok(Self { external, local })
    }
}

fn sole_entry(text: &str) -> Result<Option<Entry>, String> {
    let entries: Option<Vec<Entry>> = yaml::document(text)
        .map_err(|error| format!("expected a list of class, gateway and service: {error}"))?;
    let mut entries = entries.unwrap_or_default();
    match entries.len() {
        0 | 1 => Ok(entries.pop()),
        count => Err(format!("expected one entry, not {count}")),
    }
}

impl Entry {
    fn checked(self) -> Result<SharedGateway, String> {
        if self.class.trim().is_empty() {
            return Err("class must name the Gateway's GatewayClass".to_owned());
        }
        let key = |field, text: &str| {
            let parts = text.trim().split_once('/');
            let parts =
                parts.filter(|(namespace, name)| is_dns_label(namespace) && is_dns_subdomain(name));
            let key = parts.map(|(namespace, name)| ObjectKey::new(namespace, name));
            key.ok_or(format!("{field} must be NAMESPACE/NAME, not {text:?}"))
        };
        let has = |name| self.supported_features.iter().flatten().any(|feature| feature == name);
        Ok(SharedGateway {
            key: key("gateway", &self.gateway)?,
            service: self.service.as_deref().map(|service| key("service", service)).transpose()?,
            has_request_timeout: has(REQUEST_TIMEOUT),
            has_cors: has(GatewayApi::CORS),
            wants_proxy_protocol: self.proxy_protocol_enabled,
            https_port: self.https_port.map(Into::into),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::parse;

    const ENTRY: &str = "- class: eg\n  gateway: edge/public\n  service: edge/envoy\n  proxy-protocol-enabled: true\n  supported-features:\n  - HTTPRouteCORS\n";

    fn external(text: &str) -> Result<SharedGateway, String> {
        let config = parse::<GatewayApi>(&[("external-gateways", text)]);
        config.map(|config| config.external).map_err(|mistake| mistake.to_string())
    }

    #[test]
    fn an_entry_is_read_however_it_was_saved_and_none_means_istios() {
        let gateway = external(ENTRY).unwrap();
        assert_eq!(gateway.service, Some(ObjectKey::new("edge", "envoy")));
        assert!(gateway.has_cors && gateway.wants_proxy_protocol && !gateway.has_request_timeout);
        assert_eq!(external(&format!("\u{feff}---\n{ENTRY}").replace('\n', "\r\n")), Ok(gateway));
        for empty in ["", "[]", "# none\n"] {
            assert_eq!(external(empty).unwrap().key.to_string(), "istio-system/knative-gateway");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("[{gateway: a/b}]", "class must name"),
            ("[{class: c, gateway: b}]", "gateway must be NAMESPACE/NAME"),
            ("[{class: c, gateway: a/b, service: b.a.svc}]", "service must be NAMESPACE/NAME"),
            (&ENTRY.repeat(2), "expected one entry, not 2"),
            ("{class: c}", "expected a list"),
            (
                "[{class: c, gateway: istio-system/knative-local-gateway}]",
                "both external and local",
            ),
        ] {
            assert!(external(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn fuzz_an_entry() {
        mc_fuzz::text(&[ENTRY], |text| {
            external(text).inspect(|gateway| assert!(is_dns_subdomain(&gateway.key.name))).is_ok()
        });
    }
}
