//! The plan of a kind that the super cluster owns: it keeps a tenant's *view* of each *source*.

use anyhow::{Result, bail};
use mc_core::Warning;
use mc_runtime::cache::ObjectVersion;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::{Input, Kind, Plan, Side, Step, rejected};
use crate::conversion::keys;
use crate::json::{ANNOTATIONS, Json, LABELS};
use crate::object::Object;

/// The rules that are specific to one upward kind.
pub(crate) trait Upward {
    /// The tenant's view of `source`, if it gets one.
    fn desired(&self, input: &Input<'_>, source: &Value) -> Result<Option<Value>>;

    /// Whether an object of the tenant's is such a view, and not its own.
    fn is_ours(&self, object: &Value) -> bool;

    /// Edits `view` to match `desired`, but for labels and annotations.
    fn update(&self, desired: &Value, view: &mut Value);

    /// Applies the tenant's permitted edits of `view` to `source`. Returns a warning for a refused
    /// edit.
    fn send_down(&self, _: &Input<'_>, _view: &Value, _source: &mut Value) -> Option<Warning> {
        None
    }

    /// Whether a view that cannot be updated may be deleted and made anew.
    fn is_replaceable(&self) -> bool {
        false
    }

    /// Whether to keep a view that the caches say is unwanted. `source` has been read live.
    fn is_still_wanted(
        &self,
        input: &Input<'_>,
        source: Option<&Value>,
        _view: &Value,
    ) -> Result<bool> {
        Ok(source.map(|source| self.desired(input, source)).transpose()?.flatten().is_some())
    }

    /// Why a view that is not wanted stays all the same, and how to release it.
    fn reason_to_hold(&self, _: &Input<'_>, _view: &Value) -> Result<Option<String>> {
        Ok(None)
    }
}

pub(crate) fn plan(rule: &dyn Upward, input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let (kind, key) = (input.kind, input.key);
    let view = input.original()?;
    let mut desired = None;
    if let Some(mut source) = input.caches.get(Side::Super, kind, key)? {
        desired = rule.desired(input, &source)?;
        if let Some(view) = view.as_ref().filter(|_| desired.is_some()) {
            let mut chosen = source.json.clone();
            rule.send_down(input, view, &mut chosen)
                .into_iter()
                .for_each(|it| plan.push(Step::Warn(it)));
            if chosen != source.json {
                send_down(rule, input, plan, kind, &mut source)?;
                desired = rule.desired(input, &source)?;
            }
        }
    }
    match (desired, view) {
        (Some(_), Some(own)) if !rule.is_ours(&own) => bail!(hidden()),
        (_, Some(view)) if !rule.is_ours(&view) || view.is_terminating() => {}
        (Some(desired), Some(view)) => update(rule, input, plan, &desired, view)?,
        (Some(desired), None) => {
            if input.state.may_have_conflict()
                && let Some(own) = input.get_live(Side::Tenant, kind, key)?
            {
                plan.subject = Some(own.target);
                bail!(hidden());
            }
            plan.write(Side::Tenant, kind, Change::Create(desired));
        }
        (None, Some(view)) => {
            let source = input.get_live(Side::Super, kind, key)?;
            if !rule.is_still_wanted(input, source.as_deref(), &view)? {
                let (side, target) = (Side::Tenant, view.target.clone());
                match rule.reason_to_hold(input, &view)? {
                    Some(why) => plan.push(Step::HoldDeletion { side, target, why }),
                    None => plan.delete_orphan(side, kind, Change::Delete(target)),
                }
            }
        }
        (None, None) => {}
    }
    Ok(())
}

/// Sends the tenant's edits of its view down to `source`. The view is read live, since a stale one
/// could cost a volume's data.
pub(crate) fn send_down(
    rule: &dyn Upward,
    input: &Input<'_>,
    plan: &mut Plan,
    kind: Kind,
    source: &mut Object,
) -> Result<()> {
    let view = input.get_live(Side::Tenant, kind, &source.target.key)?;
    let Some(view) = view.filter(|view| rule.is_ours(view)) else { return Ok(()) };
    let mut desired = source.json.clone();
    rule.send_down(input, &view, &mut desired);
    plan.converge(input, (Side::Super, kind), source, desired)
}

fn update(
    rule: &dyn Upward,
    input: &Input<'_>,
    plan: &mut Plan,
    desired: &Value,
    mut view: Object,
) -> Result<()> {
    match input.rejections.first() {
        None => {}
        // The field is immutable. Deleting the view enqueues this key, and that recreates it.
        Some(rejection) if rejection.invalid_field("").is_some() => {
            plan.write(Side::Tenant, input.kind, Change::Delete(view.target));
            return Ok(());
        }
        Some(rejection) => return Err(rejected(Side::Tenant, rejection)),
    }
    let mut updated = view.json.clone();
    rule.update(desired, &mut updated);
    follow_keys(input, desired, &view.target, &mut updated)?;
    let converge =
        |plan: &mut Plan| plan.converge(input, (Side::Tenant, input.kind), &mut view, updated);
    if rule.is_replaceable() { plan.attempt(converge) } else { converge(plan) }
}

/// Gives `view` the labels and annotations of `desired`, but for those that the tenant has written.
fn follow_keys(
    input: &Input<'_>,
    desired: &Value,
    target: &ObjectVersion,
    view: &mut Value,
) -> Result<()> {
    if [LABELS, ANNOTATIONS].iter().all(|map| desired.entries(map).eq(view.entries(map))) {
        return Ok(());
    }
    let foreign = input.foreign_keys(input.kind, target)?;
    for (map, foreign) in [(LABELS, foreign.labels), (ANNOTATIONS, foreign.annotations)] {
        view.at_mut(map).and_then(Value::as_object_mut).into_iter().for_each(|map| map.clear());
        desired.entries(map).for_each(|(key, value)| view.put(map, key, value.clone()));
        for (key, value) in foreign.into_iter().filter(|(key, _)| key != keys::UID) {
            view.put(map, &key, value);
        }
    }
    Ok(())
}

fn hidden() -> Warning {
    Warning {
        reason: "NameTaken",
        message: "it hides one of this name in the super cluster; delete it to get that".to_owned(),
    }
}
