//! The super cluster admits no pod whose ServiceAccount it lacks. Only the name matters there.

use anyhow::Result;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::Value;

use crate::json::{ANNOTATIONS, Json};
use crate::plan::downward::{self, Downward, RuleContext};
use crate::plan::{KindSpec, has_owner_annotations};
use crate::policy::{allows, violation};

/// Helm puts these annotations on everything, so they are dropped without a warning.
const HARMLESS: [&str; 2] = ["meta.helm.sh/", "helm.sh/"];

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
    fn create(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        copy.clear("", &["secrets"]);
        for (key, _) in own_annotations(context, original) {
            copy.put(ANNOTATIONS, key, Value::Null);
        }
        self.update(context, original, copy)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        let (allowed, current) = (&context.policy.allow_service_account_annotations, copy.clone());
        context.conversion.copy_meta_down(original, copy);
        for (key, value) in own_annotations(context, original) {
            if allows(allowed, key) {
                continue;
            }
            let kept = &current.at(ANNOTATIONS)[key];
            copy.put(ANNOTATIONS, key, kept.clone());
            if !HARMLESS.iter().any(|prefix| key.starts_with(prefix)) {
                context.warnings.push(violation(
                    kept == value,
                    &format!("the annotation {key}"),
                    "--allow-service-account-annotations",
                ));
            }
        }
        Ok(())
    }

    fn adopt(&self, _: &RuleContext<'_>, existing: &mut Value) -> bool {
        self.expects_existing(existing)
    }

    fn expects_existing(&self, original: &Value) -> bool {
        original.name() == "default"
    }
}

fn own_annotations<'a>(
    context: &RuleContext<'_>,
    original: &'a Value,
) -> Vec<(&'a String, &'a Value)> {
    let conversion = context.conversion;
    original
        .entries(ANNOTATIONS)
        .filter(|(key, _)| !conversion.is_opaque(key) && !conversion.is_transparent(key))
        .collect()
}
