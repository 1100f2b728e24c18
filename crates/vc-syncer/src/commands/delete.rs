//! `tenant delete`.

use anyhow::Result;
use mc_runtime::output;
use mc_runtime::writer::Change;

use super::tenant::{Consent, Tenant, Waiting};
use crate::json::Json;
use crate::kinds::claim::CLAIM;

pub(super) async fn run(tenant: &Tenant<'_>, consent: Consent, waiting: Waiting) -> Result<()> {
    let (found, claims) = (tenant.get().await?, tenant.list(&CLAIM).await?);
    let fields = [
        "metadata.namespace",
        "metadata.name",
        "spec.resources.requests.storage",
        "spec.volumeName",
    ];
    let rows = claims.iter().map(|claim| fields.map(|field| claim.text(field).to_owned()));
    let claims = match claims.is_empty() {
        true => "It has no claims.\n".to_owned(),
        false => format!(
            "These claims go too:\n\n{}\n",
            output::table(["NAMESPACE", "CLAIM", "SIZE", "VOLUME"], rows)
        ),
    };
    tenant
        .confirm(
            consent,
            &format!("This deletes {}, with all that it has in this cluster. {claims}", tenant.key),
        )
        .await?;
    tenant.runtime.writer().apply(&tenant.virtual_clusters, Change::delete(&found)).await?;

    let is_pending = async || {
        if tenant
            .virtual_clusters
            .fetch(&tenant.key)
            .await?
            .is_some_and(|it| it.target.uid == found.target.uid)
        {
            return Ok(Some("It waits for the syncer.".to_owned()));
        }
        let all = tenant.all_namespaces().await?;
        let count = all.iter().filter(|it| it.owner == tenant.key && it.is_terminating).count();
        Ok((count > 0).then(|| format!("{count} of its namespaces have yet to go.")))
    };
    if tenant.wait(waiting, is_pending).await? {
        output::print(&format!("{} is deleted.\n", tenant.key.name));
    }
    Ok(())
}
