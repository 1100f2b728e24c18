//! Ingresses.

use anyhow::Result;
use k8s_openapi::api::networking::v1::Ingress;
use serde_json::Value;

use super::{hosts, isolation};
use crate::json::Json;
use crate::plan::KindSpec;
use crate::plan::downward::{self, Downward, Narrowing, RuleContext};
use crate::policy::routes;

pub(crate) static INGRESS: KindSpec = KindSpec {
    metric_name: Some("Ingresses"),
    flag: Some("ingress"),
    // All Ingresses are watched, since one that is no copy can own a host too.
    super_watch: |watch| watch,
    related: isolation::for_backends,
    ..KindSpec::downward::<Ingress>("ingresses", |input, plan| downward::plan(&Rule, input, plan))
};

/// The names of the Services that `ingress` leads to.
pub(super) fn backends(ingress: &Value) -> Vec<String> {
    let paths = ingress.items("spec.rules").iter().flat_map(|rule| rule.items("http.paths"));
    let backends = paths.map(|path| &path["backend"]).chain([ingress.at("spec.defaultBackend")]);
    backends.filter_map(|backend| backend.at("service.name").as_str()).map(str::to_owned).collect()
}

struct Rule;

impl Downward for Rule {
    fn create(&self, context: &mut RuleContext<'_>, original: &Value, _: &mut Value) -> Result<()> {
        hosts::claim(context, original, &Value::Null)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        hosts::claim(context, original, copy)?;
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

    fn back_populate(
        &self,
        context: &RuleContext<'_>,
        copy: &Value,
        original: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_up(copy, original);
        original.copy_from(copy, "status");
        Ok(())
    }
}
