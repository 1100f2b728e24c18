//! Ingresses. The first to name a host owns it.

use anyhow::{Result, bail};
use k8s_openapi::api::networking::v1::Ingress;
use mc_core::ObjectKey;
use serde_json::Value;

use super::isolation::{self, ISOLATION};
use super::network_policy;
use crate::conversion::forbidden;
use crate::json::Json;
use crate::plan::downward::{self, Downward, Narrowing, RuleContext};
use crate::plan::{Kind, KindSpec, Lookup, Side};
use crate::policy::{hosts, routes};

pub(crate) static INGRESS: KindSpec = KindSpec {
    metric_name: Some("Ingresses"),
    flag: Some("ingress"),
    // All Ingresses are watched, since one that is no copy can own a host too.
    super_watch: |watch| watch,
    related,
    ..KindSpec::downward::<Ingress>("ingresses", |input, plan| downward::plan(&Rule, input, plan))
};

/// Enqueues the policies that open the Services that it leads to, or may have led to.
fn related(
    caches: &dyn Lookup,
    side: Side,
    copy: &ObjectKey,
    key: &ObjectKey,
) -> Vec<(Kind, ObjectKey)> {
    if side == Side::Tenant {
        return Vec::new();
    }
    let services =
        caches.get(side, &INGRESS, copy).into_iter().flatten().flat_map(|it| backends(&it));
    let policies = caches.names(side, &ISOLATION, Some(&copy.namespace)).into_iter();
    let policies = policies.map(|policy| (&ISOLATION, key.sibling(policy.name)));
    services
        .map(|name| isolation::key_for(&key.sibling(name)))
        .chain(policies)
        .chain(network_policy::keys(caches, Some(&key.namespace)))
        .collect()
}

/// The names of the Services that `ingress` leads to.
pub(super) fn backends(ingress: &Value) -> Vec<String> {
    let paths = ingress.items("spec.rules").iter().flat_map(|rule| rule.items("http.paths"));
    let backends = paths.map(|path| &path["backend"]).chain([ingress.at("spec.defaultBackend")]);
    backends.filter_map(|backend| backend.at("service.name").as_str()).map(str::to_owned).collect()
}

struct Rule;

impl Downward for Rule {
    fn create(&self, context: &mut RuleContext<'_>, original: &Value, _: &mut Value) -> Result<()> {
        claim_hosts(context, original, &Value::Null)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        claim_hosts(context, original, copy)?;
        context.conversion.copy_meta_down(original, copy);
        let class = copy.at("spec.ingressClassName").clone();
        copy.copy_from(original, "spec");
        // The super cluster has filled in its default class.
        if !original.has("spec.ingressClassName") {
            copy.set("spec.ingressClassName", class);
        }
        Ok(())
    }

    fn narrowings(&self) -> &[Narrowing] {
        &[routes::narrow_ingress]
    }

    fn back_populate(&self, context: &RuleContext<'_>, copy: &Value, original: &mut Value) {
        context.conversion.copy_meta_up(copy, original);
        original.copy_from(copy, "status");
    }
}

/// Refuses hosts that the copy does not have yet, and somebody else's Ingress does.
fn claim_hosts(context: &mut RuleContext<'_>, original: &Value, copy: &Value) -> Result<()> {
    let new = &hosts::of(original) - &hosts::of(copy);
    if new.is_empty() || context.policy.allow_shared_ingress_hosts {
        return Ok(());
    }
    let caches = context.input.caches;
    for key in caches.names(Side::Super, &INGRESS, None) {
        if caches.tenant_namespace(&key.namespace)?.is_some() {
            continue;
        }
        let Some(other) = caches.get(Side::Super, &INGRESS, &key)? else { continue };
        let theirs = hosts::of(&other);
        if let Some(host) =
            new.iter().find(|host| theirs.iter().any(|their| hosts::overlap(host, their)))
        {
            let what = if host.is_empty() {
                "a rule without a host".to_owned()
            } else {
                format!("the host {host}")
            };
            bail!(forbidden(format!(
                "{what} overlaps an Ingress of somebody else's in the super cluster; choose another host"
            )));
        }
    }
    context.reserved_hosts = new;
    Ok(())
}
