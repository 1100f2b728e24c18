//! What a custom resource says of other namespaces. A controller of the super cluster acts on it with
//! its own rights, so each field that is named like a namespace is confined to the tenant's.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::conversion::{forbidden, keys};
use crate::json::Json;
use crate::plan::Input;
use crate::policy::{allows, metadata};

/// Replaces the tenant's namespaces in `value` by the super cluster's.
pub(super) fn to_super(input: &Input<'_>, value: &mut Value) -> Result<()> {
    visit(value, &mut |field, value| {
        let is = |ending: &str| field.to_ascii_lowercase().ends_with(ending);
        match value {
            Value::String(name) if is("namespace") => rename(input, name),
            Value::Array(names) if is("namespaces") => {
                names.iter_mut().try_for_each(|name| match name {
                    Value::String(name) => rename(input, name),
                    _ => Ok(()),
                })
            }
            _ if is("namespaceselector") => bail!(forbidden(format!(
                "its {field} would select among the super cluster's namespaces; remove it"
            ))),
            // A controller may put these on what it creates.
            Value::Object(map) if is_metadata(field) => {
                let is_allowed = |key: &str| allows(&input.config.policy.allow_metadata, key);
                let is_refused = |(key, value): &(&String, &Value)| {
                    input.conversion().is_reserved(key)
                        || keys::is_ours(key)
                        || (metadata::grants(key, value) && !is_allowed(key))
                };
                map.iter().find(is_refused).map_or(Ok(()), |(key, _)| {
                    bail!(forbidden(format!("{key}, among its {field}, is reserved or needs the syncer's --allow-metadata")))
                })
            }
            _ => Ok(()),
        }
    })
}

/// Replaces the super cluster's namespaces in a `status` by the tenant's.
pub(super) fn to_tenant(input: &Input<'_>, status: &mut Value) -> Result<()> {
    visit(status, &mut |field, value| {
        if let (Value::String(name), "namespace") = (value, field)
            && let Some(own) = input.caches.tenant_namespace(name)?
        {
            *name = own;
        }
        Ok(())
    })
}

/// Has each `observedGeneration` in the `status` of `copy` count the original's generations. One that
/// is behind stays behind.
pub(super) fn translate_generations(copy: &Value, status: &mut Value) {
    let Ok(own) = copy.annotation(keys::GENERATION).parse::<u64>() else { return };
    let _ = visit(status, &mut |field, value| {
        if field == "observedGeneration" && value.is_number() {
            *value = own.saturating_sub((value != copy.at("metadata.generation")).into()).into();
        }
        Ok(())
    });
}

fn rename(input: &Input<'_>, namespace: &mut String) -> Result<()> {
    if !namespace.is_empty() {
        let renamed = input.conversion().super_namespace(namespace);
        let is_own = input.caches.tenant_namespace(&renamed)?.as_ref() == Some(namespace);
        ensure!(
            is_own,
            forbidden(format!(
                "it names the namespace {namespace}, which this cluster does not have"
            ))
        );
        *namespace = renamed;
    }
    Ok(())
}

/// The keys of such a map are a user's words, and not fields.
fn is_metadata(field: &str) -> bool {
    ["labels", "annotations"].iter().any(|ending| field.to_ascii_lowercase().ends_with(ending))
}

/// Calls `edit` with each field at any depth, and its value.
pub(super) fn visit(
    value: &mut Value,
    edit: &mut dyn FnMut(&str, &mut Value) -> Result<()>,
) -> Result<()> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| visit(item, edit)),
        Value::Object(fields) => fields.iter_mut().try_for_each(|(field, value)| {
            edit(field, value)?;
            if is_metadata(field) { Ok(()) } else { visit(value, edit) }
        }),
        _ => Ok(()),
    }
}
