//! The writes that give a Service's EndpointSlices the endpoints that they should have.

use std::collections::{BTreeMap, BTreeSet};

use mc_core::model::{Backend, Port};
use mc_core::slices::{EndpointSlicePlan, SliceContent};
use serde_json::{Value, json};

use crate::cache::Cached;
use crate::writer::Change;

/// The projection of an EndpointSlice that an operator maintains.
pub trait CachedSlice {
    /// Its endpoints and ports. A slice without them is left alone.
    fn content(&self) -> Option<&SliceContent>;

    /// Whether it has a controller. A restore from backup drops that reference.
    fn has_owner(&self) -> bool;
}

/// The changes from the `current` slices to the `desired` endpoints. Deletes come last, so that no
/// address is missing from all slices in between. The JSON of a change is made only when it is
/// taken, since that of a large Service comes to hundreds of megabytes.
///
/// `build` makes a whole slice of some content. `metadata` gives the patch that the metadata of an
/// existing slice needs, if it needs one, given the content that the slice will have.
pub fn slice_changes<'a, S: CachedSlice + Sync>(
    current: &[&'a Cached<S>],
    desired: &[(Backend, Port)],
    build: impl Fn(&SliceContent) -> Value + Clone + Send + 'a,
    metadata: impl Fn(&S, &SliceContent) -> Option<Value> + Send + 'a,
) -> Box<dyn Iterator<Item = Change> + Send + 'a> {
    let contents =
        current.iter().filter_map(|slice| Some((&*slice.target.key.name, slice.content()?)));
    let plan = EndpointSlicePlan::new(contents, desired).changes();
    let (updates, unwanted) = (BTreeMap::from_iter(plan.update), BTreeSet::from_iter(plan.delete));
    let (deleted, kept): (Vec<&Cached<S>>, Vec<&Cached<S>>) =
        current.iter().partition(|slice| unwanted.contains(&slice.target.key.name));

    let create = build.clone();
    let creates = plan.create.into_iter().map(move |content| Change::Create(create(&content)));
    let patch = move |slice: &Cached<S>| {
        let update = updates.get(&slice.target.key.name);
        let content = update.or(slice.content())?;
        let mut patch = metadata(slice, content).map_or(Value::Null, |it| json!({"metadata": it}));
        if update.is_some() || !slice.has_owner() {
            let mut new = build(content);
            (patch["endpoints"], patch["ports"]) = (new["endpoints"].take(), new["ports"].take());
            if !slice.has_owner() {
                patch["metadata"]["ownerReferences"] = new["metadata"]["ownerReferences"].take();
            }
        }
        (!patch.is_null()).then(|| Change::Patch(slice.target.clone(), patch))
    };
    let deletes = deleted.into_iter().map(Change::delete);
    Box::new(creates.chain(kept.into_iter().filter_map(patch)).chain(deletes))
}
