//! Keeps a tenant's view of one of the super cluster's objects, by the [`Upward`] rule of its kind.

use mc_runtime::writer::{Change, WriteError};

use crate::conversion::Refusal;
use crate::held::Objects;
use crate::json::Json;
use crate::metrics;
use crate::rules::{Scene, Upward};
use crate::run::{Run, Side};

pub(crate) async fn sync(run: &mut Run<'_>, rule: &dyn Upward) -> anyhow::Result<()> {
    let (key, kind) = (&run.key.object, run.key.kind);
    let (sources, views) = (run.syncer.host.of(kind), run.tenant.of(kind));
    let scene = Scene::of(run).await?;
    let shown = |source: Option<crate::held::Object>| {
        source.map_or(Ok(None), |source| rule.show(&scene, &source))
    };
    match (shown(sources.find(key)?)?, run.original(views)?) {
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
            let outcome = run.converge(Side::Tenant, views, &mut view, updated).await;
            let is_refused = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(WriteError::Refused(why)) if why.contains(" is invalid"));
            if !(rule.is_replaceable() && outcome.as_ref().is_err_and(is_refused)) {
                return outcome;
            }
            run.write(Side::Tenant, views, Change::Delete(view.target)).await?;
        }
        (None, Some(view)) => {
            if !rule.is_still_wanted(&scene, sources.find_live(key).await?.as_deref())? {
                run.write(Side::Tenant, views, Change::Delete(view.target)).await?;
                metrics::REMEDIES
                    .with_label_values(&[format!("DeletedOrphanTenant{}", kind.plural())])
                    .inc();
            }
        }
    }
    Ok(())
}

fn hidden() -> Refusal {
    Refusal {
        reason: "NameTaken",
        message: "it hides one of this name in the super cluster; delete it to get that".to_owned(),
    }
}
