//! What the input says of the cluster, and what is assumed where it says nothing.

use std::sync::Arc;

use anyhow::anyhow;
use k8s_openapi::ByteString;
use mc_core::ObjectKey;
use mc_runtime::cache::Projection;

use super::gateway_api::Gateways;
use super::input::Object;
use super::tell;
use crate::api::{Invalid, Strings};
use crate::children::CachedSecretCopy;
use crate::config::{ClusterSettings, Config, GatewayApi, Istio, Network, Settings};
use crate::referents::{SecretBody, Service, TlsSecret};
use crate::translate::{Needs, References};

pub(super) struct World {
    pub config: Config,
    pub gateways: Gateways,
    pub references: References,
}

impl World {
    pub(super) fn of(objects: &[Object], settings: ClusterSettings) -> anyhow::Result<Self> {
        let mut references = References::default();
        for object in objects.iter().filter(|object| object.group().is_empty()) {
            add(object, &mut references).map_err(|mistake| anyhow!(object.explain(&mistake)))?;
        }
        let (istio, network) = (
            config_map(objects, Istio::NAME, &settings)?,
            config_map(objects, Network::NAME, &settings)?,
        );
        let gateway_api = Some(config_map(objects, GatewayApi::NAME, &settings)?);
        let config = Config { settings: Arc::new(settings), istio, gateway_api, network };
        Ok(Self { config, gateways: Gateways::of(objects)?, references })
    }

    pub(super) fn references_for(&mut self, needs: Needs) -> &References {
        for key in needs.secrets {
            self.references.secrets.entry(key).or_insert_with_key(|key| {
                tell(&format!("note: the Secret {key} is not in the input; taking it for no wildcard certificate"));
                TlsSecret { uid: unknown_uid(key), certificate_uid: String::new(), digest: 0, size: 0, dns_names: Ok(Vec::new()) }
            });
        }
        let is_a_gateways =
            |key: &ObjectKey| self.config.istio.all().any(|gateway| gateway.service == *key);
        for key in needs.services.into_iter().filter(is_a_gateways) {
            self.references.services.entry(key).or_insert_with_key(|key| {
                tell(&format!("note: the Service {key} is not in the input; taking it to select istio=ingressgateway"));
                Service { selector: [("istio".to_owned(), "ingressgateway".to_owned())].into(), ..Service::default() }
            });
        }
        &self.references
    }
}

fn unknown_uid(secret: &ObjectKey) -> String {
    format!("uid-of-{}", secret.name)
}

fn add(object: &Object, references: &mut References) -> Result<(), Invalid> {
    let unfit = |error: anyhow::Error| Invalid::new("kind", error.to_string());
    match object.kind() {
        "Service" => {
            let meta = object.meta()?;
            references
                .services
                .insert(meta.key(), Service::project(meta, object.field("")?).map_err(unfit)?);
        }
        "Secret" => {
            let mut meta = object.meta()?;
            if meta.uid.is_empty() {
                meta.uid = unknown_uid(&meta.key());
            }
            if let Some(index) = CachedSecretCopy::index_by_origin(&meta) {
                references.copies.entry(index).or_default().insert(meta.name.clone());
            }
            // Hide serde's message, which would quote the Secret's value.
            let hidden = |mistake: Invalid| Invalid::new(mistake.field, "is malformed");
            let mut secret: SecretBody = object.field("").map_err(hidden)?;
            let plain = object.field::<Option<Strings>>("stringData").map_err(hidden)?;
            secret.data.extend(
                plain.into_iter().flatten().map(|(name, text)| (name, ByteString(text.into()))),
            );
            references.secrets.insert(meta.key(), TlsSecret::project(meta, secret).map_err(unfit)?);
        }
        _ => {}
    }
    Ok(())
}

/// Of several ConfigMaps with one name the last counts, as it would with `kubectl apply`.
fn config_map<T: Settings>(
    objects: &[Object],
    name: &str,
    settings: &ClusterSettings,
) -> anyhow::Result<Arc<T>> {
    let is_it = |object: &&Object| {
        if object.kind() != "ConfigMap" || object.name() != name {
            return false;
        }
        let is_elsewhere = ![&*settings.namespace, ""].contains(&object.namespace());
        if is_elsewhere {
            let why = format!("skipped, since it is not {}; see --namespace", settings.namespace);
            tell(&object.explain(&Invalid::new("metadata.namespace", why)));
        }
        !is_elsewhere
    };
    let Some(map) = objects.iter().rfind(is_it) else {
        return Ok(Arc::new(T::parse(&Strings::new(), settings)?));
    };
    let parsed = map
        .field::<Option<Strings>>("data")
        .and_then(|data| T::parse(&data.unwrap_or_default(), settings));
    parsed.map(Arc::new).map_err(|mistake| anyhow!(map.explain(&mistake)))
}
