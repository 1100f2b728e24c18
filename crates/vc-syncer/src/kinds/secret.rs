//! Secrets. The copy of a legacy token is an opaque Secret of another name.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;

use crate::conversion::names::TOKEN_SECRET;
use crate::conversion::secret::{is_legacy_token, to_opaque};
use crate::conversion::{forbidden, keys};
use crate::json::Json;
use crate::plan::KindSpec;
use crate::plan::downward::{self, Downward, RuleContext};

pub(crate) static SECRET: KindSpec = KindSpec {
    is_dependency: true,
    ..KindSpec::downward::<Secret>("secrets", |input, plan| downward::plan(&Rule, input, plan))
};

/// Whether a tenant's Secret shows one that a controller has written in the super cluster.
pub(super) fn is_view(secret: &Value) -> bool {
    !secret.label(keys::SHARED).is_empty()
}

struct Rule;

impl Downward for Rule {
    fn wants(&self, _: &RuleContext<'_>, original: &Value) -> Result<bool> {
        let is_reserved = original.name().starts_with(TOKEN_SECRET) && !is_legacy_token(original);
        ensure!(
            !is_reserved,
            forbidden(format!(
                "names that begin with {TOKEN_SECRET} are reserved for pods' tokens"
            ))
        );
        Ok(!is_view(original))
    }

    fn create(&self, _: &mut RuleContext<'_>, original: &Value, copy: &mut Value) -> Result<()> {
        if is_legacy_token(original) {
            to_opaque(original, copy);
        }
        Ok(())
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        let prefix = copy.at("metadata.generateName").clone();
        context.conversion.copy_meta_down(original, copy);
        if is_legacy_token(original) {
            copy.set("metadata.generateName", prefix);
        }
        ["data", "immutable"].iter().for_each(|field| copy.copy_from(original, field));
        Ok(())
    }

    fn keeps_original_name(&self, original: &Value) -> bool {
        !is_legacy_token(original)
    }
}
