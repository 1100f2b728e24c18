//! Custom resources that the administrator shares: all but the metadata and the status goes down, and
//! the status comes up. Only [routes](route) have rules of their own.
//!
//! Any other kind may stand for a database or a bucket, so its copy is deleted only when the syncer
//! has [witnessed](super::finalizer) the deletion.

mod references;
pub(crate) mod route;
mod secrets;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use mc_core::ObjectKey;
use mc_runtime::cache::Watch;
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use super::class::SHARED_CRD;
use super::finalizer::{is_deleted, with_finalizer};
use super::namespace::NAMESPACE;
use crate::conversion::{forbidden, keys};
use crate::json::{ANNOTATIONS, Json};
use crate::object::Object;
use crate::plan::downward::{self, Downward, Narrowing, RuleContext};
use crate::plan::{Input, Kind, KindSpec, LiveRead, Lookup, NamespaceState, Plan, Side, Step};

/// The kind of the CRD `name`. It lasts as long as the process.
pub(crate) fn kind(name: &str) -> Kind {
    let name: &'static str = name.to_owned().leak();
    let usual = KindSpec {
        name,
        crd: Some(name),
        metric_name: Some(name),
        // A CRD's conversion webhook may be down, and that must not stop the other kinds.
        super_watch: |watch| optional(watch).label_selector(keys::VC_NAME),
        tenant_watch: optional,
        keeps_last_seen: |side, _| side == Side::Tenant,
        related,
        ..KindSpec::downward::<ConfigMap>(name, plan)
    };
    Box::leak(Box::new(if route::is_route(name) { route::kind(&usual) } else { usual }))
}

fn optional(watch: Watch) -> Watch {
    watch.optional().if_permitted().non_blocking()
}

/// The deletion of a super Namespace waits for the last copy in it.
fn related(caches: &dyn Lookup, _: Side, _: &ObjectKey, key: &ObjectKey) -> Vec<(Kind, ObjectKey)> {
    let namespace = ObjectKey::cluster_scoped(&key.namespace);
    Vec::from_iter(
        (!caches.has(Side::Tenant, &NAMESPACE, &namespace)).then_some((&NAMESPACE, namespace)),
    )
}

/// The copies in a super Namespace that may hold data.
pub(super) fn copies_in(input: &Input<'_>, namespace: &str) -> Result<Vec<Object>> {
    let mut all = Vec::new();
    for &kind in input.config.custom_kinds.iter().filter(|kind| !route::is_route(kind.name)) {
        if input.ask(LiveRead::IsServed(Side::Super, kind))? {
            let listed = input.read(LiveRead::List(kind, namespace.to_owned()))?;
            all.extend(listed.iter().filter(|it| !it.annotation(keys::UID).is_empty()).cloned());
        }
    }
    Ok(all)
}

fn plan(input: &Input<'_>, plan: &mut Plan) -> Result<()> {
    let (kind, is_owned) = (input.kind, input.namespace != NamespaceState::NotOwned);
    let mut copy = input.caches.get(Side::Super, kind, &input.copy_key())?;
    // The CRD is the tenant's own, and so are its objects. Or it has gone with its last object.
    if !input.caches.has(Side::Tenant, &SHARED_CRD, &ObjectKey::cluster_scoped(kind.name)) {
        let is_due = |it: &Object| {
            is_owned && input.is_a_copy(it) && !it.is_terminating() && is_deleted(None, None, it)
        };
        copy.filter(is_due)
            .into_iter()
            .for_each(|it| plan.write(Side::Super, kind, Change::Delete(it.target)));
        return Ok(());
    }
    let mut original = input.original()?;
    let is_terminating = original.as_ref().is_some_and(|it| it.is_terminating());
    // A create whose reply was lost may have made a copy that is not cached yet.
    if copy.is_none() && is_terminating && input.ask(LiveRead::IsServed(Side::Super, kind))? {
        copy = input.get_live(Side::Super, kind, &input.copy_key())?;
    }
    let seen = input.last_seen.map(|it| it.uid());
    if let Some(copy) = copy.as_mut().filter(|it| is_owned && input.is_a_copy(it)) {
        let mut marked = copy.json.clone();
        marked.put(
            ANNOTATIONS,
            keys::DELETED,
            is_deleted(original.as_deref(), seen, copy).then_some("true"),
        );
        plan.converge(input, (Side::Super, kind), copy, marked)?;
    }
    seen.inspect(|uid| plan.push(Step::ForgetLastSeen((*uid).to_owned())));

    let rule = Rule { is_route: route::is_route(kind.name) };
    let is_shared = input.config.sharing.custom_resource(kind.name).is_some();
    let can_have_copy = is_owned && !rule.is_route && is_shared;
    if let Some(original) = &mut original
        && let Some(desired) = with_finalizer(original, can_have_copy)
    {
        plan.converge(input, (Side::Tenant, kind), original, desired)?;
        // Its removal enqueues this key again.
        if is_terminating {
            return Ok(());
        }
    }
    let has_copy = original
        .as_ref()
        .zip(copy.as_ref())
        .filter(|(ours, theirs)| theirs.annotation(keys::UID) == ours.uid());
    let has_copy = has_copy.map(|(_, copy)| copy.json.clone());
    // A status that the copy has lost must not go on saying that all is well. Only a route loses its
    // copy for good; another kind may have a default status before it has a copy.
    if let Some(original) = original.as_mut().filter(|it| it.has("status"))
        && is_owned
        && !is_terminating
        && is_shared
        && has_copy.as_ref().map_or(rule.is_route, |copy| !copy.has("status"))
    {
        plan.write(Side::Tenant, kind, Change::PatchStatus(original.target.clone(), Value::Null));
        plan.end_sequence(Ok(()))?;
        original.json.set("status", Value::Null);
    }
    downward::plan_for(&rule, input, plan, original, Vec::from_iter(copy))?;
    plan.end_sequence(Ok(()))?;
    has_copy
        .filter(|_| is_owned && !is_terminating)
        .map_or(Ok(()), |copy| secrets::send_up(input, plan, &copy))
}

struct Rule {
    is_route: bool,
}

impl Downward for Rule {
    fn survives_new_uid(&self, original: &Value, copy: &Value) -> bool {
        copy.annotation(keys::DELETED).is_empty() && !original.is_terminating()
    }

    fn reason_to_hold(&self, copy: &Value) -> Option<String> {
        (!self.is_route && copy.annotation(keys::DELETED).is_empty()).then(|| {
            "its tenant no longer has it, and was not seen to delete it; have the tenant create it again, or delete it in the super cluster".to_owned()
        })
    }

    fn create(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        *copy = json!({"metadata": copy["metadata"]});
        self.update(context, original, copy)
    }

    fn update(
        &self,
        context: &mut RuleContext<'_>,
        original: &Value,
        copy: &mut Value,
    ) -> Result<()> {
        let (input, name) = (context.input, context.input.kind.name);
        ensure!(
            input.config.sharing.custom_resource(name).is_some(),
            forbidden(format!("{name} is no longer shared with this cluster"))
        );
        secrets::check(input, original, copy)?;
        let mut body = original.clone();
        body.clear("", &["metadata", "status"]);
        if self.is_route {
            route::check(context, original, copy)?;
            body.set(route::PARENTS, Value::Null);
        }
        references::to_super(input, &mut body)?;
        if self.is_route {
            body.copy_from(original, route::PARENTS);
        }
        ["metadata", "status"].iter().for_each(|field| body.copy_from(copy, field));
        *copy = body;
        context.conversion.copy_meta_down(original, copy);
        copy.put(ANNOTATIONS, keys::GENERATION, original.at("metadata.generation").to_string());
        Ok(())
    }

    fn narrowings(&self) -> &[Narrowing] {
        if self.is_route { &[route::narrow] } else { &[] }
    }

    fn back_populate(
        &self,
        context: &RuleContext<'_>,
        copy: &Value,
        original: &mut Value,
    ) -> Result<()> {
        context.conversion.copy_meta_up(copy, original);
        let mut status = copy["status"].clone();
        references::to_tenant(context.input, &mut status)?;
        // Without the subresource, each write of the status would raise the generation that it names.
        if status != original["status"]
            && context.input.ask(LiveRead::HasStatus(context.input.kind))?
        {
            references::translate_generations(copy, &mut status);
        }
        original.set("status", status);
        Ok(())
    }
}
