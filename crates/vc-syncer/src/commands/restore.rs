//! `tenant restore`. It deletes no claim: the syncer holds those that the snapshot does not know.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mc_core::ObjectKey;
use mc_runtime::output;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::etcd::Etcd;
use super::snapshot::{self, Header};
use super::tenant::{Consent, Tenant, Waiting, pending, progress};
use crate::api::phase;
use crate::control_plane::pki::Pki;
use crate::control_plane::{self, PKI, versions};
use crate::conversion::keys;
use crate::conversion::names::SYSTEM;
use crate::json::Json;
use crate::kinds::namespace::NAMESPACE;
use crate::kinds::pod::POD;
use crate::kinds::secret::SECRET;

pub(super) async fn run(
    tenant: &Tenant<'_>,
    path: &Path,
    consent: Consent,
    waiting: Waiting,
) -> Result<()> {
    let (header, count) =
        snapshot::verify(path).with_context(|| format!("cannot use {}", path.display()))?;
    let found = tenant.get_hosted().await?;
    let (cluster_key, written) = (&found.tenant.key, &header.kubernetes);
    let running = found
        .version
        .as_deref()
        .with_context(|| format!("{} has never run: {}", tenant.key, progress(&found)))?;
    ensure!(
        versions::can_read(running, written),
        "{running} cannot read what {written} has stored; restore it to a tenant that is created with `--version {written}`"
    );
    let mut systems = tenant.all_namespaces().await?;
    systems.retain(|it| it.namespace == SYSTEM && !it.is_terminating);
    if let Some(other) =
        systems.iter().find(|it| it.uid == header.identity && it.owner != tenant.key)
    {
        bail!("it is a snapshot of {}, which exists; a clone would not be synced", other.owner);
    }
    let is_its_own = systems.iter().any(|it| it.uid == header.identity);
    let warning = format!(
        "This replaces all objects of {} by the {count} that {} had at {}. No claim is deleted.\n",
        tenant.key, header.tenant, header.taken
    );
    tenant.confirm(consent, &warning).await?;

    let set_restoring = async |value: Value| {
        tenant.patch(json!({"metadata": {"annotations": {keys::RESTORING: value}}})).await
    };
    set_restoring("true".into()).await?;
    if !tenant.wait(waiting.anyway(), async || pending_etcd(tenant, cluster_key).await).await? {
        return Ok(());
    }
    let write = async {
        connect(tenant, cluster_key).await?.replace_all(snapshot::entries(path)?).await?;
        if is_its_own { Ok(()) } else { take_identity(tenant, cluster_key, &header, waiting).await }
    };
    write.await.context("the tenant stays stopped until this command is run again")?;
    set_restoring(Value::Null).await?;

    let is_pending =
        async || tenant.get().await.map(|it| pending(&it).filter(|_| it.phase != phase::PAUSED));
    tenant.wait(waiting, is_pending).await?;
    let advice =
        if is_its_own { "" } else { " It has the snapshot's CA, so get its kubeconfig again." };
    output::print(&format!("{} is restored.{advice}\n", tenant.key.name));
    Ok(())
}

/// What is missing until etcd runs alone, and the syncer has let go of the tenant.
async fn pending_etcd(tenant: &Tenant<'_>, cluster_key: &str) -> Result<Option<String>> {
    let pod = tenant.fetch(&POD, &ObjectKey::new(cluster_key, control_plane::POD)).await?;
    let is_alone =
        pod.is_some_and(|pod| !pod.has("spec.initContainers") && control_plane::is_ready(&pod));
    if !is_alone || tenant.get().await?.phase != phase::RESTORING {
        return Ok(Some("Its control plane restarts with nothing but etcd.".to_owned()));
    }
    Ok(connect(tenant, cluster_key).await.err().map(|error| format!("{error:#}")))
}

async fn connect(tenant: &Tenant<'_>, cluster_key: &str) -> Result<Etcd> {
    Etcd::connect(tenant.runtime.client(), cluster_key, &tenant.pki(cluster_key).await?).await
}

/// Makes a new tenant the one of the snapshot. A tenant that is that one already keeps its keys, which
/// may have been replaced on purpose.
async fn take_identity(
    tenant: &Tenant<'_>,
    cluster_key: &str,
    header: &Header,
    waiting: Waiting,
) -> Result<()> {
    let writer = tenant.runtime.writer();
    let secret = tenant
        .fetch(&SECRET, &ObjectKey::new(cluster_key, PKI))
        .await?
        .context("its keys are missing")?;
    let roots = Pki(header.pki.clone()).data();
    let data =
        Value::from_iter(secret.entries("data").map(|(file, _)| (file, roots[file].clone())));
    writer
        .apply(&tenant.reader(&SECRET), Change::Patch(secret.target.clone(), json!({"data": data})))
        .await?;
    let is_pending = async || {
        Ok(tenant
            .pki(cluster_key)
            .await?
            .get("apiserver.crt")
            .is_empty()
            .then(|| "It waits for new certificates.".to_owned()))
    };
    tenant.wait(waiting.anyway(), is_pending).await?;

    for system in tenant
        .all_namespaces()
        .await?
        .iter()
        .filter(|it| it.owner == tenant.key && it.namespace == SYSTEM)
    {
        let patch = json!({"metadata": {"annotations": {keys::UID: header.identity}}});
        writer
            .apply(&tenant.reader(&NAMESPACE), Change::Patch(system.target.clone(), patch))
            .await?;
    }
    Ok(())
}
