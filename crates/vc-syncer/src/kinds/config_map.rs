//! ConfigMaps. This is the smallest kind, and the one to copy for a new one.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use crate::conversion::forbidden;
use crate::conversion::names::{self, TENANT_ROOT_CA};
use crate::json::Json;
use crate::plan::KindSpec;
use crate::plan::downward::{self, Downward, RuleContext};

pub(crate) static CONFIG_MAP: KindSpec = KindSpec {
    // The super cluster has a kube-root-ca.crt of its own in every Namespace.
    super_name: names::super_config_map,
    tenant_name: names::tenant_config_map,
    is_dependency: true,
    ..KindSpec::downward::<ConfigMap>("configmaps", |input, plan| {
        downward::plan(&Rule, input, plan)
    })
};

struct Rule;

impl Downward for Rule {
    fn wants(&self, _: &RuleContext<'_>, original: &Value) -> Result<bool> {
        ensure!(
            original.name() != TENANT_ROOT_CA,
            forbidden("this name is reserved for the copy of kube-root-ca.crt")
        );
        Ok(true)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_down(original, copy);
        ["data", "binaryData", "immutable"]
            .iter()
            .for_each(|field| copy.copy_from(original, field));
        Ok(())
    }
}
