//! `tenant pause` and `tenant resume`.

use anyhow::Result;
use mc_runtime::output;
use serde_json::{Value, json};

use super::tenant::{Consent, Tenant, Waiting, pending, progress};
use crate::api::phase;
use crate::conversion::keys;
use crate::conversion::pod::has_ended;
use crate::json::Json;
use crate::kinds::pod::POD;

pub(super) async fn pause(tenant: &Tenant<'_>, consent: Consent, waiting: Waiting) -> Result<()> {
    tenant.get_hosted().await?;
    let pods = tenant.list(&POD).await?;
    let lost = pods.iter().filter(|pod| {
        !pod.annotation(keys::UID).is_empty() && !has_ended(pod) && !has_controller(pod)
    });
    let lost = Vec::from_iter(
        lost.map(|pod| [pod.annotation(keys::NAMESPACE), pod.name()].map(str::to_owned)),
    );
    if !lost.is_empty() {
        let table = output::table(["NAMESPACE", "POD"], lost);
        tenant
            .confirm(
                consent,
                &format!("These pods have no controller, and will not come back:\n\n{table}\n"),
            )
            .await?;
    }
    tenant.patch(json!({"spec": {"controlPlane": {"paused": true}}})).await?;
    let is_pending =
        async || tenant.get().await.map(|it| (it.phase != phase::PAUSED).then(|| progress(&it)));
    if tenant.wait(waiting, is_pending).await? {
        output::print(&format!("{} is paused.\n", tenant.key.name));
    }
    Ok(())
}

pub(super) async fn resume(tenant: &Tenant<'_>, waiting: Waiting) -> Result<()> {
    tenant.get_hosted().await?;
    tenant.patch(json!({"spec": {"controlPlane": {"paused": null}}})).await?;
    if tenant.wait(waiting, async || tenant.get().await.map(|it| pending(&it))).await? {
        output::print(&format!("{} is ready.\n", tenant.key.name));
    }
    Ok(())
}

fn has_controller(copy: &Value) -> bool {
    let owners: Value = serde_json::from_str(copy.annotation(keys::OWNERS)).unwrap_or_default();
    owners.items("").iter().any(|owner| owner["controller"] == true)
}
