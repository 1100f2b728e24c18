//! A label's number, which the Antrea agent puts on its Pods' packets.

use std::sync::Arc;

use antrea_mc_api::exchange::{ExchangeResource, ResourceKind};
use mc_runtime::cache::Cached;
use mc_runtime::writer::Change;
use serde_json::json;

use super::{Kind, Step};
use crate::watched::{Identity, Import};

const KIND: Kind = Kind::LabelIdentity;

/// The imports and LabelIdentities that have the same ID as the import being planned.
#[derive(Default)]
pub(in crate::import) struct SameId {
    pub imports: Vec<Arc<Cached<Import>>>,
    pub identities: Vec<Arc<Cached<Identity>>>,
}

pub(in crate::import) fn plan(
    import: Option<&ExchangeResource>,
    current: Option<&Cached<Identity>>,
    same_id: &SameId,
) -> Vec<Step> {
    // antrea-controller ignores an update, so a LabelIdentity that differs is deleted too.
    let mut steps = Vec::from_iter(current.map(|current| KIND.delete(current)));
    let Some(import) = import else { return steps };
    let skip = |why| Step::Skip(ResourceKind::LabelIdentity, why);
    let (name, (label, id)) = match import.identity() {
        Ok(identity) => (&import.name, identity),
        Err(why) => return vec![skip(why)],
    };
    if current.is_some_and(|current| current.label == label && current.id == i64::from(id)) {
        return Vec::new();
    }
    // Two labels with one number would get each other's policies.
    if let Some(other) = same_id.imports.iter().find(|other| other.name != *name) {
        steps.push(skip(format!("{} has the ID {id} too", other.name)));
        return steps;
    }
    // The other members tag packets by the leader's numbers, so a held label gives way.
    let held = same_id.identities.iter().filter(|it| it.is_held && it.target.key.name != *name);
    steps.extend(held.map(|held| KIND.delete(held)));
    let spec = json!({"label": label, "id": id});
    let object = json!({"kind": "LabelIdentity", "metadata": {"name": name}, "spec": spec});
    steps.extend([Step::RequireFreeId(id), Step::Write(KIND, Change::Create(object))]);
    steps
}
