//! Keeps a tenant's view of one of the super cluster's objects, by the [`Upward`] rule of its kind.

use mc_runtime::writer::{Change, WriteError};
use serde_json::Value;

use crate::conversion::{Refusal, keys};
use crate::held::{Object, Objects};
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::key::Kind;
use crate::metrics;
use crate::rules::{self, Scene, Upward};
use crate::run::{Run, Side};

pub(crate) async fn sync(run: &mut Run<'_>, rule: &dyn Upward) -> anyhow::Result<()> {
    let (key, kind) = (&run.key.object, run.key.kind);
    let (sources, views) = (run.syncer.host.of(kind), run.tenant.of(kind));
    let scene = Scene::of(run).await?;
    let shown = |source: &Option<Object>| {
        source.as_ref().map_or(Ok(None), |source| rule.show(&scene, source))
    };
    let (mut source, view) = (sources.find(key)?, run.original(views)?);
    let mut wanted = shown(&source)?;
    if let (Some(edited), Some(view), Some(_)) = (&mut source, &view, &wanted) {
        let mut chosen = edited.json.clone();
        if let Some(refusal) = rule.send_down(view, &mut chosen) {
            run.warn(&refusal).await;
        }
        if chosen != edited.json {
            send_down(run, kind, edited).await?;
            wanted = shown(&source)?;
        }
    }
    match (wanted, view) {
        (None, None) => {}
        (Some(wanted), None) => {
            if run.should_look_live()
                && let Some(own) = views.find_live(key).await?
            {
                run.subject = Some(own.target);
                return Err(hidden().into());
            }
            run.create(Side::Tenant, views, Change::Create(wanted)).await?;
        }
        (wanted, Some(own)) if !rule.is_ours(&own) => {
            return wanted.map_or(Ok(()), |_| Err(hidden().into()));
        }
        (_, Some(view)) if view.is_terminating() => {}
        (Some(wanted), Some(mut view)) => {
            let mut updated = view.json.clone();
            rule.update(&wanted, &mut updated);
            follow_keys(run, &wanted, &mut updated).await?;
            let outcome = run.converge(Side::Tenant, views, &mut view, updated).await;
            let is_refused = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(WriteError::Refused(why)) if why.contains(" is invalid"));
            if !(rule.is_replaceable() && outcome.as_ref().is_err_and(is_refused)) {
                return outcome;
            }
            run.write(Side::Tenant, views, Change::Delete(view.target)).await?;
        }
        (None, Some(view)) => {
            let source = sources.find_live(key).await?;
            if !rule.is_still_wanted(&scene, source.as_deref(), &view)?
                && !hold_if_in_use(run, &view).await?
            {
                run.write(Side::Tenant, views, Change::Delete(view.target)).await?;
                metrics::REMEDIES
                    .with_label_values(&[format!("DeletedOrphanTenant{}", kind.plural())])
                    .inc();
            }
        }
    }
    Ok(())
}

/// Gives `source` what the tenant has chosen in its view. That is read live, since data may depend on it.
pub(crate) async fn send_down(
    run: &mut Run<'_>,
    kind: Kind,
    source: &mut Object,
) -> anyhow::Result<()> {
    let view = run.tenant.of(kind).find_live(&source.target.key).await?;
    let Some((rule, view)) =
        rules::upward(kind).zip(view).filter(|(rule, view)| rule.is_ours(view))
    else {
        return Ok(());
    };
    let mut wanted = source.json.clone();
    rule.send_down(&view, &mut wanted);
    run.converge(Side::Super, run.syncer.host.of(kind), source, wanted).await
}

/// Gives `view` the labels and annotations of `wanted`, but for those that the tenant has written.
async fn follow_keys(run: &Run<'_>, wanted: &Value, view: &mut Value) -> anyhow::Result<()> {
    if [LABELS, ANNOTATIONS].iter().all(|map| wanted.entries(map).eq(view.entries(map))) {
        return Ok(());
    }
    let foreign = run.tenant.of(run.key.kind).foreign_keys(&run.key.object).await?;
    for (map, foreign) in [(LABELS, foreign.labels), (ANNOTATIONS, foreign.annotations)] {
        view.at_mut(map).and_then(Value::as_object_mut).into_iter().for_each(|map| map.clear());
        wanted.entries(map).for_each(|(key, value)| view.put(map, key, value.clone()));
        for (key, value) in foreign.into_iter().filter(|(key, _)| key != keys::UID) {
            view.put(map, &key, value);
        }
    }
    Ok(())
}

/// Deleting a CRD would delete the tenant's objects of it. Returns whether `view` is held for that.
async fn hold_if_in_use(run: &mut Run<'_>, view: &Object) -> anyhow::Result<bool> {
    if run.key.kind != Kind::CustomResourceDefinition {
        return Ok(false);
    }
    let served = view.items("spec.versions").iter().find(|version| version["served"] == true);
    let (group, plural) = (view.text("spec.group"), view.text("spec.names.plural"));
    // Without a served version nobody can tell.
    if let Some(version) = served
        && !run.tenant.remote.has_objects(group, version.text("name"), plural).await?
    {
        return Ok(false);
    }
    let why = format!(
        "it is no longer published, and stays while this cluster may have objects of it; delete those, or run `kubectl delete crd {}` in the tenant",
        view.name()
    );
    run.hold_deletion(run.tenant.of(run.key.kind), &view.target, &why).await;
    Ok(true)
}

fn hidden() -> Refusal {
    Refusal {
        reason: "NameTaken",
        message: "it hides one of this name in the super cluster; delete it to get that".to_owned(),
    }
}
