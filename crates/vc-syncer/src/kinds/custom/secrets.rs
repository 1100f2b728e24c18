//! The Secrets that a controller of the super cluster writes for a custom resource. The tenant gets a
//! view of each, and its pods mount the Secret itself.

use anyhow::{Result, bail, ensure};
use mc_runtime::writer::Change;
use serde_json::{Value, json};

use crate::conversion::names::TOKEN_SECRET;
use crate::conversion::{forbidden, keys};
use crate::json::Json;
use crate::kinds::secret::{SECRET, is_view};
use crate::plan::{Input, Plan, Side, Waiting};

fn names<'a>(input: &Input<'a>, object: &'a Value) -> impl Iterator<Item = &'a str> + use<'a> {
    let shared = input.config.sharing.custom_resource(input.kind.name);
    let paths = shared.into_iter().flat_map(|it| &it.secrets);
    paths.map(|path| object.text(path)).filter(|name| mc_core::names::is_dns_subdomain(name))
}

/// Refuses a name whose Secret the syncer writes too, since it and the controller would undo each other.
/// One that is new to `copy` is refused if the super cluster has a Secret by that name which the tenant
/// has never been given.
pub(super) fn check(input: &Input<'_>, original: &Value, copy: &Value) -> Result<()> {
    for name in names(input, original) {
        let own = input.caches.get(Side::Tenant, &SECRET, &input.key.sibling(name))?;
        ensure!(
            own.is_none_or(|it| is_view(&it)) && !name.starts_with(TOKEN_SECRET),
            forbidden(format!(
                "its controller would overwrite the Secret {name}; delete that, or choose another name"
            ))
        );
        if !names(input, copy).any(|it| it == name) {
            let existing = input.get_live(Side::Super, &SECRET, &input.copy_key().sibling(name))?;
            ensure!(
                existing.is_none_or(|it| !it.label(keys::SHARED).is_empty()),
                forbidden(format!(
                    "the super cluster has a Secret {name} already; choose another name"
                ))
            );
        }
    }
    Ok(())
}

/// These Secrets are not watched. A controller reports a new one in the status, and the periodic check
/// finds any other change.
pub(super) fn send_up(input: &Input<'_>, plan: &mut Plan, copy: &Value) -> Result<()> {
    for name in names(input, copy) {
        let (key, source_key) = (input.key.sibling(name), input.copy_key().sibling(name));
        let view = input.caches.get(Side::Tenant, &SECRET, &key)?;
        if view.as_ref().is_some_and(|it| !is_view(it)) {
            continue;
        }
        let source = input.get_live(Side::Super, &SECRET, &source_key)?;
        let Some(source) = source.filter(|it| it.annotation(keys::UID).is_empty()) else {
            bail!(Waiting(format!("it waits for its controller to write the Secret {name}")));
        };
        // The Secret outlives the object, and the label lets a successor name it again.
        if source.label(keys::SHARED).is_empty() {
            let patch = json!({"metadata": {"labels": {keys::SHARED: "true"}}});
            plan.write(Side::Super, &SECRET, Change::Patch(source.target.clone(), patch));
            plan.end_sequence(Ok(()))?;
        }
        // Both are hashes.
        if view.as_ref().is_some_and(|view| view["data"] == source["data"]) {
            continue;
        }
        let Some(source) = input.get_full(Side::Super, &SECRET, &source_key)? else { continue };
        let metadata =
            json!({"namespace": key.namespace, "name": name, "labels": {keys::SHARED: "true"}});
        match input.get_full(Side::Tenant, &SECRET, &key)? {
            Some(view) if is_view(view) => {
                let mut desired = view.json.clone();
                desired.copy_from(source, "data");
                plan.converge(input, (Side::Tenant, &SECRET), &mut view.clone(), desired)?;
            }
            Some(_) => {}
            None => {
                let view =
                    json!({"metadata": metadata, "type": source["type"], "data": source["data"]});
                plan.write(Side::Tenant, &SECRET, Change::Create(view));
            }
        }
    }
    Ok(())
}
