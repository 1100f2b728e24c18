//! A tenant's own NetworkPolicies.

use anyhow::{Result, ensure};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use mc_core::ObjectKey;
use serde_json::Value;

use super::isolation::{self, PREFIX};
use super::namespace::NAMESPACE;
use super::pod::POD;
use crate::conversion::{forbidden, network_policy};
use crate::json::Json;
use crate::plan::downward::{self, Downward, RuleContext};
use crate::plan::{Input, Kind, KindSpec, Lookup, Side};

pub(crate) static NETWORK_POLICY: KindSpec = KindSpec {
    metric_name: Some("NetworkPolicies"),
    is_dependency: true,
    related,
    ..KindSpec::downward::<NetworkPolicy>("networkpolicies", |input, plan| {
        downward::plan(&Rule, input, plan)
    })
};

/// A pod's copy is labelled by whether the copy of any policy selects it.
fn related(
    caches: &dyn Lookup,
    side: Side,
    _: &ObjectKey,
    key: &ObjectKey,
) -> Vec<(Kind, ObjectKey)> {
    let pods =
        (side == Side::Super).then(|| caches.names(Side::Tenant, &POD, Some(&key.namespace)));
    pods.into_iter().flatten().map(|pod| (&POD, pod)).collect()
}

/// The keys of the tenant's policies in one namespace, or in all.
pub(super) fn keys(caches: &dyn Lookup, namespace: Option<&str>) -> Vec<(Kind, ObjectKey)> {
    let policies = caches.names(Side::Tenant, &NETWORK_POLICY, namespace).into_iter();
    policies.map(|key| (&NETWORK_POLICY, key)).collect()
}

/// Whether the copy of one of the tenant's policies limits what the pod `copy` accepts.
pub(super) fn limits_ingress(input: &Input<'_>, copy: &Value) -> Result<bool> {
    for policy in input.caches.each(Side::Super, &NETWORK_POLICY, Some(copy.namespace())) {
        if network_policy::limits_ingress(&policy?.json, copy) {
            return Ok(true);
        }
    }
    Ok(false)
}

struct Rule;

impl Downward for Rule {
    fn wants(&self, _: &RuleContext<'_>, original: &Value) -> Result<bool> {
        ensure!(
            !original.name().starts_with(PREFIX),
            forbidden(format!("names that begin with {PREFIX} are reserved"))
        );
        Ok(true)
    }

    fn create(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        convert_spec(context, original, copy)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_down(original, copy);
        convert_spec(context, original, copy)
    }
}

fn convert_spec(context: &RuleContext<'_>, original: &Value, copy: &mut Value) -> Result<()> {
    let namespaces = context.input.caches.each(Side::Tenant, &NAMESPACE, None);
    let namespaces: Vec<_> = namespaces.map(|it| it.map(|it| it.json)).collect::<Result<_, _>>()?;
    copy.set("spec", network_policy::spec(context.conversion, original, &namespaces));
    isolation::narrow_open_rules(context.input, copy)
}
