//! The super cluster admits no pod whose ServiceAccount it lacks. Only the name matters there.

use anyhow::Result;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::Value;

use crate::json::Json;
use crate::plan::downward::{self, Downward, RuleContext};
use crate::plan::{KindSpec, has_owner_annotations};

pub(crate) static SERVICE_ACCOUNT: KindSpec = KindSpec {
    // There is no label selector, since upstream does not label the `default` account that it
    // adopts.
    super_watch: |watch| watch.filter(has_owner_annotations),
    is_dependency: true,
    ..KindSpec::downward::<ServiceAccount>("serviceaccounts", |input, plan| {
        downward::plan(&Rule, input, plan)
    })
};

struct Rule;

impl Downward for Rule {
    fn create(&self, _: &mut RuleContext<'_>, _: &Value, copy: &mut Value) -> Result<()> {
        copy.clear("", &["secrets"]);
        Ok(())
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_down(original, copy);
        Ok(())
    }

    fn adopt(&self, _: &RuleContext<'_>, existing: &mut Value) -> bool {
        self.expects_existing(existing)
    }

    fn expects_existing(&self, original: &Value) -> bool {
        original.name() == "default"
    }
}
