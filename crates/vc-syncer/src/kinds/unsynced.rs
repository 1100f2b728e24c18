//! Kinds that a tenant's API server accepts and that have no effect there. Each object gets an Event.

use anyhow::Result;
use k8s_openapi::api::networking::v1::Ingress;

use crate::conversion::unsupported;
use crate::plan::{Input, KindSpec, Plan, Side};

pub(crate) static INGRESS: KindSpec = KindSpec {
    metric_name: Some("Ingresses"),
    unless_flag: Some("ingress"),
    sides: &[Side::Tenant],
    ..KindSpec::downward::<Ingress>("unsynced-ingresses", |input, plan| {
        // An ingress controller inside the tenant may be serving it.
        let is_served =
            input.original()?.is_some_and(|it| it["status"]["loadBalancer"]["ingress"].is_array());
        let why =
            "Ingresses are not synced; that needs the syncer's --extra-syncing-resources=ingress";
        if is_served { Ok(()) } else { report(input, plan, why) }
    })
};

pub(crate) static RESOURCE_CLAIM: KindSpec = KindSpec {
    name: "ResourceClaim",
    api: || {
        let versions = &["v1", "v1beta2", "v1beta1"];
        mc_runtime::Kind::foreign("Kubernetes 1.34", "resource.k8s.io", "ResourceClaim", versions)
    },
    sides: &[Side::Tenant],
    tenant_watch: |watch| watch.optional().metadata_only(),
    ..KindSpec::downward::<Ingress>("unsynced-resourceclaims", |input, plan| {
        report(input, plan, "resource claims are not synced; request an extended resource instead")
    })
};

fn report(input: &Input<'_>, plan: &mut Plan, why: &str) -> Result<()> {
    plan.report(Vec::from_iter(input.original()?.map(|_| unsupported(why))));
    Ok(())
}
