//! The Endpoints and EndpointSlices of Services without a selector. With one, each side makes its own.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::core::v1::Endpoints;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use mc_core::ObjectKey;
use mc_core::labels::{MANAGED_BY, SERVICE_NAME};
use serde_json::Value;

use super::node::NODE;
use super::pod::POD;
use super::service::{SERVICE, remade};
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::plan::downward::{self, Downward, RuleContext};
use crate::plan::{Input, KindSpec, LiveRead, Plan, Side};
use crate::policy::addresses::{AllowedRanges, parse};
use crate::policy::violation;

const MANAGER: &str = "vc-syncer.tenancy.x-k8s.io";
const MANUAL_SLICES: &str = "endpointslice.kubernetes.io/managed-by notin (endpointslice-controller.k8s.io,endpointslicemirroring-controller.k8s.io)";

const SKIP_MIRROR: &str = "endpointslice.kubernetes.io/skip-mirror";

/// The Service of a cluster's API server.
pub(crate) fn api_server() -> ObjectKey {
    ObjectKey::new("default", "kubernetes")
}

pub(crate) static ENDPOINTS: KindSpec = KindSpec {
    metric_name: Some("Endpoints"),
    // The API server's slice is copied only while the tenant has no Endpoints of that name.
    related: |_, side, _, key| {
        Vec::from_iter(
            (side == Side::Tenant && *key == api_server()).then(|| (&SLICE, key.clone())),
        )
    },
    ..KindSpec::downward::<Endpoints>("endpoints", |input, plan| Rule::Endpoints.plan(input, plan))
};

pub(crate) static SLICE: KindSpec = KindSpec {
    // Slices that mirror our Endpoints inherit their annotations, so ours are selected by label.
    super_watch: |watch| watch.label_selector(format!("{MANAGED_BY}={MANAGER}")),
    tenant_watch: |watch| watch.label_selector(MANUAL_SLICES),
    ..KindSpec::downward::<EndpointSlice>("endpointslices", |input, plan| {
        Rule::Slice.plan(input, plan)
    })
};

pub(crate) static SERVICE_RANGES: KindSpec = KindSpec {
    api: || {
        mc_runtime::Kind::foreign(
            "Kubernetes 1.33",
            "networking.k8s.io",
            "ServiceCIDR",
            &["v1", "v1beta1"],
        )
    },
    super_watch: |watch| watch.optional(),
    tenant_watch: |watch| watch.optional(),
    follows_tenant: false,
    ..KindSpec::looked_up::<ServiceCIDR>("service-ranges")
};

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Endpoints,
    Slice,
}

impl Downward for Rule {
    fn wants(&self, context: &RuleContext<'_>, original: &Value) -> Result<bool> {
        let name =
            if *self == Self::Slice { original.label(SERVICE_NAME) } else { original.name() };
        let key = ObjectKey::new(original.namespace(), name);
        let service = context.input.caches.get(Side::Tenant, &SERVICE, &key)?;
        Ok(match self {
            // The name of a shared Service resolves straight to an address of the super cluster's.
            Self::Endpoints if !original.label(keys::SHARED).is_empty() => false,
            Self::Endpoints => service.is_some_and(|service| !service.has("spec.selector")),
            // An API server lists itself in both Endpoints and a slice. Only one may be copied.
            Self::Slice => {
                service.is_some()
                    && !(key == api_server()
                        && context.input.caches.has(Side::Tenant, &ENDPOINTS, &key))
            }
        })
    }

    /// Endpoints stay: once their Service has a selector, the super cluster's controller writes
    /// them.
    fn deletes_unwanted_copy(&self) -> bool {
        *self == Self::Slice
    }

    fn create(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        mark_vetted(copy);
        self.update(context, original, copy)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        let mut current = copy.clone();
        context.conversion.copy_meta_down(original, copy);
        match self {
            Self::Endpoints => {
                copy.copy_from(original, "subsets");
                let is_mirrored =
                    ObjectKey::new(original.namespace(), original.name()) == api_server();
                copy.put(
                    LABELS,
                    SKIP_MIRROR,
                    (!is_mirrored).then(|| original.at(LABELS)[SKIP_MIRROR].clone()),
                );
            }
            Self::Slice => {
                ["endpoints", "ports"].iter().for_each(|field| copy.copy_from(original, field));
                copy.put(LABELS, SERVICE_NAME, original.label(SERVICE_NAME));
                copy.put(LABELS, MANAGED_BY, MANAGER);
            }
        }
        self.each_list(copy, |list, field| {
            list.items_mut(field).iter_mut().for_each(|entry| point_at_copy(context, entry))
        });
        // Upstream did not rewrite `targetRef`. That difference alone is no reason to write.
        let is_adopted = current.annotation(keys::VETTED).is_empty();
        if is_adopted && self.without_references(&current) == self.without_references(copy) {
            copy.copy_from(&current, "subsets");
        }
        if !context.policy.allow_any_endpoints {
            let ranges = protected(context)?;
            let keeps_private = current.annotation(keys::VETTED_PRIVATE).is_empty();
            let may_stay =
                |address: &&str| is_adopted || (keeps_private && ranges.only_guesses(address));
            let mut adopted = BTreeSet::new();
            self.each_list(&mut current, |list, field| {
                let kept = list.items(field).iter().flat_map(addresses).filter(may_stay);
                adopted.extend(kept.map(str::to_owned));
            });
            self.validate(context, ranges, &adopted, copy)?;
        }
        Ok(())
    }

    /// Adopts the Endpoints that the super cluster's controller made while the Service had a
    /// selector.
    fn adopt(&self, context: &RuleContext<'_>, existing: &mut Value) -> bool {
        // Only a copy that upstream made may keep a forbidden address.
        mark_vetted(existing);
        *self == Self::Endpoints && existing.label(keys::VC_NAME) == context.conversion.tenant.name
    }
}

impl Rule {
    fn plan(self, input: &Input<'_>, plan: &mut Plan) -> Result<()> {
        let slice = if self == Self::Slice { input.original()? } else { None };
        let service = slice.as_ref().map_or(&*input.key.name, |slice| slice.label(SERVICE_NAME));
        remade::ensure_finished(input, service)?;
        downward::plan(&self, input, plan)
    }

    /// Visits each list of addresses, given as its parent object and the field's name.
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

    fn validate(
        self,
        context: &mut RuleContext<'_>,
        mut ranges: AllowedRanges,
        adopted: &BTreeSet<String>,
        copy: &mut Value,
    ) -> Result<()> {
        let mut is_clear = true;
        self.each_list(copy, |list, field| {
            is_clear &=
                list.items(field).iter().flat_map(addresses).all(|address| ranges.allows(address))
        });
        if is_clear {
            return Ok(());
        }
        add_own_pods(context, &mut ranges)?;
        self.each_list(copy, |list, field| {
            list.retain(field, |entry| {
                let forbidden =
                    Vec::from_iter(addresses(entry).filter(|address| !ranges.allows(address)));
                let keeps = forbidden.iter().all(|address| adopted.contains(*address));
                context.warnings.extend(forbidden.iter().map(|address| {
                    let (why, flag) = match ranges.only_guesses(address) {
                        true => ("may be a pod of somebody else's", "--protected-cidrs"),
                        false => ("is not this cluster's own", "--allow-any-endpoints"),
                    };
                    violation(keeps, &format!("the address {address}, which {why},"), flag)
                }));
                keeps
            });
        });
        copy.retain("subsets", |subset| subset.has("addresses") || subset.has("notReadyAddresses"));
        Ok(())
    }
}

fn mark_vetted(copy: &mut Value) {
    [keys::VETTED, keys::VETTED_PRIVATE].iter().for_each(|key| copy.put(ANNOTATIONS, key, "true"));
}

fn addresses(entry: &Value) -> impl Iterator<Item = &str> {
    entry.items("addresses").iter().chain([&entry["ip"]]).filter_map(Value::as_str)
}

fn point_at_copy(context: &RuleContext<'_>, entry: &mut Value) {
    if let Some(namespace) = entry.at("targetRef.namespace").as_str() {
        entry.set("targetRef.namespace", context.conversion.super_namespace(namespace));
    }
    entry.clear("targetRef", &["uid", "resourceVersion"]);
}

fn protected(context: &RuleContext<'_>) -> Result<AllowedRanges> {
    let mut ranges = AllowedRanges {
        protected: context.policy.protected_cidrs.clone(),
        ..AllowedRanges::default()
    };
    let mut knows_pod_ranges = !ranges.protected.is_empty();
    for node in context.input.caches.each(Side::Super, &NODE, None) {
        let node = node?;
        knows_pod_ranges |= node.has("spec.podCIDRs");
        ranges.protect_node(&node);
    }
    if !knows_pod_ranges {
        ranges.guess_pod_ranges();
    }
    for range in context.input.caches.each(Side::Super, &SERVICE_RANGES, None) {
        ranges.protect(range?.items("spec.cidrs"));
    }
    Ok(ranges)
}

fn add_own_pods(context: &RuleContext<'_>, ranges: &mut AllowedRanges) -> Result<()> {
    let input = context.input;
    for namespace in input.caches.tenant_namespaces() {
        let namespace = context.conversion.super_namespace(&namespace);
        if input.caches.tenant_namespace(&namespace)?.is_none() {
            continue;
        }
        for pod in input.caches.each(Side::Super, &POD, Some(&namespace)) {
            // A pod on the host's network has the node's address.
            Some(pod?)
                .filter(|pod| pod.at("spec.hostNetwork") != true)
                .inspect(|pod| ranges.add_pod(pod));
        }
    }
    if *input.key == api_server() {
        let control_plane =
            input.read(LiveRead::List(&POD, context.conversion.tenant.key.clone()))?;
        // The Namespace named after the cluster key may hold another tenant's pods. Skip those.
        // The label would not tell them apart, since vc-manager gives it to an API server's pod.
        let own = control_plane.iter().filter(|pod| pod.annotation(keys::UID).is_empty());
        own.for_each(|pod| ranges.add_pod(pod));
    }
    ranges.own.extend(parse(&input.config.server));
    Ok(())
}
