//! PodDisruptionBudgets, which a drain in the super cluster obeys.

use anyhow::Result;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::Value;

use crate::conversion::keys;
use crate::conversion::selector::without_label;
use crate::json::Json;
use crate::plan::KindSpec;
use crate::plan::downward::{self, Downward, RuleContext};

pub(crate) static DISRUPTION_BUDGET: KindSpec =
    KindSpec::downward::<PodDisruptionBudget>("poddisruptionbudgets", |input, plan| {
        downward::plan(&Rule, input, plan)
    });

struct Rule;

impl Downward for Rule {
    fn create(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        self.update(context, original, copy)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_down(original, copy);
        copy.copy_from(original, "spec");
        copy.clear("spec", &["maxUnavailable"]);
        copy.set("spec.minAvailable", min_available(original));
        if original.has("spec.selector") {
            let selector = without_label(original.at("spec.selector"), keys::DRAIN_OVERDUE);
            copy.set("spec.selector", selector);
        }
        Ok(())
    }
}

/// A percentage or `maxUnavailable` needs the scale of the pods' controller, which only the tenant
/// has. Until the tenant's disruption controller has worked the number out, nothing is evicted.
fn min_available(original: &Value) -> i64 {
    let is_observed =
        original.at("status.observedGeneration") == original.at("metadata.generation");
    let worked_out = original.at("status.desiredHealthy").as_i64().filter(|_| is_observed);
    original.at("spec.minAvailable").as_i64().or(worked_out).unwrap_or(i32::MAX.into())
}
