//! Makes a pod's copy, once all that goes into it is there: nothing can be added later.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mc_core::ObjectKey;
use mc_runtime::cache::Target;
use mc_runtime::queue::{Next, is_routine};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::{tokens, update};
use crate::conversion::pod::{self, Surroundings};
use crate::conversion::secret::{is_legacy_token, legacy_name};
use crate::conversion::service::cluster_ip;
use crate::conversion::{Refusal, keys};
use crate::held::{Object, Objects};
use crate::json::Json;
use crate::key::Kind;
use crate::namespaces;
use crate::run::{Run, Side, Standing, name_taken};

/// How long a pod waits before it is told why.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) async fn create(
    run: &mut Run<'_>,
    original: Object,
    standing: Standing,
    is_occupied: bool,
) -> Result<Next> {
    let outcome = attempt(run, &original, standing, is_occupied).await;
    let Err(error) = &outcome else { return outcome };
    let told = match run.refusal(error) {
        Some(refusal) => refusal,
        None if is_routine(error) => return outcome,
        // Its cause is in the syncer's log, and may not be for a tenant to read.
        None => Refusal {
            reason: "FailedCreate",
            message: "the syncer could not make its copy, and keeps trying".to_owned(),
        },
    };
    run.warn(&told).await;
    // A controller's pods are seen by few, and may be replaced before anybody looks.
    if let Some(owner) = original.items("metadata.ownerReferences").first() {
        let target = Target {
            key: run.key.object.sibling(owner.text("name")),
            uid: owner.text("uid").to_owned(),
            resource_version: String::new(),
        };
        let (kind, note) = (
            (owner.text("apiVersion"), owner.text("kind")),
            told.message.replace(original.name(), "(a pod)"),
        );
        run.syncer
            .writer
            .warn_beside(&run.tenant.pods, Some(kind), &target, "FailedCreate", &note)
            .await;
    }
    outcome
}

async fn attempt(
    run: &mut Run<'_>,
    original: &Object,
    standing: Standing,
    is_occupied: bool,
) -> Result<Next> {
    ensure!(
        !original.has("spec.nodeName"),
        Refusal::unsupported("a pod cannot choose its node with spec.nodeName")
    );
    ensure!(!is_occupied, name_taken());
    let mut restrained = original.json.clone();
    let reports = update::restrain(run, &mut restrained, None)?;
    // A dry run shows what would follow the writes that it has only printed.
    if let Some(missing) =
        awaited(run, original, standing)?.filter(|_| !run.syncer.writer.is_dry_run())
    {
        let message = format!("it waits for {missing} in the super cluster");
        run.tenant.notes.wait(&run.key.object);
        run.hold(&message);
        if run.held_for() >= PATIENCE {
            bail!(Refusal { reason: "FailedCreate", message });
        }
        return Ok(Next::After(PATIENCE));
    }
    let copy = pod::convert(&surroundings(run, original)?, &restrained, &pod::STEPS)?;
    run.report(&reports).await;
    tokens::provide(run, original).await?;
    // An older cluster would drop what it does not know, and run something else than was asked.
    run.create(Side::Super, &run.syncer.host.pods, Change::CreateWhole(copy)).await?;
    Ok(Next::WhenWoken)
}

/// What must have a copy first.
fn awaited(run: &Run<'_>, original: &Value, standing: Standing) -> Result<Option<String>> {
    let (host, tenant, key) = (&run.syncer.host, run.tenant, &run.key.object);
    if standing != Standing::Open {
        let note = tenant.notes.get(Kind::Namespace, &ObjectKey::cluster_scoped(&key.namespace));
        ensure!(
            note.held.is_none_or(|(_, why)| why != namespaces::taken().message),
            namespaces::taken()
        );
        return Ok(Some("its namespace".to_owned()));
    }
    let account = original.text("spec.serviceAccountName");
    if !account.is_empty() && !host.of(Kind::ServiceAccount).has(&run.copy_key().sibling(account)) {
        return Ok(Some(format!("the ServiceAccount {account}")));
    }
    if control_plane(run)?.is_none() {
        return Ok(Some("the Service of its API server".to_owned()));
    }
    let services = tenant.of(Kind::Service);
    let linked = if pod::has_links(&tenant.conversion, original) {
        services.keys_in(&key.namespace)
    } else {
        Vec::new()
    };
    for service in linked.into_iter().chain(Some(dns()).filter(|dns| services.has(dns))) {
        let copy =
            ObjectKey::new(tenant.conversion.super_namespace(&service.namespace), &service.name);
        // Its variables are not worth waiting for one that is refused or keeps failing. DNS is.
        let is_stuck = service != dns() && tenant.notes.get(Kind::Service, &service).is_stuck();
        if !is_stuck && !host.of(Kind::Service).has(&copy) {
            return Ok(Some(format!("the Service {service}")));
        }
    }
    Ok(None)
}

pub(super) fn surroundings<'a>(run: &Run<'a>, original: &Value) -> Result<Surroundings<'a>> {
    let (host, tenant, home) = (&run.syncer.host, run.tenant, run.copy_key());
    let mut legacy_secrets = BTreeMap::new();
    for name in pod::secrets_named(original) {
        let secret = tenant.of(Kind::Secret).find(&run.key.object.sibling(&name))?;
        let Some(secret) = secret.filter(|secret| is_legacy_token(secret)) else { continue };
        let copies = host.of(Kind::Secret).list(&home.sibling(&name))?;
        let copy =
            copies.iter().find(|copy| Object::of(copy).label(keys::SECRET_UID) == secret.uid());
        legacy_secrets.insert(
            name,
            copy.map_or_else(|| legacy_name(&secret), |copy| copy.target.key.name.clone()),
        );
    }
    let json = |objects: Vec<Object>| objects.into_iter().map(|object| object.json).collect();
    Ok(Surroundings {
        conversion: &tenant.conversion,
        control_plane: control_plane(run)?.map_or(json!({}), |service| service.json),
        services: if pod::has_links(&tenant.conversion, original) {
            json(host.of(Kind::Service).find_in(&home.namespace)?)
        } else {
            Vec::new()
        },
        nameserver: own_service(run, &dns())?.as_deref().and_then(cluster_ip).map(str::to_owned),
        namespaces: if pod::selects_namespaces(original) {
            json(tenant.namespaces.find_in("")?)
        } else {
            Vec::new()
        },
        legacy_secrets,
    })
}

fn control_plane(run: &Run<'_>) -> Result<Option<Object>> {
    let service = match &run.syncer.host.api_servers {
        Some(services) => services.find(&run.tenant.conversion.control_plane_service())?,
        None => own_service(run, &crate::rules::endpoints::api_server())?,
    };
    Ok(service.filter(|service| cluster_ip(service).is_some()))
}

/// The copy of one of the tenant's Services. Another tenant may have the name of its namespace.
fn own_service(run: &Run<'_>, key: &ObjectKey) -> Result<Option<Object>> {
    let copy = ObjectKey::new(run.tenant.conversion.super_namespace(&key.namespace), &key.name);
    let copy = run.syncer.host.of(Kind::Service).find(&copy)?;
    Ok(copy
        .filter(|copy| crate::conversion::virtual_owner(copy) == (&run.key.tenant, &key.namespace)))
}

fn dns() -> ObjectKey {
    ObjectKey::new("kube-system", "kube-dns")
}
