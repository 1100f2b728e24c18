//! What `render` does for the Gateway API's class. Its Ingresses share the Gateway's listeners.

use std::collections::BTreeMap;

use anyhow::anyhow;
use mc_core::ObjectKey;
use mc_runtime::cache::Projection;
use serde_json::{Value, json};

use super::input::Object;
use super::tell;
use super::world::World;
use crate::api::{Ingress, Invalid, Visibility};
use crate::children::Child;
use crate::config::GatewayApi;
use crate::gateway_api::listeners::{Listener, Wanted};
use crate::gateway_api::{Attachments, GROUP, Gateway, Translation};
use crate::translate::Needs;

/// Each Gateway as it was read, and with the listeners that it has got since.
pub(super) struct Gateways(BTreeMap<ObjectKey, [Gateway; 2]>);

impl Gateways {
    pub(super) fn of(objects: &[Object]) -> anyhow::Result<Self> {
        let read = |object: &Object| {
            let explained = |mistake| anyhow!(object.explain(&mistake));
            let meta = object.meta().map_err(explained)?;
            let key = meta.key();
            let gateway = Gateway::project(meta, object.field("").map_err(explained)?)?;
            Ok((key, [gateway.clone(), gateway]))
        };
        let all =
            objects.iter().filter(|object| object.group() == GROUP && object.kind() == "Gateway");
        all.map(read).collect::<anyhow::Result<_>>().map(Self)
    }

    /// Each Gateway that has got listeners, with nothing but those.
    pub(super) fn changed(&self) -> impl Iterator<Item = Value> {
        self.0.iter().filter(|(_, [before, now])| before != now).map(|(key, [before, now])| {
            let added =
                now.listeners.iter().filter(|listener| !before.listeners.contains(listener));
            json!({
                "apiVersion": format!("{GROUP}/v1"),
                "kind": "Gateway",
                "metadata": {"namespace": key.namespace, "name": key.name},
                "spec": {"listeners": Vec::from_iter(added.map(Listener::manifest))},
            })
        })
    }

    fn get(&mut self, key: &ObjectKey) -> &mut Gateway {
        let assumed = |key: &ObjectKey| {
            tell(&format!(
                "note: the Gateway {key} is not in the input; taking it to have one listener, http"
            ));
            let http = Listener::read(&json!({"name": "http", "protocol": "HTTP", "port": 80}), "");
            [(); 2].map(|()| Gateway { listeners: vec![http.clone()], ..Gateway::default() })
        };
        &mut self.0.entry(key.clone()).or_insert_with_key(assumed)[1]
    }
}

pub(super) fn children_of(
    ingress: &Ingress,
    config: &GatewayApi,
    world: &mut World,
) -> Result<Vec<Child>, Invalid> {
    world.references_for(Needs::of_gateway_api(ingress));
    let translation = Translation { ingress, config, references: &world.references };
    for warning in translation.warnings(world.config.network.cluster_local_tls) {
        tell(&format!("warning: the Ingress {}: {}", ingress.key, warning.message));
    }
    let (tls_hosts, key) = (translation.tls_hosts()?, &config.of(Visibility::Public).key);
    let mut external = world.gateways.get(key).clone();
    let uid = Some(ingress.uid.clone()).filter(|uid| !uid.is_empty());
    let uid = uid.unwrap_or_else(|| format!("uid-of-{}", ingress.key.name));
    translation.add_listeners(&mut external, Wanted { uid, hosts: tls_hosts.clone() });
    let in_set = Vec::from_iter(
        tls_hosts.iter().filter(|it| !external.serves(it, &ingress.key.namespace)).cloned(),
    );
    if let Some(unserved) = in_set.first().filter(|_| !external.allows_listener_sets) {
        let problem =
            format!("the Gateway {key} is full, or has another certificate for {}", unserved.host);
        return Err(Invalid::new("spec.tls", problem));
    }
    let routes = translation.routes(
        &Attachments { external: &external, tls_hosts: &tls_hosts, in_set: &in_set },
        |_, _| true,
    )?;
    let mut children = translation.grants(&tls_hosts, &in_set);
    children.extend(translation.listener_sets(&in_set, &external));
    children.extend(routes.into_iter().map(|route| route.child));
    *world.gateways.get(key) = external;
    Ok(children)
}
