//! Plans the steps that bring an Ingress's children from their cached state to the desired one. As
//! a rule, no object is referred to before it exists, or deleted while something refers to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mc_core::ObjectKey;
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::json;

use crate::children::{
    CachedGateway, CachedRoute, CachedSecretCopy, ChildKind, RoutesPlan, Write, deletes,
};
use crate::translate::{Children, Copy, GatewayRef};

/// Marks a restored Secret copy or wildcard Gateway that an Ingress has used. Its value is the
/// object's uid.
const ADOPTED: &str = "v1.ingress-controller/adopted";

/// What the caches have of one Ingress's children.
#[derive(Clone, Default)]
pub(super) struct Current {
    /// The VirtualServices and Gateways that the Ingress controls.
    pub routes: Vec<Arc<Cached<CachedRoute>>>,
    pub own_gateways: Vec<Arc<Cached<CachedGateway>>>,
    /// The Gateways and copies that have the names of the desired ones, whoever controls them.
    pub gateways: BTreeMap<ObjectKey, Arc<Cached<CachedGateway>>>,
    pub copies: BTreeMap<ObjectKey, Arc<Cached<CachedSecretCopy>>>,
    /// Whether the status says Ready for the current generation.
    pub is_ready: bool,
    /// Whether this process has reconciled the Ingress before.
    pub was_reconciled: bool,
}

pub(super) struct Plan {
    /// The shared objects that a sweep must leave alone from now on.
    pub claims: Vec<(ChildKind, ObjectKey)>,
    pub steps: Vec<Step>,
}

pub(super) enum Step {
    /// Sets Ready to Unknown. It comes first, or a crash would leave the Ingress Ready on gateways
    /// that were never probed.
    MarkUnready,
    /// Reads the Ingress live, in case a child is missing because the Ingress was deleted.
    ConfirmIngress,
    /// These annotate a restored object, so that later processes also know that it has been used.
    AdoptCopy(Change),
    AdoptGateway(Change),
    WriteCopy {
        copy: Copy,
        exists: bool,
    },
    WriteGateway(Write),
    WriteRoutes(RoutesPlan),
    DeleteGateways(Vec<Change>),
}

impl Current {
    /// Whether `children` put the routes on a new Gateway, or make a Gateway select other pods.
    pub(super) fn is_moved_by(&self, children: &Children) -> bool {
        let routed: BTreeSet<_> = self.routes.iter().flat_map(|routes| &routes.gateways).collect();
        let is_new = |gateway_ref: &GatewayRef| !routed.contains(&gateway_ref.gateway.to_string());
        let selects_other_pods = children.gateways.iter().any(|gateway| {
            let selector = CachedGateway::selector_in(&gateway.body["spec"]);
            self.gateways.get(&gateway.key).is_some_and(|cached| cached.selector != selector)
        });
        // Recreating routes that somebody deleted is not a move.
        selects_other_pods || (!routed.is_empty() && children.gateway_refs.iter().any(is_new))
    }
}

/// `to_probe` are the gateways that must be probed afterwards.
pub(super) fn plan(current: &Current, children: Children, to_probe: &[GatewayRef]) -> Plan {
    let shared = children.copies.iter().map(|copy| &copy.child).chain(&children.gateways);
    let probed = to_probe.iter().map(|it| (ChildKind::Gateway, it.gateway.clone()));
    let claims = shared.map(|child| (child.kind, child.key.clone())).chain(probed).collect();

    let routes = RoutesPlan::new(&current.routes, children.virtual_services);
    let unwanted_gateways = deletes(&current.own_gateways, &children.gateways);
    let lacks_a_gateway =
        children.gateways.iter().any(|it| !current.gateways.contains_key(&it.key));

    let mut steps = Vec::new();
    if current.is_ready && !to_probe.is_empty() {
        steps.push(Step::MarkUnready);
    }
    if current.was_reconciled && (lacks_a_gateway || routes.creates_any()) {
        steps.push(Step::ConfirmIngress);
    }
    steps.extend(children.copies.into_iter().filter_map(|copy| plan_copy(current, copy)));
    let before_gateways = steps.len();
    for child in children.gateways {
        match current.gateways.get(&child.key) {
            Some(cached) if cached.digest == child.digest() => {
                steps.extend(cached.restored_at.map(|_| Step::AdoptGateway(adopt(cached))));
            }
            cached => steps.push(Step::WriteGateway(Write { child, exists: cached.is_some() })),
        }
    }
    if !(routes.writes.is_empty() && routes.deletes.is_empty()) {
        // A Gateway that takes hosts from another must have its routes from the first moment.
        let at = if children.overlapping.is_empty() { steps.len() } else { before_gateways };
        steps.insert(at, Step::WriteRoutes(routes));
    }
    if !unwanted_gateways.is_empty() {
        steps.push(Step::DeleteGateways(unwanted_gateways));
    }
    Plan { claims, steps }
}

fn plan_copy(current: &Current, copy: Copy) -> Option<Step> {
    let digest = CachedSecretCopy::digest_of(&copy.child.labels, copy.digest);
    match current.copies.get(&copy.child.key) {
        Some(cached) if cached.digest == digest => {
            cached.restored_at.map(|_| Step::AdoptCopy(adopt(cached)))
        }
        cached => Some(Step::WriteCopy { copy, exists: cached.is_some() }),
    }
}

fn adopt<P>(Cached { target, .. }: &Cached<P>) -> Change {
    Change::Patch(target.clone(), json!({"metadata": {"annotations": {ADOPTED: target.uid}}}))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;
    use mc_runtime::cache::{Meta, Projection};

    use super::*;
    use crate::children::Child;

    fn child(kind: ChildKind, name: &str, port: u16) -> Child {
        let (labels, annotations) = Default::default();
        let (key, body) = (ObjectKey::new("app", name), json!({"spec": {"port": port}}));
        Child { kind, key, owner: None, labels, annotations, body }
    }

    fn cached<P: Projection>(child: &Child) -> Arc<Cached<P>> {
        let meta: Meta = serde_json::from_str(&child.manifest()["metadata"].to_string()).unwrap();
        let body = serde_json::from_str(&child.body.to_string()).unwrap();
        Arc::new(Cached { target: meta.target(), value: P::project(meta, body).unwrap() })
    }

    fn describe(current: &Current, port: u16) -> String {
        let secret = child(ChildKind::Secret, "copy", 0);
        let children = Children {
            copies: vec![Copy { origin: secret.key.clone(), child: secret, digest: 1 }],
            gateways: vec![child(ChildKind::Gateway, "gateway", port)],
            virtual_services: vec![child(ChildKind::VirtualService, "routes", port)],
            ..Children::default()
        };
        let words = plan(current, children, &[]).steps.into_iter().map(|step| match step {
            Step::MarkUnready => "unready",
            Step::ConfirmIngress => "confirm",
            Step::AdoptCopy(_) | Step::AdoptGateway(_) => "adopt",
            Step::WriteCopy { .. } => "copy",
            Step::WriteGateway(_) => "gateway",
            Step::WriteRoutes(_) => "routes",
            Step::DeleteGateways(_) => "prune",
        });
        Vec::from_iter(words).join(", ")
    }

    #[test]
    fn nothing_is_named_before_it_exists_nor_deleted_while_it_is_named() {
        let (gateway, secret) =
            (child(ChildKind::Gateway, "gateway", 80), child(ChildKind::Secret, "copy", 0));
        let copies = |restored_at| {
            let value = CachedSecretCopy {
                digest: CachedSecretCopy::digest_of(&secret.labels, 1),
                restored_at,
            };
            let target = cached::<CachedSecretCopy>(&secret).target.clone();
            BTreeMap::from([(secret.key.clone(), Arc::new(Cached { target, value }))])
        };
        let served = Current {
            routes: vec![cached(&child(ChildKind::VirtualService, "routes", 80))],
            own_gateways: vec![cached(&gateway)],
            gateways: BTreeMap::from([(gateway.key.clone(), cached(&gateway))]),
            copies: copies(None),
            is_ready: true,
            was_reconciled: true,
        };
        let old = vec![cached(&child(ChildKind::Gateway, "old", 80))];
        for (current, port, expected) in [
            (Current::default(), 80, "copy, gateway, routes"),
            (served.clone(), 80, ""),
            (Current { own_gateways: old, ..served.clone() }, 81, "gateway, routes, prune"),
            (Current { routes: Vec::new(), ..served.clone() }, 80, "confirm, routes"),
            (Current { gateways: BTreeMap::new(), ..served.clone() }, 80, "confirm, gateway"),
            (Current { copies: copies(Some(Timestamp::MIN)), ..served.clone() }, 80, "adopt"),
        ] {
            assert_eq!(describe(&current, port), expected);
        }
    }
}
