//! The Endpoints and EndpointSlices of Services without a selector. With one, each side makes its own.

use std::collections::BTreeSet;

use anyhow::Result;
use mc_core::ObjectKey;

use serde_json::Value;

use super::{Downward, Scene};
use crate::conversion::keys;
use crate::held::{Object, Objects};
use crate::isolation::addresses::{Territory, parse};
use crate::isolation::verdict;
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::key::Kind;

pub(crate) const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
pub(crate) const MANAGER: &str = "vc-syncer.tenancy.x-k8s.io";
pub(crate) const MANUAL_SLICES: &str = "endpointslice.kubernetes.io/managed-by notin (endpointslice-controller.k8s.io,endpointslicemirroring-controller.k8s.io)";

pub(crate) const SERVICE_NAME: &str = "kubernetes.io/service-name";
const SKIP_MIRROR: &str = "endpointslice.kubernetes.io/skip-mirror";

/// The Service of a cluster's API server.
pub(crate) fn api_server() -> ObjectKey {
    ObjectKey::new("default", "kubernetes")
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    Endpoints,
    Slice,
}

impl Downward for Rule {
    fn wants(&self, scene: &Scene<'_>, original: &Value) -> Result<bool> {
        let name =
            if *self == Self::Slice { original.label(SERVICE_NAME) } else { original.name() };
        let key = ObjectKey::new(original.namespace(), name);
        let service = scene.tenant.of(Kind::Service).find(&key)?;
        Ok(match self {
            Self::Endpoints => service.is_some_and(|service| !service.has("spec.selector")),
            // An API server writes its addresses into both, and they must arrive once.
            Self::Slice => {
                service.is_some()
                    && !(key == api_server() && scene.tenant.of(Kind::Endpoints).has(&key))
            }
        })
    }

    /// Once its Service has a selector, the super cluster's controller writes to the Endpoints.
    fn withdraws(&self) -> bool {
        *self == Self::Slice
    }

    fn create(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        copy.put(ANNOTATIONS, keys::VETTED, "true");
        self.update(scene, original, copy)
    }

    fn update(&self, scene: &mut Scene<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        let mut held = copy.clone();
        scene.conversion.copy_meta_down(original, copy);
        match self {
            Self::Endpoints => {
                copy.follow(original, "subsets");
                let is_mirrored =
                    ObjectKey::new(original.namespace(), original.name()) == api_server();
                copy.put(
                    LABELS,
                    SKIP_MIRROR,
                    (!is_mirrored).then(|| original.at(LABELS)[SKIP_MIRROR].clone()),
                );
            }
            Self::Slice => {
                ["endpoints", "ports"].iter().for_each(|field| copy.follow(original, field));
                copy.put(LABELS, SERVICE_NAME, original.label(SERVICE_NAME));
                copy.put(LABELS, MANAGED_BY, MANAGER);
            }
        }
        self.each_list(copy, |list, field| {
            list.items_mut(field).iter_mut().for_each(|entry| point_at_copy(scene, entry))
        });
        // Upstream has left the tenant's references as they were, which is no reason to write.
        let is_adopted = held.annotation(keys::VETTED).is_empty();
        if is_adopted && self.without_references(&held) == self.without_references(copy) {
            copy.follow(&held, "subsets");
        }
        if !scene.policy.allow_any_endpoints {
            let mut adopted = BTreeSet::new();
            if is_adopted {
                self.each_list(&mut held, |list, field| {
                    adopted.extend(list.items(field).iter().flat_map(addresses).map(str::to_owned))
                });
            }
            self.vet(scene, &adopted, copy)?;
        }
        Ok(())
    }

    /// The super cluster's controller made them while the Service had a selector.
    fn adopt(&self, scene: &Scene<'_>, occupant: &mut Value) -> bool {
        // Only what upstream has left may keep an address against the rules.
        occupant.put(ANNOTATIONS, keys::VETTED, "true");
        *self == Self::Endpoints && occupant.label(keys::VC_NAME) == scene.conversion.tenant.name
    }
}

impl Rule {
    /// Each list of addresses, as the object that has it and the field's name.
    fn each_list(self, object: &mut Value, mut visit: impl FnMut(&mut Value, &str)) {
        match self {
            Self::Slice => visit(object, "endpoints"),
            Self::Endpoints => {
                for subset in object.items_mut("subsets") {
                    ["addresses", "notReadyAddresses"]
                        .iter()
                        .for_each(|field| visit(subset, field));
                }
            }
        }
    }

    fn without_references(self, object: &Value) -> Value {
        let mut object = object.clone();
        self.each_list(&mut object, |list, field| {
            list.items_mut(field).iter_mut().for_each(|entry| {
                entry.clear("targetRef", &["namespace", "uid", "resourceVersion"])
            });
        });
        object["subsets"].clone()
    }

    fn vet(
        self,
        scene: &mut Scene<'_>,
        adopted: &BTreeSet<String>,
        copy: &mut Value,
    ) -> Result<()> {
        let mut territory = protected(scene)?;
        let mut is_clear = true;
        self.each_list(copy, |list, field| {
            is_clear &= list
                .items(field)
                .iter()
                .flat_map(addresses)
                .all(|address| territory.allows(address))
        });
        if is_clear {
            return Ok(());
        }
        add_own_pods(scene, &mut territory)?;
        self.each_list(copy, |list, field| {
            list.retain(field, |entry| {
                let forbidden =
                    Vec::from_iter(addresses(entry).filter(|address| !territory.allows(address)));
                let keeps = forbidden.iter().all(|address| adopted.contains(*address));
                let what =
                    |address| format!("the address {address}, which is not this cluster's own,");
                scene.refusals.extend(
                    forbidden
                        .iter()
                        .map(|address| verdict(keeps, &what(address), "--allow-any-endpoints")),
                );
                keeps
            });
        });
        copy.retain("subsets", |subset| subset.has("addresses") || subset.has("notReadyAddresses"));
        Ok(())
    }
}

fn addresses(entry: &Value) -> impl Iterator<Item = &str> {
    entry.items("addresses").iter().chain([&entry["ip"]]).filter_map(Value::as_str)
}

fn point_at_copy(scene: &Scene<'_>, entry: &mut Value) {
    if let Some(namespace) = entry.at("targetRef.namespace").as_str() {
        entry.set("targetRef.namespace", scene.conversion.super_namespace(namespace));
    }
    entry.clear("targetRef", &["uid", "resourceVersion"]);
}

fn protected(scene: &Scene<'_>) -> Result<Territory> {
    let mut territory =
        Territory { protected: scene.policy.protected_cidrs.clone(), ..Territory::default() };
    scene.host.nodes.all()?.iter().for_each(|node| territory.protect_node(&Object::of(node)));
    scene
        .host
        .service_ranges
        .all()?
        .iter()
        .for_each(|range| territory.protect(Object::of(range).items("spec.cidrs")));
    Ok(territory)
}

fn add_own_pods(scene: &Scene<'_>, territory: &mut Territory) -> Result<()> {
    for home in scene.host.namespaces.keys_in(&scene.tenant.key) {
        let home = scene.conversion.super_namespace(&home.name);
        if scene.own_namespace(&home)?.is_some() {
            // A pod on the host's network has the node's address.
            let pods = scene.host.pods.find_in(&home)?;
            pods.iter()
                .filter(|pod| pod.at("spec.hostNetwork") != true)
                .for_each(|pod| territory.add_pod(pod));
        }
    }
    // A namespace of the key's name may be another tenant's, and then so are its pods.
    scene
        .control_plane
        .iter()
        .filter(|pod| pod.label(keys::CLUSTER).is_empty())
        .for_each(|pod| territory.add_pod(pod));
    territory.own.extend(parse(&scene.tenant.server));
    Ok(())
}
