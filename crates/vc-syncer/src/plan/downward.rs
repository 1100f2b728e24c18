//! The plan of a kind that tenants own: it keeps a copy of each object in the super cluster.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use mc_core::Warning;
use mc_runtime::queue::Pending;
use mc_runtime::writer::Change;
use serde_json::Value;

use super::{FailureReport, Input, MOST_REPORTS, NamespaceState, Plan, Side, Step, name_taken};
use crate::conversion::{Conversion, keys};
use crate::json::{ANNOTATIONS, Json};
use crate::object::{DATA, Object};
use crate::policy::{Policy, exposure};

/// Takes out of a copy the access that its original, the first argument, no longer gives, and adds
/// nothing. Returns whether anything is left of the copy.
pub(crate) type Narrowing = fn(&Value, &mut Value) -> bool;

/// The rules that are specific to one downward kind.
pub(crate) trait Downward {
    /// Edits `copy` into what it should be.
    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()>;

    /// For an update that is refused, which must not keep open what the tenant has closed since.
    /// Each is written by itself, so that one which is refused too holds up no other.
    fn narrowings(&self) -> &[Narrowing] {
        &[]
    }

    /// Whether `original` should have a copy.
    fn wants(&self, _: &RuleContext<'_>, _original: &Value) -> Result<bool> {
        Ok(true)
    }

    /// Whether a copy that is not wanted is deleted, and not just left alone.
    fn deletes_unwanted_copy(&self) -> bool {
        false
    }

    /// Whether `copy`, which was made for an earlier object of its name, is kept for `original`.
    fn survives_new_uid(&self, _original: &Value, _copy: &Value) -> bool {
        false
    }

    /// Why a copy stays although its original is gone, and how to release it.
    fn reason_to_hold(&self, _copy: &Value) -> Option<String> {
        None
    }

    /// Finishes a new copy, which has the fields of `original` and our annotations.
    fn create(&self, _: &mut RuleContext<'_>, _original: &Value, _copy: &mut Value) -> Result<()> {
        Ok(())
    }

    /// Edits `original` to show what the super cluster has made of it.
    fn back_populate(
        &self,
        _: &RuleContext<'_>,
        _copy: &Value,
        _original: &mut Value,
    ) -> Result<()> {
        Ok(())
    }

    /// Adopts an existing object that has the copy's name and is no copy. Returns whether it may.
    fn adopt(&self, _: &RuleContext<'_>, _existing: &mut Value) -> bool {
        false
    }

    /// Whether an object with the copy's name usually exists already, so a live read comes first.
    fn expects_existing(&self, _original: &Value) -> bool {
        false
    }

    /// Whether the copy is named after its original, so that an existing object could conflict.
    fn keeps_original_name(&self, _original: &Value) -> bool {
        true
    }
}

/// What a rule may read, and what it returns besides its edits.
pub(crate) struct RuleContext<'a> {
    pub input: &'a Input<'a>,
    pub conversion: &'a Conversion,
    pub policy: &'a Policy,
    /// What was left out of the copy, or kept against the policy.
    pub warnings: Vec<Warning>,
    /// For [`Plan::reserved_hosts`].
    pub reserved_hosts: BTreeSet<String>,
    /// Makes the write an [attempt](Plan::attempt): if it is rejected, the rule can ask for less.
    pub has_fallback: bool,
}

pub(crate) fn plan(rule: &dyn Downward, input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let copies = input.caches.list(Side::Super, input.kind, &input.copy_key())?;
    plan_for(rule, input, plan, input.original()?, copies)
}

/// Like [`plan`], but takes `original` and `copies` as the plan's earlier steps leave them.
pub(crate) fn plan_for(
    rule: &dyn Downward,
    input: &Input<'_>,
    plan: &mut Plan,
    original: Option<Object>,
    mut copies: Vec<Object>,
) -> Result<()> {
    if input.namespace == NamespaceState::NotOwned {
        return Ok(());
    }
    copies.retain(|copy| input.is_a_copy(copy));
    let (current, stale): (Vec<_>, Vec<_>) = copies.into_iter().partition(|copy| {
        original.as_ref().is_some_and(|original| is_copy_for(rule, original, copy))
    });
    for copy in &stale {
        discard(rule, input, plan, copy)?;
    }
    // The removal of a stale copy enqueues this key again.
    let Some(mut original) = original.filter(|_| stale.is_empty()) else { return Ok(()) };

    let mut context = RuleContext {
        input,
        conversion: input.conversion(),
        policy: &input.config.policy,
        warnings: Vec::new(),
        reserved_hosts: BTreeSet::new(),
        has_fallback: false,
    };
    if !rule.wants(&context, &original)? {
        for copy in current.into_iter().filter(|_| rule.deletes_unwanted_copy()) {
            plan.write(Side::Super, input.kind, Change::Delete(copy.target));
        }
        return Ok(());
    }
    if current.is_empty() && input.namespace == NamespaceState::Active && !original.is_terminating()
    {
        plan.report_failure(FailureReport::IfLasting);
        create(rule, &mut context, plan, &original)?;
    }
    for mut copy in current {
        if copy.annotation(keys::UID) != original.uid() {
            adopt(input, plan, &original, &mut copy)?;
        }
        let mut desired = original.json.clone();
        rule.back_populate(&context, &copy, &mut desired)?;
        let before = copy.clone();
        let updated = update(rule, &mut context, plan, &original, &mut copy);
        let is_converged = updated.is_ok() && copy.json == before.json;
        plan.reserved_hosts.append(&mut context.reserved_hosts);
        plan.end_sequence(updated)?;
        if !is_converged {
            narrow(rule, input, plan, &original, &before)?;
        }
        plan.converge(input, (Side::Tenant, input.kind), &mut original, desired)?;
    }
    plan.reserved_hosts.append(&mut context.reserved_hosts);
    plan.report(context.warnings);
    Ok(())
}

/// Whether `copy` was made for `original`, or can be adopted for it.
fn is_copy_for(rule: &dyn Downward, original: &Value, copy: &Value) -> bool {
    copy.annotation(keys::UID) == original.uid()
        || (!copy.is_terminating() && rule.survives_new_uid(original, copy))
}

fn adopt(input: &Input<'_>, plan: &mut Plan, original: &Object, copy: &mut Object) -> Result<()> {
    ensure!(input.original_exists(original.uid())?, Pending("its original is changing".to_owned()));
    plan.push(Step::LogAdoption(copy.target.key.clone()));
    let mut desired = copy.json.clone();
    input.conversion().annotate_owner(original, &mut desired);
    plan.converge(input, (Side::Super, input.kind), copy, desired)
}

/// Deletes a copy whose original is gone, unless its rule holds it.
fn discard(rule: &dyn Downward, input: &Input<'_>, plan: &mut Plan, copy: &Object) -> Result<()> {
    if input.is_orphan(copy)? {
        let (side, target) = (Side::Super, copy.target.clone());
        match rule.reason_to_hold(copy) {
            Some(why) => plan.push(Step::HoldDeletion { side, target, why }),
            None => plan.delete_orphan(side, input.kind, Change::Delete(target)),
        }
    }
    Ok(())
}

fn create(
    rule: &dyn Downward,
    context: &mut RuleContext<'_>,
    plan: &mut Plan,
    original: &Object,
) -> Result<()> {
    let (input, kind) = (context.input, context.input.kind);
    if (input.state.may_have_conflict() || rule.expects_existing(original))
        && rule.keeps_original_name(original)
        && let Some(mut existing) = input.get_live(Side::Super, kind, &input.copy_key())?
    {
        // A copy that has lost its labels is missing from the cache.
        let is_a_copy = input.is_a_copy(&existing);
        if is_a_copy && !is_copy_for(rule, original, &existing) {
            return discard(rule, input, plan, &existing);
        }
        let mut desired = existing.json.clone();
        if !is_a_copy && !rule.adopt(context, &mut desired) {
            bail!(name_taken());
        }
        context.conversion.annotate_owner(original, &mut desired);
        return plan.converge(input, (Side::Super, kind), &mut existing, desired);
    }
    let full =
        if original.has_hashed_data() { input.in_full(Side::Tenant, original)? } else { original };
    let mut copy = context.conversion.super_object(full);
    copy.set("metadata.name", (kind.super_name)(full.name()));
    rule.create(context, full, &mut copy)?;
    // This comes last, since a rule may copy the metadata again.
    context.warnings.extend(input.apply_metadata_policy(full, &Value::Null, &mut copy)?);
    plan.check_quota(input, &Value::Null, &copy);
    plan.attempt_if(context.has_fallback, |plan| {
        plan.write(Side::Super, kind, Change::Create(copy));
        Ok(())
    })
}

fn update(
    rule: &dyn Downward,
    context: &mut RuleContext<'_>,
    plan: &mut Plan,
    original: &Object,
    copy: &mut Object,
) -> Result<()> {
    let input = context.input;
    let mut desired = copy.json.clone();
    rule.update(context, original, &mut desired)?;
    // The cache has only hashes of the data. If they differ, read both objects in full.
    if DATA.iter().any(|field| desired[field] != copy[field]) {
        let original = input.in_full(Side::Tenant, original)?;
        *copy = input.in_full(Side::Super, copy)?.clone();
        desired = copy.json.clone();
        rule.update(context, original, &mut desired)?;
    }
    context.warnings.extend(input.apply_metadata_policy(original, copy, &mut desired)?);
    plan.check_quota(input, copy, &desired);
    plan.attempt_if(context.has_fallback, |plan| {
        plan.converge(input, (Side::Super, input.kind), copy, desired)
    })
}

/// Adds the sequences that run if the update has been refused.
fn narrow(
    rule: &dyn Downward,
    input: &Input<'_>,
    plan: &mut Plan,
    original: &Object,
    copy: &Object,
) -> Result<()> {
    let write = |plan: &mut Plan, desired| {
        plan.converge(input, (Side::Super, input.kind), &mut copy.clone(), desired)
    };
    for narrowing in rule.narrowings() {
        let mut narrowed = copy.json.clone();
        if !narrowing(original, &mut narrowed) {
            return Ok(plan.fall_back(|plan| {
                plan.write(Side::Super, input.kind, Change::Delete(copy.target.clone()));
                let why = "it serves nothing until its update is accepted, since it has none of its old routes";
                plan.push(Step::Warn(Warning::new("FailedUpdate", why)));
                Ok(())
            })?);
        }
        plan.fall_back(|plan| write(plan, narrowed))?;
    }

    let conversion = input.conversion();
    let narrowed = original.entries(ANNOTATIONS).filter_map(|(key, value)| {
        let goes_down = !conversion.is_opaque(key) && !conversion.is_transparent(key);
        let value = exposure::narrowed(key, value, copy).filter(|_| goes_down)?;
        (value != copy.annotation(key)).then_some((key, value))
    });
    for (key, value) in narrowed.take(MOST_REPORTS) {
        plan.fall_back(|plan| {
            let mut wanted = copy.json.clone();
            wanted.put(ANNOTATIONS, key, value);
            let mut desired = wanted.clone();
            input.apply_metadata_policy(&wanted, copy, &mut desired)?;
            write(plan, desired)
        })?;
    }
    Ok(())
}
